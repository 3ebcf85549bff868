"""A `scipy.sparse` matrix of the data, in a form that JAX can trace."""

import sys
from dataclasses import dataclass, field
from typing import Any, ClassVar, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes.errors import InputError

SUPPORTED_OPERATIONS = "A sparse matrix supports only @, .dot, .T, .shape and .toarray()."


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class SparseMatrix:
    """The coordinates and values of the stored elements. A product is linear in their number."""

    values: Any
    rows: Any
    columns: Any
    shape: tuple[int, int] = field(metadata={"static": True})

    ndim: ClassVar[int] = 2
    __array_ufunc__: ClassVar[None] = None  # NumPy then leaves `array @ self` to `__rmatmul__`.

    @staticmethod
    def from_scipy(name: str, matrix: Any) -> "SparseMatrix":
        """A copy in row-major order, with duplicate elements summed."""
        if matrix.dtype.kind not in "biuf":
            raise InputError(f"{name!r} must hold real numbers, but has dtype {matrix.dtype}.")
        matrix = matrix.tocsr().astype(float)
        matrix.sum_duplicates()
        rows = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
        columns = matrix.indices.astype(np.int64)
        for k in np.flatnonzero(np.isnan(matrix.data)):
            raise InputError(
                f"{name}[{rows[k]}, {columns[k]}] is missing (NaN). Drop or fill those rows."
            )
        return SparseMatrix(matrix.data, rows, columns, matrix.shape)

    @property
    def T(self) -> "SparseMatrix":
        return SparseMatrix(self.values, self.columns, self.rows, self.shape[::-1])

    def __len__(self) -> int:
        return self.shape[0]

    def __matmul__(self, other: Any) -> Array:
        other = jnp.asarray(other)
        if other.ndim not in (1, 2) or len(other) != self.shape[1]:
            raise TypeError(
                f"a sparse matrix of shape {self.shape} cannot multiply shape {other.shape}"
            )
        values = self.values if other.ndim == 1 else self.values[:, None]
        products = values * other.at[self.columns].get(mode="promise_in_bounds")
        return jax.ops.segment_sum(products, self.rows, len(self), mode="promise_in_bounds")

    dot = __matmul__

    def __rmatmul__(self, other: Any) -> Array:
        return (self.T @ jnp.transpose(other)).T

    def toarray(self) -> Array:
        return jnp.zeros(self.shape).at[self.rows, self.columns].add(self.values)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(SUPPORTED_OPERATIONS)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{name!r} is not available. {SUPPORTED_OPERATIONS}")


def is_scipy_sparse(value: Any) -> bool:
    # Importing scipy.sparse is slow, and if nobody has, there is no such matrix.
    module = sys.modules.get("scipy.sparse")
    return module is not None and module.issparse(value)
