"""The refusal of parameters that are not valid, in words that name the family and the place."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxbayes.arrays import Numbers, Shape, as_real
from jaxbayes.errors import InputError, format_first_index
from jaxbayes.supports import Support


def as_parameter(family: str, name: str, value: Any, domain: Support) -> Numbers:
    """An array whose last axes have the shape of one value of the domain."""
    try:
        array = None if value is None else as_real(value)
    except (TypeError, ValueError):
        array = None
    if array is None:
        raise InputError(f"{family}: {name} must be numbers, not {value!r}.")
    ndim = domain.event_ndim
    if array.ndim < ndim or len(set(array.shape[array.ndim - ndim :])) > 1:
        kind = "a vector" if ndim == 1 else "a square matrix"
        raise InputError(f"{family}: {name} must be {kind}, not of shape {array.shape}.")
    return array


def check_broadcast(family: str, shapes: Mapping[str, Shape]) -> None:
    try:
        np.broadcast_shapes(*shapes.values())
    except ValueError:
        each = " and ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise InputError(f"{family}: the batch shapes {each} do not broadcast.") from None


def check_values(family: str, name: str, value: np.ndarray, domain: Support) -> None:
    is_bad = ~np.asarray(domain.contains(value))
    if is_bad.any():
        event = value.shape[value.ndim - domain.event_ndim :]
        found = np.broadcast_to(value, is_bad.shape + event)[is_bad][0]
        place = format_first_index(name, is_bad) if value.ndim > len(event) else name
        raise InputError(f"{family}: {name} must be {domain}, but {place} is {found}.")
