"""Spurious maxima of a mixture likelihood, where a component fits a few close observations.

They lie beside the singularities at which a component fits a single observation (Day 1969).
"""

import math
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes._jaxpr.compilation import jit_for_single_use
from jaxbayes.arrays import get_real_dtype
from jaxbayes.distributions import Mixture
from jaxbayes.model import DensityArguments, Program, Trace, Values
from jaxbayes.model.failures import call_compiled
from jaxbayes.optimize.objective import Objective

MIN_COMPONENT_COUNT = 8
"""For each dimension of an observation. A component with fewer expected members may be spurious."""


def compute_spurious_penalty(objective: Objective, position: np.ndarray) -> float:
    """Return what a maximum must gain over one that is not spurious, to rank above it.

    The closest pair among n values is about 1/n² apart, so a component on it gains about 2 log n.
    A real cluster of a few outliers gains far more.
    """
    target = objective.target
    if objective.kind != "likelihood" or not target.inspect_trace(_has_mixtures):
        return 0.0
    program, arguments = target.program, target.arguments
    build = partial(jit_for_single_use, partial(_compute_penalty, program))
    compiled = program.get_or_build(_compute_penalty, build)
    inputs = position.astype(get_real_dtype()), arguments, dict(objective.fixed)
    return float(call_compiled(program, arguments, compiled, *inputs))


def _find_mixtures(trace: Trace) -> list[tuple[str, Mixture]]:
    return [
        (name, part)
        for name in trace.model.likelihood
        for part in trace.distributions[name].iterate_components()
        if isinstance(part, Mixture) and not part.support.is_discrete
    ]


def _has_mixtures(trace: Trace) -> bool:
    return bool(_find_mixtures(trace))


def _compute_penalty(
    program: Program, position: Array, arguments: DensityArguments, fixed: Values
) -> Array:
    trace, penalty = program.trace_unconstrained(position, arguments, fixed), jnp.zeros(())
    for name, mixture in _find_mixtures(trace):
        event_size = math.prod(mixture.event_shape)
        count = jnp.size(trace.values[name]) / event_size
        weights = jnp.reshape(mixture.weights, (-1, mixture.weights.shape[-1])).mean(0)
        penalty += 2 * math.log(count) * (count * weights < MIN_COMPONENT_COUNT * event_size).sum()
    return penalty
