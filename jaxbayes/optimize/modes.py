"""The search for modes that `sample`, `mle`, `posterior_mode`, `laplace` and `quadrature` share."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from types import MappingProxyType

import numpy as np

from jaxbayes.arrays import get_real_dtype
from jaxbayes.blas import limit_blas_threads
from jaxbayes.model import LogDensity, Values
from jaxbayes.model.entries import EntryError
from jaxbayes.model.failures import CallbackError, attribute_errors
from jaxbayes.optimize.bfgs import MAX_DENSE_DIMENSION, Endpoints, Termination
from jaxbayes.optimize.candidates import CandidateSampler, Source
from jaxbayes.optimize.concavity import is_unimodal
from jaxbayes.optimize.coordinates import get_coordinate_maps, get_free_labels
from jaxbayes.optimize.curvature import estimate_roots, find_wide_components, is_resolved_scale
from jaxbayes.optimize.local_optimizer import LocalOptimizer
from jaxbayes.optimize.multistart import Basins, find_basins, take_endpoints
from jaxbayes.optimize.objective import Objective
from jaxbayes.optimize.symmetry import Symmetry, compute_mode_values, find_copies

MIN_WEIGHT = 0.01
"""A mode with this fraction of the mass must be sampled, or reported."""
MAX_HESSIAN_DIMENSION = 300
"""Above this, the widths of several modes are the optimizer's diagonal estimates."""
MAX_MODE_COUNT, MAX_HESSIAN_SIZE = 128, 2**19
"""Bounds on the maxima whose widths are measured, and on the elements of all their Hessians."""
MAX_COPY_DEPTH = 20.0
"""Modes this far below the heaviest, in log mass, are not tested for symmetry."""
SAME_COMPONENT_DISTANCE = 3.0
"""A mode of similar width, within this many standard deviations, is the same component."""
NORMAL_CHECK_COUNT, NORMAL_CHECK_INFLATION, NORMAL_CHECK_TOLERANCE = 8, 1.7, 0.25
"""Draws as dispersed as the chains' starts. In a funnel, some are wrong by orders of magnitude."""
MAX_LISTED_MODES, MAX_LISTED_ELEMENTS = 5, 3


@dataclass(frozen=True, eq=False)
class Mode:
    """An interior, nonsingular local maximum, or a wider component around one.

    Attributes:
        position: In unconstrained coordinates.
        root: R with R Rᵀ the covariance of its normal approximation. In high dimensions, a vector
            of rough standard deviations.
        log_mass: The Laplace estimate.
        starts: The candidates from which the optimizer reached it.
        is_box_basin: Whether most candidates from the default initial box are among those.
        is_normal: Whether the normal approximation was checked, and holds around the mode.
        copy_of: The index of the mode of which it is a symmetric copy.
    """

    position: np.ndarray
    log_density: float
    root: np.ndarray
    log_mass: float
    starts: np.ndarray
    is_box_basin: bool = False
    copy_of: int | None = None
    is_normal: bool = False

    def sample(self, rng: np.random.Generator, count: int, inflation: float = 1.0) -> np.ndarray:
        """Return draws from the normal approximation, with its scale multiplied by `inflation`."""
        noise = inflation * rng.standard_normal((count, self.root.shape[-1]))
        return self.position + (noise * self.root if self.root.ndim == 1 else noise @ self.root.T)


