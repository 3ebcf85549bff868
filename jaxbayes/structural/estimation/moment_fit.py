"""Fits of a model to sample moments, which have a chi-square test and fit indices."""

import math
from functools import cached_property

import numpy as np

from jaxbayes.errors import Error, InputError
from jaxbayes.likelihood.hypotheses import ChiSquaredTest
from jaxbayes.results.fit import Fit
from jaxbayes.structural.estimation.indices import compute_fit_indices
from jaxbayes.structural.estimation.least_squares import LeastSquaresPoint
from jaxbayes.structural.estimation.least_squares_tests import compute_difference_test
from jaxbayes.structural.estimation.point import Point
from jaxbayes.structural.estimation.results import StructuralFit
from jaxbayes.structural.ram.table import Table
from jaxbayes.structural.statistics.samples import Sample

ESTIMATOR_TITLES = {
    "ML": "Maximum likelihood",
    "MLR": "Maximum likelihood with sandwich errors and the Yuan-Bentler test (MLR)",
    "MLM": "Maximum likelihood with robust errors and the Satorra-Bentler test (MLM)",
    "WLSMV": "Diagonally weighted least squares with robust errors and test (WLSMV)",
}


class MomentFit(StructuralFit):
    """The members that every fit by maximum likelihood or WLSMV has.

    Attributes:
        estimator: `"ML"`, `"MLR"`, `"MLM"` or `"WLSMV"`.
        status: `"converged"`, `"boundary"` or `"not converged"`, as for `jb.Fit`. It is
            `"heywood"` if the estimate has a negative variance or a correlation beyond one.
        message: What the status means for this fit, if it is not `"converged"`.
    """

    status: str
    message: str

    def __init__(
        self, point: Point, estimator: str, predictors: list[int], status: str, message: str
    ) -> None:
        self._point, self._predictors = point, predictors
        self.estimator, self.status, self.message = estimator, status, message
        if estimator == "WLSMV":
            self._kinds = ("robust", "sandwich")
        elif all(sample.is_complete for sample in point.samples):
            self._kinds = (*self._kinds, "robust")
        else:
            self._default_kind = "observed"
        if estimator != "ML":
            self._default_kind = "sandwich" if estimator == "MLR" else "robust"

    @property
    def observations(self) -> int:
        """The number of rows that were used, n."""
        return sum(sample.n for sample in self._point.samples)

    @property
    def dropped_row_count(self) -> int:
        """The number of rows that were left out for missing values or labels."""
        return max(len(self._point.samples[0].index) - self.observations, 0)

    @property
    def free_parameters(self) -> int:
        """The number of parameters that were estimated, k, less the equality constraints."""
        return self._point.count_free_parameters()

    @cached_property
    def log_likelihood(self) -> float:
        """At the estimate, conditional on the fixed predictors. WLSMV raises `jb.Error`."""
        if self.estimator == "WLSMV":
            raise Error("WLSMV has no likelihood, AIC or BIC. Use .likelihood_ratio_test(other).")
        point, exogenous = self._point, self._point.table.exogenous
        marginals = [sample.select_variables(exogenous) for sample in point.samples if exogenous]
        return float(point.objective - sum(x.compute_log_likelihood(x.moments) for x in marginals))

    @cached_property
    def indices(self) -> dict[str, float]:
        """`"chi_square"`, `"df"`, `"p_value"`, `"cfi"`, `"tli"`, `"rmsea"`, `"srmr"` and others.

        `"rmsea_lower"` and `"rmsea_upper"` are its 90% interval, and `"rmsea_p_value"` tests
        RMSEA ≤ 0.05. A robust estimator adds names that end with `_scaled` and `_robust`.
        """
        point, count = self._get_inference_point(), self.free_parameters
        indices = compute_fit_indices(point, self.estimator, self._predictors, count)
        indices |= {"n": self.observations, "free_parameters": self.free_parameters}
        if self.estimator == "WLSMV":
            return indices
        return indices | {
            "log_likelihood": self.log_likelihood,
            "saturated_log_likelihood": self.log_likelihood + indices["chi_square"] / 2,
            "aic": self.aic,
            "bic": self.bic,
        }

    def likelihood_ratio_test(self, other: "MomentFit") -> ChiSquaredTest:
        """The chi-square difference test of two nested fits, in either order.

        It is scaled by the method of Satorra and Bentler (2001) for MLR and MLM, and of Satorra
        (2000) for WLSMV. One model must be a special case of the other, which is not checked.
        """
        statistic, df = self.compare_likelihood(other)
        statistic, df = (statistic, df) if df >= 0 else (-statistic, -df)
        if df == 0 or statistic < -1e-6:
            reason = "fewer parameters yet fits better than" if df else "as many parameters as"
            raise InputError(
                f"The models are not nested: one has {reason} the other. Compare their fit indices."
            )
        name = "Likelihood-ratio" if self.estimator == "ML" else "Scaled difference"
        return ChiSquaredTest(name, max(statistic, 0.0), df)

    def compare_likelihood(self, restricted: Fit) -> tuple[float, int]:
        if not isinstance(restricted, MomentFit) or not _have_same_data(
            self._point, restricted._point
        ):
            raise InputError(
                "The two fits must be of the same variables, rows, groups and clusters."
            )
        if restricted.estimator != self.estimator:
            raise InputError(
                f"The two fits must have one estimator, not {self.estimator} and "
                f"{restricted.estimator}."
            )
        statistic = restricted.indices["chi_square"] - self.indices["chi_square"]
        df = int(restricted.indices["df"] - self.indices["df"])
        if self.estimator == "ML" or statistic * df <= 0:
            return statistic, df
        pair = (self, restricted) if df > 0 else (restricted, self)
        return math.copysign(_scale_difference(*pair, abs(statistic), abs(df)), df), df

    def require_likelihood(self, purpose: str) -> None:
        """WLSMV has a difference test too, so only `log_likelihood` itself raises."""

    def _get_inference_point(self) -> Point:
        """The estimate, in the coordinates that are best conditioned."""
        return self._point

    def _get_table(self) -> Table:
        return self._point.table

    def _get_samples(self) -> list[Sample]:
        return self._point.samples

    def _get_heading(self) -> list[str]:
        indices, samples = self.indices, self._point.samples
        size = "k = {free_parameters}, n = {n}"
        if self.estimator != "WLSMV":
            size = (
                f"log likelihood {{log_likelihood:.2f}}, {size}, AIC {{aic:.2f}}, BIC {{bic:.2f}}"
            )
        title = f"{ESTIMATOR_TITLES[self.estimator]}: {self.status}"
        lines = [title, self.message, size.format_map(indices)]
        prefix = "" if self.estimator == "ML" else "scaled "
        shown = indices | {x.removesuffix("_scaled"): indices[x] for x in indices if "_scaled" in x}
        lines += [
            prefix + "chi-square {chi_square:.2f} on {df} df, p = {p_value:.3g}".format_map(shown),
            prefix
            + "CFI {cfi:.3f}, TLI {tli:.3f}, RMSEA {rmsea:.3f} (90%: {rmsea_lower:.3f} to "
            "{rmsea_upper:.3f}), SRMR {srmr:.3f}".format_map(shown),
        ]
        if len(samples) > 1:
            lines += [", ".join(f"g{k}: {x.label} (n = {x.n})" for k, x in enumerate(samples, 1))]
        if counts := [x.clusters.max() + 1 for x in samples if x.clusters is not None]:
            lines += [f"Errors and test allow for {sum(counts)} clusters"]
        if dropped := self.dropped_row_count:
            unlabelled = samples[0].unlabelled_count
            reasons = {"a missing group or cluster label": unlabelled}
            reasons["missing values"] = dropped - unlabelled
            lines += [f"{x} row{'s' * (x > 1)} dropped for {y}" for y, x in reasons.items() if x]
        return [line for line in lines if line]


