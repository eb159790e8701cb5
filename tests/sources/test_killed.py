"""A poller that is killed in the middle of any type of source loses and repeats nothing."""

import json
import signal
import sqlite3
from contextlib import closing

import pytest
from sources.test_command import TAP, source
from sources.test_kafka import Topic

COUNT, PAGE = 7000, 1000
ROWS = [{"id": number, "at": number} for number in range(1, COUNT + 1)]
CURSOR = '[cursor]\norder = "at"\nstart = "0"\n'
CODE = f"""
import os, signal

def rows():
    return ({{"id": number, "at": number}} for number in range(1, {COUNT} + 1))

def kill_once(row):
    if row["id"] == {COUNT - 500} and os.path.exists("armed"):
        os.remove("armed")
        os.kill(os.getpid(), signal.SIGKILL)
    return row
"""


def file(project, _request):
    project.write(ROWS)
    return '[source]\ntype = "file"\npath = "rows.jsonl"\n'


def http(_project, request):
    server = request.getfixturevalue("server")
    for page in range(COUNT // PAGE + 1):
        server.on(f"/rows?page={page + 1}", ROWS[page * PAGE :][:PAGE])
    return f'[source]\ntype = "http"\nurl = "{server.url}/rows"\npaging = {{ type = "page" }}\n'


def sql(project, _request):
    with closing(sqlite3.connect(project.folder / "a.db")) as database, database:
        database.execute("CREATE TABLE t (id, at)")
        database.executemany("INSERT INTO t VALUES (:id, :at)", ROWS)
    query = "SELECT * FROM t WHERE at > CAST(:cursor AS INT) ORDER BY at"
    return f'[source]\ntype = "sql"\nurl = "sqlite:///a.db"\nquery = "{query}"\n{CURSOR}'


def python(_project, _request):
    return '[source]\ntype = "python"\nfunction = "own:rows"\n'


def command(project, _request):
    project.write(ROWS)
    return f'[source]\ntype = "command"\ncommand = {json.dumps(["cat", "rows.jsonl"])}\n'


def singer(project, _request):
    (project.folder / "script.json").write_text(json.dumps({"rows": COUNT, "status": 0}))
    return source(TAP, 'stream = "users"\n[cursor]\norder = "at"\n')


def topic(_project, request):
    rows = Topic(request.getfixturevalue("servers")["STREAMS_KAFKA"])
    request.addfinalizer(lambda: rows.admin.client.delete_topics([rows.name])[rows.name].result())
    rows.put(*((row["id"] % 2, row["id"], None, row) for row in ROWS))
    return rows.source


@pytest.mark.slow
@pytest.mark.parametrize("make", [file, http, sql, python, command, singer, topic])
def test_every_row_comes_once(project, request, make):
    project.configure('[transform]\nfunction = "own:kill_once"', source=make(project, request))
    (project.folder / "own.py").write_text(CODE)
    (project.folder / "armed").touch()
    project.call("run", "--once", status=-signal.SIGKILL)
    project.call("run", "--once")
    deltas = sorted((int(delta.key["id"]), delta.op) for delta in project.ledger())
    assert deltas == [(row["id"], "new") for row in ROWS]
