"""The fit of a `Model` or a `Density`."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxbayes.arrays import get_real_dtype
from jaxbayes.errors import Error, InputError, as_names, validate_choice, warn
from jaxbayes.labelled import LabelledMatrix
from jaxbayes.likelihood import observations
from jaxbayes.likelihood.delta import DeltaMethod, compute_constrained_values
from jaxbayes.likelihood.elements import build_objective, read_elements
from jaxbayes.likelihood.marginal_objective import MarginalObjective, create_objective
from jaxbayes.likelihood.plots import plot_profile_likelihood
from jaxbayes.likelihood.prediction import Prediction, predict_fit
from jaxbayes.likelihood.profile import ProfileIntervals, Profiler
from jaxbayes.likelihood.refitting import select_names
from jaxbayes.likelihood.resampling import find_units
from jaxbayes.likelihood.row_bootstrap import RowBootstrap
from jaxbayes.marginal import MarginalDensity, marginalize_parameters
from jaxbayes.marginal.comparison import require_same_improper_effects
from jaxbayes.marginal.effects import RandomEffects
from jaxbayes.model import LogDensity, Model, ModelLike, Values
from jaxbayes.model.packing import flatten_values, unpack
from jaxbayes.optimize import Objective, OptimizationResult, Status, maximize
from jaxbayes.optimize.coordinates import get_coordinate_maps
from jaxbayes.optimize.driver import build_value_mask
from jaxbayes.optimize.objective import ObjectiveKind
from jaxbayes.results.context import Context
from jaxbayes.results.fit import (
    Clusters,
    Fit,
    Refits,
    Restrictions,
    build_wald_intervals,
    resolve_init,
)
from jaxbayes.results.intervals import Interval, compute_critical_value
from jaxbayes.results.manifest import Manifest, decode_context, encode_context
from jaxbayes.results.prediction import PredictionOptions
from jaxbayes.results.reference import ModelMismatchError
from jaxbayes.results.tables import build_wald_table

if TYPE_CHECKING:
    import pandas as pd

MAXIMUM_FIELDS = {
    "position": "position",
    "value": "value",
    "root": "root",
    "drift": "boundary_direction",
    "collapsed": "boundary_root",
    "frame": "smoothed_root",
}
"""The field of `OptimizationResult` for each key in a file."""
POSITION_TOLERANCE = 1e-3
"""Relative. It allows for a file that was written in float64 and is read in float32."""


class NoRandomEffectsError(Error, AttributeError):
    """So that `getattr(fit, "random_effects", {})` works on any fit."""


@dataclass(frozen=True, eq=False, repr=False)
class ModelFit(Fit):
    """The `Fit` that `mle` and `posterior_mode` return.

    Names are those of parameters and of derived values, whose errors come by the delta method.
    With `kind="sandwich"`, `clusters` takes a label for each row, and scores are summed by cluster.

    Attributes:
        objective: What was maximized.
        maximum: The result in unconstrained coordinates: `.position`, `.covariance`, `.root`.
        held: The fixed elements of partially fixed parameters, with NaN at their free elements.
    """

    objective: Objective
    maximum: OptimizationResult
    held: Mapping[str, np.ndarray]

    @cached_property
    def estimate(self) -> dict[str, Any]:
        """The value of each parameter and derived value."""
        values, recorded = self.delta_method.values, self.target.program.recorded
        fixed = {name: np.where(np.isnan(x), values[name], x) for name, x in self.held.items()}
        return {name: x.astype(recorded[name].dtype)[()] for name, x in (values | fixed).items()}

    @property
    def status(self) -> str:
        """`"converged"`, `"boundary"`, `"corner"` or `"not converged"`."""
        return str(self.maximum.status)

    @property
    def message(self) -> str:
        """What a status other than `"converged"` means, and any other maxima that were found."""
        return self.maximum.message

    @property
    def target(self) -> LogDensity:
        """The model with its validated data."""
        return self.objective.target

    @cached_property
    def log_likelihood(self) -> float:
        """The log likelihood at the estimate."""
        if self.objective.kind == "likelihood":
            return self.maximum.value
        likelihood = Objective(self.target, "likelihood", self.objective.fixed)
        return likelihood.flat.compute_value(self.maximum.position)

    @cached_property
    def observations(self) -> float:
        """The number of observations, n."""
        effects = self.random_effects if self.marginalization else {}
        return observations.count_observations(self.target.joint, {**self.estimate, **effects})

    @property
    def marginalization(self) -> str:
        """Which parameters were integrated out, and by which method; `""` if none were."""
        return self.target.method if isinstance(self.target, MarginalDensity) else ""

    @cached_property
    def random_effects(self) -> RandomEffects:
        """The conditional mode of each marginalized parameter, with `.sd`."""
        if not isinstance(objective := self.objective, MarginalObjective):
            raise NoRandomEffectsError("This fit has no random effects: nothing was marginalized.")
        solution = objective.find_solution(self.maximum.position)
        return RandomEffects(objective.target, self.get_interior_estimate(), solution)

    @property
    def count_ambiguity(self) -> str:
        return self.target.joint.inspect_trace(observations.describe_ambiguous_count)

    @property
    def free_labels(self) -> list[str]:
        """The label of each element that was estimated."""
        return list(itertools.compress(self.objective.flat.labels, self._is_free))

    @property
    def start(self) -> dict[str, np.ndarray]:
        """The estimate as a starting value, which has to be just inside any boundary."""
        return compute_constrained_values(self.objective, self.maximum.position)[0]

    @property
    def free_parameters(self) -> int:
        """The number of elements that were estimated, k."""
        return int(self._is_free.sum())

    def stderr(self, kind: str | None = None, clusters: Clusters = None) -> dict[str, Any]:
        """The standard error of each element: zero if it is fixed, NaN if it is on a boundary."""
        errors = self.delta_method.compute_stderr(self.delta_method.compute_root(kind, clusters))
        return {name: x[()] for name, x in errors.items()}

    def covariance(self, kind: str | None = None, clusters: Clusters = None) -> LabelledMatrix:
        """The covariance of the free elements of the parameters, on the constrained scale."""
        program, delta_method, fixed = self.target.program, self.delta_method, self.objective.fixed
        rows, root = (
            unpack(delta_method.jacobian.T, program.parameter_shapes),
            delta_method.compute_root(kind, clusters),
        )
        parts = [np.zeros((len(root), 0))]
        for name, layout in get_coordinate_maps(self.target, fixed).items():
            derivatives = np.where(delta_method.is_on_boundary[name], np.nan, rows[name]).reshape(
                len(root), -1
            )
            parts.append(derivatives[:, layout.free_elements])
        factor = np.concatenate(parts, 1)[:, self._is_free].T
        is_undefined, factor = np.isnan(factor).any(1), factor @ root
        labels = self.free_labels
        return LabelledMatrix(
            np.where(is_undefined | is_undefined[:, None], np.nan, factor @ factor.T), labels
        )

    def interval(
        self,
        level: float = 0.95,
        method: str = "wald",
        kind: str | None = None,
        clusters: Clusters = None,
    ) -> Mapping[str, Interval]:
        """Confidence intervals: `low, high = fit.interval()[name]`.

        Args:
            level: The nominal coverage.
            method: `"wald"` is the estimate ± z standard errors. `"profile"` inverts the
                likelihood-ratio test; each interval is computed on first access.
            kind: For Wald intervals, the kind of standard error.
            clusters: For Wald intervals with sandwich errors, a label for each row.
        """
        if validate_choice("method", method, ("wald", "profile")) == "profile":
            if kind not in (None, "observed") or clusters is not None:
                raise Error("A profile interval uses no standard error: omit kind and clusters.")
            return ProfileIntervals(self._profiler, compute_critical_value(level))
        return build_wald_intervals(self.estimate, self.stderr(kind, clusters), level)

    def profile(self, label: str, level: float = 0.999, points: int = 41) -> "pd.DataFrame":
        """The profile log likelihood of one element, such as `"beta[1]"`, across an interval."""
        return self._profiler.compute_table(label, compute_critical_value(level), points)

    def plot_profile(self, label: str, level: float = 0.95, ax: Any = None) -> Any:
        """Draw an element's profile against its quadratic approximation, and return the axes."""
        return plot_profile_likelihood(self._profiler, label, level, ax)

    def summary(
        self, kind: str | None = None, clusters: Clusters = None, level: float = 0.95
    ) -> "pd.DataFrame":
        """A table of estimates, standard errors, Wald tests against zero and Wald intervals."""
        errors = flatten_values(self.stderr(kind, clusters))
        return build_wald_table(
            self.delta_method.labels, flatten_values(self.estimate), errors, level
        )

    def predict(
        self,
        new_data: Any = None,
        *,
        new_groups: bool = False,
        append: bool = False,
        include_derived: str | Iterable[str] = (),
        coords: Mapping[str, Any] | None = None,
    ) -> Prediction:
        """The mean of each observation and each derived value, with delta-method errors.

        The arguments are those of `Draws.predict`. A new group has the population value.
        """
        options = PredictionOptions(new_groups, append, as_names(include_derived), coords)
        return predict_fit(self, new_data, options)

    def build_record(self) -> Manifest:
        """`StoredFit` reads the summary, and `from_record` the maximum."""
        target, interior = self.target, self.get_interior_estimate()
        points = {name: x[None] for name, x in interior.items()}
        context, data = encode_context(Context.from_target(target).add_reference(target, points))
        return {
            "type": "model",
            "context": context,
            "data": data,
            "objective": self.objective.kind,
            "fixed": dict(self.objective.fixed),
            "marginalization": self._build_marginal_record(),
            "fixed_elements": dict(self.held),
            "maximum": {key: getattr(self.maximum, name) for key, name in MAXIMUM_FIELDS.items()},
            "status": self.status,
            "message": self.message,
            "heading": self._get_heading(),
            "estimate": {name: np.asarray(x) for name, x in self.estimate.items()},
            "interior_estimate": interior,
            "stderr": {name: np.asarray(x) for name, x in self.stderr().items()},
            "covariance": self.covariance().matrix,
            "free_labels": self.free_labels,
            "log_likelihood": self.log_likelihood,
            "observations": None if target.bare_density else self.observations,
            "count_ambiguity": self.count_ambiguity,
        }

    @classmethod
    def from_record(cls, record: Manifest, model: ModelLike) -> "ModelFit":
        """The fit in a file, with its model.

        Raises:
            ModelMismatchError: `model` is not the one that was fitted.
        """
        if marginal := record.get("marginalization"):
            source = model.source if isinstance(model, LogDensity) else model
            if not isinstance(source, Model):
                raise ModelMismatchError("the fit marginalizes parameters of a jb.Model")
            joint: Any = model.joint  # type: ignore[union-attr]
            model = marginalize_parameters(joint, marginal["names"], marginal["node_count"])
        target = decode_context(record["context"], record["data"]).build_target(model)
        fields = jax.tree.map(
            lambda x: x.astype(get_real_dtype()) if isinstance(x, np.ndarray) else x,
            {MAXIMUM_FIELDS[key]: x for key, x in record["maximum"].items()},
        )
        maximum = OptimizationResult(
            **fields, status=Status(record["status"]), message=record["message"]
        )
        objective = create_objective(target, record["objective"], record["fixed"])
        fit = cls(objective, maximum, record["fixed_elements"])
        # The position depends on the order and the supports of the parameters.
        for name, actual in fit.get_interior_estimate().items():
            if not np.allclose(actual, record["interior_estimate"][name], POSITION_TOLERANCE, 0):
                raise ModelMismatchError(f"the position or the support of {name!r} differs")
        return fit

    def get_labels(self, *names: str) -> list[str]:
        return self.target.get_labels(*names)

    def get_interior_estimate(self) -> dict[str, np.ndarray]:
        values = compute_constrained_values(self.objective, self.maximum.position)[0]
        shapes = self.target.program.parameter_shapes
        return {name: values[name].astype(x.dtype) for name, x in shapes.items()}

    def linearize_restrictions(
        self, null: Values, kind: str | None, clusters: Clusters
    ) -> Restrictions:
        values, delta_method = read_elements(self.target, null, "null"), self.delta_method
        # A whole simplex or matrix is restricted through its free elements.
        for name, layout in get_coordinate_maps(self.target).items():
            if name in values and not np.isnan(values[name]).any():
                determined = np.delete(np.arange(values[name].size), layout.free_elements)
                np.put(values[name], determined, np.nan)
        expected = flatten_values(
            {name: values.get(name, np.nan * x) for name, x in self.estimate.items()}
        )
        indices = np.flatnonzero(~np.isnan(expected))
        jacobian = np.array(
            [delta_method.compute_element(self.maximum.position, k)[1] for k in indices]
        )
        factor = jacobian @ delta_method.compute_root(kind, clusters)
        factor[flatten_values(delta_method.is_on_boundary)[indices] > 0] = np.nan
        return Restrictions((flatten_values(self.estimate) - expected)[indices], factor @ factor.T)

    def refit_resamples(
        self, key_data: np.ndarray, clusters: Clusters, keep: str | Iterable[str] | None
    ) -> Refits:
        units = find_units(self.target, clusters, self.get_interior_estimate())
        bootstrap = RowBootstrap(self.objective, self.maximum, self._is_free, units)
        return bootstrap.refit_resamples(key_data, select_names(self.target, keep))

    def compare_likelihood(self, restricted: Fit) -> tuple[float, int]:
        if not isinstance(restricted, ModelFit):
            raise InputError(
                f"The null must be a fit from jb.mle with its model, not a "
                f"{type(restricted).__name__}."
            )
        full, nested = self.target.joint, restricted.target.joint
        for name in full.model.likelihood.keys() & nested.model.likelihood.keys():
            if not np.array_equal(full.data[name], nested.data[name], equal_nan=True):
                raise InputError(f"The two fits are to different observations of {name!r}.")
        require_same_improper_effects(self.target, restricted.target)
        statistic = 2 * (self.log_likelihood - restricted.log_likelihood)
        return statistic, self.free_parameters - restricted.free_parameters

    def require_likelihood(self, purpose: str) -> None:
        if self.objective.kind != "likelihood":
            raise Error(f"{purpose} needs the maximum of the likelihood, not a mode. Use jb.mle.")

    def _get_heading(self) -> list[str]:
        statistics = [f"log likelihood {self.log_likelihood:.2f}", f"k = {self.free_parameters}"]
        title = "Posterior mode"
        if self.objective.kind == "likelihood":
            title = "Maximum likelihood"
            if not self.target.bare_density:
                statistics += [f"n = {self.observations:.10g}", f"AIC {self.aic:.2f}"]
                statistics += [] if self.count_ambiguity else [f"BIC {self.bic:.2f}"]
        method = self.marginalization and f"Integrated out: {self.marginalization}"
        lines = f"{title}: {self.status}", self.message, method, ", ".join(statistics)
        return [line for line in lines if line]

    def _build_marginal_record(self) -> Manifest | None:
        if not isinstance(target := self.target, MarginalDensity):
            return None
        return {
            "names": list(target.source.names),
            "node_count": target.source.node_count,
            "method": target.method,
            "modes": dict(self.random_effects),
        }

    @cached_property
    def _is_free(self) -> np.ndarray:
        return ~build_value_mask(self.objective, self.held)

    @cached_property
    def delta_method(self) -> DeltaMethod:
        """The map from the position to constrained values, for the delta method."""
        return DeltaMethod(self.objective, self.maximum)

    @cached_property
    def _profiler(self) -> Profiler:
        self.require_likelihood("A profile")
        return Profiler(self.delta_method, self._is_free)


def fit_target(
    target: LogDensity, kind: ObjectiveKind, init: Any, fixed: Mapping[str, np.ndarray]
) -> ModelFit:
    """Implement `mle` and `posterior_mode` for a validated `LogDensity`."""
    objective, fixed_elements = build_objective(target, kind, fixed)
    maximum = maximize(objective, resolve_init(target, init), fixed_elements)
    if maximum.status == "not converged" or maximum.has_rival:
        warn(maximum.message)
    elif isinstance(objective, MarginalObjective):
        error = objective.estimate_error(maximum.position, maximum.root)
        if message := error.describe(target):
            warn(message)
    return ModelFit(objective, maximum, fixed_elements)
