"""The sampling distribution of an estimate, by simulation."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from jax import Array

from jaxbayes import random
from jaxbayes.distributions import Censored, Weighted
from jaxbayes.errors import Error, InputError, validate_integer
from jaxbayes.labelled import find_label_index
from jaxbayes.likelihood import plots
from jaxbayes.likelihood.delta import DeltaMethod
from jaxbayes.likelihood.elements import build_objective, read_elements
from jaxbayes.likelihood.refitting import Refitter, Variant, require_replicate_memory, select_names
from jaxbayes.model import ModelLike, Values, build_log_density
from jaxbayes.model.checks import iterate_components
from jaxbayes.model.packing import flatten_values
from jaxbayes.optimize import OptimizationResult
from jaxbayes.optimize.driver import build_value_mask, unconstrain_values
from jaxbayes.optimize.objective import ObjectiveArguments, ObjectiveFunction
from jaxbayes.results.batch_status import count_statuses, format_counts
from jaxbayes.results.fit import Refits
from jaxbayes.results.intervals import compute_critical_value
from jaxbayes.results.tables import Tabulated, build_table

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Replicates(Tabulated):
    """Estimates from many resampled or simulated data sets."""

    refits: Refits

    @property
    def estimate(self) -> dict[str, np.ndarray]:
        """The estimates, along a first axis of replicates. They are NaN where there is none."""
        return self.refits.estimate

    @property
    def status(self) -> np.ndarray:
        """For each replicate, a status as in `Fit`, or `"no maximum"` or `"not identified"`."""
        return self.refits.status

    @property
    def counts(self) -> dict[str, int]:
        """The number of replicates with each status."""
        return count_statuses(self.status)

    def plot(self, label: str, ax: Any = None) -> Any:
        """Draw the estimates of one element against the asymptotic normal, and return the axes."""
        index = find_label_index(label, self._get_labels())
        center, error = (self._flatten(x)[index] for x in self._get_asymptotic_normal())
        estimates = self._stack_columns(self.estimate)[:, index]
        return plots.plot_replicates(label, estimates, center, error, ax)

    def _get_asymptotic_normal(self) -> tuple[Values, Values]:
        """The mean and the standard deviation of each estimate, by asymptotic theory."""
        raise NotImplementedError

    def _get_labels(self) -> list[str]:
        raise NotImplementedError

    def _flatten(self, values: Values) -> np.ndarray:
        return flatten_values({name: values[name] for name in self.estimate})

    def _stack_columns(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        return np.concatenate([x.reshape(len(x), -1) for x in values.values()], 1)

    def _get_heading(self) -> list[str]:
        return [f"{len(self.status):,} replicates: {format_counts(self.status)}"]


@dataclass(frozen=True, eq=False, repr=False)
class SamplingDistribution(Replicates):
    """What `sampling_distribution` returns. Print it for a table."""

    _truth: DeltaMethod

    def stderr(self) -> dict[str, np.ndarray]:
        """Each replicate's own standard errors: observed, or at a corner expected."""
        return self.refits.stderr

    def coverage(self, level: float = 0.95) -> dict[str, Any]:
        """The fraction of Wald intervals that contain the true value. A failed fit does not."""
        z, truth, errors = compute_critical_value(level), self._truth.values, self.stderr()
        return {n: np.mean(abs(x - truth[n]) <= z * errors[n], 0) for n, x in self.estimate.items()}

    def coverage_error(self, level: float = 0.95) -> dict[str, Any]:
        """The Monte Carlo standard error of `coverage`."""
        count = len(self.status)
        return {name: np.sqrt(p * (1 - p) / count) for name, p in self.coverage(level).items()}

    def summary(self, level: float = 0.95) -> "pd.DataFrame":
        """A table. Its means and sds are over the `finite` replicates, and coverage over all."""
        estimate, errors = (np.ma.masked_invalid(self._stack_columns(x)) for x in self.refits[:2])
        return build_table(
            self._get_labels(),
            truth=self._flatten(self._truth.values),
            mean=estimate.mean(0),
            sd=estimate.std(0, ddof=1),
            mean_stderr=errors.mean(0),
            finite=estimate.count(0),
            coverage=flatten_values(self.coverage(level)),
            coverage_error=flatten_values(self.coverage_error(level)),
        )

    def _get_asymptotic_normal(self) -> tuple[Values, Values]:
        try:
            return self._truth.values, self._truth.compute_stderr(
                self._truth.compute_root("expected")
            )
        except Error:
            # With no formula, the observed information of the replicates estimates it.
            errors = {name: np.ma.masked_invalid(x) for name, x in self.stderr().items()}
            medians = {name: np.ma.filled(np.ma.median(x, 0), np.nan) for name, x in errors.items()}
            return self._truth.values, medians

    def _get_labels(self) -> list[str]:
        return self._truth.objective.target.get_labels(*self.estimate)


