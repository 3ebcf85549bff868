"""Draws from the prior predictive distribution."""

from collections.abc import Mapping
from typing import Any

from jaxbayes.data.containers import get_row_count
from jaxbayes.errors import Error, validate_integer
from jaxbayes.model import ModelLike, build_log_density
from jaxbayes.results.draws import Draws
from jaxbayes.results.simulation import simulate_draws


def prior_predictive(
    model: ModelLike,
    data: Any = None,
    *,
    seed: int,
    draws: int = 1000,
    coords: Mapping[str, Any] | None = None,
) -> Draws:
    """Draw the parameters from their priors, and observations given each draw.

    Args:
        model: A `Model` whose priors are proper, or its `LogDensity`.
        data: The data. Observations give only their shapes, and may be omitted.
        seed: The random seed.
        draws: The number of draws. They form one chain.
        coords: Labels for dims.

    Returns:
        The parameters, derived values and observations. `to_arviz()` puts them in the groups
        `prior` and `prior_predictive`.
    """
    target = build_log_density(model, data, coords, needs_observations=False).joint
    if target.bare_density:
        raise Error("A Density has no prior to draw from. Write it as a jb.Model.")
    shape, row_count = (1, validate_integer("draws", draws)), get_row_count(data)
    variables = simulate_draws(target, {}, shape, seed, row_count)
    return Draws.from_target(target, variables, attrs={"seed": int(seed)}, group="prior")
