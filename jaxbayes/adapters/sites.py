"""What an adapter exposes of another library's model."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Protocol

import jax
import numpy as np

from jaxbayes.arrays import Numbers
from jaxbayes.distributions import Distribution
from jaxbayes.distributions.factor import Factor

type Arguments = Mapping[str, Any]
"""The data of the library's model by name. Each is a tracer or the user's own object."""


class Site(NamedTuple):
    """A named variable in one evaluation of a model.

    Attributes:
        result: The distribution of a parameter or an observation, or a derived value.
        observed: The value of an observation.
        dims: The name of each axis of the value, where it has one.
    """

    role: Literal["prior", "likelihood", "derived"]
    result: Distribution | Numbers
    observed: Numbers | None = None
    dims: tuple[str | None, ...] = ()

    @staticmethod
    def from_factor(log_factor: Numbers) -> "Site":
        return Site("likelihood", Factor(log_factor), np.zeros(np.shape(log_factor)))


class Adapter(Protocol):
    """A model of another library, as a JAX function of its data and its parameters."""

    def complete_arguments(self, data: Arguments, ignores_unknown: bool) -> dict[str, Any]:
        """`data` with the model's own defaults. An unknown name is dropped, or is an error."""

    def get_coords(self) -> dict[str, Any]:
        """The labels that the model itself gives its dims."""

    def infer_parameter_shapes(self, arguments: Arguments) -> dict[str, jax.ShapeDtypeStruct]:
        """The shape and dtype of each latent variable."""

    def evaluate_sites(
        self, arguments: Arguments, parameters: Mapping[str, jax.Array]
    ) -> dict[str, Site]:
        """Every site at constrained values of the parameters, in the order of the model."""
