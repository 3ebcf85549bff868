"""The interface of a Markov kernel."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from jaxbayes.arrays import Numbers
from jaxbayes.pytree import Pytree

type LogDensityFunction = Callable[[Any], Array]
type Info = dict[str, Array]

GRADIENT_COUNT = "_gradient_count"
"""The key of `Info` under which a kernel may report the gradients that a transition evaluated."""


class ChainState(Protocol):
    """The state of a kernel: a pytree with at least these two attributes."""

    @property
    def position(self) -> Any: ...

    @property
    def log_density(self) -> Numbers: ...


class Kernel[S: ChainState](Pytree, ABC):
    """A transition of one chain that leaves a density invariant. Its fields are its tuning values.

    A state is any pytree with the attributes `position` and `log_density`. It may cache whatever
    follows from the position, so call `init` again whenever the density itself changes. `info`
    holds scalars under ArviZ's names for sample statistics, such as `"acceptance_rate"`.
    """

    @abstractmethod
    def init(self, log_density: LogDensityFunction, position: Any) -> S:
        """Return the state of a chain at `position`."""

    @abstractmethod
    def step(self, key: Array, log_density: LogDensityFunction, state: S) -> tuple[S, Info]:
        """Make one transition, and return the next state and its statistics."""

    def scheduled(self, number: Array) -> "Kernel[S]":
        """Return the kernel for the transition with index `number`, the same for all chains."""
        return self

    def count_gradients(self, info: Info) -> Numbers:
        """Return the gradient evaluations behind `info`: by default `info["_gradient_count"]`."""
        return info.get(GRADIENT_COUNT, 0)


def select[T](condition: Array, if_true: T, if_false: T) -> T:
    """Select one of two pytrees with the same structure, as in an accept step."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)
