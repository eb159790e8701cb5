"""The commands for newcomers and operators."""

from streams.cli import status
from streams.cli.groups import group

commands = group()
commands.command("status")(status.status)
commands.command("monitor")(status.monitor)
