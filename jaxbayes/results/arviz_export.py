"""Draws as the `DataTree` of labelled datasets that ArviZ takes."""

import warnings
from collections.abc import Mapping
from importlib.metadata import version
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxbayes.data.names import RESERVED_DIMS, SUMMARY_DIMS, make_unique_name
from jaxbayes.data.reading import unwrap_data
from jaxbayes.errors import InputError, as_names, format_suggestion
from jaxbayes.model.density import get_named_leaves
from jaxbayes.results.context import Context
from jaxbayes.results.observation_status import ObservationStatus
from jaxbayes.results.reference import Arrays

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

SAMPLE_DIMS = ("chain", "draw")
COMPARED_GROUPS = (
    *("observed_data", "constant_data", "log_likelihood"),
    *("posterior_predictive", "prior_predictive"),
)
"""The groups in which ArviZ pairs the elements of an observation."""
MAX_MEAN_TO_SD_RATIO = 1e12
"""Above this ratio the spread of a float64 variable is rounding error: it is a constant."""


def build_tree(
    groups: Mapping[str, Arrays],
    context: Context,
    attrs: Mapping[str, object],
    statuses: Mapping[str, ObservationStatus] = MappingProxyType({}),
) -> "xr.DataTree":
    """A tree with a node for each non-empty group of draws, and nodes for the data.

    Each observation in `statuses` has only its observed elements, in every group that ArviZ
    compares with the data. If it is censored, `constant_data` has its status under the same name.
    """
    import xarray as xr

    data = flatten_data(context)
    observed = {name: x for name, x in data.items() if name in context.observed}
    constant = {name: x for name, x in data.items() if name not in observed}
    events = {k: x.is_event for k, x in statuses.items() if x.is_event is not None}
    nodes = {
        group: _build_dataset(arrays, context, SAMPLE_DIMS, group != "sample_stats")
        for group, arrays in groups.items()
    }
    nodes["observed_data"] = _build_dataset(observed, context)
    if "predictions" in groups:
        nodes["predictions_constant_data"] = _build_dataset(constant, context)
    else:
        nodes["constant_data"] = _build_dataset(constant | events, context)
    used_names = {name for node in nodes.values() for name in node.variables}
    for name, status in statuses.items():
        dim = make_unique_name(f"{name}_observed", used_names)
        is_complete = status.is_observed.all() and status.frequencies is None
        for group in () if is_complete else COMPARED_GROUPS:
            if name in nodes.get(group, ()):
                array = nodes[group][name]
                if group == "log_likelihood" and status.frequencies is not None:
                    array = array / np.maximum(status.frequencies, 1)
                selected = _select_observed(array, status.is_observed, dim)
                if status.frequencies is not None:
                    selected = _repeat_rows(selected, status.frequencies[status.is_observed], dim)
                variables = {**nodes[group].data_vars, name: selected}
                nodes[group] = xr.Dataset(variables)
    metadata: dict[str, object] = {
        "inference_library": "jaxbayes",
        "inference_library_version": version("jaxbayes"),
    }
    metadata |= {key: x if _is_netcdf_scalar(x) else str(x) for key, x in attrs.items()}
    return xr.DataTree.from_dict(
        {group: _escape_names(node).assign_attrs(metadata) for group, node in nodes.items() if node}
    )


def build_summary(
    variables: Arrays, context: Context, names: str | list[str] | None, options: Mapping[str, Any]
) -> "pd.DataFrame":
    """ArviZ's summary of some variables."""
    from arviz_base import rc_context
    from arviz_stats import summary

    names = None if names is None else list(as_names(names))
    if names and not options.get("filter_vars"):
        for name in {name.removeprefix("~") for name in names} - variables.keys():
            raise InputError(
                f"There are no draws of {name!r}. {format_suggestion(name, variables)}"
            )
    floats = {name: x.astype(float, copy=False) for name, x in variables.items() if x.size}
    dataset = _build_dataset(floats, context, SAMPLE_DIMS)
    aliases = {x: make_unique_name(x, dataset) for x in SUMMARY_DIMS if x in floats}
    if names:
        negated = {f"~{name}": f"~{alias}" for name, alias in aliases.items()}
        names = [(aliases | negated).get(name, name) for name in names]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # The R-hat of a constant is 0 / 0.
        with rc_context(_select_rounding(floats)):
            table = summary(dataset.rename(aliases), names, **options)
    if not aliases or options.get("fmt") == "xarray":
        return table
    originals = {alias: name for name, alias in aliases.items()}

    def restore_name(label: str) -> str:
        name, bracket, index = label.partition("[")
        return originals.get(name, name) + bracket + index

    return table.rename(index=restore_name, columns=restore_name)


