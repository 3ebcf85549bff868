"""Mixed models against lme4, glmmTMB and mixedlm.

    python -m benchmarks.mixed [--rscript PATH] [--cases NAME ...] [--scaling]

A fit is timed whole, from the formula to the standard errors, in CPU time. Each package runs in a
process of its own, one after the other. R needs lme4, glmmTMB and jsonlite.
"""

import argparse
import statistics
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import jaxbayes as jb
from benchmarks.mixed_cases import CASES, load_case
from benchmarks.timing import SHARED, print_table

DIRECTORY = SHARED / "reference" / "mixed"
PEERS = ("lme4", "glmmTMB", "mixedlm")
REPEAT_SECONDS = 0.6
"""A peer's fit is repeated up to 7 times within this budget. A slower one is timed once."""
SKIPPED_DATA = {"lme4": "salamanders", "glmmTMB": "insteval", "mixedlm": "salamanders"}
"""Left out: the slow `glmer.nb`, and glmmTMB on the largest linear model. mixedlm does not estimate
the negative binomial's dispersion, and only glmmTMB has zero inflation."""
SMALL_SECONDS = 0.05


def build_jaxbayes_call(name):
    regression, frame, options, _ = load_case(DIRECTORY, name)

    def call():
        fit = regression.fit(frame, **options)
        fit.stderr()
        return fit.log_likelihood

    return call


def build_mixedlm_call(name):
    import mixedlm

    _, frame, options, reference = load_case(DIRECTORY, name)
    formula = reference["formula"].replace("cbind(incidence, size - incidence)", "incidence / size")

    def call():
        if reference["family"] == "gaussian":
            fit = mixedlm.lmer(formula, frame, REML=options["reml"])
        else:
            family = getattr(mixedlm.families, reference["family"].capitalize())()
            fit = mixedlm.glmer(formula, frame, family, nAGQ=options["node_count"])
        fit.vcov()
        return float(fit.logLik())

    return call


def time_call(call):
    """The result, and the CPU seconds of all threads."""
    start = time.process_time()
    return call(), time.process_time() - start


def run_worker(package, names):
    warnings.simplefilter("ignore")
    for name in names:
        call = (build_jaxbayes_call if package == "jaxbayes" else build_mixedlm_call)(name)
        log_likelihood, first = time_call(call)
        times = [time_call(call)[1]] if package == "jaxbayes" or first < REPEAT_SECONDS else [first]
        times += [time_call(call)[1] for _ in range(min(6, int(REPEAT_SECONDS / times[0])))]
        print(name, first, statistics.median(times), log_likelihood, flush=True)


def time_package(package, names, rscript):
    """The first time, the warm time and the log likelihood of each case."""
    names = [name for name in names if name.split("/")[0] != SKIPPED_DATA.get(package)]
    command = [sys.executable, "-m", "benchmarks.mixed", "--worker", package, "--cases", *names]
    if package in ("lme4", "glmmTMB"):
        script = Path(__file__).with_suffix(".R")
        command = [rscript, script, package, DIRECTORY, str(REPEAT_SECONDS), *names]
    output = subprocess.run(command, stdout=subprocess.PIPE).stdout
    sys.stderr.write(f"{package}\n{output.decode()}")
    rows = (line.split() for line in output.decode().replace(" NA ", " nan ").splitlines())
    return {name: list(map(float, values)) for name, *values in rows}


def compare_packages(names, rscript):
    mixed = [name for name in names if not name.startswith(("insurance", "housing"))]
    results = {package: time_package(package, mixed, rscript) for package in PEERS}
    rows, ratios = [], []
    for name, (first, warm, log_likelihood) in time_package("jaxbayes", names, rscript).items():
        peers = [results[package].get(name) for package in PEERS]
        best = min((x[1] for x in peers if x), default=None)
        ratios += [best / warm] * (best is not None and best > SMALL_SECONDS)
        times = [1e3 * x[1] if x else "" for x in peers]
        gaps = " ".join(f"{log_likelihood - x[2]:.1g}" for x in peers if x)
        rows.append([name, 1e3 * first, 1e3 * warm, *times, best / warm if best else "", gaps])
    print_table(
        ["case", "first call, ms", "warm, ms", *PEERS, "ratio", "log likelihood gaps"], rows
    )
    if ratios:
        print(f"\nWhere the best peer takes over 50 ms: {statistics.geometric_mean(ratios):.2f}")


def measure_scaling():
    """Ten rows in each group, and ten groups in each site."""
    for row_count in (10**4, 10**5, 10**6):
        rng = np.random.default_rng(0)
        group, x = np.arange(row_count) // 10, rng.normal(size=row_count)
        effects = [rng.normal(0, 0.5, codes[-1] + 1)[codes] for codes in (group, group // 10)]
        y = rng.normal(0.3 * x + sum(effects))
        frame = pd.DataFrame({"y": y, "x": x, "group": group, "site": group // 10})
        for formula in ("y ~ x + (x | group)", "y ~ x + (1 | site/group)"):
            regression = jb.Regression(formula)
            times = [time_call(lambda: regression.fit(frame).stderr())[1] for _ in range(2)]  # noqa: B023
            yield formula.replace("|", r"\|"), f"{row_count:,}", *times


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rscript", default="Rscript")
    parser.add_argument("--cases", nargs="+", default=CASES, choices=CASES)
    parser.add_argument("--scaling", action="store_true")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        run_worker(arguments.worker, arguments.cases)
    elif arguments.scaling:
        print_table(["formula", "rows", "first call, s", "warm, s"], measure_scaling())
    else:
        compare_packages(arguments.cases, arguments.rscript)
