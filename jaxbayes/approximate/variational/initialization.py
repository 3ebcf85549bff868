"""The normal distribution from which the optimization starts."""

import itertools
from collections.abc import Mapping
from functools import partial

import numpy as np
from jax import Array

from jaxbayes._jaxpr.compilation import jit_function
from jaxbayes.approximate.variational.families import FactorNormal
from jaxbayes.approximate.variational.objective import BatchedDensity, SampleAverage
from jaxbayes.errors import InputError
from jaxbayes.model import DensityArguments, Program, Values
from jaxbayes.model.initialization_errors import describe_nonfinite_term
from jaxbayes.model.unconstrain import set_constrained_values
from jaxbayes.optimize.candidates import approximate_prior_box
from jaxbayes.optimize.modes import ModeSearch

INITIAL_SCALES = (0.1, 1e-4, 1e-8)
"""Relative to the scale of the priors or the mode. The later ones avoid overflow."""
START_OFFSETS = (0, 1, -1, 3, -3, 10, -10, 100, -100)
"""From the center of the priors, in their scales, for a density that is not finite there."""


def find_start(
    density: BatchedDensity,
    rng: np.random.Generator,
    values: Mapping[str, np.ndarray],
    search: ModeSearch | None,
) -> FactorNormal:
    """A normal at whose draws the log density is finite.

    It is at the heaviest mode if there is a choice of basin, and otherwise at `values` and the
    center of the priors: the mode of a hierarchy is far from its typical set.
    """
    target = density.target
    center, scale = approximate_prior_box(target)
    is_given = np.zeros(target.dimension, bool)
    if values:
        compiled = target.program.get_or_build(
            _set_values, lambda: jit_function(partial(_set_values, target.program))
        )
        center = np.asarray(compiled(center, target.arguments, dict(values)), float)
        for name, part in target.program.get_slices().items():
            is_given[part] = name in values
    if search and search.modes and not (len(search.modes) == 1 and search.modes[0].is_box_basin):
        mode = search.get_distinct_modes(0)[0][0]
        center = mode.position.astype(float)
        scale = np.linalg.norm(mode.root.reshape(len(center), -1), axis=1)
    noise = FactorNormal.from_scale(center, scale).draw_noise(rng, density.block_size)
    for offset, ratio in itertools.product(START_OFFSETS, INITIAL_SCALES):
        jitter = offset * scale * rng.uniform(0.5, 1.5, len(center)) * ~is_given
        start = FactorNormal.from_scale(center + jitter, ratio * scale)
        if SampleAverage(density, noise).evaluate(start)[0] > -np.inf:
            return start
    raise InputError(
        f"No starting point was found at which the log density and its gradient are finite: "
        f"{describe_nonfinite_term(target, [(center, {})])}. Check the model, or give values with "
        f"init=."
    )


def _set_values(
    program: Program, position: Array, arguments: DensityArguments, values: Values
) -> Array:
    return set_constrained_values(program, position, arguments, values, (), lambda *_: None)[0]
