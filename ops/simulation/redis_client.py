"""A stand-in for the few Redis commands that the production `RedisState` sends."""

from typing import Any

import redis
from msgspec import msgpack

from ops.simulation.scheduler import Scheduler
from streams.core.protocol.digests import compacted

Data = dict[str, Any]


class Client:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.data: Data = {}
        self.writes: dict[str, int] = {}
        self.restarts = 0
        self.compacts_amid_read = False
        self._dumps: list[Data] = [{}]

    def dump(self) -> None:
        self._dumps.append(_copy(self.data))

    def roll_back(self) -> None:
        back = self.scheduler.between(1, min(len(self._dumps), 6))
        self.data = _copy(self._dumps[-back])
        self.restarts += 1

    def empty(self) -> None:
        self.data = {}
        self.restarts += 1

    def compact_amid(self, command: str, name: str, *arguments: Any) -> None:
        """Before a later page of digests is read, pack them anew, as an evicted differ may."""
        prefix, is_digests, scope = name.partition(":digests:")
        stored, sizes = self.data.get(name), self.data.get(f"{prefix}:sizes", {})
        is_later_page = is_digests and command == "HMGET" and arguments[0]
        if self.compacts_amid_read and is_later_page and stored:
            self.compacts_amid_read = False
            segments = [stored[number] for number in sorted(stored)]
            seq, policy_id = segments[-1][:8], segments[-1][8:16]
            packed = compacted((segment[8:] for segment in segments), policy_id)
            self.data[name] = {number: seq + segment for number, segment in enumerate(packed)}
            size = msgpack.decode(sizes[f"of:{scope}"])
            size[1] += len(self.data[name]) - len(stored)
            sizes[f"of:{scope}"] = msgpack.encode(size)
            self.writes[f"{prefix}:checkpoint"] += 1
            self.scheduler.fault("digests compacted amid a read")

    def scan_iter(self, match: str, count: int) -> list[str]:
        names = [name for name in self.data if name.startswith(match.removesuffix("*"))]
        self.scheduler.pause()
        return names

    def unlink(self, *names: str) -> None:
        for name in names:
            self.data.pop(name, None)
            self.writes[name] = self.writes.get(name, 0) + 1

    def get(self, name: str) -> Any:
        self.scheduler.pause()
        return self.data.get(name)

    def pipeline(self) -> "Pipeline":
        return Pipeline(self)

    def run(self, command: str, name: str, *arguments: Any) -> Any:
        if command == "GET":
            return self.data.get(name)
        if command == "SET":
            self.data[name] = arguments[0]
            self.writes[name] = self.writes.get(name, 0) + 1
            self.scheduler.note("stored", name, arguments[0].decode())
            return True
        if command == "UNLINK":
            return self.data.pop(name, None)
        fields = self.data.setdefault(name, {})
        if command == "HMGET":
            return list(map(fields.get, arguments))
        if command == "HLEN":
            return len(fields)
        if command == "HSET":
            return fields.update(zip(arguments[::2], arguments[1::2], strict=True))
        raise NotImplementedError(f"the simulation's Redis does not know {command}")


class Pipeline:
    """MULTI and EXEC, perhaps after WATCH."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._commands: list[tuple[Any, ...]] = []
        self._watched: tuple[str, tuple[int, int]] | None = None
        self._immediate = False

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(self, *_: object) -> None:
        """It holds nothing."""

    def watch(self, name: str) -> None:
        self._client.scheduler.pause()
        self._watched, self._immediate = (name, self._version(name)), True

    def multi(self) -> None:
        self._immediate = False

    def get(self, name: str) -> Any:
        return self._client.get(name) if self._immediate else self.execute_command("GET", name)

    def hmget(self, name: str, fields: list[str]) -> Any:
        self._client.scheduler.pause()
        return self._client.run("HMGET", name, *fields)

    def set(self, name: str, value: bytes) -> "Pipeline":
        return self.execute_command("SET", name, value)

    def execute_command(self, *command: Any) -> "Pipeline":
        self._commands.append(command)
        return self

    def execute(self) -> list[Any]:
        client, scheduler = self._client, self._client.scheduler
        scheduler.pause()
        if self.is_spoiled():
            raise redis.WatchError
        client.compact_amid(*self._commands[-1])
        writes = self._commands[-1][0] == "SET"
        before = _copy(client.data) if writes else {}
        replies = [client.run(*command) for command in self._commands]
        if writes and scheduler.goes_wrong("Redis's last write lost"):
            client.data, client.restarts = before, client.restarts + 1
            return replies
        if writes:
            if scheduler.error_rate and scheduler.chance(0.5):
                client.dump()
            scheduler.pause()
            if scheduler.goes_wrong("Redis's reply lost"):
                raise redis.ConnectionError
        return replies

    def is_spoiled(self) -> bool:
        return self._watched is not None and self._watched[1] != self._version(self._watched[0])

    def _version(self, name: str) -> tuple[int, int]:
        return self._client.restarts, self._client.writes.get(name, 0)


def _copy(data: Data) -> Data:
    return {name: value.copy() if type(value) is dict else value for name, value in data.items()}
