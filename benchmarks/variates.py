"""A million draws from a user's own density, against `scipy.stats.sampling`.

    python -m benchmarks.variates

Each time covers the set-up and the draws. "First" is the first call on that density in the process,
so the first row of each method includes its compilation. SciPy is given the density, its
derivative and its mode, written with `math`.
"""

import math
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy.stats import sampling

import jaxbayes as jb
from benchmarks.timing import print_table, timed, warm_seconds

DRAWS = 1_000_000
# The log density as a function of a maths library, its slope, its support and its mode.
DENSITIES = {
    "normal": (lambda m, x: -x * x / 2, lambda x: -x, (-math.inf, math.inf), 0.0),
    "gamma(2.5)": (lambda m, x: 1.5 * m.log(x) - x, lambda x: 1.5 / x - 1, (0.0, math.inf), 1.5),
    "beta(3, 8)": (
        lambda m, x: 2 * m.log(x) + 7 * m.log1p(-x),
        lambda x: 2 / x - 7 / (1 - x),
        (0.0, 1.0),
        2 / 9,
    ),
    "exp(−x⁴)": (lambda m, x: -(x**4), lambda x: -4 * x**3, (-math.inf, math.inf), 0.0),
}
METHODS = {
    jb.inversion: (sampling.NumericalInversePolynomial, "center"),
    jb.adaptive_rejection: (sampling.TransformedDensityRejection, "mode"),
}


def with_scipy(method: Any, name: str) -> np.ndarray:
    (log_prob, slope, (low, high), mode), (generator, keyword) = DENSITIES[name], METHODS[method]

    def pdf(x: float) -> float:
        return math.exp(log_prob(math, x)) if low < x < high else 0.0

    density = SimpleNamespace(pdf=pdf, dpdf=lambda x: pdf(x) and pdf(x) * slope(x))
    options = {keyword: mode, "domain": (low, high), "random_state": np.random.default_rng(0)}
    return generator(density, **options).rvs(DRAWS)


def with_ours(method: Any, name: str) -> np.ndarray:
    log_prob, _, ends, _ = DENSITIES[name]
    return method(partial(log_prob, jnp), support=jb.supports.interval(*ends), draws=DRAWS, seed=0)


def rows() -> Iterator[list[Any]]:
    for method in METHODS:
        for name in DENSITIES:
            ours, theirs = partial(with_ours, method, name), partial(with_scipy, method, name)
            first, warm, peer = timed(ours)[1], warm_seconds(ours, 11), warm_seconds(theirs, 11)
            yield [method.__name__, name, 1e3 * first, 1e3 * warm, 1e3 * peer, peer / warm]


if __name__ == "__main__":
    header = ["method", "density", "first, ms", "again, ms", "SciPy, ms", "SciPy ÷ ours"]
    print_table(header, rows())
