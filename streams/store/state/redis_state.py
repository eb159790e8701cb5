"""A differ's state in Redis: a checkpoint for each partition, and two hashes for each scope.

`digests` holds the numbered segments of packed digests, which are all that an unchanged row needs.
`entries` holds each key's last row, or its tombstone. `sizes` says how large each must be, so that
one which was deleted is noticed. A partition's names share a hash tag.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import msgspec

from streams.core.errors import Fenced
from streams.core.protocol import digests
from streams.core.protocol.checkpoint import (
    Checkpoint,
    Entry,
    StateDamaged,
    Step,
    packed_entries,
    unpack_entry,
)
from streams.core.protocol.records import PartitionId, Report
from streams.core.protocol.summary import is_whole
from streams.core.rows.policy import policy_id
from streams.store.ledger.epochs import Epoch
from streams.store.state.redis_primaries import Primaries, translated

_PREFIX = "streams:2:"
_RELEASED_PREFIX = "streams:1:"
_SCAN_KEYS = 10_000
_GATHER_SECONDS = 86_400
_SIZED = "recorded"
"""A field that `sizes` has from the first delta on, so that the loss of that hash shows."""
_SEQ_BYTES = 8
"""Each segment is stored behind the `seq` that it brings the scope up to."""
_pack = msgspec.msgpack.Encoder().encode
_decode_checkpoint = msgspec.json.Decoder(Checkpoint).decode


class _Mark(NamedTuple):
    """What of a checkpoint fences its state."""

    offset: int
    seq: int
    inherited: int


class _Sizes(msgspec.Struct, array_like=True):
    """One scope's. The first two are the lengths of its hashes."""

    entries: int = 0
    segments: int = 0
    live: int = 0
    waste: int = 0


def _unpack_sizes(packed: bytes | None) -> _Sizes:
    return msgspec.msgpack.decode(packed, type=_Sizes) if packed else _Sizes()


class RedisServer:
    def __init__(self, url: str | None) -> None:
        self.primaries = Primaries(url)

    def check(self) -> None:
        """Refuse a server that may drop part of the state, and notice a failover."""
        self.primaries.check()

    def state(self, partition: PartitionId, deltas_topic_id: str) -> "RedisState":
        """The topic's id keeps apart feeds of one name on different clusters."""
        tag = f"{partition.feed}/{partition.epoch}/{partition.number}/{deltas_topic_id}"
        prefix = f"{_PREFIX}{{{tag}}}"
        return RedisState(self.primaries.client_for(prefix), prefix)

    def states(self, epoch: Epoch) -> list["RedisState"]:
        return [
            self.state(partition, epoch.topic_id("deltas")) for partition in epoch.partition_ids
        ]

    def gather(self, report: Report) -> list[Report] | None:
        """All of a poll's reports, for the differ that brings the last of them."""
        if report.partitions == 1:
            return [report]
        name = f"{_PREFIX}reports:{report.poll_id}"
        client = self.primaries.client_for(name)
        with translated(), client.pipeline() as pipe:
            pipe.hset(name, report.partition, _pack(report)).expire(name, _GATHER_SECONDS)
            packed = pipe.hvals(name).execute()[-1]
            reports = [msgspec.msgpack.decode(item, type=Report) for item in packed]
            return reports if is_whole(reports) and client.delete(name) else None

    def close(self) -> None:
        self.primaries.close()


