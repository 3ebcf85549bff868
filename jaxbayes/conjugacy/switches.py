"""Evaluating a density at many values of a change point for little more than the cost of two.

If only the mask depends on k, then f(where(mask, a, b)) = where(mask, f(a), f(b)) for any
elementwise f, and f(a) and f(b) are the same for every k.
"""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from jaxbayes._jaxpr.flat import Node, Operation, Rules
from jaxbayes._jaxpr.primitives import ELEMENTWISE


@dataclass(frozen=True)
class Switch:
    """An array that is `on` where a mask holds, and otherwise `off`. `origin` names the mask."""

    origin: Node
    mask: Any
    on: Any
    off: Any


def materialize_switch(value: Any) -> Any:
    """The array that a value stands for."""
    return jnp.where(value.mask, value.on, value.off) if isinstance(value, Switch) else value


def build_switch_rules(
    operations: list[Operation], varying: Container[Node], rules: Rules
) -> Rules:
    """Rules for `FlatJaxpr.evaluate` that defer the selection between the two sides of a mask."""

    def apply_rule(operation: Operation, *arguments: Any) -> Any:
        apply, (result, *_) = rules.get(operation.name, Operation.apply), operation.outputs
        varying_arguments = [
            x for node, x in zip(operation.inputs, arguments, strict=True) if node in varying
        ]
        origins = {getattr(x, "origin", None) for x in varying_arguments}
        if None not in origins and len(origins) == 1:
            first = varying_arguments[0]
            if (mask := _propagate_mask(operation, first.mask, varying)) is not None:
                on = apply(operation, *(x.on if isinstance(x, Switch) else x for x in arguments))
                off = apply(operation, *(x.off if isinstance(x, Switch) else x for x in arguments))
                return Switch(first.origin, mask, on, off)
        value = apply(operation, *map(materialize_switch, arguments))
        if operation.name in ELEMENTWISE and result.dtype == bool:
            return Switch(
                result, value, jnp.ones(result.shape, bool), jnp.zeros(result.shape, bool)
            )
        return value

    return {operation.name: apply_rule for operation in operations}


def _propagate_mask(operation: Operation, mask: Any, varying: Container[Node]) -> Any:
    """The mask of the result, or `None` if the operation mixes elements."""
    input_shape, output_shape = operation.inputs[-1].shape, operation.outputs[0].shape
    if operation.name in ELEMENTWISE:
        return mask
    if (
        operation.name == "broadcast_in_dim"
        and input_shape == output_shape[:-1]
        and output_shape[-1] == 1
    ):
        return mask[..., None]
    is_lookup = operation.name == "gather" and operation.inputs[0] not in varying
    return (
        jnp.broadcast_to(mask, input_shape)[..., 0]
        if is_lookup and input_shape == (*output_shape, 1)
        else None
    )
