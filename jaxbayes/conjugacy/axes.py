"""Proofs that each element of an array depends on just one index along an axis of a variable x.

If that holds for every term of the density, then the slices of x along that axis are independent
given everything else. The proofs hold for any values of the data, indices included.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxbayes._jaxpr import primitives
from jaxbayes._jaxpr.flat import FlatJaxpr, Node, Operation


class Index(NamedTuple):
    """Which index of x an element of an array depends on.

    With no `lookups`, it is the element's own position along its one axis in `axes`. Otherwise
    it is `lookups[0][lookups[1][...]]`, where the last lookup is laid out along `axes`.
    """

    axes: tuple[int, ...]
    lookups: tuple[Node, ...] = ()


type Indices = dict[int, Index]


def find_index_dependence(jaxpr: FlatJaxpr, variable: Node) -> dict[Node, Indices]:
    """For each node that depends on a variable, the variable's axes for which there is a proof."""
    dependence = {
        variable: {axis: Index((axis,)) for axis, n in enumerate(variable.shape) if n > 1}
    }
    is_equal = _build_structural_equality()
    for operation in jaxpr.operations:
        candidates = [
            _propagate_operand(operation, k, dependence)
            for k, x in enumerate(operation.inputs)
            if x in dependence
        ]
        if candidates:
            dependence.update(
                dict.fromkeys(operation.outputs, _intersect_indices(candidates, is_equal))
            )
    return dependence


def find_batch_dependence(
    arguments: list[tuple[Node, int]], rank: int, dependence: dict[Node, Indices]
) -> Indices:
    """The same for a function of some arrays that broadcasts over all but their last few axes."""
    candidates = []
    for node, event_ndim in arguments:
        if node in dependence:
            batch = len(node.shape) - event_ndim
            preserved = {
                k: x for k, x in dependence[node].items() if all(a < batch for a in x.axes)
            }
            candidates.append(
                {
                    k: x._replace(axes=tuple(a + rank - batch for a in x.axes))
                    for k, x in preserved.items()
                }
            )
    return _intersect_indices(candidates, _build_structural_equality()) if candidates else {}


def _intersect_indices(
    candidates: list[Indices], is_equal: Callable[[Node, Node], bool]
) -> Indices:
    def are_consistent(a: Index, b: Index | None) -> bool:
        if b is None or a.axes != b.axes or len(a.lookups) != len(b.lookups):
            return False
        return all(map(is_equal, a.lookups, b.lookups))

    return {
        k: x
        for k, x in candidates[0].items()
        if all(are_consistent(x, other.get(k)) for other in candidates[1:])
    }


def _propagate_operand(operation: Operation, k: int, dependence: dict[Node, Indices]) -> Indices:
    """The index dependence of the result through operand k alone."""
    preserved, propagated = _map_preserved_axes(operation, k), {}
    is_lookup = operation.name == "gather" and operation.inputs[1] not in dependence
    for axis, index in dependence[operation.inputs[k]].items():
        if all(a in preserved for a in index.axes):
            propagated[axis] = Index(tuple(preserved[a] for a in index.axes), index.lookups)
        elif is_lookup and (gathered := _propagate_gather(operation, index)):
            propagated[axis] = gathered
    return propagated


def _map_preserved_axes(operation: Operation, k: int) -> dict[int, int]:
    """Axes of operand k along which position i feeds only position i of an axis of the result."""
    name, params = operation.name, operation.params
    input_shape, output_shape = operation.inputs[k].shape, operation.outputs[0].shape
    axes = range(len(input_shape))

    def map_axes_except(*mixed: int) -> dict[int, int]:
        return {
            a: a
            for a in axes
            if a not in mixed and input_shape[a : a + 1] == output_shape[a : a + 1]
        }

    if name in primitives.ELEMENTWISE or name in ("concatenate", "dynamic_slice", "slice", "split"):
        return map_axes_except()
    if name == "broadcast_in_dim":
        return dict(enumerate(params["broadcast_dimensions"]))
    if name == "transpose":
        return {old: new for new, old in enumerate(params["permutation"])}
    if name in ("reshape", "squeeze") and (name == "squeeze" or params["dimensions"] is None):
        axes_by_stride = {(math.prod(output_shape[:a]), n): a for a, n in enumerate(output_shape)}
        keys = {a: (math.prod(input_shape[:a]), input_shape[a]) for a in axes}
        return {a: axes_by_stride[key] for a, key in keys.items() if key in axes_by_stride}
    if name in primitives.REDUCTIONS:
        return {old: new for new, old in enumerate(a for a in axes if a not in params["axes"])}
    if name == "stack":
        return {a: a + (a >= params["axis"]) for a in axes}
    if name in primitives.CUMULATIVES:
        return map_axes_except(params["axis"])
    if name == "pad":
        return map_axes_except(*(a for a in axes if any(params["padding_config"][a])))
    if name == "triangular_solve" and k == 1:
        return map_axes_except(len(input_shape) - 1 - params["left_side"])
    if name in ("cholesky", "triangular_solve"):
        return map_axes_except(*axes[-2:])
    if name == "dot_general":
        return _map_dot_axes(operation, k)
    return _map_gather_axes(operation, k) if name == "gather" else {}


