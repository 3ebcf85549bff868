"""Running chains whose shared kernel is adapted after every transition."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes._jaxpr.compilation import jit_for_device
from jaxbayes.arrays import get_real_dtype
from jaxbayes.kernels.base import ChainState
from jaxbayes.mcmc import loops
from jaxbayes.mcmc.density import ChainDensity
from jaxbayes.mcmc.flat_tree import FlatTreeSpec
from jaxbayes.mcmc.loops import Loop, LoopSignature
from jaxbayes.mcmc.memory import validate_device_memory
from jaxbayes.mcmc.monitor import Monitor
from jaxbayes.mcmc.records import ChainKeys, CrossChainKernel, Records
from jaxbayes.mcmc.resident import run_resident_chains
from jaxbayes.mcmc.threads import run_concurrently
from jaxbayes.memory import require_memory


def run_adapting_chains[S: ChainState](
    kernel: CrossChainKernel,
    density: ChainDensity,
    states: S,
    keys: ChainKeys,
    count: int,
    thin: int,
    monitor: Monitor,
) -> tuple[S, Records]:
    """`run_chains` for a `CrossChainKernel`.

    CPU threads run a block of chains each and meet after every transition. The journal then has one
    record for the whole call.
    """
    chain_count, journal = len(states.log_density), monitor.journal
    trees = kernel.kernel, (kernel.adapter, kernel.state)
    specs, state_spec = tuple(map(FlatTreeSpec.from_tree, trees)), FlatTreeSpec.from_tree(states, 1)
    signature = LoopSignature.from_specs(density, chain_count, specs[0], state_spec)
    if (mapping := signature.mapping).mesh is not None:
        return run_resident_chains(kernel, density, states, keys, count, thin, monitor, mapping)
    loop = loops.get_transition_loop(density, signature)
    update = density.get_or_build(
        (signature, specs, chain_count), functools.partial(_build_update, loop, specs, chain_count)
    )
    row_bytes = sum(spec.width for spec in loop.row_specs) * get_real_dtype().itemsize
    require_memory(
        chain_count * loop.capacity * row_bytes,
        f"the warm-up buffers of {chain_count:,} chains",
        "Request fewer chains.",
    )
    compiled = loop.compiled.result()
    if mapping.is_vectorized:
        validate_device_memory(compiled, chain_count)
    if journal:
        journal.begin_stage([loop.lowered.as_text()], count, thin)

    def run_transitions() -> list[np.ndarray]:
        """Return the kernel's and the adapter's rows, gradient counts, and rows of states."""
        carry = [*map(FlatTreeSpec.pack, specs, trees), np.zeros(chain_count, np.uint32)]
        blocks, key_blocks = (
            list(mapping.split_blocks(rows[:chain_count]))
            for rows in (state_spec.pack(states, (chain_count,)), keys.key_data)
        )
        chunks: list[Any] = [None] * len(blocks)
        snapshots = []

        def run_block(index: int, control: np.ndarray) -> Iterator[None]:
            per_chain: Any = None, blocks[index], key_blocks[index], {}
            # Asynchronous calls would run one after another.
            chunks[index] = jax.block_until_ready(
                loop(per_chain, (carry[0], density.arguments, control))
            )
            yield

        for offset in range(count * thin):
            control = loops.pack_control(keys.offset + offset, 1, 1, mapping.block_size)
            run_concurrently([run_block(index, control) for index in range(len(blocks))])
            carry, blocks = update(carry, blocks, chunks)
            monitor.progress.advance(chain_count)
            if (offset + 1) % thin == 0:
                snapshots.append(np.concatenate(blocks)[:chain_count])
        return [*map(np.asarray, carry), np.stack(snapshots, 1)]

    if not (results := journal and journal.read(0, 0)):
        results = run_transitions()
        if journal:
            journal.write(0, 0, *results)
    kernel_row, adapter_row, gradient_counts, rows = results
    adapted = CrossChainKernel(specs[0].unpack(kernel_row), *specs[1].unpack(adapter_row))
    records = Records(state_spec.unpack(rows), {}, int(gradient_counts.sum()), adapted)
    return state_spec.unpack(rows[:, -1]), records


def _build_update(loop: Loop, specs: tuple[FlatTreeSpec, ...], chain_count: int) -> Callable:
    """Compile the adapter's update on packed rows. It returns the new states without a transfer."""
    state_spec, info_spec = loop.row_specs

    def update(carry: list[Array], blocks: list[Array], chunks: list[Any]) -> Any:
        new_blocks, infos = ([chunk[k][:, 0] for chunk in chunks] for k in range(2))
        before, after, info = (
            spec.unpack(jnp.concatenate(rows)[:chain_count])
            for spec, rows in [(state_spec, blocks), (state_spec, new_blocks), (info_spec, infos)]
        )
        kernel, (adapter, state) = map(FlatTreeSpec.unpack, specs, carry)
        gradient_counts = carry[2] + kernel.count_gradients(info).astype(np.uint32)
        state, kernel = adapter.update_state(state, kernel, before, after, info)
        return [specs[0].pack(kernel), specs[1].pack((adapter, state)), gradient_counts], new_blocks

    return jit_for_device(update)
