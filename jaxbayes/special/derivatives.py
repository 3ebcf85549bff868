"""Ways to give an elementwise function better derivatives than autodiff would find."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jaxbayes.arrays import Numbers, as_real, is_traced

type Function = Callable[..., Numbers]


def with_slopes(*slopes: Function | None) -> Callable[[Function], Function]:
    """Write out a function's partial derivatives, one for each argument (`None` for zero).

    Each slope takes the function's arguments. Only those that are needed are traced, and they are
    differentiated in turn for higher orders. A slope may be a tuple of factors, those of least size
    last, so that a gradient applies them after it has summed. Concrete arguments go to the function
    as NumPy arrays.
    """

    def decorate(function: Function) -> Function:
        traced = jax.custom_jvp(function)

        def rule(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
            value = call(*primals)
            with np.errstate(all="ignore"):
                arguments = [as_real(primal) for primal in primals]
                terms = [
                    _times(slope(*arguments), tangent)
                    for slope, tangent in zip(slopes, tangents, strict=True)
                    if slope and not isinstance(tangent, SymbolicZero)
                ]
            total = functools.reduce(operator.add, terms) if terms else jnp.zeros_like(value)
            return value, jnp.broadcast_to(total, value.shape)

        traced.defjvp(rule, symbolic_zeros=True)

        @functools.wraps(function)
        def call(*arguments: Numbers) -> Numbers:
            with np.errstate(all="ignore"):
                return (traced if is_traced(arguments) else function)(*map(as_real, arguments))

        return call

    return decorate


def _times(slope: Any, tangent: Numbers) -> Numbers:
    for factor in reversed(slope if isinstance(slope, tuple) else (slope,)):
        tangent = factor * tangent
    return tangent


def with_value(textbook: Numbers, careful: Function, *arguments: Numbers) -> Numbers:
    """The value of `careful(textbook, *arguments)`, with the derivatives of `textbook`."""
    attach_slopes = with_slopes(lambda *_: (), *[None] * len(arguments))
    # Under `custom_jvp`, a parameter of `careful` that has a default would be another argument.
    return attach_slopes(lambda *x: careful(*x))(textbook, *arguments)


def overwrite(keep: Numbers, value: Numbers, otherwise: float) -> Numbers:
    """`where(keep, value, otherwise)` for an `otherwise` of −inf or NaN, whose slope means nothing.

    The gradient of `value` passes straight through, which spares it a mask.
    """
    if is_traced(value):
        return _overwrite(value, keep, otherwise)
    return jnp.where(keep, value, otherwise)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _overwrite(value: Numbers, keep: Numbers, otherwise: float) -> Numbers:
    return jnp.where(keep, value, otherwise)


@_overwrite.defjvp
def _overwrite_jvp(otherwise: float, primals: Any, tangents: Any) -> tuple[Numbers, Numbers]:
    result = _overwrite(*primals, otherwise)
    return result, jnp.broadcast_to(tangents[0], result.shape)


def forward_mode(function: Function) -> Function:
    """Let `grad` through an elementwise function that holds a `while_loop`, to any order.

    The arguments must have one shape. The partial derivatives are carried forward through the
    loop, which costs little because each element has only a few.
    """
    traced = jax.custom_jvp(function)

    def rule(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

        def value_and_slopes(*arguments: Numbers) -> Numbers:
            def of_moving(*moved: Numbers) -> Numbers:
                changed = dict(enumerate(arguments)) | dict(zip(moving, moved, strict=True))
                return function(*changed.values())

            def along(direction: Numbers) -> tuple[Numbers, Numbers]:
                steps = [jnp.full_like(arguments[0], step) for step in direction]
                return jax.jvp(of_moving, [arguments[i] for i in moving], steps)

            value, slopes = jax.vmap(along, out_axes=(None, 0))(jnp.eye(len(moving)))
            return jnp.concatenate([value[None], slopes])

        value, *slopes = forward_mode(value_and_slopes)(*primals)
        terms = [slope * tangents[i] for slope, i in zip(slopes, moving, strict=True)]
        return value, functools.reduce(operator.add, terms)

    traced.defjvp(rule, symbolic_zeros=True)
    return traced
