"""The processes of one run, and waiting for what they should bring about."""

import json
import os
import random
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, Any

from ops.chaos.evidence import Query, seconds
from ops.chaos.sink_targets import SinkTargets
from ops.chaos.source import Source

FEED = "chaos"
_ROOT = Path(__file__).resolve().parents[2]
_PATIENCE_SECONDS = 120


class Stuck(Exception):
    """The pipeline did not recover."""


class Stage:
    """A Python program that can be killed and started again. Each life has its own output."""

    def __init__(self, log: Path, arguments: Sequence[str], settings: dict[str, str]) -> None:
        self.log = log
        self.lives: list[list[str]] = []
        self.process: subprocess.Popen[str] | None = None
        self._command = [sys.executable, "-m", *arguments]
        others = {name: value for name, value in os.environ.items() if "STREAMS_" not in name}
        self._environment = others | settings
        self._copiers: list[threading.Thread] = []

    def start(self) -> None:
        pipe = subprocess.PIPE  # not files, which a limit on their size would also reach
        self.process = process = subprocess.Popen(
            self._command, cwd=_ROOT, env=self._environment, stdout=pipe, stderr=pipe, text=True
        )
        self.lives.append([])
        self._copiers = [
            threading.Thread(target=_copy, args=job, daemon=True)
            for job in ((process.stdout, self.lives[-1].append), (process.stderr, self._note))
        ]
        for copier in self._copiers:
            copier.start()

    def _note(self, line: str) -> None:
        with self.log.open("a") as file:
            file.write(line)

    def signal(self, number: int) -> None:
        if self.process:
            self.process.send_signal(number)

    def kill(self) -> None:
        if process := self.process:
            self.process = None
            process.kill()
            process.wait()
            for copier in self._copiers:
                copier.join()

    @property
    def last_words(self) -> str:
        lines = self.log.read_text().splitlines()[-3:] if self.log.exists() else []
        return "\n".join(f"{self.log.stem}: {line[:400]}" for line in lines)

    @property
    def has_exited(self) -> bool:
        return self.process is not None and self.process.poll() is not None


def _copy(pipe: IO[str], sink: Callable[[str], None]) -> None:
    with closing(pipe):
        for line in pipe:
            sink(line)


class Run:
    """One feed under steady polls, with a subscriber and every type of sink."""

    partitions = 1
    more_sinks = ""
    poller: Stage
    query: Query

    def __init__(self, folder: Path, seed: int, delivery: str, settings: dict[str, str]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.settings = settings
        self.source = Source(seed, lambda: self.query("SELECT poll_id FROM scopes"))
        self.feed_file = folder / "feed.toml"
        self.targets = SinkTargets(folder)
        sinks = self.targets.tables + self.more_sinks
        self.feed_file.write_text(self.source.feed_file(FEED, delivery) + sinks)
        self.stages: list[Stage] = []
        self.subscriber = self.stage("subscriber", "ops.chaos.subscriber", FEED)

    def stage(self, name: str, *arguments: str, **settings: str) -> Stage:
        self.stages.append(Stage(self.folder / f"{name}.log", arguments, self.settings | settings))
        return self.stages[-1]

    def start(self) -> None:
        for stage in self.stages:
            if stage is not self.subscriber:
                stage.start()
        self.wait("the first poll", lambda: self._ledger_is_past(0))
        self.subscriber.start()
        self.recover()

    def wait(self, what: str, condition: Callable[[], Any], mortal: Stage | None = None) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not condition():
            for stage in self.stages:
                if stage.has_exited and stage is not mortal:
                    raise Stuck(f"the {stage.log.stem} exited by itself\n{stage.last_words}")
            if time.monotonic() > deadline:
                logs = "\n".join(stage.last_words for stage in self.stages)
                raise Stuck(f"waited {_PATIENCE_SECONDS} s for {what}\n{logs}")
            time.sleep(0.05)

    def recover(self) -> None:
        """Wait until a poll that begins from now on has come through, on every partition."""
        now = time.time()
        self.wait("a new poll to reach the ledger", lambda: self._ledger_is_past(now))
        heads = self.heads("seq")
        self.wait("a new poll to reach the subscriber", lambda: self._subscriber_is_past(now))
        self.wait("a new poll to reach the sinks", lambda: self.targets.are_past(now))
        self.wait("every sink to pass that poll", lambda: self._sinks_are_past(heads))

    @contextmanager
    def reloading(self, sinks: Stage, chance: random.Random) -> Iterator[float]:
        """Have the targets that must be whole loaded again, and kill the sinks meanwhile."""
        moves = self.targets.moves()
        command = ["streams", "replay", str(self.feed_file), "--from", "start", "--sink"]
        names = ["files", *(["rows"] if self.more_sinks else []), "table"]
        replays = [Stage(sinks.log, [*command, name], self.settings) for name in names]
        for replay in replays:
            replay.start()
        self.wait("the replays", lambda: all(replay.has_exited for replay in replays))
        time.sleep(chance.uniform(0, 0.5))
        struck_at = time.monotonic()
        sinks.kill()
        sinks.start()
        self.wait("the tables to be loaded again", lambda: self.targets.moves() > moves)
        yield struck_at

    def given(self) -> list[list[tuple[int, int, str]]]:
        return [
            [(int(words[0]), int(words[1]), words[2]) for words in map(str.split, life)]
            for life in self.subscriber.lives
        ]

    def heads(self, column: str) -> list[Any]:
        """A column of each partition's last ledger entry."""
        return [
            value
            for partition in range(self.partitions)
            for (value,) in self.query(
                f"SELECT {column} FROM entries WHERE feed = '{FEED}' AND epoch = 1 "
                f"AND partition = {partition} ORDER BY seq DESC LIMIT 1"
            )
        ]

    def await_subscriber(self) -> None:
        heads = set(enumerate(self.heads("seq")))
        self.wait(
            "the subscriber to reach the ledger's end",
            lambda: heads <= {item[:2] for life in self.given() for item in life},
        )

    def await_sinks(self) -> None:
        """Let them finish in a process of their own, which waits if a service has them."""
        arguments = ["streams", "sink", str(self.feed_file), "--once"]
        last = Stage(self.folder / "sink-once.log", arguments, self.settings)
        self.targets.failure_rate = 0
        last.start()
        self.wait("the sinks to catch up", lambda: last.has_exited)

    def ledger_verifies(self) -> bool:
        verify = Stage(
            self.folder / "verify.log",
            ["streams", "ledger", "verify", str(self.feed_file)],
            self.settings,
        )
        verify.start()
        return verify.process is not None and verify.process.wait(_PATIENCE_SECONDS) == 0

    def close(self) -> None:
        for stage in self.stages:
            stage.kill()
        self.source.close()
        self.targets.close()

    def _ledger_is_past(self, moment: float) -> bool:
        return sum(seconds(at) > moment for at in self.heads("polled_at")) == self.partitions

    def _sinks_are_past(self, heads: list[int]) -> bool:
        """Also those whose targets are read only at the end, or one that hangs would go unseen."""
        positions = self.query("SELECT position FROM sinks WHERE name <> 'on-call'")
        seqs = [json.loads(text)["seqs"] for (text,) in positions]
        return bool(seqs) and all(all(map(int.__ge__, sink, heads)) for sink in seqs)

    def _subscriber_is_past(self, moment: float) -> bool:
        lines = (line.split(maxsplit=3) for line in self.subscriber.lives[-1][-2000:])
        past = {words[0] for words in lines if seconds(words[3].strip()) > moment}
        return len(past) == self.partitions
