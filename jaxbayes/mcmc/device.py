"""The device on which `sample` runs: the user's choice, or the default by operation counts."""

import functools
from typing import Any

import jax
from jax.extend.backend import backends

from jaxbayes._jaxpr.cost import estimate_cost, estimate_launch_count
from jaxbayes._jaxpr.flat import trace_function
from jaxbayes._jaxpr.hoisting import get_varying_operations
from jaxbayes.errors import InputError
from jaxbayes.model import DensityArguments, LogDensity
from jaxbayes.model.trace import Values
from jaxbayes.results.convergence import MANY_CHAINS

LAUNCH_COST = 1e5
"""A kernel launch takes a few microseconds, in which one core does this much `estimate_cost`."""
STEP_LAUNCH_COUNT = 10
"""The launches of the sampler itself for each evaluation of the log density."""
MAX_SHORT_LAUNCH_COUNT = 100
"""Many chains stay on the accelerator if the log density takes no more launches than this. Only a
loop, or a model with scores of entries, takes more."""
NOMINAL_CORE_COUNT = 8
"""The actual number is not used, so that the choice, and with it the draws, do not depend on it."""

type DeviceLike = str | jax.Device | None


def validate_device(device: Any) -> DeviceLike:
    """Return `device` as `jax.default_device` takes it. `None` keeps JAX's current setting."""
    if device is None:
        return jax.config.jax_default_device
    platforms = sorted({client.devices()[0].platform for client in backends().values()})
    if isinstance(device, jax.Device) or (isinstance(device, str) and device in platforms):
        return device
    remedy = " Install the cuda extra for a GPU." if "gpu" not in platforms else ""
    raise InputError(
        f"device must be a jax.Device or one of the available platforms, {platforms}, not "
        f"{device!r}.{remedy}"
    )


def select_device(target: LogDensity, chain_count: int) -> DeviceLike:
    """Return `"cpu"` if kernel launches would make the accelerator slower, or the current setting.

    A device that the user has set is kept, as are the accelerators of a multi-process run.
    """
    current = jax.config.jax_default_device
    if current or jax.process_count() > 1 or "cpu" not in backends():
        return current
    count_operations = functools.partial(_count_operations, target)
    launch_count, cost = target.program.get_or_build(_count_operations, count_operations)
    if chain_count >= MANY_CHAINS and launch_count <= MAX_SHORT_LAUNCH_COUNT:
        return current
    cpu_cost = cost * max(chain_count / NOMINAL_CORE_COUNT, 1)
    return "cpu" if cpu_cost < LAUNCH_COST * (launch_count + STEP_LAUNCH_COUNT) else current


def _count_operations(target: LogDensity) -> tuple[int, float]:
    """The launches and the cost of the log density. Those of its gradient are proportional."""
    program = target.program

    def compute_log_density(arguments: DensityArguments, values: Values) -> jax.Array:
        return program.trace_constrained(values, arguments).compute_log_density()

    flat = trace_function(compute_log_density, target.arguments, program.parameter_shapes)
    operations = get_varying_operations(flat)
    return estimate_launch_count(operations), estimate_cost(operations)
