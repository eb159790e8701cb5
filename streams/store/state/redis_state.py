"""A differ's state in Redis: a checkpoint for each partition, and two hashes for each scope.

`digests` holds the live keys and is all that an unchanged row needs. `entries` holds each key's
last row, or its tombstone. `sizes` says how many keys each of them must have, so that one which
was deleted is noticed, and the checkpoint says whether there is a `sizes`. A partition's names
share a hash tag.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import asdict

from streams.core.errors import Fenced
from streams.core.protocol.checkpoint import Checkpoint, Entry, StateDamaged, Step
from streams.core.protocol.records import PartitionId, Report
from streams.core.protocol.summary import is_whole
from streams.store.state.redis_primaries import Primaries, translated

_SCAN_KEYS = 10_000
_GATHER_SECONDS = 86_400
_pack = msgspec.msgpack.Encoder().encode
_unpack_entry = msgspec.msgpack.Decoder(Entry).decode
_decode_checkpoint = msgspec.json.Decoder(Checkpoint).decode


class _Stored(Checkpoint, frozen=True, kw_only=True):
    sized: bool = False
    """Whether `sizes` has been written. The first release had none."""


class _Mark(NamedTuple):
    """What of a checkpoint fences its state."""

    offset: int
    seq: int
    inherited: int
    sized: bool


class _Sizes(NamedTuple):
    """How many keys a scope's two hashes hold."""

    digests: int
    entries: int

    @property
    def packed(self) -> bytes:
        return b"%d %d" % self


