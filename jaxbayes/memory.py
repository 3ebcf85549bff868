"""The one check that a request fits in memory, made before anything is allocated for it."""

import contextlib
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from jaxbayes.errors import InputError

UNCHECKED_BYTES = 2**26
"""Querying the available memory would be a measurable part of a smaller request."""
CGROUP_ROOT, CGROUP_MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
"""The limit, the usage and the prefix in `memory.stat`, for cgroup v2 and for v1's controller."""


def require_memory(
    byte_count: float, request: str, remedy: str, device_bytes: int | None = None
) -> None:
    """Raise `InputError` if `request` needs more memory than is available.

    Args:
        byte_count: The peak memory of the request.
        request: A noun phrase for it, with its sizes.
        remedy: A sentence on how to reduce it.
        device_bytes: The memory of the device that it runs on, if that is not the host.
    """
    if device_bytes is not None:
        available, limit = device_bytes, "on each device"
    elif byte_count < UNCHECKED_BYTES:
        return
    else:
        available, limit = min(_read_host_limits())
    if byte_count > available:
        raise InputError(
            f"There is not enough memory for {request}: {_format_bytes(byte_count)} is needed, and "
            f"{_format_bytes(max(available, 0))} is available {limit}. {remedy}"
        )


def get_available_bytes() -> int:
    """The memory that this process can still allocate on the host, under all of its limits."""
    return max(min(_read_host_limits())[0], 0)


def count_bytes(tree: Any) -> int:
    """The size of a pytree of arrays, or of their shapes and dtypes."""
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _read_host_limits() -> Iterator[tuple[int, str]]:
    """The available bytes under each limit, and a phrase that names it."""
    import psutil

    yield psutil.virtual_memory().available, "on this machine"
    if sys.platform == "linux":
        import resource

        usage = psutil.Process().memory_info()
        for kind, used, name in [
            (resource.RLIMIT_AS, usage.vms, "address-space limit (ulimit -v)"),
            (resource.RLIMIT_DATA, usage.data, "data segment limit (ulimit -d)"),
        ]:
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                yield limit - used, f"under the {name}"
        for available in _read_cgroup_limits():
            yield available, "under the container's (cgroup) limit"


def _read_cgroup_limits() -> Iterator[int]:
    """Every ancestor's limit applies. The page cache counts as available, as it is reclaimed."""
    lines = CGROUP_MEMBERSHIP.read_text().splitlines() if CGROUP_MEMBERSHIP.exists() else []
    for _, controller, path in (line.split(":", 2) for line in lines):
        if controller not in CGROUP_FILES:
            continue
        limit_name, usage_name, prefix = CGROUP_FILES[controller]
        group = Path(path.lstrip("/"))
        for directory in (CGROUP_ROOT / controller / x for x in (group, *group.parents)):
            # A container does not mount every ancestor, and an unlimited group holds "max".
            with contextlib.suppress(OSError, ValueError):
                limit, usage = (int((directory / x).read_text()) for x in (limit_name, usage_name))
                stats = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
                cache = sum(int(stats.get(f"{prefix}{x}_file", 0)) for x in ("active", "inactive"))
                yield limit - usage + cache


def _format_bytes(byte_count: float) -> str:
    return f"{byte_count / 1e9:,.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:,.1f} MB"
