"""The table of an unnormalised log mass function on the integers."""

import numpy as np

from jaxbayes.arrays import as_real, get_epsilon
from jaxbayes.supports import Support
from jaxbayes.variates.common import LogProb, Status, over_points, scalar_valued

MOST_INTEGERS = 2**24
PROBES, MOST_ROUNDS = 2**13, 12


def tabulate_integers(log_prob: LogProb, support: Support) -> tuple[int, np.ndarray, float, Status]:
    """The first integer with any mass, the weights from it on, the mass left out, and a status.

    A short support is listed whole. In a long one, probes close in on the stretch that matters.
    The table's length depends on the values, so this runs on the host and not under `jit`.
    """
    evaluate = over_points(lambda x: scalar_valued(log_prob)(x.astype(int)), (PROBES,))
    far = 1 / get_epsilon()
    low, high, left_out = max(float(support.low), -far), min(float(support.high), far), 0.0
    for count in range(MOST_ROUNDS):
        is_whole = high - low < (MOST_INTEGERS if count else 16 * PROBES)
        x = np.arange(low, high + 1) if is_whole else _probes(low, high, is_first=not count)
        h = np.asarray(evaluate(as_real(x)))
        if (status := _fault(h, is_whole)) != Status.OK:
            return 0, h, np.nan, status
        h = np.where(np.isnan(h), -np.inf, h)
        if is_whole:
            # A power of two in length, so that few tables compile anything new.
            length = max(2 ** (x.size - 1).bit_length(), 256)
            return int(low), np.pad(np.exp(h - h.max()), (0, length - x.size)), left_out, Status.OK
        masses = np.exp(h - h.max()) * np.gradient(x)
        masses /= masses.sum()
        if max(masses[0] * (low == -far), masses[-1] * (high == far)) > 1e-6:
            return 0, h, np.nan, Status.IMPROPER
        matters = np.minimum(np.cumsum(masses), np.cumsum(masses[::-1])[::-1]) > 1e-12
        first, last = np.flatnonzero(matters)[[0, -1]]
        low, high = x[max(first - 1, 0)], x[min(last + 1, x.size - 1)]
        left_out += masses[(x < low) | (x > high)].sum()
    return 0, h, np.nan, Status.UNRESOLVED


def _probes(low: float, high: float, is_first: bool) -> np.ndarray:
    """Evenly spaced integers. The first ones are spaced by magnitude, from the end nearest zero."""
    if not is_first:
        return np.unique(np.round(np.linspace(low, high, PROBES)))
    origin = np.clip(0.0, low, high)
    steps = np.sinh(np.linspace(np.arcsinh(low - origin), np.arcsinh(high - origin), PROBES - 2))
    return np.unique([low, *np.clip(origin + np.round(steps), low, high), high])


def _fault(h: np.ndarray, is_whole: bool) -> Status:
    if not np.isfinite(h).any():
        return Status.NO_MASS
    is_undefined = (h == np.inf) | (np.isnan(h) & is_whole)
    return Status.NOT_A_NUMBER if is_undefined.any() else Status.OK
