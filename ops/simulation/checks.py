"""The promises, held against all that a finished run has written."""

import json
from collections import Counter
from typing import Any

import msgspec

from ops.simulation.model import Change, Model, Poll
from ops.simulation.scheduler import require
from ops.simulation.world import World
from streams.clients.kafka.snapshot_wire import partition_of
from streams.core.protocol.chain import Head, flaw
from streams.core.protocol.checkpoint import Entry
from streams.core.protocol.digests import live_keys
from streams.core.protocol.records import DeltaRecord, ErasedDelta, Report, key_row
from streams.core.rows.keys import decode_key, encode_key
from streams.store.ledger import entries, polls

_NO_DELTA = ("unchanged", "duplicates", "quarantined")


class Checks:
    """For one partition."""

    def __init__(self, world: World, number: int) -> None:
        self._world = world
        self._number = number
        self._partition = world.epoch.partition_id(number)
        self._reports: list[Report] = world.records("polls", number)
        self._losses = [(r.resume_offset, r.seq) for r in self._reports if r.outcome == "lost"]
        self._lost_below = max((first for first, _ in self._losses), default=0)
        messages = world.broker.partitions["snapshots", number].messages
        self.model = Model(messages, self._losses, world.inherited, self._is_ours)
        self._deltas: dict[int, DeltaRecord] = {}

    def _is_ours(self, key: tuple[str, str]) -> bool:
        routed_by = encode_key(key[0], [] if key[0] else [key[1]])
        return partition_of(routed_by, self._world.epoch.partitions) == self._number

    def safety(self) -> int:
        """Nothing wrong was ever written. Gives the number of deltas."""
        self._check_deltas()
        self._check_reports()
        lost = self._world.scheduler.faults["snapshots lost"]
        require(lost or not self._losses, "snapshots were reported lost, and none were")
        return len(self._deltas)

    def progress(self) -> None:
        """Nothing is missing anywhere. Call it after `safety`."""
        world, model = self._world, self.model
        missing = [change for seq, change in enumerate(model.changes, 1) if seq not in self._deltas]
        require(not missing, "a change was lost", *missing[:1])
        deltas = [self._deltas[seq] for seq in sorted(self._deltas)]
        once = same_but_for_erasures(self._world, world.received[self._number], deltas)
        require(once, "the subscriber did not get each delta once")
        self._check_ledger(deltas)
        self._check_state()
        self._check_quarantine()
        reported = {report.poll_id for report in self._reports}
        for poll_id, poll in model.polls.items():
            owed = poll.outcome and poll.offset >= self._lost_below
            require(not owed or poll_id in reported, "a poll has no report", poll)

    def has_gap(self) -> bool:
        """Whether a delta is known to have been made, and is nowhere."""
        highest = max([0, *self._deltas, *(report.seq for report in self._reports)])
        return highest > len(self._deltas)

    def live_rows(self) -> dict[tuple[str, str], str | None]:
        return {key: change.after for key, change in self.model.last.items()}

    def unsure_keys(self) -> set[tuple[str, str]]:
        return self.model.unsure

    def _check_deltas(self) -> None:
        changes = self.model.changes
        for delta in self._world.records("deltas", self._number):
            first = self._deltas.setdefault(delta.seq, delta)
            require(delta == first, "a delta's copy differs from the first", first, delta)
        for seq, delta in self._deltas.items():
            require(seq <= len(changes), "a false delta", delta)
            ours = Change(
                delta.scope, delta.key["id"], *(getattr(delta, name) for name in Change._fields[2:])
            )
            right = changes[seq - 1]
            require(ours == right, f"delta {seq} is wrong", ours, right)
            if delta.op == "deleted" and not self._world.pollers[delta.poll_id].begin.cursor:
                self._check_evidence(ours)

    def _check_evidence(self, delete: Change) -> None:
        """A delete needs a whole answer that lacks the row and, unless overruled, is plausible."""
        table, started = self._world.table, self._world.pollers[delete.poll_id]
        answer = table.answers.get(started.poller)
        require(answer is not None and delete.id not in answer, "a delete without evidence", delete)
        if started.options.allow_deletes:
            return
        require(answer, "an empty answer was believed", delete)
        require(started.poller not in table.lied_to, "a lie was believed", delete)
        # The guard lets half of the keys go, or `min_count`, and the differ that many more.
        few, kept = self._world.feed.deletes.min_count, len(answer or ()) + len(started.begin.held)
        deleted = self.model.polls[delete.poll_id].counts["deleted"]
        require(deleted <= max(kept, few) + few, "too many deletes were believed", delete, answer)

    def _check_reports(self) -> None:
        firsts: dict[str, Report] = {}
        for report in self._reports:
            if report.outcome == "lost":
                continue
            poll, first = self.model.polls[report.poll_id], firsts.setdefault(report.id, report)
            counts = Counter(msgspec.structs.asdict(report.counts))
            # A cursor feed's row that gives a delete is counted there, outside the sum.
            marked = self._world.cursor and not poll.begin.get("erase")
            rows = report.counts.rows + (report.counts.deleted if marked else 0)
            require(rows == poll.rows, "a report does not add up", report, poll)
            require(min(counts.values()) >= 0, "a report has a negative count", report)
            right = report.outcome == poll.outcome and _exact(counts, poll) == _exact(
                poll.counts, poll
            )
            require(right, "a report is wrong", report, poll)
            copy = msgspec.structs.replace(report, counts=first.counts)
            if first.resume_offset < min(self._lost_below, copy.resume_offset):  # at a lost poll
                copy = msgspec.structs.replace(copy, resume_offset=first.resume_offset)
            require(copy == first, "a report's copy differs from the first", first, report)
        stored = polls.where(
            self._world.database, "epoch = ? AND partition = ?", *self._partition.columns[1:]
        )
        for report in stored:
            require(report == firsts.get(report.id, report), "a report was replaced", report)
        self._stored_reports = {report.id for report in stored}

    def _check_ledger(self, deltas: list[DeltaRecord]) -> None:
        rows = [
            row
            for page in entries.rows_after(self._world.database, self._partition)
            for row in page
        ]
        chain = list(map(entries.from_row, rows))
        once = same_but_for_erasures(self._world, [entry.delta for entry in chain], deltas)
        require(once, "the ledger is not the deltas, each once")
        head = Head()
        for entry in chain:
            require(not flaw(head, entry), "the chain is broken", entry)
            head = Head(entry.delta.seq, entry.hash)
        ids = {report.id for report in self._reports}
        require(ids == self._stored_reports, "a report is not in the ledger")

    def _check_state(self) -> None:
        last = {
            (scope, encode_key(scope, [name])): Entry(
                it.version,
                bytes.fromhex(it.fingerprint) if it.fingerprint else None,
                it.after.encode() if it.after else None,
                it.order,
            )
            for (scope, name), it in self.model.last.items()
        }
        state = self._world.state(self._number)
        checkpoint = state.load()
        end = len(self._world.broker.partitions["snapshots", self._number].messages)
        require(checkpoint.offset == end, "the differ stopped short", checkpoint, end)
        for scope in self._world.scopes:
            ours = {key: entry for (its, key), entry in last.items() if its == scope}
            live = {key for keys in live_keys(state.segments(scope)) for key in keys}
            stored = state.entries(scope, list(ours))
            same = all(map(self._is_entry, ours, stored, ours.values()))
            same = same and live == {key for key, entry in ours.items() if entry.row}
            require(same, "the state is not what the deltas add up to", stored, ours, live)

    def _is_entry(self, key: bytes, stored: Entry | None, right: Entry) -> bool:
        """Once no poll needs its row, a key that is kept out may be rebuilt from a blank entry."""
        scope, (name,) = decode_key(key)
        blank = msgspec.structs.replace(right, row=right.row and key_row({"id": name}).encode())
        return stored == right or ((scope, name) in self._world.erasing and stored == blank)

    def _check_quarantine(self) -> None:
        records = self._world.records("quarantine", self._number)
        wrong = {(item.source_offset, item.row_index) for item in records} ^ self.model.quarantined
        if self._losses:
            # A poll whose begin marker was lost has its later rows ignored, or set aside as late.
            return
        require(not wrong, "these rows are wrongly in quarantine, or not in it", sorted(wrong))


