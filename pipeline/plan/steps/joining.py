"""Steps that pair the rows of two streams, or of a stream and a fixed table."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

from pipeline.data.types import RecordType
from pipeline.dataflow.joins.band import Band
from pipeline.dataflow.joins.condition import across, pair_fields
from pipeline.dataflow.joins.shape import LEFT, RIGHT, How, On, check_prefix
from pipeline.dataflow.node import Node
from pipeline.dataflow.operators.asof_join import AsofNode
from pipeline.dataflow.operators.join import JoinNode
from pipeline.dataflow.operators.lateness import LimitNode
from pipeline.dataflow.operators.table_join import FixedRows, TableJoinNode
from pipeline.dataflow.operators.versions import VersionsNode, end_field
from pipeline.durations import Duration, duration_micros
from pipeline.errors import DefinitionError
from pipeline.expr.logic import and_, compare, conjuncts
from pipeline.expr.text import Params, condition
from pipeline.expr.tree import Column, Expr
from pipeline.plan.computed import Computed
from pipeline.plan.graph import check_name
from pipeline.plan.steps.base import Into, Steps, called_as

if TYPE_CHECKING:
    from pipeline.plan.stream import Stream

T = TypeVar("T")


def _check_name(name: object, method: str) -> str:
    if name is None or isinstance(name, Steps | FixedRows):
        raise DefinitionError(
            f'`{method}` takes a name first, as in orders.{method}("sales", customers, on=...). The name is '
            "the identity of the step's state."
        )
    return check_name(name, "a join")


def _offset(given: object, what: str) -> int | None:
    if given is None or (type(given) is int and given == 0):
        return given
    if isinstance(given, timedelta) and given < timedelta(0):
        return -duration_micros(-given, what)
    if isinstance(given, str) and given.startswith("-"):
        return -duration_micros(given[1:], what, zero=True)
    return duration_micros(given, what, zero=True)  # type: ignore[arg-type]


def _within(name: str, given: object, inputs: tuple[Node, Node]) -> Band:
    what = f"`within` of join {name!r}"
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise DefinitionError(
            f"{what} is {given!r}. Give the least and the most that the right row's time may be after the "
            'left\'s, as in within=("-5m", "1h").'
        )
    low, high = (_offset(each, f"A bound in {what}") for each in given)
    if low is not None and high is not None and low > high:
        raise DefinitionError(f"{what} is {given!r}, which no pair can meet. Put the lesser bound first.")
    return Band.between_times([each.properties for each in inputs], what, low, high)


class _Keys(NamedTuple):
    """`on` and `where`, with each expression that rows are stored by made a hidden column of its side."""

    inputs: tuple[Node, Node]
    on: dict[str, str]
    keep: list[str]
    hidden: list[str]
    where: Expr | None


def _ordered(where: Expr, sides: tuple[Computed, Computed], types: Sequence[RecordType], prefix: str) -> Expr:
    """If it begins by comparing the two sides, with a column for each value, to sort the rows by.

    A later comparison is left alone, since what comes before may be there to keep it from failing.
    """
    left, right = (type.fields for type in types)
    rights = {prefix + field: Column(field, type) for field, type in right.items()}
    first, *rest = conjuncts(where) or [where]
    if not (found := across(first, left.keys() - rights.keys(), rights.keys() - left.keys())):
        return where
    one, op, other = found
    if not isinstance(one, Column):
        one = Column(sides[LEFT].add(one), one.type)
    if not isinstance(other, Column):
        other = Column(prefix + sides[RIGHT].add(other.substitute(rights)), other.type)
    return and_(compare(op, one, other), *rest)


class JoinSteps(Steps[T]):
    def join(
        self,
        name: str,
        other: "Stream[Any] | FixedRows" = None,  # type: ignore[assignment]
        *,
        on: Mapping[str, str] | str | Sequence[str] = (),
        how: How = "inner",
        prefix: str = "",
        where: str | None = None,
        within: tuple[Duration | None, Duration | None] | None = None,
        params: Params = None,
        into: type[Into] | None = None,
    ) -> "Stream[Into]":
        """Each pair of rows whose `on` fields are equal and not null. `on` maps our fields to `other`'s.

        A joined row has our fields and our time, then `other`'s remaining fields, each named with `prefix`.
        `other` is a stream, or a fixed `Table`.

        how: "left", "right" and "full" also give that side's rows that have no partner, padded with nulls.
            "semi" gives our rows that have a partner, and "anti" those that have none.
        where: a further condition on a pair, which names fields as the joined row would.
        within: the least and the most that `other`'s time may be after ours, as in ("-5m", "1h"). Both ends
            are included, and None is no bound. With a lateness limit on both sides, it lets state be freed.
        into: a record class for the rows, with some or all of their columns.
        """
        type_name = self._graph.type_name(_check_name(name, "join"))
        if isinstance(other, list | tuple | str | PathLike):
            raise DefinitionError(
                f"Join {name!r} takes a stream or a fixed table. For a list of rows or a file, give "
                "Table(RecordClass, rows)."
            )
        table = other if isinstance(other, FixedRows) else None
        right = table._type if table else self._peer(other, "join").type
        check_prefix(name, prefix)
        fields, what = pair_fields(self._node.type, right, prefix), f"`where` of join {name!r}"
        expr = None if where is None else condition(where, fields, what, params, self._graph.functions)
        peer = None if table else self._peer(other, "join")
        keys = self._keys(name, peer, on, how, prefix, params, expr if within is None else None)
        if not (keys.on or where is not None or within is not None):
            raise DefinitionError(
                f'Join {name!r} has nothing to match on. Give, say, on={{"customer_id": "id"}}. To pair '
                'every row with every other, give where="true".'
            )
        node: Node
        if table is None:
            band = None if within is None else _within(name, within, keys.inputs)
            expr = keys.where or expr
            node = JoinNode.of(
                name, type_name, keys.inputs, keys.on, how, prefix, where=expr, band=band, keep=keys.keep
            )
        elif within is None:
            node = TableJoinNode.of(name, type_name, keys.inputs[0], table, keys.on, how, prefix, where=expr)
        else:
            raise DefinitionError(f"Join {name!r} has `within`, and a table has no event time. Use `where`.")
        return self._then(node, hiding=keys.hidden)._into(into, name)

    def join_asof(
        self,
        name: str,
        other: "Stream[Any]" = None,  # type: ignore[assignment]
        *,
        on: Mapping[str, str] | str | Sequence[str] = (),
        how: Literal["left", "inner"] = "left",
        prefix: str = "",
        params: Params = None,
        into: type[Into] | None = None,
    ) -> "Stream[Into]":
        """Each row with the newest row of `other` that agrees in `on`, and whose time is not after its own.

        The joined row is as `join` makes it. With how="inner", a row that has no partner is left out. If
        `other` is a table that is updated in place, give its `versions`.
        """
        type_name = self._graph.type_name(_check_name(name, "join_asof"))
        keys = self._keys(name, right := self._peer(other, "join_asof"), on, how, prefix, params)
        node = AsofNode.of(name, type_name, keys.inputs, keys.on, how, prefix, ends=end_field(name, right))
        return self._then(node, hiding=keys.hidden)._into(into, name)

    @called_as('prices.versions("price_versions")')
    def versions(self, name: str) -> "Stream[Any]":
        """Every row that a keyed source has had, one for each key and event time.

        A delete ends its key's newest version: it sets the added column `version_end` to the time at which it
        was published, and `join_asof` matches no row from then on.
        """
        type_name = self._graph.type_name(check_name(name, "a step"))
        input, limit = self._node, None
        if isinstance(self._node, LimitNode):  # which would drop the delete of an old row
            input, limit = self._node.inputs[0], self._node.limit
        return self._then(VersionsNode.of(name, type_name, input, limit))

    def _keys(
        self,
        name: str,
        right: Node | None,
        on: On,
        how: str,
        prefix: str,
        params: Params,
        where: Expr | None = None,
    ) -> _Keys:
        """With no `right`, the other side's terms must be fields."""
        check_prefix(name, prefix)
        what = f"`on` of join {name!r}"
        if not isinstance(on, Mapping | str | Sequence):
            raise DefinitionError(f"{what} must be a field's name or a tuple of names, not {on!r}.")
        terms = (
            on.items() if isinstance(on, Mapping) else [(t, t) for t in ([on] if isinstance(on, str) else on)]
        )
        ours = Computed(self._graph, self._node, name, params)
        theirs = Computed(self._graph, right or self._node, name, params, side="right")
        pairs = [
            (ours.field(one, what), theirs.field(other, what) if right else other) for one, other in terms
        ]
        if len(fields := dict(pairs)) < len(pairs):
            twice = next(one for at, (one, _) in enumerate(pairs) if one in dict(pairs[:at]))
            raise DefinitionError(f"{what} names {twice!r} twice.")
        # An unmatched right row would have nowhere to show a field that is matched to an expression of ours.
        keep = [
            other
            for one, other in pairs
            if how in ("right", "full") and (one in ours.hidden or other in theirs.hidden)
        ]
        if where and right:
            where = _ordered(where, (ours, theirs), (self._node.type, right.type), prefix)
        hidden = [*ours.hidden, *(prefix + field for field in theirs.hidden)]
        return _Keys((ours.node(), theirs.node()), fields, keep, hidden, where)
