"""The reference distributions of parallel tempering before its warm-up."""

import numpy as np

from jaxbayes.adaptation.reference_mixture import (
    MAX_DENSE_DIMENSION,
    UNIFORM_WEIGHT_SHARE,
    add_component,
    build_mixture,
)
from jaxbayes.kernels.student_mixture import StudentMixture
from jaxbayes.mcmc.initial_region import get_initial_region
from jaxbayes.model import LogDensity
from jaxbayes.optimize.candidates import BOX_RADIUS
from jaxbayes.optimize.coordinates import get_angle_indices
from jaxbayes.optimize.modes import ModeSearch
from jaxbayes.results.convergence import get_superchain_size

MIN_MODE_WEIGHT, MAX_MODE_COUNT = 1e-5, 56
"""A mode gets a component if its Laplace weight, which may be far too low, is at least this."""
MAX_CHAIN_COMPONENT_COUNT = 4
"""The most components that are fitted to chains in regions that no mode covers."""
MIN_CHAIN_GAIN = 1.0
"""Such a component must raise the mean log density of the chain's later draws by this much."""
WIDE_INFLATION = 3.0
"""The wide reference reaches this many standard deviations beyond every component."""
MAX_ANGLE_SCALE = np.pi / 2
"""Its scale for an angle: this covers the circle, and about 9 in 10 draws fall within ±π."""


def build_initial_mixture(
    target: LogDensity, search: ModeSearch | None, positions: np.ndarray
) -> StudentMixture:
    """Return a component for each mode, and for each chain of `positions` that they miss."""
    size, dimension = get_superchain_size(len(positions)), positions.shape[2]
    groups = [positions[start : start + size] for start in range(0, len(positions), size)]
    angle_indices = get_angle_indices(target)
    if search and search.modes:
        count = min(int((search.weights >= MIN_MODE_WEIGHT).sum()), MAX_MODE_COUNT)
        modes, weights = search.modes[:count], search.weights[:count]
        mixture = build_mixture(
            weights + UNIFORM_WEIGHT_SHARE / count,
            np.array([mode.position for mode in modes]),
            [mode.root for mode in modes],
            angle_indices,
        )
    else:
        center, root = _estimate_moments(groups.pop(0))
        mixture = build_mixture(np.ones(1), center[None], [root], angle_indices)
    capacity = len(mixture.centers) + MAX_CHAIN_COMPONENT_COUNT
    for group in groups if dimension else ():
        early, late = np.array_split(group, 2, axis=1)
        candidate = add_component(mixture, *_estimate_moments(early))
        late = late.reshape(-1, dimension)
        gain = np.mean(candidate.log_prob(late) - mixture.log_prob(late))
        if gain > MIN_CHAIN_GAIN and len(mixture.centers) < capacity:
            mixture = add_component(mixture, *_estimate_moments(group))
    return mixture


def build_wide_reference(target: LogDensity, mixture: StudentMixture) -> StudentMixture:
    """Return one diagonal component that covers the default initial box and all of `mixture`."""
    box, factors = get_initial_region(target, None, 1), np.asarray(mixture.factors)
    deviations = factors if factors.ndim == 2 else np.linalg.norm(factors, axis=2)
    centers = np.vstack([box.center, mixture.centers])
    radii = np.vstack([BOX_RADIUS * box.scale, WIDE_INFLATION * deviations])
    low, high = (centers - radii).min(0), (centers + radii).max(0)
    center, scale = (high + low)[None] / 2, (high - low)[None] / 2
    angles = list(mixture.angle_indices)
    scale[:, angles] = np.minimum(scale[:, angles], MAX_ANGLE_SCALE)
    log_determinants = np.log(scale).sum(1)
    return StudentMixture(
        np.zeros(1), center, scale, 1 / scale, log_determinants, mixture.angle_indices
    )


def _estimate_moments(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and a covariance root. Correlations shrink unless the draws are many."""
    x = np.vstack(list(positions)).astype(float)
    (count, dimension), mean, scales = x.shape, x.mean(0), x.std(0)
    scales = np.where(scales > 0, scales, 1.0)
    if dimension > MAX_DENSE_DIMENSION:
        return mean, scales
    z, shrinkage = (x - mean) / scales, np.clip((2 * dimension / count) ** 3, 1e-10, 1)
    correlation = (1 - shrinkage) * z.T @ z / count + shrinkage * np.eye(dimension)
    return mean, scales[:, None] * np.linalg.cholesky(correlation)
