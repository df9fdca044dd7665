"""LIKE, and regular expressions. Those are RE2's, as DuckDB's are, so a match takes linear time."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar, cast

from pipeline.expr.functions.registry import fixed, generic, sized
from pipeline.expr.functions.text import lower
from pipeline.expr.python import call
from pipeline.expr.tree import Constant, Expr, Function
from pipeline.expr.types import BOOL, INT, TEXT, Mistake, list_of

_NO_TEXT, _WHOLE_MATCH = Constant("", TEXT), Constant(0, INT)
_KNOWN_TEXTS, _LONGEST_KNOWN = 16_384, 256
T = TypeVar("T")


@lru_cache(maxsize=512)
def _like_pattern(pattern: str, escape: str) -> Callable[[str], object]:
    if len(escape) > 1:
        raise ValueError("ESCAPE takes one character")
    parts, characters = [""], iter(pattern)
    for each in characters:
        if each == escape:
            if not (each := next(characters, "")):
                raise ValueError("the pattern ends with its escape character")
            parts[-1] += re.escape(each)
        elif each == "%":
            parts.append("")
        else:
            parts[-1] += "." if each == "_" else re.escape(each)
    # The first place at which a middle part fits is as good as any, so nothing need be tried twice.
    middle = "".join(f"(?>.*?{part})" for part in parts[1:-1])
    return re.compile(parts[0] + middle + (f".*{parts[-1]}" if parts[1:] else ""), re.DOTALL).fullmatch


def _check(make: Callable[..., object], pattern: Expr, options: Expr) -> None:
    if (
        isinstance(pattern, Constant)
        and isinstance(options, Constant)
        and None not in (pattern.value, options.value)
    ):
        try:
            make(pattern.value, options.value)
        except ValueError as error:
            raise Mistake(f"The pattern cannot be used: {error}.") from None


@generic("LIKE", TEXT, TEXT, TEXT)
def _like(text: Expr, pattern: Expr, escape: Expr = _NO_TEXT) -> Expr:
    _check(_like_pattern, pattern, escape)
    return call(
        Function("LIKE", lambda t, p, e: _like_pattern(p, e)(t) is not None), [text, pattern, escape], BOOL
    )


@generic("ILIKE", TEXT, TEXT, TEXT)
def _ilike(text: Expr, pattern: Expr, escape: Expr = _NO_TEXT) -> Expr:
    return _like(*(call(Function("lower", lower), [each], TEXT) for each in (text, pattern, escape)))


@lru_cache(maxsize=512)
def _regex(pattern: str | bytes, flags: str) -> Any:
    """With bytes it matches UTF-8 just the same, and spares the library the work of counting characters."""
    import re2

    options = re2.Options()
    options.log_errors = False
    for flag in flags.replace(" ", ""):
        if flag in "ci":
            options.case_sensitive = flag == "c"
        elif flag in "mnps":
            options.dot_nl = flag == "s"
        elif flag == "l":
            options.literal = True
        elif flag != "g":
            raise ValueError(f"there is no option {flag!r}")
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        raise ValueError(error.args[0].decode(errors="replace").partition(":")[0]) from None


@lru_cache(maxsize=512)
def _finder(pattern: bytes, flags: str) -> Callable[[bytes], object]:
    """A set of one pattern tells whether it is found several times faster than a search says where."""
    import re2

    regex = _regex(pattern, flags)
    try:
        (patterns := re2.Set.SearchSet(regex.options)).Add(pattern)
        patterns.Compile()
    except re2.error:  # too large for a set
        return cast(Callable[[bytes], object], regex.search)
    return cast(Callable[[bytes], object], patterns.Match)


def _with_regex(
    name: str, run: Callable[..., Any], gives: Any, pattern: Expr, flags: Expr, *args: Expr
) -> Expr:
    """`run` takes the pattern, the options and the arguments."""
    _check(_regex, pattern, flags)
    return call(Function(name, run), [pattern, flags, *args], gives)


def _remembering(run: Callable[..., T]) -> Callable[..., T]:
    """A call to RE2 costs as much as reading several records, and a column's texts often repeat."""
    known = lru_cache(maxsize=_KNOWN_TEXTS)(run)

    def answer(pattern: str, flags: str, text: str, *rest: int) -> T:
        is_short = len(pattern) + len(flags) + len(text) <= _LONGEST_KNOWN
        return (known if is_short else run)(pattern, flags, text, *rest)

    return answer


