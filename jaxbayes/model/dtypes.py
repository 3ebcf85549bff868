"""Inference of the dtype in which the model uses each array of the data.

Whether a column holds floats, integers or booleans is often an accident of how it was loaded. It
matters all the same: floats cannot index, the cube of an integer timestamp overflows, `~1` is −2
and `True + True` is `True`.
"""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence

import numpy as np

from jaxbayes._jaxpr import primitives
from jaxbayes._jaxpr.capture import accepts_dtype
from jaxbayes._jaxpr.flat import FlatJaxpr, Node, Operation
from jaxbayes.arrays import Numbers, is_traced
from jaxbayes.errors import InputError, format_first_index
from jaxbayes.model.entries import EntryError

type Dtypes = tuple[np.dtype, ...]

REAL, INTEGER, BOOLEAN = np.dtype(float), np.dtype(np.int64), np.dtype(bool)
MAX_SINGLE_CHANGES = 20
"""Each attempt traces the model, so a model that fails for another reason fails within a second."""


def infer_dtypes[T](trace: Callable[[Dtypes], T], arrays: Sequence[Numbers]) -> tuple[Dtypes, T]:
    """The dtypes of the arrays, with as few changes as `trace` needs to succeed; and its result."""
    original = tuple(array.dtype for array in arrays)
    try:
        return original, trace(original)
    except EntryError as error:
        failure = error
    for dtypes in dict.fromkeys(_generate_alternatives(arrays)):
        try:
            result = trace(dtypes)
        except EntryError:
            continue
        undo = {k: dtype for k, dtype in enumerate(original) if dtype != dtypes[k]}
        return apply_dtype_changes(trace, dtypes, result, undo if len(undo) > 1 else {})
    raise failure


def _generate_alternatives(arrays: Sequence[Numbers]) -> Iterator[Dtypes]:
    def find(test: Callable[[np.ndarray], bool]) -> list[int]:
        return [k for k, x in enumerate(arrays) if not is_traced(x) and test(x)]

    integral = find(lambda x: x.dtype == REAL and np.array_equal(x, np.rint(x), equal_nan=True))
    flags, integers = find(lambda x: x.dtype == BOOLEAN), find(lambda x: x.dtype == INTEGER)
    singles = [[k] for k in find(lambda _: True)[:MAX_SINGLE_CHANGES]]
    swapped = [INTEGER if x.dtype == REAL else REAL for x in arrays]
    for chosen in filter(None, [integral, flags, integral + flags, integers + flags, *singles]):
        yield tuple(swapped[k] if k in chosen else x.dtype for k, x in enumerate(arrays))


def apply_dtype_changes[T](
    trace: Callable[[Dtypes], T], dtypes: Dtypes, result: T, changes: Mapping[int, np.dtype]
) -> tuple[Dtypes, T]:
    """Make each of some changes under which `trace` still succeeds, all at once if possible."""
    together = [changes] if len(changes) > 1 else []
    for attempt in [*together, *({k: dtype} for k, dtype in changes.items())]:
        candidate = tuple(attempt.get(k, dtype) for k, dtype in enumerate(dtypes))
        try:
            dtypes, result = (
                (dtypes, result) if candidate == dtypes else (candidate, trace(candidate))
            )
        except EntryError:
            continue
    return dtypes, result


def find_preferred_dtypes(
    flat: FlatJaxpr, arrays: Mapping[int, Node], varying: set[Node], continuous: Container[int]
) -> dict[int, np.dtype]:
    """Another dtype for each array whose own would silently corrupt the traced arithmetic.

    Args:
        flat: The trace of the model.
        arrays: Its inputs, by their index among the leaves of the data.
        varying: The nodes that depend on parameters.
        continuous: The observations whose simulated values would not be integers.
    """
    # As in `jnp.full_like(x, mu)`, which does not show which array gave the dtype.
    truncates = any(_is_truncation(op) and op.inputs[0] in varying for op in flat.operations)
    preferred: dict[int, np.dtype] = {}
    for k, node in arrays.items():
        if _is_real(node):
            continue
        uses = list(_iterate_exact_uses(flat, [node]))
        if any(op.name == "not" and op.outputs[0].dtype != bool for op in uses):
            preferred[k] = BOOLEAN
        elif (
            truncates
            or any(map(_differs_from_real, uses))
            or (k in continuous and not accepts_dtype(flat, node, REAL))
        ):
            preferred[k] = REAL
    return preferred


def _iterate_exact_uses(flat: FlatJaxpr, nodes: list[Node]) -> Iterator[Operation]:
    """The operations on some integers or booleans, up to those that convert them to floats."""
    visited: set[Operation] = set()
    while nodes:
        for operation in flat.get_users(nodes.pop()):
            if operation not in visited:
                visited.add(operation)
                nodes += [node for node in operation.outputs if not _is_real(node)]
                yield operation
                for body in operation.get_bodies():
                    yield from _iterate_exact_uses(
                        body, [x for x in body.inputs if not _is_real(x)]
                    )


def _differs_from_real(operation: Operation) -> bool:
    """A product may overflow. JAX adds booleans with `or`, and averages them in float32."""
    if operation.name == "convert_element_type":
        return operation.outputs[0].dtype == np.float32
    return operation.name in {*primitives.PRODUCTS, "or"} and not _is_real(operation.outputs[0])


def _is_truncation(operation: Operation) -> bool:
    is_cast = operation.name == "convert_element_type"
    return is_cast and _is_real(operation.inputs[0]) and not _is_real(operation.outputs[0])


def _is_real(node: Node) -> bool:
    return getattr(node.dtype, "kind", "f") not in "biu"


def cast(name: str, array: Numbers, traced_dtype: np.dtype) -> Numbers:
    """The same numbers as the kind of dtype that was traced. Concrete ones keep 64 bits."""
    dtype = {"b": BOOLEAN, "i": INTEGER}.get(traced_dtype.kind, REAL)
    if is_traced(array):
        return array
    if array.dtype == dtype:
        return array
    with np.errstate(invalid="ignore"):
        result = array.astype(dtype)
    if dtype != REAL and (is_changed := result != array).any():
        reason = "0 or 1, as the model uses it as a boolean"
        if dtype == INTEGER:
            reason = "a whole number, as the model uses it as an index or an integer"
        subject = format_first_index(name, is_changed)
        raise InputError(f"{subject} is {array[is_changed][0]}, but must be {reason}.")
    return result
