"""Makes a node for each relation."""

from collections.abc import Iterable, Mapping
from typing import Any

from pipeline.data.types import derive
from pipeline.dataflow.aggregates.leaders import Leaders
from pipeline.dataflow.node import Node
from pipeline.dataflow.operators.aggregate import AggregateNode
from pipeline.dataflow.operators.distinct import DistinctNode
from pipeline.dataflow.operators.expressions import SelectNode, UnnestNode, WhereNode
from pipeline.dataflow.operators.over import OverNode
from pipeline.dataflow.operators.stateless import UnionNode
from pipeline.dataflow.operators.temporal import Bound, TemporalNode
from pipeline.dataflow.operators.top import TopNode
from pipeline.dataflow.operators.values import ValuesNode
from pipeline.dataflow.sorting import Term
from pipeline.expr import logic
from pipeline.expr.functions.registry import apply
from pipeline.expr.tree import Column, Constant, Expr, operands
from pipeline.expr.types import BOOL, Mistake, common, stored
from pipeline.plan.computed import as_column
from pipeline.plan.sql import relations as r
from pipeline.plan.sql.clock import ENTERS, LEAVES, is_bound
from pipeline.plan.sql.demand import demand
from pipeline.plan.sql.join_lowering import joined
from pipeline.plan.sql.leaders import Ranked, ranked_aggregates
from pipeline.plan.sql.streams import Nodes, Stream, unused

_MOST_DEFERRED = 50  # terms of a column that is computed where it is used, and so perhaps several times


def _terms(order: Iterable[r.Sort], fields: Mapping[Expr, str]) -> list[Term]:
    terms: dict[str, Term] = {}
    for expr, descending, nulls_first in order:
        terms.setdefault(fields[expr], Term(fields[expr], descending, nulls_first))
    return list(terms.values())


def _made(
    calls: Mapping[str, r.Invocation], fields: Mapping[Expr, str], taken: Iterable[str]
) -> tuple[dict[str, Any], dict[str, str]]:
    """What the node takes for each call, by its field, and the field of each call's column."""
    made, names = dict[str, Any](), {}
    for column, call in calls.items():
        names[column] = unused(r.stem_of(column).lower(), {*taken, *made})
        args = (fields[each] for each in call.args)
        made[names[column]] = call.make(
            *args, where=call.where and fields[call.where], order=_terms(call.order, fields)
        )
    return made, names


