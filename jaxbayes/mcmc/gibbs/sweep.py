"""The warm-up of a planned sweep."""

from collections.abc import Sequence
from typing import Any

from jaxbayes import kernels
from jaxbayes.adaptation.schedule import Phase
from jaxbayes.conjugacy.proof import is_unbounded
from jaxbayes.errors import format_names
from jaxbayes.kernels.base import ChainState
from jaxbayes.kernels.gibbs import Block, SweepState
from jaxbayes.mcmc.adaptive_kernels import AdaptiveKernel
from jaxbayes.mcmc.block_warmup import (
    BlockAdapter,
    BlockKernels,
    KernelLayout,
    plan_block_warmup,
)
from jaxbayes.mcmc.density import ChainDensity
from jaxbayes.mcmc.gibbs.blocks import FreezableBlock
from jaxbayes.mcmc.gibbs.plan import Plan
from jaxbayes.mcmc.method import WarmupRequest
from jaxbayes.mcmc.parameterizations import build_constrained_density, get_graph
from jaxbayes.mcmc.warmup import WarmupPlan
from jaxbayes.model import LogDensity
from jaxbayes.pytree import static

FROZEN_SWEEP_COUNT, FROZEN_BUDGET_SHARE = 40, 0.2
"""The sweeps in which the scales of a hierarchy are frozen, so that its means reach the data.
Otherwise one variance grows to explain their distance, another collapses, and the chain can need
thousands of sweeps to recover."""


class SweepLayout(KernelLayout):
    """The blocks of a sweep. The entry for a block without a kernel is `None`.

    Attributes:
        scale_indices: The blocks that `is_frozen` applies to.
    """

    blocks: tuple[Block, ...]
    scale_indices: frozenset[int] = static()
    is_frozen: bool = False

    def assemble_kernel(self, block_kernels: BlockKernels) -> kernels.Gibbs:
        blocks = []
        for index, (block, kernel) in enumerate(zip(self.blocks, block_kernels, strict=True)):
            block = block if kernel is None else block.replace(kernel=kernel)
            blocks.append(
                FreezableBlock(block, self.is_frozen) if index in self.scale_indices else block
            )
        return kernels.Gibbs(tuple(blocks))

    def split_states(self, states: SweepState) -> Sequence[ChainState | None]:
        return states.block_states


def plan_sweep_warmup(request: WarmupRequest, plan: Plan) -> WarmupPlan:
    """Plan the adaptation of every block, and the checks of the updates that a user gave."""
    layout = SweepLayout(
        tuple(step.block for step in plan), _find_scale_steps(request.target, plan)
    )
    no_kernel: Any = None
    blocks = [step.adaptive_kernel or AdaptiveKernel(step.update, no_kernel) for step in plan]
    frozen_count = FROZEN_SWEEP_COUNT * bool(layout.scale_indices)
    if request.budget is not None:
        frozen_count = min(frozen_count, int(FROZEN_BUDGET_SHARE * request.budget))
    frozen_phase = Phase(BlockAdapter(layout.replace(is_frozen=True)), (frozen_count,))

    def validate(density: ChainDensity, chains: SweepState) -> None:
        for step in plan:
            if step.validate:
                step.validate(density, chains.position)

    first_steps = {name: step for step in plan.steps[::-1] for name in step.variables}
    updates = "; ".join(
        f"{format_names(step.variables)}: {step.update}"
        for step in plan
        if step is first_steps[step.variables[0]]
    )
    density, description = build_constrained_density(request.target), f"Gibbs ({updates})"
    return plan_block_warmup(
        request, density, blocks, description, layout, [frozen_phase], validate
    )


def _find_scale_steps(target: LogDensity, plan: Plan) -> frozenset[int]:
    """Return the indices of the steps for bounded reals, if there are several levels of means."""
    graph, variables = get_graph(target), target.program.variables
    is_mean = [all(is_unbounded(graph, name) for name in step.variables) for step in plan]
    if sum(is_mean) < 2:
        return frozenset()
    return frozenset(
        index
        for index, step in enumerate(plan)
        if not (is_mean[index] or variables[step.variables[0]].is_discrete)
    )
