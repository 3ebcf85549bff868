"""The effects in a Laplace approximation of a marginal density."""

from collections.abc import Collection
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxbayes._jaxpr.compilation import jit_function
from jaxbayes.likelihood.delta import compute_constrained_values
from jaxbayes.likelihood.marginal_objective import MarginalObjective
from jaxbayes.marginal import MarginalDensity
from jaxbayes.marginal.detection import find_centered_effects, find_noncentered_effects
from jaxbayes.marginal.draws import sample_joint_values
from jaxbayes.marginal.effects import RandomEffects
from jaxbayes.model import DensityArguments, LogDensity, Program, Values
from jaxbayes.model.imputation import get_missing_name
from jaxbayes.optimize import OptimizationResult
from jaxbayes.random import generate_key_data, wrap_key_data

BATCH_COUNT, BATCH_SIZE = 40, 25
"""The conditional sd of a derived value comes from 1,000 draws, so its error is 2%."""

type Arrays = dict[str, np.ndarray]


def find_effects(target: LogDensity) -> list[str]:
    """The continuous effects of a hierarchy, if other parameters remain without them."""
    if target.bare_density or target.joint is not target or target.program.discrete:
        return []
    shapes, imputed = (
        target.program.parameter_shapes,
        map(get_missing_name, target.model.likelihood),
    )
    candidates = {*find_centered_effects(target), *find_noncentered_effects(target)}
    arrays = {name for name, x in shapes.items() if x.size > 1}.union(imputed)
    names = [name for name in shapes if name in candidates & arrays]
    return names if len(names) < len(shapes) else []


def evaluate_joint_mode(
    objective: MarginalObjective, position: np.ndarray
) -> tuple[Arrays, RandomEffects]:
    """Every recorded value of the joint model, with the effects at their conditional mode."""
    target, joint = objective.target, objective.target.joint
    values = compute_constrained_values(objective, position)[0]
    effects = RandomEffects(target, values, objective.find_solution(position))
    values |= dict(effects)
    if values.keys() != joint.program.recorded.keys():
        compiled = joint.program.get_or_build(
            _compute_recorded, lambda: jit_function(partial(_compute_recorded, joint.program))
        )
        values = compiled({name: values[name] for name in joint.program.variables}, joint.arguments)
    return {name: np.asarray(values[name]) for name in joint.program.recorded}, effects


def compute_effect_sd(objective: MarginalObjective, maximum: OptimizationResult) -> Arrays:
    """The sd of what depends on the effects, by the law of total variance (Kass and Steffey 1989).

    The variance of the conditional mode comes from differences of one sd in the other parameters.
    """
    target, position = objective.target, maximum.position
    values, effects = evaluate_joint_mode(objective, position)
    variances = {name: sd**2 for name, sd in effects.sd.items()}
    if derived := tuple(
        k for k in values if k not in variances and k not in target.program.recorded
    ):
        variances |= _estimate_conditional_variances(target, values, derived)
    for column in maximum.root.T:
        upper, lower = (evaluate_joint_mode(objective, position + x)[0] for x in (column, -column))
        for name in variances:
            variances[name] += np.subtract(upper[name], lower[name], dtype=float) ** 2 / 4
    return {name: np.sqrt(x) for name, x in variances.items()}


def _estimate_conditional_variances(
    target: MarginalDensity, mode: Arrays, names: tuple[str, ...]
) -> Arrays:
    program = target.program
    compiled = program.get_or_build(
        (_sample_batch, names), lambda: jit_function(partial(_sample_batch, program, names))
    )
    values, arguments = {k: mode[k] for k in program.variables}, jax.device_put(target.arguments)
    moments = {name: np.zeros((2, *mode[name].shape)) for name in names}
    for keys in generate_key_data(0, shape=(BATCH_COUNT, BATCH_SIZE)):
        for name, draws in compiled(values, arguments, keys).items():
            deviations = np.subtract(draws, mode[name], dtype=float)
            moments[name] += np.mean([deviations, deviations**2], 1) / BATCH_COUNT
    return {name: np.maximum(x[1] - x[0] ** 2, 0) for name, x in moments.items()}


def _sample_batch(
    program: Program, names: Collection[str], values: Values, arguments: DensityArguments, keys: Any
) -> dict[str, jax.Array]:
    draws = jax.vmap(lambda x: sample_joint_values(program, values, wrap_key_data(x), arguments))(
        keys
    )
    return {name: draws[name] for name in names}


def _compute_recorded(program: Program, values: Values, arguments: DensityArguments) -> Values:
    return program.trace_constrained(values, arguments).recorded
