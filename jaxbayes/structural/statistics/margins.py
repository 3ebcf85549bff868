"""The first stage of Muthén (1984): each variable's own regression on the predictors.

It is an ordered probit for an ordinal item, and least squares for a continuous variable. A row's
likelihood depends on these parameters through two arguments: an item's upper and lower limit, or
a continuous variable's standardized residual and its −log sd.
"""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from jaxbayes.errors import InputError, NoMaximumError
from jaxbayes.optimize.newton import equilibrate_matrix, run_newton
from jaxbayes.structural.statistics.normal import compute_interval_probability, compute_normal_pdf

INFINITE_LIMIT = 40.0
"""Stands for infinity: the normal density underflows to zero there."""


class Margin(NamedTuple):
    """One variable's estimates. Arrays by row are zero or arbitrary where it is missing.

    Attributes:
        locations: The thresholds, or the intercept.
        variance: The residual variance, which is 1 for an item.
        codes: The category of each row, or `None` for a continuous variable.
        arguments: By row: the upper limit, the lower limit and the probability between them; or
            the standardized residual, in each of the three.
        jacobians: The derivatives of the two arguments, of shape (2, row, parameter). The
            parameters are the locations, the slopes and, for a continuous variable, the variance.
        gradient: The derivatives of each row's log likelihood in the two arguments.
    """

    locations: np.ndarray
    slopes: np.ndarray
    variance: float
    codes: np.ndarray | None
    is_observed: np.ndarray
    arguments: np.ndarray
    jacobians: np.ndarray
    gradient: np.ndarray

    @property
    def scores(self) -> np.ndarray:
        return np.einsum("ar,arp->rp", self.gradient, self.jacobians)

    @property
    def residuals(self) -> np.ndarray:
        """The expected standardized residual of the latent response, given each row."""
        residuals = self.arguments[0] if self.codes is None else -self.gradient.sum(0)
        return residuals * self.is_observed

    def compute_influence(self, name: str) -> np.ndarray:
        """Each row's effect on the estimates, with the outer-product information as in lavaan."""
        scores = self.scores
        information, scales = equilibrate_matrix(scores.T @ scores)
        if np.linalg.eigvalsh(information)[0] < 1e-13:
            raise InputError(
                f"The sampling variance of the statistics of {name!r} cannot be estimated. If it "
                f"has two values, list it in ordered=. Otherwise center its predictors."
            )
        return scores @ (np.linalg.inv(information) * np.outer(scales, scales))


def fit_linear_margin(column: np.ndarray, predictors: np.ndarray) -> Margin:
    is_observed = ~np.isnan(column)
    x, y = predictors[is_observed], column[is_observed]
    slopes = np.linalg.lstsq(x - x.mean(0), y - y.mean())[0]
    intercept = y.mean() - x.mean(0) @ slopes
    residuals = np.nan_to_num(column - intercept - predictors @ slopes)
    variance = float(residuals @ residuals / len(y))
    z, ones = residuals / variance**0.5, np.ones(len(column))
    jacobians = np.zeros((2, len(column), len(slopes) + 2))
    jacobians[0, :, :-1] = -np.column_stack([ones, predictors]) / variance**0.5
    jacobians[:, :, -1] = -np.stack([z, ones]) / (2 * variance)
    jacobians *= is_observed[:, None]
    estimates = np.array([intercept]), slopes, variance
    return Margin(*estimates, None, is_observed, np.stack([z] * 3), jacobians, np.stack([-z, ones]))


def fit_probit_margin(name: str, column: np.ndarray, predictors: np.ndarray) -> Margin:
    """Every category from 0 to the largest in `column` must occur."""
    is_observed = ~np.isnan(column)
    codes = np.nan_to_num(column).astype(int)
    proportions = np.cumsum(np.bincount(codes[is_observed])) / is_observed.sum()
    thresholds = np.array(list(map(NormalDist().inv_cdf, proportions[:-1].tolist())))
    slopes = np.zeros(predictors.shape[1])
    if len(slopes):
        center = predictors.mean(0)
        x = predictors[is_observed] - center
        thresholds, slopes = _maximize_probit(name, codes[is_observed], x, thresholds)
        thresholds = thresholds + center @ slopes
    return _build_probit_margin(thresholds, slopes, codes, is_observed, predictors)


def get_category_limits(thresholds: np.ndarray) -> np.ndarray:
    """The upper and the lower limit of each category."""
    return np.stack([np.append(thresholds, np.inf), np.append(-np.inf, thresholds)])


def _build_probit_margin(
    thresholds: np.ndarray,
    slopes: np.ndarray,
    codes: np.ndarray,
    is_observed: np.ndarray,
    predictors: np.ndarray,
) -> Margin:
    limits, count = get_category_limits(thresholds), len(thresholds)
    # Without predictors, all rows of one category have the same arguments.
    limits = limits[:, codes] - predictors @ slopes if len(slopes) else limits
    limits = limits.clip(-INFINITE_LIMIT, INFINITE_LIMIT)
    probabilities = compute_interval_probability(limits)
    gradient = compute_normal_pdf(limits) * [[1], [-1]] / probabilities.clip(min=1e-300)
    rows = slice(None) if len(slopes) else codes
    jacobians = np.empty((2, len(codes), count + len(slopes)))
    jacobians[0, :, :count] = np.eye(count + 1, count)[codes]
    jacobians[1, :, :count] = np.eye(count + 1, count, -1)[codes]
    jacobians[:, :, count:] = -predictors
    jacobians *= is_observed[:, None]
    arguments = np.vstack([limits, probabilities])[:, rows]
    by_row = codes, is_observed, arguments, jacobians, gradient[:, rows]
    return Margin(thresholds, slopes, 1.0, *by_row)


def _maximize_probit(
    name: str, codes: np.ndarray, predictors: np.ndarray, start: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    count, is_observed = len(start), np.ones(len(codes), bool)

    def compute_derivatives(
        theta: np.ndarray, _: np.ndarray
    ) -> tuple[np.float64, np.ndarray, np.ndarray]:
        margin = _build_probit_margin(theta[:count], theta[count:], codes, is_observed, predictors)
        scores, jacobians = margin.scores, margin.jacobians
        curvature = (margin.arguments[:2] * margin.gradient)[:, :, None]
        information = scores.T @ scores + (jacobians.mT @ (curvature * jacobians)).sum(0)
        is_sorted = (np.diff(theta[:count]) > 0).all()
        value = np.log(margin.arguments[2]).sum() if is_sorted else np.float64(-np.inf)
        return value, scores.sum(0), information

    result = run_newton(compute_derivatives, np.append(start, np.zeros(predictors.shape[1])))
    if not result.is_regular:
        raise NoMaximumError(
            f"The probit regression of {name!r} on the exogenous predictors has no maximum: they "
            f"separate its categories. Merge categories, or drop a predictor."
        )
    return result.position[:count], result.position[count:]
