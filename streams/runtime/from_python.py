"""`streams.poll` and `streams.fingerprint`."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from streams.core.errors import PollFailed
from streams.core.rows.canonical import parse
from streams.core.rows.policy import CompiledPolicy, Policy, fingerprint_in
from streams.feed.connections import Connections
from streams.feed.file import load_feed


@dataclass(frozen=True, kw_only=True)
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
    needs_attention: bool
    """Whether the command would have exited with 3."""


def poll(
    feed_file: str | Path, *, allow_deletes: bool = False, connections: Connections | None = None
) -> PollReport:
    """One poll of each scope, through to the ledger. A poll that fails raises `StreamsError`."""
    from streams.modes import choose_mode
    from streams.runtime.pipeline import run_once
    from streams.stages.poller.poll import PollOptions

    feed, options = load_feed(feed_file), PollOptions(allow_deletes=allow_deletes)
    summary = run_once(feed, choose_mode(connections), options, threading.Event())
    if not summary.complete and summary.outcome not in ("lost", "held_back"):
        raise PollFailed(f"{feed.name}: poll {summary.outcome}: {summary.cause}")
    found: dict[str, Any] = summary.as_json() | {"needs_attention": summary.needs_attention}
    return PollReport(**{name: found[name] for name in PollReport.__dataclass_fields__})


def fingerprint(row: Mapping[str, Any], policy: Policy | None = None) -> str:
    """The fingerprint that a feed with this policy gives the row."""
    from streams.sources.formats.values import to_json

    comparer = CompiledPolicy(policy or Policy())
    return fingerprint_in(comparer.digest(comparer.view(parse(to_json(row)))))
