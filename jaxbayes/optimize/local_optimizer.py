"""The compiled optimizer that the search for modes calls, with NumPy arrays in and out."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes._jaxpr.compilation import is_cpu_backend, jit_for_device, use_full_precision
from jaxbayes._jaxpr.cost import estimate_cost
from jaxbayes._jaxpr.flat import trace_function
from jaxbayes._jaxpr.hoisting import get_varying_operations, hoist_invariants
from jaxbayes.arrays import get_real_dtype
from jaxbayes.model import LogDensity
from jaxbayes.model.failures import call_compiled
from jaxbayes.model.reparameterized_density import ReparameterizedDensity
from jaxbayes.optimize.bfgs import Endpoints, ValueAndGradient, estimate_update_cost, maximize_rows
from jaxbayes.optimize.objective import Objective, ObjectiveArguments, ObjectiveFunction

MAX_EVALUATIONS = 200
"""For each start. Most need under 100, and one that descends a funnel would never stop."""
MAX_ROW_COUNT, MIN_ROW_COUNT = 256, 8
MAX_BUFFER_SIZE = 2**13
"""The coordinates of all starts in one call. Their results then stay in a core's cache."""
MAX_DEVICE_COST = 2**30
"""An accelerator evaluates all rows together, so this bounds the memory of one call."""


@dataclass(eq=False)
class LocalOptimizer:
    """Evaluates and maximizes one objective at any number of points.

    Attributes:
        gradient_cost: In the units of `estimate_cost`.
        gradient_count: The gradients evaluated so far.
    """

    target: LogDensity
    compiled: Callable[..., Array]
    arguments: Any
    gradient_cost: float
    scale: np.ndarray
    is_constrained: np.ndarray
    gradient_count: int = 0

    @staticmethod
    def from_objective(
        objective: Objective, scale: np.ndarray, is_constrained: np.ndarray, is_free: np.ndarray
    ) -> "LocalOptimizer":
        """The gradient is zero for the coordinates that are not free, so they never move."""
        target, arguments = objective.target, (objective.arguments, is_free)
        key = LocalOptimizer, objective.kind, *objective.fixed, jax.tree.structure(arguments)
        build = partial(_compile_objective, objective.function, arguments)
        compiled, cost = target.program.get_or_build(key, build)
        return LocalOptimizer(target, compiled, arguments, cost, scale, is_constrained)

    @staticmethod
    def from_target(
        target: LogDensity, scale: np.ndarray, is_constrained: np.ndarray
    ) -> "LocalOptimizer":
        """For the density that `sample` uses, whose trace it shares."""
        density, arguments = ReparameterizedDensity.from_target(target)

        def build() -> Callable[..., Array]:
            return _compile(lambda x: jax.value_and_grad(density.build_function(x)))

        compiled = target.program.get_or_build((LocalOptimizer, density), build)
        return LocalOptimizer(target, compiled, arguments, density.cost, scale, is_constrained)

    @property
    def cost(self) -> float:
        """The cost of one iteration."""
        return self.gradient_cost + estimate_update_cost(len(self.scale))

    def evaluate(self, positions: np.ndarray) -> Endpoints:
        return self.maximize(positions, 1)

    def maximize(self, starts: np.ndarray, max_evaluations: int = MAX_EVALUATIONS) -> Endpoints:
        count, dimension = starts.shape
        limit = MAX_BUFFER_SIZE / dimension if is_cpu_backend() else MAX_DEVICE_COST / self.cost
        capacity = int(np.clip(limit, MIN_ROW_COUNT, MAX_ROW_COUNT))
        parts, target = [np.zeros((0, 3 * dimension + 3), get_real_dtype())], self.target
        for first in range(0, count, capacity):
            # One array is faster to pass than several. NaN stops an unused row at once.
            rows = np.full((capacity + 2, dimension), np.nan, get_real_dtype())
            row_count = min(capacity, count - first)
            rows[:row_count] = starts[first : first + row_count]
            rows[-2], rows[-1] = self.scale, self.is_constrained
            inputs = self.arguments, rows, np.array([row_count, max_evaluations], np.uint32)
            results = call_compiled(target.program, target.arguments, self.compiled, *inputs)
            parts.append(np.asarray(results)[:row_count])
        endpoints = Endpoints.from_rows(np.concatenate(parts))
        self.gradient_count += int(endpoints.evaluation_count.sum())
        return endpoints


def _compile(build_function: Callable[[Any], ValueAndGradient]) -> Callable[..., Array]:
    def maximize(arguments: Any, rows: Array, control: Array) -> Array:
        return maximize_rows(build_function(arguments), rows[:-2], rows[-2], rows[-1], *control)

    return jit_for_device(maximize)


def _compile_objective(
    function: ObjectiveFunction, arguments: tuple[ObjectiveArguments, np.ndarray]
) -> tuple[Callable[..., Array], float]:
    def compute_gradient(invariant: Any, position: Array) -> tuple[Array, Array]:
        compute_value = partial(function.compute_value, derivative_order=1)
        value, gradient = jax.value_and_grad(compute_value)(position, invariant[0])
        return value, jnp.where(invariant[1], gradient, 0)

    with use_full_precision():
        origin = np.zeros(len(arguments[1]), get_real_dtype())
        flat = trace_function(compute_gradient, arguments, origin)
    return _compile(partial(hoist_invariants, flat)), estimate_cost(get_varying_operations(flat))
