"""Sums over the independent units of a sample, which are its clusters or else its rows."""

from collections.abc import Iterable

import numpy as np


def get_cluster_correction(clusters: np.ndarray | None) -> float:
    """G / (G − 1) for G clusters, as in lavaan."""
    return 1.0 if clusters is None else float((clusters.max() + 1) / clusters.max())


def sum_unit_products(
    blocks: Iterable[tuple[np.ndarray | slice, np.ndarray]], clusters: np.ndarray | None
) -> np.ndarray:
    """Σ s sᵀ over the units' summed scores s. Each block has row indices and their scores."""
    total: np.ndarray | None = None
    for rows, scores in blocks:
        if clusters is None:
            total = scores.T @ scores if total is None else total + scores.T @ scores
        else:
            total = np.zeros((clusters.max() + 1, scores.shape[1])) if total is None else total
            np.add.at(total, clusters[rows], scores)
    assert total is not None, "a sample has at least one row"
    return total if clusters is None else get_cluster_correction(clusters) * (total.T @ total)
