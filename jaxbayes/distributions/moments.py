"""Means and variances that have no closed form."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes import special
from jaxbayes.arrays import Numbers, as_real, get_epsilon
from jaxbayes.distributions.base import Distribution

STEP, BLOCK = 1 / 16, 256
# A sum over more integers than this is not attempted, and is NaN.
MOST_TERMS = 10**8


def tanh_sinh(reach: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rule of Takahasi and Mori (1974) on (0, 1): log p, log(1 − p) and the log weights.

    Its nodes crowd towards the ends, where a quantile function is singular.
    """
    t = np.arange(-reach, reach + STEP, STEP)
    log_p, log_q = special.log_chances(math.pi * np.sinh(t))
    return log_p, log_q, as_real(np.log(STEP * math.pi * np.cosh(t))) + log_p + log_q


def by_quadrature(law: Distribution, kink: Numbers) -> tuple[Numbers, Numbers]:
    """∫ Q(p) dp and ∫ (Q(p) − mean)² dp, by the tanh-sinh rule on either side of a kink."""
    rule = tanh_sinh(5.4 if get_epsilon() < 1e-10 else 3.2)
    log_u, log_v, log_weights = (x.reshape(-1, *[1] * len(law.batch_shape)) for x in rule)
    below, above = jax.lax.stop_gradient(law.log_tails(kink))
    is_inside = jnp.minimum(below, above) > math.log(get_epsilon())
    below, above = (jnp.where(is_inside, tail, math.log(0.5)) for tail in (below, above))
    log_p = jnp.concatenate([below + log_u, jnp.logaddexp(below, above + log_u)])
    log_q = jnp.concatenate([jnp.logaddexp(above, below + log_v), above + log_v])
    weights = jnp.exp(jnp.concatenate([below + log_weights, above + log_weights]))

    x = law._quantile(*special.from_smaller_tail(log_p, log_q))
    x = jnp.where(jnp.isfinite(x), x, 0.0)
    mean = jnp.sum(weights * x, 0)
    return mean, jnp.sum(weights * (x - mean) * (x - mean), 0)


def by_summation(law: Distribution) -> tuple[Numbers, Numbers]:
    """Sums over all the integers that hold any mass worth counting."""
    far, half = 1.5 * math.log(get_epsilon()), math.log(0.5)
    levels = as_real([far, half, 0.0]).reshape(3, *[1] * len(law.batch_shape))
    first, median, last = law._quantile(levels, levels[::-1])
    is_feasible = last - first <= MOST_TERMS
    offsets = as_real(np.arange(BLOCK)).reshape(BLOCK, *[1] * first.ndim)

    def add_block(state: tuple[Numbers, Numbers]) -> tuple[Numbers, Numbers]:
        done, sums = state
        x = first + done + offsets
        mass = jnp.exp(law.log_prob(x))
        return done + BLOCK, sums + jnp.stack([(mass * (x - median) ** n).sum(0) for n in (1, 2)])

    def unfinished(state: tuple[Numbers, Numbers]) -> Numbers:
        return jnp.any(is_feasible & (first + state[0] <= last))

    start = (as_real(0.0), jnp.zeros((2, *first.shape)))
    _, sums = jax.lax.while_loop(unfinished, add_block, start)
    shift, square = jnp.where(is_feasible, sums, np.nan)
    return median + shift, square - shift * shift
