"""Comparing draws with the modes that the search has found."""

import math
from collections.abc import Iterator

import numpy as np

from jaxbayes.adaptation.reference_mixture import build_mixture, compute_responsibilities
from jaxbayes.errors import format_names
from jaxbayes.kernels.tempering import Replica
from jaxbayes.model import LogDensity
from jaxbayes.optimize.coordinates import get_angle_indices
from jaxbayes.optimize.modes import Mode, ModeSearch, find_modes
from jaxbayes.results.diagnostics import compute_ess, split_chains
from jaxbayes.results.pointwise import map_over_draws
from jaxbayes.results.reference import Arrays

MIN_RIVAL_WEIGHT = 0.01
"""The modes other than the heaviest matter if they have this much of the estimated mass in all."""
MIN_VISIT_RATIO = 0.1
"""A mode is missed if its share of the draws is below this fraction of its estimated weight."""
MIN_EXPECTED_VISITS = 8
"""With this many expected draws, a mode that mixes well gets none with probability 3 in 10,000."""
MIN_PILOT_EFFICIENCY = 0.15
"""The least ESS for each draw of a pilot run: a margin over the 0.1 that a default run needs."""
TARGET_DISCRETE_TIME, MAX_DISCRETE_TIME_FRACTION = 3.0, 0.4
"""Sweeps are thinned to this autocorrelation time. One that exceeds this fraction of a pilot's
length cannot be measured, so such a parameter counts as stuck."""
MAX_SWEEP_COUNT = 25
"""The most sweeps for each draw: the cost that tempering is allowed."""
MIN_MODE_ESS = 100
"""The effective number of draws that gives the weight of a mode to ±0.05."""
MIN_CONFIRMING_STARTS = 3
"""An incomplete search is trusted if this many candidates have reached its heaviest mode."""
MAX_LABEL_COUNT = 64
"""Draws are assigned to this many of the heaviest modes."""
MAX_LABELED_DRAWS = 16_384
"""A longer run is thinned before its draws are assigned to modes, which bounds the memory."""


def count_heavy_modes(search: ModeSearch | None) -> int:
    """Return how many of the heaviest modes hold all but `MIN_RIVAL_WEIGHT` of the mass."""
    if not (search and search.modes):
        return 0
    return 1 + int((1 - np.cumsum(search.weights)[:-1] >= MIN_RIVAL_WEIGHT).sum())


def select_initial_modes(search: ModeSearch | None) -> tuple[Mode, ...]:
    """Return the modes that have mass, distinct ones first, or none if the default box serves.

    The box is kept where it leads to the only mode and that is not normal, as it may then be far
    from the typical set. Otherwise the box only risks a basin too small for the search to see.
    """
    if not search:
        return ()
    if len(search.modes) == 1 and search.modes[0].is_box_basin and not search.modes[0].is_normal:
        return ()
    modes = search.modes[: count_heavy_modes(search)]
    return tuple(sorted(modes, key=lambda mode: mode.copy_of is not None))


def needs_check(search: ModeSearch | None) -> bool:
    """Return whether the search leaves doubt that chains in one mode sample the posterior."""
    if search is None:
        return False
    return count_heavy_modes(search) > 1 or is_inconclusive(search) or bool(search.failure)


def is_inconclusive(search: ModeSearch) -> bool:
    """Return whether the heaviest mode is so rarely reached that a heavier one may be unseen."""
    if search.is_exhaustive or not search.modes or search.symmetry:
        return False
    return len(search.modes[0].starts) < MIN_CONFIRMING_STARTS


def unconstrain_draws(target: LogDensity, values: Arrays) -> Replica:
    """Return the positions and the discrete elements of draws of shape (chain, draw)."""
    program = target.program
    shape = next(iter(values.values())).shape[:2]
    discrete = [values[name].reshape(*shape, -1) for name in program.discrete]
    positions = np.zeros((*shape, 0))
    if target.dimension:
        unconstrain = program.get_batched("positions", program.unconstrain)
        positions = map_over_draws(unconstrain, dict(values), target.arguments)
    # A value that was rounded onto its bound has no finite position.
    is_finite = np.isfinite(positions)
    if not is_finite.all():
        finite = np.ma.masked_array(positions, ~is_finite)
        low, high = (x.filled(0.0) for x in (finite.min((0, 1)), finite.max((0, 1))))
        positions = np.clip(np.nan_to_num(positions), low, high)
    return Replica(positions, np.concatenate([np.zeros((*shape, 0), int), *discrete], axis=2))


def find_conditional_modes(
    target: LogDensity, values: Arrays, rng: np.random.Generator
) -> ModeSearch:
    """Search the continuous parameters, given the discrete values of the last draw."""
    return find_modes(target, rng, {name: values[name][0, -1] for name in target.program.discrete})


