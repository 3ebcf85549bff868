"""Coordinates in which a linear Markov series is nearly standard normal under its posterior.

The likelihood of state uₜ is approximated by a Gaussian site, exp(shiftₜ uₜ − precisionₜ uₜ² / 2).
A backward information filter combines the sites with the prior, at the present hyperparameters,
into a mean and a scale of each state given the previous one. A chain then moves in

    xₜ = (uₜ − meanₜ) / scaleₜ,

which whitens by the Cholesky factor of a tridiagonal precision matrix (Osmundsen, Kleppe and
Liesenfeld 2021). Zero sites give the non-centered form. Any sites give a valid change of
coordinates, so they affect only speed. A state whose centering is 1 keeps xₜ = uₜ.
"""

from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes import distributions as dist
from jaxbayes._jaxpr.linearity import is_affine_function
from jaxbayes.arrays import Numbers
from jaxbayes.model.centering import (
    LOCATION_SCALE_FAMILIES,
    CenteredParameter,
    LocationScale,
    LocationScaleFamily,
)


class SeriesFrame(NamedTuple):
    """What the adaptation of the sites reads at one position, for each state.

    Attributes:
        values: The states u.
        site_gradients: The gradient in u of every term but the series' own prior.
        whitened: The coordinates x of these states under the present sites, were centering 0.
    """

    values: Numbers
    site_gradients: Numbers
    whitened: Numbers


class _Steps(NamedTuple):
    """For each state, a prior with loc = slope · previous + intercept, and its backward message."""

    slope: Array
    intercept: Array
    scale: Array
    precision: Array
    shift: Array

    @property
    def variance_ratio(self) -> Array:
        """The variance of a state given the previous one, with the sites over that without."""
        return 1 / (1 + self.scale**2 * self.precision)

    def compute_loc(self, values: Array) -> Array:
        return self.slope * jnp.pad(values[:-1], (1, 0)) + self.intercept

    def compute_offset(self, loc: Array) -> Array:
        """How far the sites move the mean of a state, in units of its prior scale."""
        return self.variance_ratio * self.scale * (self.shift - self.precision * loc)


def can_be_whitened(prior: dist.Distribution) -> bool:
    """Whether a prior is a series of numbers, in which only `loc` depends on the previous one."""
    if type(prior) is not dist.Markov or prior.order > 1 or prior.state_shape:
        return False
    step, flat = prior.get_step_structure(), prior.step.jaxpr.flat
    if prior.initial is None or type(step) not in LOCATION_SCALE_FAMILIES:
        return False
    others = [node for name, node in step.parameters.items() if name != "loc"]
    return flat.get_dependents([prior.step.inputs[0]]).isdisjoint(others) and is_affine_function(
        lambda *x: prior.build_step(*x).parameters["loc"], *prior.get_step_arguments()
    )


def constrain_whitened(prior: dist.Markov, x: Array, c: Array, sites: Array) -> CenteredParameter:
    """For a prior that `can_be_whitened`. The first axis of `sites` holds precisions and shifts."""
    if x.ndim > 1:
        each = jax.vmap(lambda *rows: constrain_whitened(prior, *rows), (0, 0, 1))(x, c, sites)
        return each._replace(location_scale=jax.tree.map(jnp.ravel, each.location_scale))
    steps, distribution = _filter_backward(prior, sites)
    is_centered = _find_centered(prior, c)
    ratio = steps.variance_ratio
    root = jnp.sqrt(ratio)
    first_z = steps.compute_offset(steps.intercept) + root * x
    values = _solve_recurrence(
        jnp.where(is_centered, 0.0, ratio * steps.slope),
        jnp.where(is_centered, x, steps.intercept + steps.scale * first_z),
    )
    loc = steps.compute_loc(values)
    # Unlike (values − loc) / scale, this keeps its digits as the scale approaches zero.
    z = jnp.where(is_centered, (x - loc) / steps.scale, steps.compute_offset(loc) + root * x)
    standard = distribution.replace(loc=np.zeros(()), scale=np.ones(()))
    log_prior = distribution._finish(standard.log_prob(z[1:])).sum()
    log_prior += cast(dist.Distribution, prior.initial).log_prob(values[0]) + jnp.log(
        steps.scale[0]
    )
    log_prior += jnp.log(jnp.where(is_centered, 1 / steps.scale, root)).sum()
    log_prior = jnp.where((steps.scale > 0).all(), log_prior, np.nan)
    frame = loc + steps.scale * steps.compute_offset(loc), jnp.log(steps.scale * root)
    is_fixed = _find_centered(prior, np.zeros(x.shape))
    return CenteredParameter(
        values, log_prior, LocationScale(*(jnp.where(is_fixed, 0.0, y) for y in frame))
    )


