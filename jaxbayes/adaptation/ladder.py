"""The inverse temperatures of parallel tempering, spaced so that all swaps are equally likely.

The sum of the rejection rates along a leg estimates its communication barrier Λ, which does not
depend on the spacing (Syed, Bouchard-Côté, Deligiannidis and Doucet 2022).
"""

from typing import NamedTuple

import numpy as np

TARGET_REJECTION_RATES = (0.45, 0.25)
"""A rate near 1/2 gives the most round trips for each replica. The second leg is
short and supplies most of the independent draws, so it can afford a lower one."""
MIN_REJECTION_RATE = 1e-3
"""Keeps the cumulative barrier strictly increasing, so that it can be inverted."""
MIN_INVERSE_TEMPERATURE = 1e-30
"""Positive in float32."""
FIRST_QUANTILES = (0.5, 0.9)
"""The first replica is to accept the better half of the reference's draws. The distance between
these quantiles of their log likelihoods is then 1/β."""


class Ladder(NamedTuple):
    """β for each replica: it rises from 0 to 1 at `posterior_index`, and then falls to 0."""

    inverse_temperatures: np.ndarray
    posterior_index: int

    def split_legs(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the values of each leg's replicas, or of its pairs, from its reference onwards."""
        end = self.posterior_index + (len(values) == len(self.inverse_temperatures))
        return values[:end], values[self.posterior_index :][::-1]


def build_initial_ladder(replica_count: int, log_ratios: np.ndarray | None = None) -> Ladder:
    """Return a geometric first leg and a linear second one, of a quarter of the replicas.

    Args:
        replica_count: At least 3.
        log_ratios: log(posterior / reference) at draws from the first leg's reference.
    """
    posterior_index = replica_count - 1 - max(replica_count // 4, 1)
    smallest = 2.0 ** (1 - posterior_index)
    if log_ratios is not None and len(finite := log_ratios[np.isfinite(log_ratios)]):
        spread = np.ptp(np.quantile(finite, FIRST_QUANTILES))
        smallest = max(1 / max(spread, posterior_index), MIN_INVERSE_TEMPERATURE)
    first_leg = np.geomspace(1, smallest, posterior_index)[::-1]
    second_leg = np.linspace(1, 0, replica_count - posterior_index)[1:]
    return Ladder(np.concatenate([[0], first_leg, second_leg]), posterior_index)


def update_ladder(
    ladder: Ladder, rejection_rates: np.ndarray, min_count: int, max_count: int
) -> Ladder:
    """Give each leg replicas in proportion to its barrier, and equalize its rejection rates.

    Args:
        ladder: The last ladder.
        rejection_rates: The mean rejection probability of the swaps of each of its pairs.
        min_count: The fewest replicas that the result may have.
        max_count: The most.
    """
    rates = ladder.split_legs(np.maximum(rejection_rates, MIN_REJECTION_RATE))
    requested = np.ceil(np.array([leg.sum() for leg in rates]) / TARGET_REJECTION_RATES)
    pair_count = int(np.clip(requested.sum(), min_count - 1, max_count - 1))
    first_count = int(
        np.clip(round(pair_count * requested[0] / requested.sum()), 1, pair_count - 1)
    )
    counts = first_count, pair_count - first_count
    first, second = map(_space_leg, ladder.split_legs(ladder.inverse_temperatures), rates, counts)
    return Ladder(np.concatenate([first, second[-2::-1]]), first_count)


def match_replicas(old: Ladder, new: Ladder) -> np.ndarray:
    """Return for each replica of `new` the nearest one of `old` on the same leg."""
    legs = zip(
        old.split_legs(np.arange(len(old.inverse_temperatures))),
        new.split_legs(new.inverse_temperatures),
        strict=True,
    )
    first, second = (
        indices[
            np.interp(beta, old.inverse_temperatures[indices], range(len(indices)))
            .round()
            .astype(int)
            .clip(1)
        ]
        for indices, beta in legs
    )
    return np.concatenate([first, second[-2::-1]])


def _space_leg(beta: np.ndarray, rates: np.ndarray, pair_count: int) -> np.ndarray:
    """Interpolate the barrier in asinh(β / β₁), which is linear near 0 and logarithmic above."""
    barrier = np.concatenate([[0], np.cumsum(rates)])
    levels = np.linspace(0, barrier[-1], pair_count + 1)
    spaced = beta[1] * np.sinh(np.interp(levels, barrier, np.arcsinh(beta / beta[1])))
    return np.concatenate([[0], np.maximum(spaced[1:-1], MIN_INVERSE_TEMPERATURE), [1]])
