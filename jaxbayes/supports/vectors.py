"""Sets of vectors, which lie along the last axis."""

import math
from typing import ClassVar

import jax.numpy as jnp
import numpy as np

from jaxbayes.arrays import Numbers, Shape, as_real, get_namespace, get_real_dtype
from jaxbayes.pytree import static
from jaxbayes.special import log_sum_exp
from jaxbayes.supports.base import Support, tolerance
from jaxbayes.supports.scalars import Interval, integer_interval


class Elementwise(Support):
    """Arrays of `ndim` axes whose elements, or trailing subarrays, each lie in `element`."""

    element: Support
    ndim: int = static(default=1)

    @property
    def event_ndim(self) -> int:  # type: ignore[override]
        return self.ndim

    @property
    def is_discrete(self) -> bool:  # type: ignore[override]
        return self.element.is_discrete

    def __str__(self) -> str:
        part = "row" if self.element.event_ndim else "element"
        return (
            f"{'a vector' if self.ndim == 1 else 'an array'} whose every {part} is {self.element}"
        )

    def contains(self, x: Numbers) -> Numbers:
        return self.element.contains(x).all(tuple(range(self.element.event_ndim - self.ndim, 0)))

    def free_shape(self, shape: Shape) -> Shape:
        return self.element.free_shape(shape)

    def get_element_support(self) -> Support:
        return self.element

    def free_elements(self, x: Numbers) -> Numbers:
        return self.element.free_elements(x)

    def from_free_elements(self, free: Numbers) -> Numbers:
        return self.element.from_free_elements(free)

    def interior_point(self, event_shape: Shape = ()) -> Numbers:
        inner_shape = event_shape[len(event_shape) - self.element.event_ndim :]
        point = as_real(self.element.interior_point(inner_shape))
        return get_namespace(point).broadcast_to(
            point, np.broadcast_shapes(point.shape, event_shape)
        )

    def constrain(self, u: Numbers) -> tuple[Numbers, Numbers]:
        return self.element.constrain(u)

    def unconstrain(self, x: Numbers) -> Numbers:
        return self.element.unconstrain(x)


class Simplex(Support):
    """Probability vectors. The coordinates are isometric log ratios, so no element is special."""

    event_ndim: ClassVar[int] = 1

    def __str__(self) -> str:
        return "a vector of non-negative numbers that sum to 1"

    def contains(self, x: Numbers) -> Numbers:
        x = as_real(x)
        return (x.min(-1) >= 0) & (abs(x.sum(-1) - 1) <= tolerance())

    def free_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], shape[-1] - 1)

    def constrain(self, u: Numbers) -> tuple[Numbers, Numbers]:
        log_x = self.log_value(u)
        log_stretch = math.prod(log_x.shape[:-1]) * 0.5 * math.log(log_x.shape[-1])
        return jnp.exp(log_x), jnp.sum(log_x) + log_stretch

    def log_value(self, u: Numbers) -> Numbers:
        """The log of the constrained value, which does not underflow."""
        # A Householder reflection takes (u, 0) to a vector of equal length that sums to zero.
        size = u.shape[-1] + 1
        last = -jnp.sum(u, -1, keepdims=True) / size**0.5
        logits = jnp.concatenate([u + last / (size**0.5 + 1), last], -1)
        return logits - log_sum_exp(logits)[..., None]

    def unconstrain(self, x: Numbers) -> Numbers:
        xp = get_namespace(x)
        with np.errstate(all="ignore"):
            log_x = xp.log(xp.asarray(x, get_real_dtype()))
            logits = log_x - log_x.mean(-1, keepdims=True)
            return logits[..., :-1] - logits[..., -1:] / (log_x.shape[-1] ** 0.5 + 1)

    def free_elements(self, x: Numbers) -> Numbers:
        return x[..., :-1]

    def from_free_elements(self, free: Numbers) -> Numbers:
        return get_namespace(free).concatenate([free, 1 - free.sum(-1, keepdims=True)], -1)

    def interior_point(self, event_shape: Shape = ()) -> Numbers:
        return np.full(event_shape, 1 / event_shape[-1], get_real_dtype())


class OrderedVector(Support):
    """Increasing vectors within an interval.

    The first coordinate and the logs of the gaps make an increasing real vector, which the
    interval's own map then carries inside it.
    """

    element: Interval
    event_ndim: ClassVar[int] = 1

    def __str__(self) -> str:
        return f"an increasing vector whose every element is {self.element}"

    def contains(self, x: Numbers) -> Numbers:
        x = as_real(x)
        return self.element.contains(x).all(-1) & (x[..., 1:] > x[..., :-1]).all(-1)

    def constrain(self, u: Numbers) -> tuple[Numbers, Numbers]:
        if self._adds_gaps_to_low():
            return self.element.low + _running_sum(jnp.exp(u)), jnp.sum(u)
        rising = _running_sum(jnp.concatenate([u[..., :1], jnp.exp(u[..., 1:])], -1))
        x, log_jacobian = self.element.constrain(self._direction() * rising)
        return x, log_jacobian + jnp.sum(u[..., 1:])

    def unconstrain(self, x: Numbers) -> Numbers:
        xp = get_namespace(self, x)
        x = as_real(x)
        with np.errstate(all="ignore"):
            if self._adds_gaps_to_low():
                return xp.log(xp.diff(x - self.element.low, prepend=0.0))
            rising = self._direction() * self.element.unconstrain(x)
            return xp.concatenate([rising[..., :1], xp.log(xp.diff(rising))], -1)

    def _adds_gaps_to_low(self) -> bool:
        return self.element.lower is not None and self.element.upper is None

    def _direction(self) -> float:
        """The map onto an interval with only an upper end is decreasing."""
        return -1.0 if self.element.lower is None and self.element.upper is not None else 1.0


class Counts(Support):
    """Vectors of non-negative integers with a given total."""

    total: Numbers
    event_ndim: ClassVar[int] = 1
    is_discrete: ClassVar[bool] = True

    def __str__(self) -> str:
        return "a vector of non-negative integers that sum to the number of trials"

    def contains(self, x: Numbers) -> Numbers:
        x = as_real(x)
        return integer_interval(0).contains(x).all(-1) & (x.sum(-1) == self.total)

    def hull(self, keepdims: bool = False) -> "Counts":
        return Counts(self.total.max(-1, keepdims=keepdims)) if np.ndim(self.total) else self

    def interior_point(self, event_shape: Shape = ()) -> Numbers:
        return as_real(self.total)[..., None] * (np.arange(event_shape[-1]) == 0)


def _running_sum(x: Numbers) -> Numbers:
    """A cumulative sum. A short one is a masked sum, which fuses with its neighbours."""
    size = x.shape[-1]
    if size > 16:
        return jnp.cumsum(x, -1)
    return jnp.sum(jnp.where(np.tri(size, dtype=bool), x[..., None, :], 0.0), -1)
