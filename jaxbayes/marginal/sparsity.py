"""Which effects each term reads, by propagating indices through the trace in NumPy.

Nothing is probed. An operation without a rule is taken to mix all the elements of its operands, so
the result is an upper bound at every value of the parameters, and an error can only cost time.
"""

import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxbayes import special
from jaxbayes._jaxpr import primitives
from jaxbayes._jaxpr.flat import FlatJaxpr, Node, Operation
from jaxbayes._jaxpr.folding import apply_numpy
from jaxbayes.arrays import Shape, broadcasts_to, is_traced
from jaxbayes.errors import InputError
from jaxbayes.marginal.integrand import MAX_TERM_WIDTH

type Pattern = np.ndarray
"""For each element of an array, a last axis of flat indices into one parameter, padded with −1."""

NO_EFFECT = -1


class HostEvaluator:
    """Evaluates nodes of a trace from concrete inputs, and records which inputs it has read."""

    def __init__(self, flat: FlatJaxpr, known: dict[Node, Any]) -> None:
        self.flat, self.known, self.inputs_read = flat, known, set[Node]()
        self.unknown = flat.get_dependents(set(jax.tree.leaves(flat.inputs)) - known.keys())

    def evaluate(self, node: Node) -> np.ndarray:
        operands = (x for op in self.flat.get_required_operations([node]) for x in op.inputs)
        self.inputs_read.update(x for x in (node, *operands) if x in self.known)
        if is_traced([self.known[x] for x in self.inputs_read]):
            raise InputError(
                "The data that select the marginalized effects are traced, so their structure "
                "cannot be analyzed. Build the density from concrete data, and use replace_data."
            )
        with jax.core.eval_context():
            return np.asarray(self.flat.evaluate(node, self.known, _HOST_RULES))


def find_patterns(host: HostEvaluator) -> dict[str, Pattern | None]:
    """The pattern of the traced terms for each effect, or `None` for an effect that is dense."""
    flat, patterns = host.flat, dict[str, Pattern | None]()
    operations = flat.get_required_operations([terms := flat.outputs["terms"]])
    for name, node in flat.inputs[1].items():
        try:
            indices = np.arange(size := math.prod(node.shape), dtype=np.int32)
            initial = {node: indices.reshape(*node.shape, 1)}
            pattern = _Propagation(host, size, initial).run(operations).get(terms)
            patterns[name] = np.zeros((*terms.shape, 0), np.int32) if pattern is None else pattern
        except _DenseError:
            patterns[name] = None
    return patterns


class _DenseError(Exception):
    """Some value reads too many elements of the parameter."""


