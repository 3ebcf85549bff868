"""The progress bar."""

import sys
import threading
import time
from typing import Any

DELAY_SECONDS = 1.0
"""By default, a shorter run shows no bar."""


class Progress:
    """A bar for each stage of a run. By default it appears only in a terminal or a notebook."""

    def __init__(self, is_enabled: bool | None, unit: str = "draw") -> None:
        is_terminal = sys.stderr is not None and sys.stderr.isatty()
        is_interactive = is_terminal or "ipykernel" in sys.modules
        self._is_enabled = is_interactive if is_enabled is None else is_enabled
        self._delay = 0.0 if is_enabled else DELAY_SECONDS
        self._start_time: float | None = None
        self._lock = threading.Lock()
        self._bar: Any = None
        self._unit = unit
        self.begin_stage("warm-up", None)

    def begin_stage(self, name: str, total: int | None) -> None:
        self.close()
        self._name, self._total, self._count = name, total, 0

    def advance(self, count: int) -> None:
        if not self._is_enabled:
            return
        with self._lock:
            self._start_time = self._start_time or time.monotonic()
            self._count += count
            if self._bar is not None:
                self._bar.update(count)
            elif time.monotonic() - self._start_time >= self._delay:
                from tqdm.auto import tqdm

                self._bar = tqdm(
                    desc=self._name, total=self._total, initial=self._count, unit=self._unit
                )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
