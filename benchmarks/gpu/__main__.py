"""Many chains: `jb.sample` beside BlackJAX's ChEES-HMC and LAPS and NumPyro's vectorized NUTS.

Each cell is the seconds to a number of effective draws, warm-up and transfers included, as
"warm (cold)". A pilot run gives each sampler's minimum ESS per draw and its error against the
reference moments. jaxbayes is then timed on whole calls of the required length; a peer's time is
that of its warm-up plus the required draws at its measured rate. Cold adds the start of a new
process, tracing and compilation. Processes compile in parallel and are timed one at a time.

The ratio is the fastest peer's warm time over that of jaxbayes. "*" marks wrong moments, which make
the ratio zero for jaxbayes and do not count against a peer. ">" marks a peer that reached the
timeout. The exit status is 1 if jaxbayes fails, is wrong, or gives other draws in a second process.
"""

import argparse
import contextlib
import itertools
import math
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import geometric_mean
from typing import NamedTuple

import jax

from benchmarks.accuracy import TOLERANCE
from benchmarks.gpu.problems import NAMES, compute_reference, load_problem
from benchmarks.timing import count_cores, print_table
from benchmarks.workers import Worker, WorkerError

PEER_NAMES = ["ChEES", "LAPS", "NUTS"]
PILOT_DRAW_COUNT = 100
MIN_DRAW_COUNT = 4
"""The fewest draws in a chain for which R-hat and ESS are defined."""
COMPILE_TIMEOUT = 240
PEER_SAMPLING_TIME_LIMIT = 1.5
PEER_REPEAT_TIME_LIMIT = 1.0
"""A peer's warm-up that is shorter is timed again, since its first run also loads the kernels."""


class Sizes(NamedTuple):
    chain_count: int
    row_count: int
    group_count: int
    reference_draw_count: int
    target_ess: tuple[int, int]


GPU_SIZES = Sizes(1024, 100_000, 10_000, 40_000, (4_000, 100_000))
CPU_SIZES = Sizes(64, 2_000, 300, 4_000, (400, 4_000))


@dataclass
class Measurement:
    """One sampler on one problem. `seconds` has one warm time for each target ESS."""

    worker: Worker
    seconds: tuple[float, ...] = (math.nan, math.nan)
    startup_seconds: float = math.nan
    error: float = 0.0
    is_lower_bound: bool = False

    def format_cells(self):
        prefix, suffix = "> " * self.is_lower_bound, "*" * (not self.error < TOLERANCE)
        return [
            "failed"
            if math.isnan(seconds)
            else f"{prefix}{seconds:.3g}{suffix} ({seconds + self.startup_seconds:.3g})"
            for seconds in self.seconds
        ]


