"""A model's `prepare` on new rows, checked on the raw old and new rows together."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxbayes.data.appending import append_raw_data, copy_raw_data
from jaxbayes.data.containers import read_entries, read_labelled
from jaxbayes.data.labels import find_labels
from jaxbayes.data.reading import as_array, is_text
from jaxbayes.errors import InputError
from jaxbayes.model import LogDensity, Model
from jaxbayes.model.raw_data import validate_raw_data
from jaxbayes.results.prediction.comparison import are_close, take_prefix, take_suffix
from jaxbayes.results.prediction.errors import AppendRequiredError, FittedRowsChangedError


def prepare_new_data(fitted: LogDensity, model: Model, new_data: Any, append: bool) -> Any:
    """The new rows as the entries read them."""
    if not (prepare := model.prepare):
        return new_data
    if fitted.raw_data is None:
        raise InputError(
            "This model has prepare=, which is checked on the fitted and new rows together, but a "
            "file, a batch or replace_data keeps only prepared data. Open the saved result with "
            "jb.load(path, model, data)."
        )
    validate_raw_data(fitted, model, fitted.raw_data)
    raw = append_raw_data(fitted.raw_data, new_data)
    old_entries, joint_entries = (read_entries(prepare(copy_raw_data(x))) for x in raw)
    names = [name for name in model.data_names if name in old_entries and name in joint_entries]
    old, joint = (_read_arrays(x, names) for x in (old_entries, joint_entries))
    prepared = None if append else prepare(copy_raw_data(new_data))
    new_entries = read_entries(prepared)
    new = _read_arrays(new_entries, [name for name in names if name in new_entries])
    lengths = {(len(old[name]), len(joint[name])) for name in names if old[name].ndim}
    replaced: dict[str, Any] = {}
    for name in names:
        subject = f"the entry {name!r} that prepare computes"
        if not old[name].ndim and (old[name].item(), joint[name].item()) in lengths:
            replaced[name] = int(joint[name] - old[name])  # The number of rows.
        elif name in new and _is_union(old[name], new[name], joint[name]):
            continue
        elif not _are_equal(old[name], take_prefix(joint[name], old[name].shape)):
            raise FittedRowsChangedError(subject)
        elif old[name].shape == joint[name].shape:
            replaced[name] = joint_entries[name]
        elif not append:
            raise AppendRequiredError(subject)
        else:
            shape = [m - n or n for n, m in zip(old[name].shape, joint[name].shape, strict=True)]
            replaced[name] = take_suffix(joint[name], tuple(shape))
    return {**new_entries, **replaced} if replaced else prepared


def _read_arrays(entries: Mapping[str, Any], names: list[str]) -> dict[str, np.ndarray]:
    return {name: _read_array(name, entries[name]) for name in names}


def _read_array(name: str, entry: Any) -> np.ndarray:
    values = read_labelled(name, entry).values
    if is_text(values):
        return np.asarray(values, object if isinstance(values, list | tuple) else None)
    if isinstance(values, np.ndarray) and values.dtype.kind in "biuf":
        return values
    return as_array(name, values.toarray() if hasattr(values, "toarray") else values)


def _is_union(old: np.ndarray, new: np.ndarray, joint: np.ndarray) -> bool:
    """Whether `joint` holds the old and the new rows, in any order: `prepare` may sort them."""
    if not (old.ndim and old.ndim == new.ndim == joint.ndim):
        return False
    if old.shape == joint.shape:
        return _are_equal(old, joint) and _are_equal(new, joint)
    axis = int(np.argmax(np.not_equal(old.shape, joint.shape)))
    if old.shape[axis] + new.shape[axis] != joint.shape[axis]:
        return False
    if _are_equal(old, take_prefix(joint, old.shape)):
        return _are_equal(new, take_suffix(joint, new.shape))
    if not np.array_equal(np.delete(old.shape, axis), np.delete(new.shape, axis)):
        return False
    parts = np.concatenate([old, new], axis), joint
    return _are_equal(*(np.sort(x if _is_numeric(x) else x.astype(str), axis) for x in parts))


def _are_equal(first: np.ndarray, second: np.ndarray) -> bool:
    if first.shape != second.shape:
        return False
    if _is_numeric(first) and _is_numeric(second):
        return are_close(first, second)
    import pandas as pd

    labels = pd.Series(first.ravel()).dropna().unique()
    return np.array_equal(find_labels(first.ravel(), labels), find_labels(second.ravel(), labels))


def _is_numeric(array: np.ndarray) -> bool:
    return array.dtype.kind in "biuf"
