"""JAX configuration under which the library's own code and the user's functions are traced."""

import contextlib
import itertools
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager

import jax
from jax._src.interpreters.partial_eval import trace_to_jaxpr

from jaxbayes.forking import require_live_backend

EVICTION_INTERVAL = 100
"""A trace leaves about 25 kB in JAX's cache, and an eviction takes about as long as one trace."""

_trace_identifier = jax.make_user_context()
_trace_counter = itertools.count(1)


@contextlib.contextmanager
def allow_promotion() -> Iterator[None]:
    """The library broadcasts and mixes dtypes freely, whatever the user's own code may do."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def bypass_trace_cache() -> AbstractContextManager[None]:
    """JAX caches the trace of a jitted helper or a loop body, with the outer values that it read.

    Under this context such functions run again. Compile outside it, or nothing is reused.
    """
    require_live_backend()
    if next(_trace_counter) % EVICTION_INTERVAL == 0:
        _evict_bypassed_traces()
    return _trace_identifier(_Bypass())


class _Bypass:
    """A value of the context that equals no other."""


def _evict_bypassed_traces() -> None:
    """JAX's trace cache has no bound, and its one public control also drops compiled programs."""
    keys = trace_to_jaxpr.cache_keys()
    functions = {function for function, context, *_ in keys if _Bypass in map(type, context)}
    for function in filter(None, (reference() for reference in functions)):
        trace_to_jaxpr.evict_weakref(function)


def _get_default_device() -> jax.Device | str | None:
    """Every program is compiled or looked up for this setting, so a forked child stops here."""
    require_live_backend()
    return jax.config.jax_default_device


def get_devices() -> list[jax.Device]:
    """The devices that `jax.default_device` selects: one, or all those of a platform."""
    default = _get_default_device()
    return [default] if isinstance(default, jax.Device) else jax.devices(default)


def get_platform() -> str:
    """The platform for which JAX would now compile, such as `"cpu"` or `"gpu"`."""
    default = _get_default_device()
    return default.platform if isinstance(default, jax.Device) else default or jax.default_backend()


def get_device_key() -> Hashable:
    """Equal for settings of `jax.default_device` that can share compiled programs."""
    default = _get_default_device()
    return default if isinstance(default, jax.Device) else get_platform()
