"""The fit of an exploratory factor model."""

import math
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxbayes.errors import format_names
from jaxbayes.likelihood.hypotheses import ChiSquaredTest
from jaxbayes.results.manifest import Manifest
from jaxbayes.structural.estimation.moment_fit import MomentFit
from jaxbayes.structural.estimation.optimization import build_point
from jaxbayes.structural.estimation.resampling import resample
from jaxbayes.structural.estimation.scores import compute_factor_scores
from jaxbayes.structural.factor.extraction import Extraction, extract_factors
from jaxbayes.structural.factor.ordinal import extract_ordinal_factors
from jaxbayes.structural.factor.orientation import Factors, Orientation, get_locations
from jaxbayes.structural.ram.names import NameResolver
from jaxbayes.structural.ram.table import Table
from jaxbayes.structural.statistics.records import encode_sample
from jaxbayes.structural.statistics.samples import Sample
from jaxbayes.structural.statistics.threads import limit_threads_for_size

if TYPE_CHECKING:
    import pandas as pd

DIFFERENCE_STEP = 1e-4  # of a central difference, in standard deviations


def estimate_factors(table: Table, sample: Sample) -> Extraction:
    """The unrotated factors, by maximum likelihood or for ordinal items by DWLS."""
    with limit_threads_for_size(len(table.observed)):
        if sample.ordinal is not None:
            return extract_ordinal_factors(table, sample)
        return extract_factors(sample, len(table.latent), [f"{x} ~~ {x}" for x in table.observed])


