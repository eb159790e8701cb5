"""How to reach the brokers: our settings, the user's, and their tokens."""

import inspect
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from confluent_kafka import KafkaError, KafkaException

from streams.core.errors import SettingsError, StreamsError, Unavailable
from streams.feed.connections import Connections
from streams.feed.tables import read_text

# No token lasts until the year 5000: so large a time is in milliseconds, as MSK's signer gives it.
_MILLISECONDS_MIN = 1e11
_USAGE = "it must return (token, expiry), with the expiry as a Unix time"
REQUEST_SECONDS = 6
SILENCE_DEFAULTS = {"socket.timeout.ms": 15_000}
"""When a consumer or an admin client gives up on a connection. A producer has its own timeout."""
_ORDER = "deltas could be lost, repeated or reordered without our knowing"
_OFFSETS = "offsets must be committed only after what they produced was acknowledged"
_OURS = "each stage sets it for itself"
_OBJECTS = (
    *("default.topic.config", "logger", "on_commit", "on_delivery"),
    *("error_cb", "stats_cb", "throttle_cb"),
)
_REFUSED = {
    **dict.fromkeys(("acks", "request.required.acks", "enable.idempotence"), _ORDER),
    **dict.fromkeys(("delivery.report.only.error", "enable.gapless.guarantee"), _ORDER),
    **dict.fromkeys(("enable.auto.commit", "enable.auto.offset.store"), _OFFSETS),
    "auto.commit.enable": _OFFSETS,
    "auto.offset.reset": "messages that retention removed would be skipped in silence",
    "isolation.level": "deltas of aborted transactions would be read",
    "allow.auto.create.topics": "topics would be made with the broker's partitions and retention",
    "queue.buffering.max.messages": "readers rely on how far one delta can overtake another",
    "partitioner": "a key must always reach the same partition",
    **dict.fromkeys(("group.id", "transactional.id", "enable.partition.eof"), _OURS),
    **dict.fromkeys(("group.protocol", "partition.assignment.strategy"), _OURS),
    "group.instance.id": "one process runs several consumers, which would fence each other",
    **dict.fromkeys(("bootstrap.servers", "metadata.broker.list"), "set STREAMS_KAFKA instead"),
    **dict.fromkeys(_OBJECTS, "it takes a Python object, which a file cannot give"),
    "test.mock.num.brokers": "a mock cluster keeps nothing",
}
_SAFE = {
    "acks": ("all", "-1"),
    "request.required.acks": ("all", "-1"),
    "enable.idempotence": ("true",),
    "enable.auto.commit": ("false",),
    "enable.auto.offset.store": ("false",),
    "isolation.level": ("read_committed",),
    "allow.auto.create.topics": ("false",),
}
_SETTINGS_ERRORS = {
    KafkaError._INVALID_ARG,
    KafkaError.INVALID_REPLICATION_FACTOR,
    KafkaError.INVALID_SESSION_TIMEOUT,
    KafkaError.INVALID_TRANSACTION_TIMEOUT,
    KafkaError.INVALID_CONFIG,
    KafkaError.POLICY_VIOLATION,
    KafkaError.TOPIC_EXCEPTION,
}
_NO_COORDINATOR = (
    KafkaError.NOT_COORDINATOR,
    KafkaError.COORDINATOR_LOAD_IN_PROGRESS,
    KafkaError.COORDINATOR_NOT_AVAILABLE,
)
_SECRET_WORDS = ("password", "secret", "key.pem", "passphrase", "oauthbearer.config", "jaas")

_UNANSWERED = (KafkaError._TRANSPORT, KafkaError._TIMED_OUT, KafkaError._MSG_TIMED_OUT)
# At any level, librdkafka prints a fatal error among our JSON lines. We raise it ourselves.
_SILENT = logging.Logger("librdkafka", logging.CRITICAL + 1)


class TokenFunction:
    """librdkafka's `oauth_cb`. It is called at the start, and before each token expires."""

    def __init__(self, name: str, config: str) -> None:
        self.trouble = ""
        """Why the last call gave no token. It never holds the function's own words."""
        self._name = name
        try:
            self._function: Callable[..., Any] = resolve_name(name)
            takes_config = bool(inspect.signature(self._function).parameters)
        except Exception as error:
            raise SettingsError(
                f"STREAMS_KAFKA_CONFIG: cannot use oauth_cb={name}: {error}. Write it as "
                "module:function, for a module that is installed or on PYTHONPATH"
            ) from None
        self._arguments = [config] if takes_config else []

    def __call__(self, _config: str | None = None) -> tuple[Any, ...]:
        try:
            answer = self._function(*self._arguments)
        except Exception as error:
            raise self._failure(f"it raised {type(error).__name__}") from None
        match answer:
            case (str() as token, int() | float() as expiry, *rest):
                expiry = expiry / 1000 if expiry > _MILLISECONDS_MIN else float(expiry)
                if expiry > time.time():
                    self.trouble = ""
                    return token, expiry, *rest
        raise self._failure(f"{_USAGE} in the future")

    def _failure(self, cause: str) -> Exception:
        self.trouble = f"the token function {self._name} failed: {cause}"
        return RuntimeError(self.trouble)


