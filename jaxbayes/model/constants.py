"""Which constants of a traced model become arguments of its compiled programs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxbayes._jaxpr.capture import get_constant_nodes, take_constant
from jaxbayes._jaxpr.flat import FlatJaxpr, Node, Operation
from jaxbayes.arrays import get_namespace, get_real_dtype, is_traced
from jaxbayes.model.trace import Constants


def lift_constants(
    flat: FlatJaxpr, prior_outputs: Sequence[Node], bounds: Mapping[Node, bool]
) -> tuple[Constants, Constants]:
    """Turn constants into inputs, in place. Returns their nodes and their values.

    Arrays, the parameters of distributions and the numbers that priors are computed from are
    lifted. What conjugacy proofs and enumeration read stays: bounds of 0 or 1, the bounds of
    discrete parameters, exponents, and the 1 of `1 - p`.

    Args:
        flat: The trace of the entries.
        prior_outputs: The nodes of the arrays in the priors.
        bounds: The nodes that bound a support, and whether that support can be enumerated.
    """
    outputs = set(jax.tree.leaves(flat.outputs))
    in_priors = set(flat.get_required_operations(x for x in prior_outputs if x not in bounds))

    def is_lifted(node: Node) -> bool:
        if is_traced(node.constant) or node.is_reference:
            return True
        if node in bounds:
            return not (bounds[node] or _is_zero_or_one(node))
        if node.shape or node.dtype != get_real_dtype():
            return bool(node.shape)
        users = flat.get_users(node)
        return node in outputs or all(op in in_priors and _is_coefficient(node, op) for op in users)

    lifted = [node for node in get_constant_nodes(flat) if is_lifted(node)]
    scalars = [x for x in lifted if not x.shape and x.dtype == get_real_dtype()]
    arrays = _merge_equal_indices(
        flat, [x for x in lifted if x.shape or x.dtype != get_real_dtype()]
    )
    for node in get_constant_nodes(flat):
        if node in outputs and not is_lifted(node):
            node.constant = np.array(node.constant, node.dtype)
    values = list(map(take_constant, scalars))
    vector = get_namespace(values).asarray(values, get_real_dtype()) if values else ()
    constants = Constants(vector, tuple(map(take_constant, arrays)))
    return Constants(scalars, tuple(arrays)), constants


def _is_zero_or_one(node: Node) -> bool:
    return math.prod(node.shape) == 1 and np.ravel(node.constant)[0] in (0, 1)


def _is_coefficient(node: Node, operation: Operation) -> bool:
    """Whether a scalar operand is a number of the model, rather than part of a formula's form."""
    if operation.name in ("mul", "div", "add"):
        return True
    is_structural = operation.name in ("broadcast_in_dim", "sub") and _is_zero_or_one(node)
    return not is_structural and operation.name in (
        *("broadcast_in_dim", "sub", "convert_element_type", "neg", "sqrt", "log", "exp"),
    )


def _merge_equal_indices(flat: FlatJaxpr, arrays: list[Node]) -> list[Node]:
    """Make one node of equal integer arrays, so that `a[i]` and `b[i]` provably share an index."""
    outputs, first, kept = set(jax.tree.leaves(flat.outputs)), dict[Any, Node](), []
    for node in arrays:
        original = node
        if (
            isinstance(node.constant, np.ndarray)
            and node.dtype.kind in "iu"
            and node not in outputs
        ):
            original = first.setdefault((node.shape, node.dtype, node.constant.tobytes()), node)
        if original is node:
            kept.append(node)
            continue
        for operation in flat.get_users(node):
            operation.inputs = [original if x is node else x for x in operation.inputs]
    return kept
