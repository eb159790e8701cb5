"""The past: polls as of a time, dated files, git history, and net changes."""

import json
import os
import subprocess
import threading
from pathlib import Path

import pytest
from delivery.subscribers.test_docs import follow, page
from harness import counts

import streams
from streams.admin.backfill import backfill, dated_files, git_versions
from streams.core.errors import SettingsError
from streams.runtime.pipeline import run_once
from streams.stages.poller.poll import PollOptions
from streams.store.ledger import decisions


def day(number):
    return f"2026-03-{number:02}T00:00:00.000000Z"


def load(project, versions, **more):
    given = project.feed, versions, project.mode, PollOptions(), threading.Event()
    return [one.summary and one.summary.outcome for one in backfill(*given, **more)]


def test_dated_files_give_the_real_dates_and_net_changes(project):
    (project.folder / "old").mkdir()
    for number, rates in {1: (1, 1, 1), 2: (2, 2, 1, 1), 10: (1, 3, None, None, 1)}.items():
        rows = [{"id": n, "rate": rate} for n, rate in enumerate(rates) if rate]
        project.write(rows, f"old/rooms [final] 2026-03-{number:02}.jsonl")
    reports = project.results("backfill", "old", "--reason", "the archive")
    assert [(one["polled_at"], one["changed"]) for one in reports] == [
        (day(1), 0),
        (day(2), 2),
        (day(10), 2),
    ]
    assert load(project, dated_files(project.feed, "", [project.folder / "old"])) == [None] * 3
    life = project.results("ledger history", "0")
    assert [one["polled_at"] for one in life] == [day(1), day(2), day(10)]
    assert all(one["backfilled_at"] > day(31) for one in life)
    with project.database() as database:
        facts = list(decisions.listed(database, project.name, "poll.backfilled"))
    assert [fact.statement.reason for fact in facts] == ["the archive"] * 3

    table = project.call("changes", "--since", "2026-03-01", "--format", "csv").stdout.splitlines()
    assert table[0] == "op,id,field,before,after,at"
    assert sorted(line.removesuffix(f",{day(10)}") for line in table[1:]) == [
        *("changed,1,rate,1,3", "deleted,2,id,2,", "deleted,2,rate,1,"),
        *("new,4,id,,4", "new,4,rate,,1"),
    ]
    found = project.results("changes", "--since", day(1), "--until", day(2), "--op", "new")
    assert [(one["key"], one["after"]) for one in found] == [({"id": "3"}, {"id": 3, "rate": 1})]


def test_scopes_that_are_loaded_one_after_another_are_all_there_as_of_a_time(project):
    source = '[source]\ntype = "file"\npath = "{scope}.jsonl"'
    project.configure('[scopes]\nlist = ["a", "b"]\n[topics]\npartitions = 1', source=source)
    for scope in "ab":
        for number in (1, 3):
            project.write([{"id": 1, "day": number}], f"{scope}.jsonl")
            given = project.feed, project.mode, PollOptions(at=day(number)), threading.Event()
            run_once(*given, only_scope=scope)
    rows = streams.export(project.file, as_of=day(2), connections=project.connections)
    assert list(rows) == [{"_scope": scope, "id": 1, "day": 1} for scope in "ab"]


def test_time_only_goes_forwards(embedded):
    assert embedded.poll()["outcome"] == "failed"  # it changed nothing, so it closes no past
    assert counts(embedded.poll([{"id": 1}], at=day(5))) == {"new": 1}
    for at in (day(4), "2999-01-01T00:00:00.000000Z"):
        with pytest.raises(SettingsError, match=at):
            embedded.poll([{"id": 2}], at=at)
    for number in (4, 6):
        embedded.write([{"id": number}], f"2026-03-0{number}.jsonl")
    with pytest.raises(SettingsError, match=r"2026-03-04\.jsonl"):
        load(embedded, dated_files(embedded.feed, "", embedded.folder.glob("2026*")))
    assert len(embedded.ledger()) == 1


