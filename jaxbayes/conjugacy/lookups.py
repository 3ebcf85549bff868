"""f(table[index]) is f(table)[index] for elementwise f. That costs far less for a small table."""

import math

import numpy as np
from jax.lax import GatherScatterMode

from jaxbayes._jaxpr.flat import FlatJaxpr, Node, Operation
from jaxbayes._jaxpr.primitives import ELEMENTWISE


def defer_gathers(jaxpr: FlatJaxpr) -> FlatJaxpr:
    """The same nodes, with functions of one looked-up array applied ahead of the look-up."""
    operations = []
    for operation in jaxpr.operations:
        arrays = {x for x in operation.inputs if x.shape}
        if operation.name in ELEMENTWISE and len(arrays) == 1:
            gather, result = arrays.pop().source, operation.outputs[0]
            if gather and _is_expanding_gather(gather) and np.issubdtype(result.dtype, np.floating):
                table, index = gather.inputs
                inputs = [table if x.shape else x for x in operation.inputs]
                mapped_table = Node(table.shape, result.dtype)
                mapped_table.source = Operation(operation.equation, inputs, [mapped_table])
                operation = result.source = Operation(
                    gather.equation, [mapped_table, index], [result]
                )
                operations.append(mapped_table.source)
        operations.append(operation)
    return FlatJaxpr(jaxpr.inputs, operations, jaxpr.outputs)


def _is_expanding_gather(operation: Operation) -> bool:
    if operation.name != "gather" or operation.params["mode"] == GatherScatterMode.FILL_OR_DROP:
        return False
    return math.prod(operation.inputs[0].shape) < math.prod(operation.outputs[0].shape)
