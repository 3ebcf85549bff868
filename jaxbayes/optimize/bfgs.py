"""BFGS from many starts in one compiled loop (Nocedal and Wright 2006, chapters 6 and 7).

The loop has one call of the objective and no inner line search loop, so that it compiles quickly:
a rejected step is shortened, and tried in the next iteration. With `max_evaluations=1` it evaluates
the objective and its gradient, so one program serves the whole search for modes.
"""

import enum
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbayes._jaxpr.compilation import is_cpu_backend
from jaxbayes.arrays import get_epsilon

type ValueAndGradient = Callable[[Array], tuple[Array, Array]]

MAX_DENSE_DIMENSION = 64
"""Above this, updating a dense matrix costs more than a typical gradient."""
MEMORY_SIZE = 8
"""The pairs that the limited-memory form keeps. Nocedal and Wright suggest 3 to 20."""
SUFFICIENT_GAIN = 1e-4
"""The usual Armijo constant of quasi-Newton methods."""
GAIN_TOLERANCE = 1e-7
"""A run has converged when its next step is predicted to gain less than this."""
MIN_RADIUS, RADIUS_GROWTH = 0.5, 8.0
"""A step is at most this many scales, or this multiple of the last, so that it stays in a basin."""
MAX_LOG_STEP = 2.0
"""The longest step in a logarithm or a logit, beyond which the objective may be flat."""
NONCONCAVE_GROWTH = 4.0
"""The factor on the step length where the objective is not concave."""


class Termination(enum.IntEnum):
    """Why a run ended."""

    MAX_EVALUATIONS = 0
    STALLED = 1
    """No step improves the objective, as at a corner, at an edge or under rounding error."""
    CONVERGED = 2


