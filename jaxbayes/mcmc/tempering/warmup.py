"""The warm-up of parallel tempering: the ladder, the step sizes and the mixture reference."""

import functools
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes._jaxpr.compilation import is_cpu_backend
from jaxbayes.adaptation import reference_mixture
from jaxbayes.adaptation.ladder import Ladder, build_initial_ladder, match_replicas, update_ladder
from jaxbayes.adaptation.schedule import Phase
from jaxbayes.kernels.base import Kernel
from jaxbayes.kernels.student_mixture import StudentMixture
from jaxbayes.kernels.tempering import (
    LOG_RATIOS,
    ParallelTempering,
    Replica,
    ReplicaHMC,
    TemperingState,
)
from jaxbayes.mcmc.flat_tree import FlatTreeSpec
from jaxbayes.mcmc.loops import LoopSignature
from jaxbayes.mcmc.method import TemperingOptions, WarmupRequest
from jaxbayes.mcmc.parameterizations import find_unsampleable_priors
from jaxbayes.mcmc.records import Records
from jaxbayes.mcmc.tempering.density import build_tempered_density
from jaxbayes.mcmc.tempering.references import build_initial_mixture, build_wide_reference
from jaxbayes.mcmc.warmup import AdaptationResult, PhaseAdapter, WarmupPlan, WarmupState, Window
from jaxbayes.pytree import static
from jaxbayes.results.convergence import MANY_CHAINS
from jaxbayes.results.diagnostics import compute_ess

WINDOW_LENGTHS: tuple[int, ...] = (16, 32, 32, 64, 128, 128, 128, 128)
MANY_CHAIN_WINDOW_LENGTHS: tuple[int, ...] = (8, 16, 16, 32, 32, 32, 32, 32)
"""The first window only measures the wide reference, and the last only tunes the step sizes."""
MIN_WINDOW_COUNT, MAX_CONVERGED_BARRIER = 4, 0.25
"""After this many windows, a mixture with this barrier is kept: most of its draws are accepted."""
CONVERGED_FINAL_LENGTH = 32
"""The draws are then nearly independent, so the last window need not measure them."""
MIN_REPLICA_COUNT, MAX_REPLICA_COUNT, INITIAL_REPLICA_COUNT = 4, 48, 12
"""A default ladder adapts its length within these bounds. The longest serves a barrier of 20."""
ACCELERATOR_REPLICA_COUNT = 24
"""An accelerator computes idle replicas too, so its ladder has a fixed length."""
SPARE_COMPONENT_COUNT, MIN_COMPONENT_CAPACITY = 3, 8
"""The components that the warm-up may add, and the smallest compiled size of a mixture."""
GAIN, FINAL_GAIN = 0.5, 0.1
"""The first changes a step size tenfold in ten transitions; the second leaves little noise."""
MIN_STEP_SIZE, MAX_STEP_SIZE = 1e-12, 1e12
"""Bounds that keep a step size finite where the acceptance rate does not depend on it."""
MAX_RECORD_COUNT, MIN_RECORDS_PER_CHAIN = 1024, 8
"""The pooled draws of a window. Every one holds all replicas, and is an input of EM."""
MAX_THINNING, TARGET_AUTOCORRELATION_TIME = 16, 2.5
"""A draw takes enough transitions for this integrated autocorrelation time, in draws."""
MAX_MEASURED_COORDINATES = 16
"""The number of evenly spaced coordinates whose autocorrelation selects the thinning."""
QUARTILE_DISTANCE = 1.349
"""The interquartile range of a standard normal."""


class TemperingAdaptation(NamedTuple):
    """What all chains share.

    Attributes:
        mixture: The components that are in use.
        prior_scales: The robust standard deviations of the first leg's reference.
        barriers: The estimated communication barrier of each leg.
    """

    ladder: Ladder
    step_sizes: np.ndarray
    mixture: StudentMixture
    prior_scales: np.ndarray
    barriers: tuple[float, ...] = (0.0, 0.0)
    transitions_per_draw: int = 1


type TemperingWarmupState = WarmupState[TemperingState, TemperingAdaptation]


class LadderLimits(NamedTuple):
    """The sizes of a run.

    Attributes:
        capacity: The compiled number of replicas.
        step_count: The leapfrog steps of a move.
        max_move_count: The moves of replicas that each draw may take, over all its transitions.
    """

    min_count: int
    max_count: int
    capacity: int
    step_count: int
    max_move_count: float


