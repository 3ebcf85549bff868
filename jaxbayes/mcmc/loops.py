"""The compiled loops: one advances a block of chains, and one maps a function over rows."""

import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbayes._jaxpr.compilation import jit_for_device
from jaxbayes._jaxpr.flat import trace_function
from jaxbayes._jaxpr.hoisting import hoist_invariants
from jaxbayes._jaxpr.pool import submit_task
from jaxbayes.arrays import get_real_dtype
from jaxbayes.kernels.base import GRADIENT_COUNT, Info, Kernel, select
from jaxbayes.mcmc.chain_mapping import (
    REPLICATED,
    SHARDED,
    ChainFunction,
    ChainMapping,
    select_chain_mapping,
)
from jaxbayes.mcmc.density import ChainDensity, replace_leaves
from jaxbayes.mcmc.flat_tree import FlatTreeSpec
from jaxbayes.random import wrap_key_data

CPU_CHUNK_SIZE, DEVICE_CHUNK_SIZE = 2**16, 2**22
"""The numbers in a chunk: 0.5 MB stays in a core's cache, and 32 MB amortizes a device transfer."""
MIN_CPU_CAPACITY, MAX_CAPACITY = 4, 1000
"""Bounds on the rows of a chunk. The default number of draws fits in one."""
SUMMED_STATISTICS = ("n_steps", "diverging", "reached_max_treedepth", GRADIENT_COUNT)

type RowFunctionBuilder = Callable[[Any, Any], ChainFunction]
"""`build(parameterization, arguments)` returns a function of one row. It is a cache key."""


class Loop(NamedTuple):
    """`loop(per_chain, shared)` fills the first rows of buffers of shape (chain, capacity, width).

    Attributes:
        compiled: The executable, which compiles in the background.
        row_specs: The content of a row of each buffer.
    """

    lowered: jax.stages.Lowered
    compiled: Future[jax.stages.Compiled]
    mapping: ChainMapping
    row_specs: tuple[FlatTreeSpec, ...]
    capacity: int

    def __call__(self, per_chain: Any, shared: Any) -> tuple[Array, ...]:
        return self.compiled.result()(per_chain, shared)


class LoopSignature(NamedTuple):
    """All that a transition loop is compiled for, besides its density.

    Attributes:
        is_shared: Whether the loop takes one kernel for all chains, or one for each.
    """

    mapping: ChainMapping
    kernel: FlatTreeSpec
    is_shared: bool
    state: FlatTreeSpec

    @staticmethod
    def from_specs(
        density: ChainDensity,
        chain_count: int,
        kernel: FlatTreeSpec,
        state: FlatTreeSpec,
        is_shared: bool = True,
    ) -> "LoopSignature":
        mapping = select_chain_mapping(chain_count, density.prefers_vmap, density.is_cheap)
        # A chain that has a call to itself always passes its own kernel, so one program suffices.
        return LoopSignature(mapping, kernel, is_shared and mapping.min_call_size > 1, state)


def get_transition_loop(density: ChainDensity, signature: LoopSignature) -> Loop:
    """Return `loop((kernels, states, keys, batch_leaves), (kernel, arguments, control))`.

    It returns buffers of states and of their statistics.
    One of `kernels` and `kernel` is `None`. `control` holds the index of the first transition, the
    row count, the transitions for each row, and the number of chains in use. A transition's key
    depends only on its index, so the draws are independent of the chunk boundaries.
    """
    return density.get_or_build(signature, functools.partial(_compile_loop, density, signature))


def _compile_loop(density: ChainDensity, signature: LoopSignature) -> Loop:
    mapping, kernel_spec, is_shared, state_spec = signature
    parameterization, hoists_step = density.parameterization, density.hoists_step
    recorded_size = sum(value.size for value in parameterization.program.recorded.values())
    capacity = compute_capacity(mapping, max(state_spec.width, recorded_size))
    row_specs = list[FlatTreeSpec]()

    def build_step(kernel: Kernel, arguments: Any) -> Callable[..., tuple[Any, Info]]:
        if hoists_step:
            return _hoist_step(parameterization, kernel, arguments, state_spec)
        log_density = parameterization.build_function(arguments)
        return lambda key, state, index: kernel.scheduled(index).step(key, log_density, state)

    def build_chain_function(shared: Any) -> ChainFunction:
        shared_kernel, arguments, (first_index, row_count, thin, _) = shared
        shared_step = is_shared and build_step(kernel_spec.unpack(shared_kernel), arguments)

        def run_chain(per_chain: Any) -> tuple[Array, ...]:
            kernel_row, state_row, key_data, leaves = per_chain
            own_arguments = replace_leaves(arguments, leaves)
            step = jax.jit(shared_step or build_step(kernel_spec.unpack(kernel_row), own_arguments))
            key, state = wrap_key_data(key_data), state_spec.unpack(state_row)
            shapes = step.eval_shape(key, state, first_index)[1]
            zero_info = {name: np.zeros(x.shape, x.dtype) for name, x in shapes.items()}
            row_specs[:] = state_spec, FlatTreeSpec.from_tree(zero_info)

            def run_transition(offset: Array, carry: tuple[Any, Info]) -> tuple[Any, Array, Any]:
                index = first_index + offset
                state, info = step(jax.random.fold_in(key, index), carry[0], index)
                total: Any = select(offset % thin == 0, zero_info, carry[1])
                carry = state, _accumulate_info(total, info, thin)
                return carry, offset // thin, carry

            initial = state, zero_info
            return _fill_buffers(run_transition, initial, row_count * thin, row_specs, capacity)

        return run_chain

    kernel = _describe_reals(kernel_spec.width)
    per_chain = (
        None if is_shared else kernel,
        _describe_reals(state_spec.width),
        _describe_words(2),
        _get_leaf_templates(density),
    )
    shared = kernel if is_shared else None, density.arguments, _describe_words(4)
    function = jit_for_device(mapping.map_block(build_chain_function))
    lowered = function.lower(*_describe_block(mapping, per_chain, shared))
    return Loop(lowered, submit_task(lowered.compile), mapping, tuple(row_specs), capacity)


