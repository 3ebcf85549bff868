"""The maximum of one objective for each data set of a batch."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes.arrays import get_real_dtype
from jaxbayes.errors import InputError, NoMaximumError, NotIdentifiedError
from jaxbayes.likelihood.refitting import Columns, Refitter, Summarizer
from jaxbayes.model import DensityArguments, Values
from jaxbayes.model.analysis import ModelAnalysis
from jaxbayes.model.batch import Batch
from jaxbayes.model.unconstrain import set_constrained_values
from jaxbayes.optimize import Objective, OptimizationResult, maximize
from jaxbayes.optimize.candidates import CandidateSampler
from jaxbayes.optimize.concavity import is_unimodal
from jaxbayes.optimize.driver import build_value_mask, unconstrain_values
from jaxbayes.optimize.screening import SharedCandidates
from jaxbayes.results.batch_status import INVALID_DATA, warn_by_index

MAX_EVALUATIONS = 300
"""The bound of a single fit, so that a data set ends where it would end alone."""
FAILURE_STATUSES: dict[type, str] = {
    NoMaximumError: "no maximum",
    NotIdentifiedError: "not identified",
    InputError: "not converged",
}


@dataclass(frozen=True, eq=False)
class BatchSearch:
    """The arguments of `maximize`, for every data set.

    Attributes:
        objective: The objective of `batch.target`.
        init: Validated initial values, or `None`.
        fixed_elements: Parameters that are fixed in part, with NaN at their free elements.
    """

    batch: Batch
    objective: Objective
    init: Values | None
    fixed_elements: Mapping[str, np.ndarray]
    by_mass: bool = False

    @cached_property
    def is_free(self) -> np.ndarray:
        return ~build_value_mask(self.objective, self.fixed_elements)

    def run(self, summarizer: Summarizer, previous: Columns | None = None) -> Columns:
        """The results of `Refitter.run`. It resumes from the maxima in `previous`, if given."""
        if previous is None:
            starts, needs_search = self._compute_starts()
        else:
            starts, needs_search = previous["position"], np.isnan(previous["value"])
        errors = self.batch.errors
        needs_search[list(errors)] = True
        rivals: set[int] = set()

        def search(index: int, objective: Objective) -> OptimizationResult:
            if index in errors:
                return _build_failure(INVALID_DATA, errors[index])
            if previous is not None and np.isnan(previous["value"][index]):
                return _build_failure(previous["status"][index], previous["message"][index])
            try:
                maximum = maximize(objective, self.init, self.fixed_elements, by_mass=self.by_mass)
            except (NoMaximumError, NotIdentifiedError, InputError) as error:
                return _build_failure(
                    FAILURE_STATUSES.get(type(error), "not converged"), str(error)
                )
            rivals.update([index] * maximum.has_rival)
            return maximum

        is_searched = previous is None and self.init is None
        candidates = self._sample_candidates(starts[0]) if is_searched else None
        refitter = Refitter(self.objective, self.is_free, candidates=candidates)
        columns = refitter.run(
            starts, self.batch.data, summarizer, search, MAX_EVALUATIONS, needs_search
        )
        if is_searched and rivals:
            has_rival = np.isin(np.arange(self.batch.size), list(rivals))
            labels = np.where(has_rival, "several maxima", "")
            warn_by_index(labels, columns["message"], has_rival, "have a rival maximum")
        return columns

    def _sample_candidates(self, start: np.ndarray) -> SharedCandidates | None:
        objective = self.objective
        target, kind, fixed = objective.target, objective.kind, objective.fixed
        if not self.is_free.any() or is_unimodal(target, kind, fixed):
            return None
        sampler = CandidateSampler(target, fixed, start, self.is_free, kind != "likelihood")
        return SharedCandidates.from_sampler(sampler)

    def _compute_starts(self) -> tuple[np.ndarray, np.ndarray]:
        """The initial position of each data set, and whether the values are out of its support."""
        objective, batch = self.objective, self.batch
        values = objective.target.get_initial_values(self.init)
        for name, x in self.fixed_elements.items():
            values[name] = np.where(np.isnan(x), values.get(name, np.nan), x)
        starts = np.zeros((batch.size, objective.dimension), get_real_dtype())
        is_valid = np.ones(batch.size, bool)
        if values or objective.fixed:  # A support may depend on the data.
            starts, is_valid = batch.map_data_sets(_unconstrain, (values, dict(objective.fixed)))
            if not is_valid.any():
                unconstrain_values(objective, values)  # Raises, and names the value.
        return starts, ~is_valid


def warn_of_failures(columns: Columns) -> None:
    """Issue one `ConvergenceWarning` that lists the data sets with no estimate, by index."""
    is_failed = np.isnan(columns["value"])
    warn_by_index(
        columns["status"], columns["message"], is_failed, "have no estimate, and hold NaN"
    )


def _build_failure(status: str, message: str) -> OptimizationResult:
    return OptimizationResult(np.zeros(0), np.nan, np.zeros((0, 0)), status, message)  # type: ignore[arg-type]


def _unconstrain(
    analysis: ModelAnalysis, arguments: DensityArguments, shared: tuple[Values, Values]
) -> tuple[Array, Array]:
    """The position of the initial values, and whether they and the fixed ones are in support."""
    program, (values, fixed) = analysis.program, shared
    origin = jnp.zeros(program.get_dimension(fixed))
    position, trace = set_constrained_values(
        program, origin, arguments, values, fixed, lambda name, _: fixed[name]
    )
    supports = {name: trace.distributions[name].support for name in trace.parameters}
    is_inside = [supports[name].contains(x).all() for name, x in trace.parameters.items()]
    return position, jnp.array(is_inside).all() & jnp.isfinite(position).all()