class _Propagation:
    """The patterns of one parameter."""

    def __init__(self, host: HostEvaluator, size: int, patterns: dict[Node, Pattern]) -> None:
        self.host, self.size, self.patterns = host, size, patterns

    def run(self, operations: Sequence[Operation]) -> dict[Node, Pattern]:
        for operation in operations:
            if not self.patterns.keys().isdisjoint(operation.inputs):
                results = self._apply(operation)
                for node, pattern in zip(operation.outputs, results, strict=True):
                    if pattern is not None:
                        self.patterns[node] = _broadcast(pattern, node.shape)
        return self.patterns

    def _apply(self, operation: Operation) -> Sequence[Pattern | None]:
        if operation.name == "cond":
            return self._unite_branches(operation)
        if operation.name == "while" and _is_special_function(operation):
            present = [self.patterns[x] for x in operation.inputs if x in self.patterns]
            shape = np.broadcast_shapes(*(x.shape[:-1] for x in present))
            pattern = self._unite(present, shape)
            return [pattern if broadcasts_to(shape, x.shape) else None for x in operation.outputs]
        name, params, shape = operation.name, operation.params, operation.outputs[0].shape
        operands = [self.patterns.get(node) for node in operation.inputs]
        present = [x for x in operands if x is not None]
        if (indices := self._get_index_operands(operation)) is not None:
            return self._move(operation, indices)
        if name in primitives.ELEMENTWISE:
            return [self._unite(present, shape)]
        if name in primitives.REDUCTIONS:
            return [self._reduce(present[0], params["axes"])]
        if name in primitives.CUMULATIVES:
            return [np.expand_dims(self._reduce(present[0], [params["axis"]]), params["axis"])]
        if name == "dot_general":
            return [self._unite(list(self._contract(operation, operands)), shape)]
        if name == "triangular_solve" and operands[0] is None:
            axis = len(shape) - 1 - params["left_side"]
            return [np.expand_dims(self._reduce(present[0], [axis]), axis)]
        if name == "gather" and operands[0] is None:  # A table indexed by a discrete effect.
            rows = self._reduce(present[0], [present[0].ndim - 2])
            return [np.expand_dims(rows, params["dimension_numbers"].offset_dims)]
        if name == "scatter-add" and (sums := self._sum_segments(operation)) is not None:
            return [sums]
        mixed = self._unite([self._reduce(x, range(x.ndim - 1)) for x in present], ())
        return [mixed] * len(operation.outputs)

    def _unite_branches(self, operation: Operation) -> list[Pattern | None]:
        predicate, *operands = (self.patterns.get(node) for node in operation.inputs)
        parts = [[predicate] for _ in operation.outputs]
        for body in operation.get_bodies():
            inputs = {k: x for k, x in zip(body.inputs, operands, strict=True) if x is not None}
            patterns = _Propagation(HostEvaluator(body, {}), self.size, inputs).run(body.operations)
            for part, node in zip(parts, body.outputs, strict=True):
                part.append(patterns.get(node))
        present = ([x for x in part if x is not None] for part in parts)
        pairs = zip(present, operation.outputs, strict=True)
        return [self._unite(part, node.shape) if part else None for part, node in pairs]

    def _get_index_operands(self, operation: Operation) -> range | None:
        """For an operation that copies elements, its index operands, if their values are known."""
        name, count = operation.name, len(operation.inputs)
        if name not in primitives.SELECTIONS | primitives.MERGES:
            return None
        if name == "select_n":
            # A validity check of the observations must not tie the structure to their values.
            mask = operation.inputs[0]
            while mask.primitive_name in primitives.RELABELINGS:
                mask = mask.operands[0]
            return range(1) if mask in self.host.known and mask.dtype == bool else None
        indices = {
            "gather": range(1, 2),
            "scatter": range(1, 2),
            "dynamic_slice": range(1, count),
            "dynamic_update_slice": range(2, count),
        }.get(name, range(0))
        is_known = self.host.unknown.isdisjoint(operation.inputs[k] for k in indices)
        return indices if is_known else None

    def _move(self, operation: Operation, indices: range) -> list[Pattern]:
        """Apply the operation to the row numbers of a table of its operands' patterns."""
        width = max(self.patterns[x].shape[-1] for x in operation.inputs if x in self.patterns)
        table, arguments = [np.full((1, width), NO_EFFECT, np.int32)], []
        for position, node in enumerate(operation.inputs):
            if position in indices:
                arguments.append(self.host.evaluate(node))
            elif node in self.patterns:
                start, size = sum(map(len, table)), math.prod(node.shape)
                arguments.append(np.arange(start, start + size, dtype=np.int32).reshape(node.shape))
                table.append(_pad(self.patterns[node], width).reshape(size, width))
            else:
                arguments.append(np.zeros(node.shape, np.int32))
        if operation.name in _MOVES:
            rows = _MOVES[operation.name](*arguments, operation.params)
        else:
            with jax.core.eval_context():
                rows = operation.apply(*arguments)
        rows = rows if operation.equation.primitive.multiple_results else [rows]
        return [np.concatenate(table).take(np.asarray(x), axis=0) for x in rows]

    def _contract(self, operation: Operation, operands: Sequence[Pattern | None]) -> Any:
        contracted, batch = operation.params["dimension_numbers"]
        free = [
            [k for k in range(len(node.shape)) if k not in (*contracted[side], *batch[side])]
            for side, node in enumerate(operation.inputs)
        ]
        for side, pattern in enumerate(operands):
            if pattern is not None:
                order = (*batch[side], *free[side], *contracted[side], pattern.ndim - 1)
                kept = len(batch[side]) + len(free[side])
                reduced = self._reduce(pattern.transpose(order), range(kept, pattern.ndim - 1))
                start = len(batch[side]) if side else kept
                yield np.expand_dims(reduced, tuple(range(start, start + len(free[1 - side]))))

    def _sum_segments(self, operation: Operation) -> Pattern | None:
        """The rule for `segment_sum` along one axis, or `None` for another scatter."""
        target, index, updates = operation.inputs
        numbers, axes = operation.params["dimension_numbers"], range(len(target.shape))
        axis = min(numbers.inserted_window_dims, default=0)
        is_segment_sum = (
            numbers.scatter_dims_to_operand_dims == numbers.inserted_window_dims == (axis,)
            and numbers.update_window_dims == tuple(k for k in axes if k != axis)
            and len(updates.shape) == len(axes)
            and all(updates.shape[k] == target.shape[k] for k in axes if k != axis)
            and operation.params["mode"] != jax.lax.GatherScatterMode.CLIP
        )
        if not is_segment_sum or index in self.host.unknown or target in self.patterns:
            return None
        pattern, segments = self.patterns[updates], self.host.evaluate(index).reshape(-1)
        *elements, _ = located = np.nonzero(pattern != NO_EFFECT)
        elements[axis] = segments[elements[axis]]
        is_inside = (elements[axis] >= 0) & (elements[axis] < target.shape[axis])
        flat = np.ravel_multi_index([x[is_inside] for x in elements], target.shape)
        flat, effects = np.divmod(
            np.unique(flat * self.size + pattern[located][is_inside]), self.size
        )
        ranks = np.arange(len(flat)) - np.searchsorted(flat, flat)
        self._check_width(width := ranks.max(initial=0) + 1)
        result = np.full((math.prod(target.shape), width), NO_EFFECT, np.int32)
        result[flat, ranks] = effects
        return result.reshape(*target.shape, width)

    def _reduce(self, pattern: Pattern, axes: Sequence[int]) -> Pattern:
        kept = [k for k in range(pattern.ndim - 1) if k not in axes]
        shape = [pattern.shape[k] for k in kept]
        width = math.prod(pattern.shape[k] for k in (*axes, -1))
        return self._deduplicate(pattern.transpose(*kept, *axes, -1).reshape(*shape, width))

    def _unite(self, patterns: list[Pattern], shape: Shape) -> Pattern:
        first, *others = (_broadcast(x, shape) for x in patterns)
        others = [x for x in others if x is not first and not np.array_equal(x, first)]
        return self._deduplicate(np.concatenate([first, *others], -1)) if others else first

    def _deduplicate(self, pattern: Pattern) -> Pattern:
        pattern = np.sort(pattern, -1)
        if (is_repeat := pattern[..., 1:] == pattern[..., :-1]).any():
            pattern[..., 1:][is_repeat] = NO_EFFECT
            pattern.sort(-1)
        width = int((pattern != NO_EFFECT).any(tuple(range(pattern.ndim - 1))).sum())
        self._check_width(width)
        return pattern[..., pattern.shape[-1] - width :]

    def _check_width(self, width: int) -> None:
        if width > MAX_TERM_WIDTH or width == self.size > 1:
            raise _DenseError