@dataclass(frozen=True, eq=False)
class ModeSearch:
    """The result of `find_modes`.

    Attributes:
        modes: In descending order of mass. It is empty if the search was skipped, or if there is
            no regular maximum, as in a centered hierarchy.
        irregular: The highest endpoints of the other basins: on a boundary, a ridge or a funnel.
        is_unimodal: Whether the search was skipped, because a second mode is impossible.
        is_exhaustive: False if relevant modes were still appearing when the budget ended.
        unconverged_count: The runs that reached no mode.
        failure: The text of a warning, if a callback that raised has aborted the search.
    """

    target: LogDensity
    fixed: Values
    modes: tuple[Mode, ...] = ()
    irregular: Endpoints | None = None
    is_unimodal: bool = False
    is_exhaustive: bool = True
    gradient_count: int = 0
    unconverged_count: int = 0
    failure: str = ""
    _symmetry: Symmetry | None = None

    @property
    def symmetry(self) -> str | None:
        """How the heaviest symmetric copies differ, if there are any."""
        return self._symmetry.description if self._symmetry else None

    @property
    def symmetry_remedy(self) -> str | None:
        return self._symmetry.remedy if self._symmetry else None

    @cached_property
    def weights(self) -> np.ndarray:
        """The estimated fraction of the mass in each mode."""
        log_masses = np.array([mode.log_mass for mode in self.modes])
        return np.exp(log_masses - np.logaddexp.reduce(log_masses))

    def get_distinct_modes(self, min_weight: float = MIN_WEIGHT) -> list[tuple[Mode, float]]:
        """Return modes with their weights, in descending order. Symmetric copies count as one."""
        originals = [k if x.copy_of is None else x.copy_of for k, x in enumerate(self.modes)]
        weights = np.bincount(np.array(originals, int), self.weights)
        order = [k for k in np.argsort(-weights, kind="stable") if self.modes[k].copy_of is None]
        return [(self.modes[k], float(weights[k])) for k in order if weights[k] >= min_weight]

    def describe_modes(self, min_weight: float = MIN_WEIGHT) -> str:
        """Return a list of the distinct modes with their weights, for a warning."""
        distinct = self.get_distinct_modes(min_weight)
        modes = [mode for mode, _ in distinct[:MAX_LISTED_MODES]]
        parts = [
            f"{weight:.0%} {'near' if len(mode.starts) else 'in a wider component around'} {text}"
            for (mode, weight), text in zip(distinct, self.describe_positions(modes), strict=False)
        ]
        remainder = len(distinct) - len(modes)
        return "; ".join(parts + [f"and {remainder} more"] * (remainder > 0))

    def describe_positions(self, modes: list[Mode]) -> list[str]:
        """Return for each mode the constrained values of the elements that differ the most."""
        if not modes:
            return []
        target, fixed = self.target, self.fixed
        points = [compute_mode_values(target, fixed, x.position).parameters for x in modes]
        maps, labels = get_coordinate_maps(target, fixed), get_free_labels(target, fixed)
        values = [
            np.concatenate([point[name].ravel()[x.free_elements] for name, x in maps.items()])
            for point in points
        ]
        sd = np.min([np.linalg.norm(x.root.reshape(len(labels), -1), axis=1) for x in modes], 0)
        distance = np.ptp([x.position for x in modes], axis=0) / np.where(sd > 0, sd, 1)
        columns = np.sort(np.argsort(-distance, kind="stable")[:MAX_LISTED_ELEMENTS])
        return [", ".join(f"{labels[k]} = {row[k]:.4g}" for k in columns) for row in values]


def find_modes(
    target: LogDensity, rng: np.random.Generator, fixed: Values = MappingProxyType({})
) -> ModeSearch:
    """Search for the modes of the posterior density of the unconstrained position.

    Args:
        target: The model and its data.
        rng: The source of the candidates.
        fixed: Constrained values of some parameters, which must include every discrete one.
    """
    dimension = target.program.get_dimension(fixed)
    if not dimension or is_unimodal(target, "unconstrained", fixed):
        return ModeSearch(target, fixed, is_unimodal=True)
    start, is_free = np.zeros(dimension), np.ones(dimension, bool)
    if target.bare_density:
        values = target.get_initial_values(None)
        if target.bare_density.supports:
            start = np.asarray(target.unconstrain_values(values), float)
        else:
            start = np.concatenate([np.ravel(values[k]) for k in target.program.get_slices(fixed)])
    if fixed:
        return find_objective_modes(Objective(target, "unconstrained", fixed), rng, start, is_free)
    sampler = CandidateSampler(target, fixed, start, is_free)
    return run_search(partial(LocalOptimizer.from_target, target), sampler, rng, True)


def find_objective_modes(
    objective: Objective, rng: np.random.Generator, start: np.ndarray, is_free: np.ndarray
) -> ModeSearch:
    """Search any objective over the coordinates that are free, with no proof to skip it."""
    target, kind, fixed = objective.target, objective.kind, objective.fixed
    sampler = CandidateSampler(target, fixed, start, is_free, kind != "likelihood")
    build = partial(LocalOptimizer.from_objective, objective, is_free=is_free)
    return run_search(build, sampler, rng, kind == "unconstrained" and bool(is_free.all()))


def run_search(
    build_optimizer: Callable[[np.ndarray, np.ndarray], LocalOptimizer],
    sampler: CandidateSampler,
    rng: np.random.Generator,
    is_for_mass: bool,
    convert_modes: Callable[[list[Mode]], list[Mode]] = list,
) -> ModeSearch:
    """A model with no gradient, or whose callback raises at a candidate, gets an empty result.

    `convert_modes` maps modes from the coordinates of the optimizer to those of the program.
    """
    target = sampler.target
    try:
        with attribute_errors(target.program, target.arguments), limit_blas_threads():
            optimizer = build_optimizer(sampler.scale, sampler.is_constrained)
            return _collect_modes(optimizer, sampler, rng, is_for_mass, convert_modes)
    except CallbackError as error:
        failure = f"The search for modes was aborted, so a higher mode may be missing. {error}"
        return ModeSearch(target, sampler.fixed, failure=failure)
    except EntryError:
        return ModeSearch(target, sampler.fixed)