def same_but_for_erasures(world: World, found: list[Any], deltas: list[Any]) -> bool:
    """Whether these are the deltas. Only one whose key was to be erased may lack its rows."""
    return len(found) == len(deltas) and all(
        ours == delta
        or ((delta.scope, delta.key["id"]) in world.erasing and ours == ErasedDelta.of(delta))
        for ours, delta in zip(found, deltas, strict=True)
    )


def _exact(counts: Counter[str], poll: Poll) -> Counter[str]:
    """A cursor poll that is read again cannot always tell why a row gave no delta."""
    if not poll.begin["cursor"]:
        return counts
    return Counter({name: count for name, count in counts.items() if name not in _NO_DELTA})


def check_against_source(world: World, checks: list[Checks]) -> None:
    """After a sound poll, the deltas add up to what the source holds."""
    ours = {key: row for each in checks for key, row in each.live_rows().items()}
    unsure = world.table.drifted | {key for each in checks for key in each.unsure_keys()}
    policy = Poll({}, 0, 0, msgspec.to_builtins(world.feed.policy))
    for scope in world.scopes:
        for name in world.table.ids:
            row = world.table.rows[scope].get(name)
            theirs = json.dumps(row) if row and not row.get("gone") else None
            same = policy.view(ours.get((scope, name))) == policy.view(theirs)
            require(
                same or (scope, name) in unsure,
                "the deltas do not add up to the source",
                ours.get((scope, name)),
                theirs,
            )
