"""The conditional mode of continuous effects, and Laplace's approximation of their integral.

The search is not differentiated. Its results are attached to their definitions with derivative
rules that call themselves, so they have forward and reverse derivatives of every order.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxbayes.arrays import get_epsilon, get_real_dtype
from jaxbayes.marginal.cholesky import SparseFactor
from jaxbayes.marginal.hessian import (
    Factor,
    Hessian,
    compute_gradient,
    compute_hessian,
    factorize_hessian,
)
from jaxbayes.marginal.integrand import Context, Integrand
from jaxbayes.marginal.structure import HessianStructure

MAX_EVALUATION_COUNT = 200
TOLERANCE_EXPONENT = 1.1
"""The last step has a Newton decrement of epsilon to this power, 6e-18 in float64. The factor is
from before that step, and so from within 3e-9 standard deviations of the mode."""
STEP_REDUCTION = 0.25
INITIAL_DAMPING, DAMPING_FACTOR = 0.5, 4.0
"""Where the Hessian is not definite, this multiple of its absolute diagonal is added to it."""


class Solution(NamedTuple):
    """The conditional mode, with the Hessian there. They are NaN if no mode was found.

    Attributes:
        inverse: `Factor.differentiate_log_determinant`.
    """

    mode: Array
    hessian: Hessian
    factor: Factor
    inverse: Hessian


class Expansion(NamedTuple):
    """The second-order expansion at the mode. All but `solution` are differentiable."""

    log_integral: Array
    mode: Array
    hessian: Hessian
    solution: Solution


def expand_integrand(
    integrand: Integrand,
    structure: HessianStructure,
    context: Context,
    previous: Solution | None = None,
) -> Expansion:
    """Laplace's approximation. `previous`, from nearby parameters, only saves time."""
    start = jnp.zeros(integrand.size) if previous is None else previous.mode
    constant_context = lax.stop_gradient(context)
    if integrand.is_quadratic:
        hessian = compute_hessian(integrand, structure, context, jnp.zeros(integrand.size))
        factor, inverse = _factorize(structure, lax.stop_gradient(hessian), previous)
        gradient = compute_gradient(integrand, constant_context, start)[1]
        point = start + factor.solve(structure, gradient)
        mode = _attach_mode(integrand, context, (structure, factor, point))
    else:
        point, factor = _find_mode(integrand, structure, constant_context, start)
        inverse = factor.differentiate_log_determinant(structure)
        mode = _attach_mode(integrand, context, (structure, factor, point))
        hessian = compute_hessian(integrand, structure, context, mode)
    maximum = _attach_maximum(integrand, context, (structure, factor, point))
    log_determinant = _attach_log_determinant(hessian, (structure, factor, inverse))
    log_integral = maximum + (integrand.size * math.log(2 * math.pi) - log_determinant) / 2
    solution = Solution(point, lax.stop_gradient(hessian), factor, inverse)
    return Expansion(log_integral, mode, hessian, solution)


def attach_factor(structure: HessianStructure, expansion: Expansion) -> Factor:
    """The factorization at the mode, with its derivatives."""
    return _attach_result(
        factorize_hessian, expansion.hessian, structure, expansion.solution.factor
    )


def _factorize(
    structure: HessianStructure, hessian: Hessian, previous: Solution | None
) -> tuple[Factor, Hessian]:
    """The Hessian of a linear model does not depend on its coefficients, so it often recurs."""

    def compute() -> tuple[Factor, Hessian]:
        factor = factorize_hessian(structure, hessian)
        return factor, factor.differentiate_log_determinant(structure)

    if previous is None:
        return compute()
    old = previous.hessian
    is_same = (hessian.entries == old.entries).all() & (hessian.border == old.border).all()
    return lax.cond(is_same, lambda: (previous.factor, previous.inverse), compute)


class _SearchState(NamedTuple):
    """The best point, with the step to try from it. `factor` belongs to the last trial."""

    point: Array
    value: Array
    step: Array
    decrement: Array
    damping: Array
    factor: Factor
    evaluation_count: Array
    is_converged: Array


def _find_mode(
    integrand: Integrand, structure: HessianStructure, context: Context, start: Array
) -> tuple[Array, Factor]:
    """Newton's method with backtracking and Levenberg-Marquardt damping."""
    epsilon = get_epsilon()

    def advance(state: _SearchState) -> _SearchState:
        point = state.point + state.step
        value, gradient = compute_gradient(integrand, context, point)
        hessian = compute_hessian(integrand, structure, context, point)
        diagonal = abs(hessian.get_diagonal(structure))
        damped = hessian.add_diagonal(structure, state.damping * (diagonal + (diagonal == 0)))
        factor = factorize_hessian(structure, damped)
        step = factor.solve(structure, gradient)
        decrement = step @ gradient
        is_definite = jnp.isfinite(factor.compute_log_determinant(structure) + decrement)
        is_near = state.decrement < epsilon**0.5
        is_no_worse = value >= state.value - 500 * epsilon * (1 + abs(value))
        is_accepted = jnp.isfinite(value) & (is_no_worse | is_near)
        has_stalled = is_near & (decrement > state.decrement / 4)
        is_close = (decrement < epsilon**TOLERANCE_EXPONENT) | has_stalled
        damping = jnp.where(
            is_definite,
            jnp.where(state.damping > INITIAL_DAMPING / 16, state.damping / DAMPING_FACTOR, 0),
            jnp.maximum(DAMPING_FACTOR * state.damping, INITIAL_DAMPING),
        )
        is_hopeless = ~jnp.isfinite(value) & (state.evaluation_count == 0)
        return _SearchState(
            jnp.where(is_accepted, point, state.point),
            jnp.where(is_accepted, value, state.value),
            jnp.where(is_accepted, jnp.where(is_definite, step, 0), STEP_REDUCTION * state.step),
            jnp.where(is_accepted & is_definite, decrement, np.inf),
            jnp.where(is_accepted, damping, state.damping),
            factor,
            state.evaluation_count + jnp.where(is_hopeless, MAX_EVALUATION_COUNT, 1),
            is_accepted & is_definite & is_close & (state.damping == 0),
        )

    def is_running(state: _SearchState) -> Array:
        return ~state.is_converged & (state.evaluation_count < MAX_EVALUATION_COUNT)

    infinity, zero = jnp.array(np.inf, start.dtype), jnp.zeros((), start.dtype)
    factor = jax.tree.map(jnp.zeros_like, create_empty_solution(structure).factor)
    initial = _SearchState(
        start, -infinity, 0 * start, infinity, zero, factor, jnp.array(0), jnp.array(False)
    )
    state = lax.while_loop(is_running, advance, initial)
    return jnp.where(state.is_converged, state.point + state.step, np.nan), state.factor


