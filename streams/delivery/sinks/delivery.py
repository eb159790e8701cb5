"""One spell of a sink's work: from its stored position to the ledger's end."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from contextlib import closing
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

from msgspec.structs import replace

from streams.core.errors import StreamsError
from streams.core.protocol.delta_filter import ConditionFailed
from streams.core.protocol.position import SinkPosition
from streams.core.protocol.records import DeltaRecord, PartitionId
from streams.delivery.sinks.sink import Refused, Sink
from streams.feed.sink_settings import SinkSettings
from streams.service.deadline import Deadline, Expired, in_thread
from streams.service.log import log
from streams.store.db.database import Database
from streams.store.ledger import entries, epochs, gates, timeline
from streams.store.ledger.epochs import Epoch
from streams.store.tables import dead_letters, sink_states
from streams.store.tables.sink_states import Failure, SinkState

_PASSED_MAX = 20_000
_LOOK_SECONDS = 0.05
_SPELL_SECONDS = 10
_ROUNDS_AHEAD = 8
"""How far the other requests may run ahead of a slow one, in units of `concurrency`."""
_WITNESSES_MAX = 100


class Batch(NamedTuple):
    """Deltas of one partition, in order."""

    deltas: list[DeltaRecord]
    last: DeltaRecord
    """The last delta that was read, which may be one that the sink does not want."""
    refusal: Refused | None = None
    """Set if the batch is known to be refused, so that it is not sent as it is."""


def batches(
    database: Database,
    epoch: Epoch,
    seqs: tuple[int, ...],
    sink: Sink,
    wanted: Callable[[DeltaRecord], bool] | None,
) -> Iterator[Batch]:
    """Yield what lies beyond `seqs` now, one partition after the other."""
    for partition, seq in zip(epoch.partition_ids, seqs, strict=True):
        head = entries.head(database, partition).seq
        if seq >= head:
            continue
        if seq == 0 and not sink.needs_every_delta and timeline.has_changes(database, partition):
            deltas = _last_deltas(database, partition, head)
        else:
            deltas = chain.from_iterable(_pages(database, partition, seq, head))
        yield from _cut(deltas, sink, wanted)


def _pages(
    database: Database, partition: PartitionId, seq: int, head: int
) -> Iterator[list[DeltaRecord]]:
    for page in entries.unbroken_after(database, partition, seq):
        yield page
        if page[-1].seq >= head:  # or a busy partition could starve the others
            return


def _last_deltas(database: Database, partition: PartitionId, head: int) -> Iterator[DeltaRecord]:
    """Yield each key's last delta. That includes deletes, since the target may have the key."""
    seqs = timeline.last_seqs(database, partition, head, deleted=True)
    return entries.deltas_at(database, partition, seqs)


def _cut(
    deltas: Iterable[DeltaRecord], sink: Sink, wanted: Callable[[DeltaRecord], bool] | None
) -> Iterator[Batch]:
    """A delta that the filter cannot judge is a batch of its own, with that refusal."""
    batch: list[DeltaRecord] = []
    chars = passed = 0
    last = None
    for delta in deltas:
        try:
            is_wanted = wanted is None or wanted(delta)
        except ConditionFailed as failure:
            if last:
                yield Batch(batch, last)
            yield Batch([delta], delta, Refused(str(failure)))
            batch, chars, passed, last = [], 0, 0, None
            continue
        last = delta
        if is_wanted:
            batch.append(delta)
            chars += len(delta.before or "") + len(delta.after or "")
        else:
            passed += 1
        if len(batch) >= sink.batch_deltas or chars >= sink.batch_chars or passed >= _PASSED_MAX:
            yield Batch(batch, delta)
            batch, chars, passed, last = [], 0, 0, None
    if last:
        yield Batch(batch, last)


class Moved(Exception):
    """The sink's position was moved or removed, so the spell must begin again."""


class _UnderWay(NamedTuple):
    batch: Batch
    keys: set[bytes]
    answer: "futures.Future[None]"

    @property
    def is_taken(self) -> bool:
        return self.answer.done() and self.answer.exception() is None


