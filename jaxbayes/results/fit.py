"""The protocol of a point estimate with its uncertainty."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxbayes.errors import Error, InputError, format_names
from jaxbayes.labelled import LabelledMatrix
from jaxbayes.model import LogDensity, Values
from jaxbayes.results.files import FilePath
from jaxbayes.results.fit_files import write_fit
from jaxbayes.results.intervals import Interval, compute_critical_value
from jaxbayes.results.manifest import Manifest
from jaxbayes.results.tables import Tabulated

if TYPE_CHECKING:
    import pandas as pd

type Clusters = ArrayLike | str | None
"""A label for each row, or the name of an entry of the data that holds them."""


class Refits(NamedTuple):
    """Estimates along a leading axis of data sets. They are NaN where there is no estimate."""

    estimate: dict[str, np.ndarray]
    stderr: dict[str, np.ndarray]
    status: np.ndarray


class Restrictions(NamedTuple):
    """The estimates of some restricted elements less their null values, and their covariance."""

    difference: np.ndarray
    covariance: np.ndarray


class Fit(Tabulated, ABC):
    """An estimate with its uncertainty. Print it for a table.

    `mle`, `posterior_mode` and the `fit` of every structural model return one. `wald_test`,
    `bootstrap` and `init=` take any of them. The argument `kind` selects the covariance:

    | kind | covariance |
    | --- | --- |
    | `"observed"` | H⁻¹, with H the negative Hessian. The default for `mle` and `posterior_mode` |
    | `"expected"` | the inverse of the expected (Fisher) information |
    | `"outer"` | B⁻¹, with B the sum of the outer products of the observations' scores (OPG) |
    | `"sandwich"` | H⁻¹ B H⁻¹, the robust covariance |

    Attributes:
        estimate: The value of each parameter and derived value.
        status: `"converged"`, `"boundary"`, `"corner"` (a non-differentiable optimum),
            `"heywood"` or `"not converged"`.
        message: The explanation of the status, if it is not `"converged"`.
        log_likelihood: The log likelihood at the estimate.
        observations: The number of observations, n.
        free_parameters: The number of elements that were estimated, k.
    """

    if TYPE_CHECKING:  # Read-only, so that a subclass may use an attribute or a property.

        @property
        def estimate(self) -> Values: ...
        @property
        def status(self) -> str: ...
        @property
        def message(self) -> str: ...
        @property
        def log_likelihood(self) -> float: ...
        @property
        def observations(self) -> float: ...
        @property
        def free_parameters(self) -> int: ...

    @property
    def aic(self) -> float:
        """Akaike's information criterion, 2 k − 2 ℓ."""
        self.require_likelihood("AIC")
        return 2 * self.free_parameters - 2 * self.log_likelihood

    @property
    def count_ambiguity(self) -> str:
        """Why n is ambiguous, so that `bic` raises; otherwise empty."""
        return ""

    @property
    def bic(self) -> float:
        """The Bayesian information criterion, k log n − 2 ℓ."""
        self.require_likelihood("BIC")
        if self.count_ambiguity:
            raise Error(self.count_ambiguity)
        return self.free_parameters * math.log(self.observations) - 2 * self.log_likelihood

    @abstractmethod
    def stderr(self, kind: str | None = None) -> Values:
        """The standard error of each element: zero if it is fixed, NaN if it is on a boundary."""

    @abstractmethod
    def covariance(self, kind: str | None = None) -> LabelledMatrix:
        """The covariance of the elements that were estimated."""

    @abstractmethod
    def interval(
        self, level: float = 0.95, method: str = "wald", kind: str | None = None
    ) -> Mapping[str, Interval]:
        """Confidence intervals: `low, high = fit.interval()[name]`."""

    @abstractmethod
    def summary(self, kind: str | None = None, *, level: float = 0.95) -> "pd.DataFrame":
        """A table of estimates, standard errors, Wald tests against zero and Wald intervals."""

    def save(self, path: FilePath) -> None:
        """Write the fit and its data to a file that `jb.load` opens. It holds no pickle or code.

        The write is atomic, so a failure leaves an existing file unchanged.
        """
        write_fit(path, self.build_record())

    # The remaining methods serve `save`, the hypothesis tests, `bootstrap` and `init=`.

    @abstractmethod
    def build_record(self) -> Manifest:
        """The contents of the fit's file."""

    @abstractmethod
    def get_labels(self, *names: str) -> list[str]:
        """A label for each element of some variables, in C order."""

    @abstractmethod
    def get_interior_estimate(self) -> Values:
        """Estimates that are valid initial values: none lies on or beyond a bound."""

    @abstractmethod
    def linearize_restrictions(
        self, null: Values, kind: str | None, clusters: Clusters
    ) -> Restrictions:
        """The terms of the Wald statistic for `null`, a dict of values by name or label."""

    @abstractmethod
    def refit_resamples(
        self, key_data: np.ndarray, clusters: Clusters, keep: str | Iterable[str] | None
    ) -> Refits:
        """Fit one bootstrap resample for each row of `key_data`."""

    @abstractmethod
    def require_likelihood(self, purpose: str) -> None:
        """Raise unless the estimate maximizes a likelihood."""

    def compare_likelihood(self, restricted: "Fit") -> tuple[float, int]:
        """The likelihood-ratio statistic against a nested fit, and its degrees of freedom."""
        raise Error("A likelihood-ratio test needs the model. Use jb.load(path, model).")

    def get_initial_values(self, target: LogDensity) -> dict[str, Any]:
        """Initial values for the parameters that the fit shares with `target`."""
        variables = target.program.variables
        values = {name: x for name, x in self.get_interior_estimate().items() if name in variables}
        if not values:
            raise InputError(f"init is a fit of none of the parameters {format_names(variables)}.")
        return values


def resolve_init(target: LogDensity, init: Any) -> Any:
    """The argument `init`, with a `Fit` replaced by its initial values for `target`."""
    return init.get_initial_values(target) if isinstance(init, Fit) else init


def build_wald_intervals(estimate: Values, stderr: Values, level: float) -> dict[str, Interval]:
    z = compute_critical_value(level)
    return {
        name: Interval(x - z * stderr[name], x + z * stderr[name]) for name, x in estimate.items()
    }
