"""Defined parameters and constraints, with their Jacobians by the complex-step method."""

from typing import NamedTuple

import numpy as np

from jaxbayes.structural.ram.table import Table

COMPLEX_STEP = 1e-30
RANK_TOLERANCE = 1e-9
"""The smallest singular value of independent constraints whose gradients have unit length."""


class Constraints(NamedTuple):
    """c(θ) = 0 for each equality and c(θ) ≥ 0 for each inequality, linearized at a point."""

    values: np.ndarray
    jacobian: np.ndarray
    is_equality: np.ndarray

    def normalize(self, basis: np.ndarray) -> "Constraints":
        """The constraints in the coordinates of `basis`, each with a gradient of unit length."""
        jacobian = self.jacobian @ basis
        lengths = np.linalg.norm(jacobian, axis=1)
        lengths = np.where(lengths > 0, lengths, 1.0)
        return Constraints(self.values / lengths, jacobian / lengths[:, None], self.is_equality)

    @property
    def violations(self) -> np.ndarray:
        return np.where(self.is_equality, np.abs(self.values), -self.values)


def linearize_constraints(table: Table, values: np.ndarray, jacobian: np.ndarray) -> Constraints:
    """The constraints of the syntax and then the bounds, from the rows and their Jacobian."""
    stepped = _apply_complex_step(values, jacobian)
    with np.errstate(all="ignore"):
        scope = {label: stepped[k] for label, k in table.label_rows.items()}
        scope |= table.evaluate_definitions(stepped)
        sides = [(x.left(scope) - x.right(scope), x.op) for x in table.constraints]
    sides += [(stepped[k] - limit, op) for k, op, limit in table.bounds]
    result = np.zeros((len(sides), stepped.shape[1]), complex)
    for k, (difference, op) in enumerate(sides):
        result[k] = -difference if op == "<" else difference
    is_equality = np.array([op == "==" for _, op in sides], bool)
    return Constraints(result[:, 0].real, result[:, 1:].imag / COMPLEX_STEP, is_equality)


def format_constraints(table: Table, is_selected: np.ndarray) -> str:
    texts = list(map(str, table.constraints))
    texts += [f"{table.names[k]} {op} {limit:g}" for k, op, limit in table.bounds]
    return ", ".join(f"'{texts[k]}'" for k in np.flatnonzero(is_selected))


def compute_null_space(jacobian: np.ndarray) -> np.ndarray:
    """An orthonormal basis of the directions that leave normalized constraints unchanged."""
    _, singular_values, vectors = np.linalg.svd(jacobian)
    basis = vectors[(singular_values > RANK_TOLERANCE).sum() :].T
    return np.where(np.abs(basis) < 1e-13, 0.0, basis)


def append_definitions(
    table: Table, values: np.ndarray, jacobian: np.ndarray
) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The names, values and Jacobian of the reported rows and of the defined parameters."""
    reported = [k for k, row in enumerate(table.rows) if row.role != "hidden"]
    names = [table.names[k] for k in reported]
    if not table.definitions:
        return names, values[reported], jacobian[reported]
    with np.errstate(all="ignore"):
        defined = np.array(list(table.evaluate_definitions(values).values()))
        stepped = table.evaluate_definitions(_apply_complex_step(values, jacobian))
    gradients = np.array([x[1:].imag for x in stepped.values()]) / COMPLEX_STEP
    gradients = np.where(np.isfinite(defined)[:, None], gradients, np.nan)
    parts = (values[reported], defined), (jacobian[reported], gradients)
    return [*names, *stepped], np.concatenate(parts[0]), np.concatenate(parts[1])


def _apply_complex_step(values: np.ndarray, jacobian: np.ndarray) -> np.ndarray:
    """A column of the values themselves, and then one with a step in each free parameter."""
    return values[:, None] + 1j * COMPLEX_STEP * np.column_stack([np.zeros(len(values)), jacobian])
