"""The method for many chains: vectorized HMC with cross-chain adaptation."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from jaxbayes._jaxpr.compilation import is_cpu_backend
from jaxbayes.adaptation.control_flow import select
from jaxbayes.adaptation.mass_matrix import MassMatrixAdapter, MassMatrixState
from jaxbayes.adaptation.schedule import Phase, build_doubling_lengths
from jaxbayes.adaptation.snaper import SNAPERAdapter
from jaxbayes.adaptation.statistics import compute_max_correlation
from jaxbayes.adaptation.step_size import StepSizeAdapter
from jaxbayes.adaptation.trajectory import QUARTER_PERIOD, compute_trajectory
from jaxbayes.arrays import Numbers
from jaxbayes.errors import InputError
from jaxbayes.kernels.integrators import GradientState
from jaxbayes.kernels.lockstep import LockStepHMC
from jaxbayes.mcmc.flat_tree import FlatTreeSpec
from jaxbayes.mcmc.hamiltonian import density as densities
from jaxbayes.mcmc.hamiltonian import initial_phase, phases
from jaxbayes.mcmc.hamiltonian.methods import INITIAL_KERNEL, GradientMethod
from jaxbayes.mcmc.hamiltonian.thinning import select_thinning
from jaxbayes.mcmc.loops import LoopSignature
from jaxbayes.mcmc.method import WarmupRequest, is_per_chain_init
from jaxbayes.mcmc.records import CrossChainKernel, Records
from jaxbayes.mcmc.warmup import (
    AdaptationResult,
    PhaseAdapter,
    Schedule,
    WarmupPlan,
    WarmupState,
    Window,
)
from jaxbayes.model import LogDensity
from jaxbayes.pytree import static
from jaxbayes.results.convergence import MANY_CHAINS, get_superchain_size

FIRST_WINDOW_LENGTH, MAX_WINDOW_LENGTH = 8, 256
"""With hundreds of chains, a window need only be long enough for each to decorrelate."""
MIN_NORMAL_WINDOW_LENGTH, MIN_WINDOW_LENGTH = 16, 32
"""The shortest window that may end the mass matrix phase, for a normal posterior and otherwise."""
MAX_MIXED_CORRELATION = 0.2
"""The chains have mixed if their positions before and after a window correlate less than this."""
MIN_POOLED_ROWS, POOLED_ROWS_PER_RANK = 1000, 20
"""A mass matrix update uses this many draws, from snapshots in the second half of a window."""
SINGLE_STEP_SIZE = 2.0
"""Once the posterior is found to be normal, one split step covers the longest trajectory."""
FINAL_RATE_OFFSET = 10.0
"""The final window starts at the learning rates that the others have after this many updates."""
MEASURED_LENGTH, MEASURED_CHAIN_COUNT, MIN_FINAL_LENGTH = 10, 128, 6
"""The last transitions run untuned, to estimate an autocorrelation to about ±0.03, provided that
enough remain to tune the step size before them."""
CACHE_SIZE, MIN_MATRIX_WIDTH = 2**17, 16
"""The numbers in one core's cache, and the width from which a matrix product is worth sharing."""


@dataclass(frozen=True, kw_only=True)
class LockStep(GradientMethod):
    """Vectorized SNAPER-HMC, where all chains take equally many steps: the default from 32 chains.

    A few chains find the typical set, and each is copied into a superchain. The step size and the
    trajectory length are then adapted across chains after every transition, and the centering and
    the mass matrix after every window.

    Args:
        target_accept: The harmonic mean of the acceptance rates that sets the step size. By default
            0.75. The step size is reduced further if warm-up diverges.
        metric: The form of the mass matrix: `"diagonal"`, `"low-rank"` or `"dense"`. By default it
            is selected by cost.
    """

    needs_many_chains = True

    def plan_warmup(self, request: WarmupRequest) -> WarmupPlan:
        target, chain_count, init, budget, *_ = request
        if chain_count < MANY_CHAINS:
            raise InputError(
                f"jb.LockStep() adapts across at least {MANY_CHAINS} chains, not {chain_count}. "
                f"Raise chains=, or omit method=."
            )
        # This kernel has no delayed rejection, so it would diverge in the neck of a centered
        # funnel.
        density, rank = densities.build_hamiltonian_density(
            target, self.metric, init is not None, rescales=False
        )
        density = density.replace(
            prefers_vmap=_has_large_matrix(target, density), max_lane_count=chain_count
        )
        copy_count = 1 if is_per_chain_init(init) else get_superchain_size(chain_count)
        leader_count = math.ceil(chain_count / copy_count)
        leader_kernel = initial_phase.configure_kernel(INITIAL_KERNEL, density)
        origin = density.parameterization.origin
        kernel = _build_first_kernel(MassMatrixAdapter(rank).init_state(len(origin)))
        state = GradientState(origin, origin.sum(), origin)
        specs = FlatTreeSpec.from_tree(kernel), FlatTreeSpec.from_tree(state)
        snaper = (
            SNAPERAdapter() if self.target_accept is None else SNAPERAdapter(self.target_accept)
        )
        return WarmupPlan(
            density,
            [
                initial_phase.build_signature(leader_kernel, density, rank, leader_count, False),
                LoopSignature.from_specs(density, chain_count, *specs),
            ],
            functools.partial(
                initial_phase.initialize_chains,
                request._replace(chain_count=leader_count),
                density,
                rank,
            ),
            [
                initial_phase.build_initial_phase(leader_kernel, None, budget),
                *build_cross_chain_phases(snaper, chain_count, copy_count, budget),
            ],
            _finalize,
        )


