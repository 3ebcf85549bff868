"""Matching of entries by dim name and by label, before the model combines them by position."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from jaxbayes.data.axes import Axes, Axis, LabelKind, LabelledArray
from jaxbayes.data.labels import find_labels, normalize_labels
from jaxbayes.errors import InputError, format_names

type Entries = dict[str, LabelledArray]


@dataclass(frozen=True)
class Layout:
    """What determines the order of axes and of labels.

    Attributes:
        dims: The declared dims of each variable.
        coords: The labels of each dim.
        fixed_axes: The axes of entries that were read earlier, and keep their order.
        observations: The entries in whose order results are reported. Others follow them.
        groups: The entries that hold labels.
        joint_inputs: The sets of entries that the model combines; `None` if unknown.
        allows_any_order: Whether any entry may serve as the reference for the others.
    """

    dims: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    coords: Mapping[str, np.ndarray] = field(default_factory=dict)
    fixed_axes: Mapping[str, Axes] = field(default_factory=dict)
    observations: Collection[str] = ()
    groups: Collection[str] = ()
    joint_inputs: Sequence[set[str]] | None = None
    allows_any_order: bool = False

    def get_dim(self, name: str, index: int, axis: Axis) -> str | None:
        """The dim of one axis of an entry: its own name, or else the declared one."""
        declared = self.dims.get(name, ())
        return axis.dim or (declared[index] if index < len(declared) else None)


class _Match(NamedTuple):
    """A reference with the labels of an axis, and the indices that put the axis in its order."""

    reference: str
    indices: np.ndarray
    may_move_observation: bool
    may_move_others: bool = True


def align_entries(entries: Mapping[str, LabelledArray], layout: Layout) -> Entries:
    """The entries, transposed and reordered so that equal positions have equal labels.

    An axis follows the coordinates of its dim. Without a dim, it follows any coordinates or axis
    with the same set of labels. Axes that have no labels in common are left as they are.

    Raises:
        InputError: Labels differ within a dim, or more than one order is plausible.
    """
    if not any(entry.axes for entry in entries.values()):
        return dict(entries)
    aligned = transpose_entries(entries, layout)
    references = [(name, axis) for name, axes in layout.fixed_axes.items() for axis in axes]
    unmatched = []
    for name, index in _sort_labelled_axes(aligned, layout):
        match = _find_match(name, index, aligned, references, layout)
        if not match:
            unmatched.append((name, aligned[name].axes[index], references.copy()))
        elif not _is_identity(match.indices):
            _check_reordering(name, index, match, aligned, layout)
            aligned[name] = aligned[name].take(match.indices, index)
        axis = aligned[name].axes[index]
        if not any(axis.labels is other.labels for _, other in references):
            references.append((name, axis))
    _check_unmatched_rows(aligned, layout)
    for arguments in unmatched:
        _check_displaced_labels(*arguments)
    return aligned


def transpose_entries(entries: Mapping[str, LabelledArray], layout: Layout) -> Entries:
    """xarray entries with their declared dims; or else with shared dims in one order."""
    entries = _rename_dims(entries, layout)
    named = sorted(
        (name for name, entry in entries.items() if entry.dims),
        key=lambda name: (name not in layout.observations, -len(entries[name].dims)),
    )
    orders = [layout.dims[name] for name in layout.observations if name in layout.dims]
    orders += [layout.dims[name] for name in named if name in layout.dims]
    orders += [tuple(x.dim or "" for x in axes) for axes in layout.fixed_axes.values()]
    for name in named:
        own = entries[name].dims
        shared = max(([dim for dim in x if dim in own] for x in orders), key=len, default=[])
        sequence = iter(shared)
        dims = layout.dims.get(name, tuple(next(sequence) if x in shared else x for x in own))
        if sorted(dims) != sorted(own):
            raise InputError(
                f"{name!r} has the xarray dims {own}, but the model gives it {dims}. Rename them, "
                f"or change dims=."
            )
        entries[name] = entries[name].transpose(dims)
        orders.append(dims)
    return entries


def match_columns(name: str, entry: LabelledArray, columns: list[str] | None) -> LabelledArray:
    """A matrix with its named columns in the order that they had when the model was built."""
    if columns is None or len(entry.axes) != 2 or (labels := entry.axes[1].labels) is None:
        return entry
    if (indices := find_permutation(labels.map(str), np.array(columns, object))) is None:
        raise InputError(
            f"{name!r} has the columns {format_names(labels)}, but had {format_names(columns)} "
            f"when the model was built. Select those."
        )
    return entry.take(indices, 1)


def find_permutation(labels: Any, reference: Any) -> np.ndarray | None:
    """The indices that put a pandas index in the order of `reference`, if the labels are equal."""
    if len(labels) != len(reference):
        return None
    if labels.equals(reference):
        return np.arange(len(labels))
    names = getattr(reference, "names", [None])
    if labels.nlevels > 1 and None not in names and set(names) == set(labels.names):
        labels = labels.reorder_levels(names)
    if not labels.is_unique:
        return np.arange(len(labels)) if list(labels) == list(reference) else None
    indices = find_labels(reference, labels)
    return indices if np.array_equal(np.sort(indices), np.arange(len(indices))) else None


def have_equal_labels(labels: Any, reference: Any) -> bool:
    """Whether a pandas index has the labels of `reference`, in its order."""
    indices = None if labels is None or reference is None else find_permutation(labels, reference)
    return indices is not None and _is_identity(indices)


def _is_identity(indices: np.ndarray) -> bool:
    return np.array_equal(indices, np.arange(len(indices)))


def _rename_dims(entries: Mapping[str, LabelledArray], layout: Layout) -> Entries:
    """Where all but one dim of an entry are as declared, that one has another name in the model."""
    known, renames = set(layout.coords).union(*layout.dims.values()), dict[Any, str]()
    used = {dim for entry in entries.values() for dim in entry.dims}
    for name in (name for name in entries if name in layout.dims):
        own, declared = set(entries[name].dims), set(layout.dims[name])
        if len(own - declared) == len(declared - own) == 1:
            (old,), (new,) = own - declared, declared - own
            if old not in known and new not in used and new not in renames.values():
                renames.setdefault(old, new)
    return {
        name: replace(x, axes=tuple(replace(a, dim=renames.get(a.dim, a.dim)) for a in x.axes))
        for name, x in entries.items()
    }


def _sort_labelled_axes(entries: Entries, layout: Layout) -> list[tuple[str, int]]:
    """The entry and index of each labelled axis, with the more authoritative first."""

    def get_rank(pair: tuple[str, int]) -> tuple[bool, ...]:
        name, index = pair
        axis = entries[name].axes[index]
        is_sorted = layout.allows_any_order and axis.labels.is_monotonic_increasing
        has_coords = layout.get_dim(name, index, axis) in layout.coords
        return not has_coords, name not in layout.observations, not is_sorted

    pairs = [
        (name, index)
        for name, entry in entries.items()
        for index, axis in enumerate(entry.axes)
        if axis.kind is not LabelKind.POSITIONS
    ]
    return sorted(pairs, key=get_rank)


def _find_match(
    name: str, index: int, entries: Entries, references: list[tuple[str, Axis]], layout: Layout
) -> _Match | None:
    axis = entries[name].axes[index]
    dim = layout.get_dim(name, index, axis)
    if dim and dim in layout.coords and axis.kind is LabelKind.KEYS:
        subject = f"the coordinates of {dim!r}"
        if (indices := find_permutation(axis.labels, layout.coords[dim])) is not None:
            return _Match(subject, indices, may_move_observation=True)
        if axis.dim:
            raise _describe_difference(name, axis, subject, layout.coords[dim])
    matches = list(_match_axes(name, axis, references, layout))
    if axis.kind is LabelKind.KEYS and not axis.dim and not _is_group_index(axis, entries, layout):
        inferred = list(_match_coords(name, dim, axis, layout))
        if not inferred:
            _check_partial_overlap(name, index, entries, layout)
        matches = ([x for x in inferred if _is_identity(x.indices)] or inferred) + matches
    for other in (x for x in matches if not np.array_equal(x.indices, matches[0].indices)):
        raise InputError(
            f"{name!r} has the labels of {matches[0].reference} and of {other.reference}, which "
            f"are in different orders. Name its axes in dims=, or to match by position, pass "
            f"{name}.to_numpy()."
        )
    if name in layout.observations:
        return max(matches, key=lambda x: x.may_move_observation, default=None)
    return max(matches, key=lambda x: x.may_move_others, default=None)


def _match_axes(
    name: str, axis: Axis, references: list[tuple[str, Axis]], layout: Layout
) -> Iterator[_Match]:
    """The first earlier axis with the same labels. Different xarray dims are unrelated."""
    for owner, other in references:
        if other.kind is LabelKind.POSITIONS or len({axis.dim, other.dim} - {None}) > 1:
            continue
        if (indices := find_permutation(axis.labels, other.labels)) is not None:
            is_fixed = owner in layout.fixed_axes or layout.allows_any_order
            yield _Match(repr(owner), indices, is_fixed, is_fixed or owner in layout.observations)
            return
        if axis.dim and other.dim:
            raise _describe_difference(name, axis, repr(owner), other.labels)


def _match_coords(name: str, dim: str | None, axis: Axis, layout: Layout) -> Iterator[_Match]:
    for other, labels in layout.coords.items():
        if (indices := find_permutation(axis.labels, labels)) is None:
            continue
        if dim in layout.coords:
            raise InputError(
                f"An axis of {name!r} has the dim {dim!r}, but the labels of {other!r}. Transpose "
                f"it, or change dims=."
            )
        yield _Match(f"the coordinates of {other!r}", indices, may_move_observation=False)


def _get_row_indexes(names: Collection[str], entries: Entries, layout: Layout) -> dict[str, Any]:
    axes = {**layout.fixed_axes, **{name: entry.axes for name, entry in entries.items()}}
    return {k: x[0].labels for k, x in axes.items() if k in names and x and x[0].labels is not None}


def _is_group_index(axis: Axis, entries: Entries, layout: Layout) -> bool:
    """Whether an axis is the rows of a table that is indexed by one of its own group columns."""
    return bool(layout.observations) and any(
        axis.labels.equals(rows) and find_permutation(rows, layout.coords[group]) is not None
        for group, rows in _get_row_indexes(layout.groups, entries, layout).items()
        if group in layout.coords
    )


def _describe_difference(name: str, axis: Axis, reference: str, labels: Any) -> InputError:
    ours, theirs = (set(map(str, normalize_labels(x))) for x in (axis.labels, labels))
    faults = {"lacks": sorted(theirs - ours), "adds": sorted(ours - theirs)}
    detail = " and ".join(f"{verb} {format_names(x)}" for verb, x in faults.items() if x)
    return InputError(
        f"Along the dim {axis.dim!r}, {name!r} must have the labels of {reference}, but it "
        f"{detail or 'repeats some'}. Select equal labels, as with .sel or xr.align."
    )


def _check_partial_overlap(name: str, index: int, entries: Entries, layout: Layout) -> None:
    """Reject an axis with some of the labels of a dim, unless they may be row numbers or lags."""
    axis = entries[name].axes[index]
    own_dim = layout.get_dim(name, index, axis)
    rows = _get_row_indexes([*layout.observations, *layout.groups], entries, layout).values()
    is_row_index = any(map(axis.labels.equals, rows))
    for dim, labels in layout.coords.items():
        is_text = axis.labels.dtype.kind == "O" and (dim == own_dim or not is_row_index)
        is_group_level = dim == own_dim and dim in layout.groups and not is_row_index
        if len(labels) != len(axis.labels) or not axis.labels.is_unique:
            continue
        if not (is_text or is_group_level or (axis.labels.name == dim and not is_row_index)):
            continue
        indices = find_labels(labels, axis.labels)
        shifts = (indices - np.arange(len(indices)))[indices >= 0]
        if axis.labels.dtype.kind == "M" and len(set(shifts)) == 1 and shifts[0]:
            continue  # A lagged series.
        # Coordinates often rename a few columns, such as "const" to "intercept".
        is_suspect = (indices >= 0) & ((indices != np.arange(len(indices))) | (index == 0))
        if is_suspect.any():
            raise InputError(
                f"{name!r} is indexed by some of the labels of {dim!r}, but lacks "
                f"{format_names(labels[indices < 0])}. Give it each label; or to match by "
                f"position, pass {name}.to_numpy()."
            )


def _check_displaced_labels(name: str, axis: Axis, references: list[tuple[str, Axis]]) -> None:
    """Reject text labels that share most of another axis's, but cannot be matched by position."""
    for owner, other in references:
        pair = axis.labels, other.labels
        if axis.dim or other.kind is not LabelKind.KEYS or len(axis.labels) != len(other.labels):
            continue
        if all(x.dtype.kind == "O" and x.nlevels == 1 and x.is_unique for x in pair):
            indices = find_labels(*pair)
            (shared,) = np.nonzero(indices >= 0)
            is_partial = len(indices) / 2 < len(shared) < len(indices)
            if is_partial and (np.diff(indices[shared]) < 0).any():
                raise InputError(
                    f"{name!r} has most of the labels of {owner!r}, in another order, but also "
                    f"{format_names(axis.labels[indices < 0])}. Give it the same labels; or to "
                    f"match by position, pass {name}.to_numpy()."
                )


