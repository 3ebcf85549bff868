"""The nonparametric bootstrap of a structural fit."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from jaxbayes.data.axes import Axis, LabelKind
from jaxbayes.data.clusters import encode_clusters
from jaxbayes.errors import InputError
from jaxbayes.results.fit import Clusters
from jaxbayes.structural.statistics.reading import build_valid_sample
from jaxbayes.structural.statistics.samples import Sample


def generate_row_counts(
    samples: Sequence[Sample], clusters: Clusters, key_data: np.ndarray
) -> Iterator[np.ndarray]:
    """For each resample, the multiplicity of each row of the data frame.

    Rows are resampled within each group, and so are the clusters of a fit that has them. The
    clusters of the argument `clusters` are resampled from the whole frame.
    """
    samples[0].get_row_patterns("Bootstrap resamples")
    index, strata = samples[0].index, [np.asarray(sample.positions) for sample in samples]
    codes = np.arange(len(index))
    if clusters is not None:
        codes = _encode_clusters(clusters, index)
        strata = [np.unique(codes[np.concatenate(strata)])]
        if len(strata[0]) < 2:
            raise InputError("clusters must hold at least two different labels.")
    else:
        for k, sample in enumerate(samples):
            if sample.clusters is not None:
                codes[strata[k]] = sample.clusters + codes.max() + 1
                strata[k] = np.unique(codes[strata[k]])
    for rng in map(np.random.default_rng, key_data):
        units = np.concatenate([rng.choice(stratum, len(stratum)) for stratum in strata])
        yield np.bincount(units, minlength=codes.max() + 1)[codes]


def resample(sample: Sample, names: Sequence[str], counts: np.ndarray) -> Sample:
    """The sample with each row repeated `counts` times."""
    counts = counts[sample.positions]
    rows, clusters = np.repeat(np.asarray(sample.rows), counts, axis=0), sample.clusters
    if clusters is not None:  # Each copy of a cluster is a cluster of its own.
        copies = np.arange(len(rows)) - np.repeat(np.cumsum(counts) - counts, counts)
        clusters = np.repeat(clusters, counts) * counts.max() + copies
    is_used = np.ones(len(rows), bool)
    resampled = build_valid_sample(rows, names, is_used, sample.label, sample.coding, clusters)
    return replace(resampled, group_column=sample.group_column)


def _encode_clusters(clusters: ArrayLike | str, index: Sequence[object]) -> np.ndarray:
    if isinstance(clusters, str) or np.shape(clusters) != (len(index),):
        raise InputError(
            f"clusters must have one label for each of the {len(index)} rows, as frame['id'] does."
        )
    if isinstance(index, range):
        return encode_clusters(clusters, {})
    import pandas as pd

    rows = Axis(None, index if isinstance(index, pd.Index) else pd.Index(index), LabelKind.KEYS)
    return encode_clusters(clusters, {"data": (rows,)})
