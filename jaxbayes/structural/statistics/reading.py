"""From a data frame or covariance matrices to a validated sample for each group."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxbayes.data.axes import LabelKind
from jaxbayes.data.containers import list_variables, read_labelled
from jaxbayes.errors import (
    InputError,
    as_names,
    format_names,
    format_suggestion,
    validate_choice,
    validate_integer,
)
from jaxbayes.structural.ram.moments import Moments
from jaxbayes.structural.statistics.columns import (
    MAX_CATEGORY_COUNT,
    Categories,
    list_categories,
    read_columns,
    read_rows,
)
from jaxbayes.structural.statistics.ordinal import OrdinalCoding
from jaxbayes.structural.statistics.patterns import Patterns
from jaxbayes.structural.statistics.samples import Sample, build_ordinal_sample, build_sample

MISSING_ALIASES = {"ml": "fiml", "ml.x": "fiml", "fiml.x": "fiml", "direct": "fiml"}
"""lavaan's other names for full-information maximum likelihood."""


class ReadOptions(NamedTuple):
    """How a model reads its data.

    Attributes:
        missing: `"fiml"`, `"listwise"` or `"pairwise"`, for data without ordinal items.
        ordinal_missing: The same, for data with ordinal items.
        ordered: The variables that are declared to be ordinal.
        detects_ordered: Whether an ordered categorical is ordinal without being declared.
        predictors: The exogenous variables, which are never ordinal.
        latent: More names to suggest for a misspelled column.
    """

    missing: str
    ordinal_missing: str
    ordered: Collection[str] = ()
    detects_ordered: bool = True
    group: str | None = None
    cluster: str | None = None
    predictors: Sequence[str] = ()
    latent: Sequence[str] = ()


def resolve_missing(missing: str | None) -> str | None:
    """Validate the argument `missing`, and replace an alias."""
    if missing is None:
        return None
    method = str(missing).lower()
    method = MISSING_ALIASES.get(method, method)
    return validate_choice("missing", method, ("fiml", "listwise", "pairwise"))


def resolve_ordered(ordered: bool | str | Sequence[str] | None) -> bool | list[str] | None:
    """The argument `ordered`, in a canonical form."""
    if ordered is None or isinstance(ordered, bool | np.bool_):
        return None if ordered is None else bool(ordered)
    if not isinstance(ordered, Iterable):
        raise InputError(f"ordered must be True, False or a list of columns, not {ordered!r}.")
    return sorted(map(str, as_names(ordered)))


def validate_missing_method(missing: str | None, estimator: str, samples: list[Sample]) -> None:
    """Raise if values are missing, and `estimator` has no likelihood to integrate them out of."""
    remedies = {"MLM": "estimator='MLR'", "WLSMV": "missing='pairwise', or sample()"}
    if missing == "fiml" and estimator in remedies and not all(x.is_complete for x in samples):
        raise InputError(
            f"{estimator} has no full-information treatment of missing values. Use "
            f"missing='listwise' or {remedies[estimator]}."
        )


def read_samples(
    data: Any, names: Sequence[str], options: ReadOptions, n: Any = None, means: Any = None
) -> list[Sample]:
    """One sample for each group, from a frame, or from covariance matrices if `n` is given."""
    if n is not None:
        if options.ordered or options.cluster is not None:
            raise InputError("Ordinal items and cluster= need the rows, not a covariance matrix.")
        return _read_covariances(data, names, options.group, n, means)
    if means is not None:
        raise InputError("means= goes with a covariance matrix and its sample size n=.")
    label_names = [str(name) for name in (options.group, options.cluster) if name is not None]
    columns = read_columns(data, [*names, *label_names], options.latent)
    if unknown := set(options.ordered) - {*names, *list_variables(data)}:
        hint = format_suggestion(name := min(unknown), names)
        raise InputError(f"ordered names {name!r}, which is not a column of the data. {hint}")
    categories: Categories = {
        name: list_categories(name, columns[name])
        for name in names
        if name in columns and name not in options.predictors
        if name in options.ordered or (options.detects_ordered and columns[name].is_ordered)
    }
    missing = options.ordinal_missing if categories else options.missing
    if missing == "pairwise" and not categories:
        raise InputError("missing='pairwise' is for ordinal items. Use 'fiml' or 'listwise'.")
    rows, index, codes, labels, clusters = read_rows(
        columns, names, options.group, None, categories, options.cluster
    )
    is_square = not isinstance(index, range) and len(rows) == len(list_variables(data))
    if is_square and set(names) <= set(map(str, index)):
        raise InputError("The data look like a covariance matrix. Give the sample size as n=.")
    is_labelled = (codes >= 0) & (True if clusters is None else clusters >= 0)
    required = names if missing == "listwise" else options.predictors if categories else ()
    is_used = is_labelled & ~np.isnan(rows[:, [x in required for x in names]]).any(1)
    coding = None
    if categories:
        is_used &= ~np.isnan(rows[:, [x not in options.predictors for x in names]]).all(1)
        used = {
            k: _drop_unused(k, rows[:, names.index(k)], is_used, x) for k, x in categories.items()
        }
        coding = OrdinalCoding(used, options.predictors)
    return [
        replace(
            build_valid_sample(rows, names, is_used & (codes == k), label, coding, clusters),
            group_column=options.group,
            index=index,
            unlabelled_count=int((~is_labelled).sum()),
        )
        for k, label in enumerate(labels)
    ]


