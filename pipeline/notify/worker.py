"""What a worker announces about itself. `topology` is the deployment's name, such as "shop-v1"."""

from typing import TYPE_CHECKING

from pipeline.notify.notifier import Notifier
from pipeline.records.types import record

if TYPE_CHECKING:
    from pipeline.operators.context import PartitionHalted
    from pipeline.operators.letters import DeadLetter
    from pipeline.plan.planner import Plan


@record("pipeline.DeadLetterWritten", partition_by="topology")
class DeadLetterWritten:
    """A dead letter has been committed. It carries no row: `pipeline dlq` shows that, by `id`."""

    topology: str
    id: str
    step: str
    topic: str
    partition: int
    offset: int
    error: str


@record("pipeline.PartitionStopped", partition_by="topology")
class PartitionStopped:
    """A partition has halted, and stays so until someone acts."""

    topology: str
    topic: str
    partition: int
    offset: int
    reason: str


@record("pipeline.SchemaPublished", partition_by="topology")
class SchemaPublished:
    """A starting worker has registered a version of a type that the cluster did not have."""

    topology: str
    type: str
    version: int


@record("pipeline.BackfillSwapped", partition_by="topology")
class BackfillSwapped:
    """A backfill's generation has become the live one."""

    topology: str
    generation: int


WORKER_EVENTS = (DeadLetterWritten, PartitionStopped, SchemaPublished, BackfillSwapped)


def letter_written(plan: "Plan", letter: "DeadLetter") -> DeadLetterWritten:
    return DeadLetterWritten(
        topology=plan.root,
        id=letter.id,
        step=letter.step,
        topic=letter.topic,
        partition=letter.partition,
        offset=letter.offset,
        error=letter.error,
    )


def halted(plan: "Plan", topic: str, partition: int, halt: "PartitionHalted") -> PartitionStopped:
    return PartitionStopped(
        topology=plan.root, topic=topic, partition=partition, offset=halt.offset, reason=str(halt)
    )


def notifier_of(plan: "Plan") -> Notifier:
    """With the topology's own listeners and those that are installed. A backfill has neither."""
    notifier = Notifier(source=plan.topology.name, retries=2)
    if not plan.backfilling:
        for subscriber in plan.topology._handlers.listeners:
            notifier.subscribe(subscriber)
        notifier.discover()
    return notifier


def announce_swap(plan: "Plan") -> None:
    """Says that this plan's generation is now live. Waits up to ten seconds for subscribers."""
    with notifier_of(plan.of_generation(plan.generation)) as notifier:
        notifier.emit(BackfillSwapped(topology=plan.root, generation=plan.generation))
