"""Change storms: polls in which nearly every row changes, and what is behind them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from hashlib import sha256
from typing import Any, Literal

import msgspec

from streams.core.protocol.records import Counts, DeltaRecord
from streams.core.rows.canonical import decode_value, encode
from streams.core.rows.paths import listed, locate, named
from streams.core.rows.policy import CompiledPolicy, Policy

NEARLY_ALL = 0.9
SAMPLE_DELTAS = 100
SAMPLE_CHARS = 8 << 20
"""An explanation looks at no more deltas than this, nor goes on past this much of their rows."""
_ROWS_MIN = 5
_FIELDS_SHOWN = 8
_VALUE_BYTES_MAX = 1 << 20
Setting = Literal["ignore", "unordered", "numbers", "timestamps"]
_RESPELLINGS: tuple[Setting, ...] = ("unordered", "numbers", "timestamps")
Pair = tuple[bytes, bytes]
"""One field's values in two versions of a row, each as a JSON list. An empty one is absence."""
_ABSENT = b"[]"
_EMPTY = (_ABSENT, b"[null]", b'[""]')


class Storm(msgspec.Struct, frozen=True, kw_only=True):
    kind: Literal["fields", "columns", "key"]
    fields: list[str]
    message: str


def is_storm(counts: Counts) -> bool:
    return _nearly_all_changed(counts) or _nearly_all_replaced(counts)


def _nearly_all_changed(counts: Counts) -> bool:
    return counts.changed >= max(_ROWS_MIN, NEARLY_ALL * (counts.changed + counts.unchanged))


def _nearly_all_replaced(counts: Counts) -> bool:
    admitted = counts.new + counts.changed + counts.unchanged
    gone = counts.deleted + counts.missing
    return counts.new >= max(_ROWS_MIN, NEARLY_ALL * admitted) and gone >= counts.new / 2


def explain(
    counts: Counts, key: Sequence[str], policy: Policy, sample: Iterable[DeltaRecord]
) -> Storm | None:
    """`sample` holds some of the poll's deltas. It is read only if there is a storm."""
    if _nearly_all_replaced(counts):
        share = counts.new / (counts.new + counts.changed + counts.unchanged)
        message = (
            f"{share:.0%} new, and {counts.deleted + counts.missing:,} known keys are gone: the "
            f"key {named(key)} seems to change from poll to poll. `streams init OLD NEW` finds "
            "a stable one in two exports, and `streams epoch new` moves the feed to it"
        )
        return Storm(kind="key", fields=list(key), message=message)
    if not _nearly_all_changed(counts):
        return None
    start = f"{counts.changed / (counts.changed + counts.unchanged):.0%} changed"
    return _of_fields(start, counts.changed, policy, sample, None)


def explain_held_back(
    start: str,
    changed: int,
    policy: Policy,
    sample: Iterable[DeltaRecord],
    renames: Mapping[str, str],
) -> str:
    """Go on from `start` to say which fields a held-back poll would change, and what to do."""
    storm = _of_fields(start, changed, policy, sample, renames)
    return storm.message if storm else start


def _differences(
    sample: Iterable[DeltaRecord], paths: Sequence[str] = ()
) -> tuple[dict[str, list[Pair]], Counter[frozenset[str]]]:
    """Give the old and new values of some fields, or of those that changed.

    Also counts how often each set of fields changed together.
    """
    pairs: defaultdict[str, list[Pair]] = defaultdict(list)
    shapes: Counter[frozenset[str]] = Counter()
    room = SAMPLE_CHARS
    for delta in sample:
        if delta.before and delta.after:
            shapes[frozenset(delta.changed_fields)] += 1
            wanted = paths or delta.changed_fields
            olds, news = (_brief_values(row, wanted) for row in (delta.before, delta.after))
            for path, old, new in zip(wanted, olds, news, strict=True):
                pairs[path].append((old, new))
            if (room := room - len(delta.before) - len(delta.after)) < 0:
                break
    return pairs, shapes


def _brief_values(row: str, paths: Sequence[str]) -> list[bytes]:
    """Give a row's values at each path. A hash stands for a long one, which is not kept."""
    values = map(partial(values_at, decode_value(row)), paths)
    return [
        text if len(text) <= _VALUE_BYTES_MAX else encode([sha256(text).hexdigest()])
        for text in values
    ]


def values_at(row: dict[str, Any], path: str) -> bytes:
    return encode([container[index] for container, index in locate(row, path)])


def quieting(pairs: Sequence[Pair], policy: Policy) -> Setting:
    """The mildest setting under which nearly all of a field's differences are none."""
    for setting in _RESPELLINGS:
        named: dict[str, Any] = {setting: ("values.*",)}
        comparer = CompiledPolicy(
            Policy(decimal=policy.decimal, date_order=policy.date_order, **named)
        )
        views = (
            [comparer.view({"values": decode_value(side)}, strict=False) for side in pair]
            for pair in pairs
        )
        if sum(encode(old) == encode(new) for old, new in views) >= NEARLY_ALL * len(pairs):
            return setting
    return "ignore"


def toml_text(text: str) -> str:
    """JSON's strings are TOML's too, once all that does not print is escaped."""
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in encode(text).decode())


