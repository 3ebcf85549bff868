"""A rough operation count for a traced program. Adaptation uses this, never the clock."""

import math
from collections.abc import Iterable

from jaxbayes._jaxpr import primitives
from jaxbayes._jaxpr.flat import Operation

VECTOR_WIDTH = 8
"""An operation on fewer elements costs as much as one on this many."""
ASSUMED_ITERATIONS = 20
"""For a `while` loop, whose count is not known until it runs."""
FUSED = primitives.ELEMENTWISE | primitives.SELECTIONS | primitives.MERGES | {"iota"}
"""XLA fuses these into the kernel of a neighboring operation."""
ITERATION_LAUNCH_COUNT = 3
"""Each iteration of a loop updates its counter, its carry and its outputs."""


def estimate_cost(operations: Iterable[Operation]) -> float:
    """The cost of some operations, in units of one vectorised addition of one element."""
    return sum(map(_estimate_operation_cost, operations))


def _estimate_operation_cost(operation: Operation) -> float:
    sizes = [math.prod(node.shape) for node in [*operation.inputs, *operation.outputs]]
    bodies = operation.get_bodies()
    match operation.name:
        case name if name.startswith("scatter"):
            pass  # Its jaxpr only combines two elements.
        case "scan":
            return operation.params["length"] * estimate_cost(bodies[0].operations)
        case "while":
            return ASSUMED_ITERATIONS * sum(estimate_cost(body.operations) for body in bodies)
        case "dot_general":
            (contracted, _), _ = operation.params["dimension_numbers"]
            return sizes[-1] * math.prod(operation.inputs[0].shape[axis] for axis in contracted)
        case name if name in primitives.FACTORIZATIONS:
            return max(sizes) * operation.inputs[0].shape[-1]
        case "dynamic_slice" | "slice" | "gather":
            sizes = sizes[-1:]
        case _ if bodies:
            return max(estimate_cost(body.operations) for body in bodies)
    return primitives.get_element_cost(operation.name) * max([*sizes, VECTOR_WIDTH])


def estimate_launch_count(operations: Iterable[Operation]) -> int:
    """The kernels that some operations launch, one after another, on an accelerator."""
    return sum(map(_estimate_operation_launch_count, operations))


def _estimate_operation_launch_count(operation: Operation) -> int:
    counts = [estimate_launch_count(body.operations) for body in operation.get_bodies()]
    if operation.name in ("scan", "while"):
        iteration_count = operation.params.get("length", ASSUMED_ITERATIONS)
        return iteration_count * (ITERATION_LAUNCH_COUNT + sum(counts))
    return 0 if operation.name in FUSED else 1 + max(counts, default=0)
