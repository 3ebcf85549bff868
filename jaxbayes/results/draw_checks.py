"""Checks of a model against the draws themselves, for files that hold no reference values.

Versions up to 0.2.0 wrote such files. Their `lp` is the log density in the sampler's coordinates:

| sampler | `lp` |
| --- | --- |
| Gibbs, and kernels on constrained values | the joint log density |
| kernels on unconstrained values | that plus the log Jacobian |
| HMC on a hierarchy | that plus Σ cᵢ log scaleᵢ, with centering weights c that were not stored |
"""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes import special, supports
from jaxbayes.distributions import MultivariateNormal
from jaxbayes.model import DensityArguments, LogDensity, Program, Trace, Values
from jaxbayes.model.packing import pack
from jaxbayes.results.reference import (
    POINT_COUNT,
    Arrays,
    ModelMismatchError,
    complete_points,
    compute_checksum,
    compute_checksums,
    evaluate_with_tolerance,
    map_over_points,
    select_draws,
)

MAX_DRAW_COUNT = 256
"""Enough to estimate the centering weights of 128 distinct scales."""
MIN_RESCALED_SIZE = 16
"""Version 0.2.0 rescaled a non-centered effect only if it had this many elements."""


def validate_derived_draws(target: LogDensity, variables: Arrays) -> None:
    """Recompute each stored derived value whose inputs were stored too."""
    model = target.model
    names = [
        name
        for name in model.derived
        if name in variables
        and all(
            parent in (variables if parent in model.prior else target.data)
            for parent in model.parents(name)
        )
    ]
    if not names:
        return
    draws = select_draws(variables)
    points = complete_points(target, {name: draws[name] for name in model.prior if name in draws})
    epsilon = _get_stored_epsilon(variables)
    actual = evaluate_with_tolerance(partial(compute_checksums, target), points, epsilon)[1]
    for name in names:
        stored = compute_checksum(draws[name])[:, 0]
        value, tolerance = actual[name][: len(stored)].T
        # A draw that was rounded onto a bound may not reproduce its derived values.
        if np.sum(np.abs(value - stored) > tolerance) > min(len(stored), POINT_COUNT) / 2:
            raise ModelMismatchError(f"the derived value {name!r} differs from its stored draws")


def validate_stored_log_density(target: LogDensity, parameters: Arrays, lp: np.ndarray) -> None:
    """Raise unless `lp` is the log density of `target` in one of the samplers' coordinates."""
    points = select_draws(parameters, MAX_DRAW_COUNT)
    stored = select_draws({"lp": lp}, MAX_DRAW_COUNT)["lp"].astype(float)

    def compute_total(points: Arrays) -> np.ndarray:
        return np.sum(list(compute_checksums(target, points)[0].values()), 0)

    epsilon = _get_stored_epsilon({"lp": lp})
    value, tolerance = evaluate_with_tolerance(compute_total, points, epsilon).T
    log_jacobian, log_scales = map_over_points(target, _compute_offsets, points)
    residual = (stored - value) / tolerance
    is_usable = np.isfinite(residual + log_jacobian + log_scales.sum(1))
    if not is_usable.any() or np.median(np.abs(residual[is_usable])) <= 1:
        return
    residual = (residual - log_jacobian / tolerance)[is_usable]
    # Regress on the log scales. With more of them than half the draws, that would fit anything.
    design = (log_scales / tolerance[:, None])[is_usable]
    weights, _, rank, _ = np.linalg.lstsq(design, residual)
    if 2 * rank <= len(residual) and np.median(np.abs(residual - design @ weights)) > 1:
        raise ModelMismatchError("its log density differs from the stored sample statistic 'lp'")


def _get_stored_epsilon(arrays: Arrays) -> float:
    return max(
        (float(np.finfo(x.dtype).eps) for x in arrays.values() if x.dtype.kind == "f"), default=0.0
    )


def _compute_offsets(
    program: Program, values: Values, arguments: DensityArguments
) -> tuple[Array, Array]:
    """The log Jacobian and the log scales, by which `lp` may differ from the joint log density."""
    discrete = {name: values[name] for name in program.discrete}
    position = program.unconstrain(values, arguments, discrete)
    trace = program.trace_unconstrained(position, arguments, discrete)
    return jnp.asarray(trace.log_jacobian, float), _get_log_scales(program, trace, position)


def _get_log_scales(program: Program, trace: Trace, position: Array) -> Array:
    """Every log scale by which version 0.2.0 could have reparameterized the model."""
    model, log_scales = trace.model, {}
    has_effects = any(x.size >= MIN_RESCALED_SIZE for x in program.parameter_shapes.values())
    for name, indices in program.get_slices().items():
        prior = trace.distributions[name]
        support, is_child = prior.support, not model.parents(name).isdisjoint(model.prior)
        if is_child and isinstance(prior, MultivariateNormal) and prior.precision is None:
            factor = special.cholesky(prior.cov) if prior.chol is None else prior.chol
            log_scales[f"scale of {name}"] = jnp.log(special.diagonal(factor))
        elif is_child and not prior.event_shape and "scale" in prior.parameters:
            log_scales[f"scale of {name}"] = jnp.log(prior.parameters["scale"])
        if has_effects and isinstance(support, supports.Interval) and support.lower is not None:
            log_scales[f"value of {name}"] = position[indices]
    return pack(log_scales)
