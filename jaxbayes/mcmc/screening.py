"""The convergence check's pass over all the draws, made on the device as each chunk is produced."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes._jaxpr.compilation import jit_for_device
from jaxbayes.mcmc.chain_mapping import REPLICATED, ChainMapping
from jaxbayes.mcmc.density import ChainDensity
from jaxbayes.mcmc.flat_tree import FlatTreeSpec
from jaxbayes.results.mixing_screen import DrawSummary, classify_draws, compute_tail_limits


class ScreeningState(NamedTuple):
    """The summary of the chunks so far, and the limits of the tails, for each column of a row."""

    summary: DrawSummary
    limits: tuple[Array, Array]


def update_screening(
    density: ChainDensity,
    mapping: ChainMapping,
    state: ScreeningState | None,
    buffer: Array,
    length: int,
) -> ScreeningState:
    """Add the first `length` rows of `buffer`, of shape (chain, capacity, width), to `state`."""
    sharding = mapping.get_sharding(REPLICATED)
    init, update = density.get_or_build(
        (update_screening, mapping),
        lambda: [jit_for_device(f, out_shardings=sharding) for f in (_init_state, _update_state)],
    )
    return update(state or init(buffer), buffer, np.int32(length))


def split_summary(state: ScreeningState, spec: FlatTreeSpec, chain_count: int) -> Any:
    """Copy the summary to the host, as a tree like `spec` with a `DrawSummary` for each leaf."""
    minimum, maximum, low_counts, high_counts = jax.device_get(state.summary)
    fields = minimum, maximum, low_counts[:chain_count], high_counts[:chain_count]
    return spec.structure.unflatten(map(DrawSummary, *map(spec.split_rows, fields)))


def _init_state(buffer: Array) -> ScreeningState:
    """With many chains, the first draw of each is a large enough sample for the limits."""
    first, counts = buffer[:, 0], jnp.zeros_like(buffer[:, 0], jnp.int32)
    return ScreeningState(
        DrawSummary(first[0], first[0], counts, counts), compute_tail_limits(first)
    )


def _update_state(state: ScreeningState, buffer: Array, length: Array) -> ScreeningState:
    is_filled = (jnp.arange(buffer.shape[1]) < length)[:, None]
    draws, old = jnp.where(is_filled, buffer, buffer[:, :1]), state.summary
    low_counts, high_counts = (
        (flags & is_filled).sum(axis=1, dtype=jnp.int32)
        for flags in classify_draws(draws, *state.limits)
    )
    # A reduction need not propagate NaN on every backend.
    maximum = jnp.where(jnp.isnan(draws).any(axis=(0, 1)), jnp.nan, draws.max(axis=(0, 1)))
    summary = DrawSummary(
        jnp.minimum(old.minimum, draws.min(axis=(0, 1))),
        jnp.maximum(old.maximum, maximum),
        old.low_counts + low_counts,
        old.high_counts + high_counts,
    )
    return state._replace(summary=summary)
