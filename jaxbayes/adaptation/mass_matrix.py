"""Mass matrix adaptation from draws and gradients, with measures of non-normality."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxbayes.adaptation import fisher
from jaxbayes.adaptation.control_flow import cond, select
from jaxbayes.arrays import Numbers, get_namespace
from jaxbayes.kernels.metrics import Metric
from jaxbayes.pytree import Pytree, static

DENSE_ROWS_PER_DIMENSION = 3
"""Cross-validation halves the rows, and each half needs more than d of them to have full rank."""
PROBE_STEP_SIZE = 0.1
"""The length of a finite difference, in posterior standard deviations for each coordinate."""
CROSS_VALIDATION_ROWS_PER_DIMENSION = 20
"""With more rows, noise stretches a direction by under (1 + √(1/20))^½ ≈ 1.1."""
MAX_NORMAL_SD = 1.025
"""A posterior is nearly normal if no whitened standard deviation exceeds this: a residual gradient
of a third of the normal's."""
INITIAL_WHITENED_SD = 2.0
"""Before any update the posterior is assumed to be far from normal."""
MAX_WHITENED_VARIANCE = 1e4
"""Replaces an infinite or NaN estimate."""
MAX_PAIRED_ROWS = 256
"""Bounds the quadratic cost of `typical_whitened_sd`."""


class MassMatrixState(NamedTuple):
    """The state of a `MassMatrixAdapter`: the normal distribution that fits the posterior best.

    Attributes:
        metric: L, where L Lᵀ is the inverse mass matrix. Kernels take it as `metric=`.
        center: The mean of that normal.
        scale: The diagonal part of L.
        directions: Orthonormal rows along which L is stretched beyond its diagonal part.
        stretch: The factor along each of `directions`.
        fisher_divergence: Each coordinate's share of the Fisher divergence from that normal.
        max_whitened_sd: The largest whitened standard deviation, which is 1 for a normal posterior.
        typical_whitened_sd: The same for a typical direction, which need not be a coordinate.
    """

    metric: Metric
    center: Numbers
    scale: Numbers
    directions: Numbers
    stretch: Numbers
    fisher_divergence: Numbers
    max_whitened_sd: Numbers
    typical_whitened_sd: Numbers

    @property
    def is_nearly_normal(self) -> Numbers:
        """Whether the normal fits the draws of the last window."""
        return self.max_whitened_sd < MAX_NORMAL_SD


class MassMatrixAdapter(Pytree):
    """Fits the mass matrix by minimizing the Fisher divergence to a standard normal.

    Each chain is centered on its own mean, so chains in different modes give the local shape.

    Attributes:
        rank: The rank of the correction to a diagonal matrix: 0 for diagonal, `None` for dense.
    """

    rank: int | None = static(default=None)

    def init_state(self, dimension: int) -> MassMatrixState:
        """Return the state with the identity matrix."""
        rank, scale = (
            min(dimension if self.rank is None else self.rank, dimension),
            np.ones(dimension),
        )
        return MassMatrixState(
            metric=fisher.build_diagonal_metric(scale, rank),
            center=np.zeros(dimension),
            scale=scale,
            directions=np.eye(rank, dimension),
            stretch=np.ones(rank),
            fisher_divergence=np.full(dimension, np.inf),
            max_whitened_sd=np.float64(INITIAL_WHITENED_SD),
            typical_whitened_sd=np.float64(1),
        )

    def update_state(
        self,
        state: MassMatrixState,
        positions: Numbers,
        gradients: Numbers,
        compute_gradients: Callable[[Numbers], Numbers] | None = None,
    ) -> MassMatrixState:
        """Fit the mass matrix to one window.

        Args:
            state: The previous state, whose scale is kept for a coordinate that never moved.
            positions: The draws, of shape (chain, draw, d).
            gradients: The gradients of the log density at `positions`.
            compute_gradients: Maps rows of positions to their gradients. If given, finite
                differences supplement a window that is too short for a dense matrix.
        """
        xp, rank = get_namespace(state.scale, positions), len(state.stretch)
        chain_count, draw_count, dimension = positions.shape
        x, g = (
            rows.swapaxes(0, 1).reshape(-1, dimension)
            for rows in fisher.compute_deviations(positions, gradients)
        )
        scale, rows = fisher.estimate_diagonal_scale(x, g, state.scale), [x, g]
        if compute_gradients and (probe_count := count_curvature_probes(state, len(x))):
            metric = fisher.build_metric(scale, state.directions, state.stretch)
            probes = _probe_curvature(metric, positions, gradients, compute_gradients, probe_count)
            # Each half of the rows gets half of the probes, for cross-validation.
            rows = [xp.vstack([p[::2], r, p[1::2]]) for r, p in zip(rows, probes, strict=True)]
        cross_validate = len(x) < CROSS_VALIDATION_ROWS_PER_DIMENSION * dimension
        directions, stretch = _update_factor(
            state, rows[0] / scale, rows[1] * scale, cross_validate
        )
        metric = fisher.build_metric(scale, directions, stretch)
        center = positions.mean((0, 1)) + metric.colour(metric.pull(gradients.mean((0, 1))))

        # In-sample residuals are too small by the degrees of freedom that the fit has used.
        residual_count = chain_count * (draw_count - 1) * (1 - (rank + 1) / len(rows[0]))
        z = metric.whiten(x)
        residuals = z + metric.pull(g)
        divergence, along_directions = (
            xp.einsum("nd,nd->d", r, r) / max(residual_count, 1e-9)
            for r in (residuals, residuals @ directions.T)
        )
        # Var z · Var g ≥ 1, and the fit makes the two equal, so the divergence is 2 Var z − 2.
        max_divergence = xp.concatenate([divergence, along_directions]).max()
        max_sd = xp.sqrt(1 + xp.fmin(max_divergence, MAX_WHITENED_VARIANCE) / 2)
        typical_sd = _estimate_typical_sd(z.reshape(draw_count, chain_count, dimension))
        return MassMatrixState(
            metric, center, scale, directions, stretch, divergence, max_sd, typical_sd
        )


