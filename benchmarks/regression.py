"""`jb.sample` of this checkout beside that of another, with default settings.

The two take turns, each in its own process. A cell is "baseline → this checkout". Ratios are this
checkout's over the baseline's: higher is better for ESS/s, and lower is better for cold time.

- Warm: the median over seeds of minimum ESS over the wall time of a whole call, on a prebuilt log
  density where the checkout has one. "Model" is the milliseconds that passing the model adds.
- Cold: the least seconds from the start of a new process to draws, with no compilation cache.
- Error: the worst of any mean or sd in any seed, in Monte Carlo standard errors. The twelve further
  models have no reference moments, so the baseline's first run stands in for them.
- The digest and the counts are those of seed 0. Gradients are those of sampling, without warm-up.
"""

import argparse
import contextlib
import time
import warnings
from pathlib import Path
from statistics import geometric_mean, median

import jaxbayes as jb
from benchmarks import posteriors, wide
from benchmarks.samplers.with_jaxbayes import build_sample_arguments, compute_digest
from benchmarks.timing import CompilationCounter, format_cell, print_table, timed
from benchmarks.workers import CHECKOUT, Worker

PARTS = {
    "few": (posteriors, {"chains": 4, "draws": 1000}),
    "many": (posteriors, {"chains": 256, "draws": 100}),
    "wide": (wide, {"chains": 4, "draws": 1000}),
}
SHORT_CALL_SECONDS = 0.15
"""A shorter call is timed three times for each seed, and also with the model passed."""
SHORT_COLD_SECONDS = 6
"""A longer cold time is measured once."""


class CheckoutRunner:
    """One model in a worker process, on whichever `jaxbayes` that process imports."""

    def __init__(self, part, name):
        warnings.simplefilter("ignore", jb.ConvergenceWarning)
        module, sizes = PARTS[part]
        self._name, self._model, self._data = name, module.MODELS[name], module.load(name)[0]
        self._sample = lambda arguments, seed: jb.sample(*arguments, seed=seed, **sizes)
        self._compilations = CompilationCounter()

    def run_first_call(self):
        self._draws = self._sample((self._model, self._data), 0)

    def describe_first_call(self):
        self._arguments = build_sample_arguments(self._model, self._data)
        return {
            "digest": compute_digest(self._draws),
            "warm-up": self._draws.attrs["warmup"],
            "gradients": int(self._draws.stats["n_steps"].sum()),
            "compilations": self._compilations.count,
        }

    def time_call(self, seed):
        """The seconds of a call, and those that passing the model adds, if the call is short."""
        self._draws, seconds = timed(lambda: self._sample(self._arguments, seed))
        if seconds > SHORT_CALL_SECONDS:
            return seconds, None
        prebuilt_times, model_times = [], []
        for _ in range(2):
            model_times.append(timed(lambda: self._sample((self._model, self._data), seed))[1])
            prebuilt_times.append(timed(lambda: self._sample(self._arguments, seed))[1])
        return min(seconds, *prebuilt_times), min(model_times) - min(prebuilt_times)

    def evaluate_draws(self, reference):
        """The last call's minimum ESS and worst error, and the reference that was used."""
        from benchmarks.accuracy import least_ess, moments, reported, worst_error

        draws = reported(self._draws, self._name, self._data)
        reference = reference or moments(draws)
        return least_ess(draws, self._name), worst_error(draws, reference), reference


def start_worker(checkout, part, name):
    """A worker that has made its first call, and the seconds that this took."""
    worker = Worker("benchmarks.regression.CheckoutRunner", part, name, checkout=checkout)
    worker.call("run_first_call")
    return worker, time.perf_counter() - worker.start_time


def measure_model(checkouts, part, name, options):
    """The figures for each checkout, by column name."""
    reference = PARTS[part][0].load(name)[1]
    workers, figures, runs = [], [], [[] for _ in checkouts]
    with contextlib.ExitStack() as stack:
        for checkout in checkouts:
            worker, seconds = start_worker(checkout, part, name)
            workers.append(stack.enter_context(contextlib.closing(worker)))
            figures.append({"cold, s": seconds, **worker.call("describe_first_call")})
        deadline = time.perf_counter() + options.time_limit
        for seed in range(options.seeds):
            for worker, results in zip(workers, runs, strict=True):
                seconds, model_seconds = worker.call("time_call", seed)
                ess, error, reference = worker.call("evaluate_draws", reference)
                results.append((seconds, model_seconds, ess, error))
            if time.perf_counter() > deadline:
                break
    is_short = max(figure["cold, s"] for figure in figures) < SHORT_COLD_SECONDS
    for _ in range((options.cold_runs - 1) * is_short):
        for checkout, figure in zip(checkouts, figures, strict=True):
            worker, seconds = start_worker(checkout, part, name)
            worker.close()
            figure["cold, s"] = min(figure["cold, s"], seconds)
    return [figure | summarize_runs(each) for figure, each in zip(figures, runs, strict=True)]


def summarize_runs(runs):
    seconds, model_seconds, ess, errors = zip(*runs, strict=True)
    model_seconds = [value for value in model_seconds if value is not None]
    return {
        "seeds": len(runs),
        "error": max(errors),
        "ESS": median(ess),
        "ms": 1e3 * median(seconds),
        "ESS/s": median(size / duration for size, duration in zip(ess, seconds, strict=True)),
        "model, ms": 1e3 * median(model_seconds) if model_seconds else "–",
    }


def print_comparison(part, names, options):
    paired = ["digest", "compilations", "warm-up", "gradients", "error", "ESS", "ms"]
    paired += ["ESS/s", "cold, s"]
    header = ["model", "seeds", *paired, "model, ms", "warm ratio", "cold ratio"]

    def generate_rows():
        ratios = []
        for name in names:
            before, after = measure_model([options.baseline, CHECKOUT], part, name, options)
            ratios.append([after[column] / before[column] for column in ("ESS/s", "cold, s")])
            cells = [f"{format_cell(before[key])} → {format_cell(after[key])}" for key in paired]
            yield [name, after["seeds"], *cells, after["model, ms"], *ratios[-1]]
        means = map(geometric_mean, zip(*ratios, strict=True))
        yield ["geometric mean", *[""] * (len(header) - 3), *means]

    print("\n{chains} chains of {draws:,} draws.\n".format(**PARTS[part][1]))
    print_table(header, generate_rows())


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    all_names = [*posteriors.MODELS, *wide.MODELS]
    parser.add_argument("names", nargs="*", choices=all_names, help="by default all")
    parser.add_argument("--baseline", type=Path, required=True, help="the other checkout's root")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--skip", nargs="+", choices=all_names, default=[], metavar="NAME")
    parser.add_argument("--seeds", type=int, default=9, help="the most seeds for a model")
    parser.add_argument(
        "--time-limit", type=float, default=8, help="seconds after which a model gets no new seed"
    )
    parser.add_argument("--cold-runs", type=int, default=2, help="new processes for each checkout")
    options = parser.parse_args()
    if not (options.baseline / "jaxbayes" / "__init__.py").exists():
        parser.error(f"--baseline {options.baseline} does not contain the package jaxbayes")
    selected = set(options.names or all_names) - set(options.skip)
    for part in options.parts:
        if names := [name for name in PARTS[part][0].MODELS if name in selected]:
            print_comparison(part, names, options)


if __name__ == "__main__":
    main()
