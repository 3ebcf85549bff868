"""Model matrices: the columns of each term by R's rules, and their linear dependencies."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy.linalg
from formulaic.transforms.contrasts import TreatmentContrasts

from jaxbayes.errors import InputError, format_suggestion
from jaxbayes.memory import require_memory
from jaxbayes.regression.expressions import Expression, Value
from jaxbayes.regression.formula import Term, format_term
from jaxbayes.regression.functions import Basis
from jaxbayes.regression.table import Categorical

RANK_TOLERANCE = 1e-11
"""A column is aliased if less than this share of its norm is new. Rounding leaves about 1e-15, and
seconds of one minute as a Unix time 1e-8."""
MAX_COLUMN_COUNT = 10_000
"""The limit of `mle`."""
MATRIX_COPY_COUNT = 5
"""The matrix, its QR workspace, its standardized form, and the two copies in a log density."""


class ModelMatrix(NamedTuple):
    """Columns, with the name and the term of each."""

    values: np.ndarray
    names: list[str]
    terms: list[str]

    def select_columns(self, is_selected: np.ndarray) -> "ModelMatrix":
        if is_selected.all():
            return self
        names, terms = (list(itertools.compress(x, is_selected)) for x in self[1:])
        return ModelMatrix(self.values[:, is_selected], names, terms)


class ColumnSpace(NamedTuple):
    """The linear dependencies among the columns of a matrix X.

    Attributes:
        is_independent: Which columns are independent of those before them.
        whitener: The upper triangular T for which the columns of X[:, is_independent] @ T are
            orthogonal, with a mean square of 1.
        aliases: A, with X[:, ~is_independent] = X[:, is_independent] @ A.
    """

    is_independent: np.ndarray
    whitener: np.ndarray
    aliases: np.ndarray


def build_matrix(
    terms: Sequence[Term], values: Mapping[Expression, Value], row_count: int
) -> ModelMatrix:
    """The columns of some terms. Within an interaction the first variable varies fastest."""
    reductions = _select_reduced_codings(terms, values)
    counts = [
        math.prod(
            _count_columns(values[x]) - is_reduced for x, is_reduced in zip(*pair, strict=True)
        )
        for pair in zip(terms, reductions, strict=True)
    ]
    _validate_size(terms, counts, row_count)
    matrix = ModelMatrix(np.empty((row_count, sum(counts)), order="F"), [], [])
    for term, flags in zip(terms, reductions, strict=True):
        codings = [
            _encode_variable(x, values[x], flag) for x, flag in zip(term, flags, strict=True)
        ]
        for reversed_parts in itertools.product(*reversed(codings)):
            column = matrix.values[:, len(matrix.names)]
            column[:] = math.prod(part for _, part in reversed_parts)
            matrix.names.append(":".join(name for name, _ in reversed_parts[::-1]) or "Intercept")
            matrix.terms.append(format_term(term))
    return matrix


def analyze_columns(matrix: np.ndarray) -> ColumnSpace:
    """Keep each column that adds to the span of those before it, as R's `lm` does."""
    triangle = np.linalg.qr(matrix, mode="r") / math.sqrt(len(matrix))
    if not np.isfinite(norms := np.linalg.norm(triangle, axis=0)).all():
        raise InputError("The squares of a predictor overflow. Rescale it.")
    is_independent = np.ones(matrix.shape[1], bool)
    rank, rotation = 0, np.eye(len(triangle))
    for index, norm in enumerate(norms):
        if rank < len(triangle) and abs(triangle[rank, rank]) > RANK_TOLERANCE * norm:
            rank += 1
        else:
            is_independent[index] = False
            rotation, triangle = scipy.linalg.qr_delete(rotation, triangle, rank, which="col")
    triangle = triangle[:rank] * np.sign(triangle.diagonal())[:, None]
    whitener = np.linalg.inv(triangle)
    aliases = np.zeros((rank, 0))
    if not is_independent.all():
        whitened = matrix[:, is_independent] @ whitener
        aliases = whitener @ np.linalg.lstsq(whitened, matrix[:, ~is_independent])[0]
    return ColumnSpace(is_independent, whitener, aliases)


def _select_reduced_codings(
    terms: Sequence[Term], values: Mapping[Expression, Value]
) -> list[list[bool]]:
    """Whether each variable of each term is coded by contrasts, and not by indicators.

    It is if an earlier term contains the rest of the term. Without an intercept, the first
    categorical variable takes its place (Chambers and Hastie 1992, section 2.4.1).
    """
    reductions, earlier = [], [frozenset[Expression]()]
    spans_intercept = () in terms
    for term in terms:
        flags = []
        for variable in term:
            is_categorical, rest = isinstance(values[variable], Categorical), set(term) - {variable}
            flags.append(is_categorical and spans_intercept and any(map(rest.issubset, earlier)))
            spans_intercept |= is_categorical
        reductions.append(flags)
        earlier.append(frozenset(term))
    return reductions


def _count_columns(value: Value) -> int:
    if isinstance(value, Categorical):
        return len(value.labels)
    return value.matrix.shape[1] if isinstance(value, Basis) else 1


def _validate_size(terms: Sequence[Term], counts: Sequence[int], row_count: int) -> None:
    if not terms:
        return
    remedy = (
        f"The largest term, {format_term(terms[counts.index(max(counts))])}, has {max(counts):,}. "
        f"Make a factor with many levels a random effect, as (1 | g)."
    )
    if sum(counts) > MAX_COLUMN_COUNT:
        raise InputError(f"A formula can have {MAX_COLUMN_COUNT:,} columns. {remedy}")
    request = f"a model matrix of {row_count:,} rows and {sum(counts):,} columns"
    require_memory(8 * MATRIX_COPY_COUNT * row_count * sum(counts), request, remedy)


def _encode_variable(
    variable: Expression, value: Value, is_reduced: bool
) -> list[tuple[str, np.ndarray]]:
    """The name and the values of each column of one variable."""
    if isinstance(value, Basis):
        return [(f"{variable.text}[{k}]", x) for k, x in enumerate(value.matrix.T, 1)]
    if not isinstance(value, Categorical):
        return [(variable.text, value)]
    labels, coding = list(map(str, value.labels)), value.contrasts
    if is_reduced and len(labels) == 1:
        raise InputError(f"{variable.text} has only the level {labels[0]!r}. Remove it.")
    if is_reduced and not isinstance(coding, TreatmentContrasts | None):
        contrasts = coding.get_coding_matrix(labels)
        return [(f"{variable.text}[{k}]", x.to_numpy()[value.codes]) for k, x in contrasts.items()]
    reference = _find_reference_level(variable, value) if is_reduced else None
    levels = (k for k in range(len(labels)) if k != reference)
    return [(f"{variable.text}[{labels[k]}]", value.codes == k) for k in levels]


def _find_reference_level(variable: Expression, value: Categorical) -> int:
    if value.contrasts is None or value.contrasts.base is TreatmentContrasts().base:
        return 0
    if (reference := str(value.contrasts.base)) not in (labels := list(map(str, value.labels))):
        raise InputError(
            f"In {variable.text}, the reference {reference!r} is not a level. "
            f"{format_suggestion(reference, labels)}"
        )
    return labels.index(reference)
