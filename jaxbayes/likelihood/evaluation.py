"""The log likelihood, score and Fisher information of a model at constrained values."""

import math
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes import information
from jaxbayes._jaxpr.compilation import jit_function
from jaxbayes.arrays import get_namespace, is_traced
from jaxbayes.errors import Error, validate_choice
from jaxbayes.labelled import LabelledMatrix
from jaxbayes.likelihood import observations
from jaxbayes.model import LogDensity, ModelLike, Program, Values, build_log_density
from jaxbayes.model.failures import call_compiled
from jaxbayes.optimize.coordinates import get_coordinate_maps, get_free_labels
from jaxbayes.optimize.objective import get_tangent_batch_size


def log_likelihood(
    model: ModelLike,
    data: Any = None,
    *,
    at: Any,
    pointwise: bool = False,
    coords: Mapping[str, Any] | None = None,
) -> Any:
    """The log likelihood, with every normalizing constant. It works under `jit`, `grad` and `vmap`.

    Args:
        model: The model.
        data: Its data.
        at: The constrained value of every parameter.
        pointwise: Give a vector, with one term for each observation: the entries of the likelihood
            in order, each flattened.
        coords: Labels for dims.
    """
    target, values = _validate_inputs(model, data, at, coords)
    return _call_compiled_function(target, _compute_log_likelihood, values, pointwise)[()]


def score(
    model: ModelLike,
    data: Any = None,
    *,
    at: Any,
    pointwise: bool = False,
    coords: Mapping[str, Any] | None = None,
) -> Any:
    """The gradient of the log likelihood, as a dict like `at`. It works under JAX transforms.

    A simplex or a matrix varies through its free elements (all but the last, or the lower
    triangle), and the rest of its score is zero. A discrete parameter has none, and is omitted.

    Args:
        model: The model.
        data: Its data.
        at: The constrained value of every parameter.
        pointwise: Give the score of each observation, along a first axis.
        coords: Labels for dims.
    """
    target, values = _validate_inputs(model, data, at, coords)
    flat, scores = compute_free_score(target, values, pointwise), {}
    for name, part in target.program.get_slices().items():
        shape, indices = (
            target.program.variables[name].shape,
            get_coordinate_maps(target)[name].free_elements,
        )
        # Elements that are not free read the zero that is appended to the scores.
        sources = np.full(math.prod(shape), len(indices))
        sources[indices] = np.arange(len(indices))
        padded = get_namespace(flat).pad(flat[..., part], [(0, 0)] * (flat.ndim - 1) + [(0, 1)])
        scores[name] = padded[..., sources].reshape(flat.shape[:-1] + shape)[()]
    return target.bare_density.nest(scores) if target.bare_density else scores


def fisher_information(
    model: ModelLike,
    data: Any = None,
    *,
    at: Any,
    kind: str = "expected",
    per_observation: bool = False,
    coords: Mapping[str, Any] | None = None,
) -> LabelledMatrix:
    """The Fisher information about the free elements of the continuous parameters.

    Args:
        model: The model.
        data: Its data. The expected information reads only the shape of the observations, and
            whatever their distributions are conditioned on.
        at: The constrained value of every parameter.
        kind: `"expected"`, E[s sᵀ] = −E[∂²ℓ]; `"observed"`, −∂²ℓ; or `"outer"`, Σ sᵢ sᵢᵀ.
        per_observation: Divide by the number of observations.
        coords: Labels for dims.

    Example:
        ```python
        jb.fisher_information(counts, data, at={"rate": 3.0}).matrix  # [[n / 3]]
        ```
    """
    target, values = _validate_inputs(
        model, data, at, coords, needs_observations=kind != "expected"
    )
    matrix = compute_free_information(target, values, kind)
    if is_traced(matrix):
        raise Error(
            "jb.fisher_information returns a labelled NumPy matrix, so it cannot be called under "
            "jit, grad or vmap. Use jb.information.expected, or jax.hessian of jb.log_likelihood."
        )
    divisor = observations.count_observations(target, values) if per_observation else 1
    return LabelledMatrix(matrix / divisor, get_free_labels(target))


def compute_free_score(
    target: LogDensity, values: Mapping[str, Any], pointwise: bool = False
) -> np.ndarray:
    """The score for the free elements, in the order of `free_labels`."""
    if pointwise:
        observations.require_matrix_memory(target, "the scores", is_pointwise=True)
    return _call_compiled_function(
        target, _compute_score, values, pointwise, get_tangent_batch_size(target)
    )


def compute_free_information(
    target: LogDensity, values: Mapping[str, Any], kind: str
) -> np.ndarray:
    """An information matrix for the free elements, in the order of `free_labels`."""
    validate_choice("kind", kind, observations.INFORMATION_KINDS)
    observations.require_matrix_memory(target, f"the {kind} information", kind == "outer")
    return _call_compiled_function(
        target, _compute_information, values, kind, get_tangent_batch_size(target)
    )


def build_free_element_trace(
    program: Program, values: Mapping[str, Any], data: Any
) -> tuple[observations.TraceFunction, Array]:
    """The trace as a function of one vector of free elements, and that vector at `values`."""
    compute_trace = partial(program.trace_free_elements, arguments=data, discrete=values)
    return compute_trace, program.trace_constrained(values, data).get_free_elements(
        program.get_slices()
    )


def _validate_inputs(
    model: ModelLike, data: Any, at: Any, coords: Any, needs_observations: bool = True
) -> tuple[LogDensity, dict[str, np.ndarray]]:
    target = build_log_density(model, data, coords, needs_observations=needs_observations)
    observations.require_likelihood(target)
    return target, target.validate_values(at, "at")


def _call_compiled_function(
    target: LogDensity, function: Callable[..., Array], values: Values, *static: Hashable
) -> Any:
    """`function(program, *static, values, arguments)`: a NumPy array, or else a tracer."""
    bound = partial(function, target.program, *static)
    compiled = target.program.get_or_build((function, *static), lambda: jit_function(bound))
    result = call_compiled(target.program, target.arguments, compiled, values, target.arguments)
    if is_traced(target.data):  # Nothing can be raised, and JAX clamps an out-of-bounds index.
        is_invalid = target.analysis.validator.find_violations(target.arguments).any()
        result = result + jnp.where(is_invalid & jnp.isfinite(result), jnp.nan, 0)
    return result if is_traced(result) else np.array(result)


def _compute_log_likelihood(program: Program, pointwise: bool, values: Any, data: Any) -> Array:
    trace = program.trace_constrained(values, data)
    return observations.compute_terms(trace) if pointwise else trace.compute_log_likelihood()


def _compute_score(
    program: Program, pointwise: bool, batch_size: int, values: Any, data: Any
) -> Array:
    compute_trace, theta = build_free_element_trace(program, values, data)
    if pointwise:
        return information.scores(
            lambda x: observations.compute_terms(compute_trace(x)), theta, None, batch_size
        )
    return information.score(lambda x: compute_trace(x).compute_log_likelihood(), theta)


def _compute_information(
    program: Program, kind: str, batch_size: int, values: Any, data: Any
) -> Array:
    compute_trace, theta = build_free_element_trace(program, values, data)
    return observations.compute_information_matrix(
        kind, compute_trace, program.get_slices(), theta, None, batch_size
    )
