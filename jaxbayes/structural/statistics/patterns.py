"""Rows with missing values, reduced to sufficient statistics and grouped by missingness pattern."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxbayes.arrays import Numbers
from jaxbayes.structural.ram.moments import Moments, compute_matrix_root

MAX_BLOCK_CELL_COUNT = 8192  # that are missing in one block, so that its arrays stay in the cache


class Block(NamedTuple):
    """Rows that are processed together, with zeros for their missing values."""

    rows: Numbers
    ones: Numbers
    pattern: Numbers
    """Which of the block's patterns of missing values each row has."""
    counts: Numbers
    """How many observations have each pattern."""
    selectors: Numbers
    """For each pattern, the rows of the identity matrix that pick out the missing variables."""


@dataclass(frozen=True, eq=False)
class Patterns:
    """Rows that have the same sums of squares and products as the data, pattern by pattern.

    Attributes:
        rows: With NaN for what is missing.
        ones: The equivalent of the column of ones, so that the errors are rows − ones × μ.
    """

    rows: np.ndarray
    ones: np.ndarray

    @staticmethod
    def from_rows(rows: np.ndarray) -> "Patterns":
        """The raw rows."""
        return Patterns(rows, np.ones(len(rows)))

    @staticmethod
    def from_moments(count: int, moments: Moments) -> "Patterns":
        """One row for the mean, and one for each variable, equivalent to `count` rows."""
        rows = np.vstack([moments.mean, compute_matrix_root(moments.covariance).T])
        return Patterns(np.sqrt(count) * rows, np.sqrt(count) * np.eye(len(rows))[0])

    @cached_property
    def n(self) -> int:
        return round(self.ones @ self.ones)

    @cached_property
    def observed(self) -> np.ndarray:
        return ~np.isnan(self.rows)

    @cached_property
    def is_complete(self) -> bool:
        return bool(self.observed.all())

    @property
    def pairs(self) -> np.ndarray:
        """Whether two variables are ever observed together."""
        seen = self.observed.astype(float)
        return seen.T @ seen > 0

    @cached_property
    def block_indices(self) -> list[np.ndarray]:
        """The rows of each block, which all have the same number of missing values."""
        missing_counts, order = (
            (~self.observed).sum(1),
            np.concatenate(group_by_pattern(self.observed)),
        )
        block_indices = []
        for count in np.unique(missing_counts):
            matching = order[missing_counts[order] == count]
            block_indices += np.array_split(
                matching, 1 + len(matching) * (count + 1) // MAX_BLOCK_CELL_COUNT
            )
        return block_indices

    @cached_property
    def blocks(self) -> list[Block]:
        return [self.build_block(which) for which in self.block_indices]

    def build_block(self, which: np.ndarray | slice) -> Block:
        """A block of rows. `selectors` is zero-padded where their missing counts differ."""
        observed, ones = self.observed[which], self.ones[which]
        _, first, pattern = np.unique(
            _encode_patterns(observed), return_index=True, return_inverse=True
        )
        is_missing = ~observed[first]
        ranks = np.arange(1, is_missing.sum(1).max() + 1)[:, None]
        selectors = (np.cumsum(is_missing, 1) * is_missing)[:, None, :] == ranks
        rows = np.where(observed, self.rows[which], 0.0)
        return Block(rows, ones, pattern, np.bincount(pattern, ones**2), selectors.astype(float))

    def select_variables(self, which: list[int]) -> "Patterns":
        """The patterns of a subset of the variables."""
        return Patterns(self.rows[:, which], self.ones)

    def shift_origin(self, origin: np.ndarray) -> "Patterns":
        """The patterns with `origin` subtracted from each row."""
        return Patterns(self.rows - np.outer(self.ones, origin), self.ones)

    def estimate_independent_moments(self) -> Moments:
        """The estimates when all variables are independent: each one's own mean and variance."""
        counts = self.ones**2 @ self.observed
        mean = np.nansum(self.ones[:, None] * self.rows, 0) / counts
        return Moments(mean, np.diag(np.nansum(self.shift_origin(mean).rows ** 2, 0) / counts))


def compress_rows(rows: np.ndarray) -> Patterns:
    """The rows, with those of each common pattern replaced by their moments."""
    groups = group_by_pattern(~np.isnan(rows))
    rare = [k for which in groups if len(which) <= rows.shape[1] for k in which]
    parts = [Patterns.from_rows(rows[rare])]
    for matching in (rows[which] for which in groups if len(which) > rows.shape[1]):
        part = Patterns.from_moments(len(matching), Moments.from_rows(np.nan_to_num(matching)))
        parts.append(Patterns(np.where(np.isnan(matching[0]), np.nan, part.rows), part.ones))
    return Patterns(np.vstack([x.rows for x in parts]), np.concatenate([x.ones for x in parts]))


def group_by_pattern(observed: np.ndarray) -> list[np.ndarray]:
    """The rows that have each pattern."""
    codes = _encode_patterns(observed)
    return np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])


def _encode_patterns(observed: np.ndarray) -> np.ndarray:
    """An integer code for each row's missingness pattern."""
    if observed.all():
        return np.zeros(len(observed), int)
    packed = np.ascontiguousarray(np.packbits(observed, axis=1))
    return np.unique(packed.view(f"V{packed.shape[1]}").ravel(), return_inverse=True)[1]
