"""The one table of what the jaxpr passes know about JAX's primitives.

A primitive that is absent is opaque: no pass proves anything through it, or rewrites it.
"""

import enum
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np


class Property(enum.Flag):
    """A fact about a primitive."""

    ELEMENTWISE = enum.auto()
    """Each element of the result depends on the same element of each operand alone."""
    LINEAR = enum.auto()
    """It is linear in all its operands jointly."""
    SELECTION = enum.auto()
    """Each element of the result is an element of the first operand."""
    MERGE = enum.auto()
    """Each element of the result is an element of one of the operands."""
    RESHAPE = enum.auto()
    """It changes the shape only, and costs nothing."""
    REDUCTION = enum.auto()
    """It reduces over `params["axes"]`."""
    CUMULATIVE = enum.auto()
    """It accumulates along `params["axis"]`."""
    PRODUCT = enum.auto()
    """It multiplies, so integer operands may overflow."""
    FACTORIZATION = enum.auto()
    """A dense matrix routine whose cost is cubic."""
    CALL = enum.auto()
    """It only calls another jaxpr."""
    CUSTOM_DERIVATIVE = enum.auto()
    """It calls another jaxpr, and carries a rule for the derivative."""
    CALLBACK = enum.auto()
    """It runs Python code, which JAX cannot differentiate."""


P = Property

# Names, their properties, and the cost of one element in units of one vectorized addition.
_TABLE: list[tuple[str, Property, int]] = [
    ("add add_any sub neg", P.ELEMENTWISE | P.LINEAR, 1),
    ("copy", P.ELEMENTWISE | P.LINEAR | P.SELECTION, 1),
    ("convert_element_type stop_gradient", P.ELEMENTWISE, 0),
    ("mul square integer_pow", P.ELEMENTWISE | P.PRODUCT, 1),
    ("pow", P.ELEMENTWISE | P.PRODUCT, 12),
    ("select_n", P.ELEMENTWISE | P.MERGE, 1),
    ("abs sign ceil floor round clamp max min rem nextafter is_finite", P.ELEMENTWISE, 1),
    ("eq ne ge gt le lt and or not xor bitcast_convert_type", P.ELEMENTWISE, 1),
    ("shift_left shift_right_arithmetic shift_right_logical", P.ELEMENTWISE, 1),
    ("div sqrt rsqrt", P.ELEMENTWISE, 6),
    ("exp exp2 expm1 log log1p logistic cbrt sin cos tan sinh cosh tanh", P.ELEMENTWISE, 12),
    ("acos acosh asin asinh atan atan2 atanh", P.ELEMENTWISE, 12),
    ("lgamma digamma polygamma erf erfc erf_inv bessel_i0e bessel_i1e", P.ELEMENTWISE, 80),
    ("igamma igammac regularized_incomplete_beta", P.ELEMENTWISE, 80),
    ("broadcast_in_dim reshape squeeze", P.LINEAR | P.SELECTION | P.RESHAPE, 0),
    ("rev slice split tile transpose unstack", P.LINEAR | P.SELECTION, 1),
    ("dynamic_slice", P.SELECTION, 1),
    ("gather", P.SELECTION, 6),
    ("concatenate pad stack", P.LINEAR | P.MERGE, 1),
    ("dynamic_update_slice scatter", P.MERGE, 1),
    ("scatter-add", P(0), 6),
    ("reduce_sum", P.REDUCTION | P.LINEAR, 1),
    ("reduce_prod", P.REDUCTION | P.PRODUCT, 1),
    ("reduce_max reduce_min reduce_and reduce_or argmax argmin", P.REDUCTION, 1),
    ("cumsum", P.CUMULATIVE | P.LINEAR, 1),
    ("cumprod", P.CUMULATIVE | P.PRODUCT, 1),
    ("cummax cumlogsumexp", P.CUMULATIVE, 1),
    ("dot_general", P.PRODUCT, 1),
    ("cholesky lu triangular_solve eigh qr svd", P.FACTORIZATION, 1),
    ("jit closed_call checkpoint remat2", P.CALL, 1),
    ("custom_jvp_call custom_vjp_call", P.CUSTOM_DERIVATIVE, 1),
    ("pure_callback io_callback", P.CALLBACK, 1),
]
_COSTS = {name: cost for names, _, cost in _TABLE for name in names.split()}


def get_names(flag: Property, also: Iterable[str] = ()) -> frozenset[str]:
    """The primitives that have any of some properties."""
    names = (name for names, flags, _ in _TABLE if flags & flag for name in names.split())
    return frozenset([*names, *also])


def get_element_cost(name: str) -> int:
    return _COSTS.get(name, 1)


ELEMENTWISE = get_names(P.ELEMENTWISE)
LINEAR = get_names(P.LINEAR)
SELECTIONS = get_names(P.SELECTION)
MERGES = get_names(P.MERGE)
RESHAPES = get_names(P.RESHAPE)
RELABELINGS = get_names(P.RESHAPE, also=["convert_element_type"])
REDUCTIONS = get_names(P.REDUCTION)
CUMULATIVES = get_names(P.CUMULATIVE)
PRODUCTS = get_names(P.PRODUCT)
FACTORIZATIONS = get_names(P.FACTORIZATION)
CALLS = get_names(P.CALL)
CUSTOM_DERIVATIVES = get_names(P.CUSTOM_DERIVATIVE)
CALLBACKS = get_names(P.CALLBACK, also=["debug_callback"])
REVERSE_ONLY = get_names(P.CALLBACK, also=["custom_vjp_call", "ffi_call"])


def _broadcast_in_dim(x: np.ndarray, params: dict[str, Any]) -> np.ndarray:
    shape = np.ones(len(params["shape"]), int)
    shape[list(params["broadcast_dimensions"])] = x.shape
    return np.broadcast_to(x.reshape(shape), params["shape"])


def _ignore_params(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments: function(*arguments[:-1])


_UFUNCS = {
    **{name: name for name in ("abs", "sign", "ceil", "floor", "sqrt", "square", "add", "copy")},
    **{name: name for name in ("exp", "expm1", "log", "log1p", "sin", "cos", "tan", "tanh")},
    "add_any": "add",
    "sub": "subtract",
    "neg": "negative",
    "mul": "multiply",
    "div": "divide",
    "pow": "power",
    "max": "maximum",
    "min": "minimum",
    "atan2": "arctan2",
    "not": "invert",
    "eq": "equal",
    "ne": "not_equal",
    "is_finite": "isfinite",
    "stop_gradient": "copy",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "convert_element_type": "asarray",
}
NUMPY_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _ignore_params(getattr(np, function)) for name, function in _UFUNCS.items()},
    "rsqrt": lambda x, _: 1 / np.sqrt(x),
    "clamp": lambda low, x, high, _: np.minimum(np.maximum(x, low), high),
    "integer_pow": lambda x, params: x ** params["y"],
    "select_n": lambda which, *rest: np.choose(which.astype(int), rest[:-1]),
    "broadcast_in_dim": _broadcast_in_dim,
    "squeeze": lambda x, params: np.squeeze(x, params["dimensions"]),
    "stack": lambda *rest: np.stack(rest[:-1], rest[-1]["axis"]),
    "unstack": lambda x, params: np.moveaxis(x, params["axis"], 0),
    "reduce_sum": lambda x, params: x.sum(params["axes"]),
    "reduce_and": lambda x, params: x.all(params["axes"]),
    "reduce_or": lambda x, params: x.any(params["axes"]),
}
"""The NumPy equivalent of some primitives, called with the operands and then the parameters."""
