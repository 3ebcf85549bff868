"""One trace of another library's model, in which each site can be evaluated alone."""

import itertools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters.partial_eval import dce_jaxpr

from jaxbayes._jaxpr.capture import accepts_dtype, convert_input, is_wider
from jaxbayes._jaxpr.config import bypass_trace_cache
from jaxbayes._jaxpr.flat import FlatJaxpr, Node, Operation, run_operations, trace_function
from jaxbayes.adapters.arguments import convert_arrays, is_plain_array, read_plain_arrays
from jaxbayes.adapters.sites import Adapter, Arguments, Site
from jaxbayes.arrays import Shape, is_traced
from jaxbayes.distributions import Distribution
from jaxbayes.distributions.custom import capture_custom_functions
from jaxbayes.model.entries import EntryError, annotate_errors

PRUNED_PRIMITIVES = frozenset({"scan", "cond"})
"""Each output of these may depend on only some of the inputs, and sites inside them are outputs."""


@dataclass(frozen=True)
class SiteTrace:
    """The sites of a model, with a `Node` in place of each array that the trace computes."""

    flat: FlatJaxpr
    sites: dict[str, Site]
    value_types: dict[str, jax.ShapeDtypeStruct]
    batch_shapes: dict[str, Shape]

    @property
    def arguments(self) -> dict[str, Node]:
        """The arguments that are traced. The model has read the others as concrete values."""
        return self.flat.inputs[0]

    @property
    def parameters(self) -> dict[str, Node]:
        return self.flat.inputs[1]

    def accepts(self, names: Iterable[str], arrays: Arguments) -> bool:
        """Whether `arrays` has a value for each of `names` that can replace a traced argument."""
        nodes = self.arguments
        return all(
            k in nodes
            and k in arrays
            and (nodes[k].shape, nodes[k].dtype) == (arrays[k].shape, arrays[k].dtype)
            for k in names
        )

    def extract_slice(self, outputs: Any, names: Mapping[Node, str]) -> "Slice":
        """The operations that compute a pytree from the nodes that have `names`."""
        requested = [x for x in jax.tree.leaves(outputs) if isinstance(x, Node)]
        live, operations = set(requested), list[Operation]()
        for operation in reversed(self.flat.get_required_operations(requested, names)):
            is_used = [x in live and x not in names for x in operation.outputs]
            if any(is_used):
                operations.append(_prune_operation(operation, is_used))
                live.update(operations[-1].inputs)
        inputs = {name: node for node, name in names.items() if node in live}
        return Slice(FlatJaxpr(inputs, operations[::-1], outputs))


class Slice(NamedTuple):
    """A part of a trace, as a function of named variables."""

    flat: FlatJaxpr

    @property
    def needs(self) -> list[str]:
        return list(self.flat.inputs)

    def evaluate(self, values: Mapping[str, Any]) -> Any:
        flat, known = self.flat, dict[Node, Any]()
        for name, node in flat.inputs.items():
            value = values[name]
            is_rounded = is_wider(value.dtype, node.dtype) and not accepts_dtype(
                flat, node, value.dtype
            )
            if is_rounded or value.shape != node.shape:
                raise TypeError(f"it was traced with {name!r} as {node.dtype}{list(node.shape)}.")
            known[node] = convert_input(flat, node, value)
        run_operations(flat.operations, known)
        return jax.tree.map(
            lambda x: known.get(x, x.constant) if isinstance(x, Node) else x, flat.outputs
        )


def _prune_operation(operation: Operation, is_used: list[bool]) -> Operation:
    """An operation that computes the used outputs alone, and overwrites none of the others."""
    if operation.name not in PRUNED_PRIMITIVES:
        outputs = zip(operation.outputs, is_used, strict=True)
        nodes = [node if is_needed else Node(node.shape, node.dtype) for node, is_needed in outputs]
        return Operation(operation.equation, operation.inputs, nodes)
    avals = [variable.aval for variable in operation.equation.invars]
    jaxpr, is_read = dce_jaxpr(jax.make_jaxpr(operation.apply)(*avals).jaxpr, is_used)
    inputs = dict(zip(jaxpr.invars, itertools.compress(operation.inputs, is_read), strict=True))
    used = dict(zip(jaxpr.outvars, itertools.compress(operation.outputs, is_used), strict=True))
    equation: Any
    (equation,) = jaxpr.eqns
    nodes = [used.get(x) or Node(x.aval.shape, x.aval.dtype) for x in equation.outvars]
    return Operation(equation, [inputs[x] for x in equation.invars], nodes)


