"""The initial phase (Stan's initial buffer): from dispersed positions to the typical set.

Far from the typical set, each chain needs its own mass matrix and step size, and long trajectories
are wasted. Chains never copy each other's positions, so R-hat keeps its meaning.
"""

import math
from typing import NamedTuple

import jax
import numpy as np

from jaxbayes.adaptation import fisher
from jaxbayes.adaptation.control_flow import cond, select, vmap
from jaxbayes.adaptation.mass_matrix import MassMatrixAdapter, MassMatrixState
from jaxbayes.adaptation.schedule import Phase
from jaxbayes.adaptation.step_size import StepSizeAdapter, compute_mean_step_sizes
from jaxbayes.arrays import Numbers, get_max_float, get_namespace
from jaxbayes.kernels.hmc import HMC
from jaxbayes.kernels.integrators import GradientState
from jaxbayes.kernels.metrics import DiagonalMetric, Metric
from jaxbayes.kernels.nuts import NUTS
from jaxbayes.kernels.step_size import TuningState
from jaxbayes.mcmc.flat_tree import FlatTreeSpec
from jaxbayes.mcmc.hamiltonian import density as densities
from jaxbayes.mcmc.hamiltonian.density import HamiltonianDensity
from jaxbayes.mcmc.initialization import find_initial_positions, select_initial_region
from jaxbayes.mcmc.loops import LoopSignature
from jaxbayes.mcmc.method import WarmupRequest
from jaxbayes.mcmc.records import PerChainKernel, Records
from jaxbayes.mcmc.warmup import PhaseAdapter, WarmupState, Window

WINDOW_LENGTHS = tuple(range(10, 70, 2))
"""Short windows, since the local scale changes quickly as a chain approaches the typical set."""
MIN_WINDOW_LENGTH = 6
"""The last two thirds of a shorter window are too few draws for a variance."""
BUDGET_SHARE = 0.4
"""The most of a fixed warm-up that this phase may use."""
GAIN = 20.0
"""Hoffman and Gelman's 1/γ, which changes a step size by orders of magnitude in ten transitions."""
EARLY_TRANSITION_COUNT, EARLY_TARGET_ACCEPT = 50, 0.8
"""The first transitions use Stan's default target, since their bias does not matter."""
TARGET_ACCEPT = 0.9
"""Later ones use shorter steps, which are rejected less often in the tails."""
FIRST_DEPTH, MAX_DEPTH = 3, 10
"""A trajectory has at most 2^depth steps. The depth rises by one in every second window."""
MAX_STABLE_STEP_SIZE = 2.0
"""The leapfrog's stability limit on a standard normal. Beyond it, the scales are far too small."""
UNDERSCALED_STEP_COUNT, UNDERSCALED_LENGTH = 4, 1e3
"""A chain with such scales takes a few steps of any size."""
MIN_STEP_SIZE, MAX_STEP_SIZE = 0.1, 1.0
"""Bounds on the first step size of a window, since the new scales have absorbed the old one."""
POOLED_METRIC_TOLERANCE = 1.3
"""A chain uses the pooled metric unless its loss is this much above that of the chain's own."""
MAX_STATIONARY_WINDOWS = 4
"""Stationary chains at different log densities are in different modes. The phase ends after this
many consecutive stationary windows."""
MIN_VALUE_COST_SHARE = 0.1
"""If the log density costs less than this share of its gradient, every step computes both, and
the gradient is compiled only once."""


class InitialAdaptation(NamedTuple):
    """The state of the initial phase. All but `mass_matrix` and the count are per chain.

    Attributes:
        mass_matrix: The pooled estimate.
        scales: The diagonal metric.
        pooled_factors: The multiple of the pooled metric to use, or 0 to use `scales`.
        step_sizes: The mean step size of the last window.
        stationary_count: The number of consecutive windows in which no log density rose.
    """

    mass_matrix: MassMatrixState
    scales: Numbers
    pooled_factors: Numbers
    step_sizes: Numbers
    stationary_count: Numbers

    def get_initial_step_sizes(self) -> Numbers:
        """Return the step size at which each chain starts its next window."""
        xp = get_namespace(self.step_sizes)
        return xp.minimum(xp.maximum(self.step_sizes, MIN_STEP_SIZE), MAX_STEP_SIZE)


type ChainStates = TuningState[GradientState]
type InitialState = WarmupState[ChainStates, InitialAdaptation]


