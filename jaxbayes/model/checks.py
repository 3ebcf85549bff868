"""What a model requires of its data: shapes that fit, no missing values, and valid values."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxbayes.arrays import broadcasts_to
from jaxbayes.distributions import Distribution, Masked, Ordered
from jaxbayes.distributions.factor import Factor
from jaxbayes.errors import InputError, format_first_index, format_names
from jaxbayes.model.graph import ModelGraph
from jaxbayes.model.trace import Trace, Values


class Constraint(NamedTuple):
    """An array that must be valid, with its name and the requirement as a message words them."""

    subject: str
    requirement: str
    value: Any
    is_valid: Any


def check_shapes(trace: Trace, sizes: Mapping[str, int]) -> None:
    """Observations must not broadcast up, and each dim has one length."""
    for name in trace.model.likelihood.keys() & trace.values.keys():
        distribution, observed = trace.distributions[name], jnp.shape(trace.values[name])
        shape, event = distribution.batch_shape + distribution.event_shape, distribution.event_shape
        if not broadcasts_to(shape, observed) or observed[len(observed) - len(event) :] != event:
            raise InputError(
                f"The observation {name!r} has shape {observed}, but its distribution has shape "
                f"{shape}. Reshape one of them so that they match."
            )
    lengths = {dim: (size, "its coordinates") for dim, size in sizes.items()}
    for name, dims in trace.model.dims.items():
        if name not in trace.values:
            continue
        shape = np.shape(trace.values[name])
        if len(shape) != len(dims):
            raise InputError(
                f"{name!r} has shape {shape}, which does not match its dims {dims}. Give it one "
                f"dim for each axis; a prior gets its axes from .expand(shape), groups or coords."
            )
        for dim, n in zip(dims, shape, strict=True):
            length, source = lengths.setdefault(dim, (n, repr(name)))
            if n != length:
                raise InputError(
                    f"The dim {dim!r} has length {n} in {name!r}, but {length} in {source}."
                )


def check_ordered_normalization(trace: Trace) -> None:
    """`Ordered` omits the probability of the order, which must therefore be a constant."""
    for name, distribution in trace.distributions.items():
        parts = iterate_components(distribution)
        if any(isinstance(part, Ordered) and not part.is_exchangeable for part in parts) and (
            parameters := sorted(trace.model.parents(name) & trace.model.prior.keys())
        ):
            raise InputError(
                f"In {name!r}, the elements of Ordered differ, so its density lacks a factor that "
                f"may depend on {format_names(parameters)}. Give the elements one distribution, or "
                f"shift and scale a constant Ordered in a derived value. For the density without "
                f"that factor, as in Stan, use dist.Custom with supports.ordered."
            )


def describe_invalid(
    subject: str, value: np.ndarray, is_invalid: np.ndarray, requirement: str
) -> str:
    """A sentence on the first element of an array that breaks a requirement."""
    value = np.broadcast_to(value, is_invalid.shape) if value.ndim <= is_invalid.ndim else value
    element = format_first_index(subject, is_invalid)
    return f"{element} is {value[is_invalid][0]}, but must be {requirement}."


def check_missing(model: ModelGraph, data: Values) -> None:
    """Reject NaN, which stands for every kind of missing value."""
    for name, array in data.items():
        if isinstance(array, np.ndarray) and (missing := np.isnan(array)).any():
            remedy = "Drop or fill those rows."
            if name in model.likelihood:
                remedy = f"Drop those rows, mask them with dist.Masked, or use impute={name!r}."
            raise InputError(f"{format_first_index(name, missing)} is missing (NaN). {remedy}")


def iterate_components(distribution: Distribution) -> Iterator[Distribution]:
    """A distribution, and those that it is built from."""
    return distribution.iterate_components()


def find_factors(trace: Trace) -> list[str]:
    """The entries of the likelihood that are another library's factors, and observe nothing."""
    return [name for name, x in trace.distributions.items() if isinstance(x, Factor)]


def is_masked(distribution: Distribution) -> bool:
    return any(isinstance(part, Masked) for part in iterate_components(distribution))


def iterate_parameter_constraints(name: str, distribution: Distribution) -> Iterator[Constraint]:
    """The constraints that concern the parameters of one entry's distribution."""
    for part in iterate_components(distribution):
        for parameter, support in part.parameter_supports.items():
            value = part.parameters[parameter]
            yield Constraint(
                f"In {name!r}, {parameter}", str(support), value, support.contains(value)
            )


def iterate_constraints(trace: Trace) -> Iterator[Constraint]:
    """Each array that must be valid: its name, what it must be, its value, and where it is."""
    for value in (trace.values.get(name) for name in trace.model.derived):
        yield from (x for x in value if isinstance(x, Constraint)) if type(value) is list else ()
    for name, distribution in trace.distributions.items():
        yield from iterate_parameter_constraints(name, distribution)
        if name in trace.model.likelihood and name in trace.values:
            value = trace.values[name]
            yield Constraint(name, str(distribution.support), value, distribution.admits(value))
            if distribution.support.is_discrete and not is_masked(distribution):
                # This much can be said even when the ends of the support are parameters.
                yield Constraint(name, "an integer", value, value % 1 == 0)
