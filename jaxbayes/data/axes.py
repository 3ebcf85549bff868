"""An array with what its container says about it: dim names, labels and categories."""

import enum
import hashlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np


class LabelKind(enum.Enum):
    """What the labels of an axis can be matched with."""

    POSITIONS = enum.auto()
    """Nothing. They are absent, or the default index of a Series or matrix, which may be new."""
    ROW_NUMBERS = enum.auto()
    """Other rows of the frame that they come from, but not the coordinates of a dim."""
    KEYS = enum.auto()
    """Other axes, and the coordinates of a dim."""


@dataclass(frozen=True, eq=False)
class Axis:
    """One axis of a container.

    Attributes:
        dim: Its name in xarray.
        labels: A pandas index, or `None`.
        digest: What a file keeps in place of row labels, which may be private.
    """

    dim: str | None = None
    labels: Any = None
    kind: LabelKind = LabelKind.POSITIONS
    digest: str | None = None

    @property
    def has_keys(self) -> bool:
        """Whether the axis has labels that identify its elements, or a digest of them."""
        return self.kind is LabelKind.KEYS or self.digest is not None

    def compute_digest(self) -> str | None:
        """A hash of the labels in their order."""
        if self.labels is None:
            return self.digest
        return hashlib.sha256(repr(self.labels.tolist()).encode()).hexdigest()


type Axes = tuple[Axis, ...]


@dataclass(frozen=True, eq=False)
class LabelledArray:
    """One entry of the data, independent of the library that held it.

    Attributes:
        values: A NumPy array. A plain entry (a list, a scalar, a tracer) stays as it was given.
        axes: One for each axis; empty if the container has neither dim names nor labels.
        categories: The categories of a categorical, if it defines their sequence.
        is_ordered: Whether that sequence is declared to be an order.
    """

    values: Any
    axes: Axes = ()
    categories: Any = None
    is_ordered: bool = False

    @property
    def dims(self) -> tuple[str, ...]:
        """The xarray dim names, or an empty tuple."""
        return tuple(axis.dim for axis in self.axes if axis.dim is not None)

    def replace_values(self, values: Any) -> "LabelledArray":
        return replace(self, values=values)

    def transpose(self, dims: tuple[str, ...]) -> "LabelledArray":
        if dims == self.dims:
            return self
        order = [self.dims.index(dim) for dim in dims]
        values = self.values.transpose(order).copy()
        return replace(self, values=values, axes=tuple(self.axes[k] for k in order))

    def take(self, indices: np.ndarray, axis: int) -> "LabelledArray":
        """The elements at some indices along a labelled axis."""
        axes = list(self.axes)
        axes[axis] = replace(axes[axis], labels=axes[axis].labels.take(indices))
        return replace(self, values=self.values.take(indices, axis), axes=tuple(axes))

    def select_row(self, index: int) -> "LabelledArray":
        """One element of the leading axis. A scalar stays a 0-d array."""
        return replace(self, values=self.values[index, ...], axes=self.axes[1:])


def build_column_axes(columns: list[str]) -> Axes:
    """The axes of a matrix of which only the column names are known."""
    import pandas as pd

    return Axis(), Axis(None, pd.Index(columns), LabelKind.KEYS)
