"""From the rows of a table to the arrays of one linear predictor."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain, compress
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxbayes.errors import InputError, format_names
from jaxbayes.regression.expressions import Expression, Value
from jaxbayes.regression.formula import Formula, RandomTerm, Term, format_term
from jaxbayes.regression.functions import Basis, State
from jaxbayes.regression.matrices import ModelMatrix, analyze_columns, build_matrix
from jaxbayes.regression.table import Categorical, Table, as_categorical

ESTIMABILITY_TOLERANCE = 1e-7
"""Relative. R's `predict.lm` uses 1e-6 to test whether a row satisfies the fitted aliases."""
MIN_NUMERIC_TEXT_COUNT = 10
"""Text with fewer distinct numbers is plausibly a factor, such as "1", "2", "3+"."""


class GroupRows(NamedTuple):
    """The random terms of one grouping factor: the level of each row, and its slopes' columns."""

    group: Categorical
    matrix: ModelMatrix
    block_sizes: tuple[int, ...]
    """Consecutive columns whose effects are correlated."""


class PredictorRows(NamedTuple):
    """The arrays of one linear predictor. `groups` has the grouping factors by name."""

    matrix: ModelMatrix
    offset: np.ndarray | None
    groups: dict[str, GroupRows]


class Encoder:
    """A formula with what it learned from the fitted rows: levels, knots, centers and aliases.

    Attributes:
        rows: The arrays of the fitted rows.
        space: The dependencies among the fixed-effect columns.
        aliased_names: The columns that were dropped.
    """

    def __init__(self, formula: Formula, table: Table, has_thresholds: bool = False) -> None:
        """With `has_thresholds`, the intercept takes part in the coding but has no column."""
        self.formula, self.has_thresholds = formula, has_thresholds
        self.terms = tuple(dict.fromkeys([()] * has_thresholds + list(formula.terms)))
        self.states: dict[str, State] = {}
        self.levels: dict[Expression, np.ndarray | None] = {}
        values = self._evaluate_terms(self.terms, table)
        matrix = build_matrix(self.terms, values, len(table))
        self.space = analyze_columns(matrix.values)
        self.aliased_names = list(compress(matrix.names, ~self.space.is_independent))
        self.rows = self._assemble(matrix, table, has_groups=True)

    def encode(self, table: Table, has_groups: bool = True) -> PredictorRows:
        """The arrays of other rows. Groups have their own labels, which may be new."""
        matrix = build_matrix(self.terms, self._evaluate_terms(self.terms, table), len(table))
        if self.aliased_names:
            self._require_estimable(matrix.values, table)
        return self._assemble(matrix, table, has_groups)

    def build_slopes(self, table: Table) -> dict[str, tuple[ModelMatrix, tuple[int, ...]]]:
        """For each grouping factor, the columns of its effects and the sizes of their blocks."""
        slopes = {}
        for group, random_terms in self._merge_random_terms().items():
            parts, sizes = [], list[int]()
            for random in random_terms:
                values = self._evaluate_terms(random.terms, table)
                parts.append(build_matrix(random.terms, values, len(table)))
                count = len(parts[-1].names)
                sizes += [count] if random.is_correlated else [1] * count
            columns, names, terms = zip(*parts, strict=True)
            matrix = ModelMatrix(np.hstack(columns), list(chain(*names)), list(chain(*terms)))
            slopes[format_term(group)] = matrix, tuple(sizes)
        return slopes

    def _assemble(self, matrix: ModelMatrix, table: Table, has_groups: bool) -> PredictorRows:
        is_kept = self.space.is_independent.copy()
        is_kept[:1] &= not self.has_thresholds
        offsets = [self._evaluate_offset(offset, table) for offset in self.formula.offsets]
        groups = {}
        if has_groups:
            pairs = zip(self._merge_random_terms(), self.build_slopes(table).items(), strict=True)
            for group, (name, slopes) in pairs:
                groups[name] = GroupRows(self._evaluate_group(group, table), *slopes)
        offset = np.sum(offsets, 0, float) if offsets else None
        return PredictorRows(matrix.select_columns(is_kept), offset, groups)

    def _merge_random_terms(self) -> dict[Term, list[RandomTerm]]:
        """The terms of each grouping factor. `a:b` and `b:a` are one factor."""
        merged: dict[frozenset[Expression], list[RandomTerm]] = {}
        for random in self.formula.random_terms:
            merged.setdefault(frozenset(random.group), []).append(random)
        return {terms[0].group: terms for terms in merged.values()}

    def _evaluate_terms(self, terms: Iterable[Term], table: Table) -> dict[Expression, Value]:
        variables = dict.fromkeys(chain(*terms))
        return {variable: self._evaluate_variable(variable, table) for variable in variables}

    def _evaluate_variable(self, variable: Expression, table: Table) -> Value:
        """The value of a predictor, with the fitted levels if it is categorical."""
        value = variable.evaluate(table, self.states)
        if variable not in self.levels:
            if isinstance(value, Categorical):
                value = value.drop_unused_labels()
                _validate_undeclared_labels(variable.text, value)
            self.levels[variable] = value.labels if isinstance(value, Categorical) else None
            return value
        labels = self.levels[variable]
        if labels is None or isinstance(value, Basis):
            if isinstance(value, Categorical):
                raise InputError(f"{variable.text} was fitted as numbers, but now holds labels.")
            return value
        value = as_categorical(value)
        codes = value.recode(labels)
        for row in np.flatnonzero(codes < 0)[:1]:
            raise InputError(
                f"{variable.text} is {value.get_label(row)!r} in row {table.rows[row]}, which is "
                f"not among the fitted levels: {format_names(labels)}."
            )
        return replace(value, codes=codes, labels=labels)

    def _evaluate_offset(self, offset: Expression, table: Table) -> np.ndarray:
        if not isinstance(value := offset.evaluate(table, self.states), np.ndarray):
            raise InputError(f"The offset {offset.text} must be one column of numbers.")
        return value

    def _evaluate_group(self, group: Term, table: Table) -> Categorical:
        factors = []
        for variable in group:
            if isinstance(value := variable.evaluate(table, self.states), Basis):
                raise InputError(f"The grouping factor {variable.text} must be one column.")
            factors.append(as_categorical(value))
        return factors[0].drop_unused_labels() if len(factors) == 1 else _cross_factors(factors)

    def _require_estimable(self, matrix: np.ndarray, table: Table) -> None:
        """A row that breaks a dependency of the fitted columns has no unique prediction."""
        kept, aliases = matrix[:, self.space.is_independent], self.space.aliases
        errors = abs(matrix[:, ~self.space.is_independent] - kept @ aliases)
        sizes = abs(self.rows.matrix.values).mean(0) @ abs(aliases[self.has_thresholds :])
        sizes = sizes + abs(kept) @ abs(aliases)
        for row, column in np.argwhere(errors > ESTIMABILITY_TOLERANCE * sizes)[:1]:
            raise InputError(
                f"Row {table.rows[row]} has no unique prediction: it needs the coefficient of "
                f"{self.aliased_names[column]}, which the fitted rows do not identify."
            )


