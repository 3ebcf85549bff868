"""The partially centered density of a Hamiltonian method, and the updates that evaluate it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array

from jaxbayes.adaptation import tails
from jaxbayes.adaptation.centering import CenteringAdapter, CenteringState
from jaxbayes.adaptation.control_flow import cond, select, set_columns
from jaxbayes.adaptation.mass_matrix import (
    MassMatrixAdapter,
    MassMatrixState,
    count_curvature_probes,
)
from jaxbayes.adaptation.sites import estimate_sites
from jaxbayes.arrays import Numbers, as_real, get_namespace
from jaxbayes.errors import InputError
from jaxbayes.kernels.integrators import GradientState
from jaxbayes.mcmc.density import ChainDensity, put_arguments
from jaxbayes.mcmc.row_mapping import map_rows
from jaxbayes.model import LogDensity
from jaxbayes.model.centering import LocationScale
from jaxbayes.model.reparameterized_density import ReparameterizedDensity
from jaxbayes.model.whitening import SeriesFrame

METRICS = ("diagonal", "low-rank", "dense")
ALWAYS_DENSE_DIMENSION = 48
"""Up to here, a dense product costs about as much as a low-rank one and its overhead."""
MAX_DENSE_DIMENSION = 2000
"""An update takes three eigendecompositions, each of seconds at this size."""
GRADIENT_TO_MATRIX_COST = 16
"""A step multiplies by the matrix twice. It is dense if that adds at most an eighth to the step."""
LOW_RANK = 8
"""A hierarchy has a stiff or a slow direction for each hyperparameter, and few hyperparameters."""
STEP_OVERHEAD, STEP_COST_PER_DIMENSION, STEP_COST_PER_RANK = 1000, 20, 4
"""The integrator's cost for a step, in the units of `_jaxpr.cost`."""
MAX_CHEAP_STEP_COST = 8000
"""About 0.2 µs."""

type HamiltonianDensity = ChainDensity[ReparameterizedDensity]


def build_hamiltonian_density(
    target: LogDensity, metric: str | None, has_init: bool, rescales: bool = True
) -> tuple[HamiltonianDensity, int]:
    """Return the density and the rank of its mass matrix.

    Args:
        target: The posterior.
        metric: One of `METRICS`, or `None` to select by cost.
        has_init: Whether the user gave initial values, which are in the model's own coordinates.
        rescales: Whether effects that are written non-centered may be centered.
    """
    parameterization, arguments = ReparameterizedDensity.from_target(target, rescales)
    centering = arguments.centering
    if not has_init:
        centering = CenteringAdapter().init_state(len(centering)).centering
    arguments = put_arguments(target, parameterization, arguments._replace(centering=None))
    rank = _select_rank(metric, parameterization)
    is_cheap = estimate_step_cost(parameterization, rank) < MAX_CHEAP_STEP_COST
    return set_centering(ChainDensity(parameterization, arguments, is_cheap), centering), rank


def estimate_step_cost(parameterization: ReparameterizedDensity, rank: int) -> float:
    """Return the cost of one integrator step, in the units of `_jaxpr.cost`."""
    per_dimension = STEP_COST_PER_DIMENSION + STEP_COST_PER_RANK * rank
    return parameterization.cost + per_dimension * parameterization.dimension + STEP_OVERHEAD


def describe_sampler(kernel: str, mass_matrix: MassMatrixState, transitions_per_draw: int) -> str:
    """Return the text of `draws.attrs["method"]`."""
    rank, dimension = mass_matrix.directions.shape[-2:]
    metric = {0: "diagonal", dimension: "dense"}.get(rank, "low-rank")
    thinning = f", {transitions_per_draw} transitions a draw" if transitions_per_draw > 1 else ""
    return f"{kernel}, {metric} metric{thinning}"


def set_centering(density: HamiltonianDensity, centering: Numbers) -> HamiltonianDensity:
    return density.replace(arguments=density.arguments._replace(centering=as_real(centering)))


def evaluate_positions(density: HamiltonianDensity, positions: Numbers) -> GradientState:
    """Return the log density and its gradient at each row of `positions`."""
    return map_rows(density, _build_evaluator, positions)[0]


def is_finite(states: GradientState) -> Numbers:
    """Return whether each row of `states` has a finite log density and gradient."""
    xp = get_namespace(states)
    return xp.isfinite(states.log_density) & xp.isfinite(states.gradient).all(axis=-1)


