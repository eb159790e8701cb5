"""Feeds fail alone, say so, and are tried again."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from harness import Project, eventually
from prometheus_client import generate_latest

from streams.core.errors import SettingsError
from streams.core.health import Finding
from streams.feed.folder import FeedFolder
from streams.monitor.metrics import StageMetrics
from streams.monitor.watcher import Watcher
from streams.runtime.serve import serve
from streams.runtime.services import SERVICES
from streams.stages.poller.poll import PollOptions
from streams.store.ledger import findings

NEEDS_A_SECRET = '[source]\ntype = "file"\npath = "${file:secret}.jsonl"\n'


@contextmanager
def serving(*projects, **more):
    stop, feeds = threading.Event(), FeedFolder(project.file for project in projects)
    with ThreadPoolExecutor(1) as pool:
        served = pool.submit(serve, feeds, SERVICES, projects[0].mode, PollOptions(), stop, **more)
        try:
            yield
        finally:
            stop.set()
            served.result()


def found(project, code):
    status = Watcher(project.feed, project.mode).look()
    return [finding for finding in status.findings if finding.code == code]


@pytest.mark.slow
def test_a_broken_feed_says_so_and_recovers_while_another_runs(embedded, tmp_path_factory):
    broken, metrics = Project(tmp_path_factory.mktemp("b"), embedded.settings), StageMetrics()
    embedded.configure(top='every = "0.2s"')
    broken.configure(top='every = "0.2s"', source=NEEDS_A_SECRET)
    for project in (embedded, broken):
        project.write([{"id": 1}])
    with serving(embedded, broken, on_stage=metrics.add_stage):
        [finding] = eventually(lambda: found(broken, "service_failed"))
        assert (finding.subject, finding.next) == ("poller", f"streams check {broken.file}")
        assert "cannot read the secret" in finding.cause
        failed = f'streams_stage_failed{{feed="{broken.name}",stage="poller"}} 1.0'
        assert failed in generate_latest(metrics.registry).decode()
        embedded.write([{"id": 1}, {"id": 2}])
        eventually(lambda: len(embedded.ledger()) == 2)

        (broken.folder / "secret").write_text("rows")
        eventually(lambda: broken.ledger() and not found(broken, "service_failed"))


def test_a_process_with_no_working_feed_ends_with_the_error(embedded):
    embedded.configure(top='every = "1s"', source=NEEDS_A_SECRET)
    with pytest.raises(SettingsError, match="cannot read the secret"):
        serve(
            FeedFolder([embedded.file]), SERVICES, embedded.mode, PollOptions(), threading.Event()
        )


def test_a_stored_finding_keeps_its_first_time_until_it_is_cleared_or_expires(project):
    def finding(subject, cause):
        return Finding("service_failed", "it failed", cause, "streams check FEED", subject=subject)

    with project.database() as database:
        findings.store(database, project.name, finding("a", "first"))
        [first] = findings.standing(database, project.name)
        findings.store(database, project.name, finding("a", "second\0\ud800"), seconds=600)
        findings.store(database, project.name, finding("b", "expired"), seconds=-1)
        [second] = findings.standing(database, project.name, "service_failed")
        assert (second.cause, second.since) == ("second\0?", first.since)
        assert not findings.clear(database, project.name, "service_failed", "c")
        assert findings.clear(database, project.name, "service_failed")
        assert findings.standing(database, project.name) == []
