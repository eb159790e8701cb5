"""The tables of a feed file that say where rows come from."""

import re
from itertools import takewhile
from typing import Annotated, Any, Literal

import msgspec

from streams.feed.tables import Duration, Positive, Table, Text

_ISOLATIONS = ("read committed", "repeatable read", "snapshot", "serializable")
Parameter = str | int | float | bool


class Listing(Table, frozen=True, kw_only=True):
    """A source whose polls may be snapshots."""

    partial: bool | None = None
    """Whether it lists only some of its rows. Unless this is set, RSS and Atom do."""


class Formatted(Listing, frozen=True, kw_only=True):
    """A source whose rows arrive as the bytes of a file."""

    format: Text | None = None
    rows_at: str | None = None
    carry: dict[Text, Text] = msgspec.field(default_factory=dict)
    name_as: Text | None = None
    columns_at: Text | None = None
    columns: tuple[Text, ...] = ()
    single_row: bool = False
    error_at: Text | bool | None = None
    encoding: str = "utf-8"
    delimiter: Annotated[str, msgspec.Meta(min_length=1, max_length=1)] | None = None
    quote: bool | None = None
    skip_lines: str | None = None
    sheet: str | None = None
    member: Text | None = None
    lists: tuple[Text, ...] = ()

    def __post_init__(self) -> None:
        try:
            "a".encode(self.encoding)
        except (LookupError, ValueError):
            raise ValueError(
                f"unknown `encoding` {self.encoding!r}: name one such as utf-8 or windows-1252"
            ) from None
        if self.delimiter in ('"', "\r", "\n"):
            raise ValueError("`delimiter` cannot be a quote or a line end")
        try:
            pattern = re.compile(self.skip_lines or "")
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"`skip_lines` is no regular expression: {error}") from None
        if self.skip_lines and all(map(pattern.search, ["", "a", "0"])):
            raise ValueError("`skip_lines` matches every line")
        if len(set(self.columns)) < len(self.columns):
            raise ValueError("`columns` must name each column once")
        if self.columns and self.columns_at:
            raise ValueError("set `columns` or `columns_at`, not both")
        if self.error_at is True:
            raise ValueError("`error_at` takes a path, or false")
        for name, path in self.carry.items():
            _check_carried(name, path, self.rows_at or "")


def _check_carried(name: str, path: str, rows_at: str) -> None:
    steps, row_steps = path.split("."), rows_at.split(".")
    shared = len(
        list(takewhile(lambda pair: pair[0] == pair[1], zip(steps, row_steps, strict=False)))
    )
    ours, theirs = steps[shared : shared + 1], row_steps[shared : shared + 1]
    is_name = not ours and steps[-1] == "*"
    if not is_name and (not (rows_at and ours and theirs) or "*" in ours + theirs):
        raise ValueError(
            f"`{name}` in `carry` must name a field of one of the rows' parents: "
            f"{path!r} does not branch off from `rows_at`"
        )


class FileSource(Formatted, tag="file", frozen=True, kw_only=True):
    path: Text
    newest: Literal["modified", "name"] | None = None
    parts: bool = False
    options: dict[str, Any] = msgspec.field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.parts and self.newest:
            raise ValueError("set `parts` to read every file, or `newest` to read one, not both")


class Paging(Table, frozen=True, kw_only=True):
    type: Literal["cursor", "link", "page", "offset"]
    param: Text | None = None
    send_in: Literal["query", "body"] = "query"
    next_at: Text | None = None
    more_at: Text | None = None
    total_at: Text | None = None
    pages_at: Text | None = None
    start: Annotated[int, msgspec.Meta(ge=0)] | None = None

    def __post_init__(self) -> None:
        if self.type == "cursor" and not self.next_at:
            raise ValueError("cursor paging needs `next_at`: where a reply gives the next cursor")
        if self.type in ("page", "offset") and self.next_at:
            raise ValueError(f'{self.type} paging counts by itself: `next_at` needs type = "link"')


class BearerAuth(Table, tag="bearer", frozen=True, kw_only=True):
    token: Text


class BasicAuth(Table, tag="basic", frozen=True, kw_only=True):
    username: str
    password: str = ""


class ApiKeyAuth(Table, tag="api-key", frozen=True, kw_only=True):
    key: Text
    header: Text | None = None
    param: Text | None = None

    def __post_init__(self) -> None:
        if (self.header is None) == (self.param is None):
            raise ValueError("set one of `header` and `param`, to say where the key is sent")


class OAuth2(Table, tag="oauth2", frozen=True, kw_only=True):
    token_url: Text
    client_id: Text
    client_secret: Text
    scope: str | None = None
    audience: str | None = None
    send_in: Literal["header", "body"] = "header"


Auth = BearerAuth | BasicAuth | ApiKeyAuth | OAuth2


class Tls(Table, frozen=True, kw_only=True):
    ca: Text | None = None
    cert: Text | None = None
    key: Text | None = None
    password: str | None = None

    def __post_init__(self) -> None:
        if self.key and not self.cert:
            raise ValueError("`key` needs its certificate: set `cert`")


