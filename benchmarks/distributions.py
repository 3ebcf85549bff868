"""Each family against NumPyro's: `log_prob` with its gradient, and `sample`.

    python -m benchmarks.distributions [FAMILY ...]

The cells are NumPyro's time over ours. Parameters, values and keys are arguments of compiled
functions, and the gradient is for all real parameters. A call on 100 values takes less time than
JAX needs to dispatch it, so those calls are repeated inside one compiled loop, as in a sampler.
"""

import math
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as theirs

from benchmarks.timing import print_table, timed
from jaxbayes import distributions as ours

SMALL, LARGE, REPEATS, DISTINCT = 100, 1_000_000, 200, 50_000
MATRIX = np.array([[2.0, 0.5, -0.3], [0.5, 1.5, 0.4], [-0.3, 0.4, 1.0]])
PROBS = np.array([0.1, 0.2, 0.3, 0.15, 0.25])
LOC = np.array([-1.0, 0.5, 2.0])

# Our constructor, NumPyro's, and their arguments. Integers are not differentiated.
FAMILIES: dict[str, tuple[Any, ...]] = {
    "Normal": (ours.Normal, theirs.Normal, 1.0, 2.0),
    "StudentT": (ours.StudentT, theirs.StudentT, 4.5, 1.0, 2.0),
    "Cauchy": (ours.Cauchy, theirs.Cauchy, 1.0, 2.0),
    "Logistic": (ours.Logistic, theirs.Logistic, 1.0, 2.0),
    "Laplace": (ours.Laplace, theirs.Laplace, 1.0, 2.0),
    "HalfNormal": (ours.HalfNormal, theirs.HalfNormal, 2.0),
    "HalfCauchy": (ours.HalfCauchy, theirs.HalfCauchy, 2.0),
    "LogNormal": (ours.LogNormal, theirs.LogNormal, 0.5, 0.7),
    "Exponential": (ours.Exponential, theirs.Exponential, 2.0),
    "Gamma": (ours.Gamma, theirs.Gamma, 2.5, 1.5),
    "InverseGamma": (ours.InverseGamma, theirs.InverseGamma, 3.0, 2.0),
    "ChiSquared": (ours.ChiSquared, theirs.Chi2, 5.0),
    "Weibull": (ours.Weibull, lambda k, s: theirs.Weibull(s, k), 1.7, 2.2),
    "Uniform": (ours.Uniform, theirs.Uniform, -1.0, 3.0),
    "Beta": (ours.Beta, theirs.Beta, 2.5, 4.0),
    "Bernoulli": (lambda t: ours.Bernoulli(logits=t), theirs.BernoulliLogits, 0.3),
    "Binomial": (ours.Binomial, theirs.Binomial, 50, 0.35),
    "BetaBinomial": (ours.BetaBinomial, lambda n, a, b: theirs.BetaBinomial(a, b, n), 20, 2.0, 3.0),
    "Poisson": (ours.Poisson, theirs.Poisson, 3.7),
    "NegativeBinomial": (ours.NegativeBinomial, theirs.NegativeBinomial2, 4.2, 1.8),
    "Geometric": (ours.Geometric, theirs.Geometric, 0.3),
    "DiscreteUniform": (ours.DiscreteUniform, theirs.DiscreteUniform, 1, 6),
    "Categorical": (lambda t: ours.Categorical(logits=t), theirs.CategoricalLogits, np.log(PROBS)),
    "OrderedLogistic": (ours.OrderedLogistic, theirs.OrderedLogistic, 0.3, LOC),
    "Multinomial": (lambda p: ours.Multinomial(20, p), lambda p: theirs.Multinomial(20, p), PROBS),
    "Dirichlet": (ours.Dirichlet, theirs.Dirichlet, 10 * PROBS),
    "MultivariateNormal": (ours.MultivariateNormal, theirs.MultivariateNormal, LOC, MATRIX),
    "MultivariateStudentT": (
        ours.MultivariateStudentT,
        lambda df, loc, scale: theirs.MultivariateStudentT(df, loc, jnp.linalg.cholesky(scale)),
        *(4.5, LOC, MATRIX),
    ),
    "Wishart": (ours.Wishart, theirs.Wishart, 5.0, MATRIX),
    "InverseWishart": (ours.InverseWishart, theirs.InverseWishart, 6.0, MATRIX),
    "LKJ": (lambda c: ours.LKJ(3, c), lambda c: theirs.LKJ(3, c), 2.0),
    "LKJCholesky": (lambda c: ours.LKJCholesky(3, c), lambda c: theirs.LKJCholesky(3, c), 2.0),
    "Truncated": (
        lambda loc, scale: ours.Truncated(ours.Normal(loc, scale), -1.0, 2.5),
        lambda loc, scale: theirs.TruncatedNormal(loc, scale, low=-1.0, high=2.5),
        *(0.5, 1.5),
    ),
    "Mixture": (
        lambda w, loc: ours.Mixture(w, ours.Normal(loc, 1.0)),
        lambda w, loc: theirs.MixtureSameFamily(theirs.Categorical(w), theirs.Normal(loc, 1.0)),
        *(np.array([0.2, 0.3, 0.5]), LOC),
    ),
}


