"""New rows appended to old ones: for arrays, and for the containers that `prepare` receives."""

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from jaxbayes.arrays import are_trees_equal
from jaxbayes.data.containers import is_dataset, is_frame, is_table, read_entries, read_labelled
from jaxbayes.data.sparse import SparseMatrix, is_scipy_sparse
from jaxbayes.errors import InputError

type Datum = np.ndarray | SparseMatrix


def append_rows(old: Datum, new: Datum, axes: Collection[int]) -> Datum:
    """`new` after `old` along `axes`. With several axes, the other blocks repeat `old`'s edge."""
    if isinstance(old, SparseMatrix) and isinstance(new, SparseMatrix):
        row, column = (old.shape[k] * (k in axes) for k in range(2))
        return SparseMatrix(
            np.append(old.values, new.values),
            np.append(old.rows, new.rows + row),
            np.append(old.columns, new.columns + column),
            (row + new.shape[0], column + new.shape[1]),
        )
    old, new = (np.asarray(x.toarray()) if isinstance(x, SparseMatrix) else x for x in (old, new))
    if len(axes) == 1:
        return np.concatenate([old, new], next(iter(axes)))
    widths = [(0, length * (k in axes)) for k, length in enumerate(new.shape)]
    joined = np.pad(old.astype(np.result_type(old, new)), widths, "edge")
    joined[tuple(slice(-length, None) for length in new.shape)] = new
    return joined


def copy_raw_data(data: Any) -> Any:
    """A copy of the arrays and tables in `data`. Any other object is shared."""
    if type(data) is dict:
        return {name: copy_raw_data(value) for name, value in data.items()}
    is_array = isinstance(data, np.ndarray) or hasattr(data, "to_numpy")
    if is_array or is_table(data):
        return copy.deepcopy(data)
    return copy.copy(data) if isinstance(data, list) else data


def select_entries(data: Any, names: Sequence[Any]) -> Any:
    """A dict, a frame or a Dataset with only these entries."""
    import narwhals.stable.v2 as nw

    if isinstance(data, dict):
        return {name: data[name] for name in names}
    if is_dataset(data):
        return data.drop_vars([name for name in read_entries(data) if name not in names])
    if nw.dependencies.is_pandas_dataframe(data):
        return data[list(names)].copy()
    return nw.from_native(data, eager_only=True).select(names).to_native()


def append_raw_data(old: Any, new: Any) -> tuple[Any, Any]:
    """`old` with only the entries of `new` and with its scalars, and the same with `new`'s rows.

    Raises:
        InputError: The types of the containers do not define rows.
    """
    if is_dataset(old) and is_dataset(new):
        old = old[[name for name in old.data_vars if name in new]]
        return old, _append_xarray(old, new[list(old.data_vars)])
    if is_frame(old):
        return _append_frame(old, new)
    if isinstance(old, Mapping):
        return _append_mapping(old, new)
    if isinstance(old, list | tuple) and isinstance(new, list | tuple):
        return old, [*old, *new]
    if _get_shape(old) and len(_get_shape(old)) == len(_get_shape(new)):
        return old, _append_array(old, new)
    raise InputError(
        f"New rows of type {type(new).__name__} cannot be appended to the fitted "
        f"{type(old).__name__}, so the result of prepare cannot be checked. Pass dicts or frames "
        f"to prepare, or apply it yourself and fit model.replace(prepare=None)."
    )


def _append_frame(old: Any, new: Any) -> tuple[Any, Any]:
    import narwhals.stable.v2 as nw
    import pandas as pd

    entries = read_entries(new)
    names = [name for name in read_entries(old) if name in entries]
    if isinstance(old, pd.DataFrame):
        if not isinstance(new, pd.DataFrame):
            new = pd.DataFrame({name: read_labelled(name, entries[name]).values for name in names})
        return old[names], _concatenate_pandas(old[names], new[names])
    frame = nw.from_native(old, eager_only=True).select(names)
    columns = {}
    for name in names:
        values = np.asarray(read_labelled(name, entries[name]).values)
        joined = np.concatenate([frame[name].to_numpy(), values])
        is_numeric = frame[name].dtype.is_numeric() and joined.dtype.kind in "iuf"
        columns[name] = nw.new_series(
            name,
            joined if is_numeric else [*frame[name], *_list_values(entries[name], values)],
            None if is_numeric else frame[name].dtype,
            backend=frame.implementation,
        )
    return frame.to_native(), nw.from_dict(columns).to_native()


