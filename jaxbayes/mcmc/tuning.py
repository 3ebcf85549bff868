"""From a method to a tuned sampler: the search for modes, warm-up, and the turn to tempering."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxbayes.kernels.base import Kernel
from jaxbayes.kernels.tempering import ParallelTempering
from jaxbayes.mcmc import mode_checks
from jaxbayes.mcmc.density import ChainDensity
from jaxbayes.mcmc.driver import get_recorder, run_chains
from jaxbayes.mcmc.loops import get_transition_loop
from jaxbayes.mcmc.method import TemperedMethod, TemperingOptions, WarmupRequest
from jaxbayes.mcmc.monitor import Monitor
from jaxbayes.mcmc.options import RunSettings
from jaxbayes.mcmc.records import ChainKeys, Records
from jaxbayes.mcmc.warmup import WarmupPlan, run_warmup
from jaxbayes.model import LogDensity
from jaxbayes.optimize.concavity import is_unimodal
from jaxbayes.optimize.modes import ModeSearch
from jaxbayes.optimize.noncentered import find_sampling_modes
from jaxbayes.random import generate_key_data
from jaxbayes.results.reference import Arrays

PILOT_DRAW_COUNT, MIN_PILOT_LENGTH = 1000, 50
"""The pooled draws of a pilot run, of which a mode with 1% of the mass gets about ten."""
MAX_GRADIENT_RATIO = 25
"""Unrequested tempering may take this many times the estimated gradients of the untempered run.
With the warm-up and the pilot before it, and the error of the estimate, that stays below 30."""
MAX_TEMPERED_DISCRETE_COUNT = 32
"""Tempering evaluates the density once for each discrete element, so more do not start it."""
SEARCH_STREAM, TEMPERING_STREAM = 2, 3
"""Separate these random streams from those of the initial positions and the chains."""

type DeferredSearch = Callable[[Arrays], ModeSearch]
"""A search that is conditional on discrete values, and so needs draws of every parameter."""


class Sampler(NamedTuple):
    """Chains that have been warmed up, and their kernel.

    Attributes:
        description: The text of `draws.attrs["method"]`.
        transitions_per_draw: The thinning that is applied before the user's own.
        warmup_count: The transitions of the last warm-up.
        gradient_count: The gradients evaluated so far.
    """

    kernel: Kernel
    density: ChainDensity
    chains: Any
    keys: ChainKeys
    description: str
    transitions_per_draw: int
    warmup_count: int
    gradient_count: int

    def add_gradients(self, count: int) -> "Sampler":
        return self._replace(gradient_count=self.gradient_count + count)

    def add_thinning(self, factor: int) -> "Sampler":
        return self._replace(
            transitions_per_draw=self.transitions_per_draw * factor,
            description=self.description + f", {factor} sweeps a draw" * (factor > 1),
        )

    def run(
        self, count: int, thin: int, names: tuple[str, ...], monitor: Monitor | None = None
    ) -> tuple["Sampler", Records]:
        """Record `count` draws of `names`, and return the advanced sampler."""
        thin *= self.transitions_per_draw
        chains, records = run_chains(
            self.kernel,
            self.density,
            self.chains,
            self.keys,
            count,
            thin=thin,
            names=names,
            monitor=monitor,
        )
        gradient_count = self.gradient_count + records.gradient_count
        keys = self.keys.advance(count * thin)
        return self._replace(chains=chains, keys=keys, gradient_count=gradient_count), records


def tune_sampler(
    target: LogDensity, settings: RunSettings, init: Any, monitor: Monitor
) -> tuple[Sampler, ModeSearch | DeferredSearch | None]:
    """Warm up the method. Turn to tempering if it asks for that, or cannot mix between modes."""
    method, seed, chain_count = settings.method, settings.seed, settings.chain_count
    rng, search_rng = (
        np.random.default_rng(generate_key_data(seed, x)) for x in (0, SEARCH_STREAM)
    )
    is_discrete, searches = bool(target.program.discrete), init is None and target.dimension > 0
    get_search = functools.cache(
        lambda: find_sampling_modes(target, search_rng) if searches and not is_discrete else None
    )
    request = WarmupRequest(target, chain_count, init, settings.budget, rng, get_search)
    keys = ChainKeys(generate_key_data(seed, 1, shape=(chain_count,)))
    sampler = _warm_up(method.plan_warmup(request), settings.names, keys, monitor)
    sampler = sampler.add_gradients(search.gradient_count if (search := get_search()) else 0)
    is_suspect = settings.may_temper and init is None
    is_suspect = is_suspect and (mode_checks.needs_check(search) or _has_few_discrete(target))
    if not (is_suspect or isinstance(method, TemperedMethod)):
        discrete = target.program.discrete
        if searches and discrete and not is_unimodal(target, "unconstrained", discrete):
            find_modes = mode_checks.find_conditional_modes
            return sampler, functools.partial(find_modes, target, rng=search_rng)
        return sampler, search

    warmup_gradient_count = sampler.gradient_count
    sampler, values = run_pilot(target, sampler, settings.names)
    gradients_per_draw = (sampler.gradient_count - warmup_gradient_count) / _get_pilot_length(
        chain_count
    )
    if searches and is_discrete:  # This search is conditional, so it gives no weights to report.
        conditional = mode_checks.find_conditional_modes(target, values, search_rng)
        request = request._replace(get_search=lambda: conditional)
        sampler = sampler.add_gradients(conditional.gradient_count)
        search = conditional if conditional.failure else None
    options = TemperingOptions(transition_count=settings.draw_count * settings.thin)
    if isinstance(method, TemperedMethod):
        options = options._replace(replica_count=method.replicas, kernel=method.kernel)
    elif (
        thinning := mode_checks.select_discrete_thinning(target, values)
    ) and mode_checks.mixes_between_modes(target, request.get_search(), values):
        return sampler.add_thinning(thinning), search
    elif not is_discrete:  # Exact Gibbs updates evaluate no gradients to compare with.
        untempered_count = warmup_gradient_count + gradients_per_draw * options.transition_count
        untempered_count -= search.gradient_count if search else 0
        options = options._replace(max_gradient_count=MAX_GRADIENT_RATIO * untempered_count)

    from jaxbayes.mcmc.tempering.warmup import plan_tempering

    plan = plan_tempering(request, options, mode_checks.unconstrain_draws(target, values))
    keys = ChainKeys(generate_key_data(seed, TEMPERING_STREAM, shape=(chain_count,)))
    tempered = _warm_up(plan, settings.names, keys, monitor)
    return tempered.add_gradients(sampler.gradient_count), search


def find_mode_problems(
    target: LogDensity,
    sampler: Sampler,
    search: ModeSearch | DeferredSearch | None,
    variables: Arrays,
) -> tuple[list[str], Sampler]:
    """Compare a finished run with the search. If `keep=` omits a parameter, a pilot stands in."""
    if search is None or not (callable(search) or mode_checks.needs_check(search)):
        return [], sampler
    if not variables.keys() >= target.program.variables.keys():
        sampler, variables = run_pilot(target, sampler, ())
    values = {name: variables[name] for name in target.program.variables}
    if callable(search):
        search = search(values)
        sampler = sampler.add_gradients(search.gradient_count)
    is_tempered = isinstance(sampler.kernel, ParallelTempering)
    return list(mode_checks.check_modes(target, search, values, is_tempered)), sampler


def run_pilot(
    target: LogDensity, sampler: Sampler, names: tuple[str, ...]
) -> tuple[Sampler, dict[str, np.ndarray]]:
    """Return a few draws of every parameter, which no checkpoint holds.

    The recorder of `names` serves if they include all parameters, which saves a compilation.
    """
    parameters = tuple(target.program.variables)
    names = names if {*names} >= {*parameters} else parameters
    sampler, records = sampler.run(_get_pilot_length(len(sampler.keys.key_data)), 1, names)
    return sampler, {name: records.draws[name] for name in parameters}


def _get_pilot_length(chain_count: int) -> int:
    return max(PILOT_DRAW_COUNT // chain_count, MIN_PILOT_LENGTH)


def _has_few_discrete(target: LogDensity) -> bool:
    """Return whether the model has discrete parameters, and tempering can afford to move them."""
    if not target.program.discrete:
        return False
    from jaxbayes.mcmc.tempering import density

    is_small = density.count_discrete(target.program) <= MAX_TEMPERED_DISCRETE_COUNT
    return is_small and not density.find_unsupported_parameters(target)


def _warm_up(
    plan: WarmupPlan, names: tuple[str, ...], keys: ChainKeys, monitor: Monitor
) -> Sampler:
    # The loops compile in the background, during the search, initialization and the next trace.
    loops = [get_transition_loop(plan.density, signature) for signature in plan.signatures]
    state = plan.initialize()
    get_recorder(plan.density, loops[-1], names)
    state, keys, gradient_count = run_warmup(plan.schedule, state, keys, monitor)
    kernel, description, thinning = plan.finalize(state)
    gradient_count += int(state.probe_count)
    return Sampler(
        kernel,
        state.density,
        state.chains,
        keys,
        description,
        thinning,
        keys.offset,
        gradient_count,
    )
