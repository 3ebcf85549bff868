"""Summary statistics of a warm-up window, whose arrays have the leading axes (chain, draw)."""

import math

import numpy as np

from jaxbayes.arrays import Numbers, get_namespace

MAX_VARIANCE_RATIO = 0.5
"""A window is stationary if its quarters' means vary less than this share of the variance within
them. That needs about two effective draws in each quarter."""


def get_second_half(draws: Numbers) -> Numbers:
    """Return the later half of each chain, which depends least on the initial state."""
    return draws[:, draws.shape[1] // 2 :]


def compute_max_autocorrelation(draws: Numbers) -> Numbers:
    """Return the largest lag-1 autocorrelation of any coordinate, less its selection bias."""
    xp, row_count = get_namespace(draws), draws.shape[0] * draws.shape[1]
    mean_squared_jump, variance = (
        xp.einsum("cnd,cnd->d", x, x) / (x.shape[0] * x.shape[1])
        for x in (draws[:, 1:] - draws[:, :-1], draws - xp.einsum("cnd->d", draws) / row_count)
    )
    maximum = (1 - mean_squared_jump / (2 * variance)).max()
    maximum = xp.where(xp.isfinite(maximum), maximum, 0.0)
    return maximum - (1 - maximum**2) * math.sqrt(math.log(draws.shape[2]) / row_count)


def compute_max_correlation(first: Numbers, last: Numbers) -> Numbers:
    """Return the largest correlation of two (chain, coordinate) arrays, less its selection bias."""
    xp, (chain_count, dimension) = get_namespace(first, last), first.shape
    first, last = ((x - x.mean(axis=0)) / x.std(axis=0) for x in (first, last))
    correlation = xp.nan_to_num((first * last).mean(axis=0), nan=1.0)
    return correlation.max() - math.sqrt(2 * math.log(2 * dimension) / chain_count)


def is_stationary(log_density: Numbers, positions: list[Numbers]) -> Numbers:
    """Return whether no coordinate drifts within a chain, and all chains have similar densities.

    Chains may still differ in position, as under label switching. More warm-up cannot change that.
    """
    xp, chain_count, length = (
        get_namespace(log_density),
        len(log_density),
        log_density.shape[1] // 4,
    )
    quarters = xp.concatenate(
        [x[:, : 4 * length].reshape(chain_count, 4, length, -1) for x in [log_density, *positions]],
        axis=-1,
    )
    means, within = quarters.mean(2), quarters.var(2).mean((0, 1))
    is_density = np.arange(len(within)) == 0
    between = xp.where(is_density, means[..., 0].var(ddof=1), means.var(1, ddof=1).mean(0))
    rounding = 1e-20 * means[0, 0] ** 2  # for a coordinate that is constant
    return ~xp.any(between > MAX_VARIANCE_RATIO * within + rounding)
