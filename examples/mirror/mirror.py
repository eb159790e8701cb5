"""Mirror a feed into a PostgreSQL table, with each delta applied exactly once.

Usage: MIRROR_DATABASE_URL=postgresql://... python mirror.py FEED_NAME [--no-follow]
"""

import os
import sys

import msgspec
import psycopg

import streams

# `json`, because `jsonb` refuses an escaped NUL, which a source may send.
TABLES = """
    CREATE TABLE IF NOT EXISTS mirror_rows (
        feed text, scope text, key text, version bigint NOT NULL, data json NOT NULL,
        PRIMARY KEY (feed, scope, key)
    );
    CREATE TABLE IF NOT EXISTS mirror_positions (
        feed text PRIMARY KEY, position text, applied bigint NOT NULL DEFAULT 0
    )
"""
UPSERT = """
    INSERT INTO mirror_rows VALUES (%s, %s, %s, %s, %s)
    ON CONFLICT (feed, scope, key) DO UPDATE SET version = excluded.version, data = excluded.data
"""
DELETE = "DELETE FROM mirror_rows WHERE feed = %s AND scope = %s AND key = %s"
MOVE = """
    UPDATE mirror_positions SET position = %s, applied = applied + %s
    WHERE feed = %s AND position IS NOT DISTINCT FROM %s
"""
to_json = msgspec.json.Encoder(decimal_format="number").encode  # keeps every digit


def apply(database: psycopg.Connection, delta: streams.Delta) -> None:
    where = delta.feed, delta.scope, to_json(delta.key).decode()
    if delta.op == "deleted":
        database.execute(DELETE, where)
    else:
        database.execute(UPSERT, (*where, delta.version, to_json(delta.after).decode()))


def mirror(database: psycopg.Connection, feed: str, follow: bool) -> None:
    database.execute(TABLES)
    # The update waits for a transaction that a killed mirror may have left committing.
    [(position,)] = database.execute(
        """INSERT INTO mirror_positions (feed) VALUES (%s)
        ON CONFLICT (feed) DO UPDATE SET feed = excluded.feed RETURNING position""",
        [feed],
    )
    with streams.subscribe(feed, start=position, follow=follow) as subscription:
        for batch in subscription.batches(200):
            with database.transaction():
                moved = database.execute(MOVE, (subscription.position, len(batch), feed, position))
                if not moved.rowcount:
                    sys.exit(f"another mirror of {feed} is running")
                for delta in batch:
                    apply(database, delta)
            position = subscription.position


if __name__ == "__main__":
    if len(sys.argv) < 2 or "MIRROR_DATABASE_URL" not in os.environ:
        sys.exit(__doc__)
    try:
        with psycopg.connect(os.environ["MIRROR_DATABASE_URL"], autocommit=True) as connection:
            mirror(connection, sys.argv[1], follow="--no-follow" not in sys.argv[2:])
    except (streams.StreamsError, psycopg.OperationalError) as error:
        sys.exit(str(error))
