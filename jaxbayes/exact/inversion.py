"""`jb.inversion`."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxbayes import supports, variates
from jaxbayes._jaxpr.compilation import jit_for_device
from jaxbayes.arrays import Numbers, as_real, get_epsilon
from jaxbayes.errors import InputError, format_first_index
from jaxbayes.exact.blocks import BLOCK, Variates, block_key, collect
from jaxbayes.exact.checks import (
    check_count,
    checked_function,
    real_support,
    refuse,
    scalar_support,
)
from jaxbayes.supports import Support
from jaxbayes.variates import Status, standard
from jaxbayes.variates.common import LogProb, over_points, scalar_valued
from jaxbayes.variates.integers import MOST_INTEGERS, tabulate_integers


def inversion(
    log_prob: LogProb | None = None,
    *,
    support: Support = supports.real,
    quantile: Callable[[Numbers], Numbers] | None = None,
    probs: ArrayLike | None = None,
    draws: int = 1000,
    seed: int,
) -> Variates:
    """Draw by inverting a distribution function. Give one of `log_prob`, `quantile` and `probs`.

    Args:
        log_prob: The log density of one number, up to a constant, written with `jax.numpy`. It may
            have several modes, jumps, heavy tails, and poles at the ends of its support.
        support: The interval of real numbers or of integers on which `log_prob` is defined.
        quantile: The quantile function, of one probability, written with `jax.numpy`.
        probs: The probabilities of 0, 1, 2 and so on, up to a constant factor.
        draws: The number of draws.
        seed: Fixes the draws.

    Returns:
        The draws, whose `.error` is typically below 1e-10.

    Raises:
        InputError: If the density is not proper, is NaN, or cannot be resolved.
    """
    if sum(form is not None for form in (log_prob, quantile, probs)) != 1:
        raise InputError("inversion takes exactly one of log_prob, quantile and probs.")
    check_count(draws, seed)
    if quantile is not None:
        return _by_quantile(checked_function("quantile", quantile), draws, seed)
    if probs is not None:
        return Variates.of(_from(_alias(_checked_probs(probs)), draws, seed))
    log_prob = checked_function("log_prob", log_prob)
    if isinstance(scalar_support(support), supports.IntegerInterval):
        first, weights, error, status = tabulate_integers(log_prob, support)
        if status == Status.UNRESOLVED:
            raise InputError(f"The mass is spread over more than {MOST_INTEGERS:,} integers.")
        refuse(status)
        return Variates.of(first + _from(_alias(weights), draws, seed), error=error)
    inverse = variates.invert(log_prob, real_support(support))
    refuse(inverse.status)
    return Variates.of(_from(inverse, draws, seed), error=float(inverse.error))


def _by_quantile(quantile: LogProb, draws: int, seed: int) -> Variates:
    evaluate = over_points(scalar_valued(quantile), (BLOCK,))
    levels = as_real((np.arange(BLOCK) + 0.5) / BLOCK)
    grid = np.asarray(evaluate(levels))
    falls = ~(np.diff(grid) >= -np.sqrt(get_epsilon()) * abs(grid[1:]))
    if falls.any():
        raise InputError(
            f"quantile must rise, but is NaN or falls at {levels[falls.argmax()]:.6g}."
        )
    return collect(lambda *place: (np.asarray(evaluate(_uniforms(*place))), None), draws, seed)


def _from(table: variates.Inverse | variates.Alias, draws: int, seed: int) -> np.ndarray:
    return collect(lambda *place: (np.asarray(_from_table(table, *place)), None), draws, seed)


def _alias(weights: np.ndarray) -> variates.Alias:
    return jax.device_put(variates.Alias.of(weights))


@jit_for_device
def _from_table(table: Any, words: Numbers, index: Numbers) -> jax.Array:
    return table.sample(block_key(words, index), (BLOCK,))


@jax.jit
def _uniforms(words: Numbers, index: Numbers) -> jax.Array:
    return standard.uniform(block_key(words, index), (BLOCK,))


def _checked_probs(probs: ArrayLike) -> np.ndarray:
    weights = as_real(probs)
    if weights.ndim != 1 or not weights.size:
        raise InputError(f"probs must be a vector, not of shape {weights.shape}.")
    if (is_bad := ~supports.nonnegative.contains(weights)).any():
        raise InputError(f"{format_first_index('probs', is_bad)} must be finite and not negative.")
    if not weights.any():
        raise InputError("probs must not all be zero.")
    return weights / weights.max()
