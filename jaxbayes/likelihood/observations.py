"""The observations of a model as one vector, and their information matrices."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes import information
from jaxbayes._jaxpr.compilation import jit_function
from jaxbayes.arrays import get_real_dtype
from jaxbayes.data.clusters import encode_clusters
from jaxbayes.distributions import Distribution
from jaxbayes.errors import Error, InputError, format_suggestion
from jaxbayes.memory import require_memory
from jaxbayes.model import DensityArguments, LogDensity, Trace
from jaxbayes.model.checks import find_factors

type TraceFunction = Callable[[Array], Trace]

INFORMATION_KINDS = ("expected", "observed", "outer")
MATRIX_COPY_COUNT = 4
"""The peak memory of a matrix of derivatives was 3.04 times its size, for 2,500 parameters."""


def require_likelihood(target: LogDensity) -> None:
    if not target.joint.model.likelihood and not target.bare_density:
        raise InputError("The model has no likelihood. Give it one with likelihood={...}.")


def require_matrix_memory(target: LogDensity, name: str, is_pointwise: bool) -> None:
    """Raise unless derivatives fit: a row for each parameter, and if pointwise each observation."""
    dimension, request = target.dimension, f"{name} of {target.dimension:,} parameters"
    row_count = sum(map(math.prod, get_term_shapes(target).values())) if is_pointwise else 0
    require_memory(
        dimension * (MATRIX_COPY_COUNT * dimension + 2 * row_count) * get_real_dtype().itemsize,
        f"{request} and {row_count:,} observations" if is_pointwise else request,
        "Use jb.information, with a basis of fewer directions or with the rows in parts.",
    )


def compute_terms(trace: Trace) -> Array:
    """The log likelihood of every observation: the entries in order, each flattened."""
    if trace.factors or find_factors(trace):
        raise Error(
            "A Density, a factor or a marginal likelihood has no separate observations. Use "
            'kind="observed", or write a Density as a jb.Model with a dist.Custom likelihood.'
        )
    return jnp.concatenate(
        [term.ravel() for term in trace.compute_pointwise_log_likelihood().values()]
    )


def compute_information_matrix(
    kind: str,
    compute_trace: TraceFunction,
    free_names: Collection[str],
    theta: Array,
    basis: Array | None,
    batch_size: int,
    clusters: Array | None = None,
) -> Array:
    """One of `INFORMATION_KINDS`. `free_names` are the parameters that depend on `theta`."""
    if kind == "observed":
        return information.observed(
            lambda x: compute_trace(x).compute_log_likelihood(), theta, basis, batch_size
        )
    if kind == "expected":
        return information.expected(
            lambda x: _get_dependent_distributions(compute_trace(x), free_names),
            theta,
            basis,
            batch_size,
        )
    return information.outer(
        lambda x: _compute_outer_terms(compute_trace(x), clusters),
        theta,
        basis,
        batch_size,
    )


def _compute_outer_terms(trace: Trace, clusters: Array | None) -> Array:
    """The terms whose scores s give the outer-product information Σ s sᵀ."""
    terms = compute_terms(trace)
    if clusters is not None:
        return jax.ops.segment_sum(terms, clusters, len(terms))
    if not _has_frequencies(trace):
        return terms
    # A term of frequency w has the score w s, but contributes only w s sᵀ.
    frequencies = jax.lax.stop_gradient(_get_frequencies(trace))
    return terms * jax.lax.rsqrt(jnp.where(frequencies > 0, frequencies, 1.0))


def _get_dependent_distributions(trace: Trace, free_names: Collection[str]) -> list[Distribution]:
    if trace.factors or find_factors(trace):
        raise Error(
            "A Density, a factor or a marginal likelihood has no expected information. Use "
            'kind="observed".'
        )
    names = [n for n in trace.model.likelihood if not trace.model.parents(n).isdisjoint(free_names)]
    return [trace.distributions[name].expand(_get_batch_shape(trace, name)) for name in names]


def _get_batch_shape(trace: Trace, name: str) -> tuple[int, ...]:
    distribution = trace.distributions[name]
    if name not in trace.values:
        return distribution.batch_shape
    shape = jnp.shape(trace.values[name])
    return shape[: len(shape) - len(distribution.event_shape)]


def _get_term_shape(trace: Trace, name: str) -> tuple[int, ...]:
    return _get_batch_shape(trace, name) + trace.distributions[name].observation_shape


def _get_batch_shapes(trace: Trace) -> dict[str, tuple[int, ...]]:
    return {name: _get_batch_shape(trace, name) for name in trace.model.likelihood}


def _get_term_shapes(trace: Trace) -> dict[str, tuple[int, ...]]:
    return {name: _get_term_shape(trace, name) for name in trace.model.likelihood}


def get_batch_shapes(target: LogDensity) -> dict[str, tuple[int, ...]]:
    """For each entry of the likelihood, the shape of its independent values. A series is one."""
    return target.inspect_trace(_get_batch_shapes)


def get_term_shapes(target: LogDensity) -> dict[str, tuple[int, ...]]:
    """For each entry of the likelihood, the shape of its observations. A step is one."""
    return target.inspect_trace(_get_term_shapes)


def count_observations(target: LogDensity, values: Mapping[str, Any]) -> float:
    """The number of observations, n. It is an integer unless frequency weights are fractional."""
    if target.bare_density:
        raise Error("A Density has no separate observations to count. Write it as a jb.Model.")
    program = target.program
    if not target.inspect_trace(_has_frequencies):
        return sum(map(math.prod, get_term_shapes(target).values()))

    def evaluate(values: Mapping[str, Any], arguments: DensityArguments) -> Array:
        return sum_frequencies(program.trace_constrained(values, arguments))

    compiled = program.get_or_build(sum_frequencies, lambda: jit_function(evaluate))
    total = float(compiled({name: values[name] for name in program.variables}, target.arguments))
    return int(total) if total.is_integer() else total


def sum_frequencies(trace: Trace) -> Array:
    """The traceable form of `count_observations`."""
    return _get_frequencies(trace).sum()


def _has_frequencies(trace: Trace) -> bool:
    return any(trace.distributions[x].get_frequencies() is not None for x in trace.model.likelihood)


def _get_frequencies(trace: Trace) -> Array:
    """How many observations each of `compute_terms` stands for."""
    parts = [jnp.zeros(0)]
    for name, shape in _get_term_shapes(trace).items():
        frequencies = trace.distributions[name].get_frequencies()
        parts.append(jnp.broadcast_to(1.0 if frequencies is None else frequencies, shape).ravel())
    return jnp.concatenate(parts)


def describe_ambiguous_count(trace: Trace) -> str:
    """Why n is ambiguous, or "": an entry has fewer vector observations than their length."""
    for name in find_factors(trace):
        return f"BIC needs the number of observations n, which the factor {name!r} does not give."
    for name, shape in _get_term_shapes(trace).items():
        distribution = trace.distributions[name]
        length = max(distribution.event_shape[len(distribution.observation_shape) :], default=0)
        if length > (count := math.prod(shape)) > 0:
            return (
                f"BIC needs the number of observations n, which is ambiguous: {name!r} holds "
                f"{count} joint observation{'s' * (count > 1)} of length {length}. Write a series "
                f"with dist.Markov, or compute free_parameters * log(n) - 2 * log_likelihood."
            )
    return ""


def get_cluster_codes(target: LogDensity, clusters: Any) -> np.ndarray:
    """Codes 0, ..., K − 1 from labels, or from the name of a group or other data of the model."""
    if isinstance(clusters, str):
        data = target.data if isinstance(target.data, dict) else {}
        if clusters not in data:
            raise InputError(
                f"The model uses no data named {clusters!r}, so pass the labels themselves. "
                f"{format_suggestion(clusters, data)}"
            )
        clusters = data[clusters]
    model = target.model
    dims = next((model.dims[name] for name in model.likelihood if name in model.dims), ())
    names = sorted(target.axes, key=lambda name: name not in model.likelihood)
    codes = encode_clusters(clusters, {k: target.axes[k] for k in names}, dims, target.coords)
    for name, shape in get_term_shapes(target).items():
        if codes.shape != shape[: codes.ndim]:
            raise InputError(
                f"clusters has shape {codes.shape}, but the observations of {name!r} have shape "
                f"{shape}. Give one label for each row."
            )
    if codes.max(initial=0) < 1:
        raise InputError("clusters must contain at least two different labels.")
    return codes


def broadcast_to_terms(target: LogDensity, rows: np.ndarray) -> np.ndarray:
    """Values for the leading axes of the observations, ordered as `compute_terms`."""
    shapes = get_term_shapes(target).values()
    return np.concatenate([np.repeat(rows, math.prod(shape[rows.ndim :])) for shape in shapes])
