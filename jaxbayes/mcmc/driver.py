"""The stateless driver, which runs any kernel in blocks of chains and chunks of draws."""

import functools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxbayes._jaxpr.scatter import call_with_sorted_scatter_adds
from jaxbayes.arrays import Numbers, get_real_dtype
from jaxbayes.kernels.base import ChainState, Info
from jaxbayes.mcmc import loops
from jaxbayes.mcmc.chain_mapping import REPLICATED, SHARDED
from jaxbayes.mcmc.cross_chain import run_adapting_chains
from jaxbayes.mcmc.density import ChainDensity, Parameterization
from jaxbayes.mcmc.flat_tree import FlatTreeSpec
from jaxbayes.mcmc.loops import Loop, LoopSignature
from jaxbayes.mcmc.memory import validate_device_memory
from jaxbayes.mcmc.monitor import FIRST_CHUNK_FACTOR, Monitor, compute_chunk_length
from jaxbayes.mcmc.records import (
    ChainKeys,
    CrossChainKernel,
    DriverKernel,
    PerChainKernel,
    Records,
)
from jaxbayes.mcmc.screening import ScreeningState, split_summary, update_screening
from jaxbayes.mcmc.threads import BackgroundQueue, run_concurrently
from jaxbayes.memory import require_memory
from jaxbayes.results.checkpoints import COLUMNS, encode_json
from jaxbayes.results.convergence import MANY_CHAINS

MAX_UNDIVIDED_TRANSITIONS = 100
"""So few cheap transitions take less time than waking a thread, so their chains share one call."""


