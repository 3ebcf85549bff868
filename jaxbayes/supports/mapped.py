"""A set that is given by another library's map from unconstrained coordinates."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes._jaxpr.capture import CapturedFunction, capture_function
from jaxbayes.arrays import Numbers, Shape, get_real_dtype
from jaxbayes.pytree import static
from jaxbayes.supports.base import Support, tolerance


class MappedSupport(Support):
    """The image of a bijection, for values of one shape. Further leading axes are mapped over.

    Attributes:
        forward: From unconstrained coordinates to the value and the total log Jacobian.
        inverse: From a value to its unconstrained coordinates.
    """

    forward: CapturedFunction
    inverse: CapturedFunction
    description: str = static()

    @staticmethod
    def from_functions(
        forward: Callable[[jax.Array], tuple[jax.Array, jax.Array]],
        inverse: Callable[[jax.Array], jax.Array],
        shape: Shape,
        description: str,
    ) -> "MappedSupport":
        captured = capture_function(inverse, jax.ShapeDtypeStruct(shape, get_real_dtype()))
        free = jax.ShapeDtypeStruct(captured.jaxpr.flat.outputs.shape, get_real_dtype())
        return MappedSupport(capture_function(forward, free), captured, description)

    def __str__(self) -> str:
        return f"in the support {self.description}"

    def contains(self, x: Numbers) -> Numbers:
        """One flag for each element, since `event_ndim` is the same for every instance."""
        x = jax.lax.stop_gradient(jnp.asarray(x, float))
        return jnp.isclose(self.constrain(self.unconstrain(x))[0], x, tolerance(), tolerance())

    def free_shape(self, shape: Shape) -> Shape:
        leading = shape[: len(shape) - len(self.inverse.inputs[0].shape)]
        return (*leading, *self.forward.inputs[0].shape)

    def constrain(self, u: Numbers) -> tuple[Numbers, Numbers]:
        x, log_jacobian = _map_leading_axes(self.forward, u)
        return x, jnp.sum(log_jacobian)

    def unconstrain(self, x: Numbers) -> Numbers:
        return _map_leading_axes(self.inverse, x)

    def free_elements(self, x: Numbers) -> Numbers:
        if self._preserves_size:
            return jnp.reshape(x, self.free_shape(np.shape(x)))
        return self.unconstrain(x)

    def from_free_elements(self, free: Numbers) -> Numbers:
        value = self.constrain(free)[0]
        return jnp.reshape(free, np.shape(value)) if self._preserves_size else value

    @property
    def _preserves_size(self) -> bool:
        return math.prod(self.forward.inputs[0].shape) == math.prod(self.inverse.inputs[0].shape)


def _map_leading_axes(function: CapturedFunction, x: Numbers) -> Numbers:
    mapped: Callable[[Numbers], Numbers] = function
    for _ in range(np.ndim(x) - len(function.inputs[0].shape)):
        mapped = jax.vmap(mapped)
    return mapped(jnp.asarray(x, float))
