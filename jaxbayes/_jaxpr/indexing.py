"""Where a traced program indexes arrays. JAX silently clamps or drops an out-of-bounds index."""

from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbayes._jaxpr import primitives
from jaxbayes._jaxpr.equinox import is_library_code
from jaxbayes._jaxpr.flat import FlatJaxpr, Node, Operation, bind_inputs, flatten_jaxpr

MAX_CHECKED_ITERATIONS = 10**7
"""Bounds the check of a loop that only a condition on the parameters would end."""


class Indexing(NamedTuple):
    """An array of indices, as the user wrote it.

    Attributes:
        length: The number of valid indices.
        minimum: The least index that JAX would count from the end; 0 if it would not.
        inputs: The nodes that the indices follow from.
        sources: Those that give their values, rather than decide whether they are used.
        compute: The indices, from the values of those nodes. A loop gives them for every pass.
    """

    length: int
    minimum: int
    inputs: list[Node]
    sources: list[Node]
    compute: Callable[..., Any] | None = None

    @property
    def is_direct(self) -> bool:
        """Whether the one input is itself the array of indices."""
        return self.compute is None

    def evaluate(self, flat: FlatJaxpr, known: Any) -> Any:
        inputs = flat.evaluate(self.inputs, known)
        return self.compute(*inputs) if self.compute else inputs[0]


def find_indexings(flat: FlatJaxpr, unknown: set[Node]) -> Iterator[Indexing]:
    """Every array of indices that can be worked out without the `unknown` inputs of a trace."""
    unknown = flat.get_dependents(unknown)
    for operation in flat.operations:
        inside = {"scan": _find_in_scan, "cond": _find_in_cond, "while": _find_in_while}.get(
            operation.name
        )
        indexings = inside(operation, unknown) if inside else _find_direct(flat, operation, unknown)
        yield from (each for each in indexings if unknown.isdisjoint(each.inputs))


def _find_direct(flat: FlatJaxpr, operation: Operation, unknown: set[Node]) -> Iterator[Indexing]:
    name, params = operation.name, operation.params
    if name == "dynamic_slice":
        indices, sizes = operation.inputs[1:], params["slice_sizes"]
        axes = range(len(indices))
    elif name == "dynamic_update_slice":
        indices, sizes = operation.inputs[2:], operation.inputs[1].shape
        axes = range(len(indices))
    elif name == "gather" and not _allows_out_of_bounds(params):
        axes, sizes = params["dimension_numbers"].start_index_map, params["slice_sizes"]
        indices = _split_index_columns(operation.inputs[1], len(axes))
    elif name.startswith("scatter") and not _is_cumulative(flat, operation.inputs[1]):
        axes = params["dimension_numbers"].scatter_dims_to_operand_dims
        indices, sizes = (
            _split_index_columns(operation.inputs[1], len(axes)),
            (1,) * len(operation.inputs[0].shape),
        )
    else:
        return
    for axis, index in zip(axes, indices, strict=False):
        length, (index, wraps) = operation.inputs[0].shape[axis], _strip_wraparound(index)
        is_lookup = index.primitive_name in ("dynamic_slice", "gather")
        if index in unknown and is_lookup and len(index.operands[0].shape) == 1:
            index = index.operands[0]  # In a[g[k]] with k unknown, any element of g may be used.
        yield Indexing(length - sizes[axis] + 1, -length if wraps else 0, [index], [index])


def _allows_out_of_bounds(gather: dict[str, Any]) -> bool:
    """Whether the user chose `mode="clip"` or a `fill_value`. By default the fill is an extreme."""
    if gather["mode"] == lax.GatherScatterMode.CLIP:
        # A slice under vmap is clipped too, but it keeps its axes.
        return bool(gather["dimension_numbers"].collapsed_slice_dims)
    fill = gather["fill_value"]
    return fill is not None and (abs(float(fill)) < 2**31 - 1 or np.isinf(fill))


def _is_cumulative(flat: FlatJaxpr, index: Node) -> bool:
    """`jnp.repeat`, `nonzero` and `unique` scatter at running totals, and mean the last to drop."""
    return any(operation.name == "cumsum" for operation in flat.get_required_operations([index]))


def _split_index_columns(index: Node, count: int) -> list[Node]:
    """The index along each axis, out of the one array in which a gather or scatter takes them."""
    if count == 1:
        return [index]
    index = _strip_reshapes(index)
    return (
        index.operands
        if index.primitive_name == "concatenate" and len(index.operands) == count
        else []
    )


def _strip_reshapes(node: Node) -> Node:
    while node.primitive_name in primitives.RESHAPES or (
        node.primitive_name == "convert_element_type"
        and np.issubdtype(node.operands[0].dtype, np.integer)
    ):
        node = node.operands[0]
    return node


