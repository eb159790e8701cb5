"""What two reads of a source say of its fields: which make the key, and which are noise."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import combinations, islice
from math import prod
from typing import Any

from streams.core.errors import BadRow
from streams.core.protocol.storm import NEARLY_ALL, Pair, Setting, quieting, values_at
from streams.core.rows.canonical import encode
from streams.core.rows.instants import read_instant
from streams.core.rows.keys import part_text
from streams.core.rows.policy import Policy, changed_fields

Row = dict[str, Any]
Key = tuple[str, ...]
_PARTS_MAX = 5
_CANDIDATES_MAX = 14
_FIELDS_MAX = 300
_ROWS_TELLING_MIN = 5
"""Fewer rows agree by chance, so they cannot tell against a field that is named as a key."""
_FINALISTS_MAX = 12
_ROWS_COMPARED = 2000
_ROWS_TRIED_MAX = 3_000_000
_FILLED = 0.98
_IDENTIFYING = {"id", "uuid", "guid", "key", "pk", "sku", "isbn", "symbol", "ticker", "slug"}
_CODED = {"code", "number", "no", "nr", "num", "ref", "reference", "identifier", "iso", "ean"}
_NAMING = {"name", "title", "email", "url", "date", "day", "year", "month", "period", "type"}
_MEASURES = {
    *("price", "amount", "rate", "total", "count", "qty", "quantity", "value", "stock", "score"),
    *("balance", "cost", "population", "available", "rank", "lat", "lon", "lng", "latitude"),
    *("longitude", "capacity", "status", "description", "notes", "temperature", "views"),
}
_NOISE = re.compile(
    r"\b(e ?tag|nonce|(request|trace|export|run|batch) id|last (seen|checked|synced)|as of"
    r"|(fetch|retriev|scrap|export|generat|extract|download|load|sync|poll|ingest)ed)\b"
)
_POSITIONAL = re.compile(
    r"(.* )?(object ?id|ogc fid|fid|oid|row ?(id|num|number|no)|index|unnamed 0)|column 1|row|"
)
_FRACTION = re.compile(r"[-+$€£]?[\d,]*[.,]\d+")


@dataclass
class Proposal:
    key: Key
    repeats: int = 0
    """Rows that share their key with another, different row."""
    tested: bool = False
    """Whether the reads differed, and so could show that the key is stable."""
    kept: float = 1.0
    """The share of the keys of the smaller read that the other has too."""
    others: list[Key] = field(default_factory=list)
    unstable: list[str] = field(default_factory=list)
    """Fields that are unique in each read, but name other rows in the next."""
    policy: dict[Setting, list[str]] = field(default_factory=dict)
    suspects: list[str] = field(default_factory=list)
    """Fields that may be noise. Ignoring them could hide a change, so that is left to the user."""


class _Read:
    """One read's distinct rows, and by path the text that each would give as a key part."""

    def __init__(self, rows: Sequence[Row]) -> None:
        by_text = {encode(row): row for row in rows}
        self.texts, self.rows = by_text.keys(), list(by_text.values())
        self.rows_tried = 0
        self.columns: dict[str, list[str | None]] = {}
        for index, row in enumerate(self.rows):
            for path, text in _leaves(row):
                if path not in self.columns and len(self.columns) < _FIELDS_MAX:
                    self.columns[path] = [None] * len(self.rows)
                if path in self.columns:
                    self.columns[path][index] = text

    def keys(self, key: Key) -> Iterator[tuple[str | None, ...]]:
        return zip(*(self.columns[path] for path in key), strict=True)

    def repeats(self, key: Key) -> int:
        keys = [parts for parts in self.keys(key) if None not in parts and any(parts)]
        return len(keys) - len(set(keys))

    def is_unique(self, key: Key) -> bool:
        """Say whether no key repeats. It stops at the first, since thousands may be tried."""
        keys, seen, count = self.keys(key), set[tuple[str | None, ...]](), 0
        while some := list(islice(keys, 250)):
            whole = [parts for parts in some if None not in parts and any(parts)]
            seen.update(whole)
            self.rows_tried += len(some)
            if len(seen) < (count := count + len(whole)):
                return False
        return True

    def is_filled(self, path: str) -> bool:
        """But for a row of totals, or a few bad rows."""
        empty = sum(not text for text in self.columns.get(path, [None] * len(self.rows)))
        return empty <= max((1 - _FILLED) * len(self.rows), len(self.rows) > 3)


