"""TPC-H's 22 queries, while rows of every table are inserted, updated and deleted."""

import json

import pytest

from pipeline.testing import Driver
from tests.sql.judging import comparable
from tests.sql.tpch import Warehouse, generate, topology_of, trinos_queries


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return generate(tmp_path_factory.mktemp("tpch"), 0.001)


@pytest.fixture(params=["duckdb", "trino"])
def queries(request):
    if request.param == "trino":
        return trinos_queries()
    return json.loads((request.getfixturevalue("shared") / "data/tpch/queries.json").read_text())


def differing(expected, rows_of):
    found = {number: comparable(row.values() for row in rows_of(f"result{number}")) for number in expected}
    return [number for number in expected if found[number] != expected[number]]


def check(folder, queries, *, seed, rounds, partitions=2):
    driver = Driver(topology_of(folder, queries), partitions=partitions, seed=seed or None)
    warehouse, answers = Warehouse(folder, driver, seed), []
    for round in range(rounds + 1):
        if round == 1:
            warehouse.insert(0.9)
        elif round:
            warehouse.update(0.1)
            warehouse.delete(0.05)
            driver.flush()
            warehouse.insert(0.6)
        answers.append(warehouse.answers(queries))
        assert differing(answers[-1], driver.rows) == [], f"round {round}"
    assert driver.dead_letters() == []
    unmoved = [
        number for number in queries if all(each[number] == answers[1][number] for each in answers[1:])
    ]
    assert unmoved == []


def test_every_query_equals_duckdb_under_change(tiny, queries):
    check(tiny, queries, seed=0, rounds=3)


@pytest.mark.soak
@pytest.mark.timeout(1_800)
@pytest.mark.parametrize("seed", [2, 4])  # with some, such as 1, query 21 never has a row
def test_larger_tables_with_tasks_in_a_random_order(tmp_path, queries, seed):
    check(generate(tmp_path, 0.01), queries, seed=seed, rounds=5, partitions=3)


def test_every_join_has_a_key_or_is_a_comparison_with_one_value(tiny, queries):
    joins = [node for node in topology_of(tiny, queries)._graph.nodes.values() if node.kind == "join"]
    keyless = [(node.name[:3], node.shape.how, bool(node.band)) for node in joins if not node.shape.on[0]]
    assert keyless == [("q11", "semi", True), ("q22", "semi", True)]


def check_with_kills(tiny, queries, deployment, file, kills):
    file.write_text(
        f"from tests.sql.tpch import topology_of\ntopology = topology_of({str(tiny)!r}, {queries!r})"
    )
    tpch = deployment(file, kafka={"transaction.timeout.ms": "30000"})  # the default, as commits are wide
    with tpch.publisher() as publisher:
        warehouse = Warehouse(tiny, publisher, seed=0)
        for _ in range(kills):
            warehouse.insert(0.7)
            warehouse.update(0.1)
            warehouse.delete(0.05)
            publisher.flush()
            before, worker = tpch.committed(), tpch.start()
            # Once a seventh of the tasks have committed, shuffles hold work that the rest have not finished.
            some = len(tpch.plan.stages) * tpch.settings.partitions / 7
            worker.wait_for(
                lambda b=before, n=some: len(tpch.committed().items() - b.items()) > n, "commits", 400
            )
            worker.kill()
    tpch.catch_up(timeout=900)
    assert differing(warehouse.answers(queries), tpch.rows) == []


def test_three_queries_on_kafka_with_a_kill(tiny, deployment, tmp_path):
    queries = {number: text for number, text in trinos_queries().items() if number in ("3", "13", "22")}
    check_with_kills(tiny, queries, deployment, tmp_path / "warehouse.py", kills=1)


@pytest.mark.soak
@pytest.mark.timeout(1_800)
def test_every_query_on_kafka_with_kills(tiny, queries, deployment, tmp_path):
    check_with_kills(tiny, queries, deployment, tmp_path / "warehouse.py", kills=3)
