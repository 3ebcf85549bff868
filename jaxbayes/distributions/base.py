"""What every distribution offers. A family fills in the methods that start with an underscore."""

import functools
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes import supports
from jaxbayes.arrays import (
    Numbers,
    Shape,
    as_real,
    as_shape,
    broadcasts_to,
    get_epsilon,
    get_namespace,
    get_real_dtype,
    is_traced,
    jit_if_concrete,
)
from jaxbayes.distributions import checks, quantiles
from jaxbayes.errors import Error, InputError
from jaxbayes.pytree import Pytree, static
from jaxbayes.special import Tails, at_ends, overwrite, where
from jaxbayes.supports import Support
from jaxbayes.supports.matrices import is_symmetric


class Distribution(Pytree):
    """A batch of independent distributions of one family.

    A value has shape `batch_shape + event_shape`. Parameters broadcast against each other, and
    against the values given to any method.
    """

    expanded: Shape = static()

    has_prefix_conditional: ClassVar[bool] = False
    """Whether `marginalize_to_prefix` and `condition_on_prefix` are available."""

    # The valid values of each parameter, in the order of the constructor's arguments.
    _domains: ClassVar[dict[str, Support]] = {}
    # Parameters whose invalid values make the family's own formula NaN, and so need no guard.
    _self_checking: ClassVar[tuple[str, ...]] = ()
    # Parameters that may be left out.
    _optional: ClassVar[tuple[str, ...]] = ()
    # Whether the formula's gradient is finite outside the support too, so that it needs no guard.
    _is_finite_outside: ClassVar[bool] = False

    @property
    def support(self) -> Support:
        """The set of possible values."""
        return supports.real

    @property
    def parameters(self) -> dict[str, Numbers]:
        """The parameters by name, in the form in which they were given."""
        values = {name: vars(self)[_field(name)] for name in self._domains}
        return {name: value for name, value in values.items() if value is not None}

    @property
    def parameter_supports(self) -> dict[str, Support]:
        """The valid values of each parameter."""
        return {name: self._domains[name] for name in self.parameters}

    @property
    def batch_shape(self) -> Shape:
        """The shape of the batch of independent distributions."""
        return np.broadcast_shapes(self.expanded, *self._batch_shapes().values())

    @property
    def event_shape(self) -> Shape:
        """The shape of a single value."""
        return ()

    @property
    def observation_shape(self) -> Shape:
        """The leading event axes that index separate observations, as time does in a series."""
        return ()

    @property
    def is_proper(self) -> bool:
        """Whether the density integrates to one."""
        return True

    def expand(self, shape: int | Shape) -> Self:
        """The same family with its batch broadcast to `shape`. The parameters stay as they are."""
        if is_traced(shape):
            raise InputError("The shape given to expand must be Python integers, not an array.")
        shape, batch = as_shape(shape), self.batch_shape
        if not broadcasts_to(batch, shape) or min(shape, default=0) < 0:
            raise InputError(f"{self._name} has batch shape {batch}: it cannot expand to {shape}.")
        return self.replace(expanded=shape)

    def admits(self, x: Numbers) -> Numbers:
        """Whether each value may be observed."""
        return self.support.contains(x)

    def log_prob(self, x: Numbers) -> jax.Array:
        """The log density or log mass of each value; −inf outside the support."""
        self._check_event(x := _argument(x))
        return _log_prob(self, x)

    def compute_pointwise_log_prob(self, x: Numbers) -> jax.Array:
        """The terms of `log_prob`, with the further axes `observation_shape`.

        The term of a step in a series is its log density given the earlier steps.
        """
        return self.log_prob(x)

    def get_frequencies(self) -> Numbers:
        """How many observations each pointwise term stands for, or `None` if each is one."""
        return None

    def iterate_components(self) -> Iterator["Distribution"]:
        """This distribution, and those that it is built from."""
        yield self
        for name in self.__dataclass_fields__:
            value = vars(self).get(name)
            for part in value if isinstance(value, tuple) else (value,):
                if isinstance(part, Distribution):
                    yield from part.iterate_components()

    def marginalize_to_prefix(self, count: int) -> "Distribution":
        """The distribution of the first `count` elements along the first event axis."""
        raise Error(f"{self._name} has no marginal distribution of its first elements.")

    def condition_on_prefix(self, prefix: Numbers) -> "Distribution":
        """The distribution of the remaining elements along the first event axis, given `prefix`."""
        raise Error(f"{self._name} cannot be conditioned on its first elements.")

    def sample(self, key: jax.Array, shape: int | Shape = ()) -> jax.Array:
        """Independent draws, of shape `shape + batch_shape + event_shape`."""
        if not hasattr(key, "dtype") or np.issubdtype(type(key), np.integer):
            raise InputError(f"sample takes a key, such as jax.random.key(0), not {key!r}.")
        return _sample(self.replace(expanded=as_shape(shape) + self.batch_shape), key)

    def mean(self) -> jax.Array:
        """The mean of each element: inf where it diverges, NaN where it is undefined."""
        return _mean(self)

    def variance(self) -> jax.Array:
        """The variance of each element: inf where it diverges, NaN where it is undefined."""
        return _variance(self)

    def log_cdf(self, x: Numbers) -> jax.Array:
        """log P(X ≤ x)."""
        return self.log_tails(x)[0]

    def log_sf(self, x: Numbers) -> jax.Array:
        """log P(X > x)."""
        return self.log_tails(x)[1]

    def log_tails(self, x: Numbers) -> Tails:
        """`log_cdf` and `log_sf` together, for the price of one."""
        self._require_scalar("distribution function")
        return _log_tails(self, _argument(x))

    def quantile(self, p: Numbers) -> jax.Array:
        """The least x with P(X ≤ x) ≥ p, as a real number; NaN unless p is between 0 and 1."""
        self._require_scalar("quantiles")
        return _quantile(self, _argument(p))

    def constrain(self, u: Numbers) -> tuple[Numbers, Numbers, Numbers]:
        """The value at unconstrained coordinates `u`, its `log_prob`, and the total log Jacobian.

        This is `support.constrain` followed by `log_prob`, but it stays right where the value
        itself rounds to the edge of the support, as half the mass of Gamma(0.001, 1) does.
        """
        with np.errstate(all="ignore"):
            x, log_jacobian = self.support.constrain(u)
            return x, self._finish(self._log_prob_at(u, x)), log_jacobian

    def __repr__(self) -> str:
        words = [f"{name}={_brief(value)}" for name, value in self._arguments().items()]
        suffix = f".expand({self.expanded})" if self.expanded else ""
        return f"{self._name}({', '.join(words)}){suffix}"

    def _log_prob(self, x: Numbers) -> Numbers:
        """The formula, for values inside the support."""
        raise NotImplementedError

    def _log_prob_at(self, u: Numbers, x: Numbers) -> Numbers:
        """The formula, for a value whose unconstrained coordinates are known too."""
        return self._log_prob(x)

    def _log_tails(self, x: Numbers) -> Tails:
        """log P(X ≤ x) and log P(X > x), for values that have mass on both sides."""
        raise Error(f"{self._name} has no distribution function, so it has no tails or quantiles.")

    def _quantile(self, log_p: Numbers, log_q: Numbers) -> Numbers:
        """The value with these two tails. Each is needed where the other has rounded to zero."""
        search = quantiles.discrete if self.support.is_discrete else quantiles.continuous
        return search(self, log_p, log_q)

    def _moments_between(self, low: Numbers, high: Numbers) -> tuple[Numbers, Numbers] | None:
        """The mean and variance once truncated, from a family that knows better than quadrature."""
        return None

    def _log_prob_positive(self) -> Numbers:
        """log P(X > 0) for a count, which normalizes its zero-truncated distribution."""
        return self.log_sf(0.0)

    def _sample_positive(self, key: jax.Array, shape: Shape) -> Numbers | None:
        """Draws of a count given X > 0, from a family that has a faster method than inversion."""
        return None

    def _rough_quantile(self, z: Numbers, log_p: Numbers, log_q: Numbers) -> Numbers:
        """Where the search for a quantile starts. z is the standard normal quantile."""
        return self.support.interior_point()

    def _sample(self, key: jax.Array, shape: Shape) -> Numbers:
        """Draws for a batch of this shape."""
        raise Error(f"{self._name} cannot be drawn from.")

    def _mean(self) -> Numbers:
        raise Error(f"The mean of {self._name} is not known. Average its draws instead.")

    def _variance(self) -> Numbers:
        raise Error(f"The variance of {self._name} is not known. Estimate it from draws instead.")

    def _formula_domain(self) -> Support | None:
        """Where `_log_prob` holds, or `None` if it is right everywhere."""
        support = self.support
        return None if support is supports.real or support is supports.real_vector else support

    @property
    def _name(self) -> str:
        return type(self).__name__

    def _arguments(self) -> dict[str, Any]:
        return self.parameters

    def _batch_shapes(self) -> dict[str, Shape]:
        return {
            name: np.shape(value)[: np.ndim(value) - self._domains[name].event_ndim]
            for name, value in self.parameters.items()
        }

    def _last_batch_element(self, k: int) -> Self:
        """The distributions at index k of the last batch axis, for a family with no base."""
        values, changes = self.parameters, {}
        for name, shape in self._batch_shapes().items():
            if shape:
                event = [slice(None)] * self._domains[name].event_ndim
                changes[_field(name)] = values[name][..., min(k, shape[-1] - 1), *event]
        return self.replace(expanded=self.expanded[:-1], **changes)

    def _set(self, **parameters: Any) -> None:
        """Store the parameters, and refuse concrete ones that are not valid."""
        self._assign(expanded=())
        for name, value in parameters.items():
            if value is not None or name not in self._optional:
                value = checks.as_parameter(self._name, name, value, self._domains[name])
            self._assign(**{_field(name): value})
        checks.check_broadcast(self._name, self._batch_shapes())
        values = self.parameters
        for name, domain in self.parameter_supports.items():
            if not is_traced(values[name], domain):
                checks.check_values(self._name, name, np.asarray(values[name]), domain)

    def _exactly_one(self, **forms: Any) -> None:
        if sum(value is not None for value in forms.values()) != 1:
            raise InputError(f"{self._name} takes exactly one of {' and '.join(forms)}.")

    def _check_event(self, x: Numbers) -> None:
        event = self.event_shape
        if event and x.shape[-len(event) :] != event:
            raise InputError(f"A value of {self._name} has shape {event}, but x has {x.shape}.")

    def _check_prefix_length(self, count: int, minimum: int) -> None:
        if not minimum <= count <= self.event_shape[0]:
            raise InputError(
                f"{self._name}: a prefix must have from {minimum} to {self.event_shape[0]} "
                f"elements, not {count}."
            )

    def _validate_prefix(self, prefix: Numbers, minimum: int) -> tuple[Numbers, int]:
        """The argument of `condition_on_prefix` as an array, and its length."""
        prefix, (length, *rest) = as_real(prefix), self.event_shape
        shape = prefix.shape[-1 - len(rest) :]
        if prefix.ndim <= len(rest) or list(shape[1:]) != rest or not minimum <= shape[0] < length:
            raise InputError(
                f"{self._name}: prefix must hold the first {minimum} to {length - 1} elements of a "
                f"value of shape {self.event_shape}, but it has shape {prefix.shape}."
            )
        return prefix, shape[0]

    def _require_scalar(self, what: str) -> None:
        if self.event_shape:
            raise Error(f"{self._name} has no {what}: its values have shape {self.event_shape}.")

    def _finish(self, log_prob: Numbers) -> jax.Array:
        return self._over_batch(self._nan_if_invalid(log_prob, skip=self._self_checking))

    def _nan_if_invalid(self, result: Numbers, skip: tuple[str, ...] = ()) -> Numbers:
        """Traced parameters could not be checked when they were given."""
        values = self.parameters
        are_valid = [
            # A factorization detects a matrix that is not definite, but reads only one triangle.
            (is_symmetric if name in skip else domain.contains)(values[name])
            for name, domain in self.parameter_supports.items()
            if is_traced(values[name], domain)
            and (name not in skip or isinstance(domain, supports.PositiveDefinite))
        ]
        if not are_valid:
            return result
        return overwrite(functools.reduce(jnp.logical_and, are_valid), result, np.nan)

    def _over_batch(self, result: Numbers, event: Shape = ()) -> jax.Array:
        shape = np.broadcast_shapes(np.shape(result), self.batch_shape + event)
        is_ready = isinstance(result, jax.Array) and result.shape == shape
        return result if is_ready else jnp.broadcast_to(as_real(result), shape)

    def _stand_in(self, x: Numbers, keep: Numbers) -> Numbers:
        """Swap the values not kept for harmless ones, so that no NaN reaches a gradient."""
        event = self.event_shape
        point = self.support.interior_point(event)
        point = jax.lax.stop_gradient(point) if is_traced(point) else as_real(point)
        return where(keep.reshape(keep.shape + (1,) * len(event)), x, point)


