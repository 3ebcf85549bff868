"""Average marginal effects: how the mean response changes with each column of the data."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxbayes.errors import InputError, warn
from jaxbayes.regression.design import Design
from jaxbayes.regression.families import compute_mean
from jaxbayes.regression.prediction import LinearPredictors
from jaxbayes.regression.solution import (
    Arrays,
    Solution,
    build_zeros,
    get_factor_name,
    iterate_derivatives,
)
from jaxbayes.regression.table import Categorical, Table, as_categorical
from jaxbayes.results.tables import build_wald_table

if TYPE_CHECKING:
    import pandas as pd

RELATIVE_STEP = 1e-4
"""Of a column's scale. Truncation and the rounding of nested differences are below 1e-6."""
STEP_TOLERANCE = 0.01
"""In standard errors. A derivative that changes more when its step doubles does not exist."""
NODE_COUNT = 40
"""Gauss-Hermite nodes. They average a logistic curve to 1e-4 for effects with an sd of up to 4."""


class Comparison(NamedTuple):
    """The effect is the mean response at `ahead` less that at `behind`, over `distance`."""

    label: str
    ahead: Table
    behind: Table
    distance: np.ndarray | float


def compute_marginal_effects(
    design: Design,
    solution: Solution,
    table: Table,
    weights: np.ndarray | None,
    names: Sequence[str],
    averages_effects: bool,
    level: float,
) -> "pd.DataFrame":
    """A Wald table with a row for each slope and contrast, and for each ordinal category."""

    def build_effect(comparison: Comparison) -> Callable[[Arrays], np.ndarray]:
        sides = [_MeanResponse(design, x, averages_effects) for x in comparison[1:3]]
        return partial(_average_difference, sides, comparison.distance, weights)

    point = build_zeros(solution.values) if design.has_linear_mean else solution.values
    labels, estimates, errors = list[str](), [], []
    for name in names:
        if is_discrete := _is_discrete(design, name):
            comparisons = list(_generate_contrasts(design, table, name))
        else:
            comparisons = [_build_derivative(design, table, name, RELATIVE_STEP)]
        for comparison in comparisons:
            estimate = (effect := build_effect(comparison))(solution.values)
            derivatives = iterate_derivatives(effect, point, solution.root)
            error = np.sqrt(sum(x**2 for x in derivatives))
            if not is_discrete:
                coarse = build_effect(_build_derivative(design, table, name, 2 * RELATIVE_STEP))
                change = abs(coarse(solution.values) - estimate)
                if _is_step_function(design, name) or np.any(change > STEP_TOLERANCE * error):
                    warn(
                        f"The mean has no derivative in {name} at some values, as at a threshold. "
                        f"For the effect of an indicator, compute it as a column of the data."
                    )
                    estimate, error = estimate * np.nan, error * np.nan
            estimates.append(estimate)
            errors.append(error)
            if design.categories is not None and estimate.ndim:
                labels += [f"{comparison.label}, {category}" for category in design.categories]
            else:
                labels.append(comparison.label)
    return build_wald_table(labels, np.ravel(estimates), np.ravel(errors), level)


class _MeanResponse:
    """The mean response of some rows, over the population of groups or at effects of zero."""

    def __init__(self, design: Design, table: Table, averages_effects: bool) -> None:
        self.design = design
        self.predictors = LinearPredictors(design, table, has_groups=False, new_groups=False)
        self.slopes = []
        if averages_effects and design.groups:
            slopes = [encoder.build_slopes(table) for encoder in design.encoders]
            self.slopes = [slopes[x.predictor][x.name][0].values for x in design.groups]

    def __call__(self, values: Arrays) -> np.ndarray:
        link, thresholds = self.design.specification.link, values.get("thresholds")
        etas = self.predictors.evaluate(values, [])
        if not self.slopes:
            return compute_mean(link, etas, thresholds)
        variances = np.zeros_like(etas)
        for index, (group, slopes) in enumerate(zip(self.design.groups, self.slopes, strict=True)):
            variances[group.predictor] += ((slopes @ values[get_factor_name(index)]) ** 2).sum(1)
        # The two predictors have independent effects, so their factors of the mean average apart.
        mean = _average_link(link, etas[0], variances[0], thresholds)
        return mean * (_average_link("logit", -etas[1], variances[1]) if len(etas) > 1 else 1)


def _average_link(
    link: str, eta: np.ndarray, variance: np.ndarray, thresholds: np.ndarray | None = None
) -> np.ndarray:
    """The expectation of `compute_mean` where the linear predictor is Normal(eta, √variance)."""
    if link == "identity":
        return eta
    if link == "log":
        return np.exp(eta + variance / 2)
    if link == "inverse":
        raise InputError("An inverse link has no mean over groups. Pass random_effects=False.")
    nodes, weights = np.polynomial.hermite_e.hermegauss(NODE_COUNT)
    sd, total = np.sqrt(variance), np.zeros(())
    for node, weight in zip(nodes, weights / weights.sum(), strict=True):
        total = total + weight * compute_mean(link, (eta + node * sd)[None], thresholds)
    return total


def _average_difference(
    sides: Sequence[_MeanResponse],
    distance: np.ndarray | float,
    weights: np.ndarray | None,
    values: Arrays,
) -> np.ndarray:
    return np.average(((sides[0](values) - sides[1](values)).T / distance).T, 0, weights)


def _is_discrete(design: Design, name: str) -> bool:
    """Whether a column holds labels or 0 and 1, or each of its values is a level of a factor."""
    fitted = design.table.columns[name]
    if isinstance(fitted, Categorical) or np.isin(fitted, (0, 1)).all():
        return True
    return any(
        name in variable.columns and labels is not None and len(labels) == len(np.unique(fitted))
        for encoder in design.encoders
        for variable, labels in encoder.levels.items()
    )


def _is_step_function(design: Design, name: str) -> bool:
    """Whether the mean changes with a column only by jumps, which no derivative measures."""
    variables = [variable for encoder in design.encoders for variable in encoder.levels]
    return all(variable.is_piecewise_constant(name) for variable in variables)


def _generate_contrasts(design: Design, table: Table, name: str) -> Iterator[Comparison]:
    """Each level against the first."""
    fitted = design.table.columns[name]
    levels = as_categorical(fitted).drop_unused_labels()
    rows = np.unique(levels.codes, return_index=True)[1]
    first, *others = (table.replace_column(name, fitted[np.full(len(table), k)]) for k in rows)
    for label, other in zip(levels.labels[1:], others, strict=True):
        yield Comparison(f"{name}[{label} - {levels.labels[0]}]", other, first, 1.0)


def _build_derivative(design: Design, table: Table, name: str, relative_step: float) -> Comparison:
    """A central difference that does not cross zero, where a logarithm or a root would end."""
    x, fitted = table.columns[name], np.asarray(design.table.columns[name])
    if isinstance(x, Categorical):
        raise InputError(f"{name} was fitted as numbers, but now holds labels.")
    scale, is_nonnegative = np.std(fitted) or 1.0, fitted.min() >= 0
    step = relative_step * np.where(is_nonnegative & (x > 0), np.minimum(scale, x), scale)
    ahead, behind = x + step, np.where(is_nonnegative & (x == 0), 0, x - step)
    sides = (table.replace_column(name, side) for side in (ahead, behind))
    return Comparison(name, next(sides), next(sides), ahead - behind)
