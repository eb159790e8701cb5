"""`[transform]`: what each step does, and where hidden values must never be."""

import hmac
import json
import logging

import pytest
from harness import counts

from streams.core.errors import SettingsError
from streams.queries.page import named_key
from streams.store.ledger import holds

CSV = '[source]\ntype = "file"\npath = "rows.csv"\n'
HIDING = '[transform]\ndrop = ["ssn", "kin.ssn"]\nmask = ["email"]\nmask_key = "${MASK_KEY}"\n'


@pytest.fixture(autouse=True)
def _mask_key(monkeypatch):
    monkeypatch.setenv("MASK_KEY", "a key for the tests")


def hashed(text):
    return hmac.digest(b"a key for the tests", text.encode(), "sha256").hex()


def rows(project):
    return [json.loads(delta.after) for delta in project.ledger() if delta.after]


def stored(project):
    return b"".join(p.read_bytes() for p in (project.folder / "home").rglob("*") if p.is_file())


def test_the_steps_run_in_order_and_keep_every_digit(embedded):
    (embedded.folder / "tidy.py").write_text(
        "def rows(row):\n"
        "    for tag in row.pop('tags'):\n"
        "        row['tag'] = tag\n"
        "        yield row\n"
    )
    embedded.configure(
        """[transform]
        rename = { ID="id", meta.price="rate", "lines.*.qty"="lines.*.units", a="b", b="a" }
        default = { kind = "plain", ship.by = 2026-03-01 }
        where = { kind = ["plain"], open = true }
        function = "tidy:rows"
        drop = ["meta"]""",
        key=("id", "tag"),
    )
    first = '"ID":1,"meta":{"price":0.10000000000000000000001},"lines":[{"qty":2}],"a":1,"b":2'
    report = embedded.poll(
        [
            f'{{{first},"open":"TRUE","kind":null,"tags":["x","y"]}}',
            {"ID": 2, "open": False, "tags": ["x"]},
            {"ID": 3, "open": True, "kind": "other", "tags": ["x"]},
            {"ID": 4, "tags": ["x"]},
        ]
    )
    assert counts(report) == {"new": 2}
    assert [delta.after for delta in embedded.ledger()] == [
        '{"a":2,"b":1,"id":1,"kind":"plain","lines":[{"units":2}],"open":"TRUE",'
        f'"rate":0.10000000000000000000001,"ship":{{"by":"2026-03-01"}},"tag":"{tag}"}}'
        for tag in "xy"
    ]


def test_a_rename_never_overwrites_another_value(embedded):
    embedded.configure('[transform]\nrename = { price = "rate" }')
    report = embedded.poll([{"id": 1, "price": 5, "rate": 6}, {"id": 2, "price": 5, "rate": None}])
    assert counts(report) == {"new": 1, "quarantined": 1}
    assert "'price' over 'rate'" in report["reasons"][0]


def test_a_table_is_read_by_the_names_before_the_transform(embedded):
    embedded.configure(
        '[transform]\nrename = { sku = "id" }\ndefault = { size = "one" }\n[policy]\nonly = ["id"]',
        key=("id", "size"),
        source=CSV,
    )
    assert counts(embedded.poll(embedded.write(["Price list", "SKU,n", "a,1"], "rows.csv"))) == {
        "new": 1
    }
    assert rows(embedded) == [{"id": "a", "size": "one", "n": "1"}]


def test_a_function_can_make_the_key_of_a_table(embedded):
    (embedded.folder / "tidy.py").write_text(
        "def rows(row):\n    return {'id': row['a'] + row['b']}"
    )
    embedded.configure('[transform]\nfunction = "tidy:rows"', source=CSV)
    embedded.write(["", "a;b", "1;2", "3;4;surplus", "5;6"], "rows.csv")
    assert counts(embedded.poll()) == {"new": 2, "quarantined": 1}
    assert rows(embedded) == [{"id": "12"}, {"id": "56"}]


