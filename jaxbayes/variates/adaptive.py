"""Adaptive rejection sampling from a log-concave density (Gilks and Wild 1992).

`fit_envelope` adapts once, for many draws. `adaptive_draw` adapts as it rejects, for one draw from
a density that will not be seen again, as in a Gibbs sweep.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes import supports
from jaxbayes.arrays import Numbers, Shape, as_real, get_epsilon, get_namespace
from jaxbayes.pytree import Pytree
from jaxbayes.special.tables import look_up
from jaxbayes.supports import Interval
from jaxbayes.variates import standard
from jaxbayes.variates.common import (
    LogProb,
    Status,
    first_failure,
    first_grid,
    host_or_jit,
    over_points,
    repeat,
    scalar_valued,
)
from jaxbayes.variates.counts import Alias
from jaxbayes.variates.hull import Hull, Pieces, allowance, is_above

TANGENTS, MOST_ROUNDS = 256, 200
# The tangents are laid across the stretch where the log density is within this of its peak.
SPAN = 20.0
# `adaptive_draw` keeps few tangents, and may have to walk far to the mode.
FEW_TANGENTS, MOST_STEPS = 6, 2000


class Envelope(Pytree):
    """A piecewise exponential bound on a log-concave density.

    Attributes:
        squeeze: For each piece, a chance of acceptance that holds all across it.
        status: A `Status`. Unless it is `OK`, the proposals are NaN.
    """

    pieces: Pieces
    choice: Alias
    squeeze: jax.Array
    status: jax.Array

    def propose(self, key: jax.Array, shape: Shape) -> tuple[jax.Array, ...]:
        """Candidates, the pieces that they came from, and the uniforms that will judge them."""
        piece_key, share_key, test_key = standard.streams(key, 3)
        piece = self.choice.sample(piece_key, shape).astype(jnp.int32)
        chosen = Pieces(*(look_up(column, piece) for column in self.pieces))
        x, _ = chosen.invert(standard.uniform(share_key, shape))
        x = jnp.where(self.status == Status.OK, x, np.nan)
        return x, piece, standard.uniform(test_key, shape)

    def log_height(self, piece: Numbers, x: Numbers) -> Numbers:
        """The log of the envelope at points of given pieces."""
        anchor, peak, slope, _ = (column[piece] for column in self.pieces)
        return peak + slope * (x - anchor)

    def sample(self, key: jax.Array, log_prob: LogProb, shape: Shape = ()) -> jax.Array:
        """Exact draws from the density to which the envelope was fitted."""

        def propose(key: jax.Array) -> tuple[Numbers, Numbers]:
            x, piece, u = self.propose(key, shape)
            target, height = jnp.vectorize(scalar_valued(log_prob))(x), self.log_height(piece, x)
            return jnp.where(is_above(target, height), np.nan, x), ~(jnp.log(u) < target - height)

        wanted = jnp.broadcast_to(self.status == Status.OK, shape)
        return standard.until_accepted(propose, key, wanted)


class _Grid(NamedTuple):
    """Points to examine next, and the envelope from the last ones."""

    x: jax.Array
    low: jax.Array
    high: jax.Array
    envelope: Envelope
    rounds: jax.Array
    is_done: jax.Array


def fit_envelope(log_prob: LogProb, support: Interval = supports.real) -> Envelope:
    """Close in on a log-concave density from a grid over all magnitudes. Slopes are by autodiff.

    Args:
        log_prob: The log density of one number, up to a constant.
        support: The interval on which the density lies.
    """
    evaluate = over_points(_with_slope(log_prob), (TANGENTS,))

    def examine(x: Numbers, low: Numbers, high: Numbers, rounds: Numbers) -> _Grid:
        h, slope = evaluate(x)
        return _close_in(Hull(x, h, slope, low, high), rounds)

    def step(grid: _Grid) -> _Grid:
        return examine(grid.x, grid.low, grid.high, grid.rounds)

    x, low, high = _start(support)
    return jax.device_put(repeat(step, examine(x, low, high, np.int32(0))).envelope)


def adaptive_draw(
    key: jax.Array,
    log_prob: LogProb,
    start: Numbers,
    low: Numbers = -np.inf,
    high: Numbers = np.inf,
    step: Numbers = 1.0,
) -> tuple[jax.Array, jax.Array]:
    """One exact draw from a log-concave density, and a `Status`. It is NaN unless that is `OK`.

    Args:
        key: A JAX key.
        log_prob: The log density of one number, up to a constant.
        start: Any point at which the log density and its slope are finite.
        low: The lower end of the support.
        high: The upper end.
        step: A rough scale of the density. It affects only the cost.
    """
    evaluate, key = _with_slope(log_prob), standard.cheap(key)

    def advance(state: tuple[Any, ...]) -> tuple[Any, ...]:
        count, hull, stride, *_ = state
        pick, share, u = standard.uniform(jax.random.fold_in(key, count), (3,))
        pieces = hull.envelope()
        log_masses = pieces.log_masses()
        totals = jnp.cumsum(jnp.exp(log_masses - log_masses.max()))
        piece = (totals[:-1] < pick * totals[-1]).sum()
        candidate, height = Pieces(*(column[piece] for column in pieces)).invert(share)

        # While the envelope is far too high, its draws teach little: go uphill instead.
        is_loose = pieces.peak.max() > hull.h.max() + 3
        uphill, is_unbounded = _uphill(hull, pieces, stride)
        x = jnp.where(is_loose, uphill, candidate)
        h, slope = evaluate(x)
        grown = _inserted(hull, x, h, slope)
        status = first_failure(
            (~grown.is_concave(), Status.NOT_LOG_CONCAVE), (~jnp.isfinite(x), Status.IMPROPER)
        )
        is_accepted = ~is_loose & (jnp.log(u) < h - height)
        stride = jnp.where(is_loose & is_unbounded, 3 * stride, stride)
        return count + 1, _thinned(grown.trimmed()), stride, x, status, is_accepted

    def unfinished(state: tuple[Any, ...]) -> Numbers:
        count, *_, status, is_accepted = state
        return (count < MOST_STEPS) & (status == Status.OK) & ~is_accepted

    start, low, high, step = (jnp.asarray(value, float) for value in (start, low, high, step))
    x, h, slope = (jnp.full(FEW_TANGENTS, value) for value in (start, *evaluate(start)))
    hull = Hull(x, h, slope, low, high)
    status = first_failure((~hull.is_usable()[0], Status.NOT_A_NUMBER))
    *_, x, status, is_accepted = jax.lax.while_loop(
        unfinished, advance, (0, hull, step, start, status, False)
    )
    status = jnp.where((status == Status.OK) & ~is_accepted, int(Status.UNRESOLVED), status)
    return jnp.where(status == Status.OK, x, np.nan), status


def _with_slope(log_prob: LogProb) -> LogProb:
    return lambda x: jax.jvp(scalar_valued(log_prob), (x,), (jnp.ones_like(x),))


@host_or_jit
def _start(support: Interval) -> tuple[jax.Array, ...]:
    x = support.spread(first_grid(support, TANGENTS))
    return as_real(x), as_real(support.low), as_real(support.high)


@host_or_jit
def _close_in(raw: Hull, rounds: Numbers) -> _Grid:
    """Make an envelope from a grid, and a finer grid across the part that holds the mass."""
    xp = get_namespace(raw)
    hull = raw.trimmed()
    pieces, top, index = hull.envelope(), hull.h.max(), xp.arange(TANGENTS)
    is_near = raw.is_usable() & (raw.h >= top - SPAN)
    start = raw.x[xp.maximum(xp.where(is_near, index, TANGENTS).min() - 1, 0)]
    end = raw.x[xp.minimum((is_near * index).max() + 1, TANGENTS - 1)]
    is_fine = (rounds > 0) & (is_near.sum() >= TANGENTS // 4)
    is_fine |= end - start < TANGENTS * get_epsilon() * abs(end)

    log_masses = pieces.log_masses()
    is_unbounded = (is_near[0] & xp.isinf(raw.low)) | (is_near[-1] & xp.isinf(raw.high))
    status = first_failure(
        (~raw.is_usable().any(), Status.NO_MASS),
        (~raw.is_concave() | _rises_again(raw.h), Status.NOT_LOG_CONCAVE),
        (is_unbounded & (rounds == 0), Status.IMPROPER),
        (~is_fine | ~(pieces.peak.max() < top + 1), Status.UNRESOLVED),
    )
    choice = Alias.of(xp.exp(log_masses - log_masses.max()))
    envelope = Envelope(pieces, choice, _squeeze(hull), status)
    is_done = (status != Status.UNRESOLVED) | is_fine | (rounds >= MOST_ROUNDS)
    finer = as_real(xp.linspace(start, end, TANGENTS))
    return _Grid(finer, hull.low, hull.high, envelope, rounds + 1, is_done)


def _rises_again(h: jax.Array) -> jax.Array:
    """Whether there is a second peak, even one far below the first."""
    xp = get_namespace(h)
    peak, rise = xp.where(xp.isnan(h), -np.inf, h).argmax(), xp.diff(h)
    wrong_way = xp.where(xp.arange(rise.size) >= peak, rise, -rise)
    return (xp.isfinite(rise) & (wrong_way > allowance(abs(h[1:])))).any()


def _squeeze(hull: Hull) -> jax.Array:
    """Between two points, the tangents are never further above the chord than this."""
    xp = get_namespace(hull)
    sag = xp.diff(hull.x) * xp.diff(hull.slope) / 4
    sag = xp.pad(xp.minimum(sag, 0.0), 1, constant_values=-np.inf)
    return xp.exp(xp.minimum(sag[:-1], sag[1:]))


def _uphill(hull: Hull, pieces: Pieces, stride: Numbers) -> tuple[Numbers, Numbers]:
    """Halfway from the loosest tangent to the next point above it, or a stride if there is none."""
    loosest = pieces.peak.argmax()
    here, goes_right = hull.x[loosest], pieces.slope[loosest] > 0
    points = jnp.concatenate([hull.low[None], hull.x, hull.high[None]])
    there = points[loosest + 2 * goes_right]
    stepped = here + jnp.where(goes_right, stride, -stride)
    is_far = abs(there - here) > 2 * stride
    return jnp.where(is_far, stepped, here / 2 + there / 2), is_far


def _inserted(hull: Hull, *point: Numbers) -> Hull:
    index, place = jnp.arange(hull.x.size + 1), (hull.x < point[0]).sum()
    x, h, slope = (
        jnp.where(index == place, new, old[index - (index > place)])
        for old, new in zip(hull[:3], point, strict=True)
    )
    return Hull(x, h, slope, hull.low, hull.high)


def _thinned(hull: Hull) -> Hull:
    """Drop a repeated point, or else the lower of the outer two that the mode does not need."""
    is_repeat, last = hull.x[1:] == hull.x[:-1], hull.x.size - 1
    first_can_go, last_can_go = hull.slope[1] > 0, hull.slope[-2] < 0
    drops_first = first_can_go & (~last_can_go | (hull.h[0] < hull.h[-1]))
    dropped = jnp.where(is_repeat.any(), is_repeat.argmax(), jnp.where(drops_first, 0, last))
    kept = jnp.arange(last) + (jnp.arange(last) >= dropped)
    return hull._replace(x=hull.x[kept], h=hull.h[kept], slope=hull.slope[kept])
