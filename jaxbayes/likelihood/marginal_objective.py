"""The objective of a marginal density, whose search reuses the inner solution between steps."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes._jaxpr.compilation import jit_large_program
from jaxbayes.blas import limit_blas_threads
from jaxbayes.distributions import Mixture
from jaxbayes.marginal import MarginalDensity
from jaxbayes.marginal.accuracy import IntegrationError, estimate_integration_error
from jaxbayes.marginal.entries import MarginalEntries
from jaxbayes.marginal.laplace import Solution, create_empty_solution
from jaxbayes.marginal.rules import ContinuousRule
from jaxbayes.model import LogDensity, Trace, Values
from jaxbayes.model.trace import FACTOR
from jaxbayes.optimize import FlatObjective, NewtonResult, Objective
from jaxbayes.optimize.objective import ObjectiveArguments, ObjectiveFunction, ObjectiveKind
from jaxbayes.optimize.quasi_newton import run_quasi_newton

MIN_LONG_SUM_TANGENT_COUNT = 200_000
"""Below this, sums in a tree add a third to the kernels to compile, and gain no accuracy."""


def create_objective(target: LogDensity, kind: ObjectiveKind, fixed: Values) -> Objective:
    """The objective that suits a density."""
    if isinstance(target, MarginalDensity):
        return MarginalObjective(target, kind, fixed)
    return Objective(target, kind, fixed)


@dataclass(frozen=True, eq=False)
class MarginalObjective(Objective):
    """A regular maximum needs only one compiled program: the value with its gradient."""

    target: MarginalDensity

    def __reduce__(self) -> tuple[object, ...]:
        return create_objective, (self.target, self.kind, self.fixed)

    @cached_property
    def flat(self) -> FlatObjective:
        exact = self._build_flat(self.arguments)
        return replace(exact, compiled_newton=partial(self._maximize, exact))

    @property
    def searches_modes(self) -> bool:
        """Each of the search's gradients would cost an inner optimization, so only mixtures do."""
        joint = self.target.joint
        has_labels = joint.program.discrete != self.target.program.discrete
        return has_labels or joint.inspect_trace(_has_mixture)

    def find_solution(self, position: np.ndarray) -> Solution | None:
        """The conditional mode of continuous effects, with its factorization."""
        return self._evaluator.solve(position)

    def estimate_error(self, position: np.ndarray, root: np.ndarray) -> IntegrationError:
        """The error of the integral at a position whose covariance is `root @ root.T`."""
        if self.target.is_exact:
            return IntegrationError()
        self.find_solution(position)
        probe = copy.copy(self._evaluator)  # The solution at `position` stays cached.
        return estimate_integration_error(self.target, probe.solve, position, root, self.fixed)

    def _compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return jit_large_program(function, self.tangent_count > MIN_LONG_SUM_TANGENT_COUNT)

    @cached_property
    def _evaluator(self) -> "_Evaluator":
        return _Evaluator(self)

    def _maximize(self, exact: FlatObjective, start: np.ndarray) -> NewtonResult:
        if len(start):
            with limit_blas_threads():
                result = run_quasi_newton(self._evaluator, start, exact.is_constrained)
            if result.is_regular or not np.isfinite(result.value):
                return result
            start = result.position
        return exact.run_newton(start, np.eye(len(start), dtype=start.dtype))


class _Evaluator:
    """The value and the gradient. Each inner search starts from the last one that succeeded."""

    def __init__(self, objective: MarginalObjective) -> None:
        self.compiled = objective.get_compiled(_compute_gradient)
        self.arguments, self.solution = jax.device_put(objective.arguments), None
        if isinstance(rule := objective.target.rule, ContinuousRule):
            self.solution = create_empty_solution(rule.structure)
        self.position = np.array(np.nan)

    def __call__(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        packed, solution = self.compiled(position, self.arguments, self.solution)
        packed = np.asarray(packed)
        if np.isfinite(packed).all():
            self.solution, self.position = solution, position
        return packed[0], packed[1:]

    def solve(self, position: np.ndarray) -> Solution | None:
        if not np.array_equal(position, self.position):
            self.position, self.solution = (
                position,
                self.compiled(position, self.arguments, self.solution)[1],
            )
        return self.solution


def _has_mixture(trace: Trace) -> bool:
    parts = (x for d in trace.distributions.values() for x in d.iterate_components())
    return any(isinstance(x, Mixture) for x in parts)


def _compute_gradient(
    function: ObjectiveFunction, position: Array, arguments: ObjectiveArguments, previous: Any
) -> tuple[Array, Any]:
    entries = function.program.entries
    assert isinstance(entries, MarginalEntries)

    def compute_value(position: Array) -> tuple[Array, Any]:
        trace = function.trace(position, arguments)
        log_integral, solution = entries.integrate(trace.parameters, arguments.density, previous)
        return function.sum_trace(
            replace(trace, factors={FACTOR: log_integral}), arguments
        ), solution

    (value, solution), gradient = jax.value_and_grad(compute_value, has_aux=True)(position)
    return jnp.concatenate([value[None], gradient]), solution
