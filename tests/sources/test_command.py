"""Programs as sources: plain rows, and Singer's messages."""

import json
import os
import sys
import threading

import pytest
from harness import counts, eventually
from sources.rig import make_feed, read

from streams.core.errors import PollFailed, SettingsError
from streams.sources.formats.blocks import Unreadable
from streams.sources.formats.items import PageEnd

TAP = """
import json, sys
options = dict(zip(sys.argv[1::2], sys.argv[2::2]))
since = json.load(open(options["--state"]))["at"] if "--state" in options else 0
script = json.load(open("script.json"))
open("asked", "w").write(str(since))
print(json.dumps({"type": "SCHEMA", "stream": "users", "schema": {}}))
print(json.dumps({"type": "RECORD", "stream": "other", "record": {"id": "x"}}))
for at in range(since + 1, script["rows"] + 1):
    print(json.dumps({"type": "RECORD", "stream": "users", "record": {"id": at, "at": at}}))
    print(json.dumps({"type": "STATE", "value": {"at": at}}))
sys.exit(script["status"])
"""


def source(code, more="", *arguments):
    command = json.dumps([sys.executable, "-IS", "-c", code, *arguments])
    return f'[source]\ntype = "command"\ncommand = {command}\n{more}'


def printing(folder, text, more=""):
    return read(make_feed(folder, source(f"print({text!r})", more)))


@pytest.mark.parametrize(
    ("text", "more"),
    [
        ('{"id":"1"}\n{"id":"2"}', ""),
        ('[{"id":"1"},\n{"id":"2"}]', ""),
        ("id\n1\n2", 'format = "csv"'),
        ('{"items":[{"id":"1"},{"id":"2"}]}', 'rows_at = "items"'),
    ],
)
def test_rows_in_any_format(tmp_path, text, more):
    assert printing(tmp_path, text, more).ids == ["1", "2"]


def test_values_stay_text_and_our_own_settings_stay_ours(tmp_path, monkeypatch):
    monkeypatch.setenv("STREAMS_DATABASE_URL", "postgresql://x")
    monkeypatch.setenv("KEY", "hunter2")
    code = (
        "import json, os, sys; print(json.dumps(dict(id=sys.argv[1], a=os.getenv('A'), "
        "ours=os.getenv('STREAMS_DATABASE_URL'), config=json.load(open(sys.argv[3])))))"
    )
    more = 'env = {A = "${KEY}"}\nconfig = {token = "${KEY}"}\n[scopes]\nlist = ["a"]'
    feed = make_feed(tmp_path, source(code, more, "{scope}"))
    assert read(feed, scope="a b; $HOME").rows == [
        {"id": "a b; $HOME", "a": "hunter2", "ours": None, "config": {"token": "hunter2"}}
    ]
    with pytest.raises(PollFailed, match="an option"):
        read(feed, scope="--help")


def test_a_program_that_fails_changes_nothing(embedded, monkeypatch):
    monkeypatch.setenv("KEY", "hunter2")
    embedded.configure(source=source("""print('{"id":1}\\n{"id":2}')"""))
    assert counts(embedded.poll()) == {"new": 2}
    code = """import os, sys; print('{"id":1,"v":2}'); sys.exit("bad token " + os.environ["A"])"""
    embedded.configure(source=source(code, 'env = {A = "${KEY}"}'))
    with pytest.raises(PollFailed, match=r"status 1: bad token \*\*\*$"):
        read(embedded.feed)
    assert counts(embedded.poll()) == {}


def test_a_stop_ends_the_program_and_its_children(tmp_path):
    os.mkfifo(tmp_path / "alive")
    code = "import os, time; pipe = open('alive', 'w'); os.fork(); time.sleep(200)"
    stop, ended = threading.Event(), []

    def watch():
        with (tmp_path / "alive").open() as pipe:
            stop.set()
            ended.append(pipe.read() == "")

    threading.Thread(target=watch, daemon=True).start()
    with pytest.raises(PollFailed, match="stopped"):
        read(make_feed(tmp_path, source(code)), stop=stop)
    eventually(lambda: ended)


