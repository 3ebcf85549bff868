"""A function read off its flat, hoisted and rewritten, is still the same function."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.ode import odeint

from jaxbayes import random
from jaxbayes._jaxpr import cpu_rewrites
from jaxbayes._jaxpr.flat import bind_inputs, trace_function
from jaxbayes._jaxpr.hoisting import attach_gradient, get_varying_operations, hoist_invariants

RNG = np.random.default_rng(0)
FIXED, VARYING = np.array([0.5, 1.0, 2.0]), np.array([0.3, -0.2, 0.7])


def run_unoptimized(function, *arguments):
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})(*arguments)


def hoisted(function, fixed, varying):
    flat = trace_function(function, fixed, varying)
    return run_unoptimized(
        lambda fixed, varying: hoist_invariants(flat, fixed)(varying), fixed, varying
    )


@jax.custom_vjp
def with_a_false_slope(x):
    return x


with_a_false_slope.defvjp(lambda x: (x, None), lambda _, g: (7 * g,))


def on_host(x):
    return jax.pure_callback(np.exp, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def printing(c, x):
    jax.debug.print("{}", x[0])
    return c * x


def root(c):
    return lax.while_loop(lambda r: abs(r * r - c) > 1e-12, lambda r: (r + c / r) / 2, c)


TALL = RNG.normal(size=(5, 3))
KEYS = jax.random.key(1), random.key(2)
UNUSUAL_PROGRAMS = {
    "ode": lambda c, x: odeint(lambda y, t, x: -x * y, c, jnp.array([0.0, 1.0]), x)[1],
    "custom_vjp": lambda c, x: c * with_a_false_slope(x),
    "custom_jvp": lambda c, x: jax.nn.relu(x) + jnp.logaddexp(c, x),
    "while": lambda c, x: root(c[2]) * x + root(lax.stop_gradient(x[0])),
    "scan and cond": lambda c, x: lax.scan(
        lambda a, b: (lax.cond(b > 0, jnp.sin, jnp.cos, a + b), a), c[0], x
    )[1],
    "callback": lambda c, x: on_host(c) * x + on_host(lax.stop_gradient(x)),
    "print": printing,
    "keys": lambda c, x: sum(jax.random.uniform(key, (3,)) for key in KEYS) * x,
    "checkpoint": lambda c, x: jax.checkpoint(lambda x: jnp.sin(c * x))(x),
    "solve": lambda c, x: jnp.linalg.solve(jnp.diag(c) + jnp.outer(x, x), c),
    "constant": lambda c, x: c,
    "tall constant": lambda c, x: TALL @ x + (TALL * x)[:, 1],
    "tall from the data": lambda c, x: (TALL * c) @ x + (TALL * c * x)[:, 1],
}


@pytest.mark.parametrize("case", UNUSUAL_PROGRAMS)
def test_hoisting_preserves_unusual_programs(case):
    function = jax.value_and_grad(
        lambda c, x: jnp.sum(UNUSUAL_PROGRAMS[case](c, x) ** 2), argnums=1
    )
    actual, expected = hoisted(function, FIXED, VARYING), run_unoptimized(function, FIXED, VARYING)
    np.testing.assert_allclose(np.hstack(actual), np.hstack(expected), rtol=1e-12)


def test_a_custom_derivative_is_kept_on_request():
    flat = trace_function(with_a_false_slope, 1.0, keep_derivatives=True)
    assert jax.grad(lambda x: flat.evaluate(flat.outputs, bind_inputs(flat.inputs, x)))(1.0) == 7


def test_work_on_fixed_values_leaves_the_loop():
    flat = trace_function(lambda c, x: jnp.exp(c) * jnp.sin(x), FIXED, VARYING)
    assert [operation.name for operation in get_varying_operations(flat)] == ["sin", "mul"]


def test_with_gradient_obeys_the_chain_rule():
    function = attach_gradient(lambda x: (jnp.sum(x**2), 2 * x))
    np.testing.assert_allclose(
        run_unoptimized(jax.grad(lambda x: 3 * function(2 * x)), FIXED), 24 * FIXED
    )


def test_products_with_tall_matrices():
    def products(tall, v):
        wide = jnp.outer(v, v)
        pairs = jnp.einsum("ij,ij->", tall, tall * v), jnp.einsum("ij,ij->j", tall, tall * v)
        return tall @ v, (tall @ v) @ tall, tall @ wide, wide @ tall.T, (tall * v).T @ tall, pairs

    tall = RNG.normal(size=(7, 3))
    actual, expected = hoisted(products, tall, VARYING), run_unoptimized(products, tall, VARYING)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-12)


@pytest.mark.parametrize("shape", [(1, 1), (2, 4, 4), (cpu_rewrites.MAX_LOOPED_SIZE,) * 2])
def test_looped_cholesky(shape):
    half = RNG.normal(size=shape)
    matrix = half @ half.mT + np.eye(shape[-1])

    def factors(_, matrix):
        # Only the lower triangle may be read.
        spoilt = jnp.where(np.tri(shape[-1]), matrix, np.nan)
        return lax.linalg.cholesky(spoilt, symmetrize_input=False), jnp.linalg.cholesky(-matrix)

    factor, impossible = hoisted(factors, 0.0, matrix)
    np.testing.assert_allclose(factor, np.linalg.cholesky(matrix), atol=1e-12)
    assert np.isnan(np.diagonal(impossible, 0, -2, -1)).all()


@pytest.mark.parametrize("batch", [(), (2,)])
def test_looped_triangular_solve_in_every_mode(batch):
    names = "left_side", "lower", "transpose_a", "unit_diagonal"
    modes = [dict(zip(names, x, strict=True)) for x in itertools.product([False, True], repeat=4)]
    a, b = RNG.normal(size=(*batch, 4, 4)) + 3 * np.eye(4), RNG.normal(size=(*batch, 4, 3))

    def solutions(b, a):
        return [lax.linalg.triangular_solve(a, b if m["left_side"] else b.mT, **m) for m in modes]

    for mode, x in zip(modes, hoisted(solutions, b, a), strict=True):
        t = np.tril(a) if mode["lower"] else np.triu(a)
        t = np.where(np.eye(4), 1, t) if mode["unit_diagonal"] else t
        t, x = t.mT if mode["transpose_a"] else t, np.asarray(x)
        np.testing.assert_allclose(t @ x if mode["left_side"] else (x @ t).mT, b, atol=1e-12)
