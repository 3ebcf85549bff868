"""A conservative proof, from a model's trace, that an objective has no second local maximum.

A sum of terms that are concave in the constrained values, on a convex set, has one local maximum
in any coordinates. The log Jacobian of each convex support is concave in those values too. A term
is concave if its family is jointly concave in some arguments, those are affine in the parameters,
and its other arguments are constant.
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxbayes import distributions as dist
from jaxbayes import supports
from jaxbayes._jaxpr import primitives
from jaxbayes._jaxpr.flat import FlatJaxpr, Node, trace_function
from jaxbayes._jaxpr.linearity import is_affine
from jaxbayes.distributions import Distribution
from jaxbayes.model import DensityArguments, LogDensity, Values

VALUE = "value"
CONCAVE_ARGUMENTS: dict[type, list[str]] = {
    **{x: ["value loc"] for x in (dist.Normal, dist.Logistic, dist.Laplace)},
    **{x: ["value"] for x in (dist.Flat, dist.Uniform, dist.HalfNormal)},
    **{x: ["logits", "probs", "logistic(probs)"] for x in (dist.Bernoulli, dist.Binomial)},
    **{x: ["probs"] for x in (dist.Multinomial, dist.Geometric)},
    dist.MultivariateNormal: ["value loc"],
    dist.LogNormal: ["loc"],
    dist.Exponential: ["value", "rate", "exp(rate)"],
    dist.Gamma: ["shape rate", "exp(rate)"],
    dist.Beta: ["alpha beta"],
    dist.Dirichlet: ["concentration"],
    dist.Poisson: ["rate", "log_rate", "exp(rate)"],
    dist.NegativeBinomial: ["exp(mean)"],
    dist.Categorical: ["logits", "probs"],
    dist.OrderedLogistic: ["eta cutpoints"],
}
"""Sets of arguments in which a log density is jointly concave. `exp(rate)` means that it is
concave in z where the rate is exp(z)."""
CONCAVE_WITH_JACOBIAN = dist.Gamma, dist.Beta, dist.Dirichlet
"""Priors whose log density is concave, for any shape, once the log Jacobian is added."""
DISPERSION_FAMILIES: dict[type, tuple[str, str]] = {
    **dict.fromkeys((dist.Normal, dist.Logistic, dist.Laplace, dist.LogNormal), ("loc", "scale")),
    dist.Weibull: ("exp(scale)", "shape"),
    dist.NegativeBinomial: ("exp(mean)", "dispersion"),
}
"""The location and the dispersion of regression likelihoods. A log-concave location-scale family
is concave in (β/σ, 1/σ) (Burridge 1981). The negative binomial is the one entry without a proof:
it is concave in β, and a second maximum in its single dispersion is very rare."""
CONVEX_SUPPORTS = supports.Interval, supports.Simplex, supports.OrderedVector, supports.ZeroSum
MONOTONE = primitives.RELABELINGS | {"exp", "sqrt", "rsqrt", "log"}


@dataclass(frozen=True)
class Term:
    """One log density, with the nodes of its arguments.

    Attributes:
        wrappers: The types around `family`.
        others: The arrays of the wrappers and of the support.
    """

    family: type
    wrappers: frozenset[type]
    arguments: dict[str, Node]
    others: list[Node]


def is_unimodal(target: LogDensity, kind: str, fixed: Collection[str] = ()) -> bool:
    """Whether the objective of this kind, with some parameters fixed, has only one maximum."""
    key = is_unimodal, kind, *sorted(fixed)
    return target.program.get_or_build(key, partial(_prove_unimodal, target, kind, set(fixed)))


def _prove_unimodal(target: LogDensity, kind: str, fixed: set[str]) -> bool:
    program, model = target.program, target.model
    distributions: dict[str, Distribution] = {}

    def get_arguments(values: Values, arguments: DensityArguments) -> Any:
        trace = program.trace_constrained(values, arguments)
        distributions.update(trace.distributions)
        terms = {k: _get_arrays(x, trace.values.get(k, 0.0)) for k, x in distributions.items()}
        return terms, trace.factors

    flat = trace_function(
        get_arguments, program.parameter_shapes, target.arguments, keep_derivatives=True
    )
    nodes, factors = flat.outputs
    free = [name for name in model.prior if name not in fixed]
    graph = _Graph(flat, [flat.inputs[0][name] for name in free])
    if factors or not all(_is_convex(distributions[name].support) for name in free):
        return False
    if any(node in graph.varying for name in free for node in nodes[name][1]):
        return False
    terms = {name: Term(*_unwrap(x)[:2], *nodes[name]) for name, x in distributions.items()}
    names = model.likelihood if kind == "likelihood" else terms
    # An unknown family, such as a `Custom`, may hold the parameters outside its arguments.
    if any(terms[name].family not in CONCAVE_ARGUMENTS | DISPERSION_FAMILIES for name in names):
        return False
    varying = {name: terms[name] for name in names if graph.get_varying_arguments(terms[name])}
    varying = {name: term for name, term in varying.items() if term.family is not dist.Flat}
    if any(node in graph.varying for name in names for node in terms[name].others):
        return False
    if all(
        graph.is_concave(term, kind == "unconstrained" and name in free)
        for name, term in varying.items()
    ):
        return True
    return kind != "unconstrained" and len(varying) == 1 and graph.is_regression(*varying.values())


class _Graph:
    """Which nodes of a trace vary with the free parameters, and which are affine in them."""

    def __init__(self, flat: FlatJaxpr, parameters: list[Node]) -> None:
        self.flat, self.parameters = flat, parameters
        self.varying, self.affine = flat.get_dependents(parameters), set(parameters)
        for operation in flat.operations:
            inputs = [node for node in operation.inputs if node in self.varying]
            if inputs and self.affine.issuperset(inputs) and is_affine(operation, self.varying):
                self.affine.update(operation.outputs)

    def get_varying_arguments(self, term: Term) -> set[str]:
        return {name for name, node in term.arguments.items() if node in self.varying}

    def is_concave(self, term: Term, has_jacobian: bool) -> bool:
        names = self.get_varying_arguments(term)
        # The normalizing constant of a truncation is convex, but censoring keeps concavity.
        allowed: set[type] = {dist.Masked, dist.Weighted}
        allowed |= {dist.Truncated, dist.Ordered} if names == {VALUE} else set()
        allowed |= {dist.Censored} if names == {"loc"} else set()
        is_plain_prior = has_jacobian and names == {VALUE} and not term.wrappers
        if is_plain_prior and term.family in CONCAVE_WITH_JACOBIAN:
            return True
        patterns = (x.split() for x in CONCAVE_ARGUMENTS.get(term.family, ()))
        return term.wrappers <= allowed and any(
            names <= {_parse(x)[1] for x in pattern}
            and all(self._is_linked(term, argument) for argument in pattern)
            for pattern in patterns
        )

    def is_regression(self, term: Term) -> bool:
        """Whether the location is affine, and the dispersion is a scalar parameter of its own."""
        if term.family not in DISPERSION_FAMILIES or term.wrappers - {
            dist.Masked,
            dist.Weighted,
            dist.Censored,
        }:
            return False
        location, dispersion = DISPERSION_FAMILIES[term.family]
        node = term.arguments[name := _parse(location)[1]]
        parameter = self._get_scalar_parameter(term.arguments[dispersion])
        return (
            self.get_varying_arguments(term) <= {name, dispersion}
            and parameter is not None
            and node not in self.flat.get_dependents([parameter])
            and (self._is_linked(term, location) or self._get_scalar_parameter(node) is not None)
        )

    def _is_linked(self, term: Term, argument: str) -> bool:
        link, name = _parse(argument)
        node = term.arguments.get(name)
        if node is None or node not in self.varying:
            return True
        if not link:
            return node in self.affine
        # A constant factor on an exponential, such as an exposure, is an offset.
        passed = primitives.RELABELINGS | ({"mul"} if link == "exp" else set())
        while len(operands := [x for x in node.operands if x in self.varying]) == 1:
            if node.primitive_name not in passed:
                return node.primitive_name == link and operands[0] in self.affine
            (node,) = operands
        return False

    def _get_scalar_parameter(self, node: Node) -> Node | None:
        """Return the scalar parameter of which a node is a monotone function, if any."""
        while node.primitive_name in MONOTONE:
            node = node.operands[0]
        return node if node in self.parameters and not any(n > 1 for n in node.shape) else None


def _parse(argument: str) -> tuple[str, str]:
    """Split `"exp(rate)"` into its link and its name."""
    link, _, name = argument.rstrip(")").rpartition("(")
    return link, name


def _unwrap(distribution: Any) -> tuple[type, frozenset[type], Distribution]:
    wrappers: set[type] = set()
    while isinstance(getattr(distribution, "base", None), Distribution):
        wrappers.add(type(distribution))
        distribution = distribution.base
    return type(distribution), frozenset(wrappers), distribution


def _get_arrays(distribution: Distribution, value: Any) -> tuple[dict[str, Any], list[Any]]:
    """Return the arguments of the innermost family by name, and every other array."""
    base = _unwrap(distribution)[2]
    arguments = {VALUE: value, **base.parameters}
    outer = jax.tree.leaves(distribution, is_leaf=lambda x: x is base)
    named = {id(x) for x in base.parameters.values()}
    others = [x for x in outer if x is not base] + jax.tree.leaves(distribution.support)
    others += [x for x in jax.tree.leaves(base) if id(x) not in named]
    return {k: jnp.asarray(x) for k, x in arguments.items()}, list(map(jnp.asarray, others))


def _is_convex(support: supports.Support) -> bool:
    if isinstance(support, supports.Elementwise):
        return _is_convex(support.element)
    return isinstance(support, CONVEX_SUPPORTS) and not isinstance(support, supports.Circle)
