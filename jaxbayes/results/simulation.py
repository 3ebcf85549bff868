"""Ancestral sampling from a model: from its prior, or conditional on posterior draws."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes._jaxpr.stacking import map_stacked
from jaxbayes.arrays import get_real_dtype
from jaxbayes.distributions import Distribution
from jaxbayes.errors import Error
from jaxbayes.memory import count_bytes, require_memory
from jaxbayes.model import DensityArguments, LogDensity, Program, Trace, Values
from jaxbayes.model.checks import iterate_parameter_constraints
from jaxbayes.model.imputation import get_missing_name
from jaxbayes.model.program import sample_distributions
from jaxbayes.model.replacement import decode_data
from jaxbayes.random import KEY_BYTES, generate_key_data, wrap_key_data
from jaxbayes.results.conditioning import (
    Selection,
    condition_on_known,
    exclude_factors,
    find_incomplete_parameters,
    find_masked_observations,
    insert_known,
    read_history,
)
from jaxbayes.results.pointwise import map_over_draws
from jaxbayes.results.reference import Arrays, complete_points, map_over_points
from jaxbayes.results.variables import find_observed_elements, find_required_data

STREAM = 0x707265
"""Separates these random streams from those of a sampler with the same seed."""


class _Options(NamedTuple):
    """What a compiled simulation depends on, besides the program.

    Attributes:
        observed: The observations whose real values enter derived values.
        retained: The observations whose real values enter their own distributions.
        masked: The observations whose masked elements are not predictions.
    """

    selection: Selection
    observed: frozenset[str]
    retained: frozenset[str]
    masked: frozenset[str]


def simulate_draws(
    target: LogDensity,
    parameters: Arrays,
    shape: tuple[int, ...],
    seed: int,
    row_count: int | None = None,
    selection: Selection | None = None,
    is_replicate: bool = False,
) -> dict[str, np.ndarray]:
    """Parameters, derived values and observations for each draw.

    Args:
        target: The model and data to simulate for.
        parameters: Draws of some parameters. Missing parameters, and missing elements at the end
            of an axis, are drawn from the prior given the others.
        shape: The numbers of chains and draws.
        seed: The random seed.
        row_count: The length of each absent observation whose distribution has no batch shape.
        selection: What to return. By default, all that is recorded, and every observation.
        is_replicate: Simulate a data set to fit: derived values are computed from the simulated
            observations, not the real ones, and masked elements hold draws.
    """
    model = target.model
    selection = selection or Selection(
        tuple(x for x in model.derived if x in target.program.recorded)
    )
    selection = selection if is_replicate else exclude_factors(target, selection)
    observed = frozenset(model.likelihood.keys() & target.data.keys()) - selection.placeholders
    observed = frozenset() if is_replicate or selection.starts else observed
    # An observation may read its own value to mask or censor itself, as in `Masked(base, y == y)`.
    retained = frozenset(x for x in model.likelihood if x in target.data and model.needs_itself(x))
    retained -= find_required_data(target) if retained else retained
    if row_count:
        target = add_placeholder_rows(target, row_count)
    program = target.program
    masked = find_masked_observations(target, selection.placeholders)
    options = _Options(selection, observed, retained, frozenset() if is_replicate else masked)
    compiled = program.get_batched(options, partial(_simulate_draw, program, options))
    _require_simulation_memory(target, parameters, math.prod(shape))
    key_data = generate_key_data(seed, STREAM, shape=shape)
    inputs = key_data, dict(parameters)
    simulated, is_masked, is_valid = map_over_draws(compiled, inputs, target.arguments)
    for name in program.model.needs:
        if name in is_valid and not is_valid[name].all():
            raise Error(
                f"{name!r} cannot be simulated: in {np.sum(~is_valid[name])} of "
                f"{is_valid[name].size} draws its distribution has an invalid parameter, such as a "
                f"negative scale or an infinite rate. Choose priors that exclude those values."
            )
    simulated |= {k: np.where(x, np.nan, simulated[k]) for k, x in is_masked.items() if x.any()}
    variables = {**parameters, **simulated}
    imputed = set(map(get_missing_name, model.likelihood)) if selection.starts else set()
    names = [*(x for x in model.prior if x not in imputed), *selection.derived, *model.likelihood]
    return {name: variables[name] for name in names if name not in selection.covariates}


def _require_simulation_memory(target: LogDensity, parameters: Arrays, draw_count: int) -> None:
    shapes = {name: x.shape[2:] for name, x in parameters.items()}
    new = [x for name, x in target.program.recorded.items() if shapes.get(name) != x.shape]
    sizes = target.inspect_trace(_get_observation_sizes).values()
    draw_bytes = count_bytes(new) + sum(sizes) * get_real_dtype().itemsize + KEY_BYTES
    require_memory(
        draw_count * draw_bytes,
        f"{draw_count:,} draws of {sum(sizes):,} simulated observations",
        "Request fewer draws, or pass the rows in parts.",
    )


def _get_observation_sizes(trace: Trace) -> dict[str, int]:
    distributions = {name: trace.distributions[name] for name in trace.model.likelihood}
    return {
        name: jnp.size(trace.values[name])
        if name in trace.values
        else math.prod(x.batch_shape + x.event_shape)
        for name, x in distributions.items()
    }


def add_placeholder_rows(target: LogDensity, row_count: int) -> LogDensity:
    """A program has fixed shapes, so the length of an absent observation must be in its data."""
    if not (names := target.inspect_trace(_find_unbatched_observations)):
        return target
    points = map_over_points(target, _build_placeholders, complete_points(target, {}))
    dtypes = dict.fromkeys(names, float) | dict.fromkeys(target.model.groups, int)
    rows = {name: points[name][:1].astype(dtypes[name]).repeat(row_count, 0) for name in names}
    data = decode_data(target.data | rows, target.model.groups, target.coords)
    return target.rebuild(data, target.coords)


def _build_placeholders(program: Program, values: Values, arguments: DensityArguments) -> Values:
    distributions = program.trace_constrained(values, arguments).distributions
    observations = {name: distributions[name] for name in program.model.likelihood}
    return {name: x.support.interior_point(x.event_shape) for name, x in observations.items()}


def _find_unbatched_observations(trace: Trace) -> list[str]:
    absent = (name for name in trace.model.likelihood if name not in trace.arguments.data)
    return [name for name in absent if not trace.distributions[name].batch_shape]


def _simulate_draw(
    program: Program, options: _Options, inputs: tuple[Array, Values], arguments: DensityArguments
) -> tuple[dict[str, Array], dict[str, Array], dict[str, Array]]:
    """The new values of one draw, where they are masked, and whether each distribution is valid."""
    (key_data, known), selection, model = inputs, options.selection, program.model
    prior_key, likelihood_key = jax.random.split(wrap_key_data(key_data))
    known = {**known, **read_history(model, known, arguments)}
    incomplete = find_incomplete_parameters(program, known)
    indices = {name: index for index, name in enumerate(incomplete)}
    sampled: dict[str, Distribution] = {}

    def sample(key: Array, distributions: Mapping[str, Distribution], indices: Any) -> Values:
        sampled.update(distributions)
        remainders = {k: condition_on_known(x, known.get(k)) for k, x in distributions.items()}
        draws = sample_distributions(key, remainders, indices)
        return {k: insert_known(x, known.get(k), draws[k]) for k, x in distributions.items()}

    def get_values(priors: Mapping[str, Distribution]) -> Values:
        missing = {name: prior for name, prior in priors.items() if name in indices}
        for name, prior in missing.items():
            if not condition_on_known(prior, known.get(name)).is_proper:
                raise Error(
                    f"The prior of {name!r} is improper or not normalized, so it cannot be sampled."
                )
        draws = sample(prior_key, missing, indices)
        return {name: draws[name] if name in draws else known[name] for name in priors}

    parameters = program.run_stacked_entries(arguments, get_values).parameters
    simulated = program.simulate(
        likelihood_key, parameters, arguments, selection.covariates, options.retained, sample
    )
    is_valid = map_stacked(_has_valid_parameters, {name: (x,) for name, x in sampled.items()})
    is_masked = {}
    for name in options.masked & simulated.keys():
        is_masked[name] = ~find_observed_elements(sampled[name], simulated[name].shape)
        # Where the data say that a value is missing, its draws predict it.
        if name in options.observed and simulated.keys() & model.parents(name) <= options.retained:
            is_masked[name] &= ~jnp.isnan(arguments.data[name])
    # A derived value is computed from the real observations, where there are any.
    absent = {name: x for name, x in simulated.items() if name not in options.observed}
    values = program.trace_constrained(parameters, arguments.replace_data(absent)).values
    results = {name: values[name] for name in [*incomplete, *selection.derived]} | simulated
    return selection.take_new_rows(results), selection.take_new_rows(is_masked), is_valid


def _has_valid_parameters(distribution: Distribution) -> Array:
    constraints = iterate_parameter_constraints("", distribution)
    return jnp.all(jnp.array([jnp.all(is_valid) for *_, is_valid in constraints], bool))
