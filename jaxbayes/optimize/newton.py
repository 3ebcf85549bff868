"""Newton's method with a backtracking line search (Nocedal and Wright 2006, sections 3.1 and 3.4).

It is written once for two drivers. Under `jit` or `vmap` it is a compiled loop. On concrete numbers
it is a Python loop in NumPy, so that nothing but the objective has to be compiled.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.arrays import Numbers, get_epsilon, get_namespace, is_traced

type DerivativeFunction = Callable[[Numbers, Numbers], tuple[Numbers, Numbers, Numbers]]
"""`(x, basis)` to the value, gradient and negative Hessian of z ↦ f(x + basis z) at z = 0."""

SUFFICIENT_GAIN = 0.1
"""The Armijo constant."""
MAX_LOG_STEP = 4.0
"""A longer step in a logarithm or a logit can land where the objective is flat."""


class NewtonResult(NamedTuple):
    """The state of Newton's method. Derivatives are in the coordinates of its basis.

    Attributes:
        position: The best point so far.
        value: The objective there; −inf if it, or a derivative, was not finite at the start.
        gradient: The gradient g.
        information: The negative Hessian H.
        root: A matrix R with R Rᵀ = H⁻¹, once the eigenvalues of H are made positive.
        decrement: gᵀ H⁻¹ g, the squared distance to the maximum in standard errors.
        is_definite: Whether H is positive definite to working precision.
        is_curvature_stable: Whether the last step left the diagonal of H⁻¹ almost unchanged. It
            never does towards a supremum that is not attained.
        length: The fraction of a Newton step to be tried next.
        evaluation_count: The number of calls of the objective.
        is_done: Whether the run has converged or stalled.
    """

    position: Numbers
    value: Numbers
    gradient: Numbers
    information: Numbers
    root: Numbers
    decrement: Numbers
    is_definite: Numbers
    is_curvature_stable: Numbers
    length: Numbers
    evaluation_count: Numbers
    is_done: Numbers

    @staticmethod
    def from_start(start: Numbers, direction_count: int) -> "NewtonResult":
        """The state before the first evaluation."""
        zeros, zero, false = (
            np.zeros((direction_count,) * 2, start.dtype),
            start.dtype.type(0),
            np.False_,
        )
        gradient = np.zeros(direction_count, start.dtype)
        return NewtonResult(
            start,
            zero - np.inf,
            gradient,
            zeros,
            zeros,
            zero,
            false,
            false,
            zero,
            np.int32(0),
            false,
        )

    @property
    def is_regular(self) -> Numbers:
        """Whether this is a regular maximum, with H conditioned well enough to be inverted."""
        inflation = (self.root**2).sum(-1) * self.information.diagonal()
        is_accurate = (inflation < get_epsilon() ** -0.4).all()
        is_stationary = self.decrement < get_epsilon() ** 0.6
        return (
            self.is_done & self.is_definite & self.is_curvature_stable & is_stationary & is_accurate
        )


def run_newton(
    compute_derivatives: DerivativeFunction,
    start: Numbers,
    basis: Numbers | None = None,
    *,
    is_constrained: Numbers = False,
    max_evaluations: Numbers = 300,
    tolerance: float | None = None,
) -> NewtonResult:
    """Find a local maximum of a log density. It never raises: read `is_regular`.

    Steps and tolerances are in standard errors, so the units of the coordinates do not matter.
    Where `compute_derivatives` gives the expected information, this is Fisher scoring.

    Args:
        compute_derivatives: For instance `partial(information.expansion, f)`.
        start: The first point. If it is traced, the loop is compiled.
        basis: The directions in which to move, as columns. By default, every coordinate.
        is_constrained: Which coordinates are logarithms, or the like, of constrained values. Their
            steps are kept short, since a long one lands where the objective is flat.
        max_evaluations: The most calls of `compute_derivatives`.
        tolerance: The decrement at which to stop when the curvature does not settle.
    """
    eps = get_epsilon()
    basis = np.eye(len(start), dtype=start.dtype) if basis is None else basis
    limit = eps**0.6 if tolerance is None else tolerance

    def take_step(state: NewtonResult) -> NewtonResult:
        step = basis @ (state.root @ (state.gradient @ state.root))
        length = state.length * compute_step_fraction(
            state.length * step, state.position, is_constrained
        )
        trial = _evaluate_trial(
            state, state.position + length * step, compute_derivatives, basis, eps
        )
        gain, predicted_gain = trial.value - state.value, length * state.decrement
        # Near the maximum, rounding hides gains that a shrinking gradient still shows.
        rounding = 500 * eps * (1 + abs(state.value))
        allowance = rounding + 1e-3 * (trial.decrement < state.decrement / 2)
        is_first = state.evaluation_count == 0
        is_better = (trial.value > -np.inf) & (
            is_first | (gain >= SUFFICIENT_GAIN * predicted_gain - allowance)
        )
        # Quadratic interpolation of the step length, clipped to [0.1, 0.5].
        shrink = 0.5 / (1 - gain / predicted_gain)
        shrink = _select(shrink > 0.1, _select(shrink < 0.5, shrink, 0.5), 0.1)
        retry = state._replace(
            length=length * shrink,
            evaluation_count=trial.evaluation_count,
            is_done=~(predicted_gain > rounding),
        )
        is_done = ~is_first & _has_converged(state, trial, limit, eps)
        return _select(is_better, trial._replace(is_done=is_done), retry)

    def should_continue(state: NewtonResult) -> Numbers:
        return ~state.is_done & (state.evaluation_count < max_evaluations)

    state = NewtonResult.from_start(start, basis.shape[1])
    if is_traced(start):
        return jax.lax.while_loop(should_continue, take_step, state)
    with np.errstate(all="ignore"):
        while should_continue(state):
            state = take_step(state)
    return state


def compute_step_fraction(step: Numbers, position: Numbers, is_constrained: Numbers) -> Numbers:
    """The fraction of a step to take: a constrained coordinate may move by 4, or double."""
    xp = get_namespace(step)
    excess = is_constrained * abs(step) / xp.maximum(MAX_LOG_STEP, abs(position))
    return 1 / excess.max(initial=1.0)


def _evaluate_trial(
    state: NewtonResult,
    position: Numbers,
    compute_derivatives: DerivativeFunction,
    basis: Numbers,
    eps: float,
) -> NewtonResult:
    xp = get_namespace(position)
    value, gradient, information = compute_derivatives(position, basis)
    is_finite = xp.isfinite(value + gradient.sum() + information.sum())
    safe = _select(is_finite, information, state.information)
    root, is_definite = compute_inverse_root(safe, floor=1000 * eps)
    whitened = gradient @ root
    change = (root * root).sum(1) / (state.root * state.root).sum(1)
    return NewtonResult(
        position,
        _select(is_finite, value, value.dtype.type(-np.inf)),
        gradient,
        information,
        root,
        whitened @ whitened,
        is_definite,
        is_curvature_stable=(abs(change - 1) < 0.01).all(),
        length=value.dtype.type(1),
        evaluation_count=state.evaluation_count + 1,
        is_done=np.False_,
    )


def _has_converged(
    before: NewtonResult, after: NewtonResult, tolerance: float, eps: float
) -> Numbers:
    has_stalled = (before.decrement < eps ** (1 / 3)) & (after.decrement > 0.98 * before.decrement)
    is_flattening = (before.decrement < tolerance) & (after.decrement <= before.decrement)
    is_flattening &= (after.information.diagonal() >= 0).all()
    return _select(after.is_curvature_stable, (after.decrement < eps) | has_stalled, is_flattening)


def equilibrate_matrix(matrix: Numbers) -> tuple[Numbers, Numbers]:
    """D A D with a diagonal of ±1 (or 0), and the diagonal of D."""
    size = abs(matrix.diagonal())
    scale = 1 / get_namespace(size).sqrt(size + (size == 0))
    return scale[:, None] * matrix * scale, scale


def compute_inverse_root(matrix: Numbers, floor: float) -> tuple[Numbers, Numbers]:
    """R with R Rᵀ = A⁻¹, and whether A is positive definite.

    If it is not, its scaled eigenvalues are replaced by their sizes, of at least `floor`. A step
    along R Rᵀ g then goes uphill, and away from saddle points.
    """
    xp = get_namespace(matrix)
    scaled, scale = equilibrate_matrix(matrix)
    root = _invert_cholesky(scaled).T
    is_definite = (root * root).sum() < 1 / floor

    def compute_eigen_root(state: tuple[Numbers, Numbers]) -> tuple[Numbers, Numbers]:
        values, vectors = xp.linalg.eigh(state[0])
        return vectors / xp.sqrt(xp.maximum(abs(values), floor)), np.True_

    if is_traced(matrix):
        # Under vmap a cond runs both branches, but a loop runs only if some member needs it.
        # The matrix is in the state, or XLA would hoist the decomposition out of the loop.
        state = jnp.where(is_definite, root, scaled), is_definite
        root, _ = jax.lax.while_loop(lambda state: ~state[1], compute_eigen_root, state)
    elif not is_definite:
        root, _ = compute_eigen_root((scaled, is_definite))
    return scale[:, None] * root, is_definite


def _invert_cholesky(matrix: Numbers) -> Numbers:
    """L⁻¹ for A = L Lᵀ, or NaN if there is no such L."""
    if is_traced(matrix):
        factor = jax.lax.linalg.cholesky(matrix, symmetrize_input=False)
        identity = np.eye(len(matrix), dtype=matrix.dtype)
        return jax.lax.linalg.triangular_solve(factor, identity, left_side=True, lower=True)
    try:
        return np.linalg.inv(np.linalg.cholesky(matrix))
    except np.linalg.LinAlgError:
        return np.full_like(matrix, np.nan)


def _select(condition: Numbers, on_true: Any, on_false: Any) -> Any:
    if is_traced(condition):
        return jax.tree.map(lambda a, b: jnp.where(condition, a, b), on_true, on_false)
    return on_true if condition else on_false
