"""The mean of the response in any rows, from a fitted regression."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from jaxbayes.errors import InputError
from jaxbayes.regression.design import Design, claim_name
from jaxbayes.regression.families import LINKS, compute_mean
from jaxbayes.regression.solution import (
    DIFFERENCE_STEP,
    Arrays,
    Solution,
    build_zeros,
    get_factor_name,
    iterate_derivatives,
)
from jaxbayes.regression.table import Table
from jaxbayes.regression.uncertainty import EffectCovariance
from jaxbayes.results.intervals import Interval, compute_critical_value
from jaxbayes.results.tables import Tabulated, build_interval_columns, build_table

if TYPE_CHECKING:
    import pandas as pd


class LinearPredictors:
    """The linear predictors of some rows, as a function of the parameters."""

    def __init__(self, design: Design, table: Table, has_groups: bool, new_groups: bool) -> None:
        self.design, self.row_count = design, len(table)
        self.rows = design.predictors
        if table is not design.table:
            self.rows = [encoder.encode(table, has_groups) for encoder in design.encoders]
        self.groups: list[tuple[np.ndarray, np.ndarray]] = []
        """The code of each row's level, or −1 for a new one, and the row's slopes."""
        for group in design.groups if has_groups else ():
            rows = self.rows[group.predictor].groups[group.name]
            codes = rows.group.recode(group.rows.group.labels)
            for row in () if new_groups else np.flatnonzero(codes < 0)[:1]:
                raise InputError(
                    f"{group.name} is {rows.group.get_label(row)!r} in row {table.rows[row]}, "
                    f"which was not fitted. Pass new_groups=True to give it an effect of zero."
                )
            self.groups.append((codes, rows.matrix.values))

    def evaluate(self, values: Arrays, modes: list[np.ndarray]) -> np.ndarray:
        """Their values, of shape (predictors, rows)."""
        etas = np.zeros((len(self.rows), self.row_count))
        for index, rows in enumerate(self.rows):
            etas[index] = rows.matrix.values @ values[f"_coefficients_{index}"]
            etas[index] += 0 if rows.offset is None else rows.offset
        for index, (codes, slopes) in enumerate(self.groups):
            effects = (modes[index] @ values[get_factor_name(index)].T)[codes]
            etas[self.design.groups[index].predictor] += (effects * slopes).sum(1) * (codes >= 0)
        return etas


class RegressionPrediction(Tabulated):
    """What `RegressionFit.predict` returns. Print it for a table of the response's mean.

    Attributes:
        estimate: Under the response's name, its mean in each row; for an ordinal response, the
            probability of each category in each row. Under `"link"`, the linear predictor. For a
            binomial response, `"probability"` is the mean of one trial, and the mean count is
            present if the rows give the number of trials.
    """

    def __init__(
        self,
        predictors: LinearPredictors,
        solution: Solution,
        trials: np.ndarray | None,
        get_effect_covariance: Callable[[], EffectCovariance],
    ) -> None:
        self._predictors, self._solution = predictors, solution
        self._get_effect_covariance = get_effect_covariance
        self._design = design = predictors.design
        used = {design.response_name}
        self._link_name = claim_name("link", used)
        self._multipliers: dict[str, np.ndarray | float] = {design.response_name: 1.0}
        if design.trials is not None:
            self._multipliers = {} if trials is None else {design.response_name: trials}
            self._multipliers[claim_name("probability", used)] = 1.0
        self._etas = predictors.evaluate(solution.values, solution.modes)
        self._mean = self._compute_mean(self._etas, solution.values)
        self.estimate = self._name_results(self._etas[0], self._mean)

    def stderr(self) -> Arrays:
        """The standard error of each entry, with the uncertainty of any random effects."""
        return self._name_results(*self._errors)

    def interval(self, level: float = 0.95) -> dict[str, Interval]:
        """Confidence intervals of the means: Wald intervals on the scale of the link."""
        z, (eta_error, mean_error) = compute_critical_value(level), self._errors
        etas = [self._etas[0] + sign * z * eta_error for sign in (-1, 1)]
        if self._design.specification.family == "ordinal" or len(self._etas) > 1:
            # The mean has several inputs, so the delta method gives the error of its log or logit.
            is_probability = self._design.trials is not None or len(self._etas) == 1
            link = LINKS["logit" if is_probability else "log"]
            slope = self._mean * (1 - self._mean * is_probability)
            margin = z * np.divide(mean_error, slope, np.zeros_like(slope), where=slope > 0)
            with np.errstate(divide="ignore"):
                centers = link.apply(self._mean)
            means = [link.invert(centers + sign * margin) for sign in (-1, 1)]
        else:
            name = self._design.specification.link
            limited = [np.maximum(x, 0) if name in ("inverse", "sqrt") else x for x in etas]
            with np.errstate(divide="ignore"):
                means = list(np.sort([LINKS[name].invert(x) for x in limited], 0))
        low, high = map(self._name_results, etas, means)
        return {name: Interval(low[name], high[name]) for name in low}

    def summary(self, level: float = 0.95) -> "pd.DataFrame":
        """A table of the mean in each row, with its standard error and its interval."""
        name = next(iter(self.estimate))
        estimate, categories = self.estimate[name], self._design.categories
        labels = [f"{name}[{row}]" for row in range(len(estimate))]
        if categories is not None and estimate.ndim == 2:
            labels = [f"{label[:-1]}, {category}]" for label in labels for category in categories]
        low, high = map(np.ravel, self.interval(level)[name])
        bounds = build_interval_columns(low, high, level)
        errors = self.stderr()[name].ravel()
        return build_table(labels, estimate=estimate.ravel(), stderr=errors, **bounds)

    def _get_heading(self) -> list[str]:
        return [f"Predicted means of {self._predictors.row_count:,} rows"]

    def _name_results(self, eta: np.ndarray, mean: np.ndarray) -> Arrays:
        return {name: x * mean for name, x in self._multipliers.items()} | {self._link_name: eta}

    def _compute_mean(self, etas: np.ndarray, values: Arrays) -> np.ndarray:
        return compute_mean(self._design.specification.link, etas, values.get("thresholds"))

    @cached_property
    def _errors(self) -> tuple[np.ndarray, np.ndarray]:
        """The standard errors of the first linear predictor and of the mean."""
        eta_variance, mean_variance = np.zeros_like(self._etas[0]), np.zeros_like(self._mean)
        thresholds = self._solution.values.get("thresholds")
        for eta_direction, threshold_direction in self._generate_directions():
            ahead, behind = (
                self._compute_mean(
                    self._etas + step * eta_direction,
                    {}
                    if thresholds is None
                    else {"thresholds": thresholds + step * threshold_direction},
                )
                for step in (DIFFERENCE_STEP, -DIFFERENCE_STEP)
            )
            mean_variance += ((ahead - behind) / (2 * DIFFERENCE_STEP)) ** 2
            eta_variance += eta_direction[0] ** 2
        return np.sqrt(eta_variance), np.sqrt(
            eta_variance if self._design.has_linear_mean else mean_variance
        )

    def _generate_directions(self) -> Iterator[tuple[np.ndarray, np.ndarray | float]]:
        """Independent errors of the linear predictors, each with that of any thresholds."""
        solution, predictors = self._solution, self._predictors
        direction_count = len(next(iter(solution.root.values())))
        shifts = np.zeros((direction_count, 1, 1))
        if predictors.groups and solution.status != "not converged":
            effects = self._get_effect_covariance()
            covariance, shifts = effects.analyze_rows(effects.build_maps(predictors.groups))
            for index, (codes, slopes) in enumerate(predictors.groups):
                k = self._design.groups[index].predictor
                loadings = slopes @ solution.values[get_factor_name(index)]
                covariance[:, k, k] += (loadings**2).sum(1) * (codes < 0)
            variances, vectors = np.linalg.eigh(covariance)
            for direction in (vectors * np.sqrt(variances.clip(min=0))[:, None]).T:
                yield direction, 0.0
        evaluate = partial(predictors.evaluate, modes=solution.modes)
        derivatives = iterate_derivatives(evaluate, build_zeros(solution.values), solution.root)
        thresholds = solution.root.get("thresholds", np.zeros(direction_count))
        for derivative, shift, threshold in zip(derivatives, shifts, thresholds, strict=True):
            yield derivative + shift, threshold