def _strip_wraparound(node: Node) -> tuple[Node, bool]:
    """The index ahead of JAX's `where(i < 0, i + n, i)`, and whether that was there."""
    node = _strip_reshapes(node)
    if node.primitive_name == "select_n" and len(node.operands) == 3:
        test, index, shifted = map(_strip_reshapes, node.operands)
        is_wrap = test.primitive_name == "lt" and shifted.primitive_name == "add"
        if is_wrap and _strip_reshapes(test.operands[0]) is index is _strip_reshapes(
            shifted.operands[0]
        ):
            return index, True
    return node, False


def _lift_indexing(body: FlatJaxpr, inner: Indexing, outer: dict[Node, Node]) -> Indexing:
    """An indexing in a body, in terms of the nodes that are passed into that body."""
    used = _find_required_inputs(body, inner.inputs)
    return inner._replace(
        inputs=[outer[node] for node in used],
        sources=[outer[node] for node in _find_required_inputs(body, inner.sources)],
        compute=lambda *values: inner.evaluate(body, bind_inputs(used, values)),
    )


def _find_required_inputs(body: FlatJaxpr, nodes: list[Node]) -> list[Node]:
    needed = {*nodes, *(node for op in body.get_required_operations(nodes) for node in op.inputs)}
    return [node for node in body.inputs if node in needed]


def _find_in_cond(operation: Operation, unknown: set[Node]) -> Iterator[Indexing]:
    """A branch that the data rule out may index as it likes."""
    choice, *operands = operation.inputs
    for k, branch in enumerate(operation.params["branches"]):
        body = flatten_jaxpr(branch)
        outer = bind_inputs(body.inputs, operands)
        for inner in find_indexings(body, {node for node in outer if outer[node] in unknown}):
            indexings = _lift_indexing(body, inner, outer)

            def if_taken(
                choice: Any, *values: Any, k: int = k, indexings: Indexing = indexings
            ) -> Any:
                return jnp.where(choice == k, indexings.compute(*values), 0)  # type: ignore[misc]

            guarded = indexings._replace(inputs=[choice, *indexings.inputs], compute=if_taken)
            yield indexings if choice in unknown else guarded


def _find_in_while(operation: Operation, unknown: set[Node]) -> Iterator[Indexing]:
    """An index is followed for as long as the known conditions would let the loop run."""
    body, cond = (flatten_jaxpr(operation.params[key]) for key in ("body_jaxpr", "cond_jaxpr"))
    cond_count, body_count = operation.params["cond_nconsts"], operation.params["body_nconsts"]
    following = dict(zip(body.inputs[body_count:], body.outputs, strict=True))
    # One jaxpr for an iteration: the predicate reads the body's own nodes for the carry.
    shared = bind_inputs(cond.inputs[cond_count:], list(following))
    for other in cond.operations:
        other.inputs = [shared.get(node, node) for node in other.inputs]
    inputs = [*cond.inputs[:cond_count], *body.inputs]
    loop = FlatJaxpr(inputs, [*cond.operations, *body.operations], body.outputs)
    outer = bind_inputs(inputs, operation.inputs)
    unknown_inputs = _propagate_unknown(loop, following, {x for x in outer if outer[x] in unknown})
    known_carry = loop.get_dependents(following) - loop.get_dependents(unknown_inputs)
    predicate = shared.get(cond.outputs[0], cond.outputs[0])
    conditions = [node for node in _split_conjunction(predicate) if node in known_carry]
    # A library's loop may run past the end for some elements, and discard the results.
    if not conditions or is_library_code(operation.equation):
        unknown_inputs.update(following)
    # The predicate may read past the end, but only in the iteration that it prevents.
    for inner in find_indexings(loop, unknown_inputs):
        if known_carry.isdisjoint(inner.inputs):
            yield _lift_indexing(loop, inner, outer)
        else:
            used = _find_carried_inputs(loop, following, [*inner.inputs, *conditions])
            sources = _find_carried_inputs(loop, following, inner.sources)
            carried = {node: following[node] for node in used if node in following}
            yield inner._replace(
                inputs=[outer[node] for node in used],
                sources=[outer[node] for node in sources],
                compute=partial(_run_index_loop, loop, inner, used, carried, conditions),
            )


def _split_conjunction(predicate: Node) -> list[Node]:
    if predicate.primitive_name != "and":
        return [predicate]
    return [part for operand in predicate.operands for part in _split_conjunction(operand)]


