"""`mle` and `posterior_mode` for each data set of a batch."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array

from jaxbayes.arrays import get_epsilon, get_real_dtype
from jaxbayes.errors import Error, validate_choice
from jaxbayes.likelihood import observations
from jaxbayes.likelihood.batch_result import BatchResult, restore_dtypes
from jaxbayes.likelihood.batch_search import BatchSearch, warn_of_failures
from jaxbayes.likelihood.delta import COVARIANCE_KINDS, compute_free_root
from jaxbayes.likelihood.elements import build_objective, read_elements
from jaxbayes.likelihood.fit import ModelFit, fit_target
from jaxbayes.likelihood.refitting import Columns, EstimateSummarizer
from jaxbayes.model import LogDensity, ModelLike, Values
from jaxbayes.model.batch import Batch
from jaxbayes.model.packing import flatten_values, unpack
from jaxbayes.optimize import Objective, OptimizationResult, get_free_labels
from jaxbayes.optimize.newton import compute_inverse_root
from jaxbayes.optimize.objective import ObjectiveArguments, ObjectiveFunction, ObjectiveKind
from jaxbayes.results.context import Context
from jaxbayes.results.files import FilePath
from jaxbayes.results.fit import build_wald_intervals, resolve_init
from jaxbayes.results.fit_files import write_fit
from jaxbayes.results.intervals import Interval
from jaxbayes.results.manifest import Manifest, decode_context, encode_context
from jaxbayes.results.reference import ModelMismatchError
from jaxbayes.results.tables import build_wald_table

if TYPE_CHECKING:
    import pandas as pd

TEXT_COLUMNS = ("status", "message")


@dataclass(frozen=True, eq=False, repr=False)
class BatchFit(BatchResult):
    """What `mle` and `posterior_mode` return for `batch=`.

    It has the members of a `Fit`, each with a leading axis of data sets. `fit[k]` is the `Fit` of
    data set k, for tests, profiles, clustered errors and the bootstrap.
    """

    _metadata: Manifest
    """The kind of objective, and the shapes and labels of the variables."""
    _search: BatchSearch | None
    _record: Manifest | None = None
    """The contents of the file, if it was loaded without its model."""
    _cache: dict[tuple[str, bool], Columns] = field(default_factory=dict)

    @property
    def estimate(self) -> dict[str, np.ndarray]:
        """The value of each parameter and derived value.

        An integer or boolean value keeps its dtype, unless a data set has no estimate and is NaN.
        """
        estimate = self._unpack(self._columns["estimate"])
        return restore_dtypes(estimate, self._metadata.get("dtypes", {}))

    @property
    def log_likelihood(self) -> np.ndarray:
        """The log likelihood at each estimate."""
        return self._columns["log_likelihood"]

    @property
    def observations(self) -> np.ndarray:
        """The number of observations n, with frequency weights and without masked ones."""
        if "observations" not in self._columns:
            raise Error("A Density has no separate observations to count. Write it as a jb.Model.")
        return self._columns["observations"]

    @property
    def free_labels(self) -> list[str]:
        """The label of each element that was estimated."""
        return self._metadata["free_labels"]

    @property
    def free_parameters(self) -> int:
        """The number of elements that were estimated for each data set, k."""
        return len(self.free_labels)

    @property
    def aic(self) -> np.ndarray:
        """Akaike's information criterion, 2 k − 2 ℓ."""
        self._require_likelihood("AIC")
        return 2 * self.free_parameters - 2 * self.log_likelihood

    @property
    def bic(self) -> np.ndarray:
        """The Bayesian information criterion, k log n − 2 ℓ."""
        self._require_likelihood("BIC")
        if np.any(self._columns.get("is_count_ambiguous", False)):
            raise Error(
                "BIC needs the number of observations n, which is ambiguous: the likelihood has "
                "fewer joint observations than their length. Write a series with dist.Markov."
            )
        return self.free_parameters * np.log(self.observations) - 2 * self.log_likelihood

    def stderr(self, kind: str = "observed") -> dict[str, np.ndarray]:
        """The standard errors, by any `kind` of `Fit`. They are NaN where that kind is singular."""
        return self._unpack(self._compute_columns(kind, False)["stderr"])

    def covariance(self, kind: str = "observed") -> np.ndarray:
        """The covariance matrices, of shape `(batch, k, k)`, in the order of `free_labels`."""
        is_free = self._get_search().is_free
        return self._compute_columns(kind, True)["covariance"][:, is_free][:, :, is_free]

    def interval(self, level: float = 0.95, *, kind: str = "observed") -> Mapping[str, Interval]:
        """Wald intervals: `low, high = fit.interval()[name]`."""
        return build_wald_intervals(self.estimate, self.stderr(kind), level)

    def summary(self, kind: str = "observed", level: float = 0.95) -> "pd.DataFrame":
        """The table of `Fit.summary`, indexed by data set and element."""
        estimate, stderr = self._columns["estimate"], self._compute_columns(kind, False)["stderr"]
        labels = self._metadata["labels"]
        table = build_wald_table(labels * len(self), estimate.ravel(), stderr.ravel(), level)
        return self._index_by_batch(table, labels)

    def save(self, path: FilePath) -> None:
        """Write the fits and their data to a file that `jb.load` opens, as `Fit.save` does."""
        write_fit(path, self._record or self._build_record())

    def __getitem__(self, index: int) -> ModelFit:
        search = self._get_search()
        target, objective = search.batch.get_target(self._validate_index(index)), search.objective
        fixed = {**objective.fixed, **search.fixed_elements}
        return fit_target(target, objective.kind, search.init, fixed)

    def _build_record(self) -> Manifest:
        search = self._get_search()
        batch = search.batch
        indices = np.delete(np.arange(batch.size), list(batch.errors))
        shared = Context.from_target(batch.target).add_reference(batch.target, {})
        context, data = encode_context(shared.add_batch_references(batch.get_target, indices))
        return {
            "type": "batch",
            "context": context,
            "data": data,
            "batch_data": batch.data,
            "errors": list(batch.errors.items()),
            "metadata": self._metadata,
            "columns": self._columns | {key: self._columns[key].tolist() for key in TEXT_COLUMNS},
            "init": search.init,
            "fixed": dict(search.objective.fixed),
            "fixed_elements": dict(search.fixed_elements),
        }

    def _get_search(self) -> BatchSearch:
        if self._search is None:
            raise Error("This needs the model of the fits. Attach it with jb.load(path, model).")
        return self._search

    def _compute_columns(self, kind: str, has_covariance: bool) -> Columns:
        if (key := (validate_choice("kind", kind, COVARIANCE_KINDS), has_covariance)) == (
            "observed",
            False,
        ):
            return self._columns
        if kind != "observed":
            self._require_likelihood(f"kind={kind!r}")
        if key not in self._cache:
            summarizer = FitSummarizer(tuple(self._metadata["shapes"]), *key)
            self._cache[key] = self._get_search().run(summarizer, self._columns)
        return self._cache[key]

    def _unpack(self, flat: np.ndarray) -> dict[str, np.ndarray]:
        shapes = self._metadata["shapes"].items()
        return unpack(
            flat, {name: jax.ShapeDtypeStruct(shape, flat.dtype) for name, shape in shapes}
        )

    def _require_likelihood(self, purpose: str) -> None:
        if self._metadata["objective"] != "likelihood":
            raise Error(f"{purpose} needs the maximum of the likelihood, not a mode. Use jb.mle.")