def count_curvature_probes(state: MassMatrixState, row_count: int) -> int:
    """Return the number of gradients that an update from `row_count` draws evaluates."""
    rank, dimension = state.directions.shape
    return max(DENSE_ROWS_PER_DIMENSION * dimension - row_count, 0) if rank == dimension else 0


def _probe_curvature(
    metric: Metric,
    positions: Numbers,
    gradients: Numbers,
    compute_gradients: Callable[[Numbers], Numbers],
    probe_count: int,
) -> tuple[Numbers, Numbers]:
    """Return rows of steps and of gradient differences, at one gradient evaluation for each.

    A chain without a good mass matrix needs many gradients to explore one new direction. The steps
    need only be in general position, so they do not depend on the seed.
    """
    xp, dimension = get_namespace(positions), positions.shape[-1]
    x, g = positions.reshape(-1, dimension), gradients.reshape(-1, dimension)
    indices = np.linspace(0, len(x) - 1, probe_count).astype(int)
    steps = metric.colour(
        np.random.default_rng(probe_count).standard_normal((probe_count, dimension))
    )
    changes = compute_gradients(x[indices] + PROBE_STEP_SIZE * steps) - g[indices]
    is_finite = xp.isfinite(changes).all(axis=1, keepdims=True)
    return xp.where(is_finite, steps, 0), xp.where(is_finite, changes / PROBE_STEP_SIZE, 0)


def _update_factor(
    state: MassMatrixState, x: Numbers, g: Numbers, cross_validate: bool
) -> tuple[Numbers, Numbers]:
    """Return new directions and stretches, or the previous ones if the rows are degenerate."""
    xp, previous, rank = get_namespace(x), (state.directions, state.stretch), len(state.stretch)
    if rank == 0:
        return previous

    def estimate_factor() -> tuple[Numbers, Numbers]:
        directions, stretch = fisher.estimate_low_rank_factor(x, g, rank, cross_validate)
        return select((stretch > 0).all(), (directions, stretch), previous)

    is_finite = xp.isfinite(xp.vdot(x, x) ** 2 + xp.vdot(g, g) ** 2)
    return cond(is_finite, estimate_factor, lambda: previous)


def _estimate_typical_sd(z: Numbers) -> Numbers:
    """Return √(tr C² / tr C) for the covariance C of `z`, whose shape is (draw, chain, d).

    For independent draws, as from different chains, E (z · z')² = tr C².
    """
    xp = get_namespace(z)
    if z.shape[1] == 1:  # The two halves of a single chain serve as two chains.
        z = z[: len(z) // 2 * 2].reshape(2, len(z) // 2, -1).swapaxes(0, 1)
        z = z - z.mean(axis=0)
    subset = z[:: len(z) * z.shape[1] // MAX_PAIRED_ROWS + 1]
    even, odd = (subset[:, parity::2].reshape(-1, z.shape[2]) for parity in (0, 1))
    variance = ((even @ odd.T) ** 2).mean() * len(even) / xp.vdot(even, even)
    return xp.sqrt(xp.fmin(xp.fmax(variance, 1.0), MAX_WHITENED_VARIANCE))
