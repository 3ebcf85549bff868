"""Adaptation of partial centering (Gorinova, Moore and Hoffman 2020).

For u = loc + scale · z, a chain moves in x = c · loc + scaleᶜ · z. That is the centered
parameterization for c = 1, and the non-centered one for c = 0.
"""

from typing import NamedTuple

import numpy as np

from jaxbayes.arrays import Numbers, get_namespace
from jaxbayes.pytree import Pytree

GRID_SIZE = 5
"""The number of equally spaced candidates for c. The loss is flat near its minimum."""
INITIAL_CENTERING = 0.5
"""The value of c that is never far from the best one."""


class CenteringState(NamedTuple):
    """The state of a `CenteringAdapter`.

    Attributes:
        centering: c for each element, from 0 (non-centered) to 1 (centered).
    """

    centering: Numbers


class CenteringAdapter(Pytree):
    """Selects for each element the c that minimizes Var x · Var g, for gradients g.

    That product is 1 for an independent normal, and otherwise greater.
    """

    def init_state(self, element_count: int) -> CenteringState:
        """Return the state with c = 0.5."""
        return CenteringState(np.full(element_count, INITIAL_CENTERING))

    def update_state(
        self,
        state: CenteringState,
        positions: Numbers,
        gradients: Numbers,
        loc: Numbers,
        log_scale: Numbers,
    ) -> CenteringState:
        """Fit c to rows of shape (draw, element), with each element's prior location and scale."""
        xp, grid = get_namespace(state, positions), np.linspace(0, 1, GRID_SIZE)
        inverse_power = xp.exp(-state.centering * log_scale)
        # Each candidate multiplies z by scale^Δc and divides its gradient by the same.
        z, g = inverse_power * (positions - state.centering * loc), gradients / inverse_power
        ratio, losses = xp.exp((grid[1] - grid[0]) * log_scale), []
        for candidate in grid:
            losses.append(_sum_squared_deviations(candidate * loc + z) * _sum_squared_deviations(g))
            z, g = z * ratio, g / ratio
        loss = xp.array(losses)
        return CenteringState(xp.asarray(grid)[xp.where(xp.isnan(loss), np.inf, loss).argmin(0)])

    def remap_positions(
        self,
        old: CenteringState,
        new: CenteringState,
        positions: Numbers,
        loc: Numbers,
        log_scale: Numbers,
    ) -> Numbers:
        """Convert `positions` from the coordinates of `old` to those of `new`."""
        xp = get_namespace(old, new, positions)
        ratio = xp.exp((new.centering - old.centering) * log_scale)
        return new.centering * loc + ratio * (positions - old.centering * loc)


def _sum_squared_deviations(rows: Numbers) -> Numbers:
    rows = rows - rows.mean(axis=0)
    return get_namespace(rows).einsum("nd,nd->d", rows, rows)
