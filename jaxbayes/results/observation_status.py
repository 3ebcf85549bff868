"""Which elements of the observations are missing or censored, for the export to ArviZ."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes.distributions import Censored, Weighted
from jaxbayes.errors import Error, format_first_index
from jaxbayes.memory import require_memory
from jaxbayes.model import DensityArguments, LogDensity, Program, Trace, Values
from jaxbayes.model.checks import iterate_components
from jaxbayes.results.reference import Arrays, complete_points, map_over_points
from jaxbayes.results.variables import describe_variables, find_observed_elements


class ObservationStatus(NamedTuple):
    """The status of each element of an observation's batch.

    Attributes:
        is_observed: False where it is masked or imputed.
        is_event: False where it is right-censored; `None` if the observation cannot be.
        frequencies: How many observations each `Weighted` element stands for, if the log
            likelihood is exported.
    """

    is_observed: np.ndarray
    is_event: np.ndarray | None = None
    frequencies: np.ndarray | None = None


def find_statuses(
    target: LogDensity, points: Arrays, log_likelihood: Arrays
) -> dict[str, ObservationStatus]:
    """The status of each observation in the data, from values of the parameters at `points`.

    An element whose `log_likelihood` is 0 at every draw, as with a weight of 0, is not observed.
    """
    names = [name for name in target.model.likelihood if name in target.data]
    masks: Arrays = {}
    events: Arrays = {}
    if target.analysis.masked or any(target.inspect_trace(_find_right_censoring)):
        masks, events = map_over_points(target, _read_masks, complete_points(target, points))
    frequencies: Arrays = {}
    if log_likelihood and any(target.inspect_trace(find_weighted_observations)):
        frequencies = map_over_points(target, _read_frequencies, complete_points(target, points))
    statuses = {}
    for name in names:
        event_ndim, values = describe_variables(target)[name].term_event_ndim, target.data[name]
        is_observed = ~np.isnan(values) & (masks[name][0] != 0 if name in masks else True)
        is_observed = np.any(is_observed, tuple(range(-event_ndim, 0)))
        if name in log_likelihood and not log_likelihood[name][0, 0].all():
            is_observed = is_observed & log_likelihood[name].any((0, 1))
        is_event = (events[name][0] != 0).view(np.int8) if name in events else None
        if name in frequencies:
            counts = _validate_frequencies(name, frequencies[name][0], log_likelihood[name])
            statuses[name] = ObservationStatus(is_observed & (counts > 0), is_event, counts)
        elif is_observed.ndim:
            statuses[name] = ObservationStatus(is_observed, is_event)
    return statuses


def find_weighted_observations(trace: Trace) -> list[str]:
    return [
        name
        for name in trace.model.likelihood
        if any(isinstance(x, Weighted) for x in trace.distributions[name].iterate_components())
    ]


def _read_frequencies(
    program: Program, values: Values, arguments: DensityArguments
) -> dict[str, Array]:
    trace = program.trace_constrained(values, arguments, True)
    return {
        k: jnp.asarray(trace.distributions[k].get_frequencies())
        for k in find_weighted_observations(trace)
    }


def _validate_frequencies(name: str, frequencies: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """The frequency of each of `terms` as an integer, since its row is to be repeated."""
    frequencies = np.broadcast_to(frequencies, terms.shape[2:])
    if (is_fractional := frequencies % 1 != 0).any():
        raise Error(
            f"The pointwise log likelihood has one term for each repeat of a Weighted row, but the "
            f"weight of {format_first_index(name, is_fractional)} is "
            f"{frequencies[is_fractional][0]:g}. Use integer weights."
        )
    require_memory(
        int(frequencies.sum()) * terms.shape[0] * terms.shape[1] * terms.itemsize,
        f"the log likelihood of the {frequencies.sum():,.0f} observations of {name!r}",
        "Use fewer draws.",
    )
    return frequencies.astype(int)


def _find_right_censoring(trace: Trace) -> list[str]:
    return [
        name for name in trace.model.likelihood if _get_right_censoring(trace, name) is not None
    ]


def _get_right_censoring(trace: Trace, name: str) -> Array | None:
    parts = iterate_components(trace.distributions[name])
    return next((part.is_right for part in parts if isinstance(part, Censored)), None)


def _read_masks(
    program: Program, values: Values, arguments: DensityArguments
) -> tuple[dict[str, Array], dict[str, Array]]:
    trace, masks, events = program.trace_constrained(values, arguments, True), {}, {}
    for name in (name for name in program.model.likelihood if name in arguments.data):
        shape = jnp.shape(arguments.data[name])
        masks[name] = find_observed_elements(trace.distributions[name], shape)
        if (is_right := _get_right_censoring(trace, name)) is not None:
            events[name] = jnp.broadcast_to(is_right == 0, shape)
    return masks, events
