"""From sqlglot's syntax tree to a typed expression. What it does not know, it refuses."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

from sqlglot import ErrorLevel, exp

from pipeline.data.fields import FieldType
from pipeline.errors import suggest
from pipeline.expr import logic, types
from pipeline.expr.arithmetic import arithmetic, negate
from pipeline.expr.casts import WHOLE, cast, coerce, is_literal, unify
from pipeline.expr.functions import FUNCTIONS, calendar, nested
from pipeline.expr.functions.registry import Overload, apply
from pipeline.expr.intervals import UNITS, unit_name
from pipeline.expr.syntax import Source, Syntax
from pipeline.expr.text import Environment
from pipeline.expr.tree import Constant, Expr
from pipeline.expr.types import INT, TEXT, Mistake
from pipeline.expr.values import constant, number

COMPARISONS: dict[type, str] = {
    exp.EQ: "=",
    exp.NEQ: "<>",
    exp.LT: "<",
    exp.LTE: "<=",
    exp.GT: ">",
    exp.GTE: ">=",
}
CLOCKS = ("now", "get_current_timestamp", "transaction_timestamp", "today", "current_date")
_ARITHMETIC: dict[type, str] = {
    exp.Add: "+",
    exp.Sub: "-",
    exp.Mul: "*",
    exp.Div: "/",
    exp.IntDiv: "//",
    exp.Mod: "%",
}
_AS_FUNCTIONS: dict[type, tuple[str, ...]] = {
    exp.Pow: ("pow", "this", "expression"),
    exp.DPipe: ("||", "this", "expression"),
    exp.BitwiseAnd: ("&", "this", "expression"),
    exp.BitwiseOr: ("|", "this", "expression"),
    exp.BitwiseNot: ("~", "this"),
    exp.BitwiseLeftShift: ("<<", "this", "expression"),
    exp.BitwiseRightShift: (">>", "this", "expression"),
    exp.RegexpLike: ("regexp_matches", "this", "expression"),
    exp.RegexpFullMatch: ("regexp_full_match", "this", "expression"),
    exp.AtTimeZone: ("timezone", "zone", "this"),
    exp.Substring: ("substring", "this", "start", "length"),
    exp.StrPosition: ("strpos", "this", "substr"),
    exp.StartsWith: ("starts_with", "this", "expression"),
}
_TYPES = {
    name: type
    for names, type in {
        "BOOLEAN": types.BOOL,
        "BIGINT INT128": INT,
        "FLOAT": types.REAL,
        "DOUBLE": types.FLOAT,
        "TEXT VARCHAR CHAR": TEXT,
        "DATE": types.DATE,
        "TIME": types.TIME,
        "TIMESTAMP TIMESTAMPNTZ DATETIME": types.TIMESTAMP,
        "TIMESTAMPTZ": types.DATETIME,
        "INTERVAL": types.INTERVAL,
        "UUID": types.UUID,
        "VARBINARY": types.BYTES,
    }.items()
    for name in names.split()
}
_NARROW = {"TINYINT": 8, "SMALLINT": 16, "INT": 32}
_CHANGING = ("random", "uuid", "gen_random_uuid", "uuidv4", "uuidv7", "setseed", "nextval")
_NOT_REPEATABLE = "gives another value each time, so a row's retraction would not cancel it."


def find(name: str, known: Iterable[str]) -> list[str]:
    """Names are matched without regard to case, unless one is spelled just so."""
    near = [each for each in known if each.lower() == name.lower()]
    return [each for each in near if each == name] or near


def name_for(node: Syntax) -> str:
    """A column's name, where the user gave none."""
    if isinstance(node, exp.Column | exp.Dot | exp.Alias):
        return node.alias_or_name
    text = node.sql("duckdb", comments=False, unsupported_level=ErrorLevel.IGNORE)
    words = re.findall(r"[a-z0-9]+", text.lower().replace("(*)", " star"))
    return re.sub(r"^(?![a-z])", "column_", "_".join(words))[:60].rstrip("_")


