"""A solution as a distribution for each parameter, and as entries for the next model's prior."""

import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxbayes import distributions as dist
from jaxbayes.conjugacy.gamma import GammaConditional
from jaxbayes.conjugacy.normal import NormalConditional
from jaxbayes.conjugacy.solution import Distributions, Solution
from jaxbayes.model import bind

type Part = tuple[str, Any, Any, Any]


def build_posterior(
    solution: Solution, distributions: Distributions
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The marginal posterior of each parameter, and the joint one as the entries of a prior."""
    parts = list(_iterate_parts(solution.normal, distributions))
    return _build_marginals(solution.outer, distributions.outer, parts), _build_entries(
        solution.outer, distributions.outer, parts
    )


def _build_marginals(
    outer: Any, distribution: Any, parts: list[Part]
) -> dict[str, dist.Distribution]:
    """Mixing a normal over its scale makes it a t."""
    results = {outer.names[0]: distribution} if outer else {}
    for name, mean, cov, _ in parts:
        if isinstance(outer, GammaConditional):
            shape, rate = (x.item() for x in distribution.parameters.values())
            results[name] = _elliptical(mean, cov * rate / shape, df=2 * shape)
        elif outer:
            scatter = (
                distribution.scale
                if isinstance(distribution, dist.InverseWishart)
                else np.linalg.inv(distribution.scale)
            )
            df = distribution.df - len(mean) + 1
            results[name] = _elliptical(mean, scatter * cov[0, 0] / df, df=df)
        else:
            results[name] = _elliptical(mean, cov)
    return results


def _build_entries(outer: Any, distribution: Any, parts: list[Part]) -> dict[str, Any]:
    """A chain: the scale, then each normal parameter given those before."""
    results = {outer.names[0]: distribution} if outer else {}
    for k, (name, mean, cov, cross_covariance) in enumerate(parts):
        earlier = {other: center for other, center, _, _ in parts[:k]}
        gain = np.zeros((mean.size, 0))
        if earlier:
            start = sum(center.size for center in earlier.values())
            earlier_covariance = np.concatenate([rows[:, :start] for *_, rows in parts[:k]])
            gain = np.linalg.solve(earlier_covariance, cross_covariance[:, :start].T).T
            cov = cov - (gain @ cross_covariance[:, :start].T).reshape(cov.shape)
        results[name] = _build_entry(outer, earlier, mean, gain, cov)
    return results


def _build_entry(outer: Any, earlier: dict[str, Any], mean: Any, gain: Any, cov: Any) -> Any:
    # The entry outlives the model that it came from, so it holds numbers and no proof.
    parents, power = [*earlier, *(outer.names if outer else ())], getattr(outer, "power", None)
    slot = "cov" if getattr(outer, "is_inverse", False) else "precision"

    def build_conditional(**values: Any) -> dist.Distribution:
        shifts = [jnp.ravel(values.pop(name) - center) for name, center in earlier.items()]
        loc = mean + (gain @ jnp.concatenate(shifts)).reshape(mean.shape) if shifts else mean
        if not values:
            return _elliptical(loc, cov)
        (s,) = values.values()
        if power:
            return _elliptical(loc, cov / s.reshape(()) ** power)
        return dist.MultivariateNormal(loc, **{slot: s * cov[0, 0] ** (1 if slot == "cov" else -1)})

    return (
        bind(build_conditional, **{name: name for name in parents})
        if parents
        else build_conditional()
    )


def has_vector_events(normal: NormalConditional) -> bool:
    """Whether dependence within each parameter runs along its last axis alone."""
    if normal.blocks:
        return normal.column_count == 1 or (
            normal.column_count == normal.shape[-1]
            and len(normal.shape) - 1 not in normal.blocks.axes
        )
    return all(len(normal.graph.parameters[name].shape) <= 1 for name in normal.names)


def _compute_covariance(distributions: Distributions) -> np.ndarray:
    distribution = distributions.normal
    if isinstance(distribution, dist.Normal):
        return distribution.scale[..., None] ** 2
    root = np.linalg.inv(np.linalg.cholesky(distribution.precision))
    return root.mT @ root


def _iterate_parts(
    normal: NormalConditional | None, distributions: Distributions
) -> Iterator[Part]:
    """Each normal parameter's name, mean, covariance, and covariance with the whole group."""
    if normal is None:
        return
    mean, cov, start = distributions.normal.loc, _compute_covariance(distributions), 0
    if normal.blocks:
        shape = normal.shape + ((normal.column_count,) if normal.column_count > 1 else ())
        yield normal.names[0], mean.reshape(normal.shape), cov.reshape(shape), None
        return
    for name in normal.names:
        shape = normal.graph.parameters[name].shape
        part = slice(start, start := start + math.prod(shape))
        yield (
            name,
            mean[0, part].reshape(shape),
            cov[0, part, part].reshape(2 * shape),
            cov[0, part],
        )


def _elliptical(mean: Any, cov: Any, df: Any = None) -> dist.Distribution:
    """A normal, or with `df` a t. Pickled priors name this function, so it keeps its name."""
    if cov.ndim == mean.ndim:
        return dist.Normal(mean, cov**0.5) if df is None else dist.StudentT(df, mean, cov**0.5)
    if df is None:
        return dist.MultivariateNormal(mean, cov)
    return dist.MultivariateStudentT(df, mean, cov)
