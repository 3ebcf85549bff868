"""Many data sets in one call, beside loops over statsmodels and `jb.sample`, and NumPyro's `vmap`.

Run `python -m benchmarks.batches`, with any of `fits`, `sampling` and `scaling` to choose.
"""

import multiprocessing
import resource
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import jax
import numpy as np
import statsmodels.api as sm

import jaxbayes as jb
from benchmarks.accuracy import compute_min_ess
from benchmarks.timing import print_table, timed, warm_seconds
from jaxbayes import distributions as dist

SIGMA = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
PEER_COUNT = 100
"""The loop and NumPyro run this many data sets, and every ESS is averaged over them."""
ROW_COUNT, PREDICTOR_COUNT = 200, 5
PEERS = {"logit": sm.Logit, "Poisson": sm.Poisson}
LIKELIHOODS = {
    "logit": lambda X, b: dist.Bernoulli(logits=X @ b),
    "Poisson": lambda X, b: dist.Poisson(log_rate=X @ b),
}


def simulate_data(family, count, is_design_shared):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1 if is_design_shared else count, ROW_COUNT, PREDICTOR_COUNT + 1))
    X[..., 0] = 1
    b = np.r_[0.5, rng.normal(size=PREDICTOR_COUNT) / (1.5 * PREDICTOR_COUNT**0.5)]
    eta = np.broadcast_to(X @ b, (count, ROW_COUNT))
    y = (
        1.0 * (rng.logistic(size=eta.shape) < eta)
        if family == "logit"
        else rng.poisson(np.exp(eta))
    )
    return {"X": X[0] if is_design_shared else X, "y": y}


def fit_batch(family, data):
    model = jb.Model({"b": dist.Flat(shape=PREDICTOR_COUNT + 1)}, {"y": LIKELIHOODS[family]})
    fit = jb.mle(model, data, batch=["X", "y"] if data["X"].ndim == 3 else ["y"])
    return fit.estimate["b"], fit.stderr()["b"]


def fit_in_loop(family, data):
    designs = np.broadcast_to(data["X"], (*data["y"].shape, PREDICTOR_COUNT + 1))
    fits = (PEERS[family](y, X).fit(disp=0) for X, y in zip(designs, data["y"], strict=True))
    return np.stack([(fit.params, fit.bse) for fit in fits], 1)


def fits(count=10_000):
    def measure(family, is_design_shared):
        data = simulate_data(family, count, is_design_shared)
        actual, first = timed(partial(fit_batch, family, data))
        warm = warm_seconds(partial(fit_batch, family, data), 3)
        expected, peer = timed(partial(fit_in_loop, family, data))
        np.testing.assert_allclose(actual, expected, atol=1e-6)
        return family, "y" if is_design_shared else "X, y", first, warm, peer, peer / warm

    header = [f"{count:,} fits", "batch", "first call, s", "warm, s", "statsmodels, s", "speed-up"]
    print_table(header, (measure(name, shared) for name in PEERS for shared in (True, False)))


def build_sampling_case(name, count):
    """Our model, the same in NumPyro with non-centered effects, shared data, and observations."""
    import numpyro
    from numpyro import distributions as numpyro_dist

    if name == "logistic":
        data = simulate_data("logit", count, True)
        prior = {"b": dist.Normal(0, 2.5).expand(PREDICTOR_COUNT + 1)}

        def logistic(X, y):
            b = numpyro.sample("b", numpyro_dist.Normal(0, 2.5).expand([X.shape[1]]))
            numpyro.sample("y", numpyro_dist.Bernoulli(logits=X @ b), obs=y)

        return jb.Model(prior, {"y": LIKELIHOODS["logit"]}), logistic, {"X": data["X"]}, data["y"]

    def schools(sigma, y):
        mu = numpyro.sample("mu", numpyro_dist.Normal(0, 5))
        tau = numpyro.sample("tau", numpyro_dist.HalfCauchy(5))
        z = numpyro.sample("z", numpyro_dist.Normal().expand([8]))
        theta = numpyro.deterministic("theta", mu + tau * z)
        numpyro.sample("y", numpyro_dist.Normal(theta, sigma), obs=y)

    prior = {"mu": dist.Normal(0, 5), "tau": dist.HalfCauchy(5)}
    prior["theta"] = lambda mu, tau: dist.Normal(mu, tau).expand(8)
    model = jb.Model(prior, {"y": lambda theta, sigma: dist.Normal(theta, sigma)})
    y = np.random.default_rng(0).normal(4, np.hypot(SIGMA, 4), (count, 8))
    return model, schools, {"sigma": SIGMA}, y


