"""Joint updates of a discrete parameter and the continuous parameters whose priors it selects.

Given a coefficient in its spike, an indicator almost never selects the slab, and the reverse. So
the indicator is proposed together with a new coefficient from the prior that it would select.
"""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbayes import supports
from jaxbayes.distributions import Distribution
from jaxbayes.errors import format_names
from jaxbayes.kernels.base import Info, select
from jaxbayes.kernels.gibbs import Block, Values
from jaxbayes.kernels.tempering import propose_integer
from jaxbayes.mcmc.gibbs.plan import Step
from jaxbayes.mcmc.parameterizations import JointDensity, find_unsampleable_priors, get_graph
from jaxbayes.model import LogDensity
from jaxbayes.pytree import static
from jaxbayes.variates.standard import streams, uniform

MAX_UPDATE_COUNT = 16
"""The elements that are updated in a sweep. Each update evaluates the whole Markov blanket."""
MAX_ELEMENT_COUNT = 256
"""In a larger variable, an element would be updated too rarely to repay the cost."""


class JointMoveBlock(Block):
    """Metropolis-Hastings updates of some elements of `name`, which redraw those of `children`."""

    name: str = static()
    children: tuple[str, ...] = static()

    def update(
        self, key: Array, log_density: JointDensity, values: Values, memory: Any
    ) -> tuple[Values, Any, Info]:
        names, size = (self.name, *self.children), values[self.name].size
        offset = (size * uniform(jax.random.fold_in(key, MAX_UPDATE_COUNT))).astype(int)

        def update_element(step: Array, carry: tuple[Values, Array]) -> tuple[Values, Array]:
            proposal_key, accept_key = streams(jax.random.fold_in(key, step))
            candidate, log_p, log_correction = self._propose(
                proposal_key, log_density, values | carry[0], (offset + step) % size
            )
            is_accepted = jnp.log(uniform(accept_key)) < log_p - carry[1] + log_correction
            return select(is_accepted, ({k: candidate[k] for k in names}, log_p), carry)

        trace = log_density.program.trace_constrained(values, log_density.arguments, True)
        initial = {name: values[name] for name in names}, log_density.sum_blanket(names, trace)
        return lax.fori_loop(0, min(size, MAX_UPDATE_COUNT), update_element, initial)[0], None, {}

    def _propose(
        self, key: Array, log_density: JointDensity, values: Values, index: Array
    ) -> tuple[Values, Array, Array]:
        """Return a candidate, its log density, and log q(old | new) − log q(new | old)."""
        program, arguments = log_density.program, log_density.arguments
        old_priors = program.trace_constrained(values, arguments, True).distributions
        keys = dict(
            zip((self.name, *self.children), streams(key, 1 + len(self.children)), strict=True)
        )
        log_corrections = []

        def get_value(name: str, prior: Distribution) -> Array:
            old = values[name]
            if name == self.name:
                support: Any = prior.support
                proposed = propose_integer(
                    uniform(keys[name], (2,)), old, support.low, support.high
                )
                return jnp.where(np.arange(old.size).reshape(old.shape) == index, proposed, old)
            if name not in self.children:
                return old
            new, old_prior = prior.sample(keys[name]), old_priors[name]
            forward, backward = prior.log_prob(new), old_prior.log_prob(old)
            # An element is redrawn if its prior has changed. The reverse move must see that too.
            is_redrawn = prior.log_prob(old) != backward
            log_ratio = jnp.where(old_prior.log_prob(new) != forward, backward - forward, -jnp.inf)
            log_corrections.append(jnp.where(is_redrawn, log_ratio, 0).sum())
            return jnp.where(is_redrawn[(..., *[None] * len(prior.event_shape))], new, old)

        trace = program.run_entries(arguments, get_value, rejects_failures=True)
        log_p = log_density.sum_blanket((self.name, *self.children), trace)
        return trace.parameters, log_p, jnp.asarray(sum(log_corrections))


def plan_joint_moves(target: LogDensity, names: tuple[str, ...]) -> Iterator[Step]:
    """Yield a step for each integer among `names` on which the priors of continuous ones depend."""
    graph, variables = get_graph(target), target.program.variables
    for name in names:
        is_integer = isinstance(graph.terms[name].support, supports.IntegerInterval)
        if not is_integer or math.prod(variables[name].shape) > MAX_ELEMENT_COUNT:
            continue
        children = tuple(
            child
            for child in names
            if not variables[child].is_discrete
            and graph.terms[child].log_prob in graph.dependents[name]
            and child not in find_unsampleable_priors(target)
        )
        if children:
            reason = f"{name} selects the prior of {format_names(children)}"
            yield Step(
                (name, *children), "joint Metropolis", reason, JointMoveBlock(name, children)
            )
