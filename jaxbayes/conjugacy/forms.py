"""Proofs of how each value in a jaxpr depends on a variable x: linearly, as a power, or otherwise.

Every rule is sound and none is complete. An operation without a rule proves nothing, so a clipped
mean is never taken for a linear one, however linear it is at the points that one might try.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from jaxbayes._jaxpr import primitives
from jaxbayes._jaxpr.flat import FlatJaxpr, Node, Operation
from jaxbayes._jaxpr.linearity import is_affine


class Form(NamedTuple):
    """What is proved of an array that depends on x. Here b and c stand for anything free of x.

    Attributes:
        power: Each element is c · xⱼ^power for some j, or is free of x.
        log_power: Each element is log_power · log xⱼ + c, or is free of x.
        is_copy: Each element is xⱼ or 1 − xⱼ, or is free of x.
        is_pure: It is a power, and no element is free of x.
        is_uniform: It is a pure power, and c is the same for all elements.
        is_affine: It is A x + b.
    """

    power: float | None = None
    log_power: float | None = None
    is_copy: bool = False
    is_pure: bool = False
    is_uniform: bool = False
    is_affine: bool = False

    def raise_to_power(self, exponent: float | None) -> "Form":
        if not self.power or not exponent:
            return Form()
        return Form(power=self.power * exponent, is_pure=self.is_pure, is_uniform=self.is_uniform)

    def multiply_by(self, factor: Node) -> "Form":
        is_uniform = self.is_uniform and math.prod(_strip_broadcasts(factor).shape) == 1
        return Form(self.power, is_pure=self.is_pure, is_uniform=is_uniform)


IDENTITY = Form(is_affine=True, power=1.0, is_copy=True, is_pure=True, is_uniform=True)

EXPONENTS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2.0}


def infer_forms(jaxpr: FlatJaxpr, variables: Collection[Node]) -> dict[Node, Form]:
    """The form of each node that depends on some real variables, taken together as x."""
    forms = dict.fromkeys(variables, IDENTITY)
    is_scalar = sum(math.prod(node.shape) for node in variables) == 1
    for operation in jaxpr.operations:
        inputs = [forms.get(node) for node in operation.inputs]
        if any(form is not None for form in inputs):
            # An index or a condition that depends on x has no form, and passes that on.
            form = Form() if Form() in inputs else _infer_output_form(operation, inputs, is_scalar)
            if is_affine(operation, forms) and all(x.is_affine for x in inputs if x):
                form = form._replace(is_affine=True)
            forms.update(dict.fromkeys(operation.outputs, form))
    return forms


def get_constant(node: Node) -> float | None:
    """The value of a node that is one constant number, perhaps repeated."""
    constant = _strip_broadcasts(node).constant
    return float(np.ravel(constant)[0]) if constant is not None and np.size(constant) == 1 else None


def _strip_broadcasts(node: Node) -> Node:
    while node.primitive_name == "broadcast_in_dim" or _is_weak_cast(node):
        node = node.operands[0]
    return node


def _is_weak_cast(node: Node) -> bool:
    """Whether a cast changes nothing but JAX's weak-type flag."""
    return node.primitive_name == "convert_element_type" and node.operands[0].dtype == node.dtype


def _infer_output_form(operation: Operation, inputs: list[Form | None], is_scalar: bool) -> Form:
    name, forms = operation.name, [form for form in inputs if form is not None]
    first = forms[0]
    if name in primitives.SELECTIONS or _is_weak_cast(operation.outputs[0]):
        return first
    if name in primitives.MERGES:
        return Form(
            _get_common_power({form.power for form in forms}),
            _get_common_power({form.log_power for form in forms}),
            all(form.is_copy for form in forms),
        )
    if name in ("add", "sub"):
        return _infer_sum_form(operation, *inputs) if len(forms) == 1 else Form()
    if name in ("mul", "div"):
        return _infer_product_form(operation, inputs[0], inputs[1], is_scalar)
    if name == "pow":
        return first.raise_to_power(get_constant(operation.inputs[1]))
    if name == "integer_pow":
        return first.raise_to_power(operation.params["y"])
    if name == "log":
        return Form(log_power=first.power)
    if name == "exp":
        return Form(power=first.log_power)
    return first.raise_to_power(EXPONENTS.get(name))


def _get_common_power(powers: set[float | None]) -> float | None:
    return powers.pop() if len(powers) == 1 else None


def _infer_sum_form(operation: Operation, left: Form | None, right: Form | None) -> Form:
    """x + c, x − c or c − x."""
    form = left or right or Form()
    if left or operation.name == "add":
        return Form(log_power=form.log_power)
    is_complement = form.is_copy and get_constant(operation.inputs[0]) == 1
    return Form(log_power=form.log_power and -form.log_power, is_copy=is_complement)


def _infer_product_form(
    operation: Operation, left: Form | None, right: Form | None, is_scalar: bool
) -> Form:
    first, second = operation.inputs
    if right and operation.name == "div":
        right = right.raise_to_power(-1)
    if left is None or right is None:
        return (left or right or Form()).multiply_by(second if left else first)
    # Two powers make a power only if each pair of elements comes from the same element of x.
    if left.is_pure and right.is_pure and (is_scalar or first is second):
        power = (left.power or 0) + (right.power or 0)
        return Form(power=power, is_pure=True) if power else Form()
    return Form()
