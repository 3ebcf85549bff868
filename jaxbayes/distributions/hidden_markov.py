"""Hidden Markov models, with the discrete states summed out."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes import special, supports
from jaxbayes.arrays import Numbers, Shape, as_real, jit_if_concrete
from jaxbayes.distributions.base import Distribution
from jaxbayes.distributions.mixture import pool_circular_moments, pool_moments, select_components
from jaxbayes.distributions.stacked import stack_components
from jaxbayes.errors import InputError
from jaxbayes.pytree import static
from jaxbayes.special import forward_backward
from jaxbayes.supports import Support
from jaxbayes.variates import standard


class HiddenMarkov(Distribution):
    """A series whose value at step t is from `emissions[t, k]`, where k follows a Markov chain.

    As a likelihood, it has one observation for each step.

    Args:
        initial: The probabilities of the first state, of shape (state,).
        transition: `transition[i, j]` is the probability of state j after state i. With shape
            (time, state, state), row t leads into step t, and the first row is not used.
        emissions: A distribution of batch shape (time, state), or a list with a distribution of
            batch shape (time,) for each state. `Masked` emissions mark missing steps.

    Further leading axes of all three index independent series.
    """

    initial: Numbers
    transition: Numbers
    emissions: Distribution
    start: int = static()
    stop: int = static()
    """The series covers the steps from `start` to `stop` of `emissions` and `transition`."""

    _domains: ClassVar[dict[str, Support]] = {
        "initial": supports.simplex,
        "transition": supports.Elementwise(supports.simplex, 2),
    }
    has_prefix_conditional: ClassVar[bool] = True

    def __init__(
        self,
        initial: Numbers,
        transition: Numbers,
        emissions: Distribution | Sequence[Distribution],
    ) -> None:
        emissions = stack_components("HiddenMarkov", "emissions", emissions)
        if len(shape := emissions.batch_shape) < 2 or not shape[-2]:
            raise InputError(
                f"HiddenMarkov: emissions must have the batch shape (time, state), not {shape}. "
                f"Use emissions.expand((step_count, state_count))."
            )
        self._assign(emissions=emissions, start=0, stop=shape[-2])
        self._set(initial=initial, transition=transition)
        fits_time = self.transition.shape[-3:-2] in ((), (1,), shape[-2:-1])
        if not (fits_time and self.initial.shape[-1] == self.transition.shape[-1] == shape[-1]):
            raise InputError(
                f"HiddenMarkov: emissions has {shape[-2]} steps and {shape[-1]} states, so initial "
                f"must have shape {shape[-1:]} and transition {shape[-1:] * 2} or "
                f"{shape[-2:] + shape[-1:]}. They have {self.initial.shape} and "
                f"{self.transition.shape}."
            )

    @property
    def support(self) -> Support:
        element = self.emissions.support.get_element_support()
        if isinstance(element, supports.Bounded):
            element = supports.build_static_hull([element])
        return supports.Elementwise(element, len(self.event_shape))

    @property
    def event_shape(self) -> Shape:
        return self.observation_shape + self.emissions.event_shape

    @property
    def observation_shape(self) -> Shape:
        return (self.stop - self.start,)

    @property
    def is_proper(self) -> bool:
        return self.emissions.is_proper

    def admits(self, x: Numbers) -> Numbers:
        return self._evaluate_emissions(self.emissions.admits, as_real(x)).any(-1).all(-1)

    def get_frequencies(self) -> Numbers:
        if (frequencies := self.emissions.get_frequencies()) is None:
            return None
        return self._select_steps(frequencies).max(-1)

    def compute_pointwise_log_prob(self, x: Numbers) -> jax.Array:
        self._check_event(x := as_real(x))
        return _filter_states(self, x)[1]

    def compute_state_probs(self, x: Numbers) -> jax.Array:
        """The smoothed probabilities P(stateₜ = k | x), of shape (..., time, state)."""
        self._check_event(x := as_real(x))
        return _smooth_states(self, x)

    def marginalize_to_prefix(self, count: int) -> Self:
        self._check_prefix_length(count, 1)
        return self.replace(stop=self.start + count)

    def condition_on_prefix(self, prefix: Numbers) -> Self:
        prefix, count = self._validate_prefix(prefix, 1)
        filtered = jnp.exp(_filter_states(self.marginalize_to_prefix(count), prefix)[0][..., -1, :])
        matrix = self._get_transitions()
        matrix = matrix[..., min(count, matrix.shape[-3]) - 1, :, :]
        return self.replace(initial=special.apply(matrix.mT, filtered), start=self.start + count)

    def _arguments(self) -> dict[str, Any]:
        return {**self.parameters, "emissions": self.emissions}

    def _batch_shapes(self) -> dict[str, Shape]:
        return {
            "initial": self.initial.shape[:-1],
            "transition": self.transition.shape[:-3],
            "emissions": self.emissions.batch_shape[:-2],
        }

    def _formula_domain(self) -> None:
        return None

    def _nan_if_invalid(self, result: Numbers, skip: tuple[str, ...] = ()) -> Numbers:
        rows_are_valid = supports.simplex.contains(self._get_transitions()).all((-2, -1))
        return special.overwrite(
            supports.simplex.contains(self.initial) & rows_are_valid, result, np.nan
        )

    def _get_transitions(self) -> Numbers:
        """The matrices between the steps, along an axis of length 1 if they are constant."""
        matrices = self.transition if self.transition.ndim > 2 else self.transition[None]
        if matrices.shape[-3] == 1:
            return matrices
        return matrices[..., self.start + 1 : self.stop, :, :]

    def _select_steps(self, table: Numbers, event_ndim: int = 0) -> Numbers:
        """The rows of this series in an array that broadcasts against the batch of `emissions`."""
        event = table.shape[table.ndim - event_ndim :]
        shape = np.broadcast_shapes(table.shape, self.emissions.batch_shape[-2:] + event)
        table = jnp.broadcast_to(table, shape)
        return jax.lax.slice_in_dim(table, self.start, self.stop, axis=-2 - event_ndim)

    def _evaluate_emissions(self, method: Callable[[Numbers], Numbers], x: Numbers) -> Numbers:
        """A method of `emissions` at each step and state. Edge values fill the unused steps."""
        time_axis = x.ndim - len(self.event_shape)
        widths = [(0, 0)] * x.ndim
        widths[time_axis] = self.start, self.emissions.batch_shape[-2] - self.stop
        padded = jnp.pad(x, widths, "edge") if any(widths[time_axis]) else x
        return self._select_steps(method(jnp.expand_dims(padded, time_axis + 1)))

    def _map_series(self, function: Callable[..., Any], table: Numbers) -> Any:
        """`function(table, initial, transition)` for each series, with a (time, state) table."""
        batch = np.broadcast_shapes(table.shape[:-2], *self._batch_shapes().values())
        matrices = self._get_transitions()
        matrices = matrices[..., 0, :, :] if (is_constant := matrices.shape[-3] == 1) else matrices
        arguments = [table, self.initial, matrices]
        axes = []
        for index, ndim in enumerate((2, 1, 2 if is_constant else 3)):
            x = arguments[index]
            axes.append(0 if x.ndim > ndim else None)
            arguments[index] = jnp.broadcast_to(x, batch + x.shape[-ndim:]) if x.ndim > ndim else x
        for _ in batch:
            function = jax.vmap(function, tuple(axes))
        return function(*map(jnp.asarray, arguments))

    def _run_recursion(self, function: Callable[[jax.Array, jax.Array], Any], x: Numbers) -> Any:
        """A function of `special.forward_backward`, for each series in `x`."""

        def run(log_emissions: jax.Array, initial: jax.Array, transition: jax.Array) -> Any:
            is_first = (jnp.arange(len(log_emissions)) == 0)[:, None]
            return function(
                log_emissions + jnp.where(is_first, special.log0(initial), 0.0), transition
            )

        return self._map_series(run, self._evaluate_emissions(self.emissions.log_prob, x))

    def _log_prob(self, x: Numbers) -> Numbers:
        return self._run_recursion(forward_backward.compute_log_likelihood, x)

    def _propagate_states(self, update: Callable[..., jax.Array], rows: Numbers) -> jax.Array:
        """State probabilities at each step, where `update(predicted, row)` gives each of them."""

        def run(rows: jax.Array, initial: jax.Array, transition: jax.Array) -> jax.Array:
            def advance(probs: jax.Array, arguments: Any) -> tuple[jax.Array, jax.Array]:
                row, matrix = arguments
                probs = update(probs @ (transition if matrix is None else matrix), row)
                return probs, probs

            first, matrices = update(initial, rows[0]), transition if transition.ndim > 2 else None
            return jnp.vstack([first, jax.lax.scan(advance, first, (rows[1:], matrices))[1]])

        return self._map_series(run, rows)

    def _sample(self, key: jax.Array, shape: Shape) -> Numbers:
        state_key, value_key = standard.streams(key)

        def sample_indicator(probs: jax.Array, uniform: jax.Array) -> jax.Array:
            totals = jnp.cumsum(probs)
            return jax.nn.one_hot(jnp.sum(totals[:-1] < uniform * totals[-1]), len(probs))

        uniforms = standard.uniform(state_key, (*shape, *self.observation_shape, 1))
        states = self._propagate_states(sample_indicator, uniforms).argmax(-1)
        draws = self.emissions.expand(shape + self.emissions.batch_shape[-2:]).sample(value_key)
        return select_components(self._select_steps(draws, len(self.event_shape) - 1), states)

    def _pool_moments(self, variances: Numbers) -> tuple[Numbers, Numbers]:
        weights = self._propagate_states(
            lambda probs, _: probs, jnp.zeros((*self.batch_shape, *self.observation_shape, 1))
        )
        means, ndim = self.emissions.mean(), len(self.emissions.event_shape)
        means, variances = (
            self._select_steps(x, ndim) for x in jnp.broadcast_arrays(means, variances)
        )
        if isinstance(self.emissions.support, supports.Circle):
            return pool_circular_moments(weights, means, variances)
        return pool_moments(weights, means, variances, event_ndim=ndim)

    def _mean(self) -> Numbers:
        is_circular = isinstance(self.emissions.support, supports.Circle)
        return self._pool_moments(self.emissions.variance() if is_circular else 0.0)[0]

    def _variance(self) -> Numbers:
        return self._pool_moments(self.emissions.variance())[1]


@jit_if_concrete
def _filter_states(hmm: HiddenMarkov, x: Numbers) -> tuple[jax.Array, jax.Array]:
    log_probs, terms = hmm._run_recursion(forward_backward.filter_states, x)
    if (frequencies := hmm.get_frequencies()) is not None:
        terms = jnp.where(
            frequencies == 0, 0.0, terms
        )  # Otherwise it is log 1 with rounding error.
    validity = hmm._nan_if_invalid(jnp.zeros(()))[..., None]
    return log_probs, hmm._over_batch(terms + validity, hmm.observation_shape)


@jit_if_concrete
def _smooth_states(hmm: HiddenMarkov, x: Numbers) -> jax.Array:
    log_likelihood, probs, _ = hmm._run_recursion(forward_backward.smooth_states, x)
    is_defined = jnp.isfinite(hmm._nan_if_invalid(log_likelihood))[..., None, None]
    return hmm._over_batch(jnp.where(is_defined, probs, np.nan), probs.shape[-2:])
