"""Removes a key's content from every table, and does so again after the ledger was restored.

A restored ledger learns of later erasures from the polls topic or, embedded, from a file of hashes.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from streams.core.errors import Unavailable
from streams.core.protocol.chain import LedgerEntry
from streams.core.protocol.erasure import EXCLUDED, RECALLED, Cover, Exclusion, key_hash
from streams.core.protocol.records import ERASURE_POLL, Report
from streams.core.rows.keys import decode_key
from streams.store.db.database import AT_PARTITION, Database
from streams.store.ledger import decisions, entries, epochs, erasures, lineage, timeline
from streams.store.ledger.epochs import Epoch
from streams.store.ledger.gates import chain_covers, erasures_of
from streams.store.tables import quarantine, reviews, scopes

FOLDER = "erased"
"""In the embedded home: a file for each feed, with a line for each erasure."""
RESTORED = "the ledger was restored to a time before it"


def covers(database: Database, feed: str, exclusion: Exclusion) -> list[Cover]:
    """The entries that hold the key's rows, in every epoch."""
    every = (
        _cover(database, epoch, exclusion.scope, key)
        for epoch in epochs.listed(database, feed)
        for key in keys_in(database, epoch, exclusion)
    )
    return [cover for cover in every if cover.seq]


def _cover(database: Database, epoch: Epoch, scope: str, key: dict[str, str]) -> Cover:
    partition, seqs = timeline.seqs_of_key(database, epoch, scope, key)
    last, last_row = 0, None
    for entry in timeline.at_seqs(database, epoch.partition_id(partition), seqs):
        # An erasure's delete holds only the key. If the row did too, the two share one copy.
        if not entry.delta.poll_id.startswith(ERASURE_POLL) or entry.before_sha256 == last_row:
            last, last_row = entry.delta.seq, entry.after_sha256
    return Cover(epoch.number, partition, scope, key, last)


def covered_entries(database: Database, feed: str, cover: Cover) -> Iterator[LedgerEntry]:
    epoch = epochs.required(database, feed, cover.epoch)
    _, seqs = timeline.seqs_of_key(database, epoch, cover.scope, cover.key)
    covered = (seq for seq in seqs if seq <= cover.seq)
    return timeline.at_seqs(database, epoch.partition_id(cover.partition), covered)


def keys_in(database: Database, epoch: Epoch, exclusion: Exclusion) -> list[dict[str, str]]:
    """The keys that the row had in an epoch. Under other key fields, only its content can tell."""
    if sorted(epoch.key_fields) == sorted(exclusion.key):
        return [{name: exclusion.key[name] for name in epoch.key_fields}]
    by_content = {
        delta.key_bytes: delta.key
        for partition in epoch.partition_ids
        for page in entries.deltas_after(database, partition, 0)
        for delta in page
        if delta.scope == exclusion.scope and exclusion.is_key_of((delta.after or "").encode())
    }
    # A run that was stopped has blanked the rows that would tell.
    covered = erasures.covers_of(database, epoch.feed, exclusion)
    earlier = [cover.key for cover in covered if cover.epoch == epoch.number]
    return [*by_content.values(), *(key for key in earlier if key not in by_content.values())]


def clear_set_aside(database: Database, feed: str, exclusion: Exclusion) -> int:
    """Remove the key's quarantined, parked and held-back rows. Returns the first count."""
    count = 0
    for epoch in epochs.listed(database, feed):
        with database.transaction(f"quarantine {feed}"):
            subjects = quarantine.subjects(database, epoch)
            ours = [subject.id for subject in subjects if exclusion.may_own(subject.latest)]
            quarantine.remove(database, epoch, ours)
        count += len(ours)
        if database.may_erase():
            scopes.remove_parked(database, epoch, exclusion.scope, exclusion.is_key_of)
            reviews.forget(database, epoch, exclusion.scope, exclusion.key)
    return count


def redo(database: Database, feed: str, exclusion: Exclusion, more: Iterable[Cover] = ()) -> None:
    """Erase a key in a ledger that lacks its erasure, as far as our role may.

    The gates hide what is left, and the finding stands until `ledger erase` has run again.
    """
    with decisions.locked(database, feed):
        erasures.begin(database, feed, exclusion, RESTORED)
        covered = [*covers(database, feed, exclusion), *more]
        chain_covers(database, feed, exclusion, covered)
        if database.may_erase():
            erasures.blank(database, feed, exclusion, covered)
    clear_set_aside(database, feed, exclusion)


