"""Embedded mode and Kafka mode, behind one protocol. No other package asks which one this is."""

from streams.feed.connections import Connections
from streams.modes.mode import Mode
from streams.store.db.database import Database


def choose_mode(connections: Connections | None = None) -> Mode:
    """The mode for these connections, or for the environment's. Only that mode is imported."""
    connections = connections or Connections.from_environment()
    if connections.embedded:
        from streams.modes.embedded.mode import EmbeddedMode

        return EmbeddedMode(connections)
    from streams.modes.kafka.mode import KafkaMode

    return KafkaMode(connections)


def open_ledger(connections: Connections) -> Database:
    """Open the ledger, as a child process does that was given the connections."""
    return choose_mode(connections).open_database()
