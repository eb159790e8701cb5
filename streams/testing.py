"""Deltas for a subscriber's own tests, made without a feed."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from streams.core.errors import SettingsError
from streams.core.protocol.records import DeltaRecord, row_hash
from streams.core.rows.canonical import parse
from streams.core.rows.instants import time_text
from streams.core.rows.keys import part_text
from streams.core.rows.policy import CompiledPolicy, Policy, changed_fields
from streams.delivery.subscribers.delta import Delta, public
from streams.sources.formats.values import to_json

__all__ = ["delta"]


def delta(
    *,
    key: Mapping[str, Any],
    before: Mapping[str, Any] | None = None,
    after: Mapping[str, Any] | None = None,
    feed: str = "test",
    scope: str = "",
    version: int | None = None,
    seq: int = 1,
    polled_at: datetime = datetime(2000, 1, 1, tzinfo=UTC),
    policy: Policy | None = None,
) -> Delta:
    """Make the delta that a feed would give for a row that was `before` and is now `after`.

    Leave out `before` for a new row, and `after` for a deleted one. As in a real delta, key parts
    become text and numbers `int` or `Decimal`. The same arguments give the same `id`.
    """
    comparer = CompiledPolicy(policy or Policy())
    old, new = (None if row is None else to_json(row) for row in (before, after))
    old_print, new_print = (
        comparer.fingerprint(comparer.view(parse(row))).hex() if row else None for row in (old, new)
    )
    if old_print == new_print:
        raise SettingsError("a delta needs `before`, `after`, or two rows that differ")
    fields = changed_fields(comparer.view_of(old), comparer.view_of(new)) if old and new else []
    record = DeltaRecord(
        feed=feed,
        epoch=1,
        scope=scope,
        key={name: part_text(part, name) for name, part in parse(to_json(key)).items()},
        op="new" if old is None else "deleted" if new is None else "changed",
        version=version or (1 if old is None else 2),
        partition=0,
        seq=seq,
        id="",
        before=old.decode() if old else None,
        after=new.decode() if new else None,
        changed_fields=fields,
        fingerprint=new_print,
        previous_fingerprint=old_print,
        policy_id=comparer.id.hex(),
        poll_id="test",
        polled_at=time_text(polled_at.replace(tzinfo=polled_at.tzinfo or UTC)),
        source_offset=0,
    )
    record.id = record.id_with(row_hash(record.before), row_hash(record.after))
    return public(record)
