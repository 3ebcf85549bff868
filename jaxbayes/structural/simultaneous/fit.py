"""The fits of simultaneous equations."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxbayes.errors import Error
from jaxbayes.labelled import LabelledMatrix
from jaxbayes.results.fit import Fit
from jaxbayes.results.manifest import Manifest
from jaxbayes.structural.estimation.results import StructuralFit
from jaxbayes.structural.estimation.table_fit import TableFit, TableMaximum, maximize_table
from jaxbayes.structural.ram.constraints import append_definitions
from jaxbayes.structural.ram.moments import compute_implied
from jaxbayes.structural.ram.names import NameResolver
from jaxbayes.structural.ram.table import Table
from jaxbayes.structural.simultaneous.least_squares import StagedLeastSquares
from jaxbayes.structural.simultaneous.system import System
from jaxbayes.structural.statistics.reading import build_valid_sample
from jaxbayes.structural.statistics.samples import Sample
from jaxbayes.structural.syntax.parser import COVARIANCE

if TYPE_CHECKING:
    import pandas as pd


class SystemProblem(NamedTuple):
    """The inputs of a fit.

    Attributes:
        description: The class name and the arguments of the model.
        columns: Each variable, for every row of the data frame.
        is_used: The rows that are fitted.
    """

    description: Manifest
    system: System
    columns: Mapping[str, np.ndarray]
    is_used: np.ndarray
    method: str
    is_corrected: bool

    def solve(self, record: Manifest | None = None) -> "LeastSquaresFit | FullInformationFit":
        """Estimate the system. FIML takes its maximum from `record`, if one is given."""
        system, table = self.system, self.system.table
        used = {name: x[self.is_used] for name, x in self.columns.items()}
        first = StagedLeastSquares(system, used, False, self.is_corrected)
        stages = (
            first
            if self.method == "2sls"
            else StagedLeastSquares(system, used, True, self.is_corrected)
        )
        if self.method != "fiml":
            return LeastSquaresFit(self, stages, first)
        if record:
            return FullInformationFit(self, TableMaximum.from_record(table, record), first)
        samples = [build_system_sample(system, self.columns, self.is_used)]
        return FullInformationFit(
            self, maximize_table(table, samples, stages.compute_starting_values()), first
        )

    def get_state(self) -> Manifest:
        return {
            "columns": dict(self.columns),
            "method": self.method,
            "corrected": self.is_corrected,
        }


def build_system_sample(
    system: System, columns: Mapping[str, np.ndarray], is_used: np.ndarray
) -> Sample:
    names = system.table.observed
    sample = build_valid_sample(np.column_stack([columns[name] for name in names]), names, is_used)
    return replace(sample, index=range(len(is_used)))


class SystemFit:
    """What every fit of simultaneous equations has."""

    _problem: SystemProblem
    _row_values: np.ndarray
    _stages: StagedLeastSquares

    @property
    def _system(self) -> System:
        return self._problem.system

    def reduced_form(self) -> "pd.DataFrame":
        """Π = Γ⁻¹ B: the effect of the constant and each instrument on each endogenous variable."""
        import pandas as pd

        table, endogenous = self._system.table, self._system.endogenous
        is_exogenous = np.array([row.role == "exogenous" for row in table.rows])
        model = compute_implied(table, np.where(is_exogenous, 0.0, self._row_values))
        effects = np.column_stack([model.moments.mean, model.effects[:, table.exogenous]])
        columns = ["1", *(table.observed[k] for k in table.exogenous)]
        return pd.DataFrame(effects, list(table.variables), columns).loc[endogenous]

    def diagnostics(self) -> "pd.DataFrame":
        """For each equation, the strength of its instruments and the test of their validity.

        `first_stage_f` is Cragg and Donald's statistic; under about 10, instruments are weak.
        `sargan` tests the overidentifying restrictions. Both come from 2SLS.
        """
        return self._stages.compute_diagnostics()

    def _label_by_equation(self, matrix: np.ndarray) -> LabelledMatrix:
        return LabelledMatrix(matrix, [one.name for one in self._system.equations.values()])


class LeastSquaresFit(SystemFit, StructuralFit):
    """A fit by 2SLS or 3SLS. Its kinds of error are `"expected"` and `"sandwich"` (White's).

    Attributes:
        error_covariance: The covariance of the residuals, with the divisor n.
        observations: The number of rows that were used.
    """

    status, message = "converged", ""
    observations: int
    free_parameters: int

    def __init__(
        self, problem: SystemProblem, stages: StagedLeastSquares, first: StagedLeastSquares
    ) -> None:
        self._problem, self._stages, table = problem, first, problem.system.table
        self._description = problem.description
        self._names, self._row_values = NameResolver(table), stages.values
        self._compute_free_covariance = stages.compute_covariance
        keys, values, jacobian = append_definitions(table, stages.values, table.row_jacobian)
        moments = {r.name for r in table.rows if r.op == COVARIANCE or r.role == "exogenous"}
        kept = [k for k, key in enumerate(keys) if key not in moments]
        self._keys = [keys[k] for k in kept]
        self._values, self._jacobian = values[kept], jacobian[kept]
        self.observations, self.free_parameters = stages.n, int(self._jacobian.any(0).sum())
        self.error_covariance = self._label_by_equation(
            stages.residuals @ stages.residuals.T / stages.n
        )

    @property
    def log_likelihood(self) -> float:
        """Least squares has none, so this raises `jb.Error`."""
        self.require_likelihood("log_likelihood")
        return np.nan

    def require_likelihood(self, purpose: str) -> None:
        raise Error(f"{purpose} needs a likelihood, which least squares lacks. Use method='fiml'.")

    def _get_table(self) -> Table:
        return self._system.table

    def _get_samples(self) -> list[Sample]:
        return [build_system_sample(self._system, self._problem.columns, self._problem.is_used)]

    def _get_state(self) -> Manifest:
        return self._problem.get_state()

    def _refit(self, counts: np.ndarray) -> Fit:
        columns = {name: np.repeat(x, counts) for name, x in self._problem.columns.items()}
        is_used = np.repeat(self._problem.is_used, counts)
        return self._problem._replace(columns=columns, is_used=is_used).solve()

    def _get_heading(self) -> list[str]:
        return [f"{self._problem.method.upper()}, n = {self.observations}"]


class FullInformationFit(SystemFit, TableFit):
    """A fit by FIML. Its chi-square tests the system against the unrestricted reduced form."""

    def __init__(
        self, problem: SystemProblem, optimum: TableMaximum, first: StagedLeastSquares
    ) -> None:
        table = problem.system.table
        super().__init__(problem.description, table, table.exogenous, optimum)
        self._problem, self._stages, self._row_values = problem, first, self._point.values

    def _get_state(self) -> Manifest:
        return {**super()._get_state(), **self._problem.get_state()}

    @property
    def error_covariance(self) -> LabelledMatrix:
        """The covariance of the equations' errors."""
        size = len(self._system.equations)
        return self._label_by_equation(
            compute_implied(self._system.table, self._row_values).disturbances[:size, :size]
        )
