"""The parameterizations of gradient-free kernels and Gibbs sweeps."""

import functools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import numpy as np
from jax import Array

from jaxbayes._jaxpr.cost import estimate_cost
from jaxbayes._jaxpr.flat import trace_function
from jaxbayes._jaxpr.hoisting import get_varying_operations, hoist_invariants
from jaxbayes.conjugacy import FactorGraph, find_independent_blocks, get_factor_graph
from jaxbayes.distributions import Distribution
from jaxbayes.errors import Error
from jaxbayes.kernels.base import LogDensityFunction
from jaxbayes.mcmc.density import ChainDensity, Parameterization
from jaxbayes.model import DensityArguments, LogDensity, Program, Trace, sufficient
from jaxbayes.model.trace import Values


class GradientFreeParameterization(Parameterization, Protocol):
    """A parameterization in which any kernel can be initialized."""

    def convert_position(
        self, position: Array, discrete: Values, arguments: DensityArguments
    ) -> Any:
        """Return the kernel's position for an unconstrained vector and discrete values."""


class UnconstrainedParameterization:
    """A position is the program's flat, unconstrained vector.

    Hoisting inlines custom derivatives, so the density is differentiable only if
    `keeps_derivatives`.

    Attributes:
        cost: The cost of one evaluation, in the units of `_jaxpr.cost`.
    """

    def __init__(
        self, program: Program, arguments: DensityArguments, keeps_derivatives: bool
    ) -> None:
        self.program = program
        self._jaxpr = trace_function(
            lambda arguments, position: program.compute_log_density(position, arguments),
            arguments,
            np.zeros(program.get_dimension()),
            keep_derivatives=keeps_derivatives,
        )
        self.cost = estimate_cost(get_varying_operations(self._jaxpr))

    def build_function(self, arguments: DensityArguments) -> LogDensityFunction:
        return jax.jit(hoist_invariants(self._jaxpr, arguments))

    def compute_recorded(self, position: Array, arguments: DensityArguments) -> dict[str, Array]:
        return self.program.trace_unconstrained(position, arguments).recorded

    def convert_position(
        self, position: Array, discrete: Values, arguments: DensityArguments
    ) -> Array:
        return position


@dataclass(frozen=True, eq=False)
class JointDensity:
    """The log density of constrained values. A Gibbs block evaluates only some of its terms."""

    program: Program
    arguments: DensityArguments

    @property
    def graph(self) -> FactorGraph:
        return get_factor_graph(self.program, self.arguments)

    def __call__(self, values: Values) -> Array:
        trace = self.program.trace_constrained(values, self.arguments, rejects_failures=True)
        return trace.compute_log_density()

    def sum_blanket(self, names: Collection[str], trace: Trace) -> Array:
        """Sum the terms that depend on `names`. Unlike `graph`, this keeps custom derivatives."""
        return trace.sum_terms(
            dict.fromkeys(term.name for term in self.graph.get_markov_blanket(names))
        )


@dataclass(frozen=True, eq=False)
class ConstrainedParameterization:
    """A position is a dict of constrained values, including the discrete ones."""

    program: Program

    def build_function(self, arguments: DensityArguments) -> JointDensity:
        return JointDensity(self.program, arguments)

    def compute_recorded(self, position: Values, arguments: DensityArguments) -> dict[str, Array]:
        return self.program.trace_constrained(position, arguments).recorded

    def convert_position(
        self, position: Array, discrete: Values, arguments: DensityArguments
    ) -> Values:
        return self.program.trace_unconstrained(position, arguments, discrete).parameters


def build_unconstrained_density(
    target: LogDensity, keeps_derivatives: bool = False
) -> ChainDensity[UnconstrainedParameterization]:
    arguments = sufficient.attach_statistics(target)
    parameterization = target.program.get_or_build(
        (UnconstrainedParameterization, keeps_derivatives, *arguments.get_statistics()),
        functools.partial(
            UnconstrainedParameterization, target.program, arguments, keeps_derivatives
        ),
    )
    return ChainDensity(parameterization, arguments)


def build_constrained_density(target: LogDensity) -> ChainDensity[ConstrainedParameterization]:
    program, arguments = target.program, sufficient.attach_statistics(target)
    if (statistics := arguments.get_statistics()) and not program.get_or_build(
        (_preserves_independence, *statistics),
        functools.partial(_preserves_independence, program, arguments),
    ):
        arguments = target.arguments
    parameterization = program.get_or_build(
        (ConstrainedParameterization, *arguments.get_statistics()),
        functools.partial(ConstrainedParameterization, program),
    )
    return ChainDensity(parameterization, arguments, hoists_step=True)


def get_graph(target: LogDensity) -> FactorGraph:
    """Return the graph of the terms that a Gibbs sweep evaluates."""
    return get_factor_graph(target.program, build_constrained_density(target).arguments)


def find_unsampleable_priors(target: LogDensity) -> list[str]:
    """Return the parameters whose priors are improper, or have no `sample`."""
    return target.inspect_trace(_find_unsampleable_priors)


def _find_unsampleable_priors(trace: Trace) -> list[str]:
    def can_sample(prior: Distribution) -> bool:
        try:
            jax.eval_shape(prior.sample, jax.random.key(0))
        except Error:
            return False
        return prior.is_proper

    return [name for name in trace.model.prior if not can_sample(trace.distributions[name])]


def _preserves_independence(program: Program, arguments: DensityArguments) -> bool:
    """Sufficient statistics may couple elements that the plain terms show to be independent."""
    plain = get_factor_graph(program, arguments.replace(statistics=None))
    reduced = get_factor_graph(program, arguments)
    return all(
        find_independent_blocks(reduced, k).row_count >= find_independent_blocks(plain, k).row_count
        for k in program.variables
    )
