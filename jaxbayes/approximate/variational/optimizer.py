"""Maximization of the ELBO by sample average approximation (Burroni, Domke and Sheldon 2024).

Each round fixes the noise and runs L-BFGS. The optimum for n draws falls short of the best ELBO by
about C / n. So the gain of a round on new noise, from the optimum for n draws to that for m, is
about C / n + C / m. That gives C, and hence the stopping rule and the size of the next round.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxbayes.adaptation.centering import CenteringAdapter, CenteringState
from jaxbayes.approximate.variational.angles import MAX_ANGLE_SD, get_angle_indices
from jaxbayes.approximate.variational.families import DenseNormal, FactorNormal, Normal
from jaxbayes.approximate.variational.lbfgs import get_history_size, iterate_lbfgs
from jaxbayes.approximate.variational.objective import BatchedDensity, SampleAverage
from jaxbayes.arrays import get_max_float
from jaxbayes.errors import Error, NotIdentifiedError
from jaxbayes.memory import UNCHECKED_BYTES, get_available_bytes, require_memory
from jaxbayes.optimize import get_free_labels

MAX_DRAW_COUNT = 2**15
NOISE_COPY_COUNT = 6
"""The peak memory of a round, in units of its noise: a QR factorization and two concatenations."""
STEP_COPY_COUNT = 16
"""The arrays of a step's size that are live beside the history of L-BFGS."""
MIN_GROWTH, MAX_GROWTH, GROWTH_MARGIN = 2, 8, 1.5
"""The ratio of the draw counts of two rounds. The margin makes a further round unlikely."""
MAX_RESTARTS, MAX_ITERATIONS = 200, 200
MAX_LOG_SCALE_STEP = 3.0
"""After a larger step the local coordinates are no longer whitened, so L-BFGS restarts."""
INITIAL_WINDOW = 5
"""From a distant start, the gains of this many iterations together must be within the tolerance."""
DIAGONAL_TOLERANCE_RATIO, ROUND_TOLERANCE_RATIO = 1e-4, 0.05
"""The tolerances of L-BFGS, relative to that of the ELBO. A diagonal covariance does not
precondition correlations, so its gains are small until L-BFGS has found the direction of a ridge.
"""
MAX_SCALE_EXPONENT = 0.45
"""A standard deviation above this power of the largest float has diverged."""
CORRECTION_POWERS = (1.0, 0.5, 0.25)
SHRINK_FACTOR, MAX_SHRINK_COUNT = 0.5, 40
MAX_CENTERED_VARIANCE = 1 / 3
"""An effect with conditional variance v, in units of its prior's, adds 2 to the precision of its
log scale if it is centered, and (1 − v) / v if it is not. The smaller one couples them less."""


class Solution(NamedTuple):
    """An approximation, and its estimated shortfall from the best ELBO of its family."""

    normal: Normal
    shortfall: float


class _Point(NamedTuple):
    normal: Normal
    value: float
    gradient: np.ndarray


class _Optimum(NamedTuple):
    normal: Normal
    value: float
    gain: float
    """The increase from the start. It is infinite if the objective was not finite there."""
    is_converged: bool