def run_chains[S: ChainState](
    kernel: DriverKernel,
    density: ChainDensity,
    states: S,
    keys: ChainKeys,
    count: int,
    *,
    thin: int = 1,
    names: tuple[str, ...] | None = None,
    monitor: Monitor | None = None,
) -> tuple[S, Records]:
    """Advance every chain by `count × thin` transitions, and record every `thin`-th.

    Args:
        kernel: One kernel, one for each chain, or one that adapts across chains.
        density: The log density.
        states: The kernel's states, with a leading chain axis.
        keys: The chains' keys, and the index of the first transition.
        count: The number of draws to record.
        thin: The number of transitions for each draw.
        names: The variables to record, in place of the states.
        monitor: The progress bar and the checkpoint journal.

    Returns:
        The final states, and the records.
    """
    monitor = monitor or Monitor()
    if isinstance(kernel, CrossChainKernel):
        return run_adapting_chains(kernel, density, states, keys, count, thin, monitor)
    chain_count, journal = len(states.log_density), monitor.journal
    is_per_chain = isinstance(kernel, PerChainKernel)
    kernels = kernel.kernels if isinstance(kernel, PerChainKernel) else kernel
    specs = FlatTreeSpec.from_tree(kernels, is_per_chain), FlatTreeSpec.from_tree(states, 1)
    signature = LoopSignature.from_specs(density, chain_count, *specs, is_shared=not is_per_chain)
    loop, mapping = loops.get_transition_loop(density, signature), signature.mapping
    recorder = None if names is None else get_recorder(density, loop, names)
    compiled = loop.compiled.result()  # The main thread waits, so that Ctrl-C interrupts it.
    if mapping.is_vectorized:
        validate_device_memory(compiled, len(keys.key_data))

    row_specs = (recorder or loop).row_specs[0], loop.row_specs[1]
    store, collect = (_allocate_leaves if recorder else _allocate_rows)(
        row_specs, chain_count, count
    )
    if journal:
        programs = [each.lowered.as_text() for each in (loop, recorder) if each]
        journal.begin_stage(programs, count, thin)
        if names is not None:
            layout = {"chains": chain_count, "block": mapping.min_call_size, "names": names}
            layout |= {"draws": count, "columns": _describe_columns(row_specs, names)}
            journal.describe(COLUMNS, encode_json(layout))

    kernel_rows = specs[0].pack(kernels, (chain_count,) * is_per_chain)
    state_rows = specs[1].pack(states, (chain_count,))
    shared_kernel = kernel_rows if signature.is_shared else None
    shared_kernel, arguments = mapping.put((shared_kernel, density.arguments), REPLICATED)
    kernel_rows = np.atleast_2d(kernel_rows)
    is_brief = count * thin <= MAX_UNDIVIDED_TRANSITIONS and not journal
    call_size = mapping.block_size if is_brief else mapping.min_call_size

    is_screened = names is not None and mapping.mesh is not None and chain_count >= MANY_CHAINS
    is_screened = is_screened and not density.batch_leaves
    screening: ScreeningState | None = None

    def run_chunk(per_chain: Any, start: int, length: int, size: int) -> list[Numbers]:
        """Return the rows of the last states, and buffers of the draws and of their statistics."""
        nonlocal screening
        control = loops.pack_control(keys.offset + start * thin, length, thin, size)
        draws, info = loop(per_chain, (shared_kernel, arguments, mapping.put(control, REPLICATED)))
        last = mapping.get_row(draws, length - 1)
        if recorder:
            control = mapping.put(loops.pack_control(length, size), REPLICATED)
            (draws,) = recorder((draws, per_chain[-1]), (arguments, control))
        if is_screened:
            screening = update_screening(density, mapping, screening, draws, length)
        return [last, draws.block_until_ready(), info]

    def save_chunk(index: int, rows: slice, start: int, length: int, chunk: list[Numbers]) -> None:
        size = rows.stop - rows.start
        records = [mapping.fetch(buffer)[:size, :length] for buffer in chunk[1:]]
        if journal:
            journal.write(index, start, mapping.fetch(chunk[0])[:size], *records)
        store((rows, slice(start, start + length)), records)

    def run_block(index: int, chains: range) -> Iterator[None]:
        nonlocal is_screened
        rows, start = slice(chains.start, chains.stop), 0
        lanes = np.minimum(chains.start + np.arange(mapping.block_size), chains[-1])
        own_kernels = None if signature.is_shared else kernel_rows[lanes % len(kernel_rows)]
        leaves = {k: x[lanes * len(x) // chain_count] for k, x in density.batch_leaves.items()}
        own_kernels, key_data, leaves = mapping.put(
            (own_kernels, keys.key_data[lanes], leaves), SHARDED
        )
        last, seconds = state_rows[lanes], monitor.transition_seconds * FIRST_CHUNK_FACTOR
        with BackgroundQueue(mapping.overlaps_transfers) as queue:
            while start < count:
                if chunk := journal and journal.read(index, start):
                    last, length, is_screened = (
                        chunk[0][lanes - rows.start],
                        chunk[1].shape[1],
                        False,
                    )
                    store((rows, slice(start, start + length)), chunk[1:])
                else:
                    length = min(count - start, loop.capacity, compute_chunk_length(seconds * thin))
                    start_time = time.perf_counter()
                    per_chain = own_kernels, mapping.put(last, SHARDED), key_data, leaves
                    chunk = run_chunk(per_chain, start, length, len(chains))
                    last, seconds = chunk[0], (time.perf_counter() - start_time) / (length * thin)
                    monitor.transition_seconds = seconds * mapping.min_call_size / call_size
                    queue.submit(functools.partial(save_chunk, index, rows, start, length, chunk))
                start += length
                monitor.progress.advance(len(chains) * length)
                yield
        state_rows[rows] = mapping.fetch(last)[: len(chains)]

    chains = range(chain_count)
    blocks = (chains[first : first + call_size] for first in chains[::call_size])
    run_concurrently([run_block(index, block) for index, block in enumerate(blocks)])
    draws, info = collect()
    gradient_count = int(np.sum(kernels.count_gradients(info)))
    if names is not None:
        draws, info = dict(zip(names, draws[0], strict=True)), info | {"lp": draws[1]}
    records = Records(draws, info, gradient_count)
    if names is not None and is_screened and screening:
        summaries = split_summary(screening, row_specs[0], chain_count)[0]
        records = records._replace(summaries=dict(zip(names, summaries, strict=True)))
    return specs[1].unpack(state_rows), records


def get_recorder(density: ChainDensity, loop: Loop, names: tuple[str, ...]) -> Loop:
    """Return the loop that maps a chunk of `loop`'s states to (variables, log density)."""
    options = _RecorderBuilder(names), loop.mapping, loop.row_specs[0], loop.capacity
    return density.get_or_build(
        options, functools.partial(loops.compile_row_loop, density, *options)
    )


@dataclass(frozen=True)
class _RecorderBuilder:
    names: tuple[str, ...]

    def __call__(self, parameterization: Parameterization, arguments: Any) -> Callable[..., Any]:
        def record(state: ChainState) -> Any:
            values = call_with_sorted_scatter_adds(
                parameterization.compute_recorded, state.position, arguments
            )
            # In this order, XLA merges the slices of a stack of scalar parameters into one.
            return [values[name] for name in self.names], state.log_density

        return record


type _Store = Callable[[tuple[slice, slice], list[np.ndarray]], None]
type _Collect = Callable[[], list[Any]]


def _allocate_rows(specs: tuple[FlatTreeSpec, ...], *shape: int) -> tuple[_Store, _Collect]:
    """Store chunks as packed rows, which is fastest for a short window."""
    require_memory(
        math.prod(shape) * sum(spec.width for spec in specs) * get_real_dtype().itemsize,
        f"a warm-up window of {shape[1]:,} transitions of {shape[0]:,} chains",
        "Lower warmup=, or request fewer chains.",
    )
    buffers = [np.empty((*shape, spec.width), get_real_dtype()) for spec in specs]

    def store(index: tuple[slice, slice], chunks: list[np.ndarray]) -> None:
        for buffer, chunk in zip(buffers, chunks, strict=True):
            buffer[index] = chunk

    return store, lambda: list(map(FlatTreeSpec.unpack, specs, buffers))


def _allocate_leaves(specs: tuple[FlatTreeSpec, ...], *shape: int) -> tuple[_Store, _Collect]:
    """Store chunks in a contiguous array for each leaf, so that the result needs no copy."""
    trees = [spec.build_abstract_tree() for spec in specs]
    trees = jax.tree.map(lambda x: np.empty((*shape, *x.shape), x.dtype), trees)
    buffers = jax.tree.leaves(trees)

    def store(index: tuple[slice, slice], chunks: list[np.ndarray]) -> None:
        parts = [*specs[0].split_rows(chunks[0]), *specs[1].split_rows(chunks[1])]
        for buffer, part in zip(buffers, parts, strict=True):
            buffer[index] = part

    return store, lambda: trees


def _describe_columns(
    specs: tuple[FlatTreeSpec, ...], names: tuple[str, ...]
) -> list[tuple[Any, ...]]:
    """Return the kind, name, shape and dtype of each part of a row. JAX sorts a dict's keys."""
    info: Info
    (values, lp), info = (spec.build_abstract_tree() for spec in specs)
    parts = [("variables", *pair) for pair in zip(names, values, strict=True)] + [
        ("stats", "lp", lp)
    ]
    parts += [("private" if name[0] == "_" else "stats", name, info[name]) for name in sorted(info)]
    return [(kind, name, x.shape, x.dtype.name) for kind, name, x in parts]
