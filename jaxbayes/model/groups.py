"""What the codes of each group pick from, so that a label always picks its own element.

Each group is coded by the labels that occur in it. That would go wrong where two groups pick from
one array, as the home and away teams do, and where an array has room for labels that do not occur.
"""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes._jaxpr import primitives
from jaxbayes._jaxpr.flat import FlatJaxpr, Node, Operation
from jaxbayes._jaxpr.indexing import find_indexings
from jaxbayes.data.labels import encode_labels, find_labels
from jaxbayes.distributions import Distribution
from jaxbayes.errors import InputError
from jaxbayes.model.graph import ModelGraph

# Operations that treat all indices alike, as those that scale standardized effects do.
INDEX_SYMMETRIC = primitives.ELEMENTWISE | {"broadcast_in_dim", "dot_general", "transpose"}


class Lookup(NamedTuple):
    """A group whose codes pick along an axis, which is known by its dim if it has one."""

    group: str
    axis: Hashable
    length: int | None
    """`None` for an observation whose distribution has no fixed number of categories."""
    origins: frozenset[str] | None = None
    """If it is harmless to leave the last indices unused, the parameters that fill the axis."""
    is_ordinal: bool = False
    """Whether the group is an observation whose distribution depends on the order of the labels."""


def find_lookups(
    model: ModelGraph,
    flat: FlatJaxpr,
    variables: Mapping[str, Node],
    sizes: Mapping[str, int],
    exchangeable: Collection[str],
) -> Iterator[Lookup]:
    """Each `array[group]` in a trace.

    Args:
        model: The model that was traced.
        flat: Its trace.
        variables: The node of each of its variables.
        sizes: The number of labels of each group.
        exchangeable: The parameters whose prior is the same at every index of their first axis.
    """
    if not model.groups:
        return
    parameters = {variables[name]: name if name in exchangeable else None for name in model.prior}
    groups = {variables[name]: name for name in model.groups if name in variables}
    dims = {node: model.dims[name] for name, node in variables.items() if name in model.dims}
    selections = [
        selection
        for operation in flat.operations
        if operation.name == "gather"
        for selection in _iterate_indexed_axes(operation)
    ]
    # An axis as long as one of the data, or as one that is picked from by position, has an order.
    ordered = {n for node in jax.tree.leaves(flat.inputs[1].data) for n in node.shape}
    ordered |= {array.shape[k] for array, k, index in selections if index not in groups}
    for array, k, index in (selection for selection in selections if selection[2] in groups):
        group, length = groups[index], array.shape[k]
        origins = None if length in ordered else _find_origins(array, k, flat, parameters)
        if _get_unpadded_length(array, k) == sizes[group] or _is_segment_sum(array, k, index):
            origins = frozenset()
        yield Lookup(group, dims[array][k] if array in dims else (array, k), length, origins)


def _iterate_indexed_axes(operation: Operation) -> Iterator[tuple[Node, int, Node]]:
    """The array, each axis and its index, for a gather or a scatter."""
    numbers = operation.params["dimension_numbers"]
    axes = (
        numbers.start_index_map
        if operation.name == "gather"
        else numbers.scatter_dims_to_operand_dims
    )
    for k, indexing in zip(
        axes, find_indexings(FlatJaxpr([], [operation], None), set()), strict=False
    ):
        yield operation.inputs[0], k, indexing.inputs[0]


def _is_segment_sum(array: Node, axis: int, index: Node) -> bool:
    """Whether an axis was filled by the same index, as by `segment_sum`."""
    operation = array.source
    if not (operation and operation.name.startswith("scatter") and operation.inputs[0].operands):
        return False
    is_initialized_constant = all(not x.shape for x in operation.inputs[0].operands)
    return is_initialized_constant and (operation.inputs[0], axis, index) in _iterate_indexed_axes(
        operation
    )


def is_exchangeable(prior: Distribution) -> bool:
    """Whether a prior treats every index along its first axis alike."""
    batch = prior.batch_shape
    return bool(batch) and all(batch[0] not in np.shape(x) for x in jax.tree.leaves(prior))


def _get_unpadded_length(array: Node, axis: int) -> int:
    """The length of the first part of an array that has had values appended to it."""
    is_appended = array.primitive_name == "concatenate"
    if array.source and array.primitive_name == "pad":
        is_appended = array.source.params["padding_config"][axis][::2] == (0, 0)
    return (array.operands[0] if is_appended else array).shape[axis]