def test_hidden_values_are_stored_nowhere(embedded, caplog):
    caplog.set_level(logging.INFO)
    (embedded.folder / "tidy.py").write_text(
        "def rows(row):\n    if row.get('bad'):\n        int(row['ssn'])\n    yield row\n"
    )
    embedded.configure(HIDING + 'function = "tidy:rows"\n[limits]\nrow_bytes = 200')
    secret = {"ssn": "canary-1", "email": "canary-2"}
    report = embedded.poll(
        [
            {"id": 1, **secret, "kin": [{"SSN ": "canary-3"}]},
            {"id": 1, **secret, "other": 1},
            {"id": 2, "Email": 7.0, "email": None},
            {"id": 3, **secret, "bad": True},
            {"id": 4, **secret, "long": "x" * 300},
            secret,
            '{"id": 5, "ssn": "canary-4"',
        ]
    )
    assert counts(report) == {"new": 2, "duplicates": 1, "quarantined": 4}
    assert rows(embedded) == [
        {"id": 1, "email": hashed("canary-2"), "kin": [{}]},
        {"id": 2, "Email": hashed("7"), "email": None},
    ]
    assert "(line 4): tidy:rows: ValueError (tidy.py, line 3)" in str(report["reasons"])
    assert "canary" not in str(report) + str([vars(record) for record in caplog.records])
    assert b"canary" not in stored(embedded)


@pytest.mark.parametrize(
    ("name", "more", "text"),
    [
        ("a.csv", "", "id,ssn,ssn,email,email,email 3\n1,canary,canary,canary,canary,kept"),
        (
            "a.xml",
            'rows_at = "l.r"',
            '<l><r><id>1</id><ssn old="canary">canary</ssn><v>kept</v>'
            "<people><person><ssn>canary</ssn></person></people></r></l>",
        ),
    ],
)
def test_a_hidden_field_under_the_names_that_a_format_gives_it(embedded, name, more, text):
    hiding = 'drop = ["ssn"]\nmask = ["email"]\nmask_key = "a-long-secret"'
    if name == "a.xml":
        hiding = 'drop = ["ssn", "people.person.*.ssn"]'
    embedded.configure(
        f"[transform]\n{hiding}", source=f'[source]\ntype = "file"\npath = "{name}"\n{more}'
    )
    embedded.write([text], name)
    assert counts(embedded.poll()) == {"new": 1}
    assert "kept" in rows(embedded)[0].values()
    assert b"canary" not in stored(embedded)


def test_a_table_without_its_header_is_not_quoted(embedded):
    embedded.configure(HIDING, source=CSV)
    embedded.write(["1,canary-1,canary-2"], "rows.csv")
    report = embedded.poll()
    assert report["outcome"] == "failed"
    assert "canary" not in str(report)


def test_a_misspelled_hidden_field_is_named(embedded, caplog):
    embedded.configure('[transform]\ndrop = ["snn", "ssn"]')
    embedded.poll([{"id": 1, "ssn": 1}])
    [warning] = [record for record in caplog.records if record.event == "transform.unmatched"]
    assert warning.fields["fields"] == ["snn"]


def test_a_row_whose_function_fails_is_not_deleted(embedded):
    (embedded.folder / "tidy.py").write_text("def rows(row):\n    yield {'id': row['n'] + 0}")
    embedded.configure('[transform]\nfunction = "tidy:rows"')
    embedded.poll([{"n": 1}, {"n": 2}, {"n": "3"}])
    report = embedded.poll([{"n": 1}, {"n": 3}, {"n": "2"}])
    assert (report["deleted"], report["deletes_withheld"]) == (0, True)


def test_a_function_that_builds_new_rows_loses_no_delete_of_a_cursor_feed(embedded):
    (embedded.folder / "tidy.py").write_text("def rows(row):\n    yield {'id': row['id']}")
    embedded.configure('[transform]\nfunction = "tidy:rows"\n[cursor]\norder="n"\ndeleted="gone"')
    embedded.poll([{"id": 1, "n": 1}, {"id": 1, "n": 2, "gone": True}])
    assert [delta.op for delta in embedded.ledger()] == ["new", "deleted"]


