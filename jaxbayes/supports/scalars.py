"""Intervals of real numbers and of integers."""

import math
from collections.abc import Sequence
from typing import ClassVar, Self

import jax.numpy as jnp
import numpy as np

from jaxbayes.arrays import (
    Numbers,
    Shape,
    as_real,
    get_epsilon,
    get_max_float,
    get_min_normal_float,
    get_namespace,
    get_real_dtype,
    is_statically_true,
    is_traced,
)
from jaxbayes.errors import Error, InputError
from jaxbayes.pytree import static
from jaxbayes.special import log, log1p_square, logistic, logistic_rest, sinh, softplus, where
from jaxbayes.supports.base import Support


class Bounded(Support):
    """Numbers between two ends. An absent end is `None`, so that it stays known under tracing."""

    lower: Numbers | None
    upper: Numbers | None

    @property
    def low(self) -> Numbers:
        """The lower end, or the Python float −inf."""
        return -math.inf if self.lower is None else self.lower

    @property
    def high(self) -> Numbers:
        """The upper end, or the Python float inf."""
        return math.inf if self.upper is None else self.upper

    def within(self, low: Numbers | None, high: Numbers | None) -> "Bounded":
        """The part of the set from `low` to `high`. An end that is `None` stays where it is."""
        ends = {}
        if low is not None:
            low = get_namespace(low).ceil(low) if self.is_discrete else low
            low = low if self.lower is None else where(low > self.lower, low, self.lower)
            ends["lower"] = as_end(low, -math.inf)
            if getattr(self, "is_open", False):
                ends["is_open"] = is_statically_true(low == self.lower)
        if high is not None:
            high = get_namespace(high).floor(high) if self.is_discrete else high
            high = high if self.upper is None else where(high < self.upper, high, self.upper)
            ends["upper"] = as_end(high, math.inf)
        return self.replace(**ends)

    def get_cdf_cut(self, low: Numbers) -> Numbers:
        """The point a for which P(X ≥ low) = P(X > a)."""
        return get_namespace(low).ceil(low) - 1 if self.is_discrete else low

    def include_zero(self) -> "Bounded":
        """The support of these values mixed with a point mass at zero."""
        lower = None if self.lower is None else get_namespace(self.low).minimum(self.low, 0)
        upper = None if self.upper is None else get_namespace(self.high).maximum(self.high, 0)
        kind = IntegerInterval if self.is_discrete else ZeroAtomInterval
        return kind(as_end(lower, -math.inf), as_end(upper, math.inf))

    def hull(self, keepdims: bool = False) -> Self:
        lower = self.low.min(-1, keepdims=keepdims) if np.ndim(self.low) else self.lower
        upper = self.high.max(-1, keepdims=keepdims) if np.ndim(self.high) else self.upper
        return self.replace(lower=as_end(lower, -math.inf), upper=as_end(upper, math.inf))

    def interior_point(self, event_shape: Shape = ()) -> Numbers:
        xp = get_namespace(self)
        if self.lower is None and self.upper is None:
            return 0.0
        has_low, has_high = xp.isfinite(self.low), xp.isfinite(self.high)
        low, high = xp.where(has_low, self.low, -1.0), xp.where(has_high, self.high, 1.0)
        one_sided = xp.where(has_low, low + 1, high - 1)
        point = xp.where(has_low & has_high, low / 2 + high / 2, one_sided)
        return xp.floor(point) if self.is_discrete else point

    def _ends_in_words(self) -> str:
        low, high = _in_words(self.low, "its lower bound"), _in_words(self.high, "its upper bound")
        if getattr(self, "is_open", False):
            return f"above {low}" + ("" if self.upper is None else f" and at most {high}")
        if self.lower is None:
            return f"at most {high}"
        return f"at least {low}" if self.upper is None else f"between {low} and {high}"

    def _is_half_line(self) -> bool:
        return self.upper is None and np.ndim(self.low) == 0 and is_statically_true(self.low == 0)


