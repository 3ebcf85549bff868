"""The fit of a regression."""

from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from jaxbayes.data.clusters import encode_clusters
from jaxbayes.data.reading import as_array
from jaxbayes.errors import Error, InputError, validate_choice, validate_names
from jaxbayes.labelled import LabelledMatrix, find_label_index
from jaxbayes.model import LogDensity, Values
from jaxbayes.model.packing import flatten_values, unpack
from jaxbayes.regression import report
from jaxbayes.regression.design import Design
from jaxbayes.regression.estimation import Estimator, Options
from jaxbayes.regression.marginal_effects import compute_marginal_effects
from jaxbayes.regression.posterior import get_initial_values
from jaxbayes.regression.prediction import LinearPredictors, RegressionPrediction
from jaxbayes.regression.profile import NamedProfileIntervals
from jaxbayes.regression.resampling import generate_replicates
from jaxbayes.regression.solution import (
    Arrays,
    Solution,
    build_zeros,
    compute_reported_values,
    differentiate,
    get_factor_name,
)
from jaxbayes.regression.specification import Specification
from jaxbayes.regression.table import Table, as_categorical, list_columns, read_table
from jaxbayes.regression.uncertainty import EffectCovariance
from jaxbayes.results.fit import Clusters, Fit, Refits, Restrictions, build_wald_intervals
from jaxbayes.results.intervals import Interval
from jaxbayes.results.manifest import Manifest
from jaxbayes.results.refits import collect_refits
from jaxbayes.results.tables import build_wald_table

SPAN_TOLERANCE = 1e-8
"""Two matrices have one span if this share of each column's norm remains after projection."""


