"""Densities outside the table: the flat one, and the user's own."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes import supports
from jaxbayes._jaxpr.capture import CapturedFunction, capture_function
from jaxbayes.arrays import Numbers, Shape, as_real, as_shape
from jaxbayes.distributions.base import Distribution
from jaxbayes.errors import Error, InputError
from jaxbayes.pytree import Pytree, static
from jaxbayes.random import convert_to_threefry, wrap_key_data
from jaxbayes.supports import Support


class OnSupport(Distribution):
    """A density whose support and event shape are given, not implied by its parameters."""

    domain: Support
    event: Shape = static()

    @property
    def support(self) -> Support:
        return self.domain

    @property
    def event_shape(self) -> Shape:
        return self.event

    def _batch_shapes(self) -> dict[str, Shape]:
        if self.event:
            return {}
        return {"support": np.broadcast_shapes(*map(np.shape, jax.tree.leaves(self.domain)))}

    def _set_support(self, support: Support, shape: Shape, name: str) -> None:
        if not isinstance(support, Support):
            raise InputError(f"{self._name} needs a support from jb.supports, not {support!r}.")
        ndim = support.event_ndim
        if len(shape) < ndim or len(set(shape[len(shape) - ndim :])) > 1:
            example = (3,) * ndim
            raise InputError(
                f"{self._name}: a value that is {support} needs a {name} such as {example}, "
                f"not {shape}."
            )
        self._assign(domain=support, event=shape, expanded=())


class Flat(OnSupport):
    """The improper prior, whose log density is zero all over its support.

    Args:
        support: The set of possible values.
        shape: The shape of the variable, with the axes of a vector or matrix last.
    """

    def __init__(self, support: Support = supports.real, shape: int | Shape = ()) -> None:
        shape = as_shape(shape)
        self._set_support(support, shape, "shape")
        cut = len(shape) - support.event_ndim
        self._assign(expanded=shape[:cut], event=shape[cut:])

    @property
    def is_proper(self) -> bool:
        return False

    def _arguments(self) -> dict[str, Any]:
        return {"support": str(self.domain)}

    def _formula_domain(self) -> Support:
        return self.domain

    def _log_prob(self, x: Numbers) -> Numbers:
        return 0.0

    def _sample(self, key: jax.Array, shape: Shape) -> Numbers:
        raise Error("Flat is improper, so it cannot be drawn from. Use a proper prior.")


class Custom(OnSupport):
    """A distribution given by its log density.

    Args:
        log_prob: Maps values to their log densities, one for each value: it sums over the axes
            of `event_shape`. The evidence needs it to be normalized.
        support: The set of possible values, or of each of their elements.
        event_shape: The shape of a single value.
        sample: `sample(key, shape)` returns draws of shape `shape + event_shape`, and
            `sample(key)` one draw. Either form will do.
    """

    density: Callable[[Numbers], Numbers] = static()
    draw: Callable[..., Numbers] | None = static()
    drawn_batch: Shape = static()
    is_normalized: bool = static()
    """Whether its mass is known to be one, as that of another library's family is."""
    traces: "_Traces | _Recorder | None"

    def __init__(
        self,
        log_prob: Callable[[Numbers], Numbers],
        support: Support = supports.real,
        event_shape: int | Shape = (),
        sample: Callable[..., Numbers] | None = None,
    ) -> None:
        if not callable(log_prob) or not (sample is None or callable(sample)):
            raise InputError("Custom: log_prob and sample must be functions.")
        self._set_support(support, as_shape(event_shape), "event_shape")
        self._assign(
            density=log_prob, draw=sample, drawn_batch=(), is_normalized=False, traces=None
        )
        if sample is not None:
            # The functions may close over arrays, and then one draw is already a batch.
            shape = [()] if _takes_shape(sample) else []
            one = jax.eval_shape(lambda: sample(jax.random.key(0), *shape))
            self._assign(drawn_batch=one.shape[: max(one.ndim - len(self.event), 0)])

    def admits(self, x: Numbers) -> Numbers:
        extra_axes = tuple(range(self.domain.event_ndim - len(self.event), 0))
        return self.domain.contains(x).all(extra_axes)

    def log_prob(self, x: Numbers) -> jax.Array:
        """The user's function of `x`, whose integers stay integers; −inf outside the support."""
        self._check_event(x := jnp.asarray(x))
        if self.domain is supports.real:
            return self._finish(self._log_prob(x))
        inside = jnp.asarray(self.admits(x))
        safe = self._stand_in(x, inside)
        value = self._log_prob(safe.astype(int) if self.domain.is_discrete else safe)
        inside = inside if np.ndim(value) else inside.all()
        return self._finish(jnp.where(inside, value, -np.inf))

    def _arguments(self) -> dict[str, Any]:
        return {"log_prob": getattr(self.density, "__name__", "..."), "support": str(self.domain)}

    def _batch_shapes(self) -> dict[str, Shape]:
        return {**super()._batch_shapes(), "sample": self.drawn_batch}

    def _log_prob(self, x: Numbers) -> Numbers:
        return self.traces.log_prob(x, self.event) if self.traces else self._call_density(x)

    def _sample(self, key: jax.Array, shape: Shape) -> Numbers:
        if self.draw is None and not isinstance(self.traces, _Traces):
            raise Error("This Custom distribution cannot be drawn from: give it sample=.")
        key = convert_to_threefry(key)
        return self.traces.sample(key, shape) if self.traces else self._call_draw(key, shape)

    def _call_density(self, x: Numbers) -> Numbers:
        batch = x.shape[: x.ndim - len(self.event)]
        one = jax.ShapeDtypeStruct(self.event, x.dtype)
        if batch and self.event and jax.eval_shape(lambda x: self.density(x), one).shape == ():
            # The function may be written for one value only, as a forward pass is.
            return jax.vmap(self.density)(x.reshape(-1, *self.event)).reshape(batch)
        value = as_real(self.density(x))
        is_summed = value.ndim < len(batch) and math.prod(self.batch_shape) > 1
        if is_summed or (self.event and value.shape == x.shape and not batch):
            raise InputError(
                f"Custom: log_prob turned x of shape {x.shape} into shape {value.shape}. It must "
                f"give one number for each value of event_shape {self.event}."
            )
        return value

    def _call_draw(self, key: jax.Array, shape: Shape) -> Numbers:
        assert self.draw is not None
        leading, expected = shape[: len(shape) - len(self.drawn_batch)], shape + self.event
        if _takes_shape(self.draw):
            draws = self.draw(key, shape)
            draws = draws if np.shape(draws) == expected else self.draw(key, leading)
        else:
            draws = jax.vmap(self.draw)(jax.random.split(key, math.prod(leading)))
            draws = draws.reshape(leading + draws.shape[1:])
        if np.shape(draws) != expected:
            raise InputError(f"Custom: sample gave shape {np.shape(draws)}, not {expected}.")
        return draws


