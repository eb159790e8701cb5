"""The commands for newcomers and operators."""

from streams.cli.groups import group

commands = group()
