"""What prediction needs to know of a model's variables, read from its trace."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxbayes._jaxpr.flat import trace_function
from jaxbayes.arrays import Shape
from jaxbayes.distributions import Distribution, Masked
from jaxbayes.distributions.wrappers import ObservationWrapper
from jaxbayes.model import DensityArguments, LogDensity, Trace, Values
from jaxbayes.model.imputation import get_known_name


class VariableInfo(NamedTuple):
    """The shapes of a parameter, an observation or a derived array.

    Attributes:
        is_unbatched: Whether an observation has more axes than its distribution.
        has_prefix_conditional: Whether its event can be conditioned on its leading elements.
        term_event_ndim: The number of trailing axes that one pointwise term covers.
    """

    shape: Shape
    event_shape: Shape = ()
    is_unbatched: bool = False
    has_prefix_conditional: bool = False
    term_event_ndim: int = 0


def get_value_distribution(distribution: Distribution) -> Distribution:
    """The distribution of a value itself, whether or not it is censored, masked or weighted."""
    if isinstance(distribution, ObservationWrapper):
        return get_value_distribution(distribution.base)
    return distribution


def describe_variables(target: LogDensity) -> dict[str, VariableInfo]:
    """The shapes of every entry but the derived values that are not arrays."""
    return target.inspect_trace(_describe_variables)


def find_observed_elements(distribution: Distribution, shape: Shape) -> jax.Array:
    """Where no `Masked` hides a value of this shape."""
    is_observed = jnp.ones(shape, bool)
    if not isinstance(distribution, ObservationWrapper):
        return is_observed
    if isinstance(distribution, Masked):
        event_axes = range(-len(distribution.event_shape), 0)
        is_observed &= jnp.expand_dims(distribution.observed != 0, tuple(event_axes))
    return is_observed & find_observed_elements(distribution.base, shape)


def find_required_data(target: LogDensity) -> frozenset[str]:
    """The entries of the data that the value of any parameter or observation depends on."""
    return frozenset().union(*find_data_dependencies(target).values())


def find_data_dependencies(target: LogDensity) -> dict[str, frozenset[str]]:
    """For each parameter and observation, the entries of the data that its value depends on.

    They exclude those that only censor, mask or weight it.
    """
    program = target.program

    def get_leaves(values: Values, arguments: DensityArguments) -> dict[str, list[jax.Array]]:
        distributions = program.trace_constrained(values, arguments).distributions
        return {k: jax.tree.leaves(get_value_distribution(x)) for k, x in distributions.items()}

    def find_dependencies() -> dict[str, frozenset[str]]:
        flat = trace_function(get_leaves, program.parameter_shapes, target.arguments)
        data, dependencies = flat.inputs[1].data, {}
        inputs = {k: jax.tree.leaves([x, data.get(get_known_name(k))]) for k, x in data.items()}
        for name, outputs in flat.outputs.items():
            operations = flat.get_required_operations(outputs)
            nodes = {*outputs, *(x for operation in operations for x in operation.inputs)}
            # An integer that serves as a size has no node.
            read = (k for k, x in inputs.items() if not x or nodes.intersection(x))
            dependencies[name] = frozenset(read)
        return dependencies

    return program.get_or_build(find_data_dependencies, find_dependencies)


def _describe_variables(trace: Trace) -> dict[str, VariableInfo]:
    derived = {name: trace.values[name] for name in trace.model.derived}
    variables = {k: VariableInfo(x.shape) for k, x in derived.items() if hasattr(x, "dtype")}
    for name, distribution in trace.distributions.items():
        event = distribution.event_shape
        shape = distribution.batch_shape + event
        actual = jnp.shape(trace.values[name]) if name in trace.values else shape
        is_conditional = get_value_distribution(distribution).has_prefix_conditional
        is_unbatched, ndim = (
            len(shape) < len(actual),
            len(event) - len(distribution.observation_shape),
        )
        variables[name] = VariableInfo(actual, event, is_unbatched, is_conditional, ndim)
    return variables