class Delivery:
    """The order of effects is: deliver a batch, then note the position in the ledger."""

    def __init__(
        self,
        sink: Sink,
        settings: SinkSettings,
        database: Database,
        epoch: Epoch,
        state: SinkState,
        deadline: Deadline,
        on_progress: Callable[[], None],
    ) -> None:
        self._sink = sink
        self._settings = settings
        self._database = database
        self._epoch = epoch
        self._position, self._failure = state.position, state.failure
        self._has_failed = state.failure is not None
        self._deadline = deadline
        self._on_progress = on_progress
        self._names = epoch.feed, settings.name
        self._letters = dead_letters.listed(database, *self._names)
        self._dead = {(x.partition, x.seq) for x in self._letters if x.epoch == epoch.number}
        self._in_hand: DeltaRecord | None = None
        self._filter = settings.filter()
        if not (settings.must_be_whole or state.position.moves):  # unless a replay asks for it
            self._filter = replace(self._filter, since=epochs.reprocessed_at(database, epoch))

    def run(self, linger: float) -> None:
        """Deliver until nothing has come for `linger` seconds. A failure is stored, and raised."""
        database, epoch = self._database, self._epoch
        spell = self._deadline.within(_SPELL_SECONDS)  # so that a busy sink checks its target too
        try:
            with closing(self._sink):
                position = self._sink.open(database, epoch, self._position)
                if position != self._position:
                    self._note(position)
                if position.epoch != epoch.number:  # it must load its rows from before a move
                    raise Moved
                self._resend()
                self._catch_up()
                while linger and self._deadline.within(linger).until(self._has_work, _LOOK_SECONDS):
                    self._catch_up()
                    if spell.expired or dead_letters.has_resends(database, *self._names):
                        break
        except StreamsError as error:
            self._store_failure(error)
            raise
        if self._has_failed:
            self._note(self._position)

    def _has_work(self) -> bool:
        return sink_states.has_work(self._database, self._epoch, self._position)

    def _batches(self) -> Iterator[Batch]:
        wanted = self._wants if self._dead or self._filter.is_set else None
        return batches(self._database, self._epoch, self._position.seqs, self._sink, wanted)

    def _wants(self, delta: DeltaRecord) -> bool:
        return (delta.partition, delta.seq) not in self._dead and self._filter.passes(delta)

    def _catch_up(self) -> None:
        if self._sink.concurrency > 1:
            self._deliver_side_by_side()
        else:
            for batch in self._batches():
                self._deliver(batch)
                batch.deltas.clear()  # so that the next one takes the same memory
        self._sink.caught_up(self._position)

    def _ready(self, deltas: list[DeltaRecord], position: SinkPosition) -> Callable[[], None]:
        """Wait for the sink's turn, and return the call that sends these deltas.

        Every attempt begins here, and is made at once.
        """
        if self._deadline.expired:
            raise Expired
        if deltas:
            self._sink.wait_turn()
        return partial(self._sink.deliver, gates.outward(self._database, deltas), position)

    def _deliver(self, batch: Batch) -> None:
        """Deliver a batch. One that is refused is halved until the delta at fault stands alone."""
        deltas = self._position.undelivered(batch.deltas)
        self._in_hand = deltas[0] if deltas else None
        try:
            if batch.refusal and len(deltas) == len(batch.deltas):
                raise batch.refusal
            self._ready(deltas, self._position.after(batch.last))()
        except Refused as refusal:
            if len(deltas) > 1:
                half = len(deltas) // 2
                self._deliver(Batch(deltas[:half], deltas[half - 1]))
                return self._deliver(Batch(deltas[half:], batch.last))
            if not deltas:
                raise
            self._give_up(deltas[0], refusal)
            self._ready([], self._position.after(batch.last))()
        self._in_hand = None
        self._note(self._position.after(batch.last))

    def _deliver_side_by_side(self) -> None:
        """Keep several batches under way, but never two with the same key."""
        under_way: deque[_UnderWay] = deque()
        limit = self._sink.concurrency

        def must_wait(keys: set[bytes]) -> bool:
            pending = [sent for sent in under_way if not sent.is_taken]
            is_full = len(pending) >= limit or len(under_way) >= limit * _ROUNDS_AHEAD
            return is_full or any(sent.answer.done() or keys & sent.keys for sent in pending)

        try:
            for batch in self._batches():
                keys = {delta.key_bytes for delta in batch.deltas}
                while under_way and (batch.refusal or must_wait(keys)):
                    self._collect(under_way)
                if batch.refusal:
                    self._deliver(batch)
                else:
                    send = self._ready(self._position.undelivered(batch.deltas), self._position)
                    under_way.append(_UnderWay(batch, keys, in_thread(send)))
            while under_way:
                self._collect(under_way)
        except (StreamsError, Expired):
            self._note_taken(under_way, to_the_end=True)
            raise

    def _collect(self, under_way: deque[_UnderWay]) -> None:
        """Deal with the oldest batch if it has its answer, and else wait for any answer."""
        unanswered = [sent.answer for sent in under_way if not sent.answer.done()]
        if under_way[0].answer in unanswered:
            futures.wait(unanswered, return_when=futures.FIRST_COMPLETED)
        elif (error := under_way[0].answer.exception()) is None:
            self._note_taken(under_way, to_the_end=False)
        else:
            self._note_taken(under_way, to_the_end=True)
            batch = under_way.popleft().batch
            try:
                if not isinstance(error, Refused):
                    self._in_hand = batch.deltas[0]
                    raise error
                self._deliver(batch._replace(refusal=error))
            except (StreamsError, Expired):
                under_way.clear()  # the position must not pass this batch
                raise

    def _note_taken(self, under_way: deque[_UnderWay], *, to_the_end: bool) -> None:
        """Move past the oldest batches that were taken. `to_the_end` awaits and notes the rest."""
        if to_the_end:
            futures.wait([sent.answer for sent in under_way])
        position = self._position
        while under_way and under_way[0].is_taken:
            position = position.after(under_way.popleft().batch.last)
        for sent in under_way if to_the_end else ():
            position = position.with_ahead(sent.batch.deltas if sent.is_taken else [])
        if position != self._position:
            self._note(position)

    def _give_up(self, delta: DeltaRecord, refusal: Refused) -> None:
        """Make a refused delta a dead letter if that is due, or else raise the refusal."""
        limit = self._settings.dead_letter_after
        if limit is None or len(self._dead) >= dead_letters.LETTERS_MAX:
            raise refusal
        if not refusal.final and self._refusals() + 1 < limit:
            raise refusal
        if refusal.may_be_outage:
            witness = self._witness(delta)
            if not (self._takes(witness) if witness else self._position.ahead):
                outage = "the next delta fares no better" if witness else "no later delta has come"
                raise Refused(f"{refusal}, which counts as an outage since {outage}", final=False)
            if witness and witness.key_bytes != delta.key_bytes and self._takes(delta):
                return  # the outage had just ended
        self._set_aside(delta, refusal)

    def _witness(self, refused: DeltaRecord) -> DeltaRecord | None:
        """Choose a later delta that is its key's next. Each refusal has another one tried."""
        nexts: dict[bytes, DeltaRecord] = {}
        deltas = (d for batch in self._batches() if not batch.refusal for d in batch.deltas)
        for delta in self._position.undelivered(list(islice(deltas, _WITNESSES_MAX))):
            if delta.id != refused.id:
                nexts.setdefault(delta.key_bytes, delta)
        of_same_key = nexts.pop(refused.key_bytes, None)
        turn = self._refusals() + 1 - (self._settings.dead_letter_after or 1)
        return list(nexts.values())[turn % len(nexts)] if nexts else of_same_key

    def _takes(self, delta: DeltaRecord) -> bool:
        """Send one delta out of turn. Returns whether the target has shown that it works."""
        try:
            self._ready([delta], self._position)()
        except Refused as refusal:
            return not refusal.may_be_outage and delta is not self._in_hand
        self._note(self._position.with_ahead([delta]))
        return True

    def _refusals(self) -> int:
        """Return how often the delta in hand was refused before, also in earlier runs."""
        delta, failure = self._in_hand, self._failure
        if delta and failure and failure.delta == (delta.partition, delta.seq):
            return failure.refusals
        return 0

    def _set_aside(self, delta: DeltaRecord, refusal: Refused) -> None:
        feed, name = self._names
        partition = PartitionId.of(delta)
        dead_letters.add(self._database, name, partition, delta.seq, str(refusal))
        self._dead.add((delta.partition, delta.seq))
        where = {"partition": delta.partition, "seq": delta.seq}
        log.warning("sink.dead_letter", feed=feed, sink=name, **where, reason=str(refusal))
        self._on_progress()

    def _resend(self) -> None:
        for letter in (letter for letter in self._letters if letter.resend):
            delta = letter.delta(self._database)
            try:
                self._ready([delta] if delta else [], self._position)()
            except Refused as refusal:
                if not delta:
                    raise
                self._set_aside(delta, refusal)
            else:
                dead_letters.remove(self._database, [letter])
                self._on_progress()

    def _note(self, position: SinkPosition) -> None:
        if not sink_states.move(self._database, *self._names, self._position, position):
            raise Moved
        self._position, self._has_failed = position, False
        self._on_progress()

    def _store_failure(self, error: StreamsError) -> None:
        reason, delta = str(error), self._in_hand
        if isinstance(error, Refused) and len(self._dead) >= dead_letters.LETTERS_MAX:
            reason += f"; its list of dead letters is full at {dead_letters.LETTERS_MAX:,}"
        failure = Failure(
            reason=reason,
            delta=(delta.partition, delta.seq) if delta else None,
            refusals=self._refusals() + isinstance(error, Refused),
        )
        sink_states.set_failure(self._database, *self._names, failure)
