"""Attribution of errors that arise after a model was traced: in transformations and at run time."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from jaxbayes._jaxpr import primitives
from jaxbayes._jaxpr.compilation import jit_function
from jaxbayes._jaxpr.flat import FlatJaxpr, Operation, bind_inputs, trace_function
from jaxbayes._jaxpr.solvers import iterate_equations
from jaxbayes.errors import Error
from jaxbayes.model.entries import USER_ERRORS, EntryError
from jaxbayes.model.trace import FACTOR, DensityArguments, Values

if TYPE_CHECKING:
    from jaxbayes.model.program import Program

MATCHED_LENGTH = 40
"""Two errors are the same if this many leading characters are. Later ones may quote shapes."""

_DERIVATIVE_REMEDY = (
    "Give the operation a derivative with jax.custom_jvp or jax.custom_vjp, or sample without "
    "gradients, with method=jb.Slice() or jb.Metropolis()."
)
_PROBES: dict[tuple[str, str], Callable[[Any], Any]] = {
    ("differentiated", _DERIVATIVE_REMEDY): jax.grad,
    (
        "vectorized",
        "Wrap the operation in jax.custom_batching.sequential_vmap.",
    ): (
        lambda function: lambda x: jax.vmap(function)(jax.tree.map(lambda v: jnp.stack([v, v]), x))
    ),
    ("differentiated twice", "Wrap the operation in jax.custom_vjp, or use jb.sample."): (
        lambda function: lambda x: jax.jvp(jax.grad(function), (x,), (x,))
    ),
}
"""For what cannot be done to an entry and its remedy, the transformation that shows it."""


class CallbackError(EntryError):
    """A callback in a user's function raised an error at run time."""


@contextmanager
def attribute_errors(program: "Program", arguments: DensityArguments) -> Iterator[None]:
    """Raise an error that comes from an entry as an `EntryError` with that entry's name.

    Other errors pass unchanged. Nothing is traced unless there is an error.
    """
    try:
        yield
    except USER_ERRORS as error:
        if isinstance(error, Error) or not (message := _describe_error(program, arguments, error)):
            raise
        raise (CallbackError if _is_callback_error(error) else EntryError)(message) from error


def call_compiled(
    program: "Program", arguments: DensityArguments, compiled: Callable[..., Any], *inputs: Any
) -> Any:
    """`compiled(*inputs)` under `attribute_errors`, which a pending result would escape."""
    with attribute_errors(program, arguments):
        return jax.block_until_ready(compiled(*inputs))


def _is_callback_error(error: Exception) -> bool:
    return "error calling callback" in str(error).lower()


def _describe_error(
    program: "Program", arguments: DensityArguments, error: Exception
) -> str | None:
    try:
        flat = trace_function(
            partial(_compute_entries, program),
            program.parameter_shapes,
            arguments.replace(statistics=None),
            keep_derivatives=True,
        )
    except (Error, *USER_ERRORS):
        return None
    # An entry requires the operations of the entries that it needs, so it is sorted after them.
    operations = {k: flat.get_required_operations(nodes) for k, nodes in flat.outputs.items()}
    operations = dict(sorted(operations.items(), key=lambda item: len(item[1])))
    if _is_callback_error(error):
        return _describe_callback_error(operations, str(error))
    for (action, remedy), transform in _PROBES.items():
        if _reproduces_error(flat, list(operations), transform, error):
            names = (k for k in operations if _reproduces_error(flat, [k], transform, error))
            if name := next(names, None):
                cause = str(error).strip().partition("\n")[0].rstrip(".")
                return f"{_format_subject([name])} cannot be {action}: {cause}. {remedy}"
    return None


def _compute_entries(
    program: "Program", values: Values, arguments: DensityArguments
) -> dict[str, list[jax.Array]]:
    """The arrays that each entry computes: its value or its distribution, and its log density."""
    trace = program.trace_constrained(values, arguments)
    results = {k: trace.values[k] for k in program.model.derived} | trace.factors
    for name, distribution in trace.distributions.items():
        results[name] = trace.compute_term(name) if name in trace.values else distribution
    return {
        name: [leaf for leaf in jax.tree.leaves(result) if isinstance(leaf, jax.Array)]
        for name, result in results.items()
    }


def _reproduces_error(
    flat: FlatJaxpr, names: list[str], transform: Callable[[Any], Any], error: Exception
) -> bool:
    inputs = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), flat.inputs)

    def run(values: Values, arguments: DensityArguments) -> Any:
        def sum_outputs(continuous: Values) -> jax.Array:
            known = bind_inputs(flat.inputs, ({**values, **continuous}, arguments))
            outputs = flat.evaluate([flat.outputs[name] for name in names], known, None, True)
            return sum((jnp.sum(jnp.real(x)) for x in jax.tree.leaves(outputs)), jnp.zeros(()))

        return transform(sum_outputs)({k: x for k, x in values.items() if x.dtype.kind == "f"})

    try:
        jit_function(run).lower(*inputs)
    except USER_ERRORS as other:
        is_same_text = str(other)[:MATCHED_LENGTH] == str(error)[:MATCHED_LENGTH]
        return type(other) is type(error) and is_same_text
    return False


def _describe_callback_error(operations: dict[str, list[Operation]], text: str) -> str | None:
    """`text` holds the Python traceback of the callback."""
    seen, names = set[Operation](), []
    for name, required in operations.items():
        equations = (x for op in required if op not in seen for x in iterate_equations(op.equation))
        if any(equation.primitive.name in primitives.CALLBACKS for equation in equations):
            names.append(name)
        seen.update(required)
    if not names:
        return None
    exceptions = re.findall(r"^[\w.]+: .*", text.rpartition('File "')[2], re.MULTILINE)
    cause = (exceptions[0] if exceptions else text).rstrip(". ")
    if "EquinoxRuntimeError: " in cause:
        cause = cause.partition(": ")[2]
        remedy = (
            "Check the data and the parameter values, and the solver's limits and tolerances. With "
            "throw=False, diffrax returns inf instead."
        )
    else:
        remedy = "To reject such parameter values, make the callback return NaN."
    return f"{_format_subject(names)} failed at run time: {cause}. {remedy}"


def _format_subject(names: list[str]) -> str:
    return "log_prob" if names == [FACTOR] else f"The entry {' or '.join(map(repr, names))}"
