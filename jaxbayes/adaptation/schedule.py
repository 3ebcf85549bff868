"""Warm-up schedules. A schedule is a list of phases, and a phase is a sequence of windows."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Phase[A]:
    """A sequence of adaptation windows that share an adapter.

    Attributes:
        adapter: What is updated after each window.
        window_lengths: The nominal number of transitions in each window.
        end: The phase stops when the warm-up has made this many transitions in total.
        min_length: No shorter window is started.
        merge_ratio: A window extends to `end` if fewer than this many of its length remain.
        stops_early: Whether the phase stops when its adapter reports convergence. Otherwise its
            last window extends to a finite `end`.
    """

    adapter: A
    window_lengths: tuple[int, ...]
    end: float = math.inf
    min_length: int = 1
    merge_ratio: int = 1
    stops_early: bool = True

    def get_window_length(self, index: int, start: int, requested: int | None = None) -> int:
        """Return the length of window `index`, or 0 if the phase is over.

        Args:
            index: The index of the window in this phase.
            start: The number of transitions that the warm-up has made.
            requested: A length that replaces the nominal one.
        """
        remaining, last_index = self.end - start, len(self.window_lengths) - 1
        if index > last_index or remaining < self.min_length:
            return 0
        length = self.window_lengths[index] if requested is None else requested
        must_finish = index == last_index and not self.stops_early and remaining < math.inf
        return int(remaining) if must_finish or remaining < self.merge_ratio * length else length

    def get_window_lengths(self, start: int = 0) -> list[int]:
        """Return all window lengths, if the phase begins after `start` transitions."""
        lengths: list[int] = []
        while length := self.get_window_length(len(lengths), start + sum(lengths)):
            lengths.append(length)
        return lengths


def build_doubling_lengths(first_length: int, max_length: float) -> tuple[int, ...]:
    """Return lengths that double from `first_length`, up to the first that reaches `max_length`."""
    doubling_count = math.ceil(math.log2(max(max_length / first_length, 1)))
    return tuple(first_length * 2**index for index in range(doubling_count + 1))
