"""The normal likelihood of a parameter table, with its derivatives."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxbayes.structural.estimation import derivatives
from jaxbayes.structural.estimation.point import Point
from jaxbayes.structural.ram.moments import ImpliedModel, Moments, compute_implied
from jaxbayes.structural.ram.table import MatrixIndex
from jaxbayes.structural.statistics.clusters import sum_unit_products
from jaxbayes.structural.statistics.fiml import ExpectedStatistics, run_e_step
from jaxbayes.structural.statistics.samples import Sample


class Group(NamedTuple):
    """One group's term of the likelihood at a point."""

    matrix_index: MatrixIndex
    sample: Sample
    model: ImpliedModel
    directions: derivatives.Directions
    statistics: ExpectedStatistics
    row_jacobian: np.ndarray
    """d (the rows of `matrix_index`) / d theta."""


class LikelihoodPoint(Point):
    """The log likelihood of continuous variables, with missing values integrated out."""

    @cached_property
    def groups(self) -> list[Group]:
        """Raises `LinAlgError` where the implied covariance is not positive definite."""
        table, size, groups = self.table, len(self.table.observed), []
        for k, (index, sample) in enumerate(zip(table.matrix_indices, self.samples, strict=True)):
            model = compute_implied(table, self.values, k)
            directions = derivatives.compute_directions(index, model).select(size)
            statistics = run_e_step(sample.patterns.blocks, model.moments.select(slice(size)))
            jacobian = table.row_jacobian[index.rows]
            groups.append(Group(index, sample, model, directions, statistics, jacobian))
        return groups

    @property
    def moments(self) -> list[Moments]:
        """The implied moments of the observed variables."""
        return [x.model.moments.select(slice(len(self.table.observed))) for x in self.groups]

    @property
    def objective(self) -> float:
        return float(sum(group.statistics.log_likelihood for group in self.groups))

    @cached_property
    def score(self) -> np.ndarray:
        parts = [
            derivatives.compute_score(group.directions, group.statistics) @ group.row_jacobian
            for group in self.groups
        ]
        return sum(parts[1:], parts[0])

    def _compute_information(self, kind: str) -> np.ndarray:
        parts = [
            group.row_jacobian.T @ self._compute_group_information(group, kind) @ group.row_jacobian
            for group in self.groups
        ]
        return sum(parts[1:], parts[0])

    def _compute_group_information(self, group: Group, kind: str) -> np.ndarray:
        index, sample, model, directions, statistics, _ = group
        if kind == "observed":
            return derivatives.compute_observed_information(index, model, directions, statistics)
        if kind == "pooled":
            return derivatives.compute_pooled_information(directions, statistics)
        if kind == "expected":
            return derivatives.compute_expected_information(directions, statistics)
        if kind == "moments":
            deviations = sample.compute_deviations(self.table.exogenous)
            scores = derivatives.compute_moment_scores(directions, statistics, *deviations)
            return sum_unit_products([(slice(None), scores)], sample.clusters)
        patterns = sample.get_row_patterns("Sandwich and outer-product errors")
        by_row = run_e_step(patterns.blocks, model.moments.select(slice(len(self.table.observed))))
        blocks = derivatives.generate_row_scores(directions, by_row)
        clusters = sample.clusters if kind == "scores" else None
        return sum_unit_products(zip(patterns.block_indices, blocks, strict=True), clusters)
