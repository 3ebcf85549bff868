"""The warm-up phases of a few chains after the initial one: mass matrix, then step size."""

import math
from typing import Literal, NamedTuple

import numpy as np

from jaxbayes.adaptation.control_flow import cond, select
from jaxbayes.adaptation.mass_matrix import MassMatrixState
from jaxbayes.adaptation.schedule import Phase, build_doubling_lengths
from jaxbayes.adaptation.step_size import MAX_REDUCTION_COUNT, StepSizeAdapter, StepSizeState
from jaxbayes.adaptation.trajectory import (
    TrajectoryLengthAdapter,
    TrajectoryState,
    compute_trajectory,
)
from jaxbayes.arrays import Numbers, get_namespace
from jaxbayes.kernels.hmc import HMC
from jaxbayes.kernels.nuts import NUTS
from jaxbayes.kernels.step_size import StepSizeTuning, TuningState
from jaxbayes.mcmc.hamiltonian import density as densities
from jaxbayes.mcmc.hamiltonian import initial_phase
from jaxbayes.mcmc.hamiltonian.initial_phase import ChainStates, InitialState
from jaxbayes.mcmc.hamiltonian.thinning import select_thinning
from jaxbayes.mcmc.records import Records
from jaxbayes.mcmc.warmup import PhaseAdapter, Schedule, WarmupState, Window
from jaxbayes.pytree import Pytree, static

BASE_WINDOW_LENGTH, BASE_CHAIN_COUNT = 25, 4
"""Stan's first slow window. Fewer chains get longer windows, so as to pool as many draws."""
STEADY_WINDOW_MULTIPLE = 4
"""Shorter windows use exploratory trajectories, and end the phase only for a normal posterior.
Cheap models skip them, since an update on the host costs more than their transitions."""
MIN_WINDOW_LENGTH, MAX_WINDOW_LENGTH = 10, 400
"""Bounds on the mass matrix windows. Stan's default warm-up has a longest window of 500."""
BUDGET_SHARE = 0.8
"""The mass matrix phase ends at this share of a fixed warm-up."""
MASS_MATRIX_GAIN, FINAL_GAIN = 10.0, 5.0
"""Dual averaging gains. Smaller ones reduce the bias of a step size that fluctuates."""
MAX_CONVERGED_SPEEDUP = 1.5
"""The mass matrix has converged if an update shrinks `max_whitened_sd` by less than this."""
MAX_EXACT_STEP_COUNT = 4
"""If the split integrator needs fewer steps for a draw, a better mass matrix can gain little."""
FINAL_WINDOW_MULTIPLE = 3
"""The final window is this many base windows, so that it can detect divergences and slow mixing."""
MAX_HMC_REDUCTION_COUNT = 1
"""If divergences persist after this many step size reductions, the default turns to NUTS."""
HEAVY_TAIL_JITTER = 0.95
"""For heavy tails, HMC's integration time is nearly uniform up to two periods."""
MIN_MEASURED_TRANSITIONS = 50
"""A shorter warm-up has too few draws to estimate an autocorrelation."""


class HamiltonianOptions(Pytree):
    """What distinguishes the methods for a few chains.

    Attributes:
        kernel: The first kernel.
        target_accept: The user's target acceptance rate, if any.
        heavy_tail_kernel: What replaces adaptive HMC if the tails are heavy. With `None`, the
            trajectories of `kernel` are not adapted.
        selects_thinning: Whether a draw may take several transitions.
    """

    kernel: HMC | NUTS
    target_accept: float | None = None
    heavy_tail_kernel: Literal["nuts", "hmc"] | None = static(default=None)
    selects_thinning: bool = static(default=False)

    def update_trajectory(
        self, adapter: TrajectoryLengthAdapter, state: TrajectoryState, mass_matrix: MassMatrixState
    ) -> TrajectoryState:
        return adapter.update_state(state, mass_matrix) if self.heavy_tail_kernel else state


