"""The exact posterior of a model with ordinal items, by data augmentation.

A row's likelihood is a multivariate normal probability of a box. The GHK factorization writes it as
an expectation over one auxiliary standard normal for each value: variable by variable, it is mapped
into the category's interval, and the interval's conditional probability multiplies the weight.
Sampling the auxiliaries with the parameters leaves the parameters' posterior exact, for any
covariance structure. A missing value has the interval (−∞, ∞).
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes import distributions as dist
from jaxbayes import special
from jaxbayes.arrays import Numbers
from jaxbayes.model import bind
from jaxbayes.structural.bayes.moment_model import PosteriorModel
from jaxbayes.structural.bayes.normal_approximations import (
    compute_lower_tail,
    compute_tail_quantile,
)
from jaxbayes.structural.ram.ordinal import compute_conditional
from jaxbayes.structural.ram.table import Table
from jaxbayes.structural.statistics.margins import INFINITE_LIMIT
from jaxbayes.structural.statistics.samples import Sample

ROW_FIELDS = ("predictors", "measurements", "is_measured", "limit_rows", "is_infinite")
"""By variable and row: a continuous value, whether there is one, the table rows of the lower and
the upper threshold, and whether each of those limits is infinite."""

_compute_once = jax.lax.optimization_barrier
"""XLA would otherwise repeat a special function in each fusion that uses it."""


class ProbitModel(PosteriorModel):
    """The priors, the auxiliary variables and the GHK weights."""

    def get_auxiliary_shapes(self) -> dict[str, tuple[int, ...]]:
        size, samples = len(self.parameters.table.endogenous), self.parameters.samples
        return {f"auxiliary {k}": (size, sample.n) for k, sample in enumerate(samples)}

    def _build_group_data(self, group: int, sample: Sample) -> dict[str, np.ndarray]:
        table, rows = self.parameters.table, np.asarray(sample.rows).T
        items = table.ordinal_indices[group]
        is_measured, limit_rows = ~np.isnan(rows), np.full((2, *rows.shape), -1)
        for variable, thresholds in zip(items.variables, items.thresholds, strict=True):
            codes = rows[variable, is_measured[variable]].astype(int)
            padded = np.pad(thresholds, 1, constant_values=-1)
            limit_rows[:, variable, is_measured[variable]] = padded[codes], padded[codes + 1]
        is_measured[items.variables] = False
        order = _order_variables(table)
        limit_rows = limit_rows[:, order]
        arrays = np.nan_to_num(rows[order]), is_measured[order], limit_rows.clip(0), limit_rows < 0
        fields = dict(zip(ROW_FIELDS, (rows[table.exogenous], *arrays), strict=True))
        return fields | {"counts": np.ones(sample.n)}

    def _build_group_likelihood(self, group: int) -> Any:
        arguments = {name: f"{name} {group}" for name in (*ROW_FIELDS, "auxiliary")}
        return bind(partial(_build_likelihood, self.parameters.table, group), **arguments)


def _order_variables(table: Table) -> np.ndarray:
    """Continuous variables come first, so that their densities involve no auxiliary variable."""
    items = table.ordinal_indices[0].variables
    return np.array(sorted(table.endogenous, key=lambda k: k in items))


def _build_likelihood(
    table: Table, group: int, _values: Numbers, **data: Numbers
) -> dist.Distribution:
    _values = _compute_once(_values)
    order, model = _order_variables(table), compute_conditional(table, _values, group)
    mean, covariance = model.moments.select(order)
    means = mean[:, None] + model.effects[np.ix_(order, table.exogenous)] @ data["predictors"]
    means, cholesky = _compute_once((means, special.cholesky(covariance)))
    limits = _compute_once(_values[data["limit_rows"]])
    inputs = limits, data["is_infinite"], data["measurements"], data["is_measured"]
    weights = compute_log_weights(means, cholesky, data["auxiliary"], *inputs)
    return dist.Custom(lambda counts: counts @ weights, event_shape=len(weights))


def compute_log_weights(
    means: Numbers,
    cholesky: Numbers,
    auxiliary: Numbers,
    limits: Numbers,
    is_infinite: Numbers,
    measurements: Numbers,
    is_measured: Numbers,
) -> jax.Array:
    """The log GHK weight of each row. The last two axes of an argument are variable and row."""

    def step(innovations: jax.Array, inputs: Any) -> tuple[jax.Array, jax.Array]:
        k, factor_row, mean, own_auxiliary, own_limits, own_is_infinite, value, has_value = inputs
        center, sd = mean + factor_row @ innovations, factor_row[k]
        infinities = np.array([[-INFINITE_LIMIT], [INFINITE_LIMIT]])
        standardized = jnp.where(own_is_infinite, infinities, (own_limits - center) / sd)
        z, log_probability = _map_into_interval(standardized, own_auxiliary)
        z = jnp.where(has_value, (value - center) / sd, z)
        log_density = -z * z / 2 - jnp.log(sd * math.sqrt(2 * math.pi))
        return innovations.at[k].set(z), jnp.where(has_value, log_density, log_probability)

    intervals = jnp.swapaxes(limits, 0, 1), jnp.swapaxes(is_infinite, 0, 1)
    moments = np.arange(len(cholesky)), cholesky, means
    inputs = *moments, auxiliary, *intervals, measurements, is_measured
    return jax.lax.scan(step, jnp.zeros_like(auxiliary), inputs)[1].sum(0)


@jax.custom_jvp
def _map_into_interval(limits: jax.Array, auxiliary: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The standard normal z within `limits` that has the rank of `auxiliary`, and log P(limits)."""
    z, probability, _ = _invert_truncated_cdf(limits, auxiliary)
    return z, jnp.log(probability)


@_map_into_interval.defjvp
def _differentiate_interval_map(primals: Any, tangents: Any) -> Any:
    """From Φ(z) = (1 − u) Φ(lower) + u Φ(upper), with u = Φ(auxiliary)."""
    (limits, auxiliary), (limit_changes, auxiliary_change) = primals, tangents
    z, probability, u = _invert_truncated_cdf(limits, auxiliary)
    points = jnp.concatenate([limits, auxiliary[None], z[None]])
    lower, upper, rank, own = _compute_once(jnp.exp(-points * points / 2) / math.sqrt(2 * math.pi))
    below, above = lower * limit_changes[0], upper * limit_changes[1]
    z_change = ((1 - u) * below + u * above + probability * rank * auxiliary_change) / own
    return (z, jnp.log(probability)), (z_change, (above - below) / probability)


def _invert_truncated_cdf(limits: jax.Array, auxiliary: jax.Array) -> tuple[jax.Array, ...]:
    """z, the probability of the interval, and u."""
    points = _compute_once(jnp.concatenate([limits, auxiliary[None]]))
    tails = _compute_once(compute_lower_tail(jnp.abs(points)))
    # Both Φ and 1 − Φ are kept, since each is accurate only where it is small.
    (lower, upper, u), complements = (jnp.where(s * points < 0, tails, 1 - tails) for s in (1, -1))
    below = (1 - u) * lower + u * upper
    above = (1 - u) * complements[0] + u * complements[1]
    magnitude = compute_tail_quantile(_compute_once(jnp.minimum(below, above)))
    probability = jnp.where(limits[0] > 0, complements[0] - complements[1], upper - lower)
    return _compute_once(jnp.where(below < above, -magnitude, magnitude)), probability, u
