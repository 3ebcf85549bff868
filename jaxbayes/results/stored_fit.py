"""A fit that was loaded without its model."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, NoReturn

import numpy as np

from jaxbayes.data.reading import as_array
from jaxbayes.errors import Error, InputError, validate_choice
from jaxbayes.labelled import LabelledMatrix, find_label_index
from jaxbayes.model import Values
from jaxbayes.model.log_density import build_element_labels
from jaxbayes.model.packing import flatten_values
from jaxbayes.model.values import align_values
from jaxbayes.results.context import Context
from jaxbayes.results.fit import Clusters, Fit, Refits, Restrictions, build_wald_intervals
from jaxbayes.results.intervals import Interval
from jaxbayes.results.manifest import Manifest, decode_context
from jaxbayes.results.tables import build_wald_table

if TYPE_CHECKING:
    import pandas as pd


class StoredFit(Fit):
    """The estimates and the observed covariance in a file from `mle` or `posterior_mode`."""

    estimate: Values
    status: str
    message: str
    log_likelihood: float
    free_parameters: int

    def __init__(self, record: Manifest) -> None:
        self.record = record
        self.estimate = {name: x[()] for name, x in record["estimate"].items()}
        self.status, self.message = record["status"], record["message"]
        self.log_likelihood = record["log_likelihood"]
        self.free_labels: list[str] = record["free_labels"]
        self.free_parameters = len(self.free_labels)
        marginal = record.get("marginalization") or {"method": "", "modes": {}}
        self.marginalization, self.random_effects = marginal["method"], marginal["modes"]

    @cached_property
    def context(self) -> Context:
        return decode_context(self.record["context"], self.record["data"])

    @cached_property
    def observations(self) -> float:
        if self.record["observations"] is None:
            raise Error("A Density has no separate observations to count. Write it as a jb.Model.")
        return self.record["observations"]

    @property
    def count_ambiguity(self) -> str:
        return self.record.get("count_ambiguity", "")

    def stderr(self, kind: str | None = None, clusters: Clusters = None) -> Values:
        _require_stored_kind(kind, clusters)
        return {name: x.copy()[()] for name, x in self.record["stderr"].items()}

    def covariance(self, kind: str | None = None, clusters: Clusters = None) -> LabelledMatrix:
        _require_stored_kind(kind, clusters)
        return LabelledMatrix(self.record["covariance"].copy(), self.free_labels)

    def interval(
        self,
        level: float = 0.95,
        method: str = "wald",
        kind: str | None = None,
        clusters: Clusters = None,
    ) -> Mapping[str, Interval]:
        if validate_choice("method", method, ("wald", "profile")) == "profile":
            raise _build_model_error("A profile interval")
        return build_wald_intervals(self.estimate, self.stderr(kind, clusters), level)

    def summary(
        self, kind: str | None = None, clusters: Clusters = None, level: float = 0.95
    ) -> "pd.DataFrame":
        estimate, stderr = map(flatten_values, (self.estimate, self.stderr(kind, clusters)))
        return build_wald_table(self.get_labels(*self.estimate), estimate, stderr, level)

    def profile(self, *arguments: object, **options: object) -> "pd.DataFrame":
        raise _build_model_error("A profile")

    plot_profile = profile

    def predict(self, *arguments: object, **options: object) -> NoReturn:
        raise _build_model_error("A prediction")

    def build_record(self) -> Manifest:
        return self.record

    def get_labels(self, *names: str) -> list[str]:
        dims, coords = self.context.dims, self.context.coords
        return [
            label
            for name in names
            for label in build_element_labels(
                name, np.shape(self.estimate[name]), dims.get(name, ()), coords
            )
        ]

    def get_interior_estimate(self) -> Values:
        return self.record["interior_estimate"]

    def linearize_restrictions(
        self, null: Values, kind: str | None, clusters: Clusters
    ) -> Restrictions:
        labels, expected = self.get_labels(*self.estimate), dict[str, float]()
        context = self.context
        null = align_values(null, context.dims, context.coords, context.get_axes(), context.groups)
        for key, value in null.items():
            shape = np.shape(self.estimate.get(key, 0))
            if (value := as_array(key, value)).shape not in ((), shape) or np.isnan(value).any():
                raise InputError(f"In null, {key!r} must be numbers of shape {shape}, not {value}.")
            elements = self.get_labels(key) if key in self.estimate else [key]
            expected |= dict(zip(elements, np.broadcast_to(value, shape).flat, strict=True))
        indices = [find_label_index(label, labels) for label in expected]
        difference = flatten_values(self.estimate)[indices] - list(expected.values())
        if len(indices) == 1:
            stderr = flatten_values(self.stderr(kind, clusters))[indices]
            return Restrictions(difference, stderr[None] ** 2)
        if not expected.keys() <= set(self.free_labels):
            raise _build_model_error("A joint test of elements that are not free parameters")
        rows = [self.free_labels.index(label) for label in expected]
        return Restrictions(difference, self.covariance(kind, clusters).matrix[np.ix_(rows, rows)])

    def refit_resamples(
        self, key_data: np.ndarray, clusters: Clusters, keep: str | Iterable[str] | None
    ) -> Refits:
        raise _build_model_error("The bootstrap")

    def require_likelihood(self, purpose: str) -> None:
        if self.record["objective"] != "likelihood":
            raise Error(f"{purpose} needs the maximum of the likelihood, not a mode. Use jb.mle.")

    def _get_heading(self) -> list[str]:
        return self.record["heading"]


def _require_stored_kind(kind: str | None, clusters: Clusters) -> None:
    if kind not in (None, "observed") or clusters is not None:
        raise _build_model_error("A covariance other than the observed one")


def _build_model_error(subject: str) -> Error:
    return Error(f"{subject} needs the model. Attach it with jb.load(path, model).")
