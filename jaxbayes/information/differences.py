"""Directional derivatives by forward mode, or by central differences where JAX has none.

A `custom_vjp` has no forward mode, and forward mode through its gradient may ignore its rule. So a
function that holds one, or a callback, is differenced. A solver's tolerance adds noise of unknown
size, so no fixed step is accurate. The step shrinks geometrically, Richardson extrapolation
cancels the h² term, and successive estimates give the error (Ridders 1982).
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbayes._jaxpr.flat import bind_inputs, trace_function
from jaxbayes._jaxpr.solvers import is_reverse_only
from jaxbayes.arrays import Numbers, get_epsilon

INITIAL_STEP = 1 / 32
"""Relative to max(|θ|, 1). Noise of relative size δ then gives an error of about 100 δ."""
STEP_RATIO = 4
MAX_STEP_COUNT = 16
"""The last step is 3e-11, which resolves a parameter whose scale is 1e-9."""
TOLERANCE_EXPONENT = 0.4
"""The relative tolerance is this power of epsilon: 5e-7 in float64. For a smooth function, the
estimate that is kept is STEP_RATIO⁴ = 256 times more accurate than that."""
RELIABLE_ERROR = 0.05
"""An estimate with a smaller relative error may be refined, but not contradicted, by later ones."""
CONSISTENT_ERRORS = 4
"""A later estimate contradicts an earlier one if it is more than this many errors away."""
PROBE_EXPONENT, MAX_PROBE_DISTANCE = 0.5, 0.1
"""Large steps can agree with each other and all skip a narrow peak. So two probes, with steps of
relative size epsilon to this power, come first. A probe can fall between a solver's jumps, so it
overrules only estimates that are too precise for such jumps, and then all later ones."""
EARLY_STEP_COUNT = 4
"""Later steps may be near the size of those jumps, where estimates can agree exactly by chance."""


class Linearization(NamedTuple):
    """A function's value, and its derivatives along the columns of a basis.

    Attributes:
        apply: A linear map. For column k of `directions`, it gives the derivative along column k of
            the basis.
    """

    value: Any
    apply: Callable[[Array], Any]
    directions: Numbers


def select_forward_function[F: Callable[[Array], Any]](function: F, theta: Array) -> F | None:
    """An equivalent of `function` that has forward mode, or `None` if it must be differenced."""
    try:
        flat = trace_function(lambda x: function(x), theta, keep_derivatives=True)
    except jax.errors.ConcretizationTypeError:  # Python control flow works only in forward mode.
        return function
    varying = flat.get_dependents(flat.inputs)
    calls = (op for op in flat.operations if not varying.isdisjoint(op.inputs))
    if not (solvers := set(filter(is_reverse_only, calls))):
        return function
    if not solvers.isdisjoint(flat.get_required_operations(jax.tree.leaves(flat.outputs))):
        return None
    return lambda x: flat.evaluate(flat.outputs, bind_inputs(flat.inputs, x))  # type: ignore[return-value]


def linearize(function: Callable[[Array], Any], theta: Array, basis: Numbers) -> Linearization:
    """The linear approximation of a function of a vector that returns a pytree."""
    if forward := select_forward_function(function, theta):
        return Linearization(*jax.linearize(forward, theta), basis)
    value, derivatives = compute_differences(function, theta, basis)

    def apply(weights: Array) -> Any:
        def combine(leaf: Array, stacked: Array) -> Any:
            if not jnp.issubdtype(leaf.dtype, jnp.inexact):
                return np.zeros(leaf.shape, jax.dtypes.float0)
            return jnp.tensordot(weights, stacked, 1).astype(leaf.dtype)

        return jax.tree.map(combine, value, derivatives)

    return Linearization(value, apply, jnp.eye(basis.shape[1]))


def compute_differences(
    function: Callable[[Array], Any], theta: Array, basis: Numbers
) -> tuple[Any, Any]:
    """The value of a function, and its derivative along each column of `basis` on a leading axis.

    The function is traced once, in a loop, so this compiles as fast as the function does. Each leaf
    of its result selects its own step. A derivative is NaN if no step gives finite values.
    """
    function = jax.jit(function)
    shapes, structure = jax.tree.flatten(function.eval_shape(theta))

    def differentiate(direction: Array, is_center: Array) -> tuple[list[Array], list[Array]]:
        length = jnp.max(abs(direction) / jnp.maximum(abs(theta), 1), initial=0)
        unit = 1 / jnp.where(length > 0, length, 1)

        def is_running(state: Any) -> Array:
            count, _, estimates = state
            is_done = jnp.array([estimate.is_done for estimate in estimates], bool).all()
            return (count < jnp.where(length > 0, MAX_STEP_COUNT, is_center)) & ~is_done

        def shrink_step(state: Any) -> Any:
            count, _, estimates = state
            size = jnp.where(count < 0, get_epsilon() ** PROBE_EXPONENT, INITIAL_STEP)
            step = unit * size / STEP_RATIO ** count.astype(theta.dtype)
            points = theta + jnp.outer(jnp.stack([step, -step]), direction).astype(theta.dtype)
            pairs = jax.tree.leaves(lax.map(function, points))
            is_early = count < EARLY_STEP_COUNT
            updated = [
                lax.cond(count < 0, x.update_probe, partial(x.update, is_early), pair, step)
                for x, pair in zip(estimates, pairs, strict=True)
            ]
            return count + 1, [pair[0] for pair in pairs], updated

        zeros = [jnp.zeros(x.shape, x.dtype) for x in shapes]
        initial = jnp.where(length > 0, -2, 0), zeros, [_Estimate.create(x.shape) for x in shapes]
        _, values, estimates = lax.while_loop(is_running, shrink_step, initial)
        return values, [jnp.where(length > 0, x.best, 0) for x in estimates]

    # The first direction is zero, so its one evaluation is the value at theta.
    directions = jnp.pad(jnp.asarray(basis).T, ((1, 0), (0, 0)))
    is_center = np.arange(len(directions)) == 0
    values, derivatives = lax.map(lambda row: differentiate(*row), (directions, is_center))
    value = jax.tree.unflatten(structure, [x[0] for x in values])
    return value, jax.tree.unflatten(structure, [x[1:] for x in derivatives])


class _Estimate(NamedTuple):
    """The state of the step selection for one array. Errors are in the maximum norm.

    Attributes:
        difference: The central difference at the last step.
        extrapolation: Its Richardson extrapolation with the one before.
        best: The selected extrapolation.
        error: The distance of `best` from the extrapolation before it.
        probe: The central difference at a tiny step.
        has_probe: Whether that is reliable.
        trusts_probe: Whether it has overruled an estimate.
    """

    difference: Array
    extrapolation: Array
    best: Array
    error: Array
    is_done: Array
    probe: Array
    has_probe: Array
    trusts_probe: Array

    @staticmethod
    def create(shape: tuple[int, ...]) -> "_Estimate":
        unknown, false = jnp.full(shape, np.nan, float), jnp.array(False)
        error = jnp.array(np.inf, float)
        return _Estimate(unknown, unknown, unknown, error, false, unknown, false, false)

    def update_probe(self, pair: Array, step: Array) -> "_Estimate":
        probe = _compute_difference(pair, step)
        has_probe = _compute_norm(probe - self.probe) < RELIABLE_ERROR**2 * _compute_norm(probe)
        return self._replace(probe=probe, has_probe=has_probe)

    def update(self, is_early: Array, pair: Array, step: Array) -> "_Estimate":
        (upper, lower), difference = pair.astype(float), _compute_difference(pair, step)
        extrapolation = difference + (difference - self.difference) / (STEP_RATIO**2 - 1)
        error = _compute_norm(extrapolation - self.extrapolation)
        distance = _compute_norm(extrapolation - self.probe)
        is_distant = self.has_probe & (distance > MAX_PROBE_DISTANCE * _compute_norm(self.probe))
        is_precise = is_early & (error < get_epsilon() ** TOLERANCE_EXPONENT * distance)
        trusts_probe = self.trusts_probe | (is_distant & is_precise)
        error = jnp.where(trusts_probe & is_distant, np.inf, error)
        # Small steps can fall between the jumps of a solver's output, and see a wrong slope with no
        # error. Large steps can span the whole range of a function, and see almost no slope.
        was_reliable = self.error < RELIABLE_ERROR * _compute_norm(self.best)
        is_reliable = error < RELIABLE_ERROR * _compute_norm(extrapolation)
        is_consistent = _compute_norm(extrapolation - self.best) <= CONSISTENT_ERRORS * self.error
        is_better = ~self.is_done & jnp.where(
            was_reliable, (error < self.error) & is_consistent, (error < self.error) | is_reliable
        )
        rounding = get_epsilon() * _compute_norm(jnp.where(upper == lower, 0, upper)) / step
        tolerance = get_epsilon() ** TOLERANCE_EXPONENT * _compute_norm(extrapolation)
        return _Estimate(
            difference,
            extrapolation,
            jnp.where(is_better, extrapolation, self.best),
            jnp.where(is_better, error, self.error),
            self.is_done | (jnp.isfinite(error) & (error <= tolerance + 10 * rounding)),
            self.probe,
            self.has_probe,
            trusts_probe,
        )


def _compute_difference(pair: Array, step: Array) -> Array:
    """An element that is infinite on both sides, such as an absent bound, is constant."""
    upper, lower = pair.astype(float)
    return jnp.where(upper == lower, 0, upper - lower) / (2 * step)


def _compute_norm(array: Array) -> Array:
    """The maximum norm, which is infinite if any element is NaN."""
    return jnp.max(jnp.where(jnp.isnan(array), np.inf, abs(array)), initial=0)