def _check_reordering(
    name: str, index: int, match: _Match, entries: Entries, layout: Layout
) -> None:
    """Reject a reordering that unlabelled results or unlabelled entries could not follow."""
    subject = f"{name!r} has the labels of {match.reference} in another order"
    if not (match.may_move_observation if name in layout.observations else match.may_move_others):
        raise InputError(
            f"{subject}, and nothing says which order the results should have. Put them in one "
            f"order with .loc, or name the axis in dims= and give its coords=."
        )
    moved = entries[name].axes[index]
    dim = layout.get_dim(name, index, moved)
    for other, entry in entries.items():
        for k, length in enumerate(np.shape(entry.values)):
            axis = entry.axes[k] if entry.axes else Axis()
            other_dim = layout.get_dim(other, k, axis)
            is_unrelated = other_dim in layout.coords or len({dim, other_dim} - {None}) > 1
            if length != len(match.indices) or axis.kind is LabelKind.KEYS or is_unrelated:
                continue
            if (
                axis.kind is LabelKind.POSITIONS
                or find_permutation(axis.labels, moved.labels) is None
            ):
                raise InputError(
                    f"{subject}, and an axis of {other!r} has the same length but no labels, so it "
                    f"could follow either order. Label it, or reorder {name!r} with .loc or .sel."
                )


