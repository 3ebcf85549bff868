"""The map between the elements of a model's parameters and their unconstrained coordinates."""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from jaxbayes import supports
from jaxbayes.model import LogDensity, Trace


class CoordinateMap(NamedTuple):
    """The coordinate map of one continuous parameter.

    Attributes:
        free_elements: The flat indices of the elements that determine the rest.
        is_constrained: For each coordinate, whether it reaches a bound of the support at infinity.
        is_elementwise: Whether each element is a function of its own coordinate alone.
        is_logarithm: For each coordinate, whether it is the log of a distance, and so has units.
        is_angle: Whether the density has a period of 2π in each coordinate.
    """

    free_elements: np.ndarray
    is_constrained: np.ndarray
    is_elementwise: bool
    is_logarithm: np.ndarray
    is_angle: bool


def get_coordinate_maps(
    target: LogDensity, fixed: Collection[str] = ()
) -> dict[str, CoordinateMap]:
    """The map of each continuous parameter that is not fixed, in the order of a position."""
    return {
        name: x
        for name, x in target.inspect_trace(_build_coordinate_maps).items()
        if name not in fixed
    }


def get_constrained_mask(target: LogDensity, fixed: Collection[str] = ()) -> np.ndarray:
    """For each coordinate of a position, whether it reaches a bound of a support at infinity."""
    masks = [
        coordinate_map.is_constrained
        for coordinate_map in get_coordinate_maps(target, fixed).values()
    ]
    return np.concatenate([np.zeros(0, bool), *masks])


def get_angle_mask(target: LogDensity, fixed: Collection[str] = ()) -> np.ndarray:
    """For each coordinate of a position, whether it is an unwrapped angle."""
    maps = get_coordinate_maps(target, fixed).values()
    return np.repeat([x.is_angle for x in maps], [len(x.free_elements) for x in maps]).astype(bool)


def get_angle_indices(target: LogDensity) -> tuple[int, ...]:
    """The coordinates of a position that are unwrapped angles."""
    return tuple(np.flatnonzero(get_angle_mask(target)).tolist())


def get_free_labels(target: LogDensity, fixed: Collection[str] = ()) -> list[str]:
    """A label for each free element of the continuous parameters that are not fixed."""
    labels: list[str] = []
    for name, coordinate_map in get_coordinate_maps(target, fixed).items():
        all_labels = target.get_labels(name)
        labels += [all_labels[k] for k in coordinate_map.free_elements]
    return labels


def _build_coordinate_maps(trace: Trace) -> dict[str, CoordinateMap]:
    parameters = (
        (name, trace.distributions[name].support, x) for name, x in trace.parameters.items()
    )
    return {
        name: _build_coordinate_map(support, x.shape)
        for name, support, x in parameters
        if not support.is_discrete
    }


def _build_coordinate_map(support: supports.Support, shape: tuple[int, ...]) -> CoordinateMap:
    free = support.free_elements(np.arange(math.prod(shape)).reshape(shape))
    element = getattr(support, "element", support)
    is_real = isinstance(element, supports.Interval) and element.lower is element.upper is None
    is_constrained = np.full(free.shape, not is_real)
    is_constrained &= not isinstance(element, supports.Circle | supports.ZeroSum)
    if isinstance(support, supports.OrderedVector):
        is_constrained[..., 1:] = True
    is_elementwise = isinstance(support, supports.Interval | supports.Elementwise)
    is_elementwise &= element.event_ndim == 0
    is_one_sided = isinstance(element, supports.Interval) and (
        element.lower is None or element.upper is None
    )
    is_logarithm = is_constrained & (is_one_sided or isinstance(support, supports.OrderedVector))
    is_angle = isinstance(element, supports.Circle)
    return CoordinateMap(
        free.ravel(), is_constrained.ravel(), is_elementwise, is_logarithm.ravel(), is_angle
    )
