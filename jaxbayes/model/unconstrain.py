"""Putting constrained values of some parameters into a position."""

from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxbayes.distributions import Distribution
from jaxbayes.model.packing import pack
from jaxbayes.model.program import GetValue, Program
from jaxbayes.model.trace import Trace, Values


def set_constrained_values(
    program: Program,
    position: Array,
    arguments: Any,
    values: Values,
    fixed: Collection[str],
    get_fixed: GetValue,
) -> tuple[Array, Trace]:
    """The position with `values` put in, except where they are NaN, and the trace there.

    A support may depend on other parameters, so this goes through the model in order. Parameters
    that are `fixed` are not part of the position, and `get_fixed(name, prior)` gives their values.
    """
    parts = {name: position[part] for name, part in program.get_slices(fixed).items()}

    def get_value(name: str, prior: Distribution) -> Array:
        if name in fixed:
            return get_fixed(name, prior)
        value = prior.support.constrain(
            parts[name].reshape(program.variables[name].unconstrained_shape)
        )[0]
        if name in values:
            value = jnp.where(jnp.isnan(values[name]), value, values[name])
            parts[name] = prior.support.unconstrain(value)
        return value

    trace = program.run_entries(arguments, get_value)
    return pack(parts), trace
