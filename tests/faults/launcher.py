"""`pipeline`, with faults. The product has no hooks for them: this wraps the steps of its commit.

FAULT_ORDERS names a folder, in which a test leaves files named after the worker's process id:

    PID.order     "STEP ACTION". At STEP of its next commit with output, it renames this PID.done, and acts
    PID.sink      the one projection that a sink's step applies to
    PID.unfenced  positions are committed outside any generation of the group
    PID.most      a commit with more records than this times out
    PID.slow      seconds to spend on each changelog record that is restored
    PID.straggle  seconds to wait before each of its members joins the group
    PID.stall     "TOPIC PARTITION", of which nothing is delivered but a false word that it is at its end

The worker touches PID.joined once a generation of the group includes one of its members, and PID.beat after
each commit with output. It lists in PID.sizes how many records each such commit tried to write, and in
PID.idle the partitions that it has declared idle. A file named for "all" speaks to every worker.
"""

import os
import signal
import time
from functools import cache
from pathlib import Path

from confluent_kafka import Consumer, KafkaError, KafkaException

from pipeline.cli.main import main
from pipeline.data.messages import RecordBatch
from pipeline.dataflow.state.store import Store
from pipeline.dataflow.task import Task
from pipeline.kafka.membership import Membership
from pipeline.kafka.reader import Reader
from pipeline.kafka.transactions import Transactions
from pipeline.runtime.restore import Restore
from pipeline.sinks.epoch_feed import EpochFeed
from pipeline.sinks.feed import Feed

FOLDER = Path(os.environ["FAULT_ORDERS"])
has_output = False


def mine(kind):
    return FOLDER / f"{os.getpid()}.{kind}"


def told(kind):
    for path in mine(kind), FOLDER / f"all.{kind}":
        try:
            return path.read_text().split()
        except FileNotFoundError:
            continue
    return None


def reach(step, transactions=None):
    order = told("order")
    if not order or order[0] != step or not (has_output or step.startswith("sink")):
        return
    try:
        mine("order").rename(mine("done"))
    except FileNotFoundError:  # the test has withdrawn it
        return
    print("FAULT", *order, flush=True)
    match order[1]:
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "pause":
            signal.raise_signal(signal.SIGSTOP)
        case "hold":  # only this thread waits
            while mine("done").exists():
                time.sleep(0.02)
        case "timeout":
            raise KafkaException(KafkaError(KafkaError._TIMED_OUT, "timed out, on a test's order"))
        case "refuse":
            raise KafkaException(KafkaError(KafkaError.ILLEGAL_GENERATION))
        case "refuse-and-fail-to-abort":
            transactions._producer = Unabortable(transactions._producer)
            raise KafkaException(KafkaError(KafkaError.ILLEGAL_GENERATION))


class Unabortable:
    def __init__(self, producer):
        self.purge, self.poll = producer.purge, producer.poll

    def abort_transaction(self, timeout):
        raise KafkaException(KafkaError(KafkaError._FATAL, "cannot abort, on a test's order", fatal=True))


def around(cls, name):
    def install(wrapper):
        real = getattr(cls, name)
        setattr(cls, name, lambda self, *args: wrapper(real, self, *args))

    return install


def followed_by(cls, name, step):
    @around(cls, name)
    def wrapper(real, self, *args):
        real(self, *args)
        reach(step, self)


@around(Transactions, "commit")
def commit(real, self, records, *rest):
    global has_output
    has_output = bool(records := list(records))
    if has_output:
        with mine("sizes").open("a") as file:
            print(len(records), file=file)
    reach("staged")
    ends = real(self, records, *rest)
    if has_output:
        mine("beat").touch()
    return ends


@cache
def outsider(group):
    return Consumer({"group.id": group, "log_level": 0}).consumer_group_metadata()


@around(Transactions, "_send_positions")
def send_positions(real, self, positions, generation):
    if told("unfenced") is not None:
        generation = outsider(self._config["transactional.id"].rpartition(".worker-")[0])
    real(self, positions, generation)


@around(Transactions, "_write")
def write(real, self, records, *rest):
    real(self, records, *rest)
    if (most := told("most")) and len(records) > int(most[0]):
        raise KafkaException(KafkaError(KafkaError._TIMED_OUT, "too large, on a test's order"))


followed_by(Transactions, "_write", "written")
followed_by(Transactions, "_flush", "flushed")
followed_by(Transactions, "_send_positions", "positioned")
followed_by(Transactions, "_end", "committed")
followed_by(Store, "settle", "settled")


@around(Feed, "_write")
def write_to_sink(real, self, batches):
    has_rows = any(batch.messages for batch in batches) and told("sink") in (None, [self.name[5:]])
    if has_rows:
        reach("sink-read")
    real(self, batches)
    if has_rows:
        reach("sink-written")


@around(EpochFeed, "_write")
def write_one_table(real, self, table, epoch):
    """Inside the transaction that has all the tables."""
    reach("sink-read")
    real(self, table, epoch)
    reach("sink-written")


@around(Restore, "apply")
def restore(real, self, batch):
    if slow := told("slow"):
        time.sleep(float(slow[0]) * len(batch.messages))
    real(self, batch)


@around(Reader, "read")
def read(real, self, most, timeout):
    batches = real(self, 10 if told("slow") else most, timeout)
    held = vars(self).setdefault("held", [])
    if stall := told("stall"):
        stalled = (stall[0], int(stall[1]))
        held += [batch for batch in batches if (batch.topic, batch.partition) == stalled]
        return [
            RecordBatch(*stalled, [], 0, True) if (batch.topic, batch.partition) == stalled else batch
            for batch in batches
        ]
    self.held = []
    return held + batches


@around(Membership, "_join")
def join(real, self):
    if straggle := told("straggle"):
        time.sleep(float(straggle[0]))
    return real(self)


@around(Membership, "_assigned")
def assigned(real, self, *args):
    real(self, *args)
    mine("joined").touch()


@around(Task, "become_idle")
def become_idle(real, self):
    real(self)
    with mine("idle").open("a") as file:
        print(self.partition, file=file)


main()
