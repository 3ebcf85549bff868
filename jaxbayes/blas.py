"""The thread count of NumPy's BLAS."""

import contextlib
import functools
import threading
from collections.abc import Iterator

from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_restorations: list[contextlib.ExitStack] = []
"""One for each open context. Only the first holds the limit, and it is closed last."""


@contextlib.contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit NumPy's BLAS to one thread. Its idle threads spin, and take cores from XLA.

    The limit is global, so contexts that overlap in several threads share it.
    """
    with _lock:
        stack = contextlib.ExitStack()
        if not _restorations:
            stack.enter_context(_get_controller().limit(limits=1, user_api="blas"))
        _restorations.append(stack)
    try:
        yield
    finally:
        with _lock:
            _restorations.pop().close()


@functools.cache
def _get_controller() -> ThreadpoolController:
    return ThreadpoolController()
