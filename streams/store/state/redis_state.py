"""A differ's state in Redis: a checkpoint for each partition, a hash and a list for each scope.

The list `digests` holds the packed digests, which are all that an unchanged row needs. The hash
`entries` holds each key's last row, or its tombstone. `sizes` says how long each must be, so that
one which was deleted is noticed. A partition's names share a hash tag.
"""

from collections.abc import Iterable, Iterator, Sequence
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
from streams.store.state.redis_primaries import Primaries, translated

_PREFIX = "streams:2:"
_RELEASED_PREFIX = "streams:1:"
_SCAN_KEYS = 10_000
_GATHER_SECONDS = 86_400
_SEQ_BYTES = 8
"""Each segment is stored behind the `seq` that it brings the scope up to."""
_pack = msgspec.msgpack.Encoder().encode
_decode_checkpoint = msgspec.json.Decoder(Checkpoint).decode


class _Mark(NamedTuple):
    """What of a checkpoint fences its state."""

    offset: int
    seq: int
    inherited: int


class RedisServer:
    def __init__(self, url: str | None) -> None:
        self.primaries = Primaries(url)

    def check(self) -> None:
        """Refuse a server that may drop part of the state, and notice a failover."""
        self.primaries.check()

    def state(self, place: PartitionId, deltas_topic_id: str) -> "RedisState":
        """The topic's id keeps apart feeds of one name on different clusters."""
        tag = f"{place.feed}/{place.epoch}/{place.partition}/{deltas_topic_id}"
        prefix = f"{_PREFIX}{{{tag}}}"
        return RedisState(self.primaries.client_for(prefix), prefix)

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
        """For a reader that does not own the partition, and needs it handled up to `offset`."""
        for stored, page in self._pages(scope):
            if (_mark(stored) or (0,))[0] < offset:
                raise Fenced("the differ has not come as far as this poll")
            yield from page

    def write(self, step: Step) -> None:
        commands: list[tuple[Any, ...]] = [("HLEN", self._sizes)]
        for batch in step.inherited or step.batches:
            pairs = chain.from_iterable(packed_entries(batch))
            commands.append(("HSET", self._name("entries", batch.origin.scope), *pairs))
        for scope, growth in digests.growth_of(step).items():
            commands += self._pushes(scope, growth.segments, step.checkpoint)
            sizes = vars(growth) | {"segments": len(growth.segments)}
            commands += [("HINCRBY", self._sizes, f"{n}:{scope}", by) for n, by in sizes.items()]
        scope = step.report.scope if step.report else ""
        commands.append(("HMGET", self._sizes, f"live:{scope}", f"waste:{scope}"))
        before = self._seen
        sized, *_, totals = self._commit(commands, step.checkpoint)
        self._check_sizes([], [], lost=_has_keys(before) and not sized)
        if step.report and digests.is_wasteful(*(int(total or 0) for total in totals)):
            self._compact(step.report, step.checkpoint)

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

    def _pushes(
        self, scope: str, segments: Iterable[bytes], checkpoint: Checkpoint
    ) -> list[tuple[Any, ...]]:
        seq = checkpoint.seq.to_bytes(_SEQ_BYTES)
        return [("RPUSH", self._name("digests", scope), seq + segment) for segment in segments]

    def _compact(self, report: Report, checkpoint: Checkpoint) -> None:
        scope = report.scope
        segments = digests.compacted(self.segments(scope), policy_id(report.policy))
        pushes = self._pushes(scope, segments, checkpoint)
        sizes = "HSET", self._sizes, f"segments:{scope}", len(pushes), f"waste:{scope}", 0
        self._commit([("UNLINK", self._name("digests", scope)), *pushes, sizes], checkpoint)

    def _commit(self, commands: list[tuple[Any, ...]], checkpoint: Checkpoint) -> list[Any]:
        """Run the commands and store the checkpoint, if the stored one is still ours."""
        encoded = msgspec.json.encode(checkpoint)
        with translated(), self._client.pipeline() as pipe:
            pipe.watch(self._checkpoint)
            self._require_ours(pipe.get(self._checkpoint))
            pipe.multi()
            for command in commands:
                pipe.execute_command(*command)
            *replies, _ = pipe.set(self._checkpoint, encoded).execute()
        self._seen = _mark(encoded)
        return list(replies)

    def _read(self, scope: str, *command: Any) -> tuple[bytes | None, Any]:
        """Run a command, and read the checkpoint and the scope's sizes at the same moment."""
        with translated(), self._client.pipeline() as pipe:
            pipe.get(self._checkpoint).execute_command("HLEN", self._sizes)
            pipe.execute_command("HMGET", self._sizes, f"entries:{scope}", f"segments:{scope}")
            pipe.execute_command("HLEN", self._name("entries", scope))
            pipe.execute_command("LLEN", self._name("digests", scope))
            stored, sized, expected, *sizes, reply = pipe.execute_command(*command).execute()
        self._check_sizes(sizes, expected, lost=_has_keys(_mark(stored)) and not sized)
        return stored, reply

    def _check_sizes(self, sizes: list[int], expected: list[bytes | None], *, lost: bool) -> None:
        """Refuse a hash or list that has shrunk or grown, or whose recorded size is `lost`."""
        if lost or sizes != [int(size or 0) for size in expected]:
            raise StateDamaged(f"keys under {self._prefix} were deleted or edited in Redis")

    def _pages(self, scope: str) -> Iterator[tuple[bytes | None, list[bytes]]]:
        """The segments, a few at a time, each page with the checkpoint that it was read at."""
        name, start, size = self._name("digests", scope), 0, digests.SEGMENTS_AT_ONCE
        overlap: list[bytes] = []
        while True:
            stored, page = self._read(scope, "LRANGE", name, start, start + size)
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
