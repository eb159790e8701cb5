"""The ledger's database: PostgreSQL, or in embedded mode SQLite. One module for each table."""

from streams.connections import Connections
from streams.ledger.database import Database


def open_database(connections: Connections, *, create: bool = False) -> Database:
    """With `create`, what is missing is created or migrated. Without, nothing is written."""
    if connections.embedded:
        from streams.ledger.sqlite import Sqlite

        return Sqlite(connections.home, create=create)
    from streams.ledger.postgres import Postgres

    return Postgres(connections.database_url, create=create)
