"""The commands that draft a feed file, and try it."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from streams.admin.check import CheckResult, check_feed
from streams.admin.drafting.draft import InitOptions, draft
from streams.cli.exits import DONE, LOOK, exit_with_worst, status_of, stop_on_signal
from streams.cli.options import Columns, Encoding, FeedFiles, Json, RowsAt, Sheet, source_settings
from streams.cli.output import print_delta, print_json, print_summary, say
from streams.core.errors import SettingsError
from streams.core.protocol.records import delta_object
from streams.feed.folder import load_feeds
from streams.modes import choose_mode
from streams.service.progress import progress
from streams.stages.poller.poll import PollOptions


def init_command(
    address: Annotated[
        str, typer.Argument(metavar="ADDRESS_OR_FILE", help="CSV, JSON, XML, xlsx or Parquet.")
    ],
    later: Annotated[
        str | None,
        typer.Argument(metavar="[LATER]", help="A later export, which the feed will read."),
    ] = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FEED", help="The file to write.")
    ] = Path("feed.toml"),
    name: Annotated[str | None, typer.Option(help="The feed's name.")] = None,
    key: Annotated[
        list[str] | None,
        typer.Option(metavar="FIELD", help="A key field, if you know. Repeatable."),
    ] = None,
    header: Annotated[
        list[str] | None, typer.Option(metavar="'NAME: VALUE'", help="An HTTP header. Repeatable.")
    ] = None,
    body: Annotated[
        str | None, typer.Option(metavar="JSON", help="An object to post, such as a GraphQL query.")
    ] = None,
    rows_at: RowsAt = None,
    columns: Columns = None,
    sheet: Sheet = None,
    member: Annotated[str | None, typer.Option(help="The file in a zip archive.")] = None,
    encoding: Encoding = None,
    wait: Annotated[
        float | None,
        typer.Option(
            min=0, max=86_400, metavar="SECONDS", help="Between the reads: 2 for an address."
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Write a feed file for an address or a file.

    It reads the source twice, or two exports, to find the rows, a stable key, and the noise.

    Example: streams init monday.csv tuesday.csv
    """
    if output.exists() and not (force and output.suffix == ".toml"):
        advice = ", or pass --force" if output.suffix == ".toml" else ""
        raise SettingsError(f"{output} exists: name another file with --output{advice}")
    given = source_settings(columns, rows_at=rows_at, sheet=sheet, member=member, encoding=encoding)
    options = InitOptions(
        output=output,
        name=name or (output.stem if output.stem != "feed" and output.stem.isalnum() else None),
        key=tuple(dict.fromkeys(key or ())),
        headers=header or [],
        body=body,
        settings={setting: value for setting, value in given.items() if value},
        wait=wait,
    )
    made = draft([address, later] if later else [address], options)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(made.text, encoding="utf-8")
    except OSError as error:
        raise SettingsError(f"{output}: cannot write the feed file: {error.strerror}") from None
    say("wrote ", (str(output), "bold"), f" from {made.rows}")
    proposal = made.proposal
    for label, names in [("key", proposal.key), *proposal.policy.items()]:
        say((f"  {label:11}", "dim"), ", ".join(names))
    if proposal.suspects:
        say((f"  {'noise?':11}", "dim"), ", ".join(proposal.suspects))
    for note in made.notes:
        say(("  note: ", "yellow"), note)
    for variable, meaning in made.variables.items():
        say(("  set ", "yellow"), (variable, "bold"), f" to {meaning}: it is not in the file")
    say(("next: ", "dim"), (f"streams run {shlex.quote(str(output))} --once", "cyan"))
    raise typer.Exit(LOOK if made.needs_editing else DONE)


def check_command(
    feeds: FeedFiles,
    scope: Annotated[
        list[str] | None,
        typer.Option("--scope", help="Read this scope, not the first ten. Repeatable."),
    ] = None,
    json: Json = False,
) -> None:
    """Show what a poll would emit, writing nothing.

    It tests the settings and each connection first.

    Example: streams check feed.toml
    """
    mode, stop, statuses = choose_mode(), stop_on_signal(), []
    for feed in load_feeds(feeds):
        result = check_feed(feed, mode, scope or [], PollOptions(progress=progress.advance), stop)
        (_print_json if json else _print_check)(feed.name, result)
        statuses += [status_of(check.error) for check in result.checks if check.error]
        statuses.append(LOOK if result.summary and result.summary.needs_attention else DONE)
    exit_with_worst(statuses)


def _print_json(feed: str, result: CheckResult) -> None:
    checks = [{"check": c.what, "ok": not c.error, "detail": c.detail} for c in result.checks]
    # Where a delta would stand in the log is not known until it is made.
    shown = ("scope", "key", "op", "version", "before", "after", "changed_fields")
    deltas = [{name: delta[name] for name in shown} for delta in map(delta_object, result.deltas)]
    ok = not any(check.error for check in result.checks)
    poll = result.summary and result.summary.as_json()
    about = {"checks": checks, "poll": poll, "deltas": deltas, "notes": result.notes}
    print_json([{"feed": feed, "ok": ok, **about}])


def _print_check(feed: str, result: CheckResult) -> None:
    say(("ok      ", "green"), f"settings: the feed is named {feed}")
    for one in result.checks:
        mark = ("failed  ", "bold red") if one.error else ("ok      ", "green")
        say(mark, f"{one.what}: {one.detail}")
    for note in result.notes:
        say(("note    ", "yellow"), note)
    if result.summary:
        say()
        say(("Nothing was written. A poll now would give:", "dim"))
        print_summary(result.summary)
        for delta in result.deltas:
            print_delta(delta)
        if result.summary.deltas > len(result.deltas):
            say((f"and {result.summary.deltas - len(result.deltas):,} more", "dim"))
