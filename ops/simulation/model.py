"""What one partition's snapshots should give, worked out in the plainest way.

It takes a row at a time, has no digests or recovery, and uses none of the differ's code.
"""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b, sha256
from typing import Any, NamedTuple
from zlib import crc32

from streams.clients.kafka.avro import NotOurs
from streams.clients.kafka.snapshot_wire import BEGIN, BLOCK, END

_CURSOR_GRACE_MS = 600_000
_SCHEMAS: dict[bytes, Any] = {BLOCK.header: BLOCK}
_SCHEMAS |= dict.fromkeys(BEGIN.headers, BEGIN) | dict.fromkeys(END.headers, END)
Key = tuple[str, str]
At = tuple[int, int]
"""A message's offset, and the index of a row in it."""


class Change(NamedTuple):
    scope: str
    id: str
    op: str
    version: int
    before: str | None
    after: str | None
    changed_fields: list[str]
    fingerprint: str | None
    previous_fingerprint: str | None
    order: str | None
    poll_id: str
    source_offset: int


@dataclass
class Poll:
    begin: dict[str, Any]
    offset: int
    deadline: int
    policy: dict[str, list[str]]
    counts: Counter[str] = field(default_factory=Counter)
    first_rows: dict[Key, tuple[bool, bytes]] = field(default_factory=dict)
    """Whether each key's first row was admitted, and its content."""
    erased: set[Key] = field(default_factory=set)
    rows: int = 0
    damaged: bool = False
    outcome: str | None = None

    def view(self, row: str | bytes | None) -> dict[str, Any] | None:
        if row is None:
            return None
        only, ignored = self.policy.get("only"), self.policy.get("ignore", ())
        fields = json.loads(row if isinstance(row, str) else row.decode()).items()
        return {k: v for k, v in fields if (k in only if only else k not in ignored)}

    def fingerprint(self, row: str) -> str:
        text = json.dumps(self.view(row), sort_keys=True, separators=(",", ":"))
        return sha256(text.replace(".0", "").encode()).hexdigest()