def test_a_tap_resumes_from_the_state_of_rows_that_were_acknowledged(project):
    def poll(rows, status=0):
        (project.folder / "script.json").write_text(json.dumps({"rows": rows, "status": status}))
        report = project.poll()
        return int((project.folder / "asked").read_text()), report["new"]

    project.configure('[cursor]\norder = "at"', source=source(TAP, 'stream = "users"'))
    assert poll(3) == (0, 3)
    assert poll(1005, status=1) == (3, 1002)
    assert poll(1006) == (1003, 1)
    assert poll(1006) == (1006, 0)


def test_a_snapshot_is_given_no_state(tmp_path):
    (tmp_path / "script.json").write_text('{"rows": 2, "status": 0}')
    poll = read(make_feed(tmp_path, source(TAP, 'stream = "users"')), cursor='{"at": 1}')
    assert (poll.ids, poll.of(PageEnd)) == ([1, 2], [PageEnd()])


RECORD = '{"type":"RECORD","stream":"a","record":{"id":1.10}}\n'


def test_a_line_that_is_no_message_is_set_aside(tmp_path):
    poll = printing(tmp_path, f"{RECORD}INFO starting", 'format = "singer"')
    assert (poll.of(bytes), poll.of(Unreadable)[0].line) == ([b'{"id":1.10}'], 2)


@pytest.mark.parametrize(
    ("text", "more", "says"),
    [
        (RECORD, "", "set `stream`"),
        (RECORD, 'stream = "b"', "no stream 'b'; it gave 'a'"),
        (RECORD + RECORD.replace('"a"', '"b"'), 'format = "singer"', "several streams"),
        ('{"type":"BATCH","stream":"a"}', 'stream = "a"', "batch_config"),
        (RECORD, 'stream = "a"\n[limits]\nsource_bytes = 9', "source_bytes"),
    ],
)
def test_a_tap_that_cannot_be_used(tmp_path, text, more, says):
    with pytest.raises(PollFailed, match=says):
        printing(tmp_path, text, more)


@pytest.mark.parametrize(
    ("command", "says"), [('["ls -l"]', "no program 'ls -l'"), ('"ls"', "a list")]
)
def test_a_command_line_is_refused(tmp_path, command, says):
    with pytest.raises(SettingsError, match=says):
        read(make_feed(tmp_path, f'[source]\ntype = "command"\ncommand = {command}'))


def tap_says(project, *messages):
    lines = [json.dumps({"stream": "users"} | message) + "\n" for message in messages]
    (project.folder / "said").write_text("".join(lines))
    return project.poll()


def record(**fields):
    return {"type": "RECORD", "record": fields}


ECHO = source("print(open('said').read())", 'stream = "users"\n[cursor]\norder = "at"')


def test_a_new_version_of_a_taps_table_is_not_ignored(project):
    project.configure(source=ECHO)
    first, second = ({"type": "ACTIVATE_VERSION", "version": number} for number in (1, 2))
    assert tap_says(project, record(id=1, at=1), first)["new"] == 1
    assert tap_says(project, first, record(id=2, at=2))["new"] == 1
    report = tap_says(project, record(id=2, at=2), second)
    assert (report["outcome"], "remove [cursor]" in report["reasons"][0]) == ("failed", True)


@pytest.mark.parametrize("times", [(5, 6), ("2026-01-01 10:00:00", "2026-01-01T10:00:00.001Z")])
@pytest.mark.parametrize("has_order", [True, False])
def test_a_taps_delete_has_the_old_order_or_none(project, times, has_order):
    first, later = times
    rows = [record(id=number, at=first) for number in (1, 2)]
    old = {"at": first} if has_order else {}
    deletes = [
        record(id=number, _sdc_deleted_at="2026-02-01T00:00:00Z", **old) for number in (1, 2)
    ]
    project.configure(source=ECHO)
    assert counts(tap_says(project, *rows, deletes[0])) == {"new": 2, "deleted": 1}
    assert counts(tap_says(project, *rows, deletes[0])) == {"duplicates": 3}
    assert counts(tap_says(project, deletes[1])) == {"deleted": 1}
    assert counts(tap_says(project, record(id=1, at=later), record(id=2, at=later))) == {"new": 2}
