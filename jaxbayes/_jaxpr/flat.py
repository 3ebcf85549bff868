"""A traced function as one flat list of primitive operations."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
from jax.extend import core

from jaxbayes._jaxpr import primitives
from jaxbayes._jaxpr.config import allow_promotion


@dataclass(eq=False)
class Node:
    """A value in a `FlatJaxpr`: an input, a constant, or an output of the operation `source`."""

    shape: tuple[int, ...]
    dtype: Any
    constant: Any = None
    source: "Operation | None" = field(default=None, repr=False)
    is_reference: bool = False
    """Whether it is a mutable array, as from `jax.new_ref`."""

    @property
    def primitive_name(self) -> str | None:
        return self.source.name if self.source else None

    @property
    def operands(self) -> list["Node"]:
        return self.source.inputs if self.source else []


@dataclass(eq=False)
class Operation:
    """One application of a JAX primitive."""

    equation: core.JaxprEqn
    inputs: list[Node]
    outputs: list[Node]

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    @property
    def has_effects(self) -> bool:
        """Whether it must run, and stay where it is, even if nothing reads its outputs."""
        return bool(self.equation.effects)

    def get_bodies(self) -> list["FlatJaxpr"]:
        """The jaxprs that it calls, flattened for reading only: mutable arrays stay exposed."""
        return [_flatten(body, False) for body in core.jaxprs_in_params(self.params)]

    def apply(self, *arguments: Any, **changes: Any) -> Any:
        primitive = self.equation.primitive
        with self.equation.ctx.manager:
            return primitive.bind(*arguments, **primitive.get_bind_params(self.params | changes))


type Rules = Mapping[str, Callable[..., Any]]
"""For the name of a primitive, `rule(operation, *arguments)`, which replaces it."""


@dataclass(eq=False)
class FlatJaxpr:
    """Operations in execution order. `inputs` and `outputs` are pytrees of nodes."""

    inputs: Any
    operations: list[Operation]
    outputs: Any

    def get_dependents(self, sources: Iterable[Node]) -> set[Node]:
        """The sources, and every node that is computed from one of them."""
        reached = set(sources)
        stack = list(reached)
        while stack:
            for operation in self.get_users(stack.pop()):
                if operation.outputs and not reached.issuperset(operation.outputs):
                    reached.update(operation.outputs)
                    stack += operation.outputs
        return reached

    def get_users(self, node: Node) -> Sequence[Operation]:
        """The operations that read a node."""
        return self._users.get(node, ())

    def get_required_operations(
        self, requested: Iterable[Node], known: Container[Node] = (), with_effects: bool = False
    ) -> list[Operation]:
        """The operations, in order, that lead from the known nodes to the requested ones."""
        required = set(self._effectful if with_effects else ())
        stack = [*requested, *(node for operation in required for node in operation.inputs)]
        while stack:
            node = stack.pop()
            if node not in known and node.source in self._indices and node.source not in required:
                required.add(node.source)
                stack += node.operands
        return sorted(required, key=self._indices.__getitem__)

    def evaluate(
        self,
        requested: Any,
        known: Mapping[Node, Any],
        rules: Rules | None = None,
        with_effects: bool = False,
    ) -> Any:
        """The values of a pytree of nodes. Only the operations that they require are run."""
        values = dict(known)
        operations = self.get_required_operations(jax.tree.leaves(requested), known, with_effects)
        run_operations(operations, values, rules)
        return jax.tree.map(lambda node: values.get(node, node.constant), requested)

    @cached_property
    def _indices(self) -> dict[Operation, int]:
        return {operation: index for index, operation in enumerate(self.operations)}

    @cached_property
    def _effectful(self) -> list[Operation]:
        return [operation for operation in self.operations if operation.has_effects]

    @cached_property
    def _users(self) -> dict[Node, list[Operation]]:
        users: dict[Node, list[Operation]] = {}
        for operation in self.operations:
            for node in operation.inputs:
                users.setdefault(node, []).append(operation)
        return users


def run_operations(
    operations: Iterable[Operation], values: dict[Node, Any], rules: Rules | None = None
) -> None:
    """Apply operations in order, adding their results to `values`."""
    for operation in operations:
        apply = (rules or {}).get(operation.name, Operation.apply)
        results = apply(operation, *(values.get(x, x.constant) for x in operation.inputs))
        results = results if operation.equation.primitive.multiple_results else [results]
        values.update(zip(operation.outputs, results, strict=True))


def bind_inputs(nodes: Any, values: Any) -> dict[Node, Any]:
    """Pair a pytree of nodes with a pytree of values of the same structure."""
    return dict(zip(jax.tree.leaves(nodes), jax.tree.leaves(values), strict=True))


def trace_function(
    function: Callable[..., Any], *arguments: Any, keep_derivatives: bool = False
) -> FlatJaxpr:
    """The flat jaxpr of a function, for arguments or their `ShapeDtypeStruct`s.

    Inlining a call drops its custom derivative. So either trace a function that is already
    differentiated, or pass `keep_derivatives`, which leaves such calls as single operations.
    """
    with allow_promotion():
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    flat = flatten_jaxpr(jaxpr, keep_derivatives)
    inputs = jax.tree.unflatten(jax.tree.structure(arguments), flat.inputs)
    outputs = jax.tree.unflatten(jax.tree.structure(shapes), flat.outputs)
    return FlatJaxpr(inputs, flat.operations, outputs)


def flatten_jaxpr(jaxpr: Any, keep_derivatives: bool = False) -> FlatJaxpr:
    """The flat form of a jaxpr, such as the body of a loop. Inputs and outputs are lists."""
    flat = _flatten(jaxpr, keep_derivatives)
    return FlatJaxpr(flat.inputs, _encapsulate_references(flat.operations), flat.outputs)


def _flatten(jaxpr: Any, keep_derivatives: bool) -> FlatJaxpr:
    inlined = primitives.CALLS | (set() if keep_derivatives else primitives.CUSTOM_DERIVATIVES)
    inputs = [_create_node(variable) for variable in jaxpr.invars]
    operations: list[Operation] = []
    outputs = _inline(jaxpr, inputs, operations, inlined)
    return FlatJaxpr(inputs, operations, outputs)


def _create_node(variable: Any, **fields: Any) -> Node:
    aval = variable.aval
    shape, dtype = getattr(aval, "shape", ()), getattr(aval, "dtype", None)
    return Node(shape, dtype, is_reference=isinstance(aval, jax.ref.AbstractRef), **fields)


def _inline(
    jaxpr: Any, inputs: Sequence[Node], operations: list[Operation], inlined: Container[str]
) -> list[Node]:
    nodes = dict(zip(jaxpr.invars, inputs, strict=True))
    for variable, value in zip(jaxpr.constvars, jaxpr.consts, strict=True):
        nodes[variable] = _create_node(variable, constant=value)

    def read(atom: Any) -> Node:
        is_literal = isinstance(atom, core.Literal)
        return _create_node(atom, constant=atom.val) if is_literal else nodes[atom]

    for equation in jaxpr.eqns:
        operands = [read(atom) for atom in equation.invars]
        if equation.primitive.name in inlined:
            callee = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
            outputs = _inline(callee, operands, operations, inlined)
        else:
            operation = Operation(equation, operands, [])
            operation.outputs = [_create_node(v, source=operation) for v in equation.outvars]
            operations.append(operation)
            outputs = operation.outputs
        nodes.update(zip(equation.outvars, outputs, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _encapsulate_references(operations: list[Operation]) -> list[Operation]:
    """Merge the operations on each mutable array into one opaque call.

    A write is a dependency that operands do not show, so a pass could drop or reorder it.
    """
    first = next((op for op in operations if any(x.is_reference for x in op.outputs)), None)
    if first is None:
        return operations
    group = {first}
    while True:
        after = _follow(operations, group, lambda op: op.inputs, lambda op: op.outputs)
        before = _follow(operations[::-1], group, lambda op: op.outputs, lambda op: op.inputs)
        references = {x for op in group for x in _get_references(op)}
        sharing = {op for op in operations if not references.isdisjoint(_get_references(op))}
        if (grown := after & before | sharing) <= group:
            break
        group |= grown
    merged = _merge([op for op in operations if op in group])
    earlier = [op for op in operations if op not in after]
    later = [op for op in operations if op in after and op not in group]
    return _encapsulate_references([*earlier, merged, *later])


def _get_references(operation: Operation) -> list[Node]:
    return [node for node in [*operation.inputs, *operation.outputs] if node.is_reference]


def _follow(
    operations: Sequence[Operation],
    start: set[Operation],
    get_incoming: Callable[[Operation], list[Node]],
    get_outgoing: Callable[[Operation], list[Node]],
) -> set[Operation]:
    """`start`, and the operations that it reaches through values or through mutable arrays."""
    reached, nodes = set(), set[Node]()
    for op in operations:
        if op in start or not nodes.isdisjoint([*get_incoming(op), *_get_references(op)]):
            reached.add(op)
            nodes.update(get_outgoing(op), _get_references(op))
    return reached


def _merge(operations: list[Operation]) -> Operation:
    produced = dict.fromkeys(node for op in operations for node in op.outputs)
    inputs = list(dict.fromkeys(x for op in operations for x in op.inputs if x not in produced))
    outputs = [node for node in produced if not node.is_reference]

    @jax.jit
    def run_with_references(*arguments: Any) -> list[Any]:
        values = bind_inputs(inputs, arguments)
        run_operations(operations, values)
        return [values[node] for node in outputs]

    avals: list[Any] = [jax.core.ShapedArray(node.shape, node.dtype) for node in inputs]
    avals = [
        jax.ref.AbstractRef(aval) if node.is_reference else aval
        for node, aval in zip(inputs, avals, strict=True)
    ]
    (equation,) = jax.make_jaxpr(run_with_references)(*avals).eqns
    merged = Operation(equation, inputs, outputs)
    for node in outputs:
        node.source = merged
    return merged
