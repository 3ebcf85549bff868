"""Simulation-based calibration (Talts, Betancourt, Simpson, Vehtari and Gelman 2018)."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxbayes.arrays import get_epsilon
from jaxbayes.data.containers import get_row_count
from jaxbayes.errors import InputError, format_names, validate_integer, warn
from jaxbayes.mcmc.batch import resolve_batch_options, sample_batch
from jaxbayes.mcmc.options import SamplingOptions
from jaxbayes.model import LogDensity, Model, build_log_density
from jaxbayes.model.batch import build_batch
from jaxbayes.model.replacement import decode_data
from jaxbayes.random import generate_key_data
from jaxbayes.results.calibration import BIN_COUNT, MIN_REPLICATES, Calibration
from jaxbayes.results.context import replace_model
from jaxbayes.results.convergence import is_diagnosable
from jaxbayes.results.diagnostics import compute_bulk_and_folded_scores, compute_ess
from jaxbayes.results.observation_status import find_weighted_observations
from jaxbayes.results.reference import Arrays
from jaxbayes.results.simulation import simulate_draws

STREAM = 0x736263
"""Separates the random stream that breaks ties from the others of the same seed."""
DEFAULT_DRAW_COUNT = 250
"""For each of four chains. About 100 of them are ranked against."""
MAX_RANK = 99
ESS_SAMPLE_SIZE = 32
"""The number of evenly spaced replicates, and of elements of a variable, whose ESS is computed."""


def run_calibration(
    model: Model | LogDensity,
    data: Any = None,
    *,
    seed: int,
    replicates: int = 1000,
    simulator: Model | None = None,
    coords: Mapping[str, Any] | None = None,
    **options: Any,
) -> Calibration:
    """Simulation-based calibration (SBC) of a model and its sampler.

    Each replicate draws parameters from the prior and observations given them, samples that
    posterior, and ranks the true values among the draws. The ranks are uniform if all is correct.

    Args:
        model: A `Model` whose priors are proper, or its `LogDensity`.
        data: The predictors. Observations give only their shapes, and may be omitted.
        seed: The random seed.
        replicates: The number of simulated data sets.
        simulator: A model that generates the data sets in place of `model`, to measure the effect
            of a misspecification.
        coords: Labels for dims.
        **options: Passed to `jb.sample`, such as `method` and `keep`. `draws` defaults to 250.

    Warns:
        ConvergenceWarning: Some replicates could not be sampled, or the chains mix too slowly.
    """
    replicates = validate_integer("replicates", replicates, MIN_REPLICATES)
    target = build_log_density(model, data, coords, needs_observations=False)
    if not isinstance(target.source, Model) or not target.model.likelihood:
        raise InputError("Calibration needs a jb.Model with a likelihood.")
    if weighted := target.inspect_trace(find_weighted_observations):
        raise InputError(
            f"A row of {format_names(weighted)} stands for several observations, which one "
            f"simulated value cannot represent. Repeat the rows in place of dist.Weighted."
        )
    settings = SamplingOptions(seed=seed, **{"draws": DEFAULT_DRAW_COUNT, **options})
    resolve_batch_options(target, settings, replicates)  # Raise before anything is simulated.
    generator = target if simulator is None else replace_model(target, simulator)
    row_count = get_row_count(data)
    simulated = simulate_draws(generator, {}, (1, replicates), seed, row_count, is_replicate=True)
    truth = {name: x[0] for name, x in simulated.items()}
    if missing := [name for name in target.model.likelihood if name not in truth]:
        raise InputError(f"The simulator does not generate {format_names(missing)}.")

    observations = {name: truth[name] for name in target.model.likelihood}
    prepared = decode_data(target.data | observations, target.model.groups, target.coords)
    batch = build_batch(target.source.replace(prepare=None), prepared, target.coords, observations)
    draws, _, _, errors, _ = sample_batch(batch, settings)
    if errors:
        warn(
            f"{len(errors):,} of {replicates:,} replicates could not be sampled, and omitting them "
            f"can bias the ranks. In replicate {min(errors)}: {errors[min(errors)]}"
        )
    indices = np.delete(np.arange(replicates), list(errors))
    draws = {
        name: x for name, x in draws.items() if name in truth and truth[name].shape == x.shape[2:]
    }
    if not draws:
        raise InputError("The simulator shares no recorded variable with the model.")
    max_rank = _select_max_rank(draws, indices)
    rng = np.random.default_rng(generate_key_data(seed, STREAM))
    ranks = {name: _rank(x, truth[name], max_rank, rng)[indices] for name, x in draws.items()}
    return Calibration(ranks, max_rank, batch.target.get_labels(*ranks))


def _select_max_rank(draws: Arrays, indices: np.ndarray) -> int:
    """The number of draws to rank against: at most the ESS, so that they are nearly independent."""
    ess = math.inf
    for x in draws.values():
        x = x[:, :, indices[_select_evenly(len(indices))]]
        x = x.reshape(*x.shape[:3], -1)
        for element in np.moveaxis(x[..., _select_evenly(x.shape[3])], (3, 2), (0, 1)):
            scores = [compute_bulk_and_folded_scores(y) for y in element if is_diagnosable(y)]
            ess = min(ess, np.median([min(map(compute_ess, y)) for y in scores] or [ess]))
    if ess < BIN_COUNT:
        warn(
            f"The effective sample size of a replicate is about {ess:.0f}, so autocorrelation "
            f"alone can make the ranks non-uniform. Raise draws=."
        )
    return int(max(min(MAX_RANK, ess / 2), BIN_COUNT - 1))


def _select_evenly(count: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, ESS_SAMPLE_SIZE)).astype(int)


def _rank(
    draws: np.ndarray, truth: np.ndarray, max_rank: int, rng: np.random.Generator
) -> np.ndarray:
    """The number of thinned draws below the truth, with ties broken at random. NaN ranks last."""
    indices = np.linspace(0, math.prod(draws.shape[:2]), max_rank, endpoint=False).astype(int)
    thinned = draws[np.unravel_index(indices, draws.shape[:2])]
    thinned, truth = (np.where(np.isnan(x), np.inf, x) for x in (thinned, truth))
    # The two come from different programs, so a tie may differ by rounding.
    scale = np.median(np.where(np.isinf(truth), 0, abs(truth)), axis=0)
    tolerance = get_epsilon() ** 0.75
    is_tied = np.isclose(thinned, truth, tolerance, tolerance * scale)
    return ((thinned < truth) & ~is_tied).sum(0) + rng.integers(is_tied.sum(0) + 1)
