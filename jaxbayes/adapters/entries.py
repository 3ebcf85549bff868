"""The entries of a `Model`, from the trace of another library's model."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes import distributions as dist
from jaxbayes._jaxpr.flat import Node
from jaxbayes.adapters.sites import Site
from jaxbayes.adapters.tracing import SiteTrace, Slice
from jaxbayes.arrays import is_traced
from jaxbayes.data.names import make_unique_name
from jaxbayes.distributions import Distribution
from jaxbayes.distributions.factor import Factor
from jaxbayes.errors import InputError, format_names
from jaxbayes.model import Values
from jaxbayes.model.entries import Entry


def create_entry(function: Callable[[Values], Any], needs: Collection[str]) -> Entry:
    return Entry(lambda **values: function(values), {name: name for name in needs})


def find_observations(trace: SiteTrace) -> dict[str, Slice]:
    """Each observed value as a function of the traced arguments.

    A value that depends on parameters is no data. Its term is a factor, with zeros as placeholder.
    """
    names = {node: name for name, node in trace.arguments.items()}
    names |= {node: f"{name} (latent)" for name, node in trace.parameters.items()}
    observations = {}
    for name, site in trace.sites.items():
        if site.role == "likelihood":
            observations[name] = trace.extract_slice(site.observed, names)
            if not trace.arguments.keys() >= set(observations[name].needs):
                placeholder = np.zeros(trace.batch_shapes[name])
                observations[name] = trace.extract_slice(placeholder, {})
    return observations


def build_entries(
    trace: SiteTrace, observations: Mapping[str, Slice], keys: Mapping[str, str]
) -> dict[str, dict[str, Entry]]:
    """The `prior`, `likelihood` and `derived` entries.

    Args:
        trace: The model.
        observations: The result of `find_observations`.
        keys: The entry of the data that holds each traced argument.
    """
    names = {node: keys[name] for name, node in trace.arguments.items()}
    names |= {node: name for name, node in trace.parameters.items()}
    parts: dict[str, dict[str, Entry]] = {"prior": {}, "likelihood": {}, "derived": {}}
    for name, site in trace.sites.items():
        is_factor = name in observations and observations[name].flat.outputs is not site.observed
        outputs = (site.result, site.observed) if is_factor else site.result
        if site.role == "likelihood" and not is_factor and isinstance(site.observed, Node):
            names.setdefault(site.observed, name)
        part = trace.extract_slice(outputs, names)
        function, needs = part.evaluate, part.needs
        if is_factor:
            function = partial(_build_factor, part)
        elif name in observations and _is_recursive(part, observations[name], keys):
            needs = [*needs, name]
        parts[site.role][name] = create_entry(function, needs)
        if site.role == "derived" and isinstance(site.result, Node):
            names.setdefault(site.result, name)
    parts["prior"] |= _merge_cycles(parts["prior"], trace.parameters)
    return parts


def _build_factor(part: Slice, values: Values) -> Factor:
    distribution, value = part.evaluate(values)
    return Factor(distribution.log_prob(value))


def _is_recursive(part: Slice, observation: Slice, keys: Mapping[str, str]) -> bool:
    """Whether a loop feeds an observation back, so that it cannot be simulated in one pass."""
    is_in_loop = any(operation.name == "scan" for operation in observation.flat.operations)
    return is_in_loop and any(keys[name] in part.needs for name in observation.needs)


def _merge_cycles(priors: Mapping[str, Entry], nodes: Mapping[str, Node]) -> dict[str, Entry]:
    """Entries for the series that a `scan` draws, each step given the steps before it.

    Such a site needs its own value, so it becomes one joint event. Of series that need each other,
    the last holds the density of all, and the others are flat.
    """
    ancestors = {name: _find_ancestors(name, priors) for name in priors}
    entries = {}
    for name in (name for name in priors if name in ancestors[name]):
        cycle = {k: priors[k] for k in priors if k in ancestors[name] and name in ancestors[k]}
        if any(nodes[k].dtype.kind != "f" for k in cycle):
            raise InputError(
                f"The discrete series {format_names(cycle)} cannot be sampled. Sum its states out "
                f"in a numpyro.factor, or use dist.HiddenMarkov."
            )
        needs = {need for entry in cycle.values() for need in entry.needs} - cycle.keys()
        is_last = name == list(cycle)[-1]
        needs |= cycle.keys() - {name} if is_last else set()
        function = partial(_build_series, name, cycle, nodes, is_last)
        entries[name] = create_entry(function, sorted(needs))
    return entries


def _find_ancestors(name: str, priors: Mapping[str, Entry]) -> set[str]:
    ancestors, stack = set[str](), [name]
    while stack:
        parents = priors.keys() & set(priors[stack.pop()].needs) - ancestors
        ancestors |= parents
        stack += parents
    return ancestors


def _build_series(
    name: str, cycle: Mapping[str, Entry], nodes: Mapping[str, Node], is_last: bool, values: Values
) -> Distribution:
    shape, zeros = nodes[name].shape, {k: jnp.zeros(nodes[k].shape) for k in cycle}
    conditional = cycle[name]({**values, **zeros})
    if is_traced(support := conditional.support):
        raise InputError(f"The series {name!r} cannot be sampled, since its bounds vary by step.")
    if not is_last:
        return dist.Flat(support, shape)

    def compute_log_prob(series: jax.Array) -> jax.Array:
        known = {**values, name: series}
        return sum(jnp.sum(entry(known).log_prob(known[k])) for k, entry in cycle.items())  # type: ignore[return-value]

    def sample(key: jax.Array) -> jax.Array:
        """With one key throughout, each pass makes one more step exact."""

        def redraw(_: int, series: jax.Array) -> jax.Array:
            return cycle[name]({**values, name: series}).sample(key)

        start = jnp.broadcast_to(support.interior_point(conditional.event_shape), shape)
        return jax.lax.fori_loop(0, shape[0], redraw, start.astype(float))

    is_single = len(cycle) == 1 and conditional.is_proper
    result = dist.Custom(compute_log_prob, support, shape, sample if is_single else None)
    return result.replace(is_normalized=is_single and getattr(conditional, "is_normalized", True))


def build_dims(sites: Mapping[str, Site], reserved: Collection[str]) -> dict[str, tuple[str, ...]]:
    """The dims of each site that names an axis. A dim with the name of a variable is renamed."""
    used = {*sites, *reserved, "chain", "draw"}
    return {
        name: tuple(
            make_unique_name(dim, used) if dim and dim not in site.dims[:k] else f"{name}_dim_{k}"
            for k, dim in enumerate(site.dims)
        )
        for name, site in sites.items()
        if any(site.dims)
    }
