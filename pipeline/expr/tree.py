"""An expression, typed and immutable. Two are equal if their texts are, which are stable across runs."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

from pipeline.data.fields import FieldType
from pipeline.expr.types import Mistake, nullable, sql_name

MOST_DEPTH = 200
MOST_TERMS = 20_000
_FLOATS = ("real", "float")
_SPELLED_ALIKE = {"real": _FLOATS, "float": _FLOATS, "timestamp": ("timestamp", "datetime")}


class Expr:
    __slots__ = ("columns", "depth", "size", "text", "type")

    def __init__(self, type: FieldType, text: str, columns: frozenset[str] = frozenset()) -> None:
        self.type, self.text, self.columns, self.depth, self.size = type, text, columns, 1, 1

    def __repr__(self) -> str:
        return self.text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and (self.text, self.type.kind) == (other.text, other.type.kind)

    def __hash__(self) -> int:
        return hash(self.text)

    def walk(self) -> Iterator["Expr"]:
        ahead: list[Expr] = [self]
        while ahead:
            yield (each := ahead.pop())
            if isinstance(each, Call):
                ahead += reversed(each.args)

    def replace(self, by: Callable[["Expr"], "Expr | None"]) -> "Expr":
        """With each outermost part for which `by` gives something replaced by that."""
        if (found := by(self)) is not None:
            return found
        if not isinstance(self, Call):
            return self
        args = [arg.replace(by) for arg in self.args]
        changed = any(new is not old for new, old in zip(args, self.args, strict=True))
        return Call(self.function, args, self.type) if changed else self

    def substitute(self, columns: Mapping[str, "Expr"]) -> "Expr":
        def by(part: Expr) -> Expr | None:
            if isinstance(part, Column):
                return columns.get(part.name)
            return None if any(name in columns for name in part.columns) else part

        return self.replace(by)

    @property
    def digest(self) -> str:
        return blake2b(self.text.encode(errors="replace"), digest_size=4).hexdigest()

    @property
    def code(self) -> list[object]:
        """The user's functions that it calls."""
        calls = (each.function for each in self.walk() if isinstance(each, Call))
        return list(dict.fromkeys(function.user for function in calls if function.user))


class Column(Expr):
    __slots__ = ("name",)

    def __init__(self, name: str, type: FieldType) -> None:
        super().__init__(type, name, frozenset([name]))
        self.name = name


class Constant(Expr):
    """A parameter may be a secret, so the text of one, and of what is made from one, has only a digest."""

    __slots__ = ("parameter", "value")

    def __init__(self, value: Any, type: FieldType, parameter: str = "") -> None:
        text = _spelled(value)
        if parameter:
            text = f"${parameter}:{blake2b(text.encode(errors='replace'), digest_size=8).hexdigest()}"
        super().__init__(nullable(type, value is None), text)
        self.value, self.parameter = value, parameter


def _spelled(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return "NULL" if value is None else str(value).upper()
    if isinstance(value, list | frozenset):
        items = list(map(_spelled, value))
        return f"[{', '.join(items if isinstance(value, list) else sorted(items))}]"
    return repr(value) if isinstance(value, str | float) else f"{value}"


def _among(args: Sequence[Expr], constant: Constant) -> str:
    """0.5 may be a DECIMAL, a REAL or a DOUBLE. It says which, unless another argument shows that."""
    kinds = _SPELLED_ALIKE.get((constant.type.item or constant.type).kind)
    if not kinds or any(arg.type.kind in kinds for arg in args if not isinstance(arg, Constant)):
        return constant.text
    return f"{constant.text}::{sql_name(constant.type)}"


def never(_: Iterable[bool]) -> bool:
    return False


def always(_: Iterable[bool]) -> bool:
    return True


@dataclass(frozen=True, eq=False)
class Function:
    """An operator or a function, for certain types of argument. It raises for a value that it cannot take."""

    name: str
    """With the texts of its arguments, this must tell it from every other."""
    run: Callable[..., Any] | None = None
    template: str = ""
    """Python that takes the place of a call of `run`, in which `{0}` is an argument and `{run}` is `run`."""
    strict: bool = True
    """A null argument makes the result null, with no call."""
    nulls: Callable[[Sequence[bool]], bool] = any
    """Whether the result may be null, given whether each argument may."""
    infix: bool = False
    user: object = None


class Call(Expr):
    __slots__ = ("args", "function")

    def __init__(self, function: Function, args: Sequence[Expr], type: FieldType) -> None:
        depth, size = 1 + max((arg.depth for arg in args), default=0), 1 + sum(arg.size for arg in args)
        if depth > MOST_DEPTH or size > MOST_TERMS:
            raise Mistake(
                f"An expression may be {MOST_DEPTH} operations deep, and have {MOST_TERMS:,} terms. Compute "
                "part of it in an earlier step."
            )
        texts = [_among(args, arg) if isinstance(arg, Constant) else arg.text for arg in args]
        if function.infix:
            text = f"({f' {function.name} '.join(texts)})"
        else:
            text = f"{function.name}({', '.join(texts)})"
        columns = frozenset[str]().union(*(arg.columns for arg in args))
        super().__init__(nullable(type, function.nulls([arg.type.nullable for arg in args])), text, columns)
        self.function, self.args, self.depth, self.size = function, tuple(args), depth, size


def operands(expr: Expr, name: str) -> tuple[Expr, ...]:
    """Its arguments, if it is a call of the function with this name."""
    return expr.args if isinstance(expr, Call) and expr.function.name == name else ()
