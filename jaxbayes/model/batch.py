"""`batch=`: independent data sets along the leading axis of some entries of the data."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxbayes._jaxpr.compilation import jit_function
from jaxbayes._jaxpr.mapping import map_in_batches
from jaxbayes.data.alignment import Entries, Layout, align_entries
from jaxbayes.data.axes import LabelledArray
from jaxbayes.data.containers import read_entries, read_labelled
from jaxbayes.data.labels import encode_labels, find_labels
from jaxbayes.data.reading import as_array
from jaxbayes.data.sparse import is_scipy_sparse
from jaxbayes.data.stacks import align_stack, read_stacks
from jaxbayes.errors import InputError, as_names, format_names, validate_names
from jaxbayes.model import groups
from jaxbayes.model.analysis import ModelAnalysis
from jaxbayes.model.build import build_log_density
from jaxbayes.model.density import Density
from jaxbayes.model.inputs import build_layout
from jaxbayes.model.log_density import LogDensity
from jaxbayes.model.model import Model
from jaxbayes.model.replacement import decode_data
from jaxbayes.model.trace import DensityArguments

BATCH_DIM = "batch"
MAX_TEMPLATE_ATTEMPTS = 16
"""If this many evenly spaced data sets all fail, the fault is in the model or the shared data."""
BLOCK_BYTES = 2**22
"""The data that one call of `Batch.map_data_sets` reads, which stay in a CPU's cache."""
MAX_BLOCK_SIZE = 1024

type Columns = dict[str, np.ndarray]
"""Arrays by name, with a leading axis of data sets."""


