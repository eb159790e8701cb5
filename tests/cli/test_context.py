"""A feed's name in place of its file, and a folder in place of one feed."""

import forked
import pytest
from harness import FILE_SOURCE, json_lines

from streams.feed.file import load_feed

SINK = '[[sink]]\nname = "copy"\ntype = "files"\npath = "${OUT}"\n'


def call(project, *words, status=0):
    done = forked.streams(*words, cwd=project.folder, env=project.environment)
    assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stderr
    return done


@pytest.mark.slow
def test_readers_give_the_same_by_name_as_by_file(project):
    project.configure('[policy]\nignore = ["seen"]\n' + SINK)
    project.settings["OUT"] = "out"
    for rate, seen in ((1, 1), (2, 2), (1, 3)):
        project.write([{"id": 1, "rate": rate, "seen": seen}, {"id": 2, "rate": seen}, "{"])
        project.call("run", "--once", status=3)
    del project.settings["OUT"]
    since = project.results("polls")[-1]["polled_at"]
    readers = {
        "changes": ["--since", since],
        "tail": ["--from-start", "--no-follow", "--key", "2"],
        "ledger history": ["1"],
        "replay": ["--sink", "copy", "--from", "start", "--dry-run"],
        **{words: [] for words in ("polls", "ledger verify", "ledger events", "quarantine list")},
        **{words: [] for words in ("epoch list", "scope list", "subscriber list")},
    }
    by_file = {words: project.results(words, *flags) for words, flags in readers.items()}
    project.file.unlink()
    for words, flags in readers.items():
        by_name = json_lines(call(project, *words.split(), project.name, *flags, "--json").stdout)
        assert sorted(map(str, by_name)) == sorted(map(str, by_file[words])) != [], words
    assert [change["key"] for change in by_file["changes"]] == [{"id": "2"}]
    assert len(json_lines(call(project, "export", project.name).stdout)) == 2


def test_status_by_name_knows_the_schedule(embedded):
    embedded.configure(top='every = "1ms"')
    embedded.poll([{"id": 1}], at="2020-01-01T00:00:00.000000Z")
    (status,) = json_lines(call(embedded, "status", embedded.name, "--json", status=3).stdout)
    assert [finding["code"] for finding in status["findings"]] == ["poller_dead"]


def test_a_feed_without_an_outline_is_read_by_its_history(embedded):
    embedded.poll([{"id": 1}])
    with embedded.database() as database:
        database.execute("DELETE FROM outlines")
    assert call(embedded, "export", embedded.name).stdout == '{"id": 1}\n'


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["hold", "list", "{name}x"], "did you mean {name}?"),
        (["hold", "list", "gone.toml"], "cannot read the feed file"),
        (["epoch", "new", "{name}"], "needs the feed file"),
        (["feed", "pause", "{name}"], "needs the feed file"),
        (["ledger", "history", "{name}", "1"], "give its hash"),
        (["export", "."], "is a folder"),
    ],
)
def test_what_a_name_cannot_do(embedded, words, message):
    embedded.configure('[transform]\nmask = ["id"]\nmask_key = "kept-from-the-ledger"')
    embedded.poll([{"id": 1}])
    done = call(embedded, *(word.format(name=embedded.name) for word in words), status=2)
    assert message.format(name=embedded.name) in done.stderr
    with embedded.database() as database:
        assert "kept-from" not in str(database.query("SELECT record FROM outlines"))


def test_a_folder_gives_each_feed_in_turn(embedded):
    embedded.write([{"id": 1}, "{"])
    (embedded.folder / "other.toml").write_text(f'name = "other"\nkey = ["id"]\n{FILE_SOURCE}')
    call(embedded, "run", ".", "--once", status=3)
    for words in ("polls", "ledger verify", "ledger head", "quarantine list", "feed pause"):
        listed = json_lines(call(embedded, *words.split(), ".", "--json").stdout)
        assert [one["feed"] for one in listed] == [embedded.name, "other"]
    assert "other\nepoch" in call(embedded, "epoch", "list", ".").stdout
    (embedded.folder / "early.toml").write_text(f'name = "unrun"\nkey = ["id"]\n{FILE_SOURCE}')
    done = call(embedded, "ledger", "verify", ".", "--json", status=1)
    assert ("unrun" in done.stderr, len(json_lines(done.stdout))) == (True, 2)


def test_a_feed_without_a_source_is_not_polled(embedded):
    embedded.write([{"id": 1}])
    (embedded.folder / "pushed.toml").write_text('name = "pushed"\nkey = ["id"]\n')
    assert "`source` is missing" in call(embedded, "run", "pushed.toml", "--once", status=2).stderr
    assert len(json_lines(call(embedded, "run", ".", "--once", "--json").stdout)) == 1


def test_the_defaults_can_use_the_name(embedded):
    embedded.configure(source="")
    (embedded.folder / "_defaults.toml").write_text(
        '[source]\ntype = "file"\npath = "${name}/{name}.csv"\n'
        '[[sink]]\nname = "a"\ntype = "webhook"\nurl = "${URL_{name}}"\ntemplate = "{name}"'
    )
    feed = load_feed(embedded.file)
    assert feed.source.path == f"${{name}}/{embedded.name}.csv"
    assert (feed.sink[0].url, feed.sink[0].template) == (f"${{URL_{embedded.name}}}", "{name}")


def test_the_status_of_a_fleet_has_the_worst_first(embedded):
    (embedded.folder / "_defaults.toml").write_text(
        'key = ["id"]\n[source]\ntype = "file"\npath = "{name}.jsonl"'
    )
    embedded.file.unlink()
    for name, rows in {"fine": [{"id": 1}], "flawed": [{"id": 1}, "{"], "gone": None}.items():
        (embedded.folder / f"{name}.toml").write_text(f'name = "{name}"')
        if rows:
            embedded.write(rows, f"{name}.jsonl")
    call(embedded, "run", ".", "--once", status=1)
    lines, *details = call(embedded, "status", ".", status=3).stdout.split("\n\n")
    assert [line.split()[0] for line in lines.splitlines()] == ["gone", "flawed", "fine"]
    assert [part.partition(":")[0] for part in details] == ["gone", "flawed"]
