"""Numerical inversion of an unnormalised density on an interval.

The support is spread over the real line and cut into cells. In each cell the density is integrated
at Chebyshev nodes, and the inverse of that integral is interpolated by a quintic, as in Derflinger,
Hörmann and Leydold (2010). Cells are split until every quintic misses by less than the tolerance
in probability, and until every peak is resolved.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.polynomial import chebyshev

from jaxbayes import supports
from jaxbayes.arrays import Numbers, Shape, as_real, get_epsilon, get_namespace, is_traced
from jaxbayes.pytree import Pytree
from jaxbayes.special.elementary import polynomial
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
    reach,
    repeat,
    scalar_valued,
)
from jaxbayes.variates.counts import Alias

CELLS, FIRST_CELLS, MOST_PIECES, MOST_ROUNDS = 2048, 512, 16, 64
# Beyond this error in probability, the table is refused.
WORST_ERROR = 1e-4
# Cells this far below the greatest log density hold nothing, whatever their width.
NEGLIGIBLE = 300.0

# The even nodes of a cell fix its quintic, and the odd ones test it.
_NODES = (1 - np.cos(np.pi * np.arange(11) / 10)) / 2
_TO_SERIES = np.linalg.inv(chebyshev.chebvander(2 * _NODES - 1, 10))
_TO_INTEGRAL = chebyshev.chebval(2 * _NODES - 1, chebyshev.chebint(_TO_SERIES, lbnd=-1)).T / 2
# Past its reach the density is continued as a power law, whose rate is read from these points.
_PROBES = np.array([0.0, 2.0, 4.0])
_BEYOND = 4.0 ** np.arange(13)


class Inverse(Pytree):
    """A tabulated quantile function.

    Attributes:
        error: The estimated greatest |F(quantile(p)) − p|.
        status: A `Status`. Unless it is `OK`, draws and quantiles are NaN.
    """

    support: Interval
    masses: jax.Array
    coefficients: jax.Array
    cells: Alias
    error: jax.Array
    status: jax.Array

    def quantile(self, p: Numbers) -> jax.Array:
        """The value below which lies probability `p`."""
        p, totals = jnp.asarray(p, float), jnp.cumsum(self.masses)
        target = jnp.clip(p * totals[-1], totals[-1] * get_epsilon() ** 4, totals[-1])
        cell = jnp.searchsorted(totals, target)
        before = jnp.where(cell > 0, totals[cell - 1], 0.0)
        x = self._within(cell, (target - before) / self.masses[cell])
        return jnp.where((p >= 0) & (p <= 1), x, np.nan)

    def sample(self, key: jax.Array, shape: Shape = ()) -> jax.Array:
        """Draws. An alias table picks each cell, which is quicker than searching for it."""
        cell_key, share_key = standard.streams(key)
        return self._within(self.cells.sample(cell_key, shape), standard.uniform(share_key, shape))

    def _within(self, cell: Numbers, share: Numbers) -> jax.Array:
        u = polynomial(share, [look_up(row, cell) for row in self.coefficients])
        x = self.support.spread(u)
        return jnp.where(self.status == Status.OK, self.support.clip_inside(x), np.nan)


class _Mesh(NamedTuple):
    """Cells to examine next, and the table made from the last ones. Spare cells have no width."""

    edges: jax.Array
    masses: jax.Array
    coefficients: jax.Array
    error: jax.Array
    status: jax.Array
    rounds: jax.Array
    is_done: jax.Array


def invert(log_prob: LogProb, support: Interval = supports.real) -> Inverse:
    """Tabulate the quantile function of an unnormalised log density.

    Args:
        log_prob: The log density of one number, up to a constant. It need not be smooth.
        support: The interval on which the density lies.
    """
    evaluate = over_points(scalar_valued(log_prob), (CELLS * _NODES.size + 2 * _PROBES.size,))

    def examine(edges: Numbers, rounds: Numbers) -> _Mesh:
        if not is_traced(edges):  # Only compiled code needs the spare cells.
            edges = edges[: edges.argmax() + 1]
        points = _points(support, edges)
        return _refine(support, edges, points, evaluate(points), rounds)

    first = examine(_start(support), np.int32(0))
    last = repeat(lambda mesh: examine(mesh.edges, mesh.rounds), first)
    cells = _alias(last.masses)
    inverse = Inverse(support, last.masses, last.coefficients, cells, last.error, last.status)
    return jax.device_put(inverse)


_alias = host_or_jit(Alias.of)


@host_or_jit
def _start(support: Interval) -> jax.Array:
    xp = get_namespace(support)
    inner = first_grid(support, FIRST_CELLS + 1)
    edges = xp.concatenate([inner[0] - _BEYOND[::-1], inner, inner[-1] + _BEYOND])
    return as_real(xp.pad(edges, (0, CELLS + 1 - edges.size), mode="edge"))


def _nodes(edges: jax.Array) -> jax.Array:
    """Shape (node, cell). Neighbours share their end nodes exactly."""
    return edges[:-1] * as_real(1 - _NODES)[:, None] + edges[1:] * as_real(_NODES)[:, None]


@host_or_jit
def _points(support: Interval, edges: jax.Array) -> jax.Array:
    xp = get_namespace(edges)
    start, end = reach(support)
    u = xp.concatenate([_nodes(edges).ravel(), start + _PROBES, end - _PROBES])
    return as_real(support.spread(xp.clip(u, start, end)))


@host_or_jit
def _refine(
    support: Interval, edges: Numbers, x: Numbers, log_probs: Numbers, rounds: Numbers
) -> _Mesh:
    xp = get_namespace(log_probs)
    values = log_probs + support.log_spread_slope(x)
    is_number = values < np.inf
    h, tail_error, is_improper = _continued(support, edges, xp.where(is_number, values, -np.inf))
    widths = xp.diff(edges)
    highs, lows = xp.where(widths > 0, h.max(0), -np.inf), h.min(0)
    top = highs.max()
    masses, coefficients, misfit, mismeasure = _fit(xp.exp(h - top), widths)
    total = masses.sum()

    # A peak that the nodes have not resolved may rise as far above them as it falls.
    around = xp.pad(highs, 1, constant_values=-np.inf)
    is_peak = (highs >= around[:-2]) & (highs >= around[2:]) & (highs - lows > 10)
    hidden = xp.where(is_peak, widths * xp.exp(xp.minimum(2 * highs - lows - top, 0.0)), 0.0)
    errors = (misfit + mismeasure + hidden) / total
    error = ((misfit + hidden).max() + mismeasure.sum() + tail_error) / total

    has_nan = ~is_number[: h.size].reshape(h.shape).all(0)
    status = first_failure(
        (top == -np.inf, Status.NO_MASS),
        (is_improper, Status.IMPROPER),
        ((has_nan & (highs >= top - 20)).any(), Status.NOT_A_NUMBER),
        (~(error < max(WORST_ERROR, 1e4 * get_epsilon())), Status.UNRESOLVED),
    )
    quintics = xp.concatenate([widths * coefficients, edges[None, :-1]])
    spare = (0, CELLS - widths.size)
    shares, quintics = xp.pad(masses / total, spare), xp.pad(quintics, [(0, 0), spare])
    is_empty = (highs < top - NEGLIGIBLE) & (hidden == 0)
    finer, has_grown = _split(edges, errors / get_epsilon() ** 0.66, is_empty)
    is_hopeless = (status == Status.NO_MASS) | (status == Status.IMPROPER)
    is_done = ~has_grown | is_hopeless | (rounds >= MOST_ROUNDS)
    return _Mesh(as_real(finer), shares, quintics, error, status, rounds + 1, is_done)


def _continued(support: Interval, edges: jax.Array, values: jax.Array) -> tuple[Numbers, ...]:
    """The log density at the nodes, the mass in doubt past the reach, and if it is infinite."""
    xp = get_namespace(values)
    cut, top = -2 * _PROBES.size, values.max()
    h, ends = values[:cut].reshape(_NODES.size, -1), values[cut:].reshape(2, _PROBES.size)
    rate, inner_rate = (xp.diff(ends) / _PROBES[1]).T
    counts = (ends[:, 0] >= top - 100) & (top > -np.inf)
    is_improper = (counts & ~(rate > 1e-5)).any()
    doubt = xp.exp(ends[:, 0] - top) / rate * xp.minimum(abs(1 - inner_rate / rate), 1.0)
    (start, end), u = reach(support), _nodes(edges)
    rate = xp.where(counts, xp.clip(rate, 1e-5, 1e3), 1e3)
    fall = rate[0] * xp.maximum(start - u, 0.0) + rate[1] * xp.maximum(u - end, 0.0)
    return h - fall, xp.where(counts, xp.nan_to_num(doubt), 0.0).sum(), is_improper


def _fit(density: jax.Array, widths: jax.Array) -> tuple[jax.Array, ...]:
    """Each cell's mass and quintic, and the errors of the quintic and of the mass."""
    xp = get_namespace(density)
    integral, last_terms = as_real(_TO_INTEGRAL) @ density, as_real(_TO_SERIES[-2:]) @ density
    shares, height = integral / integral[-1], density.max(0)
    coefficients = _quintic(shares[::2], as_real(_NODES[::2]))
    tests = shares[1::2]
    miss = abs(tests * polynomial(tests, list(coefficients)) - as_real(_NODES[1::2, None])).max(0)
    is_fit = miss < 0.1
    line = as_real([0, 0, 0, 0, 1])[:, None]
    return (
        widths * integral[-1],
        xp.where(is_fit, coefficients, line),
        widths * height * xp.where(is_fit, miss, 1.0),
        widths * abs(last_terms).sum(0),
    )