@dataclass(frozen=True, eq=False)
class Batch:
    """Validated data sets that share one program.

    Attributes:
        target: The log density of one valid data set, with the shared data and labels.
        data: The entries that differ between data sets, with groups as codes. The rows of an
            invalid data set hold the data of `target`.
        errors: The reason why each invalid data set was rejected, by its index.
    """

    target: LogDensity
    data: Columns
    errors: Mapping[int, str]

    @property
    def size(self) -> int:
        return len(next(iter(self.data.values())))

    @property
    def shares_priors(self) -> bool:
        """Whether no prior depends on the entries that differ between data sets."""
        model = self.target.model
        return all(model.parents(name).isdisjoint(self.data) for name in model.prior)

    def get_target(self, index: int) -> LogDensity:
        """The log density of one data set. Raises `InputError` if its data are invalid."""
        if index in self.errors:
            raise InputError(f"Data set {index} of the batch is invalid: {self.errors[index]}")
        arguments = self.target.arguments.replace_data(_select(self.data, index))
        return replace(self.target, arguments=arguments)

    def map_data_sets[S](
        self, function: Callable[[Any, DensityArguments, S], Any], shared: S | None = None
    ) -> Any:
        """`function(analysis, arguments, shared)` for each data set, as stacked NumPy arrays.

        It is compiled once for each program, so it must be the same function on every call.
        """
        analysis = self.target.analysis

        def evaluate(rows: Columns, arguments: DensityArguments, shared: S) -> Any:
            return jax.vmap(lambda row: function(analysis, arguments.replace_data(row), shared))(
                rows
            )

        compiled = analysis.program.get_or_build((Batch, function), lambda: jit_function(evaluate))
        row_bytes = sum(x[0].nbytes for x in self.data.values())
        size = int(np.clip(BLOCK_BYTES // max(row_bytes, 1), 1, MAX_BLOCK_SIZE))
        arguments = jax.device_put(self.target.arguments)
        return map_in_batches(lambda rows: compiled(rows, arguments, shared), self.data, size)


def build_batch(
    model: Model | Density | LogDensity,
    data: Any,
    coords: Mapping[str, Any] | None,
    names: str | Iterable[str],
) -> Batch:
    """Read and validate the data sets of `batch=names`.

    Args:
        model: A `Model` or a `Density`; or a `LogDensity`, whose data are the default for `data`.
        data: The data. `prepare` is applied to each data set separately.
        coords: Labels for dims. By default a group has the labels of all the data sets.
        names: The entries of `data` whose leading axis indexes the data sets.

    Raises:
        InputError: The model or the shared data are invalid, or every data set is.
    """
    entries = dict(read_entries(data))
    prepare = model.prepare if isinstance(model, Model) else None
    names = as_names(names)
    if isinstance(model, LogDensity):
        entries, coords = _complete_entries(model, entries, coords, names), model.coords
    names = validate_names("batch", names, [*map(str, entries)], "entry of the data")
    graph = model if isinstance(model, Model) else model.model
    stacks = read_stacks({name: entries[name] for name in names}, build_layout(graph, {}))
    errors: dict[int, str] = {}
    if isinstance(model, LogDensity):
        stacks = {k: LabelledArray(_align_stack(model, k, x)) for k, x in stacks.items()}
    if prepare:
        shared = {name: data[name] for name in entries}
        entries, stacks = _prepare_each(prepare, shared, _get_values(stacks), errors)

    def build(index: int, coords: Mapping[str, Any] | None) -> LogDensity:
        own = entries | {name: stack.select_row(index) for name, stack in stacks.items()}
        if isinstance(model, LogDensity):
            return model.rebuild(own, coords, needs_observations=True)
        return build_log_density(model, own, coords, is_prepared=True)

    index, target = _find_template(lambda index: build(index, coords), _get_values(stacks), errors)
    stacked = {name: x.values for name, x in stacks.items() if name in (target.data or ())}
    if not stacked:
        raise InputError(f"batch names {format_names(names)}, but the model reads none of them.")
    while True:  # Each pass drops the labels of the data sets that the last found invalid.
        error_count, labels = (
            len(errors),
            _merge_group_labels(target, stacked, coords or (), errors),
        )
        merged = build(index, labels) if labels else target
        aligned = {name: _align_stack(merged, name, stacks[name]) for name in stacked}
        batch = _validate_data_sets(merged, aligned, errors)
        if not labels or len(errors) == error_count:
            return batch


def _get_values(stacks: Entries) -> Columns:
    return {name: stack.values for name, stack in stacks.items()}


def _align_stack(density: LogDensity, name: str, stack: LabelledArray) -> np.ndarray:
    return align_stack(name, stack, build_layout(density.model, density.coords, density.axes))


def _select(columns: Columns, index: int) -> Columns:
    """One data set. A scalar stays an array, because an integer would be static."""
    return {name: x[index, ...] for name, x in columns.items()}


def _complete_entries(
    density: LogDensity,
    entries: dict[str, Any],
    coords: Mapping[str, Any] | None,
    batch_names: Collection[str],
) -> dict[str, Any]:
    if coords:
        raise InputError("A LogDensity already holds its coords, so leave them out.")
    if entries and isinstance(density.source, Model) and density.source.prepare:
        raise InputError("The data of a batch go through prepare, so pass the model itself.")
    stored = decode_data(density.data, density.model.groups, density.coords)
    if not isinstance(stored, dict):
        raise InputError("batch needs data that are a dict of arrays by name.")
    shared = {k: read_labelled(k, entries[k]) for k in stored if k in entries.keys() - batch_names}
    shared = align_entries(shared, build_layout(density.model, density.coords, density.axes))
    return stored | entries | shared


def _prepare_each(
    prepare: Callable[[Any], Any], entries: dict[str, Any], stacked: Columns, errors: dict[int, str]
) -> tuple[dict[str, Any], Entries]:
    """The prepared entries of one data set, and all those that differ between data sets."""
    size, prepared = len(next(iter(stacked.values()))), dict[int, dict[str, Any]]()
    for index in range(size):
        try:
            result = prepare(entries | _select(stacked, index))
        except (ValueError, ArithmeticError) as error:
            errors[index] = f"prepare raised {error!r}"
        else:
            prepared[index] = {name: result[name] for name in read_entries(result)}
    if not prepared:
        raise InputError(f"No data set of the batch is valid. In the first, {errors[0]}")
    first, columns, varying = next(iter(prepared.values())), {}, {}
    for name, reference in first.items():
        columns[name] = values = [prepared.get(index, first)[name] for index in range(size)]
        if not all(x is reference or _are_equal(x, reference) for x in values):
            varying[name] = values
    arrays = {
        name: x
        for name, x in columns.items()
        if not (isinstance(x[0], int) or is_scipy_sparse(x[0]))
    }
    return first, read_stacks(varying or arrays, Layout())  # The data sets may all be equal.


def _are_equal(first: Any, second: Any) -> bool:
    if is_scipy_sparse(first):
        return first.shape == second.shape and not (first != second).nnz
    return np.array_equal(first, second)


def _find_template(
    build: Callable[[int], LogDensity], stacked: Columns, errors: Mapping[int, str]
) -> tuple[int, LogDensity]:
    """The index and the log density of a valid data set."""
    indices = np.delete(np.arange(len(next(iter(stacked.values())))), list(errors))
    attempts = np.linspace(0, len(indices) - 1, min(len(indices), MAX_TEMPLATE_ATTEMPTS))
    failures = []
    for index in indices[attempts.astype(int)].tolist():
        try:
            return index, build(index)
        except InputError as error:
            failures.append(f"In data set {index} of the batch: {error}")
    raise InputError(f"{failures[0]} All {len(failures)} data sets that were tried are invalid.")


def _merge_group_labels(
    target: LogDensity, stacked: Columns, declared: Iterable[str], errors: dict[int, str]
) -> dict[str, np.ndarray]:
    """Coords that hold the group labels of every valid data set; empty if those of `target` do."""
    import pandas as pd

    labels, declared, lookups = dict(target.coords), set(declared), target.program.lookups
    names = [name for name in target.model.groups if name in stacked and name not in declared]
    for name in names:
        values = np.delete(stacked[name], list(errors), axis=0)
        values = values[~pd.isna(values)]
        labels[name] = groups.merge_labels([labels[name], encode_labels(name, values, None)[1]])
    labels |= groups.find_common_labels(lookups, labels, declared) if names else {}
    changed = {name for name, x in labels.items() if len(x) > len(target.coords[name])}
    # A dim that is tied to a group grows with it. Any other array must have the right length.
    fixed_size = [
        x for x in lookups if x.group in changed and (x.length or 0) > len(target.coords[x.group])
    ]
    groups.check_lengths(fixed_size, labels, declared, dict.fromkeys(changed, np.zeros(0, int)))
    return labels if changed else {}


def _validate_data_sets(target: LogDensity, stacked: Columns, errors: dict[int, str]) -> Batch:
    """Screen all the data sets at once, and validate singly those that the screen flags."""
    imputed = target.source.impute if isinstance(target.source, Model) else ()
    data, is_flagged = {}, np.zeros(len(next(iter(stacked.values()))), bool)
    for name, values in stacked.items():
        data[name], is_invalid = _convert_entry(target, name, values)
        if name in imputed and np.isnan(data[name]).any():
            raise InputError(
                f"{name!r} has missing values to impute, which would give each data set of the "
                f"batch its own parameters. Exclude them with dist.Masked."
            )
        is_flagged |= is_invalid.reshape(len(is_invalid), -1).any(1)
    is_flagged |= Batch(target, data, errors).map_data_sets(_violates_rules)
    for index in np.flatnonzero(is_flagged).tolist():
        try:
            checked = target.replace_data(_select(stacked, index))
        except InputError as error:
            errors.setdefault(index, str(error))
        else:
            if checked.program is not target.program:
                errors.setdefault(index, "its values need other dtypes than the other data sets.")
    for name in data if errors else ():
        data[name][list(errors)] = target.data[name]
    return Batch(target, data, dict(sorted(errors.items())))


def _convert_entry(
    target: LogDensity, name: str, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A copy in the dtype of the program, and a mask of the elements that may be invalid."""
    if name in target.model.groups:
        codes = find_labels(values.ravel(), target.coords[name]).reshape(values.shape)
        return codes.clip(min=0), codes < 0
    array, dtype = as_array(name, values), target.data[name].dtype
    if array.dtype == dtype:
        allows_missing = name in target.analysis.masked or target.bare_density or dtype.kind != "f"
        return array, np.zeros(len(array), bool) if allows_missing else np.isnan(array)
    with np.errstate(invalid="ignore"):
        converted = array.astype(dtype)
    return converted, converted != array


def _violates_rules(analysis: ModelAnalysis, arguments: DensityArguments, _: None) -> jax.Array:
    return analysis.validator.find_violations(arguments).any()
