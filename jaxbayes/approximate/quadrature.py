"""A posterior of a few dimensions, integrated numerically."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.arrays import get_real_dtype
from jaxbayes.data.reading import as_array
from jaxbayes.errors import (
    InputError,
    format_suggestion,
    validate_positive,
    validate_probability,
    warn,
)
from jaxbayes.integration.marginal import (
    Marginal,
    compute_continuous_marginal,
    compute_discrete_marginal,
    sample_nodes,
)
from jaxbayes.integration.posterior_integral import Estimate, PosteriorIntegral
from jaxbayes.integration.undefined import describe_nan_region
from jaxbayes.model import LogDensity, ModelLike, Program, bind, build_log_density
from jaxbayes.model.packing import unpack
from jaxbayes.results.comparison import IntegratedPosterior
from jaxbayes.results.draws import UnknownNameError
from jaxbayes.results.fit import resolve_init
from jaxbayes.results.normalization import require_normalized_priors
from jaxbayes.results.solver_failures import POINT_COUNT, check_truncation, has_rejectable_failures

if TYPE_CHECKING:
    import pandas as pd

MAX_UNREPORTED_ERROR = 0.01


def quadrature(
    model: ModelLike,
    data: Any = None,
    *,
    tolerance: float | None = None,
    effort: float = 1,
    init: Any = None,
    coords: Mapping[str, Any] | None = None,
) -> "Quadrature":
    """Integrate a posterior of up to four continuous dimensions, and sum over discrete ones.

    The rule is adaptive Gauss-Lobatto on the unconstrained scale, centred and scaled at the mode.

    Args:
        model: A `Model` or a `Density`. Discrete parameters must have finite ranges.
        data: The data.
        tolerance: The relative error to aim for. By default 1e-12, 1e-8, 1e-6 and 1e-3 in one to
            four dimensions.
        effort: A multiple of the default limit on the number of evaluations.
        init: Values of some parameters. They add starts to the search for modes.
        coords: Labels for dims.

    Raises:
        Error: The posterior is improper.

    Warns:
        ConvergenceWarning: The error is above the tolerance given, or else above 0.01; or the
            density is NaN near its mass.
    """
    tolerance = None if tolerance is None else validate_probability("tolerance", tolerance)
    effort = validate_positive("effort", effort)
    target = build_log_density(model, data, coords)
    result = Quadrature(
        target, PosteriorIntegral.from_target(target, resolve_init(target, init), tolerance, effort)
    )
    if has_rejectable_failures(target):
        piece, points, weights = sample_nodes(result._posterior)
        levels = (np.arange(POINT_COUNT) + 0.5) / POINT_COUNT
        rows = np.searchsorted(weights.cumsum(), levels * weights.sum())
        discrete = {name: x[piece[rows]] for name, x in result._posterior.joint.discrete.items()}
        check_truncation(target, points[rows].astype(get_real_dtype()), discrete)
    elif point := describe_nan_region(result._posterior.joint, result._posterior.partition.modes):
        warn(
            f"The log density is NaN beside the posterior's mass, from {point}. Quadrature counts "
            f"it as zero there. Restrict the priors to the values at which the model is defined."
        )
    attainable = min(3 * result._posterior.noise, MAX_UNREPORTED_ERROR)
    if result.error > max(tolerance or MAX_UNREPORTED_ERROR, attainable):
        warn(
            f"Quadrature stopped at a relative error of {result.error:.2g}. Raise effort=, or "
            f"write the model so that its posterior is smooth and nearer to normal."
        )
    return result


@dataclass(frozen=True, eq=False, repr=False)
class Quadrature(IntegratedPosterior):
    """The result of `jb.quadrature`. Moments and marginals are integrated when asked for."""

    target: LogDensity
    _posterior: PosteriorIntegral
    _moments: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def log_normaliser(self) -> float:
        """The log integral of the joint density as it is written, whatever its priors."""
        return self._posterior.log_total.value

    @cached_property
    def log_evidence(self) -> float:
        """The log marginal likelihood. It is refused unless every prior integrates to one."""
        require_normalized_priors(self.target, self._posterior.mode)
        return self.log_normaliser

    @property
    def error(self) -> float:
        """An estimated bound on the absolute error of the log evidence."""
        return self._posterior.log_total.error

    @property
    def mean(self) -> Mapping[str, Any]:
        """The mean of each variable: infinite where it diverges, and NaN where it is undefined."""
        return _MomentView(self, 0)

    @property
    def sd(self) -> Mapping[str, Any]:
        """The standard deviation of each variable, likewise."""
        return _MomentView(self, 1)

    @property
    def mean_error(self) -> Mapping[str, Any]:
        """An estimated bound on the error of each mean."""
        return _MomentView(self, 2)

    @property
    def sd_error(self) -> Mapping[str, Any]:
        """An estimated bound on the error of each standard deviation."""
        return _MomentView(self, 3)

    def expectation(self, function: Callable[..., Any]) -> Estimate:
        """The posterior mean of a function written like an entry: a `value` and its `error`.

        Example:
            ```python
            jb.quadrature(counts, data).expectation(lambda rate: rate > 3).value
            ```
        """
        entry, model, shapes = bind(function), self.target.model, []
        known = [*model.entries, *model.data_names]
        for name in set(entry.needs).difference(known):
            raise InputError(
                f"The function needs {name!r}, which is no variable. "
                f"{format_suggestion(name, known)}"
            )

        def compute_elements(
            program: Program, data: Any, discrete: Any, position: jax.Array
        ) -> jax.Array:
            value = jnp.asarray(
                entry(program.trace_unconstrained(position, data, discrete).values), float
            )
            shapes.append(value.shape)
            return value.ravel()

        origin, (value, error) = self._posterior.compute_moments(
            self._posterior.joint.compile(compute_elements), 1
        )
        return Estimate(*(x.reshape(shapes[0])[()] for x in (origin + value[0], error[0])))

    def marginal(self, name: str, at: Any = None) -> Marginal:
        """The marginal posterior of a scalar: its `values`, their `density`, and its `error`.

        Args:
            name: A scalar variable, or the label of an element, such as `"beta[0]"`.
            at: The values. By default, a grid over the posterior, or every value if it is discrete.
        """
        at = None if at is None else as_array("at", at).astype(float).ravel()
        if at is not None and not (at.size and np.isfinite(at).all()):
            raise InputError("at must hold one or more finite numbers.")
        variable, index = self.target.locate_scalar(name, "marginal")
        marginal = (
            compute_discrete_marginal
            if variable in self._posterior.joint.discrete
            else compute_continuous_marginal
        )
        with np.errstate(all="ignore"):
            return marginal(self._posterior, variable, index, at)

    def summary(self) -> "pd.DataFrame":
        """The mean and standard deviation of each element of each parameter, with their errors."""
        import pandas as pd

        names = self.target.model.prior
        table = np.concatenate([self._get_moments(name).reshape(4, -1) for name in names], 1)
        return pd.DataFrame(
            table.T, self.target.get_labels(*names), ["mean", "sd", "mean_error", "sd_error"]
        )

    def __repr__(self) -> str:
        return (
            f"Quadrature(log_normaliser={self.log_normaliser:.12g}, error={self.error:.1e}, "
            f"evaluations={self._posterior.integral.evaluation_count})"
        )

    def _get_moments(self, name: str) -> np.ndarray:
        """The mean, the sd and their errors. All parameters are integrated together."""
        program = self.target.program
        if name not in program.recorded:
            raise UnknownNameError(
                f"There is no variable {name!r}. {format_suggestion(name, program.recorded)}"
            )
        if name not in self._moments:
            names = list(program.variables) if name in program.variables else [name]
            origin, (value, error) = self._posterior.compute_moments(
                self._posterior.joint.compile_recorded(names), 2
            )
            with np.errstate(all="ignore"):
                variance = np.where(np.isinf(value[0]), np.inf, value[1] - value[0] ** 2)
                sd, slack = np.sqrt(variance.clip(0)), error[1] + 2 * np.abs(value[0]) * error[0]
                mean = origin + value[0]
                mean_error = error[0] + np.spacing(np.abs(mean).astype(get_real_dtype()))
                table = np.stack([mean, sd, mean_error, slack / np.maximum(sd, np.sqrt(slack))])
            self._moments.update(unpack(table, {n: program.recorded[n] for n in names}))
        return self._moments[name]


@dataclass(frozen=True, eq=False, repr=False)
class _MomentView(Mapping[str, Any]):
    """One row of the moments of each variable."""

    result: Quadrature
    row: int

    def __getitem__(self, name: str) -> Any:
        return self.result._get_moments(name)[self.row].copy()

    def __iter__(self) -> Iterator[str]:
        return iter(self.result.target.program.recorded)

    def __len__(self) -> int:
        return len(self.result.target.program.recorded)

    def __repr__(self) -> str:
        return repr(dict(self))
