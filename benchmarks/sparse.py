"""A logistic regression on a sparse matrix with 5,000 columns and 10 entries a row.

Each size runs in a new process. The peer is the same density with JAX's own `BCOO` matrix.
"""

import argparse
import contextlib
import resource

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

import jaxbayes as jb
from benchmarks.timing import print_table, timed, warm_seconds
from benchmarks.workers import Worker
from jaxbayes import distributions as dist

COLUMN_COUNT, ROW_ENTRY_COUNT = 5000, 10


class SparseRunner:
    def __init__(self, row_count):
        rng, entry_count = np.random.default_rng(0), row_count * ROW_ENTRY_COUNT
        offsets = np.arange(0, entry_count + 1, ROW_ENTRY_COUNT)
        parts = rng.normal(size=entry_count), rng.integers(COLUMN_COUNT, size=entry_count), offsets
        self.matrix = sparse.csr_array(parts, shape=(row_count, COLUMN_COUNT))
        self.beta = rng.normal(0, 0.3, COLUMN_COUNT)
        self.y = 1 * (rng.logistic(self.matrix @ self.beta) > 0)

    def measure_gradient(self):
        """The seconds to build the density, the ms of a gradient, and the peak MB."""
        model = jb.Model(
            {"beta": dist.Normal(0, 1).expand(COLUMN_COUNT)},
            {"y": lambda X, beta: dist.Bernoulli(logits=X @ beta)},
        )
        density, seconds = timed(
            lambda: jb.build_log_density(model, {"X": self.matrix, "y": self.y})
        )
        milliseconds = self._time_gradient(lambda beta, density: density(beta), density)
        return seconds, milliseconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3

    def measure_peer(self):
        from jax.experimental.sparse import BCOO

        def compute_log_density(beta, matrix, y):
            logits = matrix @ beta
            return jnp.sum(y * logits - jax.nn.softplus(logits)) - beta @ beta / 2

        return self._time_gradient(compute_log_density, BCOO.from_scipy_sparse(self.matrix), self.y)

    def _time_gradient(self, function, *arguments):
        compiled, arguments = jax.jit(jax.value_and_grad(function)), jax.device_put(arguments)
        return 1e3 * warm_seconds(lambda: compiled(self.beta, *arguments))


def measure_size(row_count):
    with contextlib.closing(Worker("benchmarks.sparse.SparseRunner", row_count)) as worker:
        seconds, milliseconds, megabytes = worker.call("measure_gradient")
        peer = worker.call("measure_peer")
    nanoseconds = 1e6 * milliseconds / (row_count * ROW_ENTRY_COUNT)
    return (
        f"{row_count:,}",
        seconds,
        megabytes,
        milliseconds,
        nanoseconds,
        peer,
        peer / milliseconds,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("row_counts", nargs="*", type=int, default=[10**5, 10**6, 2 * 10**6])
    header = ["rows", "build, s", "peak MB", "gradient, ms", "ns an entry", "BCOO, ms", "ratio"]
    print_table(header, map(measure_size, parser.parse_args().row_counts))


if __name__ == "__main__":
    main()
