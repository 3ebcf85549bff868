"""Estimates under lavaan's names, with their uncertainty."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from jaxbayes.data.reading import as_array
from jaxbayes.errors import InputError, as_names, format_suggestion, validate_choice
from jaxbayes.labelled import LabelledMatrix
from jaxbayes.likelihood.delta import COVARIANCE_KINDS
from jaxbayes.model import Values
from jaxbayes.results.fit import Clusters, Fit, Refits, Restrictions
from jaxbayes.results.intervals import Interval, compute_critical_value
from jaxbayes.results.manifest import Manifest
from jaxbayes.results.refits import collect_refits
from jaxbayes.results.tables import Tabulated, build_wald_table
from jaxbayes.structural.estimation.resampling import generate_row_counts
from jaxbayes.structural.ram.names import NamedValues, NameResolver
from jaxbayes.structural.ram.table import Table
from jaxbayes.structural.statistics.samples import Sample

if TYPE_CHECKING:
    import pandas as pd


class Estimates(Tabulated):
    """Named functions of some free parameters, whose errors follow by the delta method.

    Wherever there is a `kind`, it is `"expected"`, `"observed"`, `"outer"` or `"sandwich"`, as for
    `jb.Fit`, or `"robust"` for lavaan's `robust.sem`. The default is that of the estimator.
    """

    _names: NameResolver
    _keys: list[str]
    _values: np.ndarray
    _jacobian: np.ndarray
    _compute_free_covariance: Callable[[str], np.ndarray]
    _default_kind: str = "expected"
    _kinds: tuple[str, ...] = tuple(COVARIANCE_KINDS)

    @cached_property
    def estimate(self) -> NamedValues[float]:
        """The value of each parameter, such as `fit.estimate["visual =~ x2"]`."""
        return NamedValues(self._names, self._keys, self._values.tolist())

    def stderr(self, kind: str | None = None) -> NamedValues[float]:
        """The standard error of each parameter; zero if it is fixed."""
        return NamedValues(self._names, self._keys, self._compute_stderr(kind).tolist())

    def covariance(self, kind: str | None = None) -> LabelledMatrix:
        """The covariance of the estimates that are not fixed."""
        varies = np.flatnonzero((self._jacobian != 0).any(1))
        matrix = self._jacobian[varies] @ self._get_covariance(kind) @ self._jacobian[varies].T
        return LabelledMatrix(matrix, [self._keys[k] for k in varies])

    def interval(
        self, level: float = 0.95, method: str = "wald", kind: str | None = None
    ) -> NamedValues[Interval]:
        """Wald intervals: `low, high = fit.interval()[name]`. The arguments are `jb.Fit`'s."""
        if validate_choice("method", method, ("wald", "profile")) == "profile":
            raise InputError(
                "A structural fit has Wald intervals only. For profile intervals, use "
                "jb.mle(sem.model(frame), frame)."
            )
        margins = compute_critical_value(level) * self._compute_stderr(kind)
        intervals = map(
            Interval, (self._values - margins).tolist(), (self._values + margins).tolist()
        )
        return NamedValues(self._names, self._keys, intervals)

    def summary(self, kind: str | None = None, level: float = 0.95) -> "pd.DataFrame":
        """The parameter table: estimates, standard errors, tests against zero and intervals."""
        return build_wald_table(self._keys, self._values, self._compute_stderr(kind), level)

    def _get_covariance(self, kind: str | None) -> np.ndarray:
        if kind is not None and kind not in self._kinds:
            raise InputError(
                f"There is no kind {kind!r} of error. {format_suggestion(kind, self._kinds)}"
            )
        return self._compute_free_covariance(kind or self._default_kind)

    def _compute_stderr(self, kind: str | None) -> np.ndarray:
        variances = (self._jacobian @ self._get_covariance(kind) * self._jacobian).sum(1)
        return np.where((self._jacobian != 0).any(1), np.sqrt(np.abs(variances)), 0.0)


class Solution(Estimates):
    """Other functions of a fit's free parameters, such as its standardized solution."""

    def __init__(
        self, title: str, fit: Estimates, keys: list[str], values: np.ndarray, jacobian: np.ndarray
    ) -> None:
        self._title, self._keys, self._values, self._jacobian = title, keys, values, jacobian
        self._names, self._default_kind, self._kinds = fit._names, fit._default_kind, fit._kinds
        self._compute_free_covariance = fit._compute_free_covariance

    def _get_heading(self) -> list[str]:
        return [self._title]


class StructuralFit(Estimates, Fit):
    """The `Fit` protocol for named scalar estimates."""

    _description: Manifest
    """The class name and the arguments of the model that was fitted."""

    def build_record(self) -> Manifest:
        return {**self._description, "estimate": dict(self.estimate), **self._get_state()}

    def get_labels(self, *names: str) -> list[str]:
        return list(names)

    def get_interior_estimate(self) -> Values:
        variances = {row.name for row in self._get_table().rows if row.is_variance}
        return {name: x for name, x in self.estimate.items() if x > 0 or name not in variances}

    def linearize_restrictions(
        self, null: Values, kind: str | None, clusters: Clusters
    ) -> Restrictions:
        if clusters is not None:
            raise InputError(
                "A structural fit takes no clusters=. Pass cluster= to jb.SEM, or use jb.bootstrap."
            )
        for name, value in null.items():
            if (array := as_array(name, value)).ndim or not np.isfinite(array):
                raise InputError(f"In null, {name!r} must be one finite number, not {value!r}.")
        rows = [self._keys.index(self._names.resolve_name(name, self._keys)) for name in null]
        jacobian, expected = self._jacobian[rows], np.array(list(null.values()), float)
        covariance = jacobian @ self._get_covariance(kind) @ jacobian.T
        return Restrictions(self._values[rows] - expected, covariance)

    def refit_resamples(
        self, key_data: np.ndarray, clusters: Clusters, keep: str | Iterable[str] | None
    ) -> Refits:
        names = [
            self._names.resolve_name(x, self._keys)
            for x in as_names(self._keys if keep is None else keep)
        ]
        if not names:
            raise InputError("keep must name at least one variable.")
        row_counts = generate_row_counts(self._get_samples(), clusters, key_data)
        return collect_refits(self._refit, row_counts, dict.fromkeys(names, 0.0))

    @abstractmethod
    def _get_table(self) -> Table: ...

    @abstractmethod
    def _get_samples(self) -> list[Sample]: ...

    @abstractmethod
    def _get_state(self) -> Manifest:
        """What the model's `_restore_fit` needs to rebuild the fit without a search."""

    @abstractmethod
    def _refit(self, counts: np.ndarray) -> Fit:
        """The fit with each row of the data frame repeated `counts` times."""
