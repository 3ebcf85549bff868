"""The fit of a parameter table."""

from typing import NamedTuple

import numpy as np

from jaxbayes.errors import format_names
from jaxbayes.results.fit import Fit
from jaxbayes.results.manifest import Manifest
from jaxbayes.structural.estimation.centering import center_predictors
from jaxbayes.structural.estimation.heywood import describe_heywood_cases
from jaxbayes.structural.estimation.moment_fit import MomentFit
from jaxbayes.structural.estimation.optimization import build_point, maximize_objective
from jaxbayes.structural.estimation.point import Point
from jaxbayes.structural.estimation.resampling import resample
from jaxbayes.structural.estimation.results import Solution
from jaxbayes.structural.estimation.standardized import standardize_rows
from jaxbayes.structural.estimation.starting_values import compute_starting_values
from jaxbayes.structural.ram.constraints import append_definitions
from jaxbayes.structural.ram.names import NameResolver
from jaxbayes.structural.ram.table import Table
from jaxbayes.structural.statistics.records import decode_sample, encode_sample
from jaxbayes.structural.statistics.samples import Sample
from jaxbayes.structural.statistics.threads import limit_threads_for_size


class TableMaximum(NamedTuple):
    """The result of estimating a parameter table.

    Attributes:
        samples: The samples, centered if the model has no means.
        position: The value of each free parameter.
    """

    samples: list[Sample]
    position: np.ndarray
    status: str
    message: str

    @staticmethod
    def from_record(
        table: Table, record: Manifest, samples: list[Sample] | None = None
    ) -> "TableMaximum":
        position = np.array([record["position"][name] for name in table.free_names], float)
        samples = samples or [decode_sample(x, table.observed) for x in record["samples"]]
        return TableMaximum(samples, position, record["status"], record["message"])


def maximize_table(
    table: Table, samples: list[Sample], start: np.ndarray | None = None
) -> TableMaximum:
    """Estimate the free parameters, and diagnose an improper solution."""
    if not table.has_means:
        samples = [sample.center() for sample in samples]
    shifted, uncentering = center_predictors(table, samples)
    fixed = table.get_fixed_values([sample.moments for sample in shifted])
    if start is None:
        start = compute_starting_values(table, fixed, shifted)
    else:
        start = _center_position(uncentering, start)
    with limit_threads_for_size(len(table.observed)):
        result = maximize_objective(table, shifted, fixed, start)
    position, status, message = uncentering @ result.position, str(result.status), result.message
    values = _build_point_at(table, samples, position).values
    if status == "not converged":
        message = (
            f"The search for the maximum did not converge. "
            f"{_format_diverging(table, start, result.position)} moved furthest from the starting "
            f"values: look there for a factor whose indicators hardly correlate. Change the model, "
            f"give start() values, or use sample()."
        )
    elif cases := "; ".join(describe_heywood_cases(table, values)):
        status = "heywood"
        message = (
            f"This is a Heywood case: {cases}. No population has such values, so the model is "
            f"wrong or the sample small. Change the model, fix that parameter, or use sample(). "
            f"{message}"
        ).rstrip()
    return TableMaximum(samples, position, status, message)


class TableFit(MomentFit):
    """The estimate of a parameter table."""

    def __init__(
        self,
        description: Manifest,
        table: Table,
        predictors: list[int],
        optimum: TableMaximum,
        estimator: str = "ML",
    ) -> None:
        samples, self._position, status, message = optimum
        point = _build_point_at(table, samples, self._position)
        super().__init__(point, estimator, predictors, status, message)
        self._description, self._names = description, NameResolver(table)
        shifted, self._uncentering = center_predictors(table, samples)
        self._centered_point = point
        if any(a is not b for a, b in zip(shifted, samples, strict=True)):
            position = _center_position(self._uncentering, self._position)
            self._centered_point = _build_point_at(table, shifted, position)
        parts = append_definitions(table, point.values, point.row_jacobian)
        self._keys, self._values, self._jacobian = parts

    def standardized(self) -> Solution:
        """The estimates with all variables at unit variance (lavaan's `std.all`).

        It has `estimate`, `stderr`, `interval` and `summary`, as the fit has.
        """
        point = self._point
        rows = standardize_rows(point.table, point.values, point.row_jacobian)
        return Solution("Standardized solution", self, *append_definitions(point.table, *rows))

    def _get_state(self) -> Manifest:
        return {
            "samples": list(map(encode_sample, self._point.samples)),
            "position": dict(zip(self._point.table.free_names, self._position, strict=True)),
            "status": self.status,
            "message": self.message,
        }

    def _refit(self, counts: np.ndarray) -> Fit:
        table = self._point.table
        samples = [resample(sample, table.observed, counts) for sample in self._point.samples]
        optimum = maximize_table(table, samples, self._position)
        return TableFit(self._description, table, self._predictors, optimum, self.estimator)

    def _get_inference_point(self) -> Point:
        return self._centered_point

    def _compute_free_covariance(self, kind: str) -> np.ndarray:
        return self._uncentering @ self._centered_point.get_covariance(kind) @ self._uncentering.T


def _build_point_at(table: Table, samples: list[Sample], position: np.ndarray) -> Point:
    fixed = table.get_fixed_values([sample.moments for sample in samples])
    return build_point(table, samples, fixed + table.row_jacobian @ position)


def _center_position(uncentering: np.ndarray, position: np.ndarray) -> np.ndarray:
    """Invert `uncentering`, which is I + N with N² = 0."""
    return 2 * position - uncentering @ position


def _format_diverging(table: Table, start: np.ndarray, end: np.ndarray) -> str:
    growth = np.divide(np.abs(end), np.abs(start), out=np.zeros_like(end), where=start != 0)
    return format_names(f"{table.free_names[k]} ({end[k]:.3g})" for k in np.argsort(-growth)[:3])
