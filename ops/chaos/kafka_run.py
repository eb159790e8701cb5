"""Kafka mode under faults: three brokers, each stage, two differs, the sinks, a subscriber."""

import json
import random
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import psycopg
import redis
from confluent_kafka import ConsumerGroupState, KafkaException
from confluent_kafka.admin import AdminClient

from ops.chaos import evidence
from ops.chaos.campaign import Fault, overlapping, restarting
from ops.chaos.evidence import raw_messages
from ops.chaos.network import Network
from ops.chaos.oracle import Evidence
from ops.chaos.sink_targets import CHANGES_TOPIC, ON_KAFKA, ROWS_TOPIC
from ops.chaos.stages import FEED, Run, Stage
from ops.servers import Kafka, Postgres, Redis

# Short, so that faults are quick. One of the differs keeps the product's own timeouts.
_BROKER_SETTINGS = {"broker.session.timeout.ms": "3000", "replica.lag.time.max.ms": "10000"}
_QUICK_CLIENT = "session.timeout.ms=2000\nheartbeat.interval.ms=300\n"
_TOPICS = [f"{FEED}.{kind}" for kind in ("snapshots", "deltas", "polls")]
_MOMENTS = ("produce", "commit", "write")


class KafkaRun(Run):
    partitions = 4
    more_sinks = ON_KAFKA

    def __init__(self, folder: Path, seed: int, delivery: str) -> None:
        self._kafka = Kafka(folder / "kafka", 3, proxied=True, settings=_BROKER_SETTINGS)
        self._redis = Redis(folder / "redis")
        self._postgres = Postgres(folder / "postgres")
        self._connection: psycopg.Connection[Any] | None = None
        self._admin = self._new_admin()
        self._exactly_once = delivery == "exactly-once"
        self._tripwire = folder / "tripwire"
        (folder / "client.properties").write_text(_QUICK_CLIENT)
        self._network = Network(self._kafka, self._redis, self._postgres)
        settings = {"STREAMS_KAFKA_CONFIG": str(folder / "client.properties")}
        settings |= self._network.settings
        super().__init__(folder, seed, delivery, settings)
        feed = str(self.feed_file)
        self.poller = self.stage("poller", "streams", "poll", feed)
        self._writer = self.stage("ledger-writer", "streams", "ledger", "write", feed)
        self._sinks = self.stage("sinks", "streams", "sink", feed)
        self._plain = self.stage("plain-differ", "streams", "diff", feed, STREAMS_KAFKA_CONFIG="")
        self._quick = self.stage(
            "quick-differ", "ops.chaos.tripwire", "diff", feed, TRIPWIRE=str(self._tripwire)
        )

    def start(self) -> None:
        self._kafka.start()
        self._redis.start()
        self._postgres.start()
        super().start()
        self._old_dump = self._dump()

    def faults(self) -> list[Fault]:
        # These wait for a steady pipeline, so in an overlap they come first.
        of_groups = [
            Fault("kill a differ (default session)", 1, partial(self._kill_differ, self._plain)),
            Fault("kill a differ (2 s session)", 2, partial(self._kill_differ, self._quick)),
            Fault("kill a differ between produce and commit (2 s)", 2, self._trip_differ),
            Fault("pause a differ past its session (2 s)", 4, self._pause_differ),
            Fault("kill a partition's leader", 2, self._kill_leader),
        ]
        restarts = [
            Fault("kill the poller", 4, partial(restarting, self.poller)),
            Fault("kill the ledger writer", 3, partial(restarting, self._writer)),
            Fault("kill the sinks", 3, partial(restarting, self._sinks)),
            Fault("kill and restart PostgreSQL", 3, self._restart_postgres),
            Fault("restart Redis from an old dump", 4, self._roll_redis_back),
            Fault("empty Redis", 3, self._empty_redis),
        ]
        network = self._network.faults()
        return [
            *of_groups,
            *restarts,
            *network,
            # Alone, since a subscriber that starts during an outage rightly exits.
            Fault("kill the subscriber", 2, partial(restarting, self.subscriber)),
            Fault("reload the sinks, and kill", 2, partial(self.reloading, self._sinks)),
            Fault("two faults at once", 3, partial(overlapping, [of_groups, restarts])),
            Fault(
                "three faults at once, one of the network",
                3,
                partial(overlapping, [of_groups, network, restarts]),
                slow=True,
            ),
        ]

    def query(self, sql: str) -> list[Any]:
        """Nothing while the server or the table is not there."""
        try:
            if self._connection is None or self._connection.closed:
                self._connection = psycopg.connect(
                    self._postgres.url, autocommit=True, options="-c search_path=streams"
                )
            return self._connection.execute(sql).fetchall()
        except (psycopg.OperationalError, psycopg.errors.UndefinedTable):
            return []

    def drain(self) -> Evidence:
        """The last poll is one of its own, so that the ledger's end can be waited for."""
        self.poller.kill()
        last = Stage(
            self.poller.log, ["streams", "poll", str(self.feed_file), "--once"], self.settings
        )
        last.start()
        self.wait("the last poll", lambda: last.has_exited)
        bootstrap = self._kafka.bootstrap
        polls = evidence.marked_polls(bootstrap, FEED, self.partitions)
        sql = f"SELECT partition, seq FROM polls WHERE poll_id = '{polls[-1].id}'"
        self.wait("the last poll's reports", lambda: len(self.query(sql)) == self.partitions)
        ends = [seq for _, seq in sorted(self.query(sql))]
        self.wait("the last poll's deltas", lambda: self.heads("seq") == ends)
        self.await_subscriber()
        self.await_sinks()
        return Evidence(
            reads=self.source.reads,
            polls=polls,
            reported=evidence.reported_counts(self.query),
            published=evidence.published(bootstrap, FEED),
            ledger=evidence.ledger(self.query),
            subscribers=self.given(),
            webhook=self.targets.received,
            table=self.targets.table(),
            history=self.targets.history(),
            bad_looks=self.targets.bad_looks,
            announced=self.targets.announced,
            filed=self.targets.filed(),
            relayed=[json.loads(raw)["id"] for _, raw in raw_messages(bootstrap, CHANGES_TOPIC)],
            compacted=evidence.compacted(bootstrap, ROWS_TOPIC),
            exactly_once=self._exactly_once,
        )

    def close(self) -> None:
        super().close()
        self._network.close()
        self._kafka.kill()
        self._redis.kill()
        self._postgres.erase()

    @contextmanager
    def _kill_differ(self, differ: Stage, _chance: random.Random) -> Iterator[float]:
        """It is started again only once the other has taken its partitions over."""
        self.wait("the differs to share the partitions", self._differs_share)
        differ.kill()
        yield time.monotonic()
        differ.start()

    @contextmanager
    def _trip_differ(self, chance: random.Random) -> Iterator[float]:
        self._trip(chance.choice(_MOMENTS[1:]), signal.SIGKILL)
        self._quick.kill()
        yield time.monotonic()
        self._quick.start()

    @contextmanager
    def _pause_differ(self, chance: random.Random) -> Iterator[float]:
        """It wakes with stale deltas in hand, after the other has gone on beyond them."""
        self._trip(chance.choices(_MOMENTS, (2, 1, 1))[0], signal.SIGSTOP)
        yield time.monotonic()
        self._quick.signal(signal.SIGCONT)

    def _trip(self, moment: str, number: signal.Signals) -> None:
        self.wait("the differs to share the partitions", self._differs_share)
        self._tripwire.write_text(f"{moment} {number.name}")
        self.wait("the differ to trip", lambda: not self._tripwire.exists(), self._quick)

    @contextmanager
    def _kill_leader(self, chance: random.Random) -> Iterator[float]:
        self.wait("every replica to be in sync", self._leaders)
        leaders = self._leaders() or [1]
        broker = self._kafka.brokers[chance.choice(leaders) - 1]
        broker.kill()
        yield time.monotonic()
        broker.launch()

    @contextmanager
    def _restart_postgres(self, _chance: random.Random) -> Iterator[float]:
        struck_at = time.monotonic()
        self._postgres.kill()
        self._postgres.start()
        yield struck_at

    @contextmanager
    def _roll_redis_back(self, chance: random.Random) -> Iterator[float]:
        dump, struck_at = self._old_dump, time.monotonic()
        if chance.random() < 0.7:
            self._old_dump = self._dump()
        self._redis.kill()
        self._redis.dump.write_bytes(dump)
        self._redis.start()
        yield struck_at

    @contextmanager
    def _empty_redis(self, _chance: random.Random) -> Iterator[float]:
        with redis.Redis.from_url(self._redis.url) as client:
            client.flushall()
        yield time.monotonic()

    def _dump(self) -> bytes:
        with redis.Redis.from_url(self._redis.url) as client:
            client.save()
        return self._redis.dump.read_bytes()

    def _new_admin(self) -> AdminClient:
        return AdminClient({"bootstrap.servers": self._kafka.bootstrap, "log_level": 0})

    def _differs_share(self) -> bool:
        name = f"{FEED}.differ"
        try:
            group = self._admin.describe_consumer_groups([name], request_timeout=2)[name].result()
        except KafkaException:
            self._admin = self._new_admin()  # the old one may stay with a dead coordinator
            return False
        shares = [len(member.assignment.topic_partitions) for member in group.members]
        return group.state == ConsumerGroupState.STABLE and shares == [2, 2]

    def _leaders(self) -> list[int]:
        """None while some replica is out of sync, in the brokers' own topics too."""
        try:
            topics = self._admin.list_topics(timeout=5).topics
        except KafkaException:
            return []
        if any(len(p.isrs) < 3 for topic in topics.values() for p in topic.partitions.values()):
            return []
        return [p.leader for name in _TOPICS for p in topics[name].partitions.values()]
