"""Angles, whose unconstrained density is periodic and so has no finite integral."""

import numpy as np

from jaxbayes import supports
from jaxbayes.model import LogDensity, Trace

MAX_ANGLE_SD = np.pi / 4
"""A normal then has under 1e-4 of its mass outside one period. Beyond that its entropy is not the
angle's, and the ELBO grows without bound."""


def get_angle_indices(target: LogDensity) -> np.ndarray:
    """The indices in a position of the coordinates that are angles."""
    slices = target.program.get_slices()
    parts = (np.r_[slices[name]] for name in target.inspect_trace(_find_angles))
    return np.concatenate([np.zeros(0, int), *parts])


def _find_angles(trace: Trace) -> list[str]:
    by_name = {name: trace.distributions[name].support for name in trace.parameters}
    return [k for k, x in by_name.items() if isinstance(getattr(x, "element", x), supports.Circle)]
