"""`streams.poll`, `streams.push` and `streams.fingerprint`."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from streams.admin.feed_life import begin_epoch
from streams.api.changes import field_names
from streams.core.errors import PollFailed, SettingsError
from streams.core.rows.canonical import parse
from streams.core.rows.policy import CompiledPolicy, Policy
from streams.feed.connections import Connections
from streams.feed.file import Feed, load_feed
from streams.modes import choose_mode
from streams.modes.mode import Mode
from streams.runtime.context import is_name
from streams.runtime.pipeline import catch_up, run_once
from streams.service.deadline import now_text
from streams.service.log import log, printable
from streams.sources.formats.items import Source
from streams.sources.formats.values import to_json
from streams.sources.given_rows import GivenRows, Rows
from streams.stages.poller.poll import PollOptions
from streams.store.db.database import NoLedger
from streams.store.ledger import entries, epochs
from streams.store.tables import outlines


@dataclass(frozen=True, kw_only=True, repr=False)
class PollReport:
    """What `streams run --once --json` prints."""

    feed: str
    outcome: str
    polls: int
    rows: int
    new: int
    changed: int
    unchanged: int
    deleted: int
    duplicates: int
    quarantined: int
    held: int
    conflicts: int
    deletes_held: int
    missing: int
    deletes_withheld: bool
    reasons: list[str]
    """Why a poll was held back, deletes were withheld, rows set aside, or a sink is behind."""
    needs_attention: bool
    """Whether the command would have exited with 3."""

    def __repr__(self) -> str:
        rare = ("duplicates", "quarantined", "held", "missing")
        names = ["new", "changed", "unchanged", "deleted", *(n for n in rare if getattr(self, n))]
        counts = ", ".join(f"{getattr(self, name):,} {name}" for name in names)
        outcome = "" if self.outcome == "finished" else f" ({self.outcome.replace('_', ' ')})"
        lines = [f"{self.feed}{outcome}: {self.rows:,} rows: {counts}", *self.reasons]
        return "\n  ".join(map(printable, lines))


def poll(
    feed_file: str | Path, *, allow_deletes: bool = False, connections: Connections | None = None
) -> PollReport:
    """Poll each scope once, through to the ledger, and then run the feed's sinks.

    A poll that fails raises `PollFailed`. For all else, look at the report's `needs_attention`.
    """
    return _run(load_feed(feed_file), choose_mode(connections), allow_deletes)


def push(
    feed: str | Path,
    rows: Rows,
    *,
    key: str | Sequence[str] | None = None,
    scope: str | None = None,
    allow_deletes: bool = False,
    connections: Connections | None = None,
) -> PollReport:
    """Make one poll of these rows, as `poll` does of a source. They are a whole snapshot.

    feed: a feed file, which needs no [source]. Or a name, for a feed with default settings.
    rows: a frame, a file's path, or an iterable of dicts.
    key: the key's field or fields. Only the first push to a name needs it.
    scope: whose rows these are, in a feed with [scopes].
    """
    mode, fields = choose_mode(connections), field_names(key)
    settings = _named(str(feed), fields, mode) if is_name(feed) else load_feed(feed)
    if fields and fields != settings.key:
        raise SettingsError(f"{feed}: its key is {list(settings.key)}: leave out `key`")
    if (scope is None) != (settings.scopes is None):
        need = "has scopes: name one with `scope`" if settings.scopes else "has no [scopes]"
        raise SettingsError(f"{settings.name} {need}")
    return _run(settings, mode, allow_deletes, GivenRows(settings, rows), scope)


def _named(name: str, key: tuple[str, ...], mode: Mode) -> Feed:
    """Make the settings of a feed that has no file."""
    known, is_empty = None, False
    with suppress(NoLedger), mode.open_database() as database:
        if known := outlines.load(database, name):
            is_empty = not any(entries.head_seqs(database, epochs.required(database, name)))
    if known and known.has_file:  # the rows would pass by its policy, its masks and its sinks
        raise SettingsError(f"{name} has a feed file: push to that, instead of to its name")
    if known and not (is_empty and key not in ((), known.key)):
        return known.feed(name)
    if not key:
        raise SettingsError(f'the first push to {name} needs its key, as in key="id"')
    try:
        feed = outlines.Outline(has_file=False, key=key).feed(name)
    except ValueError as error:
        raise SettingsError(str(error)) from None
    if known:  # no row ever had the earlier key, so it was mistyped
        begin_epoch(feed, mode, force=False, leave_cluster=None)
    return feed


def _run(
    feed: Feed,
    mode: Mode,
    allow_deletes: bool,
    source: Source | None = None,
    scope: str | None = None,
) -> PollReport:
    stop, began_at = threading.Event(), now_text()
    options = PollOptions(allow_deletes=allow_deletes)
    summary = run_once(feed, mode, options, stop, source=source, only_scope=scope)
    sinks = catch_up(((feed, sink) for sink in feed.sink), mode, stop, began_at)
    if not summary.complete and summary.outcome not in ("lost", "held_back"):
        raise PollFailed(f"{feed.name}: poll {summary.outcome}: {summary.cause}")
    if source and not summary.polls:
        raise PollFailed(f"{feed.name}: the rows were not taken: {'; '.join(summary.reasons)}")
    behind = [
        f"the sink {name} has not caught up: {why}" for (_, name), why in sinks.items() if why
    ]
    for reason in behind:
        log.warning("sink.behind", feed=feed.name, reason=reason)
    fields: dict[str, Any] = summary.as_json() | {
        "reasons": summary.reasons + behind,
        "needs_attention": summary.needs_attention or bool(behind),
    }
    return PollReport(**{name: fields[name] for name in PollReport.__dataclass_fields__})


def fingerprint(row: Mapping[str, Any], policy: Policy | None = None) -> str:
    """Return the fingerprint that a feed with this policy gives the row."""
    comparer = CompiledPolicy(policy or Policy())
    return comparer.fingerprint(comparer.view(parse(to_json(row)))).hex()
