"""The commands for subscribers and auditors."""

from streams.cli import ledger, rechecks, stages, subscribers, tail
from streams.cli.groups import group

commands = group()
commands.command("tail")(tail.tail)
commands.command("export")(subscribers.export)
commands.command("replay")(subscribers.replay)
commands.command("relay")(subscribers.relay)
commands.command("reprocess")(rechecks.reprocess)
commands.command("reconcile")(rechecks.reconcile)

ledger_commands = group("Write, check and read the audit ledger.")
ledger_commands.command("write")(stages.write_ledger)
ledger_commands.command("verify")(ledger.verify)
ledger_commands.command("history")(ledger.history)
ledger_commands.command("head")(ledger.head)
ledger_commands.command("export")(ledger.export)
ledger_commands.command("migrate")(ledger.migrate)
commands.add_typer(ledger_commands, name="ledger")
