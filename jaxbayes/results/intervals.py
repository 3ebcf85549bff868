"""Confidence intervals and their levels."""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from jaxbayes.errors import validate_probability


class Interval(NamedTuple):
    """The two bounds of an interval, each with the shape of its variable."""

    low: float | np.ndarray
    high: float | np.ndarray


def compute_tail_probability(level: float) -> float:
    """The probability beyond each bound of a central interval."""
    return (1 - validate_probability("level", level)) / 2


def compute_critical_value(level: float) -> float:
    """The z with P(|Z| < z) = level, for a standard normal Z."""
    return -NormalDist().inv_cdf(compute_tail_probability(level))
