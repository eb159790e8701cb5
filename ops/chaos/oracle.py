"""Judges a run by what the source served. It shares no code with the product."""

import json
from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Row = dict[str, Any]
FLAWS = (
    "changes lost",
    "false deltas",
    "extra ledger entries",
    "missing ledger entries",
    "copies that differ",
    "deltas that the subscriber missed or had out of order",
    "wrong or missing poll reports",
    "copies under exactly-once",
    "deltas that the webhook missed or had out of order",
    "wrong rows in the SQL sink's tables",
    "looks at those tables that showed too little",
    "deltas that the files or the Kafka sink lack or have twice",
    "wrong rows on the topic of rows",
    "findings that were told twice, or ended untold",
)
LOST, FALSE, EXTRA, MISSING, DIFFERS, MISREAD, MISREPORTED, COPIED = FLAWS[:8]
UNHOOKED, UNMIRRORED, SHOWN_LESS, NOT_ONCE, UNCOMPACTED, MISTOLD = FLAWS[8:]


@dataclass
class Read:
    began_at: float
    rows: dict[str, Row]
    complete: bool = False


class Poll(NamedTuple):
    """One that its poller finished. Any other may have delivered any part of its read."""

    id: str
    polled_at: float
    deletes_allowed: bool


class Delta(NamedTuple):
    partition: int
    seq: int
    id: str
    key: str
    op: str
    version: int
    before: str | None
    after: str | None
    poll_id: str
    polled_at: float
    raw: bytes = b""


@dataclass(kw_only=True)
class Evidence:
    reads: list[Read]
    polls: list[Poll]
    reported: dict[str, Counter[str]]
    """By poll id, the counts in the ledger's reports."""
    published: list[Delta]
    """The deltas topic, copies included. Embedded, the ledger."""
    ledger: list[Delta]
    subscribers: list[list[tuple[int, int, str]]]
    """For each life of the subscriber, the partition, `seq` and id of what it was given."""
    webhook: list[str]
    """The ids that the receiver accepted, in order, copies included."""
    table: dict[str, int]
    """The SQL sink's value for each key."""
    history: list[tuple[str, int, int, bool]]
    """Its versions: key, version, value, and whether that is still open."""
    bad_looks: list[str]
    """What a steady reader of those tables saw, if they shrank or disagreed."""
    announced: list[tuple[str, str, str]]
    """The id, type and finding of each event that the receiver accepted, copies included."""
    filed: list[str]
    """The ids in the files sink's files."""
    relayed: list[str] | None = None
    compacted: dict[str, int] | None = None
    """In Kafka mode: the ids on the Kafka sink's topic, and each key's value on that of rows."""
    exactly_once: bool = False


@dataclass
class Verdict:
    figures: dict[str, int] = field(default_factory=dict)
    flaws: dict[str, list[str]] = field(default_factory=lambda: {name: [] for name in FLAWS})

    @property
    def ok(self) -> bool:
        return not any(self.flaws.values())


def judge(evidence: Evidence) -> Verdict:
    verdict = Verdict()
    flaws = verdict.flaws
    firsts: dict[tuple[int, int], Delta] = {}
    for delta in evidence.published:
        if evidence.exactly_once and delta[:2] in firsts:
            flaws[COPIED].append(str(delta))
        if firsts.setdefault(delta[:2], delta) != delta:
            flaws[DIFFERS].append(str(delta))
    deltas = sorted(firsts.values())
    _judge_history(evidence, deltas, flaws)
    wanted, written = Counter(d._replace(raw=b"") for d in deltas), Counter(evidence.ledger)
    flaws[EXTRA] += map(str, (written - wanted).elements())
    flaws[MISSING] += map(str, wanted - written)
    _judge_subscriber(evidence, deltas, flaws[MISREAD])
    _judge_sinks(evidence, deltas, flaws)
    verdict.figures = {
        "reads of the source": len(evidence.reads),
        "polls finished": len(evidence.polls),
        "of them with deletes withheld": sum(not poll.deletes_allowed for poll in evidence.polls),
        "deltas": len(deltas),
        "copies on the topic": len(evidence.published) - len(deltas),
        "copies at the webhook": len(evidence.webhook) - len(set(evidence.webhook)),
        "events about findings": len(set(evidence.announced)),
        "ledger entries": len(evidence.ledger),
    }
    return verdict


