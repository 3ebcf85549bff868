"""Variables whose leading elements are known from a fit, and whose others are to be predicted."""

from collections.abc import Mapping, Set
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxbayes.arrays import Shape
from jaxbayes.distributions import Distribution
from jaxbayes.errors import warn
from jaxbayes.model import DensityArguments, LogDensity, Model, Program, Values
from jaxbayes.model.checks import find_factors
from jaxbayes.model.graph import ModelGraph
from jaxbayes.model.imputation import get_missing_name
from jaxbayes.results.variables import get_value_distribution


class Selection(NamedTuple):
    """The variables and elements that a prediction returns.

    Attributes:
        derived: The derived values to return.
        covariates: The observations that keep their values, and are not returned.
        placeholders: The entries of the data that hold stand-ins.
        starts: If the data begin with the fitted rows, each variable's first new index by axis.
    """

    derived: tuple[str, ...]
    covariates: frozenset[str] = frozenset()
    placeholders: frozenset[str] = frozenset()
    starts: tuple[tuple[str, Shape], ...] = ()

    def take_new_rows(self, values: Values) -> dict[str, Array]:
        slices = {name: tuple(slice(k, None) for k in start) for name, start in self.starts}
        return {name: x[slices[name]] if name in slices else x for name, x in values.items()}


def exclude_factors(target: LogDensity, selection: Selection) -> Selection:
    """The selection without any factors, which no ancestral simulation can take into account."""
    if names := [x for x in target.inspect_trace(find_factors) if x not in selection.covariates]:
        message = f"Simulated and predicted values ignore the factor {', '.join(map(repr, names))}."
        warn(message, UserWarning)
    return selection._replace(covariates=selection.covariates.union(names))


def find_masked_observations(target: LogDensity, unknown: Set[str]) -> frozenset[str]:
    """The observations with a `Masked` of the user's, unless they read entries in `unknown`."""
    model = target.source
    assert isinstance(model, Model)
    names = target.analysis.masked.intersection(model.likelihood).difference(model.impute)
    return frozenset(name for name in names if unknown.isdisjoint(model.parents(name)))


def add_history(target: LogDensity, history: Values) -> LogDensity:
    """The density with the fitted values of some observations among its arguments."""
    changes = {_get_history_name(name): x for name, x in history.items()}
    return replace(target, arguments=target.arguments.replace_data(changes))


def read_history(model: ModelGraph, parameters: Values, arguments: DensityArguments) -> Values:
    """The values that `add_history` stored, with any imputed ones filled in from `parameters`."""
    history = {}
    for name in (name for name in model.likelihood if _get_history_name(name) in arguments.data):
        history[name] = values = jnp.asarray(arguments.data[_get_history_name(name)])
        if (imputed := parameters.get(get_missing_name(name))) is not None:
            ranks = jnp.isnan(values).cumsum().reshape(values.shape) - 1
            history[name] = jnp.where(jnp.isnan(values), imputed[ranks], values)
    return history


def find_incomplete_parameters(program: Program, known: Mapping[str, Array]) -> list[str]:
    """The parameters of which `known` lacks some or all elements."""
    variables = program.variables.items()
    return [name for name, x in variables if name not in known or known[name].shape != x.shape]


def condition_on_known(distribution: Distribution, known: Array | None) -> Distribution:
    """For an event that extends `known`, the distribution of the rest. Any other is unchanged."""
    if known is None or not _extends_event(distribution, known):
        return distribution
    return (
        get_value_distribution(distribution)
        .expand(distribution.batch_shape)
        .condition_on_prefix(known)
    )


def insert_known(distribution: Distribution, known: Array | None, value: Array) -> Array:
    """The whole variable, from `known` and a `value` of `condition_on_known`'s distribution."""
    if known is None:
        return value
    if _extends_event(distribution, known):
        return jnp.concatenate([known.astype(value.dtype), value], -len(distribution.event_shape))
    return value.at[tuple(map(slice, known.shape))].set(known.astype(value.dtype))


def _extends_event(distribution: Distribution, known: Array) -> bool:
    event = distribution.event_shape
    return known.shape[known.ndim - len(event) :] != event


def _get_history_name(name: str) -> str:
    return f"_{name}_history"