@jit_if_concrete
def _log_prob(self: Distribution, x: Numbers) -> jax.Array:
    domain = self._formula_domain()
    if domain is None:
        result = self._log_prob(x)
    else:
        inside = domain.contains(x)
        safe = x if self._is_finite_outside else self._stand_in(x, inside)
        result = overwrite(inside, self._log_prob(safe), -np.inf)
    return self._finish(result)


@jit_if_concrete
def _log_tails(self: Distribution, x: Numbers) -> Tails:
    support = self.support
    if support.is_discrete:
        x = get_namespace(x).floor(x)
    is_below = x <= support.get_cdf_cut(support.low)
    is_above = x >= support.high
    tails = self._log_tails(self._stand_in(x, ~(is_below | is_above)))
    lower, upper = (self._nan_if_invalid(tail) for tail in at_ends(is_below, is_above, tails))
    return self._over_batch(lower), self._over_batch(upper)


@jit_if_concrete
def _quantile(self: Distribution, p: Numbers) -> jax.Array:
    support, is_inside = self.support, (p > 0) & (p < 1)
    inner = jnp.where(is_inside, p, 0.5)
    if support.is_discrete:
        # A probability that came from the distribution function must not round up past its step.
        inner = inner * (1 - 16 * get_epsilon() * (1 - jnp.log(jax.lax.stop_gradient(inner))))
    x = self._quantile(jnp.log(inner), jnp.log1p(-inner))
    edge = jnp.where(p == 0, support.low, jnp.where(p == 1, support.high, np.nan))
    return self._over_batch(self._nan_if_invalid(jnp.where(is_inside, x, edge)))


@jit_if_concrete
def _sample(self: Distribution, key: jax.Array) -> jax.Array:
    draws = self._sample(key, self.batch_shape)
    return jnp.asarray(draws, int if self.support.is_discrete else float)


@jit_if_concrete
def _mean(self: Distribution) -> jax.Array:
    return self._over_batch(self._mean(), self.event_shape)


@jit_if_concrete
def _variance(self: Distribution) -> jax.Array:
    return self._over_batch(self._variance(), self.event_shape)


def _argument(x: Numbers) -> Numbers:
    """Like `as_real`, but an array that is on a device already stays there."""
    return x if isinstance(x, jax.Array) and x.dtype == get_real_dtype() else as_real(x)


def _brief(value: Any) -> str:
    if isinstance(value, Pytree | str) or is_traced(value):
        return repr(value)
    array = np.asarray(value)
    if array.size > 12:
        return f"<array of shape {array.shape}>"
    return " ".join(
        np.array2string(array, separator=", ", formatter={"all": "{:g}".format}).split()
    )


def _field(parameter: str) -> str:
    """The attribute that holds a parameter. `mean` is taken by the method."""
    return "mu" if parameter == "mean" else parameter
