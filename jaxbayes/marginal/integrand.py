"""The part of a model's log density that is integrated over the effects, as a vector of terms."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes._jaxpr import primitives
from jaxbayes._jaxpr.flat import FlatJaxpr, Node, Operation, bind_inputs, trace_function
from jaxbayes._jaxpr.hoisting import LoopInvariantSplit
from jaxbayes._jaxpr.linearity import is_affine
from jaxbayes.arrays import Shape, get_real_dtype
from jaxbayes.distributions import Distribution, Markov
from jaxbayes.model import DensityArguments, LogDensity, Program, Trace, Values
from jaxbayes.model.centering import can_be_centered, constrain_centered
from jaxbayes.model.packing import split_vector
from jaxbayes.model.program import Constrained, constrain_parameters
from jaxbayes.supports import IntegerInterval

MAX_TERM_WIDTH = 16
"""The most elements of one parameter that a term may read before that parameter is dense. The cost
of a sparse Hessian is quadratic in this width, and that of a dense border is linear."""

type Effects = Mapping[str, Array]
"""Unconstrained values of continuous effects, or the values of discrete ones, by name."""


class Context(NamedTuple):
    """All that the integrand reads besides the effects.

    Attributes:
        inputs: The leaves of the other parameters and of the density's arguments.
        invariants: Intermediate values that do not depend on the effects.
    """

    inputs: list[Any]
    invariants: list[Array]


class Integrand:
    """log p(observations, effects | other parameters), traced once. It holds no data.

    Args:
        base: The density that has the effects among its parameters. Only its shapes are read.
        names: The effects: all continuous, or all discrete.
        is_centered: Keep the effects of location-scale priors in their own coordinates. Otherwise
            they are standardized, which keeps the derivatives accurate as a scale tends to zero.
    """

    def __init__(self, base: LogDensity, names: tuple[str, ...], is_centered: bool) -> None:
        self.program, self.names = base.program, names
        model = self.program.model
        children = [
            k for k in names if not (is_centered or model.parents(k).isdisjoint(model.prior))
        ]
        self.standardized = [k for k in children if k in base.inspect_trace(_find_location_scale)]
        self.token = object()  # A cache key that does not keep the program alive.
        variables = self.program.variables
        self.is_discrete = variables[names[0]].is_discrete
        self.shapes: dict[str, Shape] = {
            name: variables[name].unconstrained_shape or variables[name].shape for name in names
        }
        self.sizes = {name: math.prod(shape) for name, shape in self.shapes.items()}
        self.size = sum(self.sizes.values())
        self.dependents = find_dependent_priors(self.program, names)
        others = {k: x for k, x in self.program.parameter_shapes.items() if k not in names}
        effects = {
            name: jax.ShapeDtypeStruct(shape, self.program.recorded[name].dtype)
            for name, shape in self.shapes.items()
        }
        self._signature = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)),
            ((others, base.arguments.unpack_constants()), effects),
        )
        total = trace_function(self._compute_total, *self._signature, keep_derivatives=True)
        self._flat = trace_function(_Splitter(total), *self._signature, keep_derivatives=True)
        self._invariants = LoopInvariantSplit(self._flat).residuals

    def trace_model(self, values: Values, arguments: DensityArguments, effects: Effects) -> Trace:
        """The trace of the whole model."""
        if self.is_discrete:
            return self.program.trace_constrained({**values, **effects}, arguments, True)

        def constrain(priors: Mapping[str, Distribution], _: Any) -> dict[str, Constrained]:
            plain = {name: x for name, x in priors.items() if name not in self.standardized}
            results = constrain_parameters(plain, effects)
            for name in (name for name in priors if name not in plain):
                result = constrain_centered(
                    priors[name], effects[name], jnp.zeros_like(effects[name])
                )
                results[name] = result.value, result.log_prior, 0.0
            return results

        return self.program.trace_unconstrained(jnp.zeros(self.size), arguments, values, constrain)

    def bind_context(self, values: Values, arguments: DensityArguments) -> Context:
        """Do the work that does not depend on the effects."""
        others = {k: jnp.asarray(values[k], x.dtype) for k, x in self._signature[0][0].items()}
        inputs = jax.tree.leaves((others, arguments.unpack_constants()))
        known = bind_inputs(self._flat.inputs[0], inputs)
        return Context(inputs, self._flat.evaluate(self._invariants, known))

    def compute_total(self, context: Context, effects: Effects) -> Array:
        """The log of the integrand."""
        return self._evaluate("total", context, effects)

    def compute_terms(self, context: Context, effects: Effects) -> Array:
        """A vector that sums to the total, less `compute_offset`."""
        return self._evaluate("terms", context, effects)

    def compute_offset(self, context: Context) -> Array:
        """The terms that read no effect."""
        return self._evaluate("offset", context, None)

    def split_effects(self, vector: Array) -> dict[str, Array]:
        return split_vector(vector, self.shapes)

    def join_effects(self, effects: Effects) -> Array:
        return jnp.concatenate([effects[name].ravel() for name in self.names])

    def get_indices(self, name: str) -> np.ndarray:
        """The indices of one parameter in the vector of all effects."""
        start = sum(self.sizes[other] for other in self.names[: self.names.index(name)])
        return np.arange(start, start + self.sizes[name])

    @cached_property
    def primitive_trace(self) -> FlatJaxpr:
        """The terms and the bounds of discrete effects, with custom derivatives inlined."""

        def run(fixed: Any, effects: Effects) -> dict[str, Any]:
            priors = (
                self.trace_model(fixed[0], fixed[1], effects).distributions
                if self.is_discrete
                else {}
            )
            supports = {name: x.support for name, x in priors.items() if name in self.names}
            bounds = {
                name: [jnp.asarray(x.low), jnp.asarray(x.high)]
                for name, x in supports.items()
                if isinstance(x, IntegerInterval)
            }
            return {
                "terms": self.compute_terms(self.bind_context(*fixed), effects),
                "bounds": bounds,
            }

        return trace_function(run, *self._signature)

    @cached_property
    def is_quadratic(self) -> bool:
        """Whether it is provably a polynomial of degree 2, for which Laplace's method is exact."""
        flat = self.primitive_trace
        degrees = dict.fromkeys(flat.inputs[1].values(), 1.0)
        for operation in flat.get_required_operations([flat.outputs["terms"]]):
            if degree := _get_degree(operation, degrees):
                degrees |= dict.fromkeys(operation.outputs, degree)
        return not self.is_discrete and degrees.get(flat.outputs["terms"], 0) <= 2

    def _compute_total(self, fixed: Any, effects: Effects) -> Array:
        trace = self.trace_model(fixed[0], fixed[1], effects)
        names = [*self.names, *self.dependents, *trace.likelihood_names]
        return trace.sum_terms(names) + trace.log_jacobian

    def _evaluate(self, output: str, context: Context, effects: Effects | None) -> Array:
        flat = self._flat
        known = bind_inputs((flat.inputs[0], self._invariants), tuple(context))
        known |= {flat.inputs[1][name]: x for name, x in (effects or {}).items()}
        return jnp.asarray(flat.evaluate(flat.outputs[output], known))


