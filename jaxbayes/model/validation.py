"""The checks on the values of the data, derived from a model's trace and run on every call."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes._jaxpr.compilation import jit_for_single_use
from jaxbayes._jaxpr.config import allow_promotion
from jaxbayes._jaxpr.flat import FlatJaxpr, Node, bind_inputs
from jaxbayes._jaxpr.indexing import Indexing, find_indexings
from jaxbayes.arrays import is_traced
from jaxbayes.errors import InputError, format_names
from jaxbayes.model.checks import describe_invalid
from jaxbayes.model.density import get_leaf_names
from jaxbayes.model.trace import DensityArguments
from jaxbayes.supports import IntegerInterval, Support

MAX_COMPILED_RULES = 64
"""More rules run operation by operation, which compiles each distinct operation only once."""


class Unknown(NamedTuple):
    """The inputs that replace the parameters while a model is traced for its checks.

    A discrete parameter is set to a bound of its range, so that an index made of it is checked.
    """

    real: Any
    integer: Any
    is_upper_bound: Any

    def get_value(self, support: Support) -> Any:
        if not isinstance(support, IntegerInterval) or support.lower is None:
            return self.integer if support.is_discrete else self.real
        upper = jnp.where(jnp.isfinite(support.high), support.high, support.low).astype(int)
        return jnp.where(self.is_upper_bound, upper, jnp.asarray(support.low).astype(int))


class Rule(NamedTuple):
    """A requirement on an array that does not depend on the continuous parameters.

    Attributes:
        subject: The name of the array in a message.
        requirement: What it must be, in words.
        nodes: The nodes that the test reads.
        shown: The nodes whose sources in the data a message names.
        test: From the values of the inputs, the array and where it is invalid.
    """

    subject: str
    requirement: str
    nodes: Sequence[Node]
    shown: Sequence[Node]
    test: Callable[[Mapping[Node, Any]], tuple[Any, Any]]


class DataValidator:
    """Rejects impossible observations, invalid parameters and out-of-bounds indices.

    Args:
        flat: The trace of `f(unknown, arguments)`, which returns pairs of an array and a mask of
            its valid elements.
        descriptions: For each pair, the subject and the requirement.
    """

    def __init__(self, flat: FlatJaxpr, descriptions: Sequence[tuple[str, str]]) -> None:
        self._flat, self._descriptions = flat, descriptions
        self._unknown: Unknown = flat.inputs[0]
        self._inputs: DensityArguments = flat.inputs[1]
        self.data, self.varying = self._inputs.data, flat.get_dependents(self._unknown)
        self.names = get_leaf_names(self.data, "data")
        self._compiled = jit_for_single_use(self.find_violations)

    def validate(self, arguments: DensityArguments) -> None:
        """Raise for the first violated rule. Rules that read a traced leaf cannot be applied."""
        known = bind_inputs(self._inputs, arguments.unpack_constants())
        traced = [node for node, value in known.items() if is_traced(value)]
        skipped = self._flat.get_dependents(traced)
        known = {node: _replace_tracer(value) for node, value in known.items()}
        arguments = jax.tree.map(_replace_tracer, arguments)
        with jax.core.eval_context(), allow_promotion():
            rules = self._rules
            if 0 < len(rules) <= MAX_COMPILED_RULES:
                violations = self._compiled(arguments)
                rules = [rules[k] for k in np.flatnonzero(violations)]
            for rule in (rule for rule in rules if skipped.isdisjoint(rule.nodes)):
                value, is_invalid = map(np.asarray, rule.test(known))
                if is_invalid.any():
                    raise InputError(self._describe(rule, value, is_invalid))

    def find_violations(self, arguments: DensityArguments) -> Array:
        """A flag for each rule. It is traceable."""
        known = bind_inputs(self._inputs, arguments.replace(statistics=None).unpack_constants())
        return jnp.array([jnp.any(rule.test(known)[1]) for rule in self._rules], bool)

    def _describe(self, rule: Rule, value: np.ndarray, is_invalid: np.ndarray) -> str:
        names = bind_inputs(self.data, self.names)
        sources = [
            repr(name)
            for node, name in names.items()
            if name != rule.subject and not self._flat.get_dependents([node]).isdisjoint(rule.shown)
        ]
        origin = f" It comes from {format_names(sources)} in the data." if sources else ""
        return describe_invalid(rule.subject, value, is_invalid, rule.requirement) + origin

    @cached_property
    def _from_data(self) -> set[Node]:
        return self._flat.get_dependents(jax.tree.leaves(self.data))

    @cached_property
    def _rules(self) -> list[Rule]:
        """Indices come first: whatever an out-of-bounds index selects may be invalid too."""
        indexings = find_indexings(self._flat, {self._unknown.real, self._unknown.integer})
        rules = [rule for indexing in indexings for rule in self._build_index_rules(indexing)]
        for description, (value, valid) in zip(self._descriptions, self._flat.outputs, strict=True):
            # A constant parameter was checked when its distribution was made, unless JAX made it.
            is_computed = valid in self._from_data or (value.source and valid.source)
            if valid not in self.varying and is_computed:
                test = partial(self._find_invalid, value, valid)
                rules.append(Rule(*description, [valid], [value], test))
        return rules

    def _find_invalid(self, value: Node, valid: Node, known: Any) -> tuple[Any, Any]:
        values, is_valid = self._flat.evaluate((value, valid), known)
        return values, jnp.logical_not(is_valid)

    def _build_index_rules(self, indexing: Indexing) -> list[Rule]:
        nodes, length = indexing.inputs, indexing.length
        is_fixed = self.varying.isdisjoint(nodes)
        # A negative index in the code counts from the end; in the data it marks a missing label.
        is_data = not self._from_data.isdisjoint(indexing.sources)
        minimum = 0 if is_fixed and is_data else indexing.minimum

        def test(is_upper_bound: bool, known: Any) -> tuple[Any, Any]:
            known = known | {self._unknown.is_upper_bound: np.bool(is_upper_bound)}
            index = jnp.asarray(indexing.evaluate(self._flat, known), int)
            return index, (index < minimum) | (index >= length)

        requirement = (
            f"from 0 to {length - 1}, as it picks one of {length} values. Count from 0, and "
            f"clip any index whose result is not used"
        )
        if not is_fixed:
            subject = "With the discrete parameters at an end of their range, index"
            return [Rule(subject, requirement, nodes, [], partial(test, x)) for x in (False, True)]
        names = bind_inputs(self.data, self.names) if indexing.is_direct else {}
        return [
            Rule(
                names.get(nodes[0], "index") if names else "index",
                requirement,
                nodes,
                nodes,
                partial(test, False),
            )
        ]


def _replace_tracer(leaf: Any) -> Any:
    return np.zeros(leaf.shape, leaf.dtype) if is_traced(leaf) else leaf
