"""Missing values as parameters. A model that imputes x gains the parameter `x_missing`."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes import distributions as dist
from jaxbayes import supports
from jaxbayes._jaxpr.config import bypass_trace_cache
from jaxbayes.arrays import Numbers, is_traced
from jaxbayes.errors import InputError
from jaxbayes.model.entries import Entry
from jaxbayes.model.model import Model
from jaxbayes.model.program import Program
from jaxbayes.model.trace import DensityArguments


class Completed(dist.Masked):
    """The density of a filled-in observation, where that does not factorize by element."""

    values: Numbers

    def __init__(self, base: dist.Distribution, values: Numbers) -> None:
        super().__init__(base, True)
        self._assign(values=values)

    def admits(self, x: Numbers) -> Numbers:
        return self.base.admits(self.values)

    def _log_prob(self, x: Numbers) -> Numbers:
        return self.base.log_prob(self.values)

    def compute_pointwise_log_prob(self, x: Numbers) -> jax.Array:
        return self.base.compute_pointwise_log_prob(self.values)


def get_missing_name(name: str) -> str:
    """The parameter that holds the missing values of an observation."""
    return f"{name}_missing"


def get_missing_dim(name: str) -> str:
    """That parameter's dim, whose coordinates say where the values belong."""
    return f"{name}_position"


def get_known_name(name: str) -> str:
    """The entry of the data that holds the observation with zeros for its missing values."""
    return f"_{name}_known"


def impute_missing(model: Model, data: dict[str, Any], labels: dict[str, Any]) -> Model:
    """The model with a parameter for what is missing. Adds to `data` and `labels` what it needs."""
    present = [name for name in model.impute if name in data]
    for name in (name for name in present if is_traced(data[name])):
        raise InputError(
            f"{name!r} is traced, so its missing values cannot be counted. Build the density from "
            f"concrete data, and use density.replace_data."
        )
    if not (names := [name for name in present if np.isnan(data[name]).any()]):
        return model
    with bypass_trace_cache():
        ranges = _find_supports(model, data, {dim: len(x) for dim, x in labels.items()}, names)
    for name in names:
        _add_imputed_data(name, data, labels)
    return _build_expanded_model(model, ranges)


def update_imputed_data(name: str, data: dict[str, Any], labels: dict[str, Any]) -> None:
    """Follow a change to `data[name]`. Traced values keep the old pattern of missing values."""
    if get_known_name(name) not in data:
        return
    is_observed = data[f"_{name}_seen"]
    if is_traced(data[name], is_observed):
        data[get_known_name(name)] = jnp.where(is_observed, data[name], 0)
        return
    if (count := np.isnan(data[name]).sum()) != (expected := np.sum(~is_observed)):
        raise InputError(
            f"{name!r} has {count} missing values, but the density has {expected} parameters for "
            f"them. Build another density."
        )
    _add_imputed_data(name, data, labels)


def _add_imputed_data(name: str, data: dict[str, Any], labels: dict[str, Any]) -> None:
    is_missing = np.isnan(data[name])
    indices = np.argwhere(is_missing)
    texts = np.array([", ".join(map(str, index)) for index in indices])
    labels[get_missing_dim(name)] = indices[:, 0] if is_missing.ndim == 1 else texts
    data[get_known_name(name)] = np.where(is_missing, 0, data[name])
    data[f"_{name}_seen"] = ~is_missing
    data[f"_{name}_places"] = np.flatnonzero(is_missing)
    ranks = is_missing.cumsum().reshape(is_missing.shape) - 1
    data[f"_{name}_slots"] = np.where(is_missing, ranks, 0)


