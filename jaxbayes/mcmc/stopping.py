"""The stopping rule for `target_ess`."""

import math
from collections.abc import Mapping

import numpy as np

from jaxbayes.results.convergence import compute_excess_rhat, get_superchain_size, is_diagnosable
from jaxbayes.results.diagnostics import (
    compute_bulk_and_folded_scores,
    compute_ess,
    compute_tail_ess,
)

ESS_MARGIN = 1.1
"""A round aims this far above `target_ess`, since an ESS estimate has an error of about 10%."""
MIN_GROWTH, MIN_UNMIXED_GROWTH, MAX_GROWTH = 1.2, 1.5, 8
"""Bounds on the growth of the draws in a round. The ESS is unreliable while R-hat is high."""
MIN_DIAGNOSED_DRAWS = 4
"""Split chains need two draws in each half."""


def select_next_round(
    variables: Mapping[str, np.ndarray], target_ess: float | None, max_draw_count: int
) -> tuple[int, list[str]]:
    """Return how many more draws each chain needs, and a message if the cap prevents them."""
    if target_ess is None:
        return 0, []
    draw_count = next(iter(variables.values())).shape[1]
    min_ess, name, is_mixed = _diagnose(variables)
    if min_ess >= target_ess and is_mixed:
        return 0, []
    if draw_count >= max_draw_count:
        return 0, [
            f"The cap of {max_draw_count:,} draws for each chain was reached before "
            f"target_ess={target_ess:g} and a good R-hat: the minimum ESS is {min_ess:.0f}, for "
            f"{name}. Raise max_draws= or thin=."
        ]
    min_growth = MIN_GROWTH if is_mixed else MIN_UNMIXED_GROWTH
    growth = np.clip(ESS_MARGIN * target_ess / max(min_ess, 1), min_growth, MAX_GROWTH)
    return min(math.ceil(draw_count * growth), max_draw_count) - draw_count, []


def _diagnose(variables: Mapping[str, np.ndarray]) -> tuple[float, str, bool]:
    """Return the minimum ESS of any element, its variable, and whether every R-hat is good."""
    minimum, is_mixed = (math.inf, ""), True
    for name, array in variables.items():
        chain_count, draw_count = array.shape[:2]
        if draw_count < MIN_DIAGNOSED_DRAWS:
            return 0, name, False
        superchain_size = get_superchain_size(chain_count)
        for x in np.moveaxis(array.reshape(chain_count, draw_count, -1), 2, 0):
            if is_diagnosable(x := np.ascontiguousarray(x)):
                scores = compute_bulk_and_folded_scores(x)
                minimum = min(minimum, (compute_ess(scores[0]), name), (compute_tail_ess(x), name))
                is_mixed = is_mixed and not compute_excess_rhat(scores, superchain_size, True)
    return *minimum, is_mixed