class HamiltonianAdaptation(NamedTuple):
    """The adaptation state that all chains share.

    Attributes:
        needs_nuts: Whether the tails are heavy, or divergences persist.
    """

    step_size: StepSizeState
    mass_matrix: MassMatrixState
    trajectory: TrajectoryState
    needs_nuts: Numbers = False
    transitions_per_draw: Numbers = 1


type HamiltonianState = WarmupState[ChainStates, HamiltonianAdaptation]


class MassMatrixPhaseAdapter(PhaseAdapter[ChainStates, HamiltonianAdaptation]):
    """Updates the centering, the mass matrix and the trajectories after each doubling window."""

    options: HamiltonianOptions
    steady_length: int

    def init_state(self, previous: InitialState) -> HamiltonianState:
        mass_matrix = previous.adaptation.mass_matrix
        step_sizes = previous.adaptation.get_initial_step_sizes()
        step_size = StepSizeAdapter().init_state(get_namespace(step_sizes).median(step_sizes))
        adapter = TrajectoryLengthAdapter(is_exploratory=True)
        trajectory = self.options.update_trajectory(adapter, adapter.init_state(), mass_matrix)
        adaptation = HamiltonianAdaptation(step_size, mass_matrix, trajectory)
        return WarmupState(previous.density, previous.chains, adaptation, previous.probe_count)

    def build_kernel(self, state: HamiltonianState, window: Window) -> StepSizeTuning:
        return _build_window_kernel(self.options, state, window, MASS_MATRIX_GAIN)

    def update_state(
        self, state: HamiltonianState, window: Window, chains: ChainStates, records: Records
    ) -> HamiltonianState:
        old = state.adaptation
        density, draws, centering_probes = densities.update_centering(
            state.density, records.draws.inner
        )
        mass_matrix, curvature_probes = densities.update_mass_matrix(
            density, old.mass_matrix, draws.position, draws.gradient
        )
        speedup = old.mass_matrix.max_whitened_sd / mass_matrix.max_whitened_sd
        is_changing = speedup > MAX_CONVERGED_SPEEDUP
        adapter = TrajectoryLengthAdapter(is_changing | (2 * window.length < self.steady_length))
        trajectory = self.options.update_trajectory(adapter, old.trajectory, mass_matrix)
        is_steady = (window.length >= self.steady_length) & ~is_changing
        is_exact = old.trajectory.is_exact & mass_matrix.is_nearly_normal
        is_exact &= records.info["n_steps"].mean() < MAX_EXACT_STEP_COUNT
        step_size = StepSizeAdapter().update_state(old.step_size, records.info["step_size"])
        return WarmupState(
            density,
            initial_phase.get_last_states(draws),
            HamiltonianAdaptation(step_size, mass_matrix, trajectory),
            state.probe_count + centering_probes + curvature_probes,
            is_done=is_steady | is_exact,
        )


