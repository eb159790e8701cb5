"""The settings on the sinks' page, and the mirror example."""

import re
import sqlite3
from contextlib import closing

import pytest
from harness import ROOT


def test_each_sink_on_the_page_is_accepted(embedded):
    blocks = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/sinks.md").read_text(), re.DOTALL)
    assert len(blocks) > 4
    for block in blocks:
        embedded.configure(block)
        assert len(embedded.feed.sink) == 1


@pytest.mark.slow
def test_the_mirror_example(embedded):
    embedded.file = ROOT / "examples/mirror/feed.toml"
    embedded.settings["MIRROR_DATABASE_URL"] = f"sqlite:///{embedded.folder}/mirror.db"
    embedded.call("run", "--once")
    with closing(sqlite3.connect(embedded.folder / "mirror.db")) as mirror:
        sql = "SELECT sum(rate) FROM rooms UNION ALL SELECT count(*) FROM rooms_history"
        assert mirror.execute(sql).fetchall() == [(590,), (4,)]
