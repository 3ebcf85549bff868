"""One evaluation of a model, and the only place where its terms are summed."""

from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes._jaxpr.stacking import map_stacked, sum_scalars
from jaxbayes.arrays import Numbers, is_traced
from jaxbayes.distributions import Distribution
from jaxbayes.model.graph import ModelGraph
from jaxbayes.model.packing import pack
from jaxbayes.pytree import Pytree

type Values = Mapping[str, Any]

FACTOR = "log_prob"
"""The name of the single term of a `Density`, which counts as its likelihood."""


class ReducedTerm(Pytree, ABC):
    """A cheaper equivalent of one observation's total log likelihood."""

    @abstractmethod
    def compute_log_likelihood(self, parameters: Values, arguments: "DensityArguments") -> Array:
        """The sum of the observation's log densities."""


class Constants(NamedTuple):
    """The values lifted from a model's trace.

    Attributes:
        scalars: One vector, which is quicker to pass than many numbers; or else a tuple of them.
    """

    scalars: Any = ()
    arrays: tuple[Any, ...] = ()

    def unpack(self) -> "Constants":
        """The same with a tuple of scalars."""
        if isinstance(vector := self.scalars, tuple):
            return self
        scalars = jnp.unstack(vector) if is_traced(vector) else map(np.array, np.array(vector))
        return Constants(tuple(scalars), self.arrays)


class DensityArguments(Pytree):
    """The arrays that a `Program` takes besides the parameters.

    Attributes:
        data: The validated data.
        constants: The numbers in distributions, and the arrays that entries close over.
        statistics: Sufficient statistics, by the name of the observation that they replace.
    """

    data: Any
    constants: Constants = Constants()
    statistics: Mapping[str, ReducedTerm] | None = None

    def replace_data(self, changes: Values) -> "DensityArguments":
        """Other values for some entries of the data, unvalidated. It drops the statistics."""
        return DensityArguments({**self.data, **changes}, self.constants)

    def unpack_constants(self) -> "DensityArguments":
        return self.replace(constants=self.constants.unpack())

    def get_statistics(self) -> Mapping[str, ReducedTerm]:
        return self.statistics or MappingProxyType({})


@dataclass(frozen=True, eq=False)
class Trace:
    """The value of every variable, and every distribution given those values."""

    model: ModelGraph
    arguments: DensityArguments
    values: dict[str, Any]
    distributions: dict[str, Distribution]
    factors: dict[str, Array]
    log_jacobian: Numbers = 0.0
    log_priors: dict[str, Array] = field(default_factory=dict)
    """Computed from unconstrained values, so accurate where a value rounds to a bound."""

    @property
    def parameters(self) -> dict[str, Array]:
        return {name: self.values[name] for name in self.model.prior}

    @property
    def recorded(self) -> dict[str, Array]:
        """The parameters, and the derived values that are not private."""
        public = [name for name in self.model.derived if not name.startswith("_")]
        return self.parameters | {name: self.values[name] for name in public}

    @property
    def likelihood_names(self) -> list[str]:
        return [*self.model.likelihood, *self.factors]

    def get_free_elements(self, names: Collection[str]) -> Array:
        """The constrained elements of some parameters that determine the rest, as one vector."""
        return pack({n: self.distributions[n].support.free_elements(self.values[n]) for n in names})

    def compute_term(self, name: str) -> Array:
        """The log density of one variable given its parents, for each batch element."""
        return self.compute_terms([name])[name]

    def compute_terms(self, names: Collection[str]) -> dict[str, Array]:
        known = ChainMap(self.factors, self.log_priors)
        calls = {k: (self.distributions[k], self.values[k]) for k in names if k not in known}
        terms = map_stacked(lambda distribution, value: distribution.log_prob(value), calls)
        return {name: known[name] if name in known else terms[name] for name in names}

    def sum_terms(
        self, names: Iterable[str], compute_terms: Callable[[list[str]], Values] | None = None
    ) -> Array:
        """The total log density of some variables, from sufficient statistics where there are any.

        Args:
            names: The variables.
            compute_terms: Replaces `Trace.compute_terms`, to weight or smooth the terms.
        """
        statistics, names = self.arguments.get_statistics(), list(names)
        parameters = self.parameters if statistics else {}
        totals = {
            name: statistics[name].compute_log_likelihood(parameters, self.arguments)
            for name in names
            if name in statistics
        }
        others = [name for name in names if name not in totals]
        terms = (compute_terms or self.compute_terms)(others)
        totals |= {name: jnp.sum(x) if jnp.ndim(x) else x for name, x in terms.items()}
        return sum_scalars(totals[name] for name in names)

    def compute_pointwise_log_likelihood(self) -> dict[str, Array]:
        """The log likelihood of each observation. A series has one for each step."""
        series = {
            name: self.distributions[name].compute_pointwise_log_prob(self.values[name])
            for name in self.model.likelihood
            if self.distributions[name].observation_shape
        }
        terms = series | self.compute_terms([x for x in self.likelihood_names if x not in series])
        return {name: terms[name] for name in self.likelihood_names}

    def compute_log_likelihood(self) -> Array:
        return self.sum_terms(self.likelihood_names)

    def compute_log_prior(self) -> Array:
        """The log prior density of the constrained values, without the Jacobian."""
        return self.sum_terms(self.model.prior)

    def compute_log_density(self) -> Array:
        """The joint log density, with the Jacobian of the map that gave the parameters."""
        return self.compute_log_prior() + self.compute_log_likelihood() + self.log_jacobian
