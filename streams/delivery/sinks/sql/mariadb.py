"""MariaDB, as a SQL sink's target."""

from collections.abc import Sequence
from typing import Any, ClassVar
from urllib.parse import parse_qsl, unquote, urlsplit

from streams.core.errors import SettingsError, needing_extra
from streams.delivery.sinks.sql.dialect import Columns, Dialect, Rows
from streams.feed.sink_settings import ColumnType

with needing_extra("mariadb"):
    import pymysql

_INDEX_CHARS = 750
_SECONDS = 120
_IN_TRANSACTION = 1
_OPTIONS = ("ssl_ca", "ssl_cert", "ssl_key", "unix_socket")
_SESSION = "SET sql_mode = 'STRICT_ALL_TABLES,ANSI_QUOTES', time_zone = '+00:00'"


class Target(Dialect):
    # Its JSON type refuses anything that is nested more than 32 deep.
    types: ClassVar[dict[ColumnType, str]] = {
        **dict.fromkeys(("text", "json"), "LONGTEXT"),
        "integer": "BIGINT",
        "decimal": "DECIMAL(65, 30)",
        "float": "DOUBLE",
        "boolean": "BOOLEAN",
        "timestamp": "DATETIME(6)",
        "date": "DATE",
    }
    mark = "%s"
    alters_in_transactions = False
    decimal_digits = (35, 30)
    # Under the usual collation, the keys `a`, `A` and `a ` would be one.
    table_options = " ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE utf8mb4_nopad_bin"

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            port = parts.port or 3306
        except ValueError:
            raise SettingsError(
                "`url` should look like mariadb://user:${PASSWORD}@host/name"
            ) from None
        options: dict[str, Any] = dict(parse_qsl(parts.query))
        options.pop("charset", None)
        if not options.keys() <= set(_OPTIONS):
            raise SettingsError(f"after its `?`, `url` takes only {', '.join(_OPTIONS)}")
        if "ssl_ca" in options:
            options |= {"ssl_verify_cert": True, "ssl_verify_identity": True}
        self.connection = pymysql.connect(
            host=parts.hostname,
            port=port,
            user=unquote(parts.username or ""),
            password=unquote(parts.password or "").encode(),
            database=unquote(parts.path[1:]),
            charset="utf8mb4",
            autocommit=True,
            init_command=_SESSION,
            client_flag=pymysql.constants.CLIENT.FOUND_ROWS,
            connect_timeout=5,
            read_timeout=_SECONDS,
            write_timeout=_SECONDS,
            **options,
        )

    def is_refusal(self, error: Exception) -> bool:
        return isinstance(error, pymysql.DataError | pymysql.IntegrityError)

    def is_too_wide(self, error: Exception) -> bool:
        return isinstance(error, pymysql.Error) and error.args[:1] in ((1117,), (1118,))

    def exists(self, table: str) -> bool:
        schema, _, name = table.rpartition(".")
        sql = """SELECT 1 FROM information_schema.tables
            WHERE table_schema = coalesce(%s, database()) AND table_name = %s"""
        return bool(self.execute(sql, schema or None, name).fetchall())

    def timestamp(self, instant: str) -> str:
        return instant.removesuffix("Z")

    def key_chars(self, parts: int) -> int:
        return _INDEX_CHARS // parts

    def key_type(self, kind: ColumnType, parts: int) -> str:
        return f"VARCHAR({self.key_chars(parts)})" if kind == "text" else self.types[kind]

    def execute(self, sql: str, *parameters: Any) -> Any:
        """A change of shape commits the transaction, so another is begun for what follows."""
        cursor = self.connection.cursor()
        was_open = self.connection.server_status & _IN_TRANSACTION
        cursor.execute(sql, parameters)
        if was_open and sql.startswith(("ALTER", "CREATE", "DROP", "RENAME")):
            self.connection.begin()
        return cursor

    def execute_many(self, sql: str, rows: Rows) -> int:
        return sum(self.changed(sql, *row) for row in rows)

    def replace(self, table: str, other: str | None) -> None:
        if other:  # the two change names in one step, and the old one goes under the other's
            old, new, spare = map(self.table, (table, other, f"{other}_old"))
            self.execute(f"RENAME TABLE {old} TO {spare}, {new} TO {old}, {spare} TO {new}")
        super().replace(other or table, None)

    def index(self, table: str, name: str, column: str) -> None:
        on = f"{self.table(table)} ({self.quote(column)}(32))"
        self.execute(f"CREATE INDEX IF NOT EXISTS {self.quote(name)} ON {on}")

    def retype(self, table: str, name: str, kind: ColumnType, *, keep: bool) -> None:
        self.execute(
            f"ALTER TABLE {self.table(table)} MODIFY {self.quote(name)} {self.types[kind]}"
        )

    def insert(self, table: str, columns: Columns, rows: Rows) -> None:
        self.upsert(table, columns, (), rows)

    def upsert(self, table: str, columns: Columns, key: Sequence[str], rows: Rows) -> None:
        """Many rows to a statement. PyMySQL's own way finds VALUES by a pattern that names fool."""
        start, _, marks = self._insert(table, columns).rpartition(" VALUES ")
        changes = ", ".join(f"{name} = VALUES({name})" for name in map(self.quote, columns))
        end = f" ON DUPLICATE KEY UPDATE {changes}" % () if key else ""
        cursor = self.connection.cursor()
        tuples: list[str] = []
        chars = 0
        for number, row in enumerate(rows, 1):
            tuples.append(cursor.mogrify(marks, row))
            if (chars := chars + len(tuples[-1])) > 1 << 20 or number == len(rows):
                cursor.execute(f"{start % ()} VALUES {','.join(tuples)}{end}")
                tuples, chars = [], 0
