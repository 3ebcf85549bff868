"""The columns that a model needs, validated and aligned by their row labels."""

from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from jaxbayes.data.alignment import Layout, align_entries
from jaxbayes.data.axes import LabelledArray
from jaxbayes.data.containers import read_entries, read_labelled
from jaxbayes.data.labels import encode_labels, find_labels
from jaxbayes.data.reading import as_array, fill_masked
from jaxbayes.errors import InputError, format_first_index, format_names, format_suggestion

MAX_CATEGORY_COUNT = 50
"""A column with more distinct values is probably continuous, and declared by mistake."""

type Categories = Mapping[str, Sequence[Any]]
"""The labels of each ordinal item's categories, in order."""


class Rows(NamedTuple):
    """A matrix of columns, with NaN where a value is missing.

    Attributes:
        index: The labels of the rows, or else their numbers.
        codes: The group of each row, or −1 if its label is missing.
        labels: The label of each group.
        clusters: The cluster of each row, or −1 if its label is missing.
    """

    values: np.ndarray
    index: Any
    codes: np.ndarray
    labels: list[Any]
    clusters: np.ndarray | None = None


def read_columns(
    data: Any, names: Iterable[str], other_names: Sequence[str] = ()
) -> dict[str, LabelledArray]:
    """The named entries of `data`, with the two factors in place of an interaction `a:b`.

    `other_names` are more names to suggest for a misspelled one.
    """
    entries = {str(key): value for key, value in read_entries(data).items()}
    columns = {}
    for name in (part for term in names for part in _split_interaction(term, entries)):
        if name not in entries:
            hint = format_suggestion(name, [*entries, *other_names])
            raise InputError(f"The data have no column {name!r}. {hint}")
        columns[name] = read_labelled(name, entries[name])
    return columns


def list_categories(name: str, column: LabelledArray) -> list[Any]:
    """The declared categories of an ordered categorical, or else the distinct numbers."""
    if column.is_ordered:
        _validate_numeral_order(name, labels := list(column.categories))
        return labels
    try:
        values = as_array(name, column).astype(float)
    except InputError:
        raise InputError(
            f"The order of the categories of {name!r}, such as "
            f"{_find_non_numeric_entry(column.values)!r}, is unknown. Code them as numbers, or "
            f"use pd.Categorical(values, categories, ordered=True)."
        ) from None
    return sorted(set(values[~np.isnan(values)].tolist()))


def read_rows(
    data: Any,
    names: Sequence[str],
    group: str | None = None,
    labels: Sequence[Any] | None = None,
    categories: Categories = MappingProxyType({}),
    cluster: str | None = None,
) -> Rows:
    """The named columns, with each item in `categories` as the index of its category.

    Unless `labels` is given, groups are in their order of appearance, as in lavaan.
    """
    label_names = [str(name) for name in (group, cluster) if name is not None]
    entries = read_columns(data, [*names, *label_names])
    factors = {name: _split_interaction(name, entries) for name in names}
    for name, parts in factors.items():
        if len(parts) > 1 and (items := [part for part in parts if part in categories]):
            raise InputError(
                f"The interaction {name!r} has the ordinal item {items[0]!r} as a factor, whose "
                f"categories have no numeric value. Add the product to the data as a column."
            )
    arrays = {
        name: _read_codes(name, entries[name], categories[name])
        if name in categories
        else _read_numbers(name, entries[name])
        for name in dict.fromkeys(part for parts in factors.values() for part in parts)
    }
    if len({*arrays, *label_names}) < len(arrays) + len(label_names):
        raise InputError("group=, cluster= and the model's variables must be different columns.")
    if group is not None:
        arrays[str(group)], distinct = _read_labels(str(group), entries[str(group)], labels)
    if cluster is not None:
        arrays[str(cluster)], _ = _read_labels(str(cluster), entries[str(cluster)], None)
    columns = _align_columns({k: LabelledArray(x, entries[k].axes) for k, x in arrays.items()})
    rows = np.array([np.prod([columns[x].values for x in factors[y]], 0, float) for y in names]).T
    indexes = (x.axes[0].labels for x in columns.values() if x.axes)
    index = next((x for x in indexes if x is not None), range(len(rows)))
    clusters = None if cluster is None else columns[str(cluster)].values
    if group is None or not len(rows):
        return Rows(rows, index, np.zeros(len(rows), int), [None], clusters)
    codes = columns[str(group)].values
    if labels is None:
        order = np.argsort(np.unique(codes[codes >= 0], return_index=True)[1])
        codes, labels = np.append(np.argsort(order), -1)[codes], distinct[order].tolist()
    return Rows(rows, index, codes, list(labels), clusters)


