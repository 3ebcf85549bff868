"""lme4's formula syntax: formulaic's tokenizer, parser and term algebra, with bars added."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from formulaic.errors import FormulaParsingError
from formulaic.parser import DefaultOperatorResolver
from formulaic.parser.algos.tokenize import tokenize
from formulaic.parser.algos.tokens_to_ast import tokens_to_ast
from formulaic.parser.types import ASTNode, Factor, Operator, OrderedSet, Token
from formulaic.parser.types import Term as SymbolicTerm

from jaxbayes.errors import InputError
from jaxbayes.regression.expressions import QUOTED_NAME, STRING, Expression, parse_expression

MAX_PRODUCT_COUNT = 4000
"""The limit on the products that one operator expands, which then take under 0.1 s."""
MAX_TEXT_LENGTH = 100_000
BARS = ("|", "||")
BAR_PRECEDENCE = -50
"""Between formulaic's `~` (−100) and `+` (100)."""
OPERATOR = re.compile(r"\|\||\*\*|in|.", re.DOTALL)
OPAQUE_TEXT = re.compile(rf"{STRING}|{QUOTED_NAME}|(?<=[^\W\d])\d*\s+(?=\()")
"""Quoted text, and spaces between a function and its arguments, which the tokenizer must skip."""

type Node = ASTNode | Token
type Term = tuple[Expression, ...]
"""The interaction of some variables. The intercept is the empty one."""


@dataclass(frozen=True)
class RandomTerm:
    """`(terms | group)`, or `(terms || group)` if its effects are not correlated."""

    terms: tuple[Term, ...]
    group: Term
    is_correlated: bool


@dataclass(frozen=True)
class Formula:
    """A parsed formula. `terms` are the fixed effects, in the order of their degree."""

    response: Expression | None
    terms: tuple[Term, ...]
    offsets: tuple[Expression, ...]
    random_terms: tuple[RandomTerm, ...]
    has_dot: bool

    @property
    def predictor_columns(self) -> list[str]:
        """The columns that have fixed or random coefficients."""
        terms = [*self.terms, *(term for random in self.random_terms for term in random.terms)]
        return _list_columns(terms)

    @property
    def group_columns(self) -> list[str]:
        return _list_columns([random.group for random in self.random_terms])

    @property
    def offset_columns(self) -> list[str]:
        return _list_columns([self.offsets])


def format_term(term: Term) -> str:
    return ":".join(variable.text for variable in term) or "Intercept"


def parse_formula(text: str, has_response: bool, columns: Sequence[str] = ()) -> Formula:
    """The formula in `text`, where `.` stands for `columns`.

    Raises:
        InputError: The text is not a valid formula. The message marks the position of the fault.
    """
    if not isinstance(text, str):
        raise InputError(f"A formula must be a string such as 'y ~ x', not {text!r}.")
    if len(text) > MAX_TEXT_LENGTH:
        raise InputError(
            f"A formula has at most {MAX_TEXT_LENGTH:,} characters, not {len(text):,}."
        )
    try:
        return _Parser(text, columns).parse(has_response)
    except (RecursionError, MemoryError):  # Python's parser raises the second for deep nesting.
        raise InputError("The formula is nested too deeply. Compute its columns first.") from None


def _list_columns(terms: Sequence[Term]) -> list[str]:
    return list(dict.fromkeys(name for term in terms for x in term for name in x.columns))


class _Resolver(DefaultOperatorResolver):
    """formulaic's operators, with bars that are valid inside parentheses."""

    @property
    def operators(self) -> list[Operator]:
        bars = [Operator(symbol, arity=2, precedence=BAR_PRECEDENCE) for symbol in BARS]
        return [x for x in super().operators if x.symbol not in BARS] + bars

    def resolve(self, token: Token) -> Any:
        for symbol in OPERATOR.findall(token.token):
            yield self._resolve(token, symbol)


_RESOLVER = _Resolver()


