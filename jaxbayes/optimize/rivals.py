"""Choosing among local maxima, and describing the others to the user."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from jaxbayes.optimize.bfgs import Termination
from jaxbayes.optimize.modes import MIN_WEIGHT, Mode, ModeSearch
from jaxbayes.optimize.objective import Objective
from jaxbayes.optimize.result import SUCCESS_STATUSES, OptimizationResult, Status
from jaxbayes.optimize.spurious import compute_spurious_penalty
from jaxbayes.optimize.symmetry import have_equal_height

type Refine = Callable[[np.ndarray], OptimizationResult | None]
"""Newton's method with its diagnosis, from an endpoint of the search."""

RIVAL_DEPTH = 1.92
"""A maximum within half the 95% quantile of χ²(1) of the highest is in the confidence region."""
MAX_REFINED_COUNT = 3
"""The bound on the irregular endpoints, and on the rivals, that Newton's method checks."""
MAX_REFINEMENT_GAIN = 0.01
"""A mode from which Newton's method gains more than this was no maximum."""
MAX_LOG_POSITION = 15.0
"""A run that did not converge, with a logarithm beyond this, is on its way to a singularity."""
SAME_MODE_DISTANCE = 0.5
"""In standard deviations."""


def select_highest(
    objective: Objective, search: ModeSearch, first: OptimizationResult, refine: Refine
) -> OptimizationResult:
    """Return the highest maximum, with the others in its message.

    Args:
        objective: What is maximized.
        search: The modes of `objective`.
        first: The result from the default start, which wins a tie.
        refine: Finishes a run of the search.
    """
    penalize = partial(compute_spurious_penalty, objective)
    heights = {mode: mode.log_density - penalize(mode.position) for mode in search.modes}
    modes = sorted(heights, key=lambda mode: -heights[mode])
    best, height = first, first.value - penalize(first.position)

    def consider(position: np.ndarray) -> None:
        nonlocal best, height
        if (result := refine(position)) and _is_ranked(result):
            value = result.value - penalize(result.position)
            if not _is_ranked(best) or _exceeds(value, height):
                best, height = result, value

    if modes and (not _is_ranked(first) or _exceeds(heights[modes[0]], height)):
        ties = [mode for mode in modes if have_equal_height(heights[modes[0]], heights[mode])]
        consider(_select_copy(ties).position)
    if irregular := search.irregular:
        is_bounded = irregular.termination == Termination.CONVERGED
        logs = abs(irregular.position * objective.flat.is_constrained).max(1, initial=0)
        is_promising = is_bounded | (logs < MAX_LOG_POSITION)
        for k in np.flatnonzero(is_promising & _exceeds(irregular.value, height))[
            :MAX_REFINED_COUNT
        ]:
            if _exceeds(irregular.value[k] - penalize(irregular.position[k]), height):
                consider(irregular.position[k])
    if best.status not in SUCCESS_STATUSES:
        return best
    depths = {mode: height - heights[mode] for mode in modes}
    return _report_rivals(objective.flat.name, search, depths, best, refine)


def select_heaviest(
    search: ModeSearch, first: OptimizationResult, refine: Refine
) -> OptimizationResult:
    """Return the mode with the most mass, with a warning if another has `MIN_WEIGHT` of it."""
    if not (distinct := search.get_distinct_modes(0.0)):
        return first
    heaviest = distinct[0][0]
    index = search.modes.index(heaviest)
    copies = [heaviest, *(mode for mode in search.modes if mode.copy_of == index)]
    best = first
    if first.status != Status.CONVERGED or not any(_is_near(first, x.position) for x in copies):
        refined = refine(_select_copy(copies).position)
        best = refined if refined and _is_ranked(refined) else first
    problems = []
    if len(search.get_distinct_modes(MIN_WEIGHT)) > 1 or distinct[0][1] < MIN_WEIGHT:
        problems.append(
            f"The posterior has several modes, and the approximation covers only the heaviest. "
            f"Their estimated weights are: {search.describe_modes(distinct[1][1] * MIN_WEIGHT)}. "
            f"Use jb.sample or jb.quadrature, or select a mode with init=."
        )
    if len(copies) > 1:
        problems.append(
            f"The posterior has symmetric modes, which differ by {search.symmetry}. The "
            f"approximation and its evidence cover only one. {search.symmetry_remedy}"
        )
    return add_notes(best, problems, bool(problems))


