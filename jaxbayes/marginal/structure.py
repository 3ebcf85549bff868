"""The index arrays that describe how the effects of one data set are coupled."""

from collections.abc import Mapping

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from jaxbayes.arrays import Numbers, get_real_dtype
from jaxbayes.marginal.elimination import Elimination, compute_pair_keys, plan_elimination
from jaxbayes.marginal.graph import build_adjacency, color_vertices, get_row_indices
from jaxbayes.marginal.integrand import MAX_TERM_WIDTH, Integrand
from jaxbayes.marginal.sparsity import NO_EFFECT, Pattern
from jaxbayes.memory import require_memory
from jaxbayes.pytree import Pytree, static

MAX_COLOR_COUNT = 2 * MAX_TERM_WIDTH
HESSIAN_COPY_COUNT = 8
"""A bound on the arrays of second derivatives that a gradient of the integral holds at once."""


class HessianStructure(Pytree):
    """The sparsity of the Hessian in the effects.

    Attributes:
        dense_names: The parameters in the dense border.
        dense_ranges: Their indices among the effects.
        colors: The color of each effect; −1 in the border.
        rows: The row of each entry: first the diagonal, then the lower triangle.
        columns: Its column.
        term_effects: Shape (colors, terms): the effect of each color that a term reads, or `size`.
        term_entries: The same for each pair of colors and the entries.
    """

    dense_names: tuple[str, ...] = static()
    dense_ranges: tuple[tuple[int, int], ...] = static()
    colors: Numbers
    rows: Numbers
    columns: Numbers
    term_effects: Numbers
    term_entries: Numbers
    elimination: Elimination

    @property
    def size(self) -> int:
        return self.elimination.size

    @property
    def color_count(self) -> int:
        return len(self.term_effects)

    @property
    def dense_indices(self) -> np.ndarray:
        return np.array([k for start, stop in self.dense_ranges for k in range(start, stop)], int)


class Blocks(Pytree):
    """The sets of effects that are conditionally independent of each other.

    Attributes:
        count: The number of blocks.
        max_size: The number of effects in the largest.
        effect_blocks: The block of each effect.
        effect_ranks: Its index within that block.
        term_blocks: The block of each term, or `count` if it reads no effect.
    """

    count: int = static()
    max_size: int = static()
    effect_blocks: Numbers
    effect_ranks: Numbers
    term_blocks: Numbers


class EffectGraph:
    """The effects that each term reads, and the adjacency matrix, without dense parameters."""

    def __init__(
        self, integrand: Integrand, patterns: Mapping[str, Pattern | None], term_count: int
    ) -> None:
        self.integrand, self.patterns, self.size = integrand, patterns, integrand.size
        self.dense_names = tuple(name for name in integrand.names if patterns[name] is None)
        parts = [
            np.where(x == NO_EFFECT, x, x + np.int32(integrand.get_indices(name)[0]))
            for name, x in patterns.items()
            if x is not None and x.size
        ]
        self.pattern = np.concatenate([np.zeros((term_count, 0), np.int32), *parts], 1)
        self.adjacency = build_adjacency(self.pattern, self.size)

    def find_blocks(self) -> Blocks:
        count, labels = 1, np.zeros(self.size, np.int32)
        term_blocks = np.zeros(len(self.pattern), np.int32)
        if not self.dense_names:
            count, labels = connected_components(self.adjacency, directed=False)
            term_blocks = np.append(labels, count)[self.pattern.max(1, initial=NO_EFFECT)]
        order, ranks = np.argsort(labels, kind="stable"), np.empty(self.size, np.int32)
        ranks[order] = np.arange(self.size) - np.searchsorted(labels[order], labels[order])
        return Blocks(int(count), int(ranks.max()) + 1, labels, ranks, term_blocks.astype(np.int32))

    def build_structure(self) -> HessianStructure:
        integrand, size, term_count = self.integrand, self.size, len(self.pattern)
        sizes = list(integrand.sizes.values())
        is_sparse = np.repeat([name not in self.dense_names for name in integrand.names], sizes)
        # As in MixedModels.jl, the factor with the most levels is eliminated first.
        priority = np.repeat(np.argsort(np.argsort(-np.array(sizes), stable=True)), sizes)
        colors = color_vertices(self.adjacency, priority, is_sparse, MAX_COLOR_COUNT)
        if colors is None:
            widths = {name: x.shape[1] for name, x in self.patterns.items() if x is not None}
            patterns = {**self.patterns, max(widths, key=widths.__getitem__): None}
            return EffectGraph(integrand, patterns, term_count).build_structure()
        color_count, dense_count = int(colors.max()) + 1, size - int(is_sparse.sum())
        number_count = color_count**2 * term_count + dense_count * (size + term_count)
        require_memory(
            HESSIAN_COPY_COUNT * number_count * get_real_dtype().itemsize,
            f"the Hessian of {size:,} effects, of which {dense_count:,} are dense",
            "Select effects with an index array, not with a design matrix, or use jb.sample.",
        )
        term_effects = np.full((color_count, term_count), size, np.int32)
        terms, slots = np.nonzero(self.pattern != NO_EFFECT)
        effects = self.pattern[terms, slots]
        term_effects[colors[effects], terms] = effects
        rows, columns = _list_entries(self.adjacency)
        ranges = (integrand.get_indices(name) for name in self.dense_names)
        return HessianStructure(
            self.dense_names,
            tuple((int(x[0]), int(x[-1]) + 1) for x in ranges),
            colors,
            rows,
            columns,
            term_effects,
            _locate_entries(term_effects, rows, columns, size),
            plan_elimination(self.adjacency, rows, columns, priority),
        )


def _list_entries(adjacency: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    adjacency.sort_indices()
    rows, diagonal = get_row_indices(adjacency), np.arange(adjacency.shape[0], dtype=np.int32)
    is_lower = adjacency.indices < rows
    columns = adjacency.indices[is_lower].astype(np.int32)
    return np.concatenate([diagonal, rows[is_lower]]), np.concatenate([diagonal, columns])


def _locate_entries(
    term_effects: np.ndarray, rows: np.ndarray, columns: np.ndarray, size: int
) -> np.ndarray:
    """For each pair of colors and each term, the index of an entry, or one past the last."""
    keys = compute_pair_keys(rows[size:], columns[size:], size)
    pairs = np.transpose(np.tril_indices(len(term_effects)))
    entries = np.empty((len(pairs), term_effects.shape[1]), np.int32)
    for row, (k, m) in zip(entries, pairs, strict=True):
        first, second = term_effects[k], term_effects[m]
        index = (
            first if k == m else size + keys.searchsorted(compute_pair_keys(first, second, size))
        )
        row[:] = np.where((first < size) & (second < size), index, len(rows))
    return entries
