"""A trace that later changes to outer variables cannot alter, and a key that identifies it.

The text of a jaxpr is not such a key: it omits derivative rules, callbacks and nested constants.
"""

import hashlib
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxbayes._jaxpr import equinox, primitives
from jaxbayes._jaxpr.config import allow_promotion, bypass_trace_cache
from jaxbayes._jaxpr.flat import FlatJaxpr, Node, Operation, bind_inputs, trace_function
from jaxbayes._jaxpr.solvers import SolverReplay
from jaxbayes.arrays import is_random_key, is_traced
from jaxbayes.pytree import Pytree, static

CAPTURED_ORDER = 2
"""The order up to which `custom_jvp` rules are captured: enough for a Hessian."""

ARITHMETIC = frozenset({"add", "sub", "mul", "div"})
"""A real scalar that only these primitives read becomes an argument of a captured function."""

_JAX, _PACKAGE = os.path.dirname(jax.__file__), os.path.dirname(os.path.dirname(__file__))
_TRUSTED_PATHS = (
    *(os.path.join(_JAX, "_src", name) for name in ("numpy", "scipy", "nn", "lax/other.py")),
    *(os.path.join(_PACKAGE, x) for x in ("special", "distributions", "information", "structural")),
)
"""Derivative rules defined here read no outer variable, so their location identifies them."""


class NotCapturableError(Exception):
    """A function has state that a trace cannot hold, such as a rule that closes over a tracer."""


class FrozenJaxpr:
    """An immutable flat jaxpr. Two are equal if they compute the same function and derivatives.

    Constants that are not among the inputs count by value, and callbacks by identity.
    """

    def __init__(
        self,
        flat: FlatJaxpr,
        input_names: Mapping[Node, Hashable] | None = None,
        order: int = CAPTURED_ORDER,
        parameters: Any = None,
    ) -> None:
        """Takes ownership of `flat`, which must have been traced with `keep_derivatives`.

        `parameters` is a pytree of the inputs that algorithms vary. By default, all of them.
        """
        self.flat, self.parameters = flat, flat.inputs if parameters is None else parameters
        inputs = jax.tree.leaves(flat.inputs)
        names: dict[Node, Hashable] = {
            node: ((input_names or {}).get(node, index), node.shape, node.dtype)
            for index, node in enumerate(inputs)
        }

        def get_name(node: Node) -> Hashable:
            if node not in names:
                node.constant, names[node] = _freeze_constant(node.constant)
            return names[node]

        keys = []
        for index, operation in enumerate(flat.operations):
            operation.equation, key = _freeze_equation(operation.equation, order)
            keys.append((key, *map(get_name, operation.inputs)))
            names.update({node: (index, k) for k, node in enumerate(operation.outputs)})
        outputs, structure = jax.tree.flatten(flat.outputs)
        self.key = tuple(keys), tuple(map(get_name, outputs)), structure
        self._hash = hash(self.key)

    @cached_property
    def replay(self) -> SolverReplay:
        """Runs the operations."""
        return SolverReplay(self.flat, jax.tree.leaves(self.parameters))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, FrozenJaxpr) and self.key == other.key)


class CapturedFunction(Pytree):
    """A traced function as a pytree: what it closed over are leaves, and the rest is static."""

    jaxpr: FrozenJaxpr = static()
    constants: tuple[Any, ...]

    @property
    def inputs(self) -> Any:
        """A node for each leaf of the arguments."""
        return self.jaxpr.flat.inputs[1]

    def __call__(self, *arguments: Any) -> Any:
        flat = self.jaxpr.flat
        known = bind_inputs(flat.inputs, (self.constants, arguments))
        known = {node: convert_input(flat, node, value) for node, value in known.items()}
        required = flat.get_required_operations(jax.tree.leaves(flat.outputs), known, True)
        self.jaxpr.replay.run(required, known, rejects_failures=False)
        return jax.tree.map(lambda node: known.get(node, node.constant), flat.outputs)


def capture_function(
    function: Callable[..., Any], *arguments: Any, order: int = CAPTURED_ORDER
) -> CapturedFunction:
    """Trace a function for arguments, or their shapes, with the present outer variables."""

    def is_lifted(node: Node) -> bool:
        if node.shape or is_traced(node.constant):
            return True
        users = {operation.name for operation in flat.get_users(node)}
        return _is_inexact(node) and users <= ARITHMETIC

    with bypass_trace_cache():
        flat = trace_function(lambda *x: function(*x), *arguments, keep_derivatives=True)
        lifted = list(filter(is_lifted, get_constant_nodes(flat)))
        constants = tuple(map(take_constant, lifted))
        flat = FlatJaxpr((lifted, flat.inputs), flat.operations, flat.outputs)
        return CapturedFunction(FrozenJaxpr(flat, order=order), constants)


def compute_trace_key(function: Callable[..., Any], *arguments: Any) -> Hashable:
    """A value that is equal for two functions only if they now compute the same thing."""
    try:
        captured = capture_function(function, *arguments)
        return captured.jaxpr, tuple(_freeze_constant(x)[1] for x in captured.constants)
    except NotCapturableError:
        return object()


