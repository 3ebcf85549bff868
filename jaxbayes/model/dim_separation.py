"""The check that a model does not combine two different dims, which equal lengths would hide.

Entries see plain arrays, which broadcast by position. So where two labelled dims have one length,
the model is traced again with one of them longer: a correct model still has consistent shapes.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxbayes.data.alignment import have_equal_labels
from jaxbayes.data.axes import Axes, Axis, LabelKind
from jaxbayes.errors import InputError, format_names
from jaxbayes.model.density import Density
from jaxbayes.model.evaluation import UserEntries
from jaxbayes.model.model import Model
from jaxbayes.model.specialization import specialize_model


def check_dim_separation(
    model: Model,
    density: Density | None,
    data: Any,
    data_axes: Mapping[str, Axes],
    coords: Mapping[str, np.ndarray],
) -> None:
    """Reject a model whose shapes are consistent only because two dims have equal lengths."""
    if not isinstance(data, dict) or not any(len(x) > 1 or x[0].dim for x in data_axes.values()):
        return
    import pandas as pd

    dims = {k: Axis(k, pd.Index(x, tupleize_cols=False), LabelKind.KEYS) for k, x in coords.items()}
    axes = {name: tuple(dims.get(k, Axis(k)) for k in x) for name, x in model.dims.items()}
    axes |= {name: x for name, x in data_axes.items() if name in data and name not in axes}
    lengths = {axis: len(axis.labels) for axis in dims.values()}
    for name in (name for name in axes if name in data):
        lengths |= dict(zip(axes[name], np.shape(data[name]), strict=True))

    def can_grow(*grown: Axis) -> bool:
        def get_increment(axis: Axis) -> int:
            return any(_is_same_dim(axis, other) for other in grown)

        arrays = {name: data[name] for name in data if density or name in model.data_names}
        for name in (name for name in axes if isinstance(arrays.get(name), np.ndarray)):
            shape = np.add(arrays[name].shape, list(map(get_increment, axes[name])))
            arrays[name] = np.zeros(shape.astype(int), arrays[name].dtype)
        sizes = {dim: len(axis.labels) + get_increment(axis) for dim, axis in dims.items()}
        try:
            specialize_model(UserEntries(model, density, sizes), arrays)
        except InputError:
            return False
        return True

    checked: list[tuple[Axis, Axis]] = []
    for name, first, second, is_broadcast in _iterate_suspects(model, density, axes, lengths):
        if any(_is_same_dim(first, a) and _is_same_dim(second, b) for a, b in checked):
            continue
        checked.append((first, second))
        # If nothing can grow, the model has fixed sizes, and the position of the axes decides.
        if not (can_grow(first) or can_grow(second)) and (is_broadcast or can_grow(first, second)):
            raise InputError(
                f"The model appears to combine {_describe(first)} with {_describe(second)} of "
                f"{name!r}, which both have length {lengths[first]}. Entries broadcast by "
                f"position: add the missing axis, as in x[:, None] or with xr.broadcast, or "
                f"transpose. If the model is right, give its priors dims= in place of fixed "
                f"sizes, or pass .to_numpy()."
            )


def _iterate_suspects(
    model: Model, density: Density | None, axes: Mapping[str, Axes], lengths: Mapping[Axis, int]
) -> Iterator[tuple[str, Axis, Axis, bool]]:
    """A variable, a dim, another of the variable's, and whether broadcasting would pair them."""
    suspects = []
    for outer in axes if density else model.likelihood.keys() & axes.keys():
        for name in axes if density else sorted({outer, *model.parents(outer)} & axes.keys()):
            pairs = itertools.product(enumerate(axes[outer][::-1]), enumerate(axes[name][::-1]))
            for (i, first), (j, second) in pairs:
                length = lengths.get(first, 0)
                if length < 2 or length != lengths.get(second) or _is_same_dim(first, second):
                    continue
                # pandas axes with unrelated labels, such as lags, are matched by position.
                is_labelled = bool(first.dim) or first.kind is LabelKind.KEYS
                is_shared = any(_is_same_dim(second, other) for other in axes[outer])
                if is_labelled and (is_shared or (first.dim and second.dim)):
                    suspects.append((name, first, second, i == j))
    return iter(sorted(suspects, key=lambda x: not x[3]))


def _is_same_dim(first: Axis, second: Axis) -> bool:
    if first.dim and first.dim == second.dim:
        return True
    are_keys = first.kind is second.kind is LabelKind.KEYS
    return are_keys and have_equal_labels(first.labels, second.labels)


def _describe(axis: Axis) -> str:
    return f"the dim {axis.dim!r}" if axis.dim else f"the axis ({format_names(axis.labels, 3)})"
