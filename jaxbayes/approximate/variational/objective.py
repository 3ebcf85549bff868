"""The ELBO on a fixed set of noise draws, which makes it a deterministic objective."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np
from jax import Array

from jaxbayes._jaxpr.compilation import is_cpu_backend, jit_for_device
from jaxbayes.approximate.variational.families import Normal
from jaxbayes.arrays import get_real_dtype
from jaxbayes.model import LogDensity
from jaxbayes.model.centering import LocationScale
from jaxbayes.model.failures import attribute_errors
from jaxbayes.model.reparameterized_density import ReparameterizedArguments, ReparameterizedDensity
from jaxbayes.progress import Progress

SMALL_BLOCK_SIZE, LARGE_BLOCK_SIZE = 8, 32
MAX_LARGE_BLOCK_COST = 2e4
"""A small block of gradients that are cheaper than this takes less time than its dispatch."""
CHUNK_ELEMENTS = 2**16
"""The positions and gradients of a chunk of draws stay in a CPU's cache."""


class BatchedDensity:
    """The log density and its gradient at many positions. It is the one compiled use of the model.

    Attributes:
        centering: c of each hierarchical element, which sets the coordinates of the positions.
        block_size: The number of positions in one compiled call.
        gradient_count: The number of gradients that have been evaluated.
    """

    def __init__(self, target: LogDensity, progress: Progress) -> None:
        self.target, self.progress, self.gradient_count = target, progress, 0
        self.reparameterized, arguments = ReparameterizedDensity.from_target(target)
        self.centering = self.reparameterized.default_centering
        self._arguments = jax.device_put(arguments)
        is_cheap = self.reparameterized.cost < MAX_LARGE_BLOCK_COST or not is_cpu_backend()
        self.block_size = LARGE_BLOCK_SIZE if is_cheap else SMALL_BLOCK_SIZE
        self._compute_block = self._compile(_compute_block)

    def set_centering(self, centering: np.ndarray) -> None:
        self.centering = centering
        self._arguments = self._arguments._replace(centering=jax.device_put(centering))

    def compute_gradients(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The value and the gradient at each row. Their count is a multiple of `block_size`."""
        blocks = positions.astype(get_real_dtype(), copy=False)
        blocks = blocks.reshape(-1, self.block_size, positions.shape[1])
        with attribute_errors(self.target.program, self.target.arguments):
            results = [self._compute_block(block, self._arguments) for block in blocks]
            values, gradients = (np.concatenate(x, dtype=float) for x in zip(*results, strict=True))
        self.gradient_count += len(positions)
        self.progress.advance(len(positions))
        return values, gradients

    def compute_location_scale(self, position: np.ndarray) -> LocationScale:
        """The prior location and log scale of each hierarchical element."""
        compiled = self._compile(ReparameterizedDensity.compute_location_scale)
        return jax.device_get(compiled(position.astype(get_real_dtype()), self._arguments))

    def _compile[T](self, function: Callable[..., T]) -> Callable[..., T]:
        return self.target.program.get_or_build(
            (function, self.reparameterized),
            lambda: jit_for_device(partial(function, self.reparameterized)),
        )


@dataclass(frozen=True, eq=False)
class SampleAverage:
    """The ELBO, up to a constant, with the expectation replaced by the mean over `noise`."""

    density: BatchedDensity
    noise: np.ndarray

    def evaluate(self, base: Normal, step: np.ndarray | None = None) -> tuple[float, np.ndarray]:
        """The objective at `base.apply_step(step)`, and its gradient with respect to `step`.

        The objective is −inf if the log density or its gradient is not finite at any draw.
        """
        normal = base if step is None else base.apply_step(step)
        row_count, dimension = base.step_shape
        # A chunk has as many rows as a step, so that adding up the sums costs little.
        size = max(CHUNK_ELEMENTS // dimension, row_count)
        size += -size % self.density.block_size
        total, sums = 0.0, np.zeros(base.step_shape)
        for start in range(0, len(self.noise), size):
            noise = self.noise[start : start + size]
            values, gradients = self.density.compute_gradients(normal.transform_noise(noise))
            if not math.isfinite(total := total + values.sum()):
                return -math.inf, sums
            sums += normal.sum_gradients(noise, gradients)
        value = total / len(self.noise) + normal.log_determinant
        gradient = base.compute_step_gradient(normal, sums / len(self.noise))
        return value if math.isfinite(value + gradient.sum()) else -math.inf, gradient


def _compute_block(
    density: ReparameterizedDensity, positions: Array, arguments: ReparameterizedArguments
) -> tuple[Array, Array]:
    return jax.vmap(jax.value_and_grad(density.build_function(arguments)))(positions)
