"""The integral of a smooth function that falls from its value at one end, in log space."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from jaxbayes.arrays import Numbers, as_real
from jaxbayes.special.elementary import log_sum_exp

LOG_DECAY = 40.0
"""An integrand may be cut off where its logarithm has fallen by this much: e⁻⁴⁰ is 4e-18."""
NODE_COUNT = 32
"""This many nodes integrate exp(−40 t) and exp(−40 t²) over (0, 1) to rounding error."""


def compute_log_average(log_integrand: Callable[[Numbers], Numbers], width: Numbers) -> Numbers:
    """The log of the mean of a function over (0, width), by Gauss-Legendre quadrature.

    `log_integrand` takes offsets of shape `width.shape + (NODE_COUNT,)`.
    """
    nodes, weights = np.polynomial.legendre.leggauss(NODE_COUNT)
    offsets = jnp.asarray(width)[..., None] * as_real((nodes + 1) / 2)
    return log_sum_exp(log_integrand(offsets), as_real(weights)) - math.log(2)
