"""`jb.sample` beside nutpie, CmdStan and NumPyro on ten posteriors.

Warm: the least ESS over the wall time of a whole call on a compiled model, warm-up included, as the
median of several seeds. A run of jaxbayes whose moments are wrong has speed zero. A peer's mode
gets no more seeds if its first is under a third of the best peer's speed. One that runs past the
limit is shown as a bound: every draw effective, within the limit.

Cold: the seconds from the start of a new process to draws in hand, with no compilation cache,
as the median of several runs in which the samplers take turns.

Wide: the warm figure on the twelve models of `benchmarks.wide`, from one seed, beside the peers
that are quickest on each. They have no reference, so each peer's moments are held against ours.
"""

import argparse
import contextlib
import importlib.util
import json
import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from statistics import geometric_mean, median

from benchmarks import posteriors, wide
from benchmarks.accuracy import TOLERANCE
from benchmarks.samplers import Size
from benchmarks.timing import print_table

MODES = {
    "nutpie": ["nutpie diagonal", "nutpie low-rank"],
    "cmdstan": ["CmdStan diagonal", "CmdStan dense"],
    "numpyro": ["NumPyro"],
}
RIVALS = {
    "multilevel": ["nutpie diagonal"],
    "horseshoe": ["nutpie diagonal"],
    "volatility": ["NumPyro"],
    "hmm": ["NumPyro dense"],
    "ode": ["NumPyro dense"],
    "network": ["nutpie diagonal"],
    "ordinal": ["nutpie low-rank"],
    "survival": ["nutpie low-rank", "NumPyro dense"],
    "million": ["nutpie low-rank"],
    "groups": ["nutpie diagonal"],
    "correlated": ["nutpie diagonal"],
    "crossed": ["nutpie low-rank"],
}
"""The modes that `--wide` runs, unless `--modes` names others."""
SAMPLERS = {mode: peer for peer, modes in MODES.items() for mode in modes}
SAMPLERS["NumPyro dense"] = "numpyro"
WIDE_MODES = [mode for mode, peer in SAMPLERS.items() if peer != "cmdstan"]
SHORTENED = {"million": Size(chains=2, draws=100, warmup=80)}
"""Where a peer's whole run would take many minutes, it makes a tenth of one on each core."""
notes = []


def work(sampler, name, seeds, limit, environment=(), **changes):
    """The runs of one sampler on one posterior, from a new process, and whether time ran out."""
    data, reference = (wide if name in wide.MODELS else posteriors).load(name)
    job = {
        "sampler": sampler,
        "label": MODES.get(sampler, [sampler])[0],
        "size": Size(),
        "best": 0.0,
    }
    job |= {"name": name, "data": data, "reference": reference, "seeds": seeds, "limit": limit}
    job = pickle.dumps(job | changes)
    command = [sys.executable, "-m", "benchmarks.samplers.worker"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | dict(environment), **pipes) as process:
        try:
            lines = process.communicate(job)[0].decode().splitlines()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    is_late = process.returncode == -signal.SIGALRM
    if process.returncode:
        how = f"ran past {limit} s" if is_late else "failed"
        notes.append(f"A run of {changes.get('label', sampler)} on {name} {how}.")
    return [json.loads(line) for line in lines if line.startswith("{")], is_late


def speed(runs, mode):
    speeds = [
        0.0 if mode == "jaxbayes" and not run["error"] < TOLERANCE else run["ess"] / run["seconds"]
        for run in runs
        if run["mode"] == mode
    ]
    return median(speeds) if speeds else math.nan


def fastest(runs, modes):
    return max((x for mode in modes if (x := speed(runs, mode)) > 0), default=math.nan)


def warm(names, peers, seeds, limit):
    modes = [mode for peer in peers for mode in MODES[peer]]
    rivals = {"÷ nutpie": MODES["nutpie"]} if "nutpie" in peers else {}
    rivals |= {"÷ best peer": modes} if peers else {}
    facts = ["ms", "ESS", "divergences", "worst error", "slowest ÷ median"]
    header = ["posterior", *facts, "jaxbayes", *modes, *rivals]

    def rows():
        figures = []
        for name in names:
            ours = work("jaxbayes", name, seeds, limit)[0] or sys.exit(notes[-1])
            runs, bounds = list(ours), {}
            for mode in modes:
                best = max(0.0, fastest(runs, modes))
                theirs, is_late = work(SAMPLERS[mode], name, seeds, limit, label=mode, best=best)
                runs += theirs
                if is_late and not theirs:
                    bounds[mode] = f"< {Size().chains * Size().draws / limit:.0f}"
            for mode in sorted({run["mode"] for run in runs if not run["error"] < TOLERANCE}):
                notes.append(f"A run of {mode} on {name} missed the reference.")
            ratios = [speed(runs, "jaxbayes") / fastest(runs, some) for some in rivals.values()]
            figures.append([speed(runs, mode) for mode in ["jaxbayes", *modes]] + ratios)
            seconds, ess, divergences = (
                median(run[key] for run in ours) for key in ("seconds", "ess", "divergences")
            )
            error = max(run["error"] for run in ours)
            speeds = [run["ess"] / run["seconds"] for run in ours]
            slowest = min(speeds) / median(speeds)
            cells = map(bounds.get, header[-len(figures[-1]) :], figures[-1])
            yield [name, 1000 * seconds, ess, divergences, error, slowest, *cells]
        yield ["geometric mean", *[""] * len(facts), *map(overall, zip(*figures, strict=True))]

    print("ESS per second. The first columns are for jaxbayes; errors are in standard errors.\n")
    print_table(header, rows())


