"""`clusters=`: a label for each row of data that were read earlier."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxbayes.data.alignment import Layout, align_entries
from jaxbayes.data.axes import Axes
from jaxbayes.data.containers import read_labelled
from jaxbayes.data.labels import encode_labels
from jaxbayes.errors import InputError

NAME = "clusters"


def encode_clusters(
    clusters: Any,
    data_axes: Mapping[str, Axes],
    dims: tuple[str, ...] = (),
    coords: Mapping[str, np.ndarray] = {},
) -> np.ndarray:
    """Codes 0, ..., K − 1 in the row order of the data, whose observations have `dims`."""
    entry = read_labelled(NAME, clusters)
    stored = {axes[0].digest for axes in data_axes.values() if axes} - {None}
    if stored and entry.axes and entry.axes[0].compute_digest() not in {None, *stored}:
        raise InputError(
            "clusters has another index than the fitted rows, and a file does not hold their "
            "labels. Load the fit with jb.build_log_density(model, data) in place of the model; "
            "or to match by position, pass clusters.to_numpy()."
        )
    entry = entry.replace_values(encode_labels(NAME, entry, None)[0])
    dims = dims[: entry.values.ndim]
    layout = Layout(
        dims={NAME: dims} if dims else {},
        coords={dim: x for dim, x in coords.items() if dim in dims or dim in entry.dims},
        fixed_axes=data_axes,
    )
    return align_entries({NAME: entry}, layout)[NAME].values
