"""What every support offers."""

from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from jaxbayes.arrays import Numbers, Shape, get_real_dtype
from jaxbayes.errors import Error
from jaxbayes.pytree import Pytree


class Support(Pytree):
    """A set of values. `str(support)` ends the sentence "it must be ...".

    Attributes:
        event_ndim: The number of trailing axes that make up one value.
        is_discrete: Whether the values are whole numbers.
    """

    event_ndim: ClassVar[int] = 0
    is_discrete: ClassVar[bool] = False

    if TYPE_CHECKING:
        # Only supports of scalars have these.
        @property
        def low(self) -> Numbers: ...
        @property
        def high(self) -> Numbers: ...
        def within(self, low: Numbers, high: Numbers) -> "Support": ...
        def get_cdf_cut(self, low: Numbers) -> Numbers: ...

    def contains(self, x: Numbers) -> Numbers:
        """Whether each value lies in the set. Concrete values are checked in NumPy."""
        raise NotImplementedError

    def free_shape(self, shape: Shape) -> Shape:
        """The shape of the unconstrained coordinates of values of this shape."""
        return tuple(shape)

    def constrain(self, u: Numbers) -> tuple[Numbers, Numbers]:
        """The value at unconstrained coordinates `u`, and log |d free_elements / du| in total."""
        raise Error(f"A value that is {self} has no unconstrained coordinates.")

    def unconstrain(self, x: Numbers) -> Numbers:
        """The inverse of `constrain`."""
        raise Error(f"A value that is {self} has no unconstrained coordinates.")

    def free_elements(self, x: Numbers) -> Numbers:
        """The elements of `x` that fix the rest. Densities are with respect to these."""
        return x

    def from_free_elements(self, free: Numbers) -> Numbers:
        """The inverse of `free_elements`."""
        return free

    def get_element_support(self) -> "Support":
        """The support of each element, if they are constrained separately; otherwise this one."""
        return self

    def hull(self, keepdims: bool = False) -> Self:
        """The least set of this kind that holds all those along the last batch axis."""
        return self

    def interior_point(self, event_shape: Shape = ()) -> Numbers:
        """Some value well inside the set, to stand in for one that is missing or outside."""
        return self.constrain(np.zeros(self.free_shape(event_shape), get_real_dtype()))[0]


def tolerance() -> float:
    """How far a sum may miss one, or a matrix symmetry. It lets single-precision data through."""
    return 1e-6 if get_real_dtype() == np.float64 else 1e-4