def rival(mode, name, limit, reference):
    """A peer's one run. If it is stopped, its ESS is a bound: every draw, within the limit."""
    size = SHORTENED.get(name, Size())
    runs, is_late = work(SAMPLERS[mode], name, 1, limit, label=mode, size=size, reference=reference)
    if name in SHORTENED:
        notes.append(f"On {name}, {mode} ran {size.chains} × ({size.warmup} + {size.draws}) draws.")
    if is_late:
        ess = float(size.chains * size.draws)
        notes.append(f"So {mode} on {name} is bounded by {ess:,.0f} effective draws in {limit} s.")
        return [{"mode": mode, "seconds": float(limit), "ess": ess, "error": None}]
    return runs


def wide_row(name, modes, limit):
    """The cells for one model, and our ratio to the best peer."""
    runs = work("jaxbayes", name, 1, 5 * limit)[0]
    if not runs:
        return [name, "failed", *[""] * 10], 0.0
    ours = runs[0]
    cells = [name, ours["seconds"], ours["ess"], ours["divergences"], speed(runs, "jaxbayes")]
    runs = [run for mode in modes for run in rival(mode, name, limit, ours["moments"])]
    if not runs:
        return [*cells, *["–"] * 7], math.nan
    best = max(runs, key=lambda run: run["ess"] / run["seconds"])
    theirs = best["ess"] / best["seconds"]
    ratio = cells[-1] / theirs
    errors = [run["error"] for run in runs if run["error"] is not None]
    if not all(error < TOLERANCE for error in errors):
        notes.append(f"On {name}, jaxbayes and a peer disagree: at least one of them is wrong.")
    if best["error"] is None:
        figures = [f"> {limit}", "–", "–", f"< {theirs:.3g}", f"> {ratio:.3g}"]
    else:
        figures = [best["seconds"], best["ess"], best["divergences"], theirs, ratio]
    return [*cells, best["mode"], *figures, max(errors, default="–")], ratio


def broad(names, peers, modes, limit):
    def rows():
        ratios = []
        for name in names:
            chosen = [mode for mode in modes or RIVALS[name] if SAMPLERS[mode] in peers]
            cells, ratio = wide_row(name, chosen, limit)
            ratios.append(ratio)
            yield cells
        yield ["geometric mean", *[""] * 9, overall(ratios), ""]

    facts = ["s", "ESS", "divergences", "ESS/s"]
    print("jaxbayes, then the best peer. z is the worst gap between them in a mean or an sd.\n")
    print_table(["model", *facts, "best peer", *facts, "÷ best peer", "worst z"], rows())


def overall(values):
    return 0.0 if 0 in values else geometric_mean(values) if all(x > 0 for x in values) else "–"


def cold_seconds(sampler, name, limit, **changes):
    with tempfile.TemporaryDirectory() as empty:
        caches = {"XDG_CACHE_HOME": empty, "NUMBA_CACHE_DIR": empty}
        caches |= {
            "PYTENSOR_FLAGS": f"base_compiledir={empty}",
            "JAX_ENABLE_COMPILATION_CACHE": "0",
        }
        start = time.time()
        runs = work(sampler, name, 0, limit, caches, **changes)[0]
    return runs[0]["finished"] - start if runs else math.nan


def cold(names, peers, runs, limit):
    samplers = ["jaxbayes", *peers]

    def row(name):
        times = [[cold_seconds(sampler, name, limit) for sampler in samplers] for _ in range(runs)]
        ours, *theirs = map(median, zip(*times, strict=True))
        quickest = min((x for x in theirs if x > 0), default=math.nan)
        return [name, ours, *theirs, ours / quickest]

    print("Seconds from a new process to draws.\n")
    print_table(["posterior", *samplers, "÷ quickest peer"], map(row, names))


def is_present(peer):
    if peer == "cmdstan" and "CMDSTAN" not in os.environ:
        notes.append("CmdStan was skipped: set CMDSTAN to its folder.")
    elif not importlib.util.find_spec({"cmdstan": "cmdstanpy"}.get(peer, peer)):
        notes.append(f"{peer} was skipped: install the dependency group 'benchmarks'.")
    else:
        return True
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="some of the posteriors; by default all")
    parser.add_argument(
        "--peers", nargs="*", choices=MODES, help="by default all, or NumPyro with --cold"
    )
    parser.add_argument("--cold", action="store_true", help="time new processes")
    parser.add_argument("--wide", action="store_true", help="the models of benchmarks.wide")
    parser.add_argument(
        "--modes", nargs="+", choices=WIDE_MODES, help="the peers' modes for --wide"
    )
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--limit", type=int, default=90, help="the seconds that one run may take")
    options = parser.parse_args()
    models = (wide if options.wide else posteriors).MODELS
    if unknown := set(options.names) - models.keys():
        parser.error(f"there is no posterior {unknown.pop()!r} among {', '.join(models)}")
    names = options.names or list(models)
    default = ["numpyro"] if options.cold else ["nutpie", "numpyro"] if options.wide else MODES
    peers = list(filter(is_present, default if options.peers is None else options.peers))
    if not options.wide and posteriors.load(names[0])[1] is None:
        notes.append("The data are simulated, so no moments were checked.")
    if options.cold:
        cold(names, peers, options.seeds, options.limit)
    elif options.wide:
        broad(names, peers, options.modes, options.limit)
    else:
        warm(names, peers, options.seeds, options.limit)
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