def _leaves(row: Row, above: str = "") -> Iterator[tuple[str, str]]:
    for name, value in row.items():
        if type(value) is dict:
            yield from _leaves(value, f"{above}{name}.")
        elif value is not None and type(value) is not list and name and name != "*":
            yield above + name, part_text(value, name)


def _is_measure(path: str, values: Sequence[str | None]) -> bool:
    words = words_of(path).split()
    if words and words[-1] in _IDENTIFYING | _CODED:
        return False
    return not _MEASURES.isdisjoint(words) or any(_FRACTION.fullmatch(v or "") for v in values[:50])


def _cost(path: str, values: Sequence[str | None], position: int) -> float:
    """How unlike a key part a field looks. Earlier and shallower fields win ties."""
    words = words_of(path).split() or [""]
    some = [text for text in values[:50] if text]
    if is_noise(path, values):
        cost = 15.0
    elif _is_measure(path, values) or {"updated", "modified", "changed"} & set(words):
        cost = 20
    elif words[-1] in _IDENTIFYING or words[0] == "id":
        cost = 1 if len(words) == 1 else 1.1
    elif words[-1] in _CODED or (len(words[-1]) > 5 and words[-1].endswith(("id", "code"))):
        cost = 1.4
    elif not _NAMING.isdisjoint(words):
        cost = 2.5
    elif position and all(text.lstrip("-").isdigit() for text in some):
        cost = 9
    else:
        cost = 3.5 if position else 2.5
    long = 4 if any(len(text) > 80 for text in some) else 0
    return cost + long + 0.05 * path.count(".") + min(position, 40) * 0.005


