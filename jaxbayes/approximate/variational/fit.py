"""`fit_variational`: validation, the run, and its warnings."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from jaxbayes.approximate.variational.initialization import find_start
from jaxbayes.approximate.variational.objective import BatchedDensity
from jaxbayes.approximate.variational.optimizer import Optimizer, Solution, require_fit_memory
from jaxbayes.approximate.variational.result import VariationalFit
from jaxbayes.blas import limit_blas_threads
from jaxbayes.errors import (
    InputError,
    format_names,
    validate_choice,
    validate_integer,
    validate_positive,
    warn,
)
from jaxbayes.model import LogDensity, ModelLike, build_log_density
from jaxbayes.optimize.modes import ModeSearch, find_modes
from jaxbayes.progress import Progress
from jaxbayes.random import generate_key_data
from jaxbayes.results.fit import resolve_init

type Covariance = Literal["diagonal", "low-rank", "dense"]

MAX_FULL_RANK_DIMENSION, DEFAULT_RANK = 256, 16
"""Up to that dimension a dense covariance needed fewer gradients than one of low rank."""
UNIT_TOLERANCE = 0.01
"""Times √d, the default tolerance. An error of e standard deviations in each of d means costs
d e² / 2 nats, so this allows e = 0.04 in 100 dimensions, and 0.014 in 10,000."""


def fit_variational(
    model: ModelLike,
    data: Any = None,
    *,
    seed: int,
    covariance: Covariance = "low-rank",
    rank: int | None = None,
    init: Any = None,
    tolerance: float | None = None,
    max_gradients: int = 500_000,
    coords: Mapping[str, Any] | None = None,
    progress: bool | None = None,
) -> VariationalFit:
    """Approximate a posterior by the normal distribution with the highest ELBO.

    The normal is in unconstrained coordinates, as in ADVI, with each hierarchical effect centered
    or non-centered as suits the data. There is no learning rate or step count to choose.

    Args:
        model: A `Model` or a `Density` with continuous parameters, or its `LogDensity`.
        data: The data.
        seed: Fixes the result.
        covariance: `"diagonal"` (mean field), `"low-rank"` (diagonal plus low rank) or `"dense"`.
        rank: The rank for `"low-rank"`. By default full up to 256 dimensions, and then 16.
        init: Initial values for some or all of the parameters, or a `Fit`. It turns off the search
            for other modes.
        tolerance: The fit stops when its ELBO is estimated to be within this many nats of the best
            in its family. By default 0.01 √d, for d dimensions.
        max_gradients: The fit stops, and warns, soon after this many gradients of the log density.
        coords: Labels for dims.
        progress: Whether to show a bar. By default, for long runs in a terminal or a notebook.

    Raises:
        NotIdentifiedError: The posterior is improper, so that a variance grows without bound.

    Warns:
        ConvergenceWarning: The optimization did not converge, or the posterior has other modes.

    Example:
        ```python
        fit = jb.fit_variational(model, data, seed=0)
        fit.elbo, fit.summary(), fit.sample(seed=1)
        ```
    """
    validate_choice("covariance", covariance, ("diagonal", "low-rank", "dense"))
    if rank is not None and covariance != "low-rank":
        raise InputError(f'rank= requires covariance="low-rank", not {covariance!r}.')
    max_gradients = validate_integer("max_gradients", max_gradients)
    rng = np.random.default_rng(generate_key_data(seed))
    target = build_log_density(model, data, coords)
    _require_continuous(target)
    dimension = target.dimension
    rank = _select_rank(covariance, rank, dimension)
    if tolerance is None:
        tolerance = UNIT_TOLERANCE * math.sqrt(dimension)
    tolerance = validate_positive("tolerance", tolerance)
    require_fit_memory(dimension, rank)
    values = target.get_initial_values(resolve_init(target, init))
    with (
        contextlib.closing(Progress(progress, "gradient")) as bar,
        limit_blas_threads(),
        np.errstate(all="ignore"),  # A trial step may overflow, and is then rejected.
    ):
        bar.begin_stage("variational fit", None)
        density = BatchedDensity(target, bar)
        search = find_modes(target, rng) if init is None else None
        start = find_start(density, rng, values, search)
        solution = Optimizer(density, rng, tolerance, max_gradients).run(start, rank)
    status, message = "converged", ""
    if not solution.shortfall <= tolerance:
        status, message = "not converged", _describe_failure(density, solution, tolerance)
    if message := f"{message} {_describe_other_modes(search)}".strip():
        warn(message)
    return VariationalFit(
        target,
        covariance,
        status,
        message,
        density.gradient_count,
        seed,
        solution.normal,
        density.centering,
    )


def _select_rank(covariance: Covariance, rank: int | None, dimension: int) -> int:
    """The number of factors: 0 for a diagonal covariance, and `dimension` for a dense one."""
    if rank is not None:
        return min(validate_integer("rank", rank), dimension)
    if covariance == "diagonal":
        return 0
    if covariance == "dense" or dimension <= MAX_FULL_RANK_DIMENSION:
        return dimension
    return DEFAULT_RANK


def _require_continuous(target: LogDensity) -> None:
    if discrete := target.program.discrete:
        raise InputError(
            f"A normal approximation needs continuous parameters, but {discrete[0]!r} is discrete. "
            f"Sum out {format_names(discrete)} with jb.marginalize_parameters, or use jb.sample."
        )
    if not target.dimension:
        raise InputError("The model has no parameters to approximate.")


def _describe_failure(density: BatchedDensity, solution: Solution, tolerance: float) -> str:
    heading = f"The variational fit did not converge in {density.gradient_count:,} gradients"
    if math.isfinite(solution.shortfall):
        return (
            f"{heading}: its ELBO is about {solution.shortfall:.2g} below the optimum, and "
            f"tolerance is {tolerance:.2g}. Raise max_gradients= or tolerance=, or use jb.sample."
        )
    return (
        f"{heading}: its ELBO is still rising, or is not finite. The posterior may be improper, or "
        f"zero on part of its support. Check the model, raise max_gradients=, or use jb.sample."
    )


def _describe_other_modes(search: ModeSearch | None) -> str:
    if search and search.failure:
        return search.failure
    if search and len(search.get_distinct_modes()) > 1:
        return (
            f"The posterior has several modes, and the variational fit started at the first: "
            f"{search.describe_modes()}. A normal cannot represent them all. Use jb.sample, or "
            f"select a mode with init=."
        )
    if search and search.symmetry:
        return (
            f"The posterior has symmetric modes, which differ by {search.symmetry}, and the "
            f"variational fit started at one of them. {search.symmetry_remedy}"
        )
    return ""
