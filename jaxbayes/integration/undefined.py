"""Finding where a density is NaN beside its mass. The integral counts NaN as zero."""

import numpy as np

from jaxbayes.integration.joint_density import JointDensity
from jaxbayes.integration.partition import Modes
from jaxbayes.optimize.symmetry import compute_mode_values

MAX_DEPTH = 14.0
"""An edge matters if its log density is within this of the mode's: a ratio of about 1e-6."""
MAX_DISTANCE = 8.0
"""So does any edge within this many standard deviations of the mode."""
MAX_LOG_POSITION = 30.0
"""Beyond this in a logarithm or a logit, NaN is put down to overflow."""
RAY_COUNT, GRID_SIZE, REFINEMENT_COUNT = 16, 16, 4


def describe_nan_region(joint: JointDensity, modes: Modes) -> str | None:
    """Return the values at a point where the density turns NaN near its mass, if one was seen."""
    if not joint.nan_points:
        return None
    piece, outer = map(np.concatenate, zip(*joint.nan_points, strict=True))
    is_relevant = np.isin(piece, modes.piece)
    is_relevant &= (abs(outer * joint.is_constrained) < MAX_LOG_POSITION).all(1)
    if not is_relevant.any():
        return None
    piece, outer = piece[is_relevant], outer[is_relevant]
    pieces, heaviest = np.unique(modes.piece, return_index=True)
    index = heaviest[np.searchsorted(pieces, piece)]
    whitened = np.linalg.solve(modes.axes[index], (outer - modes.center[index])[..., None])
    distance = np.linalg.norm(whitened[..., 0], axis=1)
    rows = np.argsort(distance)[:RAY_COUNT]
    piece, outer, inner = piece[rows], outer[rows], modes.center[index[rows]]
    fractions, each = np.linspace(0, 1, GRID_SIZE)[:, None, None], np.arange(len(rows))
    for _ in range(REFINEMENT_COUNT):
        grid = inner + fractions * (outer - inner)
        values = joint.compute_log_density(np.tile(piece, GRID_SIZE), np.concatenate(grid))
        edge = np.isnan(values := values.reshape(GRID_SIZE, -1)).argmax(0).clip(1)
        inner, outer, height = grid[edge - 1, each], grid[edge, each], values[edge - 1, each]
    maximum = joint.compute_log_density(modes.piece[:1], modes.center[:1])
    matters = (height > maximum - MAX_DEPTH) | (distance[rows] < MAX_DISTANCE)
    if not matters.any():
        return None
    k = matters.argmax()
    discrete = {name: x[piece[k]] for name, x in joint.discrete.items()}
    point = compute_mode_values(joint.target, discrete, outer[k]).parameters
    labels, elements = (
        joint.target.get_labels(*point),
        np.concatenate([*map(np.ravel, point.values())]),
    )
    return ", ".join(f"{label} = {x:.3g}" for label, x in zip(labels, elements, strict=True))
