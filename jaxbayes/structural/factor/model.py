"""Exploratory factor analysis."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxbayes.data.containers import is_frame, list_variables, read_labelled
from jaxbayes.errors import InputError, NoMaximumError, NotIdentifiedError, validate_integer, warn
from jaxbayes.model import Model
from jaxbayes.optimize import OptimizationResult
from jaxbayes.results.manifest import Manifest
from jaxbayes.results.refits import FAILURE_STATUSES
from jaxbayes.structural.bayes.draws import StructuralDraws
from jaxbayes.structural.bayes.posterior import sample_posterior
from jaxbayes.structural.bayes.row_model import build_row_model
from jaxbayes.structural.factor.extraction import Extraction
from jaxbayes.structural.factor.fit import FactorFit, estimate_factors
from jaxbayes.structural.factor.ordinal import approximate_ordinal_factors
from jaxbayes.structural.factor.orientation import Orientation, build_factor_table
from jaxbayes.structural.factor.priors import FactorParameters
from jaxbayes.structural.factor.rotation import get_rotation
from jaxbayes.structural.ram.table import MAX_VARIABLE_COUNT
from jaxbayes.structural.statistics.reading import (
    ReadOptions,
    read_samples,
    resolve_missing,
    resolve_ordered,
    validate_missing_method,
)
from jaxbayes.structural.statistics.records import decode_sample
from jaxbayes.structural.statistics.samples import Sample

if TYPE_CHECKING:
    import pandas as pd

COMPARE_KEYS = ("cfi", "rmsea", "srmr", "aic", "bic")
ORDINAL_COMPARE_KEYS = ("cfi_scaled", "rmsea_scaled", "srmr")


class FactorAnalysis:
    """The model x = μ + Λ f + e, in which any variable may load on any factor.

    Args:
        factors: The number of factors.
        rotation: `"varimax"` (orthogonal, with Kaiser's normalization), `"oblimin"` (oblique;
            direct quartimin), or `None` for the solution in which Λᵀ Ψ⁻¹ Λ is diagonal.
        variables: The columns to analyze. By default, all.
        ordered: The ordinal items, besides the ordered categoricals in the data. `True` means all
            variables, and `False` reads ordered categoricals as numbers.
        missing: `"fiml"`, the default, uses every observed value; `"listwise"` drops incomplete
            rows. A fit with ordinal items is `"listwise"` by default, or else `"pairwise"`.

    Example:
        ```python
        fit = jb.FactorAnalysis(factors=3, rotation="oblimin").fit(frame)
        fit.loadings, fit.uniquenesses, fit.test()
        ```
    """

    def __init__(
        self,
        factors: int,
        *,
        rotation: str | None = "varimax",
        variables: Sequence[str] | None = None,
        ordered: bool | str | Sequence[str] | None = None,
        missing: str | None = None,
    ) -> None:
        if isinstance(variables, str):
            raise InputError(f"variables must be a list of column names, not {variables!r}.")
        self._factors, self._rotation = (
            validate_integer("factors", factors),
            get_rotation(rotation),
        )
        self._rotation_name = rotation
        self._variables, self._missing = variables, resolve_missing(missing)
        self._ordered = resolve_ordered(ordered)

    def fit(self, data: Any, *, n: int | None = None, means: Any = None) -> FactorFit:
        """Estimate by maximum likelihood, or with ordinal items by WLSMV.

        Args:
            data: A frame, a dict of columns, or an array whose columns are then `x1`, `x2`, ...
                With `n`, a covariance or correlation matrix.
            n: The sample size behind such a matrix.
            means: The means that go with it, which only scores need.

        Raises:
            NotIdentifiedError: There are too many factors for the variables.

        Warns:
            ConvergenceWarning: If a uniqueness is zero (a Heywood case), or no maximum was reached.
        """
        fit = self._fit(*self._read_data(data, n, means), self._factors)
        if fit.message:
            warn(fit.message)
        return fit

    def compare(self, data: Any, *, n: int | None = None) -> "pd.DataFrame":
        """For one factor up to `factors`: the test that they are enough, and fit indices."""
        import pandas as pd

        names, sample = self._read_data(data, n, None)
        rows: dict[int, dict[str, object]] = {}
        for count in range(1, self._factors + 1):
            try:
                fit = self._fit(names, sample, count)
            except (NoMaximumError, NotIdentifiedError) as error:  # DWLS, with too many factors.
                rows[count] = {"status": FAILURE_STATUSES[type(error)]}
                continue
            test, keys = fit.test(), ORDINAL_COMPARE_KEYS if sample.ordinal else COMPARE_KEYS
            rows[count] = {"chi_square_scaled" if sample.ordinal else "bartlett": test.statistic}
            rows[count] |= {"df": test.df, "p_value": test.p_value}
            rows[count] |= {key: fit.indices[key] for key in keys} | {"status": fit.status}
        return pd.DataFrame.from_dict(rows, "index").rename_axis("factors")

    def sample(
        self,
        data: Any,
        *,
        seed: int,
        priors: Mapping[str, Any] | None = None,
        n: int | None = None,
        **options: Any,
    ) -> StructuralDraws:
        """Draw from the posterior. Each draw is standardized and rotated, as `fit` is.

        Args:
            data: As for `fit`.
            seed: Fixes the draws.
            priors: Distributions for uniquenesses, such as `"x1 ~~ x1"`, as shares of the sample
                variance.
            n: As for `fit`.
            **options: Passed to `jb.sample`, such as `chains`, `draws` and `keep`.
        """
        return sample_posterior(self._build_parameters(data, priors, n), seed=seed, **options)

    def model(self, data: Any, *, priors: Mapping[str, Any] | None = None) -> Model:
        """The `Model` behind `sample`, which takes the same frame. Its loadings are unrotated."""
        return build_row_model(self._build_parameters(data, priors, None))

    def _read_data(
        self, data: Any, n: int | None, means: Any, default_ordinal_missing: str = "listwise"
    ) -> tuple[tuple[str, ...], Sample]:
        if not hasattr(data, "keys") and not is_frame(data) and np.ndim(data) == 2:
            matrix = read_labelled("data", data)
            columns = np.asanyarray(matrix.values).T
            labels = matrix.axes[1].labels if matrix.axes else None
            keys = [f"x{k + 1}" for k in range(len(columns))] if labels is None else labels
            data = dict(zip(keys, columns, strict=True))
        names = tuple(
            map(str, list_variables(data) if self._variables is None else self._variables)
        )
        if len(names) > MAX_VARIABLE_COUNT:
            raise InputError(
                f"There are {len(names)} variables; the limit is {MAX_VARIABLE_COUNT}."
            )
        p = len(names)
        if self._factors > (maximum := sum((p - k) ** 2 >= p + k for k in range(1, p))):
            raise NotIdentifiedError(
                f"{p} variables identify at most {maximum} factors, not {self._factors}: the model "
                f"would have more parameters than there are covariances."
            )
        options = ReadOptions(
            self._missing or "fiml",
            self._missing or default_ordinal_missing,
            ordered=names if self._ordered is True else self._ordered or (),
            detects_ordered=self._ordered is not False,
        )
        return names, read_samples(data, names, options, n, means)[0]

    def _fit(self, names: tuple[str, ...], sample: Sample, count: int) -> FactorFit:
        validate_missing_method(self._missing, "WLSMV" if sample.ordinal else "ML", [sample])
        table = build_factor_table(names, count, not sample.is_complete, sample)
        extraction = estimate_factors(table, sample)
        extraction.maximum.require_maximum()
        orientation = Orientation.from_extraction(table, self._rotation, extraction)
        return FactorFit(self._describe(), orientation, sample, extraction)

    def _describe(self) -> Manifest:
        arguments = {
            "factors": self._factors,
            "rotation": self._rotation_name,
            "variables": None if self._variables is None else list(map(str, self._variables)),
            "ordered": self._ordered,
            "missing": self._missing,
        }
        return {"type": "FactorAnalysis", "arguments": arguments}

    def _get_identity(self) -> Manifest:
        """What must agree between a model and the one in a file, which may spell out a default."""
        return {**self._describe()["arguments"], "missing": self._missing or "fiml"}

    def _restore_fit(self, record: Manifest) -> FactorFit:
        names, unused = tuple(record["variables"]), np.zeros(0)
        sample = decode_sample(record["sample"], names)
        maximum = OptimizationResult(unused, np.nan, unused, record["status"], record["message"])
        extraction = Extraction(**record["extraction"], maximum=maximum)
        table = build_factor_table(names, self._factors, not sample.is_complete, sample)
        orientation = Orientation.from_extraction(table, self._rotation, extraction)
        return FactorFit(
            self._describe(), replace(orientation, axes=record["axes"]), sample, extraction
        )

    def _build_parameters(self, data: Any, priors: Any, n: int | None) -> FactorParameters:
        names, sample = self._read_data(data, n, None, default_ordinal_missing="fiml")
        table = build_factor_table(names, self._factors, sample.has_means, sample)
        estimate = approximate_ordinal_factors if sample.ordinal else estimate_factors
        orientation = Orientation.from_extraction(table, self._rotation, estimate(table, sample))
        return FactorParameters(orientation, sample, priors)
