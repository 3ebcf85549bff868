"""The choice of an integration rule for one data set, and its index arrays."""

import math
import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes._jaxpr.flat import bind_inputs
from jaxbayes.arrays import is_traced
from jaxbayes.errors import InputError, format_names
from jaxbayes.marginal.integrand import Integrand
from jaxbayes.marginal.rules import ContinuousRule, DiscreteRule
from jaxbayes.marginal.sparsity import HostEvaluator, find_patterns
from jaxbayes.marginal.structure import Blocks, EffectGraph
from jaxbayes.memory import count_bytes
from jaxbayes.model import DensityArguments
from jaxbayes.pytree import Pytree, static

DEFAULT_NODE_COUNTS = {1: 15, 2: 9, 3: 5}
"""By the size of the largest block. The cost is that of 15, 81 and 125 evaluations of the model."""
MAX_STATE_COUNT = 2**14
"""The most joint states, or quadrature nodes, of one block."""
MAX_CACHED_PLAN_COUNT, MAX_CACHED_BYTES = 16, 2**28


class Plan(Pytree):
    """A rule, with the leaves of the density's arguments that its indices were computed from.

    Attributes:
        leaf_indices: Their indices among the leaves of the arguments, with constants unpacked.
        leaves: Their values.
    """

    rule: ContinuousRule | DiscreteRule
    leaf_indices: tuple[int, ...] = static()
    leaves: tuple[Any, ...]

    def matches(self, arguments: DensityArguments) -> Array | bool:
        """Whether the plan is valid for these arguments. It is traceable."""
        actual = jax.tree.leaves(arguments.unpack_constants())
        pairs = [(actual[k], x) for k, x in zip(self.leaf_indices, self.leaves, strict=True)]
        if is_traced(pairs):
            return jnp.array([jnp.array_equal(*pair, equal_nan=True) for pair in pairs]).all()
        return all(np.array_equal(*pair, equal_nan=True) for pair in pairs)


_plans = OrderedDict[Hashable, Plan]()
_lock = threading.Lock()


def get_plan(integrand: Integrand, arguments: DensityArguments, node_count: int | None) -> Plan:
    """The last plan for this integrand, if the groups are the same, or else a new one."""
    key = integrand.token, node_count
    with _lock:
        plan = _plans.pop(key, None)
    if plan is None or is_traced(arguments) or not plan.matches(arguments):
        plan = _build_plan(integrand, arguments, node_count)
    with _lock:
        _plans[key] = plan
        while (
            len(_plans) > MAX_CACHED_PLAN_COUNT
            or count_bytes([*_plans.values()]) > MAX_CACHED_BYTES
        ):
            _plans.popitem(last=False)
    return plan


def _build_plan(integrand: Integrand, arguments: DensityArguments, node_count: int | None) -> Plan:
    flat = integrand.primitive_trace
    leaves = bind_inputs(flat.inputs[0][1], arguments.unpack_constants())
    host = HostEvaluator(flat, leaves)
    graph = EffectGraph(integrand, find_patterns(host), flat.outputs["terms"].shape[0])
    rule: ContinuousRule | DiscreteRule
    if integrand.is_discrete:
        rule = _build_discrete_rule(integrand, host, graph.find_blocks())
    else:
        rule = _build_continuous_rule(integrand, graph, node_count)
    used = {k: x for k, (node, x) in enumerate(leaves.items()) if node in host.inputs_read}
    return Plan(rule, tuple(used), tuple(map(np.array, used.values())))


def _build_continuous_rule(
    integrand: Integrand, graph: EffectGraph, node_count: int | None
) -> ContinuousRule:
    if integrand.is_quadratic or node_count == 1:
        return ContinuousRule(graph.build_structure(), None, 1)
    blocks = graph.find_blocks()
    node_count = node_count or DEFAULT_NODE_COUNTS.get(blocks.max_size, 1)
    if blocks.max_size * math.log(node_count) > math.log(MAX_STATE_COUNT):
        raise InputError(
            f"Quadrature with node_count={node_count} needs small independent blocks of effects, "
            f"but {format_names(integrand.names)} form a block of {blocks.max_size:,}, whose grid "
            f"exceeds {MAX_STATE_COUNT:,} nodes. Use node_count=1, the Laplace approximation."
        )
    return ContinuousRule(graph.build_structure(), blocks if node_count > 1 else None, node_count)


def _build_discrete_rule(integrand: Integrand, host: HostEvaluator, blocks: Blocks) -> DiscreteRule:
    bounds = []
    for name in integrand.names:
        nodes = host.flat.outputs["bounds"].get(name)
        if not nodes or not host.unknown.isdisjoint(nodes):
            raise InputError(
                f"{name!r} cannot be summed out: its elements must be integers whose range does "
                f"not depend on other parameters. Use jb.sample."
            )
        bounds.append([np.broadcast_to(host.evaluate(x), integrand.shapes[name]) for x in nodes])
        if not np.isfinite(bounds[-1]).all():
            raise InputError(
                f"{name!r} cannot be summed out, because it has infinitely many values. Truncate "
                f"its prior with dist.Truncated, or use jb.sample."
            )
    lower, upper = (np.concatenate([x[k].ravel() for x in bounds]).astype(int) for k in (0, 1))
    radices = np.ones(blocks.max_size, int)
    np.maximum.at(radices, blocks.effect_ranks, upper - lower + 1)
    if np.log(radices).sum() > math.log(MAX_STATE_COUNT + 0.5):
        raise InputError(
            f"{format_names(integrand.names)} cannot be summed out: {blocks.max_size:,} elements "
            f"are coupled, and have more than {MAX_STATE_COUNT:,} joint states. Use "
            f"dist.HiddenMarkov for a chain of states, or jb.sample."
        )
    return DiscreteRule(blocks, lower, upper - lower + 1, tuple(radices.tolist()))
