"""What the search for modes adds to the time of a call.

Run `python -m benchmarks.mode_search`, with any of `warm`, `cold` and `fits` to choose. The
baseline is the same call with the search skipped, as if the density were proved unimodal.
"""

import argparse
import contextlib
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from unittest import mock

import jax.numpy as jnp
import numpy as np

import jaxbayes as jb
from benchmarks.posteriors import MODELS, load
from benchmarks.timing import print_table, timed
from jaxbayes import distributions as dist
from jaxbayes import supports

SEED_COUNT = 9


@contextlib.contextmanager
def skip_search():
    with (
        mock.patch("jaxbayes.optimize.modes.is_unimodal", lambda *_: True),
        mock.patch("jaxbayes.optimize.driver.is_unimodal", lambda *_: True),
    ):
        yield


def time_call(call, searches):
    with contextlib.nullcontext() if searches else skip_search():
        return timed(call)[1]


def compare_warm(calls):
    """Return the median ms without and with the search, from alternating calls."""
    calls[0]()
    pairs = [[1e3 * time_call(call, searches) for searches in (False, True)] for call in calls]
    return [statistics.median(times) for times in zip(*pairs, strict=True)]


def measure_warm(names):
    for name in names:
        sample = partial(jb.sample, MODELS[name], load(name)[0])
        before, after = compare_warm([partial(sample, seed=seed) for seed in range(SEED_COUNT)])
        yield name, before, after, after - before, after / before


def time_first_sample(name, searches):
    return time_call(partial(jb.sample, MODELS[name], load(name)[0], seed=0), searches)


def measure_cold(names):
    """Time the first call in a new process, without its imports."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for name in names:
            before, after = (1e3 * x for x in pool.map(time_first_sample, [name] * 2, (0, 1)))
            yield name, before, after, after - before, after / before


def measure_fits(_):
    rng, x = np.random.default_rng(0), np.linspace(0, 5, 100)
    real, positive = dist.Flat(), dist.Flat(supports.positive)
    prior = {"a": real, "b": real, "s": positive}
    cases = {
        "linear regression": (lambda a, b, s, x: dist.Normal(a + b * x, s), x),
        "Student t regression": (lambda a, b, s, x: dist.StudentT(4, a + b * x, s), x),
        "exponential decay": (lambda a, b, s, x: dist.Normal(a * jnp.exp(b * x), s), 3 / np.exp(x)),
        "sinusoid": (lambda a, b, s, x: dist.Normal(a * jnp.sin(b * x), s), np.sin(9 * x)),
    }
    for name, (likelihood, mean) in cases.items():
        model, data = jb.Model(prior, {"y": likelihood}), {"x": x, "y": rng.normal(mean, 0.2)}
        call = partial(jb.mle, model, data)
        with contextlib.suppress(jb.Error):  # Without the search, there may be no maximum.
            before, after = compare_warm([call] * SEED_COUNT)
            yield name, before, after, after - before, after / before


if __name__ == "__main__":
    parts = {"warm": measure_warm, "cold": measure_cold, "fits": measure_fits}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=list(parts))
    parser.add_argument("--posteriors", nargs="*", default=list(MODELS))
    options = parser.parse_args()
    for part in options.parts or parts:
        header = [part, "without, ms", "with, ms", "added, ms", "ratio"]
        print_table(header, parts[part](options.posteriors))
        print()
