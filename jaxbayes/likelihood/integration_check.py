"""The accuracy of a marginal density's integral over some draws of its parameters."""

import jax
import numpy as np

from jaxbayes.likelihood.marginal_objective import MarginalObjective
from jaxbayes.marginal import MarginalDensity
from jaxbayes.model import LogDensity
from jaxbayes.results.pointwise import map_over_draws
from jaxbayes.results.reference import Arrays


def describe_integration_error(target: LogDensity, parameters: Arrays) -> str:
    """The warning for the error of the integral at the mean position, or `""` if it is small."""
    assert isinstance(target, MarginalDensity)
    if (
        target.is_exact
        or not target.dimension
        or np.prod(next(iter(parameters.values())).shape[:2]) < 2
    ):
        return ""
    program = target.program
    compiled = program.get_batched(describe_integration_error, program.unconstrain)
    positions = map_over_draws(compiled, parameters, target.arguments).reshape(-1, target.dimension)
    if not np.isfinite(positions).all():
        return ""
    mean = positions.mean(0)
    root = np.linalg.qr((positions - mean) / np.sqrt(len(positions)), "r").T
    discrete = jax.tree.map(lambda x: x[0, -1], {k: parameters[k] for k in program.discrete})
    objective = MarginalObjective(target, "unconstrained", discrete)
    return objective.estimate_error(mean, root).describe(target)