class FinalPhaseAdapter(PhaseAdapter[ChainStates, HamiltonianAdaptation]):
    """Selects the kernel from the tails, and tunes its step size until it stops diverging."""

    options: HamiltonianOptions
    base_length: int = static()

    def init_state(self, previous: HamiltonianState) -> HamiltonianState:
        return self._select_trajectory(previous)

    def get_window_length(self, adaptation: HamiltonianAdaptation) -> int | None:
        return self.base_length if np.all(adaptation.trajectory.is_exact) else None

    def build_kernel(self, state: HamiltonianState, window: Window) -> StepSizeTuning:
        return _build_window_kernel(self.options, state, window, FINAL_GAIN)

    def update_state(
        self, state: HamiltonianState, window: Window, chains: ChainStates, records: Records
    ) -> HamiltonianState:
        adapter, old = StepSizeAdapter(), state.adaptation.step_size
        step_size = adapter.update_state(old, records.info["step_size"])
        step_size = adapter.raise_target_on_divergence(step_size, records.info)
        is_done, end = (
            step_size.reduction_count == old.reduction_count,
            window.start + window.length,
        )
        state = state._replace(
            chains=TuningState.from_inner(chains.inner),
            adaptation=state.adaptation._replace(step_size=step_size),
            is_done=is_done,
        )
        state = cond(is_done, lambda: state, lambda: self._select_trajectory(state))
        if not self.options.selects_thinning:
            return state
        mass_matrix, positions = state.adaptation.mass_matrix, records.draws.position
        thinning = cond(
            (is_done | window.is_last) & (end >= MIN_MEASURED_TRANSITIONS),
            lambda: select_thinning(
                state.density, mass_matrix, positions, records.info["n_steps"], end
            ),
            lambda: 1,
        )
        return state._replace(adaptation=state.adaptation._replace(transitions_per_draw=thinning))

    def _select_trajectory(self, state: HamiltonianState) -> HamiltonianState:
        if not self.options.heavy_tail_kernel:
            return state
        adaptation, position = state.adaptation, state.chains.position[0]
        mass_matrix = adaptation.mass_matrix
        tails, probe_count = densities.classify_tails(state.density, mass_matrix, position)
        is_difficult = tails.is_heavy
        if self.options.heavy_tail_kernel == "nuts":
            is_difficult |= adaptation.step_size.reduction_count > MAX_HMC_REDUCTION_COUNT
        period = 2 * math.pi * mass_matrix.max_whitened_sd
        trajectory = select(
            is_difficult,
            TrajectoryState(period, HEAVY_TAIL_JITTER, 0.0),
            compute_trajectory(mass_matrix, tails.is_normal),
        )
        return state._replace(
            adaptation=adaptation._replace(trajectory=trajectory, needs_nuts=is_difficult),
            probe_count=state.probe_count + probe_count,
        )


def build_schedule(
    options: HamiltonianOptions, chain_count: int, skips_short_windows: bool, budget: int | None
) -> Schedule:
    """Return the three phases. With a `budget`, they take exactly that many transitions."""
    base_length = BASE_WINDOW_LENGTH * max(BASE_CHAIN_COUNT // chain_count, 1)
    steady_length = STEADY_WINDOW_MULTIPLE * base_length
    total, max_length = (math.inf, MAX_WINDOW_LENGTH) if budget is None else (budget, budget)
    return [
        initial_phase.build_initial_phase(options.kernel, options.target_accept, budget),
        Phase(
            MassMatrixPhaseAdapter(options, steady_length),
            build_doubling_lengths(
                steady_length if skips_short_windows else base_length, max_length
            ),
            end=BUDGET_SHARE * total,
            min_length=MIN_WINDOW_LENGTH,
            merge_ratio=3,  # A window is followed by one of twice its length.
            stops_early=budget is None,
        ),
        Phase(
            FinalPhaseAdapter(options, base_length),
            (FINAL_WINDOW_MULTIPLE * base_length,) * (MAX_REDUCTION_COUNT + 1),
            end=total,
            merge_ratio=2,
            stops_early=budget is None,
        ),
    ]


def build_kernel(
    options: HamiltonianOptions, adaptation: HamiltonianAdaptation, adapter: StepSizeAdapter
) -> StepSizeTuning:
    """Return the kernel for the current adaptation state."""
    kernel, (length, jitter, stiffness) = options.kernel, adaptation.trajectory
    if options.heavy_tail_kernel:
        kernel = kernel.replace(length=length, jitter=jitter, stiffness=stiffness)
    if options.heavy_tail_kernel == "nuts":
        kernel = select(adaptation.needs_nuts, NUTS(1.0), kernel)
    kernel = initial_phase.set_mass_matrix(kernel, adaptation.mass_matrix)
    return adapter.wrap_kernel(adaptation.step_size, kernel)


def _build_window_kernel(
    options: HamiltonianOptions, state: HamiltonianState, window: Window, gain: float
) -> StepSizeTuning:
    target = initial_phase.select_target_accept(options.target_accept, window)
    return build_kernel(options, state.adaptation, StepSizeAdapter(target, gain))