def propose(old_rows: Sequence[Row], new_rows: Sequence[Row], key: Key = ()) -> Proposal | None:
    """Propose a key, unless one is given, and a policy. None if no field is in nearly every row."""
    new = _Read(new_rows)
    old = new if old_rows == new_rows else _Read(old_rows)
    tested = old.texts != new.texts
    proposal = Proposal(key) if key else _choose_key(old, new, tested)
    if proposal is None or not all(p in read.columns for p in proposal.key for read in (old, new)):
        return None
    proposal.tested, proposal.repeats = tested, new.repeats(proposal.key)
    matches = _matches(old, new, proposal.key)
    proposal.kept = len(matches) / min(len(set(read.keys(proposal.key))) for read in (old, new))
    _find_noise(proposal, old, new, matches[:: len(matches) // _ROWS_COMPARED + 1])
    return proposal


def _choose_key(old: _Read, new: _Read, tested: bool) -> Proposal | None:
    costs = {
        path: _cost(path, values, position)
        for position, (path, values) in enumerate(new.columns.items())
        if old.is_filled(path) and new.is_filled(path) and path in old.columns
    }
    if not costs:
        return None
    variety = {path: len(set(new.columns[path])) for path in costs}
    singles: list[Key] = [
        (path,) for path in costs if new.is_unique((path,)) and old.is_unique((path,))
    ]
    parts = [p for p in sorted(costs, key=costs.__getitem__) if variety[p] > 1]
    parts = [path for path in parts if (path,) not in singles][:_CANDIDATES_MAX]
    composites = [k for size in range(2, _PARTS_MAX + 1) for k in combinations(parts, size)]

    def cost(key: Key) -> float:
        return sum(costs[path] for path in key)

    finalists = sorted(singles, key=cost)[:_FINALISTS_MAX]
    unique: list[Key] = []
    for key in sorted(composites, key=cost):
        if len(unique) == 4 or new.rows_tried > _ROWS_TRIED_MAX:
            break
        if prod(map(variety.__getitem__, key)) < _FILLED * len(new.rows):
            continue
        minimal = not any(set(other) <= set(key) for other in unique)
        if minimal and new.is_unique(key) and old.is_unique(key):
            unique.append(key)
    # A sound id with a few clashes beats a key that is unique by accident.
    few = max(1, (1 - _FILLED) * len(new.rows))
    nearly: list[Key] = [
        (p,) for p in parts if costs[p] < 2 and new.repeats((p,)) <= few < len(new.rows) / 10
    ]
    finalists = sorted(finalists + unique + nearly, key=lambda k: cost(k) + 4 * (k in nearly))
    if not finalists:
        return Proposal((max(costs, key=lambda path: (variety[path], -costs[path])),))
    agreement = {key: _agreement(old, new, key) if tested else 1 for key in finalists}
    if len(new.rows) < _ROWS_TELLING_MIN and cost(finalists[0]) < 2:
        agreement = dict.fromkeys(finalists, 1)
    stable = [key for key in finalists if agreement[key] >= 0.8 * max(agreement.values())]
    best, *others = (tuple(path for path in new.columns if path in key) for key in stable)
    unstable = [key[0] for key in singles if key in agreement and key not in stable]
    plausible = [key for key in others if cost(key) < 9][:3]
    return Proposal(best, others=plausible, unstable=[p for p in unstable if costs[p] < 20])


def _matches(old: _Read, new: _Read, key: Key) -> list[tuple[int, int]]:
    """Pair the two reads' rows by key. As in a poll, the first row with a key wins."""
    before, after = (
        {parts: at for at, parts in reversed(list(enumerate(read.keys(key)))) if None not in parts}
        for read in (old, new)
    )
    return [(before[parts], at) for parts, at in after.items() if parts in before]


def _agreement(old: _Read, new: _Read, key: Key) -> float:
    """How much of the source stays the same under a key. A row's number matches the wrong rows."""
    matches = _matches(old, new, key)
    some = matches[:: len(matches) // _ROWS_COMPARED + 1]
    score = 0.0
    for path in old.columns.keys() & new.columns.keys():
        was, now = old.columns[path], new.columns[path]
        same = sum(was[before] == now[after] for before, after in some) / max(len(some), 1)
        # Values that most rows share agree by chance.
        chance = sum(n * n for n in Counter(now[:1000]).values()) / len(now[:1000]) ** 2
        score += max(same - chance, 0) if len(new.rows) > 1 else same
    return score * len(matches)


def _find_noise(proposal: Proposal, old: _Read, new: _Read, matches: list[tuple[int, int]]) -> None:
    differences: defaultdict[str, list[Pair]] = defaultdict(list)
    for before, after in ((old.rows[i], new.rows[j]) for i, j in matches):
        for path in changed_fields(before, after):
            differences[path].append((values_at(before, path), values_at(after, path)))
    for path, pairs in differences.items():
        setting, values = quieting(pairs, Policy()), new.columns.get(path, [])
        if setting == "ignore":
            reshaped = all(b"[]" in pair for pair in pairs)
            if reshaped or len(pairs) < NEARLY_ALL * len(matches):
                continue
            if not (is_noise(path, values) or _is_stamp(path, values, proposal, len(matches))):
                proposal.suspects += [path] if len(matches) > 2 else []
                continue
        proposal.policy.setdefault(setting, []).append(path)
    proposal.suspects += [
        path
        for path, values in new.columns.items()
        if not proposal.tested and path not in proposal.key and is_noise(path, values)
    ]


def _is_time(text: str) -> bool:
    """Say whether it is a time or a date. A number is none, unless it reads like 20260511."""
    if re.fullmatch(r"20\d\d(0\d|1[012])[0-3]\d", text):
        return True
    if not re.search(r"\d[-/:., ].*[-/:., ]|:", text):
        return False
    with suppress(BadRow):
        if read_instant(text, "dmy"):
            return True
    return bool(read_instant(text, "mdy"))


def _is_stamp(path: str, values: Sequence[str | None], proposal: Proposal, rows: int) -> bool:
    """Say whether a field that changed in nearly every row is a time, a token or an id."""
    some = [text for text in values[:50] if text]
    if rows < 3 or not some or _is_measure(path, values):
        return False
    if path in proposal.unstable and _cost(path, values, 1) < 2:
        return True
    try:
        times = all(_is_time(text) for text in some)
    except BadRow:
        times = False
    tokens = all(re.fullmatch(r"(?=.*\d)(?=.*[A-Za-z])\S{16,}", text) for text in some)
    stamps = bool({"timestamp", "ts", "updated", "modified"} & set(words_of(path).split()))
    return times or tokens or stamps


def words_of(path: str) -> str:
    """Give a field's own name as words in lower case."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", path.rpartition(".")[2])
    return " ".join(re.findall(r"[^\W_]+", spaced.lower()))


def is_noise(path: str, values: Sequence[str | None]) -> bool:
    """Say whether a field looks like a stamp of the export, or like the row's position in it."""
    words = words_of(path)
    by_name = _NOISE.search(words) or _POSITIONAL.fullmatch(words)
    return bool(by_name) or any(".fid-" in (text or "") for text in values[:5])