class _Traces(Pytree):
    """The user's functions, captured for one shape. Further leading axes are mapped over."""

    density: CapturedFunction | None
    draw: CapturedFunction | None
    draw_shape: Shape = static()
    failure: str = static()
    """Why one of them could not be captured."""

    def log_prob(self, x: Numbers, event: Shape) -> Numbers:
        if (density := self.density) is None:
            raise Error(self.failure)
        if x.shape == (shape := density.inputs[0].shape):
            return density(x)
        leading = _get_leading_shape(x.shape, shape)
        values = jax.vmap(density)(jnp.reshape(x, (math.prod(leading), *shape)))
        if values.shape[1:] + event != shape:
            raise Error(f"Custom: log_prob was traced for shape {shape}, but x has {x.shape}.")
        return values.reshape(leading + values.shape[1:])

    def sample(self, key: jax.Array, shape: Shape) -> Numbers:
        if self.draw is None:
            raise Error(self.failure)
        if not (leading := _get_leading_shape(shape, self.draw_shape)):
            return self.draw(key)
        draws = jax.vmap(self.draw)(jax.random.split(key, math.prod(leading)))
        return draws.reshape(leading + draws.shape[1:])


@jax.tree_util.register_static
class _Recorder:
    """Captures the user's functions at the shapes with which wrappers call them."""

    def __init__(self, custom: Custom) -> None:
        self.custom, self.traces = custom, _Traces(None, None, (), "")

    def log_prob(self, x: Numbers, event: Shape) -> Numbers:
        density = capture_function(self.custom._call_density, x)
        self.traces = self.traces.replace(density=density)
        return _create_zeros(density)

    def sample(self, key: jax.Array, shape: Shape) -> Numbers:
        draw = capture_function(lambda key: self.custom._call_draw(key, shape), key)
        self.traces = self.traces.replace(draw=draw, draw_shape=shape)
        return _create_zeros(draw)


def capture_custom_functions(
    distribution: Distribution, value: Any, is_observed: bool
) -> Distribution:
    """The distribution with the functions of each `Custom` in it traced, for values like `value`.

    The functions may close over tracers and outer variables, which become leaves. An error in
    `sample`, or in `log_prob` unless `is_observed`, is raised only when that function is used.
    """

    def map_customs(function: Callable[[Custom], Custom], tree: Distribution) -> Distribution:
        def is_custom(node: Any) -> bool:
            return isinstance(node, Custom)

        return jax.tree.map(lambda x: function(x) if is_custom(x) else x, tree, is_leaf=is_custom)

    def start(custom: Custom) -> Custom:
        return custom if custom.traces else custom.replace(traces=_Recorder(custom))

    def finish(custom: Custom) -> Custom:
        if not isinstance(custom.traces, _Recorder):
            return custom
        traces = custom.traces.traces.replace(failure=" ".join(failures))
        return custom.replace(density=None, draw=None, traces=traces)

    recording, failures = map_customs(start, distribution), []
    try:
        jax.eval_shape(lambda x: recording.log_prob(x), value)
    except (Error, TypeError, ValueError, IndexError) as error:
        if is_observed:
            raise
        failures.append(str(error))
    batch = value.shape[: value.ndim - len(distribution.event_shape)]
    try:
        key = jax.ShapeDtypeStruct((2,), np.uint32)
        jax.eval_shape(lambda x: recording._sample(wrap_key_data(x), batch), key)
    except (Error, TypeError, ValueError, IndexError) as error:
        failures.append(str(error))
    return map_customs(finish, recording)


def _create_zeros(function: CapturedFunction) -> jax.Array:
    node = function.jaxpr.flat.outputs
    return jnp.zeros(node.shape, node.dtype)


def _get_leading_shape(shape: Shape, traced_shape: Shape) -> Shape:
    count = len(shape) - len(traced_shape)
    if count < 0 or shape[count:] != traced_shape:
        raise Error(f"Custom was traced for shape {traced_shape}, so it cannot take {shape}.")
    return shape[:count]


def _takes_shape(sample: Callable[..., Numbers]) -> bool:
    try:
        inspect.signature(sample).bind("key", "shape")
    except TypeError:
        return False
    return True
