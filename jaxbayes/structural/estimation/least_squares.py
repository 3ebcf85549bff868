"""Diagonally weighted least squares on thresholds and polychoric correlations (DWLS).

With s the sample statistics, σ(θ) the implied ones and Γ / n the covariance of s, the estimate
minimizes χ² = Σ (n − 1) (s − σ)² / diag Γ. Sandwich errors and a mean- and variance-adjusted test
make this WLSMV (Muthén, du Toit and Spisic 1997).
"""

from functools import cached_property

import numpy as np

from jaxbayes.errors import InputError
from jaxbayes.structural.estimation.derivatives import compute_directions
from jaxbayes.structural.estimation.point import Point
from jaxbayes.structural.ram.ordinal import (
    compute_conditional,
    resolve_derived_rows,
    solve_residual_variances,
)
from jaxbayes.structural.ram.table import Table
from jaxbayes.structural.statistics.ordinal import OrdinalStatistics
from jaxbayes.structural.statistics.samples import Sample
from jaxbayes.structural.statistics.threads import limit_threads_for_size


class ImpliedStatistics:
    """What one group's resolved `values` imply for the statistics of `OrdinalStatistics`.

    Attributes:
        covariance: The residual covariance of the endogenous variables, with items standardized.
        row_jacobian: d values / d theta, in which this group's derived rows are filled in.
    """

    def __init__(self, table: Table, values: np.ndarray, group: int) -> None:
        self._table, self._values, self._group = table, values, group
        self._model = model = compute_conditional(table, values, group)
        self._index = index = table.ordinal_indices[group]
        y, x = np.array(table.endogenous), np.array(table.exogenous, int)
        thresholds = dict(zip(index.variables.tolist(), index.thresholds, strict=True))
        continuous = np.array([k for k in table.endogenous if k not in thresholds], int)
        # A location is δ (τ − μ) for a threshold, and μ for a continuous variable.
        self._rows = np.concatenate([thresholds.get(k, [-1]) for k in table.endogenous])
        self._owners = np.repeat(y, [len(thresholds.get(k, [-1])) for k in table.endogenous])
        self._slopes = np.repeat(y, len(x)), np.tile(x, len(y))
        self._pairs = i, j = [np.append(continuous, y[k]) for k in np.triu_indices(len(y), 1)]
        self._scales = scales = np.ones(len(table.observed))
        scales[index.variables] = values[index.scales]
        mean, covariance = model.moments.select(slice(len(scales)))
        covariance = covariance * np.outer(scales, scales)
        self.covariance = covariance[np.ix_(y, y)]
        self.statistics = np.concatenate(
            [
                scales[self._owners] * self._subtract_means(values, mean[self._owners]),
                scales[self._slopes[0]] * model.effects[self._slopes],
                covariance[i, j],
            ]
        )

    @cached_property
    def row_jacobian(self) -> np.ndarray:
        table, index, (u, v, _) = self._table, self._index, self._directions
        jacobian, scales = table.row_jacobian.copy(), self._values[index.scales, None]
        variance_change = 2 * (u * v)[index.variables] @ jacobian[self._matrix_rows]
        if table.is_delta:
            change = -2 * jacobian[index.scales] / scales**3 - variance_change
            jacobian[index.variances] = solve_residual_variances(table, self._model, change)
        else:
            jacobian[index.scales] = -(scales**3) * variance_change / 2
        return jacobian

    @cached_property
    def jacobian(self) -> np.ndarray:
        """Δ = d statistics / d theta."""
        (u, v, c), (i, j), (y, x) = self._directions, self._pairs, self._slopes
        by_row, scales = self.row_jacobian[self._matrix_rows], self._scales[:, None]
        causes = self._table.matrix_indices[self._group].paths.j
        mean_change = (u * c)[self._owners] @ by_row
        slope_change = u[y, : len(causes)] * self._model.effects[causes][:, x].T
        jacobian = np.concatenate(
            [
                scales[self._owners] * self._subtract_means(self.row_jacobian, mean_change),
                scales[y] * slope_change @ by_row[: len(causes)],
                scales[i] * scales[j] * ((u[i] * v[j] + v[i] * u[j]) @ by_row),
            ]
        )
        scale_change = np.zeros((len(scales), jacobian.shape[1]))
        scale_change[self._index.variables] = self.row_jacobian[self._index.scales]
        scale_change /= scales
        parts = [scale_change[self._owners], scale_change[y], scale_change[i] + scale_change[j]]
        return jacobian + self.statistics[:, None] * np.concatenate(parts)

    @cached_property
    def _directions(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return compute_directions(self._table.matrix_indices[self._group], self._model)

    @cached_property
    def _matrix_rows(self) -> np.ndarray:
        return self._table.matrix_indices[self._group].rows

    def _subtract_means(self, by_row: np.ndarray, means: np.ndarray) -> np.ndarray:
        return np.where(self._rows >= 0, (by_row[self._rows] - means).T, means.T).T


class LeastSquaresPoint(Point):
    """−χ² / 2 of DWLS. The information is that of Gauss and Newton, Δᵀ W Δ."""

    def __init__(
        self, table: Table, samples: list[Sample], values: np.ndarray, rotation_df: int = 0
    ) -> None:
        with np.errstate(all="ignore"):
            super().__init__(table, samples, resolve_derived_rows(table, values), rotation_df)
        self.observed: list[OrdinalStatistics] = [x.ordinal for x in samples if x.ordinal]
        self.sizes = np.array([sample.n for sample in samples])
        with limit_threads_for_size(len(table.observed)):
            self.sds = [statistics.sampling_covariance.sds for statistics in self.observed]

    @cached_property
    def implied(self) -> list[ImpliedStatistics]:
        return [ImpliedStatistics(self.table, self.values, k) for k in range(len(self.samples))]

    @cached_property
    def residuals(self) -> list[np.ndarray]:
        """(s − σ) / √diag Γ, for each group."""
        groups = zip(self.observed, self.implied, self.sds, strict=True)
        return [(observed.values - implied.statistics) / sds for observed, implied, sds in groups]

    @property
    def objective(self) -> float:
        return float(-(self.sizes - 1) @ [x @ x for x in self.residuals] / 2)

    @cached_property
    def score(self) -> np.ndarray:
        groups = zip(self.residuals, self.sds, self.implied, strict=True)
        return (self.sizes - 1) @ np.array([x / sds @ model.jacobian for x, sds, model in groups])

    @cached_property
    def row_jacobian(self) -> np.ndarray:
        groups = np.array([row.group for row in self.table.rows])
        jacobian = np.empty(self.table.row_jacobian.shape)
        for group, implied in enumerate(self.implied):
            jacobian[groups == group] = implied.row_jacobian[groups == group]
        return jacobian

    @cached_property
    def weighted_jacobians(self) -> list[np.ndarray]:
        """W^½ Δ for each group. As in lavaan, the n − 1 of all groups are shared out by size."""
        weights = np.sqrt(self.sizes * (1 - len(self.sizes) / self.sizes.sum()))
        groups = zip(weights, self.sds, self.implied, strict=True)
        return [(weight / sds)[:, None] * implied.jacobian for weight, sds, implied in groups]

    @cached_property
    def correlated_jacobians(self) -> list[np.ndarray]:
        """W^½ Γ W Δ for each group."""
        groups = zip(self.observed, self.weighted_jacobians, strict=True)
        return [x.sampling_covariance.scaled @ jacobian for x, jacobian in groups]

    def get_covariance(self, kind: str) -> np.ndarray:
        return super().get_covariance("robust" if kind == "sandwich" else kind)

    def _compute_information(self, kind: str) -> np.ndarray:
        if kind == "pooled":
            return self.get_information("expected")
        if kind not in ("expected", "moments"):
            raise InputError(f"WLSMV has no {kind} information, since it has no likelihood.")
        right = self.correlated_jacobians if kind == "moments" else self.weighted_jacobians
        parts = [a.T @ b for a, b in zip(self.weighted_jacobians, right, strict=True)]
        return sum(parts[1:], parts[0])
