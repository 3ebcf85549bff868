"""The labels and data that accompany a result, as plain values that outlive the model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.arrays import Shape
from jaxbayes.data.axes import Axes, Axis, build_column_axes
from jaxbayes.data.reading import unwrap_data
from jaxbayes.errors import InputError
from jaxbayes.model import Density, LogDensity, Model, ModelLike, build_log_density
from jaxbayes.model.inputs import add_dims
from jaxbayes.model.log_density import build_element_labels
from jaxbayes.model.replacement import decode_data
from jaxbayes.results.reference import Arrays, ModelMismatchError, ReferenceValues

BATCH_REFERENCE_COUNT = 16
"""Two models may agree on one data set by coincidence, as x and x² do at x = 1."""


class BatchMetadata(NamedTuple):
    """What the draws of a batch record of their data sets.

    Attributes:
        names: The entries of the data that have a leading axis of data sets.
        dims: The dims of the variables of one data set.
    """

    names: list[str]
    dims: Mapping[str, Sequence[str]]
    status: list[str]
    message: list[str]


@dataclass(frozen=True, eq=False)
class Context:
    """What is needed to label a result, and to attach its model again.

    Pickles store the fields by name, so a new field needs a default.

    Attributes:
        data: The prepared and validated data, with groups as integer codes.
        observed: The names of the entries of the likelihood.
        columns: The column names of each matrix that was given as a data frame.
        reference: The values that identify the model. They are computed when a file is written.
        row_digest: An observation that had row labels, and their hash. It is computed then too.
        axis_digests: For each entry, the hash of each axis's labels, or `None`. Likewise.
        batch_references: The reference values of some data sets of a batch, each with its index.
    """

    dims: Mapping[str, tuple[str, ...]]
    coords: Mapping[str, np.ndarray]
    data: Any
    observed: tuple[str, ...]
    groups: tuple[str, ...]
    columns: Mapping[str, list[str]] | None = None
    reference: ReferenceValues | None = None
    row_digest: tuple[str, str] | None = None
    batch: BatchMetadata | None = None
    batch_references: tuple[tuple[int, ReferenceValues], ...] = ()
    axis_digests: Mapping[str, Sequence[str | None]] | None = None

    @classmethod
    def from_target(cls, target: LogDensity) -> "Context":
        model = target.model
        dims, observed = dict(model.dims), tuple(model.likelihood)
        return cls(dims, target.coords, target.data, observed, model.groups, target.columns)

    def add_reference(self, target: LogDensity, points: Arrays) -> "Context":
        """A copy with the reference values of `target`; see `ReferenceValues.from_target`."""
        labelled = (name for name in self.observed if target.axes.get(name))
        digests = ((k, x) for k in labelled if (x := target.axes[k][0].compute_digest()))
        reference = ReferenceValues.from_target(target, points)
        axis_digests = {
            name: [axis.compute_digest() if axis.has_keys else None for axis in axes]
            for name, axes in target.axes.items()
            if any(axis.has_keys for axis in axes)
        }
        row_digest = next(digests, None)
        return replace(self, reference=reference, row_digest=row_digest, axis_digests=axis_digests)

    def add_batch_references(
        self, get_target: Callable[[int], LogDensity], indices: np.ndarray
    ) -> "Context":
        """A copy with the reference values of evenly spaced data sets among `indices`."""
        parts = np.array_split(indices, min(len(indices), BATCH_REFERENCE_COUNT))
        chosen = (int(part[-1]) for part in parts)
        references = tuple((k, ReferenceValues.from_target(get_target(k), {})) for k in chosen)
        return replace(self, batch_references=references)

    def validate_batch(self, get_target: Callable[[int], LogDensity]) -> None:
        """Raise `ModelMismatchError` unless the data sets reproduce their reference values."""
        for index, reference in self.batch_references:
            reference.validate(get_target(index))

    def get_element_label(self, name: str, shape: Shape, index: int) -> str:
        """The label of one element of a variable, such as `"a[Aitkin]"`, by its flat index."""
        return build_element_labels(name, shape, self.dims.get(name, ()), self.coords)[index]

    def get_axes(self) -> dict[str, Axes]:
        """The axes of the data as a file keeps them: the columns of matrices, and digests."""
        digests = (self.axis_digests or {}).items()
        axes = {name: tuple(Axis(digest=x) for x in each) for name, each in digests}
        for name, columns in (self.columns or {}).items():
            rows, column_axis = build_column_axes(columns)
            axes[name] = axes.get(name, (rows,))[0], column_axis
        if self.row_digest:
            name, digest = self.row_digest
            axes[name] = (Axis(digest=digest), *axes.get(name, ())[1:])
        return axes

    def bind_model(self, model: Model | Density) -> LogDensity:
        """The log density of any model on these data, which are not prepared again."""
        data = decode_data(self.data, self.groups, self.coords)
        model = add_dims(model, self.dims) if isinstance(model, Model) else model
        target = build_log_density(
            model, data, self.coords, needs_observations=False, is_prepared=True
        )
        return replace(target, columns=self.columns or {}, axes=self.get_axes())

    def build_target(self, model: ModelLike) -> LogDensity:
        """The log density of the model that produced a result.

        Raises:
            ModelMismatchError: Its data, labels or reference values differ from the stored ones.
        """
        if isinstance(model, LogDensity):
            self._validate_data(target := model)
        else:
            try:
                target = self.bind_model(model)
            except InputError as error:
                raise ModelMismatchError(f"it rejects the stored data. {error}") from None
        target = target.joint if self.observed else target  # Draws restore marginalized effects.
        self._validate_dims(target)
        if self.reference:
            self.reference.validate(target)
        return target

    def _validate_dims(self, target: LogDensity) -> None:
        model = target.model
        if set(model.groups) != set(self.groups):
            raise ModelMismatchError(f"it has groups={model.groups}, not {self.groups}")
        for name, expected in self.dims.items():
            is_defined = name in model.needs or name in model.data_names
            if is_defined and (actual := model.dims.get(name, ())) != expected:
                raise ModelMismatchError(f"{name!r} has the dims {actual}, not {expected}")

    def _validate_data(self, target: LogDensity) -> None:
        """A prebuilt density has its own data and labels. Files hold some labels as text."""
        for dim in sorted({*self.coords, *target.coords}):
            stored, actual = (list(map(str, x.coords.get(dim, ()))) for x in (self, target))
            if stored != actual:
                raise ModelMismatchError(f"the labels of the dim {dim!r} differ")
        if self.columns is not None and dict(self.columns) != dict(target.columns):
            raise ModelMismatchError("the column names of its data differ")
        stored, actual = (jax.tree.leaves(unwrap_data(x.data)) for x in (self, target))
        if len(stored) != len(actual) or not all(
            np.array_equal(x, y, equal_nan=True) for x, y in zip(stored, actual, strict=True)
        ):
            raise ModelMismatchError("its data differ from the stored data")


def replace_model(target: LogDensity, model: Model) -> LogDensity:
    """The log density of a model that reuses entries of `target`'s, on the same data."""
    target.verify_source()
    bound = Context.from_target(target).bind_model(model)
    return replace(bound, axes=target.axes, raw_data=target.raw_data)
