"""filter, select, with_columns and union with expressions, and the messages for mistakes in them."""

import subprocess
import sys
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from enum import Enum
from typing import Annotated

import pytest

from pipeline import Count, DefinitionError, PlanChanged, Precision, Sum, Topology, Tumbling, record
from pipeline.expr.functions import patterns
from pipeline.plan.planner import Plan
from pipeline.testing import Driver

NOON = datetime(2025, 1, 1, 12, tzinfo=UTC)


class Kind(Enum):
    BOOK = "book"
    TOY = "toy"


@record("shop.Line", primary_key="id", time="at")
class Line:
    id: int
    sku: str
    quantity: int | None
    price: Annotated[Decimal, Precision(9, 2)]
    kind: Kind
    at: datetime


@record("shop.Total", primary_key="id")
class Total:
    id: int
    total: float


def line(id, sku="a", quantity=2, price="1.50", kind=Kind.BOOK):
    return Line(id=id, sku=sku, quantity=quantity, price=Decimal(price), kind=kind, at=NOON)


def shop():
    topology = Topology("shop")
    return topology, topology.source("lines", Line)


def table(driver, name="out"):
    return [tuple(row.values()) for row in driver.rows(name)]


def run(topology, *lines):
    driver = Driver(topology)
    for each in lines:
        driver.upsert("lines", each)
    return driver


def test_columns_are_computed_corrected_and_keyed():
    topology, lines = shop()
    kept = lines.filter("quantity > $least AND kind = 'book'", params={"least": 1})
    kept.select("id AS line", "upper(sku) AS code", total="quantity * price").materialize("out")
    driver = run(topology, line(1), line(2, quantity=None), line(3, kind=Kind.TOY))
    assert table(driver) == [(1, "A", Decimal("3.00"))]
    driver.upsert("lines", line(1, quantity=1))
    driver.upsert("lines", line(2, quantity=3))
    assert table(driver) == [(2, "A", Decimal("4.50"))]
    assert Plan(topology).projection("out").node.type.primary_key == ("line",)


def test_event_time_carries_over_only_with_its_field():
    topology, lines = shop()
    lines.select("sku", placed="at").aggregate("n", window=Tumbling("1h"), n=Count()).materialize("out")
    assert table(run(topology, line(1))) == [(NOON, NOON + timedelta(hours=1), 1)]
    with pytest.raises(DefinitionError, match="event time"):
        lines.with_columns(at="at + INTERVAL 1 DAY").aggregate("m", window=Tumbling("1h"), n=Count())


def test_a_parameter_stays_a_value_and_out_of_the_plan():
    topology, lines = shop()
    odd = "a' OR 1=1 --{0}\\"
    lines.filter("sku = $s OR id IN $ids", params={"s": odd, "ids": {7, 8}}).select("id").materialize("out")
    assert table(run(topology, line(1, odd), line(2), line(8))) == [(1,), (8,)]
    assert "1=1" not in repr(Plan(topology).steps)


def test_a_row_that_cannot_be_computed_is_a_dead_letter_until_it_is_taken_back():
    topology, lines = shop()
    lines.select("id", each="100 // quantity", huge="quantity * 4611686018427387904").materialize("out")
    driver = run(topology, line(1, quantity=0), line(2, quantity=2), line(3, quantity=1))
    assert table(driver) == [(3, 100, 2**62)]
    [zero, overflow] = sorted(letter.error for letter in driver.dead_letters())
    assert "'each' cannot be computed: division by zero" in zero
    assert "'huge' cannot be computed: the result is out of range for BIGINT" in overflow
    driver.upsert("lines", line(1, quantity=1))
    driver.delete("lines", Line, 2)
    assert (len(table(driver)), driver.dead_letters()) == (2, [])


def test_into_makes_rows_of_the_users_class_and_checks_them():
    topology, lines = shop()
    lines.select("id", total="quantity * price", into=Total).materialize("out")
    driver = run(topology, line(1), line(2, quantity=None))
    assert driver.rows("out") == [{"id": 1, "total": 3.0}]
    assert "total" in driver.dead_letters()[0].error
    with pytest.raises(DefinitionError, match="gives total as str"):
        lines.select("id", total="sku", into=Total)


