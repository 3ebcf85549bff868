"""The result of `fit_variational`."""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
from jax import Array

from jaxbayes.approximate.importance import MIN_WEIGHT_COUNT, ImportanceSampler
from jaxbayes.approximate.variational.angles import get_angle_indices
from jaxbayes.approximate.variational.families import DenseNormal, Normal, draw_matched_noise
from jaxbayes.arrays import get_real_dtype
from jaxbayes.errors import warn
from jaxbayes.likelihood.integration_check import describe_integration_error
from jaxbayes.memory import count_bytes, require_memory
from jaxbayes.model import DensityArguments, LogDensity
from jaxbayes.model.packing import flatten_values
from jaxbayes.model.reparameterized_density import ReparameterizedDensity
from jaxbayes.random import generate_key_data
from jaxbayes.results.draws import Draws
from jaxbayes.results.effects import restore_effects
from jaxbayes.results.intervals import compute_tail_probability
from jaxbayes.results.pointwise import map_over_draws
from jaxbayes.results.tables import Tabulated, build_interval_columns, build_table

if TYPE_CHECKING:
    import pandas as pd

ELBO_STREAM, DIAGNOSTIC_STREAM, SUMMARY_STREAM = range(1, 4)
SUMMARY_DRAW_COUNT, MAX_SUMMARY_DIMENSION = 4000, 1000
"""The Monte Carlo error of a 2.5% quantile is then 0.04 standard deviations. Larger models use
`MIN_WEIGHT_COUNT` draws, which doubles it."""


