"""A structural model as a `Model` in which each row is an observation, for every method."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes import distributions as dist
from jaxbayes import special, supports
from jaxbayes.arrays import Numbers, Shape
from jaxbayes.data.containers import read_entries
from jaxbayes.distributions.multivariate import Elliptical
from jaxbayes.errors import InputError
from jaxbayes.model import Model, bind
from jaxbayes.structural.bayes.parameters import Parameters, compute_valid_values
from jaxbayes.structural.ram.moments import compute_observed_moments
from jaxbayes.structural.ram.table import Table
from jaxbayes.structural.statistics.columns import read_rows
from jaxbayes.supports import Support
from jaxbayes.variates import standard

OUTCOMES = "observed"
ROW_DATA = (OUTCOMES, "predictors", "pattern", "pattern_group", "pattern_observed")


class RowModel(Model):
    """A `Model` that keeps its `Parameters`, for pickling and loading."""

    parameters: Parameters

    def __reduce__(self) -> tuple[Any, ...]:
        return build_row_model, (self.parameters,)


def require_continuous(table: Table, purpose: str) -> None:
    if table.ordinal_indices:
        raise InputError(
            f"{purpose} are not available with ordinal items, whose likelihood has no closed form."
        )


def build_row_model(parameters: Parameters) -> RowModel:
    """Each row is an observation, given its predictors, and each parameter has its own name."""
    table, priors = parameters.table, parameters.priors
    require_continuous(table, "model(), pointwise likelihoods, predictions and evidence")
    parameters.samples[0].get_row_patterns("Pointwise likelihoods, predictions and evidence")
    labels = [sample.label for sample in parameters.samples]
    evaluate = partial(
        compute_valid_values, table, parameters.assemble, parameters.unconstrained_blocks
    )
    constants = parameters.constants

    def compute_values(**parts: Numbers) -> Numbers:
        return evaluate(jnp.concatenate([jnp.ravel(parts[name]) for name in priors]), constants)

    derived = {"_values": bind(compute_values, **{name: name for name in priors})}
    for k in np.flatnonzero(table.parameter_index >= 0):
        if table.names[k] not in priors:
            derived[table.names[k]] = bind(partial(lambda k, _values: _values[k], k))
    for one in table.definitions:
        derived[one.name] = bind(
            partial(lambda name, _values: table.evaluate_definitions(_values)[name], one.name)
        )
    arguments = ["_values", "predictors"] if table.exogenous else ["_values"]
    if len(labels) > 1 or not parameters.samples[0].is_complete:
        arguments += ROW_DATA[2:]
    likelihood = {
        OUTCOMES: bind(
            partial(_build_row_distribution, table), **{name: name for name in arguments}
        )
    }
    prepare = partial(_prepare_data, table, parameters.samples[0].group_column, labels)
    model = RowModel(priors, likelihood, derived, prepare=prepare)
    vars(model).update(parameters=parameters)
    return model


def _prepare_data(
    table: Table, group: str | None, labels: Sequence[Any], data: Any
) -> Mapping[str, Any]:
    """The arrays that a row model reads. To be predicted, outcomes may be absent."""
    present = {str(name) for name in read_entries(data)}
    predictors = [table.observed[k] for k in table.exogenous]
    outcomes = [name for name in table.observed if name not in predictors]
    is_absent = bool(predictors) and present.isdisjoint(outcomes)
    rows, _, codes, *_ = read_rows(data, predictors if is_absent else table.observed, group, labels)
    if is_absent and (codes < 0).any():
        raise InputError(f"A row cannot be predicted, since its label in {group!r} is missing.")
    rows, codes = rows[codes >= 0], codes[codes >= 0]
    if is_absent:
        given, rows = rows, np.zeros((len(rows), len(table.observed)))
        rows[:, table.exogenous] = given
    arrays = build_row_arrays(table, rows, codes)
    if is_absent:
        del arrays[OUTCOMES]
    return arrays


def build_row_arrays(table: Table, rows: np.ndarray, groups: np.ndarray) -> dict[str, np.ndarray]:
    outcomes = np.delete(rows, table.exogenous, axis=1)
    kinds, pattern = np.ones((1, 1 + outcomes.shape[1]), int), np.zeros(len(rows), int)
    kinds[0, 0] = 0
    if groups.any() or np.isnan(outcomes).any():
        keys = np.column_stack([groups, ~np.isnan(outcomes)])
        kinds, pattern = np.unique(keys, axis=0, return_inverse=True)
    arrays = outcomes, rows[:, table.exogenous], pattern.ravel(), kinds[:, 0], kinds[:, 1:] > 0
    return dict(zip(ROW_DATA, arrays, strict=True))


def _build_row_distribution(table: Table, _values: Numbers, **data: Numbers) -> dist.Distribution:
    """The normal distribution of the outcomes given the predictors."""
    x = np.array(table.exogenous, int)
    y = np.setdiff1d(np.arange(len(table.observed)), x)
    groups = [compute_observed_moments(table, _values, k) for k in range(len(table.matrix_indices))]
    which = data["pattern_group"][data["pattern"]] if "pattern" in data else None
    loc, covariances = jnp.zeros(len(y)), []
    for k, (mean, covariance) in enumerate(groups):
        center, among = mean[y], covariance[y][:, y]
        if len(x):
            factor = special.cholesky(covariance[x][:, x])
            slopes = special.solve_lower(factor, covariance[y][:, x])
            center += special.apply(
                slopes, special.solve_lower(factor, data["predictors"] - mean[x])
            )
            among -= special.outer_square(slopes)
        loc = center if which is None else jnp.where(which[:, None] == k, center, loc)
        covariances.append(among)
    if which is None:
        return dist.MultivariateNormal(loc, covariances[0])
    by_pattern = jnp.stack(covariances)[data["pattern_group"]]
    return dist.Masked(
        PatternNormal(loc, by_pattern, data["pattern_observed"], data["pattern"]), True
    )


class PatternNormal(Elliptical):
    """Normal rows that share a few covariance matrices, and whose missing values are NaN."""

    covariances: Numbers
    observed: Numbers
    pattern: Numbers

    _domains: ClassVar[dict[str, Support]] = {"loc": supports.real_vector}

    def __init__(
        self, loc: Numbers, covariances: Numbers, observed: Numbers, pattern: Numbers
    ) -> None:
        self._assign(covariances=covariances, observed=observed, pattern=pattern)
        self._set(loc=loc)

    def admits(self, x: Numbers) -> Numbers:
        return ~jnp.isinf(x).any(-1)

    def _log_prob(self, x: Numbers) -> Numbers:
        pairs = self.observed[:, :, None] & self.observed[:, None, :]
        factors = special.cholesky(jnp.where(pairs, self.covariances, np.eye(x.shape[-1])))
        is_observed, whiteners = (
            self.observed[self.pattern],
            special.invert_lower(factors)[self.pattern],
        )
        z = special.apply(whiteners, jnp.where(is_observed, x - self.loc, 0))
        squares = jnp.sum(z * z + np.log(2 * np.pi) * is_observed, -1)
        return -squares / 2 - special.log_det_factor(factors)[self.pattern]

    def _sample(self, key: jax.Array, shape: Shape) -> Numbers:
        z = standard.normal(key, shape + self.event_shape)
        return self.loc + special.apply(special.cholesky(self.covariances)[self.pattern], z)
