"""Several modes under `batch=`: the search in each data set, and tempering of each in turn."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from jaxbayes.mcmc import mode_checks
from jaxbayes.mcmc.initialization import sample_around_modes
from jaxbayes.mcmc.options import SamplingOptions
from jaxbayes.mcmc.sample import run_sampler
from jaxbayes.mcmc.tuning import SEARCH_STREAM
from jaxbayes.model import LogDensity, sufficient
from jaxbayes.model.batch import Batch
from jaxbayes.optimize.modes import ModeSearch
from jaxbayes.optimize.noncentered import find_sampling_modes
from jaxbayes.random import generate_key_data
from jaxbayes.results.convergence import get_superchain_size
from jaxbayes.results.draws import Draws
from jaxbayes.results.reference import Arrays

PROBE_COUNT = 16
"""A search costs more than a data set's share of a batch. So these many are searched, and the
others only if one of them has a second maximum, or its only one outside the initial box's basin."""


def disable_statistics(target: LogDensity) -> LogDensity:
    """Return a copy without sufficient statistics, whose structure depends on the data's values."""
    copy = dataclasses.replace(target)
    copy.get_or_build(sufficient.attach_statistics, lambda: target.arguments)
    return copy


def search_data_sets(batch: Batch, indices: np.ndarray, seed: int) -> dict[int, ModeSearch]:
    """Return the searches that failed, or that move the initial positions, by data set index."""
    if batch.target.program.discrete or not len(indices):
        return {}

    def run_searches(indices: np.ndarray) -> dict[int, ModeSearch]:
        searches = {}
        for index in indices.tolist():
            rng = np.random.default_rng([*generate_key_data(seed, SEARCH_STREAM), index])
            search = find_sampling_modes(disable_statistics(batch.get_target(index)), rng)
            if search.failure or mode_checks.select_initial_modes(search):
                searches[index] = search
        return searches

    probes = indices[:: -(-len(indices) // PROBE_COUNT)]
    searches = run_searches(probes)
    return searches and searches | run_searches(np.setdiff1d(indices, probes))


def move_to_modes(
    positions: np.ndarray,
    searches: Sequence[ModeSearch | None],
    rng: np.random.Generator,
    radius: float,
) -> None:
    """Overwrite the initial positions, of shape (data set, chain, d), where there is a search."""
    superchains = np.arange(positions.shape[1]) // get_superchain_size(positions.shape[1])
    for rows, search in zip(positions, searches, strict=True):
        if modes := mode_checks.select_initial_modes(search):
            rows[:] = sample_around_modes(rng, modes, superchains[-1] + 1, radius)[superchains]


def check_data_sets(searches: Mapping[int, ModeSearch], variables: Arrays) -> dict[int, list[str]]:
    """Compare draws of shape (data set, chain, draw) with each search.

    If `keep=` omits a parameter, mixing cannot be shown, and several modes are always reported.
    """
    problems = {}
    for index, search in searches.items():
        names, values = search.target.program.variables, None
        if variables.keys() >= names.keys():
            values = {name: variables[name][index] for name in names}
        problems[index] = list(mode_checks.check_modes(search.target, search, values, False))
    return problems


def temper_data_set(batch: Batch, index: int, options: SamplingOptions) -> tuple[Draws, list[str]]:
    """Sample one data set with its own seed, and return the problems that only the sampler knows.

    Raises:
        InputError: If no initial position has a finite log density.
    """
    problems: list[str] = []

    def keep_problems(draws: Draws, found: list[str], _: object) -> Draws:
        problems.extend(found)
        return draws

    seed = int(np.random.SeedSequence([options.seed, index]).generate_state(1)[0])
    options = dataclasses.replace(options, seed=seed, progress=False)
    return run_sampler(
        disable_statistics(batch.get_target(index)), options, keep_problems
    ), problems
