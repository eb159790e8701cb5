"""PostgreSQL, as a SQL sink's target."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import psycopg
from psycopg.conninfo import conninfo_to_dict

from streams.core.errors import SettingsError
from streams.delivery.sinks.sql.dialect import Columns, Dialect, Rows
from streams.feed.sink_settings import ColumnType

_DEFAULTS = {
    "application_name": "snapshot-streams",
    "client_encoding": "UTF8",
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "tcp_user_timeout": "30000",
}


class Target(Dialect):
    types: ClassVar[dict[ColumnType, str]] = {
        "text": "text",
        "integer": "bigint",
        "decimal": "numeric",
        "float": "double precision",
        "boolean": "boolean",
        "timestamp": "timestamptz",
        "date": "date",
        "json": "jsonb",
    }
    mark = "%s"
    takes_nul = False

    def __init__(self, url: str) -> None:
        try:
            given: dict[str, Any] = _DEFAULTS | conninfo_to_dict(
                f"postgresql://{url.partition('://')[2]}"
            )
        except psycopg.Error:
            raise SettingsError(
                "`url` should look like postgresql://user:${PASSWORD}@host:5432/name"
            ) from None
        # Nothing is prepared, since columns change and PgBouncer may stand between.
        self.connection = psycopg.connect(autocommit=True, prepare_threshold=None, **given)

    def is_refusal(self, error: Exception) -> bool:
        """Data exceptions, broken constraints, and limits such as the size of an index entry."""
        return (getattr(error, "sqlstate", None) or "")[:2] in ("22", "23", "54")

    def exists(self, table: str) -> bool:
        name = self.table(table).replace("%%", "%")
        return self.execute("SELECT to_regclass(%s)", name).fetchone()[0] is not None

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with super().transaction():
            self.execute("SET LOCAL lock_timeout = '30s'")
            self.execute("SET LOCAL idle_in_transaction_session_timeout = '60s'")
            yield

    def insert(self, table: str, columns: Columns, rows: Rows) -> None:
        sql = f"COPY {self.table(table)} ({self.listed(columns)}) FROM STDIN"
        with self.connection.cursor().copy(sql.replace("%%", "%")) as copy:
            for row in rows:
                copy.write_row(row)
