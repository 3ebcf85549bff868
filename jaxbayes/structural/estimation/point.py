"""An estimator's objective function at one set of parameter values."""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

from jaxbayes.optimize.newton import equilibrate_matrix
from jaxbayes.structural.ram.constraints import (
    Constraints,
    compute_null_space,
    linearize_constraints,
)
from jaxbayes.structural.ram.table import Table
from jaxbayes.structural.statistics.samples import Sample
from jaxbayes.structural.statistics.threads import limit_threads_for_size

ACTIVE_TOLERANCE = 1e-6
"""An inequality is active within this many standard errors of its boundary."""
SANDWICH_KINDS = {"sandwich": ("observed", "scores"), "robust": ("expected", "moments")}
"""The kinds of information in the bread and in the meat of each sandwich covariance."""


class Point(ABC):
    """The objective and its derivatives in the free parameters, given a value for each row.

    Args:
        rotation_df: The number of directions in which the objective is known to be flat.
    """

    def __init__(
        self, table: Table, samples: list[Sample], values: np.ndarray, rotation_df: int = 0
    ) -> None:
        self.table, self.samples, self.values = table, samples, values
        self.rotation_df = rotation_df
        self._informations: dict[str, np.ndarray] = {}
        self._covariances: dict[str, np.ndarray] = {}

    @property
    @abstractmethod
    def objective(self) -> float:
        """The log likelihood, or −χ² / 2. Raises `LinAlgError` where it is undefined."""

    @property
    @abstractmethod
    def score(self) -> np.ndarray:
        """The gradient of `objective`."""

    @property
    def row_jacobian(self) -> np.ndarray:
        """d values / d theta."""
        return self.table.row_jacobian

    @abstractmethod
    def _compute_information(self, kind: str) -> np.ndarray: ...

    def get_information(self, kind: str) -> np.ndarray:
        """The information matrix of one kind. Do not modify it.

        | kind | matrix |
        | --- | --- |
        | `"observed"`, `"expected"` | the negative Hessian, and its expectation |
        | `"pooled"` | a quick approximation of `"expected"`, for search directions |
        | `"outer"`, `"scores"` | the outer product of the scores, by row and by cluster |
        | `"moments"` | Δᵀ W Γ W Δ, the variance of the score that the sample statistics imply |
        """
        if kind not in self._informations:
            with limit_threads_for_size(len(self.table.observed)):
                self._informations[kind] = self._compute_information(kind)
        return self._informations[kind]

    def get_covariance(self, kind: str) -> np.ndarray:
        """The covariance of the estimates, given the equalities and the active inequalities."""
        if kind not in self._covariances:
            if kind in SANDWICH_KINDS:
                bread, meat = self.get_covariance(SANDWICH_KINDS[kind][0]), SANDWICH_KINDS[kind][1]
                self._covariances[kind] = bread @ self.get_information(meat) @ bread
            else:
                self._covariances[kind] = self.invert_information(self.get_information(kind))
        return self._covariances[kind]

    def invert_information(self, information: np.ndarray) -> np.ndarray:
        """A generalized inverse on the constraints' tangent space, or NaN if it is singular."""
        basis = self.tangent_basis
        reduced = information if basis is None else basis.T @ information @ basis
        scaled, scales = equilibrate_matrix(reduced)
        eigenvalues, vectors = np.linalg.eigh(np.nan_to_num(scaled))
        eigenvalues, vectors = eigenvalues[self.rotation_df :], vectors[:, self.rotation_df :]
        if not (eigenvalues > 1e-15).all():
            return information * np.nan
        vectors = scales[:, None] * vectors if basis is None else basis * scales @ vectors
        return vectors / eigenvalues @ vectors.T

    @cached_property
    def scales(self) -> np.ndarray:
        """The standard error of each free parameter, were all others fixed."""
        return equilibrate_matrix(self.get_information("pooled"))[1]

    @cached_property
    def constraints(self) -> Constraints:
        return linearize_constraints(self.table, self.values, self.row_jacobian)

    @cached_property
    def scaled_constraints(self) -> Constraints:
        """The constraints in units of `scales`."""
        return self.constraints.normalize(np.diag(self.scales))

    @property
    def is_active(self) -> np.ndarray:
        """For each constraint, whether it is an equality or an inequality at its boundary."""
        values, jacobian, is_equality = self.scaled_constraints
        return is_equality | ((values < ACTIVE_TOLERANCE) & jacobian.any(1))

    @cached_property
    def tangent_basis(self) -> np.ndarray | None:
        """The directions that the active constraints allow, or `None` without constraints."""
        if not self.table.is_constrained:
            return None
        jacobian = self.scaled_constraints.jacobian[self.is_active]
        return self.scales[:, None] * compute_null_space(jacobian)

    def count_free_parameters(self) -> int:
        """The free parameters, less the independent equalities and the freedom to rotate."""
        if not self.table.constraints:
            return len(self.table.first_rows) - self.rotation_df
        _, jacobian, is_equality = self.scaled_constraints
        return compute_null_space(jacobian[is_equality]).shape[1]