def fit_batch(batch: Batch, kind: ObjectiveKind, init: Any, fixed: Values) -> BatchFit:
    """Implement `mle` and `posterior_mode` for `batch=`."""
    target, recorded = batch.target, batch.target.program.recorded
    objective, fixed_elements = build_objective(target, kind, read_elements(target, fixed, "fixed"))
    if init is not None:
        init = target.validate_values(resolve_init(target, init), "init", complete=False)
    search = BatchSearch(batch, objective, init, fixed_elements)
    columns = search.run(FitSummarizer(tuple(recorded)))
    warn_of_failures(columns)
    estimate, has_estimate = unpack(columns["estimate"], recorded), ~np.isnan(columns["value"])
    for name, x in fixed_elements.items():  # Undo the rounding of the map to a position and back.
        estimate[name][has_estimate] = np.where(np.isnan(x), estimate[name][has_estimate], x)
    metadata = {
        "objective": kind,
        "shapes": {name: x.shape for name, x in recorded.items()},
        "dtypes": {name: x.dtype.name for name, x in recorded.items()},
        "labels": target.get_labels(*recorded),
        "free_labels": np.array(get_free_labels(target, objective.fixed), object)[
            search.is_free
        ].tolist(),
    }
    return BatchFit(columns, metadata, search)


