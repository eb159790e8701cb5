"""The three servers together."""

import shutil
from pathlib import Path

from ops.servers.files import locked
from ops.servers.kafka import Kafka
from ops.servers.postgres import Postgres
from ops.servers.redis import Redis
from ops.servers.server import Server


class Stack:
    """One Kafka broker, Redis and PostgreSQL. Several processes may call it at once."""

    def __init__(self, folder: Path | str) -> None:
        self.folder = Path(folder).resolve()
        self._lock = self.folder / "stack.lock"
        with locked(self._lock):
            self.kafka = Kafka(self.folder / "kafka")
            self.redis = Redis(self.folder / "redis")
            self.postgres = Postgres(self.folder / "postgres")
        self.servers: list[Server] = [*self.kafka.brokers, self.redis, self.postgres]

    @staticmethod
    def exists(folder: Path) -> bool:
        return (folder / "stack.lock").exists()

    @property
    def environment(self) -> dict[str, str]:
        """The settings that point `streams` at this stack."""
        return {
            "STREAMS_KAFKA": self.kafka.bootstrap,
            "STREAMS_REDIS_URL": self.redis.url,
            "STREAMS_DATABASE_URL": self.postgres.url,
        }

    def up(self) -> None:
        """Start the servers that are not running, and wait until all three answer."""
        with locked(self._lock):
            for server in self.servers:
                server.launch()
            for server in self.servers:
                server.wait()

    def down(self) -> None:
        with locked(self._lock):
            for server in self.servers:
                server.stop()

    def erase(self) -> None:
        """End the servers and delete their data, logs and ports. This object is then spent."""
        with locked(self._lock):
            self.kafka.kill()
            self.redis.kill()
            self.postgres.erase()
            for folder in (self.kafka.folder, self.redis.folder, self.postgres.folder):
                shutil.rmtree(folder)
            self._lock.unlink()
