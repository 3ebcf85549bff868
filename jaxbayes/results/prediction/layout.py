"""Which entries of the new data hold rows, and along which axes."""

from collections.abc import Collection, Iterator, Mapping
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from jaxbayes.arrays import are_trees_equal
from jaxbayes.data.reading import Size
from jaxbayes.errors import InputError
from jaxbayes.model import LogDensity
from jaxbayes.results.prediction.comparison import take_prefix
from jaxbayes.results.prediction.inputs import NewData

type RowAxes = Mapping[str, tuple[int, ...]]


class RowLayout(NamedTuple):
    """One reading of the new data. An entry that holds no rows replaces the fitted one.

    Attributes:
        axes: The row axes of each entry that holds rows.
        dims: The new length of each dim that holds rows.
        lengths: The new length of each row axis, by its fitted length.
        counts: The integers in the data that count the rows, in the fit and in the new data.
    """

    axes: RowAxes = MappingProxyType({})
    dims: Mapping[str, int] = MappingProxyType({})
    lengths: Mapping[int, int] = MappingProxyType({})
    counts: tuple[str, ...] = ()


def is_unchanged(fitted: LogDensity, new: NewData, name: str) -> bool:
    """Whether an entry equals the fitted one, or extends it, as a table with new groups does."""
    old, array = fitted.data.get(name), new.arrays[name]
    if isinstance(old, np.ndarray) and isinstance(array, np.ndarray) and old.ndim == array.ndim:
        return np.array_equal(old, take_prefix(array, old.shape), equal_nan=True)
    return are_trees_equal(old, array)


def iterate_layouts(fitted: LogDensity, new: NewData) -> Iterator[RowLayout]:
    """The readings of the new data, most plausible first.

    There is more than one only if an array keeps its fitted shape or values. It may then hold rows,
    or be a table that has the length of the rows by coincidence.
    """
    shapes = [np.shape(fitted.data.get(name)) for name in new.model.likelihood]
    names = [k for k in new.arrays if k not in new.defaults and np.shape(fitted.data.get(k))]
    changed = {name for name in names if not is_unchanged(fitted, new, name)}
    resized = {name for name in changed if np.shape(new.arrays[name]) != fitted.data[name].shape}
    all_lengths, seen = {length for shape in shapes for length in shape}, list[RowAxes]()
    for index in range(max([1, *map(len, shapes)])):
        lengths = {shape[index] for shape in shapes if index < len(shape)}
        axes = {name: _find_row_axes(fitted, new, name, lengths, index > 0) for name in names}
        rows = {k for k, x in axes.items() if x and fitted.data[k].shape[x[0]] in all_lengths}
        rows |= {name for name in resized if axes[name]}
        if not (rows or index):  # A frame, a dim or an integer may still give a number of rows.
            yield from _iterate_count_choices(fitted, new, {})
        for chosen in (
            rows,
            rows & changed and rows & {*changed, *new.model.groups},
            rows & resized,
        ):
            if chosen and (selection := {name: axes[name] for name in sorted(chosen)}) not in seen:
                seen.append(selection)
                yield from _iterate_count_choices(fitted, new, selection)
    if not resized:
        yield RowLayout()


def _find_row_axes(
    fitted: LogDensity, new: NewData, name: str, lengths: Collection[int], prefers_last: bool
) -> tuple[int, ...]:
    """By dims; or else the axes whose length has changed; or else one with one of `lengths`."""
    old, shape, dims = fitted.data[name].shape, np.shape(new.arrays[name]), fitted.model.dims
    if shape and len(shape) != len(old):
        raise InputError(f"{name!r} has shape {shape}, but had {old} in the fit.")
    resized = [k for k, length in enumerate(shape) if length != old[k]]
    if name in dims and dims.keys() & new.model.likelihood.keys():
        return tuple(
            k
            for k, dim in enumerate(dims[name])
            if dim in new.row_dims or (k in resized and dim not in new.coords)
        )
    matching = [k for k, length in enumerate(old) if length in lengths]
    return tuple(resized or (matching[-1:] if prefers_last else matching[:1]))


def _iterate_count_choices(fitted: LogDensity, new: NewData, axes: RowAxes) -> Iterator[RowLayout]:
    """An unchanged integer counts the rows only if the model fails otherwise."""
    lengths, dims = dict[int, int](), new.row_dims
    shapes = {name: np.shape(fitted.data.get(name)) for name in new.model.likelihood}
    for name, shape in shapes.items():
        pairs = zip(shape, fitted.model.dims.get(name, ()), strict=False)
        lengths |= {length: dims[dim] for length, dim in pairs if dim in dims}
    for name in (name for name in axes if np.shape(new.arrays[name])):
        lengths |= {fitted.data[name].shape[k]: new.arrays[name].shape[k] for k in axes[name]}
    sizes = {
        name: (int(old), int(x))
        for name, x in new.arrays.items()
        if isinstance(x, Size) and isinstance(old := fitted.data.get(name), Size)
        if name not in new.defaults
    }
    if not lengths:
        all_lengths = {length for shape in shapes.values() for length in shape}
        lengths = {old: count for old, count in sizes.values() if old in all_lengths}
        if new.row_count:
            lengths = {shape[0]: new.row_count for shape in shapes.values() if shape}
    if axes and not lengths:  # Scalars in place of arrays are one row.
        lengths = {fitted.data[name].shape[k]: 1 for name in axes for k in axes[name]}
    counts = tuple(name for name, pair in sizes.items() if pair in lengths.items())
    changed = tuple(name for name in counts if new.arrays[name] != fitted.data[name])
    for chosen in dict.fromkeys([changed, counts]):
        yield RowLayout(axes, dims, lengths, chosen)
