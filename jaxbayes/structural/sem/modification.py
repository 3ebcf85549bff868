"""Modification indices: the score test of each parameter that a model leaves out or fixes."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from jaxbayes.structural.estimation.optimization import build_point
from jaxbayes.structural.estimation.point import Point
from jaxbayes.structural.ram.table import Row, Table
from jaxbayes.structural.syntax.parser import COVARIANCE, LOADING, REGRESSION

CANDIDATE_BATCH_SIZE = 200


def compute_modification_indices(point: Point) -> Iterator[tuple[str, float, float]]:
    """Each candidate's name, the expected fall in chi-square, and its expected change.

    With g its score, and I its expected information once the free parameters have adjusted, these
    are g² / I and g / I (Sörbom 1989). Candidates that would not be identified are left out.
    """
    table, inverse = point.table, point.get_covariance("expected")
    for batch in itertools.batched(_generate_candidates(table), CANDIDATE_BATCH_SIZE):
        rows, indices = list(table.rows), []
        for row in batch:
            indices.append(table.names.index(row.name) if row.value is not None else len(rows))
            rows[indices[-1] : indices[-1] + 1] = [row._replace(value=None, label=None)]
        extended = replace(table, rows=tuple(rows), constraints=(), definitions=())
        values = np.append(point.values, np.zeros(len(rows) - len(table.rows)))
        extended_point = build_point(extended, point.samples, values)
        old, new = extended.parameter_index[table.first_rows], extended.parameter_index[indices]
        information, score = extended_point.get_information("expected"), extended_point.score[new]
        diagonal, cross = information[new, new], information[np.ix_(new, old)]
        adjusted = diagonal - (cross @ inverse * cross).sum(1)
        if table.ordinal_indices:  # lavaan's information has n here, not n − 1 for each group.
            adjusted /= 1 - len(point.samples) / sum(sample.n for sample in point.samples)
        for k in np.flatnonzero(adjusted > 1e-8 * diagonal):
            yield batch[k].name, score[k] ** 2 / adjusted[k], score[k] / adjusted[k]


def _generate_candidates(table: Table) -> Iterator[Row]:
    def get_key(row: Row) -> object:
        cell = table.get_cell(row)
        return row.group, row.op == COVARIANCE, frozenset(cell) if row.op == COVARIANCE else cell

    def list_variables(op: str) -> list[str]:
        used = {name for row in table.rows if row.op == op for name in (row.left, row.right)}
        return [name for name in table.variables if name in used]

    indicators = [name for name in list_variables(LOADING) if name in table.observed]
    modelled = [name for k, name in enumerate(table.observed) if k not in table.exogenous]
    structural = list_variables(REGRESSION)
    structural += [name for name in table.latent if structural and name not in structural]
    pairs = [
        (LOADING, itertools.product(table.latent, indicators)),
        (COVARIANCE, itertools.combinations(modelled, 2)),
        (COVARIANCE, itertools.combinations(table.latent, 2)),
        (REGRESSION, itertools.permutations(structural, 2)),
    ]
    absent = [(left, op, right) for op, sides in pairs for left, right in sides]
    taken = {get_key(row) for row in table.rows if row.op in (LOADING, REGRESSION, COVARIANCE)}
    for row in table.rows:
        if row.value is not None and row.role == "parameter":
            yield row
    for group, (left, op, right) in itertools.product(range(len(table.matrix_indices)), absent):
        row = Row(left, op, right, group)
        is_into_predictor = op == REGRESSION and table.variables[left] in table.exogenous
        if get_key(row) not in taken and not is_into_predictor:
            taken.add(get_key(row))
            yield row
