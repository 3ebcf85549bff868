"""The sample statistics that WLSMV fits, and their asymptotic covariance (Muthén 1984).

The statistics are, in this order: each endogenous variable's thresholds or intercept; its slopes
on the exogenous predictors; the residual variances of the continuous variables; and the residual
covariances, in the order of `np.triu_indices`. An item's latent response has unit variance.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxbayes.errors import InputError
from jaxbayes.memory import require_memory
from jaxbayes.structural.ram.moments import Moments
from jaxbayes.structural.statistics.clusters import sum_unit_products
from jaxbayes.structural.statistics.correlations import (
    MAX_CORRELATION,
    estimate_correlations,
    fill_correlation_influence,
)
from jaxbayes.structural.statistics.margins import fit_linear_margin, fit_probit_margin

MIN_CHECKED_BYTES = 100_000_000
"""Reading the memory limits takes longer than a small fit does."""


class OrdinalCoding(NamedTuple):
    """How the columns of a sample with ordinal items are read.

    Attributes:
        categories: The labels of each item's categories. Its column holds indices into them.
        predictors: The variables that the statistics are conditional on.
    """

    categories: Mapping[str, Sequence[Any]]
    predictors: Sequence[str]


class SamplingCovariance(NamedTuple):
    """Γ, n times the covariance of the statistics, as D `scaled` D for D = diag(`sds`).

    As in lavaan, `sds` ignores any clusters. Without them, `scaled` has a unit diagonal.
    """

    sds: np.ndarray
    scaled: np.ndarray


class OrdinalStatistics:
    """The statistics of one group. Each uses all rows in which its variables are observed.

    Attributes:
        covariance: The residual covariance matrix of the endogenous variables.
        values: The vector of statistics.
    """

    def __init__(
        self,
        rows: np.ndarray,
        names: Sequence[str],
        coding: OrdinalCoding,
        clusters: np.ndarray | None,
    ) -> None:
        self.coding, self._clusters = coding, clusters
        self._is_predictor = np.array([name in coding.predictors for name in names])
        self.names = [name for name in names if name not in coding.predictors]
        self._predictor_names = [name for name in names if name in coding.predictors]
        self._predictors = x = rows[:, self._is_predictor]
        self._pairs = np.triu_indices(len(self.names), 1)
        self._validate_memory()
        self.margins = [
            fit_probit_margin(name, y, x) if name in coding.categories else fit_linear_margin(y, x)
            for name, y in zip(self.names, rows.T[~self._is_predictor], strict=True)
        ]
        self._continuous = [k for k, margin in enumerate(self.margins) if margin.codes is None]
        self._correlations = estimate_correlations(self.margins)
        variances = np.array([margin.variance for margin in self.margins])
        upper = np.zeros((len(variances),) * 2)
        upper[self._pairs] = self._correlations
        self.covariance = (upper + upper.T + np.eye(len(upper))) * np.outer(*[variances**0.5] * 2)
        parts = [x.locations for x in self.margins] + [x.slopes for x in self.margins]
        parts += [variances[self._continuous], self.covariance[self._pairs]]
        self.values = np.concatenate(parts)

    @property
    def pair_slice(self) -> slice:
        """The covariances among `values`."""
        return slice(len(self.values) - len(self._correlations), None)

    @property
    def keys(self) -> list[tuple[str, ...]]:
        """A key for each statistic that does not depend on the order of the variables."""
        names, margins = self.names, zip(self.names, self.margins, strict=True)
        keys = [("location", x, str(k)) for x, one in margins for k in range(len(one.locations))]
        keys += [("slope", y, x) for y in names for x in self._predictor_names]
        pairs = [*zip(self._continuous, self._continuous, strict=True)]
        pairs += zip(*self._pairs, strict=True)
        return [*keys, *(("covariance", *sorted([names[i], names[j]])) for i, j in pairs)]

    def compute_joint_moments(self) -> Moments:
        """The unconditional moments of all columns, with the items' latent responses."""
        is_x, (x_mean, x_covariance) = self._is_predictor, Moments.from_rows(self._predictors)
        x_covariance *= len(self._predictors) / (len(self._predictors) - 1)  # As in lavaan.
        effects = np.zeros((len(is_x), len(x_mean)))
        effects[is_x], effects[~is_x] = np.eye(len(x_mean)), [x.slopes for x in self.margins]
        mean, covariance = effects @ x_mean, effects @ x_covariance @ effects.T
        mean[~is_x] += [x.locations[0] if x.codes is None else 0.0 for x in self.margins]
        covariance[np.ix_(~is_x, ~is_x)] += self.covariance
        return Moments(mean, covariance)

    @cached_property
    def sampling_covariance(self) -> SamplingCovariance:
        self._validate_pairs()
        row_count = len(self._predictors)
        by_margin = [x.compute_influence(y) for x, y in zip(self.margins, self.names, strict=True)]
        counts = [len(margin.locations) for margin in self.margins]
        slope_count = len(self._predictor_names)
        parts = [x.T[:k] for x, k in zip(by_margin, counts, strict=True)]
        parts += [x.T[k : k + slope_count] for x, k in zip(by_margin, counts, strict=True)]
        parts += [by_margin[k].T[-1:] for k in self._continuous]
        influence = np.empty((len(self.values), row_count))
        np.concatenate(parts, out=influence[: self.pair_slice.start])
        by_pair, (i, j) = influence[self.pair_slice], self._pairs
        fill_correlation_influence(self.margins, by_margin, self._correlations, by_pair)
        variances = self.covariance.diagonal()
        by_pair *= np.sqrt(variances[i] * variances[j])[:, None]
        for k in self._continuous:  # The delta method, from a correlation to a covariance.
            pairs = np.flatnonzero((i == k) | (j == k))
            slopes = self.covariance[i[pairs], j[pairs]] / (2 * variances[k])
            by_pair[pairs] += np.outer(slopes, by_margin[k][:, -1])
        matrix = sum_unit_products([(slice(None), influence.T)], self._clusters)
        sds = np.sqrt(np.vecdot(influence, influence))
        matrix /= sds
        matrix /= sds[:, None]
        return SamplingCovariance(sds * row_count**0.5, matrix)

    def _validate_memory(self) -> None:
        counts = sum(map(len, self.coding.categories.values()))
        size = len(self._pairs[0]) + counts + len(self.names) * (2 + len(self._predictor_names))
        if (byte_count := 8 * size * (3 * size + 3 * len(self._predictors))) > MIN_CHECKED_BYTES:
            request = f"the covariance of {size:,} statistics of {len(self._predictors):,} rows"
            require_memory(byte_count, request, "Fit fewer items.")

    def _validate_pairs(self) -> None:
        observed = np.array([margin.is_observed for margin in self.margins], float)
        counts = (observed @ observed.T)[self._pairs]
        is_perfect = np.abs(self._correlations) > MAX_CORRELATION - 1e-4
        for k in np.flatnonzero((counts < 3) | is_perfect):
            first, second = (self.names[side[k]] for side in self._pairs)
            if counts[k] < 3:
                raise InputError(
                    f"{first!r} and {second!r} are observed together in {counts[k]:.0f} rows, too "
                    f"few to estimate their correlation. Use sample(), which does not need it."
                )
            raise InputError(
                f"The correlation of {first!r} and {second!r} is estimated at "
                f"{np.sign(self._correlations[k]):.0f}, where it has no standard error. Drop one "
                f"of the two, merge sparse categories, or use sample()."
            )
