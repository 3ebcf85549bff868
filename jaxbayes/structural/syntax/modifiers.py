"""Premultiplied modifiers: fixed values, labels, starting values and bounds."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxbayes.structural.syntax.expressions import FUNCTIONS, read_expression
from jaxbayes.structural.syntax.tokens import NAME, Statement

MAX_GROUP_COUNT = 1000
"""Bounds the length of `rep()`."""
MAX_CALL_DEPTH = 4
"""One more than `start(c(rep(1, 2), 3))` needs."""
NUMERIC_FIELDS = ("start", "lower", "upper")


class Modifier(NamedTuple):
    """The modifiers of one parameter in one group. `None` leaves the default."""

    value: float | str | None = None
    """A number that fixes the parameter, or "NA", which frees it."""
    label: str | None = None
    start: float | None = None
    lower: float | None = None
    upper: float | None = None


type Modifiers = tuple[Modifier, ...]
"""One for all groups, or one for each."""

NO_MODIFIERS: Modifiers = (Modifier(),)


def read_modifiers(statement: Statement) -> Modifiers:
    """Read every `modifier *` and `start ?` up to the variable that they apply to."""
    modifiers = NO_MODIFIERS
    while not _is_at_variable(statement):
        factor = _read_factor(statement, 0)
        if statement.accept("?"):
            factor = _move_to_field(statement, factor, "start")
        elif not statement.accept("*"):
            raise statement.build_unexpected_error("+ between terms or * after a modifier")
        modifiers = merge_modifiers(statement, modifiers, factor)
    return modifiers


def merge_modifiers(statement: Statement, first: Modifiers, second: Modifiers) -> Modifiers:
    """Combine two sets of modifiers of one parameter. Raises if they conflict."""
    if first == NO_MODIFIERS == second:
        return first
    group_count = max(len(first), len(second))
    if {len(first), len(second)} - {1, group_count}:
        raise statement.build_error("the modifiers of one term are for different group counts.")
    merged = []
    for k in range(group_count):
        pairs = list(zip(first[k % len(first)], second[k % len(second)], strict=True))
        for one, other in pairs:
            if one is not None and other is not None and one != other:
                raise statement.build_error(f"one term has both the modifiers {one} and {other}.")
        merged.append(Modifier._make(other if one is None else one for one, other in pairs))
    return tuple(merged) if any(one != Modifier() for one in merged) else NO_MODIFIERS


def format_modifiers(modifiers: Modifiers) -> list[str]:
    """The factors that `read_modifiers` parses back to `modifiers`."""
    if modifiers == NO_MODIFIERS:
        return []
    values, labels, *numbers = zip(*modifiers, strict=True)
    factors = [_format_vector(values), _format_vector([x and _quote_label(x) for x in labels])]
    for function, vector in zip(NUMERIC_FIELDS, map(_format_vector, numbers), strict=True):
        factors.append(vector and f"{function}({vector})")
    return list(filter(None, factors))


def _is_at_variable(statement: Statement) -> bool:
    kind = statement.peek().kind
    if kind not in ("name", "number"):
        return not (statement.is_at("-") or statement.is_at("(") or kind == "text")
    return not any(statement.is_at(sign, 1) for sign in ("*?(" if kind == "name" else "*?(/^"))


def _read_factor(statement: Statement, depth: int) -> Modifiers:
    """Read a constant, NA, a label, or a call such as `c(...)`."""
    kind, text, _ = statement.peek()
    if kind == "name" and statement.is_at("(", 1):
        if text not in FUNCTIONS:
            return _read_call(statement, depth + 1)
    elif kind in ("name", "text"):
        statement.take()
        is_free = (kind, text) == ("name", "NA")
        return (Modifier("NA") if is_free else Modifier(label="".join(text.split()) or None),)
    return (Modifier(_read_constant(statement, ",)" if depth else "*?+")),)


def _read_constant(statement: Statement, terminators: str) -> float:
    """Evaluate arithmetic such as `-0.5` or `(1/3)`, up to a terminator outside parentheses."""
    token_count, nesting = 0, 0
    while (token := statement.peek(token_count)).kind != "end":
        if not nesting and token.kind == "sign" and token.text in terminators:
            break
        nesting += statement.is_at("(", token_count) - statement.is_at(")", token_count)
        token_count += 1
    expected = "a finite number (a coefficient of minus one is written + -1*x)"
    error = statement.build_unexpected_error(expected)
    if not token_count or (expression := read_expression(statement, token_count)).names:
        raise error
    with np.errstate(all="ignore"):
        value = float(expression({}))
    if not math.isfinite(value):
        raise error
    return value


def _read_call(statement: Statement, depth: int) -> Modifiers:
    function = statement.peek().text
    if function not in ("c", "rep", "label", "equal", *NUMERIC_FIELDS) or depth > MAX_CALL_DEPTH:
        hint = " Pass priors to sample(priors=)." if function == "prior" else ""
        raise statement.build_error(f"the modifier {function}() is not supported here.{hint}")
    statement.take()
    statement.take()
    arguments = [_read_factor(statement, depth)]
    while statement.accept(","):
        arguments.append(_read_factor(statement, depth))
    statement.expect(")")
    if function == "rep":
        return _repeat_modifiers(statement, arguments)
    modifiers = tuple(modifier for argument in arguments for modifier in argument)
    if function in NUMERIC_FIELDS:
        return _move_to_field(statement, modifiers, function)
    if any(modifier.label for modifier in modifiers):
        # Among labels, NA means that a group has no label.
        return tuple(Modifier() if one.value == "NA" else one for one in modifiers)
    if function != "c":
        raise statement.build_error(f"{function}() takes the name of a parameter.")
    return modifiers


def _repeat_modifiers(statement: Statement, arguments: list[Modifiers]) -> Modifiers:
    count = arguments[1][0].value if len(arguments) == 2 and len(arguments[1]) == 1 else None
    if not isinstance(count, float) or count % 1 or count < 1:
        raise statement.build_error("rep() takes a modifier and a positive integer: rep(a, 2).")
    if count * len(arguments[0]) > MAX_GROUP_COUNT:
        raise statement.build_error(f"rep() may give at most {MAX_GROUP_COUNT} modifiers.")
    return arguments[0] * int(count)


def _move_to_field(statement: Statement, modifiers: Modifiers, field: str) -> Modifiers:
    if any(one != Modifier(one.value) for one in modifiers):
        raise statement.build_error(f"the argument of {field}() must be a number.")
    numbers = [one.value if isinstance(one.value, float) else None for one in modifiers]
    return tuple(
        Modifier(None, None, *(x if name == field else None for name in NUMERIC_FIELDS))
        for x in numbers
    )


def _quote_label(label: str) -> str:
    if re.fullmatch(NAME, label) and label != "NA":
        return label
    return next(f"{mark}{label}{mark}" for mark in "\"'`" if mark not in label)


def _format_vector(items: Sequence[object]) -> str:
    if all(item is None for item in items):
        return ""
    texts = ['""' if item is None else str(item) for item in items]
    return texts[0] if len(texts) == 1 else f"c({', '.join(texts)})"
