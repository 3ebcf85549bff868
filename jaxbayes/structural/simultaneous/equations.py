"""A system of simultaneous equations and identities, read from text."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbayes.errors import InputError
from jaxbayes.structural.syntax.expressions import read_expression
from jaxbayes.structural.syntax.parser import (
    INTERCEPT,
    REGRESSION,
    Definition,
    Term,
    read_definition,
    read_terms,
)
from jaxbayes.structural.syntax.tokens import Statement, quote_name, split_statements

type Text = str | Sequence[str]


class Equation(NamedTuple):
    """left = the sum of its terms + an error. Its name is its left side, unless it is given one."""

    name: str
    left: str
    terms: tuple[Term, ...]


class Identity(NamedTuple):
    """left = Σ weight × variable, exactly. The constant has the empty name."""

    left: str
    weights: Mapping[str, float]
    text: str


class Equations(NamedTuple):
    equations: list[Equation]
    identities: list[Identity]
    definitions: list[Definition]


def read_system(equations: Text | Mapping[str, str], identities: Text) -> Equations:
    """Read `name: y ~ x + z`, `total = a + b - c` and `ratio := a / b`."""
    if isinstance(equations, Mapping):
        equations = [f"{quote_name(str(name))}: {text}" for name, text in equations.items()]
    system = Equations([], [], [])
    for statement in split_statements(equations):
        name = _read_name(statement)
        if statement.is_at(":=", 1):
            system.definitions.append(read_definition(statement))
        elif name == "identity" or statement.is_at("=", 1):
            system.identities.append(_read_identity(statement))
        else:
            system.equations.append(_read_equation(statement, name))
    for statement in split_statements(identities):
        _read_name(statement)
        system.identities.append(_read_identity(statement))
    if not system.equations:
        raise InputError("There is no equation. Write one such as 'demand: q ~ price + income'.")
    return system._replace(equations=_number_equations(system.equations))


def read_instruments(instruments: Any) -> list[str]:
    """Names in a list, or in text such as `~ a + b`. The constant is always one, named or not."""
    if isinstance(instruments, str):
        tokens = [token for one in split_statements(instruments) for token in one.tokens]
        for token in tokens:
            if token.kind != "name" and token.text not in ("~", "+", ",", "1"):
                raise InputError(f"instruments must be names joined by +, but hold {token.text!r}.")
        instruments = [token.text for token in tokens if token.kind == "name"]
    return [name for name in dict.fromkeys(map(str, instruments)) if name not in ("1", "const")]


def _read_name(statement: Statement) -> str | None:
    if not statement.is_at(":", 1):
        return None
    name = statement.take_name()
    statement.take()
    return name


def _read_equation(statement: Statement, name: str | None) -> Equation:
    if any(statement.is_at(":", k) for k in range(len(statement.tokens))):
        raise statement.build_error("interactions (:) are not supported. Add a product column.")
    terms = list(read_terms(statement))
    left = terms[0].left
    if any(term.op not in (REGRESSION, INTERCEPT) or term.left != left for term in terms):
        raise statement.build_error(
            "an equation has one variable, then ~. All the errors covary freely."
        )
    if any(len(term.modifiers) > 1 for term in terms):
        raise statement.build_error("simultaneous equations have no groups, so c() has no meaning.")
    if any(x.lower is not None or x.upper is not None for term in terms for x in term.modifiers):
        raise statement.build_error("simultaneous equations take no lower() or upper() bounds.")
    if all(term.op != INTERCEPT for term in terms):
        terms.insert(0, Term(left, INTERCEPT, "", line=terms[0].line))
    return Equation(name or left, left, tuple(terms))


def _number_equations(equations: list[Equation]) -> list[Equation]:
    """Unnamed equations for one variable are numbered."""
    names = [equation.name for equation in equations]
    for equation in equations:
        if equation.name != equation.left and names.count(equation.name) > 1:
            raise InputError(f"Two equations are named {equation.name!r}. Rename one.")
    return [
        one._replace(name=f"eq{k}") if names.count(one.name) > 1 else one
        for k, one in enumerate(equations, 1)
    ]


def _read_identity(statement: Statement) -> Identity:
    left = statement.take_name()
    if not (statement.accept("=") or statement.accept("==") or statement.accept("~")):
        raise statement.build_unexpected_error("'='")
    formula = read_expression(statement)
    count = len(formula.names)
    # The formula is read at zero and at each unit vector, and then tested at a random point.
    point = np.random.default_rng(0).normal(size=count)
    probes = np.column_stack([np.zeros(count), np.eye(count), point])
    with np.errstate(all="ignore"):
        values = formula(dict(zip(formula.names, probes, strict=True))) + np.zeros(count + 2)
        weights = values[1:-1] - values[0]
        is_linear = abs(values[0] + weights @ point - values[-1]) < 1e-9 * (1 + abs(values).max())
    if not is_linear or left in formula.names or not count:
        raise statement.build_error("an identity must be a weighted sum of other variables.")
    pairs = zip([*formula.names, ""], [*weights.tolist(), float(values[0])], strict=True)
    return Identity(left, {name: x for name, x in pairs if x}, f"{left} = {formula.text}")