class FactorFit(MomentFit):
    """What `FactorAnalysis.fit` returns. Estimates are for variables of unit variance.

    They are named `"f1 =~ x1"` for a loading, `"x1 ~~ x1"` for a uniqueness, and `"f1 ~~ f2"` for
    the correlation of oblique factors. Standard errors allow for the standardization and rotation.
    """

    def __init__(
        self,
        description: Manifest,
        orientation: Orientation,
        sample: Sample,
        extraction: Extraction,
    ) -> None:
        self._description, self._orientation = description, orientation
        self._sample, self._extraction = sample, extraction
        table, result = orientation.table, extraction.maximum
        status, message = str(result.status), result.message
        locations, identity = (
            get_locations(table, sample, extraction.mean),
            np.eye(len(table.latent)),
        )
        values = Factors(extraction.loadings, extraction.variances, identity, locations).values
        if improper := [table.observed[k] for k in np.flatnonzero(extraction.variances <= 0)]:
            problem = "negative"
            if sample.ordinal is None:
                problem = "at its bound of zero, and has no standard error"
                rows = [
                    row._replace(value=0.0) if row.is_variance and row.left in improper else row
                    for row in table.rows
                ]
                table = replace(table, rows=tuple(rows))
            if status != "not converged":
                status = "heywood"
                message = (
                    f"This is a Heywood case: the uniqueness of {format_names(improper)} is "
                    f"{problem}. There may be too many factors, or too few rows."
                )
        samples = [sample if table.has_means else sample.center()]
        # No rotation changes what is reported, so any generalized inverse gives its errors.
        point = build_point(table, samples, values, math.comb(len(table.latent), 2))
        super().__init__(point, "ML" if sample.ordinal is None else "WLSMV", [], status, message)
        unrotated, reported_rows = (
            Factors.from_values(table, point.values),
            orientation.reported_rows,
        )
        self._rotated = orientation.apply_axes(unrotated, orientation.axes)
        self._names, self._keys = NameResolver(table), [table.names[k] for k in reported_rows]
        self._values = self._rotated.standardize().values[reported_rows]

    @property
    def free_parameters(self) -> int:
        """The loadings, uniquenesses, thresholds and any means, less the freedom to rotate."""
        return len(self._orientation.table.first_rows) - self._point.rotation_df

    @property
    def loadings(self) -> "pd.DataFrame":
        """The pattern matrix, with a row for each variable and a column for each factor."""
        import pandas as pd

        table = self._point.table
        return pd.DataFrame(self._rotated.standardize().loadings, table.observed, table.latent)

    @property
    def uniquenesses(self) -> "pd.Series":
        """The share of each variable's variance that the factors leave."""
        import pandas as pd

        return pd.Series(self._rotated.standardize().variances, self._point.table.observed)

    @property
    def factor_correlations(self) -> "pd.DataFrame":
        """The identity, unless the rotation is oblique."""
        import pandas as pd

        latent = self._point.table.latent
        return pd.DataFrame(self._rotated.correlations.round(14) + 0.0, latent, latent)

    def test(self) -> ChiSquaredTest:
        """The test that this many factors are enough, with Bartlett's or WLSMV's correction."""
        if self.estimator == "WLSMV":
            return ChiSquaredTest(
                "Scaled", self.indices["chi_square_scaled"], int(self.indices["df"])
            )
        table, n = self._point.table, self.observations
        corrected = n - 1 - (2 * len(table.observed) + 5) / 6 - 2 * len(table.latent) / 3
        statistic = self.indices["chi_square"] * corrected / n
        return ChiSquaredTest("Bartlett's", statistic, int(self.indices["df"]))

    def scores(self, data: Any = None, method: str = "regression") -> "pd.DataFrame":
        """Factor scores, with a row for each row of the data.

        Args:
            data: New rows. By default those that were fitted, with NaN where one was left out.
            method: `"regression"` for conditional means, or `"bartlett"` for unbiased scores.
        """
        point = self._point
        return compute_factor_scores(point.table, self._rotated.values, point.samples, data, method)

    def _get_state(self) -> Manifest:
        loadings, variances, mean, maximum = self._extraction
        return {
            "variables": self._point.table.observed,
            "sample": encode_sample(self._sample),
            "extraction": {"loadings": loadings, "variances": variances, "mean": mean},
            "axes": self._orientation.axes,
            "status": str(maximum.status),
            "message": maximum.message,
        }

    def _refit(self, counts: np.ndarray) -> "FactorFit":
        """The factors of a resample are permuted and reflected to match those of this fit."""
        from scipy.optimize import linear_sum_assignment

        table, rotation = self._orientation.table, self._orientation.rotation
        sample = resample(self._sample, table.observed, counts)
        extraction = estimate_factors(table, sample)
        extraction.maximum.require_maximum()
        orientation = Orientation.from_extraction(table, rotation, extraction)
        loadings = FactorFit({}, orientation, sample, extraction)._rotated.standardize().loadings
        products = self._rotated.standardize().loadings.T @ loadings
        rows, order = linear_sum_assignment(np.abs(products), maximize=True)
        order = order if rotation else rows  # Unrotated factors are ordered by their eigenvalues.
        axes = orientation.axes[:, order] * np.where(products[rows, order] < 0, -1, 1)
        return FactorFit(self._description, replace(orientation, axes=axes), sample, extraction)

    def _compute_free_covariance(self, kind: str) -> np.ndarray:
        return self._point.get_covariance(kind)

    @cached_property
    def _jacobian(self) -> np.ndarray:  # type: ignore[override]
        """By central differences, all rotated in one batch."""
        table, values = self._point.table, self._point.values
        sds = np.sqrt(self._extraction.moments.covariance.diagonal())
        free = [table.rows[k] for k in table.first_rows]
        steps = [
            DIFFERENCE_STEP * sds[table.get_cell(row)[0]] ** (1 + row.is_variance) for row in free
        ]
        perturbations = (self._point.row_jacobian * steps).T
        up, down = (
            self._orientation.compute_reported(values + sign * perturbations, 1e-10)
            for sign in (1, -1)
        )
        reported_rows = [table.rows[k] for k in self._orientation.reported_rows]
        is_bound = [row.is_variance and row.value == 0 for row in reported_rows]
        return np.where(is_bound, np.nan, up - down).T / steps / 2
