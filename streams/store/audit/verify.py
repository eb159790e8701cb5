"""Checks a feed's chains: in the database or in an export, whole or a few entries at a time."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import chain, islice
from zlib import crc32

import msgspec

from streams.core.errors import SettingsError, StreamsError, Unavailable
from streams.core.protocol.chain import Decision, Frontier, Head, LedgerEntry, flaw
from streams.core.protocol.erasure import Coverage
from streams.core.protocol.records import PartitionId
from streams.service.processes import Sandbox, cores
from streams.store.audit.heads import ChainEnd, Heads
from streams.store.db.database import AT_PARTITION, Database, Row
from streams.store.ledger import decisions, entries, epochs
from streams.store.ledger.chained_tables import ChainedRows

UNCOVERED = "its rows are blank, and no chained erasure covers it"
_TABLE_READS_MAX = 5
_MANY_ENTRIES = 40_000
_Checked = dict[PartitionId, tuple[Head, int]]
"""For each chain, how far it is sound, and how many of the entries checked are erased."""
Marks = list[tuple[int, int, int, str]]
"""A head for each chain, as it is stored: its epoch, partition, `seq` and hash."""


class Break(msgspec.Struct, frozen=True):
    """The first bad entry of a chain. Outside `entries`, `seq` is the number of a decision."""

    epoch: int
    partition: int
    seq: int
    reason: str
    table: str = "entries"

    def __str__(self) -> str:
        if self.table == "entries":
            return f"epoch {self.epoch}, partition {self.partition}, seq {self.seq}: {self.reason}"
        return f"decision {self.seq}: {self.reason}" if self.seq else self.reason


class Verification(msgspec.Struct, kw_only=True):
    feed: str
    entries: int
    """How many were found sound."""
    breaks: list[Break]
    decisions: int = 0
    erased: int = 0
    """How many of the sound entries are blank, under an erasure."""

    @property
    def ok(self) -> bool:
        return not self.breaks


class DecisionChain:
    """Checks a feed's decisions, which are added in order."""

    def __init__(self, kept: Sequence[Heads] = ()) -> None:
        self.sound = Head()
        self.coverage = Coverage()
        self.rows = ChainedRows()
        self._break: Break | None = None
        self._kept = [heads.decisions for heads in kept if heads.decisions]

    def add(self, decision: Decision) -> None:
        if self._break:
            return
        try:
            reason = self._flaw(decision)
            if not reason:
                self.rows.add(decision)
                self.coverage.add(decision)
        except (msgspec.DecodeError, TypeError):  # SQLite takes any type in any column
            reason = "it cannot be read"
        if reason:
            self._break = Break(0, 0, self.sound.seq + 1, reason, "decisions")
        else:
            self.sound = Head(decision.number, decision.hash)

    def read(self, database: Database, feed: str) -> bool:
        """Add the stored decisions that follow. Returns whether the chain grew."""
        before = self.sound
        for decision in decisions.listed(database, feed, after=before.seq or -(2**63)):
            self.add(decision)
        return self.sound != before

    def breaks(self) -> list[Break]:
        last = max((head.seq for head in self._kept), default=0)
        if not self._break and last > self.sound.seq:
            reason = f"it is missing: the chain was cut, and had reached decision {last}"
            return [Break(0, 0, self.sound.seq + 1, reason, "decisions")]
        return [self._break] if self._break else []

    def _flaw(self, decision: Decision) -> str | None:
        if decision.number != self.sound.seq + 1:
            return f"it is missing; the next decision is {decision.number}"
        if decision.hash != decision.hash_after(self.sound.hash):
            return "its hash does not follow from its content and the decision before it"
        if any(at.seq == decision.number and at.hash != decision.hash for at in self._kept):
            return "its hash is not the head's: the chain was rewritten up to here"
        return None


