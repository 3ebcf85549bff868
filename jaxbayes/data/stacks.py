"""The entries of `batch=`, whose leading axis indexes data sets."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxbayes.data.alignment import Entries, Layout, align_entries
from jaxbayes.data.axes import LabelledArray
from jaxbayes.data.containers import read_labelled
from jaxbayes.data.reading import fill_masked, require_copy_memory
from jaxbayes.errors import InputError


def read_stacks(entries: Mapping[str, Any], layout: Layout) -> Entries:
    """Arrays whose leading axes hold the same data sets, in the same order."""
    if not entries:
        raise InputError("batch must name at least one entry of the data.")
    stacks = {name: _read_stack(name, value, layout) for name, value in entries.items()}
    leading = {name: x.dims[0] for name, x in stacks.items() if x.dims}
    if len(set(leading.values())) > 1:
        raise InputError(
            f"The entries in batch must have the same leading dim, but have {leading}. Transpose "
            f"them so that the data sets come first."
        )
    lengths = {name: x.values.shape[0] if x.values.ndim else 0 for name, x in stacks.items()}
    if len(set(lengths.values())) > 1 or 0 in lengths.values():
        raise InputError(
            f"The entries in batch need a leading axis of one positive length, but have {lengths}."
        )
    for name, stack in stacks.items():
        require_copy_memory(name, stack.values.size)
    indices = {k: LabelledArray(np.arange(lengths[k]), x.axes[:1]) for k, x in stacks.items()}
    for name, order in align_entries(indices, Layout(observations=layout.observations)).items():
        if not np.array_equal(order.values, indices[name].values):
            stacks[name] = stacks[name].take(order.values, 0)
    return stacks


def align_stack(name: str, stack: LabelledArray, layout: Layout) -> np.ndarray:
    """The values of a stack, with every data set aligned as `align_entries` would align one."""
    if not stack.axes[1:]:
        return stack.values
    count, *shape = stack.values.shape
    indices = LabelledArray(np.arange(np.prod(shape)).reshape(shape), stack.axes[1:])
    return stack.values.reshape(count, -1)[:, align_entries({name: indices}, layout)[name].values]


def _read_stack(name: str, value: Any, layout: Layout) -> LabelledArray:
    """Where dims are declared for one data set, the remaining xarray dim is the leading one."""
    entry = read_labelled(name, value)
    try:
        entry = replace(entry, values=fill_masked(entry.values), categories=None, is_ordered=False)
    except ValueError:
        raise InputError(
            f"The data sets of {name!r} have unequal shapes. Pad them to one shape, and "
            f"exclude the padding with dist.Masked."
        ) from None
    declared = layout.dims.get(name, ())
    if declared and set(declared) < set(entry.dims):
        return entry.transpose(tuple(sorted(entry.dims, key=declared.__contains__)))
    return entry
