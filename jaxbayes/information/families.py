"""Each family's Fisher information, as the quadratic form δᵀ I δ in a tangent δ of its parameters.

Throughout, `d` is the distribution and `t` its tangent: `t.loc` is the change in `d.loc`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes import distributions as dist
from jaxbayes import special
from jaxbayes.arrays import Numbers, get_min_normal_float, get_real_dtype
from jaxbayes.distributions.circular import compute_circular_variance
from jaxbayes.distributions.real import finite
from jaxbayes.distributions.wrappers import Repeated
from jaxbayes.distributions.zeros import ZeroMixture
from jaxbayes.errors import Error
from jaxbayes.information.chain import is_elementwise
from jaxbayes.information.summation import integrate_quadratic_form


@functools.singledispatch
def squared_length(d: dist.Distribution, t: Any) -> Numbers:
    """The Fisher quadratic form δᵀ I δ of each batch element, where `t` is the tangent δ of `d`.

    Give a family of your own an expected information with `squared_length.register`.
    """
    raise _build_unavailable_error(type(d))


def require_formula(d: dist.Distribution) -> dist.Distribution:
    """The distribution, if its expected information is known."""
    if isinstance(d, Repeated | ZeroMixture | dist.Truncated):
        d = d.replace(base=require_formula(d.base))
    if isinstance(d, dist.Truncated):
        return d.replace(
            **{name: _require_constant_bound(bound) for name, bound in d.parameters.items()}
        )
    if squared_length.dispatch(type(d)) is squared_length.dispatch(dist.Distribution):
        raise _build_unavailable_error(type(d))
    return d


@jax.custom_jvp
def _require_constant_bound(bound: Numbers) -> Numbers:
    return bound


@_require_constant_bound.defjvp
def _raise_for_varying_bound(*_: Any) -> Any:
    """JAX asks for this derivative only if the bound depends on the parameters."""
    raise _build_unavailable_error(dist.Truncated)


def _build_unavailable_error(family: type) -> Error:
    reason = "it has no closed form"
    if family in (dist.Uniform, dist.DiscreteUniform, dist.Truncated):
        reason = "its support moves with its parameters, so the usual theory does not hold"
    elif family in (dist.Markov, dist.HiddenMarkov):
        reason = "it is an average over all series, which has no closed form"
    elif family is dist.Censored:
        reason = "it depends on how the censoring times arise, which the model does not say"
    return Error(
        f"The expected information of {family.__name__} is not available: {reason}. "
        f'Use kind="observed".'
    )


def _register_families(*families: type) -> Callable[[Callable[[Any, Any], Numbers]], None]:
    def register(formula: Callable[[Any, Any], Numbers]) -> None:
        for family in families:
            squared_length.register(family, formula)

    return register


def _compute_trigamma(x: Numbers) -> Numbers:
    return jax.jvp(special.digamma, (x,), (jnp.ones_like(x),))[1]


def _clip_to_positive(x: Numbers) -> Numbers:
    """A mean or probability that has underflowed. Its tangent has too, and the ratio is zero."""
    return jnp.maximum(x, get_min_normal_float())


def _compute_complement(p: Numbers) -> Numbers:
    """1 − p, which is known no better than the rounding of p."""
    return jnp.maximum(1 - p, np.finfo(get_real_dtype()).epsneg)


@_register_families(dist.Masked)
def _compute_masked_form(d: Any, t: Any) -> Numbers:
    return jnp.where(d.observed != 0, squared_length(d.base, t.base), 0.0)


@_register_families(dist.Weighted)
def _compute_weighted_form(d: Any, t: Any) -> Numbers:
    return jnp.where(d.weights != 0, d.weights * squared_length(d.base, t.base), 0.0)


@_register_families(ZeroMixture)
def _compute_zero_mixture_form(d: Any, t: Any) -> Numbers:
    """The form of the indicator and the value together, less what is lost where zeros coincide.

    A zero is structural with probability p, or from the base with probability m = (1 − p) f(0).
    Not knowing which loses p m / (p + m) · (δ log p − δ log m)².
    """
    remainder, indicator = d.get_remainder(), d.get_zero_indicator()
    form = squared_length(remainder, t.base if remainder is d.base else t)
    form = squared_length(indicator, t) + indicator._chances()[1] * form
    if isinstance(d, dist.Hurdle) or not remainder.support.is_discrete:
        return form

    def compute_log_masses(d: Any) -> tuple[Numbers, Numbers]:
        log_p, log_q = d.get_zero_indicator()._log_chances()
        return log_p, log_q + d.base.log_prob(0.0)

    (log_p, log_m), (p_change, m_change) = jax.jvp(compute_log_masses, (d,), (t,))
    weight = jnp.exp(-special.log_add_exp(-log_p, -log_m))
    return form - jnp.where(weight > 0, weight * (p_change - m_change) ** 2, 0.0)


@_register_families(dist.Normal, dist.LogNormal)
def _compute_normal_form(d: Any, t: Any) -> Numbers:
    return (t.loc**2 + 2 * t.scale**2) / d.scale**2


@_register_families(dist.Cauchy)
def _compute_cauchy_form(d: Any, t: Any) -> Numbers:
    return (t.loc**2 + t.scale**2) / (2 * d.scale**2)


@_register_families(dist.Logistic)
def _compute_logistic_form(d: Any, t: Any) -> Numbers:
    return (t.loc**2 / 3 + (math.pi**2 + 3) / 9 * t.scale**2) / d.scale**2


@_register_families(dist.Laplace)
def _compute_laplace_form(d: Any, t: Any) -> Numbers:
    return (t.loc**2 + t.scale**2) / d.scale**2


@_register_families(dist.HalfNormal)
def _compute_half_normal_form(d: Any, t: Any) -> Numbers:
    return 2 * (t.scale / d.scale) ** 2


@_register_families(dist.HalfCauchy)
def _compute_half_cauchy_form(d: Any, t: Any) -> Numbers:
    return (t.scale / d.scale) ** 2 / 2


@_register_families(dist.Exponential)
def _compute_exponential_form(d: Any, t: Any) -> Numbers:
    return (t.rate / d.rate) ** 2


@_register_families(dist.Gamma, dist.InverseGamma)
def _compute_gamma_form(d: Any, t: Any) -> Numbers:
    relative = t.rate / d.rate if isinstance(d, dist.Gamma) else t.scale / d.scale
    return _compute_trigamma(d.shape) * t.shape**2 - 2 * t.shape * relative + d.shape * relative**2


@_register_families(dist.ChiSquared)
def _compute_chi_squared_form(d: Any, t: Any) -> Numbers:
    return _compute_trigamma(d.df / 2) * t.df**2 / 4


@_register_families(dist.Weibull)
def _compute_weibull_form(d: Any, t: Any) -> Numbers:
    shape, scale = t.shape / d.shape, d.shape * t.scale / d.scale
    return (scale - (1 - np.euler_gamma) * shape) ** 2 + math.pi**2 / 6 * shape**2


@_register_families(dist.Beta)
def _compute_beta_form(d: Any, t: Any) -> Numbers:
    marginal_terms = _compute_trigamma(d.alpha) * t.alpha**2 + _compute_trigamma(d.beta) * t.beta**2
    return marginal_terms - _compute_trigamma(d.alpha + d.beta) * (t.alpha + t.beta) ** 2


@_register_families(dist.Dirichlet)
def _compute_dirichlet_form(d: Any, t: Any) -> Numbers:
    a, tangent = d.concentration, t.concentration
    return (
        jnp.sum(_compute_trigamma(a) * tangent**2, -1)
        - _compute_trigamma(a.sum(-1)) * tangent.sum(-1) ** 2
    )


@_register_families(dist.Bernoulli, dist.Binomial)
def _compute_binomial_form(d: Any, t: Any) -> Numbers:
    trials = d.parameters.get("trials", 1.0)
    if "probs" in d.parameters:
        return trials * t.probs**2 / _clip_to_positive(d.probs * _compute_complement(d.probs))
    return trials * jax.nn.sigmoid(d.logits) * jax.nn.sigmoid(-d.logits) * t.logits**2


@_register_families(dist.Poisson)
def _compute_poisson_form(d: Any, t: Any) -> Numbers:
    if "rate" in d.parameters:
        return t.rate**2 / _clip_to_positive(d.rate)
    return jnp.exp(d.log_rate) * t.log_rate**2


@_register_families(dist.Geometric)
def _compute_geometric_form(d: Any, t: Any) -> Numbers:
    return (t.probs / d.probs) ** 2 / _compute_complement(d.probs)


@_register_families(dist.NegativeBinomial)
def _compute_negative_binomial_form(d: Any, t: Any) -> Numbers:
    """For the dispersion r, I = ψ′(r) − E ψ′(r + X) − μ / (r (r + μ)).

    With ψ′(x) = ∫ u e^(−xu) / (1 − e^(−u)) du, the expectation needs only the generating function,
    so its cost does not grow with μ. The trapezoidal rule in log(r u) is exact to rounding.
    """
    mean, r, step = d.parameters["mean"], finite(d.dispersion), 0.25

    def add_node(total: Numbers, s: Numbers) -> tuple[Numbers, None]:
        u = s / r
        complement = -jnp.expm1(-u)
        pgf_complement = -jnp.expm1(-r * jnp.log1p(mean * complement / r))
        return total + u * jnp.exp(-s) * (
            u / complement * pgf_complement + jnp.expm1(-mean * u)
        ), None

    nodes = np.exp(np.arange(-28, 4, step), dtype=get_real_dtype())
    integral, _ = jax.lax.scan(add_node, jnp.zeros_like(mean * r), nodes)
    variance = _clip_to_positive(mean + mean**2 / r)
    return t.parameters["mean"] ** 2 / variance + step * integral * t.dispersion**2


@_register_families(dist.BetaBinomial)
def _compute_beta_binomial_form(d: Any, t: Any) -> Numbers:
    return integrate_quadratic_form(d, t)


@_register_families(dist.Truncated)
def _compute_truncated_form(d: Any, t: Any) -> Numbers:
    if not is_elementwise(d):
        raise _build_unavailable_error(type(d.base))
    return integrate_quadratic_form(d, t.base)


@_register_families(dist.Categorical, dist.Multinomial)
def _compute_multinomial_form(d: Any, t: Any) -> Numbers:
    if "probs" in d.parameters:
        return d.parameters.get("trials", 1.0) * jnp.sum(
            t.probs**2 / _clip_to_positive(d.probs), -1
        )
    probs = jax.nn.softmax(d.logits)
    return jnp.sum(probs * (t.logits - jnp.sum(probs * t.logits, -1, keepdims=True)) ** 2, -1)


@_register_families(dist.OrderedLogistic)
def _compute_ordered_logistic_form(d: Any, t: Any) -> Numbers:
    z, tangent = d.cutpoints - d.eta[..., None], t.cutpoints - t.eta[..., None]
    cdf = jax.nn.sigmoid(z)
    probs = _compute_complement(1 - jnp.diff(cdf, prepend=0.0, append=1.0))
    tangents = jnp.diff(cdf * jax.nn.sigmoid(-z) * tangent, prepend=0.0, append=0.0)
    return jnp.sum(tangents**2 / probs, -1)


def _compute_traces(matrix: Numbers, tangent: Numbers) -> tuple[Numbers, Numbers]:
    """tr A and tr A², for A = Σ⁻¹ δΣ."""
    relative = jnp.linalg.inv(matrix) @ tangent
    return special.diagonal(relative).sum(-1), jnp.sum(relative * relative.mT, (-2, -1))


def _compute_quadratic_form(precision: Numbers, tangent: Numbers) -> Numbers:
    return jnp.einsum("...i,...ij,...j->...", tangent, precision, tangent)


@_register_families(dist.MultivariateNormal)
def _compute_multivariate_normal_form(d: Any, t: Any) -> Numbers:
    if "precision" in d.parameters:
        return (
            _compute_quadratic_form(d.precision, t.loc)
            + _compute_traces(d.precision, t.precision)[1] / 2
        )
    if "chol" in d.parameters:
        cov, tangent = jax.jvp(special.outer_square, (d.chol,), (t.chol,))
    else:
        cov, tangent = d.cov, t.cov
    return (
        _compute_quadratic_form(jnp.linalg.inv(cov), t.loc) + _compute_traces(cov, tangent)[1] / 2
    )


def _compute_elliptical_t_form(
    df: Numbers, tangent: Numbers, k: int, loc: Numbers, traces: Any
) -> Numbers:
    """Lange, Little and Taylor (1989), appendix B, in k dimensions. `loc` is δμᵀ Σ⁻¹ δμ."""
    df, (trace, trace_of_square) = finite(df), traces
    total = df + k
    df_information = (_compute_trigamma(df / 2) - _compute_trigamma(total / 2)) / 4
    df_information = df_information - k * (total + 4) / (2 * df * total * (total + 2))
    location_scale_terms = (
        total * (loc + trace_of_square / 2) - trace**2 / 2 - 2 * trace * tangent / total
    )
    return location_scale_terms / (total + 2) + df_information * tangent**2


@_register_families(dist.StudentT)
def _compute_student_t_form(d: Any, t: Any) -> Numbers:
    relative = 2 * t.scale / d.scale
    return _compute_elliptical_t_form(
        d.df, t.df, 1, (t.loc / d.scale) ** 2, (relative, relative**2)
    )


@_register_families(dist.MultivariateStudentT)
def _compute_multivariate_student_t_form(d: Any, t: Any) -> Numbers:
    loc = _compute_quadratic_form(jnp.linalg.inv(d.scale), t.loc)
    return _compute_elliptical_t_form(
        d.df, t.df, d.event_shape[0], loc, _compute_traces(d.scale, t.scale)
    )


@_register_families(dist.Wishart, dist.InverseWishart)
def _compute_wishart_form(d: Any, t: Any) -> Numbers:
    trace, trace_of_square = _compute_traces(d.scale, t.scale)
    df_information = (
        jnp.sum(_compute_trigamma((d.df[..., None] - np.arange(d.event_shape[0])) / 2), -1) / 4
    )
    sign = 1 if isinstance(d, dist.Wishart) else -1
    return d.df * trace_of_square / 2 + sign * trace * t.df + df_information * t.df**2


@_register_families(dist.LKJ, dist.LKJCholesky)
def _compute_lkj_form(d: Any, t: Any) -> Numbers:
    """The variance of log det R, a sum of independent terms log(1 − ρ²) in partial correlations."""
    counts = np.arange(1, d.event_shape[0])
    shapes = d.concentration[..., None] + (counts - 1) / 2
    return (
        jnp.sum(counts * (_compute_trigamma(shapes) - _compute_trigamma(shapes + 0.5)), -1)
        * t.concentration**2
    )


@_register_families(dist.HalfStudentT)
def _compute_half_student_t_form(d: Any, t: Any) -> Numbers:
    """The sign of a t draw carries no information about `df` or `scale`."""
    return squared_length(d._unfolded(), d._unfolded().replace(df=t.df, loc=0.0, scale=t.scale))


@_register_families(dist.SkewNormal)
def _compute_skew_normal_form(d: Any, t: Any) -> Numbers:
    """Azzalini (1985). With ζ = φ/Φ at shape · z, the score is a polynomial in z plus ζ (u + v z).

    Only E ζ² (u + v z)² needs quadrature: its integrand is nearly normal in z √(1 + shape²).
    """
    shape, spread, step = d.shape, jnp.hypot(1, d.shape), 0.25
    loc, scale = t.loc / d.scale, t.scale / d.scale
    u, v = -shape * loc, t.shape - shape * scale
    z = np.arange(-9, 9 + step, step, dtype=get_real_dtype()) / spread[..., None]
    normal, skewed = dist.Normal(), shape[..., None] * z
    weights = jnp.exp(normal.log_prob(z) + 2 * normal.log_prob(skewed) - normal.log_cdf(skewed))
    a0, a1, a2 = (2 * step / spread * jnp.sum(weights * z**k, -1) for k in range(3))
    cross = math.sqrt(2 / math.pi) / spread**3 * (shape * (1 + 2 * shape**2) * scale + t.shape)
    return loc**2 + 2 * scale**2 + 2 * loc * cross + a0 * u**2 + 2 * a1 * u * v + a2 * v**2


@_register_families(dist.VonMises)
def _compute_von_mises_form(d: Any, t: Any) -> Numbers:
    """With A = I₁/I₀, the informations are concentration · A and A′."""
    ones = jnp.ones_like(d.concentration)
    variance, slope = jax.jvp(compute_circular_variance, (d.concentration,), (ones,))
    return d.concentration * (1 - variance) * t.loc**2 - slope * t.concentration**2


@_register_families(dist.ZeroSumNormal, dist.ICAR)
def _compute_intrinsic_normal_form(d: Any, t: Any) -> Numbers:
    return 2 * d.rank * (t.scale / d.scale) ** 2
