"""Multistart optimization: screen many candidates, optimize a few, and group their endpoints.

A round that shows no sign of undiscovered basins is the last. Otherwise the next is larger.
"""

from typing import NamedTuple, Protocol

import numpy as np

from jaxbayes.optimize.bfgs import Endpoints, Termination
from jaxbayes.optimize.candidates import CandidateSampler, Source
from jaxbayes.optimize.start_selection import (
    compute_distances_to_earlier,
    interleave_rows,
    rank_by_residual,
    rank_candidates,
)

ROUND_SIZES = (256, 32), (2048, 64), (8192, 128), (32768, 256)
"""The candidates that are screened in each round, and how many of them are optimized."""
SCREENING_COST, MIN_CANDIDATE_COUNT = 2e6, 48
OPTIMIZATION_COST, MIN_START_COUNT = 3e6, 8
"""The first round shrinks to these costs, together about 2 ms, but not below these counts."""
MAX_TOTAL_COST, MIN_GRADIENT_BUDGET = 5e9, 4000
"""Later rounds shrink to this total cost, about 2 s, or to this many gradients if that is more."""
MIN_MULTIMODAL_ROUND = 2
"""Where unequal maxima are relevant, the search goes on at least to the round with this index."""
MAX_SINGLETON_FRACTION = 0.2
"""The fraction of runs that are alone in their basins estimates the probability that another run
finds a new one (Good 1953)."""
MIN_HIT_COUNT = 6
"""The runs that must reach the best maximum. They miss an equal basin 3% of the time."""
RELEVANT_DEPTH = 10.0
"""A new maximum within this many log units of the highest is a reason for another round."""
MAX_RELATIVE_DEPTH = 1000.0
"""A run that stops below the best by this multiple of the best value has met rounding error."""
VALLEY_FRACTIONS = np.array([0.03, 0.23, 0.57])
"""Where a segment is probed for a valley, from its lower end. No period divides them all."""
VALLEY_DEPTH = 1e-3
"""A smaller decrease is put down to rounding, or to the tolerance of a solver."""
DUPLICATE_DISTANCE = 1e-2
"""Endpoints this many scales apart, at the same height, need no probe."""


class Optimizer(Protocol):
    """A local optimizer over rows of positions. Values are −inf where they are not finite."""

    gradient_count: int

    @property
    def cost(self) -> float: ...

    def evaluate(self, positions: np.ndarray) -> Endpoints: ...

    def maximize(self, starts: np.ndarray) -> Endpoints: ...


class Basins(NamedTuple):
    """The result of `find_basins`.

    Attributes:
        maxima: The highest endpoint in each basin, in descending order.
        starts: The start of every run.
        sources: The `Source` of each start.
        labels: The index in `maxima` of each start's basin.
        is_exhaustive: False if the budget ended while relevant maxima were still appearing.
    """

    maxima: Endpoints
    starts: np.ndarray
    sources: np.ndarray
    labels: np.ndarray
    is_exhaustive: bool


def find_basins(
    optimizer: Optimizer, sampler: CandidateSampler, rng: np.random.Generator
) -> Basins | None:
    """Search for the local maxima of an objective. Return `None` if it is nowhere finite."""
    basins: Basins | None = None
    budget = optimizer.gradient_count + max(MAX_TOTAL_COST / optimizer.cost, MIN_GRADIENT_BUDGET)
    run_length = float(MIN_START_COUNT)
    for index, (candidate_count, start_count) in enumerate(ROUND_SIZES):
        if index:
            remaining = budget - optimizer.gradient_count
            candidate_count = min(candidate_count, int(remaining / 4))
            start_count = min(start_count, int(remaining / 2 / run_length))
            if start_count < MIN_START_COUNT:
                break
        else:
            affordable = max(int(SCREENING_COST / optimizer.cost), MIN_CANDIDATE_COUNT)
            candidate_count = min(candidate_count, affordable)
        candidates, sources = sampler.sample(rng, candidate_count)
        if basins:
            _recombine(rng, candidates, sources, basins.maxima.position)
        screened = optimizer.evaluate(candidates)._replace(position=candidates)
        rows = rank_candidates(candidates, screened.value)[:start_count]
        if not len(rows):
            continue
        if basins:
            rows = interleave_rows(rank_by_residual(screened, basins.maxima)[0], rows)[:start_count]
            endpoints = optimizer.maximize(candidates[rows])
        else:
            rows, endpoints = _run_first_round(optimizer, screened, rows)
        endpoints = endpoints._replace(position=sampler.wrap_angles(endpoints.position))
        run_length = endpoints.evaluation_count.mean()
        basins = _merge_endpoints(optimizer, basins, endpoints, candidates[rows], sources[rows])
        is_thorough = index >= MIN_MULTIMODAL_ROUND or not _has_unequal_maxima(basins.maxima)
        if basins.is_exhaustive and is_thorough and not _is_rugged(basins, len(rows)):
            break
    return basins