def test_streams_with_the_same_columns_are_united_by_name():
    topology, lines = shop()
    lines.select("sku", n="quantity").union(lines.select(n="price", sku="'all'")).materialize("out")
    assert sorted(table(run(topology, line(1)))) == [("a", Decimal(2)), ("all", Decimal("1.5"))]
    with pytest.raises(DefinitionError, match="only one has id"):
        lines.select("sku").union(lines.select("sku", "id"))


def test_python_functions_are_called_from_expressions():
    topology, lines = shop()

    @topology.function
    def label(kind: Kind, quantity: int, unit: str = "x") -> str:
        return f"{quantity}{unit}{kind.name}" if quantity else 0

    lines.select("id", label="label(kind, quantity)").materialize("out")
    driver = run(topology, line(1), line(2, quantity=None), line(3, quantity=0))
    assert table(driver) == [(1, "2xBOOK"), (2, None)]
    assert "expected str, got int" in driver.dead_letters()[0].error
    with pytest.raises(DefinitionError, match="annotation on its parameter 'x'"):

        @topology.function
        def bare(x): ...


def test_the_name_option_is_a_step_and_never_guessed_to_be_a_field():
    topology, lines = shop()
    lines.select("id", name="upper(sku)").filter("id > 0", name="some").materialize("out")
    assert table(run(topology, line(1))) == [(1, "A")]
    assert "some" in Plan(topology).steps
    with pytest.raises(DefinitionError, match="sku AS name"):
        lines.select("id", name="sku")


def test_an_unnamed_select_is_published_under_its_topics_name():
    topology, lines = shop()
    lines.select("id").to_topic("ids")
    assert Plan(topology).outputs[0].type.name == "shop.ids"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "id > 0 AND\n  quantty > 1",
            r"line 2, column 3: There is no field 'quantty'. Did you mean 'quantity'\?",
        ),
        ('sku = "a"', "single quotes"),
        ("sku = \u2018a\u2019", "typographic"),
        ("sku = 'a", "column 7: A quote or a comment is not closed"),
        ("id >", "syntax is wrong"),
        ("id quantity", "operator is missing"),
        ("sku", "must be true or false"),
        ("sku > 1", "VARCHAR and BIGINT cannot be mixed"),
        ("at > 'noon'", "'noon' cannot be a TIMESTAMPTZ"),
        ("lowr(sku) = 'a'", r"Did you mean 'lower'\?"),
        ("lower(id) = 'a'", r"lower takes \(VARCHAR\), and was given \(BIGINT\)"),
        ("random() < 0.5", "retraction would not cancel"),
        ("at > now()", "Use `last`"),
        ("sum(id) > 1", "sees one row"),
        ("id > $n", r"no parameter \$n"),
        ("regexp_matches(sku, '(')", "pattern cannot be used"),
        ("hour(at AT TIME ZONE 'Europe/Berlim') = 1", "Europe/Berlin"),
        ("id > 0, id < 9", "one expression"),
        ("(" * 65 + "id" + ")" * 65, "nested 64 deep"),
        ("id" + " + id" * 300 + " > 0", "200 operations deep"),
        ("id" + " + id" * 30_000 + " > 0", "too deeply"),
        ("id = 1" + " " * 200_000, "limit is 200,000"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_names_its_place_and_cause(text, message):
    with pytest.raises(DefinitionError, match=message):
        shop()[1].filter(text)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda rows: rows.select("*", twice="id * 2"), "use `with_columns`"),
        (lambda rows: rows.select(n="unnest([id])"), "use `flat_map` or `sql`"),
        (lambda rows: rows.select(n=lambda row: row.id), "Mark the function with @topology.function"),
        (lambda rows: rows.select("id", name="SKU"), "SKU AS name"),
        (lambda rows: rows.top("t", 1, order_by="2 DESC"), "the constant 2, by which all rows tie"),
        (lambda rows: rows.over("o", order_by="'at'", n=Count()), "the constant 'at'"),
        (lambda rows: rows.over("o", order_by="id", span=10**400, n=Count()), "under 1e38"),
        (lambda rows: rows.join("j", "totals.csv", on="id"), r"give Table\(RecordClass, rows\)"),
        (lambda rows: rows.versions(), "takes a name first"),
    ],
)
def test_a_step_that_is_called_as_in_another_tool_says_what_to_write(step, message):
    with pytest.raises(DefinitionError, match=message):
        step(shop()[1])


