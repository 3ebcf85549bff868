"""The thread pool for chains and compilations. Compiled calls release the interpreter lock."""

import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import jax

from jaxbayes._jaxpr.compilation import get_core_count

MIN_THREAD_COUNT = 4
"""Background compilations must not occupy every thread."""


def submit_task[T](task: Callable[[], T]) -> Future[T]:
    """Run `task` in the pool, under the calling thread's JAX precision and default device."""
    is_x64, device = jax.config.jax_enable_x64, jax.config.jax_default_device

    def run_task() -> T:
        with jax.enable_x64(is_x64), jax.default_device(device):
            return task()

    return _get_pool().submit(run_task)


@functools.cache
def _get_pool() -> ThreadPoolExecutor:
    thread_count = max(get_core_count(), MIN_THREAD_COUNT)
    return ThreadPoolExecutor(thread_count, thread_name_prefix="jaxbayes")
