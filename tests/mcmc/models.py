"""A model with a known posterior, shared by these tests and the processes that they start."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from scipy import stats

import jaxbayes as jb
from jaxbayes import distributions as dist


def build_counts_model(shape=2):
    return jb.Model(
        prior={"rate": dist.Gamma(shape, 1).expand(2)},
        derived={"total": lambda rate: rate.sum(), "is_first": lambda rate: rate[0] > rate[1]},
        likelihood={"x": lambda rate: dist.Poisson(rate)},
    )


COUNTS = build_counts_model()
DATA = {"x": np.array([[1, 4], [0, 6], [2, 3]])}
POSTERIOR = stats.gamma(2 + DATA["x"].sum(axis=0), scale=1 / 4)


def sample(seed=0, **options):
    return jb.sample(COUNTS, DATA, seed=seed, **options)


def assert_identical(actual, expected):
    np.testing.assert_equal(actual.variables, expected.variables)
    np.testing.assert_equal(actual.stats, expected.stats)


def start_process(code, *arguments, **environment):
    """A new Python process that has `np`, `jax`, `jb`, `sys` and this module as `models`."""
    imports = "import sys, jax, numpy as np, jaxbayes as jb; from tests.mcmc import models\n"
    return subprocess.Popen(
        [sys.executable, "-c", imports + code, *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"JAX_PLATFORMS": "cpu"} | environment,
        stdout=subprocess.PIPE,
        text=True,
    )


def wait_for_processes(*processes):
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(processes)
    return outputs
