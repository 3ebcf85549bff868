"""Two- and three-stage least squares (Theil 1953; Zellner and Theil 1962)."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxbayes.errors import InputError, NotIdentifiedError, format_names
from jaxbayes.structural.simultaneous.system import System
from jaxbayes.structural.syntax.parser import COVARIANCE

if TYPE_CHECKING:
    import pandas as pd


class StagedLeastSquares:
    """The equations projected on an orthonormal basis of the instruments, and stacked.

    Each then has one row for each instrument, so the rest costs nothing whatever n is.

    Attributes:
        values: The estimate of each row of the system's table.
        error_covariance: The one that the standard errors rest on, from the 2SLS residuals.
    """

    def __init__(
        self, system: System, columns: Mapping[str, np.ndarray], is_joint: bool, is_corrected: bool
    ) -> None:
        self._system, table = system, system.table
        self.n = n = len(columns[system.endogenous[0]])
        instruments = np.column_stack(
            [np.ones(n), *(columns[z] - columns[z].mean() for z in system.instruments)]
        )
        self._basis = np.linalg.qr(instruments)[0]
        self._columns = {**columns, "": np.ones(n)}
        self._projected = {name: x @ self._basis for name, x in self._columns.items()}
        self._rows = [self._list_coefficient_rows(variable) for variable in system.equations]
        self._free = np.flatnonzero(table.row_jacobian[np.concatenate(self._rows)].any(0))
        self._row_jacobian = table.row_jacobian[:, self._free]

        self._solve_weighted(np.eye(len(self._rows)))
        residuals = self._compute_residuals(self._columns, self.values)
        estimated = np.array([self._row_jacobian[rows].any(0).sum() for rows in self._rows])
        sizes = n - is_corrected * estimated
        self.error_covariance = residuals @ residuals.T / np.sqrt(np.outer(sizes, sizes))
        if is_joint:
            self._solve_weighted(self._compute_whitener(residuals))

    @cached_property
    def residuals(self) -> np.ndarray:
        """With a row for each equation."""
        return self._compute_residuals(self._columns, self.values)

    def compute_starting_values(self) -> np.ndarray:
        """Of the table's free parameters, for a search of the likelihood."""
        table, values = self._system.table, self.values.copy()
        rows, i, j = table.matrix_indices[0].covariances
        own = table.parameter_index[rows] >= 0
        values[rows[own]] = (self.residuals @ self.residuals.T / self.n)[i[own], j[own]]
        for k in table.first_rows:
            if table.rows[k].start is not None:
                values[k] = table.rows[k].start
        return values[table.first_rows]

    def compute_covariance(self, kind: str) -> np.ndarray:
        """Of all the table's free parameters, with zeros for the errors' covariances."""
        if kind == "expected":
            middle = np.kron(self.error_covariance, np.eye(self._basis.shape[1]))
        elif kind == "sandwich":
            scores = (self.residuals.T[:, :, None] * self._basis[:, None, :]).reshape(self.n, -1)
            middle = scores.T @ scores
        else:
            raise InputError(f"Least squares has 'expected' and 'sandwich' errors, not {kind!r}.")
        full = np.zeros((self._system.table.row_jacobian.shape[1],) * 2)
        full[np.ix_(self._free, self._free)] = self._weights @ middle @ self._weights.T
        return full

    def compute_diagnostics(self) -> "pd.DataFrame":
        import pandas as pd
        from scipy.special import chdtrc

        table, rows_by_equation = self._system.table, {}
        equations = self._system.equations.values()
        for equation, rows, errors in zip(equations, self._rows, self.residuals, strict=True):
            names = [table.rows[k].right for k in rows if table.parameter_index[k] >= 0]
            df = self._basis.shape[1] - len(names)
            explained = ((errors @ self._basis) ** 2).sum() / (errors @ errors)
            sargan = self.n * explained if df > 0 else np.nan
            rows_by_equation[equation.name] = (
                self._compute_cragg_donald(names),
                sargan,
                df,
                chdtrc(df, sargan),
            )
        columns = ["first_stage_f", "sargan", "df", "p_value"]
        return pd.DataFrame.from_dict(rows_by_equation, "index", columns=columns)

    def _compute_cragg_donald(self, names: list[str]) -> float:
        """Cragg and Donald's statistic, which for one endogenous regressor is its first-stage F."""
        endogenous = [name for name in names if name in self._system.endogenous]
        exogenous = [name for name in names if name not in endogenous]
        excluded = self._basis.shape[1] - len(exogenous)
        if not endogenous or excluded < len(endogenous):
            return np.nan
        axes, _ = np.linalg.qr(_stack_columns(self._projected, exogenous), "complete")
        fitted = _stack_columns(self._projected, endogenous)
        noise = _stack_columns(self._columns, endogenous) - self._basis @ fitted
        signal = axes[:, len(exogenous) :].T @ fitted
        largest = np.linalg.eigvals(np.linalg.solve(signal.T @ signal, noise.T @ noise)).real.max()
        return float((self.n - self._basis.shape[1]) / excluded / largest)

    def _list_coefficient_rows(self, variable: str) -> list[int]:
        """The rows of the table that are an equation's coefficients."""
        return [
            k
            for k, row in enumerate(self._system.table.rows)
            if row.left == variable and row.role == "parameter" and row.op != COVARIANCE
        ]

    def _get_regressors(self, columns: Mapping[str, np.ndarray], rows: list[int]) -> np.ndarray:
        return _stack_columns(columns, [self._system.table.rows[k].right for k in rows])

    def _compute_residuals(
        self, columns: Mapping[str, np.ndarray], values: np.ndarray
    ) -> np.ndarray:
        lefts = [columns[one.left] for one in self._system.equations.values()]
        return np.array(lefts) - [self._get_regressors(columns, k) @ values[k] for k in self._rows]

    def _solve_weighted(self, whitener: np.ndarray) -> None:
        """Weighted least squares. `_weights` takes the projected left sides to the estimates."""
        weights = np.kron(whitener, np.eye(self._basis.shape[1]))
        regressors = [
            self._get_regressors(self._projected, k) @ self._row_jacobian[k] for k in self._rows
        ]
        design = weights @ np.concatenate(regressors)
        lengths = np.linalg.norm(design, axis=0).clip(min=1e-300)
        left, sizes, right = np.linalg.svd(design / lengths, full_matrices=False)
        if (sizes < 1e-11).any():
            involved = self._free[np.abs(right[sizes < 1e-11]).max(0) > 1e-4]
            raise NotIdentifiedError(
                f"The rank condition fails in these data: the instruments do not tell apart "
                f"{format_names(self._system.table.free_names[k] for k in involved)}."
            )
        self._weights = (right.T / sizes / lengths[:, None]) @ left.T @ weights
        fixed = np.array([row.value or 0.0 for row in self._system.table.rows])
        estimates = self._weights @ self._compute_residuals(self._projected, fixed).ravel()
        self.values = fixed + self._row_jacobian @ estimates

    def _compute_whitener(self, residuals: np.ndarray) -> np.ndarray:
        sds = [self._columns[one.left].std() for one in self._system.equations.values()]
        if np.linalg.svd(residuals.T / sds, compute_uv=False)[-1] < 1e-8 * np.sqrt(self.n):
            raise InputError(
                "The equations' errors are collinear, or one has none. Write an equation that "
                "holds exactly as an identity, and leave out one that follows from the others."
            )
        return np.linalg.inv(np.linalg.cholesky(self.error_covariance))


def _stack_columns(columns: Mapping[str, Any], names: list[str]) -> np.ndarray:
    return np.array([columns[name] for name in names]).reshape(len(names), len(columns[""])).T
