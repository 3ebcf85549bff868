"""New data as arrays that are coded, ordered and completed like the fitted data."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxbayes.data.alignment import match_columns
from jaxbayes.data.axes import Axes, LabelKind, LabelledArray
from jaxbayes.data.containers import (
    get_row_count,
    is_table,
    read_dataset_axes,
    read_entries,
    read_labelled,
)
from jaxbayes.data.labels import find_labels, normalize_labels
from jaxbayes.data.reading import unwrap_data
from jaxbayes.errors import InputError
from jaxbayes.model import LogDensity, Model
from jaxbayes.model.inputs import convert_entries, read_inputs
from jaxbayes.results.prediction.labels import (
    GroupLabels,
    extend_group_labels,
    find_group_dims,
    validate_spelling,
)
from jaxbayes.results.variables import find_required_data


class NewData(NamedTuple):
    """The new rows.

    Attributes:
        entries: The entries as `build_log_density` takes them, with defaults and placeholders.
        arrays: The same as aligned arrays, with groups as codes.
        dims: The dims of the model, and those that xarray entries supply.
        coords: The fitted labels of groups and parameters, and those given for the new rows.
        has_new_groups: Whether the call allows parameters to gain groups.
        row_dims: The dims along which the new rows extend the fit, with their lengths.
        row_count: The number of rows, if a frame gives it.
        defaults: The entries that were omitted, and keep their fitted values.
        placeholders: The entries that were omitted and that no prediction depends on.
    """

    model: Model
    entries: Mapping[str, Any]
    arrays: Mapping[str, Any]
    axes: Mapping[str, Axes]
    dims: Mapping[str, tuple[str, ...]]
    coords: Mapping[str, np.ndarray]
    groups: list[GroupLabels]
    has_new_groups: bool
    row_dims: Mapping[str, int]
    row_count: int | None
    defaults: frozenset[str]
    placeholders: frozenset[str]

    @property
    def covariates(self) -> frozenset[str]:
        """The given observations that others depend on. They are conditioned on, not predicted."""
        model = self.model
        parents = set().union(*map(model.parents, model.likelihood))
        given = parents & model.likelihood.keys() & self.arrays.keys()
        return frozenset(name for name in given if not model.needs_itself(name))


def read_new_data(
    fitted: LogDensity,
    model: Model,
    prepared: Any,
    row_count: int | None,
    parameters: Collection[str],
    coords: Mapping[str, Any],
    new_groups: bool,
) -> NewData:
    """Read `prepared`. `parameters` are those whose fitted values, and so labels, are kept."""
    data = dict(read_entries(prepared))
    given = {k: read_labelled(k, data[k]) for k in model.data_names if k in data}
    given = {k: match_columns(k, x, fitted.columns.get(k)) for k, x in given.items()}
    if is_table(prepared) or row_count is not None:
        empty = [name for name, x in given.items() if _is_empty_column(fitted, model, name, x)]
        data = {name: x for name, x in data.items() if name not in empty}
        given = {name: x for name, x in given.items() if name not in empty}
    row_count = get_row_count(prepared) if is_table(prepared) else row_count
    if row_count == 0:
        raise InputError("The new data have no rows.")
    # A name may be misspelled, and a default must not hide that.
    has_unknown_names = not is_table(prepared) and data.keys() - fitted.data.keys()
    defaults = {} if has_unknown_names else _get_defaults(fitted, model)
    defaults = {name: x for name, x in defaults.items() if name not in given}
    placeholders = _build_placeholders(fitted, model, defaults | given, row_count)
    entries = data | defaults | given | placeholders

    groups = list(extend_group_labels(fitted, given, new_groups))
    fixed_dims = {dim for name in parameters for dim in model.dims.get(name, ())}
    supplied = {x.dim: x.labels for x in read_dataset_axes(prepared) if x.labels is not None}
    row_dims = _find_row_dims(fitted, given, supplied | dict(coords), fixed_dims, row_count)
    fixed_dims = (fixed_dims - row_dims.keys()).union(model.groups)
    for dim in fixed_dims.intersection(coords):
        raise InputError(
            f"The labels of {dim!r} were fixed by the fit. Leave them out of coords, or give only "
            f"labels of new rows."
        )
    labels = {dim: x for dim, x in fitted.coords.items() if dim in fixed_dims}
    labels |= {dim: x.labels for x in groups for dim in x.dims if dim in labels}
    labels |= {str(k): normalize_labels(x) for k, x in supplied.items() if k in row_dims}
    inputs = read_inputs(model, entries, labels | dict(coords), needs_observations=False)
    arrays, axes = convert_entries(inputs.model, inputs.entries, inputs.coords)
    return NewData(
        model=model,
        entries=entries,
        arrays=arrays,
        axes=axes,
        dims=dict(inputs.model.dims),
        coords=inputs.coords,
        groups=groups,
        has_new_groups=new_groups,
        row_dims=row_dims,
        row_count=row_count,
        defaults=frozenset(defaults),
        placeholders=frozenset(placeholders),
    )


def _get_defaults(fitted: LogDensity, model: Model) -> dict[str, Any]:
    """The fitted values of scalars and of the inputs of priors."""
    prior_inputs = set().union(*map(model.parents, model.prior)) - {*model.groups}
    return {
        name: x
        for name, x in unwrap_data(fitted.data).items()
        if (np.ndim(x) == 0 or name in prior_inputs) and name not in model.likelihood
    }


def _is_empty_column(fitted: LogDensity, model: Model, name: str, entry: LabelledArray) -> bool:
    """Whether a column is entirely missing, and the prediction can do without it."""
    import pandas as pd

    if not (isinstance(entry.values, np.ndarray) and pd.isna(entry.values).all()):
        return False
    if name in model.likelihood and not model.needs_itself(name):
        return not (name in model.impute and model.users(name))
    return name not in find_required_data(fitted)


def _build_placeholders(
    fitted: LogDensity, model: Model, present: Mapping[str, Any], row_count: int | None
) -> dict[str, np.ndarray]:
    """Stand-ins for omitted entries that only censor, mask or weight absent observations."""
    absent = [name for name in model.data_names if name not in present and name in fitted.data]
    absent = [name for name in absent if name not in model.likelihood or model.needs_itself(name)]
    placeholders = {}
    for name in (name for name in absent if name not in find_required_data(fitted)):
        users = (x for x in model.likelihood if name in model.parents(x))
        if isinstance(old := fitted.data[name], np.ndarray) and present.keys().isdisjoint(users):
            if old.ndim and (count := _find_length(fitted, present, len(old)) or row_count):
                old = old[:1].repeat(count, 0)
            placeholders[name] = fitted.coords[name][old] if name in model.groups else old
    return placeholders


def _find_length(fitted: LogDensity, entries: Mapping[str, Any], fitted_length: int) -> int | None:
    """The new length of the given arrays whose leading axis had `fitted_length`."""
    names = (name for name in entries if np.shape(fitted.data.get(name))[:1] == (fitted_length,))
    shapes = (np.shape(entries[k].values) for k in names if isinstance(entries[k], LabelledArray))
    lengths = {shape[0] for shape in shapes if shape}
    return min(lengths, key=lambda length: length == fitted_length, default=None)


def _find_row_dims(
    fitted: LogDensity,
    entries: Mapping[str, LabelledArray],
    coords: Mapping[Any, Any],
    parameter_dims: Collection[str],
    row_count: int | None,
) -> dict[str, int]:
    """For each observation, its dims that differ from the fit; or else the first that is free.

    A parameter's dim holds no new rows if the new data have any of its fitted labels.
    """
    dims, group_dims = fitted.model.dims, {dim for each in find_group_dims(fitted) for dim in each}
    undeclared = {k: x for k, x in entries.items() if k not in dims and not x.dims}
    row_dims: dict[str, int] = {}
    for name in (name for name in fitted.model.likelihood if name in dims and name in fitted.data):
        candidates, differing = dict[str, int](), dict[str, int]()
        for dim, length in zip(dims[name], fitted.data[name].shape, strict=True):
            count, labels = _read_dim(fitted, entries, coords, dim, length)
            count = count or _find_length(fitted, undeclared, length)
            count = count or (row_count if dim == dims[name][0] else None)
            has_labels = labels is not None and dim in fitted.coords
            is_known = find_labels(labels, fitted.coords[dim]) >= 0 if has_labels else np.zeros(0)
            if not count or dim in group_dims or (dim in parameter_dims and is_known.any()):
                continue
            if has_labels and dim in parameter_dims:
                validate_spelling(dim, normalize_labels(labels), fitted.coords[dim])
            candidates[dim] = count
            differing |= {dim: count} if count != length or not is_known.all() else {}
        first = sorted(candidates, key=lambda dim: dim in parameter_dims)[:1]
        row_dims |= differing or {dim: candidates[dim] for dim in first}
    return row_dims


def _read_dim(
    fitted: LogDensity,
    entries: Mapping[str, LabelledArray],
    coords: Mapping[Any, Any],
    dim: str,
    fitted_length: int,
) -> tuple[int | None, Any]:
    """The new length and labels of a dim, if given. An undeclared index may hold its labels."""
    if dim in coords and np.ndim(labels := read_labelled(dim, coords[dim]).values) == 1:
        return len(labels), labels
    length = labels = None
    for name, entry in entries.items():
        dims, shape = entry.dims or fitted.model.dims.get(name, ()), np.shape(entry.values)
        if dim in dims[: len(shape)]:
            length = shape[axis := dims.index(dim)]
        elif not dims and np.shape(fitted.data.get(name))[:1] == (fitted_length,):
            axis = 0
        else:
            continue
        if entry.axes and entry.axes[axis].kind is LabelKind.KEYS:
            labels = entry.axes[axis].labels
    return length, labels