def _scale_difference(full: MomentFit, restricted: MomentFit, statistic: float, df: int) -> float:
    first, second = full._point, restricted._point
    if isinstance(first, LeastSquaresPoint) and isinstance(second, LeastSquaresPoint):
        return max(compute_difference_test(first, second, statistic, df).scaled, 0.0)
    traces = [fit.indices["df"] * fit.indices["scaling_factor"] for fit in (full, restricted)]
    if not (scaling := (traces[1] - traces[0]) / df) > 0:
        raise Error(
            f"The scaling factor of the difference is {scaling:.3g}, which happens in small "
            f"samples. Test the restrictions with jb.wald_test."
        )
    return statistic / scaling


def _have_same_data(first: Point, second: Point) -> bool:
    names, others = first.table.observed, second.table.observed
    if set(names) != set(others) or len(first.samples) != len(second.samples):
        return False
    order = [others.index(name) for name in names]
    return all(
        a.n == b.n
        and np.array_equal(np.asarray(a.clusters), np.asarray(b.clusters))
        and (a.ordinal and set(a.ordinal.keys)) == (b.ordinal and set(b.ordinal.keys))
        and _is_close(a.moments.covariance, b.moments.select(order).covariance)
        for a, b in zip(first.samples, second.samples, strict=True)
    )


def _is_close(covariance: np.ndarray, other: np.ndarray) -> bool:
    sds = np.sqrt(covariance.diagonal())
    return bool((np.abs(covariance - other) < 1e-6 * np.outer(sds, sds)).all())