def flatten_data(context: Context) -> dict[str, np.ndarray]:
    """The leaves of the data, under their names in a tree."""
    leaves = get_named_leaves({"data": unwrap_data(context.data)})
    data = {name.removeprefix("data."): np.asarray(x) for name, x in leaves.items()}
    return {_get_exported_name(name, context): x for name, x in data.items()}


def escape_slashes(name: str) -> str:
    """A tree and a netCDF file read a slash as a path separator, so use the division slash."""
    return name.replace("/", "\N{DIVISION SLASH}")


def _get_exported_name(name: str, context: Context) -> str:
    """Data that are named like a dim, as the codes of a group are, get the suffix `_index`."""
    is_group = name in context.groups and name not in context.observed
    if not is_group and not any(name in dims for dims in context.dims.values()):
        return name
    return make_unique_name(f"{name}_index", {*context.data}.union(*context.dims.values()))


def _build_dataset(
    arrays: Arrays, context: Context, leading_dims: tuple[str, ...] = (), cast_bools: bool = False
) -> "xr.Dataset":
    """Arrays with their dims, and a coordinate for every dim."""
    import xarray as xr

    dims_by_name = {_get_exported_name(name, context): dims for name, dims in context.dims.items()}
    variables, coords = {}, dict[str, np.ndarray]()
    used = set(arrays).union(*context.dims.values())
    for name, x in arrays.items():
        declared = dims_by_name.get(name, ())
        unnamed = (make_unique_name(f"{name}_dim_{k}", used) for k in range(len(declared), x.ndim))
        # A pointwise log likelihood lacks the event dims of a multivariate observation.
        dims = (*leading_dims, *declared, *unnamed)[: x.ndim]
        # ArviZ expects booleans among the statistics, but cannot take quantiles of any others.
        variables[name] = dims, x.view(np.int8) if x.dtype == bool and cast_bools else x
        for dim, size in zip(dims, x.shape, strict=True):
            has_labels = dim in declared and dim in context.coords
            coords[dim] = context.coords[dim] if has_labels else np.arange(size)
    reserved = [dim for dim in RESERVED_DIMS if dim in coords]
    return xr.Dataset(variables, coords).rename({x: make_unique_name(x, used) for x in reserved})


def _select_observed(array: "xr.DataArray", is_observed: np.ndarray, dim: str) -> "xr.DataArray":
    """The observed elements along the new `dim`, with their labels or flat indices.

    `az.loo` rejects the log likelihood of a masked element, which is 0 at every draw.
    """
    import xarray as xr

    start = len(SAMPLE_DIMS) * (array.dims[:2] == SAMPLE_DIMS)
    leading, trailing = array.dims[:start], array.dims[start + is_observed.ndim :]
    labels = np.flatnonzero(is_observed)
    if is_observed.ndim == 1:
        labels = array[array.dims[start]].to_numpy()[labels]
    coords = {other: array[other] for other in (*leading, *trailing)} | {dim: labels}
    index: tuple[Any, ...] = (*[slice(None)] * start, is_observed)
    values = array.to_numpy()[index]
    return xr.DataArray(values, coords, (*leading, dim, *trailing))


def _repeat_rows(array: "xr.DataArray", counts: np.ndarray, dim: str) -> "xr.DataArray":
    """Each element along `dim` repeated, so that LOO leaves out one observation, not its row."""
    repeated = array.isel({dim: np.repeat(np.arange(len(counts)), counts)})
    labels = dim, repeated[dim].to_numpy()
    return repeated.assign_coords({dim: np.arange(counts.sum()), f"{dim}_row": labels})


def _is_netcdf_scalar(value: object) -> bool:
    return type(value) in (float, str) or (type(value) is int and abs(value) < 2**63)


def _escape_names(node: "xr.Dataset") -> "xr.Dataset":
    names = [name for name in node.variables if "/" in str(name)]
    return node.rename({name: escape_slashes(str(name)) for name in names})


def _select_rounding(variables: Arrays) -> dict[str, str]:
    """ArviZ shows two digits by default, which would print the interval 1885 to 1895 as 1900."""
    ratios = np.concatenate(
        [[1.0], *(np.ravel(abs(x.mean((0, 1))) / x.std((0, 1))) for x in variables.values())]
    )
    extra_digits = int(np.log10(ratios[ratios < MAX_MEAN_TO_SD_RATIO].max()) + 0.5)
    return {"stats.round_to": f"{2 + extra_digits}g"} if extra_digits else {}