class Chains:
    """Checks each chain's entries, added in order. With `epoch`, only that epoch's heads count."""

    def __init__(self, feed: str, kept: Sequence[Heads] = (), epoch: int | None = None) -> None:
        self.decisions = DecisionChain(kept)
        self.sound: defaultdict[PartitionId, Head] = defaultdict(Head)
        """Set a chain's head here to check only what follows it."""
        self.erased: Counter[PartitionId] = Counter()
        self._feed = feed
        self._breaks: dict[PartitionId, Break] = {}
        self._kept: defaultdict[PartitionId, dict[int, list[ChainEnd]]] = defaultdict(dict)
        self._trees: dict[PartitionId, Frontier] = {}
        for heads in kept:
            for partition, end in heads.ends(feed).items():
                if epoch in (None, partition.epoch):
                    self._kept[partition].setdefault(end.seq, []).append(end)
                    if end.root:
                        self._trees[partition] = Frontier()
        if kept and not self._kept:
            raise SettingsError(f"the head has nothing of epoch {epoch}: it was taken before it")

    def add(self, partition: PartitionId, entry: LedgerEntry) -> bool:
        """Check the next entry. Returns whether its chain is still sound."""
        if partition in self._breaks:
            return False
        delta = entry.delta
        is_erased = delta.content_erased
        if reason := flaw(self.sound[partition], entry):
            return self.fail(partition, reason)
        if is_erased and not self.decisions.coverage.has(delta):
            return self.fail(partition, UNCOVERED)
        if tree := self._trees.get(partition):
            tree.add(bytes.fromhex(delta.id))
        kept = self._kept[partition]
        for end in kept.get(delta.seq, ()):
            if end.hash != entry.hash:
                first = max((earlier for earlier in kept if earlier < delta.seq), default=0) + 1
                rewritten = f"the chain was rewritten between seq {first} and here"
                return self.fail(partition, f"its hash is not the head's: {rewritten}")
            if tree and end.root not in (None, tree.root.hex()):
                return self.fail(partition, "the head's Merkle root is not that of these entries")
        if is_erased:
            self.erased[partition] += 1
        self.sound[partition] = Head(delta.seq, entry.hash)
        return True

    def read(self, database: Database, partition: PartitionId, until: int | None = None) -> bool:
        """Check the stored entries that follow, up to a `seq`. Returns whether they are sound."""
        pages = entries.rows_after(database, partition, self.sound[partition].seq or -(2**63))
        left = None if until is None else max(until - self.sound[partition].seq, 0)
        rows = islice(chain.from_iterable(pages), left)
        return all(self._add_stored(database, partition, row) for row in rows)

    def _add_stored(self, database: Database, partition: PartitionId, row: Row) -> bool:
        """As `add`, for a row of the `entries` view."""
        try:
            entry = entries.from_row(row)
            delta = entry.delta
            if crc32(delta.key_bytes) != row[-1]:
                return self.fail(partition, "its `key_crc` does not match its key")
            if delta.content_erased:
                if not self.decisions.coverage.has(delta):
                    self.decisions.read(database, self._feed)  # it may have been erased just now
                if entries.holds_a_row(row):
                    return self.fail(partition, "one of its rows is blank, and the other is not")
            return self.add(partition, entry)
        except (StreamsError, TypeError, AttributeError):  # SQLite takes any type in any column
            return self.fail(partition, "one of its columns cannot be read")

    def fail(self, partition: PartitionId, reason: str) -> bool:
        """Note that the chain's next entry is bad."""
        seq = self.sound[partition].seq + 1
        self._breaks.setdefault(partition, Break(partition.epoch, partition.number, seq, reason))
        return False

    def result(self, other_breaks: Sequence[Break] = ()) -> Verification:
        for partition, kept in self._kept.items():
            if (last := max(kept, default=0)) > self.sound[partition].seq:
                self.fail(
                    partition, f"it is missing: the chain was cut, and had reached seq {last}"
                )
        breaks = sorted(self._breaks.values(), key=lambda bad: (bad.epoch, bad.partition))
        return Verification(
            feed=self._feed,
            entries=sum(head.seq for head in self.sound.values()),
            breaks=[*breaks, *other_breaks],
            decisions=self.decisions.sound.seq,
            erased=self.erased.total(),
        )


def verify(
    database: Database,
    feed: str,
    kept: Sequence[Heads] = (),
    epoch: int | None = None,
    reopen: Callable[[], Database] | None = None,
) -> Verification:
    """Check all of a feed's chains. With `reopen`, fit to pickle, a child may share the work."""
    chains = Chains(feed, kept, epoch)
    others = check_decisions(database, feed, chains.decisions)
    if not (kept or others):  # either shows that there was a feed, whatever `epochs` now says
        epochs.required(database, feed, epoch)
    partitions = list(stored_partitions(database, feed, epoch))
    if reopen and not kept and cores() > 1:  # a head's Merkle root needs every id in one place
        _check_in_halves(database, chains, partitions, partial(_check_beyond, reopen, feed))
    for partition in partitions:
        chains.read(database, partition)
    return chains.result(others)