def _cross_factors(factors: Sequence[Categorical]) -> Categorical:
    """The combinations that occur, labelled `a:b`. A label that holds a colon is quoted."""
    codes = np.zeros(len(factors[0]), np.int64)
    for factor in factors:
        codes = pd.factorize(codes * len(factor.labels) + factor.codes, sort=True)[0]
    rows = np.empty(codes.max(initial=-1) + 1, np.int64)
    rows[codes] = np.arange(len(codes))
    parts = []
    for factor in factors:
        texts = [repr(x) if ":" in x or "'" in x else x for x in map(_format_label, factor.labels)]
        parts.append(np.array(texts, object)[factor.codes[rows]])
    return Categorical(codes, np.array(list(map(":".join, zip(*parts, strict=True))), object))


def _format_label(label: object) -> str:
    """Text that is independent of the dtype, which the other labels of a column determine."""
    if isinstance(label, float | bool | np.bool_) and float(label).is_integer():
        return str(int(label))
    if isinstance(label, np.datetime64):
        return str(np.datetime_as_string(label, "auto"))
    return str(pd.Timedelta(label) if isinstance(label, np.timedelta64) else label)


def _validate_undeclared_labels(name: str, value: Categorical) -> None:
    """Reject times, and numeric columns with a non-numeric cell: each value would be a level."""
    if value.is_declared:
        return
    remedy = f"Convert it to numbers, or write C({name}) to make each value a level."
    if not all(isinstance(label, str) for label in value.labels):
        raise InputError(f"{name} holds {format_names(value.labels, 3)}. {remedy}")
    if len(value.labels) < MIN_NUMERIC_TEXT_COUNT:
        return
    numbers = pd.to_numeric(value.labels, errors="coerce").astype(float)
    words, numbers = value.labels[np.isnan(numbers)], numbers[np.isfinite(numbers)]
    are_identifiers = not len(words) and (numbers == numbers.round()).all()
    if len(numbers) >= max(MIN_NUMERIC_TEXT_COUNT, len(words)) and not are_identifiers:
        cause = f", and also {format_names(map(repr, words), 3)}" if len(words) else ""
        raise InputError(f"{name} holds numbers as text{cause}. {remedy}")