def test_a_star_counts_rows():
    topology, lines = shop()
    lines.aggregate("n", n=Count("*"), books=Count("*", where="kind = 'book'")).materialize("out")
    assert table(run(topology, line(1), line(2, quantity=None, kind=Kind.TOY))) == [(2, 1)]


@pytest.mark.parametrize("result", [{"total": 1.0}, Total(id=1, total=1.0)])
def test_a_function_that_gives_rows_of_another_type_is_told_of_into(result):
    topology, lines = shop()
    lines.map(lambda _: result).materialize("mapped")
    lines.per_key("keyed", lambda rows: result, by="sku").materialize("keyed")
    errors = [letter.error for letter in run(topology, line(1)).dead_letters()]
    assert ["name its class with `into=`" in error for error in errors] == [True, True]


def test_expressions_at_the_limits_run():
    topology, lines = shop()
    arms = " ".join(f"WHEN {n} THEN {-n}" for n in range(1500))
    lines.filter(" OR ".join(f"quantity = {n}" for n in range(1500))).select(
        deep="(" * 63 + "quantity" + " + 1)" * 63 + " + quantity" * 130, many=f"CASE quantity {arms} END"
    ).materialize("out")
    assert table(run(topology, line(1, quantity=1400))) == [(1400 * 131 + 63, -1400)]


def totals(condition):
    topology, lines = shop()
    (lines.filter(condition) if condition else lines).aggregate("n", n=Sum("quantity")).materialize("out")
    return topology


@pytest.mark.parametrize(("old", "new"), [("id > 0", "id > 1"), ("id > 0", None), (None, "id > 0")])
def test_state_does_not_go_on_under_another_expression(old, new):
    with pytest.raises(PlanChanged, match="expressions before it"):
        run(totals(old), line(1)).redeploy(totals(new))


def test_reformatting_an_expression_is_no_change():
    assert Plan(totals("id>0")).digest == Plan(totals("(ID > 0)  -- positive")).digest


def test_a_topology_of_functions_does_not_import_the_parser():
    code = "import sys, pipeline.plan.planner, pipeline.testing; sys.exit('sqlglot' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_an_output_after_built_in_expressions_keeps_no_rows_and_is_right_though_some_fail():
    topology, lines = shop()
    lines.filter("quantity <> 7").select("id", share="12 // quantity").materialize("out")
    assert [
        table.holds
        for stage in Plan(topology, "").stages.values()
        for n in stage.nodes
        for table in n.tables()
    ] == ["the last row of each key"]
    driver = run(topology)
    for quantity, rows in (2, [(1, 6)]), (0, []), (3, [(1, 4)]), (7, []), (0, []), (4, [(1, 3)]):
        driver.upsert("lines", line(1, quantity=quantity))
        assert (table(driver), len(driver.dead_letters())) == (rows, quantity == 0)


def test_only_a_few_short_matches_are_remembered(monkeypatch):
    monkeypatch.setattr(patterns, "_KNOWN_TEXTS", 2)
    calls, long = [], " " * patterns._LONGEST_KNOWN
    answer = patterns._remembering(lambda *given: calls.append(given) or given)
    short = [("a", "", "x", 0), ("a", "i", "x", 0), ("a", "", "x", 1)]
    asked = [*short, (long, "", "x"), ("a", long, "x"), ("a", "", long)]
    for given in asked:
        assert answer(*given) == answer(*given) == given
    answer(*short[0])
    assert list(map(calls.count, asked)) == [2, 1, 1, 2, 2, 2]