def test_a_database_error_does_not_quote_a_hidden_value(embedded, servers):
    query = "SELECT ('can' || 'ary')::int AS id"
    source = f'[source]\ntype = "sql"\nurl = "{servers["STREAMS_DATABASE_URL"]}"\nquery = "{query}"'
    embedded.configure(HIDING, source=source)
    assert embedded.poll()["reasons"][0].endswith("failed: InvalidTextRepresentation")


def test_a_function_that_blocks_or_never_ends_is_stopped(embedded):
    (embedded.folder / "tidy.py").write_text(
        "import itertools, threading\n"
        "def rows(row):\n"
        "    threading.Event().wait(row['wait'])\n"
        "    return itertools.repeat({})"
    )
    embedded.configure('[transform]\nfunction = "tidy:rows"')
    assert "more than 100,000 rows" in embedded.poll([{"wait": 0}])["reasons"][0]
    embedded.configure('[transform]\nfunction = "tidy:rows"\n[limits]\npoll_time = "200ms"')
    assert "poll_time" in embedded.poll([{"wait": 3}])["reasons"][0]


def test_a_cursor_feed_masks_a_parked_row_once_and_deletes_what_leaves_the_filter(project):
    project.configure(
        HIDING + 'where = { state = ["open"] }\n[cursor]\norder = "n"', key=("email",)
    )
    ann = {"email": "ann", "state": "open", "ssn": "canary", "kin": {"ssn": "canary"}}
    project.poll([ann | {"n": 1}, {"email": "bob", "state": "shut", "n": 1}])
    assert named_key(project.feed, "", ["ann"]) == named_key(project.feed, "", [hashed("ann")])
    project.call("hold add", "ann", "--reason", "a case")
    assert project.poll([ann | {"n": 2, "note": "held"}])["held"] == 1
    with project.database() as database:
        [event] = holds.events(database, project.name)
    assert event.key == {"email": hashed("ann")}
    project.call("hold release", "ann", "--reason", "closed")
    project.poll([])
    project.poll([ann | {"n": 3, "state": "shut"}])
    assert [(delta.op, delta.key["email"]) for delta in project.ledger()] == [
        (op, hashed("ann")) for op in ("new", "changed", "deleted")
    ]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ('mask = ["a"]', "mask_key"),
        ('mask = ["a"]\nmask_key = "${NO_SUCH_KEY}"', "NO_SUCH_KEY"),
        ('drop = ["id"]', "hides 'id'"),
        ('rename = { a = "b" }\ndrop = ["a"]', "call it 'b'"),
        ('rename = { "a.*.b" = "b" }', "out of a list"),
        ("rename = { a = 1 }", "old_name"),
        ("where = { a = [] }", "`where` needs"),
        ("default = { a = nan }", "not a JSON number"),
        ('function = "tidy.py"', "module:function"),
        ('function = "absent:rows"', "cannot use absent:rows"),
        ('function = "os:getcwd"', "cannot use os:getcwd"),
        ('dorp = ["a"]', "did you mean `drop`"),
    ],
)
def test_a_bad_setting_is_named(embedded, settings, words):
    embedded.configure(f"[transform]\n{settings}")
    with pytest.raises(SettingsError, match=words):
        embedded.poll([{"id": 1}])


@pytest.mark.parametrize("odd", ["", '{"id":9,"title":"t","name":"other"}\n', "[]\n"])
def test_alike_rows_are_reshaped_together_as_each_would_be_alone(embedded, odd):
    embedded.configure(
        '[transform]\nrename = { title = "name", a = "b", b = "a" }\ndrop = ["ssn"]\n'
    )
    line = '{"id":%d,"title":"é","a":1.50,"SSN ":"123","b":{"ssn":[1]}}\n'
    (embedded.folder / "rows.jsonl").write_text(line % 1 + line % 2 + odd)
    embedded.call("run", "--once", status=3 if odd else 0)
    reshaped = '{"id":%d,"name":"é","b":1.50,"a":{"ssn":[1]}}'
    assert [delta.after for delta in embedded.ledger()] == [reshaped % 1, reshaped % 2]
