"""The options of `sample`: their validation and their defaults."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from jaxbayes._jaxpr.compilation import is_cpu_backend
from jaxbayes.errors import InputError, validate_integer, validate_names, validate_positive
from jaxbayes.kernels.base import Kernel
from jaxbayes.mcmc import memory
from jaxbayes.mcmc.device import DeviceLike, select_device, validate_device
from jaxbayes.mcmc.hamiltonian.methods import Automatic
from jaxbayes.mcmc.method import Method, is_per_chain_init
from jaxbayes.model import LogDensity
from jaxbayes.results.convergence import MANY_CHAINS

DEFAULT_DRAW_COUNT, MANY_CHAIN_DRAW_COUNT = 1000, 200
"""Many chains give a large effective sample size from few draws each."""
MAX_DRAW_RATIO = 100
"""The default `max_draws`, as a multiple of `draws`."""
MAX_TRANSITION_COUNT = 2**31
"""A transition's index, from which its key is derived, has 32 bits."""


@dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    """The arguments of `sample`, which documents them."""

    seed: int
    method: Method | Kernel | None = None
    chains: int | None = None
    draws: int | None = None
    warmup: int | None = None
    init: Any = None
    thin: int = 1
    keep: str | Sequence[str] | None = None
    target_ess: float | None = None
    max_draws: int | None = None
    checkpoint: str | os.PathLike[str] | None = None
    progress: bool | None = None
    device: DeviceLike = None


class RunSettings(NamedTuple):
    """Validated options, with the defaults for one model and device."""

    seed: int
    method: Method
    chain_count: int
    draw_count: int
    max_draw_count: int
    budget: int | None
    thin: int
    names: tuple[str, ...]
    may_temper: bool


def resolve_device(target: LogDensity, options: SamplingOptions) -> DeviceLike:
    """Return the setting of `jax.default_device` for a run, on which the other defaults depend."""
    with jax.default_device(validate_device(options.device)):
        if is_cpu_backend():
            return jax.config.jax_default_device
        return select_device(target, resolve_options(target, options).chain_count)


def resolve_options(target: LogDensity, options: SamplingOptions) -> RunSettings:
    """Validate `options`, and fill in their defaults."""
    seed = validate_integer("seed", options.seed, minimum=0)
    thin = validate_integer("thin", options.thin)
    chain_count = _validate_count("chains", options.chains)
    draw_count = _validate_count("draws", options.draws)
    budget = _validate_count("warmup", options.warmup, minimum=0)
    names, method = _select_names(target, options.keep), _validate_method(options.method)
    if chain_count is None and is_per_chain_init(options.init) and not target.bare_density:
        chain_count = len(options.init)
    needs_many_chains = method is not None and method.needs_many_chains
    vectorizes = not is_cpu_backend() and (method is None or method.vectorizes_well)
    if chain_count is None and (needs_many_chains or vectorizes):
        chain_count = memory.select_chain_count(target, names, draw_count or MANY_CHAIN_DRAW_COUNT)
        draw_count = draw_count or (MANY_CHAIN_DRAW_COUNT if chain_count >= MANY_CHAINS else None)
    chain_count, draw_count = chain_count or memory.FEW_CHAINS, draw_count or DEFAULT_DRAW_COUNT
    memory.validate_host_memory(target, names, chain_count, draw_count)
    max_draw_count = _select_max_draw_count(target, names, chain_count, draw_count, options)
    if max_draw_count * thin + (budget or 0) > MAX_TRANSITION_COUNT:
        raise InputError(
            f"A chain can make at most {MAX_TRANSITION_COUNT:,} transitions. Lower thin=."
        )
    may_temper = method is None or method.turns_to_tempering
    method = method or select_default_method(target, chain_count)
    return RunSettings(
        seed, method, chain_count, draw_count, max_draw_count, budget, thin, names, may_temper
    )


def _validate_count(name: str, value: Any, minimum: int = 1) -> int | None:
    return None if value is None else validate_integer(name, value, minimum)


def _validate_method(method: Any) -> Method | None:
    if isinstance(method, Kernel):
        from jaxbayes.mcmc.single_kernel import UserKernelMethod

        return UserKernelMethod(method)
    if not isinstance(method, Method | None):
        raise InputError(f"method must be a method such as jb.NUTS(), or a kernel, not {method!r}.")
    return method


def select_default_method(target: LogDensity, chain_count: int) -> Method:
    """The imports are deferred, since the default for a few chains needs neither module."""
    if target.program.discrete:
        from jaxbayes.mcmc.gibbs.method import Gibbs

        return Gibbs()
    if chain_count >= MANY_CHAINS:
        from jaxbayes.mcmc.hamiltonian.lockstep import LockStep

        return LockStep()
    return Automatic()


def _select_names(target: LogDensity, keep: str | Sequence[str] | None) -> tuple[str, ...]:
    recorded = target.program.recorded
    if not target.program.variables:
        raise InputError("The model has no parameters to sample. Give it a prior.")
    requested = recorded if keep is None else keep
    kept = set(validate_names("keep", requested, recorded, "recorded variable"))
    names = tuple(name for name in recorded if name in kept)
    for name in (name for name in names if recorded[name].dtype.kind == "c"):
        raise InputError(f"{name!r} is complex. Record its parts, or start its name with '_'.")
    if not any(recorded[name].size for name in names):
        raise InputError("There is nothing to keep. Name at least one variable in keep=.")
    return names


def _select_max_draw_count(
    target: LogDensity,
    names: tuple[str, ...],
    chain_count: int,
    draw_count: int,
    options: SamplingOptions,
) -> int:
    maximum = _validate_count("max_draws", options.max_draws)
    if options.target_ess is None:
        if maximum is not None:
            raise InputError("max_draws is the cap under target_ess. Give that too, or use draws=.")
        return draw_count
    validate_positive("target_ess", options.target_ess)
    if maximum is None:  # Concatenating the rounds of draws can double the memory.
        affordable = memory.compute_max_draw_count(target, names, chain_count) // 2
        return max(min(MAX_DRAW_RATIO * draw_count, affordable), draw_count)
    if maximum < draw_count:
        raise InputError(f"max_draws={maximum} is less than draws={draw_count}. Lower draws=.")
    memory.validate_host_memory(target, names, chain_count, maximum)
    return maximum
