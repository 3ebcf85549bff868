"""Step size adaptation: dual averaging within each window, and pooling over chains after it."""

from typing import NamedTuple

from jaxbayes.adaptation.statistics import get_second_half
from jaxbayes.arrays import Numbers, get_namespace
from jaxbayes.kernels.base import Info, Kernel
from jaxbayes.kernels.hmc import HMC
from jaxbayes.kernels.step_size import MAX_STEP_SIZE, StepSizeTuning
from jaxbayes.pytree import Pytree

MAX_REDUCTION_COUNT = 3
"""Each reduction halves the rejection rate, so a target of 0.9 rises to 0.9875 at most."""
REDUCTION_FACTOR = 0.7
"""The rejection rate of the leapfrog is quadratic in the step size, so this halves it."""
DIVERGENCE_STEP_RATIO = 1.25
"""Dual averaging tries longer steps than it settles on. Their divergences are ignored."""


class StepSizeState(NamedTuple):
    """The state of a `StepSizeAdapter`.

    Attributes:
        step_size: The step size from which dual averaging starts in the next window.
        reduction_count: How often divergences have raised the target acceptance rate.
    """

    step_size: Numbers
    reduction_count: Numbers


class StepSizeAdapter(Pytree):
    """Tunes a kernel's `step_size` by dual averaging (Hoffman and Gelman 2014, section 3.2).

    Attributes:
        target_accept: The mean acceptance rate to reach.
        gain: 1/γ in the paper, which has 20. A smaller gain varies the step size less, and 0 fixes
            it.
    """

    target_accept: Numbers = 0.8
    gain: Numbers = 10.0

    def init_state(self, step_size: Numbers = 0.5) -> StepSizeState:
        """Return the state before the first window. 0.5 suits a whitened posterior."""
        return StepSizeState(step_size, 0)

    def wrap_kernel(self, state: StepSizeState, kernel: Kernel) -> StepSizeTuning:
        """Return `kernel` with dual averaging after each transition, for the next window."""
        target = 1 - (1 - self.target_accept) / 2**state.reduction_count
        is_hmc = isinstance(kernel, HMC)
        maximum = kernel.length * (1 + kernel.jitter) if is_hmc else MAX_STEP_SIZE  # type: ignore[attr-defined]
        return StepSizeTuning(kernel.replace(step_size=state.step_size), target, self.gain, maximum)

    def update_state(self, state: StepSizeState, step_sizes: Numbers) -> StepSizeState:
        """Pool a window's `info["step_size"]`: the median over chains of their late averages."""
        xp = get_namespace(step_sizes)
        return StepSizeState(xp.median(compute_mean_step_sizes(step_sizes)), state.reduction_count)

    def raise_target_on_divergence(self, state: StepSizeState, info: Info) -> StepSizeState:
        """Halve the target rejection rate if a step of about the tuned size diverged."""
        is_typical = info["step_size"] < DIVERGENCE_STEP_RATIO * state.step_size
        has_diverged = (info["diverging"] & is_typical).any()
        increment = 1 * (has_diverged & (state.reduction_count < MAX_REDUCTION_COUNT))
        return StepSizeState(
            state.step_size * REDUCTION_FACTOR**increment, state.reduction_count + increment
        )


def compute_mean_step_sizes(step_sizes: Numbers) -> Numbers:
    """Return each chain's geometric mean step size over the second half of a window."""
    xp = get_namespace(step_sizes)
    return xp.exp(xp.log(get_second_half(step_sizes)).mean(axis=1))
