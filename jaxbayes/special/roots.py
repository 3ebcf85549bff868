"""Elementwise searches for the point at which an increasing function reaches zero."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxbayes.arrays import Numbers, get_epsilon

# Enough to halve the widest bracket down to rounding, with a Newton step between the halvings.
MOST_STEPS = 200


def newton_in_bracket(
    value_and_slope: Callable[[Numbers], tuple[Numbers, Numbers]], start: Numbers, reach: float
) -> Numbers:
    """The root within ±reach. A Newton step that strays or dawdles gives way to bisection."""

    def improve(state: tuple[Numbers, ...]) -> tuple[Numbers, ...]:
        count, u, low, high, last, before_last, is_done = state
        value, slope = value_and_slope(u)
        low, high = jnp.where(value < 0, u, low), jnp.where(value < 0, high, u)
        newton = u - value / slope
        is_good = (low <= newton) & (newton <= high) & (abs(newton - u) <= before_last / 2)
        is_good &= jnp.isfinite(slope)
        moved = jnp.where(is_good, newton, (low + high) / 2)
        step = abs(moved - u)
        # Newton's next error is about the square of this one.
        is_close = is_good & (abs(value) < get_epsilon() ** 0.55) & (step < get_epsilon() ** 0.55)
        has_ended = is_close | (step <= get_epsilon() * abs(u)) | jnp.isnan(value)
        moved = jnp.where(jnp.isnan(value), value, moved)
        return count + 1, jnp.where(is_done, u, moved), low, high, step, last, is_done | has_ended

    edge = jnp.full_like(start, reach)
    state = (0, jnp.clip(start, -reach, reach), -edge, edge, 4 * edge, 4 * edge, edge < 0)
    return jax.lax.while_loop(lambda s: (s[0] < MOST_STEPS) & ~s[-1].all(), improve, state)[1]


def first_integer(holds: Callable[[Numbers], Numbers], low: Numbers, high: Numbers) -> Numbers:
    """The least integer from `low` to `high` at which a condition holds, given that it stays so."""

    def narrow(state: tuple[Numbers, ...]) -> tuple[Numbers, ...]:
        count, left, right = state
        # The order of magnitude is settled first, which takes few steps however wide the range.
        near, far = left - low + 1, right - low + 1
        geometric = low - 1 + jnp.sqrt(near) * jnp.sqrt(far)
        middle = jnp.floor(jnp.where(far > 4 * near, geometric, left + (right - left) / 2))
        is_past = holds(middle)
        left = jnp.where(is_past, left, jnp.minimum(middle + 1, right))
        return count + 1, left, jnp.where(is_past, middle, right)

    def unfinished(state: tuple[Numbers, ...]) -> Numbers:
        count, left, right = state
        return (count < MOST_STEPS) & jnp.any(right - left > get_epsilon() / 2 * abs(right))

    return jax.lax.while_loop(unfinished, narrow, (0, low, high))[2]