class _Parser:
    def __init__(self, text: str, columns: Sequence[str]) -> None:
        self.text, self.columns, self.has_dot = text, columns, False
        self.variables: dict[str, Expression] = {}

    def parse(self, has_response: bool) -> Formula:
        root, response = self._build_tree(), None
        sides = list(root.args) if _get_symbol(root) == "~" else [root]
        if has_response != (len(sides) == 2):
            expected = "response ~ terms" if has_response else "~ terms, without a response"
            raise self._build_error(root, f"Expected {expected}")
        if has_response:
            if isinstance(sides[0], ASTNode):
                raise self._build_error(sides[0], "Write one response; use I(...) for arithmetic")
            response = self._read_variable(sides[0], "cbind")
        offsets: list[Expression] = []
        random_terms: list[RandomTerm] = []
        summands = []
        for node, is_added in _iterate_summands(sides[-1]):
            is_call = isinstance(node, Token) and node.kind is Token.Kind.PYTHON
            if is_added and _get_symbol(node) in BARS:
                random_terms += self._read_random_terms(node)
            elif is_added and is_call and (offset := self._read_offset(node)):
                offsets += offset
            else:
                summands.append((node, is_added))
        terms = self._sum_terms(summands)
        if (response,) in terms:
            raise self._build_error(sides[0], "The response is also a predictor")
        random_terms, offsets = list(dict.fromkeys(random_terms)), list(dict.fromkeys(offsets))
        return Formula(response, terms, tuple(offsets), tuple(random_terms), self.has_dot)

    def _build_tree(self) -> Node:
        """Tokenize a copy of the text in which opaque parts are filler of the same length."""

        def mask(match: re.Match[str]) -> str:
            quote = match[0][0] if match[0][0] in "\"'`" else ""
            return quote + "_" * (len(match[0]) - 2 * len(quote)) + quote

        try:
            tokens = list(map(self._restore_token, tokenize(OPAQUE_TEXT.sub(mask, self.text))))
            self._validate_tokens(tokens)
            root = tokens_to_ast(tokens, _RESOLVER)
        except FormulaParsingError as error:
            message, _, context = re.sub(r"\x1b\[[\d;]*m", "", str(error)).rpartition("\n\n")
            position = max(context.find("⧛"), 0)
            raise self._build_error(position, message or context) from None
        if root is None:
            raise InputError("The formula is empty. Write one such as 'y ~ x + (1 | group)'.")
        return root

    def _restore_token(self, token: Token) -> Token:
        if token.kind is not Token.Kind.OPERATOR and token.source_end is not None:
            is_dot = token.token == "." and token.kind is Token.Kind.VALUE
            token.token = self.text[token.source_end + 1 - len(token.token) : token.source_end + 1]
            token.kind = Token.Kind.OPERATOR if is_dot else token.kind
        return token

    def _validate_tokens(self, tokens: Sequence[Token]) -> None:
        """Operands and operators alternate, and a bar lies inside parentheses."""
        depth, expects_operand = 0, True
        for token in tokens:
            is_context = token.kind is Token.Kind.CONTEXT
            is_operator = token.kind is Token.Kind.OPERATOR and token.token != "."
            if is_context and token.token in "[]":
                raise self._build_error(token, "Group terms with parentheses, not with brackets")
            if is_operator and "|" in token.token and not depth:
                raise self._build_error(token, "Write a random effect in parentheses, as (1 | g)")
            if is_context and token.token == ")":
                if expects_operand:
                    raise self._build_error(token, "A term is missing before this parenthesis")
                depth -= 1
            elif is_operator:
                expects_operand = True
            elif not expects_operand:
                raise self._build_error(token, "An operator is missing here")
            else:
                depth, expects_operand = depth + is_context, is_context
        if tokens and expects_operand:
            raise self._build_error(tokens[-1], "A term is missing after this symbol")

    def _read_offset(self, token: Token) -> list[Expression]:
        return self._read_variable(token, "offset").get_arguments("offset")

    def _read_variable(self, token: Token, wrapper: str = "") -> Expression:
        """The variable of a token, which may be a call of `wrapper`."""
        if token.kind is Token.Kind.VALUE:
            raise self._build_error(token, "The only literals among terms are + 1, + 0 and - 1")
        try:
            is_name = token.kind is Token.Kind.NAME
            variable = (Expression.from_column if is_name else parse_expression)(token.token)
        except (SyntaxError, ValueError) as error:
            raise self._build_error(token, f"Invalid expression: {error.args[0]}") from None
        if wrapper != "offset" and variable.get_arguments("offset"):
            raise self._build_error(token, "An offset can only be added to the fixed effects")
        if wrapper != "cbind" and variable.get_arguments("cbind"):
            raise self._build_error(token, "cbind is only valid as the response")
        return self.variables.setdefault(variable.key, variable)

    def _read_random_terms(self, node: ASTNode) -> list[RandomTerm]:
        effects, groups = node.args
        terms = self._sum_terms(list(_iterate_summands(effects)))
        grouping_terms = self._convert_terms(self._expand(groups))
        if not terms or not grouping_terms:
            raise self._build_error(node, "A random effect needs a term and a grouping factor")
        return [RandomTerm(terms, group, _get_symbol(node) == "|") for group in grouping_terms]

    def _sum_terms(self, summands: Sequence[tuple[Node, bool]]) -> tuple[Term, ...]:
        has_intercept, terms = True, dict[SymbolicTerm, None]()
        for node, is_added in summands:
            if _is_intercept_literal(node):
                has_intercept = is_added == (node == "1")
            elif is_added:
                terms |= dict.fromkeys(self._expand(node))
            else:
                for term in self._expand(node):
                    terms.pop(term, None)
        return ((),) * has_intercept + self._convert_terms(terms)

    def _convert_terms(self, terms: Any) -> tuple[Term, ...]:
        converted = (tuple(self.variables[x.expr] for x in term.factors) for term in terms)
        return tuple(sorted(converted, key=len))

    def _expand(self, node: Node) -> OrderedSet:
        """The terms of a subtree, by formulaic's algebra, with a bound on their number."""
        symbol = _get_symbol(node)
        if isinstance(node, Token):
            return OrderedSet([SymbolicTerm([Factor(self._read_variable(node).key)])])
        if symbol == ".":
            self.has_dot, variables = True, list(map(Expression.from_column, self.columns))
            self.variables |= {variable.key: variable for variable in variables}
            return OrderedSet(SymbolicTerm([Factor(variable.key)]) for variable in variables)
        if symbol in (*BARS, "~"):
            raise self._build_error(node, f"'{symbol}' is not valid inside another term")
        if symbol == "-" and len(node.args) == 1:
            raise self._build_error(node, "This '-' has no terms to remove from")
        if symbol in ("**", "^"):
            return self._expand_power(node)
        return self._apply_operator(node, node.operator, list(map(self._expand, node.args)))

    def _expand_power(self, node: ASTNode) -> OrderedSet:
        base, exponent = self._expand(node.args[0]), node.args[1]
        if not (isinstance(exponent, Token) and re.fullmatch("[1-9][0-9]?", exponent.token)):
            raise self._build_error(exponent, "An exponent must be an integer from 1 to 99")
        terms = base
        for _ in range(int(exponent.token) - 1):
            terms = self._apply_operator(node, _RESOLVER.operator_table["*"][0], [terms, base])
        return terms

    def _apply_operator(self, node: Node, operator: Operator, operands: list[Any]) -> OrderedSet:
        if operator.symbol not in "+-" and math.prod(map(len, operands)) > MAX_PRODUCT_COUNT:
            raise self._build_error(node, f"This expands to over {MAX_PRODUCT_COUNT:,} terms")
        if operator.symbol in ("/", "in") and not all(operands):
            return operands[0] | operands[1]  # `.` is empty until the data are known.
        return operator.to_terms(*operands)

    def _build_error(self, location: Node | int, message: str) -> InputError:
        """An error that shows the line of the formula, with a caret under the fault."""
        while isinstance(location, ASTNode):
            location = next(iter(location.args), 0)
        position = (location.source_start or 0) if isinstance(location, Token) else location
        before = self.text[:position].rpartition("\n")[2][-60:]
        line = re.sub(r"\s", " ", before + self.text[position:].partition("\n")[0][:60])
        ending = "" if message.endswith((".", "?")) else "."
        return InputError(
            f"Invalid formula at character {position + 1}. {message}{ending}\n"
            f"  {line}\n  {' ' * len(before)}^"
        )


def _get_symbol(node: Node) -> str:
    return node.operator.symbol if isinstance(node, ASTNode) else ""


def _is_intercept_literal(node: Node) -> bool:
    return isinstance(node, Token) and node.kind is Token.Kind.VALUE and node in ("0", "1")


def _iterate_summands(root: Node) -> Iterator[tuple[Node, bool]]:
    """The operands of the outermost sum from left to right, and whether each is added."""
    stack = [(root, True, True)]
    while stack:
        node, is_added, is_leftmost = stack.pop()
        symbol = _get_symbol(node)
        # In `a + (b - a)` the removal applies only inside the parentheses, unlike a `- 1`.
        is_local = symbol == "-" and not (is_leftmost or _is_intercept_literal(node.args[-1]))
        if not is_added or symbol not in ("+", "-") or is_local:
            yield node, is_added
        else:
            *left, right = node.args
            stack += [(right, symbol == "+", False), *((x, True, is_leftmost) for x in left)]
