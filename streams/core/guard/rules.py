"""The guard's rules. Each looks at facts about one poll, and says why it applies, or nothing.

The first rule that applies decides. docs/guarantees.md lists them all, by these names.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from hashlib import blake2b
from typing import Annotated, NamedTuple, TypeVar

import msgspec

from streams.core.guard.columns import ColumnChanges, ColumnSettings
from streams.core.guard.deletes import Thresholds
from streams.core.protocol import storm
from streams.core.protocol.records import DeltaRecord, Quarantined
from streams.core.protocol.storm import SAMPLE_CHARS, SAMPLE_DELTAS, values_at
from streams.core.rows.canonical import parse
from streams.core.rows.paths import listed, named
from streams.core.rows.policy import Policy

FIELDS_MAX = 1000
_KEYS_SHOWN = 10
_EXAMPLES = 3
_VALUE_CHARS = 300
_Facts = TypeVar("_Facts")


class ChangeLimits(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The `[changes]` table of a feed file."""

    max_fraction: Annotated[float, msgspec.Meta(ge=0, le=1)]
    min_count: Annotated[int, msgspec.Meta(ge=0)] = 0


class Example(msgspec.Struct, frozen=True, kw_only=True):
    """One field of one row that would change. Each value is JSON, cut short; None is absence."""

    key: dict[str, str]
    before: str | None
    after: str | None


class ChangeTally:
    """Counts the new, changed and quarantined rows of a dry run."""

    def __init__(self) -> None:
        self.new = self.changed = self.quarantined = 0
        self.fields: Counter[str] = Counter()
        """In how many rows each field changes, for the first `FIELDS_MAX` fields that do."""
        self.values: dict[str, list[Example]] = {}
        self.new_keys: list[dict[str, str]] = []
        self.changed_keys: list[dict[str, str]] = []
        self.sample: list[DeltaRecord] = []
        self._sample_chars = 0

    @property
    def published(self) -> int:
        return self.new + self.changed + self.quarantined

    def add(self, record: DeltaRecord | Quarantined) -> None:
        if isinstance(record, Quarantined):
            self.quarantined += 1
            return
        keys = self.new_keys if record.op == "new" else self.changed_keys
        if len(keys) < _KEYS_SHOWN:
            keys.append(record.key)
        if record.before is None or record.after is None:
            self.new += 1
            return
        self.changed += 1
        for name in record.changed_fields:
            if name in self.fields or len(self.fields) < FIELDS_MAX:
                self.fields[name] += 1
        self._sample_chars += len(record.before) + len(record.after)
        if len(self.sample) < SAMPLE_DELTAS and self._sample_chars < SAMPLE_CHARS:
            self.sample.append(record)
        if wanted := [name for name in record.changed_fields if 0 < self.fields[name] <= _EXAMPLES]:
            before, after = parse(record.before.encode()), parse(record.after.encode())
            for name in wanted:
                old, new = _excerpts(values_at(before, name), values_at(after, name))
                example = Example(key=record.key, before=old, after=new)
                self.values.setdefault(name, []).append(example)


def row_mark(record: DeltaRecord | Quarantined) -> bytes:
    """Hash a row's key and content, by which an approval knows it again."""
    if isinstance(record, Quarantined):
        text = record.raw
    else:
        text = record.key_bytes + (record.fingerprint or "").encode()
    return blake2b(text, digest_size=12).hexdigest().encode()


def _excerpts(old: bytes, new: bytes) -> list[str | None]:
    """Give two JSON lists' items as text. Long ones begin shortly before they differ."""
    texts = [listed[1:-1].decode() for listed in (old, new)]
    same = next((at for at, (a, b) in enumerate(zip(*texts, strict=False)) if a != b), 0)
    start = same - 40 if same > _VALUE_CHARS - 40 else 0
    end = start + _VALUE_CHARS
    return ["…" * (start > 0) + text[start:end] + "…" * (len(text) > end) or None for text in texts]


