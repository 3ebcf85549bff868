"""Arithmetic on names, for defined parameters, constraints, modifiers and identities."""

import ast
import importlib
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import numpy as np

from jaxbayes.arrays import get_namespace
from jaxbayes.errors import format_names
from jaxbayes.structural.syntax.tokens import Statement, quote_name

MAX_TOKEN_COUNT = 400
OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
# Each is analytic, so that a complex step gives its derivative.
FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "abs": lambda xp, x: x * xp.sign(xp.real(x)),
    "atanh": lambda xp, x: xp.arctanh(x),
    "dnorm": lambda xp, x: xp.exp(-x * x / 2) / math.sqrt(2 * math.pi),
    "exp": lambda xp, x: xp.exp(x),
    "log": lambda xp, x: xp.log(x),
    "plogis": lambda xp, x: 1 / (1 + xp.exp(-x)),
    "pnorm": lambda xp, x: _import_special(xp).ndtr(x),
    "qnorm": lambda xp, x: _compute_normal_quantile(xp, x),
    "sqrt": lambda xp, x: xp.sqrt(x),
    "tanh": lambda xp, x: xp.tanh(x),
}


@dataclass(frozen=True)
class Expression:
    """A formula in R's notation. Call it with a NumPy or JAX value for each of its names."""

    text: str
    names: tuple[str, ...]
    tree: ast.expr = field(compare=False, repr=False)

    def __call__(self, values: Mapping[str, Any]) -> Any:
        arguments = {f"_{k}": values[name] for k, name in enumerate(self.names)}
        return _evaluate(self.tree, arguments, get_namespace(arguments))


def read_expression(statement: Statement, token_count: int | None = None) -> Expression:
    """Read `token_count` tokens, by default all. Python's parser has the precedence of R's."""
    tokens = statement.get_remaining()[:token_count]
    if len(tokens) > MAX_TOKEN_COUNT:
        raise statement.build_error(
            f"a formula may have {MAX_TOKEN_COUNT} symbols. Define it in parts."
        )
    names: dict[str, str] = {}
    words, source = [], []
    for k, (kind, text, _) in enumerate(tokens):
        is_variable = kind == "name" and not statement.is_at("(", k + 1)
        if is_variable:
            source.append(names.setdefault(text, f"_{len(names)}"))
        elif kind == "number":
            source.append(repr(float(text)))
        elif kind == "sign" or (kind == "name" and text in FUNCTIONS):
            source.append("**" if text == "^" else text)
        else:
            raise statement.build_error(
                f"{text!r} cannot be part of a formula, which may hold names, numbers, + - * / ^ "
                f"and the functions {format_names(FUNCTIONS)}."
            )
        words.append(quote_name(text) if is_variable else text)
    try:
        tree = ast.parse(" ".join(source), mode="eval").body
    except (SyntaxError, MemoryError):
        tree = None
    if tree is None or not _is_arithmetic(tree):
        raise statement.build_error("the formula is not complete arithmetic.")
    for _ in tokens:
        statement.take()
    return Expression(" ".join(words), tuple(names), tree)


def _import_special(xp: ModuleType) -> ModuleType:
    """SciPy takes longer to import than a fit takes to run, so it is imported on first use."""
    return importlib.import_module("scipy.special" if xp is np else "jax.scipy.special")


def _compute_normal_quantile(xp: ModuleType, probability: Any) -> Any:
    """`ndtri` takes no complex argument, so a complex step is propagated to first order."""
    quantile = _import_special(xp).ndtri(xp.real(probability))
    if xp.iscomplexobj(probability):
        return quantile + 1j * probability.imag / FUNCTIONS["dnorm"](xp, quantile)
    return quantile


def _is_arithmetic(node: ast.expr) -> bool:
    match node:
        case ast.BinOp(left, op, right):
            return type(op) in OPERATORS and _is_arithmetic(left) and _is_arithmetic(right)
        case ast.UnaryOp(_, operand) | ast.Call(ast.Name(), [operand], []):
            return _is_arithmetic(operand) and (
                not isinstance(node, ast.Call) or ast.unparse(node.func) in FUNCTIONS
            )
        case ast.Name(name):
            return name.startswith("_")
    return isinstance(node, ast.Constant)


def _evaluate(node: ast.expr, values: Mapping[str, Any], xp: Any) -> Any:
    match node:
        case ast.BinOp(left, op, right):
            return OPERATORS[type(op)](_evaluate(left, values, xp), _evaluate(right, values, xp))
        case ast.UnaryOp(op, operand):
            return OPERATORS[type(op)](_evaluate(operand, values, xp))
        case ast.Call(ast.Name(name), [argument]):
            return FUNCTIONS[name](xp, _evaluate(argument, values, xp))
        case ast.Name(name):
            return values[name]
    return xp.asarray(ast.literal_eval(node))