class TemperingAdapter(PhaseAdapter[TemperingState, TemperingAdaptation]):
    """Updates the ladder, the step sizes and the mixture after each window, on the host.

    Attributes:
        component_capacity: The compiled number of components of the mixture.
        is_final: Whether it tunes only the step sizes, and selects the thinning.
        is_shortened: Whether a converged mixture shortens the window.
    """

    allows_thinning = True

    kernel: Kernel
    wide_reference: StudentMixture | None
    limits: LadderLimits = static()
    component_capacity: int = static()
    chain_count: int = static()
    is_final: bool = static(default=False)
    is_shortened: bool = static(default=False)

    def get_window_length(self, adaptation: TemperingAdaptation) -> int | None:
        is_converged = adaptation.barriers[1] < MAX_CONVERGED_BARRIER
        return CONVERGED_FINAL_LENGTH if self.is_shortened and is_converged else None

    def get_record_shape(self, adaptation: TemperingAdaptation, length: int) -> tuple[int, int]:
        count = max(MAX_RECORD_COUNT // self.chain_count, MIN_RECORDS_PER_CHAIN)
        thin = math.ceil(length / count)
        return length // thin, thin

    def build_kernel(self, state: TemperingWarmupState, window: Window) -> ParallelTempering:
        return self.assemble_kernel(state.adaptation, FINAL_GAIN if self.is_final else GAIN)

    def assemble_kernel(self, adaptation: TemperingAdaptation, gain: float) -> ParallelTempering:
        mixture, prior_precisions = reference_mixture.pad_mixture(
            adaptation.mixture, self.component_capacity, adaptation.prior_scales
        )
        (beta, posterior_index), count = adaptation.ladder, len(adaptation.step_sizes)
        rows = _pad_rows(np.arange(count), self.limits.capacity)
        return ParallelTempering(
            self.kernel,
            beta[rows],
            posterior_index,
            count,
            self.wide_reference,
            mixture,
            prior_precisions,
            adaptation.step_sizes[rows],
            gain,
        )

    def update_state(
        self, state: TemperingWarmupState, window: Window, chains: TemperingState, records: Records
    ) -> TemperingWarmupState:
        old, draws, count = state.adaptation, records.draws, len(state.adaptation.step_sizes)
        rates = (chains.rejection_sums.sum(0) / np.maximum(chains.swap_counts.sum(0), 1))[
            : count - 1
        ]
        step_sizes = old.step_sizes * np.exp(chains.log_step_offsets.mean(0)[:count])
        new = old._replace(
            step_sizes=np.clip(step_sizes, MIN_STEP_SIZE, MAX_STEP_SIZE),
            barriers=tuple(float(leg.sum()) for leg in old.ladder.split_legs(rates)),
        )
        if self.is_final:
            new = new._replace(transitions_per_draw=self._select_thinning(draws, window, count))
        elif window.number == 0:
            new = new._replace(
                ladder=build_initial_ladder(count, np.asarray(records.info[LOG_RATIOS])[..., 0]),
                step_sizes=old.step_sizes,
                prior_scales=_estimate_reference_scales(draws, old),
            )
        else:
            new = new._replace(
                ladder=update_ladder(old.ladder, rates, *self.limits[:2]),
                mixture=reference_mixture.update_mixture(
                    old.mixture,
                    draws.position.continuous,
                    draws.log_density,
                    self.component_capacity,
                ),
            )
        rows = match_replicas(old.ladder, new.ladder)
        replicas = Replica(*(x[:, _pad_rows(rows, self.limits.capacity)] for x in chains.replicas))
        return WarmupState(
            state.density,
            _build_states(chains.position, chains.log_density, replicas),
            new._replace(step_sizes=new.step_sizes[rows]),
            is_done=window.number + 1 >= MIN_WINDOW_COUNT
            and new.barriers[1] < MAX_CONVERGED_BARRIER,
        )

    def _select_thinning(self, draws: TemperingState, window: Window, replica_count: int) -> int:
        x = np.concatenate(draws.position, axis=2)
        series = [
            draws.log_density,
            *np.moveaxis(x, 2, 0)[:: math.ceil(x.shape[2] / MAX_MEASURED_COORDINATES)],
        ]
        if x.shape[1] < MIN_RECORDS_PER_CHAIN:
            return 1
        time = np.nan_to_num(len(x) * int(window.length) / min(map(compute_ess, series)))
        limit = min(MAX_THINNING, self.limits.max_move_count / (replica_count - 2))
        return max(int(min(math.ceil(time / TARGET_AUTOCORRELATION_TIME), limit)), 1)


def plan_tempering(request: WarmupRequest, options: TemperingOptions, pilot: Replica) -> WarmupPlan:
    """Plan a ladder for each chain, given untempered draws of shape (chain, draw)."""
    target, chain_count, dimension = request.target, request.chain_count, request.target.dimension
    density = build_tempered_density(target)
    lengths: tuple[int, ...] = (
        MANY_CHAIN_WINDOW_LENGTHS if chain_count >= MANY_CHAINS else WINDOW_LENGTHS
    )
    if request.budget is not None:
        ends = np.cumsum([0, *lengths]) * request.budget // sum(lengths)
        lengths = tuple(int(length) for length in np.diff(ends) if length)
    limits = _select_limits(request, options, sum(lengths))
    count = int(np.clip(INITIAL_REPLICA_COUNT, limits.min_count, limits.max_count))
    mixture = build_initial_mixture(target, request.get_search(), pilot.continuous)
    wide_reference = build_wide_reference(target, mixture)
    capacity = 2 ** math.ceil(math.log2(len(mixture.centers) + SPARE_COMPONENT_COUNT))
    adapter = TemperingAdapter(
        options.kernel
        or ReplicaHMC(1.0, float(limits.step_count), jitter=0.0, skips_density=False),
        wide_reference if find_unsampleable_priors(target) else None,
        limits,
        max(capacity, MIN_COMPONENT_CAPACITY),
        chain_count,
    )
    adaptation = TemperingAdaptation(
        build_initial_ladder(count),
        np.full(count, max(dimension, 1) ** -0.25),  # HMC's scaling (Beskos et al. 2013).
        mixture,
        np.asarray(wide_reference.factors)[0],
    )
    position = Replica(*(x[:, -1] for x in pilot))
    replicas = Replica(*(np.repeat(x[:, None], limits.capacity, axis=1) for x in position))
    chains = _build_states(position, np.zeros(chain_count), replicas)
    specs = (
        FlatTreeSpec.from_tree(adapter.assemble_kernel(adaptation, 0.0)),
        FlatTreeSpec.from_tree(chains, 1),
    )
    is_adaptive = request.budget is None
    return WarmupPlan(
        density,
        [LoopSignature.from_specs(density, chain_count, *specs)],
        lambda: WarmupState(density, chains, adaptation),
        [
            Phase(adapter, lengths[:-1], stops_early=is_adaptive),
            Phase(adapter.replace(is_final=True, is_shortened=is_adaptive), lengths[-1:]),
        ],
        functools.partial(_finalize, adapter),
    )


def _select_limits(
    request: WarmupRequest, options: TemperingOptions, warmup_count: int
) -> LadderLimits:
    """Return the sizes that the gradients allow. A move takes one more than its leapfrog steps."""
    available = options.max_gradient_count / request.chain_count
    per_transition = available / (warmup_count + options.transition_count)
    step_count = math.ceil(2 * max(request.target.dimension, 1) ** 0.25)
    step_count = int(np.clip(per_transition / (MIN_REPLICA_COUNT - 2) - 1, 1, step_count))
    capacity = MAX_REPLICA_COUNT if is_cpu_backend() else ACCELERATOR_REPLICA_COUNT
    min_count = MIN_REPLICA_COUNT
    max_count = int(np.clip(per_transition / (step_count + 1) + 2, min_count, capacity))
    if options.replica_count or not is_cpu_backend():
        min_count = max_count = capacity = options.replica_count or max_count
    remaining = available / (step_count + 1) - warmup_count * (max_count - 2)
    return LadderLimits(
        min_count, max_count, capacity, step_count, remaining / options.transition_count
    )


def _pad_rows(rows: np.ndarray, capacity: int) -> np.ndarray:
    """Idle replicas repeat the last one."""
    return rows[np.minimum(np.arange(capacity), len(rows) - 1)]


def _build_states(position: Replica, log_densities: Any, replicas: Replica) -> TemperingState:
    """Return the states of all chains, with their statistics reset."""
    zeros = np.zeros(np.shape(replicas.continuous)[:2])
    return TemperingState(
        position, log_densities, replicas, zeros > 0, zeros, zeros[:, 1:], zeros[:, 1:]
    )


def _estimate_reference_scales(
    draws: TemperingState, adaptation: TemperingAdaptation
) -> np.ndarray:
    """The first replica holds draws from the wide reference. Its tails may be heavy."""
    quartiles = np.quantile(draws.replicas.continuous[:, :, 0], [0.25, 0.75], axis=(0, 1))
    scales = np.diff(quartiles, axis=0)[0] / QUARTILE_DISTANCE
    return np.where(scales > 0, scales, adaptation.prior_scales)


def _finalize(adapter: TemperingAdapter, state: TemperingWarmupState) -> AdaptationResult:
    adaptation: TemperingAdaptation = jax.device_get(state.adaptation)
    thinning, (first, second) = adaptation.transitions_per_draw, adaptation.barriers
    description = (
        f"parallel tempering, {len(adaptation.step_sizes)} replicas, barriers {first:.1f} from the "
        f"{'prior' if adapter.wide_reference is None else 'wide reference'} and {second:.1f} from "
        f"a mixture of {len(adaptation.mixture.centers)}"
    )
    description += f", {thinning} transitions a draw" * (thinning > 1)
    return AdaptationResult(adapter.assemble_kernel(adaptation, 0.0), description, thinning)
