"""The estimates of a regression as arrays, and the delta method on them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxbayes.regression.design import Design

DIFFERENCE_STEP = 1e-5
"""In standard errors: the cube root of float64's epsilon, as central differences require."""

type Arrays = dict[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class Solution:
    """A maximum, in the units of the data.

    Attributes:
        values: Each predictor's `_coefficients_k`; each group's `_factor_k`, an F for which the
            effects of a level have the covariance F Fᵀ; and the auxiliary parameters.
        root: For each of them, directions along a new leading axis. Their outer products sum to
            the covariance of the estimates.
        modes: For each group, the modes of its spherical effects u. The effects are F u.
        boundary_names: The reported parameters that are on a boundary.
        method: How the random effects were integrated out.
    """

    values: Arrays
    root: Arrays
    modes: list[np.ndarray]
    log_likelihood: float
    status: str
    message: str
    boundary_names: list[str]
    method: str


def get_factor_name(index: int) -> str:
    return f"_factor_{index}"


def compute_reported_values(design: Design, values: Arrays) -> Arrays:
    """The parameters by the names that users see. Any leading axes of `values` are kept."""
    reported: dict[str, np.ndarray] = {}
    for index, names in enumerate(design.coefficient_names):
        coefficients = values[f"_coefficients_{index}"]
        reported |= {name: coefficients[..., k] for k, name in enumerate(names)}
    for index, group in enumerate(design.groups):
        factor = values[get_factor_name(index)]
        sds = np.sqrt((factor**2).sum(-1))
        reported |= {group.format_sd(k): sds[..., k] for k in range(sds.shape[-1])}
        for i, j in group.pairs:
            covariance = (factor[..., i, :] * factor[..., j, :]).sum(-1)
            correlation = covariance / (sds[..., i] * sds[..., j])
            reported[group.format_correlation(i, j)] = np.clip(correlation, -1, 1)
    return reported | {name: values[role] for role, name in design.auxiliary_names.items()}


def iterate_derivatives(
    function: Callable[[Arrays], np.ndarray], values: Arrays, root: Arrays
) -> Iterator[np.ndarray]:
    """The derivative of `function` along each direction of `root`.

    Central differences in NumPy cost no compilation, which each new number of rows would need.
    """
    for index in range(len(next(iter(root.values())))):
        direction = {name: x[index] for name, x in root.items()}
        yield differentiate(function, values, direction)


def differentiate(function: Callable[[Arrays], Any], values: Arrays, direction: Arrays) -> Any:
    ahead, behind = (
        function(values | {name: values[name] + step * x for name, x in direction.items()})
        for step in (DIFFERENCE_STEP, -DIFFERENCE_STEP)
    )
    return (ahead - behind) / (2 * DIFFERENCE_STEP)


def build_zeros(values: Arrays) -> Arrays:
    """The point at which to differentiate a linear function: large values round differences."""
    return {name: np.zeros_like(x) for name, x in values.items()}
