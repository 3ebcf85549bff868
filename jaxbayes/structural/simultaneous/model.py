"""Simultaneous equations, as econometricians write them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxbayes.data.containers import read_entries
from jaxbayes.errors import InputError, as_names, format_first_index, validate_choice, warn
from jaxbayes.model import Model
from jaxbayes.results.manifest import Manifest
from jaxbayes.structural.bayes.draws import StructuralDraws
from jaxbayes.structural.bayes.posterior import sample_posterior
from jaxbayes.structural.bayes.priors import TableParameters
from jaxbayes.structural.bayes.row_model import build_row_model
from jaxbayes.structural.simultaneous.equations import Text, read_instruments, read_system
from jaxbayes.structural.simultaneous.fit import (
    FullInformationFit,
    LeastSquaresFit,
    SystemProblem,
    build_system_sample,
)
from jaxbayes.structural.simultaneous.least_squares import StagedLeastSquares
from jaxbayes.structural.simultaneous.system import System
from jaxbayes.structural.statistics.columns import read_rows
from jaxbayes.structural.statistics.reading import build_valid_sample

METHODS = ("2sls", "3sls", "fiml")
IDENTITY_TOLERANCE = 0.02
"""How far the data may miss an identity, in standard deviations of its most variable term."""


class SimultaneousEquations:
    """A system Γ y = B x + u, whose errors u covary freely.

    A coefficient is named `"consump ~ wages"`, and an intercept `"consump ~1"`. Where two equations
    have one left side, the equation's name takes its place: `"demand ~ price"`.

    Args:
        equations: Regressions in the syntax of `SEM`, such as `"demand: q ~ price + income"`: one
            string, a list, or a dict by name. Each has an intercept, unless it has the term `0`.
        identities: Exact linear relations, such as `"gnp = consump + invest + govExp"`.
        instruments: Every exogenous or predetermined variable; all others are endogenous. By
            default, those that are on no left side. The constant is always included, so
            `"1"` and `"const"` are passed over.
        missing: `"listwise"` drops incomplete rows, such as a first year with no lags. By default
            they are refused.

    Example:
        ```python
        market = jb.SimultaneousEquations(
            {"demand": "q ~ price + income", "supply": "q ~ price + cost"},
            instruments=["income", "cost"],
        )
        market.fit(frame, method="3sls").estimate["demand ~ price"]
        ```
    """

    def __init__(
        self,
        equations: Text | Mapping[str, str],
        identities: Text | None = None,
        instruments: str | Sequence[str] | None = None,
        *,
        missing: str = "refuse",
    ) -> None:
        validate_choice("missing", missing, ("refuse", "listwise"))
        named = None if instruments is None else read_instruments(instruments)
        self._system = System(read_system(equations, identities or ()), named)
        self._missing = missing
        self._is_checked = False
        if isinstance(equations, Mapping):
            equations = {str(name): text for name, text in equations.items()}
        self._arguments = {
            "equations": equations if isinstance(equations, str | dict) else list(equations),
            "identities": list(as_names(identities or ())),
            "instruments": named,
            "missing": missing,
        }

    def fit(
        self, data: Any, method: str = "fiml", *, corrected: bool = False
    ) -> LeastSquaresFit | FullInformationFit:
        """Estimate the system.

        Args:
            data: A data frame, an xarray Dataset, or a dict of columns.
            method: `"2sls"`, `"3sls"`, or `"fiml"` for full-information maximum likelihood.
            corrected: For least squares, divide the errors' covariances by √((n − kᵢ)(n − kⱼ)) and
                not by n, as R's systemfit does by default.

        Raises:
            NotIdentifiedError: An equation fails the order or the rank condition.
        """
        method = validate_choice("method", str(method).lower(), METHODS)
        if corrected and method == "fiml":
            raise InputError("corrected= is for '2sls' and '3sls': FIML has no such correction.")
        fit = SystemProblem(
            self._describe(), *self._read_data(data), method, bool(corrected)
        ).solve()
        if fit.message:
            warn(fit.message)
        return fit

    def sample(
        self, data: Any, *, seed: int, priors: Mapping[Any, Any] | None = None, **options: Any
    ) -> StructuralDraws:
        """Draw from the posterior of the full system.

        Args:
            data: As for `fit`.
            seed: Fixes the draws.
            priors: As for `SEM.sample`. A tuple of equations takes a prior on their errors.
            **options: Passed to `jb.sample`, such as `chains`, `draws` and `keep`.
        """
        return sample_posterior(self._build_parameters(data, priors), seed=seed, **options)

    def model(self, data: Any, *, priors: Mapping[Any, Any] | None = None) -> Model:
        """The `Model` behind `sample`, which takes the same frame."""
        return build_row_model(self._build_parameters(data, priors))

    def _get_identity(self) -> object:
        return self._system.parsed, self._system.instruments, self._missing

    def _describe(self) -> Manifest:
        return {"type": "SimultaneousEquations", "arguments": self._arguments}

    def _restore_fit(self, record: Manifest) -> LeastSquaresFit | FullInformationFit:
        inputs = self._read_data(record["columns"])
        problem = SystemProblem(self._describe(), *inputs, record["method"], record["corrected"])
        return problem.solve(record)

    def _read_data(self, data: Any) -> tuple[System, dict[str, np.ndarray], np.ndarray]:
        """The system, each variable's column, and the rows to use."""
        present = {str(name) for name in read_entries(data)}
        system = self._system
        names = list(dict.fromkeys(system.variables + system.instruments))
        given = [name for name in names if name in present or name not in system.table.latent]
        columns = dict(zip(given, read_rows(data, given).values.T, strict=True))
        if not self._is_checked:
            system.validate_identifiability()
            self._is_checked = True
        is_used = ~np.isnan(list(columns.values())).any(0)
        for name, x in columns.items() if self._missing == "refuse" else ():
            if np.isnan(x).any():
                raise InputError(
                    f"{format_first_index(name, np.isnan(x))} is missing (NaN). Drop the "
                    f"incomplete rows, or pass missing='listwise' to have them dropped."
                )
        _complete_identities(system, columns)
        for subset in (system.instruments, *([name] for name in system.endogenous)):
            if subset:
                build_valid_sample(
                    np.column_stack([columns[name] for name in subset]), subset, is_used
                )
        return system, columns, is_used

    def _build_parameters(self, data: Any, priors: Mapping[Any, Any] | None) -> TableParameters:
        system, columns, is_used = self._read_data(data)
        used = {name: x[is_used] for name, x in columns.items()}
        start = StagedLeastSquares(system, used, True, False).compute_starting_values()
        assignments = {one.left: variable for variable, one in system.equations.items()}
        assignments |= {one.name: variable for variable, one in system.equations.items()}
        user_priors = {
            tuple(assignments.get(name, name) for name in key)
            if isinstance(key, tuple)
            else key: prior
            for key, prior in TableParameters.validate_priors(priors).items()
        }
        return TableParameters(
            system.table, [build_system_sample(system, columns, is_used)], user_priors, start
        )


def _complete_identities(system: System, columns: dict[str, np.ndarray]) -> None:
    """Compute the variables that the data lack from the identities, and check that all hold."""
    if not (identities := system.parsed.identities):
        return
    absent = [name for name in system.table.latent if name not in columns]
    names = [*columns, *absent, ""]
    weights = np.array([[x.weights.get(v, 0.0) - (v == x.left) for v in names] for x in identities])
    known = np.array([*columns.values(), np.ones(len(next(iter(columns.values()))))])
    is_absent = np.isin(names, absent)
    computed = -np.linalg.pinv(weights[:, is_absent]) @ weights[:, ~is_absent] @ known
    columns |= dict(zip(absent, computed, strict=True))
    for identity, row in zip(identities, weights, strict=True):
        terms = [w * columns.get(v, known[-1]) for v, w in zip(names, row, strict=True) if w]
        residual = np.sum(terms, 0)
        if (
            is_violated := np.abs(residual) > IDENTITY_TOLERANCE * max(np.nanstd(x) for x in terms)
        ).any():
            raise InputError(
                f"The identity '{identity.text}' does not hold in the data: in row "
                f"{np.argmax(is_violated)} (counting from 0) it is off by "
                f"{np.abs(residual[is_violated][0]):.4g}."
            )
