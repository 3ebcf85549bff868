"""The exact posterior of parameters that depend on each other, and on no other parameter."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxbayes import distributions as dist
from jaxbayes.conjugacy.axes import Index, find_index_dependence
from jaxbayes.conjugacy.base import Conditional, NotConjugateError
from jaxbayes.conjugacy.gamma import GammaConditional
from jaxbayes.conjugacy.graph import FactorGraph
from jaxbayes.conjugacy.normal import NormalConditional, prove_normal
from jaxbayes.conjugacy.proof import is_unbounded, prove_conjugacy
from jaxbayes.conjugacy.wishart import WishartConditional


class Distributions(NamedTuple):
    """The marginal posterior of `Solution.outer`, and that of `Solution.normal` when it is one."""

    outer: Any
    normal: Any


@dataclass(frozen=True, eq=False)
class Solution:
    """Normal parameters, one parameter of another family, or both.

    With both, the other parameter s scales every covariance of the normal ones alike, as in the
    normal-inverse-gamma and normal-inverse-Wishart families. Their mean is then free of s, and
    p(s | y) ∝ p(s | mean, y) / p(mean | s, y), which stays in the family of s.
    """

    outer: Conditional | None
    normal: NormalConditional | None

    def compute_distributions(self, data: Any) -> Distributions:
        outer, normal, values = self.outer, None, {}
        if self.normal:
            normal = self.normal.compute_distribution(
                outer.unpack_values(self._build_identity()) if outer else {}, data
            )
            values = self.normal.unpack_values(normal.mean())
        distribution: Any = outer.compute_distribution(values, data) if outer else None
        if self.normal and isinstance(outer, WishartConditional):
            distribution = distribution.replace(df=distribution.df - 1)
        elif self.normal and outer:
            distribution = distribution.replace(
                shape=distribution.shape - self.normal.row_count * self.normal.column_count / 2
            )
        return Distributions(distribution, normal)

    def condition_normal(self, distributions: Distributions, s: Any) -> dist.Distribution:
        """The posterior of the normal parameters given the value of the other."""
        normal = distributions.normal
        if isinstance(self.outer, WishartConditional):
            weight = normal.precision[0, 0, 0]
            if self.outer.is_inverse:
                return dist.MultivariateNormal(normal.loc, s / weight)
            return dist.MultivariateNormal(normal.loc, precision=s * weight)
        weight = (
            s.reshape(()) ** self.outer.power if isinstance(self.outer, GammaConditional) else 1
        )
        if isinstance(normal, dist.Normal):
            return normal.replace(scale=normal.scale / weight**0.5)
        return normal.replace(precision=normal.precision * weight)

    def evaluate_point(
        self, distributions: Distributions, key: Array | None = None
    ) -> tuple[dict[str, Array], Array]:
        """A draw, or without a key a central point, and the log posterior density there."""
        values, log_p, s = dict[str, Array](), jnp.zeros(()), None
        for k, part in enumerate((self.outer, self.normal)):
            if part:
                distribution = self.condition_normal(distributions, s) if k else distributions.outer
                s = (
                    _compute_center(distribution)
                    if key is None
                    else distribution.sample(jax.random.fold_in(key, k))
                )
                values, log_p = (
                    values | part.unpack_values(s),
                    log_p + distribution.log_prob(s).sum(),
                )
        return values, log_p

    def _build_identity(self) -> Array:
        assert self.outer is not None
        is_matrix = isinstance(self.outer, WishartConditional)
        return jnp.eye(self.outer.shape[-1]) if is_matrix else jnp.ones(self.outer.shape)


def prove_solution(graph: FactorGraph, names: tuple[str, ...]) -> Solution:
    """Prove that the posterior of a group from `FactorGraph.find_components` has a closed form."""
    real = tuple(name for name in names if is_unbounded(graph, name))
    others = [name for name in names if name not in real]
    if len(others) > 1:
        raise NotConjugateError(
            f"{others[0]} and {others[1]} depend on each other, and neither is normal"
        )
    outer = prove_conjugacy(graph, *others) if others else None
    normal = prove_normal(graph, real) if real else None
    if isinstance(outer, GammaConditional) and abs(outer.power) != 1:
        raise NotConjugateError(
            "a conjugate prior belongs on the variance or precision, not on a root of it"
        )
    if outer and normal and not _is_common_scale(outer, normal):
        raise NotConjugateError(
            f"one {others[0]} must multiply the variance of every normal term, in the prior of "
            f"{real[0]} as well as in the likelihood"
        )
    return Solution(outer, normal)


def _is_common_scale(outer: Conditional, normal: NormalConditional) -> bool:
    scaled = {use.term.name for use in outer.uses if use.form.is_pure}
    if any(use.term.name not in scaled for use in normal.uses):
        return False
    if isinstance(outer, GammaConditional):
        return math.prod(outer.shape) == 1
    if not isinstance(outer, WishartConditional) or len(normal.names) > 1:
        return False
    # The map from parameter to mean must commute with any matrix, so it must be a number.
    mean = normal.graph.parameters[normal.names[0]]
    indices = find_index_dependence(normal.graph.jaxpr, mean)
    slots = [
        (use.term.slots[slot], form) for use in normal.uses for slot, form in use.forms.items()
    ]
    return outer.shape == 2 * mean.shape and all(
        form.is_affine and form.is_uniform and indices[x] == {0: Index((len(x.shape) - 1,))}
        for x, form in slots
    )


def _compute_center(distribution: dist.Distribution) -> Array:
    """The mean, or for an inverse family, whose mean may be infinite, the harmonic mean."""
    if isinstance(distribution, dist.InverseGamma):
        return distribution.scale / distribution.shape
    return (
        distribution.scale / distribution.df[..., None, None]
        if isinstance(distribution, dist.InverseWishart)
        else distribution.mean()
    )