class Model:
    """`losses` are pairs: polls begun below this offset gave no delta beyond that `seq`.

    After a move, it goes on from the `earlier` models, with those of their keys that are `ours`.
    """

    def __init__(
        self,
        messages: list[Any],
        losses: list[tuple[int, int]],
        earlier: Sequence["Model"],
        ours: Callable[[Key], bool],
    ) -> None:
        self.changes: list[Change] = []
        self.polls: dict[str, Poll] = {}
        self.quarantined: set[At] = set()
        self.last: dict[Key, Change] = {}
        self.unsure: set[Key] = set()
        """A cursor feed's keys that went back behind a row that gave no delta."""
        self._newest: dict[Key, int] = {}
        self._losses = losses
        for model in earlier:
            self.last |= {key: change for key, change in model.last.items() if ours(key)}
            self.unsure |= model.unsure
            self._newest |= model._newest
        for message in messages:
            self._take(message.value() or b"", message.offset(), message.timestamp()[1])

    def _take(self, value: bytes, offset: int, time: int) -> None:
        schema = _SCHEMAS.get(value[:10])
        try:
            if schema is None or (schema is BLOCK and crc32(value[:-4]).to_bytes(4) != value[-4:]):
                raise NotOurs
            fields = schema.decode(value)
        except NotOurs:
            self.quarantined.add((offset, 0))
            return
        if schema is BEGIN:
            self._begin(fields, offset, time)
        elif schema is END:
            self._end(fields, offset, time)
        else:
            stamps = {stamp["index"]: stamp for stamp in fields["stamps"]}
            for index, content in enumerate(fields["rows"].split(b"\n")):
                row = stamps.get(index, {"kind": "sound", "order": None})
                self._row(fields["poll_id"], row | {"content": content}, (offset, index))

    def _begin(self, begin: dict[str, Any], offset: int, time: int) -> None:
        for poll in self.polls.values():
            if poll.outcome is None:
                poll.erased.update(tuple(json.loads(key)) for key in begin.get("erase", ()))
                if poll.begin["scope"] == begin["scope"] and not poll.begin["cursor"]:
                    poll.outcome = "superseded"
                elif time > poll.deadline:
                    poll.outcome = "expired"
        deadline = time + begin["time_allowed_ms"] + (_CURSOR_GRACE_MS if begin["cursor"] else 0)
        self.polls[begin["poll_id"]] = Poll(begin, offset, deadline, json.loads(begin["policy"]))

    def _end(self, end: dict[str, Any], offset: int, time: int) -> None:
        poll = self.polls.get(end["poll_id"])
        if poll is None or poll.outcome:
            return
        if end["outcome"] == "failed":
            poll.outcome = "failed"
        elif time > poll.deadline:
            poll.outcome = "expired"
        elif poll.rows != end["rows"] or poll.damaged:
            poll.outcome = "incomplete"
        else:
            poll.outcome = end["outcome"]
        for key in poll.begin.get("erase", ()) if poll.outcome == "finished" else ():
            self._erase(poll, tuple(json.loads(key)), offset)
        if poll.outcome != "finished" or poll.begin["cursor"]:
            return
        held = [tuple(json.loads(key)) for key in poll.begin["held"]]
        unseen = [
            key
            for key, last in sorted(self.last.items())
            if key[0] == poll.begin["scope"] and last.after and key not in poll.first_rows
        ]
        doomed = [key for key in unseen if key not in held]
        poll.counts["deletes_held"] += len(unseen) - len(doomed)
        if end["deletes_allowed"] and _is_foreseen(doomed, end.get("forecast"), poll):
            for key in doomed:
                self._change(poll, key, None, None, offset)
        else:
            poll.counts["missing"] += len(doomed)

    def _erase(self, poll: Poll, key: Key, offset: int) -> None:
        if key in self.last and self.last[key].after:
            self._change(poll, key, None, None, offset, erased=True)

    def _row(self, poll_id: str, row: dict[str, Any], at: At) -> None:
        poll = self.polls.get(poll_id)
        if poll is None or poll.outcome:
            if row["order"] is not None and row["kind"] != "held":
                self.quarantined.add(at)
            return
        poll.rows += 1
        admitted = row["kind"] in ("sound", "deleted")
        key = _key_in(row["content"], poll) if admitted else _key(row["key"], poll)
        if key is None:
            poll.damaged |= admitted or bool(row["key"])
            self._set_aside(poll, "quarantined", at)
        elif key in poll.first_rows:
            self._repeat(poll, poll.first_rows[key], (admitted, row["content"]), at)
        else:
            if not poll.begin["cursor"]:
                poll.first_rows[key] = admitted, row["content"]
            if row["kind"] == "held" or key in poll.erased:
                poll.counts["held"] += 1
            elif row["kind"] == "invalid":
                self._set_aside(poll, "quarantined", at)
            else:
                self._admit(poll, key, row, at)

    def _repeat(
        self, poll: Poll, first: tuple[bool, bytes], again: tuple[bool, bytes], at: At
    ) -> None:
        poll.counts["duplicates"] += 1
        if first[0]:
            same = again[0] and poll.view(first[1]) == poll.view(again[1])
        else:
            same = first[1] == again[1]
        if not same:
            self._set_aside(poll, "conflicts", at)

    def _admit(self, poll: Poll, key: Key, row: dict[str, Any], at: At) -> None:
        last = self.last.get(key)
        after = None if row["kind"] == "deleted" else row["content"].decode()
        same = poll.view(last.after if last else None) == poll.view(after)
        if poll.begin["cursor"]:
            order, last_order = int(row["order"]), int(last.order or 0) if last else 0
            if order == last_order and not same:
                self._set_aside(poll, "quarantined", at)
                return
            if order <= last_order:
                poll.counts["duplicates"] += 1
                return
            if not same and order <= self._newest.get(key, 0):
                self.unsure.add(key)
            self._newest[key] = max(order, self._newest.get(key, 0))
        if same:
            poll.counts["unchanged"] += 1
        else:
            self._change(poll, key, after, row["order"], at[0])

    def _set_aside(self, poll: Poll, count: str, at: At) -> None:
        poll.counts[count] += 1
        self.quarantined.add(at)

    def _change(
        self,
        poll: Poll,
        key: Key,
        after: str | None,
        order: Any,
        offset: int,
        *,
        erased: bool = False,
    ) -> None:
        if any(poll.offset < first and len(self.changes) >= seq for first, seq in self._losses):
            return
        last = self.last.get(key)
        before, version = (last.after, last.version + 1) if last else (None, 1)
        before = f'{{"id":"{key[1]}"}}' if erased else before
        op = "new" if before is None else "deleted" if after is None else "changed"
        old, new = poll.view(before), poll.view(after)
        fields = sorted(name for name in new if old[name] != new[name]) if old and new else []
        prints = after and poll.fingerprint(after), last.fingerprint if last else None
        poll.counts[op] += 1
        self.last[key] = Change(
            *key, op, version, before, after, fields, *prints, order, poll.begin["poll_id"], offset
        )
        self.changes.append(self.last[key])


def _is_foreseen(doomed: list[Key], forecast: dict[str, Any] | None, poll: Poll) -> bool:
    """Whether the guard expected nearly all these deletes. Its sample holds every key here."""
    if forecast is None:
        return True
    keys = [json.dumps(key, separators=(",", ":")).encode() for key in doomed]
    hashes = [crc32(key).to_bytes(4) + blake2b(key, digest_size=4).digest() for key in keys]
    surprises = sum(value not in forecast["missing"] for value in hashes)
    return bool(surprises * poll.begin["partitions"] <= forecast["slack"])


def _key(raw: bytes | None, poll: Poll) -> Key | None:
    parts = json.loads(raw) if raw and _is_json(raw) else []
    return (parts[0], parts[1]) if len(parts) == 2 and parts[0] == poll.begin["scope"] else None


def _key_in(content: bytes, poll: Poll) -> Key | None:
    row = json.loads(content) if _is_json(content) else {}
    return (poll.begin["scope"], row["id"]) if "id" in row else None


def _is_json(text: bytes) -> bool:
    try:
        json.loads(text.decode())
    except ValueError:
        return False
    return True