def restore_batch_fit(record: Manifest, model: ModelLike | None) -> BatchFit:
    """The fits in a file. Raises `ModelMismatchError` if `model` is not the one that was fitted."""
    stored, metadata = record["columns"], record["metadata"]
    columns = stored | {key: np.array(stored[key], object) for key in TEXT_COLUMNS}
    if model is None:
        return BatchFit(columns, metadata, None, record)
    context = decode_context(record["context"], record["data"])
    target = context.build_target(model.source if isinstance(model, LogDensity) else model)
    if target.get_labels(*target.program.recorded) != metadata["labels"]:
        raise ModelMismatchError("its variables, or their order, differ")
    batch = Batch(target, record["batch_data"], dict(record["errors"]))
    context.validate_batch(batch.get_target)
    objective = Objective(target, metadata["objective"], record["fixed"])
    search = BatchSearch(batch, objective, record["init"], record["fixed_elements"])
    return BatchFit(
        columns | {"position": stored["position"].astype(get_real_dtype())}, metadata, search
    )


@dataclass(frozen=True)
class FitSummarizer(EstimateSummarizer):
    """Estimates, the errors of one `kind`, the log likelihood and the number of observations."""

    kind: str = "observed"
    has_covariance: bool = False

    def summarize_regular(
        self,
        function: ObjectiveFunction,
        arguments: ObjectiveArguments,
        position: Array,
        root: Array,
    ) -> dict[str, Array]:
        compute_trace, results = partial(function.trace, arguments=arguments), {}
        if self.kind != "observed":
            # In the coordinates of `root` the observed information is the identity.
            kind, free_names = (
                self.kind.replace("sandwich", "outer"),
                function.program.get_slices(arguments.fixed),
            )
            matrix = observations.compute_information_matrix(
                kind, compute_trace, free_names, position, root, function.batch_size
            )
            inverse, is_definite = compute_inverse_root(matrix, floor=get_epsilon() ** 0.6)
            results["is_regular"] = is_definite & (matrix.diagonal() > get_epsilon() ** 0.6).all()
            root = root @ (matrix @ inverse if self.kind == "sandwich" else inverse)
        trace = compute_trace(position)
        results["log_likelihood"] = trace.compute_log_likelihood()
        if not trace.factors:
            results["observations"] = observations.sum_frequencies(trace)
            results["is_count_ambiguous"] = np.bool(
                bool(observations.describe_ambiguous_count(trace))
            )
        if self.has_covariance:
            factor = compute_free_root(function, position, arguments, root)[1]
            results["covariance"] = factor @ factor.T
        return results | super().summarize_regular(function, arguments, position, root)

    def summarize_irregular(self, objective: Objective, maximum: OptimizationResult) -> Columns:
        fit, results = ModelFit(objective, maximum, {}), dict[str, Any]()
        results["estimate"] = flatten_values(fit.delta_method.values)
        results["log_likelihood"] = fit.log_likelihood
        if not objective.target.bare_density:
            results["observations"] = fit.observations
            results["is_count_ambiguous"] = bool(fit.count_ambiguity)
        with contextlib.suppress(Error):  # This kind of information is singular.
            results["stderr"] = flatten_values(fit.stderr(self.kind))
            if self.has_covariance:
                results["covariance"] = fit.covariance(self.kind).matrix
        return results
