"""A delta as a subscriber receives it."""

from collections.abc import Mapping
from dataclasses import dataclass, make_dataclass
from datetime import datetime
from typing import Any, Literal, cast

import msgspec

from streams.core.errors import SettingsError
from streams.core.protocol.messages import Document
from streams.core.protocol.records import DeltaRecord, delta_object
from streams.core.rows.canonical import decode_exact, encode_exact
from streams.core.rows.instants import time_text


@dataclass(frozen=True, slots=True, kw_only=True)
class Delta:
    """One row that is new, changed or deleted. Numbers in its rows are `int` or `Decimal`."""

    feed: str
    epoch: int
    scope: str
    """Empty in a feed without scopes."""
    key: dict[str, str]
    """Each key field's name and its text."""
    op: Literal["new", "changed", "deleted"]
    version: int
    """Counts this key's deltas from 1, across deletes."""
    partition: int
    seq: int
    """Counts this partition's deltas from 1."""
    id: str
    """A hash of the content, and so a good idempotency key."""
    before: dict[str, Any] | None
    after: dict[str, Any] | None
    changed_fields: list[str]
    fingerprint: str | None
    previous_fingerprint: str | None
    policy_id: str
    poll_id: str
    polled_at: datetime
    source_offset: int
    order: str | None
    document: Document | None
    erased: bool = False
    """Whether the row was erased on a legal order, so that its rows hold only the key."""

    def to_json(self) -> str:
        """Return one line of JSON, with the fields that `tail --json` prints and every digit."""
        fields = {name: getattr(self, name) for name in DeltaRecord.__struct_fields__}
        fields["polled_at"] = time_text(self.polled_at)
        for name in ("before", "after"):
            fields[name] = None if fields[name] is None else encode_exact(fields[name]).decode()
        erased = {"erased": True} if self.erased else {}
        return encode_exact(delta_object(DeltaRecord(**fields)) | erased).decode()

    @classmethod
    def from_json(cls, text: str | bytes | Mapping[str, Any]) -> "Delta":
        """Read what `to_json` or `tail --json` wrote, or a webhook's `data`, parsed or not."""
        try:
            fields = decode_exact(encode_exact(text) if isinstance(text, Mapping) else text)
            absent = {"order": None, "document": None}
            return msgspec.convert(absent | msgspec.convert(fields, dict[str, Any]), cls)
        except (msgspec.MsgspecError, TypeError, ValueError, RecursionError) as error:
            raise SettingsError(f"this is not the JSON of a delta: {error}") from None


_Unfrozen = make_dataclass("_Unfrozen", list(Delta.__annotations__), slots=True)
"""Has the slots of a `Delta`, and is filled three times as fast as a frozen class can be."""


def public(record: DeltaRecord) -> Delta:
    delta: Any = _Unfrozen(*msgspec.structs.astuple(record), record.erased)
    delta.before = record.before and decode_exact(record.before)
    delta.after = record.after and decode_exact(record.after)
    delta.polled_at = datetime.fromisoformat(record.polled_at)
    delta.__class__ = Delta
    return cast(Delta, delta)