def select_discrete_thinning(target: LogDensity, values: Arrays) -> int | None:
    """Return the sweeps for each draw that discrete parameters need, or `None` if one is stuck."""
    shape, time = next(iter(values.values())).shape[:2], 1.0
    for name in target.program.discrete:
        for x in np.moveaxis(values[name].reshape(*shape, -1), 2, 0):
            time = max(time, x.size / _compute_split_ess(x))
    is_stuck = time > MAX_DISCRETE_TIME_FRACTION * shape[1]
    return None if is_stuck else math.ceil(min(time / TARGET_DISCRETE_TIME, MAX_SWEEP_COUNT))


def mixes_between_modes(target: LogDensity, search: ModeSearch | None, values: Arrays) -> bool:
    """Return whether a pilot run has found the distinct modes, and moves between them often."""
    if not search or len(search.modes) < 2:
        return not (search and is_inconclusive(search))
    originals = [k if mode.copy_of is None else mode.copy_of for k, mode in enumerate(search.modes)]
    weights = np.bincount(originals, search.weights, len(originals))
    # Chains with discrete parameters were not started in the heaviest mode.
    if 1 - weights.max() >= MIN_RIVAL_WEIGHT or target.program.discrete:
        labels = np.take(originals, _label_draws(target, search, values))
        ess = min(_compute_split_ess(labels == index) for index in np.unique(labels))
        if ess < MIN_PILOT_EFFICIENCY * labels.size or _find_missed_modes(labels, weights).size:
            return False
    return not is_inconclusive(search)


def check_modes(
    target: LogDensity, search: ModeSearch, values: Arrays | None, is_tempered: bool
) -> Iterator[str]:
    """Describe the modes between which `values`, the draws of every parameter, do not mix."""
    if search.failure:
        yield search.failure
    remedy = "Use method=jb.Tempering()."
    if is_tempered:
        remedy = "Use jb.Tempering() with more replicas=, or raise thin=."
    elif is_inconclusive(search):
        yield (
            f"The search found {len(search.modes)} local modes and was still finding more, so a "
            f"heavier one may be missing. {remedy}"
        )
    # A conditional search follows the run, so its chains were not started in the heaviest mode.
    if (count := count_heavy_modes(search)) < 2 and not (search.fixed and len(search.modes) > 1):
        return
    shares = ""
    if values and (shape := next(iter(values.values())).shape)[1] >= 4:
        step = min(math.ceil(shape[0] * shape[1] / MAX_LABELED_DRAWS), shape[1] // 4)
        labels = _label_draws(target, search, {name: x[:, ::step] for name, x in values.items()})
        ess = min(_compute_split_ess(labels == index) for index in range(count))
        # Chains that never change modes have an ESS of about their number.
        is_mixed = ess >= min(MIN_MODE_ESS + shape[0], MIN_PILOT_EFFICIENCY * labels.size)
        if (is_mixed or count == 1) and not _find_missed_modes(labels, search.weights).size:
            return
        shares = format_names(f"{np.mean(labels == index):.0%}" for index in range(count))
        shares = f" Their shares of the draws are {shares}."
    elif count == 1:
        return
    if search.symmetry:
        yield (
            f"The posterior has symmetric copies of a mode, related by {search.symmetry}, and the "
            f"chains do not mix between them. {search.symmetry_remedy}"
        )
    if not search.symmetry or len(search.get_distinct_modes(MIN_RIVAL_WEIGHT)) > 1:
        modes = search.describe_modes(min(MIN_RIVAL_WEIGHT, search.weights[count - 1]))
        modes += ", given the discrete values of one draw" * bool(search.fixed)
        yield (
            f"The posterior has several modes, and the chains do not mix between them. Their "
            f"estimated weights are {modes}.{shares} {remedy}"
        )


def _label_draws(target: LogDensity, search: ModeSearch, values: Arrays) -> np.ndarray:
    """Return the index of the mode whose Laplace approximation best explains each draw."""
    positions = unconstrain_draws(target, values).continuous
    modes = search.modes[:MAX_LABEL_COUNT]
    centers, roots = np.array([mode.position for mode in modes]), [mode.root for mode in modes]
    # A floor on the weights lets a negligible mode claim the draws that are in it.
    weights = np.maximum(search.weights[: len(modes)], MIN_RIVAL_WEIGHT)
    mixture = build_mixture(weights, centers, roots, get_angle_indices(target))
    return np.array([compute_responsibilities(mixture, x).argmax(1) for x in positions])


def _find_missed_modes(labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    counts, expected = np.bincount(labels.ravel(), minlength=len(weights)), weights * labels.size
    is_judged = (expected >= MIN_EXPECTED_VISITS) & (weights >= MIN_RIVAL_WEIGHT / 2)
    return np.flatnonzero(is_judged & (counts < MIN_VISIT_RATIO * expected))


def _compute_split_ess(x: np.ndarray) -> float:
    return compute_ess(split_chains(x.astype(float)))
