"""Evaluating a function of the density at many points, outside the chains."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxbayes._jaxpr.compilation import is_cpu_backend
from jaxbayes.arrays import is_traced
from jaxbayes.mcmc import loops
from jaxbayes.mcmc.chain_mapping import ChainMapping
from jaxbayes.mcmc.density import ChainDensity
from jaxbayes.mcmc.flat_tree import FlatTreeSpec
from jaxbayes.mcmc.threads import run_concurrently

ACCELERATOR_LANE_COUNT = 32
"""The rows under one `vmap`. Their working memory is no more than that of the fewest many
chains."""


def map_rows(density: ChainDensity, build: loops.RowFunctionBuilder, rows: Any) -> Any:
    """Apply `build(parameterization, arguments)` along the first axis of the pytree `rows`.

    Concrete rows give NumPy results, and one compiled loop serves any number of them.
    """
    if is_traced(rows, density.arguments):
        function = build(density.parameterization, density.arguments)
        if density.max_lane_count and len(jax.tree.leaves(rows)[0]) > density.max_lane_count:
            return jax.lax.map(function, rows, batch_size=density.max_lane_count)
        return jax.vmap(function)(rows)
    spec = FlatTreeSpec.from_tree(rows, 1)
    mapping = ChainMapping() if is_cpu_backend() else ChainMapping(ACCELERATOR_LANE_COUNT, True)
    capacity, lane_count = loops.compute_capacity(mapping, spec.width), mapping.block_size
    loop = density.get_or_build(
        (build, spec),
        functools.partial(loops.compile_row_loop, density, build, mapping, spec, capacity),
    )
    inputs, chunk_size = spec.pack(rows, (len(jax.tree.leaves(rows)[0]),)), lane_count * capacity
    outputs = np.empty((len(inputs), loop.row_specs[0].width), inputs.dtype)

    def map_chunk(start: int) -> Iterator[None]:
        chunk = mapping.split_blocks(inputs[start : start + chunk_size]).swapaxes(0, 1)
        padded = np.empty((lane_count, capacity, spec.width), inputs.dtype)
        padded[:, : (count := chunk.shape[1])] = chunk
        (buffer,) = loop((padded, {}), (density.arguments, loops.pack_control(count, lane_count)))
        result = np.asarray(buffer)[:, :count].swapaxes(0, 1)
        result = result.reshape(lane_count * count, result.shape[2])
        outputs[start : start + chunk_size] = result[: len(inputs) - start]
        yield

    run_concurrently([map_chunk(start) for start in range(0, len(inputs), chunk_size)])
    return loop.row_specs[0].unpack(outputs)
