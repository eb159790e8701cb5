import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from sources.rig import make_feed, read

from streams.core.errors import PollFailed, SettingsError
from streams.feed.file import Feed
from streams.sources.formats.items import PageEnd, Unreadable
from streams.sources.scopes import declared_scopes

SQLITE = "sqlite:///shop.db"
POSTGRESQL = "${STREAMS_DATABASE_URL}"
CURSOR = '[cursor]\norder = "id"\nstart = "0"'
ENDLESS = "with recursive n(id) as (select 1 union all select id from n) select max(id) id from n"


def sql_feed(folder: Path, url: str, query: str, more: str = "") -> Feed:
    if url == POSTGRESQL:
        assert "STREAMS_DATABASE_URL" in os.environ, 'run: eval "$(ops/stack env)"'
    return make_feed(
        folder, f'[source]\ntype = "sql"\nurl = "{url}"\nquery = """{query} """\n{more}'
    )


@pytest.fixture(autouse=True)
def _shop(tmp_path: Path) -> None:
    with closing(sqlite3.connect(tmp_path / "shop.db")) as database, database:
        database.execute("create table stock (ID integer, shop text)")
        rows = [(number, "o'neil" if number < 2 else "b") for number in range(2500)]
        database.executemany("insert into stock values (?, ?)", rows)


def test_scopes_are_bound_as_text(tmp_path: Path) -> None:
    scopes = '[scopes]\nquery = "select distinct shop from stock"'
    feed = sql_feed(tmp_path, SQLITE, "select * from stock where shop = :scope", scopes)
    assert declared_scopes(feed) == ["o'neil", "b"]
    assert read(feed, scope="o'neil").ids == [0, 1]


@pytest.mark.parametrize(("order", "pages"), [("order by id", 3), ("order by id desc", 1), ("", 1)])
def test_only_a_sorted_query_moves_the_cursor_early(tmp_path: Path, order: str, pages: int) -> None:
    feed = sql_feed(tmp_path, SQLITE, f"select * from stock where id >= :cursor {order}", CURSOR)
    poll = read(feed, cursor="100")
    assert (len(poll.rows), len(poll.of(PageEnd))) == (2400, pages)


@pytest.mark.slow
def test_postgresql_values_are_exact(tmp_path: Path) -> None:
    query = """select 1 as id, 0.10000000000000000001 as n,
        '{"n": 1.000000000000000000001}'::jsonb j,
        '2026-03-01 07:00:00.000001-05'::timestamptz t, '2026-03-01'::date d, 'a'::bytea b"""
    assert read(sql_feed(tmp_path, POSTGRESQL, query)).of(bytes) == [
        b'{"b":"YQ==","d":"2026-03-01","id":1,"j":{"n":1.000000000000000000001},'
        b'"n":0.10000000000000000001,"t":"2026-03-01T12:00:00.000001Z"}'
    ]


@pytest.mark.slow
def test_postgresql_takes_a_cursor_with_a_cast(tmp_path: Path) -> None:
    query = "select * from (values (1), (2), (3)) t(id) where id >= :cursor::integer order by id"
    assert read(sql_feed(tmp_path, POSTGRESQL, query, CURSOR), cursor="2").ids == [2, 3]


@pytest.mark.slow
def test_no_postgresql_value_loses_its_meaning_or_fails_the_poll(tmp_path: Path) -> None:
    values = {
        "'1 year'::interval": "1 year",
        "'365 days'::interval": "P365D",
        "'24 hours'::interval": "24:00:00",
        "'1 day'::interval": "P1D",
        "'1 day -1 hour'::interval": "1 day -01:00:00",
        "'-1 day -1.000001 s'::interval": "-P1DT1.000001S",
        "'infinity'::date": "infinity",
        "'0044-03-15 BC'::date": "0044-03-15 BC",
        "'12026-01-01 00:00Z'::timestamptz": "12026-01-01 00:00:00+00",
        "'24:00'::time": "24:00:00",
        "array['-infinity'::timestamp]": ["-infinity"],
        "int4range(1, 5)": "[1,5)",
        "'NaN'::numeric": "NaN",
        "array['-Infinity'::float]": ["-Infinity"],
    }
    query = "select 1 id, " + ", ".join(f"{text} v{n:02}" for n, text in enumerate(values))
    [row] = read(sql_feed(tmp_path, POSTGRESQL, query)).rows
    assert list(row.values()) == [1, *values.values()]


@pytest.mark.slow
def test_json_that_cannot_be_parsed_fails_in_its_own_row(tmp_path: Path) -> None:
    query = "select n id, repeat('9', n)::json j from (values (5000), (1)) t(n)"
    poll = read(sql_feed(tmp_path, POSTGRESQL, query))
    assert (poll.ids, len(poll.of(Unreadable))) == ([1], 1)


@pytest.mark.slow
def test_isolation(tmp_path: Path) -> None:
    query, more = "select current_setting('transaction_isolation') id", 'isolation = "SERIALIZABLE"'
    assert read(sql_feed(tmp_path, POSTGRESQL, query, more)).ids == ["serializable"]
    with pytest.raises(SettingsError, match="postgresql has no 'snapshot'"):
        read(sql_feed(tmp_path, POSTGRESQL, query, 'isolation = "snapshot"'))


@pytest.mark.parametrize(
    ("url", "query", "says"),
    [
        (SQLITE, "select shop from stock", "no column `id`"),
        (SQLITE, "select * from none", "no such table"),
        (SQLITE, "delete from stock returning id", "readonly"),
        ("sqlite:///none.db", "select 1", "none.db.*unable to open"),
        (POSTGRESQL, "select 1 / (2000 - n) id from generate_series(1, 3000) n", "by zero"),
    ],
)
def test_a_query_that_fails(tmp_path: Path, url: str, query: str, says: str) -> None:
    with pytest.raises(PollFailed, match=says):
        read(sql_feed(tmp_path, url, query))


@pytest.mark.parametrize(
    ("url", "query"), [(SQLITE, ENDLESS), (POSTGRESQL, "select 1 id from pg_sleep(60)")]
)
def test_a_query_ends_with_its_poll(tmp_path: Path, url: str, query: str) -> None:
    with pytest.raises(PollFailed, match="poll_time"):
        read(sql_feed(tmp_path, url, query), seconds=0.2)


@pytest.mark.parametrize(
    ("url", "query", "says"),
    [
        ("what", "select 1", "no database address"),
        (SQLITE, "select :a", ":a"),
        (SQLITE, "select :cursor", "`start`"),
    ],
)
def test_wrong_settings(tmp_path: Path, url: str, query: str, says: str) -> None:
    with pytest.raises(SettingsError, match=says):
        read(sql_feed(tmp_path, url, query))


def test_text_that_is_not_utf8_fails_in_its_own_row(tmp_path: Path) -> None:
    poll = read(sql_feed(tmp_path, SQLITE, "select cast(x'e9' as text) id union all select 'a'"))
    assert (poll.ids, len(poll.of(Unreadable))) == (["a"], 1)
