"""Rows selected from the containers that `prepare` receives."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxbayes.data.containers import is_dataset, is_frame
from jaxbayes.data.sparse import is_scipy_sparse


def count_raw_rows(data: Any, preferred: int) -> int:
    """`preferred` if some array in `data` has that length, and otherwise the greatest length."""
    lengths = _get_lengths(data)
    return preferred if preferred in lengths else max(lengths, default=0)


def take_raw_rows(data: Any, indices: np.ndarray, row_count: int) -> Any:
    """A copy of `data` in which each array of length `row_count` has the rows at `indices`.

    Row numbers start again from 0, since repeated ones would be ambiguous.
    """
    import narwhals.stable.v2 as nw
    import pandas as pd

    if is_dataset(data) or (hasattr(data, "dims") and hasattr(data, "isel")):
        dim = next((dim for dim, size in data.sizes.items() if size == row_count), None)
        return data if dim is None else data.drop_vars(dim, errors="ignore").isel({dim: indices})
    if isinstance(data, Mapping):
        return {name: take_raw_rows(value, indices, row_count) for name, value in data.items()}
    if isinstance(data, int) and data == row_count:
        return len(indices)
    if row_count not in _get_lengths(data):
        return data
    if isinstance(data, pd.DataFrame | pd.Series):
        rows = data.iloc[indices]
        is_numbered = data.index.dtype.kind in "iu" and data.index.name is None
        return rows.reset_index(drop=True) if is_numbered else rows
    if isinstance(data, list | tuple | range):
        return [data[k] for k in indices]
    if is_frame(data) or nw.dependencies.is_into_series(data):
        return nw.from_native(data, eager_only=True, allow_series=True)[indices].to_native()
    return (data.tocsr() if is_scipy_sparse(data) else data)[indices]


def _get_lengths(data: Any) -> set[int]:
    if is_dataset(data):
        return set(data.sizes.values())
    if isinstance(data, Mapping):
        return set().union(*map(_get_lengths, data.values()))
    if hasattr(data, "shape"):
        return set(data.shape[:1])
    return {len(data)} if hasattr(data, "__len__") and not isinstance(data, str | bytes) else set()
