"""One traced copy of a function for many calls with arguments of the same structure.

Compile time follows the number of operations, so 500 scalar entries should cost what one vector
of 500 elements does.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxbayes.arrays import Numbers

MIN_STACK_SIZE = 6
"""Fewer calls are traced one by one, which keeps the arithmetic of small models in registers."""


def map_stacked[K, T](function: Callable[..., T], calls: Mapping[K, tuple[Any, ...]]) -> dict[K, T]:
    """`function(*arguments)` for each call, under one `vmap` where many are alike."""
    groups: dict[Hashable, list[K]] = {}
    for key, arguments in calls.items():
        signature = _get_signature(arguments) if len(calls) >= MIN_STACK_SIZE else None
        groups.setdefault(signature, []).append(key)
    results: dict[K, T] = {}
    for keys in groups.values():
        if len(keys) < MIN_STACK_SIZE:
            results |= {key: function(*calls[key]) for key in keys}
            continue
        stacked = jax.tree.map(lambda *x: jnp.stack(x), *(calls[key] for key in keys))
        leaves, structure = jax.tree.flatten(jax.vmap(function)(*stacked))
        rows = zip(*map(jnp.unstack, leaves), strict=True)
        results |= dict(zip(keys, (jax.tree.unflatten(structure, x) for x in rows), strict=True))
    return {key: results[key] for key in calls}


def sum_scalars(terms: Iterable[Numbers]) -> Array:
    """A sum that is one operation, however many terms it has."""
    terms = list(terms)
    if len(terms) < 4 * MIN_STACK_SIZE:
        return sum(terms, jnp.zeros(()))
    return jnp.sum(jnp.stack(terms))


def _get_signature(tree: Any) -> Hashable:
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple((jnp.shape(x), jnp.result_type(x)) for x in leaves)
