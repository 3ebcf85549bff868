"""The memory of a gradient of a long series, and the time to predict zero-truncated counts."""

import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxbayes as jb
from benchmarks import wide
from benchmarks.timing import print_table
from jaxbayes import distributions as dist
from jaxbayes.model.reparameterized_density import ReparameterizedDensity

STEP_COUNTS = (10_000, 100_000)
ROW_COUNT = DRAW_COUNT = 2000


def measure_gradient_megabytes(name, step_count):
    """The working memory of the compiled gradient that the sampler uses."""
    data = {"y": np.resize(wide.simulate(name)["y"], step_count)}
    target = jb.build_log_density(wide.build_series_model(name, step_count), data)
    density, arguments = ReparameterizedDensity.from_target(target)
    gradient = jax.jit(lambda x, arguments: jax.grad(density.build_function(arguments))(x))
    compiled = gradient.lower(density.origin, arguments).compile()
    assert np.isfinite(compiled(density.origin, arguments)).all()
    return compiled.memory_analysis().temp_size_in_bytes / 1e6


def measure_prediction_seconds():
    """The CPU time of a first and a second call, summed over the threads."""

    def build_counts(a, b, dispersion, x):
        return dist.Truncated(dist.NegativeBinomial(jnp.exp(a + b * x), dispersion), low=1)

    x = np.random.default_rng(0).normal(size=ROW_COUNT)
    y = build_counts(1.0, 0.5, 2.0, x).sample(jax.random.key(0))
    prior = {"a": dist.Normal(0, 2), "b": dist.Normal(0, 2), "dispersion": dist.Gamma(2, 1)}
    approximation = jb.laplace(jb.Model(prior, {"y": build_counts}), {"x": x, "y": y})
    draws = approximation.sample(seed=0, draws=DRAW_COUNT)
    for seed in range(2):
        start = time.process_time()
        draws.predict({"x": x + 0.1}, seed=seed)
        yield time.process_time() - start


def main():
    rows = (
        [name, *(measure_gradient_megabytes(name, count) for count in STEP_COUNTS)]
        for name in ("volatility", "hmm")
    )
    print_table(["model", *(f"MB at {count:,} steps" for count in STEP_COUNTS)], rows)
    print_table(["first prediction, CPU s", "second, CPU s"], [list(measure_prediction_seconds())])


if __name__ == "__main__":
    main()
