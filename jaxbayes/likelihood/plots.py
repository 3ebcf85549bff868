"""Plots of profiles and of sampling distributions."""

from typing import Any

import numpy as np

from jaxbayes.labelled import find_label_index
from jaxbayes.likelihood.profile import Profiler
from jaxbayes.model.packing import flatten_values
from jaxbayes.results.intervals import compute_critical_value


def plot_profile_likelihood(profiler: Profiler, label: str, level: float, ax: Any) -> Any:
    """The profile log likelihood, the Wald interval's parabola, and the threshold for `level`."""
    z, delta_method, index = (
        compute_critical_value(level),
        profiler.delta_method,
        find_label_index(label, profiler.delta_method.labels),
    )
    table = profiler.compute_table(label, 1.4 * z, 41)
    table, ax = table[np.isfinite(table["value"])], _get_axes(ax)
    ax.plot(table["value"], table["log_likelihood"] - delta_method.maximum.value, label="profile")
    roots = np.linspace(-1.4 * z, 1.4 * z, 101)
    if (error := flatten_values(delta_method.compute_stderr(delta_method.maximum.root))[index]) > 0:
        wald = flatten_values(delta_method.values)[index] + error * roots
        ax.plot(wald, -(roots**2) / 2, linestyle="--", label="quadratic (Wald)")
    ax.axhline(-z * z / 2, color="grey", linewidth=0.8, label=f"{100 * level:g}% interval")
    return _label_axes(ax, label, "log likelihood, less its maximum")


def plot_replicates(label: str, estimates: np.ndarray, center: float, error: float, ax: Any) -> Any:
    """A histogram of estimates, under the normal density that the asymptotics give them."""
    ax, finite = _get_axes(ax), estimates[np.isfinite(estimates)]
    name = f"{len(finite):,} estimates"
    if len(finite) < len(estimates):
        name += f" ({len(estimates) - len(finite):,} more have no finite value)"
    ax.hist(finite, _compute_bin_edges(finite), density=True, alpha=0.5, label=name)
    if error > 0:
        z = np.linspace(-4, 4, 201)
        density = np.exp(-z * z / 2) / (error * np.sqrt(2 * np.pi))
        ax.plot(center + error * z, density, label="asymptotic normal")
    return _label_axes(ax, label, "density")


def _compute_bin_edges(values: np.ndarray) -> Any:
    """Estimates from counts lie on a lattice, so each bin must span equally many of its points."""
    bins = min(int(2 * len(values) ** (1 / 3)) + 1, 60)
    if not len(values) or not (span := np.ptp(values)):
        return bins
    differences = np.diff(np.unique(np.round(values / span, 6))) * span
    spacing = np.median(differences)
    width = spacing * max(round(span / bins / spacing), 1)
    return values.min() - spacing / 2 + width * np.arange(span // width + 3)


def _get_axes(ax: Any) -> Any:
    import matplotlib.pyplot as plt

    return plt.subplots(layout="constrained")[1] if ax is None else ax


def _label_axes(ax: Any, label: str, y_label: str) -> Any:
    ax.set_xlabel(label, parse_math=False)
    ax.set_ylabel(y_label)
    ax.legend(frameon=False, fontsize="small")
    return ax
