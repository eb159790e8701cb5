"""Judges a snapshot's deletes, and whether the next poll may ask for a 304."""

from collections.abc import Collection, Iterator
from zlib import crc32

from streams.core.errors import BadRow, Unavailable
from streams.core.guard.damage import DamageWatch
from streams.core.guard.deletes import UNFORESEEN, Census, Doubt, Sample, Thresholds
from streams.core.guard.window import KeyWindow
from streams.core.protocol.messages import Rows, Stamp
from streams.core.protocol.records import COMPLETE
from streams.core.protocol.summary import Summary, is_whole
from streams.core.rows.keys import KEYLESS
from streams.core.rows.policy import CompiledPolicy
from streams.service.log import log
from streams.sources.formats.items import Contradiction
from streams.stages.poller.snapshot_log import PollWriter
from streams.store.db.database import Database
from streams.store.ledger import polls
from streams.store.tables.scopes import Baseline, Memory

_SHIFTED = "a key was on two pages, so rows have shifted while the source was read"
_CUT = "the last row has lost its line end, and known keys are missing: the file was cut"


def is_outdated(database: Database, memory: Memory) -> bool:
    """Whether the reports show that the state is not the one that the poller remembers.

    Either the last poll's deletes were not made, or the ledger was restored and has since learned
    of a later poll.
    """
    reports = polls.of_polls(database, [memory.last_finished] if memory.last_finished else [])
    if any(report.outcome not in COMPLETE or report.reason == UNFORESEEN for report in reports):
        return True
    return any(polls.has_later(database, report) for report in reports)


def review(database: Database, memory: Memory) -> bool:
    """Whether the last finished poll left nothing pending. If it missed no key, it is accepted."""
    if not memory.last_finished or not (memory.candidate or memory.validators):
        return False
    reports = polls.of_polls(database, [memory.last_finished])
    summary = Summary.of("", reports)
    if not is_whole(reports) or not summary.complete or summary.deletes_withheld:
        return False
    if memory.candidate:
        memory.baseline, memory.candidate = memory.candidate, None
    return True


def rows_if_all_admitted(database: Database, memory: Memory) -> int:
    """How many rows the last finished poll had, or 0 if any of them would be reported again."""
    counts = Summary.of("", polls.of_polls(database, [memory.last_finished or ""])).counts
    aside = counts.duplicates + counts.quarantined + counts.held + counts.deletes_held
    return 0 if aside else counts.rows


def known_keys(writer: PollWriter, window: KeyWindow | None) -> Iterator[list[bytes]]:
    """Yield the live keys that this snapshot should have."""
    for keys in writer.live_keys():
        yield list(filter(window.covers, keys)) if window else keys


def drawn_sample(feed: str, writer: PollWriter, window: KeyWindow | None) -> Sample | None:
    sample = Sample()
    try:
        for keys in known_keys(writer, window):
            sample.add_keys(keys)
    except Unavailable as error:
        log.warning("sample.not_drawn", feed=feed, reason=str(error))
        return None
    return sample


class Guard:
    """Watches one snapshot go by, and leaves in `memory` what the next will be judged by."""

    def __init__(
        self,
        memory: Memory,
        held: Collection[bytes],
        policy: CompiledPolicy,
        *,
        paged: bool,
        window: KeyWindow | None = None,
    ) -> None:
        self.census = Census(memory.baseline.sample)
        self._memory = memory
        self._window = window
        self._earlier_pages: set[int] | None = set() if paged else None
        self._this_page: set[int] = set()
        self._damage = DamageWatch(memory.baseline.damage, policy)
        self._last_key: int | None = None
        self._lacks_line_end = False
        for key in held:
            self.census.spare(key)

    def watch_unended(self, rows: Rows, *, overruled: bool) -> None:
        """Watch a last row that has no line end, and stamp it as invalid if the file was cut."""
        known, last_key = self.census.known, self._memory.baseline.last_key
        self._lacks_line_end = True
        if last_key is not None and known and not overruled:
            self.census.contradiction = self.census.contradiction or _CUT
            for key in filter(None, rows.keys):
                self.census.spare(key)
            # A sample of a large scope may hold none of the few keys that a cut takes.
            unsure = not known.is_exact and last_key not in map(crc32, rows.keys)
            if self.census.lacks_known_keys or unsure:
                for index in range(len(rows.keys)):
                    if rows.stamps.get(index, Stamp()).kind == "sound":
                        rows.stamps[index] = Stamp(kind="invalid", reason=_CUT)
        self.watch(rows)

    def watch(self, rows: Rows) -> None:
        if self._window:
            _quarantine_dateless(rows, self._window)
        self._damage.watch(rows)
        if rows.keys:
            self._last_key = crc32(rows.keys[-1])
        admitted = rows.keys
        if aside := {i for i, stamp in rows.stamps.items() if stamp.kind != "sound"}:
            admitted = [key for index, key in enumerate(admitted) if index not in aside]
            for key in (rows.keys[index] for index in aside):
                if key == KEYLESS:
                    self.census.unreadable += 1
                else:
                    self.census.set_aside(key)
        if self._window:
            admitted = list(filter(self._window.covers, admitted))
        self.census.admit(admitted)
        if self._earlier_pages is not None:
            self._this_page.update(map(hash, filter(None, rows.keys)))

    def note(self, contradiction: Contradiction) -> None:
        if contradiction.mark is None:
            self.census.contradiction = contradiction.reason
        else:
            self._damage.note(contradiction.mark, contradiction.reason)

    def turn_page(self) -> None:
        if self._earlier_pages is not None:
            if not self._earlier_pages.isdisjoint(self._this_page):
                self.census.contradiction = self.census.contradiction or _SHIFTED
            self._earlier_pages |= self._this_page
            self._this_page = set()

    def judge(self, thresholds: Thresholds, *, allow_deletes: bool) -> Doubt | None:
        """For a snapshot that was read to its end."""
        self.turn_page()
        memory, damaged = self._memory, self._damage.finish()
        self.census.contradiction = self.census.contradiction or damaged
        doubt = None if allow_deletes else self.census.doubt(thresholds, memory.baseline.unreadable)
        missing = doubt.missing if doubt else None
        again = memory.missing_times if missing == memory.missing else 0
        memory.missing, memory.missing_times = missing, again + 1 if missing else 0
        if thresholds.confirm_after and memory.missing_times >= thresholds.confirm_after:
            doubt, memory.missing, memory.missing_times = None, None, 0
        last_key = None if self._lacks_line_end else self._last_key
        this_one = Baseline(
            self.census.sample, self.census.unreadable, self._damage.damage, last_key
        )
        if doubt:
            self._widen()
            memory.candidate = this_one
        else:
            memory.baseline, memory.candidate = this_one, None
        return doubt

    def fail(self) -> None:
        self._widen()
        self._memory.candidate, self._memory.missing, self._memory.missing_times = None, None, 0

    def _widen(self) -> None:
        """Nothing was deleted, and this poll's keys came in."""
        before = self._memory.baseline
        sample = before.sample and before.sample.union(self.census.sample)
        self._memory.baseline = before.with_sample(sample)


def _quarantine_dateless(rows: Rows, window: KeyWindow) -> None:
    """Stamp the rows that no window can place. If admitted, they could never be deleted."""
    for index, key in enumerate(rows.keys):
        try:
            if key != KEYLESS:
                window.holds(key)
        except BadRow as error:
            if rows.stamps.get(index, Stamp()).kind == "sound":
                rows.stamps[index] = Stamp(kind="invalid", reason=str(error))