class Endpoints(NamedTuple):
    """Where some runs ended, with a row for each.

    Attributes:
        value: −inf where the objective or its gradient was not finite at the start.
        scale: A rough standard deviation for each coordinate.
    """

    position: np.ndarray
    gradient: np.ndarray
    scale: np.ndarray
    value: np.ndarray
    evaluation_count: np.ndarray
    termination: np.ndarray

    @staticmethod
    def from_rows(rows: np.ndarray) -> "Endpoints":
        vectors = rows[:, :-3].reshape(len(rows), 3, rows.shape[1] // 3 - 1)
        position, gradient, variance = vectors.swapaxes(0, 1)
        return Endpoints(position, gradient, np.sqrt(abs(variance)), *rows[:, -3:].T)


class DenseInverse(NamedTuple):
    """The inverse H of the negative Hessian, as a matrix."""

    matrix: Array

    @staticmethod
    def from_diagonal(diagonal: Array) -> "DenseInverse":
        return DenseInverse(jnp.eye(len(diagonal)) * diagonal)

    def get_diagonal(self) -> Array:
        return lax.slice(self.matrix.ravel(), (0,), (self.matrix.size,), (len(self.matrix) + 1,))

    def multiply(self, vector: Array) -> Array:
        return self.matrix @ vector

    def update(self, s: Array, y: Array, sy: Array, factor: Array) -> "DenseInverse":
        """Add the pair (s, y) if sy = sᵀy is positive, and otherwise multiply H by `factor`.

        BFGS is slow to enlarge H, as it must after a start in the far tails. So H is first scaled
        up by sᵀy / yᵀHy (Oren and Luenberger 1974).
        """
        hy = self.matrix @ y
        yhy = (y * hy).sum()
        factor = jnp.where(sy > 0, jnp.maximum(sy / yhy, 1), factor)
        v = jnp.where(sy > 0, ((factor * yhy / sy + 1) / 2 * s - factor * hy) / sy, 0)
        return DenseInverse(factor * self.matrix + s[:, None] * v + v[:, None] * s)


class LimitedMemoryInverse(NamedTuple):
    """H in the compact form of Byrd, Nocedal and Schnabel (1994), over a diagonal matrix.

    Attributes:
        inverse_products: R⁻¹, for the upper triangle R of S Yᵀ. The newest pair is last.
    """

    diagonal: Array
    steps: Array
    changes: Array
    products: Array
    inverse_products: Array

    @staticmethod
    def from_diagonal(diagonal: Array) -> "LimitedMemoryInverse":
        pairs, square = jnp.zeros((MEMORY_SIZE, len(diagonal))), jnp.zeros((MEMORY_SIZE,) * 2)
        return LimitedMemoryInverse(diagonal, pairs, pairs, square[0], square)

    def get_diagonal(self) -> Array:
        return self.diagonal

    def multiply(self, vector: Array) -> Array:
        q = self.inverse_products @ (self.steps @ vector)
        r = self.diagonal * (vector - q @ self.changes)
        return r + ((self.products * q - self.changes @ r) @ self.inverse_products) @ self.steps

    def update(self, s: Array, y: Array, sy: Array, factor: Array) -> "LimitedMemoryInverse":
        """The diagonal follows Gilbert and Lemaréchal (1989), equation 4.9."""
        d = self.diagonal
        ydy, ratio = (d * y) @ y, s * s / d
        diagonal = sy / (ydy / d * (1 - ratio / ratio.sum()) + y * y)
        previous = self.inverse_products[1:, 1:]
        column = jnp.append(-previous @ (self.steps[1:] @ y), 1) / sy
        updated = LimitedMemoryInverse(
            jnp.where(diagonal < np.inf, diagonal, d),
            jnp.vstack([self.steps[1:], s]),
            jnp.vstack([self.changes[1:], y]),
            jnp.append(self.products[1:], sy),
            jnp.column_stack([jnp.pad(previous, ((0, 1), (0, 0))), column]),
        )
        rescaled = self._replace(diagonal=factor * d)
        return jax.tree.map(lambda a, b: jnp.where(sy > 0, a, b), updated, rescaled)


type Inverse = DenseInverse | LimitedMemoryInverse


class BfgsState(NamedTuple):
    """The state of the loop. Values are stacked, since XLA compiles a kernel for each array.

    Attributes:
        vectors: The position, the gradient there, and the step to try next.
        scalars: The value; the predicted gain of that step; its length as a fraction of the
            quasi-Newton step; its length in scales; and the evaluations and the index of this run.
        rows: The results.
    """

    vectors: Array
    scalars: Array
    inverse: Inverse
    rows: Array


def estimate_update_cost(dimension: int) -> float:
    """Return the cost of an iteration besides its gradient, in the units of `estimate_cost`."""
    return 1000 + 8 * dimension * (
        dimension if dimension <= MAX_DENSE_DIMENSION else 2 * MEMORY_SIZE
    )


def maximize_rows(
    function: ValueAndGradient,
    starts: Array,
    scale: Array,
    is_constrained: Array,
    row_count: Array,
    max_evaluations: Array,
) -> Array:
    """Run BFGS from the first `row_count` starts. `Endpoints.from_rows` reads the result.

    Args:
        function: The value and the gradient of the objective.
        starts: The initial points, as rows.
        scale: A rough standard deviation for each coordinate.
        is_constrained: Which coordinates are logarithms, logits or the like.
        row_count: A CPU skips the other rows. An accelerator runs all of them together.
        max_evaluations: The bound on the calls of `function` for each start.
    """
    run = partial(_run_sequentially, function, scale, is_constrained, max_evaluations)
    if is_cpu_backend():
        return run(starts, row_count)
    return jax.vmap(lambda start: run(start[None], 1)[0])(starts)


def _run_sequentially(
    function: ValueAndGradient,
    scale: Array,
    is_constrained: Array,
    max_evaluations: Array,
    starts: Array,
    row_count: Array | int,
) -> Array:
    """One loop serves all the runs, because XLA compiles a body again for each loop around it."""
    form = DenseInverse if len(scale) <= MAX_DENSE_DIMENSION else LimitedMemoryInverse
    initial_inverse = form.from_diagonal(scale * scale)
    initial_scalars = np.array([-np.inf, 0, 1 / NONCONCAVE_GROWTH, 0, 0], starts.dtype)

    def take_step(state: BfgsState) -> BfgsState:
        position, old_gradient, step = state.vectors
        old_value, predicted, fraction, length, count, index = state.scalars
        row = index.astype(np.uint32)
        start = lax.dynamic_index_in_dim(starts, row, keepdims=False)
        trial = lax.optimization_barrier(jnp.where(count == 0, start, position + step))
        value, gradient = lax.optimization_barrier(function(trial))
        gain, slope = value - old_value, (gradient * step).sum()
        # A gradient that is not finite makes `slope` so, even for a step of zero.
        is_accepted = jnp.isfinite(value + slope) & (gain >= SUFFICIENT_GAIN * predicted)
        sy = jnp.where(is_accepted, predicted - slope, 0)
        factor = jnp.where(is_accepted, NONCONCAVE_GROWTH * fraction, 1)
        inverse = state.inverse.update(step, old_gradient - gradient, sy, factor)
        direction = inverse.multiply(gradient)
        decrement = (direction * gradient).sum()
        radius = jnp.maximum(RADIUS_GROWTH * length, MIN_RADIUS)
        weights = jnp.maximum(1 / (radius * scale), is_constrained / MAX_LOG_STEP)
        excess = (abs(direction) * weights).max()
        clip = 1 / jnp.maximum(excess, 1)
        # Quadratic interpolation of the step length, clipped to [0.1, 0.5].
        shrink = 0.5 / (1 - gain / predicted)
        shrink = jnp.where(shrink > 0.1, jnp.minimum(shrink, 0.5), 0.1)

        tolerance = GAIN_TOLERANCE + 4 * get_epsilon() * abs(old_value)
        has_stalled = ~is_accepted & ~(predicted > tolerance / 100)
        # After a large gain, or where the objective is not concave, H may just be too small.
        is_stationary = (decrement < tolerance) & (sy > 0) & (gain < 100 * tolerance)
        has_converged = jnp.where(
            is_accepted, is_stationary | (decrement == 0), predicted < fraction * tolerance
        ) & (is_accepted | has_stalled & (count > 0))
        is_done = has_converged | has_stalled | (count + 1 >= max_evaluations)
        termination = jnp.where(
            has_converged, int(Termination.CONVERGED), has_stalled * int(Termination.STALLED)
        )
        vectors = jnp.where(
            is_accepted,
            jnp.stack([trial, gradient, clip * direction]),
            jnp.stack([position, old_gradient, shrink * step]),
        )
        scalars = jnp.where(
            is_accepted,
            jnp.stack([value, clip * decrement, clip, radius * clip * excess, count + 1]),
            jnp.stack(
                [old_value, shrink * predicted, shrink * fraction, shrink * length, count + 1]
            ),
        )
        result = *vectors[:2], inverse.get_diagonal(), scalars[0], count + 1, termination
        return BfgsState(
            jnp.where(is_done, 0, vectors),
            jnp.append(jnp.where(is_done, initial_scalars, scalars), index + is_done),
            jax.tree.map(partial(jnp.where, is_done), initial_inverse, inverse),
            lax.dynamic_update_index_in_dim(state.rows, jnp.hstack(result), row, 0),
        )

    initial = BfgsState(
        jnp.zeros((3, len(scale)), starts.dtype),
        jnp.asarray(np.append(initial_scalars, 0), starts.dtype),
        initial_inverse,
        jnp.empty((len(starts), 3 * len(scale) + 3), starts.dtype),
    )
    return lax.while_loop(lambda state: state.scalars[-1] < row_count, take_step, initial).rows
