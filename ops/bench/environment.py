"""The benchmark's own servers, folders and feeds."""

import json
import shutil
import subprocess
import sys
import uuid
import venv
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import psycopg

from ops.bench import workload
from ops.bench.measure import Usage, check, run
from ops.servers import Kafka, Postgres, Redis

FOLDER = Path(__file__).resolve().parents[2] / ".bench"
SCRATCH = FOLDER / "scratch"
CONTESTANTS = Path(__file__).parent / "contestants"
LAST_RELEASE = "4b05624"
_PEERS = ("dlt[duckdb,parquet]==1.31.0", "duckdb==2.0.1", "quixstreams==3.28.1")


def peers_python() -> Path:
    """The peers have an environment of their own."""
    home = FOLDER / "peers"
    installed = home / "installed"
    if not installed.exists() or installed.read_text().split() != list(_PEERS):
        venv.create(home, with_pip=True)
        subprocess.run([home / "bin/pip", "install", "--quiet", *_PEERS], check=True)
        installed.write_text(" ".join(_PEERS))
    return home / "bin/python"


def last_release(settings: dict[str, str]) -> dict[str, str]:
    """The settings under which `python` runs the last release, on a database of its own."""
    folder = FOLDER / LAST_RELEASE
    if not folder.exists():
        pip = (sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder)
        subprocess.run([*pip, f"git+{FOLDER.parent.as_uri()}@{LAST_RELEASE}"], check=True)
    return with_new_database(settings) | {"PYTHONPATH": str(folder)}


def with_new_database(settings: dict[str, str]) -> dict[str, str]:
    url, name = settings["STREAMS_DATABASE_URL"], f"bench_{uuid.uuid4().hex[:8]}"
    with psycopg.connect(url, autocommit=True) as server:
        server.execute(f"CREATE DATABASE {name}")
    return settings | {"STREAMS_DATABASE_URL": f"{url.rpartition('/')[0]}/{name}"}


def scratch() -> Path:
    folder = SCRATCH / uuid.uuid4().hex[:12]
    folder.mkdir(parents=True)
    return folder


@contextmanager
def servers() -> Iterator[dict[str, str]]:
    """Fresh ones, with the broker's JVM at its usual settings. Gives the STREAMS_* settings."""
    with ExitStack() as stack:
        folder = scratch()
        stack.callback(shutil.rmtree, folder)
        kafka = Kafka(folder / "kafka", java_options=("-Xms1g", "-Xmx1g"))
        redis, postgres = Redis(folder / "redis"), Postgres(folder / "postgres")
        for server, end in ((kafka, kafka.kill), (redis, redis.kill), (postgres, postgres.erase)):
            stack.callback(end)
            server.start()
        yield {
            "STREAMS_KAFKA": kafka.bootstrap,
            "STREAMS_REDIS_URL": redis.url,
            "STREAMS_DATABASE_URL": postgres.url,
        }


class BenchFeed:
    """A new feed in a folder of its own. Without servers in `settings` it is embedded."""

    def __init__(self, settings: dict[str, str]) -> None:
        self.folder = scratch()
        self.name = f"bench-{self.folder.name}"
        self.environment = settings | {
            "STREAMS_HOME": str(self.folder / "home"),
            "XDG_CACHE_HOME": str(self.folder / "cache"),
        }
        self.file = self.folder / "feed.toml"

    def command(self, words: str, *flags: str) -> list[Any]:
        """With -P, so that the working directory does not come before a PYTHONPATH."""
        return [sys.executable, "-P", "-m", "streams", *words.split(), self.file, *flags]

    def call(self, words: str, *flags: str) -> tuple[Usage, list[Any]]:
        return run(self.command(words, *flags, "--json"), self.environment)

    def point_at(self, served: Path, name: str) -> Path:
        """Make a file in the feed's folder stand for `served`."""
        link = self.folder / name
        link.unlink(missing_ok=True)
        link.symlink_to(served)
        link.touch()  # or the guard may take it for an older export
        return link

    def discard(self) -> None:
        shutil.rmtree(self.folder)


class Inventory(BenchFeed):
    """A feed of the workload."""

    def __init__(
        self,
        settings: dict[str, str],
        count: int,
        extension: str = "jsonl",
        tables: str = "",
        top: str = "",
    ) -> None:
        super().__init__(settings)
        self._settings = settings
        self.count = count
        self._extension = extension
        source = f'[source]\ntype = "file"\npath = "rows.{extension}"'
        self.configure(f"{top}\n{source}\n{tables}")

    def configure(self, text: str, key: list[str] = workload.KEY) -> None:
        head = f'name = "{self.name}"\nkey = {json.dumps(key)}\n'
        ignored = "meta.fetched_at" if self._extension == "nested.jsonl" else "fetched_at"
        self.file.write_text(f'{head}{text}\n[policy]\nignore = ["{ignored}"]\n')

    def warm_up(self) -> None:
        """Poll another such feed, so that a new broker has compiled its code."""
        if self._settings:
            other = Inventory(self._settings, min(self.count, 100_000))
            other.run_once(1)
            other.run_once(2)

    def serve(self, snapshot: int) -> None:
        served = workload.written(FOLDER, self.count, snapshot, self._extension)
        self.point_at(served, f"rows.{self._extension}")

    def run_once(self, snapshot: int, expected: dict[str, int] | None = None) -> Usage:
        self.serve(snapshot)
        usage, (report,) = self.call("run", "--once")
        check("streams run", report, expected or workload.expected(self.count, snapshot))
        return usage
