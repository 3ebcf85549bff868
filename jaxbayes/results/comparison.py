"""Bayes factors and posterior model probabilities."""

import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxbayes.errors import InputError, format_names
from jaxbayes.model import LogDensity
from jaxbayes.results.bridge import Evidence
from jaxbayes.results.draws import Draws

if TYPE_CHECKING:
    import pandas as pd


class IntegratedPosterior(ABC):
    """A posterior whose evidence is computed without draws."""

    target: LogDensity

    @property
    @abstractmethod
    def log_evidence(self) -> float:
        """The log marginal likelihood."""

    @property
    def error(self) -> float:
        """A bound on the absolute error of `log_evidence`."""
        return 0.0


type EvidenceLike = Draws | IntegratedPosterior | Evidence | float


class BayesFactor(NamedTuple):
    """The log of a ratio of two evidences, and the error of that log."""

    log_value: float
    error: float

    @property
    def value(self) -> float:
        """The ratio itself."""
        with np.errstate(over="ignore"):
            return float(np.exp(self.log_value))


def bayes_factor(first: EvidenceLike, second: EvidenceLike, *, seed: int = 0) -> BayesFactor:
    """The evidence for one model over that for another, on the same observations.

    Args:
        first: `Draws`; the result of `jb.conjugate`, `jb.quadrature`, `jb.laplace` or
            `Draws.log_evidence`; or a log evidence.
        second: The same, for the model in the denominator.
        seed: The random seed of bridge sampling, where `Draws` are given.

    Returns:
        The factor. Its error is NaN if a Laplace approximation enters it, whose error is unknown.
    """
    a, b = _collect_evidences({"the first model": first, "the second": second}, seed)
    return BayesFactor(a.value - b.value, math.hypot(a.stderr, b.stderr))


def model_probabilities(
    results: Mapping[str, EvidenceLike], *, prior: Mapping[str, float] | None = None, seed: int = 0
) -> "pd.DataFrame":
    """The posterior probability of each model, if one of them is true.

    Args:
        results: For each model, anything that `bayes_factor` takes.
        prior: The prior weight of each model. By default they are equal.
        seed: The random seed of bridge sampling, where `Draws` are given.

    Returns:
        A row for each model, with its log evidence, its probability, and their errors.
    """
    import pandas as pd

    if not isinstance(results, Mapping) or not results:
        raise InputError("results must be a dict with a name for each model.")
    if prior is not None and prior.keys() != results.keys():
        raise InputError(
            f"prior must give a weight to each of {format_names(results)}, and no other."
        )
    weights = np.array([prior[name] if prior else 1 for name in results], float)
    if not ((weights >= 0).all() and 0 < weights.sum() < np.inf):
        raise InputError(
            f"The prior weights must be finite, not negative, and not all zero: {prior}."
        )
    value, error = np.array(_collect_evidences(results, seed)).T
    with np.errstate(divide="ignore"):
        log_p = value + np.log(weights)
    p = np.exp(log_p - np.logaddexp.reduce(log_p))
    jacobian = np.diag(p) - np.outer(p, p)
    table = {"log_evidence": value, "error": error, "probability": p}
    return pd.DataFrame(
        table | {"probability_error": np.linalg.norm(jacobian * error, axis=1)}, list(results)
    )


def _collect_evidences(results: Mapping[str, EvidenceLike], seed: int) -> list[Evidence]:
    observed = [
        (name, _sort_observations(result.target))
        for name, result in results.items()
        if isinstance(result, Draws | IntegratedPosterior) and result.target.model.likelihood
    ]
    for name, values in observed[1:]:
        if not np.array_equal(values, observed[0][1], equal_nan=True):
            raise InputError(
                f"Evidences compare only on the same observations, but those of {observed[0][0]} "
                f"and {name} differ. Model a transformed response on its own scale, as LogNormal "
                f"does, or pass log evidences that include the Jacobian."
            )
    return [_get_evidence(result, seed + k) for k, result in enumerate(results.values())]


def _sort_observations(target: LogDensity) -> np.ndarray:
    """A form of the observations that is invariant to their names, partition and order."""
    return np.sort(np.concatenate([target.data[name].ravel() for name in target.model.likelihood]))


def _get_evidence(result: EvidenceLike, seed: int) -> Evidence:
    if isinstance(result, Draws):
        return result.log_evidence(seed=seed)
    if isinstance(result, Evidence):
        return result
    if isinstance(result, IntegratedPosterior):
        return Evidence(result.log_evidence, result.error)
    if not isinstance(result, numbers.Real) or not math.isfinite(result):
        actual = result if isinstance(result, numbers.Real) else type(result).__name__
        raise InputError(
            f"Expected a result that has an evidence, or its finite log, not {actual}."
        )
    return Evidence(float(result), 0.0)