class RegressionFit(Fit):
    """What `Regression.fit` returns. Print it for a summary in the layout of lme4's.

    `estimate` has the coefficients, such as `"Intercept"`, `"x"` and `"dose[high]"`; then
    `"sd(x | subject)"` and `"cor(Intercept, x | subject)"`; then the family's own parameters. Under
    REML, `log_likelihood` is the restricted one.
    """

    def __init__(
        self, specification: Specification, source: Table, options: Options, solution: Solution
    ) -> None:
        self._specification, self._source = specification, source
        self._options, self._solution = options, solution

    @classmethod
    def from_design(cls, design: Design, options: Options) -> "RegressionFit":
        solution = Estimator(design, options).solve()
        fit = cls(design.specification, design.source, options, solution)
        vars(fit).update(_design=design)
        return fit

    @classmethod
    def from_record(cls, record: Manifest) -> "RegressionFit":
        return cls(
            Specification(**record["specification"]),
            Table.from_record(record["table"]),
            Options(**record["options"]),
            Solution(**record["solution"]),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return RegressionFit, (self._specification, self._source, self._options, self._solution)

    @cached_property
    def estimate(self) -> dict[str, Any]:
        """The value of each parameter."""
        return {name: x.copy()[()] for name, x in self._report(self._solution.values).items()}

    @property
    def status(self) -> str:
        """`"converged"`, `"not converged"`, or `"boundary"`, as for a singular fit."""
        return self._solution.status

    @property
    def message(self) -> str:
        return self._solution.message

    @property
    def log_likelihood(self) -> float:
        return self._solution.log_likelihood

    @property
    def reml(self) -> bool:
        """Whether the restricted likelihood was maximized."""
        return self._options.reml

    @property
    def observations(self) -> int:
        """The number of fitted rows, or the sum of their weights."""
        return self._design.observation_count

    @property
    def free_parameters(self) -> int:
        return sum(map(np.size, self.estimate.values()))

    @property
    def dropped_rows(self) -> np.ndarray:
        """The positions of the rows that have a missing value or a weight of zero."""
        return np.setdiff1d(self._source.rows, self._design.table.rows, assume_unique=True)

    @property
    def dropped_columns(self) -> list[str]:
        """The fixed effects that were left out as linear combinations of earlier ones."""
        return self._design.aliased_names

    @cached_property
    def random_effects(self) -> dict[str, pd.DataFrame]:
        """The conditional modes for each grouping factor: a row for each level."""
        values, modes = self._solution.values, self._solution.modes
        return self._label_effects(x @ values[get_factor_name(k)].T for k, x in enumerate(modes))

    @cached_property
    def random_effects_sd(self) -> dict[str, pd.DataFrame]:
        """The standard deviations of the random effects, given the data and the estimates."""
        indices = range(len(self._design.groups))
        return self._label_effects(self._effect_covariance.compute_effect_sds(k) for k in indices)

    def stderr(self, kind: str | None = None, clusters: Clusters = None) -> dict[str, Any]:
        """The standard error of each parameter. It is NaN on a boundary."""
        errors = np.linalg.norm(self._compute_root(kind, clusters), axis=0)
        return {name: x[()] for name, x in unpack(errors, self.estimate).items()}

    def covariance(self, kind: str | None = None, clusters: Clusters = None) -> LabelledMatrix:
        """The covariance of all the estimates."""
        root = self._compute_root(kind, clusters)
        return LabelledMatrix(root.T @ root, self.get_labels(*self.estimate))

    def interval(
        self,
        level: float = 0.95,
        method: str = "wald",
        kind: str | None = None,
        clusters: Clusters = None,
    ) -> Mapping[str, Interval]:
        """Confidence intervals: `low, high = fit.interval()[name]`.

        Wald intervals of scales and correlations are symmetric on the log and the Fisher z scale.
        A `"profile"` interval is computed when it is looked up, from the unrestricted likelihood.
        """
        if validate_choice("method", method, ("wald", "profile")) == "profile":
            if kind not in (None, "observed") or clusters is not None:
                raise Error("A profile interval uses no standard error: omit kind and clusters.")
            return NamedProfileIntervals(self, self._design, self._options.node_count, level)
        return self._build_wald_intervals(self.stderr(kind, clusters), level)

    def summary(
        self, kind: str | None = None, clusters: Clusters = None, level: float = 0.95
    ) -> pd.DataFrame:
        """A table of estimates, standard errors, Wald tests against zero and Wald intervals."""
        stderr = self.stderr(kind, clusters)
        estimate, errors = map(flatten_values, (self.estimate, stderr))
        table = build_wald_table(self.get_labels(*self.estimate), estimate, errors, level)
        intervals = self._build_wald_intervals(stderr, level)
        for name in self._list_constrained_names():
            table.loc[name, table.columns[-2:]] = intervals[name]
            if not name.startswith("cor("):  # Zero is the boundary of a scale.
                table.loc[name, ["z", "p"]] = np.nan
        return table

    def predict(
        self, data: Any = None, *, random_effects: bool = True, new_groups: bool = False
    ) -> RegressionPrediction:
        """The mean response in new rows, or by default in the fitted ones.

        Args:
            data: A frame with the predictors. Levels, knots and centers are those of the fit.
            random_effects: Whether to add the conditional modes. If not, every effect is zero, and
                the grouping columns are not needed.
            new_groups: Whether a level that was not fitted gets an effect of zero, with the
                variance between groups in its standard error. By default it is an error.
        """
        design, specification = self._design, self._specification
        table, trials = design.table, design.trials
        if data is not None:
            table = read_table(data, specification.list_predictor_columns(random_effects))
            table, trials = table.require_complete(), self._read_new_trials(data)
        predictors = LinearPredictors(design, table, random_effects, new_groups)
        get_effect_covariance = partial(getattr, self, "_effect_covariance")
        return RegressionPrediction(predictors, self._solution, trials, get_effect_covariance)

    def compute_marginal_effects(
        self,
        data: Any = None,
        *,
        variables: str | Iterable[str] | None = None,
        random_effects: bool = True,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """Average marginal effects on the mean response, with delta-method standard errors.

        A numeric column has its average derivative, through every term that reads it. A categorical
        or 0/1 column has the average difference of each level from the first.

        Args:
            data: The rows to average over. By default the fitted ones, with their weights.
            variables: The columns. By default all that have a coefficient.
            random_effects: Whether to average over the distribution of the random effects, or to
                set them to zero.
            level: The nominal coverage of the intervals.
        """
        design, specification = self._design, self._specification
        known = dict.fromkeys(name for x in specification.formulas for name in x.predictor_columns)
        names = validate_names("variables", variables or known, known, "predictor")
        table, weights = design.table, design.weights
        if data is not None:
            table = read_table(data, specification.list_predictor_columns(False)).require_complete()
            weights = None
        return compute_marginal_effects(
            design, self._solution, table, weights, names, random_effects, level
        )

    def __repr__(self) -> str:
        return report.format_text(self._get_heading(), self._build_sections())

    def _repr_html_(self) -> str:
        return report.format_html(self._get_heading(), self._build_sections())

    def build_record(self) -> Manifest:
        return {
            "type": "regression",
            "specification": self._specification.get_arguments(),
            "table": self._source.build_record(),
            "options": self._options._asdict(),
            "solution": dict(vars(self._solution)),
        }

    def get_labels(self, *names: str) -> list[str]:
        labels = []
        for name in names:
            if np.ndim(self.estimate[name]):
                labels += [f"{name}[{label}]" for label in self._design.list_threshold_labels()]
            else:
                labels.append(name)
        return labels

    def get_interior_estimate(self) -> Values:
        boundary_names = self._solution.boundary_names
        return {name: x for name, x in self.estimate.items() if name not in boundary_names}

    def get_initial_values(self, target: LogDensity) -> dict[str, Any]:
        values = get_initial_values(self._design, self._solution, self.get_interior_estimate())
        shared = {name: x for name, x in values.items() if name in target.program.variables}
        return shared or super().get_initial_values(target)

    def linearize_restrictions(
        self, null: Values, kind: str | None, clusters: Clusters
    ) -> Restrictions:
        labels, expected = self.get_labels(*self.estimate), dict[int, float]()
        for key, value in null.items():
            shape = np.shape(self.estimate.get(key, 0))
            if (value := as_array(key, value)).shape not in ((), shape) or np.isnan(value).any():
                raise InputError(f"In null, {key!r} must be numbers of shape {shape}, not {value}.")
            if key in self._list_constrained_names() and not key.startswith("cor(") and value <= 0:
                raise InputError(
                    f"{key} = {value} is not inside its range, so there is no Wald test. Compare "
                    f"two fits with jb.likelihood_ratio_test."
                )
            elements = self.get_labels(key) if shape else [key]
            indices = (find_label_index(label, labels) for label in elements)
            expected |= dict(zip(indices, np.broadcast_to(value, shape).flat, strict=True))
        root = self._compute_root(kind, clusters)[:, list(expected)]
        difference = flatten_values(self.estimate)[list(expected)] - list(expected.values())
        return Restrictions(difference, root.T @ root)

    def refit_resamples(
        self, key_data: np.ndarray, clusters: Clusters, keep: str | Iterable[str] | None
    ) -> Refits:
        names = validate_names("keep", self.estimate if keep is None else keep, self.estimate)
        codes = self._encode_clusters(clusters)
        designs = generate_replicates(self._design, self._solution, codes, key_data)
        estimate = {name: self.estimate[name] for name in names}
        return collect_refits(lambda x: self.from_design(x, self._options), designs, estimate)

    def require_likelihood(self, purpose: str) -> None:
        """Every regression maximizes a likelihood."""

    def compare_likelihood(self, restricted: Fit) -> tuple[float, int]:
        if not isinstance(restricted, RegressionFit):
            raise InputError(f"The null must be a regression, not a {type(restricted).__name__}.")
        full, nested = self._design, restricted._design
        if not np.array_equal(_stack_observations(full), _stack_observations(nested)):
            raise InputError(
                f"The two fits are to different observations ({len(full.table)} and "
                f"{len(nested.table)} rows). Drop the rows with missing values before both fits."
            )
        node_counts = self._options.node_count, restricted._options.node_count
        if full.groups and nested.groups and node_counts[0] != node_counts[1]:
            raise InputError(
                f"The two fits have node_count={node_counts[0]} and node_count={node_counts[1]}, "
                f"so the statistic would include their integration errors. Use one node_count."
            )
        statistic = 2 * (self.log_likelihood - restricted.log_likelihood)
        if self.reml or restricted.reml:
            statistic += 2 * _compare_fixed_effects(full, nested, self.reml == restricted.reml)
        return statistic, self.free_parameters - restricted.free_parameters

    @cached_property
    def _design(self) -> Design:
        return Design(self._specification, self._source)

    @cached_property
    def _effect_covariance(self) -> EffectCovariance:
        return EffectCovariance(self._design, self._solution)

    def _report(self, values: Arrays) -> Arrays:
        with np.errstate(invalid="ignore"):  # An effect whose sd is zero has no correlation.
            return {
                k: np.asarray(x) for k, x in compute_reported_values(self._design, values).items()
            }

    def _compute_root(self, kind: str | None, clusters: Clusters) -> np.ndarray:
        """R, with Rᵀ R the covariance of the flattened estimates."""
        root = self._solution.root
        if kind not in (None, "observed") or clusters is not None:
            if self.reml or self._design.groups:
                raise Error(
                    "A mixed model or a REML fit has only kind='observed'. For errors that are "
                    "robust to clusters, use jb.bootstrap(fit, seed=0, clusters=...)."
                )
            estimator = Estimator(self._design, self._options)
            root = estimator.compute_root(kind, self._encode_clusters(clusters))

        def flatten_reported(values: Arrays) -> np.ndarray:
            return np.column_stack(list(self._report(values).values()))

        values, names = self._solution.values, map(get_factor_name, range(len(self._design.groups)))
        point = build_zeros(values) | {name: values[name] for name in names}
        reported = differentiate(flatten_reported, point, root)
        boundary_labels = self.get_labels(*self._solution.boundary_names)
        labels = self.get_labels(*self.estimate)
        reported[:, list(map(labels.index, boundary_labels))] = np.nan
        return reported

    def _build_wald_intervals(self, errors: Values, level: float) -> dict[str, Interval]:
        intervals = build_wald_intervals(self.estimate, errors, level)
        for name in self._list_constrained_names():
            x, margin = self.estimate[name], intervals[name].high - self.estimate[name]
            with np.errstate(all="ignore"):
                if name.startswith("cor("):
                    bounds = np.tanh(np.arctanh(x) + np.array([-1, 1]) * margin / (1 - x**2))
                else:
                    bounds = x * np.exp(np.array([-1, 1]) * margin / x)
            intervals[name] = Interval(*bounds)
        return intervals

    def _list_constrained_names(self) -> list[str]:
        """Scales, correlations and the positive parameters of the family."""
        names = list(self.estimate)[sum(map(len, self._design.coefficient_names)) :]
        return [name for name in names if not np.ndim(self.estimate[name])]

    def _encode_clusters(self, clusters: Clusters) -> np.ndarray | None:
        """A code for each fitted row, from a label for each row of the data."""
        if clusters is None:
            return None
        if isinstance(clusters, str):
            if clusters not in self._source.columns:
                raise InputError(f"The fit holds only its own columns. Pass frame[{clusters!r}].")
            codes = as_categorical(self._source.columns[clusters]).codes
        elif np.shape(clusters) != (len(self._source),):
            raise InputError(
                f"clusters must have a label for each of the {len(self._source)} rows."
            )
        else:
            codes = encode_clusters(clusters, {"data": self._source.axes})
        return np.unique(codes[self._design.table.rows], return_inverse=True)[1]

    def _read_new_trials(self, data: Any) -> np.ndarray | None:
        names = self._specification.trial_columns
        if self._design.trials is None or not set(names) <= set(list_columns(data)):
            return None
        table = read_table(data, names)
        return None if table.find_incomplete_rows().any() else self._design.read_trials(table)

    def _label_effects(self, arrays: Iterable[np.ndarray]) -> dict[str, pd.DataFrame]:
        tables: dict[str, pd.DataFrame] = {}
        for group, values in zip(self._design.groups, arrays, strict=True):
            index = pd.Index(group.rows.group.labels, name=group.name, tupleize_cols=False)
            table = pd.DataFrame(values, index, group.effect_names)
            is_shared = group.name in tables  # With the predictor of zero inflation.
            tables[group.name] = tables[group.name].join(table) if is_shared else table
        return tables

    def _build_sections(self) -> list[report.Section]:
        return report.build_sections(self._design, self.estimate, self.summary())

    def _get_heading(self) -> list[str]:
        specification, method = self._specification, self._solution.method
        title = "Mixed model" if self._design.groups else "Regression"
        lines = [
            f"{title} fit by {'REML' if self.reml else 'maximum likelihood'}: {self.status}",
            self.message,
            f"Formula: {specification.formula}",
            f"Zero inflation: {specification.zero_inflation}" * bool(specification.zero_inflation),
            f"Family: {specification.family} ({specification.link})" + f"; {method}" * bool(method),
            f"{'REML ' * self.reml}log likelihood {self.log_likelihood:.2f}, k = "
            f"{self.free_parameters}, AIC {self.aic:.2f}, BIC {self.bic:.2f}",
        ]
        return [line for line in lines if line] + report.describe_rows(self._design)


def _stack_observations(design: Design) -> np.ndarray:
    ones = np.ones(len(design.table))
    parts = (design.response, design.trials, design.weights)
    return np.stack([ones if x is None else x for x in parts])


def _compare_fixed_effects(full: Design, nested: Design, are_both_reml: bool) -> float:
    """log |det B| for X = X₀ B, the constant by which two restricted likelihoods differ."""
    left, right = full.predictors[0], nested.predictors[0]
    whitened = right.matrix.values @ nested.encoders[0].space.whitener
    columns = left.matrix.values @ full.encoders[0].space.whitener
    residuals = columns - whitened @ (whitened.T @ columns) / len(columns)
    if not (
        are_both_reml
        and columns.shape == whitened.shape
        and np.array_equal(left.offset, right.offset)  # type: ignore[arg-type]
        and np.sum(residuals**2) <= SPAN_TOLERANCE * len(columns)
    ):
        raise InputError(
            "Restricted likelihoods are comparable only between REML fits with the same fixed "
            "effects. Fit both models with reml=False."
        )
    diagonals = (x.encoders[0].space.whitener.diagonal() for x in (nested, full))
    return float(np.log(np.divide(*diagonals)).sum())