def build_valid_sample(
    rows: np.ndarray,
    names: Sequence[str],
    is_used: np.ndarray,
    label: Any = None,
    coding: OrdinalCoding | None = None,
    clusters: np.ndarray | None = None,
) -> Sample:
    """The sample of the rows that are used and have any value at all."""
    positions = np.flatnonzero(is_used & ~np.isnan(rows).all(1))
    rows, where = rows if len(positions) == len(rows) else rows[positions], _format_group(label)
    _validate_variation(rows, names, where)
    if clusters is not None:
        clusters = np.unique(clusters[positions], return_inverse=True)[1]
        if not clusters.any():
            raise InputError(f"There is one cluster{where}; cluster= needs at least two.")
    if coding is not None:
        _validate_categories(rows, names, coding.categories, where)
        if numeric := [name for name in names if name not in coding.categories]:
            # This raises if the continuous variables or the predictors are collinear.
            build_valid_sample(rows[:, np.isin(names, numeric)], numeric, is_used[positions], label)
        sample = build_ordinal_sample(rows, names, coding, clusters)
        return replace(sample, label=label, positions=positions)
    try:
        sample = build_sample(rows)
    except np.linalg.LinAlgError:
        raise InputError(
            f"The columns{where} are collinear where they are observed, or too sparsely observed "
            f"to estimate their covariances."
        ) from None
    _validate_definite(sample.moments.covariance, names, where)
    return replace(sample, label=label, positions=positions, clusters=clusters)


def _validate_variation(rows: np.ndarray, names: Sequence[str], where: str) -> None:
    if len(rows) <= len(names):
        raise InputError(
            f"There are {len(rows)} usable rows{where} for {len(names)} variables, and it takes "
            f"more rows than variables. If this is a covariance matrix, give the sample size as n=."
        )
    low, high = np.fmin.reduce(rows), np.fmax.reduce(rows)
    for k in np.flatnonzero(~(high - low > 1e-14 * np.abs(high))).tolist():
        reason = "has no values" if np.isnan(low[k]) else f"is constant at {low[k]:g}"
        raise InputError(f"The column {names[k]!r} {reason}{where}. Leave it out of the model.")


def _drop_unused(
    name: str, codes: np.ndarray, is_used: np.ndarray, labels: Sequence[Any]
) -> list[Any]:
    """The categories that occur in the used rows. `codes` is renumbered in place."""
    is_present = is_used & ~np.isnan(codes)
    occurs = np.bincount(codes[is_present].astype(int), minlength=len(labels)) > 0
    if occurs.sum() > MAX_CATEGORY_COUNT:
        raise InputError(
            f"The ordinal item {name!r} has {occurs.sum()} categories; the limit is "
            f"{MAX_CATEGORY_COUNT}. Treat it as continuous."
        )
    if occurs.sum() == 1:
        raise InputError(
            f"The item {name!r} is always {labels[int(occurs.argmax())]!r}. Leave it out."
        )
    codes[is_present] = (np.cumsum(occurs) - 1)[codes[is_present].astype(int)]
    return [labels[k] for k in np.flatnonzero(occurs).tolist()]


