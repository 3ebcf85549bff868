"""A regression as a `Model` with priors, whose parameters have the names that users see."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxbayes import distributions as dist
from jaxbayes import special
from jaxbayes.arrays import Numbers
from jaxbayes.data.axes import LabelledArray
from jaxbayes.data.names import SUMMARY_DIMS
from jaxbayes.model import Model, Values, bind
from jaxbayes.regression.design import Design, Group, claim_name
from jaxbayes.regression.likelihood import Inputs
from jaxbayes.regression.priors import build_priors, get_correlation_name
from jaxbayes.regression.solution import Solution, get_factor_name
from jaxbayes.regression.table import Table, list_columns, read_table

RESERVED_NAMES = ("chain", "draw", *SUMMARY_DIMS)


class Names:
    """The variable of each parameter. One that collides with a dim or data gains an underscore."""

    def __init__(self, design: Design) -> None:
        data = Inputs.from_design(design).predictors
        used = {*RESERVED_NAMES, *(name for x in data for name in x.list_names())}
        used |= {"_trials", "_weights"}
        self.response = claim_name(design.response_name, used)
        reported = [name for names in design.coefficient_names for name in names]
        reported += design.auxiliary_names.values()
        self.variables = {name: claim_name(name, used) for name in reported}
        dims = {x: claim_name(x, used) for x in dict.fromkeys(x.name for x in design.groups)}
        self.group_dims = [dims[group.name] for group in design.groups]


def build_posterior_model(design: Design, priors: Mapping[str, Any] | None) -> Model:
    """Effects are centered, so that `mle` and `laplace` integrate them out."""
    names = Names(design)
    inputs = Inputs.from_design(design, names.group_dims)
    prior: dict[str, Any] = {
        names.variables.get(name, name): x for name, x in build_priors(design, priors).items()
    }
    derived, dims = dict[str, Any](), dict[str, Any]()
    for predictor, reported in zip(inputs.predictors, design.coefficient_names, strict=True):
        derived[predictor.coefficients] = _bind_list(_stack, [names.variables[x] for x in reported])
    for group, group_inputs, dim in zip(
        design.groups, inputs.groups, names.group_dims, strict=True
    ):
        for block in group.blocks:
            effects, sds = get_effects_name(group, block), list(map(group.format_sd, block))
            if len(block) == 1:
                prior[effects], dims[effects] = bind(_build_scalar_prior, sd=sds[0]), dim
                continue
            correlation = get_correlation_name(group, block)
            prior[effects] = _bind_list(_build_vector_prior, [correlation, *sds])
            dims[effects] = dim, f"effect({effects})"
            for i, j in (pair for pair in group.pairs if pair[0] in block):
                select = partial(_select_element, i - block.start, j - block.start)
                derived[group.format_correlation(i, j)] = bind(select, matrix=correlation)
        parts = [get_effects_name(group, block) for block in group.blocks]
        derived[group_inputs.effects] = _bind_list(_stack_columns, parts)
    auxiliary = {role: names.variables[name] for role, name in design.auxiliary_names.items()}
    likelihood = {names.response: inputs.build_likelihood(auxiliary)}
    prepare = partial(_prepare_data, design, inputs, names.response)
    return Model(prior, likelihood, derived, dims, list(dict.fromkeys(names.group_dims)), prepare)


def get_initial_values(design: Design, solution: Solution, estimate: Values) -> dict[str, Any]:
    """The parameters of the posterior model at a fit, apart from those on a boundary."""
    variables = Names(design).variables
    values = {variables.get(name, name): x for name, x in estimate.items()}
    for index, group in enumerate(design.groups):
        factor = solution.values[get_factor_name(index)]
        for block in group.blocks:
            pairs = [group.format_correlation(*x) for x in group.pairs if x[0] in block]
            if all(name in estimate for name in [*pairs, *map(group.format_sd, block)]):
                effects = solution.modes[index] @ factor[block].T
                values[get_effects_name(group, block)] = effects if pairs else effects[:, 0]
                if pairs:
                    rows = factor[block] / np.linalg.norm(factor[block], axis=1, keepdims=True)
                    values[get_correlation_name(group, block)] = rows @ rows.T
    return values


def get_effects_name(group: Group, block: range) -> str:
    return f"{', '.join(group.effect_names[k] for k in block)} | {group.name}"


def _bind_list(function: Any, names: list[str]) -> Any:
    """An entry that passes the variables `names` to `function` as a list."""
    keys = [f"x{k}" for k in range(len(names))]
    if not names:
        return lambda: function([])
    return bind(
        lambda **values: function([values[k] for k in keys]), **dict(zip(keys, names, strict=True))
    )


def _stack(values: list[Numbers]) -> Numbers:
    return jnp.stack(values) if values else np.zeros(0)


def _stack_columns(parts: list[Numbers]) -> Numbers:
    return jnp.column_stack(parts)


def _select_element(row: int, column: int, matrix: Numbers) -> Numbers:
    return matrix[row, column]


def _build_scalar_prior(sd: Numbers) -> dist.Distribution:
    return dist.Normal(0, sd)


def _build_vector_prior(values: list[Numbers]) -> dist.Distribution:
    correlation, *sds = values
    factor = jnp.stack(sds)[:, None] * special.cholesky(correlation)
    return dist.MultivariateNormal(np.zeros(len(sds)), chol=factor)


def _prepare_data(design: Design, inputs: Inputs, response_name: str, data: Any) -> dict[str, Any]:
    """The arrays that the model reads. Rows that are to be predicted need no response."""
    specification, available = design.specification, set(list_columns(data))
    response_columns = [x for x in specification.list_response_columns() if x in available]
    required = specification.list_predictor_columns() + specification.trial_columns
    table = _drop_fitted_exclusions(
        design, read_table(data, dict.fromkeys(required + response_columns))
    )
    table.select_columns(required).require_complete()
    rows = [encoder.encode(table) for encoder in design.encoders]
    weights = None if design.weights is None else np.ones(len(table))
    if weights is not None and specification.weights and specification.weights in table.columns:
        has_weight = ~table.select_columns([specification.weights]).find_incomplete_rows()
        weights[has_weight] = design.read_weights(table.select_rows(has_weight))
    arrays: dict[str, Any] = inputs.build_arrays(rows, design.read_trials(table), weights)
    for group, names in zip(design.groups, inputs.groups, strict=True):
        levels = rows[group.predictor].groups[group.name].group
        arrays[names.codes] = LabelledArray(levels.labels[levels.codes], (), levels.labels)
    if set(specification.outcomes[0].columns) <= available:
        is_observed = ~table.select_columns(
            specification.outcomes[0].columns
        ).find_incomplete_rows()
        arrays[response_name] = np.full(len(table), np.nan)
        arrays[response_name][is_observed] = design.read_response(table.select_rows(is_observed))
    return arrays


def _drop_fitted_exclusions(design: Design, table: Table) -> Table:
    """Without the rows that the design dropped, if the table starts with the design's own rows."""
    count = len(design.source)
    if len(design.table) == count or len(table) < count:
        return table
    if not np.array_equal(table.find_incomplete_rows()[:count], design.is_incomplete):
        return table
    rows = np.flatnonzero(~design.is_incomplete)
    if design.specification.weights in table.columns:
        weights = design.read_weights(table.select_rows(rows))
        rows = rows if weights is None else rows[weights != 0]
    return table.select_rows(np.append(rows, np.arange(count, len(table))))
