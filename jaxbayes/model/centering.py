"""Partial centering: hierarchical parameters in coordinates between centered and non-centered.

If u = loc + scale · z, with z independent of the other parameters, the chain moves in

    x = c · loc + scaleᶜ · z,

which is u itself when c = 1 and z when c = 0 (Gorinova, Moore and Hoffman 2020). An element that
the data determine is best at c = 1, and one that its prior dominates at c = 0.

In a Markov series, loc and scale are those of each state given the previous ones. An intermediate
c then also decorrelates neighboring states, as a banded mass matrix would.
"""

from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes import distributions as dist
from jaxbayes import special, supports
from jaxbayes.arrays import Numbers, Shape

type LocationScaleFamily = (
    dist.Normal | dist.StudentT | dist.Cauchy | dist.Logistic | dist.Laplace | dist.LogNormal
)

LOCATION_SCALE_FAMILIES = (dist.Normal, dist.StudentT, dist.Cauchy, dist.Logistic, dist.Laplace)
SCALE_FAMILIES = (dist.HalfNormal, dist.HalfCauchy, dist.HalfStudentT)
INTRINSIC_FAMILIES = (dist.ZeroSumNormal, dist.ICAR)


class LocationScale(NamedTuple):
    """The location and the log scale of each element, given its parents."""

    loc: Numbers
    log_scale: Numbers


class CenteredParameter(NamedTuple):
    """A parameter at partially centered coordinates x.

    Attributes:
        value: Its constrained value.
        log_prior: The log density of x for each batch element, the Jacobian included.
        location_scale: Those of its elements, flattened.
    """

    value: Array
    log_prior: Array
    location_scale: LocationScale

    def flatten_location_scale(self, shape: Shape) -> "CenteredParameter":
        loc, log_scale = (jnp.broadcast_to(x, shape).ravel() for x in self.location_scale)
        return self._replace(location_scale=LocationScale(loc, log_scale))


def can_be_centered(prior: dist.Distribution) -> bool:
    if type(prior) is dist.Markov:
        return _can_center_series(prior)
    if type(prior) is dist.MultivariateNormal:
        return prior.precision is None
    families = *LOCATION_SCALE_FAMILIES, *SCALE_FAMILIES, *INTRINSIC_FAMILIES, dist.LogNormal
    return type(prior) in families


def constrain_centered(prior: dist.Distribution, x: Array, c: Array) -> CenteredParameter:
    """For a prior that `can_be_centered`. It is NaN where the plain density is."""
    if isinstance(prior, dist.Markov):
        result = _constrain_series(prior, x, c)
    elif isinstance(prior, dist.MultivariateNormal):
        result = _constrain_vector(prior, x, c)
    elif isinstance(prior, INTRINSIC_FAMILIES):  # Their coordinates are linear in the value.
        log_scale = jnp.log(prior.scale)[..., None]
        z, log_prior, _ = prior.replace(scale=np.ones(())).constrain(x * jnp.exp(-c * log_scale))
        log_prior -= jnp.sum(c * log_scale, -1)
        result = CenteredParameter(
            prior.scale[..., None] * z, log_prior, LocationScale(0.0, log_scale)
        )
    elif isinstance(prior, SCALE_FAMILIES):  # The log of a scale family is a location family.
        loc = jnp.log(prior.scale)
        z = x - c * loc
        log_prior = prior.replace(scale=np.ones(())).log_prob(jnp.exp(z)) + z
        result = CenteredParameter(prior.scale * jnp.exp(z), log_prior, LocationScale(loc, 0.0))
    else:
        result = _constrain_elements(prior, x, c)  # type: ignore[arg-type]
    return result._replace(log_prior=prior._finish(result.log_prior)).flatten_location_scale(
        x.shape
    )


def constrain_noncentered(
    prior: dist.Distribution, x: Array, c: Array, log_scale: Numbers
) -> CenteredParameter:
    """For effects that are written as `scale * z`, whose constrained value is z itself."""
    z = x * jnp.exp(-c * log_scale)
    jacobian = jnp.sum(c * log_scale, tuple(range(-len(prior.event_shape), 0)))
    result = CenteredParameter(z, prior.log_prob(z) - jacobian, LocationScale(0.0, log_scale))
    return result.flatten_location_scale(x.shape)


