"""A model as an immutable graph of named entries."""

import difflib
import graphlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.data.names import check_storable_names
from jaxbayes.distributions import Distribution
from jaxbayes.errors import InputError, as_names, format_names, format_suggestion
from jaxbayes.model.entries import Entry, Marginals, as_entry
from jaxbayes.model.graph import ModelGraph


class BoundModel(NamedTuple):
    """A model with its entries, and the data and coords in the form that it takes."""

    model: "Model"
    data: Any
    coords: Any


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Model(ModelGraph):
    """A prior and a likelihood, written once for every method.

    Each entry is a distribution, or a function whose argument names say which parameters, derived
    values and data it needs. Entries come in any order.

    Args:
        prior: The distribution of each parameter.
        likelihood: The distribution of each observed entry of the data.
        derived: Functions that return arrays. They are recorded with the draws, unless the name
            starts with an underscore.
        dims: The name of each axis of a variable. A prior whose dims have known coordinates is
            expanded to them.
        groups: Entries of the data that hold labels. Entries see the codes 0, ..., K − 1, and the
            labels become the coordinates of the dim of the same name.
        prepare: Turns the data as they are passed into the dict that entries read, as by stacking
            a frame's columns.
        impute: Entries of the likelihood whose missing values (NaN) become parameters. Those of `x`
            are named `x_missing`, and every entry sees `x` with them filled in.

    Example:
        ```python
        counts = jb.Model(
            prior={"rate": dist.Gamma(2, 1)},
            likelihood={"x": lambda rate: dist.Poisson(rate)},
        )
        ```
    """

    prepare: Callable[[Any], Any] | None
    impute: tuple[str, ...]
    entries: Mapping[str, Entry]
    """Every entry, each after those that it needs. Observations are data, so they come last."""

    def __init__(
        self,
        prior: Mapping[str, Any],
        likelihood: Mapping[str, Any] | None = None,
        derived: Mapping[str, Any] | None = None,
        dims: Mapping[str, str | Sequence[str]] | None = None,
        groups: str | Sequence[str] = (),
        prepare: Callable[[Any], Any] | None = None,
        impute: str | Sequence[str] = (),
    ) -> None:
        parts = {"prior": prior, "likelihood": likelihood, "derived": derived, "dims": dims}
        parts = {kind: _copy_entries(kind, part) for kind, part in parts.items()}
        parts["dims"] = {name: as_names(axes) for name, axes in (dims or {}).items()}
        vars(self).update({kind: MappingProxyType(part or {}) for kind, part in parts.items()})
        vars(self).update(groups=as_names(groups), prepare=prepare, impute=as_names(impute))
        for name in set(self.impute) - self.likelihood.keys():
            raise InputError(f"To impute {name!r}, give it a distribution in the likelihood.")
        vars(self).update(entries=MappingProxyType(_sort_entries(self)))
        vars(self).update(needs={name: entry.needs for name, entry in self.entries.items()})
        check_defaults(self, [*self.entries, *self.data_names])
        _check_dims(self)

    def replace(self, **changes: Any) -> "Model":
        """A changed copy. Dicts are merged entry by entry, and `None` removes an entry.

        Example:
            ```python
            sceptical = counts.replace(prior={"rate": dist.Gamma(20, 10)})
            ```
        """
        parts = {kind: getattr(self, kind) for kind in ("prior", "likelihood", "derived", "dims")}
        kept = {"groups": self.groups, "prepare": self.prepare, "impute": self.impute}
        for kind in changes.keys() - parts.keys() - kept.keys():
            raise InputError(f"A model has no {kind!r}. {format_suggestion(kind, [*parts, *kept])}")
        for kind in parts.keys() & changes.keys():
            parts[kind] = _merge_entries(kind, parts[kind], _copy_entries(kind, changes.pop(kind)))
        removed = self.entries.keys() - {*parts["prior"], *parts["derived"], *parts["likelihood"]}
        parts["dims"] = {name: axes for name, axes in parts["dims"].items() if name not in removed}
        model = Model(**{**parts, **kept, **changes})
        _check_spelling(self, model)
        return model

    @property
    def joint(self) -> "Model":
        """The model with any marginalized parameters restored. Otherwise it is this one."""
        return self

    def transform_density[D](self, density: D) -> D:
        """This model's `LogDensity`, from that of `joint`."""
        return density

    def bind_data(self, data: Any, coords: Any) -> BoundModel:
        """The model for these data. That of another library has no entries until then."""
        return BoundModel(self, data, coords)

    def rename_new_data(self, data: Any) -> Any:
        """New rows under the names that the entries read, which another library's may not be."""
        return data

    def __reduce__(self) -> tuple[Any, ...]:
        parts = map(dict, (self.prior, self.likelihood, self.derived, self.dims))
        return Model, (*parts, self.groups, self.prepare, self.impute)

    def __repr__(self) -> str:
        kinds = [kind for kind in ("prior", "derived", "likelihood") if getattr(self, kind)]
        return (
            f"Model({'; '.join(f'{kind}: {format_names(getattr(self, kind))}' for kind in kinds)})"
        )


