"""Affine maps and initial boxes, fitted to the modes of a density by probing along rays."""

from typing import NamedTuple

import numpy as np

from jaxbayes.integration.adaptive import MAX_REACH, bisect_boxes, split_orthants
from jaxbayes.integration.boxes import (
    SINH_SCALE,
    AffineMaps,
    Boxes,
    Integrand,
    concatenate_rows,
    take_rows,
)

# The distances probed, in units of a guessed scale: closely spaced where a good guess ends.
PROBE_DISTANCES = 2.0 ** np.r_[-48:-16:8, -16:-1:2, -1:4:0.25, 4:16:1, 16:48:4, 48:480:48]
MODE_RADIUS = 5.0  # In scales: the region around a secondary mode that is given small boxes.
MAX_BISECTION_COUNT = 200


class Modes(NamedTuple):
    """Modes of a density: the piece, the position and the estimated axes of each."""

    piece: np.ndarray
    center: np.ndarray
    axes: np.ndarray


class InitialPartition(NamedTuple):
    """Where to start integrating."""

    maps: AffineMaps
    boxes: Boxes
    modes: Modes
    """Those that hold enough mass to matter, the heaviest first, with their measured axes."""


def build_initial_partition(
    integrand: Integrand, modes: Modes, tolerance: float
) -> InitialPartition:
    """Center each piece on its heaviest mode, with small boxes around the others.

    The pieces are 0, 1, ..., and each must have a mode.
    """
    depth = 4 - np.log(tolerance)
    log_max, scale, reach = _probe_modes(integrand, modes, depth)
    modes = modes._replace(axes=modes.axes * scale[:, None])
    log_mass = log_max + np.linalg.slogdet(modes.axes)[1]
    order = np.argsort(-log_mass, kind="stable")
    modes, reach, log_mass = take_rows(modes, order), reach[order], log_mass[order]
    pieces, main = np.unique(modes.piece, return_index=True)
    maps = AffineMaps(modes.center[main], modes.axes[main])
    bounds = np.arcsinh(reach[main] / SINH_SCALE) * [-1, 1]

    is_relevant = log_mass >= log_mass[0] - depth
    is_secondary = is_relevant.copy()
    is_secondary[main] = False
    regions = _build_mode_regions(maps, take_rows(modes, is_secondary))
    np.minimum.at(bounds[..., 0], regions.piece, regions.low)
    np.maximum.at(bounds[..., 1], regions.piece, regions.high)
    boxes = split_orthants(pieces, np.clip(bounds, -MAX_REACH, MAX_REACH))
    for region in zip(*regions, strict=True):
        boxes = _refine_region(boxes, *region)
    return InitialPartition(maps, boxes, take_rows(modes, is_relevant))


def _probe_modes(integrand: Integrand, modes: Modes, depth: float) -> tuple[np.ndarray, ...]:
    """The height of each mode, the scale of its axes, and their reach each way in that scale.

    The curvature at a mode can be far off: at a kink, at the edge of a cliff, or on a plateau.
    """
    count, dimension = modes.center.shape
    if not dimension:
        return np.zeros(count), np.ones((count, 0)), np.ones((count, 0, 2))
    steps = modes.axes.mT[:, :, None, None] * np.multiply.outer([-1, 1], PROBE_DISTANCES)[..., None]
    points = modes.center[:, None, None, None] + steps
    piece = np.repeat(modes.piece, 2 * dimension * len(PROBE_DISTANCES))
    log_f = integrand(piece, points.reshape(-1, dimension)).log_density.reshape(steps.shape[:-1])
    log_max = log_f[..., 0].max((1, 2))
    decrease = log_max[:, None, None, None] - log_f

    # A normal density has decreased by 1/2 at one standard deviation.
    has_decreased = decrease > 0.45
    scale = PROBE_DISTANCES[np.where(has_decreased.any(-1), has_decreased.argmax(-1), -1)].max(-1)
    distance = PROBE_DISTANCES / scale[..., None, None]
    # Past a deep valley, what a formula gives is more likely rounding error than mass.
    is_connected = np.logical_and.accumulate(decrease < 10 * depth, -1)
    has_mass = is_connected & (decrease - np.log(np.maximum(distance, 1)) < depth)
    beyond = np.minimum(
        np.where(has_mass, np.arange(len(PROBE_DISTANCES)), 0).max(-1) + 1, len(PROBE_DISTANCES) - 1
    )
    return log_max, scale, np.maximum(PROBE_DISTANCES[beyond] / scale[..., None], 1e-3)


def _build_mode_regions(maps: AffineMaps, modes: Modes) -> Boxes:
    """A rectangle around each mode, in the coordinates of its piece."""
    center, axes = take_rows(maps, modes.piece)
    inverse = np.linalg.inv(axes)
    z = np.einsum("mij,mj->mi", inverse, modes.center - center)
    radius = MODE_RADIUS * np.linalg.norm(inverse @ modes.axes, axis=-1)
    return Boxes(modes.piece, *np.arcsinh(np.stack([z - radius, z + radius]) / SINH_SCALE))


def _refine_region(boxes: Boxes, piece: int, low: np.ndarray, high: np.ndarray) -> Boxes:
    """Halve the boxes that meet a rectangle until none is larger than it."""
    for _ in range(MAX_BISECTION_COUNT):
        intersects = (boxes.piece == piece) & ((boxes.low <= high) & (low <= boxes.high)).all(1)
        excess = (boxes.high - boxes.low) / np.maximum(high - low, 1e-12)
        is_split = intersects & (excess.max(1) > 1)
        if not is_split.any():
            break
        boxes = concatenate_rows(
            take_rows(boxes, ~is_split),
            bisect_boxes(take_rows(boxes, is_split), excess[is_split].argmax(1)),
        )
    return boxes
