"""JAX's threads do not survive `fork`, so a forked child would wait for them forever."""

import os

from jax._src import xla_bridge

from jaxbayes.errors import Error

_had_backend_before_fork = False
_has_lost_threads = False


class ForkedProcessError(Error, RuntimeError):
    """JAX cannot run in this process, because its backend was initialized before a fork."""


def require_live_backend() -> None:
    """Raise in a process that has inherited an initialized JAX backend through `fork`."""
    if _has_lost_threads:
        raise ForkedProcessError(
            "This process was forked after JAX had started its threads, so JAX would deadlock. "
            'Start workers with the "spawn" method: multiprocessing.get_context("spawn"), which '
            "ProcessPoolExecutor takes as mp_context=. For many data sets, batch= is faster."
        )


def register_fork_handlers() -> None:
    """The backend is queried in the parent, since another thread may hold its lock."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_record_backend, after_in_child=_mark_child)


def _record_backend() -> None:
    global _had_backend_before_fork
    _had_backend_before_fork = _has_lost_threads or xla_bridge.backends_are_initialized()


def _mark_child() -> None:
    global _has_lost_threads
    _has_lost_threads = _had_backend_before_fork
