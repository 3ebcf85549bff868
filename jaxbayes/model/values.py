"""Validation of the constrained values that a user gives, such as `at=` and `init=`."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes._jaxpr.compilation import jit_for_single_use
from jaxbayes.arrays import Numbers, get_namespace, is_traced
from jaxbayes.data.alignment import Layout, align_entries
from jaxbayes.data.axes import Axes
from jaxbayes.data.containers import read_labelled
from jaxbayes.data.reading import as_array
from jaxbayes.distributions import Distribution
from jaxbayes.errors import InputError, format_first_index
from jaxbayes.model.checks import Constraint, describe_invalid, iterate_parameter_constraints
from jaxbayes.model.failures import attribute_errors
from jaxbayes.model.program import Program, Variable
from jaxbayes.model.trace import DensityArguments, Values


def align_values(
    values: Values,
    dims: Mapping[str, tuple[str, ...]],
    coords: Mapping[str, np.ndarray],
    data_axes: Mapping[str, Axes],
    groups: Collection[str],
) -> dict[str, Any]:
    """Labelled values follow their dims, or else the axis of the data that has their labels."""
    entries = {name: read_labelled(name, value) for name, value in values.items()}
    labelled = {name: entry for name, entry in entries.items() if entry.axes}
    entries |= align_entries(labelled, Layout(dims, coords, data_axes, (), groups, ()))
    return {name: entry.values for name, entry in entries.items()}


def convert_value(name: str, value: Any, variable: Variable, role: str) -> Numbers:
    """A value in the shape and dtype of its parameter. `role` names the argument that holds it."""
    array = as_array(name, value)
    if array.shape not in ((), variable.shape):
        raise InputError(f"In {role}, {name!r} has shape {array.shape}, not {variable.shape}.")
    array = get_namespace(array).broadcast_to(array, variable.shape)
    if is_traced(array):
        if variable.is_discrete and array.dtype.kind == "f":
            raise InputError(f"In {role}, {name!r} is discrete, so it must have an integer dtype.")
    else:
        is_invalid = np.isnan(array)
        if variable.is_discrete:
            is_invalid = ~np.isfinite(array) | (np.floor(array) != array)
        if is_invalid.any():
            kind = "an integer" if variable.is_discrete else "a number"
            raise InputError(f"In {role}, {format_first_index(name, is_invalid)} is not {kind}.")
    return array.astype(int if variable.is_discrete else float)


def check_supports(
    program: Program, arguments: DensityArguments, values: Values, role: str
) -> None:
    """Reject values outside their supports, or that give the likelihood an invalid parameter."""

    def get_constraints(distributions: Mapping[str, Distribution]) -> list[Constraint]:
        names = program.model.likelihood
        return [x for k in names for x in iterate_parameter_constraints(k, distributions[k])]

    def find_invalid(values: Values, arguments: DensityArguments) -> Any:
        distributions = program.trace_constrained(values, arguments).distributions
        return (
            {name: ~distributions[name].support.contains(x) for name, x in values.items()},
            jnp.array([jnp.all(x.is_valid) for x in get_constraints(distributions)], bool),
        )

    def raise_if_outside(name: str, prior: Distribution) -> jax.Array:
        if is_outside[name].any():
            raise InputError(
                f"In {role}, {format_first_index(name, is_outside[name])} is outside its support: "
                f"it must be {prior.support}."
            )
        return jnp.asarray(values[name])

    compiled = program.get_or_build(check_supports, lambda: jit_for_single_use(find_invalid))
    with attribute_errors(program, arguments):
        is_outside, are_valid = jax.device_get(compiled(values, arguments))
    if not are_valid.all() or any(flags.any() for flags in is_outside.values()):
        # The entries are replayed on concrete values, so that a message can quote them.
        distributions = program.run_entries(arguments, raise_if_outside).distributions
        subject, requirement, value, is_valid = get_constraints(distributions)[are_valid.argmin()]
        description = describe_invalid(
            subject, np.asarray(value), ~np.asarray(is_valid), requirement
        )
        raise InputError(f"{description} Check the data, and the values in {role}.")


def describe_invalid_parameter(
    program: Program, arguments: DensityArguments, position: Numbers, fixed: Values
) -> str | None:
    """The first invalid parameter of a distribution at a position, such as an asymmetric `cov`.

    Raises:
        EntryError: If a solver fails at `position`.
    """
    descriptions: list[tuple[str, str]] = []

    def compute_constraints(position: Numbers, arguments: DensityArguments, fixed: Values) -> Any:
        values = program.trace_unconstrained(position, arguments, fixed).parameters
        items = program.trace_constrained(values, arguments).distributions.items()
        constraints = [x for item in items for x in iterate_parameter_constraints(*item)]
        descriptions.extend(x[:2] for x in constraints)
        return [(x.value, x.is_valid) for x in constraints]

    compiled = jit_for_single_use(compute_constraints)
    with attribute_errors(program, arguments):
        results = jax.device_get(compiled(position, arguments, fixed))
    for (subject, requirement), (value, is_valid) in zip(descriptions, results, strict=True):
        if not np.all(is_valid):
            return describe_invalid(subject, value, ~is_valid, requirement)
    return None
