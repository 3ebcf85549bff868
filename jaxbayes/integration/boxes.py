"""One pass of a product rule over boxes: their integrals, and their error estimates.

The domain is made of *pieces*, one for each value of the discrete parameters. A piece has its own
map, u = center + axes · SINH_SCALE · sinh(t), which is linear near the mode and logarithmic in the
tails, so that a box of modest size in t reaches far out. Boxes are rectangles in t.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre

SINH_SCALE = 3.0
# The nodes along each axis, by dimension: about what a normal density needs, in one box for each
# orthant, to meet the default tolerance.
NODE_COUNTS = (1, 41, 31, 23, 15)
MAX_POINT_COUNT = 2**18


class IntegrandValues(NamedTuple):
    """An integrand f at some points, and the functions g whose integrals ∫ g f are requested."""

    log_density: np.ndarray
    features: np.ndarray
    """One row for each function."""
    is_near_limit: np.ndarray
    """Whether a point is near the end of the range that floating-point numbers can reach."""


type Integrand = Callable[[np.ndarray, np.ndarray], IntegrandValues]
"""Takes the piece of each point, and the points as rows."""


class AffineMaps(NamedTuple):
    """A center and a matrix whose columns are the axes, for each piece."""

    center: np.ndarray
    axes: np.ndarray


class Boxes(NamedTuple):
    """The piece of each box, and its corners."""

    piece: np.ndarray
    low: np.ndarray
    high: np.ndarray


class BoxEstimates(NamedTuple):
    """What the rule finds in each box, in units of exp(`log_max`).

    A last axis of features has f itself first, and then each g f.
    """

    log_max: np.ndarray
    integral: np.ndarray
    size: np.ndarray
    """The integral of the absolute value."""
    near_limit: np.ndarray
    """The part of `size` that lies near the floating-point limits."""
    error: np.ndarray
    """The error due to each axis: (box, axis, feature)."""
    face: np.ndarray
    """The absolute integral over each face: (box, axis, side, feature)."""
    face_log_max: np.ndarray
    """The greatest log density on each face: (box, axis, side)."""
    face_argmax: np.ndarray
    """Where that is: (box, axis, side, coordinate)."""


def take_rows[T: tuple](rows: T, index: np.ndarray | slice) -> T:
    """Some rows of each array in a named tuple."""
    return type(rows)(*(column[index] for column in rows))


def concatenate_rows[T: tuple](*parts: T) -> T:
    """Concatenate named tuples of arrays along their first axis."""
    if len(parts) == 1:
        return parts[0]
    return type(parts[0])(*map(np.concatenate, zip(*parts, strict=True)))


class ProductRule(NamedTuple):
    """The Gauss-Lobatto product rule on the unit cube.

    It has nodes on the faces, so that a jump cannot hide between two boxes.
    """

    nodes: np.ndarray
    """Along one axis."""
    weights: np.ndarray
    """Of each point of the grid."""
    node_indices: np.ndarray
    """The node of each point along each axis."""
    null_rules: np.ndarray
    """They give the last three coefficients of the Legendre series along an axis."""
    faces: np.ndarray
    """The points on each face: (axis, side, point)."""


@functools.cache
def build_product_rule(dimension: int) -> ProductRule:
    """The rule for a dimension. In none, it is the value at the one point."""
    n = max(NODE_COUNTS[dimension], 3)
    x = np.concatenate([[-1.0], legendre.Legendre.basis(n - 1).deriv().roots().real, [1.0]])
    coefficients = np.linalg.inv(legendre.legvander(x, n - 1))
    weights = coefficients[0]
    null_rules = (coefficients / np.sqrt(2 * np.arange(n) + 1)[:, None] / weights)[-3:]
    index = np.indices((n,) * dimension).reshape(dimension, n**dimension).T
    faces = [np.flatnonzero(column == end) for column in index.T for end in (0, n - 1)]
    faces_shape = (dimension, 2, n ** max(dimension - 1, 0))
    on_faces = np.array(faces, int).reshape(faces_shape)
    return ProductRule((x + 1) / 2, weights[index].prod(1), index, null_rules, on_faces)


def build_grid(maps: AffineMaps, boxes: Boxes) -> tuple[np.ndarray, np.ndarray]:
    """The points of the rule in each box, and the log of the Jacobian |du/dt| at each."""
    count, dimension = boxes.low.shape
    rule = build_product_rule(dimension)
    center, axes = take_rows(maps, boxes.piece)
    t = boxes.low[..., None] + (boxes.high - boxes.low)[..., None] * rule.nodes
    z, log_slope = SINH_SCALE * np.sinh(t), np.log(SINH_SCALE * np.cosh(t))
    points, log_jacobian = center[..., None], np.linalg.slogdet(axes)[1][:, None]
    for k in range(dimension):
        step = axes[:, :, k, None] * z[:, None, k]
        points = (points[..., None] + step[:, :, None]).reshape(count, dimension, -1)
        log_jacobian = (log_jacobian[..., None] + log_slope[:, None, k]).reshape(count, -1)
    return points.transpose(0, 2, 1).reshape(log_jacobian.size, dimension), log_jacobian


def apply_rule(integrand: Integrand, maps: AffineMaps, boxes: Boxes) -> BoxEstimates:
    """Apply the rule to each box."""
    rule = build_product_rule(boxes.low.shape[1])
    step = max(MAX_POINT_COUNT // len(rule.weights), 1)
    batches = (take_rows(boxes, slice(k, k + step)) for k in range(0, len(boxes.piece), step))
    return concatenate_rows(*(_apply_rule(integrand, maps, batch, rule) for batch in batches))


def _apply_rule(
    integrand: Integrand, maps: AffineMaps, boxes: Boxes, rule: ProductRule
) -> BoxEstimates:
    points, log_jacobian = build_grid(maps, boxes)
    (count, dimension), shape, n = boxes.low.shape, log_jacobian.shape, len(rule.nodes)
    values = integrand(np.repeat(boxes.piece, shape[1]), points)
    log_f = values.log_density.reshape(shape) + log_jacobian
    log_max = np.maximum(log_f.max(1), -np.finfo(float).max)
    width = boxes.high - boxes.low

    terms = np.empty((1 + len(values.features), *shape))
    terms[0] = mass = np.exp(log_f - log_max[:, None]) * rule.weights * width.prod(1)[:, None]
    terms[1:] = np.where(mass > 0, values.features.reshape(terms[1:].shape) * mass, 0.0)
    sizes = np.abs(terms)

    error = np.empty((count, dimension, len(terms)))
    for k in range(dimension):
        profile = np.einsum("fbink->fbn", terms.reshape(len(terms), count, n**k, n, -1))
        # The factor 3 covers the true error wherever in a box a jump or a kink lies.
        error[:, k] = 3 * np.hypot.reduce(profile @ rule.null_rules.T, axis=-1).T

    endpoint_weight = width / (n * (n - 1))
    face = np.moveaxis(sizes[..., rule.faces].sum(-1), 0, -1) / endpoint_weight[..., None, None]
    on_faces = log_f[:, rule.faces]
    best = rule.faces[np.arange(dimension)[:, None], [0, 1], on_faces.argmax(-1)]
    argmax = boxes.low[:, None, None] + width[:, None, None] * rule.nodes[rule.node_indices[best]]
    near_limit = np.einsum("fbn,bn->bf", sizes, values.is_near_limit.reshape(shape))
    integral, size = terms.sum(-1).T, sizes.sum(-1).T
    return BoxEstimates(log_max, integral, size, near_limit, error, face, on_faces.max(-1), argmax)
