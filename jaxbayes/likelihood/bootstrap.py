"""The nonparametric bootstrap of a point estimate."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxbayes.errors import InputError, as_names, validate_choice, validate_integer, warn
from jaxbayes.likelihood.mle import mle
from jaxbayes.likelihood.refitting import require_replicate_memory
from jaxbayes.likelihood.replicates import Replicates
from jaxbayes.likelihood.resampling import get_row_codes
from jaxbayes.model import ModelLike, Values, build_log_density
from jaxbayes.model.packing import flatten_values
from jaxbayes.optimize.result import SUCCESS_STATUSES
from jaxbayes.random import generate_key_data
from jaxbayes.results.fit import Clusters, Fit
from jaxbayes.results.intervals import Interval, compute_tail_probability
from jaxbayes.results.tables import build_interval_columns, build_table

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(Replicates):
    """What `bootstrap` returns. Print it for a table.

    Attributes:
        fit: The fit to the original data.
    """

    fit: Fit

    def stderr(self) -> dict[str, Any]:
        """The standard deviation over the replicates. It is NaN if any has no finite estimate."""
        with np.errstate(invalid="ignore"):
            return {name: x.std(0, ddof=1) for name, x in self.estimate.items()}

    def interval(self, level: float = 0.95, method: str = "percentile") -> dict[str, Interval]:
        """Intervals by `"percentile"`, or `"studentized"` with each replicate's own standard error.

        A failed replicate counts as lying beyond both ends, so failures can only widen an interval.
        """
        if validate_choice("method", method, ("percentile", "studentized")) == "percentile":
            return {name: _compute_percentiles(x, level) for name, x in self.estimate.items()}
        intervals, errors = {}, self.fit.stderr()
        for name, x in self.estimate.items():
            center = self.fit.estimate[name]
            with np.errstate(all="ignore"):
                pivot = np.where(errors[name] == 0, 0, (center - x) / self.refits.stderr[name])
                bounds = (center + errors[name] * t for t in _compute_percentiles(pivot, level))
                intervals[name] = Interval(*bounds)
        return intervals

    def summary(self, level: float = 0.95) -> "pd.DataFrame":
        """A table of the estimates, with bootstrap standard errors and percentile intervals."""
        low, high = _compute_percentiles(self._stack_columns(self.estimate), level)
        return build_table(
            self._get_labels(),
            estimate=self._flatten(self.fit.estimate),
            stderr=flatten_values(self.stderr()),
            **build_interval_columns(low, high, level),
        )

    def _get_asymptotic_normal(self) -> tuple[Values, Values]:
        return self.fit.estimate, self.fit.stderr()

    def _get_labels(self) -> list[str]:
        return self.fit.get_labels(*self.estimate)


def bootstrap(
    model: ModelLike | Fit,
    data: Any = None,
    *,
    seed: int,
    replicates: int = 1000,
    clusters: Clusters = None,
    init: Any = None,
    fixed: Values | None = None,
    keep: str | Iterable[str] | None = None,
    coords: Mapping[str, Any] | None = None,
) -> Bootstrap:
    """Efron's nonparametric bootstrap of any `Fit`, or of `mle(model, data)`.

    Rows, the first axis of the observations, are resampled with replacement; in a multi-group
    structural model, within each group. With `clusters`, a label for each row, whole clusters are
    resampled. A row with a frequency weight counts as that many rows. Summaries of the data, in an
    entry or in `prepare`, are computed again for each resample. The other arguments are those of
    `mle` and `sampling_distribution`.
    """
    replicates = validate_integer("replicates", replicates, 2)
    keep = None if keep is None else as_names(keep)
    if isinstance(model, Fit):
        if any(argument is not None for argument in (data, init, fixed, coords)):
            raise InputError("A Fit has its own data, init, fixed and coords. Leave them out.")
        fit = model
        _require_memory(replicates, fit.free_parameters, fit.estimate, keep)
    else:
        target = build_log_density(model, data, coords)
        get_row_codes(target, clusters)  # Report invalid rows or clusters before fitting.
        _require_memory(replicates, target.dimension, target.program.recorded, keep)
        fit = mle(target, init=init, fixed=fixed)
    key_data = generate_key_data(seed, shape=(replicates,))
    result = Bootstrap(fit.refit_resamples(key_data, clusters, keep), fit)
    if result.counts.keys() - {*SUCCESS_STATUSES, "heywood"}:
        warn(f"{result._get_heading()[0]}. Use .interval(), which allows for the failures.")
    return result


def _require_memory(
    count: int, dimension: int, values: Mapping[str, Any], keep: Sequence[str] | None
) -> None:
    names = values if keep is None else filter(values.__contains__, keep)
    require_replicate_memory(count, dimension, sum(np.size(values[name]) for name in names))


def _compute_percentiles(values: np.ndarray, level: float) -> Interval:
    """The (R + 1) α-th smallest and largest of R values (Davison and Hinkley 1997, section 5.2)."""
    rank = max(int((len(values) + 1) * compute_tail_probability(level) + 1e-9), 1) - 1
    low, high = (np.sort(np.where(np.isnan(values), -np.inf, s * values), 0)[rank] for s in (1, -1))
    return Interval(low, -high)
