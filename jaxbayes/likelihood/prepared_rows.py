"""Whether the bootstrap must run a model's `prepare` again, found by running it on subsets."""

from functools import partial

import numpy as np

from jaxbayes.data.reading import Size
from jaxbayes.data.selection import count_raw_rows, take_raw_rows
from jaxbayes.data.sparse import SparseMatrix
from jaxbayes.errors import InputError, format_names
from jaxbayes.model import LogDensity, Model
from jaxbayes.model.entries import USER_ERRORS
from jaxbayes.model.inputs import convert_entries, read_inputs
from jaxbayes.results.prediction.comparison import are_close, compare_elements

type Datum = np.ndarray | Size | SparseMatrix


def get_shared_coords(target: LogDensity) -> dict[str, np.ndarray]:
    """The labels that every resample keeps: all but those of the rows."""
    model = target.model
    row_dims = {dim for name in model.likelihood for dim in model.dims.get(name, ())[:1]}
    return {k: x for k, x in target.coords.items() if k not in row_dims or k in model.groups}


def needs_preparation(target: LogDensity, row_count: int) -> bool:
    """Whether `prepare` computes a summary of the rows, so that each resample must pass through it.

    Raises:
        InputError: It does, but the raw rows are not those of the observations.
    """
    if not isinstance(model := target.source, Model) or not model.prepare:
        return False
    if target.raw_data is None:
        raise InputError(
            "This model has prepare=, which the bootstrap applies to each resample, but a file "
            "or replace_data keeps only prepared data. Call jb.bootstrap(model, data)."
        )
    if (raw_count := count_raw_rows(target.raw_data, row_count)) < 2:
        raise InputError(
            f"The bootstrap applies prepare to each resample, but cannot select rows from "
            f"{type(target.raw_data).__name__} data. Pass a frame or a dict of arrays, or apply "
            f"prepare yourself and fit model.replace(prepare=None)."
        )
    probe_rows = partial(_probe_rows, target, raw_count)
    original = {name: _as_array(target.data[name]) for name in model.data_names}

    def is_rowwise(indices: np.ndarray) -> bool:
        actual = probe_rows(indices)
        return all(_follows_rows(x, actual.get(k), indices, raw_count) for k, x in original.items())

    if not is_rowwise(np.arange(raw_count)):
        raise InputError(
            "prepare no longer gives the data of the fit, so the bootstrap cannot apply it. "
            "Restore any outer variable that it reads, and draw no random numbers in it."
        )
    order = np.random.default_rng(0).permutation(raw_count)
    if raw_count == row_count and is_rowwise(order):
        return not all(map(is_rowwise, np.array_split(order, 2)))
    # A lag changes only at the cut between two runs of rows, and is resampled as part of its row.
    halves = list(map(probe_rows, np.array_split(np.arange(raw_count), 2)))
    if names := [k for k, x in original.items() if _has_summary(x, [y.get(k) for y in halves])]:
        raise InputError(
            f"The bootstrap cannot apply prepare to a resample: it computes {format_names(names)} "
            f"from many rows together, and it also drops, merges or reorders rows. Do that to the "
            f"data beforehand, and keep only the summaries in prepare."
        )
    return False


def prepare_rows(target: LogDensity, raw_count: int, indices: np.ndarray) -> dict[str, Datum]:
    """The entries of the data for some raw rows, with the group codes of `target`."""
    model = target.source
    assert isinstance(model, Model)
    assert model.prepare
    prepared = model.prepare(take_raw_rows(target.raw_data, indices, raw_count))
    inputs = read_inputs(model, prepared, get_shared_coords(target), True)
    return convert_entries(inputs.model, inputs.entries, inputs.coords)[0]


def _probe_rows(target: LogDensity, raw_count: int, indices: np.ndarray) -> dict[str, np.ndarray]:
    """`prepare_rows` as arrays, or no entries if `prepare` fails on those rows."""
    try:
        return {name: _as_array(x) for name, x in prepare_rows(target, raw_count, indices).items()}
    except (LookupError, *USER_ERRORS):
        return {}


def _as_array(value: Datum) -> np.ndarray:
    """A sparse matrix becomes a checksum of each row. A `Size` becomes an empty array that long."""
    if isinstance(value, SparseMatrix):
        return np.bincount(value.rows, value.values * np.cos(value.columns), len(value))
    return np.empty((abs(value), 0)) if isinstance(value, Size) else value


def _follows_rows(
    original: np.ndarray, actual: np.ndarray | None, indices: np.ndarray, row_count: int
) -> bool:
    """Whether `actual` is `original`, or its rows at `indices`."""
    axes = np.flatnonzero(np.equal(original.shape, row_count))
    candidates = [*(np.take(original, indices, axis) for axis in axes), original]
    return actual is not None and any(are_close(x, actual) for x in candidates)


def _has_summary(whole: np.ndarray, halves: list[np.ndarray | None]) -> bool:
    """Whether most values that `prepare` gives for half of the rows do not occur in the whole."""
    if not whole.size:
        return False
    parts = [half.ravel() for half in halves if half is not None]
    if len(parts) < len(halves):
        return True
    expected, actual = np.unique(whole), np.concatenate(parts)
    upper = np.searchsorted(expected, actual).clip(max=len(expected) - 1)
    above, below = (compare_elements(expected[k], actual, False) for k in (upper, upper - 1))
    return bool(2 * (above | below).sum() <= len(actual))
