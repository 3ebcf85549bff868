"""Models, the validation of their data, and their log density."""

from jaxbayes.model.build import build_log_density
from jaxbayes.model.density import Density
from jaxbayes.model.entries import bind
from jaxbayes.model.log_density import LogDensity
from jaxbayes.model.model import Model
from jaxbayes.model.program import Program
from jaxbayes.model.trace import DensityArguments, Trace, Values

type ModelLike = Model | Density | LogDensity
"""The first argument of every top-level call."""

__all__ = [
    "Density",
    "DensityArguments",
    "LogDensity",
    "Model",
    "ModelLike",
    "Program",
    "Trace",
    "Values",
    "bind",
    "build_log_density",
]