class CrossChainAdaptation(NamedTuple):
    """The adaptation state of many chains.

    Attributes:
        is_normal: Whether the posterior is nearly normal, in its tails too.
        window_length: The length of the last mass matrix window.
    """

    kernel: LockStepHMC
    mass_matrix: MassMatrixState
    is_normal: Numbers = False
    window_length: Numbers = FIRST_WINDOW_LENGTH
    transitions_per_draw: Numbers = 1


type CrossChainState = WarmupState[GradientState, CrossChainAdaptation]


class MassMatrixPhaseAdapter(PhaseAdapter[GradientState, CrossChainAdaptation]):
    """Updates the centering and the mass matrix, until the chains decorrelate within a window.

    Attributes:
        copy_count: The number of chains that start from each chain of the initial phase.
    """

    snaper: SNAPERAdapter
    chain_count: int = static()
    copy_count: int = static()

    def init_state(self, previous: initial_phase.InitialState) -> CrossChainState:
        leaders = np.arange(self.chain_count) // self.copy_count
        chains = GradientState(*(x[leaders] for x in previous.chains.inner))
        mass_matrix = previous.adaptation.mass_matrix
        adaptation = CrossChainAdaptation(_build_first_kernel(mass_matrix), mass_matrix)
        return _fit_kernel(WarmupState(previous.density, chains, adaptation, previous.probe_count))

    def get_record_shape(self, adaptation: CrossChainAdaptation, length: int) -> tuple[int, int]:
        row_count = max(MIN_POOLED_ROWS, POOLED_ROWS_PER_RANK * len(adaptation.mass_matrix.stretch))
        count = min(math.ceil(row_count / self.chain_count), length // 2)
        return count, length // (2 * count) if count > 1 else length

    def build_kernel(self, state: CrossChainState, window: Window) -> CrossChainKernel:
        return _attach_adapter(self.snaper, state.adaptation)

    def update_state(
        self, state: CrossChainState, window: Window, chains: GradientState, records: Records
    ) -> CrossChainState:
        assert records.adapted_kernel is not None
        correlation = compute_max_correlation(state.chains.position, chains.position)
        density, draws, centering_probes = densities.update_centering(state.density, records.draws)
        # A superchain counts as one chain, so that several modes still give the local shape.
        size = get_superchain_size(self.chain_count)
        positions, gradients = (
            x[: len(x) // size * size].reshape(-1, size * x.shape[1], x.shape[2])
            for x in (draws.position, draws.gradient)
        )
        mass_matrix, curvature_probes = densities.update_mass_matrix(
            density, state.adaptation.mass_matrix, positions, gradients
        )
        adaptation = state.adaptation._replace(
            kernel=records.adapted_kernel.kernel,
            mass_matrix=mass_matrix,
            window_length=window.length,
        )
        chains = GradientState(*(x[:, -1] for x in draws))
        probe_count = state.probe_count + centering_probes + curvature_probes
        state = _fit_kernel(WarmupState(density, chains, adaptation, probe_count))
        minimum = select(state.adaptation.is_normal, MIN_NORMAL_WINDOW_LENGTH, MIN_WINDOW_LENGTH)
        is_done = (correlation < MAX_MIXED_CORRELATION) & (window.length >= minimum)
        return state._replace(is_done=is_done)


class FinalPhaseAdapter(PhaseAdapter[GradientState, CrossChainAdaptation]):
    """Tunes the step size and the trajectory length to the final mass matrix."""

    snaper: SNAPERAdapter

    def get_window_length(self, adaptation: CrossChainAdaptation) -> int:
        if adaptation.is_normal:
            return FIRST_WINDOW_LENGTH
        return FIRST_WINDOW_LENGTH + int(adaptation.window_length) - MEASURED_LENGTH

    def get_record_shape(self, adaptation: CrossChainAdaptation, length: int) -> tuple[int, int]:
        return 1, length

    def build_kernel(self, state: CrossChainState, window: Window) -> CrossChainKernel:
        return _attach_adapter(self.snaper, state.adaptation, FINAL_RATE_OFFSET)

    def update_state(
        self, state: CrossChainState, window: Window, chains: GradientState, records: Records
    ) -> CrossChainState:
        assert records.adapted_kernel is not None
        adaptation = state.adaptation._replace(kernel=records.adapted_kernel.kernel)
        return state._replace(chains=chains, adaptation=adaptation)


class ThinningPhaseAdapter(PhaseAdapter[GradientState, CrossChainAdaptation]):
    """Selects the transitions for each draw. A normal posterior needs only one."""

    def get_window_length(self, adaptation: CrossChainAdaptation) -> int | None:
        return 0 if adaptation.is_normal else None

    def build_kernel(self, state: CrossChainState, window: Window) -> LockStepHMC:
        return state.adaptation.kernel

    def update_state(
        self, state: CrossChainState, window: Window, chains: GradientState, records: Records
    ) -> CrossChainState:
        subset = slice(None, None, len(chains.position) // MEASURED_CHAIN_COUNT + 1)
        thinning = select_thinning(
            state.density,
            state.adaptation.mass_matrix,
            records.draws.position[subset],
            records.info["n_steps"][subset],
            window.start + window.length,
        )
        adaptation = state.adaptation._replace(transitions_per_draw=thinning)
        return state._replace(chains=chains, adaptation=adaptation)


def build_cross_chain_phases(
    snaper: SNAPERAdapter, chain_count: int, copy_count: int, budget: int | None
) -> Schedule:
    """Return the phases that follow the initial one."""
    total, max_length = (math.inf, MAX_WINDOW_LENGTH) if budget is None else (budget, budget)
    # An accelerator gains more from further chains than from further transitions for each draw.
    has_room = (1 - phases.BUDGET_SHARE) * total >= MEASURED_LENGTH + MIN_FINAL_LENGTH
    is_measured = has_room and is_cpu_backend()
    return [
        Phase(
            MassMatrixPhaseAdapter(snaper, chain_count, copy_count),
            build_doubling_lengths(FIRST_WINDOW_LENGTH, max_length),
            end=phases.BUDGET_SHARE * total,
            min_length=FIRST_WINDOW_LENGTH,
            merge_ratio=3,  # A window is followed by one of twice its length.
            stops_early=budget is None,
        ),
        Phase(
            FinalPhaseAdapter(snaper),
            (FIRST_WINDOW_LENGTH,),
            end=total - is_measured * MEASURED_LENGTH,
            stops_early=False,
        ),
        Phase(ThinningPhaseAdapter(), (MEASURED_LENGTH,) * is_measured, total, stops_early=False),
    ]


def _build_first_kernel(mass_matrix: MassMatrixState) -> LockStepHMC:
    dimension = len(mass_matrix.scale)
    return LockStepHMC(
        StepSizeAdapter().init_state().step_size,
        INITIAL_KERNEL.length,
        mass_matrix.metric,
        centre=mass_matrix.center,
        direction=np.full(dimension, dimension**-0.5),
    )


def _attach_adapter(
    snaper: SNAPERAdapter, adaptation: CrossChainAdaptation, transition_count: float = 0.0
) -> CrossChainKernel:
    snaper = snaper.replace(max_length=select(adaptation.is_normal, QUARTER_PERIOD, np.inf))
    return CrossChainKernel(adaptation.kernel, snaper, snaper.init_state(transition_count))


def _fit_kernel(state: CrossChainState) -> CrossChainState:
    """Set the kernel's mass matrix, jitter and integrator. Heavy tails need the plain leapfrog."""
    kernel, mass_matrix, was_normal, *_ = state.adaptation
    tails, probe_count = densities.classify_tails(
        state.density, mass_matrix, state.chains.position[0]
    )
    trajectory = compute_trajectory(mass_matrix, tails.is_normal, np.inf)
    step_size, length = select(
        tails.is_normal > was_normal,
        (SINGLE_STEP_SIZE, trajectory.length),
        (kernel.step_size, kernel.length),
    )
    kernel = kernel.replace(
        step_size=step_size,
        length=length,
        metric=mass_matrix.metric,
        centre=mass_matrix.center,
        jitter=trajectory.jitter,
        stiffness=trajectory.stiffness * ~tails.is_heavy,
    )
    return state._replace(
        adaptation=state.adaptation._replace(kernel=kernel, is_normal=tails.is_normal),
        probe_count=state.probe_count + probe_count,
    )


def _finalize(state: CrossChainState) -> AdaptationResult:
    kernel, mass_matrix = jax.device_get(state.adaptation.kernel), state.adaptation.mass_matrix
    name = f"lock-step HMC of length {kernel.length:.2g}"
    thinning = int(state.adaptation.transitions_per_draw)
    return AdaptationResult(
        kernel, densities.describe_sampler(name, mass_matrix, thinning), thinning
    )


def _has_large_matrix(target: LogDensity, density: densities.HamiltonianDensity) -> bool:
    """Return whether each gradient reads a matrix that exceeds the cache."""
    return any(
        x.ndim == 2
        and min(x.shape) >= MIN_MATRIX_WIDTH
        and CACHE_SIZE < x.size < density.parameterization.cost
        for x in jax.tree.leaves(target.arguments)
    )
