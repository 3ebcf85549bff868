"""An exploratory factor model as a parameter table, and the rotation of its values."""

import itertools
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from jaxbayes.arrays import Numbers, get_namespace
from jaxbayes.structural.factor import rotation as rotations
from jaxbayes.structural.factor.extraction import Extraction
from jaxbayes.structural.ram.table import DERIVED_PLACEHOLDER, Row, Table
from jaxbayes.structural.statistics.samples import Sample
from jaxbayes.structural.syntax.parser import COVARIANCE, INTERCEPT, LOADING, SCALE, THRESHOLD


class Factors(NamedTuple):
    """The matrices behind the rows of a factor table, with any batch axes in front."""

    loadings: Numbers
    variances: Numbers
    correlations: Numbers
    locations: Numbers
    """The remaining rows: any intercepts, scale factors and thresholds."""

    @staticmethod
    def from_values(table: Table, values: np.ndarray) -> "Factors":
        p, k, batch = len(table.observed), len(table.latent), values.shape[:-1]
        boundaries = np.cumsum([p * k, p, k * (k + 1) // 2])
        loadings, variances, upper, locations = np.split(values, boundaries, -1)
        correlations, (i, j) = np.empty((*batch, k, k)), _get_upper_indices(k)
        correlations[..., i, j] = correlations[..., j, i] = upper
        return Factors(loadings.reshape(*batch, k, p).mT, variances, correlations, locations)

    @property
    def values(self) -> Numbers:
        xp, batch = get_namespace(self), self.variances.shape[:-1]
        upper = self.correlations[..., *_get_upper_indices(self.loadings.shape[-1])]
        upper = xp.broadcast_to(upper, (*batch, upper.shape[-1]))
        loadings = self.loadings.mT.reshape(*batch, -1)
        return xp.concatenate([loadings, self.variances, upper, self.locations], -1)

    def standardize(self) -> "Factors":
        totals = (self.loadings @ self.correlations * self.loadings).sum(-1) + self.variances
        loadings = self.loadings / np.sqrt(totals)[..., None]
        return self._replace(loadings=loadings, variances=self.variances / totals)


@cache
def _get_upper_indices(side: int) -> tuple[np.ndarray, ...]:
    return np.triu_indices(side)


def build_factor_table(observed: tuple[str, ...], count: int, means: bool, sample: Sample) -> Table:
    """Every variable loads on every factor, and the factors are uncorrelated."""
    items = sample.coding.categories if sample.coding else {}
    latent = tuple(f"f{k + 1}" for k in range(count))
    while not set(latent).isdisjoint(observed):
        latent = tuple(f"f{name}" for name in latent)
    rows = [Row(factor, LOADING, name) for factor in latent for name in observed]
    for name in observed:
        row = Row(name, COVARIANCE, name)
        rows += [row._replace(value=DERIVED_PLACEHOLDER, role="derived") if name in items else row]
    pairs = itertools.combinations_with_replacement(latent, 2)
    rows += [Row(a, COVARIANCE, b, value=float(a == b)) for a, b in pairs]
    if means or items:
        rows += [
            Row(name, INTERCEPT, "", value=0.0 if name in items else None) for name in observed
        ]
    rows += [Row(name, SCALE, name, value=1.0) for name in items]
    rows += [
        Row(x, THRESHOLD, f"t{k}") for x, labels in items.items() for k in range(1, len(labels))
    ]
    return Table(observed, latent, tuple(rows))


def get_locations(table: Table, sample: Sample, mean: np.ndarray | None = None) -> np.ndarray:
    """The values of `Factors.locations`. With ordinal items they equal the sample statistics."""
    if sample.ordinal is None:
        return np.asarray(mean) if table.has_means else np.zeros(0)
    thresholds = [x.locations for x in sample.ordinal.margins if x.codes is not None]
    return np.concatenate([sample.moments.mean, np.ones(len(thresholds)), *thresholds])


@dataclass(frozen=True, eq=False)
class Orientation:
    """Rotates solutions near a reference one, so that their factors keep its order and signs.

    Attributes:
        reference: Standardized, unrotated loadings.
        axes: The rotation of those.
    """

    table: Table
    rotation: rotations.Rotation | None
    reference: np.ndarray
    axes: np.ndarray

    @staticmethod
    def from_extraction(
        table: Table, rotation: rotations.Rotation | None, extraction: Extraction
    ) -> "Orientation":
        """Factors are sorted by variance, and signed so that their loadings have a positive sum."""
        reference = extraction.loadings / np.sqrt(extraction.moments.covariance.diagonal())[:, None]
        axes, loadings = np.eye(len(table.latent)), reference
        if rotation:
            axes = rotations.find_best_axes(rotation, reference)
            loadings = rotation.rotate_loadings(reference, axes)
            order = np.argsort(-(axes.T @ axes * (loadings.T @ loadings)).sum(1), kind="stable")
            axes, loadings = axes[:, order], loadings[:, order]
        return Orientation(table, rotation, reference, axes * np.where(loadings.sum(0) < 0, -1, 1))

    @cached_property
    def reported_rows(self) -> list[int]:
        """The loadings, uniquenesses and thresholds, and the correlations of oblique factors."""
        is_oblique, rows = self.rotation and self.rotation.is_oblique, enumerate(self.table.rows)
        return [
            k
            for k, row in rows
            if row.op not in (INTERCEPT, SCALE)
            if row.value is None or row.role == "derived" or (is_oblique and not row.is_variance)
        ]

    def rotate_to_reference(self, values: np.ndarray, tolerance: float) -> Factors:
        """From rows of values with uncorrelated factors, the rotated solutions."""
        factors = Factors.from_values(self.table, values)
        loadings, uniquenesses, *_ = factors.standardize()
        if self.rotation is None:
            axes = rotations.compute_principal_axes(loadings, uniquenesses)
            signs = np.where((loadings @ axes * (self.reference @ self.axes)).sum(-2) < 0, -1, 1)
            return self.apply_axes(factors, axes * signs[:, None])
        start = rotations.compute_polar_factor(loadings.mT @ self.reference) @ self.axes
        axes, _ = rotations.minimize_criterion(self.rotation, loadings, start, tolerance)
        return self.apply_axes(factors, axes)

    def apply_axes(self, factors: Factors, axes: np.ndarray) -> Factors:
        """Uncorrelated factors, on new axes."""
        if self.rotation is None or not self.rotation.is_oblique:
            return factors._replace(loadings=factors.loadings @ axes)
        loadings = self.rotation.rotate_loadings(factors.loadings, axes)
        return factors._replace(loadings=loadings, correlations=axes.mT @ axes)

    def compute_reported(self, values: np.ndarray, tolerance: float) -> np.ndarray:
        return (
            self.rotate_to_reference(values, tolerance).standardize().values[:, self.reported_rows]
        )
