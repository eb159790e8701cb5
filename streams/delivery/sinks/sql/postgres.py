"""PostgreSQL, as a SQL sink's target."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import psycopg
from psycopg.conninfo import conninfo_to_dict

from streams.core.errors import SettingsError
from streams.delivery.sinks.sql.dialect import Columns, Dialect, Rows
from streams.feed.sink_settings import ColumnType
from streams.store.db.postgres_connection import CONNECTION_DEFAULTS

_GRANTEE = "CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END"
_DEPENDENT_VIEWS = f"""
WITH RECURSIVE readers AS (
    SELECT DISTINCT ev_class AS reader, refobjid AS source, refobjsubid AS attnum
    FROM pg_depend JOIN pg_rewrite ON classid = 'pg_rewrite'::regclass AND objid = pg_rewrite.oid
    WHERE refclassid = 'pg_class'::regclass AND ev_class <> refobjid
), dependents AS (
    SELECT reader, 1 AS depth FROM readers WHERE source = %(table)s::regclass AND (
        %(columns)s::text[] IS NULL OR attnum IN (
            SELECT attnum FROM pg_attribute WHERE attrelid = source AND attname = ANY(%(columns)s)))
    UNION SELECT readers.reader, depth + 1
    FROM dependents JOIN readers ON source = dependents.reader WHERE depth < 100
)
SELECT name,
    concat('CREATE VIEW ', name, ' WITH (' || array_to_string(reloptions, ', ') || ')',
        ' AS ', pg_get_viewdef(oid), 'ALTER VIEW ', name, ' OWNER TO ', relowner::regrole),
    ARRAY(
        SELECT concat('GRANT ', privilege_type, ' ON ', name, ' TO ', {_GRANTEE},
            CASE WHEN is_grantable THEN ' WITH GRANT OPTION' END) FROM aclexplode(relacl)
        UNION ALL SELECT concat('COMMENT ON ', coalesce(
            'COLUMN ' || name || '.' || quote_ident(attname), 'VIEW ' || name),
            ' IS ', quote_literal(description))
        FROM pg_description LEFT JOIN pg_attribute ON attrelid = objoid AND attnum = objsubid
        WHERE objoid = class.oid AND classoid = 'pg_class'::regclass),
    relkind = 'v' AND NOT relhastriggers
        AND (SELECT count(*) FROM pg_rewrite WHERE ev_class = class.oid) = 1
        AND NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = class.oid AND attacl IS NOT NULL)
FROM (SELECT reader, reader::regclass::text AS name, max(depth) AS depth FROM dependents GROUP BY 1)
    AS views JOIN pg_class AS class ON oid = reader
ORDER BY depth
"""
"""The views that read some columns, each before those that read it. A row has the view's name,
its definition, its grants and comments, and whether those are all that there is to it."""
_DEFAULT_GRANTS = f"""
SELECT DISTINCT concat('REVOKE ALL ON ', oid::regclass, ' FROM ', {_GRANTEE})
FROM pg_class, aclexplode(relacl) WHERE oid = %s::regclass AND grantee <> relowner
"""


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
    integers_as_decimals = True

    def __init__(self, url: str) -> None:
        try:
            given: dict[str, Any] = CONNECTION_DEFAULTS | conninfo_to_dict(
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

    def is_too_wide(self, error: Exception) -> bool:
        state = getattr(error, "sqlstate", None)
        is_of_index = state == "54000" and "index" in str(error)
        return state in ("54000", "54011") and not is_of_index

    def index(self, table: str, name: str, column: str) -> None:
        """Even with IF NOT EXISTS, CREATE INDEX waits for a lock, and cancels autovacuum."""
        schema, dot, _ = table.rpartition(".")
        if not self.exists(f"{schema}{dot}{name}"):
            super().index(table, name, column)

    @contextmanager
    def dependents_aside(self, table: str, columns: list[str] | None) -> Iterator[None]:
        """A view comes back with its owner, grants and comments, or else nothing is changed."""
        names = {"table": self.table(table).replace("%%", "%"), "columns": columns}
        views = self.connection.execute(_DEPENDENT_VIEWS, names).fetchall()
        view = None
        try:
            for view, _, _, is_plain in reversed(views):
                if not is_plain:
                    raise _in_the_way(view, table, "it is materialized, or has rules of its own")
                self.connection.execute(f"DROP VIEW {view}")
            view = None
            yield
            for view, definition, grants, _ in views:
                self.connection.execute(definition)
                for (revoke,) in self.connection.execute(_DEFAULT_GRANTS, [view]).fetchall():
                    self.connection.execute(revoke)
                for grant in grants:
                    self.connection.execute(grant)
        except psycopg.ProgrammingError as error:
            if view is None:
                raise
            raise _in_the_way(view, table, error.diag.message_primary or "") from None

    def _selected(self, column: tuple[str, ColumnType]) -> str:
        return super()._selected(column) + "::text" * (column[1] == "json")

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


def _in_the_way(view: str, table: str, cause: str) -> SettingsError:
    return SettingsError(
        f"a column of {table} must change its type, and the view {view} cannot be made again over "
        f"it ({cause}). The rows stay as they are: drop the view, and make it anew once the sink "
        "has caught up"
    )
