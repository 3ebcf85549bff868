"""The suite's posteriors for each sampler.

Each module has `prepare(name, data, size)`, which compiles what its settings share and gives a
`Mode` for each of them. All run in float64.
"""

from collections.abc import Callable
from typing import Any, NamedTuple


class Size(NamedTuple):
    chains: int = 4
    draws: int = 1000
    warmup: int | None = None
    """By default, the sampler's own."""


class Mode(NamedTuple):
    sample: Callable[[int], Any]
    """The call that is timed, given a seed."""
    read: Callable[[Any], tuple[Any, int]]
    """From its result, the draws by name as `(chain, draw, ...)`, and the number of divergences."""
    compile: Callable[[], Any] = lambda: None
    """Compiles what the first call would, so that the warm figure leaves it out."""