class InitialAdapter(PhaseAdapter[ChainStates, InitialAdaptation]):
    """Adapts each chain separately until the log densities stop rising and agree.

    Attributes:
        kernel: The kernel, whose trajectories are truncated.
        target_accept: The user's target acceptance rate, if any.
    """

    allows_thinning = True

    kernel: HMC | NUTS
    target_accept: float | None = None

    def build_kernel(self, state: InitialState, window: Window) -> PerChainKernel:
        adaptation, pooled = state.adaptation, state.adaptation.mass_matrix
        xp, chain_count = get_namespace(adaptation.scales, window.number), len(adaptation.scales)
        target = select_target_accept(self.target_accept, window)
        adapter, kernel = StepSizeAdapter(target, GAIN), set_mass_matrix(self.kernel, pooled)

        def build_metric(scale: Numbers, factor: Numbers) -> Metric:
            return cond(
                factor > 0,
                lambda: pooled.metric.scaled(factor),
                lambda: fisher.build_diagonal_metric(scale, len(pooled.stretch)),
            )

        depth = xp.minimum(FIRST_DEPTH + window.number // 2, MAX_DEPTH)
        # The initial scales are meant to be too small, so every chain starts underscaled.
        is_underscaled = (adaptation.step_sizes > MAX_STABLE_STEP_SIZE) | (window.number == 0)
        kernels = _truncate_trajectories(kernel, depth, is_underscaled).replace(
            metric=vmap(build_metric, adaptation.scales, adaptation.pooled_factors)
        )
        return PerChainKernel(
            jax.tree.map(
                lambda one, many: xp.full((chain_count, *np.shape(one)), many),
                adapter.wrap_kernel(adapter.init_state(), kernel),
                adapter.wrap_kernel(
                    adapter.init_state(adaptation.get_initial_step_sizes()), kernels
                ),
            )
        )

    def update_state(
        self, state: InitialState, window: Window, chains: ChainStates, records: Records
    ) -> InitialState:
        log_densities, xp = records.draws.log_density, get_namespace(chains)
        draws = GradientState(*(x[:, x.shape[1] // 3 :] for x in records.draws.inner))
        density, draws, probe_count = densities.update_centering(state.density, draws)
        deviations = fisher.compute_deviations(draws.position, draws.gradient)
        step_sizes = compute_mean_step_sizes(records.info["step_size"])
        # A chain that never moved has taken steps that are too long.
        default_scales = state.adaptation.scales * xp.minimum(step_sizes, 1)[:, None]
        adaptation = state.adaptation._replace(
            scales=fisher.estimate_diagonal_scale(*deviations, default_scales),
            step_sizes=step_sizes,
        )
        state = WarmupState(
            density,
            get_last_states(draws),
            adaptation,
            state.probe_count + probe_count,
        )

        def pool_chains() -> InitialState:
            mass_matrix, probe_count = densities.update_mass_matrix(
                state.density, adaptation.mass_matrix, draws.position, draws.gradient
            )
            factors = _compute_pooled_factors(mass_matrix.metric, adaptation.scales, *deviations)
            pooled = state._replace(
                adaptation=adaptation._replace(mass_matrix=mass_matrix, pooled_factors=factors),
                probe_count=state.probe_count + probe_count,
            )
            return _check_convergence(pooled, log_densities)

        # After one window the chains are still too far apart to share a mass matrix.
        return cond((window.number > 0) | window.is_last, pool_chains, lambda: state)


def build_initial_phase(
    kernel: HMC | NUTS, target_accept: float | None, budget: int | None
) -> Phase[InitialAdapter]:
    end = math.inf if budget is None else BUDGET_SHARE * budget
    return Phase(InitialAdapter(kernel, target_accept), WINDOW_LENGTHS, end, MIN_WINDOW_LENGTH)


@np.errstate(all="ignore")
def initialize_chains(
    request: WarmupRequest, density: HamiltonianDensity, rank: int
) -> InitialState:
    """Find positions with a finite gradient, and return the state before the first window."""
    attempts, region = [], select_initial_region(request)
    if region.modes:  # They are in the program's own coordinates.
        density = densities.set_centering(density, density.parameterization.default_centering)

    def is_valid(positions: np.ndarray, _: object) -> np.ndarray:
        attempts.append(densities.evaluate_positions(density, positions))
        return densities.is_finite(attempts[-1])

    find_initial_positions(request, region, is_valid)
    mass_matrix = MassMatrixAdapter(rank).init_state(len(region.center))
    state = build_initial_state(density, attempts[-1], mass_matrix)
    return state._replace(probe_count=len(attempts) * request.chain_count)


def build_initial_state(
    density: HamiltonianDensity, states: GradientState, mass_matrix: MassMatrixState
) -> InitialState:
    """Return the state before the first window."""
    chain_count = len(states.position)
    adaptation = InitialAdaptation(
        mass_matrix=mass_matrix,
        scales=_compute_initial_scales(states),
        pooled_factors=np.zeros(chain_count),
        step_sizes=np.full(chain_count, StepSizeAdapter().init_state().step_size),
        stationary_count=0,
    )
    return WarmupState(density, TuningState.from_inner(states), adaptation, chain_count)


def configure_kernel(kernel: HMC | NUTS, density: HamiltonianDensity) -> HMC | NUTS:
    """Set the static options of `kernel` for `density`."""
    if isinstance(kernel, NUTS):
        return kernel
    costs = density.parameterization
    has_costly_value = costs.value_cost > MIN_VALUE_COST_SHARE * costs.cost
    return kernel.replace(skips_density=density.is_cheap or has_costly_value)


def build_signature(
    kernel: HMC | NUTS, density: HamiltonianDensity, rank: int, chain_count: int, is_shared: bool
) -> LoopSignature:
    """Return the signature of the loop that runs `kernel` with step size adaptation."""
    origin, adapter = density.parameterization.origin, StepSizeAdapter()
    kernel = set_mass_matrix(kernel, MassMatrixAdapter(rank).init_state(len(origin)))
    state = TuningState.from_inner(GradientState(origin, origin.sum(), origin))
    tuning = adapter.wrap_kernel(adapter.init_state(), kernel)
    specs = FlatTreeSpec.from_tree(tuning), FlatTreeSpec.from_tree(state)
    return LoopSignature.from_specs(density, chain_count, *specs, is_shared=is_shared)


def set_mass_matrix(kernel: HMC | NUTS, mass_matrix: MassMatrixState) -> HMC | NUTS:
    if isinstance(kernel, NUTS):
        return kernel.replace(metric=mass_matrix.metric)
    return kernel.replace(metric=mass_matrix.metric, centre=mass_matrix.center)


def select_target_accept(requested: float | None, window: Window) -> Numbers:
    """Return the user's target acceptance rate, or the default for `window`."""
    if requested is not None:
        return requested
    return select(window.start < EARLY_TRANSITION_COUNT, EARLY_TARGET_ACCEPT, TARGET_ACCEPT)


def get_last_states(draws: GradientState) -> ChainStates:
    """Return each chain's last draw, with dual averaging reset for the next window."""
    return TuningState.from_inner(GradientState(*(x[:, -1] for x in draws)))


def _compute_initial_scales(states: GradientState) -> Numbers:
    """A step of this scale changes the log density by about 1."""
    return get_namespace(states).clip(abs(states.gradient), 1, get_max_float() ** (1 / 3)) ** -0.5


def _truncate_trajectories(
    kernel: HMC | NUTS, depth: Numbers, is_underscaled: Numbers
) -> HMC | NUTS:
    if isinstance(kernel, NUTS):
        return kernel.replace(depth_limit=depth)
    xp = get_namespace(is_underscaled)
    max_steps = xp.where(is_underscaled, UNDERSCALED_STEP_COUNT, 2**depth)
    length = xp.where(is_underscaled, UNDERSCALED_LENGTH, kernel.length)
    return kernel.replace(max_steps=max_steps, length=length, refinement=1)


def _compute_pooled_factors(pooled: Metric, scales: Numbers, x: Numbers, g: Numbers) -> Numbers:
    """Return the multiple of `pooled` that fits each chain, or 0 where its `scales` fit better."""
    xp = get_namespace(x)
    (z_norm, force_norm), (own_z_norm, own_force_norm) = (
        [
            xp.sqrt(xp.einsum("cnd,cnd->c", rows, rows))
            for rows in (metric.whiten(x), metric.pull(g))
        ]
        for metric in (pooled, DiagonalMetric(scales[:, None]))
    )
    is_pooled = z_norm * force_norm < POOLED_METRIC_TOLERANCE * own_z_norm * own_force_norm
    return xp.where(is_pooled, xp.sqrt(z_norm / force_norm), 0)


def _check_convergence(state: InitialState, log_densities: Numbers) -> InitialState:
    """Decide from a window's log densities whether the phase is done."""
    adaptation = state.adaptation
    # Two standard deviations of a normal's log density, with a margin for small dimensions.
    tolerance = math.sqrt(2 * adaptation.scales.shape[1]) + 2
    middle = (log_densities.shape[1] + 1) // 2
    early, late = log_densities[:, :middle].mean(axis=1), log_densities[:, middle:].mean(axis=1)
    count = (adaptation.stationary_count + 1) * (late - early < tolerance).all()
    have_met = (count > 0) & (late.max() - late.min() < 2 * tolerance)
    is_done = have_met | (count >= MAX_STATIONARY_WINDOWS)
    return state._replace(adaptation=adaptation._replace(stationary_count=count), is_done=is_done)