def _is_special_function(loop: Operation) -> bool:
    """The library's series and root searches are elementwise, though they stop together."""
    source = loop.params["body_jaxpr"].debug_info.func_src_info
    return source.partition(" at ")[2].startswith(os.path.dirname(special.__file__))


def _broadcast(pattern: Pattern, shape: Shape) -> Pattern:
    full = (*shape, pattern.shape[-1])
    return pattern if pattern.shape == full else np.broadcast_to(pattern, full)


def _pad(pattern: Pattern, width: int) -> Pattern:
    padding = np.full((*pattern.shape[:-1], width - pattern.shape[-1]), NO_EFFECT, np.int32)
    return np.concatenate([pattern, padding], -1) if padding.size else pattern


def _gather(operand: np.ndarray, starts: np.ndarray, params: dict[str, Any]) -> np.ndarray:
    """XLA's gather, with starts that are out of bounds clipped."""
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    rank = starts.ndim - 1 + len(numbers.offset_dims)
    batch_axes = [k for k in range(rank) if k not in numbers.offset_dims]
    batching = dict(
        zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    )
    offset_axes, coordinates = iter(numbers.offset_dims), []
    starts = np.expand_dims(starts, numbers.offset_dims)

    def build_range(length: int, axis: int) -> np.ndarray:
        return np.arange(length).reshape([length if k == axis else 1 for k in range(rank)])

    for axis, length in enumerate(operand.shape):
        coordinate = np.zeros(starts.shape[:-1], np.intp)
        if axis in numbers.start_index_map:
            start = starts[..., numbers.start_index_map.index(axis)]
            coordinate += start.astype(np.intp).clip(0, length - sizes[axis])
        if axis in batching:
            coordinate = coordinate + build_range(length, batch_axes[batching[axis]])
        elif axis not in numbers.collapsed_slice_dims:
            coordinate = coordinate + build_range(sizes[axis], next(offset_axes))
        coordinates.append(coordinate)
    return operand[tuple(coordinates)]


def _slice(operand: np.ndarray, params: dict[str, Any]) -> np.ndarray:
    strides = params["strides"] or [1] * operand.ndim
    return operand[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]


_MOVES: dict[str, Callable[..., Any]] = {
    **{k: x for k, x in primitives.NUMPY_FUNCTIONS.items() if k != "convert_element_type"},
    "gather": _gather,
    "slice": _slice,
    "reshape": lambda x, params: (
        x.transpose(params["dimensions"]) if params["dimensions"] else x
    ).reshape(params["new_sizes"]),
    "transpose": lambda x, params: x.transpose(params["permutation"]),
    "concatenate": lambda *rest: np.concatenate(rest[:-1], rest[-1]["dimension"]),
}
"""JAX would compile each of these for each shape."""
_HOST_RULES = {name: apply_numpy for name in primitives.NUMPY_FUNCTIONS if name != "div"}
