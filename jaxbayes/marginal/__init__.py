"""Marginalization: a model without some of its parameters, which are called the effects."""

from jaxbayes.marginal.density import MarginalDensity, marginalize_density
from jaxbayes.marginal.model import MarginalModel, marginalize_parameters

__all__ = ["MarginalDensity", "MarginalModel", "marginalize_density", "marginalize_parameters"]
