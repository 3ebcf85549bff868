"""Markov series: a first value, and the distribution of each value given the previous ones."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes import supports
from jaxbayes._jaxpr.capture import CapturedFunction, capture_function
from jaxbayes._jaxpr.linearity import is_affine_function
from jaxbayes.arrays import Numbers, Shape, as_real, broadcasts_to, get_real_dtype, is_traced
from jaxbayes.distributions.base import Distribution
from jaxbayes.distributions.custom import capture_custom_functions
from jaxbayes.distributions.multivariate import MultivariateNormal
from jaxbayes.distributions.wrappers import reject_observation_wrapper
from jaxbayes.errors import Error, InputError, validate_integer
from jaxbayes.pytree import static
from jaxbayes.supports import Support
from jaxbayes.variates import standard


class Markov(Distribution):
    """A series with density f(x₀) Π f(xₜ | xₜ₋₁), whose first event axis is time.

    The state has the shape of a draw from `initial`, so a value has shape `(step_count, *state)`.
    As a likelihood, it has one observation for each step. `expand` gives independent series.

    Args:
        initial: The distribution of the first state. `Flat()` conditions on that state.
        transition: `transition(previous, *inputs at that step)` returns the next distribution.
        step_count: The length of the series. By default, that of the inputs.
        inputs: Arrays whose first axis is time. Their first `order` rows are not used.
        order: The number of lags. Above 1, `initial` describes the first `order` states along its
            first axis, and `previous` holds the last `order` states, oldest first.

    Example:
        ```python
        dist.Markov(dist.Normal(0, 1), lambda x: dist.Normal(0.9 * x, 0.5), step_count=100)
        ```
    """

    initial: Distribution | None
    history: Numbers
    """In place of `initial`, the `order` known states that precede the series."""
    step: CapturedFunction
    inputs: tuple[Numbers, ...]
    """One row for each transition."""
    domain: Support
    step_count: int = static()
    order: int = static()
    state_shape: Shape = static()
    state_batch_shape: Shape = static()
    """The leading axes of a state whose elements are independent given the previous states."""
    has_proper_steps: bool = static()

    has_prefix_conditional: ClassVar[bool] = True

    def __init__(
        self,
        initial: Distribution,
        transition: Callable[..., Distribution],
        step_count: int | None = None,
        inputs: Sequence[Numbers] = (),
        order: int = 1,
    ) -> None:
        if not isinstance(initial, Distribution):
            raise InputError(f"Markov: initial must be a distribution, not {initial!r}.")
        if not callable(transition):
            raise InputError(
                f"Markov: transition must be a function that returns a distribution, such as "
                f"lambda previous: dist.Normal(previous, 1), not {transition!r}."
            )
        reject_observation_wrapper("Markov", "initial", initial)
        order = validate_integer("order", order, 1)
        arrays = _convert_inputs(inputs)
        step_count = _resolve_step_count(step_count, arrays, order)
        shape = initial.batch_shape + initial.event_shape
        if order > 1 and shape[:1] != (order,):
            raise InputError(
                f"Markov: with order={order}, initial must describe the first {order} states along "
                f"its first axis, but it has shape {shape}."
            )
        self._assign(initial=initial, history=None, inputs=tuple(x[order:] for x in arrays))
        self._assign(step_count=step_count, order=order, expanded=())
        self._assign(state_shape=shape[1:] if order > 1 else shape)
        self._capture_transition(initial, transition)
        # Not a field. A trace cannot be pickled, so `__reduce_ex__` calls the constructor again.
        self._assign(_constructor_arguments=(initial, transition, step_count, arrays, order))

    @property
    def support(self) -> Support:
        return self.domain

    @property
    def event_shape(self) -> Shape:
        return (self.step_count, *self.state_shape)

    @property
    def observation_shape(self) -> Shape:
        return (self.step_count, *self.state_batch_shape)

    @property
    def is_proper(self) -> bool:
        return self.has_proper_steps and (self.initial is None or self.initial.is_proper)

    @property
    def transition_count(self) -> int:
        """The number of states that `initial` does not describe."""
        return self.step_count - (0 if self.initial is None else self.order)

    def build_step(self, window: Numbers, inputs: Sequence[Numbers]) -> Distribution:
        """The distribution of the state that follows `window`, the last `order` states."""
        return self.step(window if self.order > 1 else window[0], *inputs)

    def get_step_structure(self) -> Distribution:
        """The distribution of a step, with the nodes of its trace in place of arrays."""
        return self.step.jaxpr.flat.outputs

    def get_step_arguments(self) -> tuple[Any, list[Any]]:
        """The shapes and dtypes of the arguments of `build_step`, for a real window."""
        window = jax.ShapeDtypeStruct((self.order, *self.state_shape), get_real_dtype())
        return window, [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in self.inputs]

    def get_windows(self, series: Numbers) -> jax.Array:
        """For each transition of one series, the `order` states before it."""
        count = len(series) - self.order
        return jnp.stack([series[lag : lag + count] for lag in range(self.order)], 1)

    def get_frequencies(self) -> Numbers:
        if self.initial is None or self.initial.is_proper:
            return None
        is_counted = np.arange(self.step_count) >= self.order
        return as_real(is_counted).reshape(-1, *[1] * len(self.state_batch_shape))

    def compute_pointwise_log_prob(self, x: Numbers) -> jax.Array:
        self._check_event(x := as_real(x))
        return _compute_terms(self, x)

    def marginalize_to_prefix(self, count: int) -> Self:
        self._check_prefix_length(count, self.step_count - self.transition_count)
        inputs = tuple(x[: len(x) - (self.step_count - count)] for x in self.inputs)
        return self.replace(step_count=count, inputs=inputs)

    def condition_on_prefix(self, prefix: Numbers) -> Self:
        prefix, count = self._validate_prefix(prefix, self.step_count - self.transition_count)
        time_axis, remaining = -len(self.event_shape), self.step_count - count
        known = self._prepend_history(prefix)
        history = jax.lax.slice_in_dim(
            known, known.shape[time_axis] - self.order, None, 1, time_axis
        )
        inputs = tuple(x[len(x) - remaining :] for x in self.inputs)
        return self.replace(initial=None, history=history, inputs=inputs, step_count=remaining)

    def replace(self, **changes: Any) -> Self:
        result = super().replace(**changes)
        if changes.keys() != {"expanded"}:
            vars(result).pop("_constructor_arguments", None)
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        if (arguments := vars(self).get("_constructor_arguments")) is None:
            return super().__reduce_ex__(protocol)
        return type(self), arguments, {"expanded": self.expanded}

    def _capture_transition(
        self, initial: Distribution, transition: Callable[..., Distribution]
    ) -> None:
        """Trace `transition`, so that the values that it closes over become leaves."""
        state_shape, is_discrete = self.state_shape, initial.support.is_discrete
        dtype = jax.dtypes.canonicalize_dtype(int if is_discrete else float)

        def build_step(*arguments: Numbers) -> Distribution:
            step = _validate_step(transition(*arguments), state_shape)
            step = step.expand(state_shape[: len(state_shape) - len(step.event_shape)])
            event_ndim = max(len(step.event_shape), len(initial.event_shape))
            self._assign(
                domain=_build_support(initial.support, step.support, 1 + len(state_shape)),
                state_batch_shape=state_shape[: max(len(state_shape) - event_ndim, 0)],
                has_proper_steps=step.is_proper,
            )
            return capture_custom_functions(step, jax.ShapeDtypeStruct(state_shape, dtype), True)

        previous = jax.ShapeDtypeStruct(initial.batch_shape + initial.event_shape, dtype)
        rows = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in self.inputs]
        self._assign(step=capture_function(build_step, previous, *rows))

    def _arguments(self) -> dict[str, Any]:
        start = {"history": self.history} if self.initial is None else {"initial": self.initial}
        return {**start, "step_count": self.step_count}

    def _batch_shapes(self) -> dict[str, Shape]:
        if self.history is None:
            return {}
        return {"history": self.history.shape[: -len(self.event_shape)]}

    def _formula_domain(self) -> None:
        return None

    def _prepend_history(self, x: Numbers) -> jax.Array:
        if self.history is None:
            return jnp.asarray(x)
        ndim = len(self.event_shape)
        batch = np.broadcast_shapes(self.history.shape[:-ndim], x.shape[:-ndim])
        parts = [jnp.broadcast_to(part, batch + part.shape[-ndim:]) for part in (self.history, x)]
        return jnp.concatenate(parts, -ndim)

    def _map_series(self, function: Callable[[Numbers], Any], x: Numbers) -> Any:
        """Apply a function of one series to each batch element of `x`."""
        for _ in range(x.ndim - len(self.event_shape)):
            function = jax.vmap(function)
        return function(x)

    def _compute_step_terms(self, series: Numbers) -> jax.Array:
        def compute_term(window: Numbers, state: Numbers, inputs: Sequence[Numbers]) -> jax.Array:
            return self.build_step(window, inputs).log_prob(state)

        return jax.vmap(compute_term)(self.get_windows(series), series[self.order :], self.inputs)

    def _compute_initial_terms(self, series: Numbers) -> jax.Array:
        """The log density of each of the first `order` states, given those before it."""
        if (initial := self.initial) is None:
            return jnp.zeros((0, *self.state_batch_shape))
        if self.order == 1:
            return initial.log_prob(series[0])[None]
        if initial.batch_shape:
            return initial.log_prob(series[: self.order])
        counts = range(1, self.order + 1)
        totals = [initial.marginalize_to_prefix(k).log_prob(series[:k]) for k in counts]
        return jnp.diff(jnp.stack(totals), prepend=0.0)

    def _log_prob(self, x: Numbers) -> Numbers:
        def compute_total(series: Numbers) -> jax.Array:
            total = self._compute_step_terms(series).sum()
            if self.initial is None:
                return total
            start = series[: self.order] if self.order > 1 else series[0]
            return total + self.initial.log_prob(start).sum()

        return self._map_series(compute_total, self._prepend_history(x))

    def _get_start(self, shape: Shape, evaluate: Callable[[Distribution], Numbers]) -> jax.Array:
        """The first window of each series: the history, or else a function of `initial`."""
        start = self.history
        if self.initial is not None:
            start = evaluate(self.initial.expand(shape + self.initial.batch_shape))
            start = start.reshape(*shape, self.order, *self.state_shape)
        return jnp.broadcast_to(start, (*shape, self.order, *self.state_shape))

    def _iterate_steps(
        self, start: Numbers, advance: Callable[[Distribution, Any], Numbers], rows: Any = None
    ) -> jax.Array:
        """One series from its first window, where `advance(step, row)` gives each next state."""

        def add_state(window: jax.Array, arguments: Any) -> tuple[jax.Array, jax.Array]:
            inputs, row = arguments
            state = advance(self.build_step(window, inputs), row).astype(window.dtype)
            return jnp.concatenate([window[1:], state[None]]), state

        states = jax.lax.scan(add_state, start, (self.inputs, rows), self.transition_count)[1]
        return states if self.initial is None else jnp.concatenate([start, states])

    def _sample(self, key: jax.Array, shape: Shape) -> Numbers:
        start_key, step_key = standard.streams(key)

        def sample_series(key: jax.Array, start: Numbers) -> jax.Array:
            keys = jax.random.split(key, self.transition_count)
            return self._iterate_steps(start, lambda step, key: step.sample(key), keys)

        starts = self._get_start(shape, lambda initial: initial.sample(start_key))
        starts = starts.reshape(math.prod(shape), *starts.shape[len(shape) :])
        draws = jax.vmap(sample_series)(jax.random.split(step_key, len(starts)), starts)
        return draws.reshape(shape + self.event_shape)

    def _require_affine(self, moment: str, compute: Callable[[Distribution], Numbers]) -> None:
        arguments = self.get_step_arguments()
        if not is_affine_function(lambda *x: compute(self.build_step(*x)), *arguments):
            raise Error(
                f"The {moment} of this Markov series is not known, because the {moment} of its "
                f"transition is not linear in the previous state. Estimate it from draws instead."
            )

    def _mean(self) -> Numbers:
        self._require_affine("mean", lambda step: step.mean())
        return self._map_series(
            lambda start: self._iterate_steps(start, lambda step, _: step.mean()),
            self._get_start(self._batch_shapes().get("history", ()), lambda x: x.mean()),
        )

    def _variance(self) -> Numbers:
        """The law of total variance, P ← J P Jᵀ + Q, for the covariance P of a window."""
        self._require_affine("variance", _compute_covariance)
        size = math.prod(self.state_shape)
        start = jnp.zeros((self.order * size,) * 2)
        if self.initial is not None:
            start = _compute_covariance(self.initial)

        def propagate(covariance: jax.Array, row: Any) -> tuple[jax.Array, jax.Array]:
            window, inputs = row
            slopes = jax.jacfwd(lambda x: self.build_step(x, inputs).mean())(window)
            jacobian = jnp.concatenate([jnp.eye(len(start))[size:], slopes.reshape(size, -1)])
            noise = _compute_covariance(self.build_step(window, inputs))
            covariance = (jacobian @ covariance @ jacobian.T).at[-size:, -size:].add(noise)
            return covariance, jnp.diag(covariance)[-size:]

        def compute_variances(means: jax.Array) -> jax.Array:
            rows = jax.lax.scan(propagate, start, (self.get_windows(means), self.inputs))[1]
            first = jnp.zeros(0) if self.initial is None else jnp.diag(start)
            return jnp.concatenate([first, rows.ravel()]).reshape(self.event_shape)

        return self._map_series(compute_variances, self._prepend_history(self._mean()))


@functools.partial(jax.jit, inline=True)
def _compute_terms(markov: Markov, x: Numbers) -> jax.Array:
    def compute_series_terms(series: Numbers) -> jax.Array:
        parts = markov._compute_initial_terms(series), markov._compute_step_terms(series)
        ndim = len(markov.observation_shape)
        return jnp.concatenate([part.sum(tuple(range(ndim, part.ndim))) for part in parts])

    terms = markov._map_series(compute_series_terms, markov._prepend_history(x))
    return markov._over_batch(terms, markov.observation_shape)


def _compute_covariance(distribution: Distribution) -> jax.Array:
    """The covariance matrix of a flattened draw."""
    if not distribution.event_shape:
        return jnp.diag(distribution.variance().ravel())
    if isinstance(distribution, MultivariateNormal) and not distribution.batch_shape:
        return distribution.covariance()
    raise Error(
        f"The variance of a Markov series with {distribution._name} states is not known. Estimate "
        f"it from draws instead."
    )


def _convert_inputs(inputs: Sequence[Numbers]) -> tuple[Numbers, ...]:
    if not isinstance(inputs, tuple | list):
        inputs = (inputs,)
    arrays = tuple(jnp.asarray(x) if is_traced(x) else np.asarray(x) for x in inputs)
    if any(x.ndim == 0 or x.dtype.kind not in "biuf" for x in arrays):
        raise InputError(
            "Markov: inputs must be a tuple of numeric arrays whose first axis is time, such as "
            "inputs=(x,). Let transition close over a value that is constant in time."
        )
    return tuple(x.astype(jax.dtypes.canonicalize_dtype(x.dtype), copy=False) for x in arrays)


def _resolve_step_count(step_count: int | None, inputs: Sequence[Numbers], order: int) -> int:
    if is_traced(step_count):
        raise InputError("Markov: step_count must be a Python integer, not an array.")
    lengths = [len(x) for x in inputs]
    if step_count is None and not lengths:
        raise InputError("Markov needs step_count, or inputs with one row for each step.")
    step_count = validate_integer(
        "step_count", lengths[0] if step_count is None else step_count, order
    )
    if set(lengths) - {step_count}:
        raise InputError(
            f"Markov: each of inputs needs one row for each of the {step_count} steps, the first "
            f"included, but their lengths are {lengths}."
        )
    return step_count


def _validate_step(step: Any, state_shape: Shape) -> Distribution:
    if not isinstance(step, Distribution):
        raise InputError("Markov: transition must return a distribution, not an array or None.")
    reject_observation_wrapper("Markov", "the result of transition", step)
    shape, event = step.batch_shape + step.event_shape, step.event_shape
    if (
        not broadcasts_to(shape, state_shape)
        or state_shape[len(state_shape) - len(event) :] != event
    ):
        raise InputError(
            f"Markov: transition returned a distribution of shape {shape}, but initial gives "
            f"states of shape {state_shape}. Expand initial to the shape of a state."
        )
    return step


def _build_support(initial: Support, step: Support, ndim: int) -> Support:
    """One support for all states. A bound that is traced or varies by element is relaxed."""
    first, second = initial.get_element_support(), step.get_element_support()
    if first.is_discrete != second.is_discrete or first.event_ndim != second.event_ndim:
        raise InputError(
            f"Markov: a value of initial is {initial}, but a value of transition is {step}. They "
            f"need one kind of support."
        )
    if isinstance(first, supports.Bounded) and isinstance(second, supports.Bounded):
        return supports.Elementwise(supports.build_static_hull([first, second]), ndim)
    if type(first) is not type(second) or is_traced(first, second):
        raise InputError(f"Markov: states that are {step} need the same constant support.")
    return supports.Elementwise(second, ndim)
