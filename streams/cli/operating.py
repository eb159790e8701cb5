"""The commands for newcomers and operators."""

from streams.cli import first_steps, stages, status
from streams.cli.groups import group

commands = group()
commands.command("init")(first_steps.init)
commands.command("check")(first_steps.check)
commands.command("run")(stages.run)
commands.command("status")(status.status)
commands.command("monitor")(status.monitor)
commands.command("poll")(stages.poll)
commands.command("diff")(stages.diff)
