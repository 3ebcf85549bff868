"""Maximum likelihood beside statsmodels.

Run `python -m benchmarks.likelihood`, with any of `replicates`, `fits` and `memory` to choose.
"""

import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import jax.numpy as jnp
import numpy as np
import statsmodels.api as sm

import jaxbayes as jb
from benchmarks.timing import print_table, timed, warm_seconds
from jaxbayes import distributions as dist
from jaxbayes import supports

PEERS = {"logit": sm.Logit, "Poisson": sm.Poisson, "negative binomial": sm.NegativeBinomial}


def regression(family, predictors):
    prior = {"b": dist.Flat(shape=predictors + 1)}
    if family == "negative binomial":
        prior["r"] = dist.Flat(supports.positive)
    law = {
        "logit": lambda X, b: dist.Bernoulli(logits=X @ b),
        "Poisson": lambda X, b: dist.Poisson(log_rate=X @ b),
        "negative binomial": lambda X, b, r: dist.NegativeBinomial(jnp.exp(X @ b), r),
    }[family]
    return jb.Model(prior, {"y": law})


def simulate(family, n, predictors):
    rng = np.random.default_rng(0)
    X = np.c_[np.ones(n), rng.normal(size=(n, predictors))]
    b = np.r_[0.5, rng.normal(size=predictors) / (1.5 * predictors**0.5)]
    if family == "logit":
        return {"X": X, "y": 1.0 * (rng.logistic(size=n) < X @ b)}, b
    noise = rng.gamma(2, 0.5, n) if family == "negative binomial" else 1
    return {"X": X, "y": rng.poisson(np.exp(X @ b) * noise)}, b


def ours(model, data):
    fit = jb.mle(model, data)
    return fit.estimate["b"], fit.stderr()["b"]


def fit_density(density, data):
    return ours(density.replace_data(data), None)


def theirs(family, data):
    fit = PEERS[family](data["y"], data["X"]).fit(disp=0)
    return fit.params[: data["X"].shape[1]], fit.bse[: data["X"].shape[1]]


def fits():
    def row(family, n, predictors):
        data, _ = simulate(family, n, predictors)
        model = regression(family, predictors)
        calls = [partial(ours, model, data), partial(theirs, family, data)]
        found, first = timed(calls[0])
        np.testing.assert_allclose(found, calls[1](), atol=1e-3)
        calls.append(partial(fit_density, jb.build_log_density(model, data), data))
        warm, peer, prebuilt = (1e3 * warm_seconds(call, 3 if n > 1000 else 31) for call in calls)
        return family, f"{n:,}", predictors, 1e3 * first, warm, prebuilt, peer, peer / prebuilt

    sizes = [(100, 5), (100, 20), (100_000, 20)]
    header = [
        "model",
        "n",
        "predictors",
        "first call, ms",
        "model, ms",
        "density, ms",
        "statsmodels, ms",
        "speed-up",
    ]
    print_table(header, (row(family, *size) for size in sizes for family in PEERS))


def replicates(count=10_000):
    data, b = simulate("logit", 200, 5)
    model, rng = regression("logit", 5), np.random.default_rng(1)

    def simulation(model=model):
        result = jb.sampling_distribution(model, data, at={"b": b}, replicates=count, seed=0)
        return result.estimate["b"], result.stderr()["b"]

    def loop():
        outcomes = 1.0 * (rng.logistic(size=(count, 200)) < data["X"] @ b)
        return np.stack([theirs("logit", {**data, "y": y}) for y in outcomes], 1)

    found, first = timed(simulation)
    _, fresh = timed(partial(simulation, regression("logit", 5)))
    warm, (wanted, peer) = warm_seconds(simulation, 3), timed(loop)
    np.testing.assert_allclose(np.mean(found, 1), wanted.mean(1), atol=0.02)
    seconds = {"first call of the process": first, "first call of a new model": fresh, "warm": warm}
    rows = [(case, time, peer, peer / time) for case, time in seconds.items()]
    print_table([f"{count:,} replicates", "jaxbayes, s", "statsmodels, s", "speed-up"], rows)


def peak_memory(n):
    data, _ = simulate("logit", n, 20)
    fit, seconds = timed(partial(jb.mle, regression("logit", 20), data))
    for kind in ("observed", "expected", "outer", "sandwich"):
        fit.stderr(kind)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    return f"{n:,}", data["X"].nbytes / 1e6, peak, seconds


def memory():
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        rows = pool.map(peak_memory, [1000, 500_000, 1_000_000])
        print_table(["n", "data, MB", "peak of the process, MB", "first fit, s"], rows)


if __name__ == "__main__":
    # A child process starts with the peak memory of its parent, so that part goes first.
    for part in (memory, replicates, fits):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
            print()