@dataclass(frozen=True, eq=False)
class Optimizer:
    """The settings of one fit. `tolerance` is in nats of the ELBO."""

    density: BatchedDensity
    rng: np.random.Generator
    tolerance: float
    max_gradients: int

    def run(self, start: FactorNormal, rank: int) -> Solution:
        """Fit a diagonal covariance, then one of rank `rank`, which is dense if that is full."""
        objective = self._draw_objective(start, 0)
        ratio = ROUND_TOLERANCE_RATIO if rank else DIAGONAL_TOLERANCE_RATIO
        optimum = self._fit_diagonal(objective, start, ratio)
        if rank and isinstance(optimum.normal, FactorNormal):
            normal = self._add_correlations(optimum.normal, rank)
            objective = self._draw_objective(normal, 0)
            optimum = self._maximize(objective, normal, ROUND_TOLERANCE_RATIO, is_distant=True)
        shortfall, max_count = math.inf, _get_max_draw_count(objective.noise.shape[1])
        growth = float(MIN_GROWTH)
        while (
            shortfall > self.tolerance
            and (count := len(objective.noise)) * MIN_GROWTH <= max_count
            and not self._is_exhausted
        ):
            objective = self._draw_objective(optimum.normal, min(count * growth, max_count))
            optimum = self._maximize(objective, optimum.normal, ROUND_TOLERANCE_RATIO)
            shortfall = optimum.gain / (1 + len(objective.noise) / count)
            shortfall = shortfall if optimum.is_converged else math.inf
            growth = min(max(GROWTH_MARGIN * shortfall / self.tolerance, MIN_GROWTH), MAX_GROWTH)
            if count < optimum.normal.exact_draw_count <= len(objective.noise):
                growth = MIN_GROWTH  # Newly matched covariances reduce the shortfall beyond C / m.
        return Solution(optimum.normal, shortfall)

    @property
    def _is_exhausted(self) -> bool:
        return self.density.gradient_count >= self.max_gradients

    def _draw_objective(self, normal: Normal, min_count: float) -> SampleAverage:
        size = self.density.block_size
        count = size * math.ceil(max(min_count, normal.min_draw_count, 1) / size)
        return SampleAverage(self.density, normal.draw_noise(self.rng, count))

    def _fit_diagonal(
        self, objective: SampleAverage, start: FactorNormal, ratio: float
    ) -> _Optimum:
        """Fit the model as written, and with the centering that its variances imply."""
        maximize = partial(self._maximize, objective, ratio=ratio, is_distant=True)
        optimum, density = maximize(start), self.density
        if not len(indices := density.reparameterized.centered_indices):
            return optimum
        mean, scale = optimum.normal.mean.copy(), optimum.normal.marginal_sd
        (loc, log_scale), old = density.compute_location_scale(mean), density.centering
        new = 1.0 * ((scale[indices] * np.exp(-old * log_scale)) ** 2 < MAX_CENTERED_VARIANCE)
        if (new == old).all():
            return optimum
        mean[indices] = CenteringAdapter().remap_positions(
            CenteringState(old), CenteringState(new), mean[indices], loc, log_scale
        )
        scale[indices] *= np.exp((new - old) * log_scale)
        density.set_centering(new)
        if (other := maximize(FactorNormal.from_scale(mean, scale))).value > optimum.value:
            return other
        density.set_centering(old)
        return optimum

    def _add_correlations(self, diagonal: FactorNormal, rank: int) -> Normal:
        dimension = len(diagonal.mean)
        if rank >= dimension:
            return DenseNormal(diagonal.mean, np.diag(diagonal.scale))
        # Zero factors are a stationary point, so start from random ones of unit whitened length.
        factors = self.rng.standard_normal((rank, dimension)) / math.sqrt(dimension)
        return replace(diagonal, factors=factors * diagonal.scale)

    def _maximize(
        self, objective: SampleAverage, normal: Normal, ratio: float, is_distant: bool = False
    ) -> _Optimum:
        """Run L-BFGS until the remaining gain is within `ratio` times the tolerance."""
        tolerance = ratio * self.tolerance
        # Only the local coordinates of a dense covariance make the predicted gain reliable.
        window = INITIAL_WINDOW if is_distant and isinstance(normal, FactorNormal) else 0
        value, gradient = objective.evaluate(normal)
        initial_value = value
        for _ in range(MAX_SHRINK_COUNT):
            if value > -math.inf or self._is_exhausted:
                break
            value, gradient = objective.evaluate(normal := normal.rescale(SHRINK_FACTOR))
        is_converged = False
        for _ in range(MAX_RESTARTS):
            if is_converged or value == -math.inf or self._is_exhausted:
                break
            point = _Point(normal, value, gradient)
            normal, value, gradient = self._correct_scale(objective, point, is_distant)
            values, is_converged = [], True  # A failed line search is at the limit of precision.
            evaluate = partial(objective.evaluate, normal)
            for iterate in iterate_lbfgs(evaluate, value, gradient, MAX_ITERATIONS):
                values.append(value := iterate.value)
                recent_gain = value - values[-1 - window] if len(values) > window else math.inf
                if recent_gain + iterate.predicted_gain < tolerance:
                    break
                is_far = abs(iterate.point[1:]).max() > MAX_LOG_SCALE_STEP
                if is_far or len(values) > MAX_ITERATIONS or self._is_exhausted:
                    is_converged = False
                    break
            normal = normal.apply_step(iterate.point)
            self._validate_scale(normal)
            if not is_converged:
                value, gradient = objective.evaluate(normal)
        return _Optimum(normal, value, value - initial_value, is_converged)

    def _validate_scale(self, normal: Normal) -> None:
        sd, target = normal.marginal_sd, self.density.target
        angles = get_angle_indices(target)
        for index in angles[sd[angles] > MAX_ANGLE_SD]:
            raise Error(
                f"The angle {get_free_labels(target)[index]} is too diffuse for a normal "
                f"approximation: its sd exceeds {MAX_ANGLE_SD:.2f}. Use jb.sample."
            )
        if sd.max() > get_max_float() ** MAX_SCALE_EXPONENT:
            label = get_free_labels(target)[sd.argmax()]
            raise NotIdentifiedError(
                f"The variance of {label} grows without bound, so the posterior is improper. Give "
                f"it a proper prior, or remove it from the model."
            )

    def _correct_scale(self, objective: SampleAverage, point: _Point, is_distant: bool) -> _Point:
        """Take a large step in the covariance, for which L-BFGS is slow, if that is better."""
        normal, noise = point.normal, objective.noise
        propose: Callable[[float], Normal]
        if isinstance(normal, FactorNormal) and len(normal.factors):
            propose = partial(normal.restore_scales, point.gradient)
        elif is_distant:
            gradients = self.density.compute_gradients(normal.transform_noise(noise))[1]
            propose = partial(normal.match_curvature, noise, gradients)
        else:
            return point
        for power in CORRECTION_POWERS:
            if (trial := propose(power)) is normal:
                break
            if (corrected := _Point(trial, *objective.evaluate(trial))).value > point.value:
                return corrected
        return point


def require_fit_memory(dimension: int, rank: int) -> None:
    """Raise unless the optimizer's state and the noise of the first two rounds fit in memory."""
    size = (2 + rank) * dimension
    copy_count = 2 * get_history_size(size) + STEP_COPY_COUNT + 2 * MIN_GROWTH * NOISE_COPY_COUNT
    require_memory(
        8 * size * copy_count,
        f"a covariance of rank {rank:,} in {dimension:,} dimensions",
        'Use covariance="low-rank" with a smaller rank=, or covariance="diagonal".',
    )


def _get_max_draw_count(column_count: int) -> int:
    row_bytes = 8 * NOISE_COPY_COUNT * column_count
    if MAX_DRAW_COUNT * row_bytes < UNCHECKED_BYTES:
        return MAX_DRAW_COUNT
    return min(MAX_DRAW_COUNT, get_available_bytes() // row_bytes)
