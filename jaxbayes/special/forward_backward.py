"""The forward-backward algorithm for one hidden Markov series (Rabiner 1989).

`log_emissions` has shape (time, state), and its first row includes the log initial probabilities.
`transition` has shape (state, state), or (time − 1, state, state) if it varies.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxbayes.arrays import get_min_normal_float
from jaxbayes.special.elementary import log_sum_exp


class Smoothing(NamedTuple):
    """The log likelihood, and its gradients in `log_emissions` and in `transition`."""

    log_likelihood: Array
    state_probs: Array
    transition_gradient: Array


@jax.custom_jvp
def compute_log_likelihood(log_emissions: Array, transition: Array) -> Array:
    """The log likelihood. Its derivative rule is itself differentiable, in either mode."""
    return smooth_states(log_emissions, transition).log_likelihood


@compute_log_likelihood.defjvp
def _compute_log_likelihood_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    value, *gradients = smooth_states(*primals)
    first, second = (jnp.sum(g * t) for g, t in zip(gradients, tangents, strict=True))
    return value, first + second


def smooth_states(log_emissions: Array, transition: Array) -> Smoothing:
    """Run both recursions, in log space only if rescaled probabilities could underflow.

    If every transition probability is at least ε, so is every predicted probability, and each
    normalizer is at least ε² / state count. Second derivatives divide by its square.
    """
    is_bounded = jnp.all(transition >= get_min_normal_float() ** 0.2)
    return jax.lax.cond(is_bounded, _smooth_rescaled, _smooth_in_logs, log_emissions, transition)


def filter_states(log_emissions: Array, transition: Array) -> tuple[Array, Array]:
    """log P(stateₜ | y₀ … yₜ), and log p(yₜ | y₀ … yₜ₋₁)."""
    log_predicted, _ = _scan_both_ways(_propagate_in_logs, 0.0, log_emissions, transition)
    return _normalize_logs(log_predicted + log_emissions)


def _scan_both_ways(
    propagate: Callable[[Array, Array, Array], Array],
    identity: float,
    emissions: Array,
    transition: Array,
) -> tuple[Array, Array]:
    """The forward and backward messages at each step, both without that step's emission.

    One loop carries both recursions. They are independent, so a CPU overlaps their latencies.
    """
    is_constant = transition.ndim == 2

    def advance(messages: tuple[Array, Array], rows: Any) -> tuple[Any, Any]:
        forward_row, backward_row, matrices = rows
        forward_matrix, backward_matrix = matrices or (transition, transition)
        messages = (
            propagate(messages[0], forward_row, forward_matrix.T),
            propagate(messages[1], backward_row, backward_matrix),
        )
        return messages, messages

    start = jnp.full_like(emissions[0], identity)
    rows = emissions[:-1], emissions[:0:-1], () if is_constant else (transition, transition[::-1])
    forward, backward = jax.lax.scan(advance, (start, start), rows)[1]
    return jnp.concatenate([start[None], forward]), jnp.concatenate([backward[::-1], start[None]])


def _propagate_rescaled(message: Array, emission: Array, matrix: Array) -> Array:
    joint = message * emission
    return (matrix * joint).sum(-1) * (1 / joint.sum())


def _propagate_in_logs(message: Array, emission: Array, matrix: Array) -> Array:
    return log_sum_exp(_normalize_logs(message + emission)[0], matrix)


def _normalize_logs(x: Array) -> tuple[Array, Array]:
    total = log_sum_exp(x)
    return x - jnp.where(total == -jnp.inf, 0.0, total)[..., None], total


def _smooth_rescaled(log_emissions: Array, transition: Array) -> Smoothing:
    peaks = jax.lax.stop_gradient(log_emissions.max(-1, keepdims=True))
    emissions = jnp.where(peaks == -jnp.inf, 1.0, jnp.exp(log_emissions - peaks))
    predicted, backward = _scan_both_ways(_propagate_rescaled, 1.0, emissions, transition)
    joint = predicted * emissions
    totals = joint.sum(-1, keepdims=True)
    backward = backward * (1 / jnp.sum(joint * backward, -1, keepdims=True))
    before, after = (joint * (1 / totals))[:-1], (emissions * backward)[1:]
    pairs = before[:, :, None] * after[:, None, :] if transition.ndim == 3 else before.T @ after
    return Smoothing(jnp.sum(jnp.log(totals) + peaks), joint * backward, pairs)


def _smooth_in_logs(log_emissions: Array, transition: Array) -> Smoothing:
    predicted, backward = _scan_both_ways(_propagate_in_logs, 0.0, log_emissions, transition)
    filtered, terms = _normalize_logs(predicted + log_emissions)
    smoothed, totals = _normalize_logs(predicted + log_emissions + backward)
    after = (log_emissions + backward - totals[:, None])[1:]
    # The slope of a transition of probability zero may overflow, and its tangent is often zero.
    limit = -0.9 * math.log(get_min_normal_float())
    pairs = jnp.exp(jnp.minimum(filtered[:-1, :, None] + after[:, None, :], limit))
    return Smoothing(
        terms.sum(), jnp.exp(smoothed), pairs if transition.ndim == 3 else pairs.sum(0)
    )
