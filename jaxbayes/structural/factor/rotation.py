"""Rotation of factor loadings to a simple structure. Everything works on batches of matrices."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxbayes.errors import InputError, format_suggestion

MAX_ITERATIONS = 2000
RANDOM_START_COUNT = 7


class Rotation(NamedTuple):
    """A criterion Q(Λ) to minimize, which returns its value and gradient."""

    criterion: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
    is_oblique: bool
    is_normalized: bool
    """Whether rows have unit length while they are rotated, as Kaiser proposed."""

    def compute_row_weights(self, loadings: np.ndarray) -> np.ndarray:
        """The divisor of each row of unrotated loadings."""
        lengths = np.linalg.norm(loadings, axis=-1, keepdims=True)
        return np.maximum(lengths, 1e-8) if self.is_normalized else np.ones_like(lengths)

    def rotate_loadings(self, loadings: np.ndarray, axes: np.ndarray) -> np.ndarray:
        """The loadings A T⁻ᵀ on new axes T, whose correlations are Tᵀ T."""
        return loadings @ (np.linalg.inv(axes).mT if self.is_oblique else axes)


def _evaluate_varimax(loadings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    squares = loadings**2
    centered = squares - squares.sum(-2, keepdims=True) / squares.shape[-2]
    return -(centered**2).sum((-2, -1)) / 4, -loadings * centered


def _evaluate_quartimin(loadings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    squares = loadings**2
    others = squares @ (1 - np.eye(loadings.shape[-1]))
    return (squares * others).sum((-2, -1)) / 4, loadings * others


ROTATIONS = {
    "varimax": Rotation(_evaluate_varimax, is_oblique=False, is_normalized=True),
    "oblimin": Rotation(_evaluate_quartimin, is_oblique=True, is_normalized=False),
}


def get_rotation(name: str | None) -> Rotation | None:
    if name is not None and name not in ROTATIONS:
        raise InputError(
            f"rotation must be None or a name, not {name!r}. {format_suggestion(name, ROTATIONS)}"
        )
    return None if name is None else ROTATIONS[name]


def find_best_axes(rotation: Rotation, loadings: np.ndarray) -> np.ndarray:
    """The best rotation of one matrix from several starts, since criteria have local minima."""
    starts = _generate_initial_axes(loadings.shape[-1])
    copies = np.broadcast_to(loadings, (len(starts), *loadings.shape))
    axes, values = minimize_criterion(rotation, copies, starts, 1e-3)
    return minimize_criterion(rotation, loadings[None], axes[[values.argmin()]], 1e-10)[0][0]


@functools.cache
def _generate_initial_axes(size: int) -> np.ndarray:
    others = np.random.default_rng(0).normal(size=(RANDOM_START_COUNT, size, size))
    return np.concatenate([np.eye(size)[None], compute_polar_factor(others)])


def minimize_criterion(
    rotation: Rotation, loadings: np.ndarray, axes: np.ndarray, tolerance: float
) -> tuple[np.ndarray, np.ndarray]:
    """The nearest minimum and its value, by gradient projection (Jennrich 2001, 2002).

    Step lengths are those of Barzilai and Borwein, cut whenever the criterion rises.
    """
    loadings, axes = loadings / rotation.compute_row_weights(loadings), axes.copy()
    value, gradient = _compute_projected_gradient(rotation, loadings, axes)
    step = np.full(len(axes), 1 / loadings.shape[-2])
    for _ in range(MAX_ITERATIONS):
        k = np.flatnonzero(_compute_inner_products(gradient, gradient) > tolerance**2)
        if not len(k):
            break
        trial = axes[k] - step[k, None, None] * gradient[k]
        if rotation.is_oblique:
            trial /= np.linalg.norm(trial, axis=-2, keepdims=True)
        else:
            trial = compute_polar_factor(trial)
        new_value, new_gradient = _compute_projected_gradient(rotation, loadings[k], trial)
        change, gradient_change = trial - axes[k], new_gradient - gradient[k]
        is_better = new_value <= value[k] + 1e-14 * np.abs(value[k])
        curvature = _compute_inner_products(change, gradient_change)
        length = np.divide(
            curvature,
            _compute_inner_products(gradient_change, gradient_change),
            out=2 * step[k],
            where=curvature > 0,
        )
        step[k] = np.where(is_better, length, step[k] / 4)
        k = k[is_better]
        axes[k], value[k], gradient[k] = (
            trial[is_better],
            new_value[is_better],
            new_gradient[is_better],
        )
    return axes, value


def compute_polar_factor(matrices: np.ndarray) -> np.ndarray:
    """U Vᵀ of the singular value decomposition: for Aᵀ B, the Procrustes rotation of A to B."""
    left, _, right = np.linalg.svd(matrices)
    return left @ right


def triangulate_loadings(loadings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A rotation to a lower triangle with a positive diagonal, and the order of its rows."""
    from scipy.linalg import qr

    _, triangle, order = qr(loadings.T, pivoting=True)
    return triangle.T * np.where(triangle.diagonal() < 0, -1, 1), order


def compute_principal_axes(loadings: np.ndarray, uniquenesses: np.ndarray) -> np.ndarray:
    """The axes on which Λᵀ Ψ⁻¹ Λ is diagonal and decreasing: the unrotated solution."""
    weighted = loadings / np.sqrt(np.maximum(uniquenesses, 1e-12))[..., None]
    return np.linalg.svd(weighted, full_matrices=False)[2].mT


def _compute_projected_gradient(
    rotation: Rotation, loadings: np.ndarray, axes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The criterion, and its gradient in the directions that keep the axes valid."""
    if rotation.is_oblique:
        inverse = np.linalg.inv(axes)
        rotated = loadings @ inverse.mT
        value, gradient = rotation.criterion(rotated)
        gradient = -(rotated.mT @ gradient @ inverse).mT
        return value, gradient - axes * (axes * gradient).sum(-2, keepdims=True)
    rotated = loadings @ axes
    value, gradient = rotation.criterion(rotated)
    moment = rotated.mT @ gradient
    return value, axes @ (moment - moment.mT) / 2


def _compute_inner_products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.vecdot(first.reshape(len(first), -1), second.reshape(len(second), -1))
