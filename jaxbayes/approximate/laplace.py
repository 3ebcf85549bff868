"""The normal approximation at the posterior mode."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes.approximate.importance import MIN_WEIGHT_COUNT, ImportanceSampler, WeightedDraws
from jaxbayes.approximate.nested import compute_effect_sd, evaluate_joint_mode, find_effects
from jaxbayes.approximate.variational.angles import get_angle_indices
from jaxbayes.errors import (
    Error,
    InputError,
    NoMaximumError,
    validate_choice,
    warn,
)
from jaxbayes.labelled import LabelledMatrix
from jaxbayes.likelihood.delta import DeltaMethod, compute_free_root
from jaxbayes.likelihood.marginal_objective import MarginalObjective, create_objective
from jaxbayes.marginal import MarginalDensity, marginalize_parameters
from jaxbayes.marginal.accuracy import IntegrationError
from jaxbayes.model import LogDensity, ModelLike, Program, build_log_density
from jaxbayes.model.batch import build_batch
from jaxbayes.model.packing import flatten_values
from jaxbayes.optimize import Objective, OptimizationResult, get_free_labels, maximize
from jaxbayes.results.comparison import IntegratedPosterior
from jaxbayes.results.draws import Draws
from jaxbayes.results.effects import restore_effects
from jaxbayes.results.fit import resolve_init
from jaxbayes.results.pointwise import map_over_draws

if TYPE_CHECKING:
    import pandas as pd

    from jaxbayes.approximate.batch_laplace import BatchLaplace

type Scale = Literal["unconstrained", "natural"]

LOG_EVIDENCE_TOLERANCE = 0.1
"""An evidence that importance sampling confirms to 10% is reported whatever the shape's faults."""
COSTLY_CHECK_DRAW_COUNT = 200
"""With thousands of effects, each draw of the check costs a large inner search."""
MAX_JOINT_DIMENSION = 100
"""A hierarchy with more parameters is marginalized at once. Its dense Hessian would cost more than
the integral, and its importance weights would degenerate even if the approximation were good."""


@overload
def laplace(
    model: ModelLike,
    data: Any = None,
    *,
    scale: Scale = "unconstrained",
    init: Any = None,
    coords: Mapping[str, Any] | None = None,
    batch: None = None,
) -> "Laplace": ...
@overload
def laplace(
    model: ModelLike,
    data: Any = None,
    *,
    scale: Scale = "unconstrained",
    init: Any = None,
    coords: Mapping[str, Any] | None = None,
    batch: str | Iterable[str],
) -> "BatchLaplace": ...
def laplace(
    model: ModelLike,
    data: Any = None,
    *,
    scale: Scale = "unconstrained",
    init: Any = None,
    coords: Mapping[str, Any] | None = None,
    batch: str | Iterable[str] | None = None,
) -> "Laplace | BatchLaplace":
    """Approximate a posterior by the second-order Taylor expansion of its log at the mode.

    With H the negative Hessian there, the posterior is taken to be Normal(mode, H⁻¹), and the log
    evidence to be log p(y, mode) + (d/2) log 2π − (1/2) log det H. Where that fails on a
    hierarchy, the effects are integrated out, and only the other parameters are taken as normal.

    Args:
        model: A `Model` or a `Density`, with continuous parameters.
        data: The data.
        scale: `"unconstrained"` expands in logs, logits and the like, with their Jacobian.
            `"natural"` expands in the parameters as they are written.
        init: Initial values for some or all of the parameters, or a `Fit`.
        coords: Labels for dims.
        batch: The entries of the data whose leading axis indexes data sets, as in `mle`.

    Raises:
        NoMaximumError: There is no mode inside the support.
        NotIdentifiedError: The Hessian is singular.

    Warns:
        ConvergenceWarning: Another mode, or a symmetric copy, has mass.
    """
    validate_choice("scale", scale, ("unconstrained", "natural"))
    if batch is None:
        return _approximate_hierarchy(build_log_density(model, data, coords), scale, init)
    from jaxbayes.approximate.batch_laplace import approximate_batch

    return approximate_batch(build_batch(model, data, coords, batch), scale, init)


def build_laplace_objective(target: LogDensity, scale: Scale) -> Objective:
    if discrete := target.program.discrete:
        raise InputError(
            f"A Taylor expansion needs continuous parameters, but {discrete[0]!r} is discrete. Sum "
            f"it out of the model, or use jb.quadrature or jb.sample."
        )
    return create_objective(target, "posterior" if scale == "natural" else "unconstrained", {})


