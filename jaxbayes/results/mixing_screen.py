"""A fast screen of every element for poor mixing.

Ranking all the draws would take longer than sampling them. Instead each draw is classified as low,
middle or high, which like a rank is invariant to scale and robust to outliers. An analysis of
variance on the fractions of low and high draws in batches then detects slow mixing and
disagreement between chains, in location (high − low) and in spread (high + low).
"""

from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from jaxbayes.arrays import Numbers, get_namespace

BATCH_COUNT = 80
FALSE_ALARM_RATE = 0.01
"""The probability that any element of a converged run is flagged for disagreeing chains."""


class MixingStatistics(NamedTuple):
    """For each element, the worse of location and spread.

    Attributes:
        autocorrelation_time: A batch-means estimate, which is biased low.
        disagreement: The between-chain z-score over its Bonferroni limit: above one is significant.
    """

    autocorrelation_time: np.ndarray
    disagreement: np.ndarray


class DrawSummary(NamedTuple):
    """What the convergence check needs from a pass over all draws of a variable in many chains.

    Attributes:
        minimum: The least value of each element.
        maximum: The greatest value of each element, or NaN if any is NaN.
        low_counts: The number of low draws, for each chain and element.
        high_counts: The number of high draws, for each chain and element.
    """

    minimum: Numbers
    maximum: Numbers
    low_counts: Numbers
    high_counts: Numbers


def screen_mixing(
    arrays: Sequence[np.ndarray], superchain_size: int, summaries: Sequence[DrawSummary] = ()
) -> MixingStatistics:
    """The statistics of the concatenated elements of arrays of shape `(chain, draw, element)`.

    Batches are segments of half-chains or, if `superchain_size` is above one, whole chains. In that
    case the `summaries` of the arrays, if given, replace the pass over their draws.
    """
    chains, draws = arrays[0].shape[:2]
    if superchain_size > 1:
        groups, batches, length = chains // superchain_size, superchain_size, draws
        chains = groups * superchain_size
    else:
        groups, batches = 2 * chains, min(max(BATCH_COUNT // (2 * chains), 4), draws // 2)
        length = draws // (2 * batches)
        draws = 2 * batches * length
    counts = [
        tuple(x[:chains].reshape(chains, -1) for x in (summary.low_counts, summary.high_counts))
        for summary in summaries
    ] or [_count_tail_draws(x[:chains, -draws:], length) for x in arrays]
    low, high = (
        np.concatenate(parts, axis=1).reshape(groups, batches, -1) / length
        for parts in zip(*counts, strict=True)
    )
    means = np.stack([high - low, high + low])
    location, spread = overall = means.mean(axis=(1, 2))
    variance = np.maximum([spread - location**2, spread - spread**2], 1e-12)
    group_means = means.mean(axis=2)
    between = ((group_means - overall[:, None]) ** 2).sum(axis=1) * batches
    within = ((means - group_means[:, :, None]) ** 2).sum(axis=(1, 2))
    time = length * (between + within) / (groups * batches - 1) / variance
    df = groups - 1, groups * (batches - 1)
    f = between / df[0] / np.maximum(within / df[1], 1e-12)
    limit = -NormalDist().inv_cdf(FALSE_ALARM_RATE / f.size)
    return MixingStatistics(time.max(axis=0), _convert_f_to_z(f.max(axis=0), *df) / limit)


def compute_tail_limits(sample: Numbers) -> tuple[Numbers, Numbers]:
    """The first and the last quintile of each column."""
    ordered, index = get_namespace(sample).sort(sample, axis=0), len(sample) // 5
    return ordered[index], ordered[-1 - index]


def classify_draws(x: Numbers, lower: Numbers, upper: Numbers) -> tuple[Numbers, Numbers]:
    """Which draws are low, and which high. Between tied limits, the inequalities are strict."""
    xp, is_distinct = get_namespace(x), lower < upper
    return xp.where(is_distinct, x <= lower, x < lower), xp.where(
        is_distinct, x >= upper, x > upper
    )


def _count_tail_draws(x: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """The number of draws of each batch in about the lowest fifth, and in about the highest."""
    chains, draws, elements = x.shape
    indices = np.linspace(0, chains * draws - 1, 100).astype(int)
    lower, upper = compute_tail_limits(x[indices // draws, indices % draws])
    if x.dtype.kind != "f" or (lower == upper).any():
        is_low, is_high = classify_draws(x, lower, upper)
    else:
        is_low, is_high = x <= lower, x >= upper
    dtype = np.min_scalar_type(length)
    low, high = (
        np.einsum("ijk->ik", flags.view(np.uint8).reshape(-1, length, elements), dtype=dtype)
        for flags in (is_low, is_high)
    )
    return low, high


def _convert_f_to_z(f: np.ndarray, numerator_df: int, denominator_df: int) -> np.ndarray:
    """The normal quantile that matches a value of the F distribution, by Paulson's cube root."""
    a, b, root = 2 / (9 * numerator_df), 2 / (9 * denominator_df), np.cbrt(f)
    return ((1 - b) * root - (1 - a)) / np.sqrt(a + b * root**2)
