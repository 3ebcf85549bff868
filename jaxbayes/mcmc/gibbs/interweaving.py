"""Interweaving (Yu and Meng 2011): a second update for a scale that its children constrain.

When the data say little about θ ~ Normal(loc, scale), the scale and θ can each move only a little
given the other. Given z = (θ − loc) / scale instead, the scale moves freely, and carries θ along.
"""

import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbayes import distributions as dist
from jaxbayes import supports
from jaxbayes.adaptation.control_flow import cond, select
from jaxbayes.adaptation.statistics import get_second_half
from jaxbayes.arrays import Numbers
from jaxbayes.conjugacy import FactorGraph
from jaxbayes.errors import format_names
from jaxbayes.kernels.base import Info, Kernel
from jaxbayes.kernels.gibbs import Chart, Values, Within
from jaxbayes.kernels.metrics import DiagonalMetric
from jaxbayes.kernels.point import Point
from jaxbayes.kernels.slice import Slice
from jaxbayes.mcmc import adaptive_kernels
from jaxbayes.mcmc.gibbs.plan import Step
from jaxbayes.mcmc.parameterizations import JointDensity

MAX_AUTOCORRELATION = 0.75
"""A scale is interwoven once its successive draws are found to correlate more than this."""


class InterweavingBlock(Within):
    """A slice of the scalar `name[0]`, with its children `name[1:]` standardized.

    It is disabled while its step size is zero, so that warm-up can turn it on without compiling.
    """

    kernel: Slice

    def chart(self, key: Array, log_density: JointDensity, values: Values) -> Chart:
        (parent, *children), data = self.name, log_density.arguments
        graph = log_density.graph
        support = graph.evaluate(graph.terms[parent].support, values, data)
        nodes = {child: _get_location_scale(graph, child) for child in children}
        frames = graph.build_function(nodes, [parent], values, data, is_in_loop=True)
        blanket = [term.log_prob for term in graph.get_markov_blanket(self.name)]
        terms = graph.build_function(blanket, self.name, values, data, is_in_loop=True)
        z = {name: (values[name] - loc) / scale for name, (loc, scale) in frames(values).items()}

        def transform_children(position: Array) -> tuple[Values, Array]:
            x, log_jacobian = support.constrain(position.reshape(values[parent].shape))
            changed = {parent: x}
            for name, (loc, scale) in frames(changed).items():
                changed[name] = loc + scale * z[name]
                log_jacobian += jnp.sum(jnp.broadcast_to(jnp.log(scale), z[name].shape))
            return changed, log_jacobian

        def compute_conditional(position: Array) -> Array:
            changed, log_jacobian = transform_children(position)
            return sum(map(jnp.sum, terms(changed)), log_jacobian)

        position = jnp.ravel(support.unconstrain(values[parent]))
        return Chart(
            compute_conditional, position, lambda position: transform_children(position)[0]
        )

    def update(
        self, key: Array, log_density: JointDensity, values: Values, memory: Any
    ) -> tuple[Values, Any, Info]:
        def skip_update() -> tuple[Values, Any]:
            position = self.chart(key, log_density, values).position
            return {name: values[name] for name in self.name}, memory._replace(position=position)

        def run_update() -> tuple[Values, Any]:
            return Within.update(self, key, log_density, values, memory)[:2]

        changed, state = lax.cond(self.kernel.step_size > 0, run_update, skip_update)
        return changed, state, {}


def plan_interweaving_steps(graph: FactorGraph, names: tuple[str, ...]) -> Iterator[Step]:
    """A step for each real scalar among some parameters that sets the scale of normal ones."""
    normal = [name for name in names if graph.terms[name].family is dist.Normal]
    for parent in names:
        children = [
            name
            for name in normal
            if _get_location_scale(graph, name)[1] in graph.dependents[parent]
        ]
        reached = graph.get_dependents(children)
        children = [
            name for name in children if reached.isdisjoint(_get_location_scale(graph, name))
        ]
        is_real = isinstance(graph.terms[parent].support, supports.Interval)
        if children and is_real and math.prod(graph.parameters[parent].shape) == 1:
            disabled = Slice(0.0, DiagonalMetric(np.ones(1)))
            adaptive = adaptive_kernels.build_slice(1)._replace(
                kernel=disabled, update=_update_kernel
            )
            reason = (
                f"only if warm-up finds that {parent} is constrained by {format_names(children)}"
            )
            variables = (parent, *children)
            yield Step(
                variables,
                "interwoven slice",
                reason,
                InterweavingBlock(disabled, variables),
                adaptive,
            )


def _get_location_scale(graph: FactorGraph, name: str) -> tuple[Any, Any]:
    return graph.terms[name].slots["loc"], graph.terms[name].slots["scale"]


def _update_kernel(kernel: Slice, draws: Point) -> tuple[Kernel, Numbers]:
    def enable_if_slow() -> tuple[Kernel, Numbers]:
        x = get_second_half(draws.position[..., 0])
        is_slow = 1 - ((x[:, 1:] - x[:, :-1]) ** 2).mean() / (2 * x.var()) > MAX_AUTOCORRELATION
        return select(is_slow, adaptive_kernels.build_slice(1).kernel, kernel), ~is_slow

    return cond(
        kernel.step_size > 0, lambda: adaptive_kernels.update_slice(kernel, draws), enable_if_slow
    )
