"""Checks of the arguments, and the words for each way in which a density can be refused."""

from typing import Any

import numpy as np

from jaxbayes import supports
from jaxbayes.arrays import Numbers, get_real_dtype
from jaxbayes.errors import InputError, validate_integer
from jaxbayes.forking import require_live_backend
from jaxbayes.memory import require_memory
from jaxbayes.supports import Support
from jaxbayes.variates import Status
from jaxbayes.variates.common import LogProb

_REFUSALS = {
    Status.NO_MASS: "log_prob is −inf or NaN wherever it was tried. Give the interval on which the "
    "density lies as support=.",
    Status.NOT_A_NUMBER: "log_prob is NaN or +inf next to where the density has mass. Give the "
    "interval on which it is defined as support=, and keep exponentials in it from overflowing.",
    Status.IMPROPER: "The density is not proper: it does not fall fast enough at an end of its "
    "support to have a finite integral. Check the support and the signs in log_prob.",
    Status.NOT_LOG_CONCAVE: "The density is not log-concave, so its tangents do not bound it. Use "
    "jb.inversion, which needs no such thing.",
    Status.UNRESOLVED: "The density is too rough, or too narrow for its distance from zero, to be "
    "resolved in floating point. Centre and scale the variable, or narrow the support.",
}


def refuse(status: Numbers) -> None:
    """Raise the error that belongs to a status, unless it is `OK`."""
    if int(status) != Status.OK:
        raise InputError(_REFUSALS[Status(int(status))])


def check_count(draws: int, seed: int, element_count: int = 1) -> None:
    """The number of draws and the seed must be integers, and this process able to make them."""
    require_live_backend()
    validate_integer("seed", seed, minimum=0)
    draws = validate_integer("draws", draws)
    byte_count = draws * element_count * get_real_dtype().itemsize
    require_memory(byte_count, f"{draws:,} draws", "Request fewer draws.")


def checked_function(name: str, function: Any) -> LogProb:
    """An argument that must be a function."""
    if not callable(function):
        raise InputError(f"{name} must be a function of one value, not {type(function).__name__}.")
    return function


def scalar_support(support: Any) -> Support:
    """One interval, of real numbers or of integers."""
    is_scalar = isinstance(support, Support) and not support.event_ndim
    if not is_scalar or np.ndim(support.low) or np.ndim(support.high):
        raise InputError(f"support must be one interval from jb.supports, not {support!r}.")
    return support


def real_support(support: Any) -> supports.Interval:
    """One interval of real numbers."""
    if not isinstance(scalar_support(support), supports.Interval):
        raise InputError("The support must be of real numbers. For integers, use jb.inversion.")
    return support
