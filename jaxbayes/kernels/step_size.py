"""Dual averaging of a step size after each transition (Hoffman and Gelman 2014, section 3.2)."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxbayes.arrays import Numbers, get_namespace
from jaxbayes.kernels.base import ChainState, Info, Kernel, LogDensityFunction

ITERATION_OFFSET = 10
"""t₀ in the paper, which damps the first updates."""
MIN_STEP_SIZE, MAX_STEP_SIZE = 1e-30, 1e3
"""The first is positive in float32. The second stops growth on a flat density."""


class DualAveragingState(NamedTuple):
    """The number of updates t, and the sum of their errors, target − acceptance rate."""

    iteration: Numbers
    error_sum: Numbers

    def compute_log_factor(self, inverse_gamma: Numbers) -> Numbers:
        """Return log ε − μ = −√t / (γ (t + t₀)) · `error_sum`."""
        root = get_namespace(self).sqrt(self.iteration)
        return -inverse_gamma * root / (self.iteration + ITERATION_OFFSET) * self.error_sum


class TuningState[S: ChainState](NamedTuple):
    """The state of `StepSizeTuning`: that of its kernel, and that of dual averaging."""

    inner: S
    average: DualAveragingState

    @staticmethod
    def from_inner[T: ChainState](inner: T) -> "TuningState[T]":
        """Start dual averaging, for one chain or for a batch."""
        zero = get_namespace(inner.log_density).zeros_like(inner.log_density)
        return TuningState(inner, DualAveragingState(zero, zero))

    @property
    def position(self) -> Any:
        return self.inner.position

    @property
    def log_density(self) -> Numbers:
        return self.inner.log_density


class StepSizeTuning(Kernel[TuningState]):
    """Dual-averaging adaptation of the `step_size` of another kernel.

    With `gain=0` this is that kernel itself, so one compiled program serves warm-up and sampling.
    Only then is the density left exactly invariant.

    Attributes:
        kernel: A kernel that has a field `step_size`, and reports `"acceptance_rate"`.
        target: The mean acceptance rate to reach.
        gain: 1/γ in Hoffman and Gelman (2014).
        largest: The maximum step size.
    """

    kernel: Any
    target: Numbers = 0.8
    gain: Numbers = 20.0
    largest: Numbers = MAX_STEP_SIZE

    def init(self, log_density: LogDensityFunction, position: Any) -> TuningState:
        return TuningState.from_inner(self.kernel.init(log_density, position))

    def step(
        self, key: Array, log_density: LogDensityFunction, state: TuningState
    ) -> tuple[TuningState, Info]:
        step_size = self.kernel.step_size * jnp.exp(state.average.compute_log_factor(self.gain))
        step_size = jnp.clip(step_size, MIN_STEP_SIZE, self.largest)
        inner, info = self.kernel.replace(step_size=step_size).step(key, log_density, state.inner)
        error = self.target - info["acceptance_rate"]
        # Anti-windup: at the maximum step size, a high acceptance rate must not accumulate.
        error = jnp.where(step_size < self.largest, error, jnp.maximum(error, 0))
        average = DualAveragingState(state.average.iteration + 1, state.average.error_sum + error)
        return TuningState(inner, average), info | {"step_size": step_size}

    def count_gradients(self, info: Info) -> Numbers:
        return self.kernel.count_gradients(info)
