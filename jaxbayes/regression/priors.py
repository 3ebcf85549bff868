"""Weakly informative default priors on the scale of the data, and the user's replacements."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxbayes import distributions as dist
from jaxbayes.errors import InputError, format_suggestion
from jaxbayes.regression.design import PREFIXES, Design, Group
from jaxbayes.regression.initialization import (
    compute_null_thresholds,
    compute_sd,
    compute_working_response,
)

PRIOR_WIDTH = 2.5
"""In units of a large effect: the default of rstanarm and Bambi (Gelman et al. 2008)."""
LKJ_CONCENTRATION = 2.0
"""The least integer whose density is zero at singular matrices (Chung et al. 2015)."""


def get_correlation_name(group: Group, block: range) -> str:
    return group.format_correlation(*block).replace("cor", "cor_matrix", 1)


def build_priors(design: Design, priors: Mapping[str, Any] | None) -> dict[str, dist.Distribution]:
    """The prior of each parameter but the random effects."""
    defaults, aliases = _build_default_priors(design), _find_aliases(design)
    if not isinstance(priors, Mapping | None):
        raise InputError(f"priors must be a dict of distributions by name, not {priors!r}.")
    result = dict(defaults)
    # A parameter's own name takes precedence over that of its term.
    for key, prior in sorted((priors or {}).items(), key=lambda item: item[0] in defaults):
        if key not in defaults and key not in aliases:
            suggestion = format_suggestion(key, [*defaults, *aliases])
            raise InputError(f"priors names {key!r}, which is no parameter or term. {suggestion}")
        for name in [key] if key in defaults else aliases[key]:
            result[name] = _validate_prior(key, prior, defaults[name])
    return result


def _validate_prior(key: str, prior: Any, default: dist.Distribution) -> dist.Distribution:
    if not isinstance(prior, dist.Distribution):
        raise InputError(f"The prior of {key!r} must be a distribution, not {prior!r}.")
    shape = prior.batch_shape + prior.event_shape
    is_valid = shape == default.batch_shape + default.event_shape and not prior.support.is_discrete
    if is_valid:  # Values across the prior's support must be valid for the parameter.
        size = prior.support.free_shape(shape)
        ramp = np.linspace(1, 2, math.prod(size)).reshape(size)
        points = (prior.support.constrain(scale * ramp)[0] for scale in (-3.0, 3.0))
        is_valid = all(np.all(default.support.contains(x)) for x in points)
    if not is_valid:
        raise InputError(
            f"The prior of {key!r} must have the shape of its default, {default!r}, and lie within "
            f"its support, but is {prior!r}."
        )
    return prior


def _find_aliases(design: Design) -> dict[str, list[str]]:
    """The coefficients of each term, and the correlation matrices of each grouping factor."""
    aliases: dict[str, list[str]] = {}
    for prefix, rows, names in zip(
        PREFIXES, design.predictors, design.coefficient_names, strict=False
    ):
        for term, name in zip(rows.matrix.terms, names, strict=True):
            aliases.setdefault(prefix + term, []).append(name)
    for group in design.groups:
        for block in (block for block in group.blocks if len(block) > 1):
            for alias in (f"cor({group.name})", group.format_correlation(*block)):
                aliases.setdefault(alias, []).append(get_correlation_name(group, block))
    return aliases


def _build_default_priors(design: Design) -> dict[str, dist.Distribution]:
    working, weights = compute_working_response(design), design.weights
    centers, widths = [working.center, 0.0], [PRIOR_WIDTH * working.scale, PRIOR_WIDTH]
    priors: dict[str, dist.Distribution] = {}
    threshold_scale = math.nan
    for index, (rows, names) in enumerate(
        zip(design.predictors, design.coefficient_names, strict=True)
    ):
        matrix, terms = rows.matrix.values, rows.matrix.terms
        has_thresholds = design.encoders[index].has_thresholds
        if has_thresholds:  # They take the role of the intercept.
            matrix = np.column_stack([np.ones(len(matrix)), matrix])
        scales = widths[index] / _compute_residual_sds(matrix, weights)
        locations = np.zeros(len(names))
        if has_thresholds:
            threshold_scale, scales = scales[0], scales[1:]
        elif "Intercept" in terms:
            locations[0] = centers[index]
        else:  # The coefficients carry the mean response.
            scales *= math.hypot(1, centers[index] / widths[index])
        priors |= {x: dist.Normal(*pair) for x, *pair in zip(names, locations, scales, strict=True)}
    for group in design.groups:
        for block in group.blocks:
            if len(block) > 1:
                priors[get_correlation_name(group, block)] = dist.LKJ(len(block), LKJ_CONCENTRATION)
            sds = _compute_residual_sds(group.rows.matrix.values[:, block], weights)
            for k, sd in zip(block, sds, strict=True):
                priors[group.format_sd(k)] = dist.HalfNormal(widths[group.predictor] / sd)
    for role, name in design.auxiliary_names.items():
        priors[name] = _build_auxiliary_prior(design, role, threshold_scale)
    return priors


def _compute_residual_sds(matrix: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """The root mean square of each column's residuals in a regression on the other columns.

    Their inverses are the marginal scales of Zellner's g-prior. A column's own sd would give an
    informative prior where large coefficients cancel, as in `year * group` or `x + I(x^2)`.
    """
    weights = np.ones(len(matrix)) if weights is None else weights
    triangle = np.linalg.qr(matrix * np.sqrt(weights / weights.sum())[:, None], mode="r")
    return 1 / np.linalg.norm(np.linalg.inv(triangle), axis=1)


def _build_auxiliary_prior(design: Design, role: str, threshold_scale: float) -> dist.Distribution:
    if role == "sigma":
        return dist.HalfNormal(PRIOR_WIDTH * (compute_sd(design.response, design.weights) or 1))
    if role == "df":
        return dist.Gamma(2, 0.1)  # Juárez and Steel (2010).
    if role == "thresholds":
        thresholds = compute_null_thresholds(design)
        return dist.Ordered(dist.Normal(thresholds.mean(), threshold_scale).expand(len(thresholds)))
    # A dispersion, shape or precision has no units. The central 95% is from 0.05 to 1,000.
    return dist.LogNormal(2, PRIOR_WIDTH)
