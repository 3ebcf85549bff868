"""Reference values: a model's output at a few stored points, by which a file identifies it.

Models are compared by value, so the comparison survives a change of source code, machine,
precision or library version, and detects any change that affects the numbers.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes._jaxpr.mapping import jit_with_one_output
from jaxbayes.arrays import get_epsilon
from jaxbayes.distributions import Distribution
from jaxbayes.errors import InputError, format_names
from jaxbayes.model import DensityArguments, LogDensity, Program, Values
from jaxbayes.model.failures import attribute_errors

type Arrays = Mapping[str, np.ndarray]

POINT_COUNT = 3
"""Different models agree at one point only by coincidence, such as a discrete value of zero."""
MIN_RELATIVE_TOLERANCE = 1e-8
"""Log densities are tested to 1e-9, so two versions of the library may differ by that."""
ROUNDING_FACTOR = 200
"""The tolerance in units of the measured rounding error, which is a single noisy sample."""


class ModelMismatchError(InputError):
    """The model passed to `jb.load` is not the one that produced the file."""

    def __str__(self) -> str:
        return (
            f"The model does not match the stored result: {self.args[0].rstrip('.')}. Pass the "
            f"model that produced the file, or call jb.load(path) to read the values alone."
        )


@dataclass(frozen=True, eq=False)
class ReferenceValues:
    """Checksums of a model's entries at `POINT_COUNT` points.

    Attributes:
        points: The constrained value of each parameter, with a leading axis of points.
        log_densities: For each entry of the prior and the likelihood, an array of shape
            `(point, 2)`: its total log density and the tolerance of that.
        derived: The same for each derived value, with a weighted sum of its elements.
    """

    points: Arrays
    log_densities: Arrays
    derived: Arrays

    @classmethod
    def from_target(cls, target: LogDensity, points: Arrays) -> "ReferenceValues":
        """Evaluate `target` at `points`, completed with arbitrary values inside the supports.

        Args:
            target: The log density.
            points: Any number of values of any of the parameters, along a leading axis.
        """
        points = complete_points(target, points)
        return cls(points, *evaluate_with_tolerance(partial(compute_checksums, target), points))

    def validate(self, target: LogDensity) -> None:
        """Raise `ModelMismatchError` unless `target` reproduces the values.

        It may add derived values, and entries of the likelihood that have no data.
        """
        variables = target.program.variables
        if names := variables.keys() ^ self.points.keys():
            raise ModelMismatchError(f"the parameters differ in {format_names(sorted(names))}")
        for name, points in self.points.items():
            if (shape := variables[name].shape) != points.shape[1:]:
                raise ModelMismatchError(f"{name!r} has shape {shape}, not {points.shape[1:]}")
        actual = ReferenceValues.from_target(target, self.points)
        if names := self.log_densities.keys() - actual.log_densities.keys():
            raise ModelMismatchError(f"it has no distribution for {format_names(sorted(names))}")
        for name in actual.log_densities.keys() - self.log_densities.keys():
            if target.bare_density or name in target.data:
                raise ModelMismatchError(f"it adds a distribution for {name!r}")
        _compare("the log density of", self.log_densities, actual.log_densities)
        _compare("the derived value", self.derived, actual.derived)


def complete_points(target: LogDensity, points: Arrays) -> dict[str, np.ndarray]:
    """`POINT_COUNT` values of every parameter, taken from `points` as far as it has them."""
    program = target.program
    if not points and target.bare_density:
        points = {name: x[None] for name, x in target.bare_density.start.items()}
    shapes = program.parameter_shapes
    if all(len(points.get(name, ())) >= POINT_COUNT for name in shapes):
        defaults = {name: points[name] for name in shapes}
    else:
        defaults = map_over_points(target, _build_default_point, np.arange(POINT_COUNT))
    return {
        name: np.concatenate([points.get(name, x), x])[:POINT_COUNT].astype(shapes[name].dtype)
        for name, x in defaults.items()
    }


def map_over_points(
    target: LogDensity, function: Callable[[Program, Any, DensityArguments], Any], points: Any
) -> Any:
    """`function(program, point, arguments)` along the leading axis of `points`, as NumPy arrays.

    It loops, because a model that can be sampled need not support `vmap`.
    """
    program = target.program
    compiled = program.get_or_build(
        function, lambda: jit_with_one_output(partial(function, program))
    )
    arguments, count = (
        jax.device_put(target.arguments),
        max(map(len, jax.tree.leaves(points)), default=1),
    )
    with attribute_errors(program, arguments):
        results = [compiled(jax.tree.map(itemgetter(k), points), arguments) for k in range(count)]
    return jax.tree.map(lambda *parts: np.stack(parts), *results)


def select_draws(variables: Arrays, count: int = POINT_COUNT) -> dict[str, np.ndarray]:
    """Up to `count` evenly spaced draws, from arrays of shape `(chain, draw, ...)`."""
    selected = {}
    for name, x in variables.items():
        total = math.prod(x.shape[:2])
        indices = np.linspace(0, total - 1, min(count, total)).astype(int)
        selected[name] = x[np.unravel_index(indices, x.shape[:2])]
    return selected


def evaluate_with_tolerance[T](
    function: Callable[[Arrays], T], points: Arrays, epsilon: float = 0.0
) -> T:
    """Evaluate checksums at `points`, and bound their rounding error.

    The error is measured by perturbing the points in their last digits, so the tolerance grows
    with the condition number of the model.

    Args:
        function: Returns a pytree of arrays of shape `(point, 2)`, from `compute_checksum`.
        points: Parameter values with a leading axis of points.
        epsilon: The precision of the stored values, if it is lower than the current one.

    Returns:
        The same pytree, with the tolerance in place of the magnitude.
    """
    epsilon = max(epsilon, get_epsilon())

    def perturb(offset: int, x: np.ndarray) -> np.ndarray:
        signs = (-1) ** (offset + np.arange(x.size)).reshape(x.shape)
        return (x * (1 + 2 * epsilon * signs)).astype(x.dtype) if x.dtype.kind == "f" else x

    def add_tolerance(result: np.ndarray, perturbed: np.ndarray) -> np.ndarray:
        value, magnitude = result.T
        noise = np.abs(perturbed[:, 0] - value) + epsilon * magnitude
        return np.stack([value, MIN_RELATIVE_TOLERANCE * magnitude + ROUNDING_FACTOR * noise], 1)

    with np.errstate(all="ignore"):
        nearby = {name: perturb(k, x) for k, (name, x) in enumerate(points.items())}
        return jax.tree.map(add_tolerance, function(points), function(nearby))


def compute_checksums(target: LogDensity, points: Arrays) -> tuple[Arrays, Arrays]:
    """`compute_checksum` of the log density of each entry, and of each derived value."""
    terms, derived = map_over_points(target, _evaluate_entries, points)
    log_densities = {name: compute_checksum(x, is_log_density=True) for name, x in terms.items()}
    return log_densities, {name: compute_checksum(x) for name, x in derived.items()}


def compute_checksum(values: np.ndarray, is_log_density: bool = False) -> np.ndarray:
    """For each point, the sum of its finite elements, and the magnitude that bounds the error.

    The elements of a derived value get unequal weights, so that a permutation changes the sum.
    """
    values = np.real(values).reshape(len(values), -1).astype(float)
    values = np.where(np.isfinite(values), values, 0)
    if not is_log_density:
        values *= 1 + np.arange(values.shape[1]) % 7 / 7
    return np.stack([values.sum(1), (is_log_density + abs(values)).sum(1)], 1)


def _evaluate_entries(
    program: Program, values: Values, arguments: DensityArguments
) -> tuple[dict[str, Array], dict[str, Array]]:
    trace = program.trace_constrained(values, arguments, rejects_failures=True)
    # An observation that is absent, as in predictions, is evaluated at a point of its support.
    absent = {name: x for name, x in trace.distributions.items() if name not in trace.values}
    points = {name: x.support.interior_point(x.event_shape) for name, x in absent.items()}
    names = [*trace.model.prior, *trace.likelihood_names]
    terms = replace(trace, values=trace.values | points).compute_terms(names)
    # An ordered dict keeps stacked terms adjacent in the output, which compiles faster.
    return OrderedDict(terms), {
        name: x for name, x in trace.recorded.items() if name in trace.model.derived
    }


def _build_default_point(
    program: Program, index: Array, arguments: DensityArguments
) -> dict[str, Array]:
    """Unconstrained values in (−0.5, 0.5) that differ between elements, parameters and points."""
    slices = program.get_slices()
    position = jnp.sin(1.0 + jnp.arange(program.get_dimension()) + 2 * index) / 2
    if not program.discrete:  # This constrains alike parameters together, and so compiles faster.
        return program.trace_unconstrained(position, arguments).parameters

    def get_value(name: str, prior: Distribution) -> Array:
        variable = program.variables[name]
        if variable.is_discrete:
            point = jnp.asarray(prior.support.interior_point(prior.event_shape)).astype(int)
            following = point + index % 2
            point = jnp.where(prior.support.contains(following).all(), following, point)
            return jnp.broadcast_to(point, variable.shape)
        unconstrained = position[slices[name]].reshape(variable.unconstrained_shape)
        return jnp.asarray(prior.support.constrain(unconstrained)[0])

    return program.run_entries(arguments, get_value).parameters


def _compare(subject: str, expected: Arrays, actual: Arrays) -> None:
    for name in (name for name in expected if name in actual):
        (stored, stored_tolerance), (value, tolerance) = expected[name].T, actual[name].T
        if (np.abs(value - stored) > stored_tolerance + tolerance).any():
            raise ModelMismatchError(f"{subject} {name!r} differs at the stored points")
