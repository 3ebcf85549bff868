"""The upper tail of the standard normal distribution, in logs, and its inverse."""

import math

import jax
import jax.numpy as jnp

from jaxbayes.arrays import Numbers, get_epsilon
from jaxbayes.special.derivatives import with_slopes
from jaxbayes.special.elementary import polynomial
from jaxbayes.special.gamma import HALF_LOG_2PI

# Numerators and denominators from Wichura (1988), Algorithm AS 241, highest power first.
# fmt: off
_CENTRE = (
    (2509.0809287301226727, 33430.575583588128105, 67265.770927008700853, 45921.953931549871457,
     13731.693765509461125, 1971.5909503065514427, 133.14166789178437745, 3.3871328727963666080),
    (5226.4952788528545610, 28729.085735721942674, 39307.895800092710610, 21213.794301586595867,
     5394.1960214247511077, 687.18700749205790830, 42.313330701600911252, 1.0),
)
_SHOULDER = (
    (7.7454501427834140764e-4, 0.022723844989269184583, 0.24178072517745061177,
     1.2704582524523683826, 3.6478483247632046050, 5.7694972214606914055, 4.6303378461565452959,
     1.4234371107496835773),
    (1.0507500716444168432e-9, 5.4759380849953449460e-4, 0.015198666563616457197,
     0.14810397642748007459, 0.68976733498510000455, 1.6763848301838038494, 2.0531916266377588219,
     1.0),
)
_TAIL = (
    (2.0103343992922881327e-7, 2.7115555687434875782e-5, 1.2426609473880784386e-3,
     0.026532189526576123093, 0.29656057182850489123, 1.7848265399172913358, 5.4637849111641143699,
     6.6579046435011037772),
    (2.0442631033899397856e-15, 1.4215117583164458887e-7, 1.8463183175100546818e-5,
     7.8686913114561325910e-4, 0.014875361290850614853, 0.13692988092273580531,
     0.59983220655588793769, 1.0),
)
# fmt: on


def normal_log_tail(z: Numbers) -> Numbers:
    """log P(Z > z) for z ≥ 0."""
    switch = 20.0 if get_epsilon() < 1e-10 else 6.0
    is_far = z > switch
    near, far = jnp.where(is_far, 0.0, z), jnp.where(is_far, z, switch)
    direct = jnp.log(0.5 * jax.lax.erfc(near * math.sqrt(0.5)))
    return jnp.where(is_far, _log_mills_ratio(far) - 0.5 * far * far - HALF_LOG_2PI, direct)


def _inverse_slope(log_tail: Numbers) -> Numbers:
    z = normal_tail_quantile(log_tail)
    return 1 / jax.jvp(normal_log_tail, (z,), (jnp.ones_like(z),))[1]


@with_slopes(_inverse_slope)
def normal_tail_quantile(log_tail: Numbers) -> Numbers:
    """The z ≥ 0 at which log P(Z > z) takes a given value."""
    q, r = -0.5 * jnp.expm1(log_tail + math.log(2)), jnp.sqrt(-log_tail)
    is_central, is_shoulder = q <= 0.425, r <= 5
    t = jnp.where(is_central, 0.180625 - q * q, r - jnp.where(is_shoulder, 1.6, 5.0))
    top, bottom = (
        jnp.where(
            is_central,
            polynomial(t, centre),
            jnp.where(is_shoulder, polynomial(t, shoulder), polynomial(t, tail)),
        )
        for centre, shoulder, tail in zip(_CENTRE, _SHOULDER, _TAIL, strict=True)
    )
    z = jnp.where(is_central, q, 1.0) * top / bottom
    return jax.lax.cond(jnp.any(log_tail < -(27**2)), _beyond_table, lambda z, _: z, z, log_tail)


def _beyond_table(z: Numbers, log_tail: Numbers) -> Numbers:
    """Past Wichura's range, z² = 2 (log Mills ratio − ½ log 2π − log tail) is a contraction."""
    far = jnp.sqrt(-2 * log_tail)
    for terms in (0, 2, 3, 4):
        far = jnp.sqrt(2 * (_log_mills_ratio(far, terms) - HALF_LOG_2PI - log_tail))
    return jnp.where(log_tail == -jnp.inf, jnp.inf, jnp.where(log_tail < -(27**2), far, z))


def _log_mills_ratio(z: Numbers, terms: int = 6) -> Numbers:
    """The asymptotic series log((1 − 1/z² + 3/z⁴ − 15/z⁶ + ...) / z)."""
    inverse = 1 / z
    coefficients = [(-1) ** n * math.prod(range(1, 2 * n, 2)) for n in range(terms, -1, -1)]
    return jnp.log(inverse * polynomial(inverse * inverse, coefficients))
