"""Functions of text. Places count characters, from 1."""

import base64
import hashlib
import unicodedata
from collections.abc import Callable
from functools import cache
from typing import Any

from pipeline.expr.casts import cast
from pipeline.expr.functions.registry import function, generic, sized
from pipeline.expr.python import call
from pipeline.expr.tree import Expr, Function, never
from pipeline.expr.types import TEXT, list_of

_SPACES = " \u00a0\u1680\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))


@cache
def _recased(character: str, change: Callable[[str], str]) -> str:
    """SQL changes one character into one, where Python may make several."""
    candidates = change(character), character.title() if change is str.upper else character
    return {"ßupper": "ẞ", "İlower": "i"}.get(character + change.__name__) or next(
        (each for each in candidates if len(each) == 1), character
    )


@function("lower lcase")
def lower(text: str) -> str:
    return text.lower() if text.isascii() else "".join([_recased(each, str.lower) for each in text])


@function("upper ucase")
def _upper(text: str) -> str:
    return text.upper() if text.isascii() else "".join([_recased(each, str.upper) for each in text])


@function("length len char_length character_length")
def _length(text: str) -> int:
    return len(text)


@function("strlen")
def _strlen(text: str) -> int:
    return len(text.encode())


@function("octet_length")
def _octet_length(data: bytes) -> int:
    return len(data)


@function("substring substr")
def _substring(text: str, start: int, length: int = 2**32) -> str:
    first = start - 1 if start >= 0 else len(text) + start
    low, high = sorted((first, first + length))
    return text[max(low, 0) : max(high, 0)]


@function("left")
def _left(text: str, count: int) -> str:
    return text[:count]


@function("right")
def _right(text: str, count: int) -> str:
    return text[-count:] if count else ""


@function("trim")
def _trim(text: str, characters: str = _SPACES) -> str:
    return text.strip(characters)


@function("ltrim")
def _ltrim(text: str, characters: str = _SPACES) -> str:
    return text.lstrip(characters)


@function("rtrim")
def _rtrim(text: str, characters: str = _SPACES) -> str:
    return text.rstrip(characters)


def _padding(text: str, length: int, filler: str) -> str:
    if (missing := sized(length) - len(text)) <= 0:
        return ""
    if not filler:
        raise ValueError("the padding is empty")
    return (filler * (missing // len(filler) + 1))[:missing]


@function("lpad")
def _lpad(text: str, length: int, filler: str) -> str:
    return _padding(text, length, filler) + text[: max(length, 0)]


@function("rpad")
def _rpad(text: str, length: int, filler: str) -> str:
    return text[: max(length, 0)] + _padding(text, length, filler)


@function("repeat")
def _repeat(text: str, count: int) -> str:
    sized(len(text) * count)
    return text * count


@function("replace")
def _replace(text: str, old: str, new: str) -> str:
    if not old:
        return text
    if len(new) > len(old):
        sized(len(text) + text.count(old) * (len(new) - len(old)))
    return text.replace(old, new)


@function("translate")
def _translate(text: str, old: str, new: str) -> str:
    return text.translate({ord(each): new[at : at + 1] for at, each in reversed(list(enumerate(old)))})


@function("reverse")
def _reverse(text: str) -> str:
    """DuckDB keeps whole what a reader sees as one character. Marks and CR LF are the plain cases of that."""
    clusters: list[str] = []
    for each in text:
        if each == "\u200d" or "\U0001f1e6" <= each <= "\U0001f1ff" or "\U0001f3fb" <= each <= "\U0001f3ff":
            raise ValueError("text with joined emoji cannot be reversed")
        if each >= "\u1100" and unicodedata.name(each, "").startswith(
            ("HANGUL JUNGSEONG", "HANGUL JONGSEONG")
        ):
            raise ValueError("text with Hangul in separate letters cannot be reversed")
        if clusters and (
            clusters[-1] + each == "\r\n" or (clusters[-1] >= " " and unicodedata.category(each)[0] == "M")
        ):
            clusters[-1] += each
        else:
            clusters.append(each)
    return "".join(reversed(clusters))


@function("strpos instr position")
def _strpos(text: str, part: str) -> int:
    return text.find(part) + 1


@function("contains")
def _contains(text: str, part: str) -> bool:
    return part in text


@function("starts_with prefix")
def _starts_with(text: str, part: str) -> bool:
    return text.startswith(part)


@function("ends_with suffix")
def _ends_with(text: str, part: str) -> bool:
    return text.endswith(part)


def _split(text: str, separator: str | None) -> list[str]:
    return [text] if separator is None else text.split(separator) if separator else list(text)


@generic("string_split str_split split string_to_array", TEXT, TEXT)
def _string_split(text: Expr, separator: Expr) -> Expr:
    def run(whole: str | None, between: str | None) -> list[str] | None:
        return None if whole is None else _split(whole, between)

    function = Function("string_split", run, strict=False, nulls=lambda args: args[0])
    return call(function, [text, separator], list_of(TEXT))


@function("split_part")
def _split_part(text: str, separator: str, place: int) -> str:
    parts = _split(text, separator)
    return parts[place - (place > 0)] if 0 < abs(place) <= len(parts) else ""


@function("ascii")
def _ascii(text: str) -> int:
    return ord(text[0]) if text else 0


@function("unicode ord")
def _unicode(text: str) -> int:
    return ord(text[0]) if text else -1


@function("chr")
def _chr(code: int) -> str:
    return chr(code).encode().decode()


@function("md5")
def _md5(text: str) -> str:
    return hashlib.md5(text.encode(), usedforsecurity=False).hexdigest()


@function("sha256")
def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


@function("encode")
def _encode(text: str) -> bytes:
    return text.encode()


@function("decode")
def _decode(data: bytes) -> str:
    return data.decode()


@function("hex")
def _hex(data: bytes) -> str:
    return data.hex().upper()


@function("base64 to_base64")
def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _joined(separator: str | None, *parts: Any) -> str | None:
    return None if separator is None else separator.join([part for part in parts if part is not None])


@generic("concat", "any")
def _concat(first: Expr, *others: Expr) -> Expr:
    texts = [cast(each, TEXT) for each in (first, *others)]
    return call(
        Function("concat", lambda *parts: _joined("", *parts), strict=False, nulls=never), texts, TEXT
    )


@generic("concat_ws", TEXT, "any")
def _concat_ws(separator: Expr, first: Expr, *others: Expr) -> Expr:
    texts = [cast(each, TEXT) for each in (separator, first, *others)]
    return call(Function("concat_ws", _joined, strict=False, nulls=lambda args: args[0]), texts, TEXT)
