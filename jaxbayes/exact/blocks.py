"""Gathering draws a block at a time into the array that the user gets."""

import math
from collections.abc import Callable
from typing import Any, Self, cast

import jax
import numpy as np

from jaxbayes import random
from jaxbayes.arrays import Numbers
from jaxbayes.errors import Error

# Candidates, and which of them are accepted (`None` for all).
type Block = tuple[np.ndarray, np.ndarray | None]

# Draws are made in blocks of one size, so that no number of them compiles anything new.
BLOCK = 2**17
MOST_PROPOSALS = 2 * 10**9


class Variates(np.ndarray):
    """A NumPy array of independent draws, one to a row, with a report on how they were made.

    Attributes:
        acceptance_rate: The share of proposals that were accepted; 1 for inversion.
        error: The estimated greatest error in the distribution function of the draws; 0 for a
            method that is exact.
    """

    acceptance_rate: float = math.nan
    error: float = math.nan

    @classmethod
    def of(cls, draws: np.ndarray, acceptance_rate: float = 1.0, error: float = 0.0) -> Self:
        """Attach a report to draws."""
        result = draws.view(cls)
        result.acceptance_rate, result.error = float(acceptance_rate), float(error)
        return result

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """What is computed from the draws is a plain array or number."""
        return np.asarray(array)[()]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self).of, (np.asarray(self), self.acceptance_rate, self.error)


def collect(block: Callable[[np.ndarray, int], Block], draws: int, seed: int) -> Variates:
    """Keep the accepted candidates of one block after another, until there are enough."""
    words, result, index, accepted, proposed = random.generate_key_data(seed), None, 0, 0, 0
    while accepted < draws:
        if proposed * max(draws, 100) > MOST_PROPOSALS * (accepted + 3):
            raise Error(
                f"Only {accepted:,} of {proposed:,} proposals were accepted, too few to reach "
                f"{draws:,} draws. Lower log_bound, or bring the proposal closer to the target."
            )
        x, is_accepted = block(words, index)
        result = np.empty((draws, *x.shape[1:]), x.dtype) if result is None else result
        kept = x if is_accepted is None else x[is_accepted]
        result[accepted : accepted + len(kept)] = kept[: draws - accepted]
        index, accepted, proposed = index + 1, accepted + len(kept), proposed + len(x)
    return Variates.of(cast(np.ndarray, result), acceptance_rate=accepted / proposed)


def block_key(words: Numbers, index: Numbers) -> jax.Array:
    """The key of one block."""
    return jax.random.fold_in(random.wrap_key_data(words), index)
