"""Observations that are only bounds on a value."""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np

from jaxbayes import supports
from jaxbayes.arrays import Numbers, as_real, is_statically_true, is_traced
from jaxbayes.distributions.base import Distribution
from jaxbayes.distributions.truncated import compute_log_mass
from jaxbayes.distributions.wrappers import ObservationWrapper, Repeated
from jaxbayes.errors import InputError, format_first_index
from jaxbayes.supports import Support


class Censored(ObservationWrapper):
    """Observations of which some are only bounds on a value from `base`.

    Only `log_prob` knows of the censoring: draws, moments and quantiles are those of the value.

    Args:
        base: The distribution of the values.
        is_right: True where the value is only known to exceed x. That counts as P(X > x).
        is_left: True where the value is only known to be at most x. That counts as P(X ≤ x).
        upper: Where it exceeds x, the value lies between the two, both included. That counts as
            P(x ≤ X ≤ upper). Where a flag is true, `upper` must be infinite or at most x.
    """

    is_right: Numbers
    is_left: Numbers
    upper: Numbers

    _domains: ClassVar[dict[str, Support]] = {
        "is_right": supports.boolean,
        "is_left": supports.boolean,
        "upper": supports.extended_real,
    }
    _optional: ClassVar[tuple[str, ...]] = ("is_right", "is_left", "upper")

    def __init__(
        self,
        base: Distribution,
        is_right: Numbers = None,
        is_left: Numbers = None,
        upper: Numbers = None,
    ) -> None:
        self._set_base(base, scalar=True)
        self._set(is_right=is_right, is_left=is_left, upper=upper)
        right, left = self._get_flags()
        if not is_traced(right, left) and np.any(right & left):
            element = format_first_index("is_right", right & left)
            raise InputError(f"Censored: {element} and is_left are both true. Only one may be.")

    def admits(self, x: Numbers) -> Numbers:
        x, support, right = as_real(x), self.support, self._get_flags()[0]
        is_possible = self.base.admits(x) | (right & (x == support.low))
        if self.upper is not None:
            is_possible |= self._is_interval(x) & (x <= support.low) & (self.upper > support.low)
        if isinstance(support, supports.Circle):  # A bound refers to the interval from −π to π.
            is_bound = right | self._get_flags()[1] | self._is_interval(x)
            is_possible &= ~is_bound | (abs(x) <= np.pi)
        return is_possible & ~self._is_contradictory(x)

    def _get_flags(self) -> tuple[Numbers, Numbers]:
        right, left = (np.False_ if f is None else f == 1 for f in (self.is_right, self.is_left))
        return right, left

    def _is_interval(self, x: Numbers) -> Numbers:
        right, left = self._get_flags()
        return np.False_ if self.upper is None else (self.upper > x) & ~(right | left)

    def _is_contradictory(self, x: Numbers) -> Numbers:
        right, left = self._get_flags()
        if self.upper is None:
            return right & left
        return (right & left) | ((right | left) & (self.upper > x) & (self.upper < np.inf))

    def _log_prob(self, x: Numbers) -> Numbers:
        base, (right, left), is_interval = self.base, self._get_flags(), self._is_interval(x)
        is_exact = ~(right | left | is_interval)
        if is_statically_true(is_exact):
            return base.log_prob(x)
        if isinstance(base, Repeated):
            return base.replace(base=self.replace(base=base.base)).log_prob(x)
        value = base.log_prob(self._stand_in(x, is_exact))
        if self.upper is not None:
            # The other rows get the whole support, whose log mass has finite derivatives.
            start = jnp.where(is_interval, base.support.get_cdf_cut(x), -np.inf)
            mass = compute_log_mass(base, start, jnp.where(is_interval, self.upper, np.inf))
            value = jnp.where(is_interval, mass, value)
        if is_statically_true(~(right | left)):
            return value
        lower, upper = base.log_tails(x)
        if self.is_right is not None:
            value = jnp.where(right, upper, value)
        if self.is_left is not None:
            value = jnp.where(left, lower, value)
        is_contradictory = self._is_contradictory(x)
        if len(self.parameters) == 1 or is_statically_true(~is_contradictory):
            return value
        return jnp.where(is_contradictory, np.nan, value)
