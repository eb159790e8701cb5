"""A large file's rows are hashed in a child process, with the same results."""

import json
import os

import pytest
from harness import counts

from streams.service.log import Log
from streams.sources import file
from streams.stages.poller import batcher, fast_path_process
from streams.stages.poller.fast_path import FastPath


@pytest.fixture
def hashed_here(embedded, monkeypatch):
    """How many rows this process has given to its own fast path."""
    monkeypatch.setattr(Log, "owns_process", True)
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    monkeypatch.setattr(file, "BYTES_MIN", 0)
    monkeypatch.setattr(fast_path_process, "FILE_BYTES_MIN", 0)
    monkeypatch.setattr(batcher, "BATCH_ROWS", 10)
    (embedded.folder / "s.json").write_text(json.dumps({"required": ["rate"]}))
    embedded.configure('[policy]\nignore = ["at"]', top='schema = "s.json"')
    sizes, real = [], FastPath.identify
    monkeypatch.setattr(FastPath, "identify", lambda it, r: sizes.append(len(r)) or real(it, r))
    return sizes


def rows(poll):
    sound = [{"id": n, "rate": poll if n == 250 else 0, "at": poll} for n in range(300)]
    return [*sound[:100], {"id": "no rate"}, "{", *sound[100:]]


def test_the_child_does_the_hashing_and_keeps_the_cache(embedded, hashed_here):
    assert counts(embedded.poll(rows(1))) == {"new": 300, "quarantined": 2}
    assert counts(embedded.poll(rows(2))) == {"changed": 1, "unchanged": 299, "quarantined": 2}
    assert [delta.key["id"] for delta in embedded.ledger()] == [*map(str, range(300)), "250"]
    assert hashed_here == []
    (cache,) = embedded.connections.cache(embedded.name).iterdir()
    assert cache.stat().st_size > 300 * 72


def test_the_poll_goes_on_if_the_child_dies(embedded, hashed_here, monkeypatch):
    real = fast_path_process.FastPathProcess.submit

    def submit(process, some):
        if b'"id": 200,' in b"".join(some):
            process._child.kill()
        real(process, some)

    monkeypatch.setattr(fast_path_process.FastPathProcess, "submit", submit)
    assert counts(embedded.poll(rows(1))) == {"new": 300, "quarantined": 2}
    assert [delta.key["id"] for delta in embedded.ledger()] == list(map(str, range(300)))
    assert all(delta.key["id"] == str(json.loads(delta.after)["id"]) for delta in embedded.ledger())
    assert 0 < sum(hashed_here) < 300