def _check_unmatched_rows(entries: Entries, layout: Layout) -> None:
    """Reject row indexes that overlap, but that no permutation matches."""
    axes = {**layout.fixed_axes, **{name: entry.axes for name, entry in entries.items()}}
    rows = _get_row_indexes([k for k, x in axes.items() if x and not x[0].dim], entries, layout)
    for (a, first), (b, second) in itertools.combinations(rows.items(), 2):
        if first is second or len(first) != len(second) or have_equal_labels(first, second):
            continue
        if set(first) == set(second):
            raise InputError(
                f"{a!r} and {b!r} have the same pandas index in different orders, but its labels "
                f"repeat or are a default 0, 1, ..., so it is not clear which rows belong "
                f"together. To match by label, pass {b}.loc[{a}.index]; to match by position, "
                f"pass {b}.to_numpy()."
            )
        joint = layout.joint_inputs
        are_combined = joint is None or any({a, b} <= names for names in joint)
        if are_combined and _has_other_missing_rows(first, second):
            raise InputError(
                f"The pandas indexes of {a!r} and {b!r} differ in some rows, as when dropna() is "
                f"called on each alone. Select the rows of both from one frame; or to match by "
                f"position, pass {b}.to_numpy()."
            )


def _has_other_missing_rows(first: Any, second: Any) -> bool:
    """Whether two indexes share most labels, and neither is a lag of the other or a reset index."""
    if not (first.is_unique and second.is_unique):
        return False
    if list(range(len(first))) in (list(first), list(second)):
        return False
    indices = find_labels(first, second)
    (shared,) = np.nonzero(indices >= 0)
    is_lag = (np.diff(indices[shared]) > 0).all() and (indices[shared] != shared).all()
    return 2 * len(shared) > len(first) and not is_lag
