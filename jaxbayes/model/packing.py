"""Named arrays as one vector, and back."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbayes.arrays import Shape


def pack(values: Mapping[str, Array]) -> Array:
    """Named arrays as one vector of reals."""
    return jnp.concatenate([jnp.zeros(0), *(jnp.ravel(x).astype(float) for x in values.values())])


def split_vector(vector: Array, shapes: Mapping[str, Shape]) -> dict[str, Array]:
    """Named parts of a vector. Unlike slices, a split has a gradient that is one concatenation."""
    parts = lax.split(vector, [math.prod(shape) for shape in shapes.values()]) if shapes else []
    return {name: part.reshape(shapes[name]) for name, part in zip(shapes, parts, strict=True)}


def flatten_values(values: Mapping[str, Any]) -> np.ndarray:
    """Every element of every array, in order."""
    return np.concatenate([np.ravel(x) for x in values.values()], dtype=float)


def unpack(flat: np.ndarray, like: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The inverse of `pack`, along the last axis."""
    values, start = {}, 0
    for name, x in like.items():
        values[name] = flat[..., start : start + x.size].reshape(flat.shape[:-1] + x.shape)
        start += x.size
    return values
