"""Describing the term that prevents initialization."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes._jaxpr.compilation import jit_for_device
from jaxbayes.errors import describe_first_nonfinite, format_first_index
from jaxbayes.model.density import get_leaf_names
from jaxbayes.model.log_density import LogDensity
from jaxbayes.model.trace import DensityArguments, Values
from jaxbayes.model.values import describe_invalid_parameter


def describe_nonfinite_term(
    target: LogDensity, failures: Sequence[tuple[np.ndarray, Values]]
) -> str:
    """Name a term whose value or gradient is not finite, at the best of the `failures`.

    Each of those is a position with the values of the discrete parameters.
    """
    program, slices = target.program, target.program.get_slices()
    for name, part in slices.items():
        if not any(np.isfinite(position[part]).all() for position, _ in failures):
            return f"the value of {name!r} is on the edge of its support, or outside it"

    def compute_terms(position: Array, discrete: Values, arguments: DensityArguments) -> Values:
        trace = program.trace_unconstrained(position, arguments, discrete)
        return trace.compute_terms([*trace.distributions, *trace.factors])

    compiled = jit_for_device(compute_terms)
    terms = [jax.device_get(compiled(*values, target.arguments)) for values in failures]
    best = int(np.argmin([sum(np.sum(~np.isfinite(x)) for x in each.values()) for each in terms]))
    names = sorted(terms[best], key=[*program.model.needs, *terms[best]].index)
    if description := describe_first_nonfinite({name: terms[best][name] for name in names}):
        cause = describe_invalid_parameter(program, target.arguments, *failures[best])
        return description + (
            f", because: {cause[:-1]}" if cause else _describe_missing_data(target)
        )
    for name in names:
        gradient = jit_for_device(jax.grad(lambda *x, name=name: jnp.sum(compute_terms(*x)[name])))
        if (is_nonfinite := ~np.isfinite(gradient(*failures[best], target.arguments))).any():
            parameter = next(other for other, part in slices.items() if is_nonfinite[part].any())
            return f"the gradient of the log density of {name} in {parameter} is not finite"
    return "every term is finite, but their sum is not"


def _describe_missing_data(target: LogDensity) -> str:
    """The data of a `Density` may contain NaN on purpose, so validation has not rejected it."""
    arrays = jax.tree.leaves(target.data) if target.bare_density else []
    for name, array in zip(get_leaf_names(target.data, "data"), arrays, strict=False):
        if np.isnan(array).any():
            return f", and in the data {format_first_index(name, np.isnan(array))} is missing (NaN)"
    return ""
