"""Loopback ports that are chosen once and then remembered."""

import json
import random
import socket
from pathlib import Path

from ops.servers.errors import StackError
from ops.servers.files import write_private

HOST = "127.0.0.1"

# Clear of the usual ports of databases and brokers, and below the default ephemeral ranges, where
# any outgoing connection could take the port of a server that is restarting.
_CANDIDATES = range(20_000, 26_000)

# A chosen port still looks free until its server starts.
_handed_out: set[int] = set()


def remembered_port(folder: Path, purpose: str) -> int:
    """The port recorded in the folder for this purpose; a free one on first use."""
    path = folder / "ports.json"
    ports: dict[str, int] = json.loads(path.read_text()) if path.exists() else {}
    if purpose not in ports:
        ports[purpose] = _choose()
        write_private(path, json.dumps(ports))
    _handed_out.add(ports[purpose])
    return ports[purpose]


def is_free(port: int) -> bool:
    with socket.socket() as probe:
        # As the servers do, so that connections in TIME_WAIT do not count.
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port))
        except OSError:
            return False
    return True


def _choose() -> int:
    ephemeral = _ephemeral_range()
    # Not the module's generator: two test processes with the same seed must not choose alike.
    ports = random.SystemRandom().sample(_CANDIDATES, 500)
    for port in sorted(ports, key=lambda port: port in ephemeral):
        if port not in _handed_out and is_free(port):
            return port
    raise StackError(f"no free port between {_CANDIDATES[0]} and {_CANDIDATES[-1]}")


def _ephemeral_range() -> range:
    try:
        low, high = Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()
    except OSError:
        return range(49_152, 65_536)
    return range(int(low), int(high) + 1)
