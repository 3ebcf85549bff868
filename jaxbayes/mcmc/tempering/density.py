"""A model as parallel tempering evaluates it: the prior and the posterior of a `Replica`."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes import supports
from jaxbayes._jaxpr.flat import trace_function
from jaxbayes._jaxpr.hoisting import hoist_invariants
from jaxbayes.distributions import Distribution
from jaxbayes.kernels.tempering import LogTerms, Replica
from jaxbayes.mcmc.density import ChainDensity, put_arguments
from jaxbayes.mcmc.parameterizations import find_unsampleable_priors
from jaxbayes.model import DensityArguments, LogDensity, Program, Trace, sufficient
from jaxbayes.model.packing import pack, split_vector
from jaxbayes.model.program import sample_distributions
from jaxbayes.model.trace import Values
from jaxbayes.model.unconstrain import set_constrained_values


class TemperedFunctions(NamedTuple):
    """The `kernels.tempering.TemperedDensity` of a program and its arguments."""

    compute_terms: Callable[[Replica], LogTerms]
    sample_prior: Callable[[Array], Replica]
    sample_discrete: Callable[[Array, Array], Replica]
    compute_bounds: Callable[[Replica], tuple[Array, Array]]


class TemperedParameterization:
    """A position is a `Replica`, in the program's own unconstrained coordinates."""

    def __init__(self, program: Program, arguments: DensityArguments) -> None:
        self.program = program
        self._shapes = {name: program.variables[name].shape for name in program.discrete}
        origin = Replica(np.zeros(program.get_dimension()), np.zeros(count_discrete(program), int))
        self._jaxpr = trace_function(self._compute_terms, arguments, origin, keep_derivatives=True)

    def build_function(self, arguments: DensityArguments) -> Any:
        return TemperedFunctions(
            jax.jit(hoist_invariants(self._jaxpr, arguments)),
            functools.partial(self._sample_prior, arguments),
            functools.partial(self._sample_discrete, arguments),
            functools.partial(self._compute_bounds, arguments),
        )

    def compute_recorded(self, position: Replica, arguments: DensityArguments) -> dict[str, Array]:
        return self._trace(arguments, position).recorded

    def _trace(self, arguments: DensityArguments, replica: Replica) -> Trace:
        discrete = split_vector(jnp.asarray(replica.discrete), self._shapes)
        return self.program.trace_unconstrained(
            jnp.asarray(replica.continuous), arguments, discrete
        )

    def _compute_terms(self, arguments: DensityArguments, replica: Replica) -> LogTerms:
        trace = self._trace(arguments, replica)
        log_prior = trace.compute_log_prior() + trace.log_jacobian
        terms = log_prior, trace.sum_terms(self._shapes), log_prior + trace.compute_log_likelihood()
        return LogTerms(*(jnp.asarray(x, float) for x in terms))

    def _sample_prior(self, arguments: DensityArguments, key: Array) -> Replica:
        program = self.program
        indices = {name: index for index, name in enumerate(program.variables)}
        values = program.run_stacked_entries(
            arguments, lambda priors: sample_distributions(key, priors, indices), None, True
        ).parameters
        return Replica(program.unconstrain(values, arguments), self._pack_discrete(values))

    def _sample_discrete(self, arguments: DensityArguments, key: Array, position: Array) -> Replica:
        names = list(self._shapes)
        if not names:
            return Replica(position, self._pack_discrete({}))

        def sample_value(name: str, prior: Distribution) -> Array:
            return prior.sample(jax.random.fold_in(key, names.index(name))).astype(int)

        _, trace = set_constrained_values(
            self.program, position, arguments, {}, names, sample_value
        )
        return Replica(position, self._pack_discrete(trace.values))

    def _compute_bounds(self, arguments: DensityArguments, replica: Replica) -> tuple[Array, Array]:
        priors: Any = self._trace(arguments, replica).distributions
        low, high = (
            pack(
                {
                    name: jnp.broadcast_to(getattr(priors[name].support, end), shape)
                    for name, shape in self._shapes.items()
                }
            )
            for end in ("low", "high")
        )
        return low, high

    def _pack_discrete(self, values: Values) -> Array:
        parts = (jnp.ravel(values[name]).astype(int) for name in self._shapes)
        return jnp.concatenate([jnp.zeros(0, int), *parts])


def build_tempered_density(target: LogDensity) -> ChainDensity[TemperedParameterization]:
    arguments = sufficient.attach_statistics(target)
    parameterization = target.program.get_or_build(
        (TemperedParameterization, *arguments.get_statistics()),
        functools.partial(TemperedParameterization, target.program, arguments),
    )
    return ChainDensity(parameterization, put_arguments(target, parameterization, arguments))


def count_discrete(program: Program) -> int:
    """Return the number of elements of all the discrete parameters."""
    return sum(math.prod(program.variables[name].shape) for name in program.discrete)


def find_unsupported_parameters(target: LogDensity) -> list[str]:
    """Return the discrete parameters that have no reference, or whose total is fixed."""
    unsampleable, has_fixed_total = (
        find_unsampleable_priors(target),
        target.inspect_trace(_find_fixed_totals),
    )
    return [name for name in target.program.discrete if name in (*unsampleable, *has_fixed_total)]


def _find_fixed_totals(trace: Trace) -> list[str]:
    domains = {name: trace.distributions[name].support for name in trace.model.prior}
    return [
        name
        for name, support in domains.items()
        if support.is_discrete and not isinstance(support, supports.IntegerInterval)
    ]
