"""The columns that a regression reads, independent of the library that held them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from jaxbayes.data.alignment import Layout, align_entries
from jaxbayes.data.axes import Axes, Axis, LabelledArray
from jaxbayes.data.containers import MAX_EXACT_INTEGER, is_frame, read_entries, read_labelled
from jaxbayes.data.labels import encode_labels, find_labels
from jaxbayes.data.reading import as_array, fill_masked, is_text
from jaxbayes.errors import InputError, format_suggestion
from jaxbayes.results.manifest import Manifest, encode_coordinates


@dataclass(frozen=True, eq=False)
class Categorical:
    """Labels as codes.

    Attributes:
        codes: The index of each row's label, or −1 where it is missing.
        labels: The distinct labels, in the order of the levels.
        is_declared: Whether the dtype or the formula declares the variable categorical.
        is_ordered: Whether the order of the labels is declared.
        contrasts: A formulaic `Contrasts`, or `None` for treatment coding.
    """

    codes: np.ndarray
    labels: np.ndarray
    is_declared: bool = True
    is_ordered: bool = False
    contrasts: Any = None

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: np.ndarray) -> "Categorical":
        return replace(self, codes=self.codes[rows])

    def drop_unused_labels(self) -> "Categorical":
        is_used = np.bincount(self.codes, minlength=len(self.labels)) > 0
        codes = (np.cumsum(is_used) - 1)[self.codes]
        return replace(self, codes=codes, labels=self.labels[is_used])

    def recode(self, labels: np.ndarray) -> np.ndarray:
        """The index of each row's label in `labels`, or −1."""
        if labels is self.labels:
            return self.codes
        own = self.labels
        if own.dtype.kind in "biuf" and labels.dtype.kind in "biuf":
            # A missing value turns booleans into 0 and 1, which pandas does not match with them.
            own, labels = (x.astype(int) if x.dtype == bool else x for x in (own, labels))
        return find_labels(own, labels)[self.codes]

    def get_label(self, row: int | np.integer) -> object:
        return self.labels[self.codes[[int(row)]]].tolist()[0]


type Column = np.ndarray | Categorical


def as_categorical(column: Column) -> Categorical:
    if isinstance(column, Categorical):
        return replace(column, is_declared=True)
    codes, labels = pd.factorize(column, sort=True)
    return Categorical(codes, _cast_labels(labels), is_ordered=True)


@dataclass(frozen=True, eq=False)
class Table:
    """Columns of one length.

    Attributes:
        columns: Numbers with NaN for missing values, or labels.
        rows: The position of each row in the user's data, for messages.
        axes: The index of the user's data, if they have one.
    """

    columns: Mapping[str, Column]
    rows: np.ndarray
    axes: Axes = ()

    def __len__(self) -> int:
        return len(self.rows)

    def select_rows(self, rows: np.ndarray) -> "Table":
        columns = {name: column[rows] for name, column in self.columns.items()}
        return Table(columns, self.rows[rows], self.axes)

    def select_columns(self, names: Iterable[str]) -> "Table":
        return replace(self, columns={name: self.columns[name] for name in names})

    def replace_column(self, name: str, column: Column) -> "Table":
        return replace(self, columns={**self.columns, name: column})

    def find_incomplete_rows(self) -> np.ndarray:
        is_missing = np.zeros(len(self), bool)
        for column in self.columns.values():
            is_missing |= _find_missing(column)
        return is_missing

    def require_complete(self) -> "Table":
        for name, column in self.columns.items():
            for row in self.rows[_find_missing(column)][:1]:
                raise InputError(f"The column {name!r} is missing in row {row}. Drop that row.")
        return self

    def build_entries(self) -> dict[str, np.ndarray | LabelledArray]:
        """Data from which `read_table` gives these columns again. No value may be missing."""
        return {
            name: LabelledArray(x.labels[x.codes], (), x.labels, x.is_ordered)
            if isinstance(x, Categorical)
            else x
            for name, x in self.columns.items()
        }

    def build_record(self) -> Manifest:
        """JSON values and arrays. Row labels may be private, so only their digest is kept."""
        return {
            "columns": [(name, _encode_column(x)) for name, x in self.columns.items()],
            "rows": self.rows,
            "digests": [axis.compute_digest() for axis in self.axes],
        }

    @classmethod
    def from_record(cls, record: Manifest) -> "Table":
        columns = {name: _decode_column(x) for name, x in record["columns"]}
        return cls(columns, record["rows"], tuple(Axis(digest=x) for x in record["digests"]))


def list_columns(data: Any) -> list[str]:
    return list(map(str, read_entries(data)))


def read_table(data: Any, names: Iterable[str]) -> Table:
    """Copies of some columns of a frame, a dict or a Dataset."""
    available = {str(name): entry for name, entry in read_entries(data).items()}
    entries = {}
    for name in names:
        if name not in available:
            raise InputError(
                f"The data have no column {name!r}. {format_suggestion(name, available)}"
            )
        entries[name] = read_labelled(name, available[name])
    if not is_frame(data):
        entries = align_entries(entries, Layout(allows_any_order=True))
    columns = {name: _read_column(name, entry) for name, entry in entries.items()}
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise InputError(f"The columns must have one length, but have the lengths {lengths}.")
    if not columns and available:  # A formula without predictors still has the rows of the data.
        lengths = {"": len(read_labelled("data", next(iter(available.values()))).values)}
    axes = next((entry.axes for entry in entries.values() if entry.axes), ())
    return Table(columns, np.arange(max(lengths.values(), default=0)), axes)


def _read_column(name: str, entry: LabelledArray) -> Column:
    is_sequence = isinstance(entry.values, list | tuple)
    values = fill_masked(entry.values, object if is_sequence else None)
    if values.ndim != 1:
        raise InputError(f"The column {name!r} must have one axis, not shape {values.shape}.")
    if values.dtype.kind in "bif" and entry.categories is None:
        return as_array(name, values)
    try:
        codes, distinct = pd.factorize(values)
    except TypeError as error:
        raise InputError(f"The column {name!r} must hold numbers or labels: {error}.") from None
    if entry.categories is None and not is_text(distinct):
        numbers = as_array(name, values)
        # Long integer identifiers would collide as floats, so they stay labels.
        if len(pd.unique(numbers[codes >= 0])) == len(distinct):
            return numbers
    order, labels = encode_labels(name, LabelledArray(distinct, (), entry.categories), None)
    is_declared = entry.categories is not None
    is_ordered = entry.is_ordered or (labels.dtype.kind in "biuf" and all(labels[:-1] < labels[1:]))
    return Categorical(np.append(order, -1)[codes], _cast_labels(labels), is_declared, is_ordered)


def _cast_labels(labels: np.ndarray) -> np.ndarray:
    """Whole numbers as integers, where a missing value has made their column float."""
    is_exact = labels.dtype.kind == "f" and (abs(labels) <= MAX_EXACT_INTEGER).all()
    return labels.astype(np.int64) if is_exact and not (labels % 1).any() else labels


def _find_missing(column: Column) -> np.ndarray:
    return column.codes < 0 if isinstance(column, Categorical) else np.isnan(column)


def _encode_column(column: Column) -> Manifest | np.ndarray:
    if isinstance(column, Categorical):
        return vars(column) | {"labels": encode_coordinates(column.labels)}
    return column


def _decode_column(record: Manifest | np.ndarray) -> Column:
    if isinstance(record, np.ndarray):
        return record
    fields: dict[str, Any] = {**record, "labels": np.array(*record["labels"])}
    return Categorical(**fields)