def _judge_history(evidence: Evidence, deltas: list[Delta], flaws: dict[str, list[str]]) -> None:
    """Apply the deltas read by read. After a finished poll, they must add up to its read."""
    times = [read.began_at for read in evidence.reads]
    finished = {bisect_left(times, poll.polled_at): poll for poll in evidence.polls}
    by_read: defaultdict[int, list[Delta]] = defaultdict(list)
    for delta in deltas:
        by_read[bisect_left(times, delta.polled_at)].append(delta)
    flaws[FALSE] += (f"no read gave {delta}" for delta in by_read[len(times)])
    if not any(finished[number].deletes_allowed for number in sorted(finished)[-2:]):
        flaws[LOST].append("the run did not end with a finished poll that could delete")
    last: dict[str, Delta] = {}
    for number, read in enumerate(evidence.reads):
        for delta in by_read[number]:
            if not _follows(last.get(delta.key), delta, read):
                flaws[FALSE].append(f"read {number}: {delta} after {last.get(delta.key)}")
            last[delta.key] = delta
        if poll := finished.get(number):
            keys = read.rows.keys() | (last.keys() if poll.deletes_allowed else set())
            flaws[LOST] += (
                f"read {number} had {read.rows.get(key)}, yet the last delta is {last.get(key)}"
                for key in keys
                if _value(read.rows.get(key)) != _value(_after(last.get(key)))
            )
            counts = Counter(delta.op for delta in by_read[number])
            counts["unchanged"] = len(read.rows) - counts["new"] - counts["changed"]
            reported = evidence.reported.get(poll.id)
            is_thinned = reported is None and not by_read[number]  # an idle poll's may be removed
            if counts != reported and not is_thinned:
                flaws[MISREPORTED].append(f"read {number}: {reported} for {counts}")


def _follows(previous: Delta | None, delta: Delta, read: Read) -> bool:
    before, served = _after(previous), read.rows.get(delta.key)
    return (
        _after(delta) == served
        and _value(served) != _value(before)
        and delta.op == ("deleted" if served is None else "changed" if before else "new")
        and (served is not None or read.complete)
        and delta.before == (previous and previous.after)
        and delta.version == (previous.version if previous else 0) + 1
        and (not previous or (previous.partition == delta.partition and previous.seq < delta.seq))
    )


def _after(delta: Delta | None) -> Row | None:
    return json.loads(delta.after) if delta and delta.after else None


def _value(row: Row | None) -> object:
    return row and row["value"]


def _judge_subscriber(evidence: Evidence, deltas: list[Delta], flaws: list[str]) -> None:
    """A new life may repeat what the last one had not committed. Within one, `seq` counts up."""
    for life in evidence.subscribers:
        last: dict[int, int] = {}
        for partition, seq, _ in life:
            if seq != last.get(partition, seq - 1) + 1:
                flaws.append(f"seq {seq} followed {last[partition]} on partition {partition}")
            last[partition] = seq
    given = {item for life in evidence.subscribers for item in life}
    flaws += map(str, given ^ {delta[:3] for delta in deltas})


def _judge_sinks(evidence: Evidence, deltas: list[Delta], flaws: dict[str, list[str]]) -> None:
    """The deltas were judged against the source, so a table that equals them equals the source."""
    by_id = {delta.id: delta for delta in deltas}
    flaws[UNHOOKED] += by_id.keys() ^ set(evidence.webhook)
    versions: Counter[str] = Counter()
    for delta in filter(None, map(by_id.get, dict.fromkeys(evidence.webhook))):
        versions[delta.key] += 1
        if delta.version != versions[delta.key]:
            flaws[UNHOOKED].append(f"{delta} came as number {versions[delta.key]} of its key")
    last = {delta.key: delta for delta in deltas}
    rows = {key: _value(_after(delta)) for key, delta in last.items() if delta.after}
    flaws[UNMIRRORED] += map(str, rows.items() ^ evidence.table.items())
    wanted = Counter(
        (d.key, d.version, _value(_after(d)), d is last[d.key]) for d in deltas if d.after
    )
    found = Counter(evidence.history)
    flaws[UNMIRRORED] += map(str, (wanted - found) + (found - wanted))
    flaws[SHOWN_LESS] += evidence.bad_looks
    for ids in (evidence.filed, evidence.relayed):
        counts = Counter(by_id.keys() if ids is None else ids)
        flaws[NOT_ONCE] += (one for one in by_id.keys() | counts if counts[one] != (one in by_id))
    if evidence.compacted is not None:
        flaws[UNCOMPACTED] += map(str, rows.items() ^ evidence.compacted.items())
    told: defaultdict[str, list[str]] = defaultdict(list)
    for _, kind, finding in dict.fromkeys(evidence.announced):
        told[finding] += [kind] if kind.startswith("finding.") else []
    course = ["finding.opened", "finding.closed"]
    flaws[MISTOLD] += (
        f"{one}: {kinds}" for one, kinds in told.items() if kinds != course[: len(kinds)]
    )
