"""The comparison, by value, of one model's distributions on two sets of rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes.arrays import Shape, get_epsilon
from jaxbayes.distributions import Custom, Distribution
from jaxbayes.distributions.multivariate import Elliptical
from jaxbayes.model import DensityArguments, LogDensity, Program, Values
from jaxbayes.model.checks import iterate_components
from jaxbayes.results.reference import Arrays, map_over_points
from jaxbayes.results.variables import get_value_distribution

type Take = Callable[[np.ndarray, Shape], np.ndarray]
"""Selects the elements of an array that belong to one part of its rows."""

SOLVER_TOLERANCE = 1e-3
"""A solver's steps depend on its end time, which changes the solution by about its `rtol`."""


class Probe(NamedTuple):
    """A model at a few points. Every array has a leading axis of points.

    Attributes:
        values: The parameters, and the observations that entries read.
        signatures: For each compared entry, arrays that determine its distribution or value.
    """

    values: dict[str, np.ndarray]
    signatures: dict[str, list[np.ndarray]]


@dataclass(frozen=True)
class Prober:
    """Evaluates entries at given values, with arbitrary valid values for the missing elements.

    Attributes:
        names: The entries to compare.
        covariates: The observations that keep the values in the data.
        prefix_lengths: For each joint event that grows, its fitted length.
        totals: The priors that are compared by their total log density.
    """

    names: tuple[str, ...]
    covariates: frozenset[str]
    prefix_lengths: tuple[tuple[str, int], ...] = ()
    totals: tuple[str, ...] = ()

    def evaluate(self, target: LogDensity, known: Arrays) -> Probe:
        """`known` has the leading elements of some variables, at each point."""
        return Probe(*map_over_points(target, self, dict(known)))

    def __call__(
        self, program: Program, known: Values, arguments: DensityArguments
    ) -> tuple[dict[str, Array], dict[str, list[Array]]]:
        model, data, values = program.model, arguments.data, dict[str, Array]()

        def overlay(name: str, array: Array) -> Array:
            if name in known:
                part = jnp.asarray(known[name], array.dtype)
                part = jnp.broadcast_to(part, array.shape) if part.ndim < array.ndim else part
                array = array.at[tuple(map(slice, part.shape))].set(part)
            values[name] = array
            return array

        def get_value(name: str, distribution: Distribution) -> Array:
            shape = distribution.batch_shape + distribution.event_shape
            return overlay(name, jnp.broadcast_to(_build_test_value(distribution, shape), shape))

        replaced = (known.keys() & data.keys()) - self.covariates
        arguments = arguments.replace_data({k: overlay(k, jnp.asarray(data[k])) for k in replaced})
        trace = program.run_entries(arguments, get_value, get_value, rejects_failures=True)
        signatures, lengths = {}, dict(self.prefix_lengths)
        for name in self.names:
            if name in model.derived:
                leaves = jax.tree.leaves(trace.values[name])
                signatures[name] = [x for x in leaves if isinstance(x, Array)]
                continue
            distribution = get_value_distribution(trace.distributions[name])
            value = trace.values.get(name)
            if name in self.totals:
                signatures[name] = [distribution.log_prob(value).sum()]
            elif name in lengths:
                signatures[name] = _describe_prefix(distribution, lengths[name])
            elif any(map(_is_user_defined, iterate_components(distribution))):
                signatures[name] = _evaluate_test_values(distribution, getattr(value, "shape", ()))
            else:
                signatures[name] = list(map(jnp.asarray, jax.tree.leaves(distribution)))
        return values, signatures


def find_differences(part: Probe, whole: Probe, take: Take, has_solvers: bool) -> list[str]:
    """The entries for which `part` differs from the elements of `whole` that `take` selects."""

    def is_equal(ours: np.ndarray, theirs: np.ndarray) -> bool:
        return all(
            are_close(x, take(y, x.shape), has_solvers) for x, y in zip(ours, theirs, strict=True)
        )

    return [
        name
        for name, arrays in part.signatures.items()
        if len(arrays) != len(whole.signatures[name])
        or not all(map(is_equal, arrays, whole.signatures[name]))
    ]


def are_close(first: np.ndarray, second: np.ndarray, has_solvers: bool = False) -> bool:
    """Whether two arrays agree to rounding, relative to each element and to a typical one."""
    if first.shape != second.shape:
        return False
    return np.array_equal(first, second) or bool(compare_elements(first, second, has_solvers).all())


def compare_elements(first: np.ndarray, second: np.ndarray, has_solvers: bool) -> np.ndarray:
    """`are_close`, for each element. Half the digits allow for an ill-conditioned factorization."""
    tolerance = SOLVER_TOLERANCE if has_solvers else get_epsilon() ** 0.5
    first, second = first.astype(float), second.astype(float)
    magnitudes = np.abs(first[np.isfinite(first) & (first != 0)])
    scale = np.median(magnitudes) if magnitudes.size else 0.0
    return np.isclose(first, second, tolerance, tolerance * scale, equal_nan=True)


def take_prefix(array: np.ndarray, shape: Shape) -> np.ndarray:
    """The leading elements along each axis. Axes that `shape` lacks are indexed at their start."""
    index: tuple[Any, ...] = (
        *[0] * (array.ndim - len(shape)),
        *map(slice, shape[: array.ndim]),
        ...,
    )
    return array[index]


def take_suffix(array: np.ndarray, shape: Shape) -> np.ndarray:
    """The trailing elements along each axis. Axes that `shape` lacks are indexed at their end."""
    return np.flip(take_prefix(np.flip(array), shape))


def _describe_prefix(distribution: Distribution, length: int) -> list[Array]:
    """Arrays that determine the marginal distribution of the first elements of an event."""
    if isinstance(distribution, Elliptical):
        # A smooth kernel has an ill-conditioned density. The offset is its scale of rounding.
        marginal = distribution.marginal(np.arange(length))
        return [
            x + abs(x).max() * (x.ndim > 1) for x in map(jnp.asarray, jax.tree.leaves(marginal))
        ]
    if distribution.event_shape[0] != length:
        distribution = distribution.marginalize_to_prefix(length)
    return _evaluate_test_values(distribution, ())


def _is_user_defined(distribution: Distribution) -> bool:
    is_builtin = type(distribution).__module__.startswith("jaxbayes.distributions")
    return isinstance(distribution, Custom) or not is_builtin


def _build_test_value(distribution: Distribution, shape: Shape) -> Array:
    """A value in the support whose elements are not zero, and differ where they can."""
    support = distribution.support
    if support.is_discrete:
        point = jnp.asarray(support.interior_point(distribution.event_shape)).astype(int)
        return jnp.where(support.contains(point + 1).all(), point + 1, point)
    free_shape = support.free_shape(shape)
    position = jnp.sin(1.0 + jnp.arange(math.prod(free_shape))).reshape(free_shape)
    return jnp.asarray(support.constrain(position)[0])


def _evaluate_test_values(distribution: Distribution, shape: Shape) -> list[Array]:
    """The log densities of two values that depend on no row's index, and one of those values."""
    event = distribution.event_shape
    first = jnp.asarray(distribution.support.interior_point(event), float)
    values = first, _build_test_value(distribution, event)
    shape = np.broadcast_shapes(shape, distribution.batch_shape + event)
    return [
        first,
        *map(distribution.compute_pointwise_log_prob, (jnp.broadcast_to(x, shape) for x in values)),
    ]
