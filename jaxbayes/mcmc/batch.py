"""`sample(batch=)`: independent data sets, in blocks that share compiled programs."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from jaxbayes._jaxpr import config
from jaxbayes._jaxpr.compilation import is_cpu_backend
from jaxbayes.blas import limit_blas_threads
from jaxbayes.errors import Error, InputError
from jaxbayes.mcmc import memory
from jaxbayes.mcmc.batch_adapter import (
    BatchState,
    batch_phase,
    map_data_sets,
    map_kernels,
    merge_chains,
    split_chains,
)
from jaxbayes.mcmc.batch_modes import (
    check_data_sets,
    disable_statistics,
    move_to_modes,
    search_data_sets,
    temper_data_set,
)
from jaxbayes.mcmc.density import ChainDensity
from jaxbayes.mcmc.device import select_device, validate_device
from jaxbayes.mcmc.driver import run_chains
from jaxbayes.mcmc.hamiltonian.methods import Automatic, GradientMethod
from jaxbayes.mcmc.initial_region import InitialRegion, InitialValues, get_initial_region
from jaxbayes.mcmc.initialization import RADII, generate_initial_values
from jaxbayes.mcmc.method import Method, TemperedMethod, WarmupRequest, is_per_chain_init
from jaxbayes.mcmc.monitor import Monitor
from jaxbayes.mcmc.options import RunSettings, SamplingOptions, resolve_options
from jaxbayes.mcmc.records import ChainKeys
from jaxbayes.mcmc.warmup import BatchWarmupPlan, run_warmup
from jaxbayes.model import LogDensity
from jaxbayes.model.batch import Batch
from jaxbayes.model.failures import attribute_errors
from jaxbayes.optimize.candidates import BOX_RADIUS
from jaxbayes.optimize.modes import ModeSearch
from jaxbayes.progress import Progress
from jaxbayes.random import generate_key_data
from jaxbayes.results.fit import resolve_init

CPU_BLOCK_SIZE, ACCELERATOR_BLOCK_SIZE = 64, 1024
"""The data sets in a block. On a CPU, more would wait longer for the slowest one's warm-up, and
fewer would not amortize the host's work for each window."""
MAX_BLOCK_BYTES = 2**31
"""The cap on the working memory of a block, if that is below half of its device's."""
UPDATE_ROW_COUNT = 100
"""A window update evaluates up to this many draws of each chain at once."""

type Arrays = dict[str, np.ndarray]
type BatchArrays = tuple[Arrays, Arrays, dict[str, Any], dict[int, str], dict[int, list[str]]]


def sample_batch(batch: Batch, options: SamplingOptions) -> BatchArrays:
    """Sample every valid data set of `batch`, without checking convergence.

    Returns:
        The variables and the statistics, of shape (chain, draw, batch, ...); the attributes;
        the error of each data set that has no draws, whose rows hold NaN, or 0 for integers; and
        the problems with modes that some data sets have.
    """
    target = disable_statistics(batch.target)
    settings = resolve_batch_options(target, options, batch.size)
    with jax.default_device(validate_device(options.device)):
        device = jax.config.jax_default_device
        if not is_cpu_backend():
            block_size = _select_block_size(target, settings, batch.size)
            device = select_device(target, block_size * settings.chain_count)
    with jax.default_device(device), attribute_errors(target.program, target.arguments):
        run = _sample_in_turn if isinstance(settings.method, TemperedMethod) else _sample_blocks
        return run(dataclasses.replace(batch, target=target), options, settings)


def _sample_in_turn(batch: Batch, options: SamplingOptions, settings: RunSettings) -> BatchArrays:
    """Each data set needs a ladder of its own length, so they share compilations but no loop."""
    init = options.init if batch.shares_priors else resolve_init(batch.target, options.init)
    options = dataclasses.replace(
        options, chains=settings.chain_count, draws=settings.draw_count, init=init, device=None
    )
    settings.method.plan_warmup(  # Raise for a model that no data set can temper.
        WarmupRequest(batch.target, settings.chain_count, init, None, np.random.default_rng(0))
    )
    attrs: dict[str, Any] = {"method": "parallel tempering", "warmup": 0, "seed": settings.seed}
    attrs |= {"device": config.get_platform(), "gradient_count": 0}
    variables, stats = dict[str, np.ndarray](), dict[str, np.ndarray]()
    errors, problems = dict(batch.errors), dict[int, list[str]]()
    draw_count = settings.chain_count * settings.draw_count
    with contextlib.closing(Progress(options.progress)) as progress:
        progress.begin_stage("sampling", (batch.size - len(errors)) * draw_count)
        for index in sorted({*range(batch.size)} - errors.keys()):
            try:
                draws, problems[index] = temper_data_set(batch, index, options)
            except InputError as error:
                errors[index] = str(error)
                continue
            for arrays, block in [(variables, draws.variables), (stats, draws.stats)]:
                rows = {name: x[None] for name, x in block.items()}
                _store_block(arrays, rows, np.array([index]), batch.size)
            attrs["warmup"] = max(attrs["warmup"], draws.attrs["warmup"])
            attrs["gradient_count"] += draws.attrs["gradient_count"]
            progress.advance(draw_count)
    return _collect_arrays(settings.names, variables, stats, attrs, errors, problems)


