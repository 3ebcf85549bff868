"""Scatter-adds that are rewritten as sorted segment sums."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxbayes._jaxpr.flat import bind_inputs, trace_function
from jaxbayes._jaxpr.hoisting import get_varying_operations, hoist_invariants
from jaxbayes._jaxpr.scatter import sort_scatter_adds

pytestmark = pytest.mark.usefixtures("accelerator_path")


def compile_rewritten(function, *arguments):
    flat = sort_scatter_adds(trace_function(function, *arguments))
    names = {operation.name for operation in get_varying_operations(flat)}
    assert names.isdisjoint({"scatter-add", "sort", "cumsum"})
    return jax.jit(lambda *inputs: flat.evaluate(flat.outputs, bind_inputs(flat.inputs, inputs)))


@pytest.mark.parametrize("row_count, group_count", [(5, 3), (919, 85), (6000, 2000), (300, 5000)])
def test_segment_sum_equals_bincount_for_any_group_sizes(row_count, group_count):
    rng = np.random.default_rng(0)
    values = rng.integers(-1000, 1000, row_count).astype(float)  # so that every sum is exact
    function = compile_rewritten(
        lambda group, x: jnp.zeros(group_count).at[group].add(x), np.zeros(row_count, int), values
    )
    groups = [np.full(row_count, 0), np.full(row_count, group_count - 1)]
    groups += [np.arange(row_count) // size % group_count for size in (1, 8, 9, 17, 65)]
    for concentration in (1e-3, 1e-2, 0.1, 10):
        weights = rng.dirichlet(np.full(group_count, concentration))
        groups.append(rng.choice(group_count, row_count, p=weights))
    for group in groups:
        expected = np.bincount(group, values, group_count)
        np.testing.assert_array_equal(function(group, values), expected)


@pytest.mark.parametrize(
    "read",
    [
        lambda x, index: x[index],
        lambda x, index: x[:, index % 3],
        lambda x, index: x[index, index % 3],
        lambda x, index: x[index.reshape(3, 4), 1:],
        lambda x, index: x.at[index + 3].get(mode="fill", fill_value=0),
        lambda x, index: x.at[index + 3].get(mode="clip"),
        lambda x, index: jnp.take_along_axis(x, index.reshape(6, 2) % 3, axis=1),
    ],
)
def test_gradient_of_indexing_is_unchanged(read):
    rng = np.random.default_rng(0)
    index, x = rng.integers(-2, 6, 12), rng.normal(size=(6, 3))
    gradient = jax.grad(lambda index, x: jnp.sin(read(x, index).cumsum()).sum() ** 2, argnums=1)
    flat = sort_scatter_adds(trace_function(gradient, index, x))
    assert "scatter-add" not in {operation.name for operation in get_varying_operations(flat)}
    actual = jax.jit(lambda *inputs: flat.evaluate(flat.outputs, bind_inputs(flat.inputs, inputs)))
    np.testing.assert_allclose(actual(index, x), jax.jit(gradient)(index, x), atol=1e-12)


def test_nonfinite_update_stays_in_its_own_group():
    group, values = np.array([2, 0, 1, 2]), np.array([1.0, np.nan, np.inf, 2.0])
    function = compile_rewritten(lambda group, x: jnp.ones(4).at[group].add(x), group, values)
    np.testing.assert_array_equal(function(group, values), [np.nan, np.inf, 4, 1])


def test_indices_may_change_in_the_loop():
    def sum_by_label(x, labels):
        return jnp.zeros(3).at[labels].add(x)

    x, labels = np.array([1.0, 2.0, 4.0, 8.0]), np.array([[0, 2, 2, 0], [1, 1, 1, 2]])
    body = hoist_invariants(trace_function(sum_by_label, x, labels[0]), x)
    assert "scatter" not in str(jax.make_jaxpr(body)(labels[0]))
    np.testing.assert_array_equal(jax.jit(jax.vmap(body))(labels), [[9, 0, 6], [0, 7, 8]])


def test_custom_derivative_survives_the_rewrite():
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(lambda primals, tangents: (primals[0], 3 * tangents[0]))

    def compute_total(group, x):
        return identity(jnp.zeros(2).at[group].add(x))[1]

    group, x = np.array([1, 0, 1]), np.ones(3)
    body = hoist_invariants(trace_function(compute_total, group, x, keep_derivatives=True), group)
    np.testing.assert_array_equal(jax.jit(jax.grad(body))(x), [3, 0, 3])
