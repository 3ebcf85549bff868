"""A model's entries, traced once and replayed from that trace.

The numbers in distributions and the arrays that entries close over become arguments, so models
that differ only in those values have equal traces, and share what is compiled.
"""

import re
from collections.abc import Hashable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from jaxbayes._jaxpr.capture import (
    FrozenJaxpr,
    NotCapturableError,
    accepts_dtype,
    compute_trace_key,
    convert_input,
)
from jaxbayes._jaxpr.config import bypass_trace_cache
from jaxbayes._jaxpr.flat import FlatJaxpr, Node, bind_inputs, trace_function
from jaxbayes._jaxpr.solvers import SolverReplay
from jaxbayes.arrays import as_real, is_traced
from jaxbayes.distributions import Custom, Distribution
from jaxbayes.distributions.custom import capture_custom_functions
from jaxbayes.errors import Error
from jaxbayes.model.checks import check_shapes, iterate_components
from jaxbayes.model.constants import lift_constants
from jaxbayes.model.entries import annotate_errors
from jaxbayes.model.evaluation import Evaluator, UserEntries
from jaxbayes.model.graph import ModelGraph
from jaxbayes.model.program import Program
from jaxbayes.model.trace import Constants, DensityArguments, Trace, Values

BOUND_FIELDS = ("low", "high", "trials", "domain")
"""The fields of distributions that set the bounds of their supports."""

# Stands for a variable whose shape is known only once the entries before it have been traced.
_placeholder = core.Primitive("placeholder")
_placeholder.def_abstract_eval(lambda *, shape, dtype: jax.core.ShapedArray(shape, dtype))


class _Result(NamedTuple):
    """What an entry returned: its pytree structure, and the leaves that are not nodes."""

    structure: Any
    static_leaves: tuple[Any, ...]
    """`Node` for each leaf that the trace computes."""


@dataclass(frozen=True, eq=False)
class CapturedEntries:
    """Entries that replay a trace. Its inputs are the data, the placeholders and the constants."""

    model: ModelGraph
    jaxpr: FrozenJaxpr
    results: Mapping[str, _Result]
    methods_key: Hashable
    """Identifies the methods of distribution classes that the user has defined."""
    is_x64: bool = field(default_factory=lambda: jax.config.jax_enable_x64)

    @property
    def replay(self) -> SolverReplay:
        return self.jaxpr.replay

    def get_key(self) -> Hashable:
        return self.jaxpr, tuple(self.results.items()), self.methods_key, self.is_x64

    def accepts_dtype(self, index: int, dtype: Any) -> bool:
        """Whether a leaf of the data may have a wider kind of dtype than it was traced with."""
        flat = self.jaxpr.flat
        return accepts_dtype(flat, jax.tree.leaves(flat.inputs[0])[index], dtype)

    def has_same_operations(self, other: object) -> bool:
        """Whether two traces are equal, but for the identity of callbacks and derivative rules."""

        def outline(jaxpr: FrozenJaxpr) -> Any:
            pairs = zip(jaxpr.flat.operations, jaxpr.key[0], strict=True)
            return jaxpr.key[1:], [
                (operation.name, re.sub(r"0x\w+", "", str(operation.params)), operands)
                for operation, (_, *operands) in pairs
            ]

        return isinstance(other, CapturedEntries) and (
            self.jaxpr == other.jaxpr or outline(self.jaxpr) == outline(other.jaxpr)
        )

    def get_unread_keys(self) -> frozenset[Hashable]:
        """The top-level entries of the data whose values no operation reads."""
        flat, data = self.jaxpr.flat, self.jaxpr.flat.inputs[0]
        outputs, items = jax.tree.leaves(flat.outputs), data.items() if type(data) is dict else ()
        arrays = ((key, node) for key, node in items if isinstance(node, Node))
        return frozenset(key for key, x in arrays if not flat.get_users(x) and x not in outputs)

    def create_evaluator(self, arguments: DensityArguments, rejects_failures: bool) -> Evaluator:
        if self.is_x64 != jax.config.jax_enable_x64:
            raise Error(
                f"This log density was built with jax_enable_x64={self.is_x64}, which has changed "
                f"since. Restore that setting, or build it again from the model."
            )
        return _Replay(self, arguments, rejects_failures)


