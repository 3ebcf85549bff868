"""The blocks of a planned sweep. Each evaluates only the terms of its Markov blanket."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxbayes._jaxpr.flat import trace_function
from jaxbayes._jaxpr.hoisting import attach_gradient, hoist_invariants
from jaxbayes.arrays import Numbers
from jaxbayes.conjugacy import Conditional, IndependentBlocks
from jaxbayes.kernels.base import Info, select
from jaxbayes.kernels.enumeration import Enumeration
from jaxbayes.kernels.gibbs import Block, Chart, Values, Within
from jaxbayes.mcmc.gibbs.user_conditional import UserConditional
from jaxbayes.mcmc.parameterizations import JointDensity
from jaxbayes.pytree import static
from jaxbayes.variates.standard import uniform

MAX_UNSWITCHED_COUNT = 8
"""With more values, a change point's terms are evaluated once for each side, not for each value."""
ROUNDING_MARGIN = 1e-6
"""Keeps rounding from carrying k + u to the next integer."""


class ExactBlock(Block):
    """A draw from a conditional that is proved to be of a standard family, or that a user gave."""

    conditional: Conditional | UserConditional = static()

    def update(
        self, key: Array, log_density: JointDensity, values: Values, memory: Any
    ) -> tuple[Values, Any, Info]:
        return self.conditional.sample(key, values, log_density.arguments), None, {}


class FreezableBlock(Block):
    """A block that can be frozen without another compilation."""

    block: Block
    is_frozen: Numbers

    def init(self, log_density: JointDensity, values: Values) -> Any:
        return self.block.init(log_density, values)

    def update(
        self, key: Array, log_density: JointDensity, values: Values, memory: Any
    ) -> tuple[Values, Any, Info]:
        changed, memory, info = self.block.update(key, log_density, values, memory)
        return (
            select(self.is_frozen, {name: values[name] for name in changed}, changed),
            memory,
            info,
        )


class ConstrainedBlock(Within):
    """A kernel on a dict of the constrained values of the variables in `name`."""

    def chart(self, key: Array, log_density: JointDensity, values: Values) -> Chart:
        graph = log_density.graph
        blanket = [term.log_prob for term in graph.get_markov_blanket(self.name)]
        terms = graph.build_function(blanket, self.name, values, log_density.arguments)
        position = {name: values[name] for name in self.name}
        return Chart(lambda x: sum(map(jnp.sum, terms(x))), position, dict)  # type: ignore[arg-type, return-value]


class UnconstrainedBlock(Within):
    """A kernel on the unconstrained vector of the variables in `name`."""

    needs_gradient: bool = static()
    keeps_derivatives: bool = static()

    def chart(self, key: Array, log_density: JointDensity, values: Values) -> Chart:
        program, data = log_density.program, log_density.arguments
        fixed_values = {name: value for name, value in values.items() if name not in self.name}

        def compute_conditional(fixed: Any, position: Array) -> Array:
            arguments, fixed_values = fixed
            trace = program.trace_unconstrained(position, arguments, fixed_values)
            return (
                JointDensity(program, arguments).sum_blanket(self.name, trace) + trace.log_jacobian
            )

        def get_values(position: Array) -> Values:
            trace = program.trace_unconstrained(position, data, fixed_values)
            return {name: trace.values[name] for name in self.name}

        position, fixed = (
            program.unconstrain(values, data, fixed_values),
            (log_density.arguments, fixed_values),
        )
        function = (
            jax.value_and_grad(compute_conditional, 1)
            if self.needs_gradient
            else compute_conditional
        )
        jaxpr = trace_function(function, fixed, position, keep_derivatives=self.keeps_derivatives)
        body = hoist_invariants(jaxpr, fixed)
        return Chart(attach_gradient(body) if self.needs_gradient else body, position, get_values)


class RowBlock(Within):
    """A kernel on the rows of one variable, in parallel. `name` is its `IndependentBlocks`."""

    def chart(self, key: Array, log_density: JointDensity, values: Values) -> Chart:
        partition: IndependentBlocks = self.name
        graph = log_density.graph
        has_switches = (
            isinstance(self.kernel, Enumeration) and self.kernel.count > MAX_UNSWITCHED_COUNT
        )
        compute_row_densities = partition.build_log_density(
            graph, values, log_density.arguments, has_switches=has_switches
        )
        rows = partition.to_rows(values[partition.name])
        return Chart(
            compute_row_densities, rows, lambda rows: {partition.name: partition.from_rows(rows)}
        )

    def evaluate_support(self, log_density: JointDensity, values: Values) -> Any:
        graph = log_density.graph
        support = graph.get_element_support(self.name.name)
        return graph.evaluate(support, values, log_density.arguments)


class RealRowBlock(RowBlock):
    """A `RowBlock` of real elements, each on its unconstrained scale."""

    def chart(self, key: Array, log_density: JointDensity, values: Values) -> Chart:
        partition, constrained = self.name, super().chart(key, log_density, values)
        support = self.evaluate_support(log_density, values)

        def compute_row_densities(position: Array) -> Array:
            x, log_slopes = support.map_elements(partition.from_rows(position))
            return constrained.log_density(partition.to_rows(x)) + partition.to_rows(
                log_slopes
            ).sum(-1)

        def get_values(position: Array) -> Values:
            return {partition.name: support.map_elements(partition.from_rows(position))[0]}

        return Chart(
            compute_row_densities,
            partition.to_rows(support.unconstrain(values[partition.name])),
            get_values,
        )


class IntegerRowBlock(RowBlock):
    """A `RowBlock` of integers k, through the real number k + u, with u uniform on (0, 1).

    Where the range is finite it is the unit of length, so that one slice can reach every mode.
    """

    def chart(self, key: Array, log_density: JointDensity, values: Values) -> Chart:
        partition, constrained = self.name, super().chart(key, log_density, values)
        support = self.evaluate_support(log_density, values)
        count = partition.to_rows(support.high - support.low + 1.0)
        unit = jnp.where(jnp.isfinite(count), count, 1)

        def to_integer(x: Array) -> Array:
            return jnp.floor(x * unit).astype(int)

        u = jnp.clip(uniform(key, unit.shape), ROUNDING_MARGIN, 1 - ROUNDING_MARGIN)
        return Chart(
            lambda x: constrained.log_density(to_integer(x)),
            (constrained.position + u) / unit,
            lambda x: constrained.values(to_integer(x)),
        )