def sample_batch(model, shared, y):
    """The draws, with the data sets along the third axis. The warning lists a few of them."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jb.ConvergenceWarning)
        return jb.sample(model, shared | {"y": y}, batch="y", seed=0).variables


def sample_in_loop(model, shared, y):
    density = jb.build_log_density(model, shared | {"y": y[0]})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jb.ConvergenceWarning)
        runs = [jb.sample(density.replace_data({"y": row}), seed=k) for k, row in enumerate(y)]
    return {name: np.stack([run[name] for run in runs], 2) for name in model.prior}


def compile_numpyro(model, shared, y):
    """Four chains of NUTS for each data set, all under `vmap` in one program."""
    from numpyro.infer import MCMC, NUTS

    def run_chain(key, y):
        mcmc = MCMC(NUTS(model), num_warmup=1000, num_samples=1000, progress_bar=False)
        mcmc.run(key, **shared, y=y)
        return mcmc.get_samples()

    keys = jax.random.split(jax.random.PRNGKey(0), (len(y), 4))
    run = jax.vmap(jax.vmap(run_chain, (0, None)), out_axes=2)
    return partial(jax.jit(run).lower(keys, y).compile(), keys, y)


def sampling(count=1000):
    def measure(name):
        model, peer_model, shared, y = build_sampling_case(name, count)
        _, first = timed(partial(sample_batch, model, shared, y))
        sample_in_loop(model, shared, y[:10])
        runs = {
            "batch": (partial(sample_batch, model, shared, y), count),
            "loop": (partial(sample_in_loop, model, shared, y[:PEER_COUNT]), PEER_COUNT),
            "NumPyro": (compile_numpyro(peer_model, shared, y[:PEER_COUNT]), PEER_COUNT),
        }
        means = []
        for sampler, (run, size) in runs.items():
            draws, seconds = timed(run)
            draws = {key: np.asarray(draws[key])[:, :, :PEER_COUNT] for key in model.prior}
            each = ({key: x[:, :, k] for key, x in draws.items()} for k in range(PEER_COUNT))
            ess = np.mean([compute_min_ess(one, model.prior) for one in each])
            means.append(np.concatenate([(x.mean((0, 1))).ravel() for x in draws.values()]))
            sds = np.concatenate([x.std((0, 1)).ravel() for x in draws.values()])
            np.testing.assert_array_less(abs(means[-1] - means[0]), 0.25 * sds)
            first_call = first if sampler == "batch" else ""
            yield name, sampler, first_call, 1e3 * seconds / size, ess, ess * size / seconds

    header = ["model", "sampler", "first call, s", "ms for each data set", "ESS", "ESS/s"]
    print_table(header, (row for name in ("schools", "logistic") for row in measure(name)))


def measure_scaling(call, count):
    if call == "mle":
        data = simulate_data("logit", count, True)
        seconds = warm_seconds(partial(fit_batch, "logit", data), 3)
    else:
        model, _, shared, y = build_sampling_case("schools", count)
        seconds = warm_seconds(partial(sample_batch, model, shared, y), 1)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    return call, f"{count:,}", seconds, 1e6 * seconds / count, peak


def scaling():
    cases = [("mle", 10_000), ("mle", 100_000), ("sample", 200), ("sample", 2000)]
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        header = ["call", "data sets", "warm, s", "µs for each", "peak of the process, MB"]
        print_table(header, pool.map(measure_scaling, *zip(*cases, strict=True)))


if __name__ == "__main__":
    # A child process starts with the peak memory of its parent, so that part goes first.
    for part in (scaling, fits, sampling):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
            print()
