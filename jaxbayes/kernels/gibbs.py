"""Gibbs sampling: update each block of variables in turn, given the latest values of the rest."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxbayes.kernels.base import GRADIENT_COUNT, ChainState, Info, Kernel, LogDensityFunction
from jaxbayes.kernels.step_size import TuningState
from jaxbayes.pytree import Pytree, static

type Values = dict[str, Any]

REDUCTIONS: dict[str, Callable[[Array, Array], Array]] = {
    "acceptance_rate": jnp.minimum,
    "diverging": jnp.logical_or,
    "reached_max_treedepth": jnp.logical_or,
    GRADIENT_COUNT: jnp.add,
}
"""How a sweep combines the statistics of its blocks."""


class Chart(NamedTuple):
    """A block's full conditional, in the coordinates that its kernel moves in."""

    log_density: LogDensityFunction
    position: Any
    values: Callable[[Any], Values]
    """The block's variables at a position."""


class Block(Pytree, ABC):
    """An update of some variables that leaves their full conditional invariant."""

    def init(self, log_density: Any, values: Values) -> Any:
        """Return the block's state, which `update` receives as `memory`."""

    @abstractmethod
    def update(
        self, key: Array, log_density: Any, values: Values, memory: Any
    ) -> tuple[Values, Any, Info]:
        """Return the new values of the block's variables, its next state, and its statistics."""


class Draw(Block):
    """An exact conditional update: a draw from a full conditional.

    Attributes:
        draw: `draw(key, values)` gives a dict of the block's new values.
    """

    draw: Callable[[Array, Values], Values] = static()

    def update(
        self, key: Array, log_density: Any, values: Values, memory: Any
    ) -> tuple[Values, Any, Info]:
        return self.draw(key, values), None, {}


class Within(Block):
    """Metropolis-within-Gibbs: one step of any kernel on a full conditional.

    Attributes:
        kernel: The kernel.
        name: The variable that it moves.
    """

    kernel: Kernel
    name: Any = static()

    def chart(self, key: Array, log_density: Any, values: Values) -> Chart:
        """Return the full conditional: here, the joint density with the other variables fixed."""
        return Chart(
            lambda x: log_density(values | {self.name: x}),
            values[self.name],
            lambda x: {self.name: x},
        )

    def init(self, log_density: Any, values: Values) -> Any:
        chart = self.chart(jax.random.key(0), log_density, values)
        return self.kernel.init(chart.log_density, chart.position)

    def update(
        self, key: Array, log_density: Any, values: Values, memory: Any
    ) -> tuple[Values, Any, Info]:
        chart_key, step_key = jax.random.split(key)
        chart = self.chart(chart_key, log_density, values)
        # The other blocks have moved, so the kernel's cached log density is stale.
        state = self.kernel.init(chart.log_density, chart.position)
        if isinstance(state, TuningState):
            state = state._replace(average=memory.average)
        state, info = self.kernel.step(step_key, chart.log_density, state)
        if not isinstance(count := self.kernel.count_gradients(info), int):
            info = info | {GRADIENT_COUNT: count + 1}  # `init` has evaluated one too.
        return chart.values(state.position), state, info


class SweepState(NamedTuple):
    position: Values
    log_density: Array
    block_states: tuple[ChainState | None, ...]


class Gibbs(Kernel[SweepState]):
    """A systematic sweep over blocks (Geman and Geman 1984). The position is a dict by name.

    Of the blocks' statistics, a flag is raised if any block raises it, and the acceptance rate is
    their minimum.

    Attributes:
        blocks: The updates, in order.
    """

    blocks: tuple[Block, ...]

    def init(self, log_density: LogDensityFunction, position: Values) -> SweepState:
        block_states = tuple(block.init(log_density, position) for block in self.blocks)
        return SweepState(position, log_density(position), block_states)

    def step(
        self, key: Array, log_density: LogDensityFunction, state: SweepState
    ) -> tuple[SweepState, Info]:
        values, block_states, info = (
            dict(state.position),
            list(state.block_states),
            dict[str, Array](),
        )
        for k, block in enumerate(self.blocks):
            changed, block_states[k], block_info = block.update(
                jax.random.fold_in(key, k), log_density, values, block_states[k]
            )
            values = values | changed
            for name in block_info.keys() & REDUCTIONS.keys():
                info[name] = (
                    REDUCTIONS[name](info[name], block_info[name])
                    if name in info
                    else block_info[name]
                )
        return SweepState(values, log_density(values), tuple(block_states)), info