def get_constant_nodes(flat: FlatJaxpr) -> list[Node]:
    nodes = [*(x for op in flat.operations for x in op.inputs), *jax.tree.leaves(flat.outputs)]
    return [node for node in dict.fromkeys(nodes) if node.constant is not None]


def take_constant(node: Node) -> Any:
    """Turn a constant node into an input, and return a copy of its value."""
    value, node.constant = node.constant, None
    if node.is_reference:
        raise NotCapturableError("It closes over a mutable array.")
    return value if isinstance(value, jax.Array) else np.array(value, node.dtype)


def accepts_dtype(flat: FlatJaxpr, node: Node, dtype: Any) -> bool:
    """Whether an input may have a wider kind of dtype, because every use converts it to one."""
    return all(
        operation.name == "convert_element_type" and not is_wider(dtype, operation.outputs[0].dtype)
        for operation in flat.get_users(node)
    )


def is_wider(first: Any, second: Any) -> bool:
    """Whether one dtype is of a later kind than another, in the order bool, integer, inexact."""
    ranks = [
        jnp.issubdtype(x, jnp.number) + jnp.issubdtype(x, jnp.inexact) for x in (first, second)
    ]
    return ranks[0] > ranks[1]


def convert_input(flat: FlatJaxpr, node: Node, value: Any) -> Any:
    """A value in the dtype for which an input was traced, unless that would round it needlessly."""
    value = value if hasattr(value, "dtype") else np.asarray(value)
    if value.dtype == node.dtype:
        return value
    is_kept = is_wider(value.dtype, node.dtype) and accepts_dtype(flat, node, value.dtype)
    return value if is_kept else value.astype(node.dtype)


def _is_inexact(value: Any) -> bool:
    return jnp.issubdtype(value.dtype, jnp.inexact)


def _freeze_constant(value: Any) -> tuple[Any, Hashable]:
    """A copy of a constant, and its key."""
    if is_traced(value) or isinstance(value, jax.Ref):
        raise NotCapturableError("A derivative rule or a nested function closes over a tracer.")
    if isinstance(value, int | float | complex):
        return value, (repr(value), getattr(value, "dtype", None))
    array = np.asarray(jax.random.key_data(value) if is_random_key(value) else value, order="C")
    content = array.tobytes() if array.size < 8 else hashlib.sha256(array).digest()
    key = value.dtype, array.shape, content
    is_mutable = not isinstance(value, jax.Array) and (array.ndim or array.base is not None)
    return (np.array(array) if is_mutable else value), key


def _freeze_equation(equation: core.JaxprEqn, order: int) -> tuple[core.JaxprEqn, Hashable]:
    if equation.primitive.name in primitives.CUSTOM_DERIVATIVES:
        return _freeze_custom_derivative(equation, order)
    frozen = {name: _freeze_param(value, order) for name, value in equation.params.items()}
    if equation.primitive.name == "pure_callback":
        callback, method = equation.params["callback"], equation.params["vmap_method"]
        frozen["callback"] = callback, equinox.get_callback_key(frozen["callback"][1])
        frozen["vmap_method"] = (method or "sequential",) * 2  # JAX's default raises under vmap.
    if any(value is not equation.params[name] for name, (value, _) in frozen.items()):
        equation = equation.replace(params={name: value for name, (value, _) in frozen.items()})
    params = tuple((name, key) for name, (_, key) in frozen.items())
    return equation, (equation.primitive, params, equation.ctx)


def _freeze_param(value: Any, order: int) -> tuple[Any, Hashable]:
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        return _freeze_nested_jaxpr(value, order)
    if isinstance(value, tuple | list) and value:
        items, keys = zip(*(_freeze_param(item, order) for item in value), strict=True)
        if any(new is not old for new, old in zip(items, value, strict=True)):
            value = getattr(type(value), "_make", type(value))(items)
        return value, keys
    if isinstance(value, float | np.ndarray | jax.Array):
        return value, _freeze_constant(value)[1]
    try:
        hash(value)
    except TypeError:
        return value, object()  # Equal to nothing else, so the trace is never shared.
    return value, value


def _freeze_nested_jaxpr(jaxpr: Any, order: int) -> tuple[Any, Hashable]:
    constants = [_freeze_constant(value) for value in jaxpr.consts]
    equations = [_freeze_equation(equation, order) for equation in jaxpr.eqns]
    variables = [*jaxpr.constvars, *jaxpr.invars]
    indices = {variable: index for index, variable in enumerate(variables)}
    for equation in jaxpr.eqns:
        indices.update((x, index) for index, x in enumerate(equation.outvars, len(indices)))

    def get_names(atoms: Sequence[Any]) -> Hashable:
        return tuple(
            _freeze_constant(x.val)[1] if isinstance(x, core.Literal) else indices[x] for x in atoms
        )

    key = (
        tuple(variable.aval for variable in variables),
        tuple(key for _, key in constants),
        tuple((key, get_names(equation.invars)) for equation, key in equations),
        get_names(jaxpr.outvars),
    )
    if any(new is not old for (new, _), old in zip(equations, jaxpr.eqns, strict=True)):
        jaxpr = jaxpr.replace(eqns=[equation for equation, _ in equations])
    if constants:
        jaxpr = jaxpr.replace(consts=[value for value, _ in constants])
    return jaxpr, key