def _approximate_hierarchy(target: LogDensity, scale: Scale, init: Any) -> "Laplace":
    """The joint approximation, unless it fails and the model has effects to integrate out."""
    if not (names := find_effects(target)):
        return approximate_target(target, scale, init)
    joint = None
    if target.dimension <= MAX_JOINT_DIMENSION:
        # A failure that marginalization cannot cure is raised again below.
        with suppress(Error):
            joint = _expand_at_mode(target, scale, init)
            if not (joint._maximum.has_rival or joint._failure):
                return joint
    try:
        return approximate_target(marginalize_parameters(target, names), scale, init)
    except Error:
        if joint is None:
            raise
    return approximate_target(target, scale, init)  # It reports its own failure.


def approximate_target(target: LogDensity, scale: Scale, init: Any) -> "Laplace":
    """The expansion of a validated `LogDensity` in all its parameters."""
    result = _expand_at_mode(target, scale, init)
    if result._maximum.has_rival:
        warn(result._maximum.message)
    return result


def _expand_at_mode(target: LogDensity, scale: Scale, init: Any) -> "Laplace":
    objective = build_laplace_objective(target, scale)
    maximum = maximize(objective, resolve_init(target, init), by_mass=True)
    if maximum.boundary_direction is not None:
        remedy = (
            "Use scale='unconstrained'."
            if scale == "natural"
            else "Use priors that fall off there, or jb.sample."
        )
        raise NoMaximumError(
            f"The posterior has no mode inside its support: the density keeps rising as "
            f"{objective.flat.format_labels(maximum.boundary_direction)} goes to an end of its "
            f"range. {remedy}"
        )
    if maximum.status != "converged":
        raise Error(maximum.message)
    if scale == "natural":
        # The gradient is zero at the mode, so the covariance carries over by the Jacobian alone.
        center, root = objective.call(compute_free_root, maximum.position, maximum.root)
    else:
        center, root = maximum.position, maximum.root
    return Laplace(target, scale, DeltaMethod(objective, maximum), center, root)