def trace_arguments(
    adapter: Adapter, arguments: Arguments, converts_all: bool
) -> tuple[dict[str, Any], SiteTrace]:
    """The arguments in the form in which the model takes them, and its trace.

    Series, frames and lists stay as they are, as in the library. They become arrays only if the
    model fails on them, or if `converts_all`.
    """
    others = [name for name, value in arguments.items() if not is_plain_array(value)]
    if not converts_all:
        try:
            return _trace_arrays(adapter, arguments)
        except EntryError:
            if not convert_arrays(arguments, others):
                raise
    return _trace_arrays(adapter, {**arguments, **convert_arrays(arguments, others)})


def _trace_arrays(adapter: Adapter, arguments: Arguments) -> tuple[dict[str, Any], SiteTrace]:
    arrays = read_plain_arrays(arguments)
    trace = _select_traced(adapter, arguments, arrays)
    # Simulated values of a continuous observation take the place of its argument.
    continuous = [
        x.observed for k, x in trace.sites.items() if trace.value_types[k].dtype.kind == "f"
    ]
    widened = {
        name: arrays[name].astype(float)
        for name, node in trace.arguments.items()
        if node.dtype.kind != "f" and any(node is observed for observed in continuous)
    }
    if widened:
        arguments = {**arguments, **widened}
        trace = _select_traced(adapter, arguments, arrays | widened)
    return dict(arguments), trace


def _select_traced(adapter: Adapter, arguments: Arguments, arrays: Arguments) -> SiteTrace:
    """Trace the model with as many of `arrays` as it accepts tracers for.

    Both libraries let a model read its data as concrete values, as in `len(np.unique(group))`.
    """
    try:
        return _trace_sites(adapter, arguments, arrays, arrays)
    except EntryError:
        trace = _trace_sites(adapter, arguments, arrays, ())
    for name in arrays:
        try:
            trace = _trace_sites(adapter, arguments, arrays, [*trace.arguments, name])
        except EntryError:
            continue
    return trace


def _trace_sites(
    adapter: Adapter, arguments: Arguments, arrays: Mapping[str, Any], names: Collection[str]
) -> SiteTrace:
    shapes, sites = dict[str, jax.ShapeDtypeStruct](), dict[str, Site]()
    types, batch_shapes = dict[str, jax.ShapeDtypeStruct](), dict[str, Shape]()

    def infer_shapes(traced: Arguments) -> None:
        shapes.update(adapter.infer_parameter_shapes({**arguments, **traced}))

    def evaluate(traced: Arguments, parameters: Mapping[str, jax.Array]) -> list[jax.Array]:
        for name, site in adapter.evaluate_sites({**arguments, **traced}, parameters).items():
            if isinstance(result := site.result, Distribution):
                shape = jnp.shape(parameters[name] if site.observed is None else site.observed)
                dtype = jax.dtypes.canonicalize_dtype(int if result.support.is_discrete else float)
                types[name] = jax.ShapeDtypeStruct(shape, dtype)
                batch_shapes[name] = shape[: len(shape) - len(result.event_shape)]
                result = capture_custom_functions(result, types[name], is_observed=True)
            else:
                types[name] = jax.ShapeDtypeStruct(result.shape, result.dtype)
            sites[name] = site._replace(result=result)
        return [x for x in _iterate_leaves(sites.values()) if is_traced(x)]

    traced = {name: arrays[name] for name in names}
    with bypass_trace_cache(), annotate_errors("The model"):
        jax.eval_shape(infer_shapes, traced)
        flat = trace_function(evaluate, traced, shapes, keep_derivatives=True)
    nodes = iter(flat.outputs)

    def replace_tracers(tree: Any) -> Any:
        return jax.tree.map(lambda x: next(nodes) if is_traced(x) else x, tree)

    traced_sites = {name: Site(*replace_tracers(tuple(site))) for name, site in sites.items()}
    return SiteTrace(flat, traced_sites, types, batch_shapes)


def _iterate_leaves(sites: Iterable[Site]) -> list[Any]:
    return jax.tree.leaves(list(map(tuple, sites)))
