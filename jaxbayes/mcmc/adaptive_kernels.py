"""Kernels with their window updates, for a whole model or for one block of a Gibbs sweep."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes import kernels
from jaxbayes._jaxpr.capture import compute_trace_key
from jaxbayes.adaptation import fisher
from jaxbayes.adaptation.control_flow import cond, select
from jaxbayes.adaptation.covariance import (
    CovarianceAdapter,
    CovarianceState,
    is_near_identity,
    pool_deviations,
)
from jaxbayes.adaptation.statistics import get_second_half
from jaxbayes.adaptation.step_size import StepSizeAdapter
from jaxbayes.arrays import Numbers, get_namespace
from jaxbayes.kernels.base import Kernel
from jaxbayes.kernels.integrators import GradientState
from jaxbayes.kernels.metrics import DiagonalMetric
from jaxbayes.kernels.point import Point
from jaxbayes.kernels.step_size import MIN_STEP_SIZE, StepSizeTuning, TuningState
from jaxbayes.model import LogDensity
from jaxbayes.pytree import Pytree
from jaxbayes.random import describe_key

OPTIMAL_WALK_STEP_SIZE = 2.4
"""For a whitened normal, in any dimension (Gelman, Roberts and Gilks 1996)."""
WALK_TARGET_ACCEPT, WALK_TARGET_EXCESS = 0.22, 0.06
"""The target is the first plus the second over d. Efficiency is flat near the optimum, 0.234."""
WALK_GAIN, MAX_WALK_GAIN = 3.0, 10.0
"""The gain grows with the square root of the candidates that an acceptance rate averages."""
MAX_CANDIDATE_COUNT = 100
"""A walk decorrelates in about 3 d candidates, so d for each draw lose little. This caps them."""
MAX_WALK_STEP_SIZE = 1e30
"""A walk's step size must grow without a practical bound until its metric is known."""
MAX_SCREEN_OFFSET = 0.5
"""Delayed acceptance needs one mode: chain means with a whitened variance below this."""
DEFAULT_WINDOW_LENGTH, SLICE_WINDOW_LENGTH = 60, 40
HAMILTONIAN_WINDOW_LENGTH, WALK_WINDOW_LENGTH = 50, 100
"""The first window, and so the whole warm-up, is longer for a kernel that mixes more slowly."""
DENSE_ROWS_PER_DIMENSION = 4
"""With fewer draws, a Hamiltonian block keeps a diagonal mass matrix."""

type KernelUpdate = Callable[[Any, Any], tuple[Kernel, Numbers]]
"""`update(kernel, draws)` adapts a kernel to a window of its states, with the axes (chain, draw).
It is pure, and returns the new kernel and whether it has converged."""


def keep_kernel(kernel: Kernel, draws: Any) -> tuple[Kernel, Numbers]:
    return kernel, True


class AdaptiveKernel(NamedTuple):
    """A kernel with its initial tuning values, and its update after each window.

    Attributes:
        window_length: The length of the first window.
        is_constrained: Whether the kernel moves a dict of constrained values, not a vector.
        needs_gradient: Whether it differentiates the log density.
        keeps_derivatives: Whether it may do so, in any mode, as a user's kernel may.
        code_key: The trace of any user functions in it, which may read outer variables.
    """

    description: str
    kernel: Kernel
    update: KernelUpdate = keep_kernel
    window_length: int = DEFAULT_WINDOW_LENGTH
    is_constrained: bool = False
    needs_gradient: bool = False
    keeps_derivatives: bool = False
    code_key: Hashable = None


def wrap_user_kernel(kernel: Kernel, dimension: int) -> AdaptiveKernel:
    """Return a user's kernel, to be run as it is on a vector of length `dimension`."""

    def run_step(kernel: Kernel, key: Array, position: Array) -> Any:
        def log_density(x: Array) -> Array:
            return -jnp.sum(x * x)

        return kernel.step(key, log_density, kernel.init(log_density, position))

    code_key = None
    if _has_user_code(kernel):
        code_key = compute_trace_key(run_step, kernel, describe_key(), np.zeros(dimension))
    return AdaptiveKernel(type(kernel).__name__, kernel, keeps_derivatives=True, code_key=code_key)


def _has_user_code(node: Any) -> bool:
    if isinstance(node, Pytree):
        is_ours = type(node).__module__.startswith("jaxbayes.")
        return not is_ours or any(map(_has_user_code, vars(node).values()))
    return not isinstance(node, int | float | np.ndarray | np.generic | Array | None)


def get_block_dimension(target: LogDensity, names: tuple[str, ...]) -> int:
    """Return the length of the unconstrained vector of the parameters in `names`."""
    return target.program.get_dimension(fixed=target.program.variables.keys() - names)


