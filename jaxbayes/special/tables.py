"""Look-ups along the last axis of a table.

A short table is written out as a chain of selections. That fuses with its neighbours, and unlike a
gather it has no scatter in its derivative.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.arrays import Numbers

SHORT = 8


def look_up(vector: Numbers, index: Numbers) -> jax.Array:
    """`vector[index]`, with no checks: the index must be in range and not negative."""
    return jnp.asarray(vector).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def pick(table: Numbers, index: Numbers) -> Numbers:
    """`table[..., index]`, where the index broadcasts against the table's other axes."""
    size = table.shape[-1]
    if table.ndim == 1 and size > SHORT:
        return jnp.asarray(table).at[jnp.asarray(index, int)].get(mode="clip")
    if table.ndim == 1:
        picked = jnp.broadcast_to(table[0], np.shape(index))
        for k in range(1, size):
            picked = jnp.where(index == k, table[k], picked)
        return picked
    return jnp.sum(jnp.where(jnp.expand_dims(index, -1) == np.arange(size), table, 0.0), -1)


def count_below(table: Numbers, x: Numbers) -> jax.Array:
    """How many elements of an increasing table are less than `x`."""
    size = table.shape[-1]
    if size <= SHORT:
        return sum((table[..., k] < x for k in range(size)), jnp.zeros(x.shape, int))
    if table.ndim == 1 and size > 4 * SHORT:
        return jnp.searchsorted(table, x).astype(int)
    return jnp.sum(table < x[..., None], -1)
