"""Adaptive integration: extend the domain to cover the tails, and bisect the worst boxes."""

import itertools
from typing import NamedTuple

import numpy as np

from jaxbayes.integration.boxes import (
    AffineMaps,
    Boxes,
    BoxEstimates,
    Integrand,
    apply_rule,
    build_product_rule,
    concatenate_rows,
    take_rows,
)

MAX_REACH = 600.0  # In t. The sinh of it is still finite.
MAX_ROUND_COUNT = 120
# An integral is taken not to exist if more than this fraction of it lies at the edge of the domain.
DIVERGENT_FRACTION = 1e-3


class Integral(NamedTuple):
    """Integrals over each piece, (piece, feature), in units of exp(`log_unit`)."""

    log_unit: float
    value: np.ndarray
    error: np.ndarray
    size: np.ndarray
    """The integral of the absolute value."""
    diverges: np.ndarray
    """For each feature, whether its integrand has not decayed where the domain ends."""
    boxes: Boxes
    evaluation_count: int


def integrate_adaptively(
    integrand: Integrand, maps: AffineMaps, boxes: Boxes, tolerance: float, effort: float = 1.0
) -> Integral:
    """Integrate until each feature's error is below `tolerance` times its absolute integral.

    Args:
        integrand: The density and the features.
        maps: The map of each piece.
        boxes: For each piece, a partition of a rectangle that has the origin inside.
        tolerance: The relative error to aim for.
        effort: A multiple of the default limit on evaluations.
    """
    points = len(build_product_rule(boxes.low.shape[1]).weights)
    box_count = len(boxes.piece)
    budget = effort * (8 * box_count + min(2**21 // points, 4096))
    estimates = apply_rule(integrand, maps, boxes)
    for rounds_left in reversed(range(MAX_ROUND_COUNT)):
        unit = np.exp(estimates.log_max - estimates.log_max.max())[:, None]
        size, near_limit = (unit * estimates.size).sum(0), (unit * estimates.near_limit).sum(0)
        # The mass beyond the floating-point limits bounds the attainable accuracy.
        allowed = np.maximum(tolerance * size, near_limit / 4) + np.finfo(float).tiny
        allowed[near_limit > DIVERGENT_FRACTION * size] = np.inf
        bounds = _get_bounds(boxes, len(maps.center))
        tails = _estimate_tails(boxes, estimates, bounds, unit)
        errors = unit[:, None] * estimates.error
        is_split = np.zeros(len(boxes.piece), bool)
        new = _build_extensions(bounds, _select_largest((tails / allowed).max(-1), 0.1))
        if not len(new.piece):
            errors += _estimate_missed_mass(boxes, estimates, unit, allowed)
            fractions = (errors / allowed).max(-1)
            is_split = _select_largest(fractions.sum(1), 0.9)
            if not is_split.any():
                break
            new = bisect_boxes(take_rows(boxes, is_split), fractions[is_split].argmax(1))
        if not rounds_left or box_count + len(new.piece) > budget:
            break
        box_count += len(new.piece)
        boxes = concatenate_rows(take_rows(boxes, ~is_split), new)
        estimates = concatenate_rows(
            take_rows(estimates, ~is_split), apply_rule(integrand, maps, new)
        )

    def sum_by_piece(rows: np.ndarray) -> np.ndarray:
        return np.stack([np.bincount(boxes.piece, row, len(bounds)) for row in rows.T], -1)

    truncated = sum_by_piece(unit * estimates.near_limit) + tails.sum((1, 2))
    value, error = sum_by_piece(unit * estimates.integral), sum_by_piece(errors.sum(1)) + truncated
    diverges = truncated.sum(0) > DIVERGENT_FRACTION * size
    return Integral(
        float(estimates.log_max.max()),
        value,
        error,
        sum_by_piece(unit * estimates.size),
        diverges,
        boxes,
        box_count * points,
    )


def split_orthants(piece: np.ndarray, bounds: np.ndarray) -> Boxes:
    """Cut rectangles, given by their bounds (rectangle, axis, side), at the origin."""
    dimension = bounds.shape[1]
    sides = np.array(list(itertools.product((0, 1), repeat=dimension)), int)
    corners = bounds[:, np.arange(dimension), sides].reshape(len(bounds) * len(sides), dimension)
    return Boxes(np.repeat(piece, len(sides)), np.minimum(corners, 0), np.maximum(corners, 0))


def bisect_boxes(boxes: Boxes, axis: np.ndarray) -> Boxes:
    """Cut each box in two along its own axis."""
    is_cut = np.arange(boxes.low.shape[1]) == axis[:, None]
    middle = (boxes.low + boxes.high) / 2
    return concatenate_rows(
        boxes._replace(high=np.where(is_cut, middle, boxes.high)),
        boxes._replace(low=np.where(is_cut, middle, boxes.low)),
    )


def _select_largest(fractions: np.ndarray, limit: float) -> np.ndarray:
    """If the fractions add up to more than the limit, the fewest that leave half of it."""
    chosen = np.zeros(fractions.size, bool)
    if fractions.sum() > limit:
        order = np.argsort(fractions, axis=None)
        ranked = fractions.ravel()[order]
        # Defer those far below the largest: the budget may be spent before they matter.
        chosen[order] = (np.cumsum(ranked) > limit / 2) & (ranked >= ranked[-1] / 1000)
    return chosen.reshape(fractions.shape)


def _get_bounds(boxes: Boxes, piece_count: int) -> np.ndarray:
    """The rectangle that each piece's boxes fill: (piece, axis, side)."""
    bounds = np.zeros((2, piece_count, boxes.low.shape[1]))
    np.minimum.at(bounds[0], boxes.piece, boxes.low)
    np.maximum.at(bounds[1], boxes.piece, boxes.high)
    return bounds.transpose(1, 2, 0)


def _estimate_tails(
    boxes: Boxes, estimates: BoxEstimates, bounds: np.ndarray, unit: np.ndarray
) -> np.ndarray:
    """What may lie beyond each side of each piece: (piece, axis, side, feature).

    Even a power law falls exponentially in t, on a scale shorter than the distance already gone.
    """
    planes = np.stack([boxes.low, boxes.high], -1)
    lengths = np.where(planes == bounds[boxes.piece], np.abs(planes), 0.0)
    tails = np.zeros(bounds.shape + estimates.size.shape[1:])
    np.add.at(tails, boxes.piece, (unit[..., None] * lengths)[..., None] * estimates.face)
    return tails


def _build_extensions(bounds: np.ndarray, is_requested: np.ndarray) -> Boxes:
    """Boxes that double the reach of the requested sides, and keep each domain a rectangle."""
    is_requested, bounds = is_requested & (np.abs(bounds) < MAX_REACH), bounds.copy()
    extensions = [Boxes(np.zeros(0, int), bounds[:0, :, 0], bounds[:0, :, 1])]
    for axis, side in np.argwhere(is_requested.any(0)):
        pieces = np.flatnonzero(is_requested[:, axis, side])
        extension = split_orthants(pieces, bounds[pieces])
        extension = take_rows(extension, (extension.high[:, axis] > 0) == side)
        inner, outer = (extension.low, extension.high) if side else (extension.high, extension.low)
        inner[:, axis] = outer[:, axis]
        outer[:, axis] = np.clip(2 * outer[:, axis], -MAX_REACH, MAX_REACH)
        bounds[extension.piece, axis, side] = outer[:, axis]
        extensions.append(extension)
    return concatenate_rows(*extensions)


def _estimate_missed_mass(
    boxes: Boxes, estimates: BoxEstimates, unit: np.ndarray, allowed: np.ndarray
) -> np.ndarray:
    """The mass that may lie between the nodes of each box: (box, axis, feature).

    A thin ridge, such as the neck of a funnel, can pass from a small box into a large one, whose
    nodes all miss it and so report no error. The two then disagree about the face that they share.
    """
    count, dimension = boxes.low.shape
    missed_mass = np.zeros(estimates.error.shape)
    if dimension < 2 or count == 2**dimension * (boxes.piece.max() + 1):
        return missed_mass
    flux = unit[:, None, None] * estimates.face
    box, axis, side = np.nonzero((flux / allowed).max(-1) > 1e-3)

    # Pair each face with those across from it. Complex numbers sort by real part, then imaginary.
    planes = np.stack([boxes.low, boxes.high], -1)
    labels = np.arange(2 * dimension).reshape(-1, 2) + 2 * dimension * boxes.piece[:, None, None]
    keys = (labels + 1j * planes).ravel()
    opposite_keys = labels[box, axis, 1 - side] + 1j * planes[box, axis, side]
    order = np.argsort(keys)
    first, last = (np.searchsorted(keys[order], opposite_keys, end) for end in ("left", "right"))
    pair = np.repeat(np.arange(len(box)), last - first)
    rank = np.arange(len(pair)) - np.searchsorted(pair, pair)
    other = order[first[pair] + rank] // (2 * dimension)
    box, axis, side = box[pair], axis[pair], side[pair]

    width, argmax = boxes.high - boxes.low, estimates.face_argmax[box, axis, side]
    is_normal = np.arange(dimension) == axis[:, None]
    is_inside = (boxes.low[other] <= argmax) & (argmax <= boxes.high[other]) | is_normal
    coarser = np.where(is_normal, 0.0, width[other] / width[box])
    is_lower = (
        estimates.face_log_max[other, axis, 1 - side] < estimates.face_log_max[box, axis, side] - 1
    )
    is_unresolved = is_inside.all(1) & is_lower & (coarser.max(1) > 1.01)
    missed = flux[box, axis, side] * width[other, axis][:, None]
    np.add.at(
        missed_mass, (other[is_unresolved], coarser.argmax(1)[is_unresolved]), missed[is_unresolved]
    )
    return missed_mass
