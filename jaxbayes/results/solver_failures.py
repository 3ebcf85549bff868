"""A check that the proposals rejected for a solver's failure have not truncated a posterior."""

from collections.abc import Mapping

import numpy as np
from jax import Array

from jaxbayes.model import DensityArguments, LogDensity, Values
from jaxbayes.model.entries import EntryError
from jaxbayes.model.values import describe_invalid_parameter
from jaxbayes.results.pointwise import map_over_draws

POINT_COUNT = 256
INFLATION, MAX_FAILURE_RATE = 1.5, 0.05
"""Points are moved this much farther from their mean. For a normal posterior, more of them fail
only if the solver fails within 2.5 standard deviations, where it removes 0.6% of the mass."""


def has_rejectable_failures(target: LogDensity) -> bool:
    replay = target.program.entries.replay
    return replay is not None and replay.has_checks


def check_draws_for_truncation(target: LogDensity, draws: Mapping[str, np.ndarray]) -> None:
    """`check_truncation` for arrays of shape `(chain, draw, ...)` that include every parameter."""
    program = target.program
    if not has_rejectable_failures(target) or not all(name in draws for name in program.variables):
        return
    rows = {k: draws[k].reshape(-1, *x.shape) for k, x in program.variables.items()}
    rows = {k: x[np.linspace(0, len(x) - 1, POINT_COUNT, dtype=int)] for k, x in rows.items()}
    unconstrain = program.get_batched("positions", program.unconstrain)
    positions = map_over_draws(unconstrain, {k: x[None] for k, x in rows.items()}, target.arguments)
    check_truncation(target, positions[0], {name: rows[name] for name in program.discrete})


def check_truncation(target: LogDensity, positions: np.ndarray, discrete: Values) -> None:
    """Raise an `EntryError` if a solver fails just beyond a sample from the posterior."""
    program, mean = target.program, positions.mean(0)
    positions = mean + INFLATION * (positions - mean)

    def evaluate(point: tuple[Array, Values], arguments: DensityArguments) -> Array:
        return program.compute_log_density(point[0], arguments, point[1])

    points = positions[None], {name: x[None] for name, x in discrete.items()}
    compiled = program.get_batched(check_truncation, evaluate)
    is_failed = ~np.isfinite(map_over_draws(compiled, points, target.arguments)[0])
    if is_failed.mean() > MAX_FAILURE_RATE:
        index = is_failed.argmax()
        fixed = {name: x[index] for name, x in discrete.items()}
        try:
            describe_invalid_parameter(program, target.arguments, positions[index], fixed)
        except EntryError as error:
            raise EntryError(
                f"The posterior is truncated, because it extends to parameter values where a "
                f"solver fails. {error}"
            ) from error