class HttpSource(Formatted, tag="http", frozen=True, kw_only=True):
    url: Text
    method: Literal["GET", "POST"] = "GET"
    headers: dict[str, str] = msgspec.field(default_factory=dict)
    params: dict[str, Parameter | list[Parameter]] = msgspec.field(default_factory=dict)
    body: dict[str, Any] | str | None = None
    body_format: Literal["json", "form"] = "json"
    paging: Paging | None = None
    total_at: Text | None = None
    auth: Auth | None = None
    tls: Tls = Tls()
    timeout: Duration = Duration(30)
    retries: Annotated[int, msgspec.Meta(ge=0, le=100)] = 4
    requests_per_second: Annotated[float, msgspec.Meta(gt=0)] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        in_body = self.paging is not None and self.paging.send_in == "body"
        if self.method == "GET" and (self.body is not None or in_body):
            raise ValueError('a request with a body needs method = "POST"')
        if in_body and isinstance(self.body, str) and "{page}" not in self.body:
            raise ValueError("in a text `body`, write {page} where the page or its cursor goes")


class SqlSource(Listing, tag="sql", frozen=True, kw_only=True):
    url: Text
    query: Text
    isolation: str | None = None
    params: dict[str, Parameter] = msgspec.field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.isolation and self.isolation.lower().replace("_", " ") not in _ISOLATIONS:
            raise ValueError(f"`isolation` is one of: {', '.join(_ISOLATIONS)}")


class PythonSource(Listing, tag="python", frozen=True, kw_only=True):
    function: str
    options: dict[str, Any] = msgspec.field(default_factory=dict)

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w+(\.\w+)*:\w+", self.function):
            raise ValueError('write `function` as "module:function", without ".py"')


class CommandSource(Formatted, tag="command", frozen=True, kw_only=True):
    command: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]
    env: dict[Text, str] = msgspec.field(default_factory=dict)
    config: dict[str, Any] | None = None
    stream: Text | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.stream and self.format not in (None, "singer"):
            raise ValueError(f"`stream` is for Singer taps, not for {self.format}")
        if self.is_singer and (self.rows_at or self.name_as or self.columns_at or self.error_at):
            raise ValueError("a Singer record is a row as it is: reshape it under [transform]")

    @property
    def is_singer(self) -> bool:
        return self.format == "singer" or self.stream is not None


class KafkaSource(Table, tag="kafka", frozen=True, kw_only=True):
    topic: Text
    servers: Text | None = None
    config: Text | None = None


KAFKA_POSITION, KAFKA_DELETED = "_position", "_deleted"
"""The fields that a Kafka source adds to its rows, which make it a cursor feed like any other."""
SINGER_DELETED = "_sdc_deleted_at"

SourceSettings = FileSource | HttpSource | SqlSource | PythonSource | CommandSource | KafkaSource


def is_partial(source: SourceSettings | None) -> bool:
    """Say whether the feed file calls its source partial. RSS and Atom say so as they are read."""
    return isinstance(source, Listing) and bool(source.partial)


class Scopes(Table, frozen=True, kw_only=True):
    list: tuple[Text | int, ...] | None = None
    file: Text | None = None
    query: Text | None = None
    url: Text | None = None
    feed: Text | None = None
    field: Text | None = None
    concurrency: Annotated[Positive, msgspec.Meta(le=256)] = 8

    def __post_init__(self) -> None:
        if sum(given is not None for given in (self.list, self.file, self.query, self.feed)) != 1:
            raise ValueError("set one of `list`, `file`, `query` and `feed`, to name the scopes")
        if self.field and not self.feed:
            raise ValueError("`field` is a key field of another feed: name that with `feed`")
        if self.feed and (self.feed.endswith(".toml") or not self.feed.isprintable()):
            raise ValueError("`feed` takes the other feed's `name`, not its file")


class Cursor(Table, frozen=True, kw_only=True):
    order: Text
    deleted: Text | None = None
    start: str | None = None
    param: Text | None = None
    send_in: Literal["query", "body"] = "query"
    lookback: str | Annotated[int, msgspec.Meta(ge=0)] | None = None
    recheck_every: str | bool = True
    sorted: bool = False

    def __post_init__(self) -> None:
        try:
            _ = self.recheck_seconds
        except ValueError as error:
            raise ValueError(f"`recheck_every`: {error}, or false") from None
        try:
            _ = self.lookback_amount
        except ValueError as error:
            raise ValueError(f"`lookback`: {error}") from None

    @property
    def recheck_seconds(self) -> float | None:
        given = self.recheck_every
        return Duration.parse("1d" if given is True else given) if given is not False else None

    @property
    def counts_time(self) -> bool:
        """Whether `lookback` is a duration, which says that a numeric `order` is a Unix time."""
        return isinstance(self.lookback, str) and bool(self.lookback_amount)

    @property
    def lookback_amount(self) -> float | None:
        given = self.lookback
        if not isinstance(given, str):
            return given
        return 0 if re.fullmatch("0+ ?(ms|[smhd])?", given) else Duration.parse(given)


class DocumentSettings(Table, frozen=True, kw_only=True):
    field: Text
    store: Text
    url: Text | None = None
    folder: Text | None = None
    origins: tuple[str, ...] = ()
    sha256_at: Text | None = None
    options: dict[str, Any] = msgspec.field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.url and self.folder:
            raise ValueError("set `url` or `folder`, not both")
        if self.url and "{document}" not in self.url:
            raise ValueError("`url` must hold {document}, which stands for the value of `field`")
