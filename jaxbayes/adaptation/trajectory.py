"""Adaptation of the integration time of jittered HMC, from the fit of the mass matrix.

Times are in whitened units, where a standard normal has the period 2π. A quarter period
decorrelates both a coordinate and its square.
"""

import math
from typing import NamedTuple

import numpy as np

from jaxbayes.adaptation.control_flow import select
from jaxbayes.adaptation.mass_matrix import MassMatrixState
from jaxbayes.arrays import Numbers, get_namespace
from jaxbayes.pytree import Pytree

QUARTER_PERIOD = math.pi / 2
INITIAL_LENGTH, INITIAL_JITTER = 2.0, 0.5
"""A little over a quarter period, since the first scales tend to be too small."""
NORMAL_JITTER = 0.25
"""Leaves a lag-1 autocorrelation of 0.05 in the square of a normal coordinate."""
TYPICAL_LENGTH = 1.65
"""A quarter period and 5%, for each unit of `typical_whitened_sd`."""
MAX_LENGTH_RATIO = 2.0
"""Beyond half a period, typical directions return towards their initial values."""
MIN_SKEWED_SD, SKEWED_LENGTH = 1.45, 2.2
"""A coordinate with a larger whitened standard deviation makes long excursions, which warm-up may
not have seen. It gets this integration time for each unit of that standard deviation."""
JITTER_BY_LENGTH_RATIO = np.array([1.0, 1.4]), np.array([0.35, 0.6])
"""A lengthened trajectory needs more jitter, so that the faster directions do not resonate."""
EXPLORATORY_LENGTH, MAX_EXPLORATORY_LENGTH, EXPLORATORY_JITTER = 2.5, 9.0, 0.8
"""Up to 4.5 typical widths. The cap bounds the cost of a window whose mass matrix is poor."""
MIN_SPLIT_DIMENSION, MAX_SPLIT_DIVERGENCE = 100, 0.2
"""In high dimensions, with a small mean Fisher divergence, most of the leapfrog's energy error
comes from the normal part, which the split integrator follows exactly."""


class TrajectoryState(NamedTuple):
    """The state of a `TrajectoryLengthAdapter`. Its fields are arguments of `kernels.HMC`.

    Attributes:
        length: The mean integration time.
        jitter: The relative half-width of its uniform distribution.
        stiffness: 1 for the split integrator, and 0 for the leapfrog.
    """

    length: Numbers
    jitter: Numbers
    stiffness: Numbers

    @property
    def is_exact(self) -> Numbers:
        """Whether these trajectories give independent draws from the fitted normal."""
        return (self.stiffness == 1) & (self.length == QUARTER_PERIOD)


class TrajectoryLengthAdapter(Pytree):
    """Sets the integration time to a quarter period, or up to twice that for skewed coordinates.

    Attributes:
        is_exploratory: Whether to select long and varied trajectories for a posterior that is not
            nearly normal. They find its slow directions while the mass matrix is still rough.
    """

    is_exploratory: Numbers = False

    def init_state(self) -> TrajectoryState:
        """Return the trajectories for a posterior of which nothing is known."""
        return TrajectoryState(INITIAL_LENGTH, INITIAL_JITTER, 0.0)

    def update_state(self, state: TrajectoryState, mass_matrix: MassMatrixState) -> TrajectoryState:
        """Fit the trajectories to `mass_matrix`. They are kept if it has never been updated."""
        xp, is_normal = get_namespace(mass_matrix.max_whitened_sd), mass_matrix.is_nearly_normal
        fitted = compute_trajectory(mass_matrix, is_normal)
        length = EXPLORATORY_LENGTH * mass_matrix.typical_whitened_sd
        exploratory = fitted._replace(
            length=xp.minimum(length, MAX_EXPLORATORY_LENGTH), jitter=EXPLORATORY_JITTER
        )
        new = select(self.is_exploratory > is_normal, exploratory, fitted)
        return select(mass_matrix.fisher_divergence[0] == np.inf, state, new)


def compute_trajectory(
    mass_matrix: MassMatrixState, is_normal: Numbers, min_length: float = 0.0
) -> TrajectoryState:
    """Return the trajectories for a converged `mass_matrix`. `min_length` is subject to the cap."""
    max_sd = mass_matrix.max_whitened_sd
    xp, typical = get_namespace(max_sd), TYPICAL_LENGTH * mass_matrix.typical_whitened_sd
    length = xp.maximum(min_length, (max_sd > MIN_SKEWED_SD) * SKEWED_LENGTH * max_sd)
    length = xp.minimum(xp.maximum(length, typical), MAX_LENGTH_RATIO * typical)
    jitter = xp.interp(length / typical, *JITTER_BY_LENGTH_RATIO)
    return select(
        is_normal,
        TrajectoryState(QUARTER_PERIOD, NORMAL_JITTER, 1.0),
        TrajectoryState(length, jitter, _select_stiffness(mass_matrix)),
    )


def _select_stiffness(mass_matrix: MassMatrixState) -> Numbers:
    divergence = mass_matrix.fisher_divergence
    if len(divergence) < MIN_SPLIT_DIMENSION:
        return 0.0
    return 1.0 * (divergence.mean() < MAX_SPLIT_DIVERGENCE)
