"""pandas, polars, Arrow and xarray objects as `LabelledArray`. No other module reads them.

Plain arrays import no library here.
"""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxbayes.data.axes import Axes, Axis, LabelKind, LabelledArray
from jaxbayes.data.sparse import SparseMatrix, is_scipy_sparse
from jaxbayes.errors import InputError

PLAIN_TYPES = (np.ndarray, np.generic, jax.Array, int, float, str, list, tuple, range, dict)
OWN_TYPES = (LabelledArray, SparseMatrix)
DATA_TYPES = "a dict, a data frame or an xarray Dataset"
MAX_EXACT_INTEGER = 2**53
"""float64 holds every integer up to this magnitude."""


@dataclass(frozen=True)
class _Column:
    """A column of a frame, which is converted only if it is used."""

    series: Any
    index: Axes = ()
    is_repeated: bool = False
    was_pandas_categorical: bool = False


def is_frame(value: Any) -> bool:
    """Whether this is an eager data frame."""
    if _is_plain(value):
        return False
    if _is_instance(value, "pandas", "DataFrame"):
        return True
    from narwhals.dependencies import is_into_dataframe

    return is_into_dataframe(_wrap_native(value))


def is_dataset(value: Any) -> bool:
    return _is_instance(value, "xarray", "Dataset")


def is_table(value: Any) -> bool:
    """Whether this is a frame or a Dataset, which normally holds entries that no model reads."""
    return is_dataset(value) or is_frame(value)


def get_row_count(data: Any) -> int | None:
    return len(data) if is_frame(data) else None


def read_entries(data: Any) -> Mapping[Any, Any]:
    """The entries of some data by name, each for `read_labelled`. A Dataset includes its coords."""
    if data is None:
        return {}
    if is_dataset(data):
        return {name: data[name] for name in [*data.data_vars, *data.coords]}
    if is_frame(data):
        columns: dict[Any, _Column] = {}
        for name, column in _split_frame(data):
            columns[name] = replace(column, is_repeated=name in columns)
        return columns
    if isinstance(data, Mapping):
        return data
    if callable(getattr(type(data), "keys", None)):
        return {name: data[name] for name in list(data.keys())}
    remedy = " Call its .collect() first." if hasattr(type(data), "collect") else ""
    raise InputError(f"The data must be {DATA_TYPES}, not {type(data).__name__}.{remedy}")


def list_variables(data: Any) -> list[str]:
    """The names of the entries as text, without the coords of a Dataset."""
    return list(map(str, data.data_vars if is_dataset(data) else read_entries(data)))


def read_dataset_axes(data: Any) -> Axes:
    """The dims of a Dataset, including those that only its coordinates have."""
    return _read_xarray_axes(data) if is_dataset(data) else ()


def read_labelled(name: str, value: Any) -> LabelledArray:
    """An entry with its labels. Nulls become NaN, NaT or `None`, according to its dtype."""
    if isinstance(value, LabelledArray):
        return value
    if isinstance(value, _Column):
        if value.is_repeated:
            raise InputError(f"The data have more than one column named {name!r}. Keep one.")
        return _read_column(value)
    if isinstance(value, list | tuple) and value and _is_container(value[0]):
        return _read_stack(name, value)
    if not _is_container(value):
        return LabelledArray(value)
    if _is_instance(value, "xarray", "DataArray"):
        return _read_data_array(value)
    if is_frame(value):
        return _read_matrix(value)
    return _read_column(_Column(_wrap_native(value), read_index(value)))


def _is_plain(value: Any) -> bool:
    return isinstance(value, (*PLAIN_TYPES, *OWN_TYPES, type(None))) or is_scipy_sparse(value)


def _is_container(value: Any) -> bool:
    if _is_plain(value):
        return False
    from narwhals.dependencies import is_into_series

    is_data_array = _is_instance(value, "xarray", "DataArray")
    return is_data_array or is_frame(value) or is_into_series(_wrap_native(value))


