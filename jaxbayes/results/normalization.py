"""The check that a model's distributions integrate to one, without which it has no evidence."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes import supports
from jaxbayes._jaxpr.compilation import jit_function
from jaxbayes.arrays import Numbers, Shape
from jaxbayes.distributions import Censored, Custom, Distribution, Masked, Weighted
from jaxbayes.errors import Error, format_names
from jaxbayes.integration.joint_density import MAX_DIMENSION
from jaxbayes.integration.posterior_integral import Estimate, PosteriorIntegral
from jaxbayes.model import DensityArguments, LogDensity, Model, Trace, Values, build_log_density
from jaxbayes.model.checks import iterate_components
from jaxbayes.model.imputation import get_missing_name
from jaxbayes.supports import Support

UNVERIFIED_FAMILIES = (Custom, Masked, Censored, Weighted)
"""As priors, these need not be normalized."""
MAX_CHECKED_ELEMENTS = 32
"""The number of evenly spaced batch elements of one prior that are integrated."""
SUMMATION_RADIUS = 2**14
"""A discrete prior is summed over this many integers on each side of a value."""
MAX_CHECKED_OBSERVATIONS = 8
IMPLIED_SUPPORTS = (
    supports.positive,
    supports.nonnegative_integer,
    supports.unit_interval,
    supports.boolean,
)
"""A `Custom` likelihood needs no `support=`, so its density may be meant for one of these."""
LOG_MASS_TOLERANCE = 1e-5
REMEDY = (
    "For the log integral of the density as it is written, read log_normaliser, or pass "
    "check_priors=False to Draws.log_evidence."
)


class UnverifiedEntry(NamedTuple):
    element_count: int
    is_discrete: bool
    unconstrained_shape: Shape


def require_normalized_priors(target: LogDensity, values: Values) -> None:
    """Raise if a prior is improper, or is found by quadrature not to integrate to one.

    A `Custom` likelihood is checked where its mass is finite. A `Density` passes: its evidence
    is its integral.

    Args:
        target: The model and its data.
        values: Constrained values of the parameters, at which the parents of a prior are fixed.
    """
    if not isinstance((target := target.joint).source, Model):
        return
    improper, unverified = target.inspect_trace(_classify_distributions)
    # The likelihood holds the density of imputed values, so their flat prior is not counted.
    imputed = set(map(get_missing_name, target.source.impute))
    if improper := [name for name in improper if name not in imputed]:
        raise Error(
            f"There is no evidence, because the distribution of {format_names(improper)} is "
            f"improper or not normalized: its scale, and so any Bayes factor, is arbitrary. Use a "
            f"proper prior."
        )
    for name, (count, is_discrete, shape) in unverified.items():
        is_integrable = math.prod(shape) <= MAX_DIMENSION and not (is_discrete and shape)
        if name in target.model.likelihood:
            if is_integrable and name not in target.source.impute:
                _require_normalized_likelihood(target, name, values)
            continue
        if not is_integrable:
            raise Error(
                f"The evidence needs the prior of {name!r} to be normalized, and it has too many "
                f"dimensions for that to be checked. {REMEDY}"
            )
        for index in np.linspace(0, count - 1, min(count, MAX_CHECKED_ELEMENTS)).astype(int):
            log_mass = _compute_log_mass(target, name, values, index)
            if not _is_normalized(log_mass):
                raise Error(
                    f"The evidence needs normalized priors, but the log of the total mass of the "
                    f"prior of {name!r} is {log_mass.value:.6g}, not 0. Correct its log density. "
                    + REMEDY
                )


def _require_normalized_likelihood(target: LogDensity, name: str, values: Values) -> None:
    """Raise if no checked observation has a mass of one, as when a constant is dropped.

    One such observation suffices, as the others may be censored. An infinite mass is inconclusive:
    the observation may be a placeholder for a term that is computed from other data.
    """
    observed = np.asarray(target.data[name])
    count = target.inspect_trace(_classify_distributions)[1][name].element_count
    is_scalar = count == observed.size
    implied = [x for x in IMPLIED_SUPPORTS if is_scalar and np.all(x.contains(observed))]
    log_masses = []
    for support in [None, *implied]:
        for index in np.linspace(0, count - 1, min(count, MAX_CHECKED_OBSERVATIONS)).astype(int):
            try:
                log_masses.append(_compute_log_mass(target, name, values, index, support))
            except (Error, NotImplementedError, TypeError, ValueError):
                return  # A likelihood need not accept real values of y, or have a derivative in y.
            if _is_normalized(log_masses[-1]) or not np.isfinite(log_masses[0].value):
                return
    if log_masses:
        raise Error(
            f"The evidence needs a normalized likelihood, but the log of the total mass of the "
            f"Custom density of {name!r} is {log_masses[0].value:.6g}, not 0. Include its "
            f"constants, and declare its support=. {REMEDY}"
        )


def _is_normalized(log_mass: Estimate) -> bool:
    return bool(abs(log_mass.value) <= log_mass.error + LOG_MASS_TOLERANCE)


def _compute_log_mass(
    target: LogDensity, name: str, values: Values, index: int, support: Support | None = None
) -> Estimate:
    element = _build_element_density(target, name, values, index, support)
    return _sum_prior(element) if element.program.discrete else _integrate_prior(element)


def _classify_distributions(trace: Trace) -> tuple[list[str], dict[str, UnverifiedEntry]]:
    """The names of the improper entries, and those that must be integrated."""
    improper, unverified = [], {}
    for name, distribution in trace.distributions.items():
        components, support = list(iterate_components(distribution)), distribution.support
        if not all(component.is_proper for component in components):
            improper.append(name)
        elif _needs_integration(components, is_prior=name in trace.model.prior):
            event_size = math.prod(distribution.event_shape)
            count = jnp.size(trace.values[name]) // max(event_size, 1)
            shape = support.free_shape(distribution.event_shape)
            unverified[name] = UnverifiedEntry(count, support.is_discrete, shape)
    return improper, unverified


def _needs_integration(components: list[Distribution], is_prior: bool) -> bool:
    """A masked or censored observation has a probability, which need not integrate to one."""
    unknown = [x for x in components if not (isinstance(x, Custom) and x.is_normalized)]
    families = [type(x) for x in unknown if isinstance(x, UNVERIFIED_FAMILIES)]
    return bool(families) if is_prior else families == [Custom]


def _build_element_density(
    target: LogDensity, name: str, values: Values, index: int, support: Support | None
) -> LogDensity:
    """A model of one batch element of an entry, with the parameters fixed at `values`."""

    def build_element(_value: Array, _index: Array) -> Custom:
        prior = target.program.trace_constrained(values, target.arguments).distributions[name]

        def flatten_batch(x: Numbers) -> Array:
            return jnp.broadcast_to(x, _value.shape).reshape(-1, *prior.event_shape)

        def log_prob(x: Array) -> Array:
            elements = flatten_batch(_value).astype(x.dtype).at[_index].set(x)
            return prior.log_prob(elements.reshape(_value.shape)).ravel()[_index]

        own_support = jax.tree.map(
            lambda bound: flatten_batch(bound)[_index] if np.ndim(bound) else bound, prior.support
        )
        return Custom(log_prob, support or own_support, prior.event_shape)

    value = values[name] if name in target.model.prior else target.data[name]
    data = {"_value": np.asarray(value), "_index": np.asarray(index)}
    return build_log_density(Model({name: build_element}), data)


def _integrate_prior(element: LogDensity) -> Estimate:
    try:
        return PosteriorIntegral.from_target(element).log_total
    except Error:
        return Estimate(math.inf, 0.0)


def _sum_prior(element: LogDensity) -> Estimate:
    program, (name,) = element.program, element.model.prior

    def compute_log_mass(arguments: DensityArguments) -> Array:
        value = arguments.data["_value"].ravel()[arguments.data["_index"]]
        prior = program.trace_constrained({name: value}, arguments).distributions[name]
        grid = value + jnp.arange(-SUMMATION_RADIUS, SUMMATION_RADIUS)
        return jax.nn.logsumexp(
            jax.lax.map(prior.log_prob, grid), where=prior.support.contains(grid)
        )

    compiled = program.get_or_build("log mass", lambda: jit_function(compute_log_mass))
    return Estimate(float(compiled(element.arguments)), 0.0)
