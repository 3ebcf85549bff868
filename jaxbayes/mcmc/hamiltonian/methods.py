"""The gradient-based methods for a few chains."""

import functools
from abc import abstractmethod
from dataclasses import dataclass

import jax
import numpy as np
from jax.tree_util import Partial

from jaxbayes import kernels
from jaxbayes.adaptation.mass_matrix import MassMatrixAdapter, MassMatrixState
from jaxbayes.adaptation.step_size import StepSizeAdapter
from jaxbayes.adaptation.trajectory import TrajectoryLengthAdapter
from jaxbayes.arrays import Numbers
from jaxbayes.errors import (
    InputError,
    format_suggestion,
    validate_integer,
    validate_positive,
    validate_probability,
)
from jaxbayes.kernels.step_size import StepSizeTuning
from jaxbayes.mcmc.hamiltonian import density as densities
from jaxbayes.mcmc.hamiltonian import initial_phase, phases
from jaxbayes.mcmc.hamiltonian.density import METRICS, build_hamiltonian_density, describe_sampler
from jaxbayes.mcmc.hamiltonian.phases import (
    HamiltonianAdaptation,
    HamiltonianOptions,
    HamiltonianState,
)
from jaxbayes.mcmc.method import Method, WarmupRequest
from jaxbayes.mcmc.warmup import AdaptationResult, BatchWarmupPlan, WarmupPlan
from jaxbayes.model.reparameterized_density import ReparameterizedArguments
from jaxbayes.model.trace import Values

INITIAL_KERNEL = kernels.HMC(1.0, **TrajectoryLengthAdapter().init_state()._asdict())
MAX_TREE_DEPTH = 20
"""A million steps for each draw."""


@dataclass(frozen=True, kw_only=True)
class GradientMethod(Method):
    """The options that all Hamiltonian methods have."""

    vectorizes_well = False  # Each chain has its own trajectory length.

    target_accept: float | None = None
    metric: str | None = None

    def __post_init__(self) -> None:
        if self.target_accept is not None:
            validate_probability("target_accept", self.target_accept)
        if self.metric not in (None, *METRICS):
            suggestion = format_suggestion(str(self.metric), METRICS)
            raise InputError(f"There is no metric {self.metric!r}. {suggestion}")


class FewChainMethod(GradientMethod):
    """A method whose chains each tune a step size, and pool their draws after each window."""

    @abstractmethod
    def _build_options(self) -> HamiltonianOptions: ...

    def plan_warmup(self, request: WarmupRequest) -> WarmupPlan:
        target, chain_count, init, budget, *_ = request
        density, rank = build_hamiltonian_density(target, self.metric, init is not None)
        options = self._build_options()
        options = options.replace(kernel=initial_phase.configure_kernel(options.kernel, density))
        signature = initial_phase.build_signature(options.kernel, density, rank, chain_count, True)
        return WarmupPlan(
            density,
            [signature._replace(is_shared=False), signature],
            functools.partial(initial_phase.initialize_chains, request, density, rank),
            phases.build_schedule(options, chain_count, density.is_cheap, budget),
            functools.partial(_finalize, options),
        )

    def plan_batch_warmup(self, request: WarmupRequest) -> BatchWarmupPlan:
        """Data sets share one loop, so HMC with long trajectories stands in for NUTS."""
        target, chain_count, init, budget, *_ = request
        density, rank = build_hamiltonian_density(target, self.metric, init is not None)
        options = self._build_options()
        options = options.replace(
            kernel=initial_phase.configure_kernel(options.kernel, density),
            heavy_tail_kernel=options.heavy_tail_kernel and "hmc",
            selects_thinning=False,
        )
        mass_matrix = MassMatrixAdapter(rank).init_state(density.parameterization.dimension)
        return BatchWarmupPlan(
            density.replace(arguments=density.arguments._replace(invariants=None)),
            _stack_arguments,
            Partial(_init_state, mass_matrix),
            phases.build_schedule(options, chain_count, True, budget),
            Partial(_build_sampling_kernel, options),
            describe_sampler(type(options.kernel).__name__, mass_matrix, 1),
        )