def _quintic(x: jax.Array, y: Numbers) -> jax.Array:
    """The coefficients of x⁵ to x of the polynomial through six points, the first being (0, 0)."""
    xp = get_namespace(x)
    differences, newton = y[:, None] * xp.ones_like(x), []
    for order in range(1, 6):
        differences = xp.diff(differences, axis=0) / (x[order:] - x[:-order])
        newton.append(differences[0])
    powers = [newton.pop()]
    for knot in x[4:0:-1]:
        shifted = zip([*powers, newton.pop()], [0 * knot, *powers], strict=True)
        powers = [same - knot * higher for same, higher in shifted]
    return xp.stack(powers)


def _split(edges: jax.Array, excess: jax.Array, is_empty: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Cut up cells by how far they exceed the tolerance, and merge runs of empty ones."""
    xp = get_namespace(edges)
    widths = xp.diff(edges)
    can_split = widths > 64 * get_epsilon() * abs(edges[1:])
    # The error falls as the sixth power of the width.
    extra = xp.where(
        (excess > 1) & can_split, xp.clip(1.3 * excess ** (1 / 6) - 1, 1, MOST_PIECES - 1), 0
    )
    is_merged = is_empty & xp.pad(is_empty[:-1], (1, 0))
    kept = (widths > 0) & ~is_merged
    room = CELLS - kept.sum()
    extra = xp.floor(extra * xp.minimum(room / xp.maximum(extra.sum(), 1), 1.0)).astype(int)
    pieces = xp.where(kept, 1 + extra, 0)
    ends, index = xp.cumsum(pieces), xp.arange(CELLS + 1)
    cell = xp.searchsorted(ends[:-1], index, side="right")
    finer = edges[cell] + widths[cell] * (index - (ends - pieces)[cell]) / pieces[cell]
    return xp.where(index < ends[-1], finer, edges[-1]), extra.any()
