"""Embedded mode under faults: killed at random, and out of disk space."""

import random
import resource
import signal
import sqlite3
import struct
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ops.chaos import evidence
from ops.chaos.campaign import Fault, restarting
from ops.chaos.oracle import Evidence
from ops.chaos.stages import Run


class EmbeddedRun(Run):
    def __init__(self, folder: Path, seed: int) -> None:
        super().__init__(folder, seed, "at-least-once", {"STREAMS_HOME": str(folder / "home")})
        self._database = folder / "home/streams.db"
        self.poller = self.stage("run", "streams", "run", str(self.feed_file))

    def faults(self) -> list[Fault]:
        return [
            Fault("kill `streams run`", 6, partial(restarting, self.poller)),
            Fault("reload the sinks, and kill", 1, partial(self.reloading, self.poller)),
            Fault("kill the subscriber", 1, partial(restarting, self.subscriber)),
            Fault("fill the disk", 2, partial(self._fill_disk, kill=False)),
            Fault("fill the disk, then kill", 1, partial(self._fill_disk, kill=True)),
        ]

    def query(self, sql: str) -> list[Any]:
        """Nothing while the file or the table is not there."""
        try:
            with closing(sqlite3.connect(f"{self._database.as_uri()}?mode=ro", uri=True)) as file:
                return file.execute(sql).fetchall()
        except sqlite3.OperationalError:
            return []

    def drain(self) -> Evidence:
        self.poller.signal(signal.SIGTERM)
        self.wait("`streams run` to stop", lambda: self.poller.has_exited)
        self.poller.kill()
        self.await_subscriber()
        self.await_sinks()
        ledger = evidence.ledger(self.query)
        return Evidence(
            reads=self.source.reads,
            polls=evidence.reported_polls(self.query),
            reported=evidence.reported_counts(self.query),
            published=ledger,
            ledger=ledger,
            subscribers=self.given(),
            webhook=self.targets.received,
            table=self.targets.table(),
            history=self.targets.history(),
            bad_looks=self.targets.bad_looks,
            announced=self.targets.announced,
            filed=self.targets.filed(),
        )

    @contextmanager
    def _fill_disk(self, chance: random.Random, *, kill: bool) -> Iterator[float]:
        """By a limit on the size of its files, which needs no privilege and cuts a write short."""
        assert self.poller.process
        pid = self.poller.process.pid
        complaints, resumptions = self._logged("stage.waiting"), self._logged("stage.resumed")
        usual = resource.prlimit(pid, resource.RLIMIT_FSIZE)
        room = self._written() + chance.randrange(200_000)
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (room, usual[1]))
        self.wait("the disk to be full", lambda: self._logged("stage.waiting") > complaints)
        if kill:
            self.poller.kill()
            self.poller.start()
        else:
            resource.prlimit(pid, resource.RLIMIT_FSIZE, usual)
        yield time.monotonic()
        if not kill:
            # It complains once for each outage, so the next fault must not join this one.
            self.wait("the poller to resume", lambda: self._logged("stage.resumed") > resumptions)

    def _written(self) -> int:
        """Where SQLite next writes in its write-ahead log, kept within what a limit can stop.

        The file's size does not tell: at about 64 MB, SQLite starts again from the top. The count
        of frames is in the index's header, see https://sqlite.org/walformat.html.
        """
        header = self._database.with_name("streams.db-shm").read_bytes()
        page_size, frames = struct.unpack_from("=HI", header, 14)
        room_to_complain = self.poller.log.stat().st_size + 10_000
        return int(min(max(frames * (page_size + 24), room_to_complain), 60_000_000))

    def _logged(self, event: str) -> int:
        lines = self.poller.log.read_text().splitlines()
        return sum(event in line and '"stage":"poller"' in line for line in lines)