def gradient_of(make: Callable[..., Any], size: int) -> Callable[..., Any]:
    def total(parameters: Any, x: Any) -> Any:
        return make(*parameters).log_prob(x).sum()

    def call(parameters: Any, x: Any) -> Any:
        value, gradient = jax.value_and_grad(total, allow_int=True)(parameters, x)
        return value, [each for each in gradient if each.dtype != jax.dtypes.float0]

    return call


def draws_of(make: Callable[..., Any], size: int) -> Callable[..., Any]:
    return lambda parameters, key: make(*parameters).sample(key, (size,))


def repeated(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *copies: jax.lax.map(lambda each: function(*each), copies)


def least_seconds(calls: list[Any], arguments: Any) -> np.ndarray:
    """The least time of each call. They take turns, so a busy spell slows them alike."""
    times = [[timed(partial(call, *arguments))[1] for call in calls]]
    while np.sum(times) < (0.15 if len(times) >= 5 else 0.6) and len(times) < 50:
        times.append([timed(partial(call, *arguments))[1] for call in calls])
    return np.min(times, 0)


def ratio(name: str, task: Callable[..., Any], values: int) -> float:
    """NumPyro's time over ours. A vector or matrix counts for as many values as it holds."""
    mine, peer, *numbers = FAMILIES[name]
    size = values // math.prod(mine(*numbers).event_shape)
    second = jax.random.key(0)
    if task is gradient_of:
        some = np.asarray(mine(*numbers).sample(second, DISTINCT))
        second = np.resize(some, (size, *some.shape[1:]))
    arguments = jax.device_put((tuple(map(np.asarray, numbers)), second))
    functions = [task(make, size) for make in (mine, peer)]
    if values == SMALL:
        arguments = jax.tree.map(lambda x: jnp.broadcast_to(x, (REPEATS, *x.shape)), arguments)
        functions = [repeated(function) for function in functions]
    with ThreadPoolExecutor() as threads:
        calls = list(threads.map(lambda f: jax.jit(f).lower(*arguments).compile(), functions))
    ours_time, their_time = least_seconds(calls, arguments)
    return float(their_time / ours_time)


def rows(names: Iterable[str]) -> Iterator[list[Any]]:
    table = []
    for name in names:
        table.append([ratio(name, task, n) for task in TASKS.values() for n in (SMALL, LARGE)])
        yield [name, *table[-1]]
    yield ["geometric mean", *np.exp(np.log(table).mean(0)).tolist()]


TASKS = {"gradient": gradient_of, "sample": draws_of}

if __name__ == "__main__":
    header = [f"{task}, {n:,}" for task in TASKS for n in (SMALL, LARGE)]
    print_table(["family", *header], rows(sys.argv[1:] or FAMILIES))
