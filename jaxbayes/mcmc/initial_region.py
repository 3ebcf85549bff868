"""The region from which chains are initialized: from the priors, from `init=`, or from a fit."""

import functools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes import supports
from jaxbayes._jaxpr.compilation import jit_for_device
from jaxbayes.arrays import Numbers
from jaxbayes.distributions import Distribution
from jaxbayes.errors import Error, InputError
from jaxbayes.mcmc.method import is_per_chain_init
from jaxbayes.model import DensityArguments, LogDensity, Program
from jaxbayes.model.analysis import ModelAnalysis
from jaxbayes.model.density import get_named_leaves
from jaxbayes.model.trace import Values
from jaxbayes.model.unconstrain import set_constrained_values
from jaxbayes.optimize.candidates import approximate_prior_box
from jaxbayes.optimize.modes import Mode
from jaxbayes.random import wrap_key_data
from jaxbayes.results.fit import Fit

if TYPE_CHECKING:
    from jaxbayes.likelihood.fit import ModelFit
    from jaxbayes.model.batch import Batch

type InitialValues = tuple[np.ndarray, dict[str, np.ndarray]]
"""Unconstrained positions, and the values of the discrete parameters."""

FIXED_PARAMETER_SCALE = 0.1
"""The unconstrained scale around an estimate that has no standard error."""
MAX_STRATIFIED_COUNT = 16
"""An integer with this many values or fewer starts at different ones in different chains, however
improbable they are, so that R-hat detects one that is stuck."""
GOLDEN_RATIO = (1 + 5**0.5) / 2
"""Its multiples spread the elements of one variable evenly over their values."""


class InitialRegion(NamedTuple):
    """A box around `center`.

    Attributes:
        scale: The vector or matrix that multiplies an offset from `center`.
        fixed: Constrained values for each chain, which replace those of the box.
        modes: If there are any, the chains start around them instead.
    """

    center: np.ndarray
    scale: np.ndarray
    fixed: Values
    modes: tuple[Mode, ...] = ()

    def scale_offsets(self, offsets: np.ndarray) -> np.ndarray:
        return offsets * self.scale if self.scale.ndim == 1 else offsets @ self.scale.T


def get_initial_region(target: LogDensity, init: Any, chain_count: int) -> InitialRegion:
    """Return the region for `init`: `None`, a dict of values, a dict for each chain, or a `Fit`."""
    if isinstance(init, Fit):
        from jaxbayes.likelihood.fit import ModelFit

        if isinstance(init, ModelFit):
            return _build_fit_region(target, init, chain_count)
        init = init.get_initial_values(target)
    (center, scale), density = approximate_prior_box(target), target.bare_density
    if density and density.supports:
        center = _unconstrain_values(
            target, target.validate_values(density.init, "init"), chain_count
        )
    elif density:
        center = np.concatenate([center[:0], *map(np.ravel, density.start.values())])
    if init is None:
        return InitialRegion(center, scale, {})
    names = target.program.variables.keys()
    if not is_per_chain_init(init) or (density and get_named_leaves(init).keys() <= names):
        values = target.validate_values(init, "init", complete=False)
        return InitialRegion(center, scale, _broadcast_values(values, chain_count))
    if len(init) != chain_count:
        raise InputError(f"init has {len(init)} dicts, but there are {chain_count} chains.")
    rows = [target.validate_values(values, "init", complete=False) for values in init]
    if any(row.keys() != rows[0].keys() for row in rows):
        raise InputError("The dicts of init must all name the same parameters.")
    fixed = {name: np.stack([row[name] for row in rows]) for name in rows[0]}
    return InitialRegion(center, scale, fixed)


def complete_initial_values(
    target: "LogDensity | Batch",
    positions: np.ndarray,
    fixed: Values,
    key_data: np.ndarray,
    shift: int = 0,
    strata: np.ndarray | None = None,
) -> InitialValues:
    """Put `fixed` into each chain's position, and draw discrete parameters from their priors.

    A support may depend on the data, so the result for a batch has a leading axis of data sets.
    `shift` is added to each draw. With `strata`, a fraction of the range for each chain, integers
    that have few values are spread over them instead.
    """
    strata = np.full(len(positions), np.nan) if strata is None else strata
    inputs = positions, fixed, key_data, strata, shift
    if not isinstance(target, LogDensity):
        return jax.tree.map(np.array, target.map_data_sets(_complete_chains, inputs))
    function = functools.partial(_complete_chains, target.analysis)
    compiled = target.program.get_or_build(_complete_chains, lambda: jit_for_device(function))
    return jax.tree.map(np.array, compiled(target.arguments, inputs))


