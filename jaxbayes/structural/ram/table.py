"""The parameter table: each parameter of a linear model, and its index in the model's matrices."""

import graphlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxbayes.arrays import get_namespace
from jaxbayes.structural.syntax.parser import (
    COVARIANCE,
    INTERCEPT,
    LOADING,
    SCALE,
    THRESHOLD,
    Constraint,
    Definition,
)

MAX_VARIABLE_COUNT = 500
DERIVED_PLACEHOLDER = 1.0
"""The value of a derived row until it is resolved."""


class Row(NamedTuple):
    """One element of one group's matrices."""

    left: str
    op: str
    right: str
    group: int = 0
    value: float | None = None
    """The value that it is fixed at, or `None` if it is free."""
    label: str | None = None
    """Free rows with one label are one parameter."""
    start: float | None = None
    lower: float | None = None
    upper: float | None = None
    role: Literal["parameter", "exogenous", "derived", "hidden"] = "parameter"
    """An exogenous row is fixed at a sample moment, a derived one is a function of the other rows
    (see `ordinal`), and a hidden one is never reported."""
    title: str | None = None
    """Its name, where that is not the one that lavaan prints."""

    @property
    def name(self) -> str:
        suffix = f".g{self.group + 1}" if self.group else ""
        return self.title or f"{self.left} {self.op} {self.right}".rstrip() + suffix

    @property
    def is_variance(self) -> bool:
        return self.op == COVARIANCE and self.left == self.right


class Cells(NamedTuple):
    """Rows of the table, and the element [i, j] that each one sets. A path runs from j to i."""

    rows: np.ndarray
    i: np.ndarray
    j: np.ndarray


class MatrixIndex(NamedTuple):
    """The rows of one group, by the matrix that they belong to."""

    paths: Cells
    covariances: Cells
    intercepts: Cells

    @property
    def rows(self) -> np.ndarray:
        return np.concatenate([cells.rows for cells in self])


class OrdinalIndex(NamedTuple):
    """One group's rows for the ordinal items, which are in the order of `Table.observed`."""

    variables: np.ndarray
    variances: np.ndarray
    scales: np.ndarray
    thresholds: list[np.ndarray]


