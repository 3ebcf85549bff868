"""The latent variables of each row, given what is observed."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxbayes.errors import InputError, validate_choice
from jaxbayes.structural.estimation.ordinal_scores import compute_posterior_modes
from jaxbayes.structural.ram.moments import ImpliedModel, compute_implied, compute_matrix_root
from jaxbayes.structural.ram.table import Table
from jaxbayes.structural.statistics.columns import read_rows
from jaxbayes.structural.statistics.fiml import solve_observed
from jaxbayes.structural.statistics.patterns import Patterns, group_by_pattern
from jaxbayes.structural.statistics.samples import Sample

if TYPE_CHECKING:
    import pandas as pd


def compute_factor_scores(
    table: Table, values: np.ndarray, samples: list[Sample], data: Any, method: str
) -> "pd.DataFrame":
    """For new data, or if there are none, for the rows of the samples."""
    import pandas as pd

    validate_choice("method", method, tuple(METHODS))
    if not table.latent:
        raise InputError("The model has no latent variables to score.")
    if table.ordinal_indices and method != "regression":
        raise InputError("With ordinal items, scores are posterior modes: leave out method=.")
    if data is None:
        index = samples[0].index
        parts = [(s.positions, s.get_row_patterns("Scores").rows) for s in samples]
    else:
        labels = [sample.label for sample in samples]
        categories = samples[0].coding.categories if samples[0].coding else {}
        rows, index, codes, *_ = read_rows(
            data, table.observed, samples[0].group_column, labels, categories
        )
        if not samples[0].has_means:
            raise InputError("Scores need the means, so give means= with the covariance matrix.")
        parts = [(codes == k, rows[codes == k] - s.origin) for k, s in enumerate(samples)]
    scores = np.full((len(index), len(table.latent)), np.nan)
    size = len(table.observed)
    for group, (where, rows) in enumerate(parts):
        if len(rows) and table.ordinal_indices:
            scores[where] = compute_posterior_modes(table, values, group, rows)
        elif len(rows):
            model = compute_implied(table, values, group)
            # In a model without means, factors still have those that their observed causes give.
            origin = np.broadcast_to(samples[group].origin, size)
            intercepts = np.linalg.solve(model.effects[:size, :size], origin)
            scores[where] = METHODS[method](model, rows) + model.effects[size:, :size] @ intercepts
    return pd.DataFrame(scores, index=index, columns=list(table.latent))


def sample_conditional(rng: np.random.Generator, model: ImpliedModel, sample: Sample) -> np.ndarray:
    """A draw of every variable, latent or missing, given each row.

    An unconditional draw v is moved by Cov(v, y) Σ⁻¹ (y − its own y), which is exact.
    """
    patterns, (mean, covariance) = sample.get_row_patterns("Scores"), model.moments
    (n, size), root = patterns.rows.shape, model.effects @ compute_matrix_root(model.disturbances)
    unconditional = mean + rng.standard_normal((n, len(mean))) @ root.T
    return (
        unconditional
        + solve_observed(patterns, unconditional[:, :size], covariance[:size, :size])
        @ covariance[:size]
    )


def _compute_regression_scores(model: ImpliedModel, rows: np.ndarray) -> np.ndarray:
    """The conditional means of the latent variables."""
    size, (mean, covariance) = rows.shape[1], model.moments
    weighted_errors = solve_observed(
        Patterns.from_rows(rows), mean[:size], covariance[:size, :size]
    )
    return mean[size:] + weighted_errors @ covariance[:size, size:]


def _compute_bartlett_scores(model: ImpliedModel, rows: np.ndarray) -> np.ndarray:
    """Scores that are unbiased given the factors: Σ⁻¹ Λ (Λᵀ Σ⁻¹ Λ)⁻¹ weighs the indicators alone.

    They are NaN for a factor that a row has no indicator of.
    """
    size, (mean, covariance) = rows.shape[1], model.moments
    scales = np.sqrt(np.abs(covariance.diagonal()[size:]))
    loadings = model.paths[:size, size:] * scales
    is_used, scores = ~np.isnan(rows) & loadings.any(1), np.empty((len(rows), len(scales)))
    for which in group_by_pattern(is_used):
        used = np.flatnonzero(is_used[which[0]])
        weighted = np.linalg.solve(covariance[np.ix_(used, used)], loadings[used])
        information = loadings[used].T @ weighted
        inverse = np.linalg.pinv(information, 1e-10, hermitian=True)
        is_measured = np.abs((inverse @ information).diagonal() - 1) < 1e-6
        centered = (rows[np.ix_(which, used)] - mean[used]) @ weighted @ inverse * scales
        scores[which] = np.where(is_measured, mean[size:] + centered, np.nan)
    return scores


METHODS = {"regression": _compute_regression_scores, "bartlett": _compute_bartlett_scores}
