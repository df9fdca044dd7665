"""Parses SQL with sqlglot, and says where in the text a mistake is.

sqlglot translates among dialects, so it rewrites what it reads. That is switched off here: a function keeps
its name and its arguments as they were written, and means what our own table says.
"""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, NoReturn

from sqlglot import exp
from sqlglot.dialects.duckdb import DuckDB
from sqlglot.errors import ParseError, TokenError
from sqlglot.parsers.duckdb import DuckDBParser
from sqlglot.tokenizer_core import Token, TokenType

from pipeline.errors import DefinitionError
from pipeline.expr.intervals import UNITS
from pipeline.expr.types import Mistake

MOST_CHARACTERS = 200_000
MOST_BRACKETS = 64
_OPENING = (TokenType.L_PAREN, TokenType.L_BRACKET, TokenType.L_BRACE, TokenType.CASE)
_CLOSING = (TokenType.R_PAREN, TokenType.R_BRACKET, TokenType.R_BRACE, TokenType.END)
_WITH_KEYWORDS = ("CAST", "TRY_CAST", "EXTRACT", "SUBSTRING", "TRIM", "POSITION")
_ARITHMETIC = (*DuckDBParser.TERM, *DuckDBParser.FACTOR, *DuckDBParser.EXPONENT)
_BITWISE = ((TokenType.AMP,), (TokenType.PIPE,), (TokenType.DPIPE,), (TokenType.LT,) * 2, (TokenType.GT,) * 2)
_SHOWN = 80

Syntax = exp.Expr


class _Dialect(DuckDB):
    INDEX_OFFSET = 0


def _typed(parser: Any, value: Syntax, type: Syntax) -> Syntax:
    """In DATE '2025-01-31'::TEXT the type belongs to the literal, and not to all that follows."""
    literal = value
    while not isinstance(literal, exp.Literal):
        literal = literal.this
    typed: Syntax = parser.expression(exp.Cast(this=literal.copy(), to=type))
    literal.replace(typed)
    return typed if literal is value else value


def _complement(parser: Any) -> Syntax:
    """In DuckDB, ~a + 1 is ~(a + 1), and ~a & 6 is (~a) & 6, but 1 + ~a & 6 is 1 + (~a & 6)."""
    tilde, start = parser._prev, parser._index - 1
    made: Syntax = parser.expression(exp.BitwiseNot(this=parser._parse_term()))
    if start and parser._tokens[start - 1].token_type in _ARITHMETIC:
        after = tuple(token.token_type for token in parser._tokens[parser._index : parser._index + 2])
        if after[:1] in _BITWISE or after in _BITWISE:
            parser.raise_error("Expecting brackets, to say how far the ~ reaches.", tilde)
    return made