def _is_instance(value: Any, module: str, *types: str) -> bool:
    """No value has a type of a module that has not been imported."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, x) for x in types))


def _wrap_native(value: Any) -> Any:
    """The equivalent object that narwhals accepts."""
    if _is_instance(value, "pyarrow", "Array"):
        return sys.modules["pyarrow"].chunked_array([value])
    if _is_instance(value, "pyarrow", "RecordBatch"):
        return sys.modules["pyarrow"].table(value)
    if _is_instance(value, "pandas", "MultiIndex"):
        value = value.to_flat_index()
    if _is_instance(value, "pandas", "Index", "Categorical"):
        return sys.modules["pandas"].Series(value)
    return value


def _split_frame(frame: Any) -> list[tuple[Any, _Column]]:
    if _is_instance(frame, "pandas", "DataFrame"):  # narwhals rejects even unused repeated names.
        index = read_index(frame, is_table=True)
        return [(name, _Column(series, index)) for name, series in frame.items()]
    import narwhals.stable.v2 as nw

    try:
        columns = list(nw.from_native(_wrap_native(frame), eager_only=True).iter_columns())
    except nw.exceptions.DuplicateError as error:
        raise InputError(f"The data have repeated column names. {error}") from None
    # A table that was written from pandas records which dictionaries were categoricals.
    metadata = getattr(getattr(frame, "schema", None), "pandas_metadata", None) or {"columns": ()}
    categorical = {x["name"] for x in metadata["columns"] if x["pandas_type"] == "categorical"}
    return [(x.name, _Column(x, was_pandas_categorical=x.name in categorical)) for x in columns]


def read_index(value: Any, is_table: bool = False) -> Axes:
    """The row axis of a pandas object. Other libraries have no index."""
    if not _is_instance(value, "pandas", "Series", "DataFrame"):
        return ()
    index, kind = value.index, LabelKind.KEYS
    if index.name is None and index.dtype.kind in "iu":
        default = sys.modules["pandas"].RangeIndex(len(index))
        if type(index) is type(default) and index.equals(default):
            kind = LabelKind.ROW_NUMBERS if is_table else LabelKind.POSITIONS
        elif is_table and np.array_equal(np.sort(index), np.arange(len(index))):
            kind = LabelKind.ROW_NUMBERS
    return (Axis(None, index, kind),)


def _read_column(column: _Column) -> LabelledArray:
    if _is_instance(column.series, "pandas", "Series"):
        # Importing narwhals takes longer than a small fit, so the usual dtypes do without it.
        own_dtype = column.series.dtype
        if str(own_dtype) == "str" or (
            isinstance(own_dtype, np.dtype) and own_dtype.kind in "biuf"
        ):
            return LabelledArray(column.series.to_numpy(), column.index)
    import narwhals.stable.v2 as nw

    series = nw.from_native(column.series, series_only=True)
    dtype, native = series.dtype, series.to_native()
    if isinstance(dtype, nw.Enum):
        return LabelledArray(series.to_numpy(), column.index, list(dtype.categories), True)
    if dtype == nw.Categorical and str(getattr(native, "dtype", "")) == "category":
        return LabelledArray(series.to_numpy(), column.index, list(native.cat.categories))
    if dtype == nw.Categorical and not series.implementation.is_polars():
        return _read_dictionary(column)
    # NumPy has no 128-bit integers, no time zones, and no nulls among integers.
    is_long = getattr(dtype, "inner", dtype) in (nw.Int128, nw.UInt128)
    if dtype in (nw.Int64, nw.UInt64) and 0 < series.null_count() < len(series):
        is_long = max(-int(series.min()), int(series.max())) > MAX_EXACT_INTEGER
    if is_long or getattr(dtype, "time_zone", None):
        return LabelledArray(np.array(series.to_list(), object), column.index)
    return LabelledArray(series.to_numpy(), column.index)


def _read_dictionary(column: _Column) -> LabelledArray:
    """An Arrow dictionary. It is decoded first, because `to_numpy` gives its nulls a label."""
    import narwhals.stable.v2 as nw
    import pyarrow as pa

    native = nw.to_native(column.series, pass_through=True)
    encoded = _wrap_native(native if isinstance(native, pa.ChunkedArray) else pa.array(native))
    value_type = encoded.type.value_type
    if pa.types.is_string_view(value_type):  # polars exports these, and Arrow cannot index them.
        value_type = pa.large_string()
    chunks = [chunk.dictionary.cast(value_type).take(chunk.indices) for chunk in encoded.chunks]
    decoded = _read_column(_Column(pa.chunked_array(chunks, value_type), column.index))
    dictionaries = [chunk.dictionary for chunk in encoded.chunks]
    # Any other dictionary lists its values in the accidental order of their first occurrence.
    is_declared = encoded.type.ordered or column.was_pandas_categorical
    if not (is_declared and dictionaries and all(map(dictionaries[0].equals, dictionaries))):
        return decoded
    categories = dictionaries[0].drop_null().to_pylist()
    return replace(decoded, categories=categories, is_ordered=encoded.type.ordered)


def _read_matrix(frame: Any) -> LabelledArray:
    """A frame that is one entry. Its columns are the second axis."""
    import pandas as pd

    pairs = _split_frame(frame)
    names, columns = [name for name, _ in pairs], [_read_column(x).values for _, x in pairs]
    is_numeric = all(x.dtype.kind in "biuf" for x in columns)
    columns = columns if is_numeric else [pd.Series(list(x)).to_numpy(object) for x in columns]
    values = np.stack(columns, 1) if columns else np.empty((len(frame), 0))
    labels = frame.columns if isinstance(frame, pd.DataFrame) else pd.Index(names)
    is_default = labels.name is None and names == list(range(len(names)))
    rows = read_index(frame) or (Axis(),)
    axes = (*rows, Axis() if is_default else Axis(None, labels, LabelKind.KEYS))
    return LabelledArray(values, axes + (Axis(),) * (values.ndim - 2))


def _read_data_array(array: Any) -> LabelledArray:
    axes = _read_xarray_axes(array)
    if all(axis.dim == f"dim_{k}" for k, axis in enumerate(axes)):  # xarray's default names.
        axes = tuple(replace(axis, dim=None) for axis in axes)
    if array.ndim == 1 and not isinstance(array.dtype, np.dtype):  # A pandas extension array.
        return _read_column(_Column(sys.modules["pandas"].Series(array.data), axes))
    return LabelledArray(array.to_numpy(), axes)


def _read_xarray_axes(value: Any) -> Axes:
    indexes = value.indexes
    return tuple(
        Axis(str(dim), indexes[dim], LabelKind.KEYS) if dim in indexes else Axis(str(dim))
        for dim in value.dims
    )


def _read_stack(name: str, items: Any) -> LabelledArray:
    """A list of containers, as the rows of one array. Labels that they share are kept."""
    rows = [read_labelled(name, item) for item in items]
    first, values = rows[0], [row.values for row in rows]
    is_shared = True
    for row in rows[1:]:
        pairs = zip(first.axes, row.axes, strict=False)
        indexes = [(a.labels, b.labels) for a, b in pairs if a.kind is b.kind is LabelKind.KEYS]
        unequal = [(a, b) for a, b in indexes if not a.equals(b)]
        is_transposed = first.dims != row.dims and set(first.dims) == set(row.dims)
        if is_transposed or any(set(a) == set(b) for a, b in unequal):
            raise InputError(
                f"The items of {name!r} have the same dims or labels in different orders. Combine "
                f"them first, with pd.concat or xr.concat."
            )
        is_shared &= not unequal and np.shape(row.values) == np.shape(first.values)
    if not (is_shared and first.axes):
        return LabelledArray(values)
    axes = (Axis(), *(replace(axis, dim=None) for axis in first.axes))
    return LabelledArray(np.stack(values), axes)
