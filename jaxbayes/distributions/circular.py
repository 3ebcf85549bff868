"""Distributions of angles, in radians."""

import math
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import i0e, i1e

from jaxbayes import special, supports
from jaxbayes.arrays import Numbers, Shape, get_epsilon
from jaxbayes.distributions.base import Distribution
from jaxbayes.special import Tails
from jaxbayes.special.elementary import polynomial
from jaxbayes.special.quadrature import LOG_DECAY, compute_log_average
from jaxbayes.supports import Support
from jaxbayes.supports.scalars import wrap_angle
from jaxbayes.variates import standard


class VonMises(Distribution):
    """The von Mises distribution: exp(concentration · cos(x − loc)) / (2π I₀(concentration)).

    The density is periodic. Draws and quantiles lie from −π to π, and `log_cdf` starts at −π.
    `mean` is the mean direction, and `variance` the circular variance, 1 − E cos(x − loc).
    """

    loc: Numbers
    concentration: Numbers

    _domains: ClassVar[dict[str, Support]] = {
        "loc": supports.real,
        "concentration": supports.nonnegative,
    }
    _self_checking: ClassVar[tuple[str, ...]] = ("loc",)

    def __init__(self, loc: Numbers, concentration: Numbers) -> None:
        self._set(loc=loc, concentration=concentration)

    @property
    def support(self) -> Support:
        return supports.circle

    def _formula_domain(self) -> None:
        return None

    def _log_prob(self, x: Numbers) -> Numbers:
        return -2 * self.concentration * jnp.sin((x - self.loc) / 2) ** 2 - self._log_normalizer()

    def _log_normalizer(self) -> Numbers:
        """The log of the reciprocal of the density at `loc`."""
        return jnp.log(2 * math.pi * i0e(self.concentration))

    def _log_tails(self, x: Numbers) -> Tails:
        loc = wrap_angle(self.loc)
        arcs = (-math.pi - loc, x - loc), (x - loc, math.pi - loc)
        lower, upper = (_integrate_arc(*arc, self.concentration) for arc in arcs)
        return special.from_smaller_tail(*(x - self._log_normalizer() for x in (lower, upper)))

    def _sample(self, key: jax.Array, shape: Shape) -> Numbers:
        """Best and Fisher (1979), in the tangent of half the angle, which never cancels."""
        concentration = jax.lax.stop_gradient(self.concentration)
        offset = (1 + 1 / (jnp.hypot(1, 2 * concentration) + 2 * concentration)) / 2
        envelope_scale = jnp.sqrt(offset / (offset + 2 * concentration))

        def propose(key: jax.Array) -> tuple[Numbers, Numbers]:
            angle_key, test_key = standard.streams(key)
            tangent = envelope_scale * standard.cauchy(angle_key, shape)
            c = offset + 2 * concentration * tangent**2 / (1 + tangent**2)
            return tangent, standard.uniform(test_key, shape) > c * jnp.exp(1 - c)

        tangents = standard.until_accepted(propose, key, jnp.ones(shape, bool))
        return wrap_angle(self.loc + 2 * jnp.arctan(tangents))

    def _mean(self) -> Numbers:
        return wrap_angle(self.loc)

    def _variance(self) -> Numbers:
        return compute_circular_variance(self.concentration)


def compute_circular_variance(concentration: Numbers) -> Numbers:
    """1 − I₁/I₀, by its asymptotic series where the difference would cancel."""
    is_large = concentration > get_epsilon() ** -0.18
    inverse = 1 / jnp.where(is_large, concentration, 1.0)
    series = polynomial(inverse, [13 / 32, 25 / 128, 1 / 8, 1 / 8, 1 / 2, 0])
    return jnp.where(is_large, series, 1 - i1e(concentration) / i0e(concentration))


def _integrate_arc(start: Numbers, stop: Numbers, concentration: Numbers) -> Numbers:
    """log ∫ exp(concentration · (cos t − 1)) dt between two angles within ±2π.

    The integrand is monotone on each of the four half turns, so each is integrated from its higher
    end for as long as the integrand is not negligible.
    """
    edges = math.pi * np.arange(-2.0, 2.0)
    modes, is_falling = math.pi * np.array([-2.0, 0, 0, 2]), np.array([True, False, True, False])
    concentration = jnp.asarray(concentration)[..., None]

    def clip_to_half_turns(t: Numbers) -> Numbers:
        """Unlike `jnp.clip`, this gives an angle on an edge to exactly one half turn."""
        t = jnp.asarray(t)[..., None]
        return jnp.where(t < edges, edges, jnp.where(t >= edges + math.pi, edges + math.pi, t))

    start, stop = map(clip_to_half_turns, (start, stop))
    near = jnp.where(is_falling, start - modes, modes - stop)
    level = jax.lax.stop_gradient(jnp.sin(near / 2) ** 2 + LOG_DECAY / (2 * concentration))
    reach = 2 * jnp.arcsin(jnp.sqrt(jnp.minimum(level, 1.0))) - jax.lax.stop_gradient(near)
    width = jnp.where((level < 1) & (reach < stop - start), reach, stop - start)

    def compute_log_density(offsets: Numbers) -> Numbers:
        return -2 * concentration[..., None] * jnp.sin((near[..., None] + offsets) / 2) ** 2

    return special.log_sum_exp(compute_log_average(compute_log_density, width), width)
