"""NumPyro's distributions as those of this library. Import it only if NumPyro is in use.

A family that exists here is converted to it, so that conjugacy, centering and sufficient statistics
apply. Any other keeps NumPyro's own `log_prob` and `sample`.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as numpyro_dist
from numpyro.distributions import constraints, transforms

from jaxbayes import distributions as dist
from jaxbayes import supports
from jaxbayes.arrays import Numbers, Shape, is_statically_true, is_traced
from jaxbayes.distributions import Distribution
from jaxbayes.errors import InputError
from jaxbayes.supports import Support
from jaxbayes.supports.mapped import MappedSupport

type NumPyroDistribution = numpyro_dist.Distribution


def _convert_negative_binomial(d: Any) -> Distribution:
    return dist.NegativeBinomial(d.concentration / d.rate, d.concentration)


def _convert_truncated(d: Any) -> Distribution | None:
    base = _convert_family(d.base_dist)
    return base and dist.Truncated(base, getattr(d, "low", None), getattr(d, "high", None))


def _convert_mixture(d: Any) -> Distribution | None:
    components = _convert_family(d.component_distribution)
    return components and dist.Mixture(d.mixing_distribution.probs, components)


def _convert_expanded(d: Any) -> Distribution | None:
    base = _convert_family(d.base_dist)
    return base and base.expand(tuple(d.batch_shape))


FAMILIES: dict[str, Callable[[Any], Distribution | None]] = {
    "BernoulliLogits": lambda d: dist.Bernoulli(logits=d.logits),
    "BernoulliProbs": lambda d: dist.Bernoulli(d.probs),
    "Beta": lambda d: dist.Beta(d.concentration1, d.concentration0),
    "BetaBinomial": lambda d: dist.BetaBinomial(d.total_count, d.concentration1, d.concentration0),
    "BinomialLogits": lambda d: dist.Binomial(d.total_count, logits=d.logits),
    "BinomialProbs": lambda d: dist.Binomial(d.total_count, d.probs),
    "CategoricalLogits": lambda d: dist.Categorical(logits=d.logits),
    "CategoricalProbs": lambda d: dist.Categorical(d.probs),
    "Cauchy": lambda d: dist.Cauchy(d.loc, d.scale),
    "Chi2": lambda d: dist.ChiSquared(d.df),
    "Dirichlet": lambda d: dist.Dirichlet(d.concentration),
    "DiscreteUniform": lambda d: dist.DiscreteUniform(d.low, d.high),
    "ExpandedDistribution": _convert_expanded,
    "Exponential": lambda d: dist.Exponential(d.rate),
    "Gamma": lambda d: dist.Gamma(d.concentration, d.rate),
    "GammaPoisson": _convert_negative_binomial,
    "GeometricProbs": lambda d: dist.Geometric(d.probs),
    "HalfCauchy": lambda d: dist.HalfCauchy(d.scale),
    "HalfNormal": lambda d: dist.HalfNormal(d.scale),
    "InverseGamma": lambda d: dist.InverseGamma(d.concentration, d.rate),
    "LKJCholesky": lambda d: dist.LKJCholesky(d.dimension, d.concentration),
    "Laplace": lambda d: dist.Laplace(d.loc, d.scale),
    "LeftTruncatedDistribution": _convert_truncated,
    "LogNormal": lambda d: dist.LogNormal(d.loc, d.scale),
    "Logistic": lambda d: dist.Logistic(d.loc, d.scale),
    "MixtureSameFamily": _convert_mixture,
    "MultinomialProbs": lambda d: dist.Multinomial(d.total_count, d.probs),
    "MultivariateNormal": lambda d: dist.MultivariateNormal(d.loc, chol=jnp.tril(d.scale_tril)),
    "NegativeBinomial2": _convert_negative_binomial,
    "Normal": lambda d: dist.Normal(d.loc, d.scale),
    "OrderedLogistic": lambda d: dist.OrderedLogistic(d.predictor, d.cutpoints),
    "Poisson": lambda d: dist.Poisson(d.rate),
    "RightTruncatedDistribution": _convert_truncated,
    "StudentT": lambda d: dist.StudentT(d.df, d.loc, d.scale),
    "TwoSidedTruncatedDistribution": _convert_truncated,
    "Uniform": lambda d: dist.Uniform(d.low, d.high),
    "VonMises": lambda d: dist.VonMises(d.loc, d.concentration),
    "Weibull": lambda d: dist.Weibull(d.concentration, d.scale),
}
"""By the name of NumPyro's own class. A subclass may override `log_prob`, so it does not count."""

