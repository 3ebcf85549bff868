"""Labels as integer codes. Equal labels match, whichever library and dtype hold them."""

import re
import unicodedata
from typing import Any

import numpy as np

from jaxbayes.data.containers import read_labelled
from jaxbayes.data.reading import fill_masked
from jaxbayes.errors import InputError, format_first_index, format_names

TIME_UNITS = ("D", "s", "ms", "us")
ZONED_TIME = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(\.\d+)?[+-]\d\d:\d\d")


def encode_labels(name: str, value: Any, labels: Any) -> tuple[np.ndarray, np.ndarray]:
    """Codes 0, ..., K − 1 and the labels that they stand for.

    Unless they are given, the labels are those that occur, in sorted or categorical order.
    """
    import pandas as pd

    entry = read_labelled(name, value)
    is_sequence = isinstance(entry.values, list | tuple)
    values = fill_masked(entry.values, object if is_sequence else None)
    if (missing := pd.isna(values)).any():
        raise InputError(
            f"The label {format_first_index(name, missing)} is missing. Drop that row."
        )
    if labels is None:
        try:
            distinct = pd.factorize(values.ravel(), sort=True)[1]
        except TypeError as error:
            raise InputError(f"The labels in {name!r} cannot be sorted: {error}.") from None
        if entry.categories is not None:
            distinct = distinct[np.argsort(find_labels(distinct, entry.categories))]
        labels = normalize_labels(distinct)
        _check_distinct(name, labels)
    elif not (isinstance(labels, np.ndarray) and labels.dtype.kind in "mM"):
        labels = _as_index(labels).to_numpy()
    codes = find_labels(values.ravel(), labels).reshape(values.shape)
    if (unknown := codes < 0).any():
        raise InputError(
            f"{format_first_index(name, unknown)} is {values[unknown].tolist()[0]!r}, which is not "
            f"among the labels of {name!r}: {format_names(labels)}."
        )
    return codes.astype(np.int64), labels


def normalize_labels(labels: Any) -> np.ndarray:
    """Labels in one dtype for each kind: times get the coarsest unit that holds them exactly."""
    if _are_strings(labels) and len(labels):
        return np.array(labels, object)
    array = _as_index(labels).to_numpy()
    if array.dtype.kind in "mM":
        candidates = (array.astype(f"{array.dtype.kind}8[{unit}]") for unit in TIME_UNITS)
        return next((x for x in candidates if np.array_equal(x, array)), array)
    return np.array(array, {"i": np.int64, "f": float}.get(array.dtype.kind))


def find_labels(values: Any, labels: Any) -> np.ndarray:
    """The index of each value among some distinct labels, or −1.

    Failing an equal label, one with the same text matches: a file stores intervals and zoned times
    as text, and the column names of a polars frame are always text.
    """
    import pandas as pd

    codes, distinct = pd.factorize(values if hasattr(values, "dtype") else _as_index(values))
    if _are_strings(distinct) and _are_strings(labels):  # Two pandas indexes cost 1 ms to build.
        by_label = {label: k for k, label in enumerate(labels)}
        if len(by_label) == len(labels) and all(map(by_label.__contains__, distinct)):
            return np.array([*map(by_label.get, distinct), -1])[codes]
    distinct, index = _as_index(distinct), _as_index(labels)
    if not index.is_unique:
        raise InputError(f"The labels {format_names(index)} are not distinct.")
    indices = index.get_indexer(distinct)
    if (unknown := indices < 0).any() and (index.dtype != distinct.dtype or index.dtype == object):
        by_text = {text: k for k, text in enumerate(_format_labels(index))}
        indices[unknown] = [by_text.get(text, -1) for text in _format_labels(distinct[unknown])]
    return np.append(indices, -1)[codes]  # The code of a missing value is −1.


def _are_strings(labels: Any) -> bool:
    return isinstance(labels, np.ndarray | list) and all(type(label) is str for label in labels)


def _format_labels(index: Any) -> list[str]:
    """The text of each label. Zoned times are in UTC, so that equal instants have equal text."""
    import pandas as pd

    texts = map(str, normalize_labels(index) if index.dtype.kind in "mM" else index.to_numpy())
    return [str(pd.Timestamp(x).tz_convert("UTC")) if ZONED_TIME.fullmatch(x) else x for x in texts]


def _as_index(labels: Any) -> Any:
    """A flat pandas index, in which Python objects have the dtype that they stand for."""
    import pandas as pd

    if isinstance(labels, np.ndarray) and labels.dtype.kind in "biuf":
        return pd.Index(labels.astype(float) if labels.dtype == np.float16 else labels)
    if getattr(getattr(labels, "dtype", None), "kind", "O") in "biufmM":
        return pd.Index(labels)
    index = pd.Index(list(labels), tupleize_cols=False)
    if index.inferred_type == "interval":  # An IntervalIndex would match overlapping intervals.
        return index.astype(object)
    if index.inferred_type == "date":
        return pd.DatetimeIndex(index)
    if index.inferred_type == "decimal":  # Long identifiers would collide as floats.
        is_integral = all(x == x.to_integral_value() for x in index)
        return pd.Index(list(map(int if is_integral else float, index)))
    return index


def _check_distinct(name: str, labels: Any) -> None:
    """Reject two labels that look the same, and would silently split a group."""
    seen: dict[str, str] = {}
    for label in (label for label in labels if isinstance(label, str)):
        first = seen.setdefault(unicodedata.normalize("NFC", label).strip(), label)
        if first != label:
            raise InputError(
                f"{name!r} has the labels {first!a} and {label!a}, which differ only in spaces or "
                f"in how a letter is encoded. Write them alike, as with .str.strip()."
            )
