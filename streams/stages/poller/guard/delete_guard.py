"""The delete guard: gathers the facts about a snapshot's keys, and about their source."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator
from datetime import UTC, datetime
from itertools import chain, filterfalse
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

import msgspec
from msgspec.structs import replace

from streams.core.errors import BadRow
from streams.core.guard import rules
from streams.core.guard.deletes import Census, DamageWatch, Thresholds
from streams.core.guard.rules import DeleteFacts, Verdict
from streams.core.guard.spellings import KeyShapes
from streams.core.guard.window import KeyWindow
from streams.core.protocol.messages import Rows, Stamp
from streams.core.protocol.records import identity
from streams.core.rows.instants import AHEAD_SECONDS_MAX
from streams.core.rows.keys import KEYLESS, encode_key
from streams.core.rows.policy import CompiledPolicy
from streams.feed.file import Feed
from streams.service.disk import DiskQueue
from streams.sources.formats.items import (
    Contradiction,
    Counted,
    FileVersion,
    Inconsistent,
    Notice,
    PageEnd,
    PartEnd,
    Partial,
)
from streams.stages.poller.snapshot_log import KnownKeys
from streams.store.tables.scopes import Baseline, Memory, Origin

_SHIFTED = "a key was on two pages, so rows have shifted while the source was read"
_CUT = "the last row has no line end, and known keys are missing: the file was cut"
_CUT_CELL = "the last row has lost its line end, and part of what it held: the file was cut"
BY_NUMBER = [rule.__name__ for rule in rules.BY_NUMBER]
CUT_RULE = rules.missing_ending.__name__
_ADDRESS = ("type", "path", "url", "function", "command", "stream", "topic")
_SELECTION = ("query", "params", "body", "rows_at", "sheet", "config")
_RowTest = Callable[[Rows], bool | None]
"""It gives None where it cannot tell."""


class KeyDifference(NamedTuple):
    known: int
    missing: list[bytes]
    """In key order."""
    new: list[bytes]


def known_keys(state: KnownKeys, window: KeyWindow | None) -> Iterator[bytes]:
    """Give the live keys that a snapshot should have."""
    keys = chain.from_iterable(state.live_keys())
    return filter(window.covers, keys) if window else keys


class PageKeys:
    """Notices a key that is on two pages, as when rows shift while a source is read."""

    def __init__(self, *, paged: bool) -> None:
        self.has_repeat = False
        self._paged = paged
        self._earlier: set[int] = set()
        self._latest: set[int] = set()

    def add(self, keys: list[bytes]) -> None:
        if self._paged:
            self._latest.update(map(hash, filter(None, keys)))

    def turn(self) -> None:
        self.has_repeat = self.has_repeat or not self._earlier.isdisjoint(self._latest)
        self._earlier |= self._latest
        self._latest = set()


class SeenKeys:
    """Keeps the keys as text that spills to disk. Most polls never read them again."""

    def __init__(self, spared: Collection[bytes], window: KeyWindow | None) -> None:
        """The `spared` keys are never missing."""
        self.latest_new: list[bytes] = []
        """Those of the keys last added that are not known, after `compare_with`."""
        self._spared = spared
        self._window = window
        self._lines = DiskQueue[bytes]()
        self._known: int | None = None
        self._unseen: set[bytes] = set()
        self._new: list[bytes] = []

    def add(self, keys: list[bytes]) -> bytes:
        """Add some keys, and give them joined by line ends."""
        lines = b"\n".join(keys)
        self._lines.add(lines, len(lines))
        self._tick_off(keys)
        return lines

    def __iter__(self) -> Iterator[bytes]:
        return filter(None, chain.from_iterable(lines.split(b"\n") for lines in self._lines))

    def hashes(self) -> set[int]:
        """Hash the keys. If two share a hash, one is taken for seen, and so is kept."""
        return set(map(hash, chain(self, self._spared)))

    def compare_with(self, state: KnownKeys) -> int:
        """Read the known keys, once in a poll, and count them. Raises `Unavailable`."""
        if self._known is None:
            self._unseen = set(known_keys(state, self._window))
            self._known = len(self._unseen)
            for lines in self._lines:
                self._tick_off(lines.split(b"\n"))
        return self._known

    def difference(self, state: KnownKeys) -> KeyDifference:
        known = self.compare_with(state)
        return KeyDifference(known, sorted(self._unseen.difference(self._spared)), self._new)

    def close(self) -> None:
        self._lines.close()

    def _tick_off(self, keys: list[bytes]) -> None:
        if self._known:
            self.latest_new = list(filter(None, filterfalse(self._unseen.__contains__, keys)))
            self._new += self.latest_new
            self._unseen.difference_update(keys)


class DeleteGuard:
    """Watches one snapshot go by, and leaves in `memory` what the next will be judged by."""

    def __init__(
        self,
        memory: Memory,
        policy: CompiledPolicy,
        limits: Thresholds,
        *,
        scope: str = "",
        held: Collection[bytes] = (),
        window: KeyWindow | None = None,
        paged: bool = False,
    ) -> None:
        self.census = Census(memory.baseline.sample, limits.min_count)
        self.facts = DeleteFacts(limits=limits, unreadable_before=memory.baseline.unreadable)
        self.seen = SeenKeys(held, window)
        self.shapes = KeyShapes(memory.key_shapes, encode_key(scope, []))
        self.version = FileVersion("")
        self.older: tuple[str, str] | None = None
        """The last accepted version and this one, in words, if this one is older."""
        self.is_partial = self.is_inconsistent = False
        self._memory = memory
        self._window = window
        self.pages = PageKeys(paged=paged)
        self._damage = DamageWatch(memory.baseline.damage, policy)
        self._counts: list[str] = []
        self._last_key: int | None = None
        self._unended_key: int | None = None
        self._parts_read = 0
        for key in held:
            self.census.spare(key)

    def note(self, notice: Notice) -> None:
        """Take in what the source says about its rows."""
        baseline = self._memory.baseline
        if isinstance(notice, PageEnd):
            self.pages.turn()
        elif isinstance(notice, PartEnd):
            self._parts_read += 1
            self.census.end_file()
        elif isinstance(notice, Contradiction) and notice.mark is not None:
            self._damage.note(notice.mark, notice.reason)
        elif isinstance(notice, Contradiction):
            self.facts.contradiction = notice.reason
        elif isinstance(notice, Counted):
            self._counts = [name for name, count in notice.claims.items() if count == notice.rows]
            self.facts.rows = notice.rows
            self.facts.counts = {name: notice.claims.get(name, 0) for name in baseline.counts}
        elif isinstance(notice, FileVersion):
            self.version, self.older = notice, _if_older(self._memory.version, notice)
            self.facts.parts_gone = sorted(set(baseline.parts) - set(notice.parts))
        self.is_partial |= isinstance(notice, Partial)
        self.is_inconsistent |= isinstance(notice, Inconsistent)

    def watch(self, rows: Rows) -> None:
        if self._window:
            _quarantine_dateless(rows, self._window)
        self._damage.watch(rows)
        if rows.keys:
            self._last_key = crc32(rows.keys[-1])
        self.count(rows)
        self.pages.add(rows.keys)

    def watch_unended(
        self, rows: Rows, *, overruled: bool, is_cut_short: _RowTest | None = None
    ) -> None:
        """Watch a last row that has no line end, and stamp it as invalid if the file was cut."""
        baseline = self._memory.baseline
        reason = self._cut(rows, is_cut_short or (lambda _: False)) if not overruled else None
        for index in range(len(rows.keys)) if reason else ():
            _stamp_invalid(rows, index, reason)
        self.watch(rows)
        self._unended_key = self._last_key
        self._last_key = baseline.last_key if reason == _CUT_CELL else None

    def _cut(self, rows: Rows, is_cut_short: _RowTest) -> str | None:
        """Say how a file is cut, whose last row has no line end."""
        baseline, census = self._memory.baseline, self.census
        had_line_end = baseline.last_key is not None
        last_key = baseline.last_key if had_line_end else baseline.unended_key
        if last_key is None or census.known is None:
            return None
        is_last_file = self._parts_read + 1 >= len(self.version.parts)  # others: see `FileReader`
        ends_as_before = last_key in map(crc32, rows.keys)
        lacks_end = not (ends_as_before or census.has_lately(last_key))
        if not had_line_end and not (is_last_file and lacks_end and is_cut_short(rows)):
            return None
        if ends_as_before and is_cut_short(rows) is False:  # as an editor may save it
            return None
        for key in filter(None, rows.keys):
            census.spare(key)
        if is_last_file:
            self.facts.contradiction = self.facts.contradiction or _CUT
        # A sample of a large scope may hold none of the few keys that a cut takes.
        if is_last_file and (census.missing or (lacks_end and not census.known.is_exact)):
            return _CUT
        return None if is_cut_short(rows) is False else _CUT_CELL

    def count(self, rows: Rows) -> None:
        """Take it that the snapshot has these rows' keys."""
        self.shapes.watch(rows.keys, self.seen.add(rows.keys))
        admitted = rows.keys
        if aside := {i for i, stamp in rows.stamps.items() if stamp.kind != "sound"}:
            admitted = [key for index, key in enumerate(admitted) if index not in aside]
            for key in (rows.keys[index] for index in aside):
                if key == KEYLESS:
                    self.facts.unreadable += 1
                else:
                    self.census.set_aside(key)
        if self._window:
            admitted = list(filter(self._window.covers, admitted))
        self.census.admit(admitted)

    def end_read(self) -> None:
        self.pages.turn()
        self.census.end_file()
        shifted, damaged = _SHIFTED if self.pages.has_repeat else None, self._damage.finish()
        self.facts.contradiction = self.facts.contradiction or shifted or damaged

    @property
    def may_have_respelled_keys(self) -> bool:
        """Whether the keys are worth comparing one by one with the known keys."""
        census, shapes = self.census, self.shapes
        if census.known is None or self.is_partial or not (shapes.has_new or shapes.are_blind):
            return False
        many_differ = min(len(census.missing), census.new) > self.facts.limits.min_count
        return many_differ or not census.known.is_exact

    def difference(self, state: KnownKeys) -> KeyDifference:
        """Compare the keys with the known ones. What a partial source lacks is left out."""
        known, missing, new = self.seen.difference(state)
        if self.is_partial:
            return KeyDifference(known - len(missing), [], new)
        return KeyDifference(known, missing, new)

    def judged_keys(self, state: KnownKeys) -> Iterable[bytes]:
        """Give the keys that this snapshot says anything of."""
        return set(self.seen) if self.is_partial else known_keys(state, self._window)

    def verdict(self, excused: Iterable[bytes] = ()) -> Verdict | None:
        """Apply the rules to the missing keys, apart from some whose deletes are settled."""
        census, facts = self.census.without(excused), self.facts
        facts.is_empty, facts.missing = census.is_empty, len(census.missing)
        if census.known:
            facts.known, facts.scale = len(census.known.hashes), census.known.scale
            facts.lacks_ending = self.version.may_be_cut and census.lacks(
                self._memory.baseline.ending, self.seen
            )
        return rules.first_verdict(rules.WITHHOLD, facts)

    def conclude(self, doubt: Verdict | None, excused: Iterable[bytes] = ()) -> Verdict | None:
        """Remember a snapshot that was published. Returns the doubt, if it stands."""
        memory, limits = self._memory, self.facts.limits
        census = self.census = self.census.without(excused)
        missing = identity(sorted(census.missing)) if doubt and doubt.rule in BY_NUMBER else None
        again = memory.missing_times if missing == memory.missing else 0
        memory.missing, memory.missing_times = missing, again + 1 if missing else 0
        if limits.confirm_after and memory.missing_times >= limits.confirm_after:
            doubt, memory.missing, memory.missing_times = None, None, 0
        this_one = Baseline(
            sample=census.sample,
            unreadable=self.facts.unreadable,
            damage=self._damage.damage,
            last_key=self._last_key,
            unended_key=self._unended_key,
            ending=census.ending(),
            counts=self._counts,
            parts=list(self.version.parts),
        )
        memory.key_shapes = sorted(self.shapes.seen) or memory.key_shapes
        if memory.baseline == Baseline():  # a crash may lose the candidate, and leave nothing
            memory.baseline = this_one.with_sample(None)
        if doubt or self.is_partial:
            self._widen()
            memory.candidate = None if self.is_partial else this_one
        else:
            memory.baseline, memory.candidate = this_one, None
        if doubt and doubt.rule == CUT_RULE:  # the next file may lack this one's last rows in turn
            memory.baseline = replace(memory.baseline, ending=this_one.ending)
        return doubt

    def break_off(self, *, sent_some: bool, sent_all: bool) -> None:
        """Remember a poll that deleted nothing, and whose keys came in as far as they were sent."""
        memory = self._memory
        if sent_all:
            self._widen()
        elif sent_some:
            memory.baseline = memory.baseline.with_sample(None)
        memory.candidate, memory.missing, memory.missing_times = None, None, 0

    def close(self) -> None:
        self.seen.close()

    def _widen(self) -> None:
        known = self.census.known
        sample = known and known.union(self.census.sample)
        self._memory.baseline = self._memory.baseline.with_sample(sample)