class NoCoordinator(Unavailable):
    """No broker answers for a group just now, as on a new cluster or after a failover."""


class Cluster:
    def __init__(self, connections: Connections) -> None:
        if not connections.kafka:
            raise SettingsError("this needs a broker: set STREAMS_KAFKA")
        if "@" in connections.kafka:
            raise SettingsError(
                "STREAMS_KAFKA takes host:port alone: put the user and password in the file that "
                "STREAMS_KAFKA_CONFIG names"
            )
        self.connections = connections
        self._bootstrap = connections.kafka
        path = connections.kafka_config
        self._given = _read_settings(path) if path else {}
        self._last_trouble = ""
        self._tokens = None
        if name := self._given.pop("oauth_cb", None):
            self._tokens = TokenFunction(name, self._given.get("sasl.oauthbearer.config", ""))

    def settings(
        self, defaults: dict[str, Any], fixed: dict[str, Any], *, producer: bool = False
    ) -> dict[str, Any]:
        """Give one client's settings. The user's override `defaults`."""
        given = dict(self._given)
        if not producer:  # a consumer would refuse to start unless each fetch were as large
            given.pop("message.max.bytes", None)
        usual: dict[str, Any] = {"client.id": "snapshot-streams", "socket.nagle.disable": True}
        usual |= {"socket.keepalive.enable": True, "socket.connection.setup.timeout.ms": 10_000}
        # A new client waits half of this between the bootstrap server and its first broker.
        usual["reconnect.backoff.ms"] = 20
        if not self._given.keys() & {"debug", "log_level"}:
            usual |= {"log_level": 0, "logger": _SILENT}
        ours = {"bootstrap.servers": self._bootstrap, "error_cb": self._note_trouble}
        if self._tokens:
            ours["oauth_cb"] = self._tokens
        return usual | defaults | given | fixed | ours

    def _note_trouble(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self._last_trouble = error.str()

    @contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except KafkaException as exception:
            raise self.explained(exception.args[0]) from None
        except SystemError:
            # How confluent-kafka gives a fatal error if a delivery callback runs after it.
            fatal = KafkaError(KafkaError._FATAL, "the client was fenced, or has failed for good")
            raise self.explained(fatal) from None

    def explained(self, error: KafkaError) -> StreamsError:
        cause = error.str()
        if error.code() in _UNANSWERED:
            cause = self._last_trouble or cause
        if self._tokens and self._tokens.trouble:
            cause = self._tokens.trouble
        for name, value in self._given.items():
            if value and any(word in name for word in _SECRET_WORDS):
                cause = cause.replace(value, "***")
        message = f"Kafka (STREAMS_KAFKA={self._bootstrap}): {cause}"
        if error.code() in _NO_COORDINATOR:  # librdkafka may give these without any text
            return NoCoordinator(f"{message.rstrip(': ')}: the coordinator is not ready")
        if error.name().endswith("AUTHORIZATION_FAILED"):
            return SettingsError(f"{message}; see the privileges in docs/security.md")
        if error.code() in _SETTINGS_ERRORS:
            return SettingsError(message)
        if error.code() == KafkaError.MSG_SIZE_TOO_LARGE:
            advice = (
                "raise the topic's max.message.bytes, and any message.max.bytes in "
                "STREAMS_KAFKA_CONFIG, to three times `row_bytes`"
            )
            return SettingsError(f"{message}: {advice}")
        return Unavailable(message)


def _read_settings(path: Path) -> dict[str, str]:
    lines = read_text(path, "STREAMS_KAFKA_CONFIG's file").splitlines()
    settings = {}
    for number, line in enumerate(map(str.strip, lines), 1):
        if not line or line.startswith("#"):
            continue
        name, equals, value = map(str.strip, line.partition("="))
        if not equals:
            raise SettingsError(f"{path}, line {number}: write each setting as name=value")
        plain = name.removeprefix("topic.")  # librdkafka takes its topic settings either way
        if plain not in _REFUSED:
            settings[name] = value
        elif value.lower() not in _SAFE.get(plain, ()):
            raise SettingsError(f"{path}, line {number}: {name} is refused: {_REFUSED[plain]}")
    return settings
