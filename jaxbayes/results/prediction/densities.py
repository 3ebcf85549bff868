"""The model of a fit on the new rows, on the fitted rows, and on both."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxbayes.arrays import are_trees_equal
from jaxbayes.data.appending import Datum, append_rows
from jaxbayes.data.containers import read_labelled
from jaxbayes.data.reading import Size
from jaxbayes.errors import InputError
from jaxbayes.model import LogDensity, build_log_density
from jaxbayes.model.inputs import get_column_names
from jaxbayes.model.replacement import decode_data
from jaxbayes.results.prediction.inputs import NewData
from jaxbayes.results.prediction.layout import RowLayout
from jaxbayes.results.variables import describe_variables


def build_new_density(fitted: LogDensity, new: NewData, layout: RowLayout) -> LogDensity:
    """The model on the new rows alone. Where a prior needs labels for them, they are numbered."""
    coords = dict(new.coords)
    for dim in _get_sized_dims(fitted, new) - coords.keys():
        labels = fitted.coords[dim]
        coords[dim] = len(labels) + np.arange(layout.dims[dim]) if dim in layout.dims else labels
    return _build_density(fitted, new, new.entries, coords, "new")


def build_joint_density(fitted: LogDensity, new: NewData, layout: RowLayout) -> LogDensity:
    """The model on the fitted rows followed by the new ones."""
    data = _select_inputs(new, new.arrays)
    for name in data.keys() & fitted.data.keys():
        old, array = fitted.data[name], data[name]
        if name in layout.counts:
            data[name] = Size(old + array)
        elif name in layout.axes:
            data[name] = _append_entry(name, old, array, layout)
        elif np.shape(array) and not np.shape(old):  # A scalar now has a value for each row.
            count = next((n for n, m in layout.lengths.items() if m == len(array)), 0)
            data[name] = append_rows(np.broadcast_to(old, (count, *array.shape[1:])), array, [0])
    data = _build_unbatched_observations(fitted, layout) | data
    coords = {dim: fitted.coords[dim] for dim in _get_sized_dims(fitted, new)} | dict(new.coords)
    for dim in layout.dims.keys() & coords.keys():
        name = next(name for name in new.model.likelihood if dim in fitted.model.dims.get(name, ()))
        fitted_length = fitted.data[name].shape[fitted.model.dims[name].index(dim)]
        coords[dim] = np.arange(fitted_length + layout.dims[dim])
    known_dims = set(new.model.groups).union(*new.model.dims.values())  # xarray may add others.
    coords = {dim: labels for dim, labels in coords.items() if dim in known_dims}
    return _build_density(fitted, new, decode_data(data, new.model.groups, coords), coords, "joint")


def build_replaced_density(
    fitted: LogDensity, new: NewData, changes: Mapping[str, Any]
) -> LogDensity:
    """The model on the fitted rows, with `changes` to entries that hold no rows."""
    if not changes:
        return fitted
    data = _build_unbatched_observations(fitted, RowLayout()) | _select_inputs(new, fitted.data)
    data = decode_data(data | dict(changes), new.model.groups, fitted.coords)
    return _build_density(fitted, new, data, fitted.coords, "replaced")


def _append_entry(name: str, old: Datum, new: Datum, layout: RowLayout) -> Datum:
    """A scalar stands for every new row, or for one row if nothing gives their number."""
    axes = layout.axes[name]
    if not np.shape(new):
        shape = [layout.lengths.get(n, 1) if k in axes else n for k, n in enumerate(old.shape)]
        new = np.full(shape, new)
    if not np.array_equal(np.delete(old.shape, axes), np.delete(new.shape, axes)):
        raise InputError(f"{name!r} has shape {new.shape}, but had {old.shape} in the fit.")
    return append_rows(old, new, axes)


def _get_sized_dims(fitted: LogDensity, new: NewData) -> set[str]:
    """The row dims whose labels give a prior its shape."""
    dims = {dim for name in new.model.prior for dim in new.model.dims.get(name, ())}
    return dims & new.row_dims.keys() & fitted.coords.keys()


def _select_inputs(new: NewData, data: Mapping[str, Any]) -> dict[str, Any]:
    """The data without the observations to predict, whose values may be invalid for other rows."""
    model = new.model
    predicted = {x for x in model.likelihood.keys() - new.covariates if not model.needs_itself(x)}
    return {name: data[name] for name in model.data_names if name in data.keys() - predicted}


def _build_unbatched_observations(fitted: LogDensity, layout: RowLayout) -> dict[str, np.ndarray]:
    """Valid stand-ins for the observations whose distributions do not give their shapes."""
    arrays = {}
    for name, variable in describe_variables(fitted).items():
        if variable.is_unbatched:
            values, axes = fitted.data[name], layout.axes.get(name, (0,))
            is_missing = np.isnan(values).reshape(len(values), -1).any(1)
            widths = [
                (0, layout.lengths.get(n, 0) * (k in axes)) for k, n in enumerate(values.shape)
            ]
            rows = np.where(is_missing, np.argmin(is_missing), np.arange(len(values)))
            arrays[name] = np.pad(values[rows], widths, "edge")
    return arrays


def _build_density(
    fitted: LogDensity, new: NewData, data: Mapping[str, Any], coords: Mapping[str, Any], role: str
) -> LogDensity:
    """Tracing is most of the cost of a small prediction, so each role keeps its latest trace."""
    templates = fitted.get_or_build(_build_density, dict[str, tuple[Any, LogDensity]])
    entries = {
        name: read_labelled(name, data[name]) for name in new.model.data_names if name in data
    }
    key = list(entries), dict(coords), get_column_names(new.axes)
    # xarray dims and missing values change the model itself.
    is_reusable = not (new.model.impute or any(entry.dims for entry in entries.values()))
    if is_reusable and role in templates and are_trees_equal(key, templates[role][0]):
        with contextlib.suppress(InputError):  # The shapes differ, or the build names the error.
            return templates[role][1].replace_data(entries)
    if role == "joint":  # It is built first, and the others are compared with it.
        fitted.verify_source()
    target = build_log_density(new.model, data, coords, needs_observations=False, is_prepared=True)
    # The template keeps no copy of the data alive.
    blank = jax.tree.map(lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape), target.data)
    templates[role] = key, replace(target, arguments=target.arguments.replace(data=blank), axes={})
    return target