def _freeze_custom_derivative(
    equation: core.JaxprEqn, order: int
) -> tuple[core.JaxprEqn, Hashable]:
    """JAX runs a derivative rule only when it differentiates. A user's rule is traced now."""
    params, is_jvp = equation.params, equation.primitive.name == "custom_jvp_call"
    # Equinox's loops differentiate their bodies, so the rules in those are part of the key.
    is_derived = equinox.is_trusted_rule(equation)
    primal, primal_key = _freeze_nested_jaxpr(params["call_jaxpr"], order if is_derived else 0)
    rule = params["jvp_jaxpr_fun" if is_jvp else "bwd"]
    sources = primal.debug_info.func_src_info, rule.debug_info.func_src_info
    equation = equation.replace(params=params | {"call_jaxpr": primal})
    is_trusted = all(x.partition(" at ")[2].startswith(_TRUSTED_PATHS) for x in sources)
    if order <= 0 or is_trusted or is_derived:
        return equation, (equation.primitive, primal_key, sources[1])
    if params["symbolic_zeros"]:  # Its trace depends on which inputs are differentiated.
        return equation, object()

    types: list[Any] = [x.aval for x in equation.invars]
    avals = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in types]
    # The first operands are what the function closes over, for which a rule has no derivative.
    indices = [k for k in range(params["num_consts"], len(avals)) if _is_inexact(avals[k])]
    call = _CustomCall(core.jaxpr_as_fun(primal), Operation(equation, [], []).apply, avals, indices)
    try:
        function, rules = call.capture_jvp(order - 1) if is_jvp else call.capture_vjp()
    except Exception as error:  # Any error in the rule recurs if the user's own function is used.
        raise NotCapturableError("A derivative rule cannot be traced on its own.") from error
    keys = tuple((x.jaxpr, *(_freeze_constant(c)[1] for c in x.constants)) for x in rules)
    with allow_promotion():
        (replacement,) = jax.make_jaxpr(function)(*avals).eqns
    return equation.replace(params=replacement.params), (equation.primitive, primal_key, keys)


class _CustomCall(NamedTuple):
    """A call with a custom derivative. Its methods give an equivalent function with traced rules.

    Attributes:
        primal: The call without its rule.
        original: The call with it.
        indices: The operands that the rule differentiates by.
    """

    primal: Callable[..., Any]
    original: Callable[..., Any]
    avals: list[jax.ShapeDtypeStruct]
    indices: list[int]

    def capture_jvp(self, order: int) -> tuple[Callable[..., Any], list[CapturedFunction]]:
        def compute_jvp(primals: Sequence[Any], tangents: list[Any]) -> Any:
            return jax.jvp(partial(self._call, primals), self._select(primals), tangents)

        rule = capture_function(compute_jvp, self.avals, self._select(self.avals), order=order)
        function = jax.custom_jvp(lambda *x: self.primal(*x))
        function.defjvp(lambda primals, tangents: rule(primals, self._select(tangents)))
        return function, [rule]

    def capture_vjp(self) -> tuple[Callable[..., Any], list[CapturedFunction]]:
        def run_forward(*primals: Any) -> Any:
            def split_outputs(*selected: Any) -> Any:
                outputs = self._call(primals, *selected)
                return list(filter(_is_inexact, outputs)), outputs

            _, pullback, outputs = jax.vjp(split_outputs, *self._select(primals), has_aux=True)
            residuals, structure = jax.tree.flatten(pullback)
            structures.append(structure)
            return outputs, residuals

        def run_backward(residuals: list[Any], cotangents: list[Any]) -> Any:
            return jax.tree.unflatten(structures.pop(), residuals)(cotangents)

        def apply_backward(residuals: list[Any], cotangents: list[Any]) -> tuple[Any, ...]:
            results = backward(residuals, list(filter(_is_inexact, cotangents)))
            return tuple(
                map(dict(zip(self.indices, results, strict=True)).get, range(len(self.avals)))
            )

        structures: list[Any] = []
        forward = capture_function(run_forward, *self.avals, order=0)
        outputs, residuals = jax.eval_shape(forward, *self.avals)
        cotangents = list(filter(_is_inexact, outputs))
        backward = capture_function(run_backward, residuals, cotangents, order=0)
        function = jax.custom_vjp(lambda *x: self.primal(*x))
        function.defvjp(lambda *x: forward(*x), apply_backward)
        return function, [forward, backward]

    def _select(self, values: Sequence[Any]) -> list[Any]:
        return [values[index] for index in self.indices]

    def _call(self, values: Sequence[Any], *selected: Any) -> Any:
        changes = dict(zip(self.indices, selected, strict=True))
        return self.original(*(changes.get(index, x) for index, x in enumerate(values)))
