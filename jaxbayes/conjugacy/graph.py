"""A model's joint density as a factor graph: its terms, as nodes of one jaxpr."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxbayes import distributions as dist
from jaxbayes._jaxpr.cpu_rewrites import get_cpu_rules
from jaxbayes._jaxpr.flat import FlatJaxpr, Node, bind_inputs, trace_function
from jaxbayes.conjugacy.lookups import defer_gathers
from jaxbayes.conjugacy.switches import build_switch_rules, materialize_switch
from jaxbayes.model import DensityArguments, Program, Trace, sufficient
from jaxbayes.model.checks import iterate_components
from jaxbayes.model.imputation import Completed
from jaxbayes.model.trace import Values
from jaxbayes.supports import Support


class Term(NamedTuple):
    """One factor of the joint density.

    Attributes:
        name: The entry that it comes from.
        family: The class of its distribution, under any `Masked`.
        slots: That distribution's parameters, with its `"value"` and any `"observed"` mask. Where
            sufficient statistics stand in, each element has the weight of `"count"` observations.
        log_prob: The log density of each batch element.
        support: The support of a parameter, with nodes for its bounds.
        arguments: The arrays that the log density is made from, each with the number of its last
            axes that lie within one batch element. A `Custom` lists only its result.
    """

    name: str
    family: type | None
    slots: dict[str, Node]
    log_prob: Node
    support: Support | None
    arguments: list[tuple[Node, int]]


@dataclass(frozen=True, eq=False)
class FactorGraph:
    """The terms of a model, and the nodes of its jaxpr that depend on each parameter."""

    jaxpr: FlatJaxpr
    terms: dict[str, Term]
    dependents: dict[str, set[Node]]

    @property
    def parameters(self) -> dict[str, Node]:
        return self.jaxpr.inputs[0]

    def get_dependents(self, names: Collection[str]) -> set[Node]:
        """The nodes that depend on any of these parameters."""
        return set().union(*(self.dependents[name] for name in names))

    def get_element_support(self, name: str) -> Any:
        """The support of each element of a parameter, with nodes for its bounds."""
        support = self.terms[name].support
        assert support is not None
        return support.get_element_support()

    def get_markov_blanket(self, names: Collection[str]) -> list[Term]:
        """The terms that change with these parameters: their priors and their children."""
        varying = self.get_dependents(names)
        return [t for t in self.terms.values() if t.log_prob in varying or t.name in names]

    def find_components(self, names: Collection[str]) -> list[tuple[str, ...]]:
        """These parameters, in groups that are independent given all the other parameters."""
        terms_by_name = {
            name: {term.name for term in self.get_markov_blanket([name])} for name in names
        }
        groups: list[tuple[set[str], set[str]]] = []
        for name, terms in terms_by_name.items():
            members = {name}
            for group in [group for group in groups if group[1] & terms]:
                groups.remove(group)
                members, terms = members | group[0], terms | group[1]
            groups.append((members, terms))
        return [tuple(name for name in names if name in members) for members, _ in groups]

    def evaluate(self, outputs: Any, values: Values, data: Any) -> Any:
        """The values of a pytree of nodes."""
        return self.jaxpr.evaluate(outputs, self._bind_inputs(values, data))

    def build_function(
        self,
        outputs: Any,
        names: Collection[str],
        values: Values,
        data: Any,
        is_in_loop: bool = False,
        has_switches: bool = False,
    ) -> Callable[[Values], Any]:
        """A pytree of nodes as a function of some parameters, with the others fixed at `values`.

        What does not depend on those parameters is computed here, once, and not in each call.
        `is_in_loop` is for a function that is called often and never differentiated, and
        `has_switches` for one that is mapped over many values of a change point.
        """
        varying, leaves = self.get_dependents(names), jax.tree.leaves(outputs)
        operations = [
            op for op in self.jaxpr.get_required_operations(leaves) if op.outputs[0] in varying
        ]
        used = dict.fromkeys([*leaves, *(node for op in operations for node in op.inputs)])
        fixed = [node for node in used if node not in varying]
        known = bind_inputs(fixed, self.evaluate(fixed, values, data))
        rules = get_cpu_rules() if is_in_loop else {}
        rules = build_switch_rules(operations, varying, rules) if has_switches else rules

        def evaluate_outputs(changed: Values) -> Any:
            changes = {self.parameters[name]: changed[name] for name in names}
            return jax.tree.map(
                materialize_switch, self.jaxpr.evaluate(outputs, known | changes, rules)
            )

        return evaluate_outputs

    def _bind_inputs(self, values: Values, data: Any) -> Mapping[Node, Any]:
        known = {self.parameters[name]: value for name, value in values.items()}
        return known | bind_inputs(self.jaxpr.inputs[1], data)


def get_factor_graph(program: Program, arguments: DensityArguments) -> FactorGraph:
    """The graph of a program. It depends on the shape of the data, not on their values.

    Sufficient statistics among the `arguments` replace their observations.
    """
    statistics = arguments.get_statistics()
    return program.get_or_build(
        (FactorGraph, *statistics), lambda: _build_graph(program, arguments)
    )


def _build_graph(program: Program, arguments: Any) -> FactorGraph:
    metadata: dict[str, tuple[str, type | None, tuple[int, ...]]] = {}

    def compute_outputs(values: Values, arguments: Any) -> dict[str, Any]:
        trace, results = program.trace_constrained(values, arguments, rejects_failures=True), {}
        for name in [*trace.distributions, *trace.factors]:
            is_reduced = name in arguments.get_statistics()
            terms = (
                _iterate_reduced_terms(values, name, arguments)
                if is_reduced
                else [_build_term(trace, name)]
            )
            for k, term in enumerate(terms):
                key, (arrays, ranks) = name + "′" * k, zip(*term.arguments, strict=True)
                metadata[key] = name, term.family, ranks
                results[key] = term.slots, term.log_prob, term.support, arrays
        return results

    jaxpr, terms = (
        defer_gathers(trace_function(compute_outputs, program.parameter_shapes, arguments)),
        {},
    )
    for key, (name, family, ranks) in metadata.items():
        *nodes, arrays = jaxpr.outputs[key]
        terms[key] = Term(name, family, *nodes, list(zip(arrays, ranks, strict=True)))  # type: ignore[call-arg]
    return FactorGraph(
        jaxpr, terms, {name: jaxpr.get_dependents([x]) for name, x in jaxpr.inputs[0].items()}
    )


def _build_term(trace: Trace, name: str) -> Term:
    """A term with arrays instead of nodes."""
    log_prob: Any = trace.compute_term(name)
    support = trace.distributions[name].support if name in trace.model.prior else None
    return Term(
        name,
        *_get_slots(trace, name),
        log_prob,
        support,
        _get_arguments(trace, name) or [(log_prob, 0)],
    )


def _iterate_reduced_terms(
    values: Values, name: str, arguments: DensityArguments
) -> Iterator[Term]:
    """Normal terms for the reduced residuals. The common ones share the count of all the rows."""
    statistics: Any = arguments.get_statistics()[name]
    reduction = statistics.reduction
    parts, scale = reduction.compute_residuals(values, arguments, statistics)
    for loc, count in zip(parts, (reduction.rows / parts[0].size, 0.0), strict=False):
        slots = {
            "value": jnp.zeros(loc.shape),
            "loc": loc,
            "scale": scale,
            "count": jnp.array(count),
        }
        log_prob: Any = sufficient.compute_normal_log_prob(loc**2, scale, count)
        yield Term(name, dist.Normal, slots, log_prob, None, [(loc, 0), (scale, 0)])


def _get_slots(trace: Trace, name: str) -> tuple[type | None, dict[str, Any]]:
    if name in trace.factors:
        return None, {}
    distribution, slots = (
        trace.distributions[name],
        {"value": jnp.asarray(trace.values[name], float)},
    )
    if isinstance(distribution, Completed):
        slots["value"], distribution = jnp.asarray(distribution.values, float), distribution.base
    if isinstance(distribution, dist.Masked):
        slots["observed"], distribution = distribution.observed != 0, distribution.base
    slots |= distribution.parameters
    if "log_rate" in slots:
        slots["rate"] = jnp.exp(slots.pop("log_rate"))
    return type(distribution), slots


def _get_arguments(trace: Trace, name: str) -> list[tuple[Any, int]]:
    """A family's batch elements are independent, whatever loops its formula may take."""
    if name in trace.factors:
        return []
    results, extra_ndim = [(trace.values[name], len(trace.distributions[name].event_shape))], 0
    for distribution in iterate_components(trace.distributions[name]):
        if isinstance(distribution, dist.Custom | dist.Flat) or not _is_builtin_family(
            distribution
        ):
            return []
        domains = distribution.parameter_supports
        results += [
            (x, domains[key].event_ndim + extra_ndim) for key, x in distribution.parameters.items()
        ]
        extra_ndim += isinstance(distribution, dist.Mixture | dist.Ordered)
    return results


def _is_builtin_family(distribution: dist.Distribution) -> bool:
    """A user's subclass may hold arrays that it does not list among its parameters."""
    return getattr(dist, type(distribution).__name__, None) is type(distribution)
