"""What follows from a model's trace alone: shapes, label lookups and the checks on its data."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes._jaxpr.flat import trace_function
from jaxbayes.distributions import Custom, Distribution, Markov
from jaxbayes.model.checks import (
    check_missing,
    check_ordered_normalization,
    check_shapes,
    is_masked,
    iterate_components,
    iterate_constraints,
)
from jaxbayes.model.density import get_leaf_names
from jaxbayes.model.dtypes import cast, find_preferred_dtypes
from jaxbayes.model.entries import annotate_errors
from jaxbayes.model.groups import find_lookups, is_exchangeable
from jaxbayes.model.outcomes import find_outcome_lookups
from jaxbayes.model.program import Program, Variable
from jaxbayes.model.trace import DensityArguments
from jaxbayes.model.validation import DataValidator, Unknown


@dataclass(frozen=True, eq=False)
class ModelAnalysis:
    """A program, with what is needed to read data for it. It holds no values.

    Attributes:
        key: Equal for two models exactly if they can share the program.
        masked: The observations that may have missing values.
        preferred_dtypes: For some leaves of the data, by index, a dtype that suits their use.
    """

    key: Hashable
    program: Program
    validator: DataValidator
    masked: frozenset[str]
    preferred_dtypes: Mapping[int, np.dtype]

    def convert_data(self, data: Any) -> Any:
        """The data in the dtypes that were traced, unless a value is missing or would change."""
        if not self.program.parameter_tree:
            unmasked = {name: x for name, x in data.items() if name not in self.masked}
            check_missing(self.program.model, unmasked)
        leaves, structure = jax.tree.flatten(data)
        dtypes = [node.dtype for node in jax.tree.leaves(self.validator.data)]
        return jax.tree.unflatten(structure, map(cast, self.validator.names, leaves, dtypes))


def analyze_program(
    key: Hashable, program: Program, sizes: Mapping[str, int], arguments: DensityArguments
) -> ModelAnalysis:
    """Fill in a new program's variables and lookups. Only the shapes of `arguments` are read."""
    model, variables = program.model, dict[str, Variable]()
    descriptions: list[tuple[str, str]] = []
    masked, exchangeable, continuous = set[str](), set[str](), set[str]()

    def run(unknown: Unknown, arguments: DensityArguments) -> Any:
        def get_value(name: str, prior: Distribution) -> jax.Array:
            variables[name] = Variable.from_prior(prior)
            exchangeable.update([name] if is_exchangeable(prior) else [])
            return jnp.broadcast_to(unknown.get_value(prior.support), variables[name].shape)

        trace = program.run_entries(arguments, get_value)
        check_shapes(trace, sizes)
        check_ordered_normalization(trace)
        for name, value in trace.recorded.items():
            program.recorded[name] = jax.ShapeDtypeStruct(value.shape, value.dtype)
        for name, distribution in trace.distributions.items():
            masked.update([name] if is_masked(distribution) else [])
            continuous.update([] if distribution.support.is_discrete else [name])
            if name in model.groups:
                program.lookups += find_outcome_lookups(name, trace)
            has_custom = any(
                isinstance(x, Custom | Markov) for x in iterate_components(distribution)
            )
            if has_custom and name in trace.values:
                with annotate_errors(f"The entry {name!r}"):
                    trace.compute_term(name)  # Its indexing is to be checked too.
        constraints = list(iterate_constraints(trace))
        descriptions.extend(each[:2] for each in constraints)
        arrays = {name: x for name, x in trace.values.items() if isinstance(x, jax.Array)}
        return [(jnp.asarray(value), is_valid) for *_, value, is_valid in constraints], arrays

    unknown = Unknown(np.zeros(()), np.zeros((), int), np.zeros((), bool))
    flat = trace_function(run, unknown, arguments.unpack_constants())
    flat.outputs, nodes = flat.outputs
    program.lookups += find_lookups(model, flat, nodes, sizes, exchangeable)
    program.variables.update({name: variables[name] for name in model.prior})
    validator = DataValidator(flat, descriptions)
    leaves = dict(enumerate(jax.tree.leaves(validator.data)))
    names = get_leaf_names(validator.data, "data")
    preferred = find_preferred_dtypes(
        flat,
        {index: node for index, node in leaves.items() if names[index] not in model.groups},
        validator.varying,
        {index for index in leaves if names[index] in continuous - model.prior.keys()},
    )
    return ModelAnalysis(key, program, validator, frozenset(masked), preferred)
