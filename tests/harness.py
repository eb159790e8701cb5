"""A feed in a folder of its own, driven as its users drive it."""

import json
import os
import signal
import sys
import threading
import time
import uuid
from concurrent import futures
from functools import cache
from pathlib import Path

import forked
from confluent_kafka.admin import AdminClient

from streams.feed.connections import Connections
from streams.feed.file import load_feed
from streams.modes import choose_mode
from streams.runtime.pipeline import run_once
from streams.stages.poller.poll import PollOptions
from streams.store.ledger import entries, epochs

ROOT = Path(__file__).resolve().parents[1]
FILE_SOURCE = '[source]\ntype = "file"\npath = "rows.jsonl"\n'


def eventually(condition, seconds=90):
    """The first true value of `condition`. The deadline is for hangs, and measures nothing."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, f"still false after {seconds} s: {condition}"
        time.sleep(min(0.05 + waited / 10, 0.5))  # asking takes CPU from what we wait for
    return value


def json_lines(text):
    return [json.loads(line) for line in text.split("\n") if line]


@cache
def _shared_brokers():
    return AdminClient({"bootstrap.servers": os.environ["STREAMS_KAFKA"], "log_level": 0})


def remove_from_brokers(prefix, brokers):
    """Delete a test's topics and groups, or the shared broker would run out of file descriptors."""
    if brokers != os.environ.get("STREAMS_KAFKA"):
        return  # the test's own, which end with it
    client = _shared_brokers()
    groups = client.list_consumer_groups().result().valid
    if topics := [name for name in client.list_topics(timeout=60).topics if prefix in name]:
        futures.wait(client.delete_topics(topics).values())
    if ours := [group.group_id for group in groups if prefix in group.group_id]:
        futures.wait(client.delete_consumer_groups(ours).values())  # but for those just killed


class Service:
    """A command that is left running."""

    def __init__(self, command, folder, environment):
        self._out, self._err = (folder / f"{uuid.uuid4().hex}.{end}" for end in ("out", "err"))
        self.process = forked.start(command, folder, environment, self._out, self._err)

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text()

    def events(self, name):
        whole_lines = self.stderr.rpartition("\n")[0]
        return [line for line in json_lines(whole_lines) if line["event"] == name]

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(60)


class Project:
    """`servers` holds the three STREAMS_* settings, or nothing for embedded mode."""

    def __init__(self, folder, servers):
        self.folder = Path(folder)
        self.name = f"test-{uuid.uuid4().hex[:12]}"
        self.file = self.folder / "feed.toml"
        self.settings = {"STREAMS_HOME": str(self.folder / "home"), **servers}
        self._services = []
        self.configure()

    def configure(self, tables="", *, top="", key=("id",), source=FILE_SOURCE):
        """Write the feed file: `top` goes above the tables."""
        head = f'name = "{self.name}"\nkey = {json.dumps(list(key))}'
        self.file.write_text("\n".join([head, top, source, tables]), encoding="utf-8")

    def write(self, rows, name="rows.jsonl"):
        """Replace the source in one step. A row is a dict, or a line of text."""
        lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
        draft = self.folder / "draft"
        draft.write_text("".join(line + "\n" for line in lines), encoding="utf-8")
        draft.replace(self.folder / name)

    @property
    def environment(self):
        others = {name: value for name, value in os.environ.items() if "STREAMS_" not in name}
        return others | self.settings

    @property
    def connections(self):
        config = self.settings.get("STREAMS_KAFKA_CONFIG")
        return Connections(
            kafka=self.settings.get("STREAMS_KAFKA"),
            kafka_config=config and Path(config),
            redis_url=self.settings.get("STREAMS_REDIS_URL"),
            database_url=self.settings.get("STREAMS_DATABASE_URL"),
            home=Path(self.settings["STREAMS_HOME"]),
        )

    @property
    def mode(self):
        return choose_mode(self.connections)

    @property
    def feed(self):
        return load_feed(self.file)

    def command(self, words, *flags):
        return [sys.executable, "-m", "streams", *words.split(), str(self.file), *map(str, flags)]

    def call(self, words, *flags, status=0):
        """`streams WORDS FEED FLAGS`, which must end with `status`, unless that is None."""
        arguments = (*words.split(), self.file, *flags)
        done = forked.streams(*arguments, cwd=self.folder, env=self.environment)
        assert "Traceback" not in done.stderr, done.stderr
        assert status in (None, done.returncode), (done.returncode, done.stdout, done.stderr)
        return done

    def results(self, words, *flags, status=0):
        return json_lines(self.call(words, *flags, "--json", status=status).stdout)

    def start(self, words, *flags):
        return self.spawn(self.command(words, *flags))

    def spawn(self, command):
        self._services.append(Service(command, self.folder, self.environment))
        return self._services[-1]

    def poll(self, rows=None, **options):
        """As `run --once --json`, without the cost of a new process."""
        if rows is not None:
            self.write(rows)
        return run_once(self.feed, self.mode, PollOptions(**options), threading.Event()).as_json()

    def database(self):
        return self.mode.open_database(create=True)

    def epoch(self):
        with self.database() as database:
            return epochs.latest(database, self.name)

    def ledger(self):
        """The latest epoch's deltas, by partition and `seq`."""
        epoch = self.epoch()
        with self.database() as database:
            return [
                delta
                for place in (epoch.partition_ids if epoch else [])
                for page in entries.deltas_after(database, place, 0)
                for delta in page
            ]

    def close(self):
        for service in self._services:
            service.stop(signal.SIGKILL)
        if brokers := self.settings.get("STREAMS_KAFKA"):
            remove_from_brokers(self.name, brokers)


def counts(report):
    """The counts of a report that are not zero."""
    names = ("new", "changed", "unchanged", "deleted", "duplicates", "quarantined", "held")
    assert report["rows"] == sum(report[name] for name in names if name != "deleted")
    return {name: report[name] for name in (*names, "deletes_held", "missing") if report[name]}
