"""The variables of a formula, such as `log(x + 1)`. They are interpreted, and never run as Python.

Python's parser reads an expression, after its names have been replaced by placeholders. The
interpreter knows columns, literals, operators and the table `FUNCTIONS`, and nothing else.
"""

import ast
import functools
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxbayes.errors import InputError, format_suggestion
from jaxbayes.regression.functions import (
    CONTRASTS,
    ELEMENTWISE,
    FUNCTIONS,
    STATISTICS,
    Basis,
    State,
    apply_elementwise,
    as_numbers,
)
from jaxbayes.regression.table import Categorical, Column, Table, as_categorical

STRING = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
QUOTED_NAME = r"`[^`]*`"
LEXEME = re.compile(
    rf"(?P<literal>{STRING}|(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)|(?P<quoted>{QUOTED_NAME})"
    r"|%in%|(?P<name>[^\W\d][\w.]*)|\^|&&?|\|\|?|!(?!=)|%%|#|\s+"
)
SPELLINGS = {
    "^": "**",
    "%%": "%",
    "%in%": "in",
    "!": "not",
    "#": "?",
    "&": "and",
    "&&": "and",
    "|": "or",
    "||": "or",
    "TRUE": "True",
    "FALSE": "False",
    **{word: word for word in ("and", "or", "not", "in", "True", "False", "None")},
}
"""R's operators and constants in Python's syntax, with R's precedence. `#` starts no comment."""
OPERATORS: dict[type, np.ufunc] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.Mod: np.mod,
    ast.FloorDiv: np.floor_divide,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    ast.Not: np.logical_not,
    ast.And: np.logical_and,
    ast.Or: np.logical_or,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
}
MEMBERSHIP_TESTS = {ast.Eq: True, ast.In: True, ast.NotEq: False, ast.NotIn: False}
"""Whether each comparison that also takes labels is true for a match."""
SYNTAX = (ast.Name, ast.Load, ast.Constant, ast.Call, ast.keyword, ast.List, ast.Tuple)
OPERATIONS = (ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, *OPERATORS, *MEMBERSHIP_TESTS)
WRAPPERS = ("offset", "cbind")
"""Calls that the formula itself interprets."""

type Value = Column | Basis


@dataclass(frozen=True)
class Expression:
    """One variable of a formula. Expressions that differ only in spelling are equal.

    Attributes:
        key: The canonical form.
        text: The expression as it was written.
        tree: Its syntax, in which a `Name` outside the head of a call is a column.
        columns: The columns that it reads.
    """

    key: str
    text: str = field(compare=False)
    tree: ast.expr = field(compare=False)
    columns: tuple[str, ...] = field(compare=False)

    @classmethod
    def from_tree(cls, tree: ast.expr, text: str | None = None) -> "Expression":
        nodes = list(ast.walk(tree))
        heads = {node.func for node in nodes if isinstance(node, ast.Call)}
        names = (node.id for node in nodes if isinstance(node, ast.Name) and node not in heads)
        return cls(ast.dump(tree), text or ast.unparse(tree), tree, tuple(dict.fromkeys(names)))

    @classmethod
    def from_column(cls, name: str) -> "Expression":
        return cls.from_tree(ast.Name(name, ast.Load()), name)

    def get_arguments(self, function: str) -> "list[Expression]":
        """The arguments, if this is a call of `function`; otherwise an empty list."""
        match self.tree:
            case ast.Call(ast.Name(name), arguments) if name == function:
                return list(map(Expression.from_tree, arguments))
        return []

    def is_piecewise_constant(self, column: str) -> bool:
        """Whether it reads `column`, if at all, only inside comparisons and rounding functions."""
        return _is_piecewise_constant(self.tree, column)

    def evaluate(self, table: Table, states: dict[str, State]) -> Value:
        """The value in each row. `states` holds what stateful functions learned, and gains more."""
        try:
            with np.errstate(all="ignore"):
                value = _evaluate(self.tree, table.columns, states)
            if isinstance(value, Categorical):
                return value
            numbers = value.matrix if isinstance(value, Basis) else as_numbers(value)
        except (ValueError, TypeError, ArithmeticError, LookupError, AttributeError) as error:
            raise InputError(f"Cannot compute {self.text}: {str(error).rstrip('.')}.") from error
        if not numbers.ndim:
            value = numbers = np.full(len(table), numbers)
        if not np.isfinite(numbers).all():
            index = tuple(np.argwhere(~np.isfinite(numbers))[0])
            raise InputError(
                f"{self.text} is {numbers[index]} in row {table.rows[index[0]]}. Correct or drop "
                f"that row."
            )
        return value


def parse_expression(text: str) -> Expression:
    """The expression in `text`. A `SyntaxError` explains what is not allowed in it."""
    names: dict[str, str] = {}

    def translate(match: re.Match[str]) -> str:
        if match["literal"]:
            return match[0]
        if match[0] in SPELLINGS or match[0].isspace():
            return f" {SPELLINGS.get(match[0], '')} "
        # Placeholders let a column have a keyword, a dot or any Unicode form in its name.
        names[placeholder := f"_{len(names)}"] = match["name"] or match["quoted"][1:-1]
        return f" {placeholder} "

    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        tree = ast.parse(LEXEME.sub(translate, text).strip(), mode="eval").body
    nodes = list(ast.walk(tree))
    for node in nodes:
        if not isinstance(node, SYNTAX + OPERATIONS):
            raise SyntaxError(f"Python's {type(node).__name__} syntax is not allowed")
        if isinstance(node, ast.Compare) and len(node.ops) > 1:
            raise SyntaxError("join comparisons with &")
        _validate_percent_operator(node)
        if isinstance(node, ast.Name):
            node.id = _get_name(names, node.id)
        elif isinstance(node, ast.keyword):
            node.arg = _get_name(names, node.arg)
    for node in reversed(nodes):
        if isinstance(node, ast.Call):
            _resolve_call(node, node is tree)
    return Expression.from_tree(tree, " ".join(text.split()))