@_remembering
def _is_found(pattern: str, flags: str, text: str) -> bool:
    return _finder(pattern.encode(), flags)(text.encode()) is not None


@generic("regexp_matches", TEXT, TEXT, TEXT)
def _matches(text: Expr, pattern: Expr, flags: Expr = _NO_TEXT) -> Expr:
    return _with_regex("regexp_matches", _is_found, BOOL, pattern, flags, text)


@_remembering
def _is_whole(pattern: str, flags: str, text: str) -> bool:
    return _regex(pattern.encode(), flags).fullmatch(text.encode()) is not None


@generic("regexp_full_match", TEXT, TEXT, TEXT)
def _full_match(text: Expr, pattern: Expr, flags: Expr = _NO_TEXT) -> Expr:
    return _with_regex("regexp_full_match", _is_whole, BOOL, pattern, flags, text)


@_remembering
def _group(pattern: str, flags: str, text: str, group: int) -> str:
    found = (regex := _regex(pattern.encode(), flags)).search(text.encode())
    return ((found and 0 <= group <= regex.groups and found.group(group)) or b"").decode()


@generic("regexp_extract", TEXT, TEXT, INT, TEXT)
def _extract(text: Expr, pattern: Expr, group: Expr = _WHOLE_MATCH, flags: Expr = _NO_TEXT) -> Expr:
    return _with_regex("regexp_extract", _group, TEXT, pattern, flags, text, group)


def _groups(pattern: str, flags: str, text: str, group: int) -> list[str | None]:
    if not 0 <= group <= (regex := _regex(pattern, flags)).groups:
        raise ValueError(f"the pattern has no group {group}")
    return [found.group(group) for found in regex.finditer(text)]


@generic("regexp_extract_all", TEXT, TEXT, INT, TEXT)
def _extract_all(text: Expr, pattern: Expr, group: Expr = _WHOLE_MATCH, flags: Expr = _NO_TEXT) -> Expr:
    gives = list_of(Constant(None, TEXT).type)
    return _with_regex("regexp_extract_all", _groups, gives, pattern, flags, text, group)


def _replaced(pattern: str, flags: str, text: str, new: str, every: bool) -> str:
    regex = _regex(pattern, flags)
    parts, pieces, end, size = re.split(r"\\(.?)", new, flags=re.DOTALL), [], None, 0
    if any(each != "\\" and not (each.isdigit() and int(each) <= regex.groups) for each in parts[1::2]):
        raise ValueError("the replacement names a group that the pattern does not have")
    for found in regex.finditer(text):
        if found.start() == found.end() == end:
            continue  # RE2 makes no empty match where another ended
        filled = (found.group(int(p)) or "" if at % 2 and p != "\\" else p for at, p in enumerate(parts))
        pieces.append(text[end or 0 : found.start()] + "".join(filled))
        end, size = found.end(), sized(size + len(pieces[-1]))
        if not every:
            break
    return "".join(pieces) + text[end or 0 :]


@generic("regexp_replace", TEXT, TEXT, TEXT, TEXT)
def _replace(text: Expr, pattern: Expr, new: Expr, flags: Expr = _NO_TEXT) -> Expr:
    every = Constant("g" in fixed(flags, "The options of regexp_replace"), BOOL)
    return _with_regex("regexp_replace", _replaced, TEXT, pattern, flags, text, new, every)


def _pieces(pattern: str, flags: str, text: str) -> list[str]:
    pieces, end = [], 0
    for found in _regex(pattern, flags).finditer(text):
        if found.end() == found.start():
            raise ValueError("the pattern matches an empty text, so there is nothing to split at")
        pieces.append(text[end : found.start()])
        end = found.end()
    return [*pieces, text[end:]]


@generic("regexp_split_to_array string_split_regex", TEXT, TEXT, TEXT)
def _split(text: Expr, pattern: Expr, flags: Expr = _NO_TEXT) -> Expr:
    return _with_regex("regexp_split_to_array", _pieces, list_of(TEXT), pattern, flags, text)