def _run_index_loop(
    loop: FlatJaxpr,
    inner: Indexing,
    used: list[Node],
    carried: dict[Node, Node],
    conditions: list[Node],
    *values: Any,
) -> Any:
    """A while loop cut down to some indices. It gives one that is too large, or else the least."""
    known = bind_inputs(used, values)

    def find_active(carry: list[Any]) -> Any:
        """Under `vmap`, there is a flag for each element of the batch."""
        flags = loop.evaluate(conditions, known | bind_inputs(list(carried), carry))
        return reduce(jnp.logical_and, flags)

    def is_running(state: Any) -> Any:
        count, carry, least, greatest = state
        is_valid = (least >= inner.minimum) & (greatest < inner.length)
        return is_valid & (count < MAX_CHECKED_ITERATIONS) & jnp.any(find_active(carry))

    def run_iteration(state: Any) -> Any:
        count, carry, least, greatest = state
        now, is_active = known | bind_inputs(list(carried), carry), find_active(carry)

        def select(new: Any, old: Any) -> Any:
            rank, shape = jnp.ndim(is_active), jnp.shape(new)
            mask = is_active if shape[:rank] == jnp.shape(is_active) else jnp.all(is_active)
            mask = lax.broadcast_in_dim(mask, shape, range(jnp.ndim(mask)))
            return jnp.where(mask, new, old)

        index = select(jnp.asarray(inner.evaluate(loop, now), int), 0)
        carry = list(map(select, loop.evaluate(list(carried.values()), now), carry))
        least, greatest = (
            jnp.minimum(least, index.min(initial=0)),
            jnp.maximum(greatest, index.max(initial=0)),
        )
        return count + 1, carry, least, greatest

    zero = jnp.zeros((), int)
    initial = zero, [known[node] for node in carried], zero, zero
    *_, least, greatest = lax.while_loop(is_running, run_iteration, initial)
    return jnp.where(greatest >= inner.length, greatest, least)


def _propagate_unknown(
    body: FlatJaxpr, following: dict[Node, Node], unknown: set[Node]
) -> set[Node]:
    """Add the carried inputs that an unknown input reaches in some iteration."""
    for _ in following:
        reached = body.get_dependents(unknown)
        unknown = unknown | {node for node, after in following.items() if after in reached}
    return unknown


def _find_carried_inputs(
    body: FlatJaxpr, following: dict[Node, Node], nodes: list[Node]
) -> list[Node]:
    """The inputs that some nodes follow from, over all iterations."""
    used = _find_required_inputs(body, nodes)
    for _ in following:
        used = _find_required_inputs(body, [*used, *(following.get(node, node) for node in used)])
    return used


def _find_in_scan(operation: Operation, unknown: set[Node]) -> Iterator[Indexing]:
    body = flatten_jaxpr(operation.params["jaxpr"])
    outer = bind_inputs(body.inputs, operation.inputs)
    # Inputs are constants, carried values and sliced ones; outputs are carried and stacked ones.
    whole = [node for node in body.inputs if node.shape == outer[node].shape]
    kept = [a for a, b in zip(body.outputs, operation.outputs, strict=True) if a.shape == b.shape]
    following = dict(zip(whole[len(whole) - len(kept) :], kept, strict=True))
    unknown_inputs = _propagate_unknown(body, following, {x for x in outer if outer[x] in unknown})
    for inner in find_indexings(body, unknown_inputs):
        used = _find_carried_inputs(body, following, inner.inputs)
        carried = [node for node in used if node in following]
        sliced = [node for node in used if node not in whole]
        if not carried and not sliced:
            yield _lift_indexing(body, inner, outer)
            continue
        compute_all_iterations = _build_index_scan(
            operation, body, inner, used, {x: following[x] for x in carried}, sliced
        )
        yield inner._replace(
            inputs=[outer[node] for node in used],
            sources=[outer[x] for x in _find_carried_inputs(body, following, inner.sources)],
            compute=compute_all_iterations,
        )


def _build_index_scan(
    scan: Operation,
    body: FlatJaxpr,
    inner: Indexing,
    used: list[Node],
    carried: dict[Node, Node],
    sliced: list[Node],
) -> Callable[..., Any]:
    """A scan cut down to the part that makes some indices."""

    def compute(*values: Any) -> Any:
        known = bind_inputs(used, values)

        def step(carry: list[Any], row: list[Any]) -> tuple[list[Any], Any]:
            now = known | bind_inputs(list(carried), carry) | bind_inputs(sliced, row)
            return body.evaluate(list(carried.values()), now), inner.evaluate(body, now)

        first, rows = [known[node] for node in carried], [known[node] for node in sliced]
        return lax.scan(step, first, rows, scan.params["length"], scan.params["reverse"])[1]

    return compute
