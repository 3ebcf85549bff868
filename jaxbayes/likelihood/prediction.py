"""The means that a fit predicts, with their standard errors by the delta method."""

import contextlib
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes._jaxpr.compilation import jit_function
from jaxbayes.distributions import Distribution
from jaxbayes.errors import Error, InputError, format_names
from jaxbayes.likelihood.delta import compute_variances
from jaxbayes.marginal.density import MarginalDensity
from jaxbayes.marginal.joint_covariance import compute_joint_root
from jaxbayes.model import DensityArguments, LogDensity, Program, Values
from jaxbayes.model.failures import call_compiled
from jaxbayes.model.imputation import get_known_name
from jaxbayes.model.log_density import build_element_labels
from jaxbayes.model.packing import flatten_values, split_vector
from jaxbayes.results.conditioning import (
    Selection,
    condition_on_known,
    find_incomplete_parameters,
    find_masked_observations,
    insert_known,
    read_history,
)
from jaxbayes.results.context import Context
from jaxbayes.results.fit import Clusters, build_wald_intervals
from jaxbayes.results.intervals import Interval
from jaxbayes.results.prediction import PredictionOptions, PredictionPlan, plan_prediction
from jaxbayes.results.simulation import add_placeholder_rows
from jaxbayes.results.tables import Tabulated, build_interval_columns, build_table
from jaxbayes.results.variables import (
    find_data_dependencies,
    find_observed_elements,
    get_value_distribution,
)

if TYPE_CHECKING:
    import pandas as pd

    from jaxbayes.likelihood.fit import ModelFit

DIRECTION_BATCH_SIZE = 16
"""The directional derivatives that are held at once, each as large as the predictions."""

type RootFunction = Callable[[str | None, Clusters], np.ndarray]
"""For a kind of covariance and clusters, R with R Rᵀ the covariance of the flattened parameters."""


@dataclass(frozen=True, eq=False, repr=False)
class Prediction(Tabulated):
    """What `fit.predict` returns. Print it for a table.

    The errors are those of the estimated means, and exclude the scatter of a new observation.

    Attributes:
        estimate: The mean of each observation, and each derived value.
    """

    estimate: dict[str, Any]
    _context: Context
    _compute_variances: Callable[[str | None, Clusters], Values]

    @property
    def coords(self) -> Mapping[str, np.ndarray]:
        """The labels along each dim that has them."""
        return self._context.coords

    def stderr(self, kind: str | None = None, clusters: Clusters = None) -> dict[str, Any]:
        """The standard error of each element. The arguments are those of `Fit.stderr`."""
        variances = self._compute_variances(kind, clusters)
        return {
            k: np.where(np.isnan(x), x, np.sqrt(variances[k]))[()] for k, x in self.estimate.items()
        }

    def interval(
        self, level: float = 0.95, kind: str | None = None, clusters: Clusters = None
    ) -> dict[str, Interval]:
        """Wald confidence intervals: `low, high = prediction.interval()[name]`."""
        return build_wald_intervals(self.estimate, self.stderr(kind, clusters), level)

    def summary(
        self, kind: str | None = None, clusters: Clusters = None, level: float = 0.95
    ) -> "pd.DataFrame":
        """A table of estimates, standard errors and intervals."""
        dims, stderr = self._context.dims, self.stderr(kind, clusters)
        labels = [
            label
            for name, x in self.estimate.items()
            for label in build_element_labels(name, x.shape, dims.get(name, ()), self.coords)
        ]
        flat = {"estimate": flatten_values(self.estimate), "stderr": flatten_values(stderr)}
        low, high = build_wald_intervals({"": flat["estimate"]}, {"": flat["stderr"]}, level)[""]
        return build_table(labels, **flat, **build_interval_columns(low, high, level))

    def _get_heading(self) -> list[str]:
        return ["Predicted means"]


def predict_fit(fit: "ModelFit", new_data: Any, options: PredictionOptions) -> Prediction:
    """The work of `ModelFit.predict`."""
    target, delta_method = fit.target, fit.delta_method
    parameters = {name: fit.estimate[name] for name in target.program.variables}
    fixed_effects = frozenset(parameters if fit.objective.kind == "likelihood" else ())
    if isinstance(target, MarginalDensity):
        parameters |= fit.random_effects  # The continuous ones come first.

    def compute_root(kind: str | None, clusters: Clusters) -> np.ndarray:
        root = delta_method.jacobian @ delta_method.compute_root(kind, clusters)
        if isinstance(target, MarginalDensity) and not target.integrand.is_discrete:
            root = compute_joint_root(target, fit.get_interior_estimate(), root)
        return np.pad(root, ((0, sum(map(np.size, parameters.values())) - len(root)), (0, 0)))

    return predict_means(target.joint, parameters, compute_root, new_data, options, fixed_effects)