def _if_older(last: FileVersion | None, now: FileVersion) -> tuple[str, str] | None:
    """Describe two versions, if the second is the older. A time far ahead is a clock's fault."""
    if last is None or (now.sha256 and now.sha256 == last.sha256):
        return None
    if last.name_order and now.name_order:
        return (last.label, now.label) if now.name_order < last.name_order else None
    if last.modified is None or now.modified is None:
        return None
    if not now.modified < last.modified < time.time() + AHEAD_SECONDS_MAX:
        return None
    return _described(last.label, last.modified), _described(now.label, now.modified)


def _described(label: str, modified: float) -> str:
    when = f"{datetime.fromtimestamp(max(modified, 0), UTC):%Y-%m-%dT%H:%M:%SZ}"
    return label if label.endswith(" GMT") else f"{label}, of {when}"


def _stamp_invalid(rows: Rows, index: int, reason: str | None) -> None:
    if rows.stamps.get(index, Stamp()).kind == "sound":
        rows.stamps[index] = Stamp(kind="invalid", reason=reason)


def _quarantine_dateless(rows: Rows, window: KeyWindow) -> None:
    """Stamp the rows that no window can place. If admitted, they could never be deleted."""
    for index, key in enumerate(rows.keys):
        try:
            if key != KEYLESS:
                window.holds(key)
        except BadRow as error:
            _stamp_invalid(rows, index, str(error))


def origin_of(feed: Feed) -> Origin:
    """The source as the feed file spells it. A secret counts by its name, not by its value."""
    settings = msgspec.to_builtins(feed.source, enc_hook=float) or {}
    address, selection = (
        {name: settings[name] for name in names if settings.get(name)}
        for names in (_ADDRESS, _SELECTION)
    )
    if "url" in address:
        address["url"], _, selection["url"] = address["url"].partition("?")
    is_local = "://" not in address.get("path", address.get("url", "")).replace(":///", "")
    folder = (
        str(feed.folder.resolve()).encode(errors="replace").decode()
        if is_local and settings
        else ""
    )
    return Origin(identity(address), identity(selection), folder)


def is_elsewhere(last: Origin | None, now: Origin) -> bool:
    """Whether the rows come from another place. A folder that was moved is the same place."""
    if last is None:
        return False
    return last.address != now.address or (last.folder != now.folder and Path(last.folder).is_dir())


def has_changed(last: Origin | None, now: Origin) -> bool:
    """Whether the rows come from another place, or are selected in another way."""
    return last is not None and (is_elsewhere(last, now) or last.selection != now.selection)
