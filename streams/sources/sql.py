"""A source that is one SQL query, streamed."""

import re
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from datetime import UTC, date, datetime
from decimal import Decimal
from operator import methodcaller
from typing import Any

from streams.clients.filesystems import reading_from
from streams.core.errors import PollFailed, SettingsError, needing_extra
from streams.core.source_memory import DeclaredType, SourceMemory
from streams.feed.file import Feed
from streams.feed.secrets import Secrets, shown
from streams.feed.source_settings import SqlSource
from streams.service.deadline import Deadline, Expired, cut_socket
from streams.sources.detached import detached
from streams.sources.formats.columns import Columns
from streams.sources.formats.content import Allowance
from streams.sources.formats.items import Inconsistent, Items, ReadRequest, Source
from streams.sources.formats.values import PAGE_ROWS, table_items

with needing_extra("sql"):
    import sqlalchemy

_CONNECT_SECONDS = 10
_TIMEOUT_MS_MAX = 2**31 - 1
_SQLITE_STEPS = 100_000
# Or the server's own settings would show in the values, and a change of one in every row.
_POSTGRESQL_OUTPUT = (
    "TIME ZONE 'UTC'",
    "DateStyle = ISO",
    "IntervalStyle = postgres",
    "extra_float_digits = 3",
)
_POSTGRESQL_TYPES: dict[Any, DeclaredType] = {
    16: "boolean",
    **dict.fromkeys((20, 21, 23), "integer"),
    **dict.fromkeys((25, 1042, 1043), "text"),
    **dict.fromkeys((700, 701), "float"),
    1082: "date",
    1083: "time",
    1114: "timestamp",
    1184: "timestamptz",
    1700: "decimal",
}
"""By their OIDs. Other databases' types are told from the values that their drivers give."""
_PYTHON_TYPES: dict[type, DeclaredType] = {
    bool: "boolean",
    int: "integer",
    Decimal: "decimal",
    float: "float",
    str: "text",
    date: "date",
    datetime: "timestamp",
}
_BEFORE_CAST = re.compile(r"(?<![:\w\\]):(\w+)(?=::)")


class SqlDatabase:
    """Runs queries in a transaction that is never committed, and read-only where we know how."""

    def __init__(self, feed: Feed, template: str, secrets: Secrets) -> None:
        self._feed = feed
        self._template = template
        self._secrets = secrets
        self._known: tuple[str, sqlalchemy.Engine] | None = None
        self._current_engine()

    def _current_engine(self) -> sqlalchemy.Engine:
        """Give the engine, which is made anew when a secret in the address has changed."""
        text = self._secrets.fill(self._template, is_address=True)
        known = self._known
        if known is None or known[0] != text:
            known = self._known = text, self._make_engine(text)
        return known[1]

    def _make_engine(self, text: str) -> sqlalchemy.Engine:
        options: dict[str, Any] = {}
        try:
            url = sqlalchemy.make_url(text)
            if url.drivername in ("postgres", "postgresql"):
                url = url.set(drivername="postgresql+psycopg")
            if url.drivername == "postgresql+psycopg":
                from streams.sources.postgres_values import load_json

                url = url.set(query={"connect_timeout": str(_CONNECT_SECONDS), **url.query})
                options["json_deserializer"] = load_json
            if url.get_backend_name() == "sqlite" and url.database and "uri" not in url.query:
                path = (self._feed.folder / url.database).as_uri()
                url = url.set(database=path, query={**url.query, "uri": "true", "mode": "ro"})
            return sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool, **options)
        except ImportError as error:
            raise SettingsError(f"install {error.name}, the driver for this database") from None
        except (sqlalchemy.exc.ArgumentError, ValueError):
            raise SettingsError(
                f"{self._feed.path}: `url` is no database address that SQLAlchemy knows: "
                "write it as postgresql://user:${PASSWORD}@host/name or sqlite:///file.db"
            ) from None

    @contextmanager
    def run(
        self, query: str, values: dict[str, Any], reading: ReadRequest, isolation: str | None = None
    ) -> Iterator[sqlalchemy.CursorResult[Any]]:
        with reading_from(self._secrets, shown(self._template)):
            try:
                with self._current_engine().connect() as connection, _cut_off(connection, reading):
                    _isolate(connection, isolation)
                    _restrain(connection, reading)
                    streaming = connection.execution_options(yield_per=PAGE_ROWS)
                    with closing(streaming.execute(sqlalchemy.text(query), values)) as result:
                        yield result
            except sqlalchemy.exc.StatementError as error:
                reading.check()
                cause = self._secrets.describe(error.orig or error)
                if self._feed.hides_values and isinstance(error, sqlalchemy.exc.DataError):
                    cause = type(error.orig).__name__  # its message quotes the value
                raise PollFailed(f"the query failed: {cause}") from None


def _cut_off(
    connection: sqlalchemy.Connection, reading: ReadRequest
) -> AbstractContextManager[None]:
    """Free the thread that waits on a silent server, where the driver shows its socket."""
    driver: Any = connection.connection.driver_connection
    if not hasattr(driver, "fileno"):
        return nullcontext()
    return reading.as_deadline.interrupting(lambda: cut_socket(driver.fileno()))


def _isolate(connection: sqlalchemy.Connection, isolation: str | None) -> None:
    try:
        if isolation:
            connection.execution_options(isolation_level=isolation)
    except (sqlalchemy.exc.ArgumentError, NotImplementedError):
        name = connection.dialect.name
        raise SettingsError(f"{name} has no {isolation!r}: choose another `isolation`") from None


