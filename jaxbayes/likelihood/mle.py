"""Maximum likelihood, and the posterior mode."""

from collections.abc import Iterable, Mapping
from typing import Any, overload

import numpy as np

from jaxbayes.errors import as_names
from jaxbayes.likelihood.batch_fit import BatchFit, fit_batch
from jaxbayes.likelihood.elements import read_elements
from jaxbayes.likelihood.fit import ModelFit, fit_target
from jaxbayes.marginal import marginalize_parameters
from jaxbayes.marginal.detection import find_centered_effects
from jaxbayes.model import LogDensity, ModelLike, Values, build_log_density
from jaxbayes.model.batch import build_batch
from jaxbayes.optimize.objective import ObjectiveKind


@overload
def mle(
    model: ModelLike,
    data: Any = None,
    *,
    init: Any = None,
    fixed: Values | None = None,
    marginalize: str | Iterable[str] = (),
    coords: Mapping[str, Any] | None = None,
    batch: None = None,
) -> ModelFit: ...
@overload
def mle(
    model: ModelLike,
    data: Any = None,
    *,
    init: Any = None,
    fixed: Values | None = None,
    marginalize: str | Iterable[str] = (),
    coords: Mapping[str, Any] | None = None,
    batch: str | Iterable[str],
) -> BatchFit: ...
def mle(
    model: ModelLike,
    data: Any = None,
    *,
    init: Any = None,
    fixed: Values | None = None,
    marginalize: str | Iterable[str] = (),
    coords: Mapping[str, Any] | None = None,
    batch: str | Iterable[str] | None = None,
) -> ModelFit | BatchFit:
    """The maximum likelihood estimate. Priors give each parameter its shape and support, no more.

    Imputed values, and parameters whose priors depend on a free parameter, are random effects: they
    are integrated out over their priors, as by `marginalize_parameters`.

    Args:
        model: The model.
        data: Its data.
        init: Initial values for some or all of the parameters, or any `Fit`. They turn the
            search for other maxima off, so the result is the local maximum that they lead to.
        fixed: Values at which to fix parameters, as in `{"sigma": 1}`, or single elements, as in
            `{"beta[2]": 0}`.
        marginalize: Further parameters to integrate out, such as non-centered effects.
        coords: Labels for dims.
        batch: The entries of the data whose leading axis indexes independent data sets. Each is
            fitted separately, and a failure sets its `status` and raises no error.

    Raises:
        NoMaximumError: The likelihood has no finite maximum, as under separation.
        NotIdentifiedError: The likelihood is flat in some direction.

    Warns:
        ConvergenceWarning: The optimizer did not converge, or another maximum is almost as high.

    Example:
        ```python
        fit = jb.mle(counts, data)
        fit.estimate["rate"], fit.stderr()["rate"]  # mean(x), sqrt(mean(x) / n)
        ```
    """
    if names := as_names(marginalize):
        model = marginalize_parameters(model, names)  # type: ignore[arg-type]
    return _fit_model("likelihood", model, data, init, fixed or {}, coords, batch)


@overload
def posterior_mode(
    model: ModelLike,
    data: Any = None,
    *,
    init: Any = None,
    fixed: Values | None = None,
    coords: Mapping[str, Any] | None = None,
    batch: None = None,
) -> ModelFit: ...
@overload
def posterior_mode(
    model: ModelLike,
    data: Any = None,
    *,
    init: Any = None,
    fixed: Values | None = None,
    coords: Mapping[str, Any] | None = None,
    batch: str | Iterable[str],
) -> BatchFit: ...
def posterior_mode(
    model: ModelLike,
    data: Any = None,
    *,
    init: Any = None,
    fixed: Values | None = None,
    coords: Mapping[str, Any] | None = None,
    batch: str | Iterable[str] | None = None,
) -> ModelFit | BatchFit:
    """The maximum a posteriori (MAP) estimate, with no Jacobian. The arguments are those of `mle`.

    Its standard errors are from the curvature of the log posterior.
    """
    return _fit_model("posterior", model, data, init, fixed or {}, coords, batch)


def _fit_model(
    kind: ObjectiveKind,
    model: ModelLike,
    data: Any,
    init: Any,
    fixed: Values,
    coords: Mapping[str, Any] | None,
    batch: str | Iterable[str] | None,
) -> ModelFit | BatchFit:
    if batch is not None:
        return fit_batch(build_batch(model, data, coords, batch), kind, init, fixed)
    target = build_log_density(model, data, coords)
    if kind == "likelihood":
        target = _marginalize_centered_effects(target, fixed)
    return fit_target(target, kind, init, read_elements(target, fixed, "fixed"))


def _marginalize_centered_effects(target: LogDensity, fixed: Values) -> LogDensity:
    joint = target.joint
    values = read_elements(joint, fixed, "fixed")
    names = find_centered_effects(joint, [k for k, x in values.items() if not np.isnan(x).any()])
    names = [name for name in names if name in target.program.variables and name not in values]
    return marginalize_parameters(target, names) if names else target
