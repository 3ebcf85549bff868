"""The tangents above a concave log density, and the chords below it (Gilks and Wild 1992)."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.arrays import Numbers, get_epsilon, get_min_normal_float, get_namespace

# A point this far below the greatest log density marks the end of all the mass.
DEPTH = 700.0


class Pieces(NamedTuple):
    """Exponential pieces, each of which falls from `peak` at `anchor` over its width."""

    anchor: jax.Array
    peak: jax.Array
    slope: jax.Array
    drop: jax.Array
    """exp(−|slope| · width) − 1."""

    def log_masses(self) -> jax.Array:
        """The log of the area under each piece."""
        return self.peak + get_namespace(self).log(-self.drop / abs(self.slope))

    def invert(self, share: Numbers) -> tuple[jax.Array, jax.Array]:
        """The point with this share of a piece's area between it and the anchor, and its height."""
        fall = jnp.log1p(share * self.drop)
        return self.anchor + fall / self.slope, self.peak + fall


class Hull(NamedTuple):
    """The log density `h` and its slope between two bounds, at rising points that may repeat."""

    x: jax.Array
    h: jax.Array
    slope: jax.Array
    low: jax.Array
    high: jax.Array

    def is_usable(self) -> jax.Array:
        """Which points hold a tangent that matters."""
        xp = get_namespace(self)
        is_finite = xp.isfinite(self.h) & xp.isfinite(self.slope)
        return is_finite & (self.h >= xp.where(is_finite, self.h, -np.inf).max() - DEPTH)

    def trimmed(self) -> Self:
        """Make bounds of the points on either side of the usable ones, and repeat those."""
        xp = get_namespace(self)
        index, is_usable = xp.arange(self.x.size), self.is_usable()
        first, last = xp.where(is_usable, index, index[-1]).min(), (is_usable * index).max()
        low = xp.where(index < first, self.x, self.low).max()
        high = xp.where(index > last, self.x, self.high).min()
        index = xp.clip(index, first, last)
        return type(self)(self.x[index], self.h[index], self.slope[index], low, high)

    def is_concave(self) -> jax.Array:
        """Whether each point lies under its neighbours' tangents, with no hole between points."""
        xp = get_namespace(self)
        is_usable, run, rise = self.is_usable(), xp.diff(self.x), xp.diff(self.h)
        left, right = self.slope[:-1] * run, self.slope[1:] * run
        slack = allowance(abs(self.h[:-1]) + abs(self.h[1:]) + abs(left) + abs(right))
        pokes_out = is_usable[:-1] & (rise > left + slack)
        pokes_out |= is_usable[1:] & (rise < right - slack)
        stretches = is_usable[0] + (is_usable[1:] & ~is_usable[:-1]).sum()
        return ~pokes_out.any() & (stretches <= 1)

    def envelope(self) -> Pieces:
        """One piece for each tangent, reaching to where it meets its neighbours."""
        xp = get_namespace(self)
        x, h, slope = self.x, self.h, self.slope
        run = xp.diff(x)
        offset = (xp.diff(h) - slope[1:] * run) / -xp.diff(slope)
        # Parallel tangents never meet. Any point between them gives a true envelope.
        meet = x[:-1] + xp.clip(xp.where(xp.isnan(offset), 0.0, offset), 0.0, run)
        start, end = xp.append(self.low, meet), xp.append(meet, self.high)
        flat = get_min_normal_float() ** 0.5
        slope = xp.where(abs(slope) > flat, slope, xp.where(start == -np.inf, -flat, flat))
        anchor = xp.where(slope > 0, end, start)
        drop = xp.expm1(-abs(slope) * xp.maximum(end - start, 0.0))
        return Pieces(anchor, h + slope * (anchor - x), slope, drop)


def allowance(magnitude: Numbers) -> Numbers:
    """How far rounding may lift a log density above a bound that is true."""
    return 1e-6 + 1000 * get_epsilon() * (1 + magnitude)


def is_above(log_prob: Numbers, log_envelope: Numbers) -> Numbers:
    """Whether the target is above its envelope by more than rounding."""
    return log_prob - log_envelope > allowance(abs(log_envelope))
