"""A regression with its data: the response, the model matrices and the name of each parameter."""

import itertools
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxbayes.blas import limit_blas_threads
from jaxbayes.data.names import make_unique_name
from jaxbayes.errors import InputError, format_names, warn
from jaxbayes.regression.encoder import Encoder, GroupRows
from jaxbayes.regression.expressions import Expression
from jaxbayes.regression.families import FAMILIES, is_count
from jaxbayes.regression.functions import Basis, State
from jaxbayes.regression.matrices import analyze_columns
from jaxbayes.regression.specification import Specification
from jaxbayes.regression.table import Categorical, Table, as_categorical, read_table

PREFIXES = ("", "zi_")
"""Of the names in the predictor of the mean, and in that of zero inflation."""


class Group(NamedTuple):
    """The random effects of one grouping factor in one linear predictor.

    Attributes:
        predictor: The index of that predictor.
        effect_names: The name of each effect of a level.
        whitener: A block diagonal T, for which each block of `rows.matrix.values @ T` is
            orthogonal, with a mean square of 1.
    """

    name: str
    predictor: int
    rows: GroupRows
    effect_names: list[str]
    whitener: np.ndarray

    @property
    def level_count(self) -> int:
        return len(self.rows.group.labels)

    @property
    def blocks(self) -> list[range]:
        return list_blocks(self.rows.block_sizes)

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """The effects that have a correlation."""
        return [pair for block in self.blocks for pair in itertools.combinations(block, 2)]

    def format_sd(self, index: int) -> str:
        return f"sd({self.effect_names[index]} | {self.name})"

    def format_correlation(self, *indices: int) -> str:
        return f"cor({', '.join(self.effect_names[k] for k in indices)} | {self.name})"


def list_blocks(sizes: tuple[int, ...]) -> list[range]:
    return list(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(sizes)])))