EVENT_SUPPORTS = (
    (constraints.simplex, supports.simplex),
    (constraints.ordered_vector, supports.ordered),
    (constraints.positive_ordered_vector, supports.positive_ordered),
    (constraints.corr_cholesky, supports.correlation_cholesky),
    (constraints.corr_matrix, supports.correlation),
    (constraints.positive_definite, supports.positive_definite),
    (constraints.lower_cholesky, supports.cholesky_factor),
)


def convert_distribution(
    distribution: NumPyroDistribution, is_latent: bool, scale: Numbers | None = None
) -> Distribution:
    """A distribution with the same log density, times `scale`.

    The event axes of `to_event` become batch axes in a prior, whose density is only ever summed.
    """
    (base, masks), shape = _remove_masks(distribution, is_latent), distribution.shape()
    if is_latent:
        is_unobserved = any(not (is_traced(mask) or np.any(mask)) for mask in masks)
        if is_unobserved or _is_improper(base):
            return dist.Flat(_convert_latent_support(base)[0], shape)
        if masks or scale is not None:
            return _wrap_distribution(distribution, is_latent, scale)
    result = _convert_family(base) or _wrap_distribution(base, is_latent)
    result = result.expand(shape[: len(shape) - len(result.event_shape)])
    result = result if scale is None else dist.Weighted(result, scale)
    return dist.Masked(result, functools.reduce(operator.and_, masks)) if masks else result


def complete_imputed_prior(
    unobserved: NumPyroDistribution, observed: NumPyroDistribution
) -> NumPyroDistribution:
    """The prior of the latent site of `obs_mask`, with a density for its unused elements too.

    NumPyro gives those none, so their posterior is improper. Here they are standard normal in
    unconstrained coordinates. That depends on no parameter, so it changes no marginal and no mode.
    """
    (base, masks), (_, observed_masks) = (_remove_masks(x, False) for x in (unobserved, observed))
    prior = base if len(masks) <= 1 else unobserved
    if base.support.is_discrete or not masks:
        return prior
    transform = transforms.biject_to(base.support)
    free_shape = transform.inverse_shape(base.shape())
    normal = numpyro_dist.Normal().expand(free_shape)
    reference = numpyro_dist.TransformedDistribution(
        normal.to_event(len(free_shape) - len(base.batch_shape)), transform
    )
    is_unused = jnp.asarray(functools.reduce(operator.and_, observed_masks, True))
    logits = jnp.where(jnp.stack([~is_unused, is_unused], -1), 0.0, -np.inf)
    return numpyro_dist.MixtureGeneral(
        numpyro_dist.Categorical(logits=logits), [prior, reference], support=base.support
    )


def _remove_masks(distribution: Any, is_latent: bool) -> tuple[NumPyroDistribution, list[Numbers]]:
    """The distribution under any masks, and those of them that may exclude an element."""
    kind, base = type(distribution), getattr(distribution, "base_dist", None)
    if kind is numpyro_dist.MaskedDistribution:
        (base, masks), mask = _remove_masks(base, is_latent), distribution._mask  # No accessor.
        return base, masks if is_statically_true(mask) else [mask, *masks]
    if kind is numpyro_dist.Independent and is_latent:
        return _remove_masks(base, is_latent)
    if kind is numpyro_dist.ExpandedDistribution:
        (base, masks), shape = _remove_masks(base, is_latent), distribution.shape()
        return base.expand(shape[: len(shape) - base.event_dim]), masks
    return distribution, []


def _is_improper(distribution: NumPyroDistribution) -> bool:
    is_expanded = type(distribution) is numpyro_dist.ExpandedDistribution
    base = distribution.base_dist if is_expanded else distribution
    return type(base) is numpyro_dist.ImproperUniform


