"""The mapping of chains to threads, `vmap` lanes and devices."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxbayes._jaxpr.compilation import is_cpu_backend
from jaxbayes._jaxpr.config import get_devices
from jaxbayes.arrays import Numbers
from jaxbayes.results.convergence import MANY_CHAINS

SHARDED, REPLICATED = PartitionSpec("chain"), PartitionSpec()
CHEAP_BLOCK_SIZE = 4
"""The default number of chains, so that a short window of cheap chains takes one call."""
MIN_BLOCK_COUNT, MAX_BLOCK_SIZE = 16, 32
"""Sequential blocks are numerous enough to balance the load, and small enough for the cache."""
MIN_VMAP_BLOCK_COUNT, MAX_VMAP_BLOCK_SIZE = 2, 128
"""Each vectorized block reads the data matrix once, so these blocks are few and large."""

type ChainFunction = Callable[[Any], Any]


class ChainMapping(NamedTuple):
    """Chains are split into equal blocks. Each block is one compiled call, in one thread.

    Attributes:
        block_size: The chains in a block. It is independent of the core count, and so are the
            draws.
        is_vectorized: Whether a block's chains run under `vmap`, or sequentially.
        mesh: The devices over which a block is sharded, if any.
        is_divisible: Whether a call may run a single chain of a block, as it does in a long run.
    """

    block_size: int = 1
    is_vectorized: bool = False
    mesh: Mesh | None = None
    is_divisible: bool = False

    @property
    def min_call_size(self) -> int:
        """The smallest number of chains in a call."""
        return 1 if self.is_divisible else self.block_size

    @property
    def overlaps_transfers(self) -> bool:
        """Whether another thread may fetch results. Between processes, a fetch is a collective."""
        return self.mesh is not None and not self.mesh.is_multi_process

    def map_block(self, build: Callable[[Any], ChainFunction]) -> Callable[[Any, Any], Any]:
        """Turn `build(shared)(per_chain)` for one chain into a function of a whole block.

        The last element of `shared[-1]` is the number of the block's chains that are in use.
        """

        def run_block(per_chain: Any, shared: Any) -> Any:
            run_chain = build(shared)
            if self.is_vectorized:
                return jax.vmap(run_chain)(per_chain)
            run_chain, size = jax.jit(run_chain), len(jax.tree.leaves(per_chain)[0])
            first = jax.tree.map(lambda x: x[0], per_chain)
            if self.block_size == 1:
                return jax.tree.map(lambda x: x[None], run_chain(first))

            def store_result(index: Array, results: Any) -> Any:
                result = run_chain(jax.tree.map(lambda x: x[index], per_chain))
                return jax.tree.map(
                    lambda x, y: lax.dynamic_update_index_in_dim(x, y, index, 0), results, result
                )

            shapes = run_chain.eval_shape(first)
            results = jax.tree.map(lambda x: jnp.zeros((size, *x.shape), x.dtype), shapes)
            count = jnp.minimum(shared[-1][-1], size)
            return lax.fori_loop(np.uint32(0), count, store_result, results)

        if self.mesh is None:
            return run_block
        specs = {"in_specs": (SHARDED, REPLICATED), "out_specs": SHARDED}
        return jax.shard_map(run_block, mesh=self.mesh, check_vma=False, **specs)  # type: ignore[call-overload]

    def get_sharding(self, spec: PartitionSpec) -> NamedSharding | None:
        return None if self.mesh is None else NamedSharding(self.mesh, spec)

    def split_blocks(self, rows: np.ndarray) -> np.ndarray:
        """Reshape a row for each chain to (block, chain, ...), padded with copies of the last."""
        if padding := -len(rows) % self.block_size:
            rows = np.concatenate([rows, rows[-1:].repeat(padding, axis=0)])
        return rows.reshape(len(rows) // self.block_size, self.block_size, *rows.shape[1:])

    def put(self, tree: Any, spec: PartitionSpec) -> Any:
        """Place values that every process holds on the mesh, unless they are already there."""
        if (sharding := self.get_sharding(spec)) is None:
            return tree
        tree = jax.tree.map(lambda x: x if isinstance(x, Array) else np.asarray(x), tree)
        if sharding.is_fully_addressable:
            return jax.device_put(tree, sharding)

        def put_array(x: Any) -> Array:
            if isinstance(x, Array) and not x.is_fully_addressable:
                return x
            return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)

        return jax.tree.map(put_array, tree)

    def fetch(self, array: Numbers) -> np.ndarray:
        """Copy the whole of `array` to the host of every process."""
        if self.mesh is None or not isinstance(array, Array) or array.is_fully_addressable:
            return np.asarray(array)
        from jax.experimental.multihost_utils import process_allgather

        return process_allgather(array, tiled=True)

    def get_row(self, buffer: Array, index: int) -> Numbers:
        """Return one row of each chain, which stays on the mesh if there is one."""
        if self.mesh is None:
            return np.asarray(buffer)[:, index]
        return _get_row(buffer, np.int32(index))


def select_chain_mapping(
    chain_count: int, prefers_vmap: bool = False, is_cheap: bool = False
) -> ChainMapping:
    """An accelerator takes all chains at once. On a CPU, `vmap` pays only for large products."""
    has_many, device_count = chain_count >= MANY_CHAINS, len(get_devices())
    is_vectorized = not is_cpu_backend() or (prefers_vmap and has_many)
    if not is_cpu_backend() or jax.process_count() > 1 or (device_count > 1 and has_many):
        block_size = math.ceil(chain_count / device_count) * device_count
        return ChainMapping(block_size, is_vectorized, _get_mesh(*get_devices()))
    if not has_many:
        return ChainMapping(CHEAP_BLOCK_SIZE, is_divisible=True) if is_cheap else ChainMapping()
    if is_vectorized:
        block_count = max(MIN_VMAP_BLOCK_COUNT, math.ceil(chain_count / MAX_VMAP_BLOCK_SIZE))
    else:
        block_count = max(MIN_BLOCK_COUNT, math.ceil(chain_count / MAX_BLOCK_SIZE))
    return ChainMapping(math.ceil(chain_count / block_count), is_vectorized)


@jax.jit
def _get_row(buffer: Array, index: Array) -> Array:
    return buffer[:, index]


@functools.cache
def _get_mesh(*devices: Any) -> Mesh:
    return Mesh(np.array(devices), ("chain",), axis_types=(jax.sharding.AxisType.Auto,))
