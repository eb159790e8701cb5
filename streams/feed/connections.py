"""Which mode we are in, and where its servers or its file are."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from streams.core.errors import SettingsError


@dataclass(frozen=True, kw_only=True)
class Connections:
    """Where the pipeline is. Without `kafka`, it is embedded, in the folder `home`."""

    kafka: str | None = None
    kafka_config: Path | None = None
    """A file of librdkafka settings, one `name=value` a line."""
    redis_url: str | None = field(default=None, repr=False)
    database_url: str | None = field(default=None, repr=False)
    home: Path = Path(".streams")

    @classmethod
    def from_environment(cls) -> "Connections":
        config = _setting("KAFKA_CONFIG")
        if (home := os.path.expanduser(_setting("HOME") or ".streams")).startswith("~"):
            raise SettingsError(f"STREAMS_HOME={home} names no user's home: give the whole path")
        return cls(
            kafka=_setting("KAFKA"),
            kafka_config=Path(config) if config else None,
            redis_url=_setting("REDIS_URL"),
            database_url=_setting("DATABASE_URL"),
            home=Path(home),
        )

    @property
    def embedded(self) -> bool:
        return not self.kafka


def _setting(name: str) -> str | None:
    return os.environ.get(f"STREAMS_{name}", "").strip() or None


def checked_url(url: str | None, name: str) -> str:
    """`url`, if it is set, and no part of its password could be shown as a host or a port."""
    if not url:
        raise SettingsError(f"{name} is not set, and this needs it when STREAMS_KAFKA is")
    credentials = url.partition("://")[2].rpartition("@")[0]
    if any(mark in credentials for mark in "@/?#"):
        raise SettingsError(f"{name}: percent-encode each @, /, ? and # in the user and password")
    return url
