"""From priors and sufficient statistics to aligned, named and diagnosed draws."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxbayes.errors import InputError, as_names, validate_integer
from jaxbayes.mcmc.options import SamplingOptions, resolve_options
from jaxbayes.mcmc.sample import run_sampler
from jaxbayes.model import build_log_density
from jaxbayes.results.convergence import diagnose_draws, get_superchain_size, is_diagnosable
from jaxbayes.results.diagnostics import compute_bulk_and_folded_scores, compute_ess
from jaxbayes.results.draws import Draws
from jaxbayes.results.fit import Fit
from jaxbayes.structural.bayes.draws import DrawSource, StructuralDraws, build_row_context
from jaxbayes.structural.bayes.moment_model import MomentModel
from jaxbayes.structural.bayes.parameters import Parameters
from jaxbayes.structural.bayes.probit_model import ProbitModel
from jaxbayes.structural.estimation.optimization import is_admissible
from jaxbayes.structural.ram.moments import compute_implied
from jaxbayes.structural.ram.names import NameResolver


def sample_posterior(
    parameters: Parameters,
    *,
    seed: int,
    chains: int | None = None,
    init: Any = None,
    keep: str | Sequence[str] | None = None,
    coords: Mapping[str, Any] | None = None,
    **options: Any,
) -> StructuralDraws:
    if not parameters.priors:
        raise InputError("The model has no free parameters to sample.")
    chains = chains if chains is not None else len(init) if isinstance(init, Sequence) else 4
    chains, seed = validate_integer("chains", chains), validate_integer("seed", seed, minimum=0)
    kept, context = _resolve_keep(parameters, keep), build_row_context(parameters, coords)
    reduced = (ProbitModel if parameters.table.ordinal_indices else MomentModel)(parameters)
    target = build_log_density(reduced.build(), reduced.data)
    options |= {"seed": seed, "chains": chains}
    auxiliaries = {name: np.zeros(shape) for name, shape in reduced.get_auxiliary_shapes().items()}
    if auxiliaries:
        options["keep"] = list(reduced.members)
    resolve_options(target, SamplingOptions(**options))  # Raise before any chain is initialized.
    starts = [
        reduced.stack_values(start) | auxiliaries
        for start in _build_initial_values(parameters, init, chains, seed)
    ]

    def diagnose_aligned_draws(run: Draws, *_: object) -> StructuralDraws:
        """Chains may differ in a factor's sign, so they are diagnosed once they are aligned."""
        raw, named, modes = parameters.align_draws(reduced.get_raw(run))
        aligned = Draws.from_target(run.target, named, run.stats, run.attrs)
        attrs = diagnose_draws(aligned, _describe_low_ess(named, options.get("target_ess"))).attrs
        variables, origin = {name: named[name] for name in kept}, DrawSource(parameters, raw, modes)
        return StructuralDraws(variables, run.stats, attrs, run.group, context, _source=origin)

    return run_sampler(target, SamplingOptions(init=starts, **options), diagnose_aligned_draws)


def _resolve_keep(parameters: Parameters, keep: str | Sequence[str] | None) -> list[str]:
    if keep is None:
        return parameters.reported_names
    if not len(keep):
        raise InputError("There is nothing to keep. Name at least one parameter in keep=.")
    names = NameResolver(parameters.table)
    return [names.resolve_name(name, parameters.reported_names) for name in as_names(keep)]


def _describe_low_ess(named: Mapping[str, np.ndarray], target_ess: float | None) -> list[str]:
    if target_ess is None:
        return []
    sizes = [
        (compute_ess(compute_bulk_and_folded_scores(x)[0]), name)
        for name, x in named.items()
        if is_diagnosable(x)
    ]
    minimum, name = min(sizes, default=(target_ess, ""))
    message = (
        f"The ESS of {name} is {minimum:.0f}, below target_ess={target_ess:g}. Raise max_draws=."
    )
    # The sampler judged the priors' own parameters, whose ESS differs a little by chance.
    return [message] if minimum < 0.8 * target_ess else []


def _build_initial_values(
    parameters: Parameters, init: Any, chains: int, seed: int
) -> list[dict[str, Any]]:
    """Jittered starting values, overridden by `init`."""
    if isinstance(init, Fit):
        init = None  # The default is near the estimate, and unlike it is never a Heywood case.
    given = init if isinstance(init, Sequence) else [init or {}] * chains
    if len(given) != chains or not all(isinstance(each, Mapping) for each in given):
        raise InputError(
            f"init must be a dict of values by name, or {chains} of them: one a chain."
        )
    rng, names, starts = np.random.default_rng(seed), NameResolver(parameters.table), []
    for chain, each in enumerate(given):
        overrides = {
            names.resolve_name(name, parameters.priors): value for name, value in each.items()
        }
        # Among many chains, neighbors share a start, as nested R-hat requires.
        if chain % get_superchain_size(chains) == 0:
            start = _sample_admissible_start(parameters, rng)
        starts.append(start | overrides)
    return starts


def _sample_admissible_start(
    parameters: Parameters, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """A jittered point, shrunk towards the starting values until the data have a density."""
    for jitter in 0.5 ** np.arange(8):
        start = parameters.sample_initial_values(rng, jitter)
        raw = np.concatenate([np.ravel(value) for value in start.values()])
        values = parameters.assemble(raw, parameters.constants)
        if _has_density(parameters, values):
            break
    return start


def _has_density(parameters: Parameters, values: np.ndarray) -> bool:
    table = parameters.table
    if not table.ordinal_indices:
        return is_admissible(table, parameters.samples, values)
    return bool(np.isfinite(values).all()) and all(
        np.linalg.eigvalsh(compute_implied(table, values, group).disturbances)[0] > -1e-12
        and all((np.diff(values[rows]) > 0).all() for rows in items.thresholds)
        for group, items in enumerate(table.ordinal_indices)
    )
