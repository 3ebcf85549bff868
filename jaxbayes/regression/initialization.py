"""Moment estimates on the scale of the link, for initial values and for default priors."""

import math
from typing import NamedTuple

import numpy as np

from jaxbayes.regression.design import Design
from jaxbayes.regression.families import LINKS

MIN_VARIANCE_SHARE = 0.05
"""Of the residual variance. Zero is a stationary point of a random effect's scale."""
UNKNOWN_VARIANCE_SHARE = 0.25
"""Where residuals say nothing: a scale of 0.5 on a link without units."""
INITIAL_DF = 8.0
INITIAL_ZERO_INFLATION_LOGIT = -1.0
SHRINKAGE_COUNT = 0.5
"""The pseudo-count of R's `glm`, which keeps the link of a 0 or a 1 finite."""


class WorkingResponse(NamedTuple):
    """The response on the scale of the linear predictor, less the offset.

    Attributes:
        center: The constant linear predictor that gives the mean response.
        scale: A large effect: the standard deviation of the response, or 1 if it has no units.
    """

    values: np.ndarray
    center: float
    scale: float


def compute_working_response(design: Design) -> WorkingResponse:
    family, link_name = design.specification.family, design.specification.link
    link, y, weights = LINKS[link_name], design.response, design.weights
    offset = design.predictors[0].offset
    offset = np.zeros(len(y)) if offset is None else offset
    if family == "ordinal":
        return WorkingResponse(np.zeros(len(y)), -float(np.average(offset, 0, weights)), 1.0)
    if family in ("bernoulli", "binomial"):
        trials = 1 if design.trials is None else design.trials
        y = (y + SHRINKAGE_COUNT) / (trials + 2 * SHRINKAGE_COUNT)
    elif family in ("poisson", "negative_binomial"):
        y = y + SHRINKAGE_COUNT
    elif link_name != "identity" and y.min() <= 0:
        y = np.maximum(y, MIN_VARIANCE_SHARE * abs(y).max() or 1)
    values = link.apply(y) - offset
    center = link.apply(np.average(y, 0, weights)) - np.average(offset, 0, weights)
    has_units = link_name in ("identity", "inverse", "sqrt")
    scale = compute_sd(values, weights) if has_units else 1.0
    return WorkingResponse(values, float(center), scale or 1.0)


def compute_sd(values: np.ndarray, weights: np.ndarray | None) -> float:
    return math.sqrt(np.average((values - np.average(values, 0, weights)) ** 2, 0, weights))


def compute_null_thresholds(design: Design) -> np.ndarray:
    """The thresholds that give the observed frequencies when every coefficient is zero."""
    totals = np.cumsum(np.bincount(design.response, design.weights))
    thresholds = LINKS[design.specification.link].apply(totals[:-1] / totals[-1])
    return thresholds - compute_working_response(design).center


def estimate_initial_values(
    design: Design, matrices: list[np.ndarray]
) -> tuple[list[np.ndarray], list[float], dict[str, np.ndarray | float]]:
    """Coefficients of whitened `matrices`, the scale of each group, and auxiliary parameters."""
    family, link = design.specification.family, design.specification.link
    working, row_count = compute_working_response(design), len(design.table)
    # Least squares could give an invalid mean where the link does not guarantee a valid one.
    is_real = family in ("normal", "student_t")
    is_restricted = link in ("inverse", "sqrt") or (link == "identity" and not is_real)
    fitted = np.full(row_count, working.center) if is_restricted else working.values
    targets = [fitted, np.full(row_count, INITIAL_ZERO_INFLATION_LOGIT)]
    coefficients = [y @ x / row_count for x, y in zip(matrices, targets, strict=False)]
    residuals = working.values - matrices[0] @ coefficients[0]
    variance = float(np.mean(residuals**2)) or 1.0
    shares = [
        _estimate_variance_share(residuals, group.rows.group.codes) for group in design.groups
    ]
    total = max(sum(shares) / (1 - MIN_VARIANCE_SHARE), 1)
    scales = [math.sqrt(variance * share / total) for share in shares]
    if is_restricted:
        scales = [MIN_VARIANCE_SHARE * min(x, abs(working.center) or x) for x in scales]
    mean = np.average(design.response, 0, design.weights)
    spread = compute_sd(design.response, design.weights) or 1.0
    sigma = math.sqrt(variance * (1 - sum(shares) / total)) if link == "identity" else spread
    auxiliary: dict[str, np.ndarray | float] = {
        "sigma": sigma,
        "df": INITIAL_DF,
        "dispersion": 1.0,
        "shape": (mean / spread) ** 2,
        "precision": max(mean * (1 - mean) / spread**2 - 1, 1.0),
    }
    if family == "ordinal":
        auxiliary["thresholds"] = compute_null_thresholds(design)
    return coefficients, scales, {role: auxiliary[role] for role in design.auxiliary_names}


def _estimate_variance_share(residuals: np.ndarray, codes: np.ndarray) -> float:
    """The intraclass correlation, by the one-way analysis of variance."""
    counts, total = np.bincount(codes), residuals @ residuals
    if len(counts) == len(codes) or not total:
        return UNKNOWN_VARIANCE_SHARE
    between = np.sum(np.bincount(codes, residuals) ** 2 / np.maximum(counts, 1))
    within = (total - between) / (len(codes) - len(counts))
    return max(1 - within * len(codes) / total, min(MIN_VARIANCE_SHARE, len(counts) / len(codes)))
