"""Several families as one distribution, for the components of a mixture."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes import supports
from jaxbayes.arrays import Numbers, Shape, as_real
from jaxbayes.distributions import checks
from jaxbayes.distributions.base import Distribution
from jaxbayes.distributions.wrappers import Weighted
from jaxbayes.errors import InputError
from jaxbayes.special import Tails
from jaxbayes.supports import Support
from jaxbayes.variates import standard


class Stacked(Distribution):
    """A distribution whose last batch axis runs over `members`, which may differ in family."""

    members: tuple[Distribution, ...]

    def __init__(self, members: Sequence[Distribution]) -> None:
        self._assign(members=tuple(members), expanded=())

    @property
    def support(self) -> Support:
        each = [member.support for member in self.members]
        bounded = [support for support in each if isinstance(support, supports.Bounded)]
        return supports.stack_bounds(bounded) if bounded else each[0]

    @property
    def event_shape(self) -> Shape:
        return self.members[0].event_shape

    @property
    def is_proper(self) -> bool:
        return all(member.is_proper for member in self.members)

    def admits(self, x: Numbers) -> Numbers:
        return self._map_members(lambda member, x: member.admits(x), as_real(x))

    def get_frequencies(self) -> Numbers:
        if all(member.get_frequencies() is None for member in self.members):
            return None
        each = (member.get_frequencies() for member in self.members)
        return jnp.stack(jnp.broadcast_arrays(*(1.0 if x is None else x for x in each)), -1)

    def __repr__(self) -> str:
        return repr(list(self.members))

    def _batch_shapes(self) -> dict[str, Shape]:
        count = len(self.members)
        return {f"[{k}]": (*x.batch_shape, count) for k, x in enumerate(self.members)}

    def _formula_domain(self) -> None:
        return None

    def _map_members(self, function: Callable[..., Any], *arrays: Numbers, axis: int = -1) -> Any:
        """Stack `function(member, *its slices of the arrays)` along `axis`."""
        ndim, count = len(self.event_shape), len(self.members)

        def get_slice(x: Numbers, index: int) -> Numbers:
            if np.ndim(x) <= ndim:
                return x
            return x[..., index if x.shape[-1 - ndim] == count else 0, *[slice(None)] * ndim]

        results = [
            function(member, *(get_slice(x, index) for x in arrays))
            for index, member in enumerate(self.members)
        ]
        return jax.tree.map(lambda *x: jnp.stack(jnp.broadcast_arrays(*x), axis), *results)

    def _log_prob(self, x: Numbers) -> Numbers:
        return self._map_members(lambda member, x: member.log_prob(x), x)

    def _log_tails(self, x: Numbers) -> Tails:
        return self._map_members(lambda member, x: member.log_tails(x), x)

    def _quantile(self, log_p: Numbers, log_q: Numbers) -> Numbers:
        return self._map_members(lambda member, *tails: member._quantile(*tails), log_p, log_q)

    def _sample(self, key: jax.Array, shape: Shape) -> Numbers:
        pairs = zip(self.members, standard.streams(key, len(self.members)), strict=True)
        return jnp.stack([x.expand(shape[:-1]).sample(key) for x, key in pairs], len(shape) - 1)

    def _mean(self) -> Numbers:
        return self._map_members(lambda x: x.mean(), axis=-1 - len(self.event_shape))

    def _variance(self) -> Numbers:
        return self._map_members(lambda x: x.variance(), axis=-1 - len(self.event_shape))


def stack_components(family: str, name: str, components: Any) -> Distribution:
    """One distribution whose last batch axis runs over the components, from that or from a list."""
    members = components if isinstance(components, list | tuple) else [components]
    if not members or not all(isinstance(member, Distribution) for member in members):
        raise InputError(
            f"{family}: {name} must be a list of distributions, or one distribution whose last "
            f"batch axis runs over the components, such as Normal([-1, 1], 1)."
        )
    if any(isinstance(x, Weighted) for member in members for x in member.iterate_components()):
        raise InputError(
            f"{family}: {name} cannot be Weighted. Write Weighted({family}(...), ...)."
        )
    if isinstance(components, Distribution):
        return components
    if len({_get_support_kind(member) for member in members}) > 1:
        actual = "; ".join(f"{member._name} is {member.support}" for member in members)
        raise InputError(
            f"{family}: {name} must share one event shape and one kind of support, but a value of "
            f"{actual}. For extra zeros, use ZeroInflated or Hurdle."
        )
    checks.check_broadcast(family, {f"{name}[{k}]": x.batch_shape for k, x in enumerate(members)})
    return Stacked(members)


def _get_support_kind(member: Distribution) -> Any:
    support = member.support
    if isinstance(support, supports.Bounded):
        return type(support), member.event_shape
    return str(support), member.event_shape
