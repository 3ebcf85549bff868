"""Chi-square statistics and distributions. Importing scipy.special would take longer than a fit.

With t(a) = xᵃ e⁻ˣ / Γ(a + 1), the chi-square distribution function at 2 x is Σ t(df / 2 + k) over
k ≥ 0 (DLMF 8.7.1). The noncentral one weights each term by a Poisson distribution function.
"""

import math
from typing import NamedTuple

import numpy as np

from jaxbayes.structural.statistics.roots import find_decreasing_roots


class ChiSquare(NamedTuple):
    """A test statistic T, of which T / scaling + shift is approximately chi-square."""

    statistic: float
    df: int
    scaling: float = 1.0
    shift: float = 0.0

    @staticmethod
    def from_traces(
        statistic: float, df: int, trace: float, square_trace: float | None = None
    ) -> "ChiSquare":
        """Match the mean tr(U Γ), and the variance too if tr((U Γ)²) is given.

        These are the corrections of Satorra and Bentler (1994) and Asparouhov and Muthén (2010).
        """
        if not df:
            return ChiSquare(statistic, df)
        if square_trace is None:
            return ChiSquare(statistic, df, float(trace / df) if trace > 0 else math.nan)
        scaling = math.sqrt(square_trace / df) if square_trace > 0 else math.nan
        return ChiSquare(statistic, df, scaling, float(df - trace / scaling))

    @property
    def scaled(self) -> float:
        return self.statistic / self.scaling + self.shift


def compute_p_value(statistic: float, df: int) -> float:
    """The upper tail, which for an integer `df` is a finite sum."""
    if not df or math.isnan(statistic):
        return math.nan
    if statistic <= 0:
        return 1.0
    terms = _compute_terms(df % 2 / 2, df // 2 + 1, statistic / 2)[:-1]
    return min(float(terms.sum()) + df % 2 * math.erfc(math.sqrt(statistic / 2)), 1.0)


class NoncentralChiSquare:
    """The distribution function at one `statistic`, as a function of the noncentrality."""

    def __init__(self, statistic: float, df: float) -> None:
        self._statistic, self._df = statistic, df
        self._orders, self._terms = _compute_significant_terms(df / 2, statistic / 2)

    def compute_cdf(self, noncentrality: float) -> float:
        orders, probabilities = _compute_significant_terms(0.0, noncentrality / 2)
        weights = np.interp(self._orders, orders, np.cumsum(probabilities), left=0.0)
        return min(float(self._terms @ weights), 1.0)

    def find_noncentrality(self, probability: float) -> float:
        """The noncentrality at which the statistic is this quantile, or 0 if there is none."""
        if self._terms.sum() <= probability:
            return 0.0
        mean = max(self._statistic - self._df, 0.0)
        sd = math.sqrt(2 * self._df + 4 * mean)

        def evaluate(x: np.ndarray, _: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return np.array([self.compute_cdf(x[0]) - probability]), np.array([-0.1 / sd])

        start = np.array([max(mean + 3.6 * (0.5 - probability) * sd, sd / 10)])
        return float(find_decreasing_roots(evaluate, start, 0.0, mean + 10 * sd + 50, 1e-7 * sd)[0])


def _compute_significant_terms(offset: float, x: float) -> tuple[np.ndarray, np.ndarray]:
    """The k ≥ 0 at which t(offset + k) exceeds about 1e-20, and those terms."""
    half_width = 10 * math.sqrt(x) + 30
    first = max(int(x - offset - half_width), 0)
    orders = np.arange(first, first + 2 * half_width)
    return orders, _compute_terms(offset + first, len(orders), max(x, 1e-300))


def _compute_terms(first: float, count: int, x: float) -> np.ndarray:
    log_ratios = np.log(x / (first + np.arange(1, count)))
    log_first = first * math.log(x) - x - math.lgamma(first + 1)
    return np.exp(log_first + np.append(0.0, np.cumsum(log_ratios)))
