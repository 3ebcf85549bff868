"""Fit indices, as lavaan defines them."""

import math

import numpy as np

from jaxbayes.structural.estimation.chi_square import (
    ChiSquare,
    NoncentralChiSquare,
    compute_p_value,
)
from jaxbayes.structural.estimation.least_squares import LeastSquaresPoint
from jaxbayes.structural.estimation.least_squares_tests import compute_least_squares_tests
from jaxbayes.structural.estimation.likelihood import LikelihoodPoint
from jaxbayes.structural.estimation.likelihood_tests import TestPair, compute_likelihood_tests
from jaxbayes.structural.estimation.point import Point
from jaxbayes.structural.statistics.threads import limit_threads_for_size

CLOSE_FIT_RMSEA = 0.05
RMSEA_KEYS = ("rmsea", "rmsea_lower", "rmsea_upper", "rmsea_p_value")


def compute_fit_indices(
    point: Point, estimator: str, predictors: list[int], parameter_count: int
) -> dict[str, float]:
    """The test of exact fit, and the indices that compare it with a baseline and with n."""
    group_count, n = len(point.samples), sum(sample.n for sample in point.samples)
    with limit_threads_for_size(len(point.table.observed)):
        if isinstance(point, LeastSquaresPoint):
            tests, robust_tests = compute_least_squares_tests(point, parameter_count)
            group_size, srmr = n / group_count - 1, _compute_ordinal_srmr(point)
        else:
            assert isinstance(point, LikelihoodPoint)
            tests, robust_tests = compute_likelihood_tests(
                point, estimator, predictors, parameter_count
            )
            group_size, srmr = n / group_count, _compute_srmr(point)
    model, baseline = (ChiSquare(test.statistic, test.df) for test in tests)
    indices = _report_tests(model, baseline) | _compute_rmsea(model.statistic, model.df, group_size)
    indices["srmr"] = srmr
    if estimator != "ML":
        indices |= _add_suffix(_compute_scaled_indices(tests, estimator, group_size), "scaled")
        indices["scaling_factor"] = tests[0].scaling
    if estimator == "WLSMV":
        indices |= {"p_value": math.nan, "shift": tests[0].shift}
    if robust_tests is not None:
        test = robust_tests[0]
        rmsea = _compute_rmsea(test.scaled, test.df, n / group_count / test.scaling)
        indices |= _add_suffix(_compare_with_baseline(*robust_tests) | rmsea, "robust")
    return indices


def _compute_scaled_indices(tests: TestPair, estimator: str, group_size: float) -> dict[str, float]:
    model, baseline = (ChiSquare(test.scaled, test.df) for test in tests)
    if estimator == "WLSMV":
        rmsea = _compute_rmsea(model.statistic, model.df, group_size)
    else:
        rmsea = _compute_rmsea(tests[0].statistic, tests[0].scaling * model.df, group_size)
    return _report_tests(model, baseline) | rmsea


def _add_suffix(indices: dict[str, float], suffix: str) -> dict[str, float]:
    return {f"{name}_{suffix}": value for name, value in indices.items()}


def _report_tests(model: ChiSquare, baseline: ChiSquare) -> dict[str, float]:
    return {
        "chi_square": model.statistic,
        "df": model.df,
        "p_value": compute_p_value(model.statistic, model.df),
        "baseline_chi_square": baseline.statistic,
        "baseline_df": baseline.df,
        **_compare_with_baseline(model, baseline),
    }


def _compare_with_baseline(model: ChiSquare, baseline: ChiSquare) -> dict[str, float]:
    """CFI and TLI, from the two estimated noncentralities."""
    excess, baseline_excess = (
        test.statistic - test.scaling * test.df for test in (model, baseline)
    )
    if math.isnan(excess + baseline_excess):
        return {"cfi": math.nan, "tli": math.nan}
    largest, denominator = max(excess, baseline_excess), baseline_excess * model.df
    return {
        "cfi": 1 - max(excess, 0.0) / largest if largest > 1e-9 else 1.0,
        "tli": 1 - excess * baseline.df / denominator if denominator else 1.0,
    }


def _compute_rmsea(statistic: float, df: float, group_size: float) -> dict[str, float]:
    """The RMSEA, its 90% interval, and the p-value of the test of close fit."""
    if not df:
        return dict(zip(RMSEA_KEYS, (0.0, 0.0, 0.0, math.nan), strict=True))
    if not math.isfinite(statistic + df + group_size):
        return dict.fromkeys(RMSEA_KEYS, math.nan)
    distribution = NoncentralChiSquare(max(statistic, 0.0), df)
    noncentralities = max(statistic - df, 0.0), *map(distribution.find_noncentrality, (0.95, 0.05))
    values = [math.sqrt(x / (group_size * df)) for x in noncentralities]
    values.append(1 - distribution.compute_cdf(CLOSE_FIT_RMSEA**2 * group_size * df))
    return dict(zip(RMSEA_KEYS, values, strict=True))


def _compute_srmr(point: LikelihoodPoint) -> float:
    """The root mean square residual, in units of the sample's standard deviations."""
    by_group = []
    for sample, model in zip(point.samples, point.moments, strict=True):
        mean, covariance = sample.moments
        residuals = _standardize_residuals(covariance, model.covariance)
        residuals = residuals[np.triu(sample.patterns.pairs)]
        if point.table.has_means:
            residuals = np.append(residuals, (mean - model.mean) / np.sqrt(covariance.diagonal()))
        by_group.append(math.sqrt(np.mean(residuals**2)))
    return float(np.average(by_group, weights=[sample.n for sample in point.samples]))


def _compute_ordinal_srmr(point: LeastSquaresPoint) -> float:
    """As in lavaan, it leaves out the thresholds, means and slopes."""
    by_group = []
    for observed, implied in zip(point.observed, point.implied, strict=True):
        residuals = _standardize_residuals(observed.covariance, implied.covariance)
        by_group.append(math.sqrt(np.mean(residuals[np.triu_indices(len(residuals))] ** 2)))
    return float(np.average(by_group, weights=point.sizes))


def _standardize_residuals(observed: np.ndarray, implied: np.ndarray) -> np.ndarray:
    sds = np.sqrt(observed.diagonal())
    return (observed - implied) / np.outer(sds, sds)
