"""Vectors that sum to zero."""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np

from jaxbayes.arrays import Numbers, Shape, as_real, get_namespace, get_real_dtype, is_traced
from jaxbayes.pytree import static
from jaxbayes.supports.base import Support, tolerance


class ZeroSum(Support):
    """Vectors that sum to zero within each block of elements.

    The coordinates are orthonormal, and densities are with respect to volume in the subspace, as
    that of a singular normal distribution is. So `constrain` has no Jacobian.

    Attributes:
        blocks: The block of each element, numbered from 0. By default there is one block.
    """

    blocks: tuple[int, ...] | None = static(default=None)
    event_ndim: ClassVar[int] = 1

    def __str__(self) -> str:
        return "a vector that sums to 0" + (" in each connected component" if self.blocks else "")

    @property
    def block_count(self) -> int:
        return max(self.blocks) + 1 if self.blocks else 1

    def contains(self, x: Numbers) -> Numbers:
        x = as_real(x)
        blocks = self._get_blocks(x.shape[-1])
        totals, magnitudes = (self._sum_blocks(y, blocks) for y in (x, abs(x)))
        return ((abs(totals) <= tolerance() * (1 + magnitudes)) & (magnitudes < np.inf)).all(-1)

    def free_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], shape[-1] - self.block_count)

    def constrain(self, u: Numbers) -> tuple[Numbers, Numbers]:
        """In each block, a Householder reflection of (u, 0) into the subspace."""
        blocks, free, last = self._partition(u.shape[-1] + self.block_count)
        roots = as_real(np.bincount(blocks) ** 0.5)
        closing = -self._sum_blocks(u, blocks[free]) / roots
        shifted = u + self._repeat_blocks(closing / (roots + 1), blocks[free])
        return self._interleave(shifted, closing, free, last), 0.0

    def unconstrain(self, x: Numbers) -> Numbers:
        x = as_real(x)
        blocks, free, last = self._partition(x.shape[-1])
        roots = as_real(np.bincount(blocks) ** 0.5)
        return x[..., free] - self._repeat_blocks(x[..., last] / (roots + 1), blocks[free])

    def free_elements(self, x: Numbers) -> Numbers:
        return x[..., self._partition(x.shape[-1])[1]]

    def from_free_elements(self, free: Numbers) -> Numbers:
        blocks, indices, last = self._partition(free.shape[-1] + self.block_count)
        return self._interleave(free, -self._sum_blocks(free, blocks[indices]), indices, last)

    def interior_point(self, event_shape: Shape = ()) -> Numbers:
        return np.zeros(event_shape, get_real_dtype())

    def project(self, x: Numbers) -> Numbers:
        """Subtract from each element the mean of its block."""
        blocks = self._get_blocks(x.shape[-1])
        means = self._sum_blocks(x, blocks) / as_real(np.bincount(blocks))
        return x - self._repeat_blocks(means, blocks)

    def _get_blocks(self, size: int) -> np.ndarray:
        return np.array(self.blocks) if self.blocks else np.zeros(size, int)

    def _partition(self, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The block of each element, the indices of the free ones, and each block's last index."""
        blocks = self._get_blocks(size)
        last = size - 1 - np.unique(blocks[::-1], return_index=True)[1]
        return blocks, np.delete(np.arange(size), last), last

    def _sum_blocks(self, x: Numbers, blocks: np.ndarray) -> Numbers:
        if not self.blocks:
            return x.sum(-1, keepdims=True)
        totals = np.zeros((*x.shape[:-1], self.block_count), x.dtype)
        if is_traced(x):
            return jnp.asarray(totals).at[..., blocks].add(x)
        np.add.at(totals.T, blocks, np.asarray(x).T)
        return totals

    def _repeat_blocks(self, values: Numbers, blocks: np.ndarray) -> Numbers:
        return values[..., blocks] if self.blocks else values

    def _interleave(self, free: Numbers, closing: Numbers, *indices: np.ndarray) -> Numbers:
        joined = get_namespace(free, closing).concatenate([free, closing], -1)
        return joined[..., np.argsort(np.concatenate(indices))] if self.blocks else joined