def _convert_family(distribution: NumPyroDistribution) -> Distribution | None:
    convert = FAMILIES.get(type(distribution).__name__)
    return convert(distribution) if convert and _is_builtin(distribution) else None


def _is_builtin(distribution: NumPyroDistribution) -> bool:
    return type(distribution).__module__.startswith("numpyro.distributions.")


def _wrap_distribution(
    distribution: NumPyroDistribution, is_latent: bool, scale: Numbers | None = None
) -> Distribution:
    """A `Custom` distribution that calls NumPyro's methods."""
    event_shape = tuple(distribution.event_shape)
    if is_latent:
        support, event_shape = _convert_latent_support(distribution)
    elif not _has_support(distribution):
        support = supports.real
    else:
        default = supports.integer if distribution.support.is_discrete else supports.real
        support = _convert_support(distribution.support) or default
    summed_axes = tuple(range(distribution.event_dim - len(event_shape), 0))
    shape = distribution.shape()
    batch_shape = shape[: len(shape) - len(event_shape)]

    def compute_log_prob(x: jax.Array) -> jax.Array:
        log_prob = distribution.log_prob(x)
        return jnp.sum(log_prob if scale is None else scale * log_prob, summed_axes)

    def sample(key: jax.Array, requested: Shape) -> jax.Array:
        full_shape = np.broadcast_shapes(requested, batch_shape) + event_shape
        expanded = distribution.expand(full_shape[: len(full_shape) - distribution.event_dim])
        return expanded.sample(key)

    components = jax.tree.leaves(distribution, lambda x: x is not distribution and _is_opaque(x))
    is_normalized = scale is None and not any(map(_is_opaque, [distribution, *components]))
    can_sample = scale is None and not _remove_masks(distribution, is_latent)[1]
    try:
        result = dist.Custom(compute_log_prob, support, event_shape, sample if can_sample else None)
    except NotImplementedError:
        result = dist.Custom(compute_log_prob, support, event_shape)
    return result.replace(is_normalized=is_normalized).expand(batch_shape)


def _has_support(distribution: NumPyroDistribution) -> bool:
    """A subclass that is only observed need not set `support`. NumPyro's wrappers assert it."""
    is_wrapper = _is_builtin(distribution) and hasattr(distribution, "base_dist")
    return _has_support(distribution.base_dist) if is_wrapper else distribution.support is not None


def _is_opaque(node: Any) -> bool:
    """Whether a distribution may have a total mass other than one."""
    improper = numpyro_dist.ImproperUniform | numpyro_dist.MaskedDistribution
    is_distribution = isinstance(node, numpyro_dist.Distribution)
    return is_distribution and (isinstance(node, improper) or not _is_builtin(node))


def _convert_latent_support(distribution: NumPyroDistribution) -> tuple[Support, Shape]:
    """The support, and the shape of one value under it."""
    constraint, name = distribution.support, type(distribution).__name__
    if isinstance(getattr(distribution, "base_dist", distribution), numpyro_dist.Delta):
        raise InputError("a latent Delta has no density. Use numpyro.deterministic.")
    if support := _convert_support(constraint):
        return support, tuple(distribution.event_shape)
    try:
        transform = transforms.biject_to(constraint)
    except NotImplementedError:
        raise InputError(f"the support {constraint} of {name} has no sampler here.") from None

    def constrain(u: jax.Array) -> tuple[jax.Array, jax.Array]:
        return (x := transform(u)), jnp.sum(transform.log_abs_det_jacobian(u, x))

    shape = distribution.shape()
    return MappedSupport.from_functions(constrain, transform.inv, shape, str(constraint)), shape


def _convert_support(constraint: Any) -> Support | None:
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    low, high = (getattr(constraint, name, None) for name in ("lower_bound", "upper_bound"))
    if constraint is constraints.boolean:
        return supports.boolean
    if constraint is constraints.real:
        return supports.real
    if constraint.event_dim == 0 and not (low is None and high is None):
        return (supports.integer_interval if constraint.is_discrete else supports.interval)(
            low, high
        )
    return next((ours for theirs, ours in EVENT_SUPPORTS if constraint is theirs), None)
