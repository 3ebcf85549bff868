"""The data of a `Density`: any nest of dicts, tuples, lists and frames."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxbayes.data.alignment import Layout, align_entries
from jaxbayes.data.axes import Axes, LabelledArray
from jaxbayes.data.containers import is_table, read_entries, read_index, read_labelled
from jaxbayes.data.reading import as_datum, is_text


def read_tree(
    name: str, data: Any, fixed_axes: Mapping[str, Axes] | None = None
) -> tuple[Any, dict[str, Axes]]:
    """A pytree of arrays without its entries of text, and the axes of its labelled children.

    The children of each node are aligned with each other, and with their descendants.
    """
    if data is None:
        return None, {}
    if not _is_node(data):
        return as_datum(name, data), {}
    is_sequence = isinstance(data, tuple | list)
    children = dict(enumerate(data)) if is_sequence else read_entries(data)
    names = {key: f"{name}[{key}]" if is_sequence else str(key) for key in children}
    nodes, entries, nested_axes = {}, dict[str, LabelledArray](), dict[str, Axes]()
    for key, child in children.items():
        if child is not None and not _is_node(child):
            entry = read_labelled(names[key], child)
            if is_sequence or not is_text(entry.values):
                entries[names[key]] = entry.replace_values(as_datum(names[key], entry.values))
            continue
        nodes[key], child_axes = read_tree(names[key], child)
        if rows := read_index(child):  # A nested frame is aligned through its row numbers.
            entries[names[key]] = LabelledArray(np.arange(len(child)), rows)
        else:
            nested_axes |= {f"{names[key]}.{k}": axes for k, axes in child_axes.items()}
    # Different nodes may hold separate samples, whose rows overlap by chance.
    layout = Layout(
        fixed_axes={**(fixed_axes or {}), **nested_axes},
        joint_inputs=[{*entries, *(fixed_axes or ())}],
        allows_any_order=True,
    )
    entries = align_entries(entries, layout)
    for key in (key for key in children if names[key] in entries):
        values = entries[names[key]].values
        nodes[key] = {k: x[values] for k, x in nodes[key].items()} if key in nodes else values
    tree: Any = {key: nodes[key] for key in children if key in nodes}
    if is_sequence:
        structure = jax.tree.structure(data, lambda node: node is not data)
        tree = jax.tree.unflatten(structure, tree.values())
    return tree, nested_axes | {name: entry.axes for name, entry in entries.items() if entry.axes}


def _is_node(value: Any) -> bool:
    """A list is one array, unless it holds dicts, frames or arrays of several shapes."""
    if not isinstance(value, list):
        return isinstance(value, Mapping | tuple) or is_table(value)
    if value and (isinstance(value[0], Mapping) or is_table(value[0])):
        return True
    try:
        np.asarray(read_labelled("data", value).values)
    except ValueError:
        return True
    return False
