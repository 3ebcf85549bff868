"""Functions of the parameters, evaluated at every draw."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxbayes._jaxpr.mapping import map_in_batches
from jaxbayes.errors import Error
from jaxbayes.model import DensityArguments, LogDensity, Values
from jaxbayes.results.reference import Arrays

CACHE_BYTES = 2**21
"""A batch of this size stays in a core's cache."""
MIN_BATCH_SIZE, MAX_BATCH_SIZE = 16, 256
"""A product with a large matrix is efficient only for several draws at once."""
MAX_BATCH_BYTES = 2**25
"""The memory limit, which overrides `MIN_BATCH_SIZE`."""


def map_over_draws[I, A](compiled: Callable[[I, A], Any], inputs: I, arguments: A) -> Any:
    """Map a function over the `(chain, draw)` axes of `inputs`, in batches of bounded memory.

    Args:
        compiled: `program.get_batched(key, f)`, where `f` takes one draw and `arguments`.
        inputs: A pytree of arrays of shape `(chain, draw, ...)`.
        arguments: Passed to every call.

    Returns:
        The results, as a pytree of NumPy arrays of shape `(chain, draw, ...)`.
    """
    shape = jax.tree.leaves(inputs)[0].shape[:2]
    rows = jax.tree.map(lambda x: x.reshape(math.prod(shape), *x.shape[2:]), inputs)
    # The size depends on the shapes of one draw alone, so any number of draws compiles once.
    row_bytes = sum(x[0].nbytes for x in jax.tree.leaves(rows))
    row_bytes = max(
        row_bytes + sum(8 * len(x) for x in jax.tree.leaves(arguments) if np.ndim(x)), 1
    )
    size = int(np.clip(CACHE_BYTES // row_bytes, 1, MAX_BATCH_SIZE))
    size = max(size, min(MIN_BATCH_SIZE, MAX_BATCH_BYTES // row_bytes))
    arguments = jax.device_put(arguments)
    is_large = 8 * size * row_bytes > CACHE_BYTES
    results = map_in_batches(lambda batch: compiled(batch, arguments), rows, size, is_large)
    return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), results)


def compute_pointwise_log_likelihood(
    target: LogDensity, parameters: Arrays
) -> dict[str, np.ndarray]:
    """The log likelihood of each observation at each draw."""
    program = target.program
    if not program.model.likelihood:
        raise Error("A pointwise log likelihood needs a jb.Model with a likelihood.")

    def evaluate(values: Values, arguments: DensityArguments) -> dict[str, jax.Array]:
        return program.trace_constrained(values, arguments).compute_pointwise_log_likelihood()

    compiled = program.get_batched("pointwise", evaluate)
    return map_over_draws(compiled, dict(parameters), target.arguments)
