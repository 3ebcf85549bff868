"""Sampling of a marginal density, followed by conditional draws of its effects."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jaxbayes.errors import InputError, validate_names
from jaxbayes.likelihood.integration_check import describe_integration_error
from jaxbayes.mcmc.options import SamplingOptions
from jaxbayes.model import LogDensity
from jaxbayes.results.convergence import diagnose_draws
from jaxbayes.results.draws import Draws
from jaxbayes.results.effects import restore_effects


def sample_marginal(
    target: LogDensity, options: SamplingOptions, run_sampler: Callable[..., Draws]
) -> Draws:
    """Draws of the joint model. Only the parameters that remain take part in the chains."""
    recorded = target.joint.program.recorded
    names = recorded if options.keep is None else options.keep
    if not (names := validate_names("keep", names, recorded, "recorded variable")):
        raise InputError("There is nothing to keep. Name at least one variable in keep=.")

    def diagnose(draws: Draws, problems: list[str], *more: Any) -> Draws:
        return diagnose_draws(
            draws,
            [
                *problems,
                *filter(None, [describe_integration_error(draws.target, draws.parameters())]),
            ],
            *more,
        )

    draws = run_sampler(target, replace(options, keep=None), diagnose)
    return restore_effects(draws, options.seed, names)
