"""Real Kafka, Redis and PostgreSQL servers on loopback, for development and tests.

Each server keeps its state in one folder. An object made on the same folder, in any process,
controls the same server. Only the standard library is used, so this runs before any install.
"""

from ops.servers.errors import StackError
from ops.servers.kafka import Broker, Kafka
from ops.servers.maven import classpath
from ops.servers.postgres import Postgres
from ops.servers.programs import DOCKER_COMPOSE, JAVA, Program, find_or_install
from ops.servers.redis import Redis
from ops.servers.scram import ScramOverTls
from ops.servers.stack import Stack

__all__ = [
    "DOCKER_COMPOSE",
    "JAVA",
    "Broker",
    "Kafka",
    "Postgres",
    "Program",
    "Redis",
    "ScramOverTls",
    "Stack",
    "StackError",
    "classpath",
    "find_or_install",
]
