"""The commands for subscribers and auditors."""

from streams.cli import ledger, stages, tail
from streams.cli.groups import group

commands = group()
commands.command("tail")(tail.tail)

ledger_commands = group("Write, check and read the audit ledger.")
ledger_commands.command("write")(stages.write_ledger)
ledger_commands.command("verify")(ledger.verify)
ledger_commands.command("migrate")(ledger.migrate)
commands.add_typer(ledger_commands, name="ledger")
