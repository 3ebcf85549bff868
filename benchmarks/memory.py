"""Resident memory of one process that fits many distinct models, each on data of a new shape."""

import argparse
import contextlib
import gc
import time
import warnings
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import psutil

import jaxbayes as jb
from benchmarks.timing import CompilationCounter, print_table
from benchmarks.workers import CHECKOUT, Worker
from jaxbayes import distributions as dist

REPORT_COUNT = 10
CALLS = {"sample": lambda model, data: jb.sample(model, data, seed=0, draws=200), "mle": jb.mle}


def build_problem(index):
    """A regression whose trace and number of rows both depend on `index`."""
    rng, row_count = np.random.default_rng(index), 20 + index
    functions = [(jnp.sin, jnp.tanh)[int(bit)] for bit in f"{index:b}"]

    def build_likelihood(intercept, slope, x):
        for function in functions:
            x = function(x)
        return dist.Normal(intercept + slope * x, 1)

    prior = {"intercept": dist.Normal(0, 5), "slope": dist.Normal(0, 5)}
    data = {"x": rng.normal(size=row_count), "y": rng.normal(size=row_count)}
    return jb.Model(prior, {"y": build_likelihood}), data


class MemoryRunner:
    def __init__(self, call_name):
        warnings.simplefilter("ignore", jb.ConvergenceWarning)
        self._call, self._compilations = CALLS[call_name], CompilationCounter()

    def fit_models(self, indices):
        for index in indices:
            self._call(*build_problem(index))
        gc.collect()
        megabytes = psutil.Process().memory_info().rss / 1e6
        return indices[-1] + 1, megabytes, self._compilations.count, time.process_time()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=200)
    parser.add_argument("--call", choices=CALLS, default="sample")
    parser.add_argument("--checkout", type=Path, default=CHECKOUT, help="by default this one")
    options = parser.parse_args()
    batches = np.array_split(np.arange(options.models), min(REPORT_COUNT, options.models))
    worker = Worker("benchmarks.memory.MemoryRunner", options.call, checkout=options.checkout)
    with contextlib.closing(worker):
        rows = (worker.call("fit_models", indices.tolist()) for indices in batches)
        print_table(["models", "RSS, MB", "compilations", "CPU s"], rows)


if __name__ == "__main__":
    main()
