"""Choosing an update for each parameter: exact where that is proved, and otherwise a kernel."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxbayes import kernels, supports
from jaxbayes.conjugacy import (
    Conditional,
    FactorGraph,
    NotConjugateError,
    find_independent_blocks,
    prove_conjugacy,
)
from jaxbayes.conjugacy.normal import NormalConditional
from jaxbayes.errors import InputError, format_names
from jaxbayes.mcmc import adaptive_kernels
from jaxbayes.mcmc.adaptive_kernels import AdaptiveKernel
from jaxbayes.mcmc.gibbs import blocks
from jaxbayes.mcmc.gibbs.plan import USER_REASON, Step
from jaxbayes.mcmc.parameterizations import get_graph
from jaxbayes.model import LogDensity

MAX_ENUMERATED_VALUES = 2048
"""An integer with a wider range is sliced, which costs only the logarithm of the range."""
MAX_ARRAY_SIZE = 2**25
"""The maximum size of any array in a step: 256 MB."""
MAX_NORMAL_SIZE = 512
"""A joint normal draw factorizes a matrix of this size in every sweep, in about a millisecond."""
MAX_MERGED_NORMAL_SIZE = 16
"""Normal variables up to this size are drawn together with those that they share a term with."""
MAX_SLICED_DIMENSION = 3
"""Slice sampling takes about six evaluations for each coordinate, so NUTS is faster for more."""
INITIAL_STEP_SIZE = 0.5
"""Suits a whitened conditional."""
NONDIFFERENTIABLE_OPERATIONS = {"while", "pure_callback", "io_callback"}


def plan_default_steps(target: LogDensity, names: tuple[str, ...]) -> list[Step]:
    """Steps for some parameters. They follow from the program, whatever the values of the data."""
    return target.program.get_or_build(
        (plan_default_steps, get_graph(target), names), lambda: list(_generate_steps(target, names))
    )


def _generate_steps(target: LogDensity, names: tuple[str, ...]) -> Iterator[Step]:
    graph, variables = get_graph(target), target.program.variables
    exact, reasons = {}, {}
    for name in names:
        if variables[name].is_discrete:
            yield _plan_discrete_step(target, name)
            continue
        try:
            exact[name] = _validate_cost(prove_conjugacy(graph, name))
        except NotConjugateError as error:
            reasons[name] = str(error)
    for conditional in _merge_normal_blocks(graph, exact):
        touched = dict.fromkeys(use.term.name for use in conditional.uses)
        others = [name for name in touched if name not in conditional.names]
        reason = f"conjugate to {format_names(others)}" if others else "nothing depends on it"
        yield Step(
            conditional.names, f"exact {conditional.family}", reason, blocks.ExactBlock(conditional)
        )
    for group in graph.find_components(reasons):
        reason = "; ".join(f"{name}: {reasons[name]}" for name in group[:3])
        yield _plan_nonconjugate_step(
            target, group, reason if len(group) > 1 else reasons[group[0]]
        )


def _get_size(graph: FactorGraph, name: str) -> int:
    return math.prod(graph.parameters[name].shape)


def _count_observations(graph: FactorGraph, names: tuple[str, ...]) -> int:
    return sum(math.prod(term.log_prob.shape) for term in graph.get_markov_blanket(names))


def _validate_cost(conditional: Conditional) -> Conditional:
    if isinstance(conditional, NormalConditional) and (columns := conditional.column_count) > 1:
        numbers = columns * _count_observations(conditional.graph, conditional.names)
        if columns > MAX_NORMAL_SIZE or numbers > MAX_ARRAY_SIZE:
            raise NotConjugateError(
                f"a joint normal draw of {columns} elements would cost too much"
            )
    return conditional


def _merge_normal_blocks(
    graph: FactorGraph, exact: dict[str, Conditional]
) -> Iterator[Conditional]:
    """An intercept and a slope may be so correlated that drawing them in turn hardly moves them."""
    exact = dict(exact)
    small = [
        name
        for name, conditional in exact.items()
        if isinstance(conditional, NormalConditional)
        and (conditional.row_count == 1 or _get_size(graph, name) <= MAX_MERGED_NORMAL_SIZE)
    ]
    for group in graph.find_components(small):
        try:
            joint = _validate_cost(prove_conjugacy(graph, *group))
        except NotConjugateError:
            continue
        for name in group:
            del exact[name]
        yield joint
    yield from exact.values()


def _plan_discrete_step(target: LogDensity, name: str) -> Step:
    graph = get_graph(target)
    support = graph.get_element_support(name)
    partition = _get_independent_blocks(target, name)
    if not isinstance(support, supports.IntegerInterval):
        raise InputError(
            f"The elements of {name!r} have a fixed total, so they cannot move one at a time. Give "
            f"it a proposal that keeps the total: blocks={{{name!r}: jb.Metropolis(propose, ...)}}."
        )
    bounds = jax.tree.map(lambda end: np.nan if end.constant is None else end.constant, support)
    low, high = np.min(bounds.low), np.max(bounds.high)
    if not high - low < MAX_ENUMERATED_VALUES:
        is_unbounded = np.isinf([low, high]).any()
        reason = (
            "its range is not fixed" if np.isnan(high - low) else "it has too many values to list"
        )
        return plan_slice_step(target, name, "its range has no end" if is_unbounded else reason)
    count = int(high - low + 1)
    at_once = min(max(MAX_ARRAY_SIZE // 8 // _count_observations(graph, (name,)), 1), count)
    block = blocks.RowBlock(kernels.Enumeration(int(low), count, at_once), partition)
    return Step(
        (name,),
        "enumeration" + _describe_order(partition),
        f"it has {count} possible values",
        block,
    )


def _describe_order(partition: Any) -> str:
    return (
        ", in parallel"
        if partition.row_count > 1
        else ", in turn"
        if partition.column_count > 1
        else ""
    )


def is_elementwise(target: LogDensity, names: tuple[str, ...]) -> bool:
    """Whether a group is one variable whose elements can be sliced one by one without loss."""
    graph = get_graph(target)
    support = graph.terms[names[0]].support
    if len(names) > 1 or not isinstance(support, supports.Interval | supports.IntegerInterval):
        return False
    return support.is_discrete or _get_independent_blocks(target, names[0]).column_count == 1


def _get_independent_blocks(target: LogDensity, name: str) -> Any:
    graph = get_graph(target)
    return target.program.get_or_build(
        (find_independent_blocks, graph, name), lambda: find_independent_blocks(graph, name)
    )


def plan_slice_step(target: LogDensity, name: str, reason: str = USER_REASON) -> Step:
    """Slice sampling of the elements of one variable, in parallel where they are independent."""
    partition, support = (
        _get_independent_blocks(target, name),
        get_graph(target).get_element_support(name),
    )
    assert isinstance(support, supports.Interval | supports.IntegerInterval)
    adaptive = adaptive_kernels.build_parallel_slice((partition.row_count, partition.column_count))
    if support.is_discrete and support.lower is not None and support.upper is not None:
        adaptive = AdaptiveKernel(
            "slice", kernels.Slice(step_size=1.0), window_length=adaptive.window_length
        )
    block = (blocks.IntegerRowBlock if support.is_discrete else blocks.RealRowBlock)(
        adaptive.kernel, partition
    )
    return Step((name,), "slice" + _describe_order(partition), reason, block, adaptive)


def plan_kernel_step(
    target: LogDensity, names: tuple[str, ...], adaptive: AdaptiveKernel, reason: str = USER_REASON
) -> Step:
    """The step that applies a kernel to some variables together."""
    if adaptive.is_constrained:
        return Step(
            names,
            adaptive.description,
            reason,
            blocks.ConstrainedBlock(adaptive.kernel, names),
            adaptive,
        )
    if discrete := [name for name in names if target.program.variables[name].is_discrete]:
        raise InputError(
            f"{adaptive.description} cannot move the discrete {format_names(discrete)}. Leave it "
            f"out of blocks, or give it a proposal with jb.Metropolis(propose, ...)."
        )
    block = blocks.UnconstrainedBlock(
        adaptive.kernel, names, adaptive.needs_gradient, adaptive.keeps_derivatives
    )
    return Step(names, adaptive.description, reason, block, adaptive)


def _plan_nonconjugate_step(target: LogDensity, names: tuple[str, ...], reason: str) -> Step:
    if is_elementwise(target, names):
        return plan_slice_step(target, names[0], reason)
    graph, dimension = get_graph(target), adaptive_kernels.get_block_dimension(target, names)
    arrays = [node for term in graph.get_markov_blanket(names) for node, _ in term.arguments]
    operations, reached = graph.jaxpr.get_required_operations(arrays), graph.get_dependents(names)
    is_nondifferentiable = any(
        op.name in NONDIFFERENTIABLE_OPERATIONS and op.outputs[0] in reached for op in operations
    )
    if dimension <= MAX_SLICED_DIMENSION or is_nondifferentiable:
        return plan_kernel_step(target, names, adaptive_kernels.build_slice(dimension), reason)
    return plan_kernel_step(
        target,
        names,
        adaptive_kernels.build_hamiltonian(kernels.NUTS(INITIAL_STEP_SIZE), dimension),
        reason,
    )
