"""`laplace` for each data set of a batch."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes.approximate.laplace import Laplace, Scale, approximate_target, build_laplace_objective
from jaxbayes.likelihood.batch_result import BatchResult
from jaxbayes.likelihood.batch_search import BatchSearch, warn_of_failures
from jaxbayes.likelihood.delta import compute_free_root
from jaxbayes.likelihood.refitting import Columns, EstimateSummarizer
from jaxbayes.model.batch import Batch
from jaxbayes.model.packing import unpack
from jaxbayes.optimize import Objective, OptimizationResult, get_free_labels
from jaxbayes.optimize.objective import ObjectiveArguments, ObjectiveFunction
from jaxbayes.results.fit import resolve_init
from jaxbayes.results.normalization import require_normalized_priors
from jaxbayes.results.tables import build_table

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class BatchLaplace(BatchResult):
    """What `laplace` returns for `batch=`.

    It has the members of a `Laplace`, each with a leading axis of data sets. `result[k]` is the
    `Laplace` of data set k, which can be sampled and diagnosed.
    """

    scale: Scale
    _search: BatchSearch

    @property
    def mode(self) -> dict[str, np.ndarray]:
        """The constrained values of the parameters, and the derived values, at each mode."""
        return unpack(self._columns["estimate"], self._search.batch.target.program.recorded)

    @property
    def free_labels(self) -> list[str]:
        """The label of each coordinate of the expansion."""
        return get_free_labels(self._search.batch.target)

    @property
    def log_normaliser(self) -> np.ndarray:
        """The approximate log integral of each joint density as it is written."""
        constant = self._search.objective.dimension / 2 * math.log(2 * math.pi)
        return self._columns["value"] + self._columns["log_det"] + constant

    @cached_property
    def log_evidence(self) -> np.ndarray:
        """The approximate log marginal likelihoods. Every prior must integrate to one."""
        batch, mode = self._search.batch, self.mode
        model, indices = batch.target.model, np.flatnonzero(self.status == "converged")
        are_priors_shared = batch.shares_priors
        for index in (indices[:1] if are_priors_shared else indices).tolist():
            values = {name: mode[name][index] for name in model.prior}
            require_normalized_priors(batch.get_target(index), values)
        return self.log_normaliser

    def covariance(self) -> np.ndarray:
        """H⁻¹ on the scale of the expansion, of shape `(batch, d, d)`, ordered by `free_labels`."""
        summarizer = LaplaceSummarizer(tuple(self.mode), has_covariance=True)
        return self._search.run(summarizer, self._columns)["covariance"]

    def summary(self) -> "pd.DataFrame":
        """The table of `Laplace.summary`, indexed by data set and element."""
        labels = self._search.batch.target.get_labels(*self.mode)
        mode, sd = (self._columns[key].ravel() for key in ("estimate", "stderr"))
        return self._index_by_batch(build_table(labels * len(self), mode=mode, sd=sd), labels)

    def __getitem__(self, index: int) -> Laplace:
        target = self._search.batch.get_target(self._validate_index(index))
        return approximate_target(target, self.scale, self._search.init)


def approximate_batch(batch: Batch, scale: Scale, init: Any) -> BatchLaplace:
    """Implement `laplace` for `batch=`."""
    target = batch.target
    objective = build_laplace_objective(target, scale)
    if init is not None:
        init = target.validate_values(resolve_init(target, init), "init", complete=False)
    search = BatchSearch(batch, objective, init, {}, by_mass=True)
    columns = search.run(LaplaceSummarizer(tuple(target.program.recorded)))
    # The expansion needs a smooth mode inside the support.
    columns["value"][columns["status"] != "converged"] = np.nan
    columns["position"][columns["status"] != "converged"] = np.nan
    columns["status"][columns["status"] == "boundary"] = "no maximum"
    warn_of_failures(columns)
    return BatchLaplace(columns, scale, search)


@dataclass(frozen=True)
class LaplaceSummarizer(EstimateSummarizer):
    """The mode, its standard deviations, and log det R for the covariance R Rᵀ."""

    has_covariance: bool = False

    def summarize_regular(
        self,
        function: ObjectiveFunction,
        arguments: ObjectiveArguments,
        position: Array,
        root: Array,
    ) -> dict[str, Array]:
        results = super().summarize_regular(function, arguments, position, root)
        if function.kind == "posterior":  # The expansion is on the constrained scale.
            root = compute_free_root(function, position, arguments, root)[1]
        results["log_det"] = jnp.linalg.slogdet(root)[1]
        return results | ({"covariance": root @ root.T} if self.has_covariance else {})

    def summarize_irregular(self, objective: Objective, maximum: OptimizationResult) -> Columns:
        if maximum.status != "converged":
            return {}
        compiled = objective.get_compiled(self.summarize_regular)
        return compiled(objective.arguments, maximum.position, maximum.root)
