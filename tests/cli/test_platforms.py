"""Commands where the machine is not as a developer's: another charset, a user without a name."""

import getpass
import os
import subprocess
import sys

from typer.testing import CliRunner

from streams.cli.app import app


def test_output_in_a_charset_that_lacks_some_letters(tmp_path):
    for name, city in (("old.csv", "Köln"), ("new.csv", "東京")):
        (tmp_path / name).write_text(f"id,city\n1,{city}\n2,Oslo\n", encoding="utf-8")
    done = subprocess.run(
        [sys.executable, "-m", "streams", "compare", "old.csv", "new.csv", "--key", "id"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
        capture_output=True,
        encoding="cp1252",
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert "Köln" in done.stdout
    assert "\\u6771" in done.stdout


def test_a_hold_by_a_user_without_a_name(embedded, monkeypatch):
    def nameless():
        raise KeyError("getpwuid(): uid not found")

    embedded.poll([{"id": 1}])
    monkeypatch.setattr(getpass, "getuser", nameless)
    monkeypatch.setattr(os, "environ", embedded.environment)
    words = ["hold", "add", str(embedded.file), "1", "--reason", "a lawsuit"]
    assert CliRunner().invoke(app, words, catch_exceptions=False).exit_code == 0
    assert embedded.results("hold list")[0]["by"] == "unknown"