def test_a_failed_version_stops_it_until_it_is_fixed_or_skipped(embedded):
    def versions():
        return dated_files(embedded.feed, "", embedded.folder.glob("2026*"))

    for number, text in enumerate(['[{"id": 1}]', "[", "<html>", '[{"id": 4}]'], 1):
        embedded.write([text], f"2026030{number}.json")
    assert load(embedded, versions()) == ["finished", "failed"]
    embedded.write(['[{"id": 2}]'], "20260302.json")
    assert load(embedded, versions(), skip_failed=True) == [None, "finished", "failed", "finished"]
    assert load(embedded, versions()) == [None] * 4


def test_git_history_across_a_rename_a_merge_and_a_wrong_clock(embedded):
    def git(*words, at=None):
        subprocess.run(
            ["git", "-c", "user.name=t", "-c", "user.email=t@example.com", *words],
            cwd=embedded.folder,
            env=os.environ | ({"GIT_COMMITTER_DATE": at} if at else {}),
            check=True,
            capture_output=True,
        )

    def commit(rate, name, at):
        embedded.write([{"id": n, "rate": rate * (n == 0)} for n in range(9)], name)
        git("add", name)
        git("commit", "-m", "commit 1 2", at=at)

    git("init", "-b", "main")
    commit(1, "first.jsonl", day(1))
    git("mv", "first.jsonl", "rows.jsonl")
    commit(2, "rows.jsonl", day(3))
    commit(3, "rows.jsonl", day(2))
    git("switch", "-c", "side")
    commit(4, "rows.jsonl", day(4))
    commit(5, "rows.jsonl", day(5))
    git("switch", "main")
    git("merge", "--no-ff", "-m", "merge", "side", at=day(6))
    assert load(embedded, git_versions(embedded.feed, [""])) == ["finished"] * 4
    life = [delta for delta in embedded.ledger() if delta.key == {"id": "0"}]
    assert [(json.loads(delta.after)["rate"], delta.polled_at) for delta in life] == [
        *((1, day(1)), (2, day(3))),
        *((3, day(3).replace("0Z", "1Z")), (5, day(6))),
    ]
    git("rm", "rows.jsonl")
    git("commit", "-m", "gone", at=day(7))
    commit(6, "rows.jsonl", day(8))
    assert load(embedded, git_versions(embedded.feed, [""])) == [None] * 4 + ["finished"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("rooms_20260301.csv", "2026-03-01T00:00:00"),
        ("rooms-2026-03-01T09-30-05Z.csv.gz", "2026-03-01T09:30:05"),
        ("20260301093005.csv", "2026-03-01T09:30:05"),
        ("rooms 2026.03.01 0930+0100 (2).xlsx", "2026-03-01T08:30:00"),
        ("2026/03/01/rooms.csv", "2026-03-01T00:00:00"),
        ("rooms 13-03-2026.csv", "2026-03-13T00:00:00"),
        ("rooms 1 March 2026.csv", "2026-03-01T00:00:00"),
        ("rooms-2026-03.csv", "2026-03-01T00:00:00"),
        ("rooms 03-04-2026.csv", "date_order"),
        ("2026-03-01_2026-03-07.csv", "several dates"),
        ("rooms-2026-02-30.csv", "put the file's date in its name"),
        ("rooms.csv", "put the file's date in its name"),
    ],
)
def test_a_files_time_is_read_from_its_name(embedded, monkeypatch, name, expected):
    monkeypatch.chdir(embedded.folder)
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    try:
        found = dated_files(embedded.feed, "", [path])[0].at
    except SettingsError as error:
        found = str(error).removeprefix(name)
    assert expected in found


@pytest.mark.slow
def test_the_manual(embedded):
    section = page("sources.md").partition("\n## Backfill\n")[2]
    follow(embedded, section.replace('"rates"', f'"{embedded.name}"'))
    assert len(embedded.ledger()) == 7
