"""The data of one group, as sufficient statistics and unrestricted estimates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxbayes.errors import InputError
from jaxbayes.structural.ram.moments import Moments
from jaxbayes.structural.statistics.fiml import run_e_step, run_em
from jaxbayes.structural.statistics.ordinal import OrdinalCoding, OrdinalStatistics
from jaxbayes.structural.statistics.patterns import Patterns, compress_rows
from jaxbayes.structural.statistics.threads import limit_threads_for_size


@dataclass(frozen=True, eq=False)
class Sample:
    """The data of one group. A covariance matrix has no rows, and may have no means."""

    patterns: Patterns
    moments: Moments
    """The unrestricted estimates. The covariance divides by n."""
    label: Any = None
    rows: np.ndarray | None = None
    positions: np.ndarray | None = None
    """The index of each row in the user's frame."""
    has_means: bool = True
    group_column: str | None = None
    index: Any = ()
    """The labels of all the rows of the user's frame."""
    origin: np.ndarray | float = 0.0
    """The offset that has been subtracted from each column."""
    clusters: np.ndarray | None = None
    """The cluster of each row, numbered from zero."""
    ordinal: OrdinalStatistics | None = None
    """With ordinal items, whose `moments` are those of their latent responses."""
    unlabelled_count: int = 0
    """The number of rows of the user's frame that lack a group or cluster label."""

    @property
    def n(self) -> int:
        return self.patterns.n

    @property
    def is_complete(self) -> bool:
        return self.patterns.is_complete

    @property
    def coding(self) -> OrdinalCoding | None:
        return None if self.ordinal is None else self.ordinal.coding

    def compute_log_likelihood(self, moments: Moments) -> float:
        return run_e_step(self.patterns.blocks, moments).log_likelihood

    def compute_deviations(self, predictors: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """The complete rows less their means, and the projection of those on `predictors`."""
        errors = self.get_row_patterns("Robust errors and tests").rows - self.moments.mean
        covariance = self.moments.covariance[predictors]
        slopes = np.linalg.solve(covariance[:, predictors], covariance)
        return errors, errors[:, predictors] @ slopes

    def select_variables(self, which: list[int]) -> "Sample":
        """The statistics of some of the variables."""
        return Sample(self.patterns.select_variables(which), self.moments.select(which))

    def center(self) -> "Sample":
        """The sample with its means subtracted, for a model without a mean structure."""
        return self.shift_origin(self.moments.mean)

    def shift_origin(self, origin: np.ndarray) -> "Sample":
        """The sample with `origin` subtracted from each row."""
        moments = self.moments._replace(mean=self.moments.mean - origin)
        rows = None if self.rows is None else self.rows - origin
        patterns = self.patterns.shift_origin(origin)
        return replace(self, patterns=patterns, moments=moments, rows=rows, origin=origin)

    def get_row_patterns(self, purpose: str) -> Patterns:
        """The raw rows, for a `purpose` that the sufficient statistics cannot serve."""
        if self.rows is None:
            raise InputError(f"{purpose} need the rows of the data, not only their covariances.")
        return self._row_patterns

    @cached_property
    def _row_patterns(self) -> Patterns:
        return Patterns.from_rows(np.asarray(self.rows))


def build_ordinal_sample(
    rows: np.ndarray, names: Sequence[str], coding: OrdinalCoding, clusters: np.ndarray | None
) -> Sample:
    with limit_threads_for_size(len(names)):
        statistics = OrdinalStatistics(rows, names, coding, clusters)
    patterns, moments = Patterns.from_rows(rows), statistics.compute_joint_moments()
    return Sample(patterns, moments, rows=rows, clusters=clusters, ordinal=statistics)


def build_sample(rows: np.ndarray) -> Sample:
    """The statistics of some rows, and their unrestricted estimates."""
    if not np.isnan(rows).any():
        moments = Moments.from_rows(rows)
        return Sample(Patterns.from_moments(len(rows), moments), moments, rows=rows)
    patterns = compress_rows(rows)
    with limit_threads_for_size(rows.shape[1]):
        return Sample(
            patterns, run_em(patterns, patterns.estimate_independent_moments()), rows=rows
        )
