"""A fingerprint of a user's function, to notice that it has changed since the last deploy.

It covers the bytecode, constants, defaults and closure, and the plain values and functions of the same module
that the code names. It is blind to comments and line numbers, and to anything imported from elsewhere.
"""

import re
from collections.abc import Iterator
from datetime import date, timedelta
from decimal import Decimal
from enum import Enum
from functools import partial
from hashlib import blake2b
from operator import attrgetter, itemgetter, methodcaller
from types import CodeType, FunctionType, MethodType
from typing import Any

_PLAIN = (type(None), bool, int, float, str, bytes, Decimal, date, timedelta, Enum)


def fingerprint(*things: object) -> str:
    text = "\0".join(part for thing in things for part in _parts(thing, set()))
    return blake2b(text.encode(errors="backslashreplace"), digest_size=8).hexdigest()


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _parts(thing: Any, seen: set[int]) -> Iterator[str]:
    if isinstance(thing, _PLAIN):
        yield repr(thing)
    elif id(thing) in seen:
        yield "again"
    else:
        for part in _contents(thing):
            yield from _parts(part, seen | {id(thing)})


def _contents(thing: Any) -> list[Any]:
    match thing:
        case CodeType():
            return [thing.co_code, thing.co_names, thing.co_consts]
        case FunctionType():
            named = (thing.__globals__.get(name) for name in _names(thing.__code__))
            ours = [v for v in named if not isinstance(v, FunctionType) or v.__module__ == thing.__module__]
            cells = [cell.cell_contents for cell in thing.__closure__ or () if "empty" not in repr(cell)[-8:]]
            return [thing.__code__, thing.__defaults__, thing.__kwdefaults__, cells, ours]
        case MethodType():
            return [thing.__func__, getattr(thing.__self__, "__dict__", None)]
        case partial():
            return [thing.func, thing.args, thing.keywords]
        case attrgetter() | itemgetter() | methodcaller():
            return list(thing.__reduce__())
        case re.Pattern():
            return [thing.pattern, thing.flags]
        case tuple() | list():
            return list(thing)
        case set() | frozenset():
            return sorted(repr(item) for item in thing if isinstance(item, _PLAIN))
        case dict():
            return [part for item in thing.items() for part in item]
        case _ if callable(thing) and not isinstance(thing, type) and isinstance(thing.__call__, MethodType):
            return [thing.__call__]
    return [thing.__qualname__ if isinstance(thing, type) else type(thing).__qualname__]
