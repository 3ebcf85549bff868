"""Tables of estimates, for a terminal and for a notebook."""

import html
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from jaxbayes.results.intervals import compute_critical_value, compute_tail_probability

if TYPE_CHECKING:
    import pandas as pd

TABLE_STYLE: dict[str, Any] = {"float_format": "{:.5g}".format, "na_rep": "", "max_rows": 60}


class Tabulated:
    """A result that is displayed as some heading lines above its `summary()`."""

    def summary(self) -> "pd.DataFrame":
        raise NotImplementedError

    def _get_heading(self) -> list[str]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n".join([*self._get_heading(), self.summary().to_string(**TABLE_STYLE)])

    def _repr_html_(self) -> str:
        heading = "<br>".join(map(html.escape, self._get_heading()))
        return f"<div><p>{heading}</p>{self.summary().to_html(**TABLE_STYLE)}</div>"


def build_wald_table(
    labels: Sequence[str], estimate: np.ndarray, stderr: np.ndarray, level: float
) -> "pd.DataFrame":
    """Estimates with their standard errors, tests against zero and intervals."""
    z = estimate / np.where(stderr > 0, stderr, np.nan)
    p_values = [math.erfc(abs(value) / math.sqrt(2)) for value in z]
    margin = compute_critical_value(level) * stderr
    bounds = build_interval_columns(estimate - margin, estimate + margin, level)
    return build_table(labels, estimate=estimate, stderr=stderr, z=z, p=p_values, **bounds)


def build_interval_columns(low: ArrayLike, high: ArrayLike, level: float) -> dict[str, ArrayLike]:
    """The bounds of intervals, under column names such as 2.5% and 97.5%."""
    percent = 100 * compute_tail_probability(level)
    return {f"{percent:g}%": low, f"{100 - percent:g}%": high}


def build_table(labels: Sequence[str], **columns: ArrayLike) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(columns, list(labels))
