"""The units that the bootstrap resamples, and the multiplicity of each row in a resample."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes import distributions as dist
from jaxbayes._jaxpr.compilation import jit_for_single_use
from jaxbayes.errors import InputError
from jaxbayes.likelihood import observations
from jaxbayes.model import DensityArguments, LogDensity, Trace, Values
from jaxbayes.random import wrap_key_data
from jaxbayes.results.fit import Clusters


class Units(NamedTuple):
    """What is resampled.

    Attributes:
        codes: The cluster of each row. Without clusters, each row is its own.
        frequencies: If set, a row stands for this many independent units.
    """

    codes: np.ndarray
    frequencies: np.ndarray | None = None


def get_row_codes(target: LogDensity, clusters: Clusters) -> np.ndarray:
    """For each row of the observations, the code of its cluster, or else its index."""
    if target.bare_density:
        raise InputError("The bootstrap needs the rows of a jb.Model, not a Density.")
    if target.joint is not target:
        raise InputError(
            "The bootstrap resamples independent rows, but marginalized parameters make the rows "
            'dependent. Use interval(method="profile") or jb.sample.'
        )
    shapes = observations.get_batch_shapes(target)
    for name, shape in shapes.items():
        if shape[:1] < (2,) and np.size(target.data[name]) > math.prod(shape):
            raise InputError(
                f"{name!r} is one joint observation, such as a series, so it has no independent "
                f"rows to resample. Use the parametric bootstrap, jb.sampling_distribution(model, "
                f"data, at=fit.estimate)."
            )
    if len(rows := {shape[:1] for shape in shapes.values()}) != 1 or min(rows) < (2,):
        raise InputError(
            f"The bootstrap needs the same rows, two or more, in every entry of the likelihood, "
            f"but the observations have shapes {shapes}."
        )
    if clusters is None:
        return np.arange(*min(rows))
    codes = observations.get_cluster_codes(target, clusters)
    if codes.ndim != 1:
        raise InputError(f"clusters must have one label for each row, not shape {codes.shape}.")
    return codes


def find_units(target: LogDensity, clusters: Clusters, values: Values) -> Units:
    """The units of a fit whose parameters are `values`. A cluster keeps its frequency weights."""
    codes, program = get_row_codes(target, clusters), target.program
    if clusters is not None or not target.inspect_trace(_is_weighted):
        return Units(codes)

    def compute_weights(values: Values, arguments: DensityArguments) -> dict[str, Array]:
        return _get_weights(program.trace_constrained(values, arguments))

    compiled = program.get_or_build(_get_weights, lambda: jit_for_single_use(compute_weights))
    weights = {k: np.asarray(x) for k, x in compiled(values, target.arguments).items()}
    first = next(iter(weights))
    frequencies = weights[first].reshape(len(codes), -1)[:, 0]
    for name, x in weights.items():
        if (x.reshape(len(codes), -1) != frequencies[:, None]).any():
            raise InputError(
                f"The bootstrap needs one frequency weight for each row, but those of {name!r} "
                f"differ within a row, or from those of {first!r}. Give each observation a row of "
                f"its own, or resample whole rows with clusters=np.arange({len(codes)})."
            )
    if frequencies.sum() < 2:
        raise InputError(
            f"The frequency weights of {first!r} sum to {frequencies.sum():.3g}, but the bootstrap "
            f"needs two or more observations. For sampling weights, resample whole rows with "
            f"clusters=np.arange({len(codes)})."
        )
    return Units(codes, frequencies)


def sample_counts(units: Units, key_data: Array) -> Array:
    """The number of times that each row is drawn in one resample."""
    (codes, frequencies), key = units, wrap_key_data(key_data)
    if frequencies is not None:
        total = frequencies.sum()
        counts = dist.Multinomial(jnp.round(total), frequencies / total).sample(key)
        return counts * (total / jnp.round(total))
    # The number of clusters is traced, so draw one index for each row and count the first ones.
    count = codes.max() + 1
    indices = jax.random.randint(key, codes.shape, 0, count)
    return jnp.zeros(len(codes)).at[indices].add(jnp.arange(len(codes)) < count)[codes]


def _is_weighted(trace: Trace) -> bool:
    return any(_get_weighted_parts(trace, name) for name in trace.model.likelihood)


def _get_weighted_parts(trace: Trace, name: str) -> list[dist.Weighted]:
    parts = trace.distributions[name].iterate_components()
    return [part for part in parts if isinstance(part, dist.Weighted)]


def _get_weights(trace: Trace) -> dict[str, Array]:
    """The frequency weight of each batch element. Masked rows are resampled like any other."""
    return {
        name: math.prod(
            (part.weights for part in _get_weighted_parts(trace, name)), start=jnp.ones(term.shape)
        )
        for name, term in trace.compute_terms(trace.model.likelihood).items()
    }