def create_empty_solution(structure: HessianStructure) -> Solution:
    """A value for `previous` that starts the search at zero and matches no Hessian."""
    plan, dense_count = structure.elimination, len(structure.dense_indices)

    def create_zeros(*shape: int) -> Any:  # JAX would compile a program for each shape.
        return np.zeros(shape, get_real_dtype())

    border = create_zeros(plan.size, dense_count)
    hessian = Hessian(create_zeros(len(structure.rows)) + np.nan, border)
    core = create_zeros(len(plan.core), len(plan.core))
    sparse = SparseFactor(create_zeros(plan.core_slots.start + 1), core)
    factor = Factor(sparse, border, create_zeros(dense_count, dense_count))
    return Solution(create_zeros(plan.size), hessian, factor, hessian)


type _Mode = tuple[HessianStructure, Factor, Array]
"""Constants: the structure, and the factor and the mode that the search found."""


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _attach_mode(integrand: Integrand, context: Context, found: _Mode) -> Array:
    return found[2]


@partial(_attach_mode.defjvp, symbolic_zeros=True)
def _differentiate_mode(integrand: Integrand, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """The implicit function theorem: H d(mode) = d(gradient)."""
    context, (structure, factor, _) = primals
    mode = _attach_mode(integrand, *primals)
    _, change = _apply_jvp(lambda x: compute_gradient(integrand, x, mode)[1], context, tangents[0])

    def multiply(vector: Array) -> Array:
        return -jax.jvp(lambda x: compute_gradient(integrand, context, x)[1], (mode,), (vector,))[1]

    def solve(_: Any, rhs: Array) -> Array:
        return factor.solve(structure, rhs)

    return mode, lax.custom_linear_solve(multiply, change, solve, symmetric=True)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _attach_maximum(integrand: Integrand, context: Context, found: _Mode) -> Array:
    return integrand.compute_total(context, integrand.split_effects(found[2]))


@partial(_attach_maximum.defjvp, symbolic_zeros=True)
def _differentiate_maximum(integrand: Integrand, primals: Any, tangents: Any) -> Any:
    """The envelope theorem: the first derivative does not need that of the mode."""
    effects = integrand.split_effects(_attach_mode(integrand, *primals))
    return _apply_jvp(lambda x: integrand.compute_total(x, effects), primals[0], tangents[0])


@jax.custom_jvp
def _attach_log_determinant(
    hessian: Hessian, found: tuple[HessianStructure, Factor, Hessian]
) -> Array:
    return found[1].compute_log_determinant(found[0])


@_attach_log_determinant.defjvp
def _differentiate_log_determinant(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (hessian, (structure, _, inverse)), change = primals, tangents[0]
    inverse = _attach_result(_invert_hessian, hessian, structure, inverse)
    slope = inverse.entries @ change.entries + jnp.vdot(inverse.border, change.border)
    return _attach_log_determinant(*primals), slope


def _invert_hessian(structure: HessianStructure, hessian: Hessian) -> Hessian:
    return factorize_hessian(structure, hessian).differentiate_log_determinant(structure)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _attach_result(
    function: Callable[..., Any], hessian: Hessian, structure: HessianStructure, result: Any
) -> Any:
    """`function(structure, hessian)`, whose value `result` is already known."""
    return result


@_attach_result.defjvp
def _differentiate_result(function: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    return jax.jvp(partial(function, primals[1]), primals[:1], tangents[:1])


def _apply_jvp(function: Callable[[Any], Array], primal: Any, tangent: Any) -> tuple[Array, Array]:
    """`jax.jvp` in those leaves of a pytree whose tangents are not symbolic zeros."""
    leaves, structure = jax.tree.flatten(primal)
    changes = dict(enumerate(jax.tree.leaves(tangent)))
    changes = {k: x for k, x in changes.items() if not isinstance(x, SymbolicZero)}

    def call(moved: dict[int, Array]) -> Array:
        return function(
            jax.tree.unflatten(structure, [moved.get(k, x) for k, x in enumerate(leaves)])
        )

    return jax.jvp(call, ({k: leaves[k] for k in changes},), (changes,))