def _find_origins(
    array: Node, axis: int, flat: FlatJaxpr, parameters: Mapping[Node, str | None]
) -> frozenset[str] | None:
    """The parameters that fill an axis, or `None` if anything distinguishes its indices.

    Of the `parameters`, only those that are exchangeable have their names.
    """
    length, origins = array.shape[axis], set()
    nodes = {
        array,
        *(
            x
            for operation in flat.get_required_operations([array], parameters)
            for x in operation.inputs
        ),
    }
    for node in (node for node in nodes if length in node.shape):
        if (name := parameters.get(node)) and node.shape[0] == length:
            origins.add(name)
        elif node in parameters or node.primitive_name not in INDEX_SYMMETRIC:
            return None
    return frozenset(origins)


def find_shared_dims(
    lookups: Sequence[Lookup], labels: Mapping[str, np.ndarray]
) -> list[list[str]]:
    """Each set of two or more groups and dims that must have the same labels.

    A dim that shares no label with a group only gives its values other names.
    """
    sets: list[set[Hashable]] = []
    groups = {lookup.group for lookup in lookups}
    for group, axis, *_ in lookups:
        is_renaming = axis in labels and axis not in groups
        if is_renaming and (find_labels(labels[group], labels[str(axis)]) < 0).all():
            continue
        joined = {group, axis}.union(*(each for each in sets if group in each or axis in each))
        sets = [*(each for each in sets if each.isdisjoint(joined)), joined]
    named = (sorted(name for name in labels if name in each) for each in sets)
    return [names for names in named if len(names) > 1]


def find_common_labels(
    lookups: Sequence[Lookup], labels: Mapping[str, np.ndarray], declared_dims: Collection[str]
) -> dict[str, np.ndarray]:
    """New labels for the groups whose own differ from those of what they pick from.

    Args:
        lookups: The model's lookups.
        labels: Those of each group and dim.
        declared_dims: The names whose labels were given, and so must stay.
    """
    changes = {}
    for names in find_shared_dims(lookups, labels):
        declared = sorted(
            (name for name in names if name in declared_dims), key=lambda k: -len(labels[k])
        )
        common = labels[declared[0]] if declared else merge_labels([labels[name] for name in names])
        for name in (name for name in names if not np.array_equal(labels[name], common)):
            if name not in declared:
                changes[name] = common
            elif not np.array_equal(labels[name], common[: len(labels[name])]):
                raise InputError(
                    f"{declared[0]!r} and {name!r} label the same values in the model, but their "
                    f"coords differ. Give coords for just one of them."
                )
    return changes


def merge_labels(lists: Sequence[np.ndarray]) -> np.ndarray:
    """Every label: in the order of a list that has them all, or else sorted."""
    every = encode_labels(
        "labels", np.concatenate([x.astype(object) for x in lists]).tolist(), None
    )[1]
    return next((x for x in lists if len(x) == len(every)), every)


def check_lengths(
    lookups: Sequence[Lookup],
    labels: Mapping[str, np.ndarray],
    declared_dims: Collection[str],
    codes: Any,
) -> dict[str, str]:
    """Reject an array with no element for a label, or with elements that absent labels may own.

    Returns:
        For each parameter whose unused elements are harmless until it is given values, the message.
    """
    ambiguity_errors: dict[str, str] = {}
    for group, _, length, origins, _ in (x for x in lookups if x.group in codes):
        if length is None:
            continue
        count = len(labels[group])
        counts = f"{group!r} has {count} distinct labels, but picks from {length} values"
        if length <= codes[group].max(initial=-1):
            raise InputError(
                f"{counts}. Give a value for each label. A prior gets one if it has {group!r} in "
                f"dims= in place of a fixed size."
            )
        if (
            length > count
            and group not in declared_dims
            and labels[group].tolist() != [*range(count)]
        ):
            message = (
                f"{counts}, so it is not clear which value goes with which label. List the label "
                f"of each, in order, in coords={{{group!r}: [...]}}; or if {group!r} already holds "
                f"positions, leave it out of groups."
            )
            if origins is None:
                raise InputError(message)
            ambiguity_errors |= dict.fromkeys(origins, message)
    return ambiguity_errors
