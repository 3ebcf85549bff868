"""R-hat and effective sample size, equal to ArviZ's but with no import beyond NumPy.

Each function takes the draws of one scalar, of shape `(chain, draw)`. The definitions are those of
Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021), and nested R-hat is that of Margossian,
Hoffman, Sountsov, Riou-Durand, Vehtari and Gelman (2024).
"""

import functools
import math

import numpy as np


def split_chains(x: np.ndarray) -> np.ndarray:
    """Each chain as two adjacent chains, so that drift shows as disagreement."""
    half = x.shape[1] // 2
    return np.stack([x[:, :half], x[:, -half:]], axis=1).reshape(-1, half)


def rank_normalize(x: np.ndarray) -> np.ndarray:
    """Φ⁻¹((rank − 3/8) / (n + 1/4)), where ties share their mean rank."""
    order = np.argsort(x, axis=None)
    ordered = x.ravel()[order]
    boundaries = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1], [True]]))
    ranks = (boundaries[:-1] + boundaries[1:] + 1) / 2
    scores = np.empty(x.size)
    scores[order] = np.interp((ranks - 3 / 8) / (x.size + 1 / 4), *_tabulate_normal_cdf()).repeat(
        np.diff(boundaries)
    )
    return scores.reshape(x.shape)


@functools.cache
def _tabulate_normal_cdf() -> tuple[np.ndarray, np.ndarray]:
    z = np.linspace(-7, 7, 4097)
    return np.array([math.erfc(-value / math.sqrt(2)) / 2 for value in z.tolist()]), z


def compute_bulk_and_folded_scores(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split chains of the normal scores of x, and of its distance from the median."""
    halves = split_chains(x.astype(float))
    return rank_normalize(halves), rank_normalize(np.abs(halves - np.median(halves)))


def compute_rhat(x: np.ndarray) -> float:
    """The ratio of the total standard deviation to the within-chain one."""
    n = x.shape[1]
    within, between = x.var(axis=1, ddof=1).mean(), x.mean(axis=1).var(ddof=1)
    return math.sqrt((n - 1) / n + _divide_variances(between, within))


def compute_nested_rhat(x: np.ndarray, size: int) -> float:
    """R-hat between superchains: runs of `size` adjacent chains with one initial position.

    It tends to one as the chains forget their initial positions, however short they are.
    """
    x = x[: len(x) // size * size].reshape(-1, size, x.shape[1])
    means = x.mean(axis=2)
    within = means.var(axis=1, ddof=1).mean() + x.var(axis=2, ddof=1).mean()
    return math.sqrt(1 + _divide_variances(means.mean(axis=1).var(ddof=1), within))


def _divide_variances(between: float, within: float) -> float:
    return between / within if within > 1e-20 else math.inf if between > 1e-20 else 0.0


def compute_ess(x: np.ndarray) -> float:
    """The effective sample size, by Geyer's initial monotone sequence of autocorrelations."""
    if x.min() == x.max():
        return x.size
    chains, n = x.shape
    means = x.mean(axis=1)
    spectrum = np.fft.rfft(x - means[:, None], 2 ** math.ceil(math.log2(2 * n)))
    autocovariance = np.fft.irfft((spectrum.real**2 + spectrum.imag**2).mean(axis=0))[:n] / n
    total = autocovariance[0] + (means.var(ddof=1) if chains > 1 else 0)
    rho = 1 - (autocovariance[0] * n / (n - 1) - autocovariance) / total
    rho[0] = 1
    pairs = rho[: max((n - 1) // 2, 1) * 2].reshape(-1, 2).sum(axis=1)
    end = int(np.argmax(np.append(pairs[:-1] <= 0, True)))
    last = rho[2 * end] if pairs[end] >= 0 else max(rho[2 * end], 0)
    time = 2 * np.minimum.accumulate(pairs[:end]).sum() + last - 1
    return x.size / max(time, 1 / math.log10(x.size))


def compute_tail_ess(x: np.ndarray) -> float:
    """The minimum ESS of the 5% and 95% quantiles, and of the 11% and 89% that ArviZ reports."""
    x = x.astype(float)
    cuts = np.quantile(x, [0.05, 0.11, 0.89, 0.95])
    return min(compute_ess(split_chains(1.0 * (x <= cut))) for cut in cuts)
