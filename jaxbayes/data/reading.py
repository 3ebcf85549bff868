"""Entries of the data as NumPy arrays of numbers."""

import decimal
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.data.containers import read_labelled
from jaxbayes.data.sparse import SparseMatrix, is_scipy_sparse
from jaxbayes.errors import InputError, format_first_index, format_names
from jaxbayes.memory import require_memory


@jax.tree_util.register_static
class Size(int):
    """An integer in the data that JAX does not trace, so that it can serve as a shape."""


def as_array(name: str, value: Any) -> np.ndarray:
    """A copy of numbers as float64, int64 or bool, with NaN for every kind of missing value.

    Traced numbers stay traced.
    """
    value = read_labelled(name, value).values
    try:
        array = _infer_array(value)
    except jax.errors.TracerArrayConversionError:
        traced: Any = jnp.asarray(value)
        return traced.astype({"b": bool, "f": float}.get(traced.dtype.kind, int))
    except ValueError as error:
        raise InputError(f"{name!r} is not a rectangular array of numbers: {error}") from None
    kind = array.dtype.kind
    if kind not in "biuf":
        remedy = f"Convert it, or if these are labels, declare it with groups=[{name!r}]."
        if kind in "mM":
            remedy = "Convert times to a number of days, say, since some origin."
        raise InputError(
            f"{name!r} must hold real numbers, but {_describe_non_numeric(name, array)}. {remedy}"
        )
    require_copy_memory(name, array.size, 1 if kind == "b" else 8)
    if kind in "iu" and array.size:
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(np.int64))
        kind = "i" if limits.min <= array.min() and array.max() <= limits.max else "f"
    return np.array(array, {"b": bool, "f": float}.get(kind, np.int64), order="C")


def require_copy_memory(name: str, element_count: int, element_bytes: int = 8) -> None:
    """Data are copied, and a memory-mapped or broadcast array can be larger than the memory."""
    request = f"a copy of the {element_count:,} elements of {name!r}"
    require_memory(element_count * element_bytes, request, "Pass the data in parts.")


def _describe_non_numeric(name: str, array: np.ndarray) -> str:
    """Some values in words. One non-numeric cell makes a whole column text, so it is located."""
    import pandas as pd

    if array.dtype.kind == "U":
        is_text = pd.isna(pd.to_numeric(array.ravel(), errors="coerce")) & (array.ravel() != "nan")
        if is_text.any() and not is_text.all():
            position = format_first_index(name, is_text.reshape(array.shape))
            return f"{position} is {array.ravel()[is_text][0].item()!r}"
    first = array.ravel()[:3]
    return f"holds {format_names(first if array.dtype.kind in 'mM' else map(repr, first.tolist()))}"


def _infer_array(value: Any) -> np.ndarray:
    """An array of the plainest type that holds some values, with NaN for those that are missing."""
    array = fill_masked(value.toarray() if is_scipy_sparse(value) else value)
    if array.dtype != object:
        return array
    import pandas as pd

    array = np.array(np.where(pd.isna(array), np.nan, array).tolist())
    # Decimals, and integers beyond 64 bits, are still objects.
    real_types = numbers.Real, decimal.Decimal
    is_real = array.dtype == object and all(isinstance(x, real_types) for x in array.flat)
    return array.astype(float) if is_real else array


def fill_masked(value: Any, dtype: Any = None) -> np.ndarray:
    """An array with NaN in place of each masked element."""
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        return np.ma.filled(value.astype(float if value.dtype.kind in "biuf" else object), np.nan)
    is_stack = isinstance(value, list | tuple) and value and isinstance(value[0], np.ndarray)
    if is_stack and any(map(np.ma.is_masked, value)):
        value = list(map(fill_masked, value))
    return np.asarray(value, dtype)


def as_datum(name: str, value: Any) -> np.ndarray | Size | SparseMatrix:
    """An entry of the data that is not an observation."""
    if isinstance(value, SparseMatrix):
        return value
    if is_scipy_sparse(value) and value.ndim == 2:
        return SparseMatrix.from_scipy(name, value)
    return Size(value) if isinstance(value, int | np.integer) else as_array(name, value)


def is_text(value: Any) -> bool:
    """Whether this is text, times or the like, which a frame may hold beside its numbers."""
    if isinstance(value, SparseMatrix | jax.Array) or is_scipy_sparse(value):
        return False
    try:
        return _infer_array(value).dtype.kind in "OSUMm"
    except ValueError:
        return True


def unwrap_data(data: Any) -> Any:
    """The data as entries see it, with each `Size` an ordinary integer."""

    def is_size(node: Any) -> bool:
        return isinstance(node, Size)

    return jax.tree.map(lambda x: int(x) if is_size(x) else x, data, is_leaf=is_size)
