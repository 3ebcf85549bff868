"""The labels of groups in new data: those of the fit, followed by any new ones."""

import contextlib
import datetime
import unicodedata
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxbayes.data.containers import read_labelled
from jaxbayes.data.labels import encode_labels, find_labels, normalize_labels
from jaxbayes.errors import InputError, format_names
from jaxbayes.model import LogDensity
from jaxbayes.model.groups import find_shared_dims, merge_labels


class GroupLabels(NamedTuple):
    """The labels that some groups and dims share.

    Attributes:
        labels: The fitted labels, followed by the new ones.
        order: The indices that put `labels` in the order that a fit would give them.
    """

    dims: list[str]
    labels: np.ndarray
    fitted_count: int
    order: np.ndarray


def find_group_dims(fitted: LogDensity) -> list[list[str]]:
    """Each group, with the groups and dims that have the same labels."""
    shared = find_shared_dims(fitted.program.lookups, fitted.coords)
    groups = (group for group in fitted.model.groups if group in fitted.coords)
    return shared + [[group] for group in groups if not any(group in dims for dims in shared)]


def extend_group_labels(
    fitted: LogDensity, data: Mapping[str, Any], new_groups: bool
) -> Iterator[GroupLabels]:
    """The labels of each set of dims that has a group in `data`."""
    for dims in find_group_dims(fitted):
        if not (groups := [name for name in dims if name in data and name in fitted.model.groups]):
            continue
        labels = known = max((fitted.coords[dim] for dim in dims), key=len)
        unseen = [_find_unseen_labels(name, data[name], known, new_groups) for name in groups]
        order = np.arange(len(known))
        if any(map(len, unseen)):
            labels = normalize_labels([*known, *merge_labels(unseen)])
            categories = read_labelled(groups[0], data[groups[0]]).categories
            order = _find_order(labels, len(known), categories)
        yield GroupLabels(dims, labels, len(known), order)


def validate_spelling(name: str, unseen: np.ndarray, known: np.ndarray) -> None:
    """Raise if a label of `unseen` is one of `known`, written another way."""
    spellings = {key: label for label in _as_list(known) for key in _get_keys(label)}
    for label in _as_list(unseen):
        for key in spellings.keys() & _get_keys(label):
            other = spellings[key]
            is_distinct_text = isinstance(key, float) and type(label) is type(other)
            if not (is_distinct_text or _have_same_offset(label, other)):
                raise InputError(
                    f"{name!r} holds {label!a}, and the fit had {other!a}. They differ only in "
                    f"spaces, Unicode form, type or time zone. Write the label as in the fit."
                )


def _find_unseen_labels(name: str, values: Any, known: np.ndarray, new_groups: bool) -> np.ndarray:
    present = encode_labels(name, values, None)[1]
    if len(unseen := present[find_labels(present, known) < 0]):
        validate_spelling(name, unseen, known)
        if not new_groups:
            raise InputError(
                f"{name!r} holds {format_names(map(repr, unseen.tolist()))}, which the fit did "
                f"not see. Pass new_groups=True to take the effects of new groups from their prior."
            )
    return unseen


def _find_order(labels: np.ndarray, fitted_count: int, categories: Any) -> np.ndarray:
    """By categories or by value, if that is the order of the fitted labels.

    Otherwise a new label may belong anywhere. It is put first, so that a model that depends on the
    order of the labels is refused.
    """
    keys = [labels]
    if categories is not None and (ranks := find_labels(labels, categories)).min() >= 0:
        keys.insert(0, ranks)
    for key in keys:
        with contextlib.suppress(TypeError):  # Labels of mixed types have no order.
            order = np.argsort(key, kind="stable")
            if (np.diff(order[order < fitted_count]) > 0).all():
                return order
    return np.roll(np.arange(len(labels)), -fitted_count)


def _as_list(labels: np.ndarray) -> list[Any]:
    return (labels.astype("M8[us]") if labels.dtype.kind == "M" else labels).tolist()


def _get_keys(label: Any) -> set[Hashable]:
    """Values that two spellings of one label have in common."""
    if time := _parse_time(label):
        instant = time.astimezone(datetime.UTC) if time.tzinfo else time
        return {time.replace(tzinfo=None), instant.replace(tzinfo=None)}
    visible = (x for x in unicodedata.normalize("NFKC", str(label)) if not _is_format_character(x))
    keys: set[Hashable] = {" ".join("".join(visible).split())}
    with contextlib.suppress(ValueError, TypeError):
        keys.add(float(label))
    return keys


def _is_format_character(character: str) -> bool:
    """Such as a zero-width space or a byte order mark."""
    return unicodedata.category(character) == "Cf"


def _parse_time(label: Any) -> datetime.datetime | None:
    """A file stores zoned times as text."""
    if isinstance(label, str) and label[4:5] == "-":
        with contextlib.suppress(ValueError):
            return datetime.datetime.fromisoformat(label.strip())
    return label if isinstance(label, datetime.datetime) else None


def _have_same_offset(first: Any, second: Any) -> bool:
    """Whether two labels are different times in one zone, which may share a key by coincidence."""
    times = _parse_time(first), _parse_time(second)
    if times[0] is None or times[1] is None:
        return False
    return times[0].utcoffset() == times[1].utcoffset() and times[0] != times[1]
