"""The feed file with its folder's defaults, parsed and checked. Secrets stay unexpanded here."""

import difflib
import os
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from streams.core.errors import SettingsError
from streams.core.guard.columns import ColumnSettings
from streams.core.guard.deletes import Thresholds
from streams.core.guard.rules import ChangeLimits
from streams.core.rows.policy import Policy
from streams.feed.row_settings import TransformSettings, WindowSettings
from streams.feed.sink_settings import SinkSettings, check_sinks
from streams.feed.source_settings import (
    KAFKA_DELETED,
    KAFKA_POSITION,
    SINGER_DELETED,
    CommandSource,
    Cursor,
    DocumentSettings,
    KafkaSource,
    Scopes,
    SourceSettings,
)
from streams.feed.tables import Duration, Positive, Table, Text, read_text
from streams.feed.timetable import Every, Timetable, cron_timetable

DEFAULTS_FILE = "_defaults.toml"
_ALTERNATIVES = ({"every", "cron"}, {"ignore", "only"})
"""Settings that exclude each other: a feed that has one inherits none of them."""
_HOUR, _DAY = 3600, 86_400
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,199}")
FEED_CHARS_MAX = 4 << 20


def merged(defaults: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Merge tables setting by setting. The feed's own value wins, and lists are not joined."""
    if "type" in own and defaults.get("type", own["type"]) != own["type"]:
        return own  # another type of source, say, has other settings
    replaced = {name for names in _ALTERNATIVES if names & own.keys() for name in names}
    replaced |= {"timezone"} if "every" in own else set()
    result = {name: value for name, value in defaults.items() if name not in replaced}
    for name, value in own.items():
        both_tables = isinstance(value, dict) and isinstance(result.get(name), dict)
        result[name] = merged(result[name], value) if both_tables else value
    return result


class LedgerSettings(Table, frozen=True, kw_only=True):
    polls_retention: Duration = Duration(90 * _DAY)
    quarantine_retention: Duration = Duration(90 * _DAY)


class HoldSettings(Table, frozen=True, kw_only=True):
    """A registry of legal holds, which is read before each poll."""

    file: Text | None = None
    query: Text | None = None
    url: Text | None = None

    def __post_init__(self) -> None:
        if (self.file is None) == (self.query is None):
            raise ValueError("set one of `file` and `query`, to list the held keys")


class AuditSettings(Table, frozen=True, kw_only=True):
    entries_per_second: Positive = 2000
    verify_every: Duration = Duration(_HOUR)
    """The pause between two passes over the old entries."""
    heads: Text | None = None
    heads_every: Duration = Duration(_HOUR)
    sign: Text | None = None
    options: dict[str, Any] = msgspec.field(default_factory=dict)
    reconcile_every: Duration | None = None

    def __post_init__(self) -> None:
        if self.sign and not self.heads:
            raise ValueError("`sign` signs heads: set `heads` to the folder or address for them")


class Limits(Table, frozen=True, kw_only=True):
    row_bytes: Annotated[int, msgspec.Meta(ge=1, le=16 << 20)] = 2 << 20
    poll_time: Duration = Duration(3600)
    pages: Positive = 100_000
    source_bytes: Positive = 16 << 30
    document_bytes: Positive = 16 << 30

    @property
    def message_bytes_min(self) -> int:
        """The room that a delta may need: two rows, and the names of the fields that changed."""
        return max(3 * self.row_bytes + (64 << 10), 1 << 20)


class Topics(Table, frozen=True, kw_only=True):
    partitions: Annotated[int, msgspec.Meta(ge=1, le=1024)] | None = None
    replication: Positive | None = None
    min_in_sync: Positive | None = None
    message_bytes: Annotated[int, msgspec.Meta(ge=1 << 20, lt=1 << 31)] | None = None
    snapshots_retention: Duration = Duration(3 * _DAY)
    deltas_retention: Duration = Duration(30 * _DAY)
    polls_retention: Duration = Duration(30 * _DAY)
    quarantine_retention: Duration = Duration(30 * _DAY)


class Settings(Table, frozen=True, kw_only=True):
    """All that a feed file can say."""

    format_version: Literal[1] = 1
    name: str
    key: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]
    every: Duration | None = None
    cron: str | None = None
    timezone: str | None = None
    """The zone in which `cron` is read."""
    delivery: Literal["at-least-once", "exactly-once"] = "at-least-once"
    schema: str | None = None
    source: SourceSettings | None = None
    """None where the rows come by `streams.push`."""
    transform: TransformSettings | None = None
    window: WindowSettings | None = None
    policy: Policy = Policy()
    deletes: Thresholds = Thresholds()
    columns: ColumnSettings = ColumnSettings()
    changes: ChangeLimits | None = None
    scopes: Scopes | None = None
    cursor: Cursor | None = None
    documents: DocumentSettings | None = None
    holds: HoldSettings | None = None
    ledger: LedgerSettings = LedgerSettings()
    audit: AuditSettings | None = None
    limits: Limits = Limits()
    topics: Topics = Topics()
    sink: tuple[SinkSettings, ...] = ()

    def __post_init__(self) -> None:
        if not NAME.fullmatch(self.name):
            raise ValueError(
                "`name` names the topics, so it takes up to 200 letters, digits, '.', '_' and '-'"
            )
        if self.cron is not None and self.every:
            raise ValueError("set `every` or `cron`, not both")
        if self.cron is not None:
            cron_timetable(self.cron, self.timezone or "UTC")
        elif self.timezone is not None:
            raise ValueError("`timezone` is the zone of `cron`, which is not set")
        check_sinks(self.sink)
        if self.changes and self.cursor:
            raise ValueError("[changes] judges whole snapshots, so it cannot go with [cursor]")
        if len(set(self.key)) < len(self.key) or not all(self.key):
            raise ValueError("`key` must name each of its fields once")
        if any("*" in name.split(".") for name in self.key):
            raise ValueError("`key` cannot hold `*`: a key part is one value")
        if self.window and self.window.field not in self.key:
            raise ValueError(f"`field` under [window] must be in the key: {', '.join(self.key)}")
        if isinstance(self.source, KafkaSource):
            self._follow_offsets()
        is_tap = isinstance(self.source, CommandSource) and self.source.is_singer
        if is_tap and self.cursor and not self.cursor.deleted:
            cursor = msgspec.structs.replace(self.cursor, deleted=SINGER_DELETED)
            msgspec.structs.force_setattr(self, "cursor", cursor)
        if self.transform:
            read = [self.window and self.window.field, self.documents and self.documents.field]
            read += [self.cursor.order, self.cursor.deleted] if self.cursor else []
            self.transform.check_keeps(self.key, [name for name in read if name])
        if (size := self.topics.message_bytes) and size < self.limits.message_bytes_min:
            raise ValueError(
                f"a delta may not fit in a `message_bytes` of {size}: under [limits], lower "
                f"`row_bytes` to {(size - (64 << 10)) // 3}"
            )

    def _follow_offsets(self) -> None:
        cursor = Cursor(order=KAFKA_POSITION, deleted=KAFKA_DELETED)
        if self.cursor not in (None, cursor):
            raise ValueError("a topic's offsets are its cursor: remove [cursor]")
        msgspec.structs.force_setattr(self, "cursor", cursor)
        if not self.policy.only and KAFKA_POSITION not in self.policy.ignore:
            policy = msgspec.structs.replace(
                self.policy, ignore=(*self.policy.ignore, KAFKA_POSITION)
            )
            msgspec.structs.force_setattr(self, "policy", policy)