def predict_means(
    fitted: LogDensity,
    parameters: Values,
    compute_root: RootFunction,
    new_data: Any,
    options: PredictionOptions,
    fixed_effects: frozenset[str],
) -> Prediction:
    """The means at a point estimate.

    Args:
        fitted: The model on the fitted data, with any random effects as parameters.
        parameters: The estimate or conditional mode of each parameter.
        compute_root: The covariance root of `parameters`, flattened in their order.
        new_data: The new rows, or `None`.
        options: The options of the call.
        fixed_effects: The parameters whose priors the fit ignored, so that they cannot grow.
    """
    parameters = {name: np.asarray(x) for name, x in parameters.items()}
    # An estimate of exactly zero would hide a term that its standard error depends on.
    points = {k: np.where(x == 0, np.ones_like(x), x)[None] for k, x in parameters.items()}
    plan = plan_prediction(fitted, points, new_data, options)
    target = add_placeholder_rows(plan.target, plan.row_count) if plan.row_count else plan.target
    program, known = target.program, {name: parameters[name] for name in plan.parameters}
    for name in fixed_effects.intersection(find_incomplete_parameters(program, known)):
        raise InputError(
            f"{name!r} has no estimate for the new rows or groups. To give them the population "
            f"value, make it a random effect with marginalize=[{name!r}]."
        )
    shapes = tuple((k, jax.ShapeDtypeStruct(x.shape, x.dtype)) for k, x in parameters.items())
    absent = fitted.model.likelihood.keys() - plan.context.data.keys()
    masked = find_masked_observations(target, absent | plan.selection.placeholders)
    outputs = _select_outputs(fitted, plan, absent)
    means = _MeanFunction(plan.selection, outputs, masked, shapes, plan.parameters)

    def call(function: Callable[..., Values], *inputs: np.ndarray) -> dict[str, np.ndarray]:
        compiled = program.get_or_build(
            (function, means), lambda: jit_function(partial(function, means, program))
        )
        inputs = flatten_values(parameters), *inputs
        results = call_compiled(program, target.arguments, compiled, target.arguments, *inputs)
        return {name: np.asarray(results[name]) for name in outputs if name in results}

    if not (estimate := call(_MeanFunction.evaluate)):
        raise Error(
            f"The mean of {format_names(fitted.model.likelihood)} is not known. Add it to the "
            f"model as a derived value, or use draws.predict."
        )
    return Prediction(
        {name: x[()] for name, x in estimate.items()},
        plan.context,
        lambda kind, clusters: call(_MeanFunction.compute_variances, compute_root(kind, clusters)),
    )


def _select_outputs(fitted: LogDensity, plan: PredictionPlan, absent: Set[str]) -> tuple[str, ...]:
    """The observations and derived values to return. None depends on an `absent` observation."""
    model, selection = fitted.model, plan.selection
    observations = [name for name in model.likelihood if name not in selection.covariates]
    for name in observations if any(map(model.users, absent)) else ():
        for parent in absent & find_data_dependencies(fitted)[name]:
            raise InputError(
                f"The mean of {name!r} depends on the observation {parent!r}, which is not in the "
                f"new data. Add it, or use draws.predict to simulate both."
            )
    unknown = {*absent, *(observations if selection.starts else ())}
    unknown |= set(map(get_known_name, unknown))
    derived = (name for name in selection.derived if unknown.isdisjoint(model.parents(name)))
    return (*observations, *derived)


@dataclass(frozen=True)
class _MeanFunction:
    """The map from flattened parameters to predictions. New elements take conditional means.

    Attributes:
        masked: The observations whose masked elements are NaN, unless they are missing values.
        shapes: The fitted parameters, in the order of the flat vector.
        kept: Those that keep their fitted elements.
    """

    selection: Selection
    outputs: tuple[str, ...]
    masked: frozenset[str]
    shapes: tuple[tuple[str, jax.ShapeDtypeStruct], ...]
    kept: tuple[str, ...]

    def evaluate(self, program: Program, arguments: DensityArguments, flat: Array) -> Values:
        values = split_vector(flat, {name: x.shape for name, x in self.shapes})
        known = {name: values[name].astype(x.dtype) for name, x in self.shapes if name in self.kept}
        known |= read_history(program.model, known, arguments)
        incomplete = find_incomplete_parameters(program, known)

        def compute_mean(name: str, distribution: Distribution) -> Array:
            mean = condition_on_known(distribution, known.get(name)).mean()
            return insert_known(distribution, known.get(name), mean)

        def get_value(name: str, prior: Distribution) -> Array:
            if name in incomplete and prior.support.is_discrete:
                raise InputError(f"The discrete {name!r} has no population value. Use jb.sample.")
            return compute_mean(name, prior) if name in incomplete else known[name]

        trace = program.run_entries(arguments, get_value)
        derived = (name for name in self.outputs if name in program.model.derived)
        results = {name: jnp.asarray(trace.values[name], float) for name in derived}
        for name in (name for name in self.outputs if name in program.model.likelihood):
            whole, data = trace.distributions[name], arguments.data.get(name, 0.0)
            shape = np.broadcast_shapes(whole.batch_shape + whole.event_shape, jnp.shape(data))
            batch = shape[: len(shape) - len(whole.event_shape)]
            with contextlib.suppress(Error):  # The family has no formula for its mean.
                results[name] = compute_mean(name, get_value_distribution(whole).expand(batch))
            if name in self.masked and name in results:
                is_predicted = find_observed_elements(whole, shape) | jnp.isnan(data)
                results[name] = jnp.where(is_predicted, results[name], np.nan)
        return self.selection.take_new_rows(results)

    def compute_variances(
        self, program: Program, arguments: DensityArguments, flat: Array, root: Array
    ) -> Values:
        evaluate = partial(self.evaluate, program, arguments)
        return compute_variances(evaluate, flat, root, DIRECTION_BATCH_SIZE)
