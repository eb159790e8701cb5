"""A small source that changes between polls, and sometimes answers badly or lies."""

import json
from itertools import count
from typing import Any

from ops.simulation.scheduler import Scheduler
from streams.core.errors import PollFailed
from streams.sources.formats.blocks import RowBlock
from streams.sources.formats.items import (
    CacheValidators,
    Contradiction,
    Items,
    NotModified,
    PageEnd,
    ReadRequest,
    Source,
)

Row = dict[str, Any]
ROW_BYTES = 200
LATE_SECONDS = 6
"""A row is committed before any that is stamped more than this much later."""


class Table(Source):
    """Rows of `id`, `value`, `noise` and `at`. For a cursor feed, a deleted one stays as `gone`."""

    conditional = paged = True

    def __init__(self, scheduler: Scheduler, scopes: list[str], cursor: bool) -> None:
        self.ids = list("abcdefg"[: scheduler.between(2, 7)])
        self.rows: dict[str, dict[str, Row]] = {scope: {} for scope in scopes}
        self.is_sorted = scheduler.chance(0.5)
        self.answers: dict[str, set[str]] = {}
        """By the name of the poller: the ids in its answer, if that was read to its end."""
        self.lied_to: set[str] = set()
        """The pollers whose answer lacked rows, and showed that it was not to be trusted."""
        self.drifted: set[tuple[str, str]] = set()
        """A cursor feed's keys that were given twice, with one `at` and other content."""
        self._scheduler = scheduler
        self._cursor = cursor
        self._page_rate = scheduler.random.choice([0.7, 0.7, 0.1]) if cursor else 0.2
        self._history: dict[str, list[Row]] = {scope: [] for scope in scopes}
        self._uncommitted: list[tuple[str, Row]] = []
        self._numbers = count(1)
        self._versions = dict.fromkeys(scopes, 0)

    def change(self, scope: str) -> None:
        scheduler, rows = self._scheduler, self.rows[scope]
        if not rows and not self._cursor and scheduler.chance(0.4):
            names, deleting = self.ids[:1], 0.0
        elif len(rows) < 2 or scheduler.chance(0.3):
            names, deleting = self.ids, 0.8 if len(rows) > 1 else 0.1
        else:
            names, deleting = scheduler.random.choices(self.ids, k=scheduler.between(0, 4)), 0.2
        for name in names:
            self._versions[scope] = next(self._numbers)
            scheduler.now_ms += scheduler.random.choice([1000, 1000, 1000, 7000])
            now = scheduler.now_ms // 1000
            self.commit(now - LATE_SECONDS, name)
            row = rows.get(name) or {"id": name, "value": 0, "noise": 0}
            row = row | {scheduler.random.choice(["value", "noise"]): scheduler.between(0, 2)}
            gone = scheduler.chance(deleting)
            if not self._cursor:
                rows.pop(name, None)
                rows.update({} if gone else {name: row})
            elif scheduler.chance(0.25):
                scheduler.fault("row commits late")
                self._uncommitted.append((scope, row | {"at": now, "gone": gone}))
            else:
                self._store(scope, row | {"at": now, "gone": gone})

    def edit(self, scope: str, name: str) -> None:
        """Change one row in every field, so that each policy sees it."""
        self._versions[scope] = number = next(self._numbers)
        self._scheduler.now_ms += 1000
        row = {"id": name, "value": number, "noise": number}
        if self._cursor:
            self._store(scope, row | {"at": self._scheduler.now_ms // 1000, "gone": False})
        else:
            self.rows[scope][name] = row

    def remove(self, scope: str, name: str) -> None:
        self.rows[scope].pop(name, None)
        self._versions[scope] = next(self._numbers)

    def commit(self, before: float, name: str = "") -> None:
        """Commit the rows that are stamped before a time, or have this id."""
        for scope, row in self._uncommitted[:]:
            if row["at"] < before or row["id"] == name:
                self._uncommitted.remove((scope, row))
                self._store(scope, row)

    def saved(self) -> Any:
        """The rows and their ETags, for `revert`."""
        return {scope: dict(rows) for scope, rows in self.rows.items()}, dict(self._versions)

    def revert(self, saved: Any) -> None:
        self.rows = {scope: dict(rows) for scope, rows in saved[0].items()}
        self._versions = dict(saved[1])

    def read(self, reading: ReadRequest) -> Items:
        scheduler, scope, poller = self._scheduler, reading.scope, self._scheduler.current.name
        validators = {"etag": str(self._versions[scope])}
        if reading.validators == validators:
            yield NotModified()
            return
        items = self._answer(scope, reading.cursor)
        if poller in self.lied_to:  # its feed file names another source
            del items[: scheduler.between(1, 2)]
            validators = {}
        elif scheduler.error_rate and scheduler.chance(0.5):
            self._versions[scope] = next(self._numbers)
            kind = (self._spoil if scheduler.chance(0.55) else self._lie)(scope, items)
            if kind:
                scheduler.fault(kind)
        elif self._cursor and items and scheduler.error_rate and scheduler.chance(0.5):
            self._edit_after_touch(scope, items)
        fails_at = (
            scheduler.between(0, len(items)) if scheduler.goes_wrong("source fails") else None
        )
        if self._cursor and not self.is_sorted and scheduler.error_rate and scheduler.chance(0.6):
            scheduler.fault("source fails before its oldest row")
            fails_at = -1
        for item in items[:fails_at]:
            yield RowBlock([self._written(item)]) if isinstance(item, dict | bytes) else item
            if scheduler.chance(self._page_rate):
                yield PageEnd()
        if fails_at is not None:
            raise PollFailed("the source went away")
        self.answers[poller] = {it["id"] for it in items if isinstance(it, dict) and "id" in it}
        if not self._cursor:
            yield CacheValidators(validators)

    def _store(self, scope: str, row: Row) -> None:
        self.rows[scope][row["id"]] = row
        self._history[scope].append(row)

    def _answer(self, scope: str, cursor: str | None) -> list[Any]:
        rows = list(self.rows[scope].values())
        if not self._cursor:
            self._scheduler.random.shuffle(rows)
            return rows
        rows = sorted((row for row in rows if row["at"] > int(cursor or 0)), key=lambda r: r["at"])
        return rows if self.is_sorted else rows[1:] + rows[:1]

    def _spoil(self, scope: str, rows: list[Any]) -> str:
        scheduler = self._scheduler
        kinds = ["keyless row", "unreadable row"]
        if rows:
            kinds += ["duplicate", "duplicate that differs", "row too long"]
            kinds += ["old rows again"] * 2 if self._cursor else ["answer cut short"]
        kind = scheduler.random.choice(kinds)
        at = scheduler.between(0, max(len(rows) - 1, 0))
        later = scheduler.between(at + 1, len(rows)) if rows else 0
        if self._cursor and kind in ("duplicate that differs", "row too long"):
            self.drifted.add((scope, rows[at]["id"]))
        if kind == "keyless row":
            rows.insert(at, {"value": 1})
        elif kind == "unreadable row":
            rows.insert(at, b"{")
        elif kind == "duplicate":
            rows.insert(later, rows[at])
        elif kind == "duplicate that differs":
            rows.insert(later, rows[at] | {scheduler.random.choice(["value", "noise"]): 9})
        elif kind == "row too long":
            rows.insert(scheduler.random.choice([at, later]), rows[at] | {"noise": "x" * ROW_BYTES})
        elif kind == "old rows again":
            rows[later:later] = scheduler.random.choices(self._history[scope], k=2)
        else:
            del rows[at:]
        return kind

    def _edit_after_touch(self, scope: str, rows: list[Any]) -> None:
        """A row comes again with only a later `at`, and then edited, with an `at` in between."""
        self._scheduler.fault("edit after a later touch")
        touched = rows[-1] | {"at": rows[-1]["at"] + 2}
        edited = touched | {"at": touched["at"] - 1, "value": 9, "noise": 9}
        rows.append(RowBlock([self._written(touched), self._written(edited)]))
        self.drifted.add((scope, touched["id"]))

    def _lie(self, _scope: str, rows: list[Any]) -> str | None:
        """Make the answer wrong, in a way that a careful reader can notice."""
        scheduler = self._scheduler
        if len(rows) < 2:
            return None
        if self._cursor:
            return self._misdate(rows)
        self.lied_to.add(scheduler.current.name)
        lost = rows.pop()
        kind = scheduler.random.choice(["count is off", "rows shift between pages", "row garbled"])
        if kind == "count is off":
            rows.append(Contradiction("it counts more rows than it gave"))
        elif kind == "rows shift between pages":
            rows += [PageEnd(), rows[0]]
        else:
            rows.append(f'{{"id": "{lost["id"]}", {next(self._numbers)}'.encode())
        return kind

    def _misdate(self, rows: list[Any]) -> str | None:
        scheduler = self._scheduler
        if scheduler.chance(0.5):
            rows.append(rows[0] | {"at": rows[0]["at"] + 10**9, "value": 9, "noise": 9})
            return "row dated years ahead"
        if scheduler.current.skew > 0:  # a clock that is ahead too cannot tell
            return None
        ahead = scheduler.now_ms // 1000 + 40_000
        for name, hours in (("y", 0), ("z", 1)):
            rows.append(rows[0] | {"id": name, "at": ahead + 3600 * hours})
        return "rows dated hours ahead"

    def _written(self, row: Row | bytes) -> bytes:
        """In one of several spellings of the same row."""
        if isinstance(row, bytes):
            return row
        if self._scheduler.chance(0.3):
            row = {**dict(reversed(row.items())), "value": float(row["value"])}
        return json.dumps(row).encode()
