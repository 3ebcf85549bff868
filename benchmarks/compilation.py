"""How compile time grows with the number of entries, and which changes to a model compile again.

The model has one scalar Beta prior and one Binomial observation for each entry. Each size runs in a
new process, whose CPU seconds include the imports and the first `jb.sample`.
"""

import argparse
import contextlib
import time
from pathlib import Path

import jaxbayes as jb
from benchmarks.timing import CompilationCounter, print_table
from benchmarks.workers import CHECKOUT, Worker
from jaxbayes import distributions as dist

ENTRY_COUNTS = [25, 50, 100, 250, 500]


class EntriesRunner:
    def __init__(self, entry_count):
        self._indices, self._compilations = range(entry_count), CompilationCounter()

    def sample_new_model(self, concentration):
        """The CPU seconds of the process so far, and the compilations in this call."""
        model = jb.Model(
            {f"p{k}": dist.Beta(concentration, 1.0) for k in self._indices},
            {f"y{k}": jb.bind(lambda p: dist.Binomial(10, p), p=f"p{k}") for k in self._indices},
        )
        initial_count = self._compilations.count
        jb.sample(model, {f"y{k}": 3 for k in self._indices}, seed=0)
        return time.process_time(), self._compilations.count - initial_count


def measure_compilation(entry_count, checkout):
    worker = Worker("benchmarks.compilation.EntriesRunner", entry_count, checkout=checkout)
    with contextlib.closing(worker):
        results = [worker.call("sample_new_model", value) for value in (1.0, 1.0, 1.5)]
    seconds, counts = zip(*results, strict=True)
    return entry_count, seconds[0], 1e3 * seconds[0] / entry_count, *counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entry_counts", nargs="*", type=int, default=ENTRY_COUNTS)
    parser.add_argument("--checkout", type=Path, default=CHECKOUT, help="by default this one")
    options = parser.parse_args()
    header = ["entries", "CPU s", "ms an entry", "compilations", "model rebuilt", "prior changed"]
    print_table(header, (measure_compilation(n, options.checkout) for n in options.entry_counts))


if __name__ == "__main__":
    main()
