"""`Regression`: a formula and a family."""

from collections.abc import Mapping
from typing import Any

from jaxbayes.errors import InputError, validate_choice, validate_integer, warn
from jaxbayes.mcmc.sample import sample
from jaxbayes.model import Model
from jaxbayes.regression.design import Design
from jaxbayes.regression.estimation import Options
from jaxbayes.regression.families import FAMILIES
from jaxbayes.regression.fit import RegressionFit
from jaxbayes.regression.posterior import build_posterior_model
from jaxbayes.regression.specification import Specification
from jaxbayes.results.draws import Draws
from jaxbayes.results.manifest import Manifest
from jaxbayes.results.reference import ModelMismatchError


class Regression:
    """A generalized linear model or a mixed model, in lme4's formula syntax.

    Rows with a missing value in any column that the regression reads are dropped, and counted.

    Args:
        formula: Such as `"y ~ x * dose + offset(log(t)) + (1 + x | subject) + (1 | site/plot)"`.
        family: `"normal"`, `"student_t"`, `"bernoulli"`, `"binomial"`, `"poisson"`,
            `"negative_binomial"`, `"gamma"`, `"beta"` or `"ordinal"`.
        link: By default identity for real responses, log for positive ones and otherwise logit.
        trials: For the binomial family, a column or a number.
        weights: A column of frequencies: each row counts as that many observations.
        zero_inflation: A formula without a response, for the log odds of an extra zero.

    Raises:
        InputError: The formula or an option is not valid. The message points at the fault.

    Example:
        ```python
        regression = jb.Regression("ticks ~ height + (1 | brood)", family="poisson")
        fit = regression.fit(frame)
        fit.estimate["height"], fit.estimate["sd(Intercept | brood)"]
        ```
    """

    def __init__(
        self,
        formula: str,
        family: str = "normal",
        *,
        link: str | None = None,
        trials: str | int | None = None,
        weights: str | None = None,
        zero_inflation: str | None = None,
    ) -> None:
        default_link = FAMILIES[validate_choice("family", family, FAMILIES)].links[0]
        link = default_link if link is None else link
        self._specification = Specification(formula, family, link, trials, weights, zero_inflation)

    def fit(
        self, data: Any, *, reml: bool | None = None, node_count: int | None = None
    ) -> RegressionFit:
        """Maximize the likelihood, with any random effects integrated out.

        Args:
            data: A pandas, polars or Arrow frame, or a dict of columns.
            reml: Whether to maximize the restricted likelihood. It needs the normal family with the
                identity link, and is then the default if there are random effects.
            node_count: The nodes of adaptive Gauss-Hermite quadrature for each effect of a level,
                which is lme4's `nAGQ`. The default is 1, the Laplace approximation.

        Raises:
            NoMaximumError: The estimate does not exist, as under separation.
            NotIdentifiedError: The data do not identify some parameters.

        Warns:
            ConvergenceWarning: The search did not converge, or aliased columns were dropped.
        """
        specification, is_linear = self._specification, self._specification.is_linear
        if reml not in (None, True, False):
            raise InputError(f"reml must be True, False or None, not {reml!r}.")
        if reml and not is_linear:
            raise InputError("reml=True needs the normal family with the identity link.")
        node_count = 1 if node_count is None else validate_integer("node_count", node_count)
        design = Design.from_data(specification, data)
        reml = is_linear and bool(design.groups) if reml is None else bool(reml)
        return RegressionFit.from_design(design, Options(reml, 1 if is_linear else node_count))

    def sample(
        self, data: Any, *, seed: int, priors: Mapping[str, Any] | None = None, **options: Any
    ) -> Draws:
        """Draw from the posterior. `attrs["dropped_row_count"]` counts the incomplete rows.

        Args:
            data: As for `fit`.
            seed: Fixes the draws.
            priors: Distributions that replace the defaults, by the name of a parameter or a term.
            **options: Passed to `jb.sample`, such as `chains`, `draws`, `init` and `keep`.
        """
        design = Design.from_data(self._specification, data)
        draws = sample(build_posterior_model(design, priors), data, seed=seed, **options)
        draws.attrs["dropped_row_count"] = int(design.is_incomplete.sum())
        return draws

    def model(self, data: Any, *, priors: Mapping[str, Any] | None = None) -> Model:
        """The `Model` behind `sample`, with priors, levels and knots from these data.

        It takes the same frame, as in `jb.laplace(regression.model(frame), frame)`.
        """
        return build_posterior_model(Design.from_data(self._specification, data), priors)

    def __repr__(self) -> str:
        arguments = self._specification.get_arguments()
        del arguments["formula"], arguments["dot_columns"]
        options = "".join(f", {name}={x!r}" for name, x in arguments.items() if x is not None)
        return f"Regression({self._specification.formula!r}{options})"


def restore_fit(record: Manifest, model: object) -> RegressionFit:
    """The fit in a file, which holds its own formula. `model` is only compared with it."""
    fit = RegressionFit.from_record(record)
    stored = Regression(**{k: x for k, x in record["specification"].items() if k != "dot_columns"})
    if model is not None and repr(model) != repr(stored):
        raise ModelMismatchError(f"the file holds a jb.{stored!r}")
    if fit.status == "not converged":
        warn(fit.message)
    return fit
