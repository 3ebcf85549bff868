"""`jb.sample` on one problem, in a worker process."""

import statistics
import warnings

import jaxbayes as jb
from benchmarks.gpu.problems import build_model
from benchmarks.samplers.with_jaxbayes import build_sample_arguments, compute_digest
from benchmarks.timing import timed

MAX_SEED_COUNT, REPEAT_TIME_LIMIT = 3, 1.0
"""A call is timed with further seeds until either limit is reached."""


class JaxbayesRunner:
    """Times whole calls with default settings, apart from the numbers of chains and draws."""

    def __init__(self, problem, chain_count):
        self._problem, self._chain_count = problem, chain_count
        self._arguments = build_sample_arguments(build_model(problem), problem.data)

    def _sample(self, seed, draw_count):
        options = {"chains": self._chain_count, "draws": draw_count, "keep": self._problem.keep}
        return jb.sample(*self._arguments, seed=seed, **options)

    def run_pilot(self, draw_count):
        self._pilot = self._sample(0, draw_count)

    def describe_pilot(self):
        """The digest of the pilot run's draws, and its device."""
        return compute_digest(self._pilot), self._pilot.attrs.get("device", "default")

    def evaluate_draws(self, reference):
        """The pilot run's ESS for one draw of every chain, and its worst error in MCSE."""
        from benchmarks.accuracy import compute_min_ess, worst_error

        ess = compute_min_ess(self._pilot, self._problem.reported)
        return ess / self._pilot.shape[1], worst_error(self._pilot, reference)

    def time_call(self, draw_count, max_seed_count=MAX_SEED_COUNT):
        """The median seconds of a call. The pilot run has issued any convergence warning."""
        times = []
        with warnings.catch_warnings(action="ignore", category=jb.ConvergenceWarning):
            while len(times) < max_seed_count and sum(times) < REPEAT_TIME_LIMIT:
                times.append(timed(lambda: self._sample(len(times), draw_count))[1])
        return statistics.median(times)
