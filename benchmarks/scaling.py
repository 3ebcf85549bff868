"""How time and memory grow at ten times the size, for the default method and for many chains.

The posteriors are a simulated logistic regression with 7 predictors and a Poisson hierarchy with
three rows to a group. Each row of a table is a new process, whose peak memory is that of the host.
"""

import dataclasses
import functools
import multiprocessing
import resource
import sys
import warnings

import numpy as np

import jaxbayes as jb
from benchmarks.posteriors import MODELS, logistic_data
from benchmarks.timing import print_table, timed
from jaxbayes import distributions as dist
from jaxbayes.mcmc.options import SamplingOptions
from jaxbayes.mcmc.sample import run_sampler
from jaxbayes.model import build_log_density

DRAWS = 100


def peak_megabytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def hierarchy(groups):
    rng = np.random.default_rng(0)
    model = jb.Model(
        prior={
            "mu": dist.Normal(0, 5),
            "tau": dist.HalfNormal(1),
            "a": lambda mu, tau: dist.Normal(mu, tau).expand(groups),
        },
        likelihood={"y": lambda a, group: dist.Poisson(log_rate=a[group])},
    )
    group = rng.integers(groups, size=3 * groups)
    return model, {"group": group, "y": rng.poisson(rng.lognormal(0.5, 0.5, groups)[group])}


def regression(rows):
    return MODELS["wells"], logistic_data(np.random.default_rng(0), rows, 7)


def by_default(make, size, draws):
    model, data = make(size)
    with warnings.catch_warnings(action="ignore", category=jb.ConvergenceWarning):
        jb.sample(model, data, seed=0, draws=10)
    result, seconds = timed(lambda: jb.sample(model, data, seed=0, draws=draws))
    steps = float(result.stats["n_steps"].mean())
    return make.__name__, f"{size:,}", f"{draws:,}", seconds, steps, peak_megabytes()


def in_lock_step(chains, rows, thin):
    """The time of a whole warm call, for each gradient of all the chains."""
    target = build_log_density(*regression(rows))
    options = SamplingOptions(seed=0, chains=chains, draws=DRAWS, warmup=100 * thin, thin=thin)
    run_unchecked = functools.partial(run_sampler, target, diagnose=lambda draws, *_: draws)
    run_unchecked(dataclasses.replace(options, draws=1, warmup=1))
    draws, seconds = timed(lambda: run_unchecked(options))
    each = seconds * chains / draws.attrs["gradient_count"]
    iterations, peak = f"{(100 + DRAWS) * thin:,}", peak_megabytes()
    return f"{chains:,}", f"{rows:,}", iterations, 1e3 * each, 1e9 * each / (chains * rows), peak


def main():
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        jobs = [
            (regression, 30_000, 1000),
            (regression, 300_000, 1000),
            (regression, 30_000, 10_000),
        ]
        jobs += [(hierarchy, 1000, 1000), (hierarchy, 10_000, 1000)]
        header = ["model", "rows or groups", "draws", "warm, s", "gradients a draw", "peak MB"]
        print_table(header, (pool.apply(by_default, job) for job in jobs))
        print()
        sizes = [(256, 3000, 1), (2560, 3000, 1), (256, 30_000, 1), (256, 3000, 10)]
        header = ["chains", "rows", "iterations", "ms a gradient", "ns a chain and row", "peak MB"]
        print_table(header, (pool.apply(in_lock_step, size) for size in sizes))


if __name__ == "__main__":
    main()
