"""The Metropolis-Hastings algorithm (Metropolis et al. 1953; Hastings 1970)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxbayes.arrays import Numbers
from jaxbayes.kernels.base import Info, Kernel, LogDensityFunction, select
from jaxbayes.kernels.metrics import DiagonalMetric, Metric
from jaxbayes.kernels.point import Point
from jaxbayes.pytree import static
from jaxbayes.variates.standard import uniform

SCREEN_DEGREES_OF_FREEDOM = 10
"""Added to the dimension, so that the t is near a normal in the bulk and flatter in the tails."""


def accept[T](key: Array, log_ratio: Array, candidate: T, current: T) -> tuple[T, Info]:
    """Move to the candidate if u < R, for u uniform on (0, 1). A ratio of NaN is a rejection."""
    ratio = jnp.exp(jnp.where(jnp.isnan(log_ratio), -jnp.inf, log_ratio))
    u = uniform(key, ())
    return select(u < ratio, candidate, current), {"acceptance_rate": jnp.minimum(ratio, 1.0)}


class Metropolis(Kernel[Point]):
    """Propose y from q(· | x), and accept it by the ratio R = p(y) q(x | y) / (p(x) q(y | x)).

    Attributes:
        propose: `propose(key, current)` draws a candidate, which may be any pytree.
        log_proposal: `log_proposal(to, given)` is log q(to | given). `None` says that q is
            symmetric, so that it cancels.
    """

    propose: Callable[[Array, Any], Any] = static()
    log_proposal: Callable[[Any, Any], Array] | None = static()

    def init(self, log_density: LogDensityFunction, position: Any) -> Point:
        return Point.at(log_density, position)

    def step(self, key: Array, log_density: LogDensityFunction, state: Point) -> tuple[Point, Info]:
        proposal_key, accept_key = jax.random.split(key)
        candidate = Point.at(log_density, self.propose(proposal_key, state.position))
        log_ratio = candidate.log_density - state.log_density
        if self.log_proposal is not None:
            log_ratio += self.log_proposal(state.position, candidate.position)
            log_ratio -= self.log_proposal(candidate.position, state.position)
        return accept(accept_key, log_ratio, candidate, state)


class RandomWalk(Kernel[Point]):
    """Metropolis with the symmetric proposal y = x + step_size · L z.

    The direction of z is that of a uniform point in a cube, and its length is near 1. A normal z
    would waste its many short steps, which are accepted but go nowhere (Yang and Rodríguez 2013).

    Attributes:
        step_size: The mean length of a step. About 2.4 is best for a normal that the metric fits,
            whatever its dimension (Gelman, Roberts and Gilks 1996).
        metric: The map L that whitens the position.
        jitter: The length of z is uniform within this distance of 1.
        moves: The candidates in one transition. Their noise is drawn together, which is quicker.
    """

    step_size: Numbers = 2.4
    metric: Metric = DiagonalMetric()
    jitter: Numbers = 0.4
    moves: int = static(default=1)

    def init(self, log_density: LogDensityFunction, position: Array) -> Point:
        return Point.at(log_density, position)

    def step(self, key: Array, log_density: LogDensityFunction, state: Point) -> tuple[Point, Info]:
        noise_key, accept_key = jax.random.split(key)
        noise = 2 * uniform(noise_key, (self.moves, 1 + len(state.position))) - 1
        length, direction = 1 + self.jitter * noise[:, :1], noise[:, 1:]
        z = length * direction / jnp.linalg.norm(direction, axis=1, keepdims=True)

        def try_candidate(state: Point, inputs: tuple[Array, Array]) -> tuple[Point, Info]:
            key, z = inputs
            position = state.position + self.step_size * self.metric.colour(z)
            return self.consider(key, log_density, state, position)

        state, info = lax.scan(try_candidate, state, (jax.random.split(accept_key, self.moves), z))
        return state, {"acceptance_rate": info["acceptance_rate"].mean()}

    def consider(
        self, key: Array, log_density: LogDensityFunction, state: Point, position: Array
    ) -> tuple[Point, Info]:
        """Accept or reject one candidate. The proposal is symmetric, so R = p(y) / p(x)."""
        candidate = Point.at(log_density, position)
        return accept(key, candidate.log_density - state.log_density, candidate, state)


class ScreenedWalk(RandomWalk):
    """Delayed acceptance: a random walk that rejects most candidates without the true density.

    A candidate must first pass u < R₁, the ratio under a cheap approximation, and only then
    u′ < R / R₁, which corrects for it exactly (delayed acceptance; Christen and Fox 2005). The
    approximation is a Student t, so far out in the tails it lets everything through.

    Attributes:
        centre: The centre of that t. The metric gives its shape.
        strength: The power of R₁. Zero turns the screen off.
    """

    centre: Numbers = 0.0
    strength: Numbers = 1.0

    def consider(
        self, key: Array, log_density: LogDensityFunction, state: Point, position: Array
    ) -> tuple[Point, Info]:
        screen_key, accept_key = jax.random.split(key)
        log_screen = self._compute_log_approximation(position) - self._compute_log_approximation(
            state.position
        )

        def evaluate() -> tuple[Point, Info]:
            candidate = Point.at(log_density, position)
            log_ratio = candidate.log_density - state.log_density
            return accept(accept_key, log_ratio - log_screen, candidate, state)

        is_promoted = uniform(screen_key, ()) < jnp.exp(log_screen)
        return lax.cond(is_promoted, evaluate, lambda: (state, {"acceptance_rate": jnp.zeros(())}))

    def _compute_log_approximation(self, position: Array) -> Array:
        z, df = (
            self.metric.whiten(position - self.centre),
            SCREEN_DEGREES_OF_FREEDOM + len(position),
        )
        return -self.strength * (df + len(z)) / 2 * jnp.log1p(z @ z / df)
