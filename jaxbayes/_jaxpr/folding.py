"""Constant folding in NumPy, for inputs that are arguments of a compiled program.

The numbers in a prior are arguments, so XLA cannot fold their normalizing constants. Compiling the
incomplete beta function of one truncated t would add half to a first call.
"""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxbayes._jaxpr import primitives
from jaxbayes._jaxpr.flat import (
    FlatJaxpr,
    Node,
    Operation,
    bind_inputs,
    flatten_jaxpr,
    run_operations,
)

MAX_FOLDED_SIZE = 1024
"""A larger result is left to the compiled program, which computes it faster than NumPy."""


class ConstantFolding:
    """Removes from a trace the operations that need only some of its inputs.

    Attributes:
        remaining: The other operations, for which `results` are inputs.
        results: The folded nodes that the remaining operations read.
    """

    def __init__(self, flat: FlatJaxpr, sources: Any) -> None:
        known = set(jax.tree.leaves(sources))
        for operation in flat.operations:
            is_known = all(x in known or _is_host_constant(x) for x in operation.inputs)
            # A broadcast costs nothing in a fused loop, but its result would be read from memory.
            if is_known and _is_foldable(operation) and not _is_expansion(operation):
                known.update(operation.outputs)
        self._sources, outputs = sources, jax.tree.leaves(flat.outputs)
        live = flat.get_required_operations(outputs, known, with_effects=True)
        read = dict.fromkeys([*(x for op in live for x in op.inputs), *outputs])
        from_sources = flat.get_dependents(jax.tree.leaves(sources))
        self.results = [x for x in read if x in known and x.source and x in from_sources]
        self._operations = flat.get_required_operations(self.results)
        self.remaining = flat.get_required_operations(outputs, set(self.results), with_effects=True)

    def evaluate(self, sources: Any) -> list[np.ndarray]:
        """The values of `results`, from concrete values of the sources."""
        values = bind_inputs(self._sources, sources)
        with np.errstate(all="ignore"):
            run_operations(self._operations, values, self._rules)
        return [values[node] for node in self.results]

    @cached_property
    def _rules(self) -> dict[str, Any]:
        bodies: dict[Any, FlatJaxpr] = {}

        def call(jaxpr: Any, arguments: Sequence[Any]) -> list[Any]:
            body = bodies[jaxpr] = bodies.get(jaxpr) or flatten_jaxpr(jaxpr)
            return body.evaluate(body.outputs, bind_inputs(body.inputs, arguments), rules)

        def run_cond(operation: Operation, index: Any, *arguments: Any) -> list[Any]:
            return call(operation.params["branches"][int(index)], arguments)

        def run_while(operation: Operation, *arguments: Any) -> list[Any]:
            params = operation.params
            start, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            carry = list(arguments[end:])
            while call(params["cond_jaxpr"], [*arguments[:start], *carry])[0]:
                carry = call(params["body_jaxpr"], [*arguments[start:end], *carry])
            return carry

        rules = dict.fromkeys(primitives.NUMPY_FUNCTIONS, apply_numpy)
        rules |= {"cond": run_cond, "while": run_while}
        return rules


def apply_numpy(operation: Operation, *arguments: Any) -> Any:
    result = primitives.NUMPY_FUNCTIONS[operation.name](
        *map(np.asarray, arguments), operation.params
    )
    if operation.equation.primitive.multiple_results:
        return [np.array(x, node.dtype) for x, node in zip(result, operation.outputs, strict=True)]
    return np.asarray(result, operation.outputs[0].dtype)


def _is_host_constant(node: Node) -> bool:
    is_number = isinstance(node.constant, int | float | np.ndarray | np.generic)
    return is_number and math.prod(node.shape) <= MAX_FOLDED_SIZE


def _is_foldable(operation: Operation) -> bool:
    if operation.has_effects or any(
        math.prod(x.shape) > MAX_FOLDED_SIZE for x in operation.outputs
    ):
        return False
    if operation.name in ("cond", "while"):
        bodies = operation.get_bodies()
        return all(_is_foldable(op) for body in bodies for op in body.operations)
    # NumPy divides integers differently, and has no random keys.
    is_exact = operation.name == "div" and operation.outputs[0].dtype.kind != "f"
    is_numeric = _are_numeric([*operation.inputs, *operation.outputs])
    return operation.name in primitives.NUMPY_FUNCTIONS and is_numeric and not is_exact


def _is_expansion(operation: Operation) -> bool:
    return operation.name == "broadcast_in_dim" and math.prod(operation.outputs[0].shape) > 1


def _are_numeric(nodes: Iterable[Node]) -> bool:
    return all(isinstance(node.dtype, np.dtype) and node.dtype.kind in "bif" for node in nodes)