class Design:
    """Everything that a fit or a model needs from the data.

    Attributes:
        source: The columns that the regression reads, with all their rows.
        is_incomplete: The rows of `source` that have a missing value.
        table: The fitted rows: those that are complete, and have a positive weight.
        categories: The labels of a categorical response, whose values are then codes.
        encoders: One for the mean, and one for any zero inflation.
        coefficient_names: For each of them, the names of its fixed effects.
    """

    def __init__(self, specification: Specification, source: Table) -> None:
        self.specification, self.source = specification, source
        self.is_incomplete = source.find_incomplete_rows()
        table = source.select_rows(~self.is_incomplete) if self.is_incomplete.any() else source
        self._states: dict[str, State] = {}
        if (weights := self.read_weights(table)) is not None:
            table = table.select_rows(weights > 0)
        if not len(table):
            raise InputError(
                f"None of the {len(source)} rows has a positive weight and values of all of "
                f"{format_names(source.columns)}."
            )
        self.table, self.weights = table, self.read_weights(table)
        self.categories = self._find_categories(table)
        self.trials = self.read_trials(table)
        self.response = self.read_response(table)
        has_thresholds = specification.family == "ordinal"
        with limit_blas_threads():
            self.encoders = [Encoder(x, table, has_thresholds) for x in specification.formulas]
            self.predictors = [encoder.rows for encoder in self.encoders]
            self.groups = list(self._generate_groups())
        used = {x.format_sd(k) for x in self.groups for k in range(len(x.effect_names))}
        used |= {x.format_correlation(*pair) for x in self.groups for pair in x.pairs}
        self.coefficient_names = [
            [claim_name(prefix + name, used) for name in encoder.rows.matrix.names]
            for prefix, encoder in zip(PREFIXES, self.encoders, strict=False)
        ]
        auxiliary = FAMILIES[specification.family].auxiliary
        self.auxiliary_names = {name: claim_name(name, used) for name in auxiliary}

    @classmethod
    def from_data(cls, specification: Specification, data: Any) -> "Design":
        specification = specification.resolve_dot(data)
        names = specification.list_response_columns() + specification.list_predictor_columns()
        design = cls(specification, read_table(data, dict.fromkeys(names)))
        if design.aliased_names:
            warn(
                f"The model matrix is rank deficient. These columns are linear combinations of "
                f"earlier ones, and were dropped: {format_names(design.aliased_names)}."
            )
        return design

    @property
    def has_linear_mean(self) -> bool:
        return self.specification.link == "identity" and len(self.predictors) == 1

    @property
    def response_name(self) -> str:
        return self.specification.outcomes[0].text

    @property
    def aliased_names(self) -> list[str]:
        pairs = zip(PREFIXES, self.encoders, strict=False)
        return [prefix + name for prefix, encoder in pairs for name in encoder.aliased_names]

    @cached_property
    def observation_count(self) -> int:
        return len(self.table) if self.weights is None else round(self.weights.sum())

    def list_threshold_labels(self) -> list[str]:
        categories = () if self.categories is None else self.categories
        return [f"{lower}|{upper}" for lower, upper in itertools.pairwise(categories)]

    def read_weights(self, table: Table) -> np.ndarray | None:
        if (name := self.specification.weights) is None:
            return None
        weights = self._read_numbers(Expression.from_column(name), table)
        _require_valid(f"The weight {name}", weights, weights >= 0, "at least 0", table)
        return weights

    def read_trials(self, table: Table) -> np.ndarray | None:
        specification, trials = self.specification, self.specification.trials
        if specification.family != "binomial":
            return None
        if not specification.trial_columns:
            return np.full(len(table), trials or 1, float)
        parts = [Expression.from_column(trials)] if isinstance(trials, str) else []
        counts = {x: self._read_numbers(x, table) for x in parts or specification.outcomes}
        for part, count in counts.items():
            _require_valid(part.text, count, is_count(count), "a count", table)
        return sum((counts[x] for x in parts or specification.outcomes), np.zeros(len(table)))

    def read_response(self, table: Table) -> np.ndarray:
        outcome, family = self.specification.outcomes[0], self.specification.family
        name = f"With family={family!r}, the response {outcome.text}"
        if self.categories is not None:
            labels = self._read_labels(outcome, table)
            codes, expected = labels.recode(self.categories), format_names(self.categories)
            _require_valid(name, labels.labels[labels.codes], codes >= 0, expected, table)
            return codes
        y = self._read_numbers(outcome, table)
        _require_valid(name, y, FAMILIES[family].contains(y), FAMILIES[family].domain, table)
        if (trials := self.read_trials(table)) is not None:
            _require_valid(name, y, y <= trials, "at most trials= (by default 1)", table)
        return y

    def _read_numbers(self, expression: Expression, table: Table) -> np.ndarray:
        value = expression.evaluate(table, self._states)
        if isinstance(value, Categorical) and value.labels.dtype.kind in "biuf":
            value = value.labels[value.codes]
        if not isinstance(value, np.ndarray):
            actual = "a basis" if isinstance(value, Basis) else format_names(value.labels, 4)
            raise InputError(f"{expression.text} must be one column of numbers, not {actual}.")
        return value.astype(float)

    def _read_labels(self, expression: Expression, table: Table) -> Categorical:
        if isinstance(value := expression.evaluate(table, self._states), Basis):
            raise InputError(f"The response {expression.text} must be one column.")
        return as_categorical(value).drop_unused_labels()

    def _find_categories(self, table: Table) -> np.ndarray | None:
        specification, outcome = self.specification, self.specification.outcomes[0]
        is_binary = specification.family in ("bernoulli", "binomial")
        if specification.family == "ordinal":
            value = self._read_labels(outcome, table)
            if not value.is_ordered:
                raise InputError(
                    f"An ordinal response needs a declared order. Make {outcome.text} an ordered "
                    f"categorical, or write C({outcome.text}, levels=[...])."
                )
        elif (
            is_binary
            and not specification.trial_columns
            and specification.trials in (None, 1)
            and isinstance(outcome.evaluate(table, self._states), Categorical)
        ):
            value = self._read_labels(outcome, table)
        else:
            return None
        if len(value.labels) < 2 or (is_binary and len(value.labels) > 2):
            raise InputError(
                f"With family={specification.family!r}, the response {outcome.text} must have "
                f"{'' if is_binary else 'at least '}2 levels, not {format_names(value.labels)}."
            )
        return value.labels

    def _generate_groups(self) -> Iterator[Group]:
        is_normal = self.specification.family == "normal"
        for index, predictor in enumerate(self.predictors):
            for name, rows in predictor.groups.items():
                level_count = len(rows.group.labels)
                if level_count < 2:
                    raise InputError(f"The grouping factor {name} needs 2 levels or more, not 1.")
                is_saturated = level_count == self.observation_count == len(self.table)
                if is_normal and is_saturated and "Intercept" in rows.matrix.terms:
                    raise InputError(
                        f"The grouping factor {name} has a level for each row, so its variance "
                        f"cannot be told from that of the residuals. Remove it."
                    )
                used = set[str]()
                names = [claim_name(PREFIXES[index] + x, used) for x in rows.matrix.names]
                yield Group(name, index, rows, names, _build_block_whitener(name, rows))


def claim_name(name: str, used: set[str]) -> str:
    """A name that is not yet in `used`, to which it is added."""
    used.add(name := make_unique_name(name, used))
    return name


def _build_block_whitener(name: str, rows: GroupRows) -> np.ndarray:
    matrix = rows.matrix
    if matrix.terms == ["Intercept"]:
        return np.ones((1, 1))
    whitener = np.zeros((len(matrix.names),) * 2)
    is_redundant = np.array([x in matrix.names[:k] for k, x in enumerate(matrix.names)])
    for block in list_blocks(rows.block_sizes):
        space = analyze_columns(matrix.values[:, block])
        is_redundant[block] |= ~space.is_independent
        for index in np.flatnonzero(is_redundant)[:1]:
            raise InputError(
                f"The random effect {matrix.names[index]} of {name} is repeated, or a linear "
                f"combination of the others. Remove it, as with (0 + x | {name}) for an intercept."
            )
        whitener[np.ix_(block, block)] = space.whitener
    return whitener


def _require_valid(
    subject: str, values: np.ndarray, is_valid: np.ndarray, expected: str, table: Table
) -> None:
    for row in np.flatnonzero(~is_valid)[:1]:
        raise InputError(
            f"{subject} must be {expected}, but is {values[row]} in row {table.rows[row]}."
        )
