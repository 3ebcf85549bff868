"""Observations that are groups: their categories, and whether the order of those is declared."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jaxbayes import distributions as dist
from jaxbayes.arrays import is_traced
from jaxbayes.data.axes import LabelledArray
from jaxbayes.data.labels import find_labels, normalize_labels
from jaxbayes.errors import InputError, format_names
from jaxbayes.model.checks import iterate_components
from jaxbayes.model.groups import Lookup
from jaxbayes.model.trace import Trace
from jaxbayes.supports import IntegerInterval, OrderedVector

NOMINAL_FAMILIES = (
    dist.Bernoulli,
    dist.Categorical,
    dist.Custom,
    dist.Masked,
    dist.Mixture,
    dist.Weighted,
)
"""The families that need no order of their categories. Any other family reads codes as numbers."""


def find_outcome_lookups(name: str, trace: Trace) -> Iterator[Lookup]:
    """An observed group picks one of the categories of its distribution."""
    support = trace.distributions[name].support
    lengths: list[int | None] = []
    if isinstance(support, IntegerInterval) and not is_traced(support):
        lengths = [int(k) + 1 for k in np.unique(support.high) if k < np.inf]
    is_ordinal = _is_ordinal(name, trace)
    for length in lengths or [None]:
        yield Lookup(name, name, length, is_ordinal=is_ordinal)


def _is_ordinal(name: str, trace: Trace) -> bool:
    """Ordered cutpoints make any family ordinal, as in a probit written with `Categorical`."""
    parents = trace.model.parents(name) & trace.model.prior.keys()
    has_cutpoints = any(isinstance(trace.distributions[x].support, OrderedVector) for x in parents)
    components = iterate_components(trace.distributions[name])
    return has_cutpoints or not all(isinstance(x, NOMINAL_FAMILIES) for x in components)


def find_unobserved_categories(
    lookups: Sequence[Lookup],
    entries: Mapping[str, LabelledArray],
    labels: Mapping[str, np.ndarray],
    declared: Mapping[str, np.ndarray],
) -> dict[str, np.ndarray]:
    """All the categories of each categorical outcome whose distribution has exactly that many.

    An ordered outcome with an unbounded distribution keeps them too, since its codes are counts.
    """
    changes = {}
    for lookup in lookups:
        name, axis, length, *_ = lookup
        if name == axis and name in entries and name not in declared:
            categories = entries[name].categories
            if categories is None or len(labels[name]) == len(categories):
                continue
            if length == len(categories) or (length is None and lookup.is_ordinal):
                changes[name] = normalize_labels(categories)
    return changes


def check_category_order(
    lookups: Sequence[Lookup],
    entries: Mapping[str, LabelledArray],
    labels: Mapping[str, np.ndarray],
    declared: Mapping[str, np.ndarray],
) -> None:
    """Reject an ordinal outcome whose labels are in no declared or numeric order."""
    for name in {x.group for x in lookups if x.is_ordinal} & entries.keys() & labels.keys():
        actual, entry = labels[name], entries[name]
        if any(np.array_equal(actual, x) for x in declared.values()):
            continue
        if entry.is_ordered:
            has_order = bool((np.diff(find_labels(actual, entry.categories)) > 0).all())
        else:
            is_text = any(isinstance(label, str | bytes) for label in actual)
            has_order = not is_text and bool((actual[:-1] < actual[1:]).all())
        if not has_order:
            raise InputError(
                f"{name!r} is an ordered outcome, but the order of its labels "
                f"({format_names(actual)}) is not declared. List them from lowest to highest in "
                f"coords={{{name!r}: [...]}}, or pass numbers or an ordered categorical "
                f"(pd.Categorical(..., ordered=True), pl.Enum)."
            )