def update_centering(
    density: HamiltonianDensity, draws: GradientState
) -> tuple[HamiltonianDensity, GradientState, Numbers]:
    """Fit the centering and the sites to `draws` of shape (chain, draw), and convert the draws.

    Returns:
        The density in the new coordinates, the converted draws, and the number of gradients
        evaluated. The old coordinates are kept if the new ones make any draw non-finite.
    """
    indices, size = density.parameterization.centered_indices, density.parameterization.series_size
    if not len(indices):
        return density, draws, 0
    *shape, dimension = draws.position.shape
    x, g = (array.reshape(-1, dimension) for array in (draws.position, draws.gradient))
    _, frame, series = map_rows(density, _build_evaluator, x)
    xp, adapter = get_namespace(x), CenteringAdapter()
    previous = density.arguments.centering, density.arguments.sites
    states, effects, old = indices[:size], indices[size:], CenteringState(previous[0][size:])
    new = adapter.update_state(old, x[:, effects], g[:, effects], *frame)
    sites = estimate_sites(series.values, series.site_gradients) if series else None

    def set_coordinates(centering: Numbers, sites: Numbers) -> HamiltonianDensity:
        return set_centering(
            density.replace(arguments=density.arguments._replace(sites=sites)), centering
        )

    def convert_draws() -> tuple[tuple[Numbers, Numbers], GradientState, Numbers]:
        positions = set_columns(
            x, effects, adapter.remap_positions(old, new, x[:, effects], *frame)
        )
        centered, whitened = (xp.concatenate([np.full(size, c), new.centering]) for c in (1.0, 0.0))
        if series:  # Centered states are their own coordinates, whatever the sites.
            positions = set_columns(positions, states, series.values)
            frames = map_rows(set_coordinates(centered, sites), _build_evaluator, positions)[2]
            positions = set_columns(positions, states, frames.whitened)
        rows = evaluate_positions(set_coordinates(whitened, sites), positions)
        converted = GradientState(*(array.reshape(*shape, *array.shape[1:]) for array in rows))
        results = select(is_finite(rows).all(), ((whitened, sites), converted), (previous, draws))
        return *results, (3 if series else 2) * len(x)

    has_changed = bool(series) or (new.centering != old.centering).any()
    coordinates, draws, count = cond(has_changed, convert_draws, lambda: (previous, draws, len(x)))
    return set_coordinates(*coordinates), draws, count


def update_mass_matrix(
    density: HamiltonianDensity, state: MassMatrixState, positions: Numbers, gradients: Numbers
) -> tuple[MassMatrixState, int]:
    """Return the updated mass matrix, and the number of gradients evaluated."""
    probe_count = count_curvature_probes(state, positions.shape[0] * positions.shape[1])
    return MassMatrixAdapter(len(state.stretch)).update_state(
        state, positions, gradients, lambda rows: evaluate_positions(density, rows).gradient
    ), probe_count


def classify_tails(
    density: HamiltonianDensity, mass_matrix: MassMatrixState, position: Numbers
) -> tuple[tails.Tails, int]:
    """Return the class of the tails, and the number of gradients evaluated."""
    return tails.classify_tails(
        mass_matrix, position, lambda rows: evaluate_positions(density, rows).log_density
    ), tails.count_tail_probes(len(position))


def _build_evaluator(
    parameterization: ReparameterizedDensity, arguments: Any
) -> Callable[[Array], tuple[GradientState, LocationScale, SeriesFrame | None]]:
    """One function returns all results, so that initialization and all updates compile once."""
    log_density = parameterization.build_function(arguments)

    def evaluate(position: Array) -> tuple[GradientState, LocationScale, SeriesFrame | None]:
        state, size = (
            GradientState.from_position(log_density, position),
            parameterization.series_size,
        )
        loc, log_scale = parameterization.compute_location_scale(position, arguments)
        series = (
            parameterization.compute_series_frame(position, state.gradient, arguments)
            if size
            else None
        )
        return state, LocationScale(loc[size:], log_scale[size:]), series

    return evaluate


def _select_rank(metric: str | None, parameterization: ReparameterizedDensity) -> int:
    """The default is dense where that is cheap, or where dense matrices couple the parameters."""
    dimension = parameterization.dimension
    if metric == "dense" and dimension > MAX_DENSE_DIMENSION:
        raise InputError(
            f"metric='dense' takes at most {MAX_DENSE_DIMENSION} parameters, and this model has "
            f"{dimension}. Use metric='low-rank'."
        )
    affordable = max(parameterization.cost / GRADIENT_TO_MATRIX_COST, parameterization.matrix_cost)
    max_dimension = np.clip(affordable**0.5, ALWAYS_DENSE_DIMENSION, MAX_DENSE_DIMENSION)
    metric = metric or ("dense" if dimension <= max_dimension else "low-rank")
    return {"diagonal": 0, "dense": dimension, "low-rank": min(LOW_RANK, dimension)}[metric]
