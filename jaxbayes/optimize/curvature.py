"""The width of a mode, from differences of the gradient around it."""

from typing import NamedTuple

import numpy as np

from jaxbayes.arrays import get_epsilon
from jaxbayes.optimize.bfgs import Endpoints, Termination
from jaxbayes.optimize.local_optimizer import LocalOptimizer

DIFFERENCE_STEP = 0.05
"""In standard deviations: long enough to span a corner or a solver's error, and short enough to
follow a curved ridge."""
MAX_ITERATIONS = 8
STABLE_RATIO, MAX_RATIO = 2.0, 100.0
"""Bounds on the curvature in the coordinates of the last root: to stop, and to accept the mode."""
MIN_EIGENVALUE = 1e-8
"""It limits the growth of a root in one iteration."""
MAX_DECREMENT, MAX_STALLED_DECREMENT = 0.01, 1.0
"""The squared distance from an endpoint to its Newton point, in standard deviations. At a corner
the differences are less exact."""
MIN_RESOLUTION = 100.0
"""The least standard deviation, in units of the rounding error of the position. A run down a
funnel stops at a spurious maximum of about 1."""
PROFILE_RADII = 3.0 * 2.0 ** np.arange(13)
"""Where the tails are probed for a wider component, in standard deviations."""
MIN_PROFILE_VALLEY = 1.5
"""The decrease, in log mass per log radius, that separates two components of a scale mixture."""
MAX_PROFILE_DIMENSION = 32


class WideComponent(NamedTuple):
    """A component of a scale mixture around a mode, with its log density at that mode."""

    log_density: float
    root: np.ndarray


def estimate_roots(
    optimizer: LocalOptimizer, maxima: Endpoints, is_free: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return R with R Rᵀ the covariance at each maximum, and whether that maximum is regular.

    The differences are taken along the columns of the last R, until the curvature there is near 1.
    """
    roots = maxima.scale[:, :, None] * np.eye(len(is_free))[:, is_free]
    count, dimension, free_count = roots.shape
    is_regular, rows = np.zeros(count, bool), np.arange(count)
    limits = np.where(
        maxima.termination == Termination.STALLED, MAX_STALLED_DECREMENT, MAX_DECREMENT
    )
    for iteration in range(MAX_ITERATIONS):
        root, steps = roots[rows], DIFFERENCE_STEP * roots[rows].mT
        probes = maxima.position[rows, None] + np.stack([steps, -steps])
        results = optimizer.evaluate(probes.reshape(-1, dimension))
        is_finite = np.isfinite(results.value).reshape(2, -1, free_count).all((0, 2))
        forward, backward = np.nan_to_num(results.gradient.reshape(probes.shape) @ root)
        curvature = (backward - forward) / (2 * DIFFERENCE_STEP)
        eigenvalues, vectors = np.linalg.eigh(np.nan_to_num(curvature + curvature.mT) / 2)
        # The full correction would oscillate at a maximum whose curvature is zero.
        power = -1 / 2 if iteration < 2 else -1 / 3
        correction = vectors * np.maximum(abs(eigenvalues), MIN_EIGENVALUE)[:, None] ** power
        roots[rows] = np.where(is_finite[:, None, None], root @ correction, root / 10)
        slope = ((forward + backward).mean(1)[:, None] / 2 @ correction)[:, 0]
        ratio = np.maximum(eigenvalues[:, -1], 1 / np.maximum(eigenvalues[:, 0], 0))
        is_regular[rows] = is_finite & (ratio < MAX_RATIO) & ((slope**2).sum(1) < limits[rows])
        if not len(rows := rows[~(is_finite & (ratio < STABLE_RATIO))]):
            break
    is_resolved = is_resolved_scale(maxima.position, np.linalg.norm(roots, axis=2))
    return roots, is_regular & (is_resolved | ~is_free).all(1)


def is_resolved_scale(position: np.ndarray, scale: np.ndarray) -> np.ndarray:
    return (scale > MIN_RESOLUTION * get_epsilon() * abs(position)) & (scale < np.inf)


def find_wide_components(
    optimizer: LocalOptimizer, position: np.ndarray, root: np.ndarray, rng: np.random.Generator
) -> list[WideComponent]:
    """Return the wider components of a scale mixture, which has only one local maximum.

    Along a ray at radius r, the mass per log radius is p(r) rᵏ, where k is the number of
    dimensions that widen. One ray tests all of them together, and one tests each coordinate.
    """
    dimension = len(position)
    if dimension > MAX_PROFILE_DIMENSION:
        return []
    joint = root @ rng.choice([-1.0, 1.0], dimension)
    conditional_sd = 1 / np.linalg.norm(np.linalg.inv(root), axis=0)
    rays = np.vstack([joint, *np.diag(conditional_sd)[: dimension * (dimension > 1)]])
    ranks = np.r_[dimension, np.ones(len(rays) - 1)][:, None]

    def probe(rows: np.ndarray, radii: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log density, and the width of the centered normal that has its slope."""
        points = position + radii[:, None] * rays[rows, None]
        results = optimizer.evaluate(points.reshape(-1, dimension))
        slope = (results.gradient.reshape(points.shape) * rays[rows, None]).sum(2)
        return results.value.reshape(slope.shape), np.sqrt(-ranks[rows] * radii / slope)

    # Most rays end here: a wider component would already dominate the slope at this radius.
    rows = np.arange(len(rays))
    rows = rows[probe(rows, PROFILE_RADII[2:3])[1][:, 0] > PROFILE_RADII[1]]
    if not len(rows):
        return []
    components, (values, widths) = [], probe(rows, PROFILE_RADII)
    for row, value, width in zip(rows, values, widths, strict=True):
        profile = value + ranks[row] * np.log(PROFILE_RADII)
        is_decreasing = np.logical_and.accumulate(width > 0)
        is_normal = np.isclose(width, np.roll(width, 1), rtol=0.5)
        has_valley = profile - np.minimum.accumulate(profile) > MIN_PROFILE_VALLEY
        if (is_peak := is_decreasing & is_normal & has_valley).any():
            k = np.where(is_peak, profile, -np.inf).argmax()
            height = value[k] + ranks[row, 0] * (PROFILE_RADII[k] / width[k]) ** 2 / 2
            factor = np.where(rays[row] != 0, width[k], 1)[:, None]
            components.append(WideComponent(float(height), factor * root))
    return components