def _constrain_elements(prior: LocationScaleFamily, x: Array, c: Array) -> CenteredParameter:
    log_scale, is_log = jnp.log(prior.scale), isinstance(prior, dist.LogNormal)
    z = (x - c * prior.loc) * jnp.exp(-c * log_scale)
    u = prior.loc + prior.scale * z
    standard = dist.Normal(0, 1) if is_log else prior.replace(loc=np.zeros(()), scale=np.ones(()))
    log_prior = standard.log_prob(z) - c * log_scale
    return CenteredParameter(
        jnp.exp(u) if is_log else u, log_prior, LocationScale(prior.loc, log_scale)
    )


def _constrain_vector(prior: dist.MultivariateNormal, x: Array, c: Array) -> CenteredParameter:
    """Each element is centered in its normal distribution given the elements before it."""
    factor = special.cholesky(prior.cov) if prior.chol is None else prior.chol
    scale = special.diagonal(factor)
    log_scale = jnp.log(scale)
    mixed = jnp.where(
        np.eye(x.shape[-1], dtype=bool), jnp.exp(c * log_scale)[..., None], c[..., None] * factor
    )
    z = special.solve_lower(mixed, x - c * prior.loc)
    u = prior.loc + special.apply(factor, z)
    log_prior = jnp.sum(dist.Normal(0, 1).log_prob(z) - c * log_scale, -1)
    return CenteredParameter(u, log_prior, LocationScale(u - scale * z, log_scale))


def _can_center_series(prior: dist.Markov) -> bool:
    """At c = 1, the coordinates of every state must be those of the series' support."""
    step = prior.get_step_structure()
    if (
        prior.initial is None
        or type(step) in (dist.Markov, *INTRINSIC_FAMILIES)
        or not can_be_centered(step)
    ):
        return False
    if type(step) in (*SCALE_FAMILIES, dist.LogNormal):
        return type(prior.initial) in (*SCALE_FAMILIES, dist.LogNormal)
    return True


def _constrain_series(prior: dist.Markov, x: Array, c: Array) -> CenteredParameter:
    """Each state is centered in its distribution given the previous states."""
    if x.ndim > len(prior.event_shape):
        return jax.vmap(lambda x, c: _constrain_series(prior, x, c))(x, c)
    initial, order = cast(dist.Distribution, prior.initial), prior.order
    x_start, c_start = (
        y[:order].reshape(initial.batch_shape + initial.event_shape) for y in (x, c)
    )
    is_real = cast(supports.Interval, prior.support.get_element_support()).lower is None
    if can_be_centered(initial) and is_real != (type(initial) in (*SCALE_FAMILIES, dist.LogNormal)):
        start = constrain_centered(initial, x_start, c_start)
    else:
        start = CenteredParameter(x_start, initial.log_prob(x_start), LocationScale(0.0, 0.0))
        start = start.flatten_location_scale(x_start.shape)
    window = start.value.reshape(order, *prior.state_shape)
    steps = _constrain_steps(prior, window, x[order:], c[order:])
    loc, log_scale = (
        jnp.concatenate([first, rest.ravel()]).reshape(x.shape)
        for first, rest in zip(start.location_scale, steps.location_scale, strict=True)
    )
    return CenteredParameter(
        jnp.concatenate([window, steps.value]),
        start.log_prior.sum() + steps.log_prior.sum(),
        LocationScale(loc, log_scale),
    )


def _constrain_steps(prior: dist.Markov, start: Array, x: Array, c: Array) -> CenteredParameter:
    def add_state(window: Array, row: Any) -> tuple[Array, CenteredParameter]:
        inputs, x, c = row
        state = constrain_centered(prior.build_step(window, inputs), x, c)
        return jnp.concatenate([window[1:], state.value[None]]), state

    return jax.lax.scan(add_state, start, (prior.inputs, x, c))[1]
