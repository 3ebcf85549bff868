"""The tokenizer of the model syntax. Each token records its line number."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxbayes.errors import InputError

MAX_CHARACTER_COUNT = 1_000_000
NAME = r"(?:[^\W\d]|\.(?!\d))[\w.]*"
TOKEN = re.compile(
    rf"""(?P<space>[^\S\n]+|[#!].*)
    |(?P<end>[\n;])
    |(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)
    |(?P<name>{NAME}|`[^`\n]+`)
    |(?P<text>"[^"\n]*"|'[^'\n]*')
    |(?P<operator>=[ \t]*~|~\*~|~[ \t]*~|:[ \t]*=|<~|==|[~=<>|%])
    |(?P<sign>\*\*|[-+*/^(),:?])
    |(?P<invalid>.)""",
    re.VERBOSE,
)
# What word processors and PDF files put in place of the characters that were typed.
TYPESET = str.maketrans("˜∼～−–∗ˆ‘’“”", "~~~--*^''\"\"", "\ufeff\u200b")
# The R statement that holds the syntax, as in `model <- ' ... '`.
R_STRING = re.compile(rf"""\s*(?:{NAME}\s*(?:<-|=)\s*)?(['"])(.*)\1\s*;?""", re.DOTALL)


class Token(NamedTuple):
    kind: str
    text: str
    line: int


class Statement:
    """The tokens of one statement, and a cursor that moves along them."""

    def __init__(self, tokens: Sequence[Token], lines: Sequence[str]) -> None:
        self.tokens, self._lines, self._index = tokens, lines, 0

    def peek(self, offset: int = 0) -> Token:
        if (index := self._index + offset) < len(self.tokens):
            return self.tokens[index]
        return Token("end", "", self.tokens[-1].line)

    def take(self) -> Token:
        token, self._index = self.peek(), self._index + 1
        return token

    def get_remaining(self) -> Sequence[Token]:
        return self.tokens[self._index :]

    def is_at(self, sign: str, offset: int = 0) -> bool:
        token = self.peek(offset)
        return token.kind in ("sign", "operator") and token.text == sign

    def accept(self, sign: str) -> bool:
        """Advance past `sign` if it is the next token."""
        is_present = self.is_at(sign)
        self._index += is_present
        return is_present

    def expect(self, sign: str) -> None:
        if not self.accept(sign):
            raise self.build_unexpected_error(repr(sign))

    def take_name(self) -> str:
        if self.peek().kind != "name":
            raise self.build_unexpected_error("a name")
        return self.take().text

    def build_unexpected_error(self, expected: str) -> InputError:
        token = self.peek()
        actual = "the end of the statement" if token.kind == "end" else repr(token.text)
        return self.build_error(f"expected {expected}, but found {actual}.")

    def build_error(self, message: str) -> InputError:
        line = self.peek().line
        return InputError(f"Line {line}, {self._lines[line - 1].strip()[:80]!r}: {message}")


def split_statements(syntax: str | Sequence[str]) -> Iterator[Statement]:
    """Each statement. It continues over a line end that has an operator on either side."""
    lines = _split_lines(syntax)
    current: list[Token] = []
    after_line_end = False
    for token in _tokenize(lines):
        if token.kind == "end" and token.text == "\n":
            after_line_end = True
            continue
        is_new = after_line_end and current and not _is_continuation(current[-1], token)
        if current and (is_new or token.kind == "end"):
            yield Statement(current, lines)
            current = []
        if token.kind != "end":
            current.append(token)
        after_line_end = False
    if current:
        yield Statement(current, lines)


def quote_name(name: str) -> str:
    """A name as it must be written in the syntax."""
    return name if re.fullmatch(NAME, name) else f"`{name}`"


def _is_continuation(last: Token, first: Token) -> bool:
    joins = ("sign", "operator")
    return (last.kind in joins and last.text != ")") or (first.kind in joins and first.text != "(")


def _split_lines(syntax: str | Sequence[str]) -> list[str]:
    parts = [syntax] if isinstance(syntax, str) else syntax
    if not isinstance(parts, Sequence) or not all(isinstance(part, str) for part in parts):
        raise InputError(f"The syntax must be a string or a list of strings, not {syntax!r:.80}.")
    text = "\n".join(parts).translate(TYPESET).rstrip()
    if len(text) > MAX_CHARACTER_COUNT:
        raise InputError(
            f"The syntax has {len(text):,} characters; the limit is {MAX_CHARACTER_COUNT:,}."
        )
    if inner := R_STRING.fullmatch(text):
        text = "\n" * text.count("\n", 0, inner.start(2)) + inner[2]
    return text.splitlines()


def _tokenize(lines: Sequence[str]) -> Iterator[Token]:
    for number, line in enumerate(lines, 1):
        for match in TOKEN.finditer(line + "\n"):
            kind, text = str(match.lastgroup), match[0]
            if kind == "operator":
                text = "".join(text.split())
            elif kind == "text" or (kind == "name" and text[0] == "`"):
                text = text[1:-1]
            if kind != "space":
                yield Token(kind, text, number)