class RedisState:
    """One partition. Each read and write succeeds only at the checkpoint that we last saw."""

    def __init__(self, client: Any, prefix: str) -> None:
        self._client = client
        self._prefix = prefix
        self._checkpoint = f"{prefix}:checkpoint"
        self._sizes = f"{prefix}:sizes"
        self._seen: _Mark | None = None

    def load(self) -> Checkpoint:
        with translated():
            stored = self._client.get(self._checkpoint)
        self._seen = _mark(stored)
        return _decode_checkpoint(stored) if stored else Checkpoint()

    def entries(self, scope: str, keys: Sequence[bytes]) -> list[Entry | None]:
        stored, entries = self._read(scope, "HMGET", self._name("entries", scope), *keys)
        self._require_ours(stored)
        return [packed and unpack_entry(packed) for packed in entries]

    def segments(self, scope: str) -> Iterator[bytes]:
        for stored, page in self._pages(scope):
            self._require_ours(stored)
            yield from page

    def segments_since(self, scope: str, offset: int) -> Iterator[bytes]:
        """Read the segments of a partition that is not ours, once it is handled up to `offset`."""
        for stored, page in self._pages(scope):
            if (_mark(stored) or (0,))[0] < offset:
                raise Fenced("the differ has not come as far as this poll")
            yield from page

    def write(self, step: Step) -> None:
        growths, report = digests.growth_of(step), step.report
        scopes = [*growths, *([report.scope] if report else [])]
        with self._transaction(step.checkpoint, scopes) as (pipe, sizes):
            for batch in step.inherited or step.batches:
                pairs = chain.from_iterable(packed_entries(batch))
                pipe.execute_command("HSET", self._name("entries", batch.origin.scope), *pairs)
            for scope, growth in growths.items():
                size = sizes[scope]
                size.entries += growth.entries
                size.live += growth.live
                size.waste += growth.waste
                self._append(pipe, scope, size, growth.segments, step.checkpoint.seq)
        if report and digests.is_wasteful(sizes[report.scope].live, sizes[report.scope].waste):
            self._compact(report, step.checkpoint)

    def erase(self) -> None:
        """Drop the state in one step, so that no checkpoint is left without its keys."""
        self._unlink(self._prefix)
        self._seen = None
        self.drop_released()

    def drop_released(self) -> None:
        """Drop what an earlier release kept here. This one has rebuilt it from the deltas."""
        prefix = self._prefix.replace(_PREFIX, _RELEASED_PREFIX, 1)
        with translated():
            if self._client.get(f"{prefix}:checkpoint"):
                self._unlink(prefix)

    def _unlink(self, prefix: str) -> None:
        with translated():
            names = self._client.scan_iter(match=f"{prefix}:*", count=_SCAN_KEYS)
            self._client.unlink(f"{prefix}:checkpoint", *names)

    def _name(self, kind: str, scope: str) -> str:
        return f"{self._prefix}:{kind}:{scope}"

    def _append(
        self, pipe: Any, scope: str, size: _Sizes, segments: Iterable[bytes], seq: int
    ) -> None:
        for segment in segments:
            stored = seq.to_bytes(_SEQ_BYTES) + segment
            pipe.execute_command("HSET", self._name("digests", scope), size.segments, stored)
            size.segments += 1
        pipe.execute_command("HSET", self._sizes, f"of:{scope}", _pack(size), _SIZED, 1)

    def _compact(self, report: Report, checkpoint: Checkpoint) -> None:
        scope = report.scope
        segments = digests.compacted(self.segments(scope), policy_id(report.policy))
        with self._transaction(checkpoint, [scope]) as (pipe, sizes):
            sizes[scope].segments = sizes[scope].waste = 0
            pipe.execute_command("UNLINK", self._name("digests", scope))
            self._append(pipe, scope, sizes[scope], segments, checkpoint.seq)

    @contextmanager
    def _transaction(
        self, checkpoint: Checkpoint, scopes: list[str]
    ) -> Iterator[tuple[Any, dict[str, _Sizes]]]:
        """Give a pipeline and the scopes' sizes. Its commands run if the checkpoint is ours."""
        encoded, fields = msgspec.json.encode(checkpoint), [f"of:{scope}" for scope in scopes]
        with translated(), self._client.pipeline() as pipe:
            pipe.watch(self._checkpoint)
            sized, *sizes = pipe.hmget(self._sizes, [_SIZED, *fields]) if scopes else [b"1"]
            self._require_ours(pipe.get(self._checkpoint))
            self._check_sizes([0, 0], _Sizes(), lost=_has_keys(self._seen) and not sized)
            pipe.multi()
            yield pipe, dict(zip(scopes, map(_unpack_sizes, sizes), strict=True))
            pipe.set(self._checkpoint, encoded).execute()
        self._seen = _mark(encoded)

    def _read(self, scope: str, *command: Any) -> tuple[bytes | None, Any]:
        """Run a command, and read the checkpoint and the scope's sizes at the same moment."""
        with translated(), self._client.pipeline() as pipe:
            pipe.get(self._checkpoint).execute_command("HMGET", self._sizes, _SIZED, f"of:{scope}")
            for kind in ("entries", "digests"):
                pipe.execute_command("HLEN", self._name(kind, scope))
            stored, (sized, expected), *lengths, reply = pipe.execute_command(*command).execute()
        lost = _has_keys(_mark(stored)) and not sized
        self._check_sizes(lengths, _unpack_sizes(expected), lost=lost)
        return stored, reply

    def _check_sizes(self, lengths: list[int], expected: _Sizes, *, lost: bool) -> None:
        """Refuse hashes that have lost or gained fields, or whose recorded sizes are `lost`."""
        if lost or lengths != [expected.entries, expected.segments]:
            raise StateDamaged(f"keys under {self._prefix} were deleted or edited in Redis")

    def _pages(self, scope: str) -> Iterator[tuple[bytes | None, list[bytes]]]:
        """The segments, a few at a time, each page with the checkpoint that it was read at."""
        name, start, size = self._name("digests", scope), 0, digests.SEGMENTS_AT_ONCE
        overlap: list[bytes] = []
        while True:
            stored, reply = self._read(scope, "HMGET", name, *range(start, start + size + 1))
            page = list(filter(None, reply))
            self._require_overlap(overlap, page)
            yield stored, [segment[_SEQ_BYTES:] for segment in page[len(overlap) :]]
            if len(page) <= size:
                return
            start, overlap = start + size, page[-1:]

    def _require_overlap(self, overlap: list[bytes], page: list[bytes]) -> None:
        """One checkpoint can have other segments, once they were compacted or rebuilt."""
        if page[: len(overlap)] != overlap:
            raise Fenced("another differ has packed the digests anew while they were read")

    def _require_ours(self, stored: bytes | None) -> None:
        if _mark(stored) != self._seen:
            raise Fenced(
                "the checkpoint in Redis is not the one that we last saw: Redis was emptied or "
                "rolled back, or another differ has the partition"
            )


def _mark(stored: bytes | None) -> _Mark | None:
    if stored is None:
        return None
    checkpoint = _decode_checkpoint(stored)
    return _Mark(checkpoint.offset, checkpoint.seq, checkpoint.inherited)


def _has_keys(mark: _Mark | None) -> bool:
    return bool(mark and (mark.seq or mark.inherited))