def _sample_blocks(batch: Batch, options: SamplingOptions, settings: RunSettings) -> BatchArrays:
    target = batch.target
    seed, chain_count, draw_count = settings.seed, settings.chain_count, settings.draw_count
    rng = np.random.default_rng(generate_key_data(seed, 0))
    # The box around a fit is unconstrained, so it serves only supports that the data sets share.
    init = options.init if batch.shares_priors else resolve_init(target, options.init)
    request = WarmupRequest(target, chain_count, init, settings.budget, rng)
    indices = np.delete(np.arange(batch.size), list(batch.errors))
    searches = search_data_sets(batch, indices, seed) if init is None else {}
    # Like `init=`, modes are in the program's own coordinates, so the plan must start in those.
    plan = settings.method.plan_batch_warmup(request._replace(init={}) if searches else request)
    region = get_initial_region(target, init, chain_count)
    schedule = list(map(batch_phase, plan.schedule))
    errors = _find_unsuited_data_sets(batch, settings.method, request) | dict(batch.errors)
    valid_indices = np.delete(np.arange(batch.size), list(errors))
    block_size = _select_block_size(target, settings, len(valid_indices))
    key_data = generate_key_data(seed, 1, shape=(batch.size, chain_count))
    attrs: dict[str, Any] = {"method": plan.description, "warmup": 0, "seed": seed}
    attrs |= {"device": config.get_platform(), "gradient_count": 0}
    attrs["gradient_count"] += sum(search.gradient_count for search in searches.values())
    variables, stats = dict[str, np.ndarray](), dict[str, np.ndarray]()

    with contextlib.closing(Progress(options.progress)) as progress, limit_blas_threads():
        progress.begin_stage("sampling", len(valid_indices) * chain_count * draw_count)
        monitor = Monitor()  # The bar counts whole blocks.
        for start in range(0, len(valid_indices), block_size):
            indices = valid_indices[start : start + block_size]
            state, rows = _initialize_block(
                batch, np.resize(indices, block_size), plan, request, region, searches
            )
            for index in np.setdiff1d(indices, rows).tolist():
                errors[index] = "No initial position has a finite log density and gradient."
            if not len(rows):
                continue
            _validate_first_data_set(plan, state)
            keys = ChainKeys(merge_chains(key_data[rows]))
            state, keys, warmup_gradients = run_warmup(schedule, state, keys, monitor)
            _, records = run_chains(
                map_kernels(_build_sampling_kernel, state, plan.build_kernel),
                state.density,
                state.chains,
                keys,
                draw_count,
                thin=settings.thin,
                names=settings.names,
                monitor=monitor,
            )
            info = {name: x for name, x in records.info.items() if not name.startswith("_")}
            for arrays, block in [(variables, records.draws), (stats, info)]:
                _store_block(arrays, split_chains(block, block_size), rows, batch.size)
            attrs["warmup"] = max(attrs["warmup"], keys.offset)
            attrs["gradient_count"] += warmup_gradients + records.gradient_count
            attrs["gradient_count"] += int(state.probe_count.sum())
            progress.advance(len(indices) * chain_count * draw_count)
    problems = check_data_sets({k: x for k, x in searches.items() if k not in errors}, variables)
    return _collect_arrays(settings.names, variables, stats, attrs, errors, problems)


def _collect_arrays(
    names: tuple[str, ...],
    variables: Arrays,
    stats: Arrays,
    attrs: dict[str, Any],
    errors: dict[int, str],
    problems: dict[int, list[str]],
) -> BatchArrays:
    """Blank the data sets that have no draws, and move the axis of data sets behind the draws."""
    if not variables:
        raise InputError(
            "No data set of the batch has an initial position with a finite log density and "
            "gradient. Sample one of them without batch= to see which term is not finite."
        )
    for array in [*variables.values(), *stats.values()]:
        array[list(errors)] = np.nan if array.dtype.kind == "f" else 0
    variables, stats = ({k: np.moveaxis(x, 0, 2) for k, x in d.items()} for d in (variables, stats))
    return (
        {name: variables[name] for name in names},
        stats,
        attrs,
        dict(sorted(errors.items())),
        problems,
    )


def _find_unsuited_data_sets(
    batch: Batch, method: Method, request: WarmupRequest
) -> dict[int, str]:
    """A gradient-free method may hold a user's proposal, which must cover each prior's support."""
    errors: dict[int, str] = {}
    if batch.shares_priors or isinstance(method, GradientMethod):
        return errors
    for index in sorted({*range(batch.size)} - batch.errors.keys()):
        target = disable_statistics(batch.get_target(index))
        try:
            method.plan_batch_warmup(request._replace(target=target))
        except Error as error:
            errors[index] = str(error)
    return errors


