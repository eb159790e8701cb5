"""What a client is told: whom it calls, and how."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from streams.feed.source_settings import Auth, Tls


@dataclass(frozen=True, kw_only=True)
class ClientOptions:
    """Texts are templates: their secrets, and each call's `values`, are filled in per request."""

    url: str
    """The home address. Credentials, `headers` and `params` go to its origin only."""
    headers: Mapping[str, str] = field(default_factory=dict)
    params: Mapping[str, Any] = field(default_factory=dict)
    auth: Auth | None = None
    tls: Tls = field(default_factory=Tls)
    timeout: float = 30
    retries: int = 4
    requests_per_second: float | None = None
    quotes_errors: bool = True
    """Whether a failure's message has the server's own words, which may echo personal data."""