class _Replay:
    def __init__(
        self, entries: CapturedEntries, arguments: DensityArguments, rejects_failures: bool
    ) -> None:
        self.replay, self.rejects_failures = entries.replay, rejects_failures
        self.entries, self.flat, self.data = entries, entries.jaxpr.flat, arguments.data
        data, placeholders, constants = self.flat.inputs
        self.variables = (data if entries.model.data_names else {}) | placeholders
        self.values = bind_inputs(constants, arguments.constants.unpack())
        self.operations_run: set[Any] = set()

    def evaluate(self, name: str, values: Values) -> Any:
        self._bind(self.entries.model.needs[name], values)
        structure, static_leaves = self.entries.results[name]
        computed = iter(self._compute(self.flat.outputs[0][name]))
        return structure.unflatten(next(computed) if x is Node else x for x in static_leaves)

    def finish(self, values: Values) -> dict[str, jax.Array]:
        if factors := self.flat.outputs[1]:
            self._bind(self.entries.model.prior, values)
            for node, value in bind_inputs(self.flat.inputs[0], self.data).items():
                self.values[node] = convert_input(self.flat, node, value)
        return dict(zip(factors, self._compute(list(factors.values()), True), strict=True))

    def _bind(self, names: Any, values: Values) -> None:
        for name in names:
            nodes = jax.tree.leaves(self.variables.get(name))
            if not nodes or nodes[0] in self.values:
                continue
            if np.shape(values[name]) != (expected := self.variables[name].shape):
                raise Error(
                    f"The model was traced with {name!r} of shape {expected}, but got "
                    f"{np.shape(values[name])}. Give the data an entry of that shape."
                )
            for node, value in bind_inputs(nodes, values[name]).items():
                self.values[node] = convert_input(self.flat, node, value)

    def _compute(self, nodes: list[Node], with_effects: bool = False) -> list[Any]:
        required = self.flat.get_required_operations(nodes, self.values, with_effects)
        pending = (op for op in required if op not in self.operations_run)
        self.replay.run(pending, self.values, self.rejects_failures)
        self.operations_run.update(required)
        if self.rejects_failures:
            return [self.replay.mask_failures(node, self.values) for node in nodes]
        return [self.values.get(node, node.constant) for node in nodes]


def capture_entries(entries: UserEntries, data: Any) -> tuple[CapturedEntries, Constants]:
    """Trace the user's functions for data of some shapes, with the present outer variables.

    Raises:
        NotCapturableError: If the functions have state that a trace cannot hold.
    """
    program = Program.from_model(entries.model, entries.sizes, entries.density)
    model, results, methods_keys = program.model, dict[str, _Result](), list[Hashable]()
    bound_indices: dict[str, list[int]] = {}

    def run(data: Any) -> Any:
        placeholders: dict[str, jax.Array] = {}

        def create_placeholder(name: str, distribution: Distribution) -> jax.Array:
            aval = _get_value_type(distribution)
            placeholders[name] = _placeholder.bind(shape=aval.shape, dtype=aval.dtype)
            return placeholders[name]

        trace = program.run_entries(DensityArguments(data), create_placeholder, create_placeholder)
        check_shapes(trace, entries.sizes)
        outputs = {}
        for name in model.needs:
            if name in model.derived:
                results[name], outputs[name] = _split_derived(trace.values[name])
                continue
            distribution = _capture_distribution(name, trace, methods_keys)
            results[name], outputs[name], bound_indices[name] = _split_distribution(distribution)
            if distribution.support.is_discrete and (name in model.prior or name in model.groups):
                enumerable.add(name)
        return outputs, trace.factors, placeholders

    enumerable: set[str] = set()
    # A GPU rounds float32 products unless their precision is in the trace.
    is_exact = jax.config.jax_enable_x64 or jax.default_backend() == "cpu"
    precision = nullcontext() if is_exact else jax.default_matmul_precision("highest")
    with bypass_trace_cache(), precision:
        traced = trace_function(run, data, keep_derivatives=True)
        (data_nodes,), (outputs, factors, placeholders) = traced.inputs, traced.outputs
        operations = traced.get_required_operations(
            jax.tree.leaves((outputs, factors)), set(placeholders.values()), with_effects=True
        )
        flat = FlatJaxpr(None, operations, (outputs, factors))
        bounds = {outputs[k][i]: k in enumerable for k in bound_indices for i in bound_indices[k]}
        nodes, constants = lift_constants(
            flat, [x for k in model.prior for x in outputs[k]], bounds
        )
        flat = FlatJaxpr((data_nodes, placeholders, nodes), operations, flat.outputs)
        # Named by path, so that the key is the same without the data that are never read.
        names = {node: path for path, node in jax.tree.leaves_with_path(flat.inputs)}
        jaxpr = FrozenJaxpr(flat, names, parameters=placeholders)
    return CapturedEntries(model, jaxpr, results, tuple(methods_keys)), constants


