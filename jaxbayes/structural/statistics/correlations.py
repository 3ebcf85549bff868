"""The second stage of Muthén (1984): polychoric, polyserial and Pearson correlations.

Each maximizes the likelihood of one pair of variables, with both margins fixed (Olsson 1979).
Pairs of one kind are solved together, in arrays of shape (pair, cell). A cell is a row of the
data, or for two items without predictors a cell of their contingency table.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxbayes.structural.statistics.margins import Margin
from jaxbayes.structural.statistics.normal import (
    compute_interval_probability,
    compute_normal_pdf,
    integrate_bivariate_density,
)
from jaxbayes.structural.statistics.roots import find_decreasing_roots

MAX_CORRELATION = 0.999
"""lavaan's bound."""
MIN_CELL_PROBABILITY = 1.5e-8
"""lavaan's floor, the root of the machine epsilon. It keeps one outlier from dominating."""
EMPTY_CELL_COUNT = 0.5
"""What lavaan adds to the one empty cell of a 2 × 2 table, at fixed margins."""
CORRELATION_TOLERANCE = 1e-7
"""Of the last secant step. The remaining error is some thousand times smaller."""
MAX_BATCH_CELL_COUNT = 2**14
"""With four corners and some 20 quadrature nodes to a cell, this makes arrays of 10 MB."""
MAX_BATCH_ROW_COUNT = 2**19
"""Bounds the arrays of shape (pair, row) to 4 MB."""
LIMIT_SIGNS = np.array([1.0, -1.0])[:, None, None]


class CellScores(NamedTuple):
    """The derivatives of each cell's log likelihood."""

    correlation: np.ndarray
    compute_argument_gradients: Callable[[], tuple[np.ndarray, np.ndarray]]
    """Those in the two arguments of each margin, which only the last iteration needs."""


type ScoreFunction = Callable[[np.ndarray, np.ndarray, np.ndarray], CellScores]


class PairBatch(NamedTuple):
    """Pairs of one kind. In a polyserial pair, the continuous variable is first.

    Attributes:
        indices: The index of each pair in the upper triangle.
        variables: Of shape (2, pair).
        arguments: The arguments of both margins, each of shape (3, pair, cell).
        row_cells: Of shape (pair, row), or `None` if the cells are the rows.
        is_observed: Of shape (pair, row).
    """

    score: ScoreFunction
    indices: np.ndarray
    variables: np.ndarray
    arguments: tuple[np.ndarray, np.ndarray]
    row_cells: np.ndarray | None
    is_observed: np.ndarray

    def expand_to_rows(self, values: np.ndarray) -> np.ndarray:
        if self.row_cells is None:
            return values
        return values.reshape(*values.shape[:-2], -1).take(self.row_cells, -1)


def estimate_correlations(margins: Sequence[Margin]) -> np.ndarray:
    """The correlation of each pair, in the order of `np.triu_indices`."""
    residuals = np.array([margin.residuals for margin in margins])
    observed = np.array([margin.is_observed for margin in margins], float)
    products = residuals @ residuals.T / (observed @ observed.T).clip(min=1)
    # To first order in ρ, the covariance of the residuals is ρ times both their variances.
    start = products / np.outer(products.diagonal(), products.diagonal())
    correlations = start[np.triu_indices(len(margins), 1)].clip(-0.9, 0.9)
    for batch in _generate_batches(margins):
        correlations[batch.indices] = _solve_batch(batch, margins, correlations[batch.indices])
    return correlations


def fill_correlation_influence(
    margins: Sequence[Margin],
    margin_influences: Sequence[np.ndarray],
    correlations: np.ndarray,
    output: np.ndarray,
) -> None:
    """Write each row's effect on each correlation, directly and through the margins."""
    for batch in _generate_batches(margins):
        cells = batch.score(*batch.arguments, correlations[batch.indices])
        scores = batch.expand_to_rows(cells.correlation) * batch.is_observed
        influence = scores.copy()
        gradients = cells.compute_argument_gradients()
        for variables, gradient in zip(batch.variables, gradients, strict=True):
            products = batch.expand_to_rows(gradient) * scores
            for variable in set(variables.tolist()):
                pairs = np.flatnonzero(variables == variable)
                cross_information = (products[:, pairs] @ margins[variable].jacobians).sum(0)
                influence[pairs] -= cross_information @ margin_influences[variable].T
        output[batch.indices] = influence / (scores**2).sum(1, keepdims=True)


