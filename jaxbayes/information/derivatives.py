"""Scores and information matrices of a function of one parameter vector θ.

Each function takes an optional `basis`, whose columns are directions in θ, and then gives its
result in those coordinates: Bᵀ I B. That is more accurate than multiplying afterwards. Derivatives
go forwards along the columns, `batch_size` at a time, so memory is linear in the observations.
A function that has only reverse mode, as a `custom_vjp` does, gets central differences instead.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxbayes.arrays import Numbers, as_real
from jaxbayes.distributions import Distribution
from jaxbayes.information.differences import (
    compute_differences,
    linearize,
    select_forward_function,
)
from jaxbayes.information.families import require_formula, squared_length


def score(log_likelihood: Callable[[Array], Array], theta: Numbers) -> Array:
    """The gradient of the log likelihood, which may be a total or one term for each observation."""
    return jax.grad(lambda theta: jnp.sum(log_likelihood(theta)))(as_real(theta))


def scores(
    terms: Callable[[Array], Array],
    theta: Numbers,
    basis: Numbers | None = None,
    batch_size: int | None = None,
) -> Array:
    """The score of each observation, of shape (n, p), from the n terms of the log likelihood."""
    linear = linearize(lambda theta: terms(theta).ravel(), as_real(theta), _get_basis(theta, basis))
    return along(linear.apply, linear.directions, batch_size).T


def expansion(
    function: Callable[[Array], Array],
    theta: Numbers,
    basis: Numbers | None = None,
    batch_size: int | None = None,
) -> tuple[Array, Array, Array]:
    """The value, the gradient and the negative Hessian, from one pass through the function."""
    theta, basis = as_real(theta), _get_basis(theta, basis)
    forward = select_forward_function(function, theta)
    total = jax.value_and_grad(lambda theta: jnp.sum((forward or function)(theta)))
    if forward:
        (value, gradient), jvp = jax.linearize(total, theta)
        curvature = along(lambda direction: jvp(direction)[1], basis, batch_size) @ basis
    else:
        (value, gradient), (_, derivatives) = compute_differences(total, theta, basis)
        curvature = derivatives @ basis
    return value, gradient @ basis, -(curvature + curvature.T) / 2


def observed(
    log_likelihood: Callable[[Array], Array],
    theta: Numbers,
    basis: Numbers | None = None,
    batch_size: int | None = None,
) -> Array:
    """The observed information, −∂²ℓ/∂θ∂θᵀ."""
    return expansion(log_likelihood, theta, basis, batch_size)[2]


def outer(
    terms: Callable[[Array], Array],
    theta: Numbers,
    basis: Numbers | None = None,
    batch_size: int | None = None,
) -> Array:
    """The outer product of gradients (OPG, or BHHH) information, Σ sᵢ sᵢᵀ."""
    matrix = scores(terms, theta, basis, batch_size)
    return matrix.T @ matrix


def expected(
    law: Callable[[Array], Distribution | Sequence[Distribution]],
    theta: Numbers,
    basis: Numbers | None = None,
    batch_size: int | None = None,
) -> Array:
    """The expected information Σ Jᵢᵀ Iᵢ Jᵢ, exactly.

    Iᵢ is the information of observation i in its family's own parameters, and Jᵢ is their Jacobian
    with respect to θ.

    Args:
        law: Maps θ to the distribution of the observations, one batch element for each, or to a
            list of distributions of independent parts of the data.
        theta: The parameter vector.
        basis: Directions in θ, as columns.
        batch_size: How many directions to take at once. By default, all.

    Example:
        ```python
        information.expected(lambda theta: dist.Poisson(theta[0]).expand(10), [4.0])  # [[2.5]]
        ```
    """

    def build_distributions(theta: Array) -> list[Distribution]:
        result = law(theta)
        parts = [result] if isinstance(result, Distribution) else result
        return [require_formula(part) for part in parts]

    linear = linearize(build_distributions, as_real(theta), _get_basis(theta, basis))

    def compute_half_quadratic_form(direction: Array) -> Array:
        total = jnp.zeros(())
        for distribution, tangent in zip(linear.value, linear.apply(direction), strict=True):
            forms = squared_length(distribution, tangent)
            total += jnp.sum(forms) * (
                math.prod(distribution.batch_shape) / max(jnp.size(forms), 1)
            )
        return total / 2

    # The gradient of vᵀ I v / 2 is I v.
    matrix = (
        along(jax.grad(compute_half_quadratic_form), linear.directions, batch_size)
        @ linear.directions
    )
    return (matrix + matrix.T) / 2


def along(function: Callable[[Array], Any], basis: Numbers, batch_size: int | None = None) -> Any:
    """Map a function over the columns of `basis`, and stack the results along a first axis."""
    if batch_size is None or batch_size >= basis.shape[1]:
        return jax.vmap(function)(basis.T)
    # Batches of one size, the last padded with zeros: a remainder would be compiled separately.
    count = basis.shape[1]
    size = math.ceil(count / math.ceil(count / batch_size))
    results = jax.lax.map(function, jnp.pad(basis.T, ((0, -count % size), (0, 0))), batch_size=size)
    return jax.tree.map(lambda x: x[:count], results)


def _get_basis(theta: Numbers, basis: Numbers | None) -> Numbers:
    return jnp.eye(len(theta)) if basis is None else as_real(basis)
