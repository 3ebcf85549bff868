"""Labelled draws from a posterior, a prior or a predictive distribution."""

from collections.abc import Collection, Iterator, KeysView, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from jaxbayes.errors import Error, InputError, format_suggestion
from jaxbayes.model import LogDensity, ModelLike
from jaxbayes.results import arviz_export, draw_checks, sensitivity
from jaxbayes.results.context import Context
from jaxbayes.results.files import DrawsRecord, FilePath, Group, write_draws
from jaxbayes.results.observation_status import find_statuses
from jaxbayes.results.pickling import PickledModel, pickle_model, unpickle_model
from jaxbayes.results.pointwise import compute_pointwise_log_likelihood
from jaxbayes.results.prediction import PredictionOptions, plan_prediction
from jaxbayes.results.reference import Arrays, ModelMismatchError, select_draws
from jaxbayes.results.simulation import simulate_draws
from jaxbayes.results.variables import describe_variables

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

    from jaxbayes.results.bridge import Evidence

MAX_DISPLAYED_VARIABLES = 20
DETACHED = "is_detached"
"""The attribute of predictions whose data do not define a log density."""


class UnknownNameError(InputError, KeyError):
    """A result has no variable of this name."""

    __str__ = InputError.__str__


@dataclass(frozen=True, eq=False, repr=False)
class Draws:
    """Draws of named variables, each a NumPy array of shape `(chain, draw, ...)`.

    Attributes:
        variables: The draws by name. `draws[name]` is short for `draws.variables[name]`.
        stats: The sample statistics of each draw, under ArviZ's names, such as `"diverging"`.
        attrs: The metadata of the run, such as its seed and method.
        group: The ArviZ group that the variables belong to.
        context: The dims, coordinates and data of the draws.

    Example:
        ```python
        draws = jb.sample(model, data, seed=0)
        draws["theta"].mean(axis=(0, 1))
        az.plot_trace(draws.to_arviz())
        ```
    """

    variables: dict[str, np.ndarray]
    stats: dict[str, np.ndarray]
    attrs: dict[str, Any]
    group: Group
    context: Context
    _target: LogDensity | PickledModel[LogDensity] | None = field(default=None)

    @classmethod
    def from_target(
        cls,
        target: LogDensity,
        variables: Mapping[str, ArrayLike],
        stats: Mapping[str, ArrayLike] | None = None,
        attrs: Mapping[str, Any] | None = None,
        group: Group = "posterior",
    ) -> "Draws":
        """Label arrays that were drawn for `target`. `attrs` must be JSON-serializable."""
        arrays = [{k: np.asarray(x) for k, x in part.items()} for part in (variables, stats or {})]
        context = Context.from_target(target)
        return cls(arrays[0], arrays[1], dict(attrs or {}), group, context, target)

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.variables:
            raise UnknownNameError(
                f"There are no draws of {name!r}. {format_suggestion(name, self)}"
            )
        return self.variables[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.variables)

    def keys(self) -> KeysView[str]:
        """The names of the variables."""
        return self.variables.keys()

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of chains, and of draws in each."""
        return next(iter(self.variables.values())).shape[:2]

    @property
    def coords(self) -> Mapping[str, np.ndarray]:
        """The labels along each dim that has them."""
        return self.context.coords

    @property
    def target(self) -> LogDensity:
        """The log density that the draws came from."""
        if DETACHED in self.attrs:
            raise Error(
                "These predictions are conditional on the fitted rows, or lack some of the data, "
                "so the model cannot be evaluated on their rows alone. Use the draws of the fit."
            )
        if self._target is None:
            raise Error("These draws have no model. Attach it with jb.load(path, model).")
        return unpickle_model(self._target)

    def parameters(self) -> dict[str, np.ndarray]:
        """The draws of every parameter of the model, without the derived values."""
        for name in self.target.model.prior.keys() - self.keys():
            raise Error(f"This needs draws of every parameter, but {name!r} was not kept.")
        return {name: self[name] for name in self.target.model.prior}

    def summary(self, var_names: str | list[str] | None = None, **options: Any) -> "pd.DataFrame":
        """ArviZ's table of moments, credible intervals, ESS, R-hat and MCSE, by element.

        Args:
            var_names: The variables to show. By default, all.
            **options: Passed to `arviz.summary`, such as `ci_prob=0.95` or `ci_kind="hdi"`.
        """
        return arviz_export.build_summary(self.variables, self.context, var_names, options)

    def to_arviz(self, log_likelihood: bool = False, log_prior: bool = False) -> "xr.DataTree":
        """The draws, sample statistics and data as a `DataTree`, which all of ArviZ takes.

        With a log likelihood or predictive draws, masked and imputed elements are left out.

        Args:
            log_likelihood: Add the pointwise log likelihood, which `az.loo` and `az.compare` need.
            log_prior: Add the log prior of each parameter, which `az.plot_psense_dist` needs too.
        """
        groups = self._split_groups()
        if log_prior:
            terms = sensitivity.compute_log_terms(self.target, self.parameters())
            groups["log_prior"] = {name: terms[name] for name in self.target.model.prior}
        if log_likelihood:
            terms = compute_pointwise_log_likelihood(self.target, self.parameters())
            groups["log_likelihood"] = terms
        statuses = {}
        if (log_likelihood or self.group != "posterior") and (target := self._find_target()):
            points = select_draws({k: self[k] for k in target.model.prior if k in self})
            statuses = find_statuses(target, points, groups.get("log_likelihood", {}))
        return arviz_export.build_tree(groups, self.context, self.attrs, statuses)

    def predict(
        self,
        new_data: Any = None,
        *,
        seed: int,
        new_groups: bool = False,
        redraw: str | Collection[str] = (),
        coords: Mapping[str, Any] | None = None,
        append: bool = False,
        include_derived: str | Collection[str] = (),
    ) -> "Draws":
        """Sample the posterior predictive distribution: observations given each draw.

        New rows follow the model on the fitted and new rows together, given the fitted ones.

        Args:
            new_data: The rows to predict. Observations may be omitted, and so may scalars and the
                inputs of priors that keep their values. By default, the data of the fit.
            seed: The random seed.
            new_groups: Accept group labels that the fit did not see, and draw their effects from
                the prior given the other parameters.
            redraw: Parameters to resample from their priors, with all that depend on them.
            coords: Labels for the dims of the new rows.
            append: The new rows continue the fitted ones. It is required where an entry couples
                rows, as `cumsum(x)` does, but not for a `MultivariateNormal` or `Markov` series.
            include_derived: Private derived values to return too, such as `["_mean"]`.

        Returns:
            The observations, with the corresponding parameters and derived values. `to_arviz()`
            puts the observations in the group `posterior_predictive`, or for new data in
            `predictions`.

        Raises:
            InputError: Appending the new rows would change the distribution of the fitted ones.
        """
        parameters = self.parameters()
        options = PredictionOptions(new_groups, append, include_derived, coords, redraw)
        plan = plan_prediction(self.target, _select_probe_draws(parameters), new_data, options)
        known = {name: parameters[name] for name in plan.parameters}
        variables = simulate_draws(
            plan.target, known, self.shape, seed, plan.row_count, plan.selection
        )
        group: Group = "posterior_predictive" if new_data is None else "predictions"
        group = "prior" if self.group == "prior" else group
        if plan.is_standalone:
            return Draws.from_target(plan.target, variables, self.stats, self.attrs, group)
        return Draws(variables, dict(self.stats), self.attrs | {DETACHED: 1}, group, plan.context)

    def log_evidence(self, *, seed: int, check_priors: bool = True) -> "Evidence":
        """The log marginal likelihood by bridge sampling: a `value` and its `stderr`.

        For a tempered run it is the estimate from the ladder, which covers every mode.

        Args:
            seed: The random seed of the proposal draws.
            check_priors: Raise if a prior is improper or not normalized. Without the check, the
                result is the log integral of the density as it is written.
        """
        from jaxbayes.optimize.coordinates import get_angle_mask
        from jaxbayes.results.bridge import NORMALIZER_KEYS, Evidence, estimate_log_evidence
        from jaxbayes.results.normalization import require_normalized_priors

        parameters = self._get_posterior_parameters("Bridge sampling")
        if "pareto_k" in self.attrs:
            raise Error("Bridge sampling needs draws from jb.sample, not from an approximation.")
        if check_priors:
            require_normalized_priors(self.target, {k: x[0, -1] for k, x in parameters.items()})
        if NORMALIZER_KEYS[0] in self.attrs and not get_angle_mask(self.target).any():
            return Evidence(*(self.attrs[key] for key in NORMALIZER_KEYS))
        return estimate_log_evidence(self.target, parameters, seed)

    def prior_sensitivity(
        self, priors: str | Collection[str] | None = None, **options: Any
    ) -> "pd.DataFrame":
        """How far each variable moves when the prior, or the likelihood, is raised to a power.

        This is ArviZ's power-scaling diagnostic (Kallioinen et al. 2024). A `prior` above 0.05
        means that the prior matters: it conflicts with the data if `likelihood` is above 0.05 too,
        and otherwise dominates them.

        Args:
            priors: The parameters whose priors are scaled. By default, those whose priors depend
                on no other parameter: the rest are the structure of a hierarchy.
            **options: Passed to `arviz.psense_summary`, such as `var_names=["mu"]`.
        """
        parameters = self._get_posterior_parameters("Prior sensitivity")
        return sensitivity.compute_prior_sensitivity(
            self.target, parameters, self.variables, priors, options
        )

    def save(self, path: FilePath) -> None:
        """Write a netCDF file that both `jb.load` and `az.from_netcdf` open.

        The write is atomic, so a failure leaves an existing file unchanged.
        """
        record = DrawsRecord(
            self.variables, self.stats, self.attrs, self.group, self._add_reference()
        )
        tree = arviz_export.build_tree(self._split_groups(), self.context, self.attrs)
        write_draws(path, tree, record)

    def _split_groups(self) -> dict[str, Arrays]:
        """The variables and statistics, by ArviZ group."""
        groups: dict[str, Arrays] = {self.group: self.variables, "sample_stats": self.stats}
        if self.group == "posterior":
            return groups
        observed = {k: x for k, x in self.variables.items() if k in self.context.observed}
        latent = {k: x for k, x in self.variables.items() if k not in observed}
        if self.group == "prior":
            return groups | {"prior": latent, "prior_predictive": observed}
        return groups | {"posterior": latent, self.group: observed}

    def _find_target(self) -> LogDensity | None:
        try:
            return self.target
        except Error:
            return None

    def _add_reference(self) -> Context:
        """The context, with the reference values of the model if the draws have one."""
        if (target := self._find_target()) is None:
            return self.context
        parameters = {name: x for name, x in self.variables.items() if name in target.model.prior}
        return self.context.add_reference(target, select_draws(parameters))

    def _get_posterior_parameters(self, purpose: str) -> dict[str, np.ndarray]:
        if self.group != "posterior":
            raise Error(
                f"{purpose} needs the draws that jb.sample returned, not {self.group} draws."
            )
        return self.parameters()

    def __reduce__(self) -> tuple[object, ...]:
        target = None if self._target is None else pickle_model(self._target)
        return type(self), (
            self.variables,
            self.stats,
            self.attrs,
            self.group,
            self.context,
            target,
        )

    def __copy__(self) -> "Draws":
        return replace(self)

    def __deepcopy__(self, memo: object) -> "Draws":
        variables, stats = (
            {name: x.copy() for name, x in part.items()} for part in (self.variables, self.stats)
        )
        return replace(self, variables=variables, stats=stats, attrs=dict(self.attrs))

    def __repr__(self) -> str:
        chain_count, draw_count = self.shape
        size = f"{chain_count} chain{'s' * (chain_count > 1)} × {draw_count} draws"
        lines = [f"Draws: {self.group.replace('_', ' ')}, {size}"]
        names = list(self)[:MAX_DISPLAYED_VARIABLES]
        for name in names:
            dims, shape = self.context.dims.get(name), self[name].shape[2:]
            axes = [f"{dim}: {n}" for dim, n in zip(dims, shape, strict=False)] if dims else shape
            size = f"({', '.join(map(str, axes))})" if shape else ""
            lines.append(f"  {name:{max(map(len, names))}}  {size}".rstrip())
        if hidden_count := len(self.variables) - len(names):
            lines.append(f"  and {hidden_count} more")
        if divergence_count := np.sum(self.stats.get("diverging", 0)):
            lines.append(f"{divergence_count} divergences")
        return "\n".join(lines)


def _select_probe_draws(parameters: Arrays) -> dict[str, np.ndarray]:
    """A few draws. One has the maxima of discrete parameters, as zeros would hide their terms."""
    points = select_draws(parameters)
    for name in (name for name, x in parameters.items() if x.dtype.kind in "biu"):
        points[name][-1] = parameters[name].max((0, 1))
    return points


def attach_model(draws: Draws, model: ModelLike) -> Draws:
    """Loaded draws with their model.

    Raises:
        ModelMismatchError: `model` is not the one that produced the draws.
    """
    context, variables = draws.context, draws.variables
    if DETACHED in draws.attrs:
        return draws
    target = context.build_target(model)
    recorded = describe_variables(target)
    # A derived value takes the shape of any simulated observation that it depends on.
    simulated = {name for name in context.observed if name not in context.data}
    for name in (name for name in variables if name not in context.observed):
        shape = variables[name].shape[2:]
        if name not in recorded or (
            recorded[name].shape != shape and simulated.isdisjoint(target.model.parents(name))
        ):
            raise ModelMismatchError(f"it has no variable {name!r} of shape {shape}")
    if context.reference is None:
        draw_checks.validate_derived_draws(target, variables)
        has_parameters = variables.keys() >= target.model.prior.keys()
        if draws.group == "posterior" and has_parameters and "lp" in draws.stats:
            parameters = {name: variables[name] for name in target.model.prior}
            draw_checks.validate_stored_log_density(target, parameters, draws.stats["lp"])
    return replace(draws, _target=target)