@dataclass(frozen=True, kw_only=True)
class Automatic(FewChainMethod):
    """Adaptive HMC, or NUTS for heavy tails and persistent divergences: the default for few chains.

    Args:
        target_accept: The mean acceptance rate that dual averaging aims at. By default 0.9. It is
            raised if warm-up diverges.
        metric: The form of the mass matrix: `"diagonal"`, `"low-rank"` or `"dense"`. By default
            dense where that is cheap compared with a gradient, and otherwise low-rank.
    """

    turns_to_tempering = True

    def _build_options(self) -> HamiltonianOptions:
        return HamiltonianOptions(INITIAL_KERNEL, self.target_accept, "nuts", selects_thinning=True)


@dataclass(frozen=True, kw_only=True)
class NUTS(FewChainMethod):
    """The no-U-turn sampler, with one transition for each draw.

    Args:
        target_accept: As for `Automatic`.
        metric: As for `Automatic`.
        max_depth: The maximum tree depth, up to 20.
    """

    max_depth: int = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        if validate_integer("max_depth", self.max_depth) > MAX_TREE_DEPTH:
            raise InputError(f"max_depth must be at most {MAX_TREE_DEPTH}, not {self.max_depth}.")

    def _build_options(self) -> HamiltonianOptions:
        return HamiltonianOptions(kernels.NUTS(1.0, max_depth=self.max_depth), self.target_accept)


@dataclass(frozen=True, kw_only=True)
class HMC(FewChainMethod):
    """Hamiltonian Monte Carlo with a jittered trajectory length, with one transition for each draw.

    Args:
        target_accept: As for `Automatic`.
        metric: As for `Automatic`.
        length: The mean integration time, in posterior standard deviations. By default it is
            adapted to the slowest direction, and is longer if the tails are heavy.
    """

    length: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.length is not None:
            validate_positive("length", self.length)

    def _build_options(self) -> HamiltonianOptions:
        if self.length is None:
            return HamiltonianOptions(INITIAL_KERNEL, self.target_accept, "hmc")
        return HamiltonianOptions(kernels.HMC(1.0, float(self.length)), self.target_accept)


def _stack_arguments(arguments: ReparameterizedArguments, data: Values) -> ReparameterizedArguments:
    count = len(next(iter(data.values())))
    centering, sites = jax.tree.map(
        lambda x: np.repeat(np.asarray(x)[None], count, 0), (arguments.centering, arguments.sites)
    )
    density = arguments.density.replace_data(data)
    return arguments._replace(density=density, centering=centering, sites=sites)


def _init_state(
    mass_matrix: MassMatrixState,
    density: densities.HamiltonianDensity,
    positions: Numbers,
    discrete: Values,
) -> tuple[initial_phase.InitialState, Numbers]:
    states = densities.evaluate_positions(density, positions)
    state = initial_phase.build_initial_state(density, states, mass_matrix)
    return state, densities.is_finite(states)


def _build_sampling_kernel(
    options: HamiltonianOptions, adaptation: HamiltonianAdaptation
) -> StepSizeTuning:
    return phases.build_kernel(options, adaptation, StepSizeAdapter(gain=0.0))


def _finalize(options: HamiltonianOptions, state: HamiltonianState) -> AdaptationResult:
    adaptation, thinning = state.adaptation, int(state.adaptation.transitions_per_draw)
    tuned = _build_sampling_kernel(options, adaptation)
    is_hmc = isinstance(tuned.kernel, kernels.HMC)
    name = f"HMC of length {tuned.kernel.length:.2g}" if is_hmc else "NUTS"
    return AdaptationResult(
        tuned, describe_sampler(name, adaptation.mass_matrix, thinning), thinning
    )