class RedisServer:
    def __init__(self, url: str | None) -> None:
        self.primaries = Primaries(url)

    def check(self) -> None:
        """Refuse a server that may drop part of the state, and notice a failover."""
        self.primaries.check()

    def state(self, place: PartitionId, deltas_topic_id: str) -> "RedisState":
        """The topic's id keeps apart feeds of one name on different clusters."""
        tag = f"{place.feed}/{place.epoch}/{place.partition}/{deltas_topic_id}"
        prefix = f"streams:1:{{{tag}}}"
        return RedisState(self.primaries.client_for(prefix), prefix)

    def gather(self, report: Report) -> list[Report] | None:
        """All of a poll's reports, for the differ that brings the last of them."""
        if report.partitions == 1:
            return [report]
        name = f"streams:1:reports:{report.poll_id}"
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
        self._all_sizes = f"{prefix}:sizes"
        self._seen: _Mark | None = None
        self._sizes: dict[str, _Sizes] = {}
        """By scope, as of the checkpoint that we last saw."""
        self._unrecorded: dict[str, _Sizes] = {}
        """Those that we have read and the first release wrote. The next write records them."""

    def load(self) -> Checkpoint:
        with translated():
            stored = self._client.get(self._checkpoint)
        self._seen, self._sizes, self._unrecorded = _mark(stored), {}, {}
        return _decode_checkpoint(stored) if stored else Checkpoint()

    def digests(self, scope: str, keys: Sequence[bytes]) -> list[bytes | None]:
        found: list[bytes | None] = self._read(scope, "HMGET", self._name("digests", scope), *keys)
        return found

    def entries(self, scope: str, keys: Sequence[bytes]) -> list[Entry | None]:
        found = self._read(scope, "HMGET", self._name("entries", scope), *keys)
        return [packed and _unpack_entry(packed) for packed in found]

    def live_keys(self, scope: str) -> Iterator[list[bytes]]:
        return map(list, self._fenced_scan(scope))

    def live_digests(self, scope: str) -> Iterator[Iterable[tuple[bytes, bytes]]]:
        return map(dict.items, self._fenced_scan(scope))

    def holds_more_than(self, scope: str, keys: int) -> bool:
        return bool(self._read(scope, "HLEN", self._name("digests", scope)) > keys)

    def keys_since(self, scope: str, offset: int) -> Iterator[list[bytes]]:
        """For a reader that does not own the partition, and needs it handled up to `offset`."""
        for stored, keys in self._scan(scope):
            if (_mark(stored) or (0, 0))[0] < offset:
                raise Fenced("the differ has not come as far as this poll")
            yield list(keys)

    def write(self, step: Step) -> None:
        digests: defaultdict[str, dict[bytes, bytes | None]] = defaultdict(dict)
        entries: defaultdict[str, list[bytes]] = defaultdict(list)
        for scope, key, digest in step.refreshed:
            digests[scope][key] = digest
        sizes = self._sizes_after(step)
        sizes = self._unrecorded | sizes
        sized = bool(sizes or (self._seen and self._seen.sized))
        checkpoint = msgspec.json.encode(_Stored(**asdict(step.checkpoint), sized=sized))
        deltas, hashes = step.inherited or step.deltas, step.hashes
        for delta, key, its_digest in zip(deltas, hashes.keys, hashes.digests, strict=True):
            digests[delta.scope][key] = its_digest
            entries[delta.scope] += key, _pack(Entry.after(delta))
        with translated(), self._client.pipeline() as pipe:
            pipe.watch(self._checkpoint)
            self._require_ours(pipe.get(self._checkpoint))
            pipe.multi()
            for scope, pairs in entries.items():
                pipe.execute_command("HSET", self._name("entries", scope), *pairs)
            for scope, by_key in digests.items():
                if live := [part for pair in by_key.items() if pair[1] for part in pair]:
                    pipe.execute_command("HSET", self._name("digests", scope), *live)
                if gone := [key for key, value in by_key.items() if value is None]:
                    pipe.execute_command("HDEL", self._name("digests", scope), *gone)
            for scope, size in sizes.items():
                pipe.execute_command("HSET", self._all_sizes, scope, size.packed)
            pipe.set(self._checkpoint, checkpoint)
            pipe.execute()
        self._seen, self._unrecorded = _mark(checkpoint), {}
        self._sizes |= sizes

    def erase(self) -> None:
        """Drop the state in one step, so that no checkpoint is left without its keys."""
        with translated():
            names = self._client.scan_iter(match=f"{self._prefix}:*", count=_SCAN_KEYS)
            self._client.unlink(self._checkpoint, *names)
        self._seen = None

    def _name(self, kind: str, scope: str) -> str:
        return f"{self._prefix}:{kind}:{scope}"

    def _sizes_after(self, step: Step) -> dict[str, _Sizes]:
        sizes: dict[str, _Sizes] = {}
        for scope, run in groupby(step.inherited or step.deltas, attrgetter("scope")):
            if scope not in self._sizes:
                self._read(scope, "HLEN", self._name("digests", scope))
            digests, entries = sizes.get(scope) or self._sizes[scope]
            for delta in run:
                is_first = delta.version == 1 or bool(step.inherited)
                was_live = not is_first and delta.previous_fingerprint is not None
                digests += (delta.fingerprint is not None) - was_live
                entries += is_first
            sizes[scope] = _Sizes(digests, entries)
        return sizes

    def _with_checkpoint(self, scope: str, *command: Any) -> tuple[bytes | None, _Sizes, Any]:
        """Run a command, and read the checkpoint and the scope's sizes at the same moment."""
        with translated(), self._client.pipeline() as pipe:
            pipe.get(self._checkpoint).execute_command("HMGET", self._all_sizes, scope)
            for name in (self._all_sizes, *(self._name(kind, scope) for kind in _Sizes._fields)):
                pipe.execute_command("HLEN", name)
            stored, (expected,), scopes, *lengths, found = pipe.execute_command(*command).execute()
        mark, sizes = _mark(stored), _Sizes(*lengths)
        self._check_sizes(sizes, expected, lost=bool(mark and mark.sized and not scopes))
        if expected is None and sizes.entries and mark == self._seen:
            self._unrecorded[scope] = sizes
        return stored, sizes, found

    def _check_sizes(self, sizes: _Sizes, expected: bytes | None, *, lost: bool) -> None:
        """Refuse hashes that have lost or gained keys, or whose recorded sizes are `lost`."""
        if lost or expected not in (None, sizes.packed) or sizes.digests > sizes.entries:
            raise StateDamaged(f"keys under {self._prefix} were deleted or edited in Redis")

    def _read(self, scope: str, *command: Any) -> Any:
        stored, sizes, found = self._with_checkpoint(scope, *command)
        self._require_ours(stored)
        self._sizes[scope] = sizes
        return found

    def _fenced_scan(self, scope: str) -> Iterator[dict[bytes, bytes]]:
        for stored, found in self._scan(scope):
            self._require_ours(stored)
            yield found

    def _scan(self, scope: str) -> Iterator[tuple[bytes | None, dict[bytes, bytes]]]:
        name, cursor = self._name("digests", scope), 0
        while True:
            stored, _, (cursor, found) = self._with_checkpoint(
                scope, "HSCAN", name, cursor, "COUNT", _SCAN_KEYS
            )
            yield stored, found
            if not cursor:
                return

    def _require_ours(self, stored: bytes | None) -> None:
        if _mark(stored) != self._seen:
            raise Fenced(
                "the checkpoint in Redis is not the one that we last saw: Redis was emptied or "
                "rolled back, or another differ has the partition"
            )


def _mark(stored: bytes | None) -> _Mark | None:
    if stored is None:
        return None
    found = msgspec.json.decode(stored, type=_Stored)
    return _Mark(found.offset, found.seq, found.inherited, found.sized)
