"""One spell of a sink's work: the batches from its stored position to the ledger's end."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import chain
from typing import NamedTuple

from streams.core.errors import StreamsError
from streams.core.protocol.delta_filter import DeltaFilter
from streams.core.protocol.follower import Follower
from streams.core.protocol.position import Gap, SinkPosition
from streams.core.protocol.records import DeltaRecord, PartitionId
from streams.delivery.sinks.sink import Refused, Sink
from streams.feed.sink_settings import FilteredSinkTable, SinkSettings
from streams.service.deadline import Deadline, Expired
from streams.service.log import log
from streams.store.db.database import Database
from streams.store.ledger import entries, timeline
from streams.store.ledger.epochs import Epoch
from streams.store.tables import dead_letters, sink_states
from streams.store.tables.sink_states import Failure, SinkState

_PASSED_MAX = 20_000
_LOOK_SECONDS = 0.05


class Batch(NamedTuple):
    deltas: list[DeltaRecord]
    last: DeltaRecord
    """The last delta that was read, which may be one that the sink does not want."""


def batches(
    database: Database,
    epoch: Epoch,
    seqs: tuple[int, ...],
    sink: Sink,
    wanted: Callable[[DeltaRecord], bool],
) -> Iterator[Batch]:
    """Yield what lies beyond `seqs` now, one partition after the other."""
    for place, seq in zip(epoch.places, seqs, strict=True):
        head = entries.head(database, place).seq
        if seq >= head:
            continue
        if seq == 0 and not sink.needs_every_delta and timeline.has_changes(database, place):
            deltas = _last_deltas(database, place, head)
        else:
            deltas = chain.from_iterable(_pages(database, place, seq, head))
        yield from _cut(deltas, sink, wanted)


def _pages(
    database: Database, place: PartitionId, seq: int, head: int
) -> Iterator[list[DeltaRecord]]:
    follower = Follower(seq)
    for page in entries.deltas_after(database, place, seq):
        yield follower.take(page)
        if follower.has_gap:
            raise Gap(
                f"the ledger lacks seq {follower.seq + 1} of partition {place.partition}: "
                "run `streams ledger verify`"
            )
        if follower.seq >= head:  # or a busy partition could starve the others
            return


def _last_deltas(database: Database, place: PartitionId, head: int) -> Iterator[DeltaRecord]:
    """Yield each key's last delta. That includes deletes, since a replay leaves rows in place."""
    seqs = timeline.last_seqs(database, place, head, deleted=True)
    return (entry.delta for entry in timeline.at_seqs(database, place, seqs))


def _cut(
    deltas: Iterable[DeltaRecord], sink: Sink, wanted: Callable[[DeltaRecord], bool]
) -> Iterator[Batch]:
    batch: list[DeltaRecord] = []
    chars = read = 0
    for delta in deltas:
        read += 1
        if wanted(delta):
            batch.append(delta)
            chars += len(delta.before or "") + len(delta.after or "")
        full = len(batch) >= sink.batch_deltas or chars >= sink.batch_chars
        if full or read - len(batch) >= _PASSED_MAX:
            yield Batch(batch, delta)
            batch, chars, read = [], 0, 0
    if read:
        yield Batch(batch, delta)


class Moved(Exception):
    """A person has moved or removed the sink's position, so the spell must begin again."""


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
        self._position, self._failure = state
        self._deadline = deadline
        self._on_progress = on_progress
        self._names = epoch.feed, settings.name
        self._letters = dead_letters.listed(database, *self._names)
        self._dead = {(x.partition, x.seq) for x in self._letters if x.epoch == epoch.number}
        self._in_hand: DeltaRecord | None = None
        self._selection = DeltaFilter()
        if isinstance(settings, FilteredSinkTable):
            self._selection = DeltaFilter(ops=settings.ops or (), fields=settings.fields or ())

    def run(self, linger: float) -> None:
        """Deliver until nothing has come for `linger` seconds. A failure is stored, and raised."""
        database, epoch = self._database, self._epoch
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
                    if dead_letters.has_resends(database, *self._names):
                        break
        except StreamsError as error:
            self._store_failure(error)
            raise
        if self._failure:
            self._note(self._position)

    def _has_work(self) -> bool:
        return sink_states.has_work(self._database, self._epoch, self._position)

    def _catch_up(self) -> None:
        seqs = self._position.seqs
        for deltas, last in batches(self._database, self._epoch, seqs, self._sink, self._wants):
            self._deliver(deltas, last)

    def _wants(self, delta: DeltaRecord) -> bool:
        is_dead = self._dead and (delta.partition, delta.seq) in self._dead
        return not is_dead and self._selection.passes(delta)

    def _deliver(self, deltas: list[DeltaRecord], last: DeltaRecord) -> None:
        """Deliver a batch. One that is refused is halved until the delta at fault stands alone."""
        if self._deadline.expired:
            raise Expired
        position = self._position.after(last)
        self._in_hand = deltas[0] if deltas else None
        try:
            self._sink.deliver(deltas, position)
        except Refused as refusal:
            if len(deltas) > 1:
                half = len(deltas) // 2
                self._deliver(deltas[:half], deltas[half - 1])
                return self._deliver(deltas[half:], last)
            if not (deltas and self._is_given_up(refusal)):
                raise
            self._set_aside(deltas[0], refusal)
            self._sink.deliver([], position)
        self._in_hand = None
        self._note(position)

    def _is_given_up(self, refusal: Refused) -> bool:
        limit = self._settings.dead_letter_after
        if limit is None or len(self._dead) >= dead_letters.LETTERS_MAX:
            return False
        return refusal.final or self._refusals() + 1 >= limit

    def _refusals(self) -> int:
        """Return how often the delta in hand was refused before, also in earlier runs."""
        delta, failure = self._in_hand, self._failure
        if delta and failure and failure.delta == (delta.partition, delta.seq):
            return failure.refusals
        return 0

    def _set_aside(self, delta: DeltaRecord, refusal: Refused) -> None:
        feed, name = self._names
        place = PartitionId(feed, delta.epoch, delta.partition)
        dead_letters.add(self._database, name, place, delta.seq, str(refusal))
        self._dead.add((delta.partition, delta.seq))
        where = {"partition": delta.partition, "seq": delta.seq}
        log.warning("sink.dead_letter", feed=feed, sink=name, **where, reason=str(refusal))
        self._on_progress()

    def _resend(self) -> None:
        for letter in (letter for letter in self._letters if letter.resend):
            if self._deadline.expired:
                raise Expired
            delta = letter.delta(self._database)
            try:
                self._sink.deliver([delta] if delta else [], self._position)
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
        self._position, self._failure = position, None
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