def _solve_batch(batch: PairBatch, margins: Sequence[Margin], start: np.ndarray) -> np.ndarray:
    first, second = batch.arguments
    counts = batch.is_observed
    if batch.row_cells is not None:
        counts = np.bincount(batch.row_cells.ravel(), counts.ravel(), first[0].size)
        counts = counts.reshape(first[0].shape)
        is_binary = np.array([len(margin.locations) == 1 for margin in margins])
        for pair in np.flatnonzero(is_binary[batch.variables].all(0)):
            _fill_empty_cell(counts[pair].reshape(round(counts.shape[1] ** 0.5), -1)[:2, :2])

    def evaluate(correlations: np.ndarray, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scores = batch.score(first[:, pairs], second[:, pairs], correlations).correlation
        weighted = counts[pairs] * scores
        return weighted.sum(1), -(weighted * scores).sum(1)

    bounds = -MAX_CORRELATION, MAX_CORRELATION
    return find_decreasing_roots(evaluate, start, *bounds, CORRELATION_TOLERANCE)


def _fill_empty_cell(table: np.ndarray) -> None:
    if (table == 0).sum() == 1:
        signs = np.array([[1, -1], [-1, 1]])
        table += EMPTY_CELL_COUNT * signs * signs[table == 0]


def _generate_batches(margins: Sequence[Margin]) -> Iterator[PairBatch]:
    is_item = np.array([margin.codes is not None for margin in margins])
    pairs = np.array(np.triu_indices(len(margins), 1))
    pairs = np.where(is_item[pairs[0]] & ~is_item[pairs[1]], pairs[::-1], pairs)
    is_observed = np.array([margin.is_observed for margin in margins])
    row_count = is_observed.shape[1]
    for item_count, score in enumerate((_score_pearson, _score_polyserial, _score_polychoric)):
        indices = np.flatnonzero(is_item[pairs].sum(0) == item_count)
        if not len(indices):
            continue
        is_tabulated = item_count == 2 and not len(margins[0].slopes)
        if is_tabulated:
            codes, arguments = _tabulate_arguments(margins)
            size = arguments.shape[2]
            batch_size = min(MAX_BATCH_CELL_COUNT // size**2, MAX_BATCH_ROW_COUNT // row_count)
        else:
            arguments = np.stack([margin.arguments for margin in margins], 1)
            limit = MAX_BATCH_CELL_COUNT if item_count == 2 else MAX_BATCH_ROW_COUNT // 2
            batch_size = limit // row_count
        for chunk in map(np.array, itertools.batched(indices, max(batch_size, 1))):
            i, j = variables = pairs[:, chunk]
            first, second, row_cells = arguments[:, i], arguments[:, j], None
            if is_tabulated:
                first, second = np.repeat(first, size, 2), np.tile(second, size)
                row_cells = (np.arange(len(chunk))[:, None] * size + codes[i]) * size + codes[j]
            is_paired = is_observed[i] & is_observed[j]
            yield PairBatch(score, chunk, variables, (first, second), row_cells, is_paired)


def _tabulate_arguments(margins: Sequence[Margin]) -> tuple[np.ndarray, np.ndarray]:
    """The codes of each item by row, and its arguments by category, padded with zeros."""
    codes = np.zeros((len(margins), len(margins[0].is_observed)), int)
    arguments = np.zeros((3, len(margins), 1 + max(len(x.locations) for x in margins)))
    for k, margin in enumerate(margins):
        if margin.codes is not None:
            codes[k], arguments[:, k, margin.codes] = margin.codes, margin.arguments
    return codes, arguments


def _score_polychoric(first: np.ndarray, second: np.ndarray, rho: np.ndarray) -> CellScores:
    h, k = np.hstack([*first[[0, 0, 1, 1]]]), np.hstack([*second[[0, 1, 0, 1]]])
    integral, density = (
        np.array([1.0, -1.0, -1.0, 1.0]) @ corners.reshape(len(rho), 4, -1)
        for corners in integrate_bivariate_density(h, k, rho)
    )
    probability = np.maximum(first[2] * second[2] + integral, MIN_CELL_PROBABILITY)

    def compute_limit_gradient(own: np.ndarray, other: np.ndarray) -> np.ndarray:
        limits = (other[:2, None] - rho[:, None] * own[:2]) / np.sqrt(1 - rho[:, None] ** 2)
        edge = compute_normal_pdf(own[:2]) * compute_interval_probability(limits)
        return LIMIT_SIGNS * edge / probability

    return CellScores(
        density / probability,
        lambda: (compute_limit_gradient(first, second), compute_limit_gradient(second, first)),
    )


def _score_polyserial(first: np.ndarray, second: np.ndarray, rho: np.ndarray) -> CellScores:
    z, rho = first[0], rho[:, None]
    sd = np.sqrt(1 - rho**2)
    limits = (second[:2] - rho * z) / sd
    probability = np.maximum(compute_interval_probability(limits), np.finfo(float).eps)
    gradient = LIMIT_SIGNS * compute_normal_pdf(limits) / (sd * probability)
    return CellScores(
        (gradient * (second[:2] * rho - z)).sum(0) / sd**2,
        lambda: (_append_ones(-z - rho * gradient.sum(0)), gradient),
    )


def _score_pearson(first: np.ndarray, second: np.ndarray, rho: np.ndarray) -> CellScores:
    x, y, rho = first[0], second[0], rho[:, None]
    dx, dy = (rho * y - x) / (1 - rho**2), (rho * x - y) / (1 - rho**2)
    return CellScores(dx * dy + rho / (1 - rho**2), lambda: (_append_ones(dx), _append_ones(dy)))


def _append_ones(gradient: np.ndarray) -> np.ndarray:
    """The log likelihood has the derivative 1 in a continuous variable's −log sd."""
    return np.stack([gradient, np.ones_like(gradient)])
