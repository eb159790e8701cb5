"""Help with what a person types: the keys near a typed one, and a feed's fields and scopes."""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from functools import partial

import msgspec

from streams.core.errors import SettingsError
from streams.core.protocol.delta_filter import DeltaFilter, with_parents
from streams.core.protocol.records import PartitionId
from streams.core.rows.paths import EACH
from streams.queries.changes import changes
from streams.queries.columns import columns
from streams.queries.field_changes import leaves
from streams.store.db.database import Database
from streams.store.ledger import blocks, entries, lineage
from streams.store.ledger.epochs import Epoch
from streams.store.tables import scopes

BLOCKS_SEARCHED = 128
"""For a near key: the oldest blocks that hold a new row of its scope."""
_NEAR_KEYS_MAX = 20
_CHARACTERS_MAX = 100
_FIELDS_MAX = 500
_ROWS_SAMPLED = 20
_SPELLINGS: tuple[Callable[[str], str], ...] = (
    *(str.strip, str.upper, str.lower, str.title, lambda text: " ".join(text.split())),
    *(partial(unicodedata.normalize, form) for form in ("NFC", "NFD", "NFKC")),
)


class Key(msgspec.Struct, frozen=True):
    scope: str
    key: dict[str, str]


class NearKeys(msgspec.Struct, frozen=True):
    items: list[Key]
    whole: bool
    """False if there may be more: only so many are listed, from only so much of the ledger."""


def near_keys(database: Database, epoch: Epoch, scope: str, parts: dict[str, str]) -> NearKeys:
    """Find the keys that have these parts, but for blanks, punctuation, case, accents and zeros."""
    wanted = {name: _folded(text) for name, text in parts.items() if text}
    spans, stable = _with_new_rows(database, epoch, scope), _stable_characters(parts.values())
    by_partition = defaultdict(list)
    for partition, span in spans[:BLOCKS_SEARCHED]:
        by_partition[partition].append(span)
    searched = (
        key
        for partition, oldest_first in by_partition.items()
        for span in blocks.joined(oldest_first)
        for key in blocks.keys_with(database, partition, span, stable)
    )
    respelled = (
        (scope, key)
        for key in ({name: spell(text) for name, text in parts.items()} for spell in _SPELLINGS)
        if entries.knows(database, epoch.feed, scope, key)
    )
    near: list[Key] = []
    for source in (respelled, searched):
        for candidate in (Key(*pair) for pair in source):
            is_near = all(_folded(candidate.key.get(name, "")) == wanted[name] for name in wanted)
            in_scope = not scope or _folded(scope) == _folded(candidate.scope)
            if is_near and in_scope and candidate not in near:
                if len(near) == _NEAR_KEYS_MAX:
                    return NearKeys(near, whole=False)
                near.append(candidate)
    return NearKeys(near, whole=len(spans) <= BLOCKS_SEARCHED)


def _with_new_rows(
    database: Database, epoch: Epoch, scope: str
) -> list[tuple[PartitionId, blocks.Span]]:
    """List the blocks with new rows, oldest first. A scope that was spelled right narrows them."""
    is_known = bool(scope) and scope in scopes.polled(database, epoch)
    only = DeltaFilter(ops=("new",), scope=scope if is_known else None)
    spans = [
        (partition, span)
        for one in lineage.of(database, epoch)
        for partition in one.partition_ids
        for span in blocks.spans(database, partition, entries.head(database, partition).seq, only)
    ]
    return sorted(spans, key=lambda pair: (pair[0].epoch, pair[1].after))


def _folded(text: str) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", text).casefold())).lstrip("0")


def _stable_characters(parts: Iterable[str]) -> str:
    """Return the characters that every spelling has, as a database lowers them."""

    def is_stable(c: str) -> bool:
        return c.isalnum() and (c.isascii() or c.upper() == _folded(c) == c)

    stable = ("".join(filter(is_stable, unicodedata.normalize("NFKC", part))) for part in parts)
    return "".join(part.lstrip("0") for part in stable).lower()[:_CHARACTERS_MAX]


def field_names(database: Database, epoch: Epoch) -> list[str]:
    """List the feed's columns but for its key. The latest rows stand in until a poll notes them."""
    known = (one.field for one in columns(database, epoch) if one.type != "object")
    names = [name for name in known if not name.endswith(f".{EACH}")]
    if not names:
        deltas = changes(database, epoch, limit=_ROWS_SAMPLED).items
        names = [path for one in deltas for path, _ in leaves(one.after or one.before or "{}")]
    return [name for name in dict.fromkeys(names) if name not in epoch.key_fields][:_FIELDS_MAX]


def check_fields(database: Database, epoch: Epoch, names: Iterable[str]) -> None:
    """Refuse a field that the feed does not have and that never changed: it would match nothing."""
    known = field_names(database, epoch)
    every = [*known, *epoch.key_fields, *(one.field for one in columns(database, epoch))]
    for name in set(names).difference(with_parents(every)):
        if _matches_nothing(database, epoch, DeltaFilter(ops=("changed",), fields=(name,))):
            advice = _suggestion(name, known) or "see its columns"
            raise SettingsError(f"the feed has no field {name!r}: {advice}")


def check_scope(database: Database, epoch: Epoch, scope: str) -> None:
    """Refuse a scope that was never polled: it would match nothing."""
    known = list(scopes.polled(database, epoch))
    if scope not in known and _matches_nothing(database, epoch, DeltaFilter(scope=scope)):
        advice = _suggestion(scope, known) or "see its scopes"
        raise SettingsError(f"the feed has polled no scope {scope!r}: {advice}")


def _matches_nothing(database: Database, epoch: Epoch, only: DeltaFilter) -> bool:
    page = changes(database, epoch, only, limit=1)
    return not (page.items or page.next)


def _suggestion(typed: str, known: list[str]) -> str | None:
    by_case = {name.rpartition(".")[2].casefold(): name for name in known}
    by_case |= {name.casefold(): name for name in known}
    near = get_close_matches(typed.casefold(), by_case, n=1)
    return f"did you mean {by_case[near[0]]!r}?" if near else None
