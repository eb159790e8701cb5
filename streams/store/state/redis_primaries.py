"""Which Redis server takes the writes for a key: a single one, a cluster's, or Sentinel's."""

import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import hiredis
import redis
from redis.backoff import NoBackoff
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.retry import Retry

from streams.core.errors import Fenced, SettingsError, Unavailable
from streams.feed.connections import checked_url

_NAME = "Redis (STREAMS_REDIS_URL)"
_EXAMPLES = (
    "redis://:password@host:6379/0, or redis+sentinel://:password@host:26379,other:26379/name/0"
)
_WRONG_NAME = (
    ". Sentinel and a cluster give out IP addresses unless they are told to announce host names: "
    "set `resolve-hostnames` and `announce-hostnames` in Sentinel, or `cluster-announce-hostname`. "
    "Or add ssl_check_hostname=false to the URL, to check only who signed the certificate"
)


class _NotWatched(SettingsError):
    """One Sentinel does not know the primary's name. Another may."""


@contextmanager
def translated() -> Iterator[None]:
    """Raise the client's errors as ours."""
    try:
        yield
    except redis.WatchError as error:
        if isinstance(lost := error.__context__, redis.ConnectionError | redis.TimeoutError):
            raise Unavailable(f"{_NAME}: {_cause(lost)}") from None
        raise Fenced("the checkpoint in Redis moved while we were writing") from None
    except (redis.AuthenticationError, redis.exceptions.NoPermissionError) as error:
        raise SettingsError(f"{_NAME} refused us: {_cause(error)}") from None
    except redis.RedisError as error:
        advice = _WRONG_NAME if "certificate is not valid for" in str(error) else ""
        raise Unavailable(f"{_NAME}: {_cause(error)}{advice}") from None


def _cause(error: Exception) -> str:
    """The error without the command that failed, which may hold rows."""
    return str(error).rpartition("caused error: ")[2][:300]


class _Shard(NamedTuple):
    first_slot: int
    last_slot: int
    address: str


def _whole(address: str) -> list[_Shard]:
    return [_Shard(0, REDIS_CLUSTER_HASH_SLOTS - 1, address)]