def _complete_chains(analysis: ModelAnalysis, arguments: DensityArguments, inputs: Any) -> Any:
    function: Any = functools.partial(_complete_chain, analysis.program)
    return jax.vmap(function, (0, 0, 0, 0, None, None))(*inputs, arguments)


def _build_fit_region(target: LogDensity, fit: "ModelFit", chain_count: int) -> InitialRegion:
    """Return the box of ±2 standard errors around an estimate, with the fit's correlations.

    The fit may be of another model. Parameters that it lacks, or estimates on a boundary, get the
    default box.
    """
    program, maximum = target.program, fit.maximum
    fit_slices = fit.target.program.get_slices(fit.objective.fixed)
    values = target.validate_values(fit.get_initial_values(target), "init", complete=False)
    (center, scale), estimate = (
        approximate_prior_box(target),
        _unconstrain_values(target, values, chain_count),
    )
    root, is_estimated = np.zeros((len(center), maximum.root.shape[1])), np.zeros(len(center), bool)
    drift = (
        np.zeros(len(maximum.root))
        if maximum.boundary_direction is None
        else maximum.boundary_direction
    )
    for name, part in program.get_slices().items():
        is_estimated[part] = (name in values) & np.isfinite(estimate[part])
        if name in fit_slices and len(drift[fit_slices[name]]) == len(center[part]):
            is_estimated[part] &= drift[fit_slices[name]] == 0
            root[part] = np.nan_to_num(maximum.root[fit_slices[name]]) * is_estimated[part, None]
    center[is_estimated], scale[is_estimated] = estimate[is_estimated], FIXED_PARAMETER_SCALE
    # A square root of root rootᵀ + diag(scale²), where each coordinate has one of the two terms.
    factor = np.hstack([root, np.diag(np.where(root.any(1), 0.0, scale))])
    discrete = {name: x for name, x in values.items() if program.variables[name].is_discrete}
    fixed = _broadcast_values(discrete, chain_count)
    return InitialRegion(center, np.linalg.qr(factor.T, mode="r").T, fixed)


def _broadcast_values(values: Values, chain_count: int) -> dict[str, np.ndarray]:
    return {name: np.broadcast_to(x, (chain_count, *x.shape)) for name, x in values.items()}


def _unconstrain_values(target: LogDensity, values: Values, chain_count: int) -> np.ndarray:
    """Return the position of `values`, with zero for the parameters that they omit.

    It is computed for `chain_count` copies, so that it shares its compilation with initialization.
    """
    origin = np.zeros((chain_count, target.program.get_dimension()))
    fixed, key_data = _broadcast_values(values, chain_count), np.zeros((chain_count, 2), np.uint32)
    return complete_initial_values(target, origin, fixed, key_data)[0][0]


def _complete_chain(
    program: Program,
    position: Array,
    fixed: Values,
    key_data: Array,
    stratum: Array,
    shift: Array,
    arguments: DensityArguments,
) -> tuple[Array, Values]:
    indices = {name: index for index, name in enumerate(program.discrete)}

    def get_discrete_value(name: str, prior: Distribution) -> Array:
        key, support = jax.random.fold_in(wrap_key_data(key_data), indices[name]), prior.support
        shape = program.variables[name].shape
        value = fixed[name] if name in fixed else _sample_prior(prior, key)
        if name not in fixed and isinstance(support, supports.IntegerInterval):
            value = jnp.clip(value + shift, support.low, support.high)
            count, elements = support.high - support.low + 1, np.arange(math.prod(shape))
            fractions = (stratum + GOLDEN_RATIO * elements.reshape(shape)) % 1
            is_stratified = (count <= MAX_STRATIFIED_COUNT) & ~jnp.isnan(stratum)
            value = jnp.where(is_stratified, support.low + jnp.floor(fractions * count), value)
        return jnp.broadcast_to(jnp.asarray(value, int), shape)

    position, trace = set_constrained_values(
        program, position, arguments, fixed, indices, get_discrete_value
    )
    return position, {name: trace.values[name] for name in indices}


def _sample_prior(prior: Distribution, key: Array) -> Numbers:
    try:
        return prior.sample(key)
    except Error:  # The prior is flat, or a Custom without `sample`.
        return prior.support.interior_point(prior.event_shape)
