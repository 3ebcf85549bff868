"""The side effects of a run, which happen between chunks and never change the draws."""

from dataclasses import dataclass, field

import jax

from jaxbayes.mcmc.journal import Journal
from jaxbayes.progress import Progress

CHUNK_SECONDS = 0.1
"""Ctrl-C, checkpoints and the progress bar act between chunks of about this duration."""
FIRST_CHUNK_FACTOR = 10
"""A new kernel may be this much slower than the last, so its first chunk is this much shorter."""
MULTI_PROCESS_CHUNK_LENGTH = 16
"""Processes must agree on the chunk length, so they cannot use their clocks."""


@dataclass
class Monitor:
    """The progress bar, the checkpoint journal, and the speed that sets the length of a chunk.

    Attributes:
        transition_seconds: The duration of a transition in the most recent chunk.
    """

    progress: Progress = field(default_factory=lambda: Progress(False))
    journal: Journal | None = None
    transition_seconds: float = CHUNK_SECONDS / 100


def compute_chunk_length(row_seconds: float) -> int:
    """Return the number of rows in the next chunk."""
    if jax.process_count() > 1:
        return MULTI_PROCESS_CHUNK_LENGTH
    return max(int(CHUNK_SECONDS / row_seconds), 1)
