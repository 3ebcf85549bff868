"""The score and the three Fisher informations, as pure functions for `jit`, `vmap` and `grad`."""

from jaxbayes.information.derivatives import (
    along,
    expansion,
    expected,
    observed,
    outer,
    score,
    scores,
)
from jaxbayes.information.families import squared_length

__all__ = [
    "along",
    "expansion",
    "expected",
    "observed",
    "outer",
    "score",
    "scores",
    "squared_length",
]