def toml_name(name: str) -> str:
    return name if re.fullmatch("[A-Za-z0-9_-]+", name) else toml_text(name)


def setting_line(setting: str, names: Iterable[str]) -> str:
    return f"{setting} = [{', '.join(map(toml_text, names))}]"


def renamed(sample: Iterable[DeltaRecord], lost: list[str], added: Sequence[str]) -> dict[str, str]:
    """Give, for each lost field whose values an added one has, the name of that one."""
    return _find_renames(lost, added, _differences(sample, [*lost, *added[:SAMPLE_DELTAS]])[0])


def rename_advice(new_names: Mapping[str, str], renames: Mapping[str, str]) -> str:
    """Say how to give fields their old names back, beside the feed's other `renames`."""
    wanted = {**renames, **{new: old for old, new in new_names.items()}}
    entries = (f"{toml_name(name)} = {toml_text(old)}" for name, old in wanted.items())
    events = listed([f"`{old}` was renamed to `{new}`" for old, new in new_names.items()])
    line = f"rename = {{ {', '.join(entries)} }}"
    return f"{events}. To keep the old name, put under [transform]: {line}"


def respelling_advice(fields: list[str], sample: Iterable[DeltaRecord], policy: Policy) -> str:
    """Say under which setting these fields' changes would be none, if there is one."""
    pairs, _ = _differences(sample, fields)
    advice = _advice([path for path in fields if path in pairs], pairs, policy)
    return advice[:1].upper() + advice[1:]


def _of_fields(
    start: str,
    changed: int,
    policy: Policy,
    sample: Iterable[DeltaRecord],
    renames: Mapping[str, str] | None,
) -> Storm | None:
    """`renames` are given for a poll that is held back, and that can still be put right."""
    pairs, shapes = _differences(sample)
    if not pairs:
        return None
    sampled = shapes.total()
    basis = f" (in a sample of {sampled})" if sampled < changed else ""
    fields = sorted(path for path in pairs if len(pairs[path]) >= NEARLY_ALL * sampled)
    if not fields:
        fields = sorted(pairs, key=lambda path: -len(pairs[path]))[:3]
        message = f"{start}, in no one field; most often in {named(fields)}{basis}"
        return Storm(kind="fields", fields=fields, message=message)
    added = [path for path in fields if all(old == _ABSENT != new for old, new in pairs[path])]
    dropped = [path for path in fields if all(new == _ABSENT for _, new in pairs[path])]
    if added or dropped:
        new_names = _find_renames(dropped, added, pairs)
        plainly_new = [path for path in added if path not in new_names.values()]
        events = [f"`{old}` was renamed to `{new}`" for old, new in new_names.items()]
        others = [f"`{path}` was added" for path in plainly_new]
        others += [f"`{path}` was dropped" for path in dropped if path not in new_names]
        if renames is None:
            told = f"{listed(events + others)}. Later polls will not repeat this"
        else:
            others += [f"`{path}` changed" for path in fields if path not in added + dropped]
            advice = _advice(
                [path for path in fields if path not in dropped], pairs, policy, plainly_new
            )
            steps = [listed(others), advice, new_names and rename_advice(new_names, renames)]
            told = "; ".join(step for step in steps if step)
        return Storm(
            kind="columns", fields=sorted(added + dropped), message=f"{start}: the column {told}"
        )
    only = sum(count for shape, count in shapes.items() if shape <= set(fields))
    share = "all" if only == sampled else f"{only / sampled:.0%} of them"
    message = f"{start}, {share} only in {named(fields)}{basis}"
    advice = _advice(fields, pairs, policy)
    return Storm(
        kind="fields", fields=fields, message=f"{message}: {advice}" if advice else message
    )


def _find_renames(
    lost: list[str], added: Sequence[str], pairs: dict[str, list[Pair]]
) -> dict[str, str]:
    new_names: dict[str, str] = {}
    for old_name in lost:
        was = Counter(old for old, _ in pairs.get(old_name, ()) if old not in _EMPTY)
        kept = {
            name: (was & Counter(new for _, new in pairs.get(name, ()))).total()
            for name in added
            if name not in new_names.values()
        }
        if kept and kept[best := max(kept, key=kept.__getitem__)] > was.total() / 2:
            new_names[old_name] = best
    return new_names


def _advice(
    fields: list[str], pairs: dict[str, list[Pair]], policy: Policy, new: Sequence[str] = ()
) -> str:
    """Give the settings that would quiet these fields. Only the `new` ones may be ignored."""
    if len(fields) > _FIELDS_SHOWN:
        return "check that the source and the key are the ones you mean"
    by_setting = defaultdict(list)
    for path in fields:
        if (setting := quieting(pairs[path], policy)) != "ignore" or path in new:
            by_setting[setting].append(path)
    steps = []
    for setting, paths in by_setting.items():
        them = named(paths) if len(paths) < len(fields) else "it" if len(paths) == 1 else "them"
        if setting == "ignore" and policy.only:
            steps.append(f"leave {them} out of `only` under [policy]")
        else:
            line = setting_line(setting, [*getattr(policy, setting), *paths])
            steps.append(f"add {them} to `{setting}` under [policy]: {line}")
    return "if that is noise, " + "; ".join(steps) if steps else ""
