"""Scatter-adds as sorted segment sums, which are deterministic on a GPU.

The gradient of `effect[group]` is a scatter-add. A GPU runs it with atomic additions, whose order,
and so whose rounding, changes from run to run. XLA's deterministic form sorts the indices and makes
log2(n) passes over the updates in every call. Here the work on the indices is separate from that on
the updates. For indices in the data it is hoisted out of the sampler's loop, which keeps only a few
gathers and row sums.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxbayes._jaxpr.compilation import is_cpu_backend
from jaxbayes._jaxpr.flat import FlatJaxpr, Operation, bind_inputs, trace_function

MIN_ROW_WIDTH = 8
"""Each level of a segment sum leaves at most this fraction (1/8) of its values to the next."""
MIN_TABLE_SIZE = 4096
"""Reading a smaller table for each of 1,000 chains takes less time than launching a kernel."""


def sort_scatter_adds(flat: FlatJaxpr) -> FlatJaxpr:
    """On an accelerator, rewrite each scatter-add whose result depends on the order of addition."""
    if is_cpu_backend() or not any(map(_is_order_dependent, flat.operations)):
        return flat

    shapes = jax.tree.map(lambda node: jax.ShapeDtypeStruct(node.shape, node.dtype), flat.inputs)
    return trace_function(functools.partial(_evaluate, flat), *shapes, keep_derivatives=True)


def call_with_sorted_scatter_adds[T](function: Callable[..., T], *arguments: Any) -> T:
    """Return `function(*arguments)`, with the same rewrite. Call it inside a trace."""
    if is_cpu_backend():
        return function(*arguments)
    return _evaluate(trace_function(function, *arguments, keep_derivatives=True), *arguments)


def _evaluate(flat: FlatJaxpr, *inputs: Any) -> Any:
    def apply_scatter_add(operation: Operation, *arguments: Array) -> Array:
        apply: Any = _add_sorted if _is_order_dependent(operation) else Operation.apply
        return apply(operation, *arguments)

    known, rules = bind_inputs(flat.inputs, inputs), {"scatter-add": apply_scatter_add}
    return flat.evaluate(flat.outputs, known, rules, with_effects=True)


def _is_order_dependent(operation: Operation) -> bool:
    return (
        operation.name == "scatter-add"
        and not operation.params["unique_indices"]
        and jnp.issubdtype(operation.outputs[0].dtype, jnp.inexact)
        and all(math.prod(node.shape) for node in operation.inputs)
    )


def _add_sorted(operation: Operation, operand: Array, indices: Array, updates: Array) -> Array:
    destinations = _compute_destinations(operation, operand, indices, updates).ravel()
    destinations, order = lax.sort_key_val(destinations, lax.iota(jnp.int32, updates.size))
    bounds = _count_smaller(destinations, operand.size + 1)
    # The barrier keeps XLA from recomputing an update for every table entry that reads it.
    values = lax.optimization_barrier(updates).ravel()
    totals = _sum_segments(values, order, bounds[:-1], jnp.diff(bounds))
    return operand + totals.reshape(operand.shape)


def _compute_destinations(
    operation: Operation, operand: Array, indices: Array, updates: Array
) -> Array:
    """The flat index in `operand` of each update, or `operand.size` for one that is dropped."""
    dims = operation.params["dimension_numbers"]
    window_sizes = (updates.shape[axis] for axis in dims.update_window_dims)
    unit_axes = {*dims.inserted_window_dims, *dims.operand_batching_dims}
    # The two kinds of dimension numbers list the same five fields in the same order.
    return lax.gather(
        lax.iota(jnp.int32, operand.size).reshape(operand.shape),
        indices,
        lax.GatherDimensionNumbers(*dims),
        [1 if axis in unit_axes else next(window_sizes) for axis in range(operand.ndim)],
        mode=operation.params["mode"],
        fill_value=operand.size,
    )


def _count_smaller(values: Array, limit: int) -> Array:
    """For each k below `limit`, how many of the sorted `values` are below k."""
    return jnp.searchsorted(values, lax.iota(values.dtype, limit))


def _sum_segments(values: Array, order: Array, starts: Array, lengths: Array) -> Array:
    """The sum of `values[order[start : start + length]]` for each of some disjoint segments.

    The segments are cut into the rows of one table: first a row for each segment, then the
    overflow rows of the long ones, whose sums are a smaller problem of the same kind. Shapes depend
    only on the numbers of values and segments, so other indices need no new compilation.
    """
    value_count, segment_count = len(values), len(starts)
    width = max(MIN_ROW_WIDTH, max(2 * value_count, MIN_TABLE_SIZE) // segment_count)
    if width >= value_count:
        return _sum_rows(values, order, starts, lengths, value_count)

    overflow_counts = jnp.maximum(lengths - 1, 0) // width
    overflow_starts = jnp.cumsum(overflow_counts) - overflow_counts
    rows = jnp.arange(value_count // width)
    owners = _count_smaller(overflow_starts, len(rows) + 1)[1:] - 1
    offsets = (rows - overflow_starts[owners] + 1) * width
    row_starts = jnp.concatenate([starts, starts[owners] + offsets])
    row_lengths = jnp.concatenate([lengths, lengths[owners] - offsets])
    sums = _sum_rows(values, order, row_starts, row_lengths, width)

    # Each long segment's overflow rows form one segment, which is stored at the first of them.
    remaining_counts = jnp.where(offsets == width, overflow_counts[owners], 0)
    overflow_sums = _sum_segments(sums[segment_count:], rows, rows, remaining_counts)
    return sums[:segment_count] + jnp.where(overflow_counts > 0, overflow_sums[overflow_starts], 0)


def _sum_rows(values: Array, order: Array, starts: Array, lengths: Array, width: int) -> Array:
    """The sum of the first `width` values of each segment."""
    columns = jnp.arange(width)
    table = order.at[starts[:, None] + columns].get(mode="clip").astype(jnp.int32)
    entries = values.at[table].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return jnp.where(columns < lengths[:, None], entries, 0).sum(axis=1)
