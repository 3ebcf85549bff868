"""Which traced operations are affine in the values that vary."""

from collections.abc import Callable, Container
from typing import Any

import jax
import numpy as np

from jaxbayes._jaxpr import primitives
from jaxbayes._jaxpr.flat import Node, Operation, trace_function


def is_affine(operation: Operation, varying: Container[Node]) -> bool:
    """Whether an operation is provably affine in its varying inputs, the others being fixed."""
    varies = [node in varying for node in operation.inputs]
    match operation.name:
        case "mul" | "dot_general":
            return not all(varies)
        case "div" | "gather" | "dynamic_slice":
            return not any(varies[1:]) and _is_real(operation.outputs[0])
        case "scatter" | "scatter-add":
            return not varies[1]
        case "select_n":
            return not varies[0]
        case "convert_element_type":
            return _is_real(operation.outputs[0])
    return operation.name in primitives.LINEAR


def is_affine_function(function: Callable[..., Any], *arguments: Any) -> bool:
    """Whether a function is provably affine in its first argument. Shapes will do as arguments."""
    flat = trace_function(function, *arguments)
    varying = flat.get_dependents(jax.tree.leaves(flat.inputs[0]))
    required = flat.get_required_operations(jax.tree.leaves(flat.outputs))
    return all(is_affine(op, varying) for op in required if not varying.isdisjoint(op.inputs))


def _is_real(node: Node) -> bool:
    return np.issubdtype(node.dtype, np.floating)
