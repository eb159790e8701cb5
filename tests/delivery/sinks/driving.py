"""Declares sinks, and runs them without a new process."""

import json
import threading
from contextlib import contextmanager
from datetime import UTC, datetime

from streams.core.rows.instants import time_text
from streams.monitor.watcher import Watcher
from streams.runtime.pipeline import catch_up, runner_for
from streams.service.deadline import ThreadGroup


def sink(name="out", **settings):
    """A [[sink]] table. A dict becomes an inline table."""

    def toml(value):
        if isinstance(value, dict):
            return "{" + ", ".join(f"{json.dumps(k)} = {toml(v)}" for k, v in value.items()) + "}"
        return json.dumps(value, ensure_ascii=False)

    lines = (f"{key} = {toml(value)}\n" for key, value in {"name": name, **settings}.items())
    return "[[sink]]\n" + "".join(lines)


def run(project, rows=None, **options):
    """As `run --once`, or without rows as `sink --once`. Returns why each failed sink did."""
    now = time_text(datetime.now(UTC))
    if rows is not None:
        project.poll(rows, **options)
    feed = project.feed
    outcomes = catch_up([(feed, each) for each in feed.sink], project.mode, threading.Event(), now)
    return {name: reason for (_, name), reason in outcomes.items() if reason}


@contextmanager
def serving(project):
    """Run the sinks as a service does, for the length of the block."""
    feed, now = project.feed, time_text(datetime.now(UTC))
    with ThreadGroup(threading.Event()) as threads:
        for each in feed.sink:
            threads.start(each.name, runner_for(feed, each, project.mode, threads.stop, now).run)
        yield


def findings(project):
    return {found.code: found for found in Watcher(project.feed, project.mode).look().findings}
