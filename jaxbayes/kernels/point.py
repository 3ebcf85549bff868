"""The state of a kernel that needs no gradient."""

from typing import Any, NamedTuple

from jax import Array

from jaxbayes.kernels.base import LogDensityFunction


class Point(NamedTuple):
    """The gradient-free state: a position, and the log density there."""

    position: Any
    log_density: Array

    @staticmethod
    def at(log_density: LogDensityFunction, position: Any) -> "Point":
        return Point(position, log_density(position))
