"""The `[[sink]]` tables of a feed file."""

import re
from typing import Annotated, Any, Literal

import msgspec

from streams.core.protocol.delta_filter import EVERYTHING, DeltaFilter
from streams.core.protocol.records import Op
from streams.feed.source_settings import Auth, Tls
from streams.feed.tables import Duration, Positive, Table, Text

ColumnType = Literal["text", "integer", "decimal", "float", "boolean", "timestamp", "date", "json"]
TopicFormat = Literal["json", "rows", "debezium", "confluent-avro"]
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
_ONLY_FOR_DELTAS = ("ops", "fields", "when", "batch", "template", "dead_letter_after")
_TABLE = re.compile(r"([^.\0]{1,63}\.)?[^.\0]{1,63}")


class SinkTable(Table, frozen=True, kw_only=True):
    """What every sink has."""

    name: str
    start: Literal["first", "now"] = "first"
    dead_letter_after: Positive | None = None
    """The number of refusals after which a delta is set aside. Without it, the sink waits."""

    def __post_init__(self) -> None:
        if not _NAME.fullmatch(self.name):
            raise ValueError("a sink's `name` takes up to 100 letters, digits, '.', '_' and '-'")
        filters = (getattr(self, name, None) for name in ("ops", "fields", "when"))
        if self.must_be_whole and (self.start == "now" or any(filters)):
            raise ValueError("this target must be whole: take out `ops`, `fields`, `when`, `start`")

    @property
    def keeps_rows(self) -> bool:
        """Whether the target holds each key's last row, and must never get an old one last."""
        return False

    @property
    def must_be_whole(self) -> bool:
        return self.keeps_rows

    @property
    def sends_findings(self) -> bool:
        return False

    def filter(self) -> DeltaFilter:
        """Raises if `when` is wrong, which stops this sink and not its feed."""
        return EVERYTHING


class FilteredSinkTable(SinkTable, frozen=True, kw_only=True):
    ops: Annotated[tuple[Op, ...], msgspec.Meta(min_length=1)] | None = None
    fields: Annotated[tuple[Text, ...], msgspec.Meta(min_length=1)] | None = None
    when: Text | None = None

    def filter(self) -> DeltaFilter:
        return DeltaFilter(ops=self.ops or (), fields=self.fields or (), when=self.when)


class SqlSettings(SinkTable, tag="sql", frozen=True, kw_only=True):
    url: Text
    table: Text
    history_table: Text | None = None
    types: dict[str, ColumnType] = msgspec.field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        names = [name.lower() for name in (self.table, self.history_table) if name]
        if not all(_TABLE.fullmatch(name) and len(name.encode()) <= 127 for name in names):
            raise ValueError("a table is NAME or SCHEMA.NAME, each of up to 63 characters")
        if any(name.rpartition(".")[2] == "streams_sinks" for name in names):
            raise ValueError("the table streams_sinks holds the sinks' positions: choose another")
        if len(set(names)) < len(names):
            raise ValueError("`history_table` must differ from `table`")

    @property
    def keeps_rows(self) -> bool:
        return True


class WebhookSettings(FilteredSinkTable, tag="webhook", frozen=True, kw_only=True):
    url: Text
    send: Literal["deltas", "findings"] = "deltas"
    secret: Text | None = None
    concurrency: Annotated[int, msgspec.Meta(ge=1, le=128)] = 1
    batch: Annotated[int, msgspec.Meta(ge=1, le=10_000)] | None = None
    format: Literal["standard", "slack", "teams"] | None = None
    template: Text | None = None
    headers: dict[str, str] = msgspec.field(default_factory=dict)
    auth: Auth | None = None
    tls: Tls = Tls()
    timeout: Duration = Duration(15)
    requests_per_second: Annotated[float, msgspec.Meta(gt=0)] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.template and self.format == "standard":
            raise ValueError('`template` is for format = "slack" or "teams"')
        for name in _ONLY_FOR_DELTAS if self.sends_findings else ():
            if getattr(self, name):
                raise ValueError(f'`{name}` is for deltas, not for send = "findings"')

    @property
    def sends_findings(self) -> bool:
        return self.send == "findings"


class FilesSettings(FilteredSinkTable, tag="files", frozen=True, kw_only=True):
    path: Text
    format: Literal["jsonl", "parquet", "ledger"] = "jsonl"
    options: dict[str, Any] = msgspec.field(default_factory=dict)

    @property
    def must_be_whole(self) -> bool:
        return self.format == "ledger"


class KafkaSettings(FilteredSinkTable, tag="kafka", frozen=True, kw_only=True):
    topic: Text
    format: TopicFormat = "json"
    with_schema: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.with_schema and self.format != "debezium":
            raise ValueError('`with_schema` is for format = "debezium"')

    @property
    def keeps_rows(self) -> bool:
        return self.format == "rows"


SinkSettings = SqlSettings | WebhookSettings | FilesSettings | KafkaSettings


def check_sinks(sinks: tuple[SinkSettings, ...]) -> None:
    """Raise `ValueError` if two sinks would share a position or a target."""
    seen = set()
    for sink in sinks:
        claims = [f"the name {sink.name!r}"]
        if isinstance(sink, SqlSettings):
            tables = filter(None, (sink.table, sink.history_table))
            claims += [f"the table {name!r}\0{sink.url}" for name in tables]
        elif isinstance(sink, KafkaSettings):
            claims.append(f"the topic {sink.topic!r}")
        elif isinstance(sink, FilesSettings):
            claims.append(f"one `path`\0{sink.path}")
        for claim in claims:
            if claim in seen:
                raise ValueError(f"two sinks have {claim.partition(chr(0))[0]}")
            seen.add(claim)
