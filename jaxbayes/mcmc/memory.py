"""Estimates of the memory of a run, which bound the numbers of chains and draws."""

import math
from collections.abc import Sequence

import jax

from jaxbayes._jaxpr.compilation import is_cpu_backend
from jaxbayes._jaxpr.config import get_devices
from jaxbayes._jaxpr.flat import trace_function
from jaxbayes.arrays import get_real_dtype
from jaxbayes.memory import count_bytes, get_available_bytes, require_memory
from jaxbayes.model import DensityArguments, LogDensity
from jaxbayes.model.trace import Values
from jaxbayes.results.convergence import MANY_CHAINS

FEW_CHAINS = 4
"""The default on a CPU, and the minimum that Vehtari et al. (2021) recommend for R-hat."""
CPU_CHAIN_COUNT, ACCELERATOR_CHAIN_COUNT = 256, 1024
"""The defaults for each device, for a method that adapts across chains."""
MAX_DEFAULT_BYTES = 2**31
"""The cap on the size of the draws, when the number of chains is a default."""
CONVERGENCE_CHECK_RATIO = 1.25
"""The peak memory during the convergence check, relative to the draws."""
STATISTIC_COUNT = 8
"""About how many numbers a kernel reports for each draw."""
WORKING_POSITION_COUNT = 64
"""The working memory of a chain on the host, in positions."""
GRADIENT_MEMORY_RATIO = 2
"""Reverse mode has a cotangent for each intermediate array."""


def select_chain_count(target: LogDensity, names: Sequence[str], draw_count: int) -> int:
    """Return as many chains as occupy the devices, fit in them, and keep the draws small."""
    preferred = CPU_CHAIN_COUNT if is_cpu_backend() else ACCELERATOR_CHAIN_COUNT
    per_device = min(preferred, get_device_bytes() // (2 * estimate_chain_bytes(target)))
    storable = MAX_DEFAULT_BYTES // (draw_count * estimate_draw_bytes(target, names))
    maximum = min(per_device * len(get_devices()), storable)
    return 2 ** int(math.log2(maximum)) if maximum >= MANY_CHAINS else FEW_CHAINS


def estimate_draw_bytes(target: LogDensity, names: Sequence[str]) -> int:
    recorded = [target.program.recorded[name] for name in names]
    return count_bytes(recorded) + STATISTIC_COUNT * get_real_dtype().itemsize


def estimate_chain_bytes(target: LogDensity) -> int:
    """Bound a chain's working memory, by assuming that no intermediate array is ever freed."""
    program = target.program

    def compute_log_density(values: Values, arguments: DensityArguments) -> jax.Array:
        return program.trace_constrained(values, arguments).compute_log_density()

    def count_elements() -> int:
        flat = trace_function(compute_log_density, program.parameter_shapes, target.arguments)
        nodes = flat.get_dependents(jax.tree.leaves(flat.inputs[0]))
        return sum(math.prod(node.shape) for node in nodes)

    size = GRADIENT_MEMORY_RATIO * program.get_or_build(estimate_chain_bytes, count_elements)
    return size * get_real_dtype().itemsize + _estimate_state_bytes(target)


def _estimate_state_bytes(target: LogDensity) -> int:
    size = sum(math.prod(variable.shape) for variable in target.program.variables.values())
    return WORKING_POSITION_COUNT * size * get_real_dtype().itemsize


def get_device_bytes() -> int:
    """Return the memory of one device. That of a CPU is the host's."""
    device = next(x for x in get_devices() if x.process_index == jax.process_index())
    return (device.memory_stats() or {}).get("bytes_limit") or get_available_bytes()


def compute_max_draw_count(target: LogDensity, names: Sequence[str], chain_count: int) -> int:
    """Return the number of draws for each chain that fit in the host's memory."""
    available = get_available_bytes() // chain_count - _estimate_state_bytes(target)
    return max(int(available / (CONVERGENCE_CHECK_RATIO * estimate_draw_bytes(target, names))), 0)


def validate_host_memory(
    target: LogDensity, names: Sequence[str], chain_count: int, draw_count: int, batch_size: int = 1
) -> None:
    """Raise before any sampling if the draws of `batch_size` data sets exceed the host's memory."""
    draw_bytes = CONVERGENCE_CHECK_RATIO * estimate_draw_bytes(target, names)
    largest = max(names, key=lambda name: target.program.recorded[name].size)
    request = f"{chain_count:,} chains of {draw_count:,} draws"
    require_memory(
        chain_count * (batch_size * draw_count * draw_bytes + _estimate_state_bytes(target)),
        request if batch_size == 1 else f"{batch_size:,} data sets with {request}",
        f"Request fewer chains, or fewer draws with thin=, or omit variables with keep= (the "
        f"largest is {largest!r}).",
    )


def validate_device_memory(compiled: jax.stages.Compiled, chain_count: int) -> None:
    """Raise if the working memory of `compiled` exceeds that of its device."""
    usage = compiled.memory_analysis()
    require_memory(
        usage.argument_size_in_bytes + usage.output_size_in_bytes + usage.temp_size_in_bytes,  # type: ignore[union-attr]
        f"the working arrays of {chain_count:,} chains",
        "Request fewer chains, or use float32 (JAX_ENABLE_X64=0).",
        get_device_bytes(),
    )
