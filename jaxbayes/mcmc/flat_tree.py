"""Packing a pytree into one row of reals. A compiled call takes one array much faster than many."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.arrays import Numbers, Shape, get_namespace, get_real_dtype


class FlatTreeSpec(NamedTuple):
    """The structure, shapes and dtypes of a packed pytree. Rows may have leading axes."""

    structure: jax.tree_util.PyTreeDef
    shapes: tuple[Shape, ...]
    dtypes: tuple[np.dtype, ...]

    @staticmethod
    def from_tree(tree: Any, leading_ndim: int = 0) -> "FlatTreeSpec":
        """Describe a tree of arrays or shapes, without the first `leading_ndim` axes."""
        leaves, structure = jax.tree.flatten(tree)
        leaves = [x if hasattr(x, "dtype") else np.asarray(x) for x in leaves]
        dtypes = tuple([jax.dtypes.canonicalize_dtype(x.dtype) for x in leaves])
        return FlatTreeSpec(structure, tuple([x.shape[leading_ndim:] for x in leaves]), dtypes)

    @property
    def width(self) -> int:
        return sum(map(math.prod, self.shapes))

    def build_abstract_tree(self) -> Any:
        return self.structure.unflatten(map(jax.ShapeDtypeStruct, self.shapes, self.dtypes))

    def pack(self, tree: Any, leading_shape: Shape = ()) -> Numbers:
        leaves = self.structure.flatten_up_to(tree)
        xp, dtype = get_namespace(leaves), get_real_dtype()
        if xp is np and leaves and not leading_shape:
            return np.concatenate(leaves, axis=None, dtype=dtype)
        parts = [
            xp.asarray(leaf, dtype).reshape(*leading_shape, math.prod(shape))
            for leaf, shape in zip(leaves, self.shapes, strict=True)
        ]
        return xp.concatenate(parts, -1) if parts else np.zeros((*leading_shape, 0), dtype)

    def split_rows(self, rows: Numbers) -> list[Numbers]:
        """Return views of `rows` in the shape of each leaf, without converting their dtype."""
        parts = zip(_compute_slices(self.shapes), self.shapes, strict=True)
        leading_shape = rows.shape[:-1]
        return [rows[..., part].reshape(leading_shape + shape) for part, shape in parts]

    def unpack(self, rows: Numbers) -> Any:
        parts = zip(self.split_rows(rows), self.dtypes, strict=True)
        return self.structure.unflatten([leaf.astype(dtype, copy=False) for leaf, dtype in parts])


@functools.lru_cache(256)
def _compute_slices(shapes: tuple[Shape, ...]) -> list[slice]:
    ends = itertools.accumulate(map(math.prod, shapes), initial=0)
    return list(itertools.starmap(slice, itertools.pairwise(ends)))
