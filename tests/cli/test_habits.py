"""What every command line is expected to do."""

import os
import re
import shlex
import subprocess
import sys
from importlib.metadata import version
from xml.etree import ElementTree

import pytest

from ops import command_reference, demo_picture
from streams.cli.app import FILES

COMMANDS = dict(command_reference.commands())


def streams(*arguments, **variables):
    command = [sys.executable, "-X", "importtime", "-m", "streams", *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout, set(re.findall(r"\| +(\w+)[\w.]*$", done.stderr, re.MULTILINE))


def test_the_reference_is_up_to_date():
    stored = command_reference.PAGE.read_text(encoding="utf-8")
    assert stored == command_reference.page(), "run: python -m ops.command_reference"


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_ends_with_an_example_that_it_would_accept(name):
    command = COMMANDS[name]
    example = command.help.strip().splitlines()[-1].strip()
    assert example.startswith(f"Example: {name}")
    words = shlex.split(re.split(r" [|>] ", example)[0].removeprefix(f"Example: {name}"))
    command.make_context(name, words)


def test_help_lists_every_command_with_the_newcomers_first():
    text, modules = streams("--help")
    listed = re.findall(r"^  ([a-z-]+)  +[A-Z]", text.partition("Start here:")[2], re.MULTILINE)
    assert listed[:2] == ["compare", "init"]
    assert sorted(listed) == sorted({name.split()[0] for names in FILES.values() for name in names})
    assert "typer" in modules
    assert not modules & {"psycopg", "redis", "structlog", "fastapi"}


def test_one_poll_does_not_load_the_metrics_library(embedded):
    embedded.write([{"id": 1}])
    _, modules = streams("run", embedded.file, "--once", STREAMS_KAFKA="", **embedded.settings)
    assert "msgspec" in modules
    assert "prometheus_client" not in modules


def test_version_and_completion():
    assert streams("--version")[0] == f"streams {version('snapshot-streams')}\n"
    asked = {"_STREAMS_COMPLETE": "complete_bash", "COMP_WORDS": "streams sta", "COMP_CWORD": "1"}
    assert streams(**asked)[0].split() == ["status"]


def test_a_folder_of_feeds_and_no_color(embedded):
    embedded.poll([{"id": 1}])
    other = embedded.file.read_text().replace(embedded.name, "other")
    (embedded.folder / "other.toml").write_text(other)
    settings = embedded.settings | {"STREAMS_KAFKA": "", "FORCE_COLOR": "1", "TERM": "xterm"}
    streams("run", embedded.folder, "--once", **settings)
    coloured = streams("status", embedded.folder, **settings, NO_COLOR="")[0]
    plain = streams("status", embedded.folder, **settings, NO_COLOR="1")[0]
    assert coloured.count("healthy") == plain.count("healthy") == 2
    colour = re.compile(r"\x1b\[(\d;)?3\dm")
    assert colour.search(coloured)
    assert not colour.search(plain)


def test_control_characters_in_data_never_reach_the_terminal(embedded):
    odd = "\x1b]0;title\x07\x9b2J\r\u202e[bold]"
    embedded.poll([{"id": f"{odd}{n}", odd: 1} for n in range(9)])
    embedded.write([{"id": f"{odd}{n}", odd: odd} for n in range(9)])
    for command in (["check"], ["run", "--once"], ["status"]):
        shown = embedded.call(*command).stdout
        assert "\\x1b]0;title" in shown
        assert "[bold]" in shown
        assert shown.replace("\n", "").isprintable()


def test_the_picture_can_be_recorded_and_loads_nothing(tmp_path):
    for picture in (demo_picture.record(tmp_path), demo_picture.PICTURE.read_text("utf-8")):
        words = "".join(ElementTree.fromstring(picture).itertext()).replace("\xa0", " ")
        assert "238 unchanged" in words
        assert re.findall(r"\w+://[^\s\"]+", picture) == ["http://www.w3.org/2000/svg"]