def find_dependent_priors(program: Program, names: tuple[str, ...]) -> list[str]:
    """The other parameters whose priors read an effect, and so are part of the integrand."""
    model = program.model
    return [k for k in model.prior if k not in names and not model.parents(k).isdisjoint(names)]


def _find_location_scale(trace: Trace) -> list[str]:
    """A series stays centered: in its innovations, its banded Hessian would be dense."""
    priors = {name: trace.distributions[name] for name in trace.model.prior}
    return [k for k, x in priors.items() if can_be_centered(x) and not isinstance(x, Markov)]


class _Splitter:
    """Undoes the final sums of a traced total, also those inside a joint prior such as a series.

    The total is an affine function of some arrays, the summands. Its gradient gives their weights.
    """

    def __init__(self, flat: FlatJaxpr) -> None:
        self.flat, self.varying = flat, flat.get_dependents(flat.inputs[1].values())
        follows_sum, expanded = set[Node](), set[Node]()
        for operation in flat.operations:
            if self.varying.isdisjoint(operation.inputs) or not _is_affine(operation, self.varying):
                continue
            if _is_long_sum(operation) or not follows_sum.isdisjoint(operation.inputs):
                follows_sum.update(operation.outputs)
            expanded.update(x for x in operation.outputs if x in follows_sum or not x.shape)
        self.summands: list[Node] = []
        stack, visited = [flat.outputs], set[Node]()
        while stack:
            if (node := stack.pop()) in self.varying and node not in visited:
                visited.add(node)
                stack += node.operands if node in expanded else ()
                self.summands += () if node in expanded else [node]

    def __call__(self, fixed: Any, effects: Effects) -> dict[str, Array]:
        flat, known = self.flat, bind_inputs(self.flat.inputs[0], fixed)
        required = flat.get_required_operations([flat.outputs])
        nodes = [x for op in required for x in op.outputs if x not in self.varying]
        known |= bind_inputs(nodes, flat.evaluate(nodes, known))

        def compute_total(summands: list[Array]) -> Array:
            return flat.evaluate(flat.outputs, known | bind_inputs(self.summands, summands))

        zeros = [jnp.zeros(x.shape, x.dtype) for x in self.summands]
        offset, weights = jax.value_and_grad(compute_total)(zeros)
        values = flat.evaluate(self.summands, known | bind_inputs(flat.inputs[1], dict(effects)))
        terms = [(weight * x).ravel() for weight, x in zip(weights, values, strict=True)]
        return {
            "offset": offset,
            "terms": jnp.concatenate(terms or [jnp.zeros(1)], dtype=get_real_dtype()),
            "total": compute_total(values),
        }


def _is_long_sum(operation: Operation) -> bool:
    if operation.name != "reduce_sum":
        return False
    length = math.prod(operation.inputs[0].shape[axis] for axis in operation.params["axes"])
    return length > MAX_TERM_WIDTH or not operation.outputs[0].shape


def _is_affine(operation: Operation, varying: set[Node]) -> bool:
    if any(x in varying and not jnp.issubdtype(x.dtype, jnp.floating) for x in operation.inputs):
        return False
    if operation.name not in primitives.CUSTOM_DERIVATIVES:
        return is_affine(operation, varying)
    (body,) = operation.get_bodies()
    pairs = zip(body.inputs, operation.inputs, strict=True)
    inner = body.get_dependents(node for node, operand in pairs if operand in varying)
    return all(is_affine(op, inner) for op in body.operations if not inner.isdisjoint(op.inputs))


def _get_degree(operation: Operation, degrees: Mapping[Node, float]) -> float:
    """A bound on the polynomial degree of an operation's outputs; infinite if there is none."""
    operands = [degrees.get(node, 0) for node in operation.inputs]
    if not any(operands) or (operation.name == "is_finite" and operands[0] < math.inf):
        return 0
    match operation.name:
        case "mul" | "dot_general":
            return sum(operands)
        case "square":
            return 2 * operands[0]
        case "integer_pow" if operation.params["y"] > 0:
            return operation.params["y"] * operands[0]
        case "triangular_solve" if not operands[0]:
            return operands[1]
        case "optimization_barrier":
            return max(operands)
    return max(operands) if is_affine(operation, degrees) else math.inf
