"""Finding the hierarchical parameters of a model, written centered or non-centered."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxbayes._jaxpr import primitives
from jaxbayes._jaxpr.flat import FlatJaxpr, Node, trace_function
from jaxbayes.arrays import broadcasts_to
from jaxbayes.distributions import Markov
from jaxbayes.model.centering import can_be_centered
from jaxbayes.model.log_density import LogDensity
from jaxbayes.model.whitening import can_be_whitened
from jaxbayes.supports import Interval

MIN_EFFECT_COUNT = 16
"""A scale is slowed by all its effects together, so a few are best left as they are written."""
REPEATING = primitives.RELABELINGS | {"gather"}


class Hierarchy(NamedTuple):
    centered: list[str]
    """The parameters whose priors have a location or a scale that other parameters set."""
    scale_parameters: dict[str, list[str]]
    """Each real z that is used as σ · z, with the positive parameters whose product is that σ."""
    series: list[str]
    """The Markov series that are whitened, and so are not among `centered`."""


def find_hierarchy(target: LogDensity) -> Hierarchy:
    program, model, distributions = target.program, target.model, dict[str, Any]()
    children = [name for name in model.prior if any(x in model.prior for x in model.parents(name))]
    if not children and all(x.size < MIN_EFFECT_COUNT for x in program.parameter_shapes.values()):
        return Hierarchy([], {}, [])

    series: list[str] = []

    def run(values: Any, arguments: Any) -> Any:
        trace = program.trace_constrained(values, arguments)
        distributions.update(trace.distributions)
        series.extend(name for name in model.prior if can_be_whitened(distributions[name]))
        return trace.factors

    flat = trace_function(run, program.parameter_shapes, target.arguments, keep_derivatives=True)
    # The states of a series are each other's parents, even if its parameters are constants.
    children = [x for x in model.prior if x in children or isinstance(distributions[x], Markov)]
    centered = dict.fromkeys(name for name in children if can_be_centered(distributions[name]))
    supports = {name: distributions[name].support for name in model.prior if name not in centered}
    return Hierarchy(
        [name for name in centered if name not in series],
        _find_scale_parameters(flat, supports),
        series,
    )


def _find_scale_parameters(flat: FlatJaxpr, supports: Mapping[str, Any]) -> dict[str, list[str]]:
    """A wrong guess would cost only speed: any such pair gives a valid change of coordinates."""
    nodes, scale_parameters = flat.inputs[0], dict[str, list[str]]()
    has_lower_bound = {
        name: support.lower is not None
        for name, support in supports.items()
        if isinstance(support, Interval) and support.upper is None
    }
    names = {nodes[name]: name for name in has_lower_bound}
    for product in (op.outputs[0] for op in flat.operations if op.name == "mul"):
        factors = _find_factors(product, names)
        effects = [name for name in factors if not has_lower_bound[name]]
        if len(effects) == 1 and math.prod(shape := nodes[effects[0]].shape) >= MIN_EFFECT_COUNT:
            scales = [
                k for k in factors if has_lower_bound[k] and broadcasts_to(nodes[k].shape, shape)
            ]
            scale_parameters |= {effects[0]: scales} if scales else {}
    return scale_parameters


def _find_factors(node: Node, names: Mapping[Node, str], depth: int = 6) -> list[str]:
    """The parameters that a value is a multiple of."""
    if node in names:
        return [names[node]]
    operands = node.operands[
        : 2 if node.primitive_name == "mul" else int(node.primitive_name in REPEATING)
    ]
    return [name for x in operands if depth for name in _find_factors(x, names, depth - 1)]
