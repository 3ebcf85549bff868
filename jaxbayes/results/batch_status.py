"""The status of each data set of a batch."""

from collections import Counter

import numpy as np

from jaxbayes.errors import format_names, warn

INVALID_DATA = "invalid data"


def count_statuses(status: np.ndarray) -> dict[str, int]:
    """The number of times that each status occurs, the most frequent first."""
    return dict(Counter(status.tolist()).most_common())


def format_counts(status: np.ndarray) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in count_statuses(status).items())


def warn_by_index(
    status: np.ndarray, message: np.ndarray, is_failed: np.ndarray, fault: str
) -> None:
    """Issue one `ConvergenceWarning` that lists the failed data sets, if there are any."""
    lines = [f"{is_failed.sum():,} of {len(status):,} data sets {fault}. See .status and .message."]
    for name in dict.fromkeys(status[is_failed]):
        indices = np.flatnonzero(status == name)
        subject = f"data set{'s' * (len(indices) > 1)} {format_names(indices)}"
        lines.append(f"{name}: {subject}. In data set {indices[0]}: {message[indices[0]]}")
    if is_failed.any():
        warn("\n- ".join(lines))