@dataclass(frozen=True, eq=False)
class Table:
    """A model v = m + A v + e with Cov(e) = S, of which the first variables are observed.

    This is the reticular action model of McArdle and McDonald (1984). `values` always means one
    number for each row, and `theta` one for each free parameter.
    """

    observed: tuple[str, ...]
    latent: tuple[str, ...]
    rows: tuple[Row, ...]
    definitions: tuple[Definition, ...] = ()
    units: Mapping[str, str] = field(default_factory=dict)
    """Variables whose equation is written for another variable, and so is in that one's units."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Other names by which rows may be looked up."""
    constraints: tuple[Constraint, ...] = ()

    @cached_property
    def variables(self) -> dict[str, int]:
        return {name: k for k, name in enumerate(self.observed + self.latent)}

    @cached_property
    def names(self) -> list[str]:
        return [row.name for row in self.rows]

    @cached_property
    def parameter_index(self) -> np.ndarray:
        """For each row, its free parameter, or −1 if it is fixed."""
        numbers: dict[str | int, int] = {}
        return np.array(
            [
                numbers.setdefault(row.label or k, len(numbers)) if row.value is None else -1
                for k, row in enumerate(self.rows)
            ]
        )

    @cached_property
    def first_rows(self) -> np.ndarray:
        """For each free parameter, the first row that holds it."""
        parameters, rows = np.unique(self.parameter_index, return_index=True)
        return rows[parameters >= 0]

    @cached_property
    def free_names(self) -> list[str]:
        return [self.names[k] for k in self.first_rows]

    @cached_property
    def row_jacobian(self) -> np.ndarray:
        """The matrix d values / d theta, of zeros and ones."""
        return (self.parameter_index[:, None] == np.arange(len(self.first_rows))).astype(float)

    @cached_property
    def label_rows(self) -> dict[str, int]:
        """The first row with each label."""
        return {row.label: k for k, row in reversed(list(enumerate(self.rows))) if row.label}

    @cached_property
    def exogenous(self) -> list[int]:
        """The observed variables that the model is conditional on."""
        return sorted({self.variables[row.left] for row in self.rows if row.role == "exogenous"})

    @cached_property
    def endogenous(self) -> list[int]:
        """The other observed variables."""
        return [k for k in range(len(self.observed)) if k not in self.exogenous]

    @cached_property
    def is_exogenous_row(self) -> np.ndarray:
        return np.array([row.role == "exogenous" for row in self.rows])

    @cached_property
    def ordinal_indices(self) -> list[OrdinalIndex]:
        """One for each group, or none if the model has no ordinal item."""
        counts = Counter(row.left for row in self.rows if row.op == THRESHOLD and not row.group)
        if not counts:
            return []
        items = [name for name in self.observed if name in counts]
        variables = np.array([self.variables[name] for name in items])
        rows = {row[:4]: k for k, row in enumerate(self.rows)}
        return [
            OrdinalIndex(
                variables,
                np.array([rows[name, COVARIANCE, name, group] for name in items]),
                np.array([rows[name, SCALE, name, group] for name in items]),
                [
                    np.array(
                        [rows[name, THRESHOLD, f"t{k + 1}", group] for k in range(counts[name])]
                    )
                    for name in items
                ],
            )
            for group in range(len(self.matrix_indices))
        ]

    @cached_property
    def is_delta(self) -> bool:
        """Whether the ordinal items are in the delta parameterization."""
        return any(row.role == "derived" and row.is_variance for row in self.rows)

    @cached_property
    def has_ordinal_cause(self) -> bool:
        """Whether a path starts from an ordinal item."""
        pairs = zip(self.ordinal_indices, self.causes, strict=False)
        return any(np.isin(index.variables, causes).any() for index, (causes, _) in pairs)

    @cached_property
    def bounds(self) -> list[tuple[int, str, float]]:
        """The row, `">"` or `"<"`, and the limit of each `lower()` and `upper()` of a free row."""
        return [
            (k, op, limit)
            for k, row in enumerate(self.rows)
            for op, limit in ((">", row.lower), ("<", row.upper))
            if limit is not None and row.value is None
        ]

    @property
    def is_constrained(self) -> bool:
        return bool(self.constraints or self.bounds)

    @cached_property
    def has_means(self) -> bool:
        return any(row.op == INTERCEPT for row in self.rows)

    @cached_property
    def matrix_indices(self) -> list[MatrixIndex]:
        groups: list[Any] = [([], [], []) for _ in range(1 + max(row.group for row in self.rows))]
        for k, row in enumerate(self.rows):
            if row.op not in (THRESHOLD, SCALE):
                matrix = {COVARIANCE: 1, INTERCEPT: 2}.get(row.op, 0)
                groups[row.group][matrix].append((k, *self.get_cell(row)))
        return [
            MatrixIndex(*(Cells(*np.array(cells, int).reshape(-1, 3).T) for cells in group))
            for group in groups
        ]

    @cached_property
    def causes(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each group, the variables that paths start from, and which of them each path has."""
        return [
            np.unique(matrix_index.paths.j, return_inverse=True)
            for matrix_index in self.matrix_indices
        ]

    @cached_property
    def max_path_length(self) -> int | None:
        """The number of steps in the longest chain of paths, or `None` if they form a loop."""
        causes: dict[int, list[int]] = {}
        for paths, _, _ in self.matrix_indices:
            for i, j in zip(paths.i.tolist(), paths.j.tolist(), strict=True):
                causes.setdefault(i, []).append(j)
        depth: dict[int, int] = {}
        try:
            for i in graphlib.TopologicalSorter(causes).static_order():
                depth[i] = max((depth[j] + 1 for j in causes.get(i, ())), default=0)
        except graphlib.CycleError:
            return None
        return max(depth.values(), default=0)

    def list_estimated_names(self) -> list[str]:
        """The names of the rows that are not constant, and of the defined parameters."""
        rows = [row for row in self.rows if row.value is None or row.role == "derived"]
        return [row.name for row in rows] + [one.name for one in self.definitions]

    def get_cell(self, row: Row) -> tuple[int, int]:
        """The element [i, j] that a row sets."""
        left = self.variables[row.left]
        right = left if row.op in (INTERCEPT, THRESHOLD) else self.variables[row.right]
        return (right, left) if row.op == LOADING else (left, right)

    def get_fixed_values(self, moments: Sequence[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
        """The values of the fixed rows, given each group's sample mean and covariance; else 0."""
        values = np.array([row.value or 0.0 for row in self.rows])
        for k, row in enumerate(self.rows):
            if row.role == "exogenous":
                (mean, covariance), (i, j) = moments[row.group], self.get_cell(row)
                values[k] = mean[i] if row.op == INTERCEPT else covariance[i, j]
        return values

    def evaluate_definitions(self, values: Any) -> dict[str, Any]:
        """Each defined parameter, from values whose first axis runs over the rows."""
        known = {label: values[k] for label, k in self.label_rows.items()}
        xp = get_namespace(values)
        for definition in self.definitions:
            known[definition.name] = definition.formula(known) + xp.zeros_like(values[0])
        return {definition.name: known[definition.name] for definition in self.definitions}


def build_exogenous_rows(
    names: Sequence[str], group: int, means: bool, fixed: bool = True
) -> list[Row]:
    """The moments of predictors that the model does not explain."""
    rows = [Row(a, COVARIANCE, b, group) for k, a in enumerate(names) for b in names[k:]]
    rows += [Row(name, INTERCEPT, "", group) for name in names if means]
    return [row._replace(value=0.0, role="exogenous") if fixed else row for row in rows]
