"""Replicates of a front end's fit, one call at a time."""

from collections.abc import Callable, Iterable

import numpy as np

from jaxbayes.errors import Error, NoMaximumError, NotIdentifiedError
from jaxbayes.model import Values
from jaxbayes.results.fit import Fit, Refits

FAILURE_STATUSES: dict[type, str] = {
    NoMaximumError: "no maximum",
    NotIdentifiedError: "not identified",
}


def collect_refits[T](refit: Callable[[T], Fit], resamples: Iterable[T], like: Values) -> Refits:
    """The estimates and standard errors of the entries of `like`, or NaN where there are none."""
    missing = {name: np.full(np.shape(x), np.nan) for name, x in like.items()}
    rows, statuses = [], []
    for resample in resamples:
        row: tuple[Values, Values] = missing, missing
        try:
            fit = refit(resample)
            status = fit.status
            if status != "not converged":
                row = fit.estimate, fit.stderr()
        except (Error, np.linalg.LinAlgError) as error:
            status = FAILURE_STATUSES.get(type(error), "not converged")
        rows.append([{name: part[name] for name in like} for part in row])
        statuses.append(status)
    estimate, stderr = (
        {name: np.array([row[k][name] for row in rows], float) for name in like} for k in (0, 1)
    )
    return Refits(estimate, stderr, np.array(statuses))
