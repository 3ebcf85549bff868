"""Normal distributions as affine maps of standard normal noise, in NumPy.

The optimizer moves in local coordinates, in which the Fisher information of a base distribution is
about the identity. A gradient step there is a natural gradient step, whatever the units of the
parameters. A step is a matrix: its first row moves the mean, and the others the covariance.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

LOG_SCALE_STEP = math.sqrt(0.5)
"""The Fisher information of a log standard deviation is 2."""
MAX_CURVATURE_RATIO = 1e6
"""Bounds one correction of a variance, since a locally linear log density has no curvature."""
MIN_DIAGONAL_FRACTION = 0.25
"""A coordinate that owes less of its conditional variance to the diagonal may have collapsed."""
CURVATURE_RANGE = 0.1, 100.0
"""At the optimum the whitened gradient has a standard deviation of at least 1. It is larger with
correlations, so only a coordinate outside this range is certainly on the wrong scale."""


@dataclass(frozen=True, eq=False)
class FactorNormal:
    """The covariance is diag(scale²) + factorsᵀ factors, so diagonal if `factors` has no rows."""

    mean: np.ndarray
    scale: np.ndarray
    factors: np.ndarray

    @staticmethod
    def from_scale(mean: np.ndarray, scale: np.ndarray) -> "FactorNormal":
        return FactorNormal(mean, scale, np.zeros((0, len(mean))))

    @property
    def step_shape(self) -> tuple[int, int]:
        return 2 + len(self.factors), len(self.mean)

    @property
    def log_determinant(self) -> float:
        """Of a square root of the covariance."""
        return float(np.log(self.scale).sum() + np.log1p(self._spectrum[0]).sum() / 2)

    @property
    def marginal_sd(self) -> np.ndarray:
        return np.sqrt(self.scale**2 + np.sum(self.factors**2, 0))

    @property
    def min_draw_count(self) -> int:
        """The fewest draws whose noise for the factors can have an identity covariance."""
        return 2 * len(self.factors)

    @property
    def exact_draw_count(self) -> int:
        """The fewest draws that give the exact ELBO of a normal target."""
        return (4 if len(self.factors) else 2) * len(self.mean)

    def draw_noise(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Rows of noise for the coordinates and then the factors. `count` is a multiple of 4."""
        dimension, rank = len(self.mean), len(self.factors)
        if not rank:
            return draw_matched_noise(rng, count, dimension)
        # Each z occurs with both ε and −ε, so its noise cancels from the gradient of the factors.
        z = np.tile(draw_matched_noise(rng, count // 2, dimension), (2, 1))
        return np.concatenate([z, draw_matched_noise(rng, count, rank)], 1)

    def transform_noise(self, noise: np.ndarray) -> np.ndarray:
        dimension = len(self.mean)
        positions = noise[:, :dimension] * self.scale
        if len(self.factors):
            positions += noise[:, dimension:] @ self.factors
        positions += self.mean
        return positions

    def apply_root(self, z: np.ndarray) -> np.ndarray:
        """Multiply each row by a square root of the covariance."""
        return self._stretch(z) * self.scale

    def apply_step(self, step: np.ndarray) -> "FactorNormal":
        changes = self.apply_root(np.delete(step, 1, 0))
        scale = self.scale * np.exp(self._log_scale_step * step[1])
        return FactorNormal(self.mean + changes[0], scale, self.factors + changes[1:])

    def sum_gradients(self, noise: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        """The chain rule through `transform_noise`, summed over the draws."""
        z, epsilon = np.split(noise, [len(self.mean)], 1)
        return np.vstack(
            [gradients.sum(0), np.einsum("nd,nd->d", z, gradients), epsilon.T @ gradients]
        )

    def compute_step_gradient(self, moved: "Normal", means: np.ndarray) -> np.ndarray:
        """The gradient of the ELBO in the step to `moved`, from the mean of `sum_gradients`."""
        assert isinstance(moved, FactorNormal)
        eigenvalues, rotated, vectors = moved._spectrum
        log_scale = means[1] * moved.scale + moved._diagonal_fraction
        means[2:] += vectors / (1 + eigenvalues) @ rotated / moved.scale
        gradient = self._stretch(means * self.scale)
        gradient[1] = self._log_scale_step * log_scale
        return gradient

    def match_curvature(
        self, noise: np.ndarray, gradients: np.ndarray, power: float
    ) -> "FactorNormal":
        """Rescale the coordinates whose gradients show a very different curvature."""
        curvature, (low, high) = (gradients * self.scale).std(0), CURVATURE_RANGE
        curvature = np.where((curvature < low) | (curvature > high), curvature, 1)
        if (curvature == 1).all():
            return self
        return replace(self, scale=self.scale * _clip_curvature(curvature) ** (-power / 2))

    def restore_scales(self, gradient: np.ndarray, power: float) -> "FactorNormal":
        """Raise the scales that have collapsed although their gradient is positive.

        The factors can absorb a coordinate's whole variance (a Heywood case). The gradient in its
        log scale then vanishes, so L-BFGS would not reverse that.
        """
        fraction = self._diagonal_fraction
        if not (is_collapsed := (fraction < MIN_DIAGONAL_FRACTION) & (gradient[1] > 0)).any():
            return self
        ratio = 1 + power * MIN_DIAGONAL_FRACTION / fraction.clip(min=1 / MAX_CURVATURE_RATIO**2)
        return replace(self, scale=self.scale * np.where(is_collapsed, np.sqrt(ratio), 1))

    def rescale(self, factor: float) -> "FactorNormal":
        return FactorNormal(self.mean, factor * self.scale, factor * self.factors)

    @cached_property
    def _spectrum(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For V = factors / scale and V Vᵀ = Q Λ Qᵀ: the diagonal of Λ, Qᵀ V, and Q."""
        whitened = self.factors / self.scale
        eigenvalues, vectors = np.linalg.eigh(np.nan_to_num(whitened @ whitened.T))
        return eigenvalues.clip(min=0), vectors.T @ whitened, vectors

    @cached_property
    def _diagonal_fraction(self) -> np.ndarray:
        """scale² over the variance of each coordinate given the others."""
        eigenvalues, rotated, _ = self._spectrum
        return 1 - 1 / (1 + eigenvalues) @ rotated**2

    @cached_property
    def _log_scale_step(self) -> np.ndarray:
        return LOG_SCALE_STEP / self._diagonal_fraction.clip(min=MIN_DIAGONAL_FRACTION)

    def _stretch(self, rows: np.ndarray) -> np.ndarray:
        """Multiply each row by the symmetric square root of I + Vᵀ V."""
        eigenvalues, rotated, _ = self._spectrum
        return rows + (rows @ rotated.T / (1 + np.sqrt(1 + eigenvalues))) @ rotated


@dataclass(frozen=True, eq=False)
class DenseNormal:
    """The covariance is rootᵀ root, for an upper triangular `root`. See `FactorNormal`."""

    mean: np.ndarray
    root: np.ndarray

    @property
    def step_shape(self) -> tuple[int, int]:
        return 1 + len(self.mean), len(self.mean)

    @property
    def log_determinant(self) -> float:
        return float(np.log(abs(self.root.diagonal())).sum())

    @property
    def marginal_sd(self) -> np.ndarray:
        return np.linalg.norm(self.root, axis=0)

    @property
    def min_draw_count(self) -> int:
        return 2 * len(self.mean)

    exact_draw_count = min_draw_count

    def draw_noise(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return draw_matched_noise(rng, count, len(self.mean))

    def transform_noise(self, noise: np.ndarray) -> np.ndarray:
        return self.mean + noise @ self.root

    def apply_root(self, z: np.ndarray) -> np.ndarray:
        return z @ self.root

    def apply_step(self, step: np.ndarray) -> "DenseNormal":
        factor = np.triu(step[1:])
        np.fill_diagonal(factor, np.exp(LOG_SCALE_STEP * factor.diagonal()))
        return DenseNormal(self.mean + step[0] @ self.root, factor @ self.root)

    def sum_gradients(self, noise: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        return np.vstack([gradients.sum(0), noise.T @ gradients])

    def compute_step_gradient(self, moved: "Normal", means: np.ndarray) -> np.ndarray:
        assert isinstance(moved, DenseNormal)
        gradient = np.triu(means @ self.root.T, -1)
        ratio = moved.root.diagonal() / self.root.diagonal()
        np.fill_diagonal(gradient[1:], LOG_SCALE_STEP * (gradient[1:].diagonal() * ratio + 1))
        return gradient

    def match_curvature(
        self, noise: np.ndarray, gradients: np.ndarray, power: float
    ) -> "DenseNormal":
        """Invert the mean Hessian, which Stein's lemma gives. It is exact for a normal target."""
        hessian = np.nan_to_num(noise.T @ gradients @ self.root.T / (2 * len(noise)))
        eigenvalues, vectors = np.linalg.eigh(hessian + hessian.T)
        factor = (vectors * _clip_curvature(abs(eigenvalues)) ** (-power / 2)).T
        return DenseNormal(self.mean, np.linalg.qr(factor, mode="r") @ self.root)

    def rescale(self, factor: float) -> "DenseNormal":
        return DenseNormal(self.mean, factor * self.root)


type Normal = FactorNormal | DenseNormal


def draw_matched_noise(rng: np.random.Generator, count: int, dimension: int) -> np.ndarray:
    """Antithetic normal draws whose sample variances are 1.

    With `count >= 2 * dimension` their sample covariance is the identity, so that the mean of any
    cubic polynomial over them is its exact expectation.
    """
    z = rng.standard_normal((count // 2, dimension))
    if len(z) >= dimension:
        vectors, factor = np.linalg.qr(z)
        z = vectors * np.copysign(math.sqrt(len(z)), factor.diagonal())
    else:
        z /= np.sqrt(np.mean(z**2, 0))
    return np.concatenate([z, -z])


def _clip_curvature(curvature: np.ndarray) -> np.ndarray:
    return curvature.clip(1 / MAX_CURVATURE_RATIO, MAX_CURVATURE_RATIO)
