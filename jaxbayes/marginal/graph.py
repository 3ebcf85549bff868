"""The graph in which two effects are adjacent if some term reads both."""

import numpy as np
from scipy import sparse

from jaxbayes.marginal.sparsity import NO_EFFECT

MAX_SELECTION_ROUNDS = 32
"""Luby's algorithm needs about log n rounds. A set that is not maximal is still independent."""


def build_adjacency(pattern: np.ndarray, size: int) -> sparse.csr_array:
    """The symmetric adjacency matrix of `size` effects, from the effects of each term."""
    if pattern.shape[1] < 2:
        return sparse.csr_array((size, size), dtype=bool)
    is_present = pattern != NO_EFFECT
    pointers = np.concatenate([[0], is_present.sum(1).cumsum()])
    entries = np.ones(pointers[-1], bool), pattern[is_present], pointers
    incidence = sparse.csr_array(entries, (len(pattern), size))
    return remove_diagonal(incidence.T.tocsr() @ incidence)


def remove_diagonal(matrix: sparse.csr_array) -> sparse.csr_array:
    """In place."""
    matrix.data[matrix.indices == get_row_indices(matrix)] = False
    matrix.eliminate_zeros()
    return matrix


def get_row_indices(matrix: sparse.csr_array) -> np.ndarray:
    """The row of each stored element."""
    return np.repeat(np.arange(matrix.shape[0], dtype=np.int32), np.diff(matrix.indptr))


def select_independent_set(
    adjacency: sparse.csr_array, priority: np.ndarray, is_candidate: np.ndarray
) -> np.ndarray:
    """A mask of candidates, no two adjacent, that prefers a low integer `priority` (Luby 1986)."""
    size = len(priority)
    keys = priority.astype(np.int64) * size + np.random.default_rng(0).permutation(size)
    has_neighbors, excluded = np.diff(adjacency.indptr) > 0, np.iinfo(np.int64).max
    starts = adjacency.indptr[:-1][has_neighbors]
    is_selected, is_open = is_candidate & ~has_neighbors, is_candidate & has_neighbors
    for _ in range(MAX_SELECTION_ROUNDS):
        if not is_open.any():
            break
        open_keys, lowest = np.where(is_open, keys, excluded), np.full(size, excluded)
        lowest[has_neighbors] = np.minimum.reduceat(open_keys[adjacency.indices], starts)
        is_new = open_keys < lowest
        is_selected |= is_new
        is_open &= ~is_new & ~(adjacency @ is_new)
    return is_selected


def color_vertices(
    adjacency: sparse.csr_array, priority: np.ndarray, is_included: np.ndarray, max_count: int
) -> np.ndarray | None:
    """Colors that differ between neighbors, −1 where excluded; `None` if `max_count` is too few."""
    colors = np.full(len(priority), -1, np.int32)
    for color in range(max_count):
        colors[select_independent_set(adjacency, priority, is_included & (colors < 0))] = color
        if (colors[is_included] >= 0).all():
            return colors
    return None
