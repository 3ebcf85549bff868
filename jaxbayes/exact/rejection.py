"""`jb.rejection` and `jb.adaptive_rejection`."""

import functools
import math
from typing import Any

import jax
import numpy as np

from jaxbayes import supports, variates
from jaxbayes._jaxpr.compilation import jit_for_device
from jaxbayes.arrays import Numbers, as_real
from jaxbayes.distributions import Distribution
from jaxbayes.errors import InputError
from jaxbayes.exact.blocks import BLOCK, Block, Variates, block_key, collect
from jaxbayes.exact.checks import (
    check_count,
    checked_function,
    real_support,
    refuse,
)
from jaxbayes.special.tables import look_up
from jaxbayes.supports import Support
from jaxbayes.variates import Status, standard
from jaxbayes.variates.common import LogProb, over_points, scalar_valued
from jaxbayes.variates.hull import is_above

# Candidates that the squeeze leaves in doubt go to the density this many at a time.
CHECK_BLOCK = 2**10


def adaptive_rejection(
    log_prob: LogProb, *, support: Support = supports.real, draws: int = 1000, seed: int
) -> Variates:
    """Draw exactly from a log-concave density, under an envelope of tangents that fits itself.

    Args:
        log_prob: The log density of one number, up to a constant, written with `jax.numpy`.
        support: The interval on which it is defined.
        draws: The number of draws.
        seed: Fixes the draws.

    Returns:
        The draws, with their `.acceptance_rate`.

    Raises:
        InputError: If the density is not log-concave or not proper.
    """
    check_count(draws, seed)
    envelope = variates.fit_envelope(checked_function("log_prob", log_prob), real_support(support))
    refuse(envelope.status)
    evaluate = over_points(scalar_valued(log_prob), (CHECK_BLOCK,))

    on_host = jax.device_get(envelope)

    def block(words: np.ndarray, index: int) -> Block:
        x, piece, u, is_doubtful = map(np.asarray, _under_tangents(envelope, words, index))
        is_accepted, doubtful = ~is_doubtful, np.flatnonzero(is_doubtful)
        # Spare room in a call goes to checking candidates that the squeeze has let through.
        doubtful = np.concatenate([doubtful, np.arange(-doubtful.size % CHECK_BLOCK)])
        target = np.asarray(evaluate(x[doubtful]))
        height = on_host.log_height(piece[doubtful], x[doubtful])
        if is_above(target, height).any():
            refuse(Status.NOT_LOG_CONCAVE)
        is_accepted[doubtful] = np.log(u[doubtful]) < target - height
        return x, is_accepted

    return collect(block, draws, seed)


def rejection(
    log_prob: LogProb, *, proposal: Distribution, log_bound: float, draws: int = 1000, seed: int
) -> Variates:
    """Draw exactly from a density, on the support of `proposal`, by rejecting some of its draws.

    Args:
        log_prob: The log density of one value, up to a constant, written with `jax.numpy`. The
            value has the shape of one draw of `proposal`.
        proposal: A distribution that can be drawn from.
        log_bound: A number with log_prob(x) ≤ log_bound + proposal.log_prob(x) for all x.
        draws: The number of draws.
        seed: Fixes the draws.

    Returns:
        The draws, with their `.acceptance_rate`.

    Raises:
        InputError: If the envelope is below the target at any proposal, or in the far tails of a
            scalar proposal.
        Error: If over two billion proposals would be needed, or under 1 in 20 million is accepted.
    """
    if not isinstance(proposal, Distribution) or not proposal.is_proper:
        raise InputError(f"proposal must be a proper distribution, not {proposal!r}.")
    if np.ndim(log_bound) or not np.isfinite(log_bound := as_real(log_bound)):
        raise InputError(f"log_bound must be one finite number, not {log_bound}.")
    shape = proposal.batch_shape + proposal.event_shape
    check_count(draws, seed, math.prod(shape))
    rows = max(BLOCK // math.prod(shape), 1)
    target_of = scalar_valued(checked_function("log_prob", log_prob))
    kind = int if proposal.support.is_discrete else float
    evaluate = over_points(lambda x: target_of(x.astype(kind)), (rows, *shape))

    def check(x: np.ndarray, target: np.ndarray, log_envelope: np.ndarray) -> None:
        with np.errstate(invalid="ignore"):
            excess = np.where(is_above(target, log_envelope), target - log_envelope, 0.0)
        if excess.any():
            raise InputError(
                f"The envelope lies below the target at x = {x[excess.argmax()]}, where log_bound "
                f"would have to be {log_bound + excess.max():.8g}. Raise log_bound, or use a "
                f"proposal with heavier tails."
            )

    def block(words: np.ndarray, index: int) -> Block:
        x, log_proposal, log_u = _from_proposal(proposal, words, index, rows)
        target, x = np.asarray(evaluate(x.astype(float))), np.asarray(x)
        if np.isnan(target).any():
            raise InputError(f"log_prob is NaN at x = {x[np.isnan(target)][0]}. Return −inf there.")
        check(x, target, log_envelope := log_bound + np.asarray(log_proposal))
        return x, np.asarray(log_u) + log_envelope < target

    if not shape and (probes := _tail_probes(proposal)).size:
        target = np.asarray(evaluate(probes))
        check(probes, target, log_bound + np.asarray(proposal.log_prob(probes)))
    return collect(block, draws, seed)


@jit_for_device
def _under_tangents(envelope: variates.Envelope, words: Numbers, index: Numbers) -> Any:
    x, piece, u = envelope.propose(block_key(words, index), (BLOCK,))
    return x, piece, u, u >= look_up(envelope.squeeze, piece)


@functools.partial(jax.jit, static_argnums=3)
def _from_proposal(proposal: Distribution, words: Numbers, index: Numbers, rows: int) -> Any:
    draw_key, test_key = standard.streams(block_key(words, index))
    x = proposal.sample(draw_key, rows)
    log_proposal = proposal.log_prob(x).reshape(rows, -1).sum(1)
    return x, log_proposal, -standard.exponential(test_key, (rows,))


def _tail_probes(proposal: Distribution) -> np.ndarray:
    """Points of the support at all magnitudes, where draws of the proposal would never go."""
    support, steps = proposal.support, np.geomspace(1e-12, 1e12, 481)
    if support.is_discrete:
        steps = np.floor(steps)
    origins = [float(end) for end in (support.low, support.high, 0.0) if np.isfinite(end)]
    probes = as_real([origin + sign * steps for origin in origins for sign in (-1, 1)]).ravel()
    is_edge = (probes == support.low) | (probes == support.high)
    return probes[np.asarray(support.contains(probes)) & (support.is_discrete | ~is_edge)]
