"""Asking a Kafka broker for its cluster's members, without a client library."""

import io
import socket
import struct

from ops.servers.ports import HOST

# Metadata (API 3) version 4, correlation id 1, no client id, no topics, no topic creation.
_REQUEST = struct.pack(">hhihi?", 3, 4, 1, -1, 0, False)


def live_brokers(port: int) -> set[int]:
    """The ids that the broker on this port tells its clients of; none if it does not answer."""
    try:
        with socket.create_connection((HOST, port), timeout=2) as connection:
            connection.sendall(struct.pack(">i", len(_REQUEST)) + _REQUEST)
            with connection.makefile("rb") as reply:
                return _broker_ids(reply)
    except (OSError, struct.error):
        return set()


def _broker_ids(reply: io.BufferedIOBase) -> set[int]:
    _size, _correlation_id, _throttle_ms, count = struct.unpack(">iiii", reply.read(16))
    ids = set()
    for _ in range(count):
        node_id, host_length = struct.unpack(">ih", reply.read(6))
        reply.read(host_length)
        _port, rack_length = struct.unpack(">ih", reply.read(6))
        reply.read(max(rack_length, 0))
        ids.add(node_id)
    return ids