def _run_first_round(
    optimizer: Optimizer, screened: Endpoints, rows: np.ndarray
) -> tuple[np.ndarray, Endpoints]:
    """Optimize the `rows` that `OPTIMIZATION_COST` allows, and more if the first disagree."""
    pilot_rows, rows = rows[:MIN_START_COUNT], rows[MIN_START_COUNT:]
    pilot = optimizer.maximize(screened.position[pilot_rows])
    count = int(OPTIMIZATION_COST / (optimizer.cost * pilot.evaluation_count.mean()))
    unexplained, outlier_count = rank_by_residual(screened, pilot)
    count = max(count - MIN_START_COUNT, min(outlier_count, MIN_START_COUNT // 2))
    if _has_unequal_maxima(pilot, np.inf):
        count = max(count, MIN_START_COUNT // 2)
    unexplained = unexplained[~np.isin(unexplained, pilot_rows)]
    if not len(rows := interleave_rows(unexplained, rows)[: min(count, len(rows))]):
        return pilot_rows, pilot
    others = optimizer.maximize(screened.position[rows])
    return np.r_[pilot_rows, rows], _concatenate_endpoints(pilot, others)


def take_endpoints(endpoints: Endpoints, rows: np.ndarray) -> Endpoints:
    return Endpoints(*(column[rows] for column in endpoints))


def _recombine(
    rng: np.random.Generator, candidates: np.ndarray, sources: np.ndarray, maxima: np.ndarray
) -> None:
    """Give half of the candidates the coordinates of a high maximum, except for one or two.

    A frequency can then be screened with a fitted amplitude and noise scale.
    """
    count, dimension = candidates.shape
    rows = np.flatnonzero(rng.random(count) < 0.5 * (dimension > 1))
    parents = maxima[np.minimum(rng.geometric(0.25, len(rows)), len(maxima)) - 1]
    is_kept = rng.random((len(rows), dimension)) < 0.5 / dimension
    is_kept[np.arange(len(rows)), rng.integers(dimension, size=len(rows))] = True
    candidates[rows], sources[rows] = np.where(is_kept, candidates[rows], parents), Source.WIDE


def _merge_endpoints(
    optimizer: Optimizer,
    previous: Basins | None,
    endpoints: Endpoints,
    starts: np.ndarray,
    sources: np.ndarray,
) -> Basins:
    """Add the runs of one round to the basins of the earlier rounds."""
    old_count = len(previous.maxima.value) if previous else 0
    rows = old_count + np.arange(len(starts))
    if previous:
        endpoints = _concatenate_endpoints(previous.maxima, endpoints)
        starts, sources = np.vstack([previous.starts, starts]), np.r_[previous.sources, sources]
        rows = np.r_[previous.labels, rows]
    order = np.argsort(-endpoints.value, kind="stable")
    endpoints = take_endpoints(endpoints, order)
    leaders, labels = np.unique(_find_leaders(optimizer, endpoints), return_inverse=True)
    maxima, labels = take_endpoints(endpoints, leaders), labels[np.argsort(order)]
    is_converged = maxima.termination == Termination.CONVERGED
    is_relevant = is_converged & (
        maxima.value >= maxima.value[is_converged].max(initial=-np.inf) - RELEVANT_DEPTH
    )
    is_new = ~np.isin(np.arange(len(leaders)), labels[:old_count])
    is_exhaustive = not (is_relevant & is_new).any() if previous else is_relevant.sum() <= 1
    return Basins(maxima, starts, sources, labels[rows], bool(is_exhaustive))


def _find_leaders(optimizer: Optimizer, endpoints: Endpoints) -> np.ndarray:
    """Return the index of the highest endpoint in each one's basin. They are in descending order.

    An endpoint joins the nearest higher one unless a valley separates them (Ursem 1999). Unlike a
    distance, this test holds for runs that stopped early, as they do at a corner.
    """
    position, value = endpoints.position, endpoints.value
    scale = np.fmax(np.median(endpoints.scale, axis=0), np.finfo(np.float32).tiny)
    parents = compute_distances_to_earlier((position - position[0]) / scale).argmin(1)
    offsets = position[parents] - position
    tolerance = DUPLICATE_DISTANCE * np.minimum(endpoints.scale, endpoints.scale[parents])
    is_duplicate = (abs(offsets) <= tolerance).all(1) & (value[parents] - value < VALLEY_DEPTH)
    if len(rows := np.flatnonzero(~is_duplicate)):
        probes = position[rows] + VALLEY_FRACTIONS[:, None, None] * offsets[rows]
        heights = optimizer.evaluate(np.concatenate(probes)).value.reshape(-1, len(rows))
        depth = VALLEY_DEPTH + 16 * np.spacing(abs(value[rows]).astype(heights.dtype))
        separate = rows[(heights < value[rows] - depth).any(0)]
        parents[separate] = separate
    for _ in range(len(parents).bit_length()):
        parents = parents[parents]
    return parents


def _is_plausible_maximum(endpoints: Endpoints) -> np.ndarray:
    """Whether each run converged, and not merely through rounding error in the far tails."""
    is_converged = endpoints.termination == Termination.CONVERGED
    best = endpoints.value[is_converged].max(initial=-np.inf)
    return is_converged & (endpoints.value > best - MAX_RELATIVE_DEPTH * (abs(best) + 100))


def _has_unequal_maxima(endpoints: Endpoints, depth: float = RELEVANT_DEPTH) -> bool:
    """Whether the maxima within `depth` of the highest differ in height, as copies do not."""
    heights = endpoints.value[_is_plausible_maximum(endpoints)]
    depths = heights.max(initial=-np.inf) - heights
    tolerance = VALLEY_DEPTH + 16 * np.spacing(abs(heights))
    return bool(((depths > tolerance) & (depths < depth)).any())


def _is_rugged(basins: Basins, last_round_size: int) -> bool:
    """Whether the best maximum was found seldom, or many only once, so that others must exist."""
    is_maximum, hits = _is_plausible_maximum(basins.maxima), np.bincount(basins.labels)
    is_singleton = is_maximum & (hits == 1)
    is_rare = is_maximum.any() and hits[is_maximum.argmax()] < MIN_HIT_COUNT and len(hits) > 1
    count = is_singleton[basins.labels[-last_round_size:]].sum()
    return bool(is_rare or count > MAX_SINGLETON_FRACTION * last_round_size)


def _concatenate_endpoints(*parts: Endpoints) -> Endpoints:
    return Endpoints(*map(np.concatenate, zip(*parts, strict=True)))
