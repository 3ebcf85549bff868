"""The warm-up of a gradient-free kernel, or of the blocks of a Gibbs sweep."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from jaxbayes.adaptation.control_flow import cond
from jaxbayes.adaptation.schedule import Phase
from jaxbayes.adaptation.statistics import is_stationary
from jaxbayes.arrays import Numbers, get_namespace
from jaxbayes.kernels.base import ChainState, Kernel
from jaxbayes.kernels.step_size import DualAveragingState, StepSizeTuning
from jaxbayes.mcmc.adaptive_kernels import AdaptiveKernel, KernelUpdate, update_step_size
from jaxbayes.mcmc.density import ChainDensity, put_arguments
from jaxbayes.mcmc.flat_tree import FlatTreeSpec
from jaxbayes.mcmc.initialization import find_initial_positions, select_initial_region
from jaxbayes.mcmc.loops import LoopSignature
from jaxbayes.mcmc.method import WarmupRequest
from jaxbayes.mcmc.parameterizations import GradientFreeParameterization
from jaxbayes.mcmc.records import Records
from jaxbayes.mcmc.row_mapping import map_rows
from jaxbayes.mcmc.warmup import (
    AdaptationResult,
    BatchWarmupPlan,
    PhaseAdapter,
    Schedule,
    WarmupPlan,
    WarmupState,
    Window,
)
from jaxbayes.model import DensityArguments
from jaxbayes.model.trace import Values
from jaxbayes.pytree import Pytree, static
from jaxbayes.results.convergence import MANY_CHAINS

WINDOW_GROWTH, MAX_WINDOW_COUNT = 1.4, 10
"""A covariance from draws alone improves by a bounded factor in each window, so windows grow more
slowly than by doubling. The last is 20 times the first."""
WINDOW_ROUNDING = 20
"""Window lengths are multiples of this, so that most are divisible by their thinning."""
MIN_WINDOW_LENGTH = 10
"""A shorter window updates only the step size."""
BUDGET_WINDOW_RATIO = 12
"""A fixed warm-up is at least this many first windows, which gives it five windows or more."""
FINAL_BUDGET_SHARE = 0.2
"""The share of a fixed warm-up that tunes step sizes to the final metrics."""
MAX_RECORD_COUNT, MANY_CHAIN_RECORD_COUNT = 120, 20
"""Longer windows are thinned, since their draws are autocorrelated anyway. Many chains pool enough
rows from five draws in each quarter of a window."""

type BlockKernels = tuple[Any, ...]
type BlockState = WarmupState[ChainState, BlockKernels]


class KernelLayout(Pytree):
    """How the adapted kernels form the one that is run. Here there is only one."""

    def assemble_kernel(self, kernels: BlockKernels) -> Kernel:
        return kernels[0]

    def split_states(self, states: Any) -> Sequence[Any]:
        return [states]


class BlockAdapter(PhaseAdapter[ChainState, BlockKernels]):
    """Pools each block's step size, and applies its update, until all have converged.

    Attributes:
        updates: The update of each block. With `None`, only step sizes are adapted.
    """

    allows_thinning = True

    layout: KernelLayout
    updates: tuple[KernelUpdate, ...] | None = static(default=None)
    max_record_count: int = static(default=MAX_RECORD_COUNT)

    def get_record_shape(self, adaptation: BlockKernels, length: int) -> tuple[int, int]:
        thin = math.ceil(length / self.max_record_count)
        return length // thin, thin

    def build_kernel(self, state: BlockState, window: Window) -> Kernel:
        return self.layout.assemble_kernel(state.adaptation)

    def update_state(
        self, state: BlockState, window: Window, chains: ChainState, records: Records
    ) -> BlockState:
        draws, xp = records.draws, get_namespace(chains)
        block_draws = self.layout.split_states(draws)
        kernels = tuple(map(update_step_size, state.adaptation, block_draws))
        chains = _map_nodes(DualAveragingState, lambda x: jax.tree.map(xp.zeros_like, x), chains)
        if self.updates is None or draws.log_density.shape[1] < MIN_WINDOW_LENGTH:
            return WarmupState(state.density, chains, kernels)
        results = [f(*block) for f, *block in zip(self.updates, kernels, block_draws, strict=True)]
        kernels, have_converged = zip(*results, strict=True)
        positions = [x for x in jax.tree.leaves(draws.position) if x.dtype.kind == "f"]
        is_done = cond(
            (window.number > 0) & xp.array(have_converged).all(),
            lambda: is_stationary(draws.log_density, positions),
            lambda: False,
        )
        return WarmupState(state.density, chains, kernels, is_done=is_done)


def plan_block_warmup(
    request: WarmupRequest,
    density: ChainDensity[Any],
    blocks: Sequence[AdaptiveKernel],
    description: str,
    layout: KernelLayout | None = None,
    first_phases: Schedule = (),
    validate: Callable[[ChainDensity, Any], None] = lambda density, chains: None,
) -> WarmupPlan:
    """Plan the warm-up of some kernels that run together.

    Args:
        request: The arguments of `sample`.
        density: The log density, in a `GradientFreeParameterization`.
        blocks: The kernels to adapt.
        description: The text of `draws.attrs["method"]`.
        layout: How they form one kernel, if there are several.
        first_phases: Phases of fixed length that precede adaptation.
        validate: Checks the chains after initialization, and again after the warm-up.
    """
    layout, kernels = layout or KernelLayout(), tuple(block.kernel for block in blocks)
    density = density.replace(code_key=tuple(block.code_key for block in blocks))
    kernel = layout.assemble_kernel(kernels)
    arguments = put_arguments(request.target, density.parameterization, density.arguments)
    density = density.replace(arguments=arguments)
    kernel_spec = FlatTreeSpec.from_tree(kernel)
    state_spec = density.get_or_build(
        (_describe_state, kernel_spec), functools.partial(_describe_state, density, kernel)
    )

    def initialize() -> BlockState:
        states: list[BlockState] = []

        def is_valid(positions: np.ndarray, discrete: Values) -> np.ndarray:
            state, is_finite = _init_state(layout, kernels, density, positions, discrete)
            states[:] = [state]
            return is_finite

        find_initial_positions(request, select_initial_region(request), is_valid)
        validate(density, states[0].chains)
        return states[0]

    def finalize(state: BlockState) -> AdaptationResult:
        validate(density, state.chains)
        return AdaptationResult(_build_sampling_kernel(layout, state.adaptation), description)

    start = sum(sum(phase.window_lengths) for phase in first_phases)
    schedule = [
        *first_phases,
        *build_schedule(blocks, layout, request.budget, start, request.chain_count),
    ]
    signature = LoopSignature.from_specs(density, request.chain_count, kernel_spec, state_spec)
    batch_plan = BatchWarmupPlan(
        density,
        DensityArguments.replace_data,
        Partial(_init_state, layout, kernels),
        schedule,
        Partial(_build_sampling_kernel, layout),
        description,
        validate,
    )
    return WarmupPlan(density, [signature], initialize, schedule, finalize, batch_plan)


def build_schedule(
    blocks: Sequence[AdaptiveKernel],
    layout: KernelLayout,
    budget: int | None,
    start: int = 0,
    chain_count: int = 1,
) -> Schedule:
    """Return growing windows, and a last one for the step sizes if any block has one."""
    first_length = max(block.window_length for block in blocks)
    record_count = MANY_CHAIN_RECORD_COUNT if chain_count >= MANY_CHAINS else MAX_RECORD_COUNT
    adapter = BlockAdapter(layout, tuple(block.update for block in blocks), record_count)
    has_step_size = any(isinstance(block.kernel, StepSizeTuning) for block in blocks)
    final = Phase(adapter.replace(updates=None), (first_length,) * has_step_size, stops_early=False)
    if budget is None:
        growths = WINDOW_GROWTH ** np.arange(MAX_WINDOW_COUNT)
        lengths = [round(first_length * x / WINDOW_ROUNDING) * WINDOW_ROUNDING for x in growths]
        return [Phase(adapter, tuple(lengths)), final]
    end = budget - has_step_size * int(FINAL_BUDGET_SHARE * (budget - start))
    lengths = [min(first_length, max((end - start) // BUDGET_WINDOW_RATIO, MIN_WINDOW_LENGTH))]
    while sum(lengths) < end - start:
        lengths.append(int(WINDOW_GROWTH * lengths[-1]))
    return [
        Phase(adapter, tuple(lengths), end, merge_ratio=2, stops_early=False),
        Phase(final.adapter, final.window_lengths, budget, stops_early=False),
    ]


def _init_state(
    layout: KernelLayout,
    kernels: BlockKernels,
    density: ChainDensity,
    positions: Numbers,
    discrete: Values,
) -> tuple[BlockState, Numbers]:
    """Return the state before the first window, and whether each chain's log density is finite."""
    xp, kernel = get_namespace(positions), layout.assemble_kernel(kernels)
    rows = jax.tree.map(lambda x: xp.broadcast_to(x, (len(positions), *np.shape(x))), kernel)
    chains = map_rows(density, _build_initializer, (rows, positions, discrete))
    is_finite = xp.isfinite(chains.log_density) & xp.isfinite(positions).all(1)
    return WarmupState(density, chains, kernels), is_finite


