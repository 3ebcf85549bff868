"""Symmetric copies: modes of equal height at which every observation has the same likelihood."""

import enum
from functools import partial
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxbayes._jaxpr.mapping import jit_with_one_output
from jaxbayes.arrays import get_epsilon, get_real_dtype
from jaxbayes.errors import format_names
from jaxbayes.model import DensityArguments, LogDensity, Program, Values
from jaxbayes.model.failures import attribute_errors
from jaxbayes.model.packing import pack

HEIGHT_TOLERANCE = 1e-4
POINTWISE_TOLERANCE = 0.02
"""For a log likelihood term, and relative for a parameter. It allows for an inexact optimum."""


class SymmetryKind(enum.Enum):
    """How two copies differ, and how a user can remove the symmetry."""

    PERMUTATION = (
        "a permutation of {} (label switching)",
        "Order the components, for instance with dist.Ordered on their locations.",
    )
    SIGN = "a change of sign in {}", "Constrain one of these elements to be positive."
    OTHER = "different values of {}", "Restrict their supports to one of the copies."


class Symmetry(NamedTuple):
    description: str
    remedy: str


class ModeValues(NamedTuple):
    """The constrained parameters at a mode, and its pointwise log likelihood."""

    parameters: dict[str, np.ndarray]
    pointwise: np.ndarray


def compute_mode_values(target: LogDensity, fixed: Values, position: np.ndarray) -> ModeValues:
    program = target.program
    build = partial(jit_with_one_output, partial(_compute_values, program))
    with attribute_errors(program, target.arguments):
        compute = program.get_or_build(_compute_values, build)
        values, pointwise = compute(
            position.astype(get_real_dtype()), target.arguments, dict(fixed)
        )
    return ModeValues({name: values[name] for name in program.get_slices(fixed)}, pointwise)


def have_equal_height(a: float | np.ndarray, b: float | np.ndarray) -> np.ndarray:
    return np.abs(a - b) < HEIGHT_TOLERANCE + 64 * get_epsilon() * np.abs(a)


def find_copies(
    target: LogDensity, fixed: Values, positions: np.ndarray, heights: np.ndarray
) -> tuple[list[int | None], Symmetry | None]:
    """Return for each mode the first of which it is a copy, and the symmetry of the first pair."""
    originals: list[int | None] = [None] * len(heights)
    is_tied = have_equal_height(heights[:, None], heights)
    values = {
        int(k): compute_mode_values(target, fixed, positions[k])
        for k in np.flatnonzero(is_tied.sum(1) > 1)
    }
    for k, own in values.items():
        for other in np.flatnonzero(is_tied[k, :k]).tolist():
            if originals[other] is None and np.allclose(
                own.pointwise, values[other].pointwise, 0, POINTWISE_TOLERANCE
            ):
                originals[k] = other
                break
    pairs = [(other, k) for k, other in enumerate(originals) if other is not None]
    if not pairs:
        return originals, None
    return originals, _describe_symmetry(*(values[k].parameters for k in min(pairs)))


def _describe_symmetry(first: Values, second: Values) -> Symmetry:
    def is_close(a: np.ndarray, b: np.ndarray) -> bool:
        return bool(abs(a - b).max(initial=0) <= POINTWISE_TOLERANCE * abs(a).max(initial=0))

    names = [name for name in first if not is_close(first[name], second[name])] or list(first)
    pairs = [(first[name], second[name]) for name in names]
    kind = SymmetryKind.OTHER
    if any(is_close(np.sort(a, None), np.sort(b, None)) for a, b in pairs):
        kind = SymmetryKind.PERMUTATION
    elif any(is_close(abs(a), abs(b)) for a, b in pairs):
        kind = SymmetryKind.SIGN
    description, remedy = kind.value
    return Symmetry(description.format(format_names(names)), remedy)


def _compute_values(
    program: Program, position: Array, arguments: DensityArguments, fixed: Values
) -> tuple[dict[str, Array], Array]:
    trace = program.trace_unconstrained(position, arguments, fixed)
    return trace.parameters, pack(trace.compute_pointwise_log_likelihood())
