"""Between its regular commits, a worker commits the tasks that read shuffles, and no others."""

from pipeline.metrics import Metrics
from pipeline.runtime import cadence
from pipeline.runtime.deploy import deploy
from pipeline.runtime.processor import Processor
from pipeline.runtime.slots import Slot
from tests.faults.small import TALLY, publish
from tests.servers.waiting import wait_for


def test_a_row_goes_on_from_a_shuffle_while_its_source_waits_for_the_interval(deployment, monkeypatch):
    monkeypatch.setattr(cadence, "_COMMITS_AN_INTERVAL", 100_000)
    monkeypatch.setenv("SMALL_DISABLED", "local_shuffle")
    tally = deployment(TALLY, partitions=1, commit_interval="1h")
    runtime, slot = deploy(tally.plan, tally.settings), Slot(tally.settings.state_dir)
    processor, source = Processor(runtime, slot, Metrics()), (f"{tally.settings.prefix}events", 0)

    def source_has_read(count):
        for batches in processor.poll().values():
            processor.handle(batches)
        processor.settle()
        return any(each.input == source and task.position >= count for each, task in processor._running())

    def has_committed():
        processor._commit()  # which a rebalance may undo
        return tally.committed().get(source, [0])[0] == 3

    def written(name):
        return len(list(tally.cluster.read(runtime.plan.projection(name).topic)))

    try:
        publish(tally, range(3))
        wait_for(lambda: source_has_read(3) and has_committed(), 120, "a regular commit")
        publish(tally, range(3, 5))
        wait_for(lambda: source_has_read(5) and written("totals"), 120, "a relay")
        assert (written("totals"), written("events"), tally.committed()[source][0]) == (1, 3, 3)
    finally:
        processor.close(drain=False)
        slot.release()
