"""The parser and the printer of lavaan's model syntax (Rosseel 2012)."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from jaxbayes.errors import InputError
from jaxbayes.structural.syntax.expressions import Expression, read_expression
from jaxbayes.structural.syntax.modifiers import (
    NO_MODIFIERS,
    Modifier,
    Modifiers,
    format_modifiers,
    merge_modifiers,
    read_modifiers,
)
from jaxbayes.structural.syntax.tokens import Statement, quote_name, split_statements

LOADING, REGRESSION, COVARIANCE, INTERCEPT, THRESHOLD, SCALE = "=~", "~", "~~", "~1", "|", "~*~"
TERM_OPERATORS = (LOADING, COVARIANCE, REGRESSION, THRESHOLD, SCALE)
CONSTRAINT_OPERATORS = ("==", "<", ">")
UNSUPPORTED_OPERATORS = {
    "<~": "composites (<~) are not supported. Regress a latent variable on its causes with ~.",
    "%": "group weights (%) are not supported.",
}
UNSUPPORTED_BLOCKS = {
    "level": "level: blocks (multilevel models) are not supported. For standard errors and tests "
    "that allow for clustering, write a single-level model and pass cluster=.",
    "class": "class: blocks (mixture models) are not supported.",
    "block": "block: blocks are not supported. Use group: blocks.",
}


@dataclass(frozen=True)
class Term:
    """One parameter as written, such as `visual =~ a*x2`.

    An intercept has an empty right side, and so has the declaration of a phantom variable.
    """

    left: str
    op: str
    right: str
    modifiers: Modifiers = NO_MODIFIERS
    line: int = field(default=0, compare=False)

    @property
    def variables(self) -> tuple[str, ...]:
        return (self.left, self.right) if self.right and self.op != THRESHOLD else (self.left,)

    def __str__(self) -> str:
        right = quote_name(self.right) if self.right else "1" if self.op == INTERCEPT else "0"
        product = "*".join([*format_modifiers(self.modifiers), right])
        return f"{quote_name(self.left)} {self.op.removesuffix('1')} {product}"


@dataclass(frozen=True)
class Definition:
    """A function of labelled parameters, such as `indirect := a*b`."""

    name: str
    formula: Expression
    line: int = field(default=0, compare=False)

    def __str__(self) -> str:
        return f"{quote_name(self.name)} := {self.formula.text}"


@dataclass(frozen=True)
class Constraint:
    """An equality or inequality of labelled parameters, such as `a + b == 2`."""

    left: Expression
    op: str
    right: Expression
    line: int = field(default=0, compare=False)

    def __str__(self) -> str:
        return f"{self.left.text} {self.op} {self.right.text}"


@dataclass(frozen=True)
class Syntax:
    """A parsed model. `str` gives text that parses to an equal `Syntax`.

    Attributes:
        blocks: The terms of each `group:` block, or else one set of terms for all groups.
        block_labels: The label of each `group:` block; empty if there are none.
    """

    blocks: tuple[tuple[Term, ...], ...]
    block_labels: tuple[str, ...] = ()
    definitions: tuple[Definition, ...] = ()
    constraints: tuple[Constraint, ...] = ()

    @property
    def terms(self) -> tuple[Term, ...]:
        return sum(self.blocks, ())

    def __str__(self) -> str:
        lines: list[object] = []
        for k, terms in enumerate(self.blocks):
            lines += [f"group: {quote_name(label)}" for label in self.block_labels[k : k + 1]]
            lines += terms
        # A leading minus would continue the previous line, were it not for the semicolon.
        constraints = (f"; {x}" if x.left.text[0] in "+-" else x for x in self.constraints)
        return "\n".join(map(str, [*lines, *self.definitions, *constraints]))


def parse(text: str | Sequence[str]) -> Syntax:
    """Parse lavaan syntax. Invalid or unsupported syntax raises `InputError` with its line."""
    blocks: list[dict[tuple[str, ...], Term]] = [{}]
    labels: list[str] = []
    definitions, constraints = [], []
    for statement in split_statements(text):
        operators = [token.text for token in statement.tokens if token.kind == "operator"]
        if statement.is_at(":=", 1):
            definitions.append(read_definition(statement))
        elif operators and operators[0] in CONSTRAINT_OPERATORS:
            constraints.append(_read_constraint(statement, operators[0]))
        elif statement.is_at(":", 1) and statement.peek().text in ("group", *UNSUPPORTED_BLOCKS):
            label = _read_block_label(statement)
            if bool(blocks[-1]) != bool(labels):
                raise statement.build_error(
                    "every term must lie in a group: block, and every block must hold a term."
                )
            blocks += [{}] if labels else []
            labels.append(label)
        else:
            for term in read_terms(statement):
                _add_term(statement, blocks[-1], term)
    if not blocks[-1]:
        subject = "The last group: block" if labels else "The syntax"
        raise InputError(f"{subject} is empty. Write a statement such as 'f =~ x1 + x2 + x3'.")
    terms = tuple(tuple(block.values()) for block in blocks)
    return Syntax(terms, tuple(labels), tuple(definitions), tuple(constraints))


def read_definition(statement: Statement) -> Definition:
    line, name = statement.peek().line, statement.take_name()
    statement.expect(":=")
    return Definition(name, read_expression(statement), line)


def read_terms(statement: Statement) -> Iterator[Term]:
    """The terms of `left + left op right + right`. A repeated right side merges its modifiers."""
    for token in statement.get_remaining():
        if token.kind == "operator" and token.text in UNSUPPORTED_OPERATORS:
            raise statement.build_error(UNSUPPORTED_OPERATORS[token.text])
    lefts = _read_left_side(statement)
    op = next((op for op in TERM_OPERATORS if statement.accept(op)), None)
    if op is None:
        raise statement.build_unexpected_error("one of =~, ~, ~~, |, ~*~, :=, ==, < and >")
    rights: dict[str, Term] = {}
    while not rights or statement.accept("+"):
        term = _read_right_side(statement, op)
        if term.right in lefts and op in (LOADING, REGRESSION):
            raise statement.build_error(f"{term.right!r} is on both sides of {op}.")
        if op == SCALE and lefts != [term.right]:
            raise statement.build_error("a scale factor has one variable on both sides: x ~*~ x.")
        if earlier := rights.get(term.right):
            modifiers = merge_modifiers(statement, earlier.modifiers, term.modifiers)
            term = replace(term, modifiers=modifiers)
        rights[term.right] = term
    if statement.peek().kind != "end":
        raise statement.build_unexpected_error("+ or the end of the statement")
    labels = {modifier.label for term in rights.values() for modifier in term.modifiers}
    for name in (name for name in rights if name in labels and op == REGRESSION):
        raise statement.build_error(
            f"{name}* would be a label, not a product. Write an interaction as {name}:x."
        )
    # In `a + b ~~ a + b` the covariance occurs twice.
    terms = [replace(term, left=left) for left in lefts for term in rights.values()]
    yield from {_get_element_key(term): term for term in terms}.values()


def _add_term(statement: Statement, terms: dict[tuple[str, ...], Term], term: Term) -> None:
    """Add `term`, or merge its modifiers into an earlier statement of the same parameter."""
    earlier = terms.setdefault(key := _get_element_key(term), term)
    if earlier.op != term.op:
        raise InputError(
            f"Line {term.line}: '{term}' repeats '{earlier}' of line {earlier.line}. "
            f"State each path with one operator."
        )
    if earlier is not term:
        modifiers = merge_modifiers(statement, earlier.modifiers, term.modifiers)
        terms[key] = replace(earlier, modifiers=modifiers)


def _get_element_key(term: Term) -> tuple[str, ...]:
    """The matrix element that a term sets. `f =~ x` and `x ~ f` are one path."""
    if term.op == COVARIANCE:
        return COVARIANCE, *sorted([term.left, term.right])
    if term.op == LOADING:
        return REGRESSION, term.right, term.left
    return term.op, term.left, term.right


def _read_constraint(statement: Statement, op: str) -> Constraint:
    line = statement.peek().line
    token_count = next(k for k in range(len(statement.tokens)) if statement.is_at(op, k))
    left = read_expression(statement, token_count)
    statement.expect(op)
    if op != "==":
        statement.accept("=")  # A bound is attainable, so <= means the same as <.
    return Constraint(left, op, read_expression(statement), line)


def _read_block_label(statement: Statement) -> str:
    if (keyword := statement.take().text) in UNSUPPORTED_BLOCKS:
        raise statement.build_error(UNSUPPORTED_BLOCKS[keyword])
    statement.expect(":")
    tokens = statement.get_remaining()
    label = "".join(token.text for token in tokens)
    if not label or "`" in label or any(token.kind == "operator" for token in tokens):
        raise statement.build_error("a group: block starts with its label on a line of its own.")
    return label


def _read_left_side(statement: Statement) -> list[str]:
    if statement.is_at("(", 1):
        function = statement.peek().text
        hint = " For exploratory factors, use jb.FactorAnalysis." if function == "efa" else ""
        raise statement.build_error(f"{function}() on the left side is not supported.{hint}")
    lefts = [_read_variable(statement)]
    while statement.accept("+"):
        lefts.append(_read_variable(statement))
    return lefts


def _read_right_side(statement: Statement, op: str) -> Term:
    """Read any number of modifiers, and then a variable, a threshold or a constant."""
    modifiers = read_modifiers(statement)
    kind, text, line = statement.peek()
    if kind == "number" and op == REGRESSION and float(text) in (0, 1):
        statement.take()
        zero = Modifier(0.0 if float(text) == 0 else None)
        return Term("", INTERCEPT, "", merge_modifiers(statement, modifiers, (zero,)), line)
    if kind == "number" and op == LOADING and float(text) == 0 and modifiers == NO_MODIFIERS:
        statement.take()
        return Term("", LOADING, "", line=line)
    if op == THRESHOLD and not re.fullmatch("t[1-9][0-9]{0,2}", text):
        raise statement.build_unexpected_error("a threshold: t1, t2, ...")
    if op == LOADING and statement.is_at(":", 1):
        raise statement.build_error(
            "a:b is the product of two variables, not a range, and cannot be an indicator. "
            "List the indicators, joined by +."
        )
    return Term("", op, _read_variable(statement), modifiers, line)


def _read_variable(statement: Statement) -> str:
    """Read a name, or the interaction `a:b`."""
    name = statement.take_name()
    return f"{name}:{statement.take_name()}" if statement.accept(":") else name