class _Parser(DuckDBParser):
    FUNCTIONS: ClassVar = {}
    EXTRACT_FUNCTIONS: ClassVar = {}
    FUNC_TOKENS: ClassVar = {*DuckDBParser.FUNC_TOKENS, TokenType.SESSION}
    FUNCTION_PARSERS: ClassVar = {name: DuckDBParser.FUNCTION_PARSERS[name] for name in _WITH_KEYWORDS}
    NO_PAREN_FUNCTION_PARSERS: ClassVar = {
        name: DuckDBParser.NO_PAREN_FUNCTION_PARSERS[name] for name in ("ANY", "CASE")
    }
    UNARY_PARSERS: ClassVar = {**DuckDBParser.UNARY_PARSERS, TokenType.TILDE: _complement}
    TYPE_LITERAL_PARSERS: ClassVar = dict.fromkeys(exp.DType, _typed)
    ARRAY_CONSTRUCTORS: ClassVar = {}
    ODBC_DATETIME_LITERALS: ClassVar = {}
    patience = 0

    def expression(self, instance: Any, token: Token | None = None, comments: list[str] | None = None) -> Any:
        instance.meta.setdefault("near", self._prev.start)
        return super().expression(instance, token, comments)

    def _parse_bracket(self, this: Syntax | None = None) -> Syntax | None:
        """Only the bare word ARRAY starts a list. After `t.array` or `list(x)`, a bracket is an index."""
        if this is not None and self._match(TokenType.L_BRACE, advance=False):  # sqlglot would drop `this`
            self.raise_error("Expecting no name before a struct. A MAP can come only from a field.")
        bare = self._prev.token_type is TokenType.ARRAY and isinstance(this, exp.Column) and not this.table
        starts = bare and self._match(TokenType.L_BRACKET, advance=False)
        return super()._parse_bracket(None if starts else this)

    def _parse_in(self, this: Syntax | None, alias: bool = False) -> Any:
        """`IN [1, NULL]` looks in a list, and so is not `IN (1, NULL)`."""
        if self._match(TokenType.L_BRACKET, advance=False):
            return self.expression(exp.In(this=this, field=self._parse_column()))
        return super()._parse_in(this, alias)

    def _parse_interval_span(self, this: Syntax, *args: Any, **options: Any) -> exp.Interval:
        """A text that has its own units is read whole, as a cast reads it."""
        if not this.is_string or not re.search(r"[^\d\s.+-]", this.name):
            return super()._parse_interval_span(this, *args, **options)
        if self._curr.token_type is TokenType.VAR and self._curr.text.lower().removesuffix("s") in UNITS:
            self.raise_error("Expecting no unit after a text that has its own.")
        whole: exp.Interval = self.expression(exp.Interval(this=this))
        return whole

    def _parse_join(self, *args: Any, **options: Any) -> exp.Join | None:
        """sqlglot takes a JOIN whose ON was forgotten for a cross product."""
        first = self._curr
        join = super()._parse_join(*args, **options)
        if join and first.token_type not in (TokenType.COMMA, TokenType.CROSS):
            join.meta["needs_condition"] = join.method not in ("NATURAL", "POSITIONAL")
        return join

    def _retreat(self, index: int) -> None:
        """Backtracking can take exponential time."""
        self.patience -= max(self._index - index, 0)
        if self.patience < 0:
            raise RecursionError
        super()._retreat(index)

    def _warn_unsupported(self) -> None:
        """The log is no place for the text, which is refused anyway."""


