"""Loop-invariant code motion: what does not change inside a loop is computed once before it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array, lax

from jaxbayes._jaxpr.compilation import is_cpu_backend
from jaxbayes._jaxpr.cost import estimate_cost
from jaxbayes._jaxpr.cpu_rewrites import get_cpu_rules
from jaxbayes._jaxpr.flat import FlatJaxpr, Node, Operation, bind_inputs
from jaxbayes._jaxpr.scatter import sort_scatter_adds

REMATERIALIZED = {"broadcast_in_dim", "iota"}
"""Cheaper to compute again than to read from memory."""
TRANSPOSE_COST = 4
"""For each element, in the units of `estimate_cost`: a strided read and a write."""


class Invariants(NamedTuple):
    """The results of the work that precedes the loop."""

    residuals: list[Array]
    transposed_matrices: list[Array]


def get_varying_operations(flat: FlatJaxpr) -> list[Operation]:
    """The operations of `f(fixed, varying)` that stay inside the loop, as all effects do."""
    effects = [node for op in flat.operations if op.has_effects for node in op.outputs]
    varying = flat.get_dependents([*jax.tree.leaves(flat.inputs[1]), *effects])
    required = flat.get_required_operations(jax.tree.leaves(flat.outputs), with_effects=True)
    return [op for op in required if op.has_effects or op.outputs[0] in varying]


def hoist_invariants(flat: FlatJaxpr, fixed: Any) -> Callable[[Any], Any]:
    """From the trace of `f(fixed, varying)`, do the work on `fixed` now and return the rest.

    Call this outside a loop and its result inside: XLA does not hoist all such work by itself.
    """
    split = LoopInvariantSplit(sort_scatter_adds(flat))
    return split.build_loop_body(fixed, split.compute_invariants(fixed))


class LoopInvariantSplit:
    """The trace of `f(fixed, varying)`, split into its invariants and a loop body."""

    def __init__(self, flat: FlatJaxpr) -> None:
        self.flat = flat
        self.body_operations = body = get_varying_operations(flat)
        varying = {*jax.tree.leaves(flat.inputs[1]), *(x for op in body for x in op.outputs)}
        needed = [node for op in body for node in op.inputs] + jax.tree.leaves(flat.outputs)
        inputs = set(jax.tree.leaves(flat.inputs))
        stored = (
            x for node in needed if node not in varying for x in _get_stored_nodes(node, inputs)
        )
        self.residuals = [
            node for node in dict.fromkeys(stored) if node.source and node not in inputs
        ]
        # A tall matrix is stored transposed, so that its long axis fills the vector registers.
        factors = dict.fromkeys(x for op in body if _is_plain_product(op) for x in op.inputs)
        self.tall_matrices = [node for node in factors if node not in varying and _is_tall(node)]

    @property
    def invariant_cost(self) -> float:
        operations = self.flat.get_required_operations(self.residuals + self.tall_matrices)
        element_count = sum(math.prod(node.shape) for node in self.tall_matrices)
        return estimate_cost(operations) + TRANSPOSE_COST * element_count

    def compute_invariants(self, fixed: Any) -> Invariants:
        known, nodes = bind_inputs(self.flat.inputs[0], fixed), (self.residuals, self.tall_matrices)
        residuals, matrices = self.flat.evaluate(nodes, known, get_cpu_rules())
        return Invariants(residuals, [matrix.T for matrix in matrices])

    def build_loop_body(self, fixed: Any, invariants: Invariants) -> Callable[[Any], Any]:
        flat, rules = self.flat, get_cpu_rules()
        transposed = bind_inputs(self.tall_matrices, invariants.transposed_matrices)
        known = bind_inputs((flat.inputs[0], self.residuals), (fixed, invariants.residuals))

        def dot(operation: Operation, *arguments: Array) -> Array:
            if not _is_plain_product(operation) or transposed.keys().isdisjoint(operation.inputs):
                return rules.get("dot_general", Operation.apply)(operation, *arguments)
            contracted = operation.params["dimension_numbers"][0]
            (a, i), (b, j) = [
                (transposed[node], (1 - axes[0],)) if node in transposed else (value, axes)
                for node, value, axes in zip(operation.inputs, arguments, contracted, strict=True)
            ]
            return operation.apply(a, b, dimension_numbers=((i, j), ((), ())))

        return lambda x: flat.evaluate(
            flat.outputs,
            known | bind_inputs(flat.inputs[1], x),
            {**rules, "dot_general": dot},
            with_effects=True,
        )


def attach_gradient(
    value_and_gradient: Callable[[Array], tuple[Array, Array]],
) -> Callable[..., Any]:
    """A scalar function that JAX differentiates by reading off the gradient that comes with it."""
    function = jax.custom_vjp(lambda x: value_and_gradient(x)[0])
    function.defvjp(value_and_gradient, lambda gradient, weight: (lax.mul(weight, gradient),))
    return function


def _get_stored_nodes(node: Node, inputs: set[Node]) -> list[Node]:
    if node.primitive_name in REMATERIALIZED and node not in inputs:
        return [part for operand in node.operands for part in _get_stored_nodes(operand, inputs)]
    return [node]


def _is_plain_product(operation: Operation) -> bool:
    if operation.name != "dot_general":
        return False
    (contracted, _), (batch, _) = operation.params["dimension_numbers"]
    return len(contracted) == 1 and not batch


def _is_tall(node: Node) -> bool:
    return is_cpu_backend() and len(node.shape) == 2 and node.shape[0] > node.shape[1]
