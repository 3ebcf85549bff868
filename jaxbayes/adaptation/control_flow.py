"""Control flow that runs eagerly on NumPy values and is staged out on tracers.

With these functions a window update is written once. It costs no compilation for a few CPU chains,
and works under `jit` and `vmap`.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxbayes.arrays import Numbers, get_namespace
from jaxbayes.kernels import base


def cond[T](predicate: Numbers, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """`lax.cond` for a scalar `predicate`."""
    if isinstance(predicate, jax.core.Tracer):
        return lax.cond(predicate, if_true, if_false)
    return if_true() if predicate else if_false()


def select[T](predicate: Numbers, if_true: T, if_false: T) -> T:
    """Select a pytree. The two need the same structure only if the scalar `predicate` is traced."""
    if isinstance(predicate, jax.core.Tracer):
        return base.select(predicate, if_true, if_false)
    return if_true if predicate else if_false


def vmap[T](function: Callable[..., T], *arguments: Any) -> T:
    """Return `jax.vmap(function)(*arguments)`."""
    leaves, structure = jax.tree.flatten(arguments)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        return jax.vmap(function)(*arguments)
    results = [function(*jax.tree.unflatten(structure, row)) for row in zip(*leaves, strict=True)]
    xp = get_namespace(results[0])
    return jax.tree.map(lambda *rows: xp.array(rows), *results)


def set_columns(matrix: Numbers, indices: np.ndarray, columns: Numbers) -> Numbers:
    """Return a copy of `matrix` with `columns` at `indices`."""
    xp = get_namespace(matrix, columns)
    result = xp.array(matrix)
    if xp is not np:
        return result.at[:, indices].set(columns)
    result[:, indices] = columns
    return result