def _report_rivals(
    name: str,
    search: ModeSearch,
    depths: dict[Mode, float],
    best: OptimizationResult,
    refine: Refine,
) -> OptimizationResult:
    """`depths` says how far each mode ranks below `best`, in ascending order."""
    ties = [mode for mode in depths if have_equal_height(best.value, mode.log_density)]
    originals = [mode for mode in depths if mode.copy_of is None]
    # Of the distinct maxima at the height of the estimate, one is the estimate or a copy of it.
    others = [x for x in originals if x in ties][1:] + [x for x in originals if x not in ties]
    # A run on a curved ridge, or towards a boundary, can stop where it passes for a maximum.
    verified = (k for k, x in enumerate(others[:MAX_REFINED_COUNT]) if _is_rival(x, best, refine))
    others = others[next(verified, len(others)) :]
    notes, has_rival = [], False
    if best.status != Status.BOUNDARY and any(mode.copy_of is not None for mode in ties):
        notes.append(
            f"The maximum has symmetric copies, which differ by {search.symmetry}. "
            f"{search.symmetry_remedy}"
        )
    if others:
        rival, has_rival = others[0], depths[others[0]] < RIVAL_DEPTH
        notes.append(
            f"The search found {len(others)} other local maxim{'a' if len(others) > 1 else 'um'}. "
            f"The best is at {search.describe_positions([rival, *ties[:1]])[0]}, with a {name} of "
            f"{rival.log_density:.2f} against {best.value:.2f}."
        )
        if has_rival:
            notes.append(
                "The data do not rule it out, and the standard errors ignore it. Select a maximum "
                "with init=."
            )
        if any(_exceeds(mode.log_density, best.value) for mode in others):
            notes.append("Higher maxima, where a component fits a few observations, are spurious.")
    if others and not search.is_exhaustive and sum(len(mode.starts) for mode in ties) <= 1:
        has_rival = True
        notes.append(
            "The search was still finding higher maxima when its budget ended, so a higher one "
            "may exist. Narrow the priors, from which it starts, or give init=."
        )
    return add_notes(best, notes, has_rival)


def _is_rival(mode: Mode, best: OptimizationResult, refine: Refine) -> bool:
    """Whether Newton's method confirms a mode, rather than leaving it or reaching `best`."""
    result = refine(mode.position)
    return bool(
        result
        and result.status in (Status.CONVERGED, Status.CORNER)
        and result.value < mode.log_density + MAX_REFINEMENT_GAIN
        and not _is_near(best, result.position)
    )


def add_notes(result: OptimizationResult, notes: list[str], has_rival: bool) -> OptimizationResult:
    message = " ".join(filter(None, [result.message, *notes]))
    return replace(result, message=message, has_rival=has_rival)


def _select_copy(copies: list[Mode]) -> Mode:
    """Prefer the copy nearest the origin, as among aliases; then positive, ascending values."""
    positions = np.array([mode.position for mode in copies])
    norms = np.linalg.norm(positions, axis=1)
    order = positions @ np.arange(1, positions.shape[1] + 1)
    return copies[np.where(norms <= 1.01 * norms.min(), order, -np.inf).argmax()]


def _is_near(result: OptimizationResult, position: np.ndarray) -> bool:
    sd = np.linalg.norm(result.root, axis=1)
    return bool((abs(result.position - position) <= SAME_MODE_DISTANCE * sd).all())


def _exceeds(value: float | np.ndarray, other: float) -> np.ndarray:
    return (value > other) & ~have_equal_height(value, other)


def _is_ranked(result: OptimizationResult) -> bool:
    """Any maximum ranks above the singularity of a component that fits one observation."""
    return result.status not in (Status.NO_MAXIMUM, Status.NOT_CONVERGED)