class Interval(Bounded):
    """Real numbers between two ends; see `interval`.

    Attributes:
        is_open: Whether the lower end is left out.
        admits_infinity: Whether an absent end counts as a value, as for a logit.
    """

    is_open: bool = static(default=False)
    admits_infinity: bool = static(default=False)

    def __str__(self) -> str:
        if self.lower is None and self.upper is None:
            return "a number" if self.admits_infinity else "a finite number"
        if self._is_half_line():
            return "positive" if self.is_open else "positive or zero"
        return self._ends_in_words()

    def contains(self, x: Numbers) -> Numbers:
        x = as_real(x)
        excludes_low = self.is_open or (self.lower is None and not self.admits_infinity)
        excludes_high = self.upper is None and not self.admits_infinity
        above = x > self.low if excludes_low else x >= self.low
        return above & (x < self.high if excludes_high else x <= self.high)

    def constrain(self, u: Numbers) -> tuple[Numbers, Numbers]:
        if self.lower is None and self.upper is None:
            return u, 0.0
        x, log_slope = self.map_elements(u)
        return x, jnp.sum(log_slope)

    def map_elements(self, u: Numbers) -> tuple[Numbers, Numbers]:
        """`constrain`, with the log Jacobian of each element apart."""
        if self.lower is None and self.upper is None:
            return u, jnp.zeros_like(u)
        if self._may_have_infinite_ends():
            low, high, has_low, has_high = self._finite_ends()
            is_bounded, is_free = has_low & has_high, ~(has_low | has_high)
            between, log_slope = _squash(u, low, jnp.where(is_bounded, high, low + 1))
            step = jnp.exp(jnp.where(is_bounded | is_free, 0.0, u))
            beyond = jnp.where(is_free, u, jnp.where(has_low, low + step, high - step))
            log_slope = jnp.where(is_bounded, log_slope, jnp.where(is_free, 0.0, u))
            return jnp.where(is_bounded, between, beyond), log_slope
        if self.upper is None:
            return (jnp.exp(u) if self._is_half_line() else self.low + jnp.exp(u)), u
        if self.lower is None:
            return self.upper - jnp.exp(u), u
        return _squash(u, self.lower, self.upper)

    def unconstrain(self, x: Numbers) -> Numbers:
        if self.lower is None and self.upper is None:
            return as_real(x)
        above, below, is_free = self._log_gaps(x := as_real(x))
        return where(is_free, x, where(abs(self.low) < np.inf, above - below, below))

    def spread(self, u: Numbers) -> Numbers:
        """An increasing map from the real line, which reaches every number from within ±710."""
        xp = get_namespace(self, u)
        if self.lower is None and self.upper is None:
            return sinh(u)
        if self.upper is None and not self._may_have_infinite_ends():
            return self.low + xp.exp(u)
        low, high, has_low, has_high = self._finite_ends()
        rising = xp.where(has_low, xp.exp(u), sinh(u))
        one_sided = xp.where(has_high, high - xp.exp(-u), low + rising)
        return xp.where(has_low & has_high, _squash(u, low, high)[0], one_sided)

    def unspread(self, x: Numbers) -> Numbers:
        """The inverse of `spread`."""
        above, below, is_free = self._log_gaps(x)
        return where(is_free, get_namespace(x).arcsinh(x), above - below)

    def log_spread_slope(self, x: Numbers) -> Numbers:
        """log dx/du for `spread`, taken from x so that it follows x's rounding."""
        xp = get_namespace(self, x)
        above, below, is_free = self._log_gaps(x)
        width = xp.asarray(self.high - self.low, float)
        bounded = above + below - xp.log(xp.where(xp.isinf(width), 1.0, width))
        return xp.where(is_free, log1p_square(x) / 2, bounded)

    def clip_inside(self, x: Numbers) -> Numbers:
        """Move values that have rounded onto an end, or overflowed, just inside."""
        low, high, has_low, has_high = self._finite_ends()
        first, last = (
            low + (abs(low) * get_epsilon() + get_min_normal_float()),
            high - (abs(high) * get_epsilon() + get_min_normal_float()),
        )
        return jnp.clip(
            x, where(has_low, first, -get_max_float()), where(has_high, last, get_max_float())
        )

    def _log_gaps(self, x: Numbers) -> tuple[Numbers, Numbers, Numbers]:
        """The log distances from the two ends, zero for an absent end, and whether both are."""
        low, high, has_low, has_high = self._finite_ends()
        with np.errstate(all="ignore"):
            above, below = log(where(has_low, x - low, 1.0)), log(where(has_high, high - x, 1.0))
        return above, below, ~(has_low | has_high)

    def _may_have_infinite_ends(self) -> bool:
        ends = [end for end in (self.lower, self.upper) if end is not None]
        return is_traced(ends) or any(np.isinf(end).any() for end in ends)

    def _finite_ends(self) -> tuple[Numbers, Numbers, Numbers, Numbers]:
        xp = get_namespace(self)
        has_low, has_high = ~xp.isinf(self.low), ~xp.isinf(self.high)
        low, high = xp.where(has_low, self.low, 0.0), xp.where(has_high, self.high, 0.0)
        return low, high, has_low, has_high


class ZeroAtomInterval(Interval):
    """An interval in which zero has positive probability, and other values have a density."""

    def get_cdf_cut(self, low: Numbers) -> Numbers:
        return where(low == 0, -get_min_normal_float(), low)

    def constrain(self, u: Numbers) -> tuple[Numbers, Numbers]:
        raise Error(
            "A continuous distribution with a point mass at zero cannot describe a parameter. "
            "Write the parameter as the product of a Bernoulli indicator and a continuous one."
        )