def chain(node: Syntax) -> list[Syntax]:
    """The operands of a run of AND, or of OR."""
    parts, ahead = [], [node]
    while ahead:
        if type(each := ahead.pop()) is type(node):
            ahead += [each.expression, each.this]
        else:
            parts.append(each)
    return parts


class Translator(ABC):
    def __init__(self, source: Source, environment: Environment) -> None:
        self.source, self.environment = source, environment

    @abstractmethod
    def column(self, parts: list[str], node: Syntax) -> tuple[Expr, list[str]]:
        """The column that a dotted name starts with, and the parts that are left."""

    @abstractmethod
    def special(self, node: Syntax) -> Expr | None:
        """What only a query can have: aggregates, windows, subqueries and the clock. None for the rest."""

    def _other_functions(self) -> Iterable[str]:
        """Those that `special` knows, to suggest for a misspelled name."""
        return ()

    def __call__(self, node: Syntax) -> Expr:
        try:
            return self.special(node) or self._translate(node)
        except Mistake as mistake:
            self.source.refuse(node, str(mistake))

    def _translate(self, node: Syntax) -> Expr:
        kind = type(node)
        if kind in _ARITHMETIC:
            return arithmetic(_ARITHMETIC[kind], self(node.this), self(node.expression))
        if kind in COMPARISONS:
            return self._compare(COMPARISONS[kind], node.this, node.expression)
        if kind in _AS_FUNCTIONS:
            name, *parts = _AS_FUNCTIONS[kind]
            self.source.only(node, *parts, "safe", "zero_start", "clamp_position")
            return apply(name, [self(node.args[part]) for part in parts if node.args.get(part)])
        method: Callable[[Any], Expr] | None = getattr(self, f"_on_{node.key}", None)
        if method is None:
            raise Mistake(
                f"`{node.sql('duckdb', comments=False)[:40]}` is not supported here. A Python function that "
                "is marked with @topology.function can compute anything from one row."
            )
        return method(node)

    def _on_paren(self, node: exp.Paren) -> Expr:
        return self(node.this)

    def _on_column(self, node: exp.Column) -> Expr:
        if node.is_star:
            raise Mistake("A * cannot be part of an expression. Name the columns.")
        found, fields = self.column([part.name for part in node.parts], node)
        for name in fields:
            found = apply("array_extract", [found, constant(name)])
        return found

    def _on_identifier(self, node: exp.Identifier) -> Expr:
        return self.column([node.name], node)[0]

    def _on_dot(self, node: exp.Dot) -> Expr:
        if isinstance(method := node.expression, exp.Anonymous):
            return self._call(method.name.lower(), [self(node.this), *map(self, method.expressions)])
        return apply("array_extract", [self(node.this), constant(node.name)])

    def _on_literal(self, node: exp.Literal) -> Expr:
        return constant(node.name) if node.is_string else number(node.name)

    def _on_rawstring(self, node: Syntax) -> Expr:
        return constant(node.name)

    _on_bytestring = _on_rawstring

    def _on_boolean(self, node: exp.Boolean) -> Expr:
        return constant(bool(node.this))

    def _on_null(self, node: exp.Null) -> Expr:
        return constant(None)

    def _on_placeholder(self, node: exp.Placeholder) -> Expr:
        params = self.environment.params or {}
        if not node.this or node.name not in params:
            advice = (
                suggest(node.name, map(str, params)) if params else 'Pass params={"name": value} for $name.'
            )
            raise Mistake(f"There is no parameter ${node.name}. {advice}")
        return constant(params[node.name], node.name)

    def _on_neg(self, node: exp.Neg) -> Expr:
        return (
            number(f"-{node.this.name}")
            if node.this.is_number and isinstance(node.this, exp.Literal)
            else negate(self(node.this))
        )

    def _on_not(self, node: exp.Not) -> Expr:
        return logic.not_(self(node.this))

    def _on_and(self, node: exp.And) -> Expr:
        return logic.and_(*map(self, chain(node)))

    def _on_or(self, node: exp.Or) -> Expr:
        return logic.or_(*map(self, chain(node)))

    def _compare(self, name: str, one: Syntax, other: Syntax) -> Expr:
        if not (isinstance(one, exp.Tuple) and isinstance(other, exp.Tuple)):
            return logic.compare(name, self(one), self(other))
        if len(one.expressions) != len(other.expressions) or name not in ("=", "<>", logic.SAME):
            raise Mistake("Rows can be compared only by = and <>, with as many values on each side.")
        pairs = zip(one.expressions, other.expressions, strict=True)
        equal = logic.and_(*(self._compare(logic.SAME, *pair) for pair in pairs))
        return logic.not_(equal) if name == "<>" else equal

    def _on_nullsafeeq(self, node: Syntax) -> Expr:
        return self._compare(logic.SAME, node.this, node.expression)

    def _on_nullsafeneq(self, node: Syntax) -> Expr:
        return logic.not_(self._on_nullsafeeq(node))

    def _on_is(self, node: exp.Is) -> Expr:
        if isinstance(node.expression, exp.Null):
            test = logic.is_null(self(node.this))
        elif isinstance(node.expression, exp.Boolean):
            test = logic.compare(logic.SAME, logic.boolean(self(node.this)), self(node.expression))
        else:
            raise Mistake("IS takes NULL, TRUE, FALSE or DISTINCT FROM. To compare values, use =.")
        return logic.not_(test) if node.args.get("negate") else test

    def _on_between(self, node: exp.Between) -> Expr:
        self.source.only(node, "this", "low", "high")
        parts = [self(node.args[part]) for part in ("this", "low", "high")]
        value, low, high = unify(parts) if any(map(is_literal, parts)) else parts
        return logic.and_(logic.compare(">=", value, low), logic.compare("<=", value, high))

    def _on_in(self, node: exp.In) -> Expr:
        self.source.only(node, "this", "expressions", "field")
        if items := node.args.get("field"):
            return apply("contains", [self(items), self(node.this)])
        if isinstance(node.this, exp.Tuple):
            return logic.or_(*(self._compare("=", node.this, each) for each in node.expressions))
        value, options = self(node.this), list(map(self, node.expressions))
        if len(options) == 1 and options[0].type.kind == "list" and value.type.kind != "list":
            return apply("contains", [options[0], value])
        return logic.is_in(value, options)

    def _on_like(self, node: Syntax, *escape: Expr) -> Expr:
        test = apply(node.key.upper(), [self(node.this), self(node.expression), *escape])
        return logic.not_(test) if node.args.get("negate") else test

    _on_ilike = _on_like

    def _on_escape(self, node: exp.Escape) -> Expr:
        if not isinstance(node.this, exp.Like | exp.ILike):
            raise Mistake("ESCAPE goes with LIKE.")
        return self._on_like(node.this, self(node.expression))

    def _on_case(self, node: exp.Case) -> Expr:
        subject, otherwise = node.this and self(node.this), node.args.get("default")
        arms = [(self(arm.this), self(arm.args["true"])) for arm in node.args["ifs"]]
        if subject:
            arms = [(logic.compare("=", subject, when), then) for when, then in arms]
        return logic.case(arms, otherwise and self(otherwise))

    def _type(self, node: exp.DataType) -> tuple[FieldType, range]:
        name, sizes = getattr(node.this, "name", ""), [each.name for each in node.expressions]
        if name == "ARRAY" and node.expressions and not node.args.get("values"):
            item, within = self._type(node.expressions[0])
            return types.list_of(types.nullable(item)), within
        if name == "DECIMAL" and all(map(str.isdigit, sizes)):
            precision, scale, *_ = *map(int, sizes or ["18", "3"]), 0
            if not (1 <= precision <= types.DIGITS and scale <= precision):
                raise Mistake(f"A DECIMAL has 1 to {types.DIGITS} digits, of which some are after the point.")
            return types.decimal(precision, scale), WHOLE
        if name in _NARROW:
            return INT, range(-(2 ** (_NARROW[name] - 1)), 2 ** (_NARROW[name] - 1))
        if name not in _TYPES or (sizes and _TYPES[name] is not TEXT):
            known = ", ".join(dict.fromkeys(map(types.sql_name, _TYPES.values())))
            raise Mistake(
                f"There is no cast to {node.sql('duckdb')}. Use DECIMAL(p, s), {known} or a list of one."
            )
        return _TYPES[name], WHOLE

    def _on_cast(self, node: exp.Cast) -> Expr:
        self.source.only(node, "this", "to", "safe", "requires_string")
        value, (type, within) = self(node.this), self._type(node.to)
        if isinstance(node, exp.TryCast):
            return logic.lenient(cast(value, type, within, tried=True), value)
        return cast(coerce(value, type) if is_literal(value) else value, type, within)

    _on_trycast = _on_cast

    def _on_interval(self, node: exp.Interval) -> Expr:
        count = self(node.this)
        if not node.unit:
            return coerce(count, types.INTERVAL)
        if (unit := unit_name(node.unit.name)) not in UNITS:
            raise Mistake(f"An INTERVAL has no unit {unit!r}. {suggest(unit, UNITS)}")
        return calendar.interval(
            unit, number(count.value) if isinstance(count, Constant) and is_literal(count) else count
        )

    def _on_extract(self, node: exp.Extract) -> Expr:
        return apply("date_part", [constant(node.name), self(node.expression)])

    def _on_trim(self, node: exp.Trim) -> Expr:
        self.source.only(node, "this", "expression", "position")
        name = {"LEADING": "ltrim", "TRAILING": "rtrim"}.get(node.text("position"), "trim")
        return apply(name, [self(each) for each in (node.this, node.expression) if each])

    def _on_array(self, node: exp.Array) -> Expr:
        return nested.list_value(*map(self, node.expressions))

    def _on_struct(self, node: Syntax) -> Expr:
        if not all(isinstance(each, exp.PropertyEQ) for each in node.expressions):
            raise Mistake("Each field of a STRUCT needs a name, as in {'sku': sku}.")
        return nested.struct({each.this.name: self(each.expression) for each in node.expressions})

    def _on_tuple(self, node: exp.Tuple) -> Expr:
        return nested.struct({f"v{at}": self(each) for at, each in enumerate(node.expressions, 1)})

    def _on_bracket(self, node: exp.Bracket) -> Expr:
        if len(node.expressions) != 1:
            raise Mistake("Square brackets take one index, or a slice such as [2:4].")
        if not isinstance(index := node.expressions[0], exp.Slice):
            return apply("array_extract", [self(node.this), self(index)])
        self.source.only(index, "this", "expression")
        ends = (
            self(end) if end else constant(default)
            for end, default in ((index.this, 1), (index.expression, -1))
        )
        return apply("array_slice", [self(node.this), *ends])

    def _on_anonymous(self, node: exp.Anonymous) -> Expr:
        if (name := node.name.lower()) == "struct_pack":
            return self._on_struct(node)
        self._overloads(name)
        return self._call(name, list(map(self, node.expressions)))

    def _call(self, name: str, args: list[Expr]) -> Expr:
        return apply(name, args, self._overloads(name))

    def _overloads(self, name: str) -> list[Overload]:
        if name in self.environment.functions:
            return [self.environment.functions[name]]
        if name in _CHANGING:
            raise Mistake(
                f"{name}() {_NOT_REPEATABLE} Put the value in the row when it is published, or use md5 of "
                "its key."
            )
        if name not in FUNCTIONS:
            near = suggest(name, [*FUNCTIONS, *self.environment.functions, *self._other_functions()])
            raise Mistake(
                f"There is no function {name!r}. {near + ' ' if len(near) < 80 else ''}"
                "To add one of your own, mark it with @topology.function."
            )
        return FUNCTIONS[name]


def is_clock(node: Syntax) -> bool:
    clocks = exp.CurrentTimestamp | exp.CurrentDate | exp.Localtimestamp
    return isinstance(node, clocks) or (isinstance(node, exp.Anonymous) and node.name.lower() in CLOCKS)
