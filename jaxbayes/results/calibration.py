"""The ranks from simulation-based calibration, and their test of uniformity."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxbayes.errors import as_names
from jaxbayes.labelled import find_label_index
from jaxbayes.model.packing import flatten_values
from jaxbayes.results.tables import Tabulated, build_table

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

BIN_COUNT = 10
MIN_REPLICATES = 5 * BIN_COUNT
"""The χ² approximation needs about five expected ranks in each bin."""
SIGNIFICANCE_LEVEL = 0.01
MAX_PANELS, PANEL_COLUMNS = 12, 4


@dataclass(frozen=True, eq=False, repr=False)
class Calibration(Tabulated):
    """What `run_calibration` returns. Print it for a table.

    Attributes:
        ranks: For each variable, an array of shape `(replicate, ...)`: the number of posterior
            draws below the true value.
        max_rank: The number of thinned draws that each true value is ranked against.
    """

    ranks: dict[str, np.ndarray]
    max_rank: int
    _labels: list[str]

    @property
    def p_value(self) -> dict[str, Any]:
        """For each element, the p-value of Pearson's χ² test that its ranks are uniform."""
        from scipy.special import chdtrc

        p_values = {}
        for name, ranks in self.ranks.items():
            expected = len(ranks) * self._compute_bin_probabilities()
            statistic = ((self._count_by_bin(ranks) - expected) ** 2 / expected).sum(-1)
            p_values[name] = chdtrc(BIN_COUNT - 1, statistic)
        return p_values

    @property
    def is_calibrated(self) -> bool:
        """Whether no test rejects at the 1% level, after a Bonferroni correction."""
        return bool((flatten_values(self.p_value) > SIGNIFICANCE_LEVEL / len(self._labels)).all())

    def summary(self) -> "pd.DataFrame":
        """For each element: its mean rank and its rate of extreme ranks, and the p-value.

        A mean above 0.5 shows draws that are too low. A `tail_rate` above 0.2, the fraction of
        ranks in the outer two of ten bins, shows a posterior that is too narrow.
        """
        ranks, tails = self._stack_ranks(), [0, -1]
        rate = self._count_by_bin(ranks)[:, tails].sum(1) / len(ranks)
        return build_table(
            self._labels,
            mean_rank=ranks.mean(0) / self.max_rank,
            tail_rate=rate * 2 / BIN_COUNT / self._compute_bin_probabilities()[tails].sum(),
            p_value=flatten_values(self.p_value),
        )

    def plot(self, labels: str | Sequence[str] | None = None) -> "Figure":
        """Draw rank histograms, with the 99% band of each bin under uniformity.

        Args:
            labels: Elements, such as `"theta[2]"`. By default, the 12 with the lowest p-values.
        """
        import matplotlib.pyplot as plt
        from scipy.stats import binom

        p_values, ranks = flatten_values(self.p_value), self._stack_ranks()
        indices = sorted(np.argsort(p_values)[:MAX_PANELS])
        if labels is not None:
            indices = [find_label_index(label, self._labels) for label in as_names(labels)]
        columns = min(len(indices), PANEL_COLUMNS)
        rows = math.ceil(len(indices) / columns)
        figure = plt.figure(figsize=(2.8 * columns, 2.2 * rows), layout="constrained")
        probabilities = self._compute_bin_probabilities()
        edges, expected = np.append(0, probabilities.cumsum()), len(ranks) * probabilities
        low, high = binom.interval(1 - SIGNIFICANCE_LEVEL, len(ranks), probabilities)
        for panel, index in enumerate(indices, 1):
            ax = figure.add_subplot(rows, columns, panel)
            ax.stairs(high / expected, edges, baseline=low / expected, fill=True, color="0.85")
            ax.stairs(self._count_by_bin(ranks[:, index]) / expected, edges, linewidth=1.5)
            ax.set_title(f"{self._labels[index]}, p = {p_values[index]:.2g}", parse_math=False)
        figure.supxlabel("fractional rank of the true value")
        figure.supylabel("density")
        return figure

    def _stack_ranks(self) -> np.ndarray:
        return np.concatenate([x.reshape(len(x), -1) for x in self.ranks.values()], 1)

    def _count_by_bin(self, ranks: np.ndarray) -> np.ndarray:
        """Counts over the first axis, along a new last axis of bins."""
        bins = ranks * BIN_COUNT // (self.max_rank + 1)
        return (bins[..., None] == np.arange(BIN_COUNT)).sum(0)

    def _compute_bin_probabilities(self) -> np.ndarray:
        return self._count_by_bin(np.arange(self.max_rank + 1)) / (self.max_rank + 1)

    def _get_heading(self) -> list[str]:
        verdict = "consistent with uniform ranks" if self.is_calibrated else "NOT calibrated"
        count = len(next(iter(self.ranks.values())))
        return [f"Simulation-based calibration, {count:,} replicates: {verdict}"]