class Lowering:
    """`host` is a node in whose stage fixed rows can be emitted."""

    def __init__(self, nodes: Nodes, host: Node | None) -> None:
        self._nodes, self._host = nodes, host
        self._ranked: dict[r.Relation, Ranked] = {}

    def __call__(self, root: r.Relation, columns: Iterable[str]) -> Stream:
        streams: dict[r.Relation, Stream] = {}
        self._ranked = ranked_aggregates(demanded := demand(root, columns))
        for relation, wanted in demanded.items():
            inputs = [streams[input] for input in relation.inputs]
            made: Stream = getattr(self, f"_{type(relation).__name__.lower()}")(relation, wanted, *inputs)
            streams[relation] = Stream(made.node, {name: made.columns[name] for name in wanted})
        return streams[root]

    def _scan(self, scan: r.Scan, wanted: list[str]) -> Stream:
        return Stream(scan.node, {}).on(scan.node, scan.fields)

    def _values(self, values: r.Values, wanted: list[str]) -> Stream:
        if self._host is None:
            raise Mistake("A query runs beside a source, and this topology has none yet. Add one before it.")
        fields = {name: f"col{at}" for at, name in enumerate(values.types)}
        types = {fields[name]: stored(type) for name, type in values.types.items()} or {"one": BOOL}
        columns = [list(column) for column in zip(*values.rows, strict=True)] or [[True]]
        name, type_name = self._nodes.names("values")
        node = self._nodes.add(ValuesNode.of(name, self._host, derive(type_name, types), columns))
        return Stream(node, {}).on(node, fields)

    def _project(self, project: r.Project, wanted: list[str], input: Stream) -> Stream:
        computed = [project.computed[name] for name in wanted if name in project.computed]
        if any(input.columns[name].size > _MOST_DEFERRED for name in r.columns_in(tuple(computed))):
            input, _ = self._nodes.stored(input, input.columns)
        made = {name: input.of(project.computed[name]) for name in wanted if name in project.computed}
        return Stream(input.node, {**input.columns, **made})

    def _where(self, input: Stream, condition: Expr) -> Stream:
        return Stream(self._nodes.add(WhereNode.of(input.node, input.of(condition))), input.columns)

    def _filter(self, filter: r.Filter, wanted: list[str], input: Stream) -> Stream:
        tests = logic.conjuncts(filter.condition)
        bounds = [
            [operands(t, kind.name)[0] for t in tests if operands(t, kind.name)] for kind in (ENTERS, LEAVES)
        ]
        plain = [test for test in tests if not is_bound(test)]
        plain += [logic.not_(logic.is_null(each)) for some in bounds if len(some) > 1 for each in some]
        input = self._where(input, logic.and_(*plain)) if plain else input
        if not any(bounds):
            return input
        times = [
            apply(name, some) if len(some) > 1 else next(iter(some), None)
            for name, some in zip(("greatest", "least"), bounds, strict=True)
        ]
        input, fields = self._nodes.stored(input, wanted, [time for time in times if time])
        enters, leaves = (
            Bound(fields[time], strict=strict) if time else None
            for time, strict in zip(times, (False, True), strict=True)
        )
        return input.on(
            self._nodes.add(TemporalNode.of(self._nodes.names("now")[0], input.node, enters, leaves, "wall"))
        )

    def _repeat(self, repeat: r.Repeat, wanted: list[str], input: Stream) -> Stream:
        return self._where(input, repeat.copies)

    def _unnest(self, unnest: r.Unnest, wanted: list[str], input: Stream) -> Stream:
        field = unused(r.stem_of(unnest.item), input.node.type.fields)
        node = UnnestNode.of(input.node, as_column(input.of(unnest.items)), field, unnest.outer)
        return input.on(self._nodes.add(node), {unnest.item: field})

    def _join(self, join: r.Join, wanted: list[str], left: Stream, right: Stream) -> Stream:
        return joined(self._nodes, join, wanted, left, right)

    def _union(self, union: r.Union, wanted: list[str], *inputs: Stream) -> Stream:
        values = {
            name: [input.of(e) for input, e in zip(inputs, union.outputs[name], strict=True)]
            for name in wanted
        }
        if len(inputs) == 1:
            return Stream(inputs[0].node, {name: only for name, [only] in values.items()})
        fields: dict[str, str] = {}
        for name in wanted:
            fields[name] = unused(r.stem_of(name), fields.values())
        columns = {fields[name]: exprs for name, exprs in values.items()} or {
            "one": [logic.TRUE] * len(inputs)
        }
        types = {field: common(stored(each.type) for each in exprs) for field, exprs in columns.items()}
        version = max(input.node.type.version for input in inputs)
        rows = derive(self._nodes.names("rows")[1], types, version=version)
        branches = tuple(
            self._nodes.add(
                SelectNode.of(input.node, {f: as_column(e[at]) for f, e in columns.items()}, into=rows)
            )
            for at, input in enumerate(inputs)
        )
        node = self._nodes.add(UnionNode.of(branches))
        return Stream(node, {}).on(node, fields)

    def _aggregate(self, aggregate: r.Aggregate, wanted: list[str], input: Stream) -> Stream:
        calls = {name: call for name, call in aggregate.calls.items() if name in wanted}
        values = {name: input.of(key) for name, key in aggregate.keys.items()}
        constants = {name: value for name, value in values.items() if isinstance(value, Constant)}
        keys = {name: key for name, key in aggregate.keys.items() if name not in constants}
        if not (keys or calls or aggregate.window):
            keys = {r.fresh("one", BOOL).name: logic.TRUE}
        whole_rows = any(key.type.item or key.type.records for key in keys.values())
        bounds = dict(zip(aggregate.bounds, ("window_start", "window_end"), strict=False))
        exprs = r.parts((keys, calls, aggregate.time), Expr)
        input, fields = self._nodes.stored(
            input, (), exprs, avoid=bounds.values(), exact=whole_rows, time=aggregate.time
        )
        by = list(dict.fromkeys(fields[key] for key in keys.values()))
        made, names = _made(calls, fields, [*by, *bounds.values()])
        if whole_rows:
            node: Node = DistinctNode.of(self._nodes.names("distinct")[0], input.node)
        else:
            leaders = None
            if (ranked := self._ranked.get(aggregate)) and ranked.call in names:
                within = tuple(fields[keys[name]] for name in ranked.keys if name in keys)
                leaders = Leaders(names[ranked.call], ranked.most, within)
            named, window = self._nodes.names("aggregate"), aggregate.window
            node = AggregateNode.of(*named, input.node, by, window, "updates", None, made, leaders)
        names |= bounds | {name: fields[key] for name, key in keys.items()}
        return Stream(node, constants).on(self._nodes.add(node), names)

    def _over(self, over: r.Over, wanted: list[str], input: Stream) -> Stream:
        if not (calls := {name: call for name, call in over.calls.items() if name in wanted}):
            return input
        input, fields = self._nodes.stored(input, wanted, r.parts((over.by, over.order, calls), Expr))
        made, names = _made(calls, fields, input.node.type.fields)
        by = list(dict.fromkeys(fields[each] for each in over.by))
        node = OverNode.of(*self._nodes.names("over"), input.node, by, _terms(over.order, fields), made)
        return input.on(self._nodes.add(node), names)

    def _top(self, top: r.Top, wanted: list[str], input: Stream) -> Stream:
        if top.most is None and top.place not in wanted:
            return input
        input, fields = self._nodes.stored(input, wanted, r.parts((top.by, top.order), Expr))
        place = unused("place", input.node.type.fields) if top.place in wanted else None
        by, order = list(dict.fromkeys(fields[each] for each in top.by)), _terms(top.order, fields)
        ranks = top.ranking != "row_number", top.ranking == "dense_rank"
        shown = {value.name for name in wanted if isinstance(value := input.columns.get(name), Column)}
        own_key = input.node.properties.key
        by_group = shown >= set(by) and (bool(by) or own_key is None or not shown >= set(own_key))
        node = TopNode.of(
            *self._nodes.names("top"), input.node, top.most, by, order, place, *ranks, by_group, by_group
        )
        return input.on(self._nodes.add(node), {top.place: place} if place else {})