def _restrain(connection: sqlalchemy.Connection, reading: ReadRequest) -> None:
    if connection.dialect.name == "postgresql":
        milliseconds = min(int(reading.seconds_left * 1000) + 1, _TIMEOUT_MS_MAX)
        connection.exec_driver_sql("SET TRANSACTION READ ONLY")
        connection.exec_driver_sql(f"SET LOCAL statement_timeout = {milliseconds}")
        for setting in _POSTGRESQL_OUTPUT:
            connection.exec_driver_sql(f"SET LOCAL {setting}")
        if connection.dialect.driver == "psycopg":
            from streams.sources.postgres_values import register_loaders

            register_loaders(connection.connection.driver_connection)
    elif connection.dialect.name == "sqlite":
        driver: Any = connection.connection.driver_connection
        # So that text which is not UTF-8 fails in its own row.
        driver.text_factory = methodcaller("decode", "utf-8", "surrogateescape")
        driver.set_progress_handler(
            lambda: reading.stop.is_set() or time.monotonic() > reading.deadline, _SQLITE_STEPS
        )


class SqlReader(Source):
    def __init__(self, feed: Feed, settings: SqlSource) -> None:
        self._feed = feed
        self._settings = settings
        self._secrets = Secrets(feed.folder)
        self._columns = Columns(feed)
        self._secrets.fill_all(settings.params)
        # SQLAlchemy would take :cursor::timestamptz for a parameter named `curso`.
        self._query = _BEFORE_CAST.sub(r"(:\1)", settings.query)
        names = sqlalchemy.text(self._query).compile().params.keys()
        if "cursor" in names and not (feed.cursor and feed.cursor.start is not None):
            raise SettingsError(f"{feed.path}: :cursor needs a first value: `start` in [cursor]")
        days = feed.window.days(datetime.now(UTC)) if feed.window else {}
        for name in names - {"scope", "cursor", *days, *settings.params}:
            raise SettingsError(
                f"{feed.path}: the query uses :{name}: set it in `params`, "
                "or write \\: for a plain colon"
            )
        self.is_sorted = feed.cursor is not None and _is_sorted_by(
            settings.query, feed.cursor.order
        )
        self._database = SqlDatabase(feed, settings.url, self._secrets)

    @detached
    def read(self, reading: ReadRequest) -> Items:
        start = self._feed.cursor and self._feed.cursor.start
        values = reading.days | self._secrets.fill_all(self._settings.params, reading.placeholders)
        values |= {"scope": reading.scope, "cursor": reading.cursor or start}
        allowance = Allowance(reading, self._feed.limits.source_bytes)
        with self._database.run(self._query, values, reading, self._settings.isolation) as result:
            labels = list(result.keys())
            if self._columns.missing(labels, nested=True):
                raise self._columns.lack(labels, nested=True)
            names = self._columns.names(labels, reading.spellings)
            # Other levels read each row as it is when the scan gets there.
            level = (self._settings.isolation or "").lower()
            if result.context.dialect.name == "mssql" and level not in ("snapshot", "serializable"):
                yield Inconsistent()
            tables = _tables(result, names, reading.memory)
            yield from table_items(tables, allowance, paged=self.is_sorted)


def _tables(
    result: sqlalchemy.CursorResult[Any], names: list[str], memory: SourceMemory
) -> Iterator[tuple[list[str], list[tuple[Any, ...]]]]:
    """Give a result page by page, as columns, and note their types for the sinks."""
    dialect, untyped = result.context.dialect, set(names)
    if dialect.name == "sqlite":  # there each value has a type of its own
        untyped.clear()
    elif dialect.name == "postgresql":
        codes = (_POSTGRESQL_TYPES.get(column[1]) for column in result.cursor.description)
        memory.types = {name: kind for name, kind in zip(names, codes, strict=True) if kind}
        untyped.clear()
    for rows in result.partitions(PAGE_ROWS):
        columns = list(zip(*rows, strict=True))
        for name, column in zip(names, columns, strict=True):
            if name in untyped and (values := [value for value in column if value is not None]):
                untyped.remove(name)
                if kind := _PYTHON_TYPES.get(type(values[0])):
                    is_zoned = kind == "timestamp" and values[0].tzinfo
                    memory.types[name] = "timestamptz" if is_zoned else kind
        yield names, columns


def _is_sorted_by(query: str, column: str) -> bool:
    """Whether the query plainly ends by sorting on `column`, lowest first."""
    name = rf'(?:\w+\.)?"?{re.escape(column)}"?'
    ending = rf"\border\s+by\s+{name}(?:\s+asc)?\s*(?:,[^()]*)?;?\s*$"
    return re.search(ending, query, re.IGNORECASE) is not None


def first_column(feed: Feed, url: str, query: str, limit: int, deadline: Deadline) -> list[str]:
    """List the values that a query gives, as text, without its nulls."""
    deadline = deadline.within(feed.limits.poll_time)
    reading = ReadRequest("", deadline.at, stop=deadline.stop)

    def values() -> list[str]:
        with SqlDatabase(feed, url, Secrets(feed.folder)).run(query, {}, reading) as result:
            return [str(value) for value in result.scalars().fetchmany(limit) if value is not None]

    try:
        return deadline.call(values)
    except Expired:
        raise PollFailed(f"{shown(url)}: the query for the scopes did not answer in time") from None
