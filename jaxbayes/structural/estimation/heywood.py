"""Estimates that no population can have."""

from collections.abc import Iterator

import numpy as np

from jaxbayes.errors import format_names
from jaxbayes.optimize.newton import equilibrate_matrix
from jaxbayes.structural.ram.moments import compute_implied
from jaxbayes.structural.ram.table import Table


def describe_heywood_cases(table: Table, values: np.ndarray) -> Iterator[str]:
    """A phrase for each negative variance, and for each indefinite set of covariances."""
    for row, value in zip(table.rows, values, strict=True):
        if row.is_variance and value < 0:
            yield f"the variance {row.name} is negative ({value:.3g})"
    names = list(table.variables)
    for group in range(len(table.matrix_indices)):
        matrix = compute_implied(table, values, group).disturbances
        kept = np.flatnonzero(matrix.diagonal() > 0)
        eigenvalues, vectors = np.linalg.eigh(equilibrate_matrix(matrix[kept][:, kept])[0])
        if len(eigenvalues) and eigenvalues[0] < -1e-8:
            involved = format_names(names[k] for k in kept[np.abs(vectors[:, 0]) > 0.01])
            where = f" in group {group + 1}" if len(table.matrix_indices) > 1 else ""
            yield f"the covariances among {involved}{where} imply a correlation beyond one"