def _collect_modes(
    optimizer: LocalOptimizer,
    sampler: CandidateSampler,
    rng: np.random.Generator,
    is_for_mass: bool,
    convert_modes: Callable[[list[Mode]], list[Mode]],
) -> ModeSearch:
    target, fixed = sampler.target, sampler.fixed
    with np.errstate(all="ignore"):
        if not (basins := find_basins(optimizer, sampler, rng)):
            return ModeSearch(target, fixed, gradient_count=optimizer.gradient_count)
        modes = _build_modes(optimizer, basins, sampler.is_free)
        is_irregular = ~np.isin(np.arange(len(basins.maxima.value)), list(modes))
        ranked = sorted(modes.values(), key=lambda mode: -mode.log_mass)
        if is_for_mass and ranked and ranked[0].root.ndim == 2:
            ranked += _build_wide_modes(optimizer, ranked, rng)
            ranked[0] = replace(ranked[0], is_normal=_is_normal(optimizer, ranked[0], rng))
            ranked.sort(key=lambda mode: -mode.log_mass)
    ranked, symmetry = convert_modes(ranked), None
    # A density with no observations has no pointwise terms, so its equal modes count as distinct.
    if len(ranked) > 1 and (target.model.likelihood or not is_for_mass):
        relevant = [x for x in ranked if x.log_mass > ranked[0].log_mass - MAX_COPY_DEPTH]
        relevant = relevant if is_for_mass else ranked
        positions = np.array([mode.position for mode in relevant])
        heights = np.array([x.log_density if len(x.starts) else np.nan for x in relevant])
        originals, symmetry = find_copies(target, fixed, positions, heights)
        ranked[: len(relevant)] = [
            replace(mode, copy_of=k) for mode, k in zip(relevant, originals, strict=True)
        ]
    return ModeSearch(
        target,
        fixed,
        tuple(ranked),
        take_endpoints(basins.maxima, is_irregular),
        is_exhaustive=basins.is_exhaustive or len(ranked) <= 1,
        gradient_count=optimizer.gradient_count,
        unconverged_count=int(is_irregular[basins.labels].sum()),
        _symmetry=symmetry,
    )


def _build_modes(optimizer: LocalOptimizer, basins: Basins, is_free: np.ndarray) -> dict[int, Mode]:
    """Return the regular maxima, by the index of their basin."""
    maxima, dimension = basins.maxima, len(is_free)
    has_stopped = maxima.termination != Termination.MAX_EVALUATIONS
    is_resolved = is_resolved_scale(maxima.position, maxima.scale).all(1)
    rows = np.flatnonzero(has_stopped & is_resolved & (maxima.value > -np.inf))
    if dimension <= (MAX_HESSIAN_DIMENSION if len(rows) > 1 else MAX_DENSE_DIMENSION):
        rows = rows[: min(MAX_MODE_COUNT, MAX_HESSIAN_SIZE // dimension**2)]
        roots, is_regular = estimate_roots(optimizer, take_endpoints(maxima, rows), is_free)
    else:
        roots = maxima.scale[rows] * is_free
        is_regular = maxima.termination[rows] == Termination.CONVERGED
    box_labels = basins.labels[basins.sources == Source.BOX]
    return {
        k: Mode(
            maxima.position[k].astype(get_real_dtype()),
            float(maxima.value[k]),
            root,
            _compute_log_mass(maxima.value[k], root[is_free]),
            basins.starts[basins.labels == k],
            bool(2 * (box_labels == k).sum() > len(box_labels)),
        )
        for k, root in zip(rows[is_regular].tolist(), roots[is_regular], strict=True)
    }


def _is_normal(optimizer: LocalOptimizer, mode: Mode, rng: np.random.Generator) -> bool:
    """Compare the density with its normal approximation, at overdispersed draws from that."""
    noise = NORMAL_CHECK_INFLATION * rng.standard_normal((NORMAL_CHECK_COUNT, mode.root.shape[1]))
    actual = mode.log_density - optimizer.evaluate(mode.position + noise @ mode.root.T).value
    return np.allclose(actual, (noise**2).sum(1) / 2, rtol=NORMAL_CHECK_TOLERANCE, atol=1)


def _build_wide_modes(
    optimizer: LocalOptimizer, ranked: list[Mode], rng: np.random.Generator
) -> list[Mode]:
    """Return the wider components around the heaviest mode that have no maximum of their own."""
    position, no_starts, modes = ranked[0].position, ranked[0].starts[:0], []
    for height, root in find_wide_components(optimizer, position, ranked[0].root, rng):
        log_mass = _compute_log_mass(height, root)
        if not any(
            abs(np.linalg.solve(root, other.position - position)).max() < SAME_COMPONENT_DISTANCE
            and abs((other.log_mass - other.log_density) - (log_mass - height)) < len(position)
            for other in ranked[1:]
        ):
            modes.append(Mode(position, height, root, log_mass, no_starts))
    return modes


def _compute_log_mass(log_density: float, root: np.ndarray) -> float:
    log_det = np.log(root).sum() if root.ndim == 1 else np.linalg.slogdet(root)[1]
    return float(log_density + log_det + len(root) / 2 * math.log(2 * math.pi))
