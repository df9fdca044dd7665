"""One Kafka transaction, from start to end. It is open only while it is being written.

If the group refuses the positions, as it does in a rebalance, the transaction is aborted. After any other
failure the producer is spent. Its successor takes the same transactional id, which makes the broker finish or
abort whatever was in doubt and refuse any request of the old one that is still on its way.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain, repeat, zip_longest
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from confluent_kafka import KafkaError, KafkaException, Message, TopicPartition

from pipeline.data.messages import MAX_INTERNAL_BYTES, Outgoing, outgoing
from pipeline.data.writes import KeysAndValues, in_batches
from pipeline.errors import BrokerError
from pipeline.kafka.bulk import Send, open_producer
from pipeline.kafka.cluster import Cluster, Partition
from pipeline.kafka.config import producer_config
from pipeline.kafka.failures import ConnectionWatch, Denied, is_forbidden
from pipeline.settings import Settings

_PATIENCE = 5.0
"""Seconds that a call waits before the caller gets its thread back, to serve its group or to stop."""
_WARN_EVERY = 600.0
_BATCH_OVERHEAD = 128  # bytes
_log = logging.getLogger(__name__)

_TIMEOUT_MS = 30_000
_TOO_LARGE = "Have the topic's max.message.bytes raised: `pipeline plan` lists what each topic needs."
# Refusals that no retry can get past, each with its cure.
_HOPELESS = {
    KafkaError.INVALID_TRANSACTION_TIMEOUT: "Set PIPELINE_KAFKA_TRANSACTION_TIMEOUT_MS to no more than the "
    "brokers' transaction.max.timeout.ms.",
    KafkaError.MSG_SIZE_TOO_LARGE: _TOO_LARGE,
    KafkaError.RECORD_LIST_TOO_LARGE: "Have the topic's segment.bytes raised above its max.message.bytes.",
    KafkaError.INVALID_RECORD: "A compacted topic takes no record without a key, and a broker may check "
    "records against a schema. Compare the topic's settings with `pipeline plan`.",
    KafkaError.INVALID_TIMESTAMP: "Set this machine's clock right, or give the topic "
    "message.timestamp.type=LogAppendTime.",
    KafkaError.UNSUPPORTED_COMPRESSION_TYPE: "Choose another PIPELINE_KAFKA_COMPRESSION_TYPE.",
    KafkaError.OFFSET_METADATA_TOO_LARGE: "Have the brokers' offset.metadata.max.bytes raised to 4096.",
    KafkaError._UNSUPPORTED_FEATURE: "The brokers must have transactions, as Kafka 2.5 and later do.",
}
_NO_COORDINATOR = (
    "The brokers answer, but no transaction coordinator does. Have the cluster's owner check that "
    "__transaction_state has leaders, and that transaction.state.log.replication.factor and "
    "transaction.state.log.min.isr are at most the number of brokers that are up."
)
_OUTDATED = (KafkaError.ILLEGAL_GENERATION, KafkaError.UNKNOWN_MEMBER_ID, KafkaError.FENCED_INSTANCE_ID)
# A fatal error comes out as a SystemError if the client goes on to log a line in the same call.
_FAILURES = (KafkaException, SystemError)


def _error(failure: BaseException | None) -> KafkaError:
    while failure is not None and not isinstance(failure, KafkaException):
        failure = failure.__cause__
    return failure.args[0] if failure else KafkaError(KafkaError._FATAL, "the producer has failed")


def transaction_seconds(settings: Settings) -> float:
    return int(settings.kafka.get("transaction.timeout.ms", _TIMEOUT_MS)) / 1_000


class CommitFailed(BrokerError):
    """The transaction did not commit, or may not have. Read what is committed, and go on from there."""


class Outdated(CommitFailed):
    """The group has moved on from the generation given. Nothing was committed."""


class StateWrites(NamedTuple):
    changelog: Partition
    entries: Mapping[bytes, bytes | None]  # not empty


class GroupOffset(NamedTuple):
    partition: Partition
    offset: int
    metadata: str
    generation: object  # of the group, when it gave us the partition


class _CoordinatorLink:
    """Takes the client's log, the only place where it says that its link to the coordinator broke."""

    _logger = logging.getLogger("pipeline.librdkafka")
    broke = False

    def log(self, level: int, message: str, *args: object) -> None:
        line = message % args
        self.broke |= line.startswith("FAIL") and "TxnCoordinator" in line
        self._logger.debug("%s", line)