def _list_values(column: Any, values: np.ndarray) -> list[Any]:
    import narwhals.stable.v2 as nw

    series = getattr(column, "series", None)
    return values.tolist() if series is None else nw.from_native(series, series_only=True).to_list()


def _concatenate_pandas(old: Any, new: Any) -> Any:
    """A categorical keeps its categories, followed by any new ones. Row numbers continue."""
    import pandas as pd

    if isinstance(old, pd.Series):
        return _concatenate_pandas(old.to_frame(0), new.to_frame(0))[0].rename(old.name)
    is_numbered = old.index.dtype.kind in "iu" and old.index.name is None
    joined = pd.concat([old, new], ignore_index=is_numbered)
    for name, column in old.items():
        if isinstance(column.dtype, pd.CategoricalDtype):
            categories = column.cat.categories
            added = pd.Index(new[name].dropna().tolist()).difference(categories)
            dtype = pd.CategoricalDtype([*categories, *added], column.cat.ordered)
            joined[name] = joined[name].astype(object).astype(dtype)
    return joined


def _append_xarray(old: Any, new: Any) -> Any:
    """Along the first dim whose labels or length differ, or else along the leading dim."""
    import xarray as xr

    dims = [dim for dim in old.dims if dim in new.dims]
    differing = [dim for dim in dims if set(old[dim].to_numpy()) != set(new[dim].to_numpy())]
    options: dict[str, Any] = {"data_vars": "minimal"} if is_dataset(old) else {}
    dim = (differing or dims)[0]
    return xr.concat([old, new], dim, join="left", coords="minimal", compat="override", **options)


def _append_mapping(old: Mapping[Any, Any], new: Any) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """An unchanged array is shared, unless it has the lengths of a changed one."""
    if is_frame(new):
        new = {name: new[name] for name in read_entries(new) if name in old}
    new = dict(read_entries(new))
    arrays = [name for name in new if name in old and _get_shape(old[name])]
    lengths = {name: (_get_shape(old[name])[0], *_get_shape(new[name])[:1]) for name in arrays}
    changed = {lengths[name] for name in arrays if not _are_equal(old[name], new[name])}
    rows = [name for name in arrays if len(lengths[name]) == 2]
    rows = [name for name in rows if lengths[name] in changed or not changed]
    counts = {(k, lengths[name]) for k in new if k in old for name in rows if _is_count(old[k])}
    row_counts = {k: sum(pair) for k, pair in counts if (old[k], new[k]) == pair}
    restricted = new | {name: old[name] for name in [*rows, *row_counts]}
    return restricted, new | row_counts | {k: _append_array(old[k], new[k]) for k in rows}


def _append_array(old: Any, new: Any) -> Any:
    import narwhals.stable.v2 as nw
    import pandas as pd

    if is_frame(old) and is_frame(new):
        return _append_frame(old, new)[1]
    if isinstance(old, pd.Series):
        new = new if isinstance(new, pd.Series) else pd.Series(read_labelled("", new).values)
        return _concatenate_pandas(old, new)
    if nw.dependencies.is_into_series(old):
        frame = nw.from_native(old, series_only=True).alias("x").to_frame().to_native()
        return _append_frame(frame, {"x": new})[1]["x"]
    if hasattr(old, "dims") and hasattr(new, "dims"):
        return _append_xarray(old, new)
    if is_scipy_sparse(old):
        import scipy.sparse

        return scipy.sparse.vstack([old, new], format=old.format)
    if isinstance(old, list | tuple) and isinstance(new, list | tuple):
        return [*old, *new]
    old, new = np.asarray(old), np.asarray(new)
    differing = np.flatnonzero(np.subtract(old.shape, new.shape))
    return np.concatenate([old, new], differing[0] if len(differing) else 0)


def _get_shape(value: Any) -> tuple[int, ...]:
    if hasattr(value, "shape"):
        return tuple(value.shape)
    is_sequence = hasattr(value, "__len__") and not isinstance(value, str | bytes | Mapping)
    return (len(value),) if is_sequence else ()


def _is_count(value: Any) -> bool:
    return isinstance(value, int | np.integer)


def _are_equal(old: Any, new: Any) -> bool:
    if _get_shape(old) != _get_shape(new):
        return False
    if is_scipy_sparse(old) and is_scipy_sparse(new):
        return not (old != new).nnz
    return are_trees_equal(*(np.asarray(x, object) for x in (old, new)))
