"""Change data capture for sources that have no change log.

Only the names in `__all__` are public. Each is imported when it is first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from streams import testing as testing
    from streams.api.changes import Change, Changes, compare
    from streams.api.polling import PollReport, fingerprint, poll, push
    from streams.api.reading import changes, export, history, status, verify
    from streams.core.errors import PollFailed, SettingsError, StreamsError, Unavailable
    from streams.core.protocol.messages import Document
    from streams.core.protocol.position import Gap, NewEpoch
    from streams.core.rows.policy import Policy
    from streams.delivery.subscribers.delta import Delta
    from streams.delivery.subscribers.subscription import Subscription, subscribe
    from streams.feed.connections import Connections

__all__ = [
    "Change",
    "Changes",
    "Connections",
    "Delta",
    "Document",
    "Gap",
    "NewEpoch",
    "Policy",
    "PollFailed",
    "PollReport",
    "SettingsError",
    "StreamsError",
    "Subscription",
    "Unavailable",
    "changes",
    "compare",
    "export",
    "fingerprint",
    "history",
    "poll",
    "push",
    "status",
    "subscribe",
    "verify",
]

_NAMES_IN = {
    "api.changes": ("Change", "Changes", "compare"),
    "api.polling": ("PollReport", "fingerprint", "poll", "push"),
    "api.reading": ("changes", "export", "history", "status", "verify"),
    "core.errors": ("PollFailed", "SettingsError", "StreamsError", "Unavailable"),
    "core.protocol.messages": ("Document",),
    "core.protocol.position": ("Gap", "NewEpoch"),
    "core.rows.policy": ("Policy",),
    "delivery.subscribers.delta": ("Delta",),
    "delivery.subscribers.subscription": ("Subscription", "subscribe"),
    "feed.connections": ("Connections",),
}

if not TYPE_CHECKING:  # so that a type checker still reports a misspelled name

    def __getattr__(name: str) -> object:
        if name == "testing":
            return import_module("streams.testing")
        for module, names in _NAMES_IN.items():
            if name in names:
                return getattr(import_module(f"streams.{module}"), name)
        raise AttributeError(f"module 'streams' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