def _find_supports(
    model: Model, data: Any, sizes: Mapping[str, int], names: list[str]
) -> dict[str, Any]:
    """`None` where missing values have the observation's distribution, or else their support."""
    ranges: dict[str, Any] = {}

    def run_entries(data: Any) -> None:
        run = Program.from_model(model, sizes).run_entries(DensityArguments(data), _get_zeros)
        for name in names:
            distribution = run.distributions[name]
            if any(isinstance(x, dist.Weighted) for x in distribution.iterate_components()):
                raise InputError(
                    f"{name!r} cannot be imputed, because a Weighted row stands for several "
                    f"values. Mask the missing rows with dist.Masked."
                )
            is_family = not any(
                hasattr(distribution, part) for part in ("base", "components", "domain")
            )
            if is_family and not distribution.event_shape and not model.needs_itself(name):
                ranges[name] = None
                continue
            ranges[name] = support = getattr(distribution.support, "element", distribution.support)
            is_interval = isinstance(support, supports.Interval | supports.IntegerInterval)
            if not is_interval or is_traced(support) or any(map(np.ndim, jax.tree.leaves(support))):
                raise InputError(
                    f"{name!r} cannot be imputed, because its elements do not share one fixed "
                    f"range. Write the missing values as a parameter of your own."
                )

    # Integers can stand in for any observation, even one that is used as an index.
    jax.eval_shape(run_entries, data | {name: np.zeros(data[name].shape, int) for name in names})
    return ranges


def _get_zeros(name: str, prior: dist.Distribution) -> jax.Array:
    shape = prior.batch_shape + prior.event_shape
    return jnp.zeros(shape, int if prior.support.is_discrete else float)


def _build_expanded_model(model: Model, ranges: Mapping[str, Any]) -> Model:
    filled = {name: f"_{name}_filled" for name in ranges}
    entries: dict[str, Any] = {
        name: Entry(entry.function, {k: filled.get(x, x) for k, x in entry.arguments.items()})
        for name, entry in model.entries.items()
    }
    prior, derived, likelihood = (
        {name: entries[name] for name in part}
        for part in (model.prior, model.derived, model.likelihood)
    )
    for name, support in ranges.items():
        is_observed, indices, missing = f"_{name}_seen", f"_{name}_places", get_missing_name(name)
        if missing in model.entries or missing in model.data_names:
            raise InputError(f"Imputing {name!r} makes the parameter {missing!r}. Rename yours.")
        parts = {
            "missing": missing,
            "is_observed": is_observed,
            "known": get_known_name(name),
            "slots": f"_{name}_slots",
        }
        derived[filled[name]] = Entry(_fill_missing, parts)
        if support is None:
            prior[missing] = _wrap_entry(entries[name], _select_elements, is_observed, indices)
            likelihood[name] = _wrap_entry(entries[name], dist.Masked, is_observed)
        else:
            prior[missing] = dist.Flat(support)
            likelihood[name] = _wrap_entry(entries[name], Completed, filled[name])
    dims = {**model.dims, **{get_missing_name(name): get_missing_dim(name) for name in ranges}}
    return Model(prior, likelihood, derived, dims, model.groups)


def _wrap_entry(entry: Entry, wrap: Any, *needs: str) -> Entry:
    """The entry `wrap(distribution, *needs)`, where `distribution` is what another entry gives."""
    arguments = {name: name for name in (*entry.needs, *needs)}
    return Entry(lambda **values: wrap(entry(values), *map(values.get, needs)), arguments)


def _fill_missing(missing: Any, is_observed: Any, known: Any, slots: Any) -> jax.Array:
    return jnp.where(is_observed, jnp.asarray(known, missing.dtype), missing[slots])


def _select_elements(
    distribution: dist.Distribution, is_observed: Any, indices: Any
) -> dist.Distribution:
    """The same family, for some elements of an observation of the shape of `is_observed`."""

    def part(name: str, value: Any) -> Any:
        event = value.shape[value.ndim - distribution.parameter_supports[name].event_ndim :]
        if value.shape == event:
            return value
        return jnp.broadcast_to(value, is_observed.shape + event).reshape(-1, *event)[indices]

    return type(distribution)(
        **{name: part(name, x) for name, x in distribution.parameters.items()}
    ).expand(len(indices))
