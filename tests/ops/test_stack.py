"""ops/stack, against real servers in a folder of their own."""

import os
import shlex
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import psycopg
import pytest
import redis
from confluent_kafka import Producer

from ops.servers import Stack
from ops.servers.ports import is_free

SCRIPT = Path(__file__).resolve().parents[2] / "ops/stack"


def run_stack(folder: Path, *arguments: str) -> str:
    result = subprocess.run(
        # -S hides the installed packages: the script must need none.
        [sys.executable, "-S", SCRIPT, *arguments],
        env=os.environ | {"STREAMS_STACK_DIR": str(folder)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def read_settings(folder: Path) -> dict[str, str]:
    lines = map(shlex.split, run_stack(folder, "env").splitlines())
    return dict(setting.split("=", 1) for _export, setting in lines)


@pytest.fixture
def folder(tmp_path: Path) -> Iterator[Path]:
    folder = tmp_path / "a stack"
    yield folder
    run_stack(folder, "down", "--erase")


@pytest.fixture
def stranger() -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(["sleep", "600"]) as process:
        yield process
        process.kill()


def test_stack_starts_recovers_and_stops_only_its_own_servers(folder, stranger):
    run_stack(folder, "up")
    settings = read_settings(folder)
    producer = Producer({"bootstrap.servers": settings["STREAMS_KAFKA"], "transactional.id": "t"})
    producer.init_transactions(30)
    producer.close()
    with redis.Redis.from_url(settings["STREAMS_REDIS_URL"]) as client:
        assert client.ping()
    with psycopg.connect(settings["STREAMS_DATABASE_URL"]) as database:
        assert database.execute("SHOW server_encoding").fetchone() == ("UTF8",)
        assert database.execute("SHOW is_superuser").fetchone() == ("on",)
        database.execute("CREATE TABLE kept AS SELECT 7 AS number")

    stack = Stack(folder)
    pids = [server.pid for server in stack.servers]
    assert all(pids)
    run_stack(folder, "up")
    assert [server.pid for server in stack.servers] == pids

    # Two servers crash, and the system gives their pids to another process.
    for server in (stack.redis, stack.postgres):
        pid_file = server.folder / "pid"
        stale = pid_file.read_text().replace(str(server.pid), str(stranger.pid), 1)
        server.kill()
        pid_file.write_text(stale)
    stack.redis.stop()
    run_stack(folder, "up")
    assert read_settings(folder) == settings
    assert stack.kafka.brokers[0].pid == pids[0]
    assert stack.redis.answers()
    with psycopg.connect(settings["STREAMS_DATABASE_URL"]) as database:
        assert database.execute("SELECT number FROM kept").fetchone() == (7,)

    run_stack(folder, "down")
    assert all(is_free(server.port) for server in stack.servers)

    (stack.redis.folder / "pid").write_text(f"{stranger.pid}\nan earlier start time\n")
    run_stack(folder, "down")
    assert stranger.poll() is None