class Primaries:
    """Gives plain clients, which follow no redirect and repeat no command.

    A write whose reply was lost must end in the differ's recovery, and never be made again. So
    a failover is an outage like any other, after which `check` finds the new primary.
    """

    def __init__(self, url: str | None) -> None:
        self._lock = threading.RLock()
        self._clients: dict[str, Any] = {}
        self._shards: list[_Shard] = []
        self._is_cluster = False
        try:
            self._read(checked_url(url, "STREAMS_REDIS_URL"))
            for seed in self._seeds:  # meets unknown options, and opens nothing
                self._new_client(seed).connection_pool.make_connection()
        except (ValueError, TypeError, redis.RedisError):
            raise SettingsError(f"STREAMS_REDIS_URL should look like {_EXAMPLES}") from None

    def _read(self, url: str) -> None:
        scheme, _, rest = url.partition("://")
        parts = urlsplit(f"//{rest}")
        login, at, hosts = parts.netloc.rpartition("@")
        self._scheme = scheme.removesuffix("+sentinel")
        self._login, self._seeds, self._path = login + at, hosts.split(","), parts.path
        options = [option for option in parts.query.split("&") if option]
        self._query = "&".join(o for o in options if not o.startswith("sentinel_"))
        self._service, self._sentinel_login = "", ""
        if self._scheme != scheme:
            service, _, database = parts.path.strip("/").partition("/")
            self._service, self._path = unquote(service), f"/{database}"
            given = dict(option.split("=", 1) for option in options)
            if password := given.get("sentinel_password"):
                self._sentinel_login = f"{given.get('sentinel_username', '')}:{password}@"
            self._seeds = [s if urlsplit(f"//{s}").port else f"{s}:26379" for s in self._seeds]
            if not service:
                raise ValueError("no service")

    def client_for(self, key: str) -> Any:
        slot = key_slot(key.encode())
        with self._lock:
            self._shards = self._shards or self._discover()
            for shard in self._shards:
                if shard.first_slot <= slot <= shard.last_slot:
                    return self._client(shard.address)
        raise Unavailable(f"{_NAME}: no node of the cluster serves slot {slot}")

    def check(self) -> None:
        """Find the primaries again, and refuse one that is a replica now or may evict keys."""
        self.close()  # they may have fallen silent, or a name may lead to another server by now
        shards = self._discover()
        with self._lock:
            moved, self._shards = self._shards not in ([], shards), shards
        if moved:
            raise Unavailable(f"{_NAME}: a failover or a resharding has moved our keys")
        for address in {shard.address for shard in shards}:
            self._check_primary(address)

    def close(self) -> None:
        """Drop the idle connections. The next command connects again."""
        with self._lock:
            for client in self._clients.values():
                client.connection_pool.disconnect(inuse_connections=False)

    def _check_primary(self, address: str) -> None:
        with translated():
            info = self._client(address).info()
        if info.get("role") == "slave":
            raise Unavailable(f"{_NAME}: {address} is a replica, and takes no writes")
        if (policy := info.get("maxmemory_policy", "")).startswith("allkeys"):
            raise SettingsError(
                f"Redis may evict the differ's state, since its maxmemory-policy is {policy}. Run "
                "CONFIG SET maxmemory-policy noeviction, and `streams diff --rebuild` if it has"
            )
        if info.get("redis_mode") == "cluster" and not self._is_cluster:
            raise SettingsError(f"{_NAME} is a cluster: allow our user the command CLUSTER SLOTS")
        if info.get("redis_mode") == "sentinel":
            raise SettingsError(f"{address} is a Sentinel: write STREAMS_REDIS_URL as {_EXAMPLES}")

    def _discover(self) -> list[_Shard]:
        """Ask each known address in turn, until one answers."""
        known = [] if self._service else [shard.address for shard in self._shards]
        ask = self._ask_sentinel if self._service else self._ask_node
        errors: list[Exception] = []
        for address in dict.fromkeys([*self._seeds, *known]):
            try:
                return ask(address)
            except (Unavailable, _NotWatched) as error:
                errors.append(error)
                self._seeds = sorted(self._seeds, key=address.__eq__)  # ask it last next time
        # The name is wrong only if every Sentinel says so.
        raise next((error for error in errors if isinstance(error, Unavailable)), errors[-1])

    def _ask_sentinel(self, address: str) -> list[_Shard]:
        with translated(), closing(self._new_client(address, sentinel=True)) as sentinel:
            primary = sentinel.execute_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._service)
        if not primary:
            raise _NotWatched(f"{_NAME}: Sentinel watches no primary named {self._service}")
        return _whole(_address(primary, address))

    def _ask_node(self, address: str) -> list[_Shard]:
        with translated():
            try:
                ranges = self._client(address).execute_command("CLUSTER", "SLOTS")
            except redis.ResponseError:
                return _whole(address)  # it is no cluster
        self._is_cluster = True
        if not ranges:
            raise Unavailable(f"{_NAME}: the cluster has not assigned its slots")
        return sorted(
            _Shard(first, last, _address(node, address)) for first, last, node, *_ in ranges
        )

    def _client(self, address: str) -> Any:
        with self._lock:
            if address not in self._clients:
                self._clients[address] = self._new_client(address)
            return self._clients[address]

    def _new_client(self, address: str, *, sentinel: bool = False) -> Any:
        login, path = (self._sentinel_login, "") if sentinel else (self._login, self._path)
        return redis.Redis.from_url(
            f"{self._scheme}://{login}{address}{path}?{self._query}",
            retry=Retry(NoBackoff(), 0),
            socket_connect_timeout=5,
            socket_timeout=10,
            protocol=2,
            command_packer=_Packer(),
        )


class _Packer:
    """redis-py's own takes three steps in Python for each argument, and we send two for a row."""

    def pack(self, command: str, *arguments: Any) -> list[bytes]:
        words: Any = (*command.split(), *arguments)
        return [hiredis.pack_command(words)]


def _address(node: list[Any], asked: str) -> str:
    """`host:port` from a reply. A node that names no host means the one that we asked."""
    host = (node[0] or b"").decode() or urlsplit(f"//{asked}").hostname or ""
    return f"[{host}]:{int(node[1])}" if ":" in host else f"{host}:{int(node[1])}"
