"""Converted NumPyro and PyMC models, beside native ones and each library's best sampler.

Warm: ESS per second as in `benchmarks.suite`, as the median over seeds; a run of jaxbayes with
wrong moments counts as zero. Cold: the seconds from a new process to draws. `--agreement` compares
the posteriors of `benchmarks.galleries` with those of each library's own sampler.
"""

import argparse
import math
import time

from benchmarks import posteriors, suite
from benchmarks.timing import print_table

PEERS = {"numpyro": "numpyro", "pymc": "nutpie"}


def time_warm(name, libraries, options):
    def get_speed(sampler, label, best=0.0):
        runs = suite.work(sampler, name, options.seeds, options.limit, label=label, best=best)[0]
        return suite.speed(runs, label)

    cells = [native := get_speed("jaxbayes", "jaxbayes")]
    for library in libraries:
        converted, peer = get_speed(f"converted_{library}", "jaxbayes"), PEERS[library]
        modes = [x for x in suite.RIVALS.get(name, ()) if suite.SAMPLERS[x] == peer]
        speeds = [0.0]
        for mode in modes or suite.MODES[peer]:
            speed = get_speed(peer, mode, max(speeds))
            # A peer that reaches the limit is bounded by 4,000 effective draws in that time.
            speeds.append(4000 / options.limit if math.isnan(speed) else speed)
        cells += [converted, max(speeds), converted / native, converted / max(speeds)]
    return cells


def time_cold(name, libraries, options):
    cells = []
    for library in libraries:
        ours = suite.cold_seconds(f"converted_{library}", name, options.limit, label="jaxbayes")
        theirs = suite.cold_seconds(PEERS[library], name, options.limit)
        cells += [ours, theirs, ours / theirs]
    return cells


def print_timings(libraries, options):
    columns = ["converted {}", "its sampler", *([] if options.cold else ["÷ native"]), "÷ sampler"]
    header = [x.format(library) for library in libraries for x in columns]

    def generate_rows():
        figures = []
        for name in options.names or posteriors.MODELS:
            figures.append((time_cold if options.cold else time_warm)(name, libraries, options))
            yield [name, *figures[-1]]
        yield ["geometric mean", *map(suite.overall, zip(*figures, strict=True))]

    print_table(["posterior", *([] if options.cold else ["native"]), *header], generate_rows())
    print("", *suite.notes, sep="\n")


def generate_agreement_rows(library, names):
    import jaxbayes as jb
    from benchmarks import accuracy
    from benchmarks.galleries import samplers

    for name in names or samplers.get_names(library):
        model, data, sample_reference = samplers.load_model(library, name)
        start = time.perf_counter()
        draws = jb.sample(model, data, seed=0)
        seconds = time.perf_counter() - start
        reference = {k: x for k, x in sample_reference().items() if x.std((0, 1)).min() > 1e-9}
        error = accuracy.worst_error(draws, accuracy.moments(reference))
        yield [library, name, seconds, len(reference), error]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="posteriors or further models; by default ten")
    parser.add_argument("--libraries", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--cold", action="store_true")
    parser.add_argument("--agreement", action="store_true")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--limit", type=int, default=60, help="the seconds that one run may take")
    options = parser.parse_args()
    if not options.agreement:
        return print_timings(options.libraries, options)
    rows = (row for x in options.libraries for row in generate_agreement_rows(x, options.names))
    return print_table(["library", "model", "seconds", "variables", "worst error"], rows)


if __name__ == "__main__":
    main()
