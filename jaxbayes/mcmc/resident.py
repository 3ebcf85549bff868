"""Cross-chain adaptation that stays on the devices: one compiled call for a whole window.

Between calls every array is replicated on the mesh, so any process can read it. The chains are
sharded inside a call.
"""

import functools
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbayes._jaxpr.compilation import jit_for_device, jit_function
from jaxbayes.arrays import Numbers
from jaxbayes.kernels.integrators import GradientState
from jaxbayes.mcmc.chain_mapping import REPLICATED, SHARDED, ChainMapping
from jaxbayes.mcmc.density import ChainDensity
from jaxbayes.mcmc.flat_tree import FlatTreeSpec
from jaxbayes.mcmc.loops import pack_control
from jaxbayes.mcmc.memory import validate_device_memory
from jaxbayes.mcmc.monitor import FIRST_CHUNK_FACTOR, Monitor, compute_chunk_length
from jaxbayes.mcmc.records import ChainKeys, CrossChainKernel, Records
from jaxbayes.random import wrap_key_data


class _Carry(NamedTuple):
    kernel: CrossChainKernel
    states: GradientState
    gradient_counts: Numbers


def run_resident_chains(
    kernel: CrossChainKernel,
    density: ChainDensity,
    states: Any,
    keys: ChainKeys,
    count: int,
    thin: int,
    monitor: Monitor,
    mapping: ChainMapping,
) -> tuple[Any, Records]:
    """`run_chains` for a `CrossChainKernel` on a mesh. The results are device arrays."""
    chain_count, journal = len(states.log_density), monitor.journal
    carry = _Carry(kernel, states, np.zeros(chain_count, np.uint32))
    inputs = carry, density, keys.key_data[:chain_count]
    carry, density, key_data = mapping.put(inputs, REPLICATED)
    spec = FlatTreeSpec.from_tree(carry)

    def compile_window() -> tuple[jax.stages.Lowered, jax.stages.Compiled]:
        function = functools.partial(_run_window, mapping)
        function = jit_for_device(function, out_shardings=mapping.get_sharding(REPLICATED))
        lowered = function.lower(carry, density, key_data, pack_control(0, 0))
        return lowered, lowered.compile()

    lowered, run_window = density.get_or_build((_run_window, mapping, spec), compile_window)
    validate_device_memory(run_window, chain_count)
    if journal:
        journal.begin_stage([lowered.as_text()], count, thin)

    snapshots, seconds = [], monitor.transition_seconds * FIRST_CHUNK_FACTOR
    for index in range(count):
        start, end = (keys.offset + n * thin for n in (index, index + 1))
        if saved := journal and journal.read(0, index):
            carry, start = mapping.put(spec.unpack(saved[0]), REPLICATED), end
            monitor.progress.advance(chain_count * thin)
        while start < end:
            length, start_time = (
                min(end - start, compute_chunk_length(seconds)),
                time.perf_counter(),
            )
            carry = run_window(carry, density, key_data, pack_control(start, length))
            jax.block_until_ready(carry)
            monitor.transition_seconds = seconds = (time.perf_counter() - start_time) / length
            monitor.progress.advance(chain_count * length)
            start += length
        if journal and not saved:
            journal.write(0, index, spec.pack(jax.device_get(carry)))
        snapshots.append(carry.states)
    gradient_count = int(np.asarray(carry.gradient_counts).sum())
    return carry.states, Records(_stack_snapshots(snapshots), {}, gradient_count, carry.kernel)


def _run_window(
    mapping: ChainMapping, carry: _Carry, density: ChainDensity, key_data: Array, control: Array
) -> _Carry:
    """`control` holds the index of the first transition, and the number of transitions."""
    log_density = density.parameterization.build_function(density.arguments)
    shard = functools.partial(lax.with_sharding_constraint, shardings=mapping.get_sharding(SHARDED))

    def run_transition(index: Array, carry: _Carry) -> _Carry:
        kernel, adapter, adapter_state = carry.kernel

        def step(key_data: Array, state: GradientState) -> Any:
            key = jax.random.fold_in(wrap_key_data(key_data), index)
            return kernel.scheduled(index).step(key, log_density, state)

        states, info = shard(jax.vmap(step)(key_data, carry.states))
        gradient_counts = carry.gradient_counts + kernel.count_gradients(info).astype(np.uint32)
        adapter_state, new = adapter.update_state(adapter_state, kernel, carry.states, states, info)
        return _Carry(CrossChainKernel(new, adapter, adapter_state), states, gradient_counts)

    carry = carry._replace(states=shard(carry.states))
    return lax.fori_loop(control[0], control[0] + control[1], run_transition, carry)


@jit_function
def _stack_snapshots(snapshots: list[GradientState]) -> GradientState:
    return jax.tree.map(lambda *rows: jnp.stack(rows, axis=1), *snapshots)
