"""Legal holds from a file or a query."""

import sqlite3
import threading
from contextlib import closing

import pytest
from delivery.subscribers.reading import rows
from harness import counts

from streams.admin.erase import erase
from streams.core.errors import StreamsError
from streams.core.protocol.erasure import Exclusion
from streams.store.ledger import decisions

FROM_FILE = '[holds]\nfile = "holds.csv"'


def test_a_listed_key_is_held_until_it_leaves_the_list(embedded):
    embedded.configure(FROM_FILE)
    registry = embedded.folder / "holds.csv"
    registry.write_text("id,case\n")
    embedded.poll(rows(3))
    registry.write_text("\ufeffID,Case\r\n1,26-114\r\n2,26-115\r\n")
    for _ in range(2):
        report = embedded.poll(rows(2, value=1))
    assert counts(report) == {"unchanged": 1, "held": 1, "deletes_held": 1}
    with pytest.raises(StreamsError, match="legal hold"):
        erase(embedded.feed, embedded.mode, Exclusion("", {"id": "1"}), threading.Event())
    registry.write_text("id,case\n")
    assert counts(embedded.poll()) == {"unchanged": 1, "changed": 1, "deleted": 1}
    with embedded.database() as database:
        chained = decisions.listed(database, embedded.name, "registry.changed")
        assert [it.statement.detail["count"] for it in chained] == [0, 2, 0]


@pytest.mark.parametrize("text", [None, "", "id,case\n,26-114\n", 'id,case\n1,"cut', "case\n1\n"])
def test_a_poll_fails_if_the_list_cannot_be_read(embedded, text):
    embedded.configure(FROM_FILE)
    if text is not None:
        (embedded.folder / "holds.csv").write_text(text)
    report = embedded.poll(rows(2))
    assert report["outcome"] == "failed"
    assert "the holds cannot be read" in report["reasons"][0]
    assert not embedded.ledger()


def test_a_query_with_scopes_and_a_masked_key(embedded):
    tables = """[holds]\nquery = "SELECT * FROM cases"\nurl = "sqlite:///registry.db"
        [scopes]\nlist = ["a", "b"]
        [transform]\nmask = ["id"]\nmask_key = "a key of sixteen bytes"
    """
    embedded.configure(tables, source='[source]\ntype = "file"\npath = "{scope}.jsonl"')
    with closing(sqlite3.connect(embedded.folder / "registry.db")) as registry:
        registry.executescript(
            "CREATE TABLE cases (id, scope); INSERT INTO cases VALUES (0, 'a'), (1, NULL)"
        )
    for scope in "ab":
        embedded.write(rows(3), f"{scope}.jsonl")
    assert counts(embedded.poll()) == {"new": 3, "held": 3}