class Verdict(NamedTuple):
    rule: str
    reason: str


def first_verdict(rules: Iterable[Callable[[_Facts], str | None]], facts: _Facts) -> Verdict | None:
    return next((Verdict(rule.__name__, why) for rule in rules if (why := rule(facts))), None)


@dataclass(kw_only=True)
class ChangeFacts:
    """What a poll would publish, apart from the rows that a person has approved."""

    policy: Policy
    settings: ColumnSettings
    limits: ChangeLimits | None = None
    renames: Mapping[str, str] = field(default_factory=dict)
    """`rename` under [transform]."""
    unmatched: Sequence[str] = ()
    """The names under `drop` and `mask` that no row has."""
    new_fields: Sequence[str] = ()
    """The poll's fields that the scope has not had."""
    columns: ColumnChanges = field(default_factory=ColumnChanges)
    part: str = ""
    """The part of an export that has those changes of columns, if the others do not."""
    versions: tuple[str, str] | None = None
    """The last accepted version of the file, and this one, if this one is older."""
    respelled: int = 0
    """How many missing keys are among the new ones in another spelling."""
    min_count: int = 0
    known: int = 0
    missing: int = 0
    tally: ChangeTally = field(default_factory=ChangeTally)


def unhidden_field(facts: ChangeFacts) -> str | None:
    if not (facts.unmatched and facts.new_fields):
        return None
    spellings = {name.casefold(): name for name in facts.new_fields}
    guesses = [
        f"`{name}` (the nearest field is `{spellings[nearest]}`)"
        for name in facts.unmatched
        for nearest in get_close_matches(name, spellings, n=1, cutoff=0)
    ]
    return (
        f"no row has {listed(guesses)}, which `drop` or `mask` names, and the scope has not had "
        f"{named(facts.new_fields)}. Correct the name under [transform], or approve the poll if "
        "these fields may be stored"
    )


def older_version(facts: ChangeFacts) -> str | None:
    if not facts.versions or not (facts.tally.published or facts.missing):
        return None
    return "the source gave an older version ({1}) than the last one ({0})".format(*facts.versions)


def lost_column(facts: ChangeFacts) -> str | None:
    lost = facts.columns.lost
    if not (lost and facts.settings.lost == "hold" and facts.tally.published):
        return None
    start = f"most known rows{_of_part(facts)} have a value in {named(lost)}, and now no row has"
    if renamed := storm.renamed(facts.tally.sample, lost, facts.new_fields):
        return f"{start}: {storm.rename_advice(renamed, facts.renames)}"
    beside = f", while {named(facts.new_fields)} is new" if facts.new_fields else ""
    return f"{start}{beside}. If that is meant, approve the poll"


def retyped_column(facts: ChangeFacts) -> str | None:
    retyped = facts.columns.retyped
    if not (retyped and facts.settings.retyped == "hold" and facts.tally.published):
        return None
    advice = storm.respelling_advice(list(retyped), facts.tally.sample, facts.policy)
    changes = ColumnChanges(retyped=retyped)
    advice = advice or "If that is meant, approve the poll"
    return f"{changes} in every row{_of_part(facts)}. {advice}"


def _of_part(facts: ChangeFacts) -> str:
    return f" of the part `{facts.part}`" if facts.part else ""


def added_column(facts: ChangeFacts) -> str | None:
    if not (facts.columns.added and facts.settings.added == "hold"):
        return None
    return f'{named(facts.columns.added)} is new, and `added` under [columns] is "hold"'


def respelled_keys(facts: ChangeFacts) -> str | None:
    if facts.respelled <= facts.min_count:
        return None
    return (
        f"{facts.respelled:,} missing keys have come back in another spelling, as when a "
        "spreadsheet strips zeros or changes case. Export them as they were, or approve the poll "
        "to delete the old keys and add the new"
    )


