"""Prior sensitivity by power-scaling."""

import logging
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from jax import Array

from jaxbayes.errors import Error, validate_names
from jaxbayes.model import DensityArguments, LogDensity, Values
from jaxbayes.results.arviz_export import build_tree
from jaxbayes.results.context import Context
from jaxbayes.results.pointwise import map_over_draws
from jaxbayes.results.reference import Arrays

if TYPE_CHECKING:
    import pandas as pd

JITTER = 1e-5
"""ArviZ cannot Pareto-smooth tied weights, which a uniform prior gives. This breaks the ties."""


def compute_log_terms(target: LogDensity, parameters: Arrays) -> dict[str, np.ndarray]:
    """The total log density of each entry of the prior and the likelihood, at each draw."""
    program = target.program
    if target.bare_density:
        raise Error("A Density has no prior apart from its likelihood. Write it as a jb.Model.")

    def evaluate(values: Values, arguments: DensityArguments) -> dict[str, Array]:
        trace = program.trace_constrained(values, arguments)
        terms = trace.compute_terms([name for name in trace.distributions if name in trace.values])
        return {name: x.sum() for name, x in terms.items()}

    return map_over_draws(
        program.get_batched("terms", evaluate), dict(parameters), target.arguments
    )


def compute_prior_sensitivity(
    target: LogDensity,
    parameters: Arrays,
    variables: Arrays,
    priors: str | Collection[str] | None,
    options: Mapping[str, Any],
) -> "pd.DataFrame":
    """The table of `Draws.prior_sensitivity`, with a row for each element of `variables`."""
    from arviz_stats import psense_summary

    model = target.model
    if priors is None:
        priors = [name for name in model.prior if model.parents(name).isdisjoint(model.prior)]
    priors = validate_names("priors", priors, model.prior)
    terms = compute_log_terms(target, parameters)
    jitter = JITTER * np.random.default_rng(0).random(next(iter(terms.values())).shape)
    groups = {
        "posterior": {name: x.astype(float) for name, x in variables.items() if x.size},
        "log_prior": {"scaled prior": sum((terms[name] for name in priors), jitter)},
        "log_likelihood": {"likelihood": sum((terms[name] for name in model.likelihood), jitter)},
    }
    with _suppress_arviz_notices():
        return psense_summary(build_tree(groups, Context.from_target(target), {}), **options)


@contextmanager
def _suppress_arviz_notices() -> Iterator[None]:
    """ArviZ logs a notice that repeats its table, and calls a deprecated xarray attribute."""
    logger, reject_all = logging.getLogger("arviz_stats.psense"), logging.Filter("no such logger")
    logger.addFilter(reject_all)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "DataTree.ds is deprecated")
            yield
    finally:
        logger.removeFilter(reject_all)
