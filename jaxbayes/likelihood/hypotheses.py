"""The three classical tests of a restriction on the parameters.

A null hypothesis is a dict, as for `fixed=`: `{"rate": 3}`, or `{"beta[1]": 0, "beta[2]": 0}`.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from jaxbayes.arrays import get_epsilon
from jaxbayes.errors import Error, InputError
from jaxbayes.likelihood.elements import read_elements
from jaxbayes.likelihood.evaluation import compute_free_information, compute_free_score
from jaxbayes.likelihood.fit import ModelFit, fit_target
from jaxbayes.model import Values
from jaxbayes.optimize import get_free_labels
from jaxbayes.optimize.driver import unconstrain_values
from jaxbayes.optimize.newton import compute_inverse_root
from jaxbayes.results.fit import Clusters, Fit


@dataclass(frozen=True, repr=False)
class ChiSquaredTest:
    """A statistic that is asymptotically χ² on `df` degrees of freedom under the null."""

    name: str
    statistic: float
    df: int

    @property
    def p_value(self) -> float:
        """The probability of a larger statistic."""
        from scipy.special import chdtrc

        return float(chdtrc(self.df, self.statistic))

    def __repr__(self) -> str:
        return f"{self.name} test: χ²({self.df}) = {self.statistic:.5g}, p = {self.p_value:.3g}"


def wald_test(
    fit: Fit, null: Values, kind: str | None = None, clusters: Clusters = None
) -> ChiSquaredTest:
    """The distance from the estimate to the null, (θ̂ − θ₀)ᵀ V⁻¹ (θ̂ − θ₀), for any `Fit`.

    The null may name derived values, so any smooth restriction can be tested. `kind` and `clusters`
    select the covariance V, as in `fit.stderr`, and with the same default.
    """
    _require_convergence(fit)
    _validate_null(null)
    difference, covariance = fit.linearize_restrictions(null, kind, clusters)
    if np.isnan(covariance).any():
        raise Error(f"There is no Wald test of that null: it has no standard error. {fit.message}")
    statistic = _compute_quadratic_form(
        difference,
        covariance,
        "The restrictions have a singular covariance: some are fixed, or follow from the others.",
    )
    return ChiSquaredTest("Wald", statistic, len(difference))


def score_test(fit: Fit, null: Values, kind: str = "expected") -> ChiSquaredTest:
    """Rao's test: the gradient of the log likelihood at the restricted estimate, sᵀ I⁻¹ s.

    `kind` selects the information I, as in `fisher_information`.
    """
    fit = _require_model_fit(fit)
    restricted = _fit_restricted(fit, null)
    if restricted.status == "boundary":
        raise Error(f"There is no score test. Under the null: {restricted.message}")
    values = {name: restricted.estimate[name] for name in fit.target.model.prior}
    is_free = np.isin(get_free_labels(fit.target), fit.free_labels)
    statistic = _compute_quadratic_form(
        compute_free_score(fit.target, values)[is_free],
        compute_free_information(fit.target, values, kind)[is_free][:, is_free],
        f"The {kind} information is not positive definite under the null. Try another kind, or "
        f"jb.likelihood_ratio_test.",
    )
    return ChiSquaredTest("Score", statistic, fit.free_parameters - restricted.free_parameters)


def likelihood_ratio_test(fit: Fit, null: Values | Fit) -> ChiSquaredTest:
    """Twice the decrease of the maximized log likelihood under the null.

    The null may also be the `Fit` of a smaller model, nested in this one, to the same observations.
    """
    restricted = null if isinstance(null, Fit) else _fit_restricted(_require_model_fit(fit), null)
    for candidate in (fit, restricted):
        _require_convergence(candidate)
        candidate.require_likelihood("A test")
    statistic, df = fit.compare_likelihood(restricted)
    if df < 1:
        raise InputError(
            f"The null must have fewer free parameters than the fit, but has "
            f"{restricted.free_parameters} against {fit.free_parameters}. Give the larger "
            f"model first."
        )
    if statistic < -1e-3:
        raise Error(
            "The null fits better than the larger model, so it is not nested in it, or the larger "
            "fit is at a local maximum. Start that one from the null's estimate with init=."
        )
    return ChiSquaredTest("Likelihood-ratio", max(statistic, 0.0), df)


def _require_convergence(fit: Fit) -> None:
    if not isinstance(fit, Fit):
        raise InputError(f"A test takes a jb.Fit, as from jb.mle, not {type(fit).__name__}.")
    if fit.status == "not converged":
        raise Error(f"There is nothing to test. {fit.message}")


def _require_model_fit(fit: Fit) -> ModelFit:
    _require_convergence(fit)
    fit.require_likelihood("A test")
    if not isinstance(fit, ModelFit):
        raise InputError(
            f"This test refits the model under the null, so it needs a fit from jb.mle with its "
            f"model, not a {type(fit).__name__}. Use jb.wald_test, or pass the fit of the "
            f"restricted model to jb.likelihood_ratio_test."
        )
    return fit


def _validate_null(null: Values) -> None:
    if not isinstance(null, Mapping):
        raise InputError(f"null must be a dict of values by name, not {null!r}.")
    if not null:
        raise InputError("The null is empty. Give values by name, such as {'beta[1]': 0}.")


def _fit_restricted(fit: ModelFit, null: Values) -> ModelFit:
    """The fit with the null's values fixed, in addition to those that already were."""
    _validate_null(null)
    fixed, restricted = {**fit.objective.fixed, **fit.held}, read_elements(fit.target, null, "null")
    for name, x in restricted.items():
        if name not in fit.target.model.prior:
            raise InputError(f"{name!r} is derived, so it cannot be fixed. Use jb.wald_test.")
        previous = fixed.get(name, np.nan)
        if (~np.isnan(x + previous)).any():
            raise InputError(f"The null restricts {name!r} where the fit has already fixed it.")
        fixed[name] = np.where(np.isnan(x), previous, x)
    # This raises for a null on a bound of its support, where the statistic is not χ².
    unconstrain_values(fit.objective, restricted)
    return fit_target(fit.target, "likelihood", fit, fixed)


def _compute_quadratic_form(vector: np.ndarray, matrix: np.ndarray, singular_message: str) -> float:
    root, is_definite = compute_inverse_root(np.nan_to_num(matrix), floor=1000 * get_epsilon())
    if not is_definite:
        raise Error(singular_message)
    return float(np.sum((vector @ root) ** 2))