def mass_change(facts: ChangeFacts) -> str | None:
    limits, changed = facts.limits, facts.tally.changed
    if not limits or changed <= max(limits.min_count, limits.max_fraction * facts.known):
        return None
    start = (
        f"{changed:,} of {facts.known:,} known rows would change, and `max_fraction` under "
        f"[changes] is {limits.max_fraction}"
    )
    return storm.explain_held_back(start, changed, facts.policy, facts.tally.sample, facts.renames)


HOLD_BACK = (
    *(unhidden_field, older_version, lost_column, retyped_column),
    *(added_column, respelled_keys, mass_change),
)


@dataclass(kw_only=True)
class DeleteFacts:
    """What speaks for and against a snapshot as evidence that the keys it lacks are gone."""

    limits: Thresholds = field(default_factory=Thresholds)
    has_other_source: bool = False
    contradiction: str | None = None
    """How the source, a second read or a damaged record contradicts the snapshot."""
    rows: int = 0
    """How many records the source gave."""
    counts: Mapping[str, int] = field(default_factory=dict)
    """The source's numbers that matched its rows last time, by name."""
    parts_gone: Sequence[str] = ()
    unreadable: int = 0
    unreadable_before: int = 0
    uses_approval: bool = False
    is_empty: bool = False
    known: int | None = None
    """How many known keys are in the sample, if there is one."""
    missing: int = 0
    """How many of those the snapshot lacks."""
    scale: int = 1
    """How many keys each sampled key stands for."""
    lacks_ending: bool = False
    """Whether the last file's last rows are all missing, and are more than `min_count`."""


def other_source(facts: DeleteFacts) -> str | None:
    if not facts.has_other_source:
        return None
    return (
        "the source is not the one that the last poll read. If two feed files share this name, "
        "rename one. Otherwise the next poll may delete"
    )


def contradiction(facts: DeleteFacts) -> str | None:
    return facts.contradiction


def short_of_count(facts: DeleteFacts) -> str | None:
    for name, count in facts.counts.items():
        if count > facts.rows:
            return f"the source counts {count:,} rows at `{name}`, but gave {facts.rows:,}"
    return None


def part_gone(facts: DeleteFacts) -> str | None:
    return f"the part {named(facts.parts_gone)} has gone" if facts.parts_gone else None


def unreadable_rows(facts: DeleteFacts) -> str | None:
    if facts.unreadable <= facts.unreadable_before:
        return None
    return (
        f"{facts.unreadable} rows were unreadable or had no key, against "
        f"{facts.unreadable_before} in the last accepted poll"
    )


def no_sample(facts: DeleteFacts) -> str | None:
    if facts.known is not None:
        return None
    return "there is no sample of the known keys to judge this snapshot by"


def beyond_approval(facts: DeleteFacts) -> str | None:
    if not facts.uses_approval:
        return None
    return "the poll that uses an approval deletes no other key. The next poll judges these afresh"


def empty_snapshot(facts: DeleteFacts) -> str | None:
    return "the snapshot is empty" if facts.is_empty else None


def too_many_missing(facts: DeleteFacts) -> str | None:
    share, limits = facts.missing / (facts.known or 1), facts.limits
    if share <= limits.max_fraction or facts.missing * facts.scale <= limits.min_count:
        return None
    return (
        f"{'about ' * (facts.scale > 1)}{share:.0%} of the known keys are missing, and "
        f"`max_fraction` under [deletes] is {limits.max_fraction}"
    )


def missing_ending(facts: DeleteFacts) -> str | None:
    if not facts.lacks_ending:
        return None
    return (
        "the rows that ended the last file are missing, so this one may be cut. They are "
        "deleted once a file with other bytes lacks them too"
    )


BY_NUMBER = (empty_snapshot, too_many_missing, missing_ending)
"""The rules that `confirm_after` lifts: nothing is wrong with the snapshot but what it lacks."""
WITHHOLD = (
    *(other_source, contradiction, short_of_count, part_gone, unreadable_rows),
    *(no_sample, beyond_approval, *BY_NUMBER),
)
