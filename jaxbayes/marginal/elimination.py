"""Symbolic sparse Cholesky factorization: the order of elimination, as lists of indices.

Each level eliminates a set of mutually independent pivots of low degree, so its arithmetic is one
gather and one scatter. That takes independent blocks a column at a time, nested factors from the
innermost outward, and a band by cyclic reduction. What crossed factors fill in is left as a dense
core, which LAPACK factors.
"""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from jaxbayes.arrays import Numbers, get_real_dtype
from jaxbayes.marginal.graph import get_row_indices, remove_diagonal, select_independent_set
from jaxbayes.memory import require_memory
from jaxbayes.pytree import Pytree, static

SPARSE_DEGREE_RATIO = 8
"""A pivot of degree d costs d²/2 indexed updates of about 10 ns. In a dense core of r pivots it
costs about 0.1 r² ns. So it is eliminated sparsely if r exceeds d by this factor."""
ALWAYS_SPARSE_DEGREE = 4
SMALL_CORE_SIZE, MIN_LEVEL_FRACTION = 1500, 0.05
"""A level that would shrink a core of this size by a smaller fraction is not worth its analysis."""
MAX_LEVEL_COUNT = 500
CHUNK_OVERHEAD = 800
"""The cost of one iteration of the loop over chunks, in indices."""
TILE_WIDTH = 4
"""Columns of twice this mean length are multiplied in tiles, which share their gathers."""
BYTES_PER_UPDATE, CORE_COPY_COUNT = 60, 8
"""Peak memory: the indices of an update while they are built, and the copies of the dense core."""


class Elimination(Pytree):
    """Indices into one vector of slots: the diagonal, the sparse columns, the core, and a zero.

    Attributes:
        entry_slots: The slot of each entry of the matrix: the diagonal, then the off-diagonal ones.
        updates: Shape (chunks, w² + 2 w + 1, size), for tiles of width w: the target, left, right
            and pivot slots of `target -= outer(left, right) / pivot`. The updates of a chunk are
            independent. A target that is past the end is dropped.
        columns: Shape (chunks, 3, size): the slot, the row and the column of each element of L.
        core: The effects of the dense core.
    """

    size: int = static()
    slot_count: int = static()
    tile_width: int = static()
    entry_slots: Numbers
    updates: Numbers
    columns: Numbers
    core: Numbers

    @property
    def core_slots(self) -> slice:
        return slice(self.slot_count - 1 - len(self.core) ** 2, self.slot_count - 1)


def plan_elimination(
    adjacency: sparse.csr_array, rows: np.ndarray, columns: np.ndarray, ranks: np.ndarray
) -> Elimination:
    """The elimination of a matrix with this graph, whose entries are at `rows` and `columns`.

    Of two adjacent effects, the one with the lower element of `ranks` is eliminated first.
    """
    size = adjacency.shape[0]
    levels, core = _select_levels(adjacency, ranks)
    factor_rows, factor_columns = (
        np.concatenate([np.zeros(0, np.int32), *(level[k] for level in levels)]) for k in (0, 1)
    )
    locator = _SlotLocator(size, factor_rows, factor_columns, core)
    width = TILE_WIDTH if len(factor_rows) > 2 * TILE_WIDTH * (size - len(core)) else 1
    updates, elements, start = [], [], size
    for level_rows, level_columns in levels:
        updates.append(_list_updates(locator, level_rows, level_columns, start, width))
        elements.append(np.stack([start + np.arange(len(level_rows)), level_rows, level_columns]))
        start += len(level_rows)
    zero = locator.slot_count - 1
    return Elimination(
        size,
        locator.slot_count,
        width,
        locator.locate(rows, columns),
        _split_into_chunks(updates, [zero + 1] * width**2 + [zero] * 2 * width + [0]),
        _split_into_chunks(elements, [zero, 0, 0]),
        core,
    )


def _list_updates(
    locator: "_SlotLocator", rows: np.ndarray, columns: np.ndarray, start: int, width: int
) -> np.ndarray:
    """The updates for the elements of one level, whose slots begin at `start`."""
    count, zero = len(rows), locator.slot_count - 1
    tiles = np.flatnonzero((np.arange(count) - columns.searchsorted(columns)) % width == 0)
    pivots = columns[tiles]
    members = (tiles + np.arange(width)[:, None]).astype(np.int32)
    members[members >= columns.searchsorted(pivots, "right")] = -1
    first = pivots.searchsorted(pivots)
    counts = np.arange(len(tiles)) - first + 1
    left_tiles = np.repeat(np.arange(len(tiles)), counts)
    right_tiles = np.arange(len(left_tiles)) - np.repeat(counts.cumsum() - counts - first, counts)
    left, right = members[:, left_tiles], members[:, right_tiles]
    is_lower = (left[:, None] >= right) & (right >= 0)
    pairs = (
        np.broadcast_to(x, is_lower.shape)[is_lower] for x in (rows[left][:, None], rows[right])
    )
    targets = np.full(is_lower.shape, zero + 1, np.int32)
    targets[is_lower] = locator.locate(*pairs)
    slots = (np.where(x < 0, zero, start + x) for x in (left, right))
    return np.concatenate([targets.reshape(width**2, -1), *slots, pivots[None, left_tiles]])


