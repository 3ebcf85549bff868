"""The independence sampler (Tierney 1994)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxbayes.kernels.base import Info, Kernel, LogDensityFunction
from jaxbayes.kernels.metropolis import accept


class WeightedState(NamedTuple):
    """A position, with the log density p there and the log of its importance weight p / q."""

    position: Any
    log_density: Array
    log_weight: Array


class Independence(Kernel[WeightedState]):
    """Propose from a fixed distribution q, and accept by R = w(y) / w(x).

    Here w = p / q. The chain mixes fast if w is bounded, so q should have the heavier tails.

    Attributes:
        proposal: A pytree with `sample(key)` and `log_prob(position)`, such as a distribution.
    """

    proposal: Any

    def init(self, log_density: LogDensityFunction, position: Any) -> WeightedState:
        log_p = log_density(position)
        return WeightedState(position, log_p, log_p - jnp.sum(self.proposal.log_prob(position)))

    def step(
        self, key: Array, log_density: LogDensityFunction, state: WeightedState
    ) -> tuple[WeightedState, Info]:
        proposal_key, accept_key = jax.random.split(key)
        candidate = self.init(log_density, self.proposal.sample(proposal_key))
        return accept(accept_key, candidate.log_weight - state.log_weight, candidate, state)
