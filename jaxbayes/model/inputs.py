"""The arrays and labels that a model takes, read from the data as the user holds them."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxbayes.arrays import is_traced
from jaxbayes.data.alignment import Entries, Layout, align_entries, transpose_entries
from jaxbayes.data.axes import Axes, Axis, LabelledArray
from jaxbayes.data.containers import read_dataset_axes, read_entries, read_labelled
from jaxbayes.data.labels import encode_labels, normalize_labels
from jaxbayes.data.reading import as_array, as_datum
from jaxbayes.errors import InputError, format_suggestion, validate_names
from jaxbayes.model.graph import ModelGraph
from jaxbayes.model.imputation import get_missing_dim
from jaxbayes.model.model import Model, check_defaults

type Labels = dict[str, np.ndarray]


class Inputs(NamedTuple):
    """A model with the dims that its data supply, its entries, and the coordinates of its dims."""

    model: Model
    entries: Entries
    coords: Labels


def read_inputs(
    model: Model, data: Any, coords: Mapping[str, Any] | None, needs_observations: bool
) -> Inputs:
    """The entries that a model needs. xarray data add to its `dims` and to `coords`."""
    present = read_entries(data)
    _check_names(model, present, needs_observations)
    entries = {k: read_labelled(k, present[k]) for k in model.data_names if k in present}
    dataset_axes = read_dataset_axes(data)
    if not (dataset_axes or any(entry.dims for entry in entries.values())):
        return Inputs(model, entries, read_coords(model, coords))
    entries = transpose_entries(entries, build_layout(model, {}))
    model = add_dims(model, {name: entry.dims for name, entry in entries.items() if entry.dims})
    supplied = _collect_coords(model, entries, dataset_axes)
    return Inputs(model, entries, supplied | read_coords(model, coords))


def add_dims(model: Model, dims: Mapping[str, tuple[str, ...]]) -> Model:
    """The model with dims for those entries of its data that have none."""
    new = {k: x for k, x in dims.items() if k in model.data_names and k not in model.dims}
    return model.replace(dims=new) if new else model


def read_coords(model: Model, coords: Mapping[str, Any] | None) -> Labels:
    """A validated copy of `coords=`, less the dims that imputation derives from the data."""
    if not isinstance(coords, Mapping | None):
        raise InputError(f"coords must be a dict with the labels of each dim, not {coords!r}.")
    derived_dims, labels = set(map(get_missing_dim, model.impute)), dict[str, np.ndarray]()
    dims = [dim for dim in coords or () if dim not in derived_dims]
    for dim in validate_names("coords", dims, _get_dim_names(model), "dim of the model"):
        labels[dim] = values = np.array(read_labelled(dim, (coords or {})[dim]).values)
        if values.ndim != 1 or len(set(values.tolist())) < len(values):
            raise InputError(f"The coords of {dim!r} must be a list of distinct labels.")
    return labels


def build_layout(
    model: ModelGraph, coords: Mapping[str, np.ndarray], fixed_axes: Mapping[str, Axes] = {}
) -> Layout:
    joint_inputs = [{name, *model.parents(name)} for name in model.needs]
    return Layout(model.dims, coords, fixed_axes, model.likelihood, model.groups, joint_inputs)


def convert_entries(
    model: ModelGraph, entries: Entries, labels: Labels, fixed_axes: Mapping[str, Axes] = {}
) -> tuple[dict[str, Any], dict[str, Axes]]:
    """Aligned arrays, with groups as codes, and their axes. Adds the groups' labels to `labels`."""
    entries = {k: x.replace_values(_convert_entry(model, k, x, labels)) for k, x in entries.items()}
    if any(entry.axes for entry in entries.values()):
        entries = align_entries(entries, build_layout(model, labels, fixed_axes))
    arrays = {name: entry.values for name, entry in entries.items()}
    return arrays, {name: entry.axes for name, entry in entries.items() if entry.axes}


def get_column_names(axes: Mapping[str, Axes]) -> dict[str, list[str]]:
    """The column names of each matrix that was given as a frame."""
    columns = {name: x[1] for name, x in axes.items() if len(x) == 2 and not x[1].dim}
    return {name: list(map(str, x.labels)) for name, x in columns.items() if x.labels is not None}


def _convert_entry(model: ModelGraph, name: str, entry: LabelledArray, labels: Labels) -> Any:
    if name in model.groups and not is_traced(entry.values):
        codes, labels[name] = encode_labels(name, entry, labels.get(name))
        return codes
    if name not in model.likelihood:
        return as_datum(name, entry.values)
    array = as_array(name, entry.values)
    is_count = array.dtype == bool and not model.users(name)
    return array.astype(int) if is_count else array


def _get_dim_names(model: ModelGraph) -> set[str]:
    return set(model.groups).union(*model.dims.values())


def _collect_coords(model: Model, entries: Entries, dataset_axes: Collection[Axis]) -> Labels:
    """The xarray coordinates of the model's dims, in the order of the observations."""
    names = sorted(entries, key=lambda name: name not in model.likelihood)
    dims, coords = _get_dim_names(model), dict[str, np.ndarray]()
    for axis in [*(axis for name in names for axis in entries[name].axes), *dataset_axes]:
        if axis.dim in dims - coords.keys() and axis.labels is not None and axis.labels.is_unique:
            coords[str(axis.dim)] = normalize_labels(axis.labels)
    # A dim without coordinates still gives the priors their shapes.
    unlabelled = {dim for name in model.prior for dim in model.dims.get(name, ())}
    for entry in (entry for entry in entries.values() if entry.dims):
        for dim, length in zip(entry.dims, entry.values.shape, strict=True):
            if dim in unlabelled and dim not in model.groups:
                coords.setdefault(dim, np.arange(length))
    return coords


def _check_names(model: Model, present: Mapping[Any, Any], needs_observations: bool) -> None:
    known = [name for name in [*present, *model.prior, *model.derived] if isinstance(name, str)]
    check_defaults(model, known)
    for name in model.dims.keys() - {*known, *model.data_names}:
        hint = format_suggestion(name, known)
        raise InputError(f"dims names {name!r}, which is no variable. {hint}")
    if needs_observations:
        _check_observation_in_prior(model, present)
    for name in (name for name in model.data_names if name not in present):
        if needs_observations or name not in model.likelihood or model.needs_itself(name):
            users, hint = model.users(name), format_suggestion(name, known)
            subject = f"The entry {users[0]!r}" if users else "The model"
            raise InputError(f"{subject} needs {name!r}, which is not in the data. {hint}")


def _check_observation_in_prior(model: Model, present: Mapping[Any, Any]) -> None:
    """Reject an observation that was put in the prior: it has parents, data and no children.

    Simulated data may carry true values, but then they do so for other parameters too.
    """
    named = [name for name in model.prior if name in present]
    if named and all(model.parents(name) and not model.users(name) for name in named):
        raise InputError(
            f"{named[0]!r} is in the data, but the model has it in prior=, so its values would be "
            f"ignored. Move the entry to likelihood=, or leave {named[0]!r} out of the data."
        )