def compute_series_frame(
    prior: dist.Markov, values: Array, gradient: Array, c: Array, sites: Array
) -> SeriesFrame:
    """The frame at some states, where the log density has this gradient in the coordinates x."""
    if values.ndim > 1:
        compute = jax.vmap(lambda *rows: compute_series_frame(prior, *rows), (0, 0, 0, 1))
        return compute(values, gradient, c, sites)
    steps, is_centered = _filter_backward(prior, sites)[0], _find_centered(prior, c)
    root, loc = jnp.sqrt(steps.variance_ratio), steps.compute_loc(values)
    # The chain rule through the recurrence, inverted.
    total = jnp.where(is_centered, gradient, gradient / (steps.scale * root))
    carried = jnp.where(is_centered, 0.0, steps.variance_ratio * steps.slope * total)
    prior_gradient = jax.grad(prior.replace(expanded=()).log_prob)(values)
    whitened = ((values - loc) / steps.scale - steps.compute_offset(loc)) / root
    return SeriesFrame(
        values,
        total - jnp.pad(carried[1:], (0, 1)) - prior_gradient,
        jnp.where(_find_centered(prior, np.zeros(values.shape)), values, whitened),
    )


def _find_centered(prior: dist.Markov, c: Numbers) -> Numbers:
    """A first state with no location and scale, as under a flat prior, is always centered."""
    if type(prior.initial) in LOCATION_SCALE_FAMILIES:
        return c == 1
    return (c == 1) | (np.arange(prior.step_count) == 0)


def _filter_backward(prior: dist.Markov, sites: Array) -> tuple[_Steps, LocationScaleFamily]:
    """The steps, and the distribution of the transitions from a previous state of zero."""

    def linearize(inputs: Any) -> Any:
        return jax.jvp(lambda u: prior.build_step(u, inputs), (jnp.zeros(1),), (jnp.ones(1),))

    distribution, tangent = jax.vmap(linearize)(prior.inputs) if prior.inputs else linearize(())
    initial: Any = (
        prior.initial if type(prior.initial) in LOCATION_SCALE_FAMILIES else dist.Normal()
    )
    is_first = np.arange(prior.step_count) == 0
    slope, intercept, scale = (
        jnp.where(is_first, first, jnp.pad(rest, (1, 0)) if np.ndim(rest) else rest)
        for first, rest in [
            (0.0, tangent.loc),
            (initial.loc, distribution.loc),
            (initial.scale, distribution.scale),
        ]
    )

    def pass_message(message: tuple[Array, Array], row: Any) -> tuple[Any, Any]:
        slope, intercept, scale, site_precision, site_shift = row
        precision, shift = message[0] + site_precision, message[1] + site_shift
        gain = slope / (1 + scale**2 * precision)
        return (gain * (slope * precision), gain * (shift - precision * intercept)), (
            precision,
            shift,
        )

    rows = slope, intercept, scale, *sites
    messages = jax.lax.scan(pass_message, (jnp.zeros(()),) * 2, rows, reverse=True)[1]
    return _Steps(slope, intercept, scale, *messages), distribution


def _solve_recurrence(slopes: Array, offsets: Array) -> Array:
    """The vector u with uₜ = slopesₜ uₜ₋₁ + offsetsₜ, where u₋₁ = 0."""

    def advance(value: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        return (row[0] * value + row[1],) * 2

    return jax.lax.scan(advance, jnp.zeros_like(offsets[0]), (slopes, offsets))[1]
