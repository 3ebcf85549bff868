"""Running a warm-up phase on a block of data sets, with its pure methods under `jit` and `vmap`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxbayes._jaxpr.compilation import jit_function
from jaxbayes.adaptation.control_flow import select
from jaxbayes.adaptation.schedule import Phase
from jaxbayes.kernels.base import ChainState, Kernel
from jaxbayes.mcmc.density import ChainDensity
from jaxbayes.mcmc.records import PerChainKernel, Records
from jaxbayes.mcmc.warmup import PhaseAdapter, WarmupState, Window
from jaxbayes.pytree import static

type BatchState = WarmupState[ChainState, Any]
"""`chains` has one leading axis for all the chains of the block, which the driver runs. The other
fields have a leading axis of data sets, as do `density.batch_leaves`."""


class BatchAdapter(PhaseAdapter[ChainState, Any]):
    """Adapts each data set separately. The phase ends when every data set has converged.

    Attributes:
        record_count: The draws recorded in any window, so that `update_state` compiles once.
        stops_early: Whether a data set that has converged ignores later windows.
    """

    adapter: PhaseAdapter[Any, Any]
    record_count: int = static()
    stops_early: bool

    def init_state(self, previous: BatchState) -> BatchState:
        state = map_states(_init_state, previous, self.adapter)
        return state._replace(is_done=np.zeros_like(state.is_done))

    def get_record_shape(self, adaptation: Any, length: int) -> tuple[int, int]:
        count = min(self.record_count, length)
        return count, length // count if self.adapter.allows_thinning else 1

    def build_kernel(self, state: BatchState, window: Window) -> PerChainKernel:
        return map_kernels(_build_kernel, state, (self.adapter, window))

    def update_state(
        self, state: BatchState, window: Window, chains: ChainState, records: Records
    ) -> BatchState:
        results = split_chains((chains, records.draws, records.info), len(state.is_done))
        return map_states(_update_state, state, (self, window), results)


def batch_phase(phase: Phase[PhaseAdapter[Any, Any]]) -> Phase[PhaseAdapter[Any, Any]]:
    """Return `phase` for a block of data sets."""
    record_count = max(phase.window_lengths[:1], default=1)
    adapter = BatchAdapter(phase.adapter, record_count, phase.stops_early)
    return dataclasses.replace(phase, adapter=adapter)


def map_data_sets(
    function: Callable[..., Any], density: ChainDensity, shared: Any, rows: Any
) -> Any:
    """Return `function(density, shared, row)` for each data set, as stacked NumPy arrays.

    `function` is part of the cache key. A `WarmupState` in its result must have no density.
    """

    def evaluate(density: ChainDensity, shared: Any, rows: Any) -> Any:
        def evaluate_data_set(leaves: dict[int, Any], row: Any) -> Any:
            return function(density.select_data_set(leaves), shared, row)

        return jax.vmap(evaluate_data_set)(density.batch_leaves, rows)

    compiled = density.get_or_build((map_data_sets, function), lambda: jit_function(evaluate))
    return jax.tree.map(np.asarray, compiled(density, shared, rows))


def map_states(
    function: Callable[..., Any], state: BatchState, shared: Any, rows: Any = None
) -> BatchState:
    """Replace the state of each data set by `function(state, shared, row)`."""
    indices = tuple(state.density.batch_leaves)
    leaves, new = map_data_sets(
        _StateFunction(function, indices), state.density, shared, (_split_state(state), rows)
    )
    return new._replace(
        density=state.density.replace(batch_leaves=leaves), chains=merge_chains(new.chains)
    )


def map_kernels(function: Callable[..., Any], state: BatchState, shared: Any) -> PerChainKernel:
    """Return the kernel of each chain, where `function(state, shared)` is that of a data set."""
    kernels: PerChainKernel | Kernel = map_data_sets(
        _StateFunction(function, None), state.density, shared, (_split_state(state), None)
    )
    if isinstance(kernels, PerChainKernel):
        return merge_chains(kernels)
    chain_count = len(state.chains.log_density) // len(state.is_done)
    return PerChainKernel(jax.tree.map(lambda x: x.repeat(chain_count, axis=0), kernels))


def split_chains[T](tree: T, data_set_count: int) -> T:
    """Reshape a leading axis of all chains to (data set, chain)."""
    return jax.tree.map(
        lambda x: x.reshape(data_set_count, len(x) // data_set_count, *x.shape[1:]), tree
    )


def merge_chains[T](tree: T) -> T:
    """Reshape the leading axes (data set, chain) to one."""
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), tree)


@dataclasses.dataclass(frozen=True)
class _StateFunction:
    """Attaches a data set's density to its state, and detaches it from a resulting state.

    Attributes:
        leaf_indices: The leaves of the resulting density to return, or `None` if there is none.
    """

    function: Callable[..., Any]
    leaf_indices: tuple[int, ...] | None

    def __call__(self, density: ChainDensity, shared: Any, row: tuple[BatchState, Any]) -> Any:
        result = self.function(row[0]._replace(density=density), shared, row[1])
        if self.leaf_indices is None:
            return result
        leaves = jax.tree.leaves(result.density.arguments)
        return {index: leaves[index] for index in self.leaf_indices}, result._replace(density=None)


def _split_state(state: BatchState) -> Any:
    no_density: Any = None
    return state._replace(density=no_density, chains=split_chains(state.chains, len(state.is_done)))


def _init_state(state: BatchState, adapter: PhaseAdapter[Any, Any], _: None) -> BatchState:
    return adapter.init_state(state)


def _build_kernel(state: BatchState, shared: tuple[PhaseAdapter[Any, Any], Window], _: None) -> Any:
    return shared[0].build_kernel(state, shared[1])


def _update_state(state: BatchState, shared: tuple[BatchAdapter, Window], row: Any) -> BatchState:
    (batch_adapter, window), (chains, draws, info) = shared, row
    new = batch_adapter.adapter.update_state(state, window, chains, Records(draws, info, 0))
    return select(state.is_done & batch_adapter.stops_early, state, new)
