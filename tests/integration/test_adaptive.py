"""The adaptive rule on densities written in NumPy, whose integrals are known."""

import numpy as np
import pytest
from scipy import special, stats

from jaxbayes.integration.adaptive import integrate_adaptively
from jaxbayes.integration.boxes import IntegrandValues
from jaxbayes.integration.partition import Modes, build_initial_partition

SQRT_TWO_PI = np.sqrt(2 * np.pi)


def compute_errors(log_density, centers, expected, tolerance, effort=1):
    """The true relative error, and the stated one."""

    def integrand(piece, points):
        log_f = np.nan_to_num(log_density(*points.T), nan=-np.inf, neginf=-np.inf)
        return IntegrandValues(log_f, np.zeros((0, len(points))), np.zeros(len(points), bool))

    centers = np.array(centers, float)
    axes = np.tile(np.eye(centers.shape[1]), (len(centers), 1, 1))
    with np.errstate(all="ignore"):
        partition = build_initial_partition(
            integrand, Modes(np.zeros(len(centers), int), centers, axes), tolerance
        )
        integral = integrate_adaptively(
            integrand, partition.maps, partition.boxes, tolerance, effort
        )
    total = integral.value.sum()
    return abs(np.log(total / expected) + integral.log_unit), integral.error.sum() / total + 1e-13


@pytest.mark.parametrize("dimension, tolerance", [(1, 1e-12), (2, 1e-8), (3, 1e-6), (4, 1e-3)])
def test_skewed_density_meets_tolerance(dimension, tolerance):
    actual_error, reported_error = compute_errors(
        lambda *u: sum(3 * x - np.exp(x) for x in u), [[1.1] * dimension], 2**dimension, tolerance
    )
    assert actual_error < reported_error < tolerance


@pytest.mark.parametrize(
    "log_density, centers, expected",
    [
        (
            lambda v, x: -(v**2) / 18 - v / 2 - x**2 / 2 * np.exp(-v),
            [[-4.5, 0]],
            3 * SQRT_TWO_PI**2,
        ),
        (lambda a, b: -(a**2) / 2 - 50 * (b - a**2) ** 2, [[0, 0]], SQRT_TWO_PI**2 / 10),
        (lambda a, b: -50 * (np.hypot(a, b) - 3) ** 2, [[3, 0]], 0.6 * np.pi * SQRT_TWO_PI),
        (lambda a, b: -np.log1p(a**2) - np.log1p(b**2), [[0, 0]], np.pi**2),
        (
            lambda a, b: np.logaddexp(-(a**2) / 2, -5000 * (a - 60) ** 2) - b**2 / 2,
            [[0, 0], [60, 0]],
            1.01 * SQRT_TWO_PI**2,
        ),
    ],
    ids=["funnel", "banana", "ring", "cauchy", "far spike"],
)
def test_hard_shapes(log_density, centers, expected):
    actual_error, reported_error = compute_errors(log_density, centers, expected, 1e-8)
    assert actual_error < reported_error < 1e-8


def test_oblique_funnel_neck_is_resolved():
    def log_density(v, x):
        return -(v**2) / 18 - v / 2 - (x - 0.37 * v) ** 2 / 2 * np.exp(-v)

    actual_error, reported_error = compute_errors(
        log_density, [[-4.5, -1.665]], 3 * SQRT_TWO_PI**2, 1e-6
    )
    assert actual_error < reported_error < 1e-6


@pytest.mark.parametrize("tolerance", [1e-3, 1e-7, 1e-11])
def test_reported_error_bounds_jumps_kinks_and_tails(tolerance):
    for a, scale, df in np.random.default_rng(0).uniform([-2, 0.1, 0.5], [2, 5, 6], (25, 3)):
        cases = [
            (
                lambda x, a=a: np.where(x > a, -(x**2) / 2, -np.inf),
                2,
                SQRT_TWO_PI * stats.norm.sf(a),
            ),
            (lambda x, a=a, scale=scale: -abs(x - a) / scale, 0, 2 * scale),
            (
                lambda x, df=df: -(df + 1) / 2 * np.log1p(x**2),
                a,
                special.beta(df / 2, 0.5),
            ),
        ]
        for log_density, center, expected in cases:
            actual_error, reported_error = compute_errors(
                log_density, [[center]], expected, tolerance
            )
            assert actual_error < reported_error < 1.1 * tolerance


def test_error_is_reported_when_tolerance_is_missed():
    def disc(a, b):
        return np.where(a**2 + b**2 < 1, 0, -np.inf)

    actual_error, reported_error = compute_errors(disc, [[0.1, 0.2]], np.pi, 1e-10, effort=0.1)
    assert 1e-10 < actual_error < reported_error < 0.05
