"""Rejection sampling under an envelope that the user supplies."""

from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.arrays import Numbers, Shape
from jaxbayes.variates import standard
from jaxbayes.variates.common import LogProb, Status, first_failure, scalar_valued
from jaxbayes.variates.hull import is_above

MOST_PROPOSALS = 1_000_000


class Proposal(Protocol):
    """What is needed of a proposal. Any of `jaxbayes.distributions` will do."""

    def sample(self, key: jax.Array, shape: Shape = ()) -> jax.Array: ...
    def log_prob(self, x: Numbers) -> jax.Array: ...


def rejection_draw(
    key: jax.Array, log_prob: LogProb, proposal: Proposal, log_bound: Numbers
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """One exact draw, the number of proposals it took, and a `Status`. Use `vmap` for more.

    The envelope must hold everywhere: log_prob(x) ≤ log_bound + proposal.log_prob(x). If a proposal
    shows that it does not, the draw is NaN, and no other draw under it is to be trusted.
    """
    key = standard.cheap(key)

    def attempt(count: Numbers) -> tuple[Numbers, ...]:
        draw_key, test_key = standard.streams(jax.random.fold_in(key, count))
        x = proposal.sample(draw_key)
        target, envelope = scalar_valued(log_prob)(x), log_bound + proposal.log_prob(x).sum()
        status = first_failure(
            (jnp.isnan(target), Status.NOT_A_NUMBER),
            (is_above(target, envelope), Status.BROKEN_ENVELOPE),
            (-standard.exponential(test_key) >= target - envelope, Status.UNRESOLVED),
        )
        return x, count + 1, status

    def unfinished(state: tuple[Numbers, ...]) -> Numbers:
        _, count, status = state
        return (status == Status.UNRESOLVED) & (count < MOST_PROPOSALS)

    x, count, status = jax.lax.while_loop(
        unfinished, lambda s: attempt(s[1]), attempt(jnp.int32(0))
    )
    return jnp.where(status == Status.OK, x, np.nan), count, status
