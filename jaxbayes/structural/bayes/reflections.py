"""The sign symmetries of factors whose scale is set by their variance."""

from collections.abc import Callable, Iterator

import numpy as np

from jaxbayes.structural.ram.table import Row, Table
from jaxbayes.structural.syntax.parser import INTERCEPT, LOADING

type Factor = tuple[int, str]


def find_reflections(
    table: Table, is_symmetric: Callable[[int], bool]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each reflection of factors that leaves the posterior unchanged, lower-order factors first.

    It yields the sign of each row, and the rows of the loadings that determine the direction.
    """
    for factors in _find_tied_factors(table):
        signs = (-1.0) ** np.array(
            [sum(end in factors for end in _get_endpoints(r)) for r in table.rows]
        )
        free = table.parameter_index >= 0
        moves_fixed = any(table.rows[k].value for k in np.flatnonzero(signs < 0))
        breaks_tie = (signs[free] != signs[table.first_rows][table.parameter_index[free]]).any()
        reflected = np.flatnonzero(free & (signs < 0))
        if not moves_fixed and not breaks_tie and all(map(is_symmetric, reflected.tolist())):
            loadings = [k for k in reflected if table.rows[k].op == LOADING]
            yield (
                signs,
                np.array([k for k in loadings if _get_endpoints(table.rows[k])[0] in factors], int),
            )


def _get_endpoints(row: Row) -> list[Factor]:
    return [(row.group, name) for name in (row.left, row.right)[: 1 if row.op == INTERCEPT else 2]]


def _find_tied_factors(table: Table) -> list[set[Factor]]:
    """Factors that equal loadings, or a fixed path between them, force to change sign together."""
    is_higher = {row.left for row in table.rows if row.op == LOADING and row.right in table.latent}
    names = sorted(table.latent, key=lambda name: name in is_higher)
    sets = [{(group, name)} for name in names for group in range(len(table.matrix_indices))]
    ties: dict[object, set[Factor]] = {}
    for k, row in enumerate(table.rows):
        if row.value and not row.is_variance:
            ties[k] = set(_get_endpoints(row))
        elif row.label and row.op == LOADING:
            ties.setdefault(row.label, set()).add((row.group, row.left))
    for tie in ties.values():
        if joined := [one for one in sets if one & tie]:
            joined[0].update(*joined[1:])
            sets = [one for one in sets if one is joined[0] or not one & tie]
    return sets