def _select_levels(
    adjacency: sparse.csr_array, ranks: np.ndarray
) -> tuple[list[tuple[np.ndarray, np.ndarray]], np.ndarray]:
    """The rows and the (sorted) columns of L in each level, and the effects that remain."""
    size, update_count, levels = adjacency.shape[0], 0, []
    remaining = np.arange(size, dtype=np.int32)
    for _ in range(MAX_LEVEL_COUNT):
        degrees, count = np.diff(adjacency.indptr).astype(np.int64), len(remaining)
        is_candidate = degrees <= max(ALWAYS_SPARSE_DEGREE, count // SPARSE_DEGREE_RATIO)
        is_pivot = select_independent_set(
            adjacency, ranks[remaining] * count + degrees, is_candidate
        )
        if is_pivot.sum() <= MIN_LEVEL_FRACTION * count * (count <= SMALL_CORE_SIZE):
            break
        update_count += int((degrees * (degrees + 1) // 2)[is_pivot].sum())
        _require_memory(size, update_count, 0)
        neighbors = adjacency[is_pivot][:, ~is_pivot]
        pivots, remaining = remaining[is_pivot], remaining[~is_pivot]
        if neighbors.nnz:
            levels.append((remaining[neighbors.indices], pivots[get_row_indices(neighbors)]))
        fill = neighbors.T.tocsr() @ neighbors
        adjacency = remove_diagonal(adjacency[~is_pivot][:, ~is_pivot] + fill)
    _require_memory(size, update_count, len(remaining))
    return levels, remaining


def _require_memory(size: int, update_count: int, core_size: int) -> None:
    core_bytes = CORE_COPY_COUNT * core_size**2 * get_real_dtype().itemsize
    require_memory(
        BYTES_PER_UPDATE * update_count + core_bytes,
        f"the Cholesky factor of {size:,} crossed effects",
        "Marginalize fewer parameters, or use jb.sample.",
    )


class _SlotLocator:
    def __init__(self, size: int, rows: np.ndarray, columns: np.ndarray, core: np.ndarray) -> None:
        self.size, self.core_size, self.core_start = size, len(core), size + len(rows)
        self.slot_count = self.core_start + len(core) ** 2 + 1
        self.core_ranks = np.full(size, -1, np.int32)
        self.core_ranks[core] = np.arange(len(core))
        keys = compute_pair_keys(rows, columns, size)
        self.order = np.argsort(keys)
        self.keys = keys[self.order]

    def locate(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The slot of each element of the symmetric matrix."""
        first, second = self.core_ranks[rows], self.core_ranks[columns]
        low, high = np.minimum(first, second), np.maximum(first, second)
        slots = np.where(low >= 0, self.core_start + high * self.core_size + low, rows)
        is_sparse = (low < 0) & (rows != columns)
        keys = compute_pair_keys(rows[is_sparse], columns[is_sparse], self.size)
        slots[is_sparse] = self.size + self.order[np.searchsorted(self.keys, keys)]
        return slots


def compute_pair_keys(rows: np.ndarray, columns: np.ndarray, size: int) -> np.ndarray:
    """One integer for each unordered pair, in the row-major order of the lower triangle."""
    return np.maximum(rows, columns).astype(np.int64) * size + np.minimum(rows, columns)


def _split_into_chunks(levels: Sequence[np.ndarray], padding: Sequence[int]) -> np.ndarray:
    """Chunks of one size that each lie within a level, so that one compiled loop runs them all."""
    lengths = np.array([len(level[0]) for level in levels], int)
    if not len(lengths):
        return np.zeros((0, len(padding), 0), np.int32)
    sizes = np.unique(-(-lengths[:, None] // np.array([1, 2, 3, 4, 8, 16, 32])))
    counts = -(-lengths // sizes[:, None])
    best = np.argmin(counts.sum(1) * (sizes * len(padding) + CHUNK_OVERHEAD))
    size, starts = sizes[best], np.concatenate([[0], counts[best].cumsum()]) * sizes[best]
    table = np.repeat(np.array(padding, np.int32)[:, None], starts[-1], 1)
    for start, level in zip(starts, levels, strict=False):
        table[:, start : start + len(level[0])] = level
    return np.ascontiguousarray(table.reshape(len(padding), -1, size).swapaxes(0, 1))
