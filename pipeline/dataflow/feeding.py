"""Gives a task's records to its first operators, in slices, until the budget for reading is spent."""

from collections.abc import Callable, Sequence

import msgspec

from pipeline.data.messages import Message, value_sizes
from pipeline.data.rows import UnreadableRow
from pipeline.dataflow.context import Origin, PartitionHalted, Records
from pipeline.dataflow.operator import Operator
from pipeline.dataflow.shuffle import FORMAT, ShuffleBatch
from pipeline.dataflow.shuffle_reader import ShuffleReader

_RECORDS_A_ROW, _BYTES_A_ROW = 7, 1_000  # input that counts as one row, though nothing of it may be kept
_open = msgspec.msgpack.Decoder(ShuffleBatch).decode


class Feeder:
    """`held` gives the rows that the task holds for its next commit."""

    def __init__(self, input: Records, held: Callable[[], int], skip: int) -> None:
        self._input, self._held = input, held
        self.skip = skip
        """The items of the next record that have been taken already."""
        self.items = self.bytes = 0  # since the last commit

    @property
    def load(self) -> int:
        return max(self._held(), self.items // _RECORDS_A_ROW, self.bytes // _BYTES_A_ROW)

    def _charge(self, load: int, count: int, taken: int, size: int) -> None:
        """A slice costs what it leaves for the commit, so rows that are added up cost next to nothing."""
        self.items, self.bytes = self.items + taken, self.bytes + size
        self._input.budget.spend(max(self.load - load, 1) - count)

    def read_source(self, source: Operator, messages: Sequence[Message]) -> int:
        """Returns how many of the messages were taken."""
        input, context, done = self._input, source.context, 0
        while count := input.budget.take(len(messages) - done):
            end, load = done + count, self.load
            while end < len(messages) and messages[end].offset() == messages[end - 1].offset():
                end += 1  # an archive gives one record's changes as several
            input.messages = some = messages[done:end]
            end -= context.activity.run(context.name, context.task, len(some), source.process, 0, some) or 0
            self._charge(load, count, end - done, value_sizes(some[: end - done])[0])
            done = end
        return done

    def read_shuffle(self, readers: Sequence[ShuffleReader], messages: Sequence[Message], limit: int) -> int:
        """Returns how many of the messages were taken whole."""
        for done, message in enumerate(messages):
            origin = Origin(self._input.topic, self._input.partition, message.offset())
            try:
                sent = _open(message.value() or b"")
            except msgspec.DecodeError:
                sent = None
            if sent is None or sent.format != FORMAT or not 0 <= sent.port < len(readers):
                raise PartitionHalted(
                    origin,
                    f"the record is not a shuffle batch of format {FORMAT}. Either a newer release wrote it "
                    "(upgrade this worker), or something else is writing to this internal topic.",
                )
            try:
                if not self._take(readers[sent.port], message, sent, limit):
                    return done
            except UnreadableRow as error:
                raise PartitionHalted(origin, str(error)) from None
        return len(messages)

    def give_up(self, readers: Sequence[ShuffleReader], value: bytes) -> bytes:
        """The rest of a shuffle batch that has been taken in part, as one that is yet to be begun."""
        sent, taken, self.skip = _open(value), self.skip, 0
        return msgspec.msgpack.encode(readers[sent.port].exchange.after(sent, taken))

    def _take(self, reader: ShuffleReader, message: Message, sent: ShuffleBatch, limit: int) -> bool:
        input, context, items = self._input, reader.context, reader.exchange.items(sent)
        budget, total, size = input.budget, len(items), len(message.value() or b"")
        while self.skip < total:
            # A commit in the midst of a record could part a correction's halves, so a short rest is finished.
            if self.skip and total - self.skip <= limit // 4 and not (budget.left or budget.overdue):
                budget.limit, limit = budget.spent + limit // 4, 0
            if not (count := budget.take(total - self.skip)):
                return False
            load, input.messages = self.load, [message] * count
            some = items[self.skip : self.skip + count]
            batch = context.activity.run(context.name, context.task, 0, reader.open, sent, some, self.skip)
            taken = count - reader.emit(batch)
            input.sources = None
            self._charge(load, count, taken, size * taken // total)
            self.skip += taken
        self.skip = 0
        reader.mark(sent)
        return True
