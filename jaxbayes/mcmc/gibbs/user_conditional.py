"""A full conditional that the user has derived, and its check against the joint density."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbayes._jaxpr.capture import compute_trace_key
from jaxbayes.arrays import broadcasts_to, get_epsilon
from jaxbayes.conjugacy import get_factor_graph
from jaxbayes.distributions import Distribution
from jaxbayes.errors import InputError, format_suggestion
from jaxbayes.mcmc.density import ChainDensity, Parameterization
from jaxbayes.mcmc.row_mapping import map_rows
from jaxbayes.model import DensityArguments, Program
from jaxbayes.model.entries import Entry
from jaxbayes.model.trace import Values

PROBE_COUNT = 8
"""The draws for each chain. Two determine a constant, and the rest sample the tails."""


@dataclass(frozen=True, eq=False)
class UserConditional:
    """An entry that returns the distribution of one parameter given all the others."""

    program: Program
    name: str
    entry: Entry

    def build_distribution(self, values: Values, data: Any) -> Distribution:
        scope, variable = (
            self.program.trace_constrained(values, data).values,
            self.program.variables[self.name],
        )
        subject = f"The conditional of {self.name!r}"
        for name in set(self.entry.needs) - scope.keys():
            raise InputError(
                f"{subject} needs {name!r}, which the model does not use. "
                f"{format_suggestion(name, scope)}"
            )
        distribution = self.entry(scope)
        if not isinstance(distribution, Distribution):
            raise InputError(
                f"{subject} must return a distribution, not {type(distribution).__name__}."
            )
        if distribution.support.is_discrete != variable.is_discrete:
            raise InputError(
                f"{subject} must be {'discrete' if variable.is_discrete else 'continuous'}."
            )
        return expand_to_shape(distribution, variable.shape, subject)

    def sample(self, key: Array, values: Values, arguments: Any) -> dict[str, Array]:
        return {self.name: self.build_distribution(values, arguments).sample(key)}

    def compute_trace_key(self, arguments: DensityArguments) -> Hashable:
        """Identify what the entry computes with the present values of its outer variables."""

        def compute_log_prob(values: Values, arguments: DensityArguments) -> Array:
            return self.build_distribution(values, arguments).log_prob(values[self.name])

        return compute_trace_key(compute_log_prob, self.program.parameter_shapes, arguments)

    def validate(self, density: ChainDensity, values: Values) -> None:
        """Raise unless the conditional is proportional to the joint density, for every chain.

        They are compared at draws from the conditional, and at the values of two chains, which may
        lie where it wrongly has no mass.
        """
        rows = values, np.roll(values[self.name], 1, 0), np.arange(len(values[self.name]))
        log_p, log_q, size = map_rows(density, self._build_comparison, rows)
        with np.errstate(all="ignore"):
            # Where both densities are zero, the difference is NaN, which passes.
            differences = np.where(np.isnan(log_p), -np.inf, log_p) - log_q
            errors = np.abs(differences - differences[:, :1])
        tolerance = get_epsilon() ** 0.5 * (100 + size + size[:, :1])
        is_wrong = (errors > tolerance) | np.isinf(differences) | np.isnan(log_q)
        if is_wrong.any():
            chain, probe = np.argwhere(is_wrong)[0]
            raise InputError(
                f"The conditional given for {self.name!r} is not the one that the model implies: "
                f"between two values of it, the log joint density changes by "
                f"{log_p[chain, probe] - log_p[chain, 0]:.6g}, but the conditional by "
                f"{log_q[chain, probe] - log_q[chain, 0]:.6g}. Check its formula, or leave "
                f"{self.name!r} out of blocks to have its update planned."
            )

    def _build_comparison(
        self, parameterization: Parameterization, arguments: Any
    ) -> Callable[[Any], tuple[Array, Array, Array]]:
        graph = get_factor_graph(self.program, arguments)
        blanket = [term.log_prob for term in graph.get_markov_blanket([self.name])]

        def compare(row: Any) -> tuple[Array, Array, Array]:
            values, other_value, seed = row
            distribution = self.build_distribution(values, arguments)
            terms = graph.build_function(blanket, [self.name], values, arguments)
            draws = distribution.sample(jax.random.key(seed), PROBE_COUNT)

            def compute_densities(x: Array) -> tuple[Array, Array, Array]:
                parts = jnp.concatenate([term.ravel() for term in terms({self.name: x})])
                return parts.sum(), distribution.log_prob(x).sum(), abs(parts).sum()

            return lax.map(
                compute_densities,
                jnp.concatenate([draws, jnp.stack([values[self.name], other_value])]),
            )

        return compare


def expand_to_shape(
    distribution: Distribution, shape: tuple[int, ...], subject: str
) -> Distribution:
    """A distribution expanded to the shape of a variable."""
    actual, batch_ndim = (
        distribution.batch_shape + distribution.event_shape,
        len(shape) - len(distribution.event_shape),
    )
    if not broadcasts_to(actual, shape) or shape[batch_ndim:] != distribution.event_shape:
        raise InputError(f"{subject} has shape {actual}, but the variable has shape {shape}.")
    return distribution.expand(shape[:batch_ndim])
