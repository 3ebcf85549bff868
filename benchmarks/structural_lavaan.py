"""SEM estimators against lavaan and semopy, each case in a new process.

    python -m benchmarks.structural_lavaan RSCRIPT [cases] [items]

`RSCRIPT` is an Rscript with lavaan and jsonlite. A call goes from the syntax to the parameter table
and the fit indices, and is timed in CPU seconds: set OPENBLAS_NUM_THREADS=1. `cases`
needs the reference data in ../shared.
"""

import importlib
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

REFERENCE = Path(__file__).resolve().parents[2] / "shared/reference/lavaan"
CASES = ("growth", "groups", "mlm", "mlr", "mlr_missing", "cluster", "wlsmv")
SEMOPY_OBJECTIVES = {"mlr": "MLW", "mlr_missing": "FIML"}
"""semopy has sandwich errors, but no scaled test. Its DWLS raises a TypeError."""


def load_fitter(library, job):
    """Import the library, and return a function from a frame to the unscaled chi-square."""
    if library == "jaxbayes":
        build_model = importlib.import_module("jaxbayes").SEM
        options = {name.removeprefix("group."): x for name, x in job["options"].items()}

        def fit_jaxbayes(frame):
            fit = build_model(job["syntax"], growth=job["call"] == "growth", **options).fit(frame)
            fit.summary()
            return fit.indices["chi_square"]

        return fit_jaxbayes
    semopy = importlib.import_module("semopy")

    def fit_semopy(frame):
        model = semopy.Model(job["syntax"])
        model.fit(frame, obj=job["objective"])
        model.inspect(se_robust=True)

    return fit_semopy


def time_in_this_process(library, job):
    frame, start = pd.read_csv(job["csv"]), time.process_time()
    fit = load_fitter(library, job)
    result = {"import": time.process_time() - start, "seconds": []}
    for _ in range(job["call_count"]):
        start = time.process_time()
        result["chi_square"] = fit(frame)
        result["seconds"].append(time.process_time() - start)
    return result | {"megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}


def time_in_new_process(library, job, rscript):
    command = [sys.executable, "-m", "benchmarks.structural_lavaan", "--worker", library]
    if library == "lavaan":
        command = [rscript, Path(__file__).with_suffix(".R")]
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(job, file)
        file.flush()
        return json.loads(subprocess.check_output([*command, file.name], text=True))


def compare_with_lavaan(job, rscript):
    ours, theirs = (time_in_new_process(x, job, rscript) for x in ("jaxbayes", "lavaan"))
    assert abs(ours["chi_square"] / theirs["chi_square"] - 1) < 1e-4, (ours, theirs)
    return ours, theirs


def generate_case_rows(rscript):
    for name in CASES:
        case = json.loads((REFERENCE / f"{name}.json").read_text())
        job = {"call": case["function"], "syntax": "\n".join(case["syntax"]), "call_count": 4}
        job |= {"options": case["options"], "csv": str(REFERENCE / case["data"])}
        runs = list(compare_with_lavaan(job, rscript))
        if name in SEMOPY_OBJECTIVES:
            job |= {"objective": SEMOPY_OBJECTIVES[name], "call_count": 2}
            runs.append(time_in_new_process("semopy", job, rscript))
        first = [1e3 * run["seconds"][0] for run in runs]
        warm = [1e3 * statistics.median(run["seconds"][1:]) for run in runs]
        timings = [x for y in (first, warm) for x in (*y, "")[:3]]
        ratios = [min(x[1:]) / x[0] for x in (first, warm)]
        yield name, *timings, *ratios, runs[0]["import"], runs[1]["import"]


def generate_item_rows(rscript):
    from benchmarks.structural import simulate_simple_structure

    syntax, responses = simulate_simple_structure(6, 10, 5000)
    frame = responses.apply(np.digitize, bins=[-1.2, -0.4, 0.4, 1.2]) + 1
    with tempfile.NamedTemporaryFile("w", suffix=".csv") as file:
        frame.to_csv(file.name, index=False)
        job = {"call": "cfa", "syntax": syntax, "call_count": 1, "csv": file.name}
        ours, theirs = compare_with_lavaan(job | {"options": {"ordered": list(frame)}}, rscript)
    seconds = ours["seconds"][0], theirs["seconds"][0]
    yield "60 items, 5,000 rows", *seconds, seconds[1] / seconds[0], ours["megabytes"]


TIMINGS = [f"{x}: {y}, ms" for x in ("first", "warm") for y in ("jaxbayes", "lavaan", "semopy")]
TABLES = {
    "cases": (
        ["case", *TIMINGS, "first ratio", "warm ratio", "import jaxbayes, s", "import lavaan, s"],
        generate_case_rows,
    ),
    "items": (["model", "jaxbayes, s", "lavaan, s", "ratio", "peak MB"], generate_item_rows),
}

if __name__ == "__main__":
    if sys.argv[1] == "--worker":
        job = json.loads(Path(sys.argv[3]).read_text())
        print(json.dumps(time_in_this_process(sys.argv[2], job)))
    else:
        from benchmarks.timing import print_table

        for table in sys.argv[2:] or TABLES:
            print_table(TABLES[table][0], TABLES[table][1](sys.argv[1]))
