"""What the released code stored is taken up by today's: nothing is lost, repeated or refused."""

import json
import sqlite3
from contextlib import closing, contextmanager

import forked
import psycopg
import pytest
from admin.test_reprocess import sibling, story
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from harness import counts, json_lines

import streams

SUBSCRIBER = """
import json, sys, streams
for delta in streams.subscribe(sys.argv[1], follow=False, **json.loads(sys.argv[2])):
    print(json.dumps([delta.key["id"], delta.op, delta.version]))
"""


@contextmanager
def running(project, released):
    before = project.settings
    project.settings = before | released
    yield
    project.settings = before


def received(project, **arguments):
    program = "-c", SUBSCRIBER, project.name, json.dumps(arguments)
    done = forked.python(*program, cwd=project.folder, env=project.environment)
    assert done.returncode == 0, done.stderr
    return sorted(map(tuple, json_lines(done.stdout)))


def write_key_pair(folder):
    key, pem = Ed25519PrivateKey.generate(), serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    public = key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo)
    (folder / "private.pem").write_bytes(private)
    (folder / "public.pem").write_bytes(public)


@pytest.mark.parametrize("kind", ["snapshot", "cursor"])
def test_todays_code_goes_on_where_the_release_stopped(unmigrated, released, kind):
    project, folder = unmigrated, unmigrated.folder
    cursor = '[cursor]\norder = "at"\ndeleted = "gone"\n' if kind == "cursor" else ""
    project.configure(cursor + '[policy]\nignore = ["seen"]', top='schema = "schema.json"')
    (folder / "schema.json").write_text('{"properties": {"rate": {"type": "number"}}}')
    write_key_pair(folder)
    rows = {n: {"id": n, "at": n, "rate": 1.5, "name": "Zoë"} for n in range(1, 6)}

    def edit(number, at, **fields):
        rows[number] = {**rows.get(number, {}), "id": number, "at": at, **fields}
        project.write(sorted(rows.values(), key=lambda row: row["at"]))

    with running(project, released):
        edit(6, 6, rate="ask")
        (report,) = project.results("run", "--once", status=3)
        assert counts(report) == {"new": 5, "quarantined": 1}
        project.call("hold add", 2, "--reason", "case 7")
        assert len(received(project, group=project.name)) == 5
        project.call("export", "--position", "position.json")
        (folder / "head.json").write_text(
            project.call("ledger head", "--sign", "private.pem").stdout
        )
        (folder / "ledger.jsonl").write_text(project.call("ledger export").stdout, "utf-8")
        first_deltas = project.results("tail", "--from-start", "--no-follow")
        edit(1, 7, rate=2)
        edit(2, 8, rate=3)
        # With a broker, this poll stays on the topic.
        project.call("poll", "--once", status=None)

    edit(3, 9, rate=4, gone=kind == "cursor")
    if kind == "snapshot":
        del rows[3]
    edit(7, 10, rate=5)
    (report,) = project.results("run", "--once", status=3)
    assert (report["new"], report["changed"], report["deleted"]) == (1, 0, 1)

    later = [("1", "changed", 2), ("3", "deleted", 2), ("7", "new", 1)]
    assert received(project, group=project.name) == later
    assert received(project, start=(folder / "position.json").read_text()) == later
    deltas = project.results("tail", "--from-start", "--no-follow")
    assert len(deltas) == 8
    assert all(delta in deltas for delta in first_deltas)
    assert [item["key"] for item in project.results("quarantine list")] == [{"id": "6"}]
    assert [(at["key"], at["reason"]) for at in project.results("hold list")] == [
        ({"id": "2"}, "case 7")
    ]

    project.call("hold release", 2, "--reason", "closed")
    (report,) = project.results("run", "--once", status=3)
    assert (report["new"], report["changed"], report["deleted"]) == (0, 1, 0)
    head = ("--head", "head.json", "--public-key", "public.pem")
    (verdict,) = project.results("ledger verify", *head)
    assert (verdict["ok"], verdict["entries"]) == (True, 9)
    (verdict,) = project.results("ledger verify", *head, "--file", "ledger.jsonl")
    assert (verdict["ok"], verdict["entries"]) == (True, 5)


def test_a_ledger_that_was_tampered_with(embedded, first_release):
    with running(embedded, first_release):
        embedded.write([{"id": 1}, {"id": 2}])
        embedded.call("run", "--once")
    path = embedded.folder / "home/streams.db"
    with closing(sqlite3.connect(path)) as old:
        old.executescript(f"""
            CREATE VIEW mine AS SELECT count(*) FROM entries;
            DROP TRIGGER entries_no_update; UPDATE entries SET after = NULL WHERE seq = 2;
            DROP TRIGGER policies_no_update; UPDATE policies SET policy = '{{"only": ["id"]}}';
            INSERT INTO holds VALUES ('{embedded.name}', 1, '', 'junk');
        """)
    found = streams.verify(embedded.file, connections=embedded.connections)
    assert [bad.table for bad in found.breaks] == ["entries", "policies", "holds"]
    with closing(sqlite3.connect(path)) as new:
        assert new.execute("SELECT * FROM mine").fetchall() == [(2,)]


@pytest.mark.parametrize("unmigrated", ["kafka"], indirect=True)
def test_a_users_views_keep_their_options_or_are_named(unmigrated, first_release):
    with running(unmigrated, first_release):
        assert unmigrated.spawn(unmigrated.command("ledger migrate")[:-1]).process.wait() == 0
    with psycopg.connect(unmigrated.connections.database_url, autocommit=True) as database:
        database.execute("CREATE VIEW mine WITH (security_barrier) AS TABLE streams.entries")
        database.execute("CREATE MATERIALIZED VIEW public.copied AS TABLE streams.entries")
        with pytest.raises(streams.StreamsError, match=r"make them again: public\.copied"):
            unmigrated.database()
        database.execute("DROP MATERIALIZED VIEW copied")
        unmigrated.database().close()
        sql = "SELECT reloptions FROM pg_class WHERE relname = 'mine'"
        assert database.execute(sql).fetchall() == [(["security_barrier=true"],)]


@pytest.mark.parametrize("unmigrated", ["kafka"], indirect=True)
def test_reprocessing_reads_the_one_row_messages_of_a_release(unmigrated, released):
    project = unmigrated
    rows = [{"id": n, "rate": 1.5, "name": "Zoë"} for n in range(20)]
    with running(project, released):
        project.write(rows)
        project.call("run", "--once")
        project.call("hold add", 2, "--reason", "case 7")
        rows[1]["rate"] = rows[2]["rate"] = 2
        project.write([*rows[:-1], {"no": "key"}])
        project.call("run", "--once", status=3)
        project.write(rows[:-1])
        project.call("run", "--once")
    rows[3]["rate"] = 3
    project.poll(rows[:-1])

    again = sibling(project)
    (report,) = project.results("reprocess", "--into", again.file, status=3)
    assert report | {"polls": 4, "new": 20, "changed": 2, "deleted": 1, "quarantined": 1} == report
    assert story(again) == story(project)
