"""Selecting the transitions for each draw. Costs are in the units of `_jaxpr.cost`."""

import numpy as np

from jaxbayes.adaptation.mass_matrix import MassMatrixState
from jaxbayes.adaptation.statistics import compute_max_autocorrelation
from jaxbayes.arrays import Numbers, get_namespace
from jaxbayes.mcmc.hamiltonian.density import HamiltonianDensity, estimate_step_cost

MAX_THINNING, MAX_COSTLY_THINNING, MAX_DRAW_COST = 8, 2, 3e6
"""A draw takes up to 8 transitions within this cost, about 0.1 ms, and otherwise 2 at most."""
MIN_AUTOCORRELATION, MAX_AUTOCORRELATION = 0.15, 0.98
"""A short window cannot detect the small autocorrelation that the best trajectories leave."""
TRANSITION_OVERHEAD, TRANSITION_COST_PER_DIMENSION = 3000, 100
"""The cost of a momentum and an accept step."""
DRAW_OVERHEAD, DRAW_COST_PER_DIMENSION = 180_000, 500
"""A draw's share of the host's work in a default run: dispatch, adaptation, storage and checks."""
WARMUP_COST_PER_DRAW = 2 / 1000
"""A warm-up transition costs about two of sampling, and is shared among 1,000 draws."""
MIN_RELATIVE_EFFICIENCY = 0.98
"""The smallest thinning within this share of the best efficiency is selected."""


def select_thinning(
    density: HamiltonianDensity,
    mass_matrix: MassMatrixState,
    positions: Numbers,
    step_counts: Numbers,
    warmup_count: Numbers,
) -> Numbers:
    """Return the thinning that maximizes the effective draws for the cost of a whole run.

    Warm-up, dispatch and storage cost the same however well the chains mix. Where they outweigh a
    transition, further transitions for each draw are nearly free.
    """
    xp, costs = get_namespace(positions), density.parameterization
    deviations = positions - positions.mean(axis=(0, 1))
    rho = xp.maximum(*map(compute_max_autocorrelation, (deviations, abs(deviations))))
    rho = xp.minimum(xp.maximum(rho, MIN_AUTOCORRELATION), MAX_AUTOCORRELATION)
    transition_cost = step_counts.mean() * estimate_step_cost(costs, len(mass_matrix.stretch))
    transition_cost += costs.cost + TRANSITION_COST_PER_DIMENSION * costs.dimension
    transition_cost += TRANSITION_OVERHEAD
    fixed_cost = DRAW_OVERHEAD + DRAW_COST_PER_DIMENSION * costs.dimension
    fixed_cost += WARMUP_COST_PER_DRAW * warmup_count * transition_cost
    thinning = np.arange(1, MAX_THINNING + 1)
    is_allowed = (thinning <= MAX_COSTLY_THINNING) | (thinning * transition_cost <= MAX_DRAW_COST)
    relative_ess = (1 - rho**thinning) / (1 + rho**thinning)
    efficiency = is_allowed * relative_ess / (fixed_cost + thinning * transition_cost)
    return 1 + (efficiency >= MIN_RELATIVE_EFFICIENCY * efficiency.max()).argmax()
