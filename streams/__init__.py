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

_HOMES = {
    "Change": "api.changes",
    "Changes": "api.changes",
    "Connections": "feed.connections",
    "Delta": "delivery.subscribers.delta",
    "Document": "core.protocol.messages",
    "Gap": "core.protocol.position",
    "NewEpoch": "core.protocol.position",
    "Policy": "core.rows.policy",
    "PollFailed": "core.errors",
    "PollReport": "api.polling",
    "SettingsError": "core.errors",
    "StreamsError": "core.errors",
    "Subscription": "delivery.subscribers.subscription",
    "Unavailable": "core.errors",
    "changes": "api.reading",
    "compare": "api.changes",
    "export": "api.reading",
    "fingerprint": "api.polling",
    "history": "api.reading",
    "poll": "api.polling",
    "push": "api.polling",
    "status": "api.reading",
    "subscribe": "delivery.subscribers.subscription",
    "verify": "api.reading",
}

if not TYPE_CHECKING:  # so that a type checker still reports a misspelled name

    def __getattr__(name: str) -> object:
        if name == "testing":
            return import_module("streams.testing")
        if name not in _HOMES:
            raise AttributeError(f"module 'streams' has no attribute {name!r}")
        return getattr(import_module(f"streams.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
