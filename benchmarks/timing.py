"""What every benchmark needs: a clock, a table, and the place of the reference data."""

import os
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax

SHARED = Path(__file__).resolve().parents[2] / "shared"


class CompilationCounter:
    """Counts the programs that XLA compiles in this process from its construction on."""

    def __init__(self) -> None:
        self.count = 0
        jax.monitoring.register_event_duration_secs_listener(self._record_event)

    def _record_event(self, event: str, *_: Any, **__: Any) -> None:
        self.count += event == "/jax/core/compile/backend_compile_duration"


def count_cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def timed[T](call: Callable[[], T]) -> tuple[T, float]:
    """The result of a call, and the wall time in seconds until it was ready."""
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return result, time.perf_counter() - start


def warm_seconds(call: Callable[[], Any], repeats: int = 5) -> float:
    """The median wall time of a call, after a first one that compiles it."""
    timed(call)
    return statistics.median(timed(call)[1] for _ in range(repeats))


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print a Markdown table, each row as soon as it is known."""
    print("| " + " | ".join(header) + " |")
    print("| --- |" + " --: |" * (len(header) - 1))
    for row in rows:
        print("| " + " | ".join(map(format_cell, row)) + " |", flush=True)


def format_cell(value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