def recall_reported(database: Database, reports: Iterable[Report]) -> None:
    """Redo each erasure that these reports tell of, and that the ledger has lost.

    Only the key's own partition counts: until it reports, its differ may need the key's last row.
    """
    for report in reports:
        for key in map(str.encode, report.erased):
            known = erasures_of(database, report.feed)
            lifted = known.lifted.get(key)
            if key in known.excluded or (lifted and lifted.at > report.polled_at):
                continue
            epoch = epochs.required(database, report.feed, report.epoch)
            exclusion = _exclusion(epoch, key)
            if report.partitions > 1 and lineage.partition_in(epoch, exclusion) != report.partition:
                continue
            # The deltas that the ledger has yet to get again are on the topic, for any reader.
            ahead = Cover(report.epoch, report.partition, report.scope, exclusion.key, report.seq)
            redo(database, report.feed, exclusion, [ahead] if report.seq else [])


def recall_key(database: Database, epoch: Epoch, key: bytes) -> None:
    """Keep a key out by name, if a restored ledger has had only its hash."""
    if key_hash(key) in erasures_of(database, epoch.feed).hashes:
        erasures.exclude(database, epoch.feed, _exclusion(epoch, key))


def _exclusion(epoch: Epoch, key: bytes) -> Exclusion:
    scope, parts = decode_key(key)
    return Exclusion(scope, dict(zip(epoch.key_fields, parts, strict=False)), reason=RESTORED)


def recall_every_filed(database: Database, home: Path) -> None:
    """Do `recall_filed` for each feed that has an erasure, in its file or in the ledger."""
    chained = database.values("SELECT DISTINCT feed FROM decisions WHERE kind = ?", EXCLUDED)
    filed = {path.name for path in (home / FOLDER).glob("[!.]*")}
    for feed in sorted(filed.union(chained)):
        recall_filed(database, home, feed)


def recall_filed(database: Database, home: Path, feed: str) -> None:
    """Bring the ledger and the feed's file of erasures level, whichever is behind.

    A line has the hash of a key, and that of the decision which kept the key out.
    """
    path = home / FOLDER / feed
    try:
        text = path.read_text() if path.exists() else ""
        pairs = (line.split() for line in text.splitlines())
        filed = {pair[1]: pair[0] for pair in pairs if list(map(len, pair)) == [64, 64]}
        chained = list(decisions.listed(database, feed, EXCLUDED, RECALLED))
        if unfiled := [d for d in chained if d.kind == EXCLUDED and d.hash not in filed]:
            lines = [f"{key_hash(Exclusion.of(d).key_bytes)} {d.hash}\n" for d in unfiled]
            _append(path, "\n" * (text[-1:] not in "\n") + "".join(lines))
    except (OSError, UnicodeError) as error:
        raise Unavailable(f"{path}, the list of erased keys: {error}") from None
    known = {decision.hash for decision in chained} | {decision.subject for decision in chained}
    if lost := {decision: key for decision, key in filed.items() if decision not in known}:
        with decisions.locked(database, feed):
            _recall_hashes(database, feed, lost)
        with suppress(Unavailable):  # the finding asks for `ledger erase`, which does it too
            database.compact()


def _append(path: Path, text: str) -> None:
    path.parent.mkdir(mode=0o700, exist_ok=True)
    with path.open("a") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())


def _recall_hashes(database: Database, feed: str, lost: dict[str, str]) -> None:
    for decision, key in lost.items():
        decisions.record_once(database, feed, RECALLED, decision, {"key_sha256": key})
    wanted = set(lost.values())
    excluded = erasures.excluded(database, feed)
    met = {key: known for key, known in excluded.items() if key_hash(key) in wanted}
    for epoch in epochs.listed(database, feed):
        for scope, named in known_keys(database, epoch):
            exclusion = Exclusion(scope, named, reason=RESTORED)
            if key_hash(exclusion.key_bytes) in wanted:
                met[exclusion.key_bytes] = exclusion
    for exclusion in met.values():
        redo(database, feed, exclusion)


def known_keys(database: Database, epoch: Epoch) -> Iterator[tuple[str, dict[str, str]]]:
    """The scope and key of each row that has an entry or is in quarantine. Some come twice."""
    sql = f"""SELECT seq, scope, key FROM entries
        WHERE {AT_PARTITION} AND seq > ? AND op <> 'changed' ORDER BY seq LIMIT 10000"""
    for partition in epoch.partition_ids:
        for rows in database.pages(sql, *partition.columns, after=0):
            yield from ((scope, msgspec.json.decode(key)) for _, scope, key in rows)
    for subject in quarantine.subjects(database, epoch):
        if subject.latest.key:
            yield subject.latest.scope, subject.latest.key