class Circle(Interval):
    """Angles from −π to π, whose two ends are one point. An observation may be within ±2π.

    The coordinate is the angle itself, unwrapped, so a sampler or an optimizer passes through ±π.
    """

    def __str__(self) -> str:
        return "an angle in radians, between −2π and 2π"

    def contains(self, x: Numbers) -> Numbers:
        return abs(as_real(x)) <= 2 * math.pi

    def within(self, low: Numbers | None, high: Numbers | None) -> Bounded:
        return Interval(self.lower, self.upper).within(low, high)

    def map_elements(self, u: Numbers) -> tuple[Numbers, Numbers]:
        return wrap_angle(u), jnp.zeros_like(u)

    def unconstrain(self, x: Numbers) -> Numbers:
        return as_real(x)


def wrap_angle(x: Numbers) -> Numbers:
    """The same direction, between −π and π. An angle in that range is not rounded."""
    return x - 2 * math.pi * get_namespace(x).round(x / (2 * math.pi))


class IntegerInterval(Bounded):
    """Whole numbers between two ends, both included; see `integer_interval`."""

    is_discrete: ClassVar[bool] = True

    def __str__(self) -> str:
        if self.lower is None and self.upper is None:
            return "an integer"
        if self._is_half_line():
            return "a non-negative integer"
        ends = self._ends_in_words()
        return "0 or 1" if ends == "between 0 and 1" else f"an integer that is {ends}"

    def contains(self, x: Numbers) -> Numbers:
        xp = get_namespace(x)
        x = as_real(x)
        return Interval(self.lower, self.upper).contains(x) & (xp.floor(x) == x)


def interval(low: Numbers | None = None, high: Numbers | None = None) -> Interval:
    """The real numbers from `low` to `high`, which may be arrays, infinite or `None`."""
    return Interval(*_checked_ends(low, high, may_meet=False))


def above(low: Numbers) -> Interval:
    """The real numbers greater than `low`."""
    return Interval(as_end(low, -math.inf), None, is_open=True)


def integer_interval(low: Numbers | None = None, high: Numbers | None = None) -> IntegerInterval:
    """The integers from `low` to `high`, both included. An end may be infinite or `None`."""
    return IntegerInterval(*_checked_ends(low, high, may_meet=True))


def stack_bounds(members: Sequence[Bounded]) -> Bounded:
    """Intervals of one kind as a batch, whose last axis runs over them."""
    xp = get_namespace(members)
    lower, upper = (
        xp.stack(xp.broadcast_arrays(*(as_real(getattr(x, end)) for x in members)), -1)
        for end in ("low", "high")
    )
    return _replace_bounds(
        members,
        None if all(x.lower is None for x in members) else lower,
        None if all(x.upper is None for x in members) else upper,
    )


def build_static_hull(members: Sequence[Bounded]) -> Bounded:
    """An interval with constant scalar ends that contains the members. Traced ends are dropped."""
    lower = min(-math.inf if is_traced(x.lower) else np.min(x.low) for x in members)
    upper = max(math.inf if is_traced(x.upper) else np.max(x.high) for x in members)
    return _replace_bounds(members, lower, upper)


def _replace_bounds(members: Sequence[Bounded], lower: Numbers, upper: Numbers) -> Bounded:
    """The members' common type of interval, with other ends. It is open only if all are."""
    ends = as_end(lower, -math.inf), as_end(upper, math.inf)
    kinds = {type(x) for x in members}
    kind = (
        kinds.pop()
        if len(kinds) == 1
        else ZeroAtomInterval
        if ZeroAtomInterval in kinds
        else Interval
    )
    is_open = ends[0] is not None and all(getattr(x, "is_open", False) for x in members)
    return kind(*ends).replace(is_open=True) if is_open else kind(*ends)


def _checked_ends(low: Numbers, high: Numbers, may_meet: bool) -> tuple[Numbers, Numbers]:
    low, high = as_end(low, -math.inf), as_end(high, math.inf)
    if not is_traced(low, high):
        ends = Bounded(low, high)
        if not np.all((np.less_equal if may_meet else np.less)(ends.low, ends.high)):
            raise InputError(f"low must be below high, but low is {ends.low} and high {ends.high}.")
    return low, high


def as_end(end: Numbers | None, infinity: float) -> Numbers | None:
    """An end of an interval as `Bounded` stores it."""
    if end is None:
        return None
    if is_traced(end):
        return as_real(end)
    array = np.asarray(end, get_real_dtype())
    if array.ndim:
        return None if array.size and np.all(array == infinity) else array
    return None if array == infinity else end if type(end) is int else float(array)


def _squash(u: Numbers, low: Numbers, high: Numbers) -> tuple[Numbers, Numbers]:
    """The logistic map onto (low, high), measured from the nearer end to keep its digits."""
    width = high - low
    with np.errstate(all="ignore"):
        log_slope = get_namespace(width).log(width) + u - 2 * softplus(u)
    return where(u > 0, high - width * logistic_rest(u), low + width * logistic(u)), log_slope


def _in_words(end: Numbers, otherwise: str) -> str:
    return otherwise if is_traced(end) or np.ndim(end) else f"{float(end):.10g}"