class Source:
    """The text of an expression or a query. `what` starts each message about it."""

    def __init__(self, text: object, what: str) -> None:
        self.what = what = what[:1].upper() + what[1:]
        if callable(text):
            raise DefinitionError(
                f"{what} must be SQL text, not a function. Mark the function with @topology.function, and "
                "call it by name in the text."
            )
        if not isinstance(text, str):
            raise DefinitionError(f"{what} must be SQL text, not {text!r}.")
        if len(text) > MOST_CHARACTERS:
            raise DefinitionError(
                f"{what} has {len(text):,} characters, and the limit is {MOST_CHARACTERS:,}."
            )
        self.text = text.removeprefix("\ufeff")

    def _refuse_at(self, offset: int, problem: str) -> NoReturn:
        before = self.text[:offset].split("\n")
        column = len(before[-1])
        start = max(column - _SHOWN // 2, 0)
        line = self.text.split("\n")[len(before) - 1][start : start + _SHOWN].replace("\t", " ").rstrip()
        raise DefinitionError(
            f"{self.what}, line {len(before)}, column {column + 1}: {problem}\n  {line}\n  "
            f"{' ' * (column - start)}^"
        ) from None

    def refuse(self, node: Syntax | None, problem: str) -> NoReturn:
        while node is not None:
            places = [
                at
                for each in node.walk()
                if (at := each.meta.get("start", each.meta.get("near"))) is not None
                and (at or not isinstance(each, exp.Star))  # sqlglot adds one where SELECT is left out
            ]
            if places:
                self._refuse_at(min(places), problem)
            node = node.parent
        self._refuse_at(len(self.text) - len(self.text.lstrip()), problem)

    def only(self, node: Syntax, *known: str) -> None:
        """Refuses a clause or an option that would otherwise be ignored."""
        for name, value in node.args.items():
            if name not in known and value not in (None, False, []):
                part = value[0] if isinstance(value, list) else value
                words = (
                    part.sql(_Dialect).strip()[:40] if isinstance(part, Syntax) else name.strip("_").upper()
                )
                self.refuse(
                    part if isinstance(part, Syntax) else node,
                    f"`{words}` is not supported here. Leave it out.",
                )

    @contextmanager
    def at(self, node: Syntax | None) -> Iterator[None]:
        try:
            yield
        except Mistake as mistake:
            self.refuse(node, str(mistake))

    @contextmanager
    def working(self) -> Iterator[None]:
        """Room to recurse as deep as the limits allow."""
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(max(limit, 6000))
        try:
            with self.at(None):
                yield
        except RecursionError:
            self.refuse(None, "This is nested too deeply. Split it into several steps.")
        finally:
            sys.setrecursionlimit(limit)

    def _tokens(self) -> list[Token]:
        tokenizer, depth = _Dialect().tokenizer(), 0
        try:
            tokens = tokenizer.tokenize(self.text)
        except TokenError:
            end = tokenizer.tokens[-1].end + 1 if tokenizer.tokens else 0
            self._refuse_at(
                len(self.text) - len(self.text[end:].lstrip()), "A quote or a comment is not closed."
            )
        for token in tokens:
            depth += (token.token_type in _OPENING) - (token.token_type in _CLOSING)
            if depth > MOST_BRACKETS:
                self._refuse_at(
                    token.start, f"Brackets may be nested {MOST_BRACKETS} deep. Split this into steps."
                )
            if token.token_type is TokenType.VAR and (
                odd := set(token.text) & set("\u2018\u2019\u201c\u201d")
            ):
                self._refuse_at(
                    token.start, f"{min(odd)} is a typographic quote. Use ' for text, and \" for names."
                )
        return tokens

    def split(self) -> list[str]:
        """The parts between commas that are outside brackets, less comments, and with single spaces."""
        parts, depth, end = [""], 0, 0
        for token in self._tokens():
            depth += (token.token_type in _OPENING[:3]) - (token.token_type in _CLOSING[:3])
            if token.token_type is TokenType.COMMA and not depth:
                parts.append("")
            else:
                parts[-1] += (
                    " " * bool(parts[-1] and token.start > end) + self.text[token.start : token.end + 1]
                )
            end = token.end + 1
        if not all(parts):
            self.refuse(None, "A term is missing.")
        return parts

    def parse(self, *, expressions: bool = False) -> list[Syntax]:
        """The statements, or else a list of expressions."""
        tokens, parser = self._tokens(), _Parser(dialect=_Dialect())
        if not any(token.token_type is not TokenType.SEMICOLON for token in tokens):
            self.refuse(None, "There is nothing here.")
        parser.patience, found = 100_000 + 20 * len(tokens), list[Any]()

        def parse_list(parser: Any) -> None:
            found.extend(parser._parse_csv(parser._parse_expression))

        try:
            found += (
                parser._parse(parse_list, tokens, self.text)
                if expressions
                else parser.parse(tokens, self.text)
            )
        except ParseError as error:
            if isinstance(error.__cause__, RecursionError):
                raise error.__cause__ from None
            self._refuse_syntax(error, tokens)
        return [each for each in found if each is not None and not isinstance(each, exp.Semicolon)]

    def _refuse_syntax(self, error: ParseError, tokens: list[Token]) -> NoReturn:
        first = error.errors[0] if error.errors else {}
        token = next(
            (t for t in tokens if (t.line, t.col) == (first.get("line"), first.get("col"))), tokens[-1]
        )
        hint = description if (description := first.get("description", "")).startswith("Expecting") else ""
        self._refuse_at(token.start, f"The syntax is wrong at or after {token.text[:30]!r}. {hint}".strip())