@dataclass(frozen=True, eq=False, repr=False)
class Laplace(IntegratedPosterior):
    """The result of `jb.laplace`: a normal distribution on the requested scale."""

    target: LogDensity
    scale: Scale
    _delta_method: DeltaMethod
    _center: np.ndarray
    _root: np.ndarray
    """R, with R Rᵀ the covariance."""

    @cached_property
    def mode(self) -> dict[str, Any]:
        """The constrained values of the parameters, and the derived values, at the mode."""
        values, objective = self._delta_method.values, self._delta_method.objective
        if isinstance(objective, MarginalObjective):
            values = evaluate_joint_mode(objective, self._maximum.position)[0]
        return {name: x[()] for name, x in values.items()}

    @property
    def marginalization(self) -> str:
        """Which parameters were integrated out, and by which method; `""` if none were."""
        return self.target.method if isinstance(self.target, MarginalDensity) else ""

    def covariance(self) -> LabelledMatrix:
        """H⁻¹, on the scale of the expansion. Coordinates are labelled by element.

        It omits any effects that were integrated out.
        """
        return LabelledMatrix(self._root @ self._root.T, get_free_labels(self.target))

    @cached_property
    def log_normaliser(self) -> float:
        """The approximate log integral of the joint density as it is written."""
        self._warn_of_failure(includes_evidence=True)
        log_volume = len(self._root) / 2 * math.log(2 * math.pi) + np.linalg.slogdet(self._root)[1]
        return float(self._maximum.value + log_volume)

    @cached_property
    def log_evidence(self) -> float:
        """The approximate log marginal likelihood, if every prior integrates to one."""
        from jaxbayes.results.normalization import require_normalized_priors

        require_normalized_priors(
            self.target, {name: self.mode[name] for name in self.target.joint.model.prior}
        )
        return self.log_normaliser

    @property
    def error(self) -> float:
        """NaN: unlike quadrature, the expansion does not know the error of its evidence."""
        return math.nan

    def sample(self, *, seed: int, draws: int = 1000, resample: bool = False) -> Draws:
        """Independent draws from the approximation, on the constrained scale, as one chain.

        `stats["log_weight"]` is the log ratio of the posterior to the approximation, less its
        value at the mode. `attrs["pareto_k"]` is the shape of the weights' upper tail (Vehtari et
        al. 2024), and `attrs["efficiency"]` their effective sample size for each draw. A normal on
        the constrained scale is cut off at the ends of the support.

        Args:
            seed: Fixes the draws.
            draws: How many to make.
            resample: Pick the draws from a larger pool by their weights, which corrects the
                approximation if k is below 0.7.

        Warns:
            ConvergenceWarning: The weights, or a search of the tails, show that it is poor.
        """
        warning = self._integration_error.describe(self.target)
        result = self._sampler.sample(seed, draws, resample, warning)
        return restore_effects(result, seed) if self.marginalization else result

    def summary(self) -> "pd.DataFrame":
        """The mode of each element of each variable, and its sd by the delta method.

        Warns:
            ConvergenceWarning: The checks of `sample` show that the approximation is poor.
        """
        import pandas as pd

        self._warn_of_failure()
        objective, sd = (
            self._delta_method.objective,
            self._delta_method.compute_stderr(self._maximum.root),
        )
        if isinstance(objective, MarginalObjective):
            sd |= compute_effect_sd(objective, self._maximum)
        columns = {"mode": self.mode, "sd": {name: sd[name] for name in self.mode}}
        labels = self.target.joint.get_labels(*self.mode)
        return pd.DataFrame({name: flatten_values(x) for name, x in columns.items()}, labels)

    def __repr__(self) -> str:
        method = self.marginalization and f"Integrated out: {self.marginalization}\n"
        return f"Laplace approximation on the {self.scale} scale\n{method}{self.summary()}"

    @property
    def _maximum(self) -> OptimizationResult:
        return self._delta_method.maximum

    @cached_property
    def _failure(self) -> str:
        """Why importance sampling rejects the normal approximation, or `""`."""
        return self._sampler.describe_failure(self._weighted_draws) if len(self._center) else ""

    @cached_property
    def _weighted_draws(self) -> WeightedDraws:
        target, count = self.target, MIN_WEIGHT_COUNT
        if isinstance(target, MarginalDensity) and target.integrand.size > count:
            count = COSTLY_CHECK_DRAW_COUNT
        return self._sampler.draw_weighted(np.random.default_rng(0), count)._replace(values={})

    @cached_property
    def _integration_error(self) -> IntegrationError:
        if isinstance(objective := self._delta_method.objective, MarginalObjective):
            return objective.estimate_error(self._maximum.position, self._maximum.root)
        return IntegrationError()

    def _warn_of_failure(self, includes_evidence: bool = False) -> None:
        inner = self._integration_error.describe(self.target, includes_evidence)
        is_evidence_confirmed = includes_evidence and (
            not len(self._center) or abs(self._weighted_draws.log_mass) < LOG_EVIDENCE_TOLERANCE
        )
        if message := f"{inner} {'' if is_evidence_confirmed else self._failure}".strip():
            warn(message)

    def _evaluate_standardized(self, z: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """At standardised points, the recorded values and the log density less that of the mode."""
        program, data = self.target.program, jax.device_put(self.target.arguments)
        evaluate = partial(_evaluate_point, program, self.scale)
        compiled = program.get_batched(("laplace", self.scale), evaluate)
        offsets = z @ self._root.T
        values, log_density = map_over_draws(compiled, (self._center + offsets)[None], data)
        is_periodic_copy = (abs(offsets[:, get_angle_indices(self.target)]) > np.pi).any(1)
        return values, np.where(is_periodic_copy, -np.inf, log_density - self._maximum.value)

    @property
    def _sampler(self) -> ImportanceSampler:
        other_scale = "scale='unconstrained' or " if self.scale == "natural" else ""
        return ImportanceSampler(
            self.target,
            "laplace",
            "Laplace approximation",
            len(self._center),
            self._evaluate_standardized,
            f"Use {other_scale}jb.sample.",
        )


def _evaluate_point(program: Program, scale: Scale, point: Array, data: Any) -> tuple[Any, Array]:
    """The recorded values, and the log posterior, at a point on the scale of the expansion."""
    if scale == "unconstrained":
        trace = program.trace_unconstrained(point, data)
        return trace.recorded, trace.compute_log_density()

    trace = program.trace_free_elements(point, data, {})
    is_inside = [
        trace.distributions[n].support.contains(x).all() for n, x in trace.parameters.items()
    ]
    return trace.recorded, jnp.where(
        jnp.array(is_inside).all(), trace.compute_log_density(), -np.inf
    )
