"""Candidate starts for the search for modes: from a box, from the priors and from the data."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxbayes import distributions as dist
from jaxbayes import supports
from jaxbayes._jaxpr.compilation import jit_for_single_use
from jaxbayes._jaxpr.mapping import map_in_batches
from jaxbayes.arrays import Numbers, get_real_dtype
from jaxbayes.distributions import Distribution
from jaxbayes.errors import Error
from jaxbayes.model import DensityArguments, LogDensity, Program, Trace, Values
from jaxbayes.model.failures import attribute_errors
from jaxbayes.model.packing import pack
from jaxbayes.optimize.coordinates import get_angle_mask, get_constrained_mask, get_coordinate_maps
from jaxbayes.random import wrap_key_data
from jaxbayes.supports.scalars import wrap_angle

BOX_RADIUS = 2.0
"""The half-width of the box of unconstrained initial values, as in Stan."""
PRIOR_INFLATIONS = 0.7, 2.5
"""The range of the factor on the scale of a prior's normal approximation. Large ones cover its
tails, and small ones favor narrow modes."""
MAX_LOG_SCALE = 3.0
"""The bound on that scale for a logarithm or a logit. A vaguer prior gives only overflow."""
LOGISTIC_SCALE = 1.8
"""The standard deviation of the logit of a uniform variable."""
WIDE_SPREADS, WIDE_LOG_SPREADS = (0.3, 300.0), (1.0, 4.0)
"""Without a proper prior, a candidate's spread is log-uniform in this range: for real
coordinates, and for logarithms or logits."""
MAX_SOLVER_SPREAD = 3.0
"""A solver takes its greatest number of steps at extreme values."""
MAX_OBSERVATION_COUNT = 1024
PRIOR_BATCH_SIZE = 128
LOCATION_SCALE = dist.Normal, dist.StudentT, dist.Cauchy, dist.Logistic, dist.Laplace


class Source(enum.IntEnum):
    """Where a candidate comes from."""

    BOX = 0
    PRIOR = 1
    """A prior draw. Coordinates with no proper prior are as in `WIDE`."""
    WIDE = 2
    DATA = 3
    """Real coordinates are observed values, since the modes of a location lie among those."""


PRIOR_CYCLE = np.array([*Source, Source.BOX, Source.PRIOR, Source.PRIOR, Source.PRIOR])
DATA_CYCLE = np.array([Source.DATA, Source.PRIOR, Source.DATA, *Source, Source.PRIOR])
"""The sources of successive candidates: with proper priors, and without."""


class PriorApproximation(NamedTuple):
    """A normal approximation of the constant priors, by unconstrained coordinate.

    Attributes:
        scale: NaN where none is known.
        box_center: The center, except that a vague prior on a scale does not move it above 0.
    """

    center: Numbers
    scale: Numbers
    box_center: Numbers


def approximate_prior_box(target: LogDensity) -> tuple[np.ndarray, np.ndarray]:
    """Return a center and a scale of at most 1 for each coordinate, from the constant priors."""
    _, scale, center = _approximate_priors(target)
    return np.array(center), np.fmin(scale, 1)


def generate_fallback_starts(start: np.ndarray, is_free: np.ndarray) -> Iterator[np.ndarray]:
    """Yield `start`, then points at many distances from it, for where it is not finite."""
    yield start
    rng = np.random.default_rng(0)
    for size in (1, 0.1, 3, 10, 30, 1e3, 1e-4, 1e6) if is_free.any() else ():
        for direction in (1, -1, *rng.normal(size=(6, len(start)))):
            yield (start + size * direction * is_free).astype(start.dtype)


@dataclass(frozen=True, eq=False)
class CandidateSampler:
    """Draws positions of the parameters that are not fixed.

    Attributes:
        start: The values of the coordinates that are not free. For a `Density`, it is the center.
        uses_priors: Whether the objective has the priors in it, so that they confine its modes.
    """

    target: LogDensity
    fixed: Values
    start: np.ndarray
    is_free: np.ndarray
    uses_priors: bool = True

    @cached_property
    def is_constrained(self) -> np.ndarray:
        return get_constrained_mask(self.target, self.fixed)

    @cached_property
    def scale(self) -> np.ndarray:
        """The scale of the box."""
        return np.fmin(self._prior.scale, 1)

    def sample(self, rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return `count` positions, and the `Source` of each."""
        center, scale, box_center = self._prior
        is_flat, is_constrained = _get_flat_mask(self.target, self.fixed), self.is_constrained
        favors_data = self.observations.size and (is_flat.any() or not self.uses_priors)
        sources = np.resize(DATA_CYCLE if favors_data else PRIOR_CYCLE, count)
        source, shape = sources[:, None], (count, len(center))
        noise, uniform = rng.standard_normal(shape), rng.random(shape)
        level = rng.random((count, 1))

        box = box_center + self.scale * BOX_RADIUS * (2 * uniform - 1)
        prior_scale = np.where(is_constrained, np.minimum(scale, MAX_LOG_SCALE), scale)
        from_prior = center + prior_scale * _interpolate_log(PRIOR_INFLATIONS, level) * noise
        spreads = (_interpolate_log(x, level) for x in self._get_spread_ranges())
        wide_scale = np.where(is_constrained, *spreads) * (self.scale if self.uses_priors else 1)
        is_wide = is_flat | (source == Source.WIDE) & ~(self.uses_priors & is_constrained)
        positions = np.where(np.isnan(scale), box, from_prior)
        positions = np.where(is_wide, box_center + wide_scale * noise, positions)
        if _needs_exact_draws(self.target):
            rows = sources == Source.PRIOR
            positions[rows] = self._sample_priors(rng, positions[rows])
        if self.observations.size:
            rows = sources == Source.DATA
            positions[rows] = self._scale_to_data(uniform[rows], level[rows])
        positions = np.where(source == Source.BOX, box, positions)
        return np.where(self.is_free, positions, self.start), sources

    def wrap_angles(self, positions: np.ndarray) -> np.ndarray:
        """Move angles into one period, whose ends are not at ±π, where a mode may well lie."""
        is_angle = get_angle_mask(self.target, self.fixed)
        return np.where(is_angle, wrap_angle(positions - 1) + 1, positions)

    def _scale_to_data(self, uniform: np.ndarray, level: np.ndarray) -> np.ndarray:
        """Real coordinates are observations. Scales are near their spread, or nearer to 1."""
        observations, maps = self.observations, get_coordinate_maps(self.target, self.fixed)
        is_logarithm = np.concatenate([x.is_logarithm for x in maps.values()])
        log_spread = np.log(observations.std() or 1) * np.minimum(3 * level, 1)
        constrained = 2 * uniform - 1 + is_logarithm * (log_spread - 0.5)
        locations = observations[(uniform * len(observations)).astype(int)]
        return np.where(self.is_constrained, constrained, locations)

    @cached_property
    def observations(self) -> np.ndarray:
        """Finite observed values, thinned to about `MAX_OBSERVATION_COUNT` for each entry."""
        target = self.target
        arrays = [np.ravel(target.data[k]) for k in target.model.likelihood if k in target.data]
        values = np.concatenate([[], *(x[:: 1 + len(x) // MAX_OBSERVATION_COUNT] for x in arrays)])
        return values[np.isfinite(values)]

    @cached_property
    def _prior(self) -> PriorApproximation:
        prior = _approximate_priors(self.target)
        if self.target.bare_density:
            return PriorApproximation(self.start, np.full(len(self.start), np.nan), self.start)
        indices = _get_indices(self.target.program, self.fixed)
        return PriorApproximation(*(x[indices] for x in prior))

    def _get_spread_ranges(self) -> tuple[tuple[float, float], tuple[float, float]]:
        replay = self.target.program.entries.replay
        if replay is not None and replay.has_solvers:
            return (1.0, MAX_SOLVER_SPREAD / 2), (WIDE_SPREADS[0], MAX_SOLVER_SPREAD)
        return WIDE_LOG_SPREADS, WIDE_SPREADS

    def _sample_priors(self, rng: np.random.Generator, positions: np.ndarray) -> np.ndarray:
        """Replace the parameters that have proper priors by ancestral draws."""
        program, arguments = self.target.program, self.target.arguments
        function = jax.vmap(partial(_sample_position, program), (None, None, 0))
        compiled = program.get_or_build(_sample_position, lambda: jit_for_single_use(function))
        key_data = rng.integers(2**32, size=(len(positions), 2), dtype=np.uint32)
        rows = positions.astype(get_real_dtype()), key_data
        with attribute_errors(program, arguments):
            sample_batch = partial(compiled, arguments, dict(self.fixed))
            draws = map_in_batches(sample_batch, rows, PRIOR_BATCH_SIZE)
        return np.where(np.isfinite(draws), draws, positions)


def _interpolate_log(bounds: tuple[float, float], level: np.ndarray) -> np.ndarray:
    return bounds[0] * (bounds[1] / bounds[0]) ** level


def _sample_position(
    program: Program, arguments: DensityArguments, fixed: Values, row: tuple[Array, Array]
) -> Array:
    position, key = row[0], wrap_key_data(row[1])
    parts = {name: position[part] for name, part in program.get_slices(fixed).items()}
    indices = {name: index for index, name in enumerate(parts)}

    def get_value(name: str, prior: Distribution) -> Any:
        if name in fixed:
            return fixed[name]
        try:
            value = prior.sample(jax.random.fold_in(key, indices[name]))
        except Error:  # The prior is flat, or a Custom without `sample`.
            shape = program.variables[name].unconstrained_shape
            return prior.support.constrain(parts[name].reshape(shape))[0]
        parts[name] = prior.support.unconstrain(value)
        return value

    program.run_entries(arguments, get_value, rejects_failures=True)
    return pack(parts)


def _get_indices(program: Program, fixed: Values) -> np.ndarray:
    """Return the indices, in a full position, of the parameters that are not fixed."""
    parts = (np.r_[part] for name, part in program.get_slices().items() if name not in fixed)
    return np.concatenate([np.zeros(0, int), *parts])


def _get_families(trace: Trace) -> dict[str, type]:
    return {name: type(trace.distributions[name]) for name in trace.model.prior}


def _get_flat_mask(target: LogDensity, fixed: Values) -> np.ndarray:
    families, slices = target.inspect_trace(_get_families), target.program.get_slices(fixed)
    is_flat = [families[name] in (dist.Flat, dist.Custom) for name in slices]
    return np.repeat(is_flat, [part.stop - part.start for part in slices.values()])


def _needs_exact_draws(target: LogDensity) -> bool:
    """Whether a prior can have mass that the box and the normal approximations miss.

    Compiling a sampler takes as long as the rest of the search. Random effects need none, since
    the optimizer moves them to their hyperparameters.
    """
    families, model = target.inspect_trace(_get_families), target.model
    scale = _approximate_priors(target).scale
    return any(
        np.isnan(scale[part]).any()
        and families[name] not in (dist.Flat, dist.Dirichlet, dist.LKJ, dist.LKJCholesky)
        and not (
            families[name] in (*LOCATION_SCALE, dist.LogNormal, dist.MultivariateNormal)
            and any(parent in model.prior for parent in model.parents(name))
        )
        for name, part in target.program.get_slices().items()
    )


def _approximate_priors(target: LogDensity) -> PriorApproximation:
    def build() -> PriorApproximation:
        program = target.program
        rows = np.empty((3, program.get_dimension()))
        for name, part in program.get_slices().items():
            shape = program.variables[name].unconstrained_shape or ()
            for row, x in zip(rows, _approximate_prior(target.model.prior[name]), strict=True):
                row[part].reshape(shape)[...] = x
        return PriorApproximation(*rows)

    return target.get_or_build(_approximate_priors, build)


def _approximate_prior(prior: Any) -> PriorApproximation:
    values = prior.parameters if isinstance(prior, Distribution) else {}
    values = {name: np.asarray(x) for name, x in values.items()}
    center: Numbers
    match prior:
        case _ if isinstance(prior, (*LOCATION_SCALE, dist.LogNormal)):
            center, scale = values["loc"], values["scale"]
        case dist.Gamma():
            center, scale = np.log(values["shape"] / values["rate"]), values["shape"] ** -0.5
        case dist.InverseGamma():
            center, scale = np.log(values["scale"] / values["shape"]), values["shape"] ** -0.5
        # A large scale means only that the prior is vague.
        case dist.HalfNormal() | dist.HalfCauchy() | dist.Exponential():
            center = np.log(values["scale"] if "scale" in values else 1 / values["rate"])
            return PriorApproximation(center - 0.5, 1.0, np.minimum(center, 0))
        case dist.Uniform():
            center, scale = 0.0, LOGISTIC_SCALE
        case dist.Beta():
            a, b = values["alpha"], values["beta"]
            center, scale = np.log(a / b), np.sqrt(1 / a + 1 / b)
        case dist.Truncated() if isinstance(prior.base, LOCATION_SCALE):
            center, scale = _approximate_truncated(prior)
        case dist.Ordered() if isinstance(prior.base, LOCATION_SCALE):
            center, scale, _ = _approximate_prior(prior.base)
            indices = np.arange(prior.event_shape[0])
            center = np.sort(np.broadcast_to(center, prior.base.batch_shape))
            width = np.min(scale)
            box_center = prior.support.unconstrain(center + min(width, 1) * indices)
            center = prior.support.unconstrain(center + width * (2 * indices / len(indices) - 1))
            return PriorApproximation(center, np.where(indices, 1, max(width, 1)), box_center)
        case _:
            center, scale = 0.0, np.nan
    return PriorApproximation(center, scale, center)


def _approximate_truncated(prior: dist.Truncated) -> tuple[Numbers, Numbers]:
    """Map an interval of one scale around the base's center, kept inside the support."""
    support: Any = jax.device_get(prior.support)
    assert isinstance(support, supports.Interval)
    loc, scale, _ = _approximate_prior(prior.base)
    lower = -np.inf if support.lower is None else support.lower
    upper = np.inf if support.upper is None else support.upper
    scale = np.minimum(scale, upper - lower)
    loc, margin = np.clip(loc, lower, upper), scale / 8
    low, high = (
        support.unconstrain(np.clip(x, lower + margin, upper - margin))
        for x in (loc - scale, loc + scale)
    )
    return (low + high) / 2, abs(high - low) / 2
