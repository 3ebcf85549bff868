"""`sample`: from a model and its data to draws."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxbayes._jaxpr import config
from jaxbayes._jaxpr.compilation import jit_for_device
from jaxbayes.arrays import get_real_dtype
from jaxbayes.blas import limit_blas_threads
from jaxbayes.data.reading import unwrap_data
from jaxbayes.errors import issue_recorded_warning
from jaxbayes.kernels.base import Kernel
from jaxbayes.kernels.tempering import LOG_RATIOS, ParallelTempering
from jaxbayes.mcmc.device import DeviceLike
from jaxbayes.mcmc.journal import Journal
from jaxbayes.mcmc.method import Method
from jaxbayes.mcmc.monitor import Monitor
from jaxbayes.mcmc.options import RunSettings, SamplingOptions, resolve_device, resolve_options
from jaxbayes.mcmc.stopping import select_next_round
from jaxbayes.mcmc.tuning import find_mode_problems, tune_sampler
from jaxbayes.model import LogDensity, ModelLike, build_log_density
from jaxbayes.model.density import get_named_leaves
from jaxbayes.model.failures import attribute_errors
from jaxbayes.progress import Progress
from jaxbayes.results.checkpoints import (
    ATTRS,
    CONTEXT,
    DRAW_COUNT,
    build_context_record,
    encode_json,
)
from jaxbayes.results.convergence import Summaries, diagnose_draws
from jaxbayes.results.draws import Draws
from jaxbayes.results.fit import Fit
from jaxbayes.results.reference import ReferenceValues
from jaxbayes.results.solver_failures import check_draws_for_truncation


def sample(
    model: ModelLike,
    data: Any = None,
    *,
    seed: int,
    method: Method | Kernel | None = None,
    chains: int | None = None,
    draws: int | None = None,
    warmup: int | None = None,
    init: Any = None,
    thin: int = 1,
    keep: str | Sequence[str] | None = None,
    coords: Mapping[str, Any] | None = None,
    target_ess: float | None = None,
    max_draws: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    device: DeviceLike = None,
    batch: str | Sequence[str] | None = None,
) -> Draws:
    """Draw from the posterior by Markov chain Monte Carlo.

    Args:
        model: A `Model`, a `Density`, or the result of `build_log_density`.
        data: A dict, a pandas, polars or Arrow frame, or an xarray Dataset.
        seed: Fixes the draws, on a given device and version.
        method: A method such as `jb.NUTS()`, or a kernel. The default is `jb.Automatic()`; from 32
            chains it is `jb.LockStep()`, and with discrete parameters `jb.Gibbs()`. It turns to
            `jb.Tempering()` if the chains cannot mix between modes that have mass.
        chains: The number of chains. By default 4, or on a GPU up to 1,024 for each device.
        draws: The number of draws kept from each chain. By default 1,000, or 200 where the number
            of chains was chosen to suit a GPU or `jb.LockStep()`.
        warmup: The number of warm-up transitions. By default, as many as adaptation needs.
        init: Initial constrained values of some or all parameters: one dict, or one for each chain.
            Chains are initialized at random around a `Fit`. It turns off the search for modes.
        thin: Thinning: each chain makes `draws × thin` draws, and keeps every `thin`-th.
        keep: The variables to record. By default, all.
        coords: Labels for the model's dims.
        target_ess: Continue past `draws` until every recorded element has this bulk and tail ESS,
            and an R-hat of at most 1.01.
        max_draws: The cap on the draws of a chain under `target_ess`. By default 100 times `draws`,
            or as many as memory holds.
        checkpoint: A file to which the run is written as it goes. The same call resumes from it,
            and gives the same draws as an uninterrupted run.
        progress: Whether to show a bar. By default, for long runs in a terminal or a notebook.
        device: `"cpu"`, `"gpu"` (all of them) or a `jax.Device`. By default a GPU if there is one,
            unless operation counts favor the CPU. `attrs["device"]` records the platform.
        batch: The entries of `data` whose leading axis indexes independent data sets. Each has its
            own adaptation and diagnostics, and the result is a `BatchDraws`.

    Raises:
        InputError: If the data or an argument are not valid, the draws cannot fit in memory, or the
            checkpoint belongs to another run or is in use.

    Warns:
        ConvergenceWarning: If the draws should not be trusted.
    """
    options = SamplingOptions(
        seed=seed,
        method=method,
        chains=chains,
        draws=draws,
        warmup=warmup,
        init=init,
        thin=thin,
        keep=keep,
        target_ess=target_ess,
        max_draws=max_draws,
        checkpoint=checkpoint,
        progress=progress,
        device=device,
    )
    if batch is not None:
        from jaxbayes.mcmc.batch import sample_batch
        from jaxbayes.model.batch import build_batch
        from jaxbayes.results.batch_draws import build_batch_draws

        data_sets = build_batch(model, data, coords, batch)
        return build_batch_draws(data_sets, *sample_batch(data_sets, options))
    target = build_log_density(model, data, coords)
    if target.joint is not target:
        from jaxbayes.mcmc.marginal import sample_marginal

        return sample_marginal(target, options, run_sampler)
    return run_sampler(target, options, diagnose_draws)


def run_sampler[D: Draws](
    target: LogDensity,
    options: SamplingOptions,
    diagnose: Callable[[Draws, list[str], Summaries | None], D],
) -> D:
    """Sample, and issue the warning that `diagnose` records, once it is in the checkpoint.

    `diagnose` takes the draws, the problems that only the sampler knows, and any device summaries.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(attribute_errors(target.program, target.arguments))
        stack.enter_context(jax.default_device(resolve_device(target, options)))
        settings = resolve_options(target, options)
        monitor = Monitor(stack.enter_context(contextlib.closing(Progress(options.progress))))
        if options.checkpoint is not None:
            monitor.journal = Journal(options.checkpoint, _describe_run(target, options, settings))
            stack.callback(monitor.journal.close)
            monitor.journal.describe(CONTEXT, *build_context_record(target))
        stack.enter_context(limit_blas_threads())

        sampler, search = tune_sampler(target, settings, options.init, monitor)
        attrs = {"method": sampler.description, "warmup": sampler.warmup_count}
        attrs |= {"seed": settings.seed, "device": config.get_platform()}
        if monitor.journal:
            monitor.journal.describe(ATTRS, encode_json(attrs))

        variables, stats, problems = dict[str, np.ndarray](), dict[str, np.ndarray](), list[str]()
        count, max_count = settings.draw_count, settings.max_draw_count
        while count:
            monitor.progress.begin_stage("sampling", settings.chain_count * count)
            sampler, records = sampler.run(count, settings.thin, settings.names, monitor)
            summaries = None if variables else records.summaries  # They cover one round.
            _append_draws(variables, records.draws)
            info = records.info.items()
            _append_draws(stats, {k: x for k, x in info if k[0] != "_" or k == LOG_RATIOS})
            count, problems = select_next_round(variables, options.target_ess, max_count)
        if isinstance(sampler.kernel, ParallelTempering):
            from jaxbayes.mcmc.tempering.report import check_restarts, estimate_log_normalizer

            attrs |= estimate_log_normalizer(sampler.kernel, stats.pop(LOG_RATIOS))
            problems += check_restarts(stats["restarted"])
        mode_problems, sampler = find_mode_problems(target, sampler, search, variables)
        attrs["gradient_count"], problems = sampler.gradient_count, mode_problems + problems
        draws = diagnose(Draws.from_target(target, variables, stats, attrs), problems, summaries)
        if monitor.journal:
            monitor.journal.describe(ATTRS, encode_json(draws.attrs | {DRAW_COUNT: draws.shape[1]}))
    check_draws_for_truncation(target, variables)
    issue_recorded_warning(draws.attrs)
    return draws


