"""Conversions that leave concrete numbers in NumPy, where they cost no compilation."""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.forking import require_live_backend

# A JAX array or tracer, a NumPy array, or a Python number.
type Numbers = Any
type Shape = tuple[int, ...]


def get_real_dtype() -> np.dtype:
    """The floating type of JAX's current precision."""
    return jax.dtypes.canonicalize_dtype(np.float64)


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is being traced by a JAX transformation."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def are_trees_equal(first: Any, second: Any) -> bool:
    """Whether two pytrees have the same structure and equal concrete leaves, NaN included."""
    ours, theirs = jax.tree.leaves(first), jax.tree.leaves(second)
    if jax.tree.structure(first) != jax.tree.structure(second) or is_traced(ours, theirs):  # type: ignore[operator]
        return False
    pairs = zip(map(_as_numpy, ours), map(_as_numpy, theirs), strict=True)
    return all(np.array_equal(x, y, x.dtype.kind == y.dtype.kind == "f") for x, y in pairs)


def is_random_key(value: Any) -> bool:
    """Whether a value is an array of JAX's typed keys, which NumPy cannot hold."""
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def _as_numpy(value: Any) -> np.ndarray:
    return np.asarray(jax.random.key_data(value) if is_random_key(value) else value)


def get_namespace(*trees: Any) -> Any:
    """`jax.numpy` if anything is traced, and otherwise NumPy."""
    return jnp if is_traced(*trees) else np


def as_real(value: Any) -> Numbers:
    """An array of JAX's floating type: a tracer if anything in it is traced, or else NumPy."""
    dtype = get_real_dtype()
    if isinstance(value, jax.core.Tracer):
        return value if value.dtype == dtype else jax.lax.convert_element_type(value, dtype)
    try:
        return np.asarray(value, dtype)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value, dtype)


def get_epsilon() -> float:
    """Machine epsilon: the distance from 1 to the next float."""
    return float(np.finfo(get_real_dtype()).eps)


def get_min_normal_float() -> float:
    """The least positive number. XLA rounds anything below it to zero."""
    return float(np.finfo(get_real_dtype()).tiny)


def get_max_float() -> float:
    """The greatest finite number."""
    return float(np.finfo(get_real_dtype()).max)


def get_large_finite_value() -> float:
    """A number that stands in for infinity in a limit, and whose cube is still finite."""
    return get_max_float() ** 0.3


def is_statically_true(condition: Numbers) -> bool:
    """Whether a condition is known, while tracing, to hold for every element."""
    return not is_traced(condition) and bool(np.all(condition))


def as_shape(shape: Any) -> Shape:
    """A shape given as one integer or as several."""
    return tuple(int(size) for size in shape) if np.ndim(shape) else (int(shape),)


def broadcasts_to(shape: Shape, expected: Shape) -> bool:
    """Whether an array of one shape can be broadcast to another, which does not grow."""
    pairs = zip(reversed(shape), reversed(expected), strict=False)
    return len(shape) <= len(expected) and all(old in (1, new) for old, new in pairs)


def jit_if_concrete[F: Callable[..., Any]](function: F) -> F:
    """Compile a call on concrete arguments as one program, and trace through any other call.

    Unlike `jax.jit`, this leaves concrete arguments concrete when others are traced, so that
    what depends on them alone is worked out while tracing.
    """
    whole = jax.jit(function, inline=True)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if not is_traced(arguments):
            require_live_backend()
            return whole(*arguments)
        with np.errstate(all="ignore"):
            return function(*jax.tree.map(_to_numpy, arguments))

    return cast(F, call)


def _to_numpy(leaf: Any) -> Any:
    is_concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
    return np.asarray(leaf) if is_concrete and jnp.issubdtype(leaf.dtype, jnp.number) else leaf