def build_random_walk(dimension: int, is_screened: bool = False) -> AdaptiveKernel:
    """Return adaptive random-walk Metropolis, with delayed acceptance if `is_screened`."""
    name, count = "random-walk Metropolis", min(dimension, MAX_CANDIDATE_COUNT)
    metric = CovarianceAdapter().init_state(dimension).metric
    walk = kernels.RandomWalk(OPTIMAL_WALK_STEP_SIZE, metric, moves=count)
    if is_screened:
        name += " with delayed acceptance"
        walk = kernels.ScreenedWalk(**vars(walk), centre=np.zeros(dimension), strength=0.0)
    target = WALK_TARGET_ACCEPT + WALK_TARGET_EXCESS / dimension
    gain = min(WALK_GAIN * count**0.5, MAX_WALK_GAIN)
    return AdaptiveKernel(
        f"{name}, {count} moves a draw" if count > 1 else name,
        StepSizeTuning(walk, target, gain, MAX_WALK_STEP_SIZE),
        update_walk,
        WALK_WINDOW_LENGTH,
    )


def build_slice(dimension: int) -> AdaptiveKernel:
    """Return slice sampling along axes that adapt to be uncorrelated (Tibbits et al. 2014)."""
    kernel = kernels.Slice(metric=CovarianceAdapter().init_state(dimension).metric)
    return AdaptiveKernel("slice", kernel, update_slice, SLICE_WINDOW_LENGTH)


def build_parallel_slice(shape: tuple[int, ...]) -> AdaptiveKernel:
    """Return slice sampling of each element of an array, with its own width."""
    kernel = kernels.Slice(metric=DiagonalMetric(np.ones(shape)))
    return AdaptiveKernel("slice", kernel, update_slice, SLICE_WINDOW_LENGTH)


def build_hamiltonian(
    kernel: kernels.NUTS | kernels.HMC,
    dimension: int,
    target_accept: float | None = None,
    is_dense: bool = True,
) -> AdaptiveKernel:
    """Return `kernel` for a Gibbs block, with step size and mass matrix adaptation."""
    metric = CovarianceAdapter(is_dense=is_dense).init_state(dimension).metric
    adapter = StepSizeAdapter() if target_accept is None else StepSizeAdapter(target_accept)
    return AdaptiveKernel(
        type(kernel).__name__,
        StepSizeTuning(kernel.replace(metric=metric), adapter.target_accept, adapter.gain),
        update_hamiltonian,
        HAMILTONIAN_WINDOW_LENGTH,
        needs_gradient=True,
    )


def update_step_size(kernel: Any, draws: Any) -> Any:
    """Pool the step size that dual averaging has found, if `kernel` is a `StepSizeTuning`."""
    if not isinstance(kernel, StepSizeTuning):
        return kernel
    xp, adapter = get_namespace(draws), StepSizeAdapter()
    factors = xp.exp(draws.average.compute_log_factor(kernel.gain))
    factor = adapter.update_state(adapter.init_state(), factors).step_size
    step_size = xp.clip(kernel.kernel.step_size * factor, MIN_STEP_SIZE, kernel.largest)
    return kernel.replace(kernel=kernel.kernel.replace(step_size=step_size))


def update_walk(
    kernel: StepSizeTuning, draws: TuningState[Point]
) -> tuple[StepSizeTuning, Numbers]:
    walk = kernel.kernel
    adapter = CovarianceAdapter(walk.step_size / OPTIMAL_WALK_STEP_SIZE)
    metric, has_converged = adapter.update_state(CovarianceState(walk.metric), draws.position)
    if isinstance(walk, kernels.ScreenedWalk):
        means = get_second_half(draws.position).mean(1)
        is_unimodal = (metric.whiten(means - means.mean(0)) ** 2).mean() < MAX_SCREEN_OFFSET
        walk = walk.replace(centre=means.mean(0), strength=1.0 * (has_converged & is_unimodal))
    step_size = select(has_converged, walk.step_size, OPTIMAL_WALK_STEP_SIZE)
    return kernel.replace(kernel=walk.replace(metric=metric, step_size=step_size)), has_converged


def update_slice(kernel: kernels.Slice, draws: Point) -> tuple[Kernel, Numbers]:
    state = CovarianceAdapter().update_state(CovarianceState(kernel.metric), draws.position)
    return kernel.replace(metric=state.metric), state.has_converged


def update_hamiltonian(
    kernel: StepSizeTuning, draws: TuningState[GradientState]
) -> tuple[Kernel, Numbers]:
    x, g = pool_deviations(draws.position), pool_deviations(draws.inner.gradient)
    xp, inner, dimension = get_namespace(x), kernel.kernel, x.shape[1]

    def fit_mass_matrix() -> tuple[Kernel, Numbers]:
        scale = fisher.estimate_diagonal_scale(x, g, np.ones(dimension))
        rank = 0 if isinstance(inner.metric, DiagonalMetric) else dimension
        metric = fisher.build_diagonal_metric(scale, rank)
        if rank and len(x) > DENSE_ROWS_PER_DIMENSION * dimension:
            factor = fisher.estimate_low_rank_factor(x / scale, g * scale, rank, False)
            metric = fisher.build_metric(scale, *factor)
        has_converged = is_near_identity(metric.whiten(x).std(0) / inner.metric.whiten(x).std(0))
        step_size = select(has_converged, inner.step_size, StepSizeAdapter().init_state().step_size)
        return kernel.replace(
            kernel=inner.replace(metric=metric, step_size=step_size)
        ), has_converged

    is_valid = xp.isfinite(x).all() & xp.isfinite(g).all() & x.any()
    return cond(is_valid, fit_mass_matrix, lambda: (kernel, False))
