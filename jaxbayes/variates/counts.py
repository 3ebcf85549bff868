"""Poisson, binomial and categorical draws, as floating-point numbers.

A small mean is served by inversion, and a large one by Hörmann's (1993) transformed rejection.
Its test uses log masses that keep their digits, so the draws are right for any mean.
"""

import math
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes import special
from jaxbayes.arrays import (
    Numbers,
    Shape,
    as_real,
    get_epsilon,
    get_namespace,
    is_statically_true,
    is_traced,
)
from jaxbayes.pytree import Pytree
from jaxbayes.special.tables import SHORT, look_up
from jaxbayes.variates.standard import streams, uniform, until_accepted

# Transformed rejection holds from a mean of 10. It runs until the last of many draws is accepted,
# so for those, inversion is quicker up to a mean of 50.
LARGE_MEAN, LARGE_MEAN_OF_MANY, MANY = 10.0, 50.0, 16
# Below that mean, the chance of a count above this is far less than rounding.
MOST_COUNT = 136
STEPS_PER_PASS = 8


class Alias(Pytree):
    """Walker's (1977) table, which draws an index in one step however many there are.

    Each index owns an equal slot. It keeps a share of that, and gives the rest to its alias.
    """

    keeps: jax.Array
    aliases: jax.Array

    @classmethod
    def of(cls, weights: Numbers) -> Self:
        """The table for indices drawn in proportion to a vector of weights."""
        xp = get_namespace(weights)
        weights, size = xp.asarray(weights, float), len(weights)
        shares, index = weights * (size / xp.sum(weights)), xp.arange(size)
        is_heavy = (shares > 1) | (index == xp.argmax(shares))
        # The heavy indices fill the light ones' slots in turn. One that overspends on its last
        # slot is left light itself, and is topped up by the next.
        lacks = xp.where(is_heavy, 0.0, 1 - shares)
        needed, spare = xp.cumsum(lacks), xp.cumsum(xp.where(is_heavy, shares - 1, 0.0))
        needed, spare = _running_max(needed), _running_max(spare)
        before = xp.append(0.0, needed)
        overspent = before[xp.searchsorted(before[:-1], spare, side="right")] - spare
        donor = xp.where(is_heavy, index + 1, xp.searchsorted(spare, before[:-1]))
        last_heavy = xp.max(is_heavy * index)
        next_heavy = -_running_max(-xp.where(is_heavy, index, last_heavy)[::-1])[::-1]
        aliases = next_heavy[xp.minimum(donor, last_heavy)].astype(xp.int32)
        return cls(as_real(xp.where(is_heavy, 1 - overspent, shares)), aliases)

    def sample(self, key: jax.Array, shape: Shape = ()) -> jax.Array:
        """Draws of the index."""
        slot_key, share_key = streams(key)
        size = self.keeps.size
        place = uniform(slot_key, shape) * size
        slot = jnp.minimum(place.astype(jnp.int32), size - 1)
        # A small table leaves enough digits in the one uniform draw to serve as a second.
        share = place - slot if size * get_epsilon() < 1e-12 else uniform(share_key, shape)
        is_kept = share < look_up(self.keeps, slot)
        return jnp.where(is_kept, slot, look_up(self.aliases, slot)).astype(int)


def poisson(key: jax.Array, mean: Numbers, shape: Shape) -> jax.Array:
    """Poisson draws."""
    mean = _fixed(mean)

    def small(key: jax.Array, wanted: Numbers) -> Numbers:
        return _count_up(key, jnp.exp(-mean), lambda k: mean * (1 / k), wanted)

    def large(key: jax.Array, wanted: Numbers) -> Numbers:
        b = 0.931 + 2.53 * jnp.sqrt(mean)
        hat = (-0.059 + 0.02483 * b, b, mean + 0.43, 1.1239 + 1.1328 / (b - 3.4))
        log_mean = special.log(mean)
        return _transformed_rejection(
            key, lambda k: special.log_poisson(k, mean, log_mean), hat, jnp.inf, wanted
        )

    return _by_mean(key, mean, small, large, shape)


