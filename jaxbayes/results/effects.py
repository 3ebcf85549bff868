"""From draws of a marginal density to draws of its joint model."""

import math
from collections.abc import Collection
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxbayes.marginal import MarginalDensity
from jaxbayes.marginal.draws import sample_joint_values
from jaxbayes.memory import count_bytes, require_memory
from jaxbayes.model import DensityArguments, Program
from jaxbayes.random import generate_key_data, wrap_key_data
from jaxbayes.results.draws import Draws
from jaxbayes.results.pointwise import map_over_draws
from jaxbayes.results.reference import Arrays

RANDOM_STREAM = 0x656666


def require_effect_memory(target: MarginalDensity, names: Collection[str], draw_count: int) -> None:
    recorded = target.joint.program.recorded
    require_memory(
        2 * draw_count * count_bytes([recorded[name] for name in names]),
        f"{draw_count:,} draws of the marginalized parameters",
        "Request fewer draws, or leave those parameters out with keep= in jb.sample.",
    )


def sample_effects(
    target: MarginalDensity, parameters: Arrays, seed: int, names: Collection[str]
) -> dict[str, np.ndarray]:
    """Variables of the joint model, with one conditional draw of the effects for each draw."""
    shape = next(iter(parameters.values())).shape[:2]
    require_effect_memory(target, names, math.prod(shape))
    names, keys = tuple(names), generate_key_data(seed, RANDOM_STREAM, shape=shape)
    compiled = target.program.get_batched(
        (sample_effects, names), partial(_sample_variables, target.program, names)
    )
    return map_over_draws(compiled, (dict(parameters), keys), target.arguments)


def restore_effects(draws: Draws, seed: int, names: Collection[str] | None = None) -> Draws:
    """Draws of the joint model, in place of draws of every parameter of a marginal density."""
    target = draws.target
    assert isinstance(target, MarginalDensity)
    joint = target.joint
    names = [name for name in joint.program.recorded if names is None or name in names]
    variables = dict(draws.variables)
    if absent := [name for name in names if name not in variables]:
        variables |= sample_effects(target, draws.parameters(), seed, absent)
    attrs = draws.attrs | {"marginalization": target.method}
    return Draws.from_target(joint, {name: variables[name] for name in names}, draws.stats, attrs)


def _sample_variables(
    program: Program, names: tuple[str, ...], draw: Any, arguments: DensityArguments
) -> dict[str, jax.Array]:
    values = sample_joint_values(program, draw[0], wrap_key_data(draw[1]), arguments)
    return {name: values[name] for name in names}