def compile_row_loop(
    density: ChainDensity,
    build: RowFunctionBuilder,
    mapping: ChainMapping,
    row_spec: FlatTreeSpec,
    capacity: int,
) -> Loop:
    """Return `loop((rows, batch_leaves), (arguments, [row count, chain count]))`."""
    parameterization, row_specs = density.parameterization, list[FlatTreeSpec]()

    def build_chain_function(shared: Any) -> ChainFunction:
        arguments, (row_count, _) = shared

        def map_rows(per_chain: Any) -> tuple[Array, ...]:
            rows, leaves = per_chain
            function = jax.jit(build(parameterization, replace_leaves(arguments, leaves)))
            result = function.eval_shape(row_spec.build_abstract_tree())
            row_specs[:] = [FlatTreeSpec.from_tree(result)]

            def map_row(index: Array, _: None) -> tuple[None, Array, Any]:
                row = lax.dynamic_index_in_dim(rows, index, keepdims=False)
                # Otherwise XLA reads each scalar parameter with a fusion of its own.
                inputs = lax.optimization_barrier(row_spec.unpack(row))
                return None, index, (function(inputs),)

            return _fill_buffers(map_row, None, row_count, row_specs, capacity)

        return map_rows

    rows, shared = (
        (_describe_reals(capacity, row_spec.width), _get_leaf_templates(density)),
        (density.arguments, _describe_words(2)),
    )
    function = jit_for_device(mapping.map_block(build_chain_function))
    lowered = function.lower(*_describe_block(mapping, rows, shared))
    return Loop(lowered, submit_task(lowered.compile), mapping, tuple(row_specs), capacity)


def compute_capacity(mapping: ChainMapping, width: int) -> int:
    """Return the number of rows in a chunk, if each chain's row has `width` numbers."""
    is_sharded = mapping.mesh is not None
    size, minimum = (DEVICE_CHUNK_SIZE, 1) if is_sharded else (CPU_CHUNK_SIZE, MIN_CPU_CAPACITY)
    return min(max(size // max(mapping.min_call_size * width, 1), minimum), MAX_CAPACITY)


def pack_control(*values: int) -> np.ndarray:
    """Return the `control` argument of a loop."""
    return np.array(values, np.uint32)


def _hoist_step(
    parameterization: Any, kernel: Kernel, arguments: Any, state_spec: FlatTreeSpec
) -> Callable[..., tuple[Any, Info]]:
    """Trace a whole step, so that what its conditionals compute from the data is done once."""

    def step(invariant: Any, varying: Any) -> tuple[Any, Info]:
        (kernel, arguments), (key, state) = invariant, varying
        return kernel.step(key, parameterization.build_function(arguments), state)

    varying = wrap_key_data(np.zeros(2, np.uint32)), state_spec.build_abstract_tree()
    body = hoist_invariants(trace_function(step, (kernel, arguments), varying), (kernel, arguments))
    return lambda key, state, index: body((key, state))


def _accumulate_info(total: Info, info: Info, thin: Array) -> Info:
    """Combine the statistics of the transitions of one draw. Most are those of the last."""
    combined = info | {name: total[name] + info[name] for name in SUMMED_STATISTICS if name in info}
    if "acceptance_rate" in info:
        combined["acceptance_rate"] = total["acceptance_rate"] + info["acceptance_rate"] / thin
    return combined


def _fill_buffers(
    body: Callable[[Array, Any], Any],
    initial: Any,
    count: Array,
    row_specs: list[FlatTreeSpec],
    capacity: int,
) -> tuple[Array, ...]:
    """Loop over `body(i, carry) -> (carry, row, trees)`, writing each tree to `row` of a buffer."""

    def write_row(i: Array, carry: tuple[Any, tuple[Array, ...]]) -> tuple[Any, tuple[Array, ...]]:
        state, row, trees = body(i, carry[0])
        return state, tuple(
            lax.dynamic_update_index_in_dim(buffer, spec.pack(tree), row, 0)
            for buffer, spec, tree in zip(carry[1], row_specs, trees, strict=True)
        )

    buffers = tuple(jnp.empty((capacity, spec.width), get_real_dtype()) for spec in row_specs)
    return lax.fori_loop(np.uint32(0), count, write_row, (initial, buffers))[1]


def _describe_block(mapping: ChainMapping, per_chain: Any, shared: Any) -> tuple[Any, Any]:
    """Return the abstract arguments of a block, given those of one chain."""

    def describe(tree: Any, leading_shape: tuple[int, ...], spec: Any) -> Any:
        sharding = mapping.get_sharding(spec)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(
                leading_shape + x.shape, x.dtype, sharding=sharding, weak_type=x.weak_type
            ),
            jax.tree.map(jax.typeof, tree),
        )

    return describe(per_chain, (mapping.block_size,), SHARDED), describe(shared, (), REPLICATED)


def _get_leaf_templates(density: ChainDensity) -> dict[int, Any]:
    leaves = jax.tree.leaves(density.arguments)
    return {index: leaves[index] for index in density.batch_leaves}


def _describe_reals(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, get_real_dtype())


def _describe_words(count: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((count,), np.uint32)