def resolve_batch_options(target: LogDensity, options: SamplingOptions, size: int) -> RunSettings:
    """Validate `options` for `size` data sets, and fill in their defaults."""
    for name in ("target_ess", "checkpoint"):
        if getattr(options, name) is not None:
            raise InputError(f"{name}= cannot be combined with batch=. Omit one of the two.")
    is_per_chain = is_per_chain_init(options.init) and not target.bare_density
    default_count = len(options.init) if is_per_chain else memory.FEW_CHAINS
    settings = resolve_options(
        target,
        dataclasses.replace(
            options,
            chains=default_count if options.chains is None else options.chains,
            method=Automatic()
            if options.method is None and not target.program.discrete
            else options.method,
        ),
    )
    memory.validate_host_memory(
        target, settings.names, settings.chain_count, settings.draw_count, size
    )
    return settings


def _select_block_size(target: LogDensity, settings: RunSettings, data_set_count: int) -> int:
    """Return a power of two, so that batches of similar sizes share their compiled programs."""
    chain_bytes = UPDATE_ROW_COUNT * memory.estimate_chain_bytes(target)
    chain_bytes += settings.draw_count * memory.estimate_draw_bytes(target, settings.names)
    available = MAX_BLOCK_BYTES if is_cpu_backend() else memory.get_device_bytes() // 2
    affordable = max(available // (settings.chain_count * chain_bytes), 1)
    preferred = CPU_BLOCK_SIZE if is_cpu_backend() else ACCELERATOR_BLOCK_SIZE
    return min(
        preferred, 2 ** int(math.log2(affordable)), 2 ** math.ceil(math.log2(data_set_count))
    )


def _initialize_block(
    batch: Batch,
    indices: np.ndarray,
    plan: BatchWarmupPlan,
    request: WarmupRequest,
    region: InitialRegion,
    searches: Mapping[int, ModeSearch],
) -> tuple[BatchState, np.ndarray]:
    """Return the first state of the data sets at `indices`, and the data set of each of its rows.

    A data set that cannot be initialized is replaced by a copy of one that can. If none can, the
    array is empty.
    """
    block = Batch(batch.target, {k: x[indices] for k, x in batch.data.items()}, {})
    density = _attach_data(plan, block.data)
    values: Any = None
    is_valid, attempt_count = np.zeros((len(indices), request.chain_count), bool), 0
    # The data sets share each attempt's points, which is harmless since they are independent.
    for new in generate_initial_values(request, region, block):
        radius = min(RADII[attempt_count], BOX_RADIUS)
        move_to_modes(new[0], [searches.get(index) for index in indices], request.rng, radius)
        for new_leaf, old_leaf in zip(jax.tree.leaves(new), jax.tree.leaves(values), strict=False):
            new_leaf[is_valid] = old_leaf[is_valid]
        values, attempt_count = new, attempt_count + 1
        state, is_valid = map_data_sets(_init_state, density, plan.init_state, values)
        if is_valid.all():
            break
    is_usable = is_valid.all(axis=1)
    rows = np.where(is_usable, np.arange(len(indices)), is_usable.argmax())
    state, leaves = jax.tree.map(lambda x: x[rows], (state, density.batch_leaves))
    state = state._replace(
        density=density.replace(batch_leaves=leaves),
        chains=merge_chains(state.chains),
        probe_count=state.probe_count * attempt_count,
    )
    return state, indices[rows] if is_usable.any() else indices[:0]


def _attach_data(plan: BatchWarmupPlan, data: Arrays) -> ChainDensity:
    """Set `batch_leaves` to the leaves of the arguments that gain an axis with these `data`."""
    density, stacked = plan.density, plan.stack_arguments(plan.density.arguments, data)
    pairs = enumerate(zip(*map(jax.tree.leaves, (stacked, density.arguments)), strict=True))
    return density.replace(
        batch_leaves={k: many for k, (many, one) in pairs if many.ndim > one.ndim}
    )


def _validate_first_data_set(plan: BatchWarmupPlan, state: BatchState) -> None:
    """A user's conditional is the same function for every data set, so one of them checks it."""
    leaves, chains = jax.tree.map(
        lambda x: x[0], (state.density.batch_leaves, split_chains(state.chains, len(state.is_done)))
    )
    plan.validate(state.density.select_data_set(leaves), chains)


def _init_state(density: ChainDensity, init_state: Partial, values: InitialValues) -> Any:
    state, is_valid = init_state(density, *values)
    return state._replace(density=None), is_valid


def _build_sampling_kernel(state: BatchState, build_kernel: Partial, _: None) -> Any:
    return build_kernel(state.adaptation)


def _store_block(
    arrays: Arrays, block: Mapping[str, Any], rows: np.ndarray, batch_size: int
) -> None:
    for name, values in block.items():
        if name not in arrays:
            arrays[name] = np.empty((batch_size, *values.shape[1:]), values.dtype)
        arrays[name][rows] = values
