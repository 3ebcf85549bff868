"""The terms of a model whose density has a corner, and their smoothed forms."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxbayes.arrays import Numbers
from jaxbayes.distributions import Laplace, Masked
from jaxbayes.model import Trace


def find_nonsmooth_terms(trace: Trace) -> list[str]:
    """Return the entries whose density has a corner. It is for `LogDensity.inspect_trace`."""
    entries = trace.distributions.items()
    return [name for name, x in entries if type(x.base if type(x) is Masked else x) is Laplace]


def compute_smoothed_log_prob(distribution: Any, x: Array, width: Numbers) -> Array:
    """A Laplace density with its corner rounded, at the location and scale of the base."""
    if type(distribution) is Masked:
        is_observed = distribution.observed != 0
        return jnp.where(
            is_observed,
            compute_smoothed_log_prob(distribution.base, jnp.where(is_observed, x, 0), width),
            0,
        )
    return -jnp.sqrt(((x - distribution.loc) / distribution.scale) ** 2 + width**2) - jnp.log(
        2 * distribution.scale
    )