def sampling_distribution(
    model: ModelLike,
    data: Any = None,
    *,
    at: Any,
    seed: int,
    replicates: int = 1000,
    fixed: Mapping[str, Any] | None = None,
    keep: str | Iterable[str] | None = None,
    coords: Mapping[str, Any] | None = None,
) -> SamplingDistribution:
    """Simulate data sets from known parameters, and find the maximum likelihood estimate of each.

    With `at=fit.estimate` this is the parametric bootstrap.

    Args:
        model: The model.
        data: The predictors. Observations give only their shapes, and may be left out.
        at: The true value of every parameter.
        seed: The seed of the simulation.
        replicates: The number of data sets.
        fixed: Values that the fits keep fixed, as in `mle`.
        keep: The parameters and derived values to record. By default, all.
        coords: Labels for dims.
    """
    replicates = validate_integer("replicates", replicates)
    target = build_log_density(model, data, coords, needs_observations=False)
    if target.bare_density:
        raise InputError("Simulating data needs a jb.Model, not a Density.")
    if target.joint is not target:
        raise InputError(
            "Simulating data needs a value for every parameter, but some are marginalized. Draw "
            "data sets with jb.prior_predictive, and fit each with jb.mle."
        )
    truth, names = target.validate_values(at, "at"), select_names(target, keep)
    value_count = sum(target.program.recorded[name].size for name in names)
    require_replicate_memory(replicates, target.dimension, value_count)
    key_data = random.generate_key_data(seed, shape=(replicates,))
    objective, fixed_elements = build_objective(
        target, "likelihood", read_elements(target, fixed or {}, "fixed")
    )
    is_free, center = (
        ~build_value_mask(objective, fixed_elements),
        unconstrain_values(objective, truth),
    )
    start = (
        np.where(is_free, center, unconstrain_values(objective, fixed_elements))
        if fixed_elements
        else center
    )
    refitter = Refitter(objective, is_free, _simulate_observations, truth, names)
    refits = refitter.refit_replicates(start, key_data)
    basis = np.eye(len(center), dtype=center.dtype)[:, is_free]
    true_objective = replace(objective, fixed={name: truth[name] for name in objective.fixed})
    return SamplingDistribution(
        refits, DeltaMethod(true_objective, OptimizationResult(center, np.nan, basis))
    )


def _simulate_observations(
    function: ObjectiveFunction, arguments: ObjectiveArguments, truth: Values, key_data: Array
) -> Variant:
    program = function.program
    simulated = program.simulate(random.wrap_key_data(key_data), truth, arguments.density)
    distributions = program.trace_constrained(
        truth, arguments.density.replace_data(simulated)
    ).distributions
    for name in simulated:
        if any(isinstance(part, Censored) for part in iterate_components(distributions[name])):
            raise Error(
                f"{name!r} is censored, and the model does not say how the censoring comes about, "
                f"so it cannot be simulated. Use jb.bootstrap."
            )
        if any(isinstance(part, Weighted) for part in iterate_components(distributions[name])):
            raise Error(
                f"A row of {name!r} stands for several observations, which one simulated value "
                f"cannot represent. Repeat the rows in place of dist.Weighted."
            )
    return Variant(simulated)
