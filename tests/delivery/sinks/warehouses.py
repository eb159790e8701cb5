"""The databases of the `sql` sink, read through their drivers alone."""

import sqlite3
import uuid
from contextlib import closing
from itertools import pairwise

import duckdb
import psycopg
import pymysql
from delivery.sinks.driving import sink


class Warehouse:
    """The target, read through its driver alone."""

    def __init__(self, project, kind, url, connect):
        self.project, self.kind, self.url, self.connect = project, kind, url, connect
        self.table = f"t{uuid.uuid4().hex[:10]}"
        self.history = f"{self.table}_history"

    def declare(self, history=True, tables="", key=("id",), top="", **settings):
        settings |= {"history_table": self.history} if history else {}
        declared = sink(type="sql", url=self.url, table=self.table, **settings)
        self.project.configure(tables + declared, key=key, top=top)

    def query(self, sql):
        with closing(self.connect()) as connection:
            cursor = connection.cursor()
            cursor.execute(sql)
            if not cursor.description:
                return []
            names = [column[0] for column in cursor.description]
            return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]

    def rows(self):
        return self.query(f"SELECT * FROM {self.table} ORDER BY 1")

    def versions(self):
        """Each as its id, its rate, and whether it is open. Those of a key must not overlap."""
        found = self.query(f"SELECT * FROM {self.history} ORDER BY id, _epoch, _version")
        for one, later in pairwise(found):
            assert one["id"] != later["id"] or one["valid_to"] <= later["valid_from"]
        return [(row["id"], row["rate"], row["valid_to"] is None) for row in found]


def warehouse_of(request, project, kind):
    path = project.folder / "mirror.db"
    if kind == "sqlite":
        url, connect = "sqlite:///mirror.db", lambda: sqlite3.connect(path, isolation_level=None)
    elif kind == "duckdb":
        url, connect = "duckdb:///mirror.db", lambda: duckdb.connect(path)
    elif kind == "postgres":
        url = request.getfixturevalue("servers")["STREAMS_DATABASE_URL"]
        connect = lambda: psycopg.connect(url, autocommit=True)  # noqa: E731
    else:
        server = request.getfixturevalue("mariadb")
        where = {"host": "127.0.0.1", "port": server.port, "database": "test", "user": "test"}
        url, connect = server.url, lambda: pymysql.connect(**where, autocommit=True)
    return Warehouse(project, kind, url, connect)


def rates(**by_id):
    return [{"id": name, "rate": rate} for name, rate in by_id.items()]


def new_epoch(project):
    with project.database() as database:
        project.mode.begin_epoch(project.feed, project.epoch(), database, force=True)