class Comparison:
    """All samplers on one problem: parallel preparation, serial timing, parallel evaluation."""

    def __init__(self, name, sizes, options, stack, pool):
        self.name, self._sizes, self._timeout = name, sizes, options.timeout
        self._problem = load_problem(name, sizes.row_count, sizes.group_count)
        self._stack, self._pool = stack, pool
        self._reference = pool.submit(compute_reference, self._problem, sizes.reference_draw_count)
        self._ours = pool.submit(self._prepare_jaxbayes)
        self._peers = [pool.submit(self._prepare_peer, peer) for peer in options.peers]
        self._replica = pool.submit(self._run_replica)

    def _start_worker(self, class_path, *arguments):
        arguments = *arguments, self._problem, self._sizes.chain_count
        worker = Worker(f"benchmarks.gpu.{class_path}", *arguments)
        self._stack.callback(worker.close)
        return worker

    def _prepare_jaxbayes(self):
        worker = self._start_worker("run_jaxbayes.JaxbayesRunner")
        worker.call("run_pilot", PILOT_DRAW_COUNT, timeout=COMPILE_TIMEOUT)
        ours = Measurement(worker, startup_seconds=time.perf_counter() - worker.start_time)
        ess_per_draw, ours.error = worker.call("evaluate_draws", self._reference.result())
        self._draw_counts = [
            max(math.ceil(ess / ess_per_draw), MIN_DRAW_COUNT) for ess in self._sizes.target_ess
        ]
        return ours

    def _run_replica(self):
        with contextlib.closing(self._start_worker("run_jaxbayes.JaxbayesRunner")) as worker:
            worker.call("run_pilot", PILOT_DRAW_COUNT, timeout=COMPILE_TIMEOUT)
            return worker.call("describe_pilot")[0]

    def _prepare_peer(self, peer_name):
        peer = Measurement(self._start_worker("run_peer.PeerRunner", peer_name))
        with contextlib.suppress(WorkerError, TimeoutError):
            peer.worker.call("wait_until_compiled", timeout=COMPILE_TIMEOUT)
            peer.startup_seconds = time.perf_counter() - peer.worker.start_time
        return peer

    def wait_until_prepared(self):
        for future in (self._ours, self._replica, *self._peers):
            future.exception()

    def time_samplers(self):
        """Time every sampler, and return a future of the table row and the ratios."""
        if self._ours.exception() is None:
            ours = self._ours.result()
            ours.startup_seconds -= ours.worker.call("time_call", PILOT_DRAW_COUNT, 1)
            ours.seconds = tuple(ours.worker.call("time_call", n) for n in self._draw_counts)
        peers = [future.result() for future in self._peers]
        timings = [self._time_peer(peer) for peer in peers]
        evaluations = [
            self._pool.submit(self._evaluate_peer, peer, *timing)
            for peer, timing in zip(peers, timings, strict=True)
            if timing
        ]
        return self._pool.submit(self._build_row, peers, evaluations)

    def _time_peer(self, peer):
        """The seconds of the warm-up and of one draw, or `None` after a failure or a timeout."""
        warmup_seconds = 0.0
        try:
            warmup_seconds = peer.worker.call("time_warmup", timeout=self._timeout)
            if warmup_seconds < PEER_REPEAT_TIME_LIMIT:
                warmup_seconds = min(warmup_seconds, peer.worker.call("time_warmup"))
            limits = PILOT_DRAW_COUNT, PEER_SAMPLING_TIME_LIMIT
            return warmup_seconds, peer.worker.call("time_sampling", *limits, timeout=self._timeout)
        except TimeoutError:
            peer.seconds = (warmup_seconds or self._timeout, warmup_seconds + self._timeout)
            peer.is_lower_bound = True
        except WorkerError:
            pass
        return None

    def _evaluate_peer(self, peer, warmup_seconds, draw_seconds):
        ess_per_draw, peer.error = peer.worker.call("evaluate_draws", self._reference.result())
        peer.seconds = tuple(
            warmup_seconds + draw_seconds * ess / ess_per_draw for ess in self._sizes.target_ess
        )

    def _build_row(self, peers, evaluations):
        """The cells that precede the times, the times and the ratios, and whether checks pass."""
        for evaluation in evaluations:
            evaluation.result()
        if error := self._ours.exception() or self._replica.exception():
            return [[self.name, f"failed: {error}"]], [0.0, 0.0], False
        ours = self._ours.result()
        digest, device = ours.worker.call("describe_pilot")
        is_reproducible, is_correct = digest == self._replica.result(), ours.error < TOLERANCE
        rows, ratios = [], []
        for index, ess in enumerate(self._sizes.target_ess):
            finished = [peer for peer in peers if peer.seconds[index] > 0]
            best = min(finished, key=lambda peer: peer.seconds[index], default=None)
            ratios.append(best.seconds[index] / ours.seconds[index] * is_correct if best else 0.0)
            ratio = "> " * best.is_lower_bound + f"{ratios[-1]:.3g}" if best else "–"
            checks = [device, ours.error, "yes" if is_reproducible else "NO"]
            cells = [each.format_cells()[index] for each in (ours, *peers)]
            rows.append([self.name, f"{ess:,}", *cells, ratio, *([""] * 3 if index else checks)])
        return rows, ratios, is_reproducible and is_correct


def generate_results(names, sizes, options):
    """Each problem's rows, ratios and status. The workers of one batch of problems coexist."""
    core_count = count_cores()
    for batch in itertools.batched(names, max(core_count - 4, 1)):
        with ThreadPoolExecutor(core_count) as pool, contextlib.ExitStack() as stack:
            # The last problems are the largest, so they start first.
            comparisons = [Comparison(name, sizes, options, stack, pool) for name in batch[::-1]]
            for comparison in comparisons:
                comparison.wait_until_prepared()
            pending = []
            for comparison in comparisons[::-1]:
                pending.append(comparison.time_samplers())
                while pending and pending[0].done():
                    yield pending.pop(0).result()
            yield from (future.result() for future in pending)


def main():
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    sizes = CPU_SIZES if jax.default_backend() == "cpu" else GPU_SIZES
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=NAMES, help="by default all")
    parser.add_argument("--peers", nargs="*", choices=PEER_NAMES, default=PEER_NAMES)
    parser.add_argument("--chains", type=int, default=sizes.chain_count)
    parser.add_argument(
        "--timeout", type=float, default=6, help="seconds for a peer's warm-up or its sampling"
    )
    options = parser.parse_args()
    sizes, results = sizes._replace(chain_count=options.chains), []

    def generate_rows():
        for rows, *result in generate_results(options.names or NAMES, sizes, options):
            results.append(result)
            yield from rows
        for index, ess in enumerate(sizes.target_ess if options.peers else ()):
            ratios = [ratios[index] for ratios, _ in results]
            mean = geometric_mean(ratios) if all(ratios) else 0.0
            yield ["geometric mean", f"{ess:,}", *[""] * (1 + len(options.peers)), mean, "", "", ""]

    device = f"{jax.devices()[0].device_kind}, {count_cores()} cores, JAX {jax.__version__}"
    print(f"Seconds, warm (cold), with {sizes.chain_count} chains on {device}.\n")
    checks = ["device", "worst error", "reproducible"]
    print_table(["posterior", "ESS", "jaxbayes", *options.peers, "ratio", *checks], generate_rows())
    sys.exit(not all(has_passed for _, has_passed in results))


if __name__ == "__main__":
    main()
