"""Replay of a trace that calls solvers: dynamic loops, custom derivatives and run-time checks."""

import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend import core

from jaxbayes._jaxpr import primitives
from jaxbayes._jaxpr.equinox import get_failure_predicate
from jaxbayes._jaxpr.flat import FlatJaxpr, Node, Operation, bind_inputs, run_operations

type ArrayFunction = Callable[..., Sequence[Any]]


def iterate_equations(
    equation: core.JaxprEqn, opaque: Container[str] = ()
) -> Iterator[core.JaxprEqn]:
    """An equation and all that are nested in it, except inside the `opaque` primitives."""
    yield equation
    if equation.primitive.name not in opaque:
        for body in core.jaxprs_in_params(equation.params):
            for inner in body.eqns:
                yield from iterate_equations(inner, opaque)


def is_reverse_only(operation: Operation) -> bool:
    """Whether forward mode may fail or be wrong on an operation, or on its gradient."""
    equations = iterate_equations(operation.equation)
    return any(equation.primitive.name in primitives.REVERSE_ONLY for equation in equations)


class SolverReplay:
    """Runs the operations of a trace, with two substitutions.

    A loop that has no reverse-mode derivative gets one from its forward-mode Jacobian. And where
    failures are rejected, an `equinox.error_if` makes the outputs after it NaN instead of raising.

    Args:
        flat: The trace.
        parameters: The inputs that an algorithm varies and differentiates by.
    """

    def __init__(self, flat: FlatJaxpr, parameters: Iterable[Node]) -> None:
        self._flat, self._varying = flat, flat.get_dependents(parameters)
        self._loops: dict[Operation, tuple[list[Node], ArrayFunction]] = {}
        self._checks: dict[Operation, tuple[Node, set[Node]]] = {}
        for operation in flat.operations:
            if (predicate := get_failure_predicate(operation)) in self._varying:
                dependents = flat.get_dependents(operation.outputs)
                if all(map(_is_inexact, dependents.intersection(jax.tree.leaves(flat.outputs)))):
                    self._checks[operation] = predicate, dependents
            elif self._is_forward_only(operation):
                self._loops[operation] = self._wrap_loop(operation)

    @property
    def has_checks(self) -> bool:
        """Whether any failure can be rejected."""
        return bool(self._checks)

    @cached_property
    def has_solvers(self) -> bool:
        """Whether the trace has a dynamic loop, a `custom_vjp` or a callback."""
        return bool(self._loops) or any(map(is_reverse_only, self._flat.operations))

    def run(
        self, operations: Iterable[Operation], values: dict[Node, Any], rejects_failures: bool
    ) -> None:
        """Apply operations in order, adding their results to `values`."""
        for operation in operations:
            if operation in self._loops:
                inputs, function = self._loops[operation]
                results = function(*(values.get(x, x.constant) for x in inputs))
            elif rejects_failures and operation in self._checks:
                results = [values.get(x, x.constant) for x in operation.inputs]
            else:
                run_operations([operation], values)
                continue
            values.update(zip(operation.outputs, results, strict=False))

    def mask_failures(self, node: Node, values: dict[Node, Any]) -> Any:
        """The value of an output, or NaN if a check that precedes it has failed."""
        value = values.get(node, node.constant)
        for predicate, dependents in self._checks.values():
            if node in dependents:
                is_failed = jnp.any(values[predicate])
                value = value + jnp.where(is_failed, np.nan, 0).astype(node.dtype)
        return value

    def _is_forward_only(self, operation: Operation) -> bool:
        equations = iterate_equations(operation.equation, primitives.CUSTOM_DERIVATIVES)
        if not any(equation.primitive.name == "while" for equation in equations):
            return False
        inputs = list(dict.fromkeys(operation.inputs))
        function = partial(self._evaluate, inputs, operation.outputs)

        def pull_back(*arguments: Any) -> Any:
            indices = [k for k, x in enumerate(inputs) if x in self._varying and _is_inexact(x)]

            def compute_outputs(*selected: Any) -> list[Any]:
                return list(filter(_is_inexact, function(*_replace(arguments, indices, selected))))

            outputs, pullback = jax.vjp(compute_outputs, *(arguments[k] for k in indices))
            return pullback(outputs)

        try:
            jax.eval_shape(pull_back, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs))
        except ValueError:
            return True
        return False

    def _wrap_loop(self, operation: Operation) -> tuple[list[Node], ArrayFunction]:
        """A Jacobian costs one pass for each input element, so start from the parameters if there
        are fewer of them than of the loop's own operands."""
        upstream = self._flat.get_required_operations(operation.outputs)
        produced = {node for other in upstream for node in other.outputs}
        candidates = [list(dict.fromkeys(operation.inputs))]
        if not any(map(is_reverse_only, upstream[:-1])):
            nodes = dict.fromkeys(node for other in upstream for node in other.inputs)
            candidates.append([node for node in nodes if node not in produced])

        def count_elements(nodes: list[Node]) -> int:
            return sum(math.prod(x.shape) for x in nodes if x in self._varying and _is_inexact(x))

        inputs = min(candidates, key=count_elements)
        return inputs, attach_jacobian(partial(self._evaluate, inputs, operation.outputs))

    def _evaluate(self, inputs: list[Node], outputs: list[Node], *arguments: Any) -> list[Any]:
        return self._flat.evaluate(outputs, bind_inputs(inputs, arguments))


def attach_jacobian(function: ArrayFunction) -> ArrayFunction:
    """Give reverse mode, of any order, to a function of arrays that has only forward mode."""
    wrapped = jax.custom_jvp(lambda *arguments: list(function(*arguments)))

    def apply_jacobian(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        indices = [k for k, x in enumerate(tangents) if not isinstance(x, SymbolicZero)]

        def compute_jacobians(*arguments: Any) -> list[Any]:
            def compute_outputs(*selected: Any) -> Any:
                outputs = function(*_replace(arguments, indices, selected))
                return list(filter(_is_inexact, outputs)), list(outputs)

            jacfwd = jax.jacfwd(compute_outputs, range(len(indices)), has_aux=True)
            jacobians, outputs = jacfwd(*(arguments[k] for k in indices))
            return [*jax.tree.leaves(jacobians), *outputs]

        results = attach_jacobian(compute_jacobians)(*primals)
        block_count = sum(map(_is_inexact, results)) // (len(indices) + 1) * len(indices)
        blocks, outputs = iter(results[:block_count]), results[block_count:]

        def compute_tangent(output: Any) -> Any:
            if not _is_inexact(output):
                return zero_from_primal(output, symbolic_zeros=True)
            terms = (jnp.tensordot(next(blocks), tangents[k], tangents[k].ndim) for k in indices)
            return sum(terms, jnp.zeros_like(output)).astype(output.dtype)

        return outputs, list(map(compute_tangent, outputs))

    wrapped.defjvp(apply_jacobian, symbolic_zeros=True)
    return wrapped


def _replace(values: Sequence[Any], indices: list[int], changes: Sequence[Any]) -> list[Any]:
    replacements = dict(zip(indices, changes, strict=True))
    return [replacements.get(index, value) for index, value in enumerate(values)]


def _is_inexact(value: Any) -> bool:
    return jnp.issubdtype(value.dtype, jnp.inexact)