class Feed(Settings, frozen=True, kw_only=True):
    """A feed file's settings, and its place."""

    path: Path
    has_file: bool = True
    """False if the feed was given by its name, so that these settings may be only an outline."""

    @property
    def folder(self) -> Path:
        """What the file's paths are relative to."""
        return self.path.parent

    @property
    def hides_values(self) -> bool:
        """Whether it drops or masks fields, so that no message may quote the source's data."""
        return self.transform is not None and self.transform.hides

    @property
    def timetable(self) -> Timetable | None:
        if self.cron is not None:
            return cron_timetable(self.cron, self.timezone or "UTC")
        return Every(self.every) if self.every else None


def load_feed(path: str | Path) -> Feed:
    """Read a feed file, over the defaults of its folder."""
    path = Path(path)
    table, shared = _read_table(path), path.parent / DEFAULTS_FILE
    where = str(path)
    if os.path.lexists(shared):
        inherited, where = _read_table(shared), f"{path}, with {shared.name}"
        if "name" in inherited:
            raise SettingsError(f"{shared}: `name` belongs in each feed's own file")
        table = merged(_with_name(inherited, str(table.get("name", ""))), table)
    try:
        settings = msgspec.convert(table, Settings, dec_hook=lambda kind, text: kind.parse(text))
    except msgspec.ValidationError as error:
        raise SettingsError(f"{where}: {_explain(str(error), table)}") from None
    return Feed(path=path.absolute(), **msgspec.structs.asdict(settings))