def _check_in_halves(
    database: Database,
    chains: Chains,
    partitions: list[PartitionId],
    check_beyond: Callable[[dict[PartitionId, Head]], _Checked],
) -> None:
    """Check the chains' first halves while a child checks the others, as far as all is sound."""
    sql = f"SELECT count(*) FROM stored_entries WHERE {AT_PARTITION}"
    counts = {at: database.value(sql, *at.columns) for at in partitions}
    if sum(counts.values()) < _MANY_ENTRIES:
        return
    # The child has a moment's less time, since it must start.
    middles = {at: entries.hash_before(database, at, n * 11 // 20) for at, n in counts.items()}
    with closing(Sandbox()) as child, suppress(Unavailable):  # what it leaves, the caller checks
        beyond = child.submit(partial(check_beyond, middles))
        for partition, middle in middles.items():
            chains.read(database, partition, middle.seq)
        for partition, (end, erased) in beyond.result().items():
            if chains.sound[partition] == middles[partition]:
                chains.sound[partition] = end
                chains.erased[partition] += erased


def _check_beyond(
    reopen: Callable[[], Database], feed: str, starts: dict[PartitionId, Head]
) -> _Checked:
    chains = Chains(feed)
    chains.sound.update(starts)
    with reopen() as database:
        for partition in starts:
            with suppress(StreamsError):
                chains.read(database, partition)
    return {at: (chains.sound[at], chains.erased[at]) for at in starts}


def check_decisions(database: Database, feed: str, decided: DecisionChain) -> list[Break]:
    """Check the stored decisions, and the holds, epochs and policies that they chain."""
    decided.read(database, feed)
    for _ in range(_TABLE_READS_MAX):
        flaws = list(decided.rows.flaws(database, feed))
        if not (flaws and decided.read(database, feed)):  # a decision came while we were reading
            break
    return decided.breaks() or [Break(0, 0, number, why, table) for table, number, why in flaws]


def stored_partitions(database: Database, feed: str, epoch: int | None) -> Iterator[PartitionId]:
    """List the chains that have entries, without asking `epochs`, which may have been altered."""
    sql = """SELECT epoch, partition FROM stored_entries
        WHERE feed = ? AND epoch = ? AND partition > ? ORDER BY partition LIMIT 1"""
    later = "SELECT min(epoch) FROM stored_entries WHERE feed = ? AND epoch > ?"
    number = -(2**31)
    while (number := database.value(later, feed, number)) is not None:
        partition = -(2**31)
        while epoch in (None, number) and (rows := database.query(sql, feed, number, partition)):
            partition = rows[0][1]
            yield PartitionId(feed, number, partition)


def marks_of(heads: Mapping[PartitionId, Head]) -> Marks:
    return [(partition.epoch, partition.number, at.seq, at.hash) for partition, at in heads.items()]


class Sweep:
    """Checks a feed's entries from `start` on, a few at a time."""

    def __init__(self, feed: str, start: Marks) -> None:
        self._feed = feed
        self._chains = Chains(feed)
        self.sound = self._chains.sound
        """How far each chain is verified."""
        self.sound.update({PartitionId(feed, *mark[:2]): Head(*mark[2:]) for mark in start})

    def advance(self, database: Database, ends: Mapping[PartitionId, Head], limit: int) -> bool:
        """Check at most `limit` entries. Returns whether each chain is at its end, or broken."""
        for partition in {*ends, *self.sound}:
            end = ends.get(partition, Head())
            if (limit := self._advance(database, partition, end, limit)) < 0:
                return False
        return True

    def result(self) -> Verification:
        return self._chains.result()

    def _advance(self, database: Database, partition: PartitionId, end: Head, limit: int) -> int:
        """Check one chain. Returns what is left of `limit`: less than 0 if it was not enough."""
        start = self.sound[partition].seq
        until = min(end.seq, start + limit)
        if self._chains.read(database, partition, until):
            if self.sound[partition].seq < until:
                self._chains.fail(partition, f"it is missing: the chain had reached seq {end.seq}")
            elif until < end.seq:
                return -1
            elif self.sound[partition] != end:
                self._chains.fail(partition, "the chain was cut or rewritten after it was verified")
        return limit - (self.sound[partition].seq - start)