@dataclass(frozen=True, eq=False, repr=False)
class VariationalFit(Tabulated):
    """The result of `jb.fit_variational`: a normal distribution in unconstrained coordinates.

    Reading `mean`, `sd` or `summary()`, or printing the fit, runs the importance-sampling check of
    `sample`, and warns with `jb.ConvergenceWarning` if the approximation is poor.

    Attributes:
        covariance_type: `"diagonal"`, `"low-rank"` or `"dense"`.
        status: `"converged"` or `"not converged"`, for the maximization of the ELBO.
        message: The warning that the fit issued, if any.
        gradient_count: The number of gradients of the log density that the fit evaluated.
    """

    target: LogDensity
    covariance_type: str
    status: str
    message: str
    gradient_count: int
    _seed: int
    _normal: Normal
    _centering: np.ndarray

    @property
    def elbo(self) -> float:
        """The evidence lower bound, E[log p(y, θ) − log q(θ)], from 1,000 independent draws."""
        return float(self._log_ratios.mean())

    @property
    def elbo_error(self) -> float:
        """The Monte Carlo standard error of `elbo`."""
        with np.errstate(invalid="ignore"):
            return float(self._log_ratios.std(ddof=1) / math.sqrt(len(self._log_ratios)))

    @property
    def pareto_k(self) -> float:
        """The Pareto k of the importance weights. Above 0.7 their tail is heavy."""
        return self._diagnostics[0]

    @property
    def mean(self) -> dict[str, np.ndarray]:
        """The mean of each parameter and derived value, on its constrained scale."""
        self._warn_of_failure()
        return self._moments[0]

    @property
    def sd(self) -> dict[str, np.ndarray]:
        """The standard deviation of each parameter and derived value, on its constrained scale."""
        self._warn_of_failure()
        return self._moments[1]

    def summary(self, level: float = 0.95) -> "pd.DataFrame":
        """A table of the mean, the sd and an equal-tailed credible interval of each element."""
        tail = compute_tail_probability(level)
        self._warn_of_failure()
        values = self._draw_values()
        bounds = [np.quantile(x, [tail, 1 - tail], 0).reshape(2, -1) for x in values.values()]
        low, high = np.concatenate(bounds, 1)
        return build_table(
            self.target.get_labels(*values),
            mean=flatten_values({name: x.mean(0) for name, x in values.items()}),
            sd=flatten_values({name: x.std(0) for name, x in values.items()}),
            **build_interval_columns(low, high, level),
        )

    def sample(self, *, seed: int, draws: int = 1000, resample: bool = False) -> Draws:
        """Independent draws from the approximation, on the constrained scale, as one chain.

        The arguments, the diagnostics in `attrs` and the warning are those of `Laplace.sample`.
        `stats["log_weight"]` is log p(y, θ) − log q(θ). Marginalized parameters are drawn given
        the others.
        """
        warning = f"{self.message} {self._integration_warning}".strip()
        result = self._sampler.sample(seed, draws, resample, warning)
        return result if self.target.joint is self.target else restore_effects(result, seed)

    def _get_heading(self) -> list[str]:
        lines = [
            f"Variational fit with a {self.covariance_type} covariance: {self.status}",
            self.message,
            f"ELBO {self.elbo:.2f} ± {self.elbo_error:.2f}, Pareto k {self.pareto_k:.2f}",
        ]
        return [line for line in lines if line]

    @property
    def _sampler(self) -> ImportanceSampler:
        richer = "" if isinstance(self._normal, DenseNormal) else 'covariance="dense" or '
        return ImportanceSampler(
            self.target,
            "variational",
            "variational approximation",
            len(self._normal.mean),
            self._evaluate_one_period,
            f"Use {richer}jb.sample.",
        )

    @cached_property
    def _diagnostics(self) -> tuple[float, str]:
        pool = self._sampler.draw_weighted(self._create_generator(DIAGNOSTIC_STREAM))
        return pool.pareto_k, self._sampler.describe_failure(pool)

    @cached_property
    def _log_ratios(self) -> np.ndarray:
        self._require_draw_memory(MIN_WEIGHT_COUNT)
        shape = MIN_WEIGHT_COUNT, len(self._normal.mean)
        z = self._create_generator(ELBO_STREAM).standard_normal(shape)
        log_ratios = self._evaluate_standardized(z)[1][0] + np.einsum("nd,nd->n", z, z) / 2
        return np.where(np.isnan(log_ratios), -np.inf, log_ratios)

    @cached_property
    def _moments(self) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        values = self._draw_values().items()
        return {name: x.mean(0) for name, x in values}, {name: x.std(0) for name, x in values}

    @cached_property
    def _integration_warning(self) -> str:
        """The importance weights do not show the error of an integral over marginalized effects."""
        if self.target.joint is self.target:
            return ""
        values = self._draw_values()
        parameters = {name: values[name][None] for name in self.target.program.variables}
        return describe_integration_error(self.target, parameters)

    def _warn_of_failure(self) -> None:
        if failure := f"{self._integration_warning} {self._diagnostics[1]}".strip():
            warn(failure)

    def _draw_values(self) -> dict[str, np.ndarray]:
        """Draws with matched moments, so an unconstrained element has its exact mean."""
        dimension = len(self._normal.mean)
        count = SUMMARY_DRAW_COUNT if dimension <= MAX_SUMMARY_DIMENSION else MIN_WEIGHT_COUNT
        self._require_draw_memory(count)
        z = draw_matched_noise(self._create_generator(SUMMARY_STREAM), count, dimension)
        values, log_density = self._evaluate_standardized(z)
        is_inside = np.isfinite(log_density)
        return {k: values[k][is_inside].astype(float) for k in self.target.program.recorded}

    def _require_draw_memory(self, count: int) -> None:
        # The noise, its transform and the positions, and two copies of the values.
        row_bytes = 24 * len(self._normal.mean) + 2 * count_bytes(self.target.program.recorded)
        request = f"{count:,} draws from the approximation"
        require_memory(count * row_bytes, request, "Hide large derived values with a leading _.")

    def _create_generator(self, stream: int) -> np.random.Generator:
        return np.random.default_rng(generate_key_data(self._seed, stream))

    def _evaluate_one_period(self, z: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Exclude the periodic copies of an angle, which the search of the tails would count."""
        values, log_density = self._evaluate_standardized(z)
        if (angles := get_angle_indices(self.target)).size:
            log_density[0, (abs(self._normal.apply_root(z)[:, angles]) > np.pi).any(1)] = -np.inf
        return values, log_density

    def _evaluate_standardized(self, z: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The recorded values, and the log density of z times (2π)^(d/2)."""
        density, arguments = ReparameterizedDensity.from_target(self.target)
        compiled = self.target.program.get_batched(
            (_evaluate_position, density), partial(_evaluate_position, density)
        )
        positions = (self._normal.mean + self._normal.apply_root(z)).astype(get_real_dtype())
        values, log_density = map_over_draws(
            compiled,
            (positions[None], np.broadcast_to(self._centering, (1, len(z), len(self._centering)))),
            arguments.density,
        )
        log_volume = self._normal.log_determinant + z.shape[1] / 2 * math.log(2 * math.pi)
        return values, log_density.astype(float) + log_volume


def _evaluate_position(
    density: ReparameterizedDensity, draw: tuple[Array, Array], arguments: DensityArguments
) -> tuple[dict[str, Array], Array]:
    position, centering = draw
    trace = density.trace_position(position, arguments, centering)[0]
    return trace.recorded, trace.compute_log_density()
