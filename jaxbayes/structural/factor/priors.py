"""The priors of an exploratory factor model."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from jaxbayes import distributions as dist
from jaxbayes.arrays import Numbers, get_namespace
from jaxbayes.errors import InputError
from jaxbayes.structural.bayes.parameters import LOCATION_SCALE, Parameters, build_variance_prior
from jaxbayes.structural.factor.orientation import Factors, Orientation, get_locations
from jaxbayes.structural.factor.rotation import triangulate_loadings
from jaxbayes.structural.ram.names import NameResolver
from jaxbayes.structural.statistics.samples import Sample
from jaxbayes.structural.syntax.parser import COVARIANCE, INTERCEPT

ITEM_VARIANCE = 0.25
"""The fixed residual variance of an ordinal item, before it is standardized. A loading of 0.9
is then about one prior standard deviation."""


class FactorParameters(Parameters):
    """Standard normal loadings on the scale of the sample, whose prior no rotation changes.

    They are drawn as a lower triangle, after the variables that best mark the factors are put
    first. A χ prior on the diagonal keeps the prior of Λ Λᵀ exactly (Leung and Drton 2016).
    """

    def __init__(
        self, orientation: Orientation, sample: Sample, user_priors: Mapping[str, Any] | None
    ) -> None:
        super().__init__(table := orientation.table, [sample])
        self._orientation, (p, k) = orientation, orientation.reference.shape
        scales = np.sqrt(sample.moments.covariance.diagonal())
        items = table.ordinal_indices[0] if table.ordinal_indices else None
        is_item = np.isin(np.arange(p), items.variables if items else [])
        uniquenesses = np.maximum(1 - (orientation.reference**2).sum(1), 0.1)
        factors = np.where(is_item, np.sqrt(ITEM_VARIANCE / uniquenesses), 1.0)
        start, order = triangulate_loadings(orientation.reference * factors[:, None])
        self.constants = {"scales": scales, "rank": np.argsort(order)}
        counts = tuple(map(len, items.thresholds)) if items else ()
        self.assemble = partial(_assemble, is_item, counts, k)
        self.reported_names = [table.names[row] for row in orientation.reported_rows]
        for j in range(k):
            initial = max(start[j, j], 0.1) ** 2
            self.add_parameter(f"squared pivot {j + 1}", dist.Gamma((k - j) / 2, 0.5), initial)
        below = np.tri(p, k, -1, dtype=bool)
        self.add_parameter("triangle", dist.Normal(0, 1).expand(below.sum()), start[below], 1.0)
        continuous = [table.observed[j] for j in np.flatnonzero(~is_item)]
        own = [f"{name} {COVARIANCE} {name}" for name in continuous]
        priors = {
            self._resolve_uniqueness(key, own): prior
            for key, prior in self.validate_priors(user_priors).items()
        }
        for name, initial in zip(own, uniquenesses[~is_item], strict=True):
            self.add_parameter(name, priors.get(name, build_variance_prior(1.0)), initial)
        for name, mean, scale in zip(table.observed, sample.moments.mean, scales, strict=True):
            if table.has_means and name in continuous:
                self.add_parameter(
                    f"{name} {INTERCEPT}", dist.Normal(mean, LOCATION_SCALE * scale), mean, scale
                )
        for rows in items.thresholds if items else ():
            first, *others = (table.names[row] for row in rows)
            starts = get_locations(table, sample)[rows - len(table.rows)]
            self.add_parameter(first, dist.Normal(starts[0], LOCATION_SCALE), starts[0], 1.0)
            for name, increment in zip(others, np.diff(starts), strict=True):
                self.add_threshold_increment(name, increment)

    def align_draws(self, raw: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray], int]:
        values = self.assemble(raw.reshape(-1, self.size), self.constants)
        columns = self._orientation.compute_reported(values, 1e-5).T.reshape(-1, *raw.shape[:-1])
        return raw, dict(zip(self.reported_names, columns, strict=True)), 1

    def compute_reported_values(self, raw: np.ndarray) -> np.ndarray:
        return self._orientation.rotate_to_reference(
            self.assemble(raw, self.constants), 1e-5
        ).values

    def _resolve_uniqueness(self, key: str, own: list[str]) -> str:
        if (name := NameResolver(self.table).resolve_name(key, self.table.names)) not in own:
            raise InputError(
                f"{key!r} takes no prior: only a uniqueness of a continuous variable does. For "
                f"priors on loadings, which depend on the rotation, use jb.SEM."
            )
        return name


def _assemble(
    is_item: np.ndarray,
    threshold_counts: tuple[int, ...],
    k: int,
    raw: Numbers,
    constants: Mapping[str, Numbers],
) -> Numbers:
    p, xp, scales = len(is_item), get_namespace(raw), constants["scales"]
    below = np.tri(p, k, -1, dtype=bool)
    indices, end = k - 1 + np.cumsum(below).reshape(p, k), k + below.sum()
    triangle = xp.where(below, raw[..., indices], xp.sqrt(raw[..., None, :k]) * np.eye(p, k))
    loadings = triangle[..., constants["rank"], :] * scales[:, None]
    if not is_item.any():
        variances, means = raw[..., end : end + p] * scales**2, raw[..., end + p :]
        return Factors(loadings, variances, np.eye(k), means).values
    offsets, count = end - 1 + np.cumsum(~is_item), (~is_item).sum()
    variances = xp.where(is_item, ITEM_VARIANCE, raw[..., offsets] * scales**2)
    totals = xp.where(is_item, (loadings**2).sum(-1) + variances, 1.0)
    means = xp.where(is_item, 0.0, raw[..., offsets + count])
    owners = np.repeat(np.arange(len(threshold_counts)), threshold_counts)
    thresholds = raw[..., end + 2 * count :] @ np.triu(owners[:, None] == owners).astype(float)
    locations = xp.concatenate([means, xp.ones_like(means[..., is_item]), thresholds], -1)
    return Factors(
        loadings / xp.sqrt(totals)[..., None], variances / totals, np.eye(k), locations
    ).values
