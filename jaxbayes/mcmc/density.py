"""The log density in the form that the driver runs."""

from collections.abc import Callable, Hashable
from dataclasses import field
from typing import Any, Protocol, Self

import jax
from jax import Array

from jaxbayes.kernels.base import LogDensityFunction
from jaxbayes.model import LogDensity, Program
from jaxbayes.pytree import Pytree, static

MAX_CACHED_BYTES = 2**20
"""A transfer costs about 70 µs for each array, which only a run on small data notices."""


class Parameterization(Protocol):
    """A program in the coordinates that a kernel moves in. It is cached with that program."""

    @property
    def program(self) -> Program: ...

    def build_function(self, arguments: Any) -> LogDensityFunction:
        """Return the kernel's log density. Loop-invariant computations happen in this call."""

    def compute_recorded(self, position: Any, arguments: Any) -> dict[str, Array]:
        """Return the constrained value of each variable in `program.recorded`."""


class ChainDensity[P: Parameterization](Pytree):
    """A parameterization with its arguments, and the facts that select a chain mapping.

    Attributes:
        arguments: Everything that can change without compilation, such as data and centering.
        is_cheap: Whether a transition takes about a microsecond.
        prefers_vmap: Whether many chains are faster under `vmap`, even on a CPU.
        hoists_step: Whether to hoist the loop invariants of the whole kernel step, as the exact
            conditionals of a Gibbs sweep need.
        max_lane_count: The most rows that a traced `map_rows` evaluates at once.
        code_key: The `AdaptiveKernel.code_key` of each kernel that runs on it.
        batch_leaves: For `batch=`, the leaves of `arguments` that differ between data sets, by
            index, with a leading axis of data sets. Each data set has equally many chains.
    """

    parameterization: P = static()
    arguments: Any
    is_cheap: bool = static(default=False)
    prefers_vmap: bool = static(default=False)
    hoists_step: bool = static(default=False)
    max_lane_count: int | None = static(default=None)
    code_key: Hashable = static(default=None)
    batch_leaves: dict[int, Any] = field(default_factory=dict)

    def select_data_set(self, leaves: dict[int, Any]) -> Self:
        """Return the density of one data set, given its row of `batch_leaves`."""
        return self.replace(arguments=replace_leaves(self.arguments, leaves), batch_leaves={})

    def get_or_build[T](self, key: Hashable, build: Callable[[], T]) -> T:
        """Cache `build()` with the program. The result must not capture `arguments`."""
        parameterization: Any = self.parameterization
        key = parameterization, self.code_key, *self.batch_leaves, key
        return parameterization.program.get_or_build(key, build)


def replace_leaves[T](tree: T, replacements: dict[int, Any]) -> T:
    """Return `tree` with some leaves replaced, by their indices."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, [replacements.get(k, x) for k, x in enumerate(leaves)])


def put_arguments[A](target: LogDensity, parameterization: Hashable, arguments: A) -> A:
    """Copy `arguments`, which follow from `target`, to the device. Small ones are cached."""
    if sum(x.nbytes for x in jax.tree.leaves(arguments)) > MAX_CACHED_BYTES:
        return jax.device_put(arguments)
    return target.get_or_build((put_arguments, parameterization), lambda: jax.device_put(arguments))