class _Quota:
    """Takes the client's word that a broker is holding it back."""

    def __init__(self) -> None:
        self.until, self._said_at = 0.0, -_WARN_EVERY

    def throttled(self, event: Any) -> None:
        now = time.monotonic()
        self.until = max(self.until, now + event.throttle_time)
        if event.throttle_time >= 1 and now - self._said_at >= _WARN_EVERY:
            self._said_at = now
            _log.warning(
                "Kafka is holding this client's writes back for %.0f s, since it is over its quota. Work "
                "goes on at the quota's rate. For more, have its producer_byte_rate raised.",
                event.throttle_time,
            )


class Transactions:
    def __init__(
        self, settings: Settings, id: str, topics: Iterable[str], batch_bytes: int = 1_000_000
    ) -> None:
        self._settings, self._id, self._batch_bytes = settings, id, batch_bytes
        self._watch, self._topics = ConnectionWatch(settings), list(topics)
        defaults = {
            "transaction.timeout.ms": _TIMEOUT_MS,
            "queue.buffering.max.messages": 500_000,
            "retry.backoff.ms": 10,
        }
        ours = {
            "transactional.id": id,
            "message.max.bytes": MAX_INTERNAL_BYTES + (32 << 10),
            "batch.size": batch_bytes,
            "batch.num.messages": 100_000,
            "linger.ms": 250,  # It delays nothing, since a flush sends at once.
        }
        self._link, self._quota = _CoordinatorLink(), _Quota()
        heard = {"error_cb": self._watch.note, "logger": self._link, "log_level": 7}
        heard["throttle_cb"] = self._quota.throttled
        self._config = defaults | producer_config(settings, **heard, **ours)
        self._producer: Any = None
        self._send: Send | None = None
        self.ready = False

    def open(self) -> None:
        """Fence all earlier producers with this id. Raises CommitFailed if it should be tried again."""
        if self._producer is None:
            (self._producer, self._send), self._link.broke = open_producer(self._config), False
        brokers_answer = False
        try:
            # Otherwise the next call, and each topic's first record, would wait on the client's timers.
            for topic in self._topics:
                self._producer.list_topics(topic, _PATIENCE)
            brokers_answer = True
            self._producer.init_transactions(_PATIENCE)
        except _FAILURES as failure:
            if _error(failure).retriable():  # the request goes on, and a slow broker may yet answer it
                cause = f"Could not commit to Kafka. {_NO_COORDINATOR}"
                raise CommitFailed(cause if brokers_answer else self._explain(_error(failure))) from None
            raise self._fail(_error(failure)) from None
        self.ready = True

    def commit(
        self,
        records: Iterable[Outgoing],
        state: Sequence[StateWrites],
        positions: Sequence[GroupOffset] = (),
        check: Callable[[], None] | None = None,
    ) -> dict[Partition, int]:
        """Returns the offset after the last record written to each partition. Raises CommitFailed."""
        self._renew_if_retried()
        ends: dict[Partition, int] = {}
        try:
            self._producer.begin_transaction()
            self._write(records, state, ends)
            # Every record must be in its log before the group accepts the positions. A task's next owner
            # waits only for the transactions that it finds in the changelog.
            self._flush()
            if check:
                self._abort_unless(check)
            for generation in dict.fromkeys(position.generation for position in positions):
                self._send_positions(
                    [each for each in positions if each.generation == generation], generation
                )
            self._end()
        except _FAILURES as failure:
            if (error := _error(failure)).code() in _OUTDATED:
                self._abort()
                raise Outdated("The group is sharing out its tasks again.") from None
            raise self._fail(error) from None
        return ends

    def _renew_if_retried(self) -> None:
        """The client repeats a request whose connection broke. The first copy could end a later transaction.

        That is KAFKA-17754. A new producer has a new epoch, under which the copy is refused.
        """
        try:
            self._producer.poll(0)
        except _FAILURES:
            self._link.broke = True
        if self._link.broke:
            self.close()
            self.open()

    def _abort_unless(self, check: Callable[[], None]) -> None:
        """`check` runs once every record is in the log, and raises to abort."""
        try:
            check()
        except BaseException:
            self._abort()
            raise

    def _abort(self) -> None:
        try:
            self._producer.abort_transaction(_PATIENCE)
        except _FAILURES:
            self.close()

    def _write(
        self, records: Iterable[Outgoing], state: Sequence[StateWrites], ends: dict[Partition, int]
    ) -> None:
        def delivered(error: KafkaError | None, message: Message) -> None:
            if error is None:
                ends[message.topic() or "", message.partition() or 0] = (message.offset() or 0) + 1

        # A partition's records then lie together in memory, which halves what the client spends on each.
        changes = (outgoing(topic, repeat(n), each, each.values()) for (topic, n), each in state)
        batches = in_batches(chain(records, *changes), self._batch_bytes - _BATCH_OVERHEAD)
        # The client has one batch of a partition in flight, and in a flush it spins while another waits.
        for number, some in enumerate(zip_longest(*batches.values())):
            if number:
                self._drain()
            for at, batch in zip(batches, some, strict=True):
                if batch is None:
                    continue
                keys, values = batch
                last = (values.pop(), keys.pop()) if batch is batches[at][-1] else None
                self._produce(at, batch)
                if last:
                    try:
                        self._producer.produce(at[0], *last, at[1], on_delivery=delivered)
                    except BufferError:
                        self._drain()
                        self._producer.produce(at[0], *last, at[1], on_delivery=delivered)

    def _produce(self, at: Partition, batch: KeysAndValues) -> None:
        assert self._send is not None
        keys, values = batch
        while (done := self._send(at, (keys, values))) < len(keys):
            self._drain()
            self._producer.produce(at[0], values[done], keys[done], at[1])
            keys, values = keys[done + 1 :], values[done + 1 :]

    def _drain(self) -> None:
        """After a refusal, the client would say of the next record only that it is out of place."""
        self._flush()
        self._raise_refusal()

    def _flush(self) -> None:
        waiting, moved_at = len(self._producer), time.monotonic()
        while left := self._producer.flush(0.5):
            self._raise_refusal()
            if left < waiting:
                waiting, moved_at = left, time.monotonic()
            elif time.monotonic() - max(moved_at, self._quota.until) > _PATIENCE:
                raise KafkaException(
                    KafkaError(
                        KafkaError._TIMED_OUT,
                        "the brokers are not taking records. A leader may be down, a topic may have fewer "
                        "replicas in sync than its min.insync.replicas, or a broker's disk may be full",
                    )
                )

    def _raise_refusal(self) -> None:
        """Once one batch is refused, the client holds the rest until the abort, and a flush only waits.

        Any transactional call raises that refusal. This one is out of place, so it can do nothing else.
        """
        try:
            self._producer.begin_transaction()
        except KafkaException as failure:
            if failure.args[0].code() != KafkaError._STATE:
                raise

    def _send_positions(self, positions: Sequence[GroupOffset], generation: object) -> None:
        """If the group's coordinator has gone, the client can wait for it for ever, whatever the timeout."""
        offsets = [TopicPartition(*each.partition, each.offset, each.metadata) for each in positions]
        producer, outcome = self._producer, SimpleQueue[KafkaError | None]()

        def send() -> None:
            try:
                outcome.put(producer.send_offsets_to_transaction(offsets, generation, _PATIENCE))
            except _FAILURES as failure:
                outcome.put(_error(failure))

        threading.Thread(target=send, name="positions", daemon=True).start()
        try:
            error = outcome.get(timeout=_PATIENCE + 2)
        except Empty:
            self._producer = None  # It cannot be closed under that call. Its successor fences it.
            error = KafkaError(KafkaError._TIMED_OUT, "the group's coordinator does not answer")
        if error is not None:
            raise KafkaException(error)

    def _end(self) -> None:
        self._producer.commit_transaction(_PATIENCE)

    def _fail(self, error: KafkaError) -> BrokerError:
        self.close()
        if error.code() == KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED:
            return Denied.of(self._settings, f"Write on transactional id {self._id}")
        if error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:  # the client does not say of which
            try:
                Cluster(self._settings).require(dict.fromkeys(self._topics, ("Write",)))
            except BrokerError as found:
                return found
        kind = Denied if is_forbidden(error) else BrokerError if error.code() in _HOPELESS else CommitFailed
        return kind(f"{self._explain(error)} {_HOPELESS.get(error.code(), '')}".strip())

    def _explain(self, error: KafkaError) -> str:
        return f"Could not commit to Kafka: {self._watch.cause(error)}"

    def close(self) -> None:
        producer, self._producer, self._send, self.ready = self._producer, None, None, False
        if producer is not None:
            with suppress(*_FAILURES):  # a fatal error is raised again from here
                producer.purge(blocking=False)
                producer.poll(0)