def binomial(
    key: jax.Array, trials: Numbers, p: Numbers, q: Numbers, shape: Shape, most: Numbers = None
) -> jax.Array:
    """Binomial draws, with chances p and q = 1 − p. `most` is a known bound on the trials."""
    n, p, q = _fixed(trials), _fixed(p), _fixed(q)
    rare = get_namespace(p, q).minimum(p, q)
    log_rare, log_common, mean = special.log(rare), special.log1m(rare), n * rare

    def log_mass(k: Numbers) -> Numbers:
        return special.log_binomial(k, n, rare, 1 - rare, log_rare, log_common)

    def small(key: jax.Array, wanted: Numbers) -> Numbers:
        odds = rare / (1 - rare)
        at_zero = jnp.exp(n * log_common)
        return _count_up(key, at_zero, lambda k: odds * (n - k + 1) * (1 / k), wanted)

    def large(key: jax.Array, wanted: Numbers) -> Numbers:
        sd = jnp.sqrt(mean * (1 - rare))
        b = 1.15 + 2.53 * sd
        height = (2.83 + 5.1 / b) * sd * jnp.exp(log_mass(jnp.floor((n + 1) * rare)))
        hat = (-0.0873 + 0.0248 * b + 0.01 * rare, b, mean + 0.5, height)
        return _transformed_rejection(key, log_mass, hat, n, wanted)

    # The rarer outcome's mean is at most half of the trials.
    if is_statically_true(as_real(trials if most is None else most) / 2 < _large_mean(shape)):
        draws = small(key, jnp.ones(shape, bool))
    else:
        draws = _by_mean(key, mean, small, large, shape)
    return jnp.where(p <= q, draws, n - draws)


def categorical(key: jax.Array, weights: Numbers, shape: Shape) -> jax.Array:
    """Indices into the last axis of `weights`, drawn in proportion to them."""
    if weights.ndim == 1 and weights.size > SHORT and math.prod(shape) > weights.size:
        return Alias.of(weights).sample(key, shape)
    totals = get_namespace(weights).cumsum(weights, -1)
    return special.count_below(totals[..., :-1], uniform(key, shape) * totals[..., -1])


def _running_max(x: Numbers) -> Numbers:
    return jax.lax.cummax(x) if is_traced(x) else np.maximum.accumulate(x)


def _fixed(parameter: Numbers) -> Numbers:
    """A count has no derivative."""
    return as_real(jax.lax.stop_gradient(parameter) if is_traced(parameter) else parameter)


def _large_mean(shape: Shape) -> float:
    return LARGE_MEAN if math.prod(shape) < MANY else LARGE_MEAN_OF_MANY


def _by_mean(
    key: jax.Array,
    mean: Numbers,
    small: Callable[[jax.Array, Numbers], Numbers],
    large: Callable[[jax.Array, Numbers], Numbers],
    shape: Shape,
) -> jax.Array:
    limit = _large_mean(shape)
    is_small = jnp.broadcast_to(mean < limit, shape)
    if is_statically_true(mean < limit):
        return small(key, is_small)
    if is_statically_true(mean >= limit):
        return large(key, ~is_small)
    small_key, large_key = streams(key)
    return jnp.where(is_small, small(small_key, is_small), large(large_key, ~is_small))


def _count_up(
    key: jax.Array, mass_at_zero: Numbers, ratio: Callable[[Numbers], Numbers], wanted: Numbers
) -> Numbers:
    """Add masses until they pass a uniform draw. `ratio(k)` is mass k over mass k − 1."""
    u = jnp.where(wanted, uniform(key, wanted.shape), 0.0)

    def is_beyond(mass: Numbers, total: Numbers) -> Numbers:
        # Rounding may leave the total just short of u for ever.
        return (u > total) & ((mass > get_epsilon() / 16) | (total < 0.5))

    def advance(state: tuple[Numbers, ...]) -> tuple[Numbers, ...]:
        k, mass, total, draws = state
        for _ in range(STEPS_PER_PASS):
            draws, k = draws + is_beyond(mass, total), k + 1
            mass = mass * ratio(k)
            total = total + mass
        return k, mass, total, draws

    def unfinished(state: tuple[Numbers, ...]) -> Numbers:
        k, mass, total, _ = state
        return (k < MOST_COUNT) & is_beyond(mass, total).any()

    start = (as_real(0.0), mass_at_zero, mass_at_zero, jnp.zeros_like(u))
    draws = jax.lax.while_loop(unfinished, advance, start)[-1]
    return jnp.where(jnp.isnan(mass_at_zero), jnp.nan, draws)


def _transformed_rejection(
    key: jax.Array,
    log_mass: Callable[[Numbers], Numbers],
    hat: tuple[Numbers, ...],
    most: Numbers,
    wanted: Numbers,
) -> Numbers:
    """Propose ⌊(2a / (½ − |u|) + b) u + centre⌋, under a hat of height / (a / (½ − |u|)² + b)."""
    a, b, centre, height = hat

    def propose(key: jax.Array) -> tuple[Numbers, Numbers]:
        u, v = (uniform(stream, wanted.shape) for stream in streams(key))
        u -= 0.5
        inverse = 1 / (0.5 - abs(u))
        k = jnp.floor((2 * a * inverse + b) * u + centre)
        log_hat = jnp.log(v * height / (a * inverse * inverse + b))
        return k, (k < 0) | (k > most) | (log_hat > log_mass(k))

    return until_accepted(propose, key, wanted)
