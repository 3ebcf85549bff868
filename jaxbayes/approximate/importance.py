"""Draws from a normal approximation, and its importance-sampling diagnostics."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from jaxbayes.errors import WARNING_KEY, Error, issue_recorded_warning, validate_integer
from jaxbayes.memory import count_bytes, require_memory
from jaxbayes.model import LogDensity
from jaxbayes.random import generate_key_data
from jaxbayes.results.draws import Draws

RANDOM_STREAM = 0x6C6170
MIN_WEIGHT_COUNT = 1000
"""Fewer weights give an unstable estimate of the Pareto k."""
PROPOSALS_PER_DRAW = 8
"""When resampling, so that few draws are repeated."""
MAX_PROPOSAL_ROUNDS = 100
MAX_PARETO_K = 0.7
"""Vehtari et al. (2024)."""
MIN_EFFICIENCY = 0.2
NORMAL_TAIL_MASS = 0.001
"""The mass of the normal outside the ellipsoid where the search of the tails starts."""
MAX_POSTERIOR_TAIL_MASS = 0.05
"""The limit on the mass of the posterior outside that ellipsoid."""
ACCURATE_EFFICIENCY, ACCURATE_TAIL_MASS = 0.95, 0.01
"""Within both limits a high k is ignored. It measures only the shape of the weights' tail, and is
near 1 for a posterior as mildly skewed as the log of a Gamma(16) variable."""


class WeightedDraws(NamedTuple):
    """Draws with nonzero posterior density, and the diagnostics of their importance weights.

    Attributes:
        efficiency: The effective sample size for each draw.
        tail_mass: The fraction of the posterior outside the bulk of the approximation.
        log_mass: The log of the mean weight, with that tail included.
    """

    values: dict[str, np.ndarray]
    log_weight: np.ndarray
    efficiency: float
    tail_mass: float
    log_mass: float

    @property
    def pareto_k(self) -> float:
        return _estimate_pareto_k(np.exp(self.log_weight - self.log_weight.max()))


@dataclass(frozen=True, eq=False)
class ImportanceSampler:
    """An approximate posterior that is an affine map of a standard normal vector z.

    Attributes:
        method: The value of `attrs["method"]` in the draws.
        title: The name of the approximation in warnings.
        dimension: The length of z.
        evaluate: Maps z of shape `(count, dimension)` to the recorded values and the log posterior
            density, up to a constant, each with the leading axes `(1, count)`.
        remedy: What to do if the approximation is poor.
    """

    target: LogDensity
    method: str
    title: str
    dimension: int
    evaluate: Callable[[np.ndarray], tuple[dict[str, np.ndarray], np.ndarray]]
    remedy: str = "Use jb.sample."

    def sample(self, seed: int, draw_count: int, resample: bool, warning: str = "") -> Draws:
        """Draws as one chain. They record `warning`, and any failure of the diagnostics."""
        draw_count = validate_integer("draws", draw_count)
        rng = np.random.default_rng(generate_key_data(seed, RANDOM_STREAM))
        size = max(draw_count * (PROPOSALS_PER_DRAW if resample else 1), MIN_WEIGHT_COUNT)
        pool = self.draw_weighted(rng, size)
        attrs = {
            "method": self.method,
            "seed": int(seed),
            "pareto_k": pool.pareto_k,
            "efficiency": pool.efficiency,
        }
        failure = self.describe_failure(pool, size / draw_count if resample else 1)
        if message := f"{warning} {failure}".strip():
            attrs[WARNING_KEY] = message
        issue_recorded_warning(attrs)
        indices = np.arange(draw_count)
        if resample:
            indices = _resample_systematic(rng, pool.log_weight, draw_count)
        variables = {k: pool.values[k][None, indices] for k in self.target.program.recorded}
        stats = {} if resample else {"log_weight": pool.log_weight[None, indices]}
        return Draws.from_target(self.target, variables, stats, attrs)

    def draw_weighted(
        self, rng: np.random.Generator, size: int = MIN_WEIGHT_COUNT
    ) -> WeightedDraws:
        """`size` draws with their diagnostics."""
        # The proposals, their positions and weights, and three copies of their values.
        require_memory(
            3 * size * (count_bytes(self.target.program.recorded) + 8 * self.dimension + 16),
            f"{size:,} draws from the approximation",
            "Request fewer draws.",
        )
        values, log_weight, support_fraction = self._draw_proposals(rng, size)
        weights = np.exp(log_weight - log_weight.max())
        efficiency = float(support_fraction * weights.mean() ** 2 / np.mean(weights**2))
        log_mass = np.logaddexp.reduce(log_weight) + math.log(support_fraction / size)
        log_tail_mass = self._estimate_log_tail_mass(rng, min(size, MIN_WEIGHT_COUNT))
        log_mass = float(np.logaddexp(log_mass, log_tail_mass))
        tail_mass = math.exp(log_tail_mass - log_mass)
        return WeightedDraws(values, log_weight, efficiency, tail_mass, log_mass)

    def describe_failure(self, pool: WeightedDraws, proposals_per_draw: float = 1) -> str:
        """The text of the `ConvergenceWarning`, or `""` if every diagnostic is within its limit."""
        is_accurate = pool.efficiency > ACCURATE_EFFICIENCY and pool.tail_mass < ACCURATE_TAIL_MASS
        if (
            (pool.pareto_k > MAX_PARETO_K and not is_accurate)
            or pool.efficiency * proposals_per_draw < MIN_EFFICIENCY
            or pool.tail_mass > MAX_POSTERIOR_TAIL_MASS
        ):
            return (
                f"The {self.title} is poor. Its importance weights have a Pareto k of "
                f"{pool.pareto_k:.2f} (it should be below {MAX_PARETO_K}) and an efficiency of "
                f"{pool.efficiency:.0%}, and about {pool.tail_mass:.0%} of the posterior lies "
                f"outside its central {1 - NORMAL_TAIL_MASS:.1%} region. {self.remedy}"
            )
        return ""

    def _draw_proposals(
        self, rng: np.random.Generator, size: int
    ) -> tuple[dict[str, np.ndarray], np.ndarray, float]:
        """Draws with nonzero posterior density, their log weights, and the acceptance rate."""
        accepted, count = [], 0
        for round_count in range(1, MAX_PROPOSAL_ROUNDS + 1):
            z = rng.standard_normal((size, self.dimension))
            values, log_density = self.evaluate(z)
            log_weight = log_density + (z**2).sum(1) / 2
            is_inside = np.isfinite(log_weight)
            accepted.append(jax.tree.map(lambda x, keep=is_inside: x[keep], (values, log_weight)))
            if (count := count + is_inside.sum()) >= size:
                values, log_weight = jax.tree.map(lambda *x: np.concatenate(x)[:size], *accepted)
                return values, log_weight, count / (round_count * size)
        raise Error(
            f"Almost every draw from the approximation falls where the posterior is zero. "
            f"{self.remedy}"
        )

    def _estimate_log_tail_mass(self, rng: np.random.Generator, count: int) -> float:
        """The log of the posterior mass far from the center, in the units of the mean weight.

        Weights do not detect regions with no draws, such as a heavy tail or another mode. So these
        draws have uniform directions, and radii from a Pareto distribution.
        """
        from scipy.special import chdtri

        d = self.dimension
        z, shape = rng.standard_normal((count, d)), math.sqrt(d)
        excess = rng.exponential(1 / shape, count)
        log_radius = math.log(chdtri(d, NORMAL_TAIL_MASS)) / 2 + excess
        z *= (np.exp(log_radius) / np.linalg.norm(z, axis=1))[:, None]
        log_density = self.evaluate(z)[1][0]
        log_sphere = (1 - d / 2) * math.log(2) - math.lgamma(d / 2)  # Its area over (2π)^(d/2).
        log_weight = log_density + log_sphere + d * log_radius + shape * excess - math.log(shape)
        return np.logaddexp.reduce(log_weight[np.isfinite(log_weight)]) - math.log(len(z))


def _estimate_pareto_k(weights: np.ndarray) -> float:
    """ArviZ's estimate. Weights that are almost equal have no tail, only rounding error."""
    from arviz_stats.base import array_stats

    if np.median(weights) > 0.99:
        return -math.inf
    if np.count_nonzero(weights) < 3 * math.sqrt(len(weights)):
        return math.inf
    return float(array_stats.pareto_khat(weights[None], r_eff=1.0, tail="right"))


def _resample_systematic(
    rng: np.random.Generator, log_weight: np.ndarray, count: int
) -> np.ndarray:
    """Systematic resampling, of weights that are capped at √n times their mean (Ionides 2008)."""
    weights = np.exp(log_weight - log_weight.max())
    cumulative = np.minimum(weights, weights.mean() * math.sqrt(len(weights))).cumsum()
    thresholds = (np.arange(count) + rng.random()) / count * cumulative[-1]
    return rng.permutation(np.searchsorted(cumulative, thresholds))