def _get_name(names: Mapping[str, str], placeholder: str | None) -> str:
    if placeholder is None or placeholder not in names:
        raise SyntaxError("invalid syntax")
    return names[placeholder]


def _validate_percent_operator(node: ast.AST) -> None:
    """Reject the uses of `%%` and `%in%` to which R and Python give different values."""
    match node:
        case ast.Compare(left, [ast.In()], [right]) if all(map(_varies_by_row, (left, right))):
            raise SyntaxError("%in% needs a list of constants; compare two columns with ==")
        case ast.BinOp(ast.BinOp() as left, ast.Mod()) | ast.Compare(
            ast.BinOp() as left, [ast.In()]
        ):
            # An operand in parentheses starts after its parent does.
            if left.col_offset == node.col_offset and not isinstance(left.op, ast.Pow | ast.Mod):
                raise SyntaxError("add parentheses, since R applies %% and %in% before * / + and -")


def _resolve_call(call: ast.Call, is_outermost: bool) -> None:
    """Validate the function's name, and instantiate a coding that is passed by name."""
    if not isinstance(call.func, ast.Name):
        raise SyntaxError("only a function's name can be called")
    name = call.func.id = re.sub(r"^(np|numpy|jnp)\.", "", call.func.id)
    if name in WRAPPERS:
        if not is_outermost or call.keywords or len(call.args) != 1 + (name == "cbind"):
            raise SyntaxError("write offset(x) as a term, and cbind(a, b) as the response")
    elif name not in FUNCTIONS:
        remedy = format_suggestion(name.rpartition(".")[2], [*FUNCTIONS, *WRAPPERS])
        raise SyntaxError(f"{name!r} is not a function of formulas. {remedy}")
    match call.args:
        case [_, ast.Name(coding) as head, *_] if name == "C" and coding in CONTRASTS:
            call.args[1] = ast.Call(head, [], [])
    if name not in (*WRAPPERS, *ELEMENTWISE, "where", "ifelse"):
        options = call.args if name in (*CONTRASTS, "c") else call.args[1:]
        if any(map(_varies_by_row, [*options, *call.keywords])):
            raise SyntaxError(f"the options of {name} must be constants; put a label in quotes")


def _varies_by_row(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Name(name), arguments, keywords):
            return name not in STATISTICS and any(map(_varies_by_row, [*arguments, *keywords]))
    return isinstance(node, ast.Name) or any(map(_varies_by_row, ast.iter_child_nodes(node)))


def _is_piecewise_constant(node: ast.AST, column: str) -> bool:
    match node:
        case ast.Compare() | ast.Call(ast.Name("floor" | "ceil" | "sign")):
            return True
        case ast.Call(_, arguments):
            return all(_is_piecewise_constant(x, column) for x in arguments)
        case ast.Name(name):
            return name != column
    return all(_is_piecewise_constant(x, column) for x in ast.iter_child_nodes(node))


def _evaluate(node: ast.expr, columns: Mapping[str, Column], states: dict[str, State]) -> Any:
    def evaluate(child: ast.expr) -> Any:
        return _evaluate(child, columns, states)

    match node:
        case ast.Name(name):
            return columns[name]
        case ast.Constant(value):
            return value
        case ast.List(items) | ast.Tuple(items):
            return list(map(evaluate, items))
        case ast.UnaryOp(operator, operand):
            return apply_elementwise(OPERATORS[type(operator)], evaluate(operand))
        case ast.Compare(left, [comparison], [right]) if type(comparison) in MEMBERSHIP_TESTS:
            is_match = _test_membership(evaluate(left), evaluate(right))
            return is_match == MEMBERSHIP_TESTS[type(comparison)]
        case ast.BinOp(left, symbol, right) | ast.Compare(left, [symbol], [right]):
            return apply_elementwise(OPERATORS[type(symbol)], evaluate(left), evaluate(right))
        case ast.BoolOp(connective, operands):
            combine = functools.partial(apply_elementwise, OPERATORS[type(connective)])
            return functools.reduce(combine, map(evaluate, operands))
        case ast.Call(ast.Name(name), arguments, keywords) if name in FUNCTIONS:
            function = FUNCTIONS[name]
            state = [states.setdefault(ast.dump(node), {})] if function.is_stateful else []
            options = {str(keyword.arg): evaluate(keyword.value) for keyword in keywords}
            return function.implementation(*state, *map(evaluate, arguments), **options)
    raise ValueError("it is not allowed in this position")


def _test_membership(left: Any, right: Any) -> np.ndarray:
    """Whether each row equals a column's row, a literal, or any literal of a list."""
    if not isinstance(left, Categorical | np.ndarray):
        left, right = right, left
    if isinstance(left, Categorical) and isinstance(right, Categorical):
        return left.recode(right.labels) == right.codes
    if isinstance(left, Categorical) or isinstance(right, list):
        labels = np.array(right if isinstance(right, list) else [right], object)
        return as_categorical(left).recode(labels) >= 0
    return apply_elementwise(np.equal, left, right)
