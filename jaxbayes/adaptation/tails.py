"""Classification of a posterior's tails. Short trajectories miss heavy ones and pass R-hat."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxbayes.adaptation.mass_matrix import MassMatrixState
from jaxbayes.arrays import Numbers, get_namespace

MAX_PROBED_COORDINATES = 12
"""Keeps the probes under 100 gradients, which is less than one warm-up window."""
PROBE_RADII = np.array([0.0, 50.0, 100.0])
"""In standard deviations: the center, and a doubling in the far tail."""
MAX_HEAVY_DROP = 8.0
"""A t log density drops by (ν + 1) log 2 when the radius doubles: this much for ν ≈ 10."""
NEGLIGIBLE_DROP = 60.0
"""A tail whose log density has dropped this far at the last radius has no mass."""


class Tails(NamedTuple):
    """Whether the tails are polynomial, and whether they are not and the bulk is nearly normal."""

    is_heavy: Numbers
    is_normal: Numbers


def classify_tails(
    mass_matrix: MassMatrixState,
    position: Numbers,
    compute_log_densities: Callable[[Numbers], Numbers],
) -> Tails:
    """Probe the log density along the coordinates that fit a normal worst.

    The other coordinates follow their conditional means. The rays pass through the draw `position`,
    since the center of a hierarchical posterior is not typical of it.
    """
    xp, dimension, metric = get_namespace(mass_matrix, position), len(position), mass_matrix.metric
    coordinates = xp.argsort(-mass_matrix.fisher_divergence)[:MAX_PROBED_COORDINATES]
    rays = metric.pull((np.arange(dimension) == coordinates[:, None]).astype(float))
    rays = rays / xp.linalg.norm(rays, axis=1, keepdims=True)
    rays = xp.concatenate([rays, -rays])
    distances = PROBE_RADII - rays @ metric.whiten(position - mass_matrix.center)[:, None]
    points = position + distances[:, :, None] * metric.colour(rays)[:, None]
    log_density = compute_log_densities(points.reshape(-1, dimension)).reshape(len(rays), -1)
    drops = log_density[:, :1] - log_density[:, 1:]
    far, furthest = xp.where(xp.isnan(drops), np.inf, drops).T
    is_heavy = (furthest < xp.minimum(far + MAX_HEAVY_DROP, NEGLIGIBLE_DROP)).any()
    return Tails(is_heavy, ~is_heavy & mass_matrix.is_nearly_normal)


def count_tail_probes(dimension: int) -> int:
    """Return the number of positions that `classify_tails` evaluates."""
    return 2 * min(dimension, MAX_PROBED_COORDINATES) * len(PROBE_RADII)