def _build_sampling_kernel(layout: KernelLayout, kernels: BlockKernels) -> Kernel:
    kernel = layout.assemble_kernel(kernels)
    return _map_nodes(StepSizeTuning, lambda tuning: tuning.replace(gain=0.0), kernel)


def _build_initializer(
    parameterization: GradientFreeParameterization, arguments: DensityArguments
) -> Callable[[Any], ChainState]:
    log_density = parameterization.build_function(arguments)

    def init_state(row: tuple[Kernel, jax.Array, Values]) -> ChainState:
        kernel, position, discrete = row
        return kernel.init(
            log_density, parameterization.convert_position(position, discrete, arguments)
        )

    return init_state


def _describe_state(density: ChainDensity, kernel: Kernel) -> FlatTreeSpec:
    parameterization, program = density.parameterization, density.parameterization.program
    discrete = {name: np.zeros(program.variables[name].shape, int) for name in program.discrete}
    state = jax.eval_shape(
        lambda arguments, row: _build_initializer(parameterization, arguments)(row),
        density.arguments,
        (kernel, np.zeros(program.get_dimension()), discrete),
    )
    return FlatTreeSpec.from_tree(state)


def _map_nodes[T](node_type: type, function: Callable[[Any], Any], tree: T) -> T:
    """Apply `function` to each outermost node of `node_type` in `tree`."""
    return jax.tree.map(
        lambda node: function(node) if isinstance(node, node_type) else node,
        tree,
        is_leaf=lambda node: isinstance(node, node_type),
    )