def _validate_categories(
    rows: np.ndarray, names: Sequence[str], categories: Categories, where: str
) -> None:
    for name, labels in categories.items():
        codes = rows[:, names.index(name)]
        counts = np.bincount(codes[~np.isnan(codes)].astype(int), minlength=len(labels))
        if not counts.all():
            raise InputError(
                f"The category {labels[int(counts.argmin())]!r} of {name!r} is empty{where}, so "
                f"its threshold cannot be estimated. Merge it with an adjacent category."
            )


def _read_covariances(
    data: Any, names: Sequence[str], group: str | None, n: Any, means: Any
) -> list[Sample]:
    if group is None:
        return [_read_covariance(data, names, n, means)]
    parts = [data, n, *([] if means is None else [means])]
    if not all(isinstance(part, Mapping) and part.keys() == data.keys() for part in parts):
        raise InputError("With groups, the matrices, n and means are dicts with the same keys.")
    samples = [_read_covariance(data[k], names, n[k], means and means[k], k) for k in data]
    return [replace(sample, group_column=group) for sample in samples]


def _read_covariance(
    matrix: Any, names: Sequence[str], n: Any, means: Any, label: Any = None
) -> Sample:
    """The sample whose covariance matrix, with the divisor n − 1, is given as a labelled table."""
    n, where = validate_integer("n", n, minimum=len(names) + 1), _format_group(label)
    column_names, (columns, index, *_) = list_variables(matrix), read_rows(matrix, names)
    row_names = list(map(str, index))
    row_names = row_names if set(names) <= set(row_names) else column_names
    if len(columns) != len(row_names):
        raise InputError(
            f"With n=, the data must be a square covariance matrix, but they have {len(columns)} "
            f"rows and {len(column_names)} columns."
        )
    given = columns[[row_names.index(name) for name in names]]
    covariance = np.where(np.isnan(given), given.T, given)
    scales = np.sqrt(np.abs(covariance.diagonal()))
    is_symmetric = np.abs(covariance - covariance.T) <= 1e-6 * np.outer(scales, scales)
    for i, j in np.argwhere(~is_symmetric):
        raise InputError(
            f"The covariance of {names[i]!r} and {names[j]!r}{where} is given as {given[i, j]} and "
            f"as {given[j, i]}. Give a symmetric matrix, or one triangle with NaN in the other."
        )
    covariance = (covariance + covariance.T) / 2 * (n - 1) / n
    _validate_definite(covariance, names, where)
    moments = Moments(_read_means(means, names, column_names), covariance)
    return Sample(Patterns.from_moments(n, moments), moments, label, has_means=means is not None)


def _validate_definite(covariance: np.ndarray, names: Sequence[str], where: str = "") -> None:
    """Raise unless `covariance` is positive definite, and name the columns involved."""
    for k in np.flatnonzero(~(covariance.diagonal() > 0)).tolist():
        raise InputError(f"The variance of {names[k]!r}{where} is not positive.")
    scales = np.sqrt(covariance.diagonal())
    correlation = covariance / np.outer(scales, scales)
    if np.linalg.eigvalsh(correlation)[0] > 1e-11:
        return
    roots, vectors = np.linalg.eigh(correlation)
    weights = np.linalg.norm(vectors[:, roots <= max(roots[0], 1e-11)], axis=1)
    involved = format_names(repr(names[k]) for k in np.flatnonzero(weights > 0.01).tolist())
    if roots[0] < -1e-8:
        raise InputError(f"No data have these covariances of {involved}{where}. Check the entries.")
    raise InputError(
        f"The columns {involved} are collinear{where}: one is a weighted sum of the others. "
        f"Leave one out of the model."
    )


def _read_means(means: Any, names: Sequence[str], column_names: list[str]) -> np.ndarray:
    if means is None:
        return np.zeros(len(names))
    if not isinstance(means, Mapping):
        entry = read_labelled("means", means)
        is_labelled = bool(entry.axes) and entry.axes[-1].kind is LabelKind.KEYS
        keys = entry.axes[-1].labels if is_labelled else column_names
        if np.shape(entry.values) not in ((len(keys),), (1, len(keys))):
            raise InputError(
                f"means must have one number for each of the {len(column_names)} columns."
            )
        means = dict(zip(keys, np.ravel(entry.values), strict=True))
    mean = read_rows({name: [np.asarray(x)] for name, x in means.items()}, names).values[0]
    for k in np.flatnonzero(np.isnan(mean)).tolist():
        raise InputError(f"The mean of {names[k]!r} is missing.")
    return mean


def _format_group(label: Any) -> str:
    return "" if label is None else f" in the group {label!r}"