def _get_value_type(distribution: Distribution) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(int if distribution.support.is_discrete else float)
    return jax.ShapeDtypeStruct(distribution.batch_shape + distribution.event_shape, dtype)


def _capture_distribution(name: str, trace: Trace, methods_keys: list[Hashable]) -> Distribution:
    """The distribution of an entry, with traces in place of the user's functions in it."""
    distribution = trace.distributions[name]
    components = list(iterate_components(distribution))
    has_user_class = not all(type(x).__module__.startswith("jaxbayes.") for x in components)
    if not (has_user_class or any(isinstance(x, Custom) for x in components)):
        return distribution
    is_observed = name in trace.model.prior or name in trace.arguments.data
    value = trace.values[name] if is_observed else _get_value_type(distribution)
    with annotate_errors(f"The entry {name!r}"):
        distribution = capture_custom_functions(distribution, value, is_observed)
        if has_user_class:
            key = compute_trace_key(type(distribution).log_prob, distribution, value)
            if type(key) is object:  # Its methods close over a tracer.
                raise NotCapturableError(f"The distribution of {name!r} cannot be traced alone.")
            methods_keys.append(key)
    return distribution


def _is_array(leaf: Any) -> bool:
    is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic)
    if not is_array or (is_traced(leaf) and isinstance(jax.typeof(leaf), jax.ref.AbstractRef)):
        return False
    return getattr(leaf.dtype, "kind", "f") in "biufc"


def _split_derived(value: Any) -> tuple[_Result, list[Any]]:
    """A private value may hold any object. Only arrays, numbers and text outlive the trace."""

    def is_leaf(x: Any) -> bool:
        is_record = type(x) is dict and all(isinstance(key, str) for key in x)
        return not (is_record or isinstance(x, tuple | list))

    leaves, structure = jax.tree.flatten(value, is_leaf)
    static = (Node if _is_array(x) else x if np.isscalar(x) else None for x in leaves)
    return _Result(structure, tuple(static)), list(filter(_is_array, leaves))


def _split_distribution(distribution: Distribution) -> tuple[_Result, list[Any], list[int]]:
    """Also the indices, among the arrays, of those that bound the support."""
    components = iterate_components(distribution)
    fields = [vars(component).get(name) for component in components for name in BOUND_FIELDS]
    bound_ids = set(map(id, jax.tree.leaves(fields)))
    leaves, structure = jax.tree.flatten(distribution)
    arrays = [(as_real(x) if id(x) in bound_ids else x, id(x) in bound_ids) for x in leaves]
    static = tuple(Node if _is_array(x) else x for x, _ in arrays)
    arrays = [pair for pair in arrays if _is_array(pair[0])]
    bound_indices = [index for index, (_, is_bound) in enumerate(arrays) if is_bound]
    return _Result(structure, static), [x for x, _ in arrays], bound_indices