def check_defaults(model: Model, variables: Iterable[str]) -> None:
    """Reject a default argument with the name of a variable, which would be silently ignored."""
    variables = set(variables)
    for name, entry in model.entries.items():
        for argument in variables.intersection(entry.defaults):
            raise InputError(
                f"In the entry {name!r}, the default argument {argument!r} shadows the variable of "
                f"that name. Drop the default to use the variable, or rename the argument."
            )


def _merge_entries(kind: str, old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    for name in new.keys() - old.keys():
        if new[name] is None:
            raise InputError(
                f"There is no {name!r} in {kind} to remove. {format_suggestion(name, old)}"
            )
    return {name: entry for name, entry in {**old, **new}.items() if entry is not None}


def _check_spelling(old: Model, new: Model) -> None:
    """A misspelt name would add an idle parameter, and leave the old prior in force."""
    needed = {name for entry in new.entries.values() for name in entry.needs}
    unchanged = [name for name in old.prior if new.prior.get(name) is old.prior[name]]
    for name in new.prior.keys() - old.prior.keys() - needed:
        if not new.entries[name].needs and difflib.get_close_matches(name, unchanged, cutoff=0.8):
            raise InputError(
                f"replace adds the parameter {name!r}, which no entry uses. "
                f"{format_suggestion(name, unchanged)} If not, write a new Model."
            )


def _copy_entries(kind: str, part: Any) -> dict[str, Any]:
    if part is None:
        return {}
    if not isinstance(part, Mapping) or not all(isinstance(name, str) for name in part):
        raise InputError(f"{kind} must be a dict whose keys are names, not {part!r}.")
    entries = part.entries() if isinstance(part, Marginals) else part
    return {
        name: _copy_arrays(x) if isinstance(x, Distribution) else x for name, x in entries.items()
    }


def _copy_arrays(distribution: Distribution) -> Distribution:
    """The same distribution, unaffected by later changes to the arrays that it was made from."""
    if not any(isinstance(x, np.ndarray) and x.ndim for x in jax.tree.leaves(distribution)):
        return distribution
    return jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, distribution)


def _sort_entries(model: Model) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for part in (model.prior, model.derived, model.likelihood):
        for name in entries.keys() & part.keys():
            raise InputError(f"{name!r} is in two of prior, derived and likelihood. Keep one.")
        entries |= {name: as_entry(name, entry) for name, entry in part.items()}
    latent = {name: entry for name, entry in entries.items() if name not in model.likelihood}
    for name in latent.keys() & model.groups:
        raise InputError(f"{name!r} is in groups, which names data, but the model defines it.")
    graph = {name: [n for n in entry.needs if n in latent] for name, entry in latent.items()}
    try:
        order = list(graphlib.TopologicalSorter(graph).static_order())
    except graphlib.CycleError as error:
        cycle = " needs ".join(map(repr, reversed(error.args[1])))
        raise InputError(f"The model has a cycle: {cycle}.") from None
    return {name: entries[name] for name in [*order, *model.likelihood]}


def _check_dims(model: Model) -> None:
    every_dim = {"chain", "draw"}.union(*model.dims.values())
    check_storable_names([*model.entries, *model.data_names, *every_dim])
    for name in every_dim & model.entries.keys():
        raise InputError(f"{name!r} names both a variable and a dim. Rename one of them.")
    for name, axes in model.dims.items():
        if len({"chain", "draw", *axes}) != len(axes) + 2:
            raise InputError(
                f"The dims of {name!r} must differ from each other and from 'chain' and 'draw', "
                f"but are {axes}."
            )