def _map_dot_axes(operation: Operation, k: int) -> dict[int, int]:
    """The result has the batch axes, then the free axes of each operand in turn."""
    contracted, batch = operation.params["dimension_numbers"]
    free = [
        (side, a)
        for side, node in enumerate(operation.inputs)
        for a in range(len(node.shape))
        if a not in (*contracted[side], *batch[side])
    ]
    result = [(k, a) for a in batch[k]] + free
    return {a: new for new, (side, a) in enumerate(result) if side == k}


def _get_batch_axes(gather: Operation) -> list[int]:
    offsets = gather.params["dimension_numbers"].offset_dims
    return [a for a in range(len(gather.outputs[0].shape)) if a not in offsets]


def _map_gather_axes(gather: Operation, k: int) -> dict[int, int]:
    numbers, batch = gather.params["dimension_numbers"], _get_batch_axes(gather)
    if k == 1:
        return dict(enumerate(batch))
    shape, sizes = gather.inputs[0].shape, gather.params["slice_sizes"]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    sliced = zip(
        [a for a in range(len(shape)) if a not in dropped], numbers.offset_dims, strict=True
    )
    paired = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    return {a: new for a, new in sliced if sizes[a] == shape[a]} | {a: batch[b] for a, b in paired}


def _propagate_gather(gather: Operation, index: Index) -> Index | None:
    """The index after `array[positions]`, where `array` had it along the axis that is indexed."""
    indexed, positions = gather.params["dimension_numbers"].start_index_map, gather.inputs[1]
    axis = index.axes[0]
    if len(index.axes) > 1 or axis not in indexed or gather.params["slice_sizes"][axis] > 1:
        return None
    if len(indexed) > 1:
        columns = positions.operands if positions.primitive_name == "concatenate" else []
        if [column.shape[-1] for column in columns] != [1] * len(indexed):
            return None
        positions = columns[indexed.index(axis)]
    while positions.primitive_name in primitives.RELABELINGS and _keeps_order(positions):
        positions = positions.operands[0]
    axes = tuple(a for a in _get_batch_axes(gather) if gather.outputs[0].shape[a] > 1)
    return Index(axes, (*index.lookups, positions))


def _keeps_order(node: Node) -> bool:
    assert node.source is not None
    (operand, *_), params = node.operands, node.source.params
    order = params.get("broadcast_dimensions", ())
    is_transposed = list(order) != sorted(order)
    is_transposed |= node.primitive_name == "reshape" and params["dimensions"] is not None
    is_same_size = math.prod(operand.shape) == math.prod(node.shape)
    return is_same_size and not is_transposed and np.issubdtype(operand.dtype, np.integer)


def _build_structural_equality() -> Callable[[Node, Node], bool]:
    """A test that two nodes are computed in the same way, as `a[g]` and `b[g]` compute g."""

    @functools.cache
    def is_equal(a: Node, b: Node) -> bool:
        if a is b:
            return True
        if not (a.source and b.source):
            return a.constant is not None and np.array_equal(a.constant, b.constant)
        return (
            (a.primitive_name, a.shape, len(a.operands))
            == (b.primitive_name, b.shape, len(b.operands))
            and len(a.source.outputs) == 1
            and a.source.params == b.source.params
            and all(map(is_equal, a.operands, b.operands))
        )

    return is_equal