def _validate_numeral_order(name: str, labels: list[Any]) -> None:
    """Raise if numerals are in lexicographic order, as pandas infers it: "1" < "10" < "2"."""
    if not all(isinstance(label, str) for label in labels) or labels != sorted(labels):
        return
    try:
        numbers = list(map(float, labels))
    except ValueError:
        return
    if numbers not in (sorted(numbers), sorted(numbers, reverse=True)):
        raise InputError(
            f"The categories of {name!r} are numerals that are sorted as text: "
            f"{format_names(labels)}. Convert them to numbers, or declare them in numeric order."
        )


def _split_interaction(name: str, entries: Mapping[str, Any]) -> list[str]:
    return [name] if name in entries or name.count(":") != 1 else name.split(":")


def _align_columns(columns: dict[str, LabelledArray]) -> dict[str, LabelledArray]:
    first = next(iter(columns.values())).values
    for name, column in columns.items():
        if column.values.ndim != 1 or column.values.shape != first.shape:
            raise InputError(
                f"The columns must be of one length, but {name!r} has shape {column.values.shape}."
            )
    if len(dims := {dim for column in columns.values() for dim in column.dims}) > 1:
        raise InputError(f"The columns must have one dim, but have {format_names(sorted(dims))}.")
    return align_entries(columns, Layout(allows_any_order=True))


def _read_numbers(name: str, column: LabelledArray) -> np.ndarray:
    try:
        array = as_array(name, column)
    except InputError:
        entry = _find_non_numeric_entry(column.values)
        raise InputError(
            f"The column {name!r} must hold numbers, but holds {entry!r}. "
            f"Convert it, code its categories as 0/1 columns, or mark what is missing with NaN."
        ) from None
    if (is_infinite := np.isinf(array)).any():
        raise InputError(f"{format_first_index(name, is_infinite)} is infinite.")
    return array


def _read_codes(name: str, column: LabelledArray, categories: Sequence[Any]) -> np.ndarray:
    """The index of each value among `categories`, or NaN where it is missing."""
    import pandas as pd

    if all(isinstance(label, int | float) for label in categories):
        values, order = _read_numbers(name, column).astype(float), np.argsort(categories)
        labels = np.append(np.array(categories, float)[order], np.nan)
        positions = np.searchsorted(labels, values)
        codes = np.where(labels[positions] == values, np.append(order, -1)[positions], -1)
    else:
        values = _get_array(column)
        codes = find_labels(values.ravel(), list(categories)).reshape(values.shape)
    is_missing = pd.isna(values)
    if (is_unknown := (codes < 0) & ~is_missing).any():
        raise InputError(
            f"{format_first_index(name, is_unknown)} is {values[is_unknown].tolist()[0]!r}, which "
            f"is not among the fitted categories of {name!r}: {format_names(categories)}."
        )
    return np.where(is_missing, np.nan, codes)


def _read_labels(
    name: str, column: LabelledArray, labels: Sequence[Any] | None
) -> tuple[np.ndarray, np.ndarray]:
    """As `encode_labels`, with the code −1 for a missing label."""
    import pandas as pd

    values = _get_array(column)
    if (is_missing := pd.isna(values)).any():
        if is_missing.all():
            raise InputError(f"Every label in the column {name!r} is missing.")
        values = values.copy()
        values[is_missing] = values[~is_missing][:1]
    codes, distinct = encode_labels(name, column.replace_values(values), labels)
    return np.where(is_missing, -1, codes), distinct


def _get_array(column: LabelledArray) -> np.ndarray:
    return fill_masked(column.values, object if isinstance(column.values, list | tuple) else None)


def _find_non_numeric_entry(values: Any) -> Any:
    """The entry that best shows why a column is not numeric."""
    import pandas as pd

    entries = pd.Series(np.asarray(values, object).ravel()).dropna()
    texts = entries[pd.to_numeric(entries.astype(str), errors="coerce").isna()]
    return (texts if len(texts) else entries).iloc[0]