def _append_draws(arrays: dict[str, np.ndarray], new: dict[str, Any]) -> None:
    """Move `new` to the end of `arrays` one entry at a time, which bounds the extra memory."""
    for name in list(new):
        array = new.pop(name)
        arrays[name] = np.concatenate([arrays[name], array], axis=1) if name in arrays else array


def _describe_run(
    target: LogDensity, options: SamplingOptions, settings: RunSettings
) -> dict[str, Any]:
    """Return what identifies a checkpoint, besides the compiled loops of its stages."""
    from importlib.metadata import version

    program, density, init = target.program, target.bare_density, options.init
    log_density = jit_for_device(
        lambda values, arguments: program.trace_constrained(values, arguments).compute_log_density()
    )
    initial_values = dict(init.estimate) if isinstance(init, Fit) else init
    return {
        "seed": settings.seed,
        "chains": settings.chain_count,
        "draws": settings.draw_count,
        "warmup": settings.budget,
        "thin": settings.thin,
        "target_ess": options.target_ess and float(options.target_ess),
        "version or device": [version("jaxbayes"), jax.__version__, config.get_platform()],
        "labels": {dim: list(map(str, labels)) for dim, labels in target.coords.items()},
        "precision": str(get_real_dtype()),
        "data": unwrap_data(target.data),
        "method": [type(settings.method).__name__, *vars(settings.method).items()],
        "init": get_named_leaves([initial_values, density and density.start]),
        "keep": settings.names,
        "model": [
            log_density.lower(program.parameter_shapes, target.arguments).as_text(),
            jax.tree.leaves(target.arguments.replace(data=None)),
            # The text of a program does not show what its callbacks compute.
            list(ReferenceValues.from_target(target, {}).log_densities.values()),
        ],
    }
