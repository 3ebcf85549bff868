"""The density of one scalar function g of the parameters.

Write a position as u = origin + T s + τ v, where the columns of T span the level set of g at the
mode, and g rises along v. Then p(x) = ∫ p(u) |det [T v]| / (∂g/∂τ) ds, with τ solving g(u) = x.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.arrays import get_epsilon
from jaxbayes.errors import Error
from jaxbayes.integration.adaptive import integrate_adaptively
from jaxbayes.integration.boxes import IntegrandValues, build_grid, build_product_rule, take_rows
from jaxbayes.integration.partition import Modes, build_initial_partition
from jaxbayes.integration.posterior_integral import PosteriorIntegral
from jaxbayes.model import Program

# By the dimension of the posterior.
GRID_SIZES = (0, 201, 101, 101, 41)
TOLERANCES = (0, 1e-12, 1e-8, 1e-5, 1e-3)
MAX_BISECTION_COUNT = 80


@dataclass(frozen=True, eq=False)
class Marginal:
    """The marginal posterior of one scalar.

    Attributes:
        values: Values of the scalar.
        density: The density at each, or for a discrete parameter the probability.
        error: A bound on the absolute error of each density.
    """

    values: np.ndarray
    density: np.ndarray
    error: np.ndarray


def compute_discrete_marginal(
    posterior: PosteriorIntegral, name: str, index: int, at: np.ndarray | None
) -> Marginal:
    """The probabilities of one element of a discrete parameter."""
    by_piece = posterior.joint.discrete[name].reshape(posterior.joint.piece_count, -1)[:, index]
    values, indices = np.unique(by_piece, return_inverse=True)
    results = posterior.integral
    p, error = (
        np.bincount(indices, x[:, 0]) / results.value.sum() for x in (results.value, results.error)
    )
    error += p * posterior.log_total.error
    if at is None:
        return Marginal(values, p, error)
    nearest = np.searchsorted(values, at).clip(max=len(values) - 1)
    return Marginal(at, *(x[nearest] * (values[nearest] == at) for x in (p, error)))


def compute_continuous_marginal(
    posterior: PosteriorIntegral, name: str, index: int, at: np.ndarray | None
) -> Marginal:
    """The density of one element of a continuous parameter or derived value."""
    joint, modes = posterior.joint, posterior.partition.modes
    dimension = joint.dimension
    slopes = joint.compile(partial(_compute_value_and_gradient, name), ("slopes", name))
    piece, points, weights = sample_nodes(posterior)
    piece, points = np.append(modes.piece[0], piece), np.vstack([modes.center[0], points])
    g, gradients = joint.map(slopes, piece, points, np.full(len(piece), index))
    basis = _build_basis(modes.axes[0], gradients, name)
    at = _build_value_grid(g[1:], weights, GRID_SIZES[dimension]) if at is None else at

    # Each value, with each piece that matters, is one piece of the new integral.
    pieces, piece_of_mode = np.unique(modes.piece, return_inverse=True)
    origin, inverse = modes.center[0], np.linalg.inv(basis)
    solver = joint.compile(partial(_solve_level, name), ("level", name))

    def solve(indices: np.ndarray, s: np.ndarray, guess: np.ndarray) -> tuple[np.ndarray, ...]:
        value, piece = np.divmod(indices, len(pieces))
        base = origin + s @ basis[:, :-1].T
        direction, element = np.broadcast_to(basis[:, -1], base.shape), np.full(len(s), index)
        t, slope = joint.map(solver, pieces[piece], base, direction, element, at[value], guess)
        return t, slope, pieces[piece], base + np.sinh(t)[:, None] * direction

    all_indices = np.arange(len(at) * len(pieces))
    guesses, slope, *_ = solve(
        all_indices, np.zeros((len(all_indices), dimension - 1)), np.zeros(len(all_indices))
    )
    guesses[np.isnan(slope)] = 0

    def integrand(indices: np.ndarray, s: np.ndarray) -> IntegrandValues:
        _, slope, piece, u = solve(indices, s, guesses[indices])
        values = joint(piece, u)
        log_density = values.log_density - np.log(slope)
        return values._replace(log_density=np.where(log_density < np.inf, log_density, -np.inf))

    spread = inverse[:-1] @ modes.axes
    slices = Modes(
        (np.arange(len(at))[:, None] * len(pieces) + piece_of_mode).ravel(),
        np.tile((modes.center - origin) @ inverse[:-1].T, (len(at), 1)),
        np.tile(np.linalg.qr(spread.mT, "r").mT, (len(at), 1, 1)),
    )
    tolerance = max(TOLERANCES[dimension], posterior.noise)
    partition = build_initial_partition(integrand, slices, tolerance)
    results = integrate_adaptively(
        integrand, partition.maps, partition.boxes, tolerance, posterior.effort / 2
    )
    unit = np.exp(results.log_unit + np.linalg.slogdet(basis)[1] - posterior.log_total.value)
    density, error = (unit * x.reshape(len(at), -1).sum(1) for x in (results.value, results.error))
    omitted = posterior.tolerance * density.max() * (len(pieces) < joint.piece_count)
    return Marginal(at, density, error + density * posterior.log_total.error + omitted)


def sample_nodes(posterior: PosteriorIntegral, size: int = 4000) -> tuple[np.ndarray, ...]:
    """Weighted nodes that represent the posterior, oversampled in its tails."""
    boxes, results = posterior.integral.boxes, []
    rule = build_product_rule(posterior.joint.dimension)
    step = max(2**18 // len(rule.weights), 1)
    for k in range(0, len(boxes.piece), step):
        part = take_rows(boxes, slice(k, k + step))
        points, log_jacobian = build_grid(posterior.partition.maps, part)
        piece = np.repeat(part.piece, len(rule.weights))
        log_f = (
            posterior.joint(piece, points).log_density.reshape(log_jacobian.shape) + log_jacobian
        )
        volume = (part.high - part.low).prod(1, keepdims=True)
        weight = (np.exp(log_f - posterior.log_total.value) * rule.weights * volume).ravel()
        results.append([x[weight > 1e-12] for x in (piece, points, np.sqrt(weight))])
    piece, points, root = map(np.concatenate, zip(*results, strict=True))
    chosen = np.searchsorted(root.cumsum(), (np.arange(size) + 0.5) / size * root.sum())
    return piece[chosen], points[chosen], root[chosen]


def _build_basis(axes: np.ndarray, gradients: np.ndarray, name: str) -> np.ndarray:
    """The matrix [T v], from the gradients of g at the mode and then all over the posterior."""
    normal = gradients[0] @ axes
    if np.linalg.norm(normal) > 0:
        tangents = axes @ np.linalg.svd(normal[None])[2][1:].T
        coordinates = np.diag(np.linalg.norm(axes, axis=1) * np.sign(gradients[0]))
        for direction in (axes @ normal / np.linalg.norm(normal), *coordinates):
            if (gradients @ direction > 0).all():
                return np.column_stack([tangents, direction])
    raise Error(
        f"A marginal density needs a direction in which {name!r} always rises, and none was found. "
        f"Use expectation() with an indicator function for its probabilities, or use jb.sample."
    )


def _build_value_grid(values: np.ndarray, weights: np.ndarray, size: int) -> np.ndarray:
    """Points that span the posterior: half spaced evenly, and half by its quantiles."""
    values, indices = np.unique(values, return_inverse=True)
    weights = np.bincount(indices, weights) / weights.sum()
    below = weights.cumsum() - weights / 2
    inside = slice(max(np.searchsorted(below, 1e-5) - 1, 0), np.searchsorted(below, 1 - 1e-5) + 1)
    values, odds = values[inside], np.log(below / (1 - below).clip(1e-16))[inside]
    rank = sum((x - x[0]) / (x[-1] - x[0]) for x in (values, odds))
    return np.interp(np.linspace(0, 2, size), rank, values)


def _compute_element(
    name: str, program: Program, data: Any, discrete: Any, u: Any, index: Any
) -> jax.Array:
    value = program.trace_unconstrained(u, data, discrete).values[name]
    return jnp.ravel(value).astype(float)[index.astype(int)]


def _compute_value_and_gradient(
    name: str, program: Program, data: Any, discrete: Any, *point: Any
) -> Any:
    return jax.value_and_grad(partial(_compute_element, name, program, data, discrete))(*point)


def _solve_level(name: str, program: Program, data: Any, discrete: Any, *point: Any) -> Any:
    """The t at which g(base + sinh(t) way) = x, by bisection, and ∂g/∂τ; NaN if there is none.

    The guess is already right if g depends on one coordinate alone, as most parameters do.
    """
    base, direction, index, x, guess = point
    g = partial(_compute_element, name, program, data, discrete, index=index)

    def evaluate(t: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        value, gradient = jax.value_and_grad(g)(base + jnp.sinh(t) * direction)
        slope = jnp.where(direction == 0, 0, gradient) @ direction
        rounding = get_epsilon() * (abs(x) + slope * jnp.cosh(t) * (1 + abs(t)))
        return value - x, slope, abs(value - x) / rounding

    def bisect(state: Any) -> Any:
        steps, low, high, t, (excess, _, _) = state
        is_high = jnp.where(jnp.isnan(excess), t > guess, excess > 0)
        low, high = jnp.where(is_high, low, t), jnp.where(is_high, t, high)
        stride = jnp.where(is_high, -1, 1) * (0.25 + abs(t - guess))
        t = jnp.where(jnp.isfinite(high - low), (low + high) / 2, (t + stride).clip(-300, 300))
        return steps + 1, low, high, t, evaluate(t)

    def should_continue(state: Any) -> jax.Array:
        return (state[0] < MAX_BISECTION_COUNT) & ~(state[-1][2] < 64)

    start = (0, guess - np.inf, guess + np.inf, guess, evaluate(guess))
    *_, t, (excess, slope, scaled_residual) = jax.lax.while_loop(should_continue, bisect, start)
    t -= excess / (slope * jnp.cosh(t))  # One Newton step gives the last digits.
    return t, jnp.where(scaled_residual < get_epsilon() ** -0.5, slope, np.nan)
