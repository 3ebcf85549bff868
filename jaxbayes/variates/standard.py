"""Draws from the standard distributions that the families are built on.

Each function takes any kind of JAX key, and uses it to seed the cheap generator of
`jaxbayes.random`.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes import random, special
from jaxbayes.arrays import (
    Numbers,
    Shape,
    as_real,
    get_epsilon,
    get_max_float,
    get_min_normal_float,
    get_real_dtype,
    is_statically_true,
)
from jaxbayes.special.elementary import polynomial

# Every sampler here accepts over half of its proposals, so this many never all fail.
MOST_ROUNDS = 200


def cheap(key: jax.Array) -> jax.Array:
    """A key of the cheap kind, made from any other."""
    if (
        jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
        and jax.random.key_impl(key) is random.SPLITMIX
    ):
        return key
    words = jax.random.key_data(key)
    return random.wrap_key_data(
        words if words.shape == (2,) else jax.random.bits(key, (2,), jnp.uint32)
    )


def streams(key: jax.Array, count: int = 2) -> list[jax.Array]:
    """Independent cheap keys."""
    key = cheap(key)
    return [jax.random.fold_in(key, stream) for stream in range(count)]


def uniform(key: jax.Array, shape: Shape = ()) -> jax.Array:
    """Uniform draws strictly between 0 and 1."""
    info = np.finfo(get_real_dtype())
    one = np.ones((), info.dtype).view(f"uint{info.bits}")
    bits = jax.random.bits(cheap(key), shape, one.dtype) >> one.dtype.type(info.bits - info.nmant)
    return jax.lax.bitcast_convert_type(bits | one, info.dtype) - (1 - get_epsilon() / 2)


def exponential(key: jax.Array, shape: Shape = ()) -> jax.Array:
    """Standard exponential draws."""
    return -jnp.log(uniform(key, shape))


def truncated_exponential(key: jax.Array, high: Numbers, shape: Shape = ()) -> jax.Array:
    """Standard exponential draws, given that they are below `high`."""
    return -jnp.log1p(uniform(key, shape) * jnp.expm1(-high))


def normal(key: jax.Array, shape: Shape = ()) -> jax.Array:
    """Standard normal draws."""
    return box_muller(*(uniform(stream, shape) for stream in streams(key)))


def box_muller(u: Numbers, v: Numbers) -> jax.Array:
    """A standard normal draw from two uniform ones, by Box and Muller's method."""
    return jnp.sqrt(-2 * jnp.log(u)) * _sine(math.pi * (v - 0.5))


def sine_of_uniform(key: jax.Array, shape: Shape = ()) -> jax.Array:
    """One coordinate of uniform points on the unit circle."""
    return _sine(math.pi * (uniform(key, shape) - 0.5))


def logistic(key: jax.Array, shape: Shape = ()) -> jax.Array:
    """Standard logistic draws."""
    u = uniform(key, shape)
    return jnp.log(u / (1 - u))


def cauchy(key: jax.Array, shape: Shape = ()) -> jax.Array:
    """Standard Cauchy draws: the tangent of a uniform angle."""
    u = uniform(key, shape) - 0.5
    return _sine(math.pi * u) / _sine(math.pi * (0.5 - abs(u)))


def until_accepted(
    propose: Callable[[jax.Array], tuple[Numbers, Numbers]],
    key: jax.Array,
    wanted: jax.Array,
    most_rounds: int = MOST_ROUNDS,
) -> jax.Array:
    """Fill each wanted element with the first of its proposals that is not rejected.

    `propose(key)` returns candidates and whether each is rejected. Elements left unfilled are NaN.
    """
    key = cheap(key)

    def attempt(state: tuple[Any, ...]) -> tuple[Any, ...]:
        count, draws, waiting = state
        candidates, rejected = propose(jax.random.fold_in(key, count))
        return count + 1, jnp.where(waiting & ~rejected, candidates, draws), waiting & rejected

    start = (0, jnp.full(wanted.shape, np.nan, get_real_dtype()), wanted)
    return jax.lax.while_loop(lambda s: (s[0] < most_rounds) & s[2].any(), attempt, start)[1]


def gamma(key: jax.Array, a: Numbers, shape: Shape, rate: Numbers = 1.0) -> jax.Array:
    """Gamma(a, rate) draws. One that would underflow is the least positive number."""
    draws, log_factor = _boosted_gamma(key, as_real(a), shape)
    factor = 1 / rate if log_factor is None else jnp.exp(log_factor - special.log(rate))
    return positive(draws * factor)


def log_gamma(key: jax.Array, a: Numbers, shape: Shape) -> jax.Array:
    """The logs of Gamma(a, 1) draws, which never underflow."""
    draws, log_factor = _boosted_gamma(key, as_real(a), shape)
    return jnp.log(draws) if log_factor is None else jnp.log(draws) + log_factor


def beta_logit(key: jax.Array, a: Numbers, b: Numbers, shape: Shape) -> jax.Array:
    """The logits of Beta(a, b) draws."""
    shapes = jnp.stack([jnp.broadcast_to(a, shape), jnp.broadcast_to(b, shape)])
    first, second = log_gamma(key, shapes, shapes.shape)
    return first - second


def chi_squared_factor(key: jax.Array, df: Numbers, shape: Shape) -> jax.Array:
    """√(df / χ²), which turns a normal draw into a t draw."""
    return jax.lax.rsqrt(gamma(key, df / 2, shape, rate=df / 2))


def positive(draws: Numbers) -> jax.Array:
    """Bring draws that have underflowed or overflowed back among the positive numbers."""
    return jnp.clip(draws, get_min_normal_float(), get_max_float())


def _boosted_gamma(key: jax.Array, a: Numbers, shape: Shape) -> tuple[jax.Array, jax.Array | None]:
    """Marsaglia and Tsang (2000). Below 1, Gamma(a) is Gamma(a + 1) · U^(1/a): return both."""
    loop_key, boost_key = streams(key)
    boosted = special.where(a < 1, a + 1, a)
    d = jax.lax.stop_gradient(boosted) - 1 / 3
    c = jax.lax.rsqrt(9 * d)

    def propose(key: jax.Array) -> tuple[Numbers, Numbers]:
        normal_key, test_key = streams(key)
        z = normal(normal_key, shape)
        w = c * z
        # This is z²/2 + d (1 − v + log v) for v = (1 + w)³, in a form that holds for huge d.
        log_accept = z * z / 6 + d * (3 * (jnp.log1p(w) - w) - w * w * w)
        return d * (1 + w) ** 3, (w <= -1) | (-exponential(test_key, shape) > log_accept)

    draws = until_accepted(propose, loop_key, jnp.broadcast_to(a > 0, shape))
    draws = _follow_shape(draws, boosted)
    if is_statically_true(a >= 1):
        return draws, None
    return draws, exponential(boost_key, shape) * special.where(a < 1, -1 / a, 0.0)


@special.with_slopes(None, lambda draws, a: jax.lax.random_gamma_grad(a, draws))
def _follow_shape(draws: Numbers, a: Numbers) -> Numbers:
    """The draws, moving with the shape as their quantiles do (Figurnov et al. 2018)."""
    return draws


def _sine(angle: Numbers) -> Numbers:
    """Taylor's series, exact to rounding within ±π/2, and much quicker than a general sine."""
    coefficients = [(-1) ** n / math.factorial(2 * n + 1) for n in range(10, -1, -1)]
    return angle * polynomial(angle * angle, coefficients)
