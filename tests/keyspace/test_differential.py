"""Random commands go to a real Kvrocks. Whatever is killed on the way, the target must end up the same."""

import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from pipeline.keyspace import Cell
from pipeline.keyspace.cells import Budget
from pipeline.keyspace.mirror.target import POSITION_KEY
from tests.keyspace.contents import address, connect, content, contents, differences, fold_changes, fold_ops
from tests.keyspace.local import LocalCapture, LocalMirror
from tests.keyspace.workload import Workload
from tests.servers.waiting import wait_for

MUST_OCCUR = {
    "HINCRBY", "ZINTERSTORE", "ZMPOP", "ZREMRANGEBYSCORE", "LINSERT", "LREM", "LMOVE", "BITOP", "XTRIM",
    "RENAME", "COPY", "PEXPIRE", "FLUSHDB", "MULTI", "JSON.SET", "SPOP", "APPEND",
}  # fmt: skip


def outlast_short_deadlines(client):
    """Otherwise a key could expire between the reading of one server and of the other."""
    soon = int(client.execute_command("TIME")[0]) * 1000 + 60_000
    call = client.execute_command
    wait_for(lambda: not any(0 < call("PEXPIRETIME", key) < soon for key in call("KEYS", "*")))


@pytest.mark.parametrize("seed", [1, 2])
def test_the_ops_rebuild_the_source_wherever_commits_and_crashes_fall(
    kvrocks, target_url, tmp_path, seed, caplog
):
    chance, source, target = random.Random(seed), kvrocks.client(), connect(target_url)
    workload = Workload(source, seed)
    capture = LocalCapture(kvrocks, tmp_path, Budget(writes=4), crash=lambda: chance.random() < 0.03)
    workload.run(600)
    source.execute_command("FLUSHMEMTABLE")
    workload.run(200)
    with closing(LocalMirror(target_url, tmp_path, target_url.startswith("redis"))) as mirror:
        for _ in range(3):
            outlast_short_deadlines(source)
            ops = capture.catch_up()
            while ops:
                size = chance.randint(1, 200)
                mirror.apply(ops[:size])
                ops = ops[size:]
            assert differences(source, target) == {}
            workload.run(1_200)
        outlast_short_deadlines(source)
        mirror.apply(capture.catch_up())
        mirror.replay.rewrite({key for _, key, *_ in capture.cells()}, mirror.position, clear=True)
        assert differences(source, target) == {}
    # Either would mend a mistake, and so hide it.
    assert "FRESH SNAPSHOT" not in caplog.text and "not as expected" not in caplog.text


def run_with_kills(commands, kvrocks, target_url, *, seed, rounds, each):
    chance, source, target = random.Random(seed), kvrocks.client(), connect(target_url)
    workload = Workload(source, seed, keys=12, flush_every=rounds * each // 6)
    flags = ["--json-as-string"] if target_url.startswith("redis") else []
    arguments = {"capture": [kvrocks.url, "kvrocks"], "mirror": ["kvrocks", target_url, *flags]}

    def start(name):
        return commands.start(name, *arguments[name])

    def await_progress():
        source.execute_command("SET", "progress", token := str(workload.sent).encode())
        wait_for(lambda: is_alive() and target.execute_command("GET", "progress") == token, 90)

    def is_alive():
        for child in running.values():
            assert child.running, child.tail()
        return True

    workload.run(each)
    source.execute_command("FLUSHMEMTABLE")
    running = {"capture": start("capture")}
    wait_for(lambda: commands.cluster.describe([f"{commands.prefix}kvrocks.state"]))
    running["mirror"] = start("mirror")
    kills = dict.fromkeys(running, 0)
    with ThreadPoolExecutor(1) as pool:
        for round in range(1, rounds):
            if round > 1 and chance.random() < 0.8:
                await_progress()  # or most kills would find a process that is still starting
            goal = workload.sent + chance.randrange(each)
            writing = pool.submit(workload.run, each)
            wait_for(lambda: workload.sent >= goal or writing.done())  # noqa: B023
            is_alive()
            for name in chance.choice(
                [["capture"], ["mirror"], ["capture", "mirror"], ["mirror", "capture"]]
            ):
                running[name].kill()
                kills[name] += 1
                if chance.random() < 0.2:
                    for folder in commands.settings.state_dir.glob(f"*.{name}*"):
                        shutil.rmtree(folder)
                running[name] = start(name)
            writing.result()
            if round % 10 == 0:  # a later flush would wipe out the evidence
                outlast_short_deadlines(source)
                await_progress()
                assert differences(source, target) == {}
    outlast_short_deadlines(source)
    commands.kill_all()
    commands.capture(kvrocks.url)
    commands.mirror(target_url, *flags)

    assert differences(source, target) == {}
    assert target.execute_command("EXISTS", POSITION_KEY)
    ops, (_, changes) = commands.ops(), commands.read(".cells", Cell)
    cells = fold_ops(ops)
    assert cells == fold_changes(zip(changes.befores, changes.afters, strict=True))
    messages, upserts = commands.read(".latest", Cell)
    latest = {message.key(): row for message, row in zip(messages, upserts.afters, strict=True)}
    assert cells == {address(row): content(row) for row in latest.values() if row}
    keys = contents(source)
    assert {key for _, key, *_ in cells} == set(keys) and len(keys) > 10
    assert MUST_OCCUR - set(workload.succeeded) == set() and all(kills.values())
    logs = "".join(log.read_text() for log in commands.folder.glob("*.log"))
    assert "FRESH SNAPSHOT" not in logs and "not as expected" not in logs
    print(f"{workload.sent} commands, {len(ops)} ops, kills {kills}, {len(keys)} equal keys at the end")


def test_the_target_equals_the_source_though_capture_and_mirror_are_killed(commands, kvrocks, redis_url):
    run_with_kills(commands, kvrocks, redis_url, seed=3, rounds=6, each=1_000)


@pytest.mark.soak
@pytest.mark.timeout(1800)
def test_the_target_equals_the_source_after_100_000_commands(commands, kvrocks, target_url):
    run_with_kills(commands, kvrocks, target_url, seed=4, rounds=40, each=2_500)
