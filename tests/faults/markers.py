"""A feed with a marker in each row and every type of sink, and a search for markers everywhere."""

import json
import sqlite3
import threading
from base64 import b64encode
from collections import Counter
from contextlib import closing, suppress
from unittest.mock import patch

import psycopg
import pyarrow.parquet
import redis
from confluent_kafka.admin import AdminClient
from delivery.sinks.driving import run, sink
from faults.scenes import raw_messages
from sources.rig import Reply

import streams
from streams.admin.erase import erase, lift
from streams.admin.reprocess import reprocess
from streams.admin.subscribers import replay
from streams.core.errors import Fenced
from streams.core.protocol.erasure import Exclusion
from streams.feed.file import load_feed
from streams.runtime.pipeline import catch_up, open_poller
from streams.stages.poller.kept_out import KeptOut
from streams.stages.poller.poll import PollOptions
from streams.store.audit import archive
from streams.store.ledger import erasures

NEVER = threading.Event()
DROPPED = "zz-dropped"
KEYS = range(101, 115)


def holds(content, marker):
    """Whether a marker is there, as it is or in base64, as quarantine keeps a row's bytes."""
    padded = (marker.encode()[start:] for start in range(3))
    encoded = (b64encode(text[: len(text) // 3 * 3]).decode() for text in padded)
    return any(spelling in content for spelling in (marker, *encoded))


class Killed(BaseException):
    pass


def kill(*_):
    raise Killed


class Scene:
    """Each step does one thing that a user or a fault might. `check` then searches."""

    def __init__(self, project, server, random, postgres=None, *, cursor, starts_embedded=False):
        self.project, self.server, self.random, self.postgres = project, server, random, postgres
        self.servers = dict(project.settings)
        if starts_embedded:
            project.settings = {"STREAMS_HOME": project.settings["STREAMS_HOME"]}
        self.cursor = cursor
        self.lives = dict.fromkeys(KEYS, 0)
        self.polls = 0
        self.erased = {}
        """Each erased marker, with what had been sent by the time that `erase` returned."""
        self.backup = None
        self.partitions = 2
        self.unfinished = False
        server.on("/hook", Reply(b"", 204))
        self.configure()

    @property
    def embedded(self):
        return self.project.connections.embedded

    def configure(self):
        tables = [
            '[transform]\ndrop = ["ssn"]\n',
            '[cursor]\norder = "at"\n' * self.cursor,
            sink("sql", type="sql", url="sqlite:///mirror.db", table="t", history_table="h"),
            sink("hook", type="webhook", url=f"{self.server.url}/hook"),
            *(sink(f, type="files", path=f"out/{f}", format=f) for f in ("jsonl", "parquet")),
            sink("entries", type="files", path="out/entries", format="ledger"),
        ]
        if not self.embedded:
            tables += [sink("topic", type="kafka", topic=f"{self.project.name}-out")]
            tables += [f"[topics]\npartitions = {self.partitions}\n"]
        self.project.configure("".join(tables))

    def marker(self, key):
        return f"zz-{key}-{self.lives[key]}-marker"

    def write(self):
        """Most rows change. Some come twice, or are cut, and so are quarantined."""
        self.polls += 1
        rows = [
            {"id": key, "at": self.polls, "street": self.marker(key), "ssn": DROPPED}
            for key in KEYS
            if key == KEYS[0] or self.random.random() < 0.9
        ]
        twice = [row | {"more": 1} for row in rows if self.random.random() < 0.3]
        cut = [json.dumps(row)[:-2] for row in rows if self.random.random() < 0.5]
        self.project.write([*rows, *twice, *cut * self.random.randrange(2)])

    def some_key(self):
        return self.random.choice([key for key in KEYS if self.marker(key) not in self.erased])

    def erase_key(self, key):
        done = erase(self.project.feed, self.project.mode, Exclusion("", {"id": str(key)}), NEVER)
        assert done.finished
        self.erased.setdefault(self.marker(key), set(self.sent()))

    # The steps.

    def poll(self):
        self.write()
        self.project.poll()

    def deliver(self):
        failures = run(self.project)
        assert not failures, failures

    def erase(self):
        self.erase_key(self.some_key())

    def erase_under_a_slow_webhook(self):
        def slow(_):
            self.erase_key(key)
            return Reply(b"", 204)

        self.deliver()
        self.poll()
        key, feed = self.some_key(), self.project.feed
        self.server.on("/hook", slow, Reply(b"", 204))
        hook = [(feed, settings) for settings in feed.sink if settings.name == "hook"]
        assert not any(catch_up(hook, self.project.mode, NEVER, "").values())
        assert self.marker(key) in self.erased

    def erase_under_a_slow_subscriber(self):
        self.poll()
        with self.subscribe() as subscription:
            deltas = iter(subscription)
            next(deltas)
            self.erase()
            self.assert_clean("a slow subscriber", repr(list(deltas)))

    def erase_under_a_stalled_poll(self):
        """The poll has lost its lease, before or after it wrote its begin marker."""

        def read_then_stall(kept_out):
            read_erased(kept_out)
            if stalls and stalls.pop():
                self.erase()

        read_erased, stalls = KeptOut.read_erased, self.random.choice([[True], [True, False]])
        self.write()
        with (
            open_poller(self.project.feed, self.project.mode, NEVER) as poller,
            patch.object(KeptOut, "read_erased", read_then_stall),
            suppress(Fenced),
        ):
            poller.poll("", PollOptions())
        self.project.poll()

    def poll_that_knows_of_no_erasure(self):
        """Only the ledger's gates stand in its way, so Redis has the row until the next erasure."""
        if not self.erased:
            self.erase()
        with patch.object(KeptOut, "read_erased", lambda _: None):
            self.poll()
        self.unfinished = True

    def kill_a_poll(self):
        self.write()
        with suppress(Killed):
            self.project.poll(progress=kill)
        self.project.poll()

    def kill_an_erasure(self):
        step = self.random.choice(["_delete_for_subscribers", "erasing.covers", "erase_in_sinks"])
        key = self.some_key()
        with patch(f"streams.admin.erase.{step}", kill), suppress(Killed):
            self.erase_key(key)
        self.deliver()
        self.erase_key(key)

    def let_in(self):
        """The person comes back, with other content."""
        with self.project.database() as database:
            excluded = list(erasures.excluded(database, self.project.name).values())
        for exclusion in excluded[:1]:
            lift(self.project.feed, self.project.mode, exclusion, NEVER)
            self.lives[int(exclusion.key["id"])] += 1

    def back_up(self):
        if self.embedded:
            self.backup = sqlite3.connect(":memory:")
            with closing(sqlite3.connect(self.project.folder / "home/streams.db")) as live:
                live.backup(self.backup)
        else:
            self.on_postgres(
                "DROP DATABASE IF EXISTS backup", "CREATE DATABASE backup TEMPLATE streams"
            )
            self.backup = True

    def restore(self):
        """Go back to before an erasure, and perhaps to before the polls that it covers."""
        if not self.backup:
            self.back_up()
        self.poll()
        self.erase()
        if self.embedded:
            with closing(sqlite3.connect(self.project.folder / "home/streams.db")) as live:
                self.backup.backup(live)
        else:
            self.on_postgres("DROP DATABASE streams", "CREATE DATABASE streams TEMPLATE backup")
        run(self.project)  # before any stage has started; a SQL sink waits for a poll to reload
        self.poll()

    def replay(self):
        self.deliver()
        for name in ("hook", "sql", *["topic"] * (not self.embedded)):
            replay(self.project.feed, name, None, self.project.mode, dry_run=False)
        self.deliver()

    def move(self):
        """To Kafka, or to another partition count."""
        self.project.settings, self.backup = self.servers, None
        self.partitions = 3 - self.partitions
        self.configure()
        assert self.project.mode.move_feed(self.project.feed, "", NEVER)
        self.poll()

    def reprocess(self):
        project, name = self.project, f"{self.project.name}-{self.polls}"
        copy = project.folder / "copy.toml"
        copy.write_text(project.file.read_text().split("[[sink]]")[0].replace(project.name, name))
        reprocess(project.name, load_feed(copy), project.mode, NEVER, dry_run=False)
        self.assert_clean("a reprocessed feed", self.in_postgres(name))

    # The search.

    def check(self):
        for name, content in self.stored().items():
            self.assert_clean(name, content)
        self.assert_clean("a subscriber", repr(list(self.subscribe())))
        with self.project.database() as database:
            lines = archive.lines(database, self.project.name, None, None, None)
            self.assert_clean("the ledger's export", repr(list(lines)))
        for name, content in self.sent().items():
            assert not holds(content, DROPPED), f"leak: a dropped value was sent in {name}"
            for marker, earlier in self.erased.items():
                assert name in earlier or not holds(content, marker), (
                    f"leak: {marker} sent in {name}"
                )

    def check_topics_and_chain(self):
        assert streams.verify(self.project.file, connections=self.project.connections).ok
        for kind in () if self.embedded else ("snapshots", "deltas", "polls", "quarantine"):
            assert DROPPED not in repr(self.on_topic(f"{self.project.name}.{kind}")), kind

    def assert_clean(self, where, content):
        leaked = [marker for marker in (DROPPED, *self.erased) if holds(content, marker)]
        assert not leaked, f"leak: {leaked} in {where}"

    def stored(self):
        folder = self.project.folder
        files = [*folder.glob("home/**/*"), *folder.glob("mirror.db*")]
        stores = {str(path): repr(path.read_bytes()) for path in files if path.is_file()}
        if not self.embedded:
            stores["PostgreSQL"] = self.in_postgres(self.project.name)
            if not self.unfinished:
                stores["Redis"] = self.in_redis()
        return stores

    def sent(self):
        sent = {f"request {n}": repr(one.body) for n, one in enumerate(self.server.requests)}
        for path in self.project.folder.glob("out/*/*/*"):
            is_table = path.suffix == ".parquet"
            content = pyarrow.parquet.read_table(path).to_pylist() if is_table else path.read_text()
            sent[str(path)] = str(content)
        if not self.embedded and f"{self.project.name}-out" in self.topics():
            counts = Counter()
            for partition, value in self.on_topic(f"{self.project.name}-out"):
                counts[partition] += 1
                sent[f"message {partition}/{counts[partition]}"] = repr(value)
        return sent

    def subscribe(self):
        return streams.subscribe(
            self.project.name, follow=False, connections=self.project.connections
        )

    def topics(self):
        return (
            AdminClient({"bootstrap.servers": self.servers["STREAMS_KAFKA"]}).list_topics().topics
        )

    def on_topic(self, topic):
        return list(raw_messages(self.servers["STREAMS_KAFKA"], topic))

    def on_postgres(self, *statements):
        others = "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = %s"
        with psycopg.connect(self.postgres.url, dbname="postgres", autocommit=True) as connection:
            connection.execute(others, ["streams"])
            for statement in statements:
                connection.execute(statement)

    def in_postgres(self, feed):
        tables = """SELECT table_name FROM information_schema.columns
            WHERE table_schema = 'streams' AND column_name = 'feed'"""
        with psycopg.connect(self.postgres.url) as connection:
            names = [name for (name,) in connection.execute(tables)]
            queries = (f"SELECT * FROM streams.{name} WHERE feed = %s" for name in names)
            return repr([connection.execute(query, [feed]).fetchall() for query in queries])

    def in_redis(self):
        with redis.Redis.from_url(self.servers["STREAMS_REDIS_URL"]) as client:
            names = client.scan_iter(f"*{self.project.name}/*", count=10_000)
            hashes = [client.hgetall(name) for name in names if client.type(name) == b"hash"]
        assert "street" in repr(hashes), "the search of Redis finds no row"
        return repr(hashes)
