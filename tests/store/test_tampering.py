"""What the database refuses, and what shows when its superuser does it anyway."""

import uuid
from concurrent.futures import Future
from contextlib import closing, nullcontext, suppress

import msgspec
import psycopg
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from delivery.subscribers.reading import ONE_PARTITION, rows
from harness import Project

from streams.core.errors import StreamsError
from streams.core.protocol.delta_batch import batches_of
from streams.core.protocol.erasure import Cover
from streams.core.protocol.records import identity
from streams.store.audit import heads
from streams.store.audit.verify import verify
from streams.store.ledger import decisions, entries, erasures

APPEND_ONLY = (
    "epochs",
    "stored_entries",
    "entry_runs",
    "decisions",
    "policies",
    "holds",
)


@pytest.fixture(scope="module", params=["embedded", "kafka"])
def audited(request, tmp_path_factory, servers):
    """Six entries, in a database of its own, since the tests take its guards off."""
    name, url = f"audit_{uuid.uuid4().hex}", servers["STREAMS_DATABASE_URL"]
    own = servers | {"STREAMS_DATABASE_URL": f"{url.rpartition('/')[0]}/{name}"}
    with psycopg.connect(url, autocommit=True) as server:
        if request.param == "kafka":
            server.execute(f"CREATE DATABASE {name}")
        folder = tmp_path_factory.mktemp("audited")
        with closing(Project(folder, own if request.param == "kafka" else {})) as project:
            project.configure(ONE_PARTITION)
            project.poll([*rows(3), {"no": "key"}])
            project.poll(rows(3, value=1))
            assert project.results("hold add", 1, "--reason", "a case")[0]["known"]
            yield project
        server.execute(f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")


class Undo(Exception):
    """Rolls the tampering back."""


def take_guards_off(database):
    if database.dialect == "postgres":
        for table in APPEND_ONLY:
            database.execute(f"ALTER TABLE {table} DISABLE TRIGGER USER")
    else:
        for (name,) in database.query("SELECT name FROM sqlite_master WHERE type = 'trigger'"):
            database.execute(f"DROP TRIGGER {name}")


def breaks_after(project, tamper):
    """The bad entries that `verify` names: without a head, and with one."""
    with project.database() as database, pytest.raises(Undo) as undone:  # noqa: PT012
        kept = heads.take(database, project.name)
        with database.transaction("test"):
            take_guards_off(database)
            tamper(database)
            raise Undo(*(verify(database, project.name, given).breaks for given in ([], [kept])))
    return [[bad.seq for bad in found] for found in undone.value.args]


def test_the_database_refuses_to_change_the_ledger(audited):
    with audited.database() as database:
        for table in APPEND_ONLY:
            column = "id" if table == "policies" else "feed"
            statements = [f"UPDATE {table} SET {column} = 'x'", f"DELETE FROM {table}"]
            if database.dialect == "postgres":  # SQLite has no TRUNCATE
                database.execute("SET session_replication_role = replica")
                statements.append(f"TRUNCATE {table}")
            for statement in statements:
                with pytest.raises(StreamsError, match="append-only"):
                    database.execute(statement)
        assert verify(database, audited.name).entries == 6


def test_these_tests_know_every_table_that_is_guarded(audited):
    with audited.database() as database:
        sql = "SELECT tbl_name FROM sqlite_master WHERE type = 'trigger'"
        if database.dialect == "postgres":
            sql = "SELECT relname::text FROM pg_trigger JOIN pg_class ON pg_class.oid = tgrelid"
        assert {table for (table,) in database.query(sql)} == set(APPEND_ONLY)


def columns(database, table):
    sql = "SELECT name, type FROM pragma_table_info(?)"
    if database.dialect == "postgres":
        sql = "SELECT column_name, data_type FROM information_schema.columns WHERE table_name = ?"
    return {name: kind.lower() for name, kind in database.query(sql, table)}


def edit(table, column, kind, where):
    other = {"text": f"coalesce({column}, '') || '0'", "blob": "x'00'", "bytea": "'0'"}
    sql = f"UPDATE {table} SET {column} = {other.get(kind, f'{column} + 1')} WHERE {where}"
    return lambda database: database.execute(sql)


@pytest.mark.parametrize(
    ("table", "where", "first"), [("stored_entries", "seq = 5", 5), ("entry_runs", "run = 4", 4)]
)
def test_an_edit_of_any_column_is_named(audited, table, where, first):
    with audited.database() as database:
        found = columns(database, table)
    assert len(found) > 10
    # A key of one field has no use for the other names.
    for column in found.keys() - {
        "feed",
        "epoch",
        "partition",
        "seq",
        "name_2",
        "name_3",
        "name_4",
    }:
        tamper = edit(table, column, found[column], where)
        assert breaks_after(audited, tamper) == [[first], [first]], column


@pytest.mark.parametrize(
    ("script", "alone", "with_head"),
    [
        pytest.param("DELETE FROM stored_entries WHERE seq = 3", [3], [3], id="removal"),
        pytest.param(
            "UPDATE stored_entries SET seq = -seq WHERE seq IN (2, 3);"
            "UPDATE stored_entries SET seq = 5 + seq WHERE seq < 0",
            [2],
            [2],
            id="reordering",
        ),
        pytest.param("DELETE FROM stored_entries WHERE seq > 4", [], [5], id="cut"),
        pytest.param("DELETE FROM stored_entries", [], [1], id="emptied"),
        pytest.param("UPDATE stored_entries SET feed = 'x' WHERE seq = 3", [3], [3], id="feed"),
        pytest.param("UPDATE stored_entries SET epoch = 2 WHERE seq = 6", [1], [6, 1], id="epoch"),
        pytest.param("DELETE FROM entry_runs WHERE run = 4", [4], [4], id="run"),
        pytest.param("UPDATE entry_runs SET partition = 7 WHERE run = 4", [4], [4], id="run moved"),
        pytest.param(
            "UPDATE stored_entries SET partition = 7 WHERE seq = 6", [1], [6, 1], id="moved"
        ),
    ],
)
def test_a_missing_or_misplaced_entry_is_named(audited, script, alone, with_head):
    found = breaks_after(audited, lambda db: [db.execute(sql) for sql in script.split(";")])
    assert found == [alone, with_head]


@pytest.mark.parametrize("table", ["decisions", "holds", "epochs", "policies"])
def test_an_edit_or_removal_in_the_other_chained_tables_is_named(audited, table):
    with audited.database() as database:
        found = columns(database, table)
    where = "number = 2" if table == "decisions" else "TRUE"
    tampers = [edit(table, column, kind, where) for column, kind in found.items()]
    if table == "decisions":
        tampers[list(found).index("number")] = lambda db: db.execute(
            "UPDATE decisions SET number = 9 WHERE number = 2"
        )
    for tamper in [*tampers, lambda db: db.execute(f"DELETE FROM {table} WHERE {where}")]:
        assert all(breaks_after(audited, tamper))


def test_a_hold_that_is_removed_with_its_decision_shows_against_a_head(audited):
    def remove(database):
        database.execute("DELETE FROM holds")
        database.execute("DELETE FROM decisions WHERE kind = 'hold.added'")

    assert breaks_after(audited, remove) == [[], [3]]


@pytest.mark.parametrize(
    "sql",
    [
        "INSERT INTO holds SELECT feed, 2, scope, replace(record, 'add', 'release') FROM holds",
        "INSERT INTO epochs SELECT feed, 2, record FROM epochs",
    ],
)
def test_a_row_that_is_added_without_a_decision_is_named(audited, sql):
    assert breaks_after(audited, lambda db: db.execute(sql)) == [[0], [0]]


def test_a_rewritten_chain_of_decisions_shows_against_a_head(audited):
    def rewrite(database):
        *_, last = decisions.listed(database, audited.name)
        database.execute("DELETE FROM decisions WHERE number = ?", last.number)
        said = last.statement
        decisions.record(
            database, audited.name, last.kind, said.detail, by="another", subject=last.subject
        )

    assert breaks_after(audited, rewrite) == [[], [3]]


def test_a_blank_row_needs_an_erasure_of_that_key(audited):
    def blank(database):
        cover = Cover(1, 0, "", {"id": "0"}, 4)
        erasures.blank(database, audited.name, erasures.Exclusion("", cover.key), [cover])
        assert verify(database, audited.name).erased == 2
        database.execute("UPDATE stored_entries SET after = NULL WHERE seq = 2")

    assert breaks_after(audited, blank) == [[2], [2]]
    with audited.database() as database, pytest.raises(StreamsError, match="append-only"):
        database.execute("UPDATE stored_entries SET after = NULL")


def test_history_checks_what_it_shows(embedded):
    embedded.poll(rows(2))
    with embedded.database() as database:
        take_guards_off(database)
        database.execute("""UPDATE stored_entries SET after = '{"id": 1}' WHERE seq = 2""")
    embedded.call("ledger history", 0)
    assert "broken: its `after`" in embedded.call("ledger history", 1, status=1).stdout


def test_a_rewritten_chain_shows_against_a_head(audited):
    deltas, place = audited.ledger(), audited.epoch().partition_id(0)
    deltas[1].after = '{"id": 1, "value": "forged"}'
    deltas[1].id = deltas[1].expected_id()

    def rewrite(database):
        database.execute("DELETE FROM stored_entries")
        database.execute("DELETE FROM entry_runs")
        entries.append(database, place, batches_of(deltas))

    assert breaks_after(audited, rewrite) == [[], [6]]


def test_an_export_is_verified_without_a_database(embedded):
    embedded.poll(rows(4))
    (embedded.folder / "head.json").write_text(embedded.call("ledger head", "--json").stdout)
    lines = embedded.call("ledger export", "--json").stdout.splitlines(keepends=True)
    embedded.settings["STREAMS_HOME"] = str(embedded.folder / "nowhere")

    def check(kept, status):
        (embedded.folder / "export").write_text("".join(kept))
        flags = "--file", "export", "--head", "head.json"
        return embedded.call("ledger verify", *flags, status=status)

    assert "4 entries" in check(lines, 0).stdout
    assert "seq 2: its `after`" in check([lines[0], lines[1].replace("value", "rate")], 1).stdout
    assert "seq 4: it is missing" in check(lines[:3], 1).stdout
    assert "line 4" in check([*lines[:3], lines[3][:50]], 1).stderr


def test_a_head_must_bear_the_right_signature(embedded):
    embedded.poll(rows(1))
    key, pem = Ed25519PrivateKey.generate(), serialization.Encoding.PEM
    private, public, file = (embedded.folder / name for name in ("private", "public", "head"))
    plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    private.write_bytes(key.private_bytes(pem, *plain))
    public.write_bytes(
        key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo)
    )
    with embedded.database() as database:
        signed = heads.take(database, embedded.name, private)
        with pytest.raises(StreamsError, match="not an Ed25519 private key"):
            heads.take(database, embedded.name, public)
    fields = msgspec.to_builtins(signed)
    as_documented = identity("head/2", *map(fields.get, ("feed", "taken_at", "heads", "decisions")))
    key.public_key().verify(bytes.fromhex(signed.signature), as_documented.encode())
    for change, message in [({"heads": []}, "was changed"), ({"signature": None}, "not signed")]:
        file.write_bytes(msgspec.json.encode(fields | change))
        with pytest.raises(StreamsError, match=message):
            heads.read(file, public)


@pytest.mark.parametrize("seq", [None, 1, 2, 3, 6])
def test_a_child_that_checks_the_later_entries_hides_no_break(audited, monkeypatch, seq):
    monkeypatch.setattr("streams.store.audit.verify._MANY_ENTRIES", 0)
    monkeypatch.setattr("streams.store.audit.verify.cores", lambda: 2)
    asked = []

    class Inline:
        def submit(self, function):
            asked.append(Future())
            asked[0].set_result(function())
            return asked[0]

        def close(self):
            pass

    monkeypatch.setattr("streams.store.audit.verify.Sandbox", Inline)
    with audited.database() as database, suppress(Undo), database.transaction("test"):
        take_guards_off(database)
        database.execute("UPDATE stored_entries SET source_offset = 99 WHERE seq = ?", seq or 0)
        alone = verify(database, audited.name)
        shared = verify(database, audited.name, reopen=lambda: nullcontext(database))
        raise Undo
    assert asked
    assert shared == alone
    assert [bad.seq for bad in shared.breaks] == ([seq] if seq else [])
