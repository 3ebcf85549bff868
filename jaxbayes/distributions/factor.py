"""A term of the log density that is not the density of any variable."""

from typing import ClassVar

import jax

from jaxbayes import supports
from jaxbayes.arrays import Numbers, Shape, as_real
from jaxbayes.distributions.base import Distribution
from jaxbayes.errors import Error
from jaxbayes.supports import Support


class Factor(Distribution):
    """A NumPyro factor or a PyMC potential. Its observation is a placeholder that is never read."""

    log_factor: Numbers

    _domains: ClassVar[dict[str, Support]] = {"log_factor": supports.extended_real}
    _self_checking: ClassVar[tuple[str, ...]] = ("log_factor",)

    def __init__(self, log_factor: Numbers) -> None:
        self._assign(log_factor=as_real(log_factor), expanded=())

    def _log_prob(self, x: Numbers) -> Numbers:
        return self.log_factor

    def _sample(self, key: jax.Array, shape: Shape) -> Numbers:
        raise Error("A factor or potential is not a distribution, so it cannot be drawn from.")
