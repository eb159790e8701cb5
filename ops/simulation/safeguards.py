"""Ways to take one safeguard out of the production code, to show that the simulation notices."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from decimal import Decimal
from itertools import count
from typing import Any
from unittest.mock import patch
from zlib import crc32

from msgspec.structs import replace

from ops.simulation.redis_client import Pipeline
from ops.simulation.source import LATE_SECONDS
from streams.clients.kafka import snapshot_wire
from streams.core.errors import Fenced
from streams.core.protocol.checkpoint import Checkpoint, Step, Tally
from streams.core.protocol.follower import Follower
from streams.core.protocol.records import DeltaRecord
from streams.core.rows.policy import CompiledPolicy, compiled_policy
from streams.sources.formats.items import Contradiction
from streams.stages.differ.open_poll import BegunPoll, OpenPoll
from streams.stages.differ.partition_log import PartitionLog
from streams.stages.differ.recovery import Recovery
from streams.stages.differ.step_builder import Rereader
from streams.stages.differ.worker import PartitionWorker
from streams.stages.poller.cursor_poll import Bookmark
from streams.stages.poller.guard.delete_guard import DeleteGuard
from streams.store.state import redis_state
from streams.store.state.redis_state import RedisState

Removal = Callable[[], AbstractContextManager[Any]]
SAFEGUARDS: dict[str, Removal] = {}


def _instead(name: str, owner: Any, method: str) -> Callable[[Callable[..., Any]], None]:
    """The decorated function stands in for the method, which it gets as its first argument."""

    def register(function: Callable[..., Any]) -> None:
        original = getattr(owner, method)
        SAFEGUARDS[name] = lambda: patch.object(
            owner, method, lambda *arguments: function(original, *arguments)
        )

    return register


@_instead("re-read", Rereader, "compare")
def _skip_handled_rows(compare: Any, self: Rereader, poll: OpenPoll | None, rows: Any) -> None:
    """Open polls are known after a recovery, and their counts add up, but not what they saw."""
    compare(self, poll, rows)
    if poll:
        poll.digests = None


@_instead("fenced-reads", RedisState, "entries")
def _read_unfenced(entries: Any, self: RedisState, *arguments: Any) -> Any:
    with patch.object(self, "_require_ours"):
        return entries(self, *arguments)


@_instead("fenced-scan", RedisState, "segments")
def _scan_unfenced(_segments: Any, self: RedisState, scope: str) -> Iterator[bytes]:
    return self.segments_since(scope, 0)


@_instead("compare-and-set", RedisState, "write")
def _write_blindly(write: Any, self: RedisState, step: Step) -> None:
    self.load()
    write(self, step)


@_instead("watch", Pipeline, "is_spoiled")
def _compare_then_set(_is_spoiled: Any, _self: Pipeline) -> bool:
    return False


@_instead("seq-in-fence", RedisState, "_require_ours")
def _compare_offsets(_require_ours: Any, self: RedisState, stored: bytes | None) -> None:
    if (redis_state._mark(stored) or (0, 0))[0] != (self._seen or (0, 0))[0]:
        raise Fenced("the offset has moved")


@contextmanager
def _policy_from_the_feed_file() -> Iterator[None]:
    latest: list[CompiledPolicy] = []

    def remembered(policy: Any) -> CompiledPolicy:
        latest[:] = [CompiledPolicy(policy)]
        return latest[0]

    def read(text: str) -> CompiledPolicy:
        return latest[0] if latest else compiled_policy(text)

    with (
        patch("streams.stages.poller.poll.CompiledPolicy", remembered),
        patch("streams.stages.differ.open_poll.compiled_policy", read),
    ):
        yield


def _deletes_in_any_order() -> AbstractContextManager[Any]:
    """As a set would give them: in another order in each process."""
    salts = count()

    def shuffled(keys: Iterable[bytes]) -> list[bytes]:
        salt = next(salts)
        return sorted(keys, key=lambda key: crc32(key) * (2 * salt + 1) % 251)

    return patch("streams.stages.differ.differ.sorted", shuffled, create=True)


SAFEGUARDS["policy-in-log"] = _policy_from_the_feed_file
SAFEGUARDS["sorted-deletes"] = _deletes_in_any_order


@_instead("output-before-state", PartitionWorker, "_make_effects")
def _write_first(_make_effects: Any, self: PartitionWorker, step: Step) -> None:
    self._store_state(step)
    self._publish(step)


@_instead("quarantine-before-deltas", PartitionWorker, "_publish")
def _quarantine_last(publish: Any, self: PartitionWorker, step: Step) -> Any:
    offset = publish(self, replace(step, quarantine=[]))
    publish(self, Step(quarantine=step.quarantine))
    return offset


@_instead("fold", Recovery, "_fold_published_deltas")
def _fold_nothing(_fold_published_deltas: Any, _self: Recovery) -> None:
    return None


@_instead("ledger-in-recovery", PartitionLog, "ledger_after")
def _no_ledger(_ledger_after: Any, _self: PartitionLog, _seq: int) -> Iterator[Any]:
    return iter(())


@_instead("blank-rows-from-topic", PartitionLog, "_with_last_rows")
def _leave_blank(_with_last_rows: Any, _self: PartitionLog, _database: Any, deltas: Any) -> Any:
    return deltas


@_instead("reports-in-recovery", Checkpoint, "forwarded")
def _stay(_forwarded: Any, self: Checkpoint, _reports: Any) -> Checkpoint:
    return self


def _passing(*, markers: bool) -> Callable[..., Checkpoint]:
    """Go on after the message of the last published delta, if that is of the one kind."""

    def passed(folded: Any, self: Checkpoint, deltas: list[DeltaRecord]) -> Checkpoint:
        checkpoint, last = folded(self, deltas), deltas[-1]
        skip = (last.op == "deleted" and last.order is None) == markers
        return replace(checkpoint, offset=max(checkpoint.offset, last.source_offset + skip))

    return passed


_instead("end-marker-again", Checkpoint, "folded")(_passing(markers=True))
_instead("block-again", Checkpoint, "folded")(_passing(markers=False))
SAFEGUARDS["cursor-keys-once"] = lambda: patch(
    "streams.clients.kafka.snapshot_wire.runs_of_distinct_keys", lambda keys: [range(len(keys))]
)


@_instead("block-checksum", snapshot_wire, "_decode_block")
def _trust_any_block(decode: Any, value: bytes, offset: int) -> Any:
    return decode(value[:-4] + crc32(value[:-4]).to_bytes(4), offset)


@_instead("tallies", OpenPoll, "__init__")
def _count_from_nothing(init: Any, self: OpenPoll, *arguments: Any) -> None:
    init(self, *arguments[:-1], Tally())


@_instead("reader-drops-copies", Follower, "take")
def _take_copies(take: Any, self: Follower, deltas: list[DeltaRecord]) -> list[DeltaRecord]:
    return [delta for delta in deltas if delta.seq <= self.seq or take(self, [delta])]


@_instead("reader-waits-at-gap", Follower, "take")
def _jump_gaps(take: Any, self: Follower, deltas: list[DeltaRecord]) -> list[DeltaRecord]:
    taken = []
    for delta in deltas:
        self.seq = max(self.seq, delta.seq - 1)
        taken += take(self, [delta])
    return taken


@_instead("writer-backlog", Follower, "offer")
def _forget_skipped(offer: Any, self: Follower, deltas: list[DeltaRecord]) -> list[DeltaRecord]:
    self._backlog = []
    offer(self, deltas)
    return deltas


@_instead("contradiction", DeleteGuard, "note")
def _overhear(note: Any, self: DeleteGuard, notice: Any) -> None:
    if not isinstance(notice, Contradiction):
        note(self, notice)


@_instead("delete-guard", DeleteGuard, "verdict")
def _never_doubt(_doubt: Any, *_arguments: Any) -> None:
    return None


@_instead("damage-forbids-deletes", BegunPoll, "_ended")
def _forget_damage(end: Any, self: BegunPoll, *arguments: Any) -> Any:
    self.damaged = 0
    return end(self, *arguments)


def _returning(name: str, target: str, value: Any) -> None:
    """The function or method with this dotted name does nothing but return `value`."""
    SAFEGUARDS[name] = lambda: patch(target, lambda *_, **__: value)


_returning("state-sizes", "streams.store.state.redis_state.RedisState._check_sizes", None)
_returning("segments-overlap", "streams.store.state.redis_state.RedisState._require_overlap", None)
_returning("overlapping-deltas", "streams.stages.differ.open_poll.OpenPoll.note_foreign", None)
_returning("forecast", "streams.stages.poller.snapshot_poll.forecast_of", None)
_returning("outdated-memory", "streams.stages.poller.snapshot_poll._is_outdated", False)
_returning("source-identity", "streams.stages.poller.snapshot_poll.has_changed", False)
_returning("shifted-pages", "streams.stages.poller.guard.delete_guard.PageKeys.turn", None)
_returning("future-rows", "streams.stages.poller.cursor_poll.set_future_rows_aside", None)
_returning("inherit", "streams.stages.differ.recovery.Recovery._inherit_keys", None)
_returning("kept-out", "streams.stages.poller.kept_out.KeptOut.read_erased", None)
_returning("erasure-on-topic", "streams.store.erasing.recall_reported", None)
_returning("seal", "streams.store.moves.seal_of", None)


@_instead("lookback", Bookmark, "_edge")
def _trail_by_nothing(_edge: Any, self: Bookmark, newest: Decimal) -> Decimal:
    return min(newest, self._now)


@_instead("cursor-before-now", Bookmark, "_edge")
def _trust_the_dates(_edge: Any, _self: Bookmark, newest: Decimal) -> Decimal:
    return newest - LATE_SECONDS


def _trust_any_page() -> AbstractContextManager[Any]:
    after_page = Bookmark.after_page
    return patch.object(
        Bookmark, "after_page", lambda self, token, **_: after_page(self, token, is_sorted=True)
    )


SAFEGUARDS["unsorted-pages"] = _trust_any_page


@_instead("inherited-in-fence", RedisState, "_require_ours")
def _ignore_inherited(_require_ours: Any, self: RedisState, stored: bytes | None) -> None:
    if (redis_state._mark(stored) or (0, 0))[:2] != (self._seen or (0, 0))[:2]:
        raise Fenced("the offset or the seq has moved")
