"""A compiled function over any number of rows, in batches of one size so that it compiles once."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes._jaxpr.compilation import get_core_count, jit_for_single_use
from jaxbayes.memory import count_bytes, require_memory


def map_in_batches(
    function: Callable[[Any], Any], rows: Any, size: int, in_threads: bool = False
) -> Any:
    """The results of `function` on batches of a pytree of rows, end to end, as NumPy arrays.

    The last batch is filled up with repeats. Threads pay only if a batch is a good deal of work.
    """
    total = len(jax.tree.leaves(rows)[0])

    def run_batch(start: int) -> Any:
        end = start + size
        part = slice(start, end) if end <= total else np.arange(start, end).clip(max=total - 1)
        return function(jax.tree.map(lambda x: x[part], rows))

    def store_batch(start: int) -> None:
        parts = jax.tree.leaves(run_batch(start)) if start else first
        for result, part in zip(results, parts, strict=True):
            result[start : start + size] = np.asarray(part)[: total - start]

    first, structure = jax.tree.flatten(run_batch(0))
    require_memory(
        total * count_bytes(first) // size,
        f"the results of {total:,} draws, replicates or data sets",
        "Request fewer, or pass the data in parts.",
    )
    results = [np.empty((total, *x.shape[1:]), x.dtype) for x in first]
    with ThreadPoolExecutor(get_core_count()) as pool:
        list((pool.map if in_threads and total > size else map)(store_batch, range(0, total, size)))
    return jax.tree.unflatten(structure, results)


def jit_with_one_output(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jit_for_single_use` of a function that returns a pytree, as real NumPy arrays.

    The leaves leave the program as one vector. XLA would otherwise copy a stacked computation into
    the fusion of each of its outputs, and take minutes to compile a few hundred entries.
    """

    def concatenate(*arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(function(*arguments))
        flat = [jnp.real(jnp.ravel(leaf)).astype(float) for leaf in leaves]
        layout = _Layout(structure, tuple(map(jnp.shape, leaves)))
        return jnp.concatenate([jnp.zeros(0), *flat]), layout

    compiled = jit_for_single_use(concatenate)

    def call(*arguments: Any) -> Any:
        flat, layout = compiled(*arguments)
        parts = np.split(np.asarray(flat), np.cumsum([*map(math.prod, layout.shapes)], dtype=int))
        return layout.structure.unflatten(map(np.reshape, parts, layout.shapes))

    return call


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Layout:
    structure: Any
    shapes: tuple[tuple[int, ...], ...]
