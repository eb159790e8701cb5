"""Deltas and reports as a person reads them."""

from typing import TYPE_CHECKING

import msgspec

from streams.cli.output import brief, say
from streams.core.protocol.records import DeltaRecord
from streams.core.protocol.summary import Summary
from streams.core.rows.keys import key_label
from streams.queries.field_changes import Excerpt, field_changes, shortened
from streams.service.poll_log import HELD_BACK_ADVICE, WITHHELD_ADVICE

if TYPE_CHECKING:
    from streams.queries.net_changes import NetChange

STYLES = {"new": "green", "changed": "yellow", "deleted": "red"}
_REASONS_MAX = 10
_HELD_ADVICE = (
    "under a legal hold until `streams hold release`, or erased until `streams ledger erase --lift`"
)


def print_delta(delta: DeltaRecord) -> None:
    print_change(delta, f"v{delta.version} {brief(delta.polled_at)}")


def print_change(change: "DeltaRecord | NetChange", note: str) -> None:
    say(
        (f"{change.op:8}", STYLES[change.op]),
        (key_label(change.scope, change.key), "bold"),
        (f"  {note}", "dim"),
    )
    print_rows(change.before, change.after, change.changed_fields)


def print_rows(before: str | None, after: str | None, changed_fields: list[str]) -> None:
    """A new or deleted row, or else each changed field, with the part that differs in bold."""
    if before is None or after is None:
        say("        ", (shortened(after or before or ""), "dim"))
        return
    for change in field_changes(before, after, changed_fields):
        old, new = change.excerpts()
        say(f"        {change.path}: ", *_marked(old, "red"), " → ", *_marked(new, "green"))


def _marked(value: Excerpt, colour: str) -> list[tuple[str, str]]:
    if not any(value):
        return [("(absent)", colour)]
    return [(value.lead, colour), (value.differing, f"bold {colour}"), (value.trail, colour)]


def count_parts(summary: Summary) -> list[str | tuple[str, str]]:
    counts = msgspec.structs.asdict(summary.counts)
    shown = [name for name in counts if counts[name] or name in (*STYLES, "unchanged")]
    parts: list[str | tuple[str, str]] = []
    for name in shown:
        style = STYLES.get(name, "") if counts[name] else "dim"
        parts += [", " if parts else "", (f"{counts[name]:,} {name.replace('_', ' ')}", style)]
    scopes = f" in {summary.polls:,} scopes" if summary.polls != 1 else ""
    return [f"{summary.counts.rows:,} rows{scopes}: ", *parts]


def print_summary(summary: Summary) -> None:
    if summary.outcome == "not_modified" and not summary.counts.rows:
        say((summary.feed, "bold"), ": the source says that nothing changed")
    else:
        say((summary.feed, "bold"), ": ", *count_parts(summary))
    if summary.outcome == "held_back":
        say(("  held back", "bold yellow"), f": {HELD_BACK_ADVICE}")
    elif not summary.complete:
        say((f"  {summary.outcome}", "bold red"))
    for reason in summary.reasons[:_REASONS_MAX]:
        say("  ", (reason, "yellow"))
    if len(summary.reasons) > _REASONS_MAX:
        say(f"  and {len(summary.reasons) - _REASONS_MAX} more: --json lists them all")
    if summary.deletes_withheld:
        moving_key = summary.storm is not None and summary.storm.kind == "key"
        say(("  deletes withheld", "bold yellow"), "" if moving_key else f": {WITHHELD_ADVICE}")
    if summary.counts.held or summary.counts.deletes_held:
        say(("  held", "bold"), f": {_HELD_ADVICE}")
    if summary.storm:
        say(("  change storm", "bold yellow"), f": {summary.storm.message}")