def _with_name(setting: Any, name: str) -> Any:
    """Put the feed's name for each {name} in the defaults. `${name}` is a secret, and stays."""
    if isinstance(setting, dict):
        return {
            label: item if label == "template" else _with_name(item, name)  # it names a row's field
            for label, item in setting.items()
        }
    if isinstance(setting, list):
        return [_with_name(item, name) for item in setting]
    is_text = isinstance(setting, str)
    return re.sub(r"(?<!\$)\{name\}", lambda _: name, setting) if is_text else setting


def _read_table(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path, "the feed file", FEED_CHARS_MAX))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise SettingsError(f"{path}: the feed file is not valid TOML: {error}") from None


def _explain(message: str, table: dict[str, Any]) -> str:
    """One of msgspec's messages, in the words of a feed file."""
    problem, _, where = message.partition(" - at `$.")
    where = where.rstrip("`")
    under = f" under [{where}]" if where else ""
    if numbered := re.fullmatch(r"sink\[(\d+)\]", where):
        under = f" in [[sink]] number {int(numbered[1]) + 1}"
    if where == "sink" and "`array`" in problem:
        return "write [[sink]], with two brackets, above each sink"
    if match := re.fullmatch(r"Object missing required field `(.*)`", problem):
        return f"`{match[1]}` is missing{under}"
    if match := re.fullmatch(r"Object contains unknown field `(.*)`", problem, re.DOTALL):
        return f"unknown setting `{match[1]}`{under}: {_suggest(match[1], where, table)}"
    if re.match(r"Invalid (enum )?value", problem):
        choices = ", ".join(f'"{choice}"' for choice in _choices(where))
        problem = f"{problem.replace('enum ', '')}; choose from {choices}"
    for theirs, ours in (
        ("`array`", 'a list, as in ["a"]'),
        ("`object", "`table"),
        (" | null", ""),
    ):
        problem = problem.replace(theirs, ours)
    return f"{where}: {problem[0].lower()}{problem[1:]}" if where else problem


def _tables(kind: Any = None, where: str = "") -> Iterator[tuple[str, Any]]:
    """Every table that a feed file can hold, with its place."""
    kind = kind or msgspec.inspect.type_info(Settings)
    for option in getattr(kind, "types", [kind]):
        if isinstance(option, msgspec.inspect.VarTupleType):
            yield from _tables(option.item_type, where)
        elif isinstance(option, msgspec.inspect.StructType):
            yield where, option
            for field in option.fields:
                yield from _tables(field.type, f"{where}.{field.encode_name}".lstrip("."))


def _unnumbered(where: str) -> str:
    return re.sub(r"\[[\d.]+\]", "", where)


def _suggest(name: str, where: str, table: Any) -> str:
    for index, step in re.findall(r"\[(\d+)\]|([^.[]+)", where):
        table = table[step or int(index)]
    where = _unnumbered(where)
    names = [
        (at, field.encode_name)
        for at, kind in _tables()
        for field in kind.fields
        if at != where or kind.tag in (None, table.get("type"))
    ]
    known = [known for at, known in names if at == where]
    homes = [at for at, known in names if known == name]
    nearest = difflib.get_close_matches(name.lower(), known, n=1)
    if homes and not (nearest and homes[0] == "sink"):
        if "sink" in (homes[0], where):
            return f"the settings here are {', '.join(known)}"
        return f"it belongs under [{homes[0]}]" if homes[0] else "it belongs above the first table"
    if nearest:
        return f"did you mean `{nearest[0]}`?"
    return f"the settings here are {', '.join(known)}"


def _choices(where: str) -> list[Any]:
    parent, _, name = _unnumbered(where).rpartition(".")
    tables = [kind for at, kind in _tables() if at == parent]
    kinds = [field.type for kind in tables for field in kind.fields if field.encode_name == name]
    options = [option for kind in kinds for option in getattr(kind, "types", [kind])]
    options = [
        getattr(option, "item_type", getattr(option, "value_type", option)) for option in options
    ]
    values = [value for option in options for value in getattr(option, "values", [])]
    return list(dict.fromkeys(values or [kind.tag for kind in tables]))
