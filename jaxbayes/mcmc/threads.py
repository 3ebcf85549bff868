"""Running chains, and the tasks beside them, in the thread pool."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager

from jaxbayes._jaxpr.compilation import get_core_count
from jaxbayes._jaxpr.pool import submit_task


def run_concurrently(jobs: Sequence[Iterator[None]]) -> None:
    """Exhaust generators in parallel. An error or Ctrl-C stops each at its next `yield`."""
    queue, stop = deque(jobs), threading.Event()

    def run_jobs() -> None:
        try:
            while (job := _pop_job(queue)) and not any(stop.is_set() for _ in job):
                pass
        except BaseException:
            stop.set()
            raise

    # The caller is a worker too, which saves one wake-up when a job takes microseconds.
    workers = [submit_task(run_jobs) for _ in range(min(get_core_count(), len(jobs)) - 1)]
    try:
        run_jobs()
        for worker in workers:
            if not worker.cancel():
                worker.result()
    except BaseException:
        stop.set()
        wait(workers)
        raise


class BackgroundQueue(AbstractContextManager["BackgroundQueue"]):
    """Runs tasks in order, each while the caller prepares the next, or at once if not enabled."""

    def __init__(self, is_enabled: bool) -> None:
        self._is_enabled = is_enabled
        self._pending: Future[None] | None = None

    def submit(self, task: Callable[[], None]) -> None:
        """Wait for the previous task, raise its exception if it had one, and start `task`."""
        self._wait()
        if self._is_enabled:
            self._pending = submit_task(task)
        else:
            task()

    def __exit__(self, *exception: object) -> None:
        self._wait()

    def _wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()


def _pop_job(queue: deque[Iterator[None]]) -> Iterator[None] | None:
    try:
        return queue.popleft()
    except IndexError:
        return None
