"""Reads a source twice, and puts what it learned into the text of a feed file."""

import glob
import os
import re
import textwrap
import time
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from streams.admin.drafting import samples
from streams.admin.drafting.address import Vault, body_table, header_table, without_secrets
from streams.admin.drafting.layout import Layout, trailer_pattern
from streams.admin.drafting.profile import Proposal, propose
from streams.clients.filesystems import is_remote
from streams.core.errors import PollFailed, SettingsError
from streams.core.protocol.storm import setting_line, toml_name, toml_text
from streams.feed.file import NAME
from streams.feed.secrets import shown
from streams.service.log import printable
from streams.sources.file_versions import parts_pattern

_WHY = {
    "ignore": "These changed in nearly every row. Deltas still carry them.",
    "unordered": "These lists came in another order.",
    "numbers": "These were spelled differently, with the same value.",
    "timestamps": "These were spelled differently, with the same instant.",
}
_DATABASES = re.compile(r"(postgres|postgresql|mysql|mariadb|mssql|oracle|sqlite)(\+\w+)?://")


@dataclass(frozen=True, kw_only=True)
class InitOptions:
    """What the user has said, beside the addresses."""

    output: Path
    name: str | None
    key: tuple[str, ...]
    headers: list[str]
    body: str | None = None
    settings: dict[str, Any]
    wait: float | None


@dataclass(frozen=True, kw_only=True)
class Draft:
    text: str
    rows: str
    proposal: Proposal
    variables: dict[str, str]
    """The environment variables that the file needs, and what each must hold."""
    notes: list[str]
    needs_editing: bool


def draft(addresses: Sequence[str], options: InitOptions) -> Draft:
    """Draft a feed for the last address. The secrets in the addresses go into our environment."""
    if options.name is not None and not NAME.fullmatch(options.name):
        raise SettingsError("--name takes up to 200 letters, digits, '.', '_' and '-'")
    vault = Vault()
    request: dict[str, Any] = {}
    if options.headers:
        request["headers"] = header_table(options.headers, vault)
    if options.body is not None:
        request |= {"method": "POST", "body": body_table(options.body, vault)}
    sources = [_source(address, request, vault) for address in addresses]
    os.environ.update(vault.values)
    layouts = samples.look_at_all(sources, options.settings)
    _skip_trailer(layouts)
    source, layout = sources[-1], layouts[-1]
    where = shown(source.get("url") or source["path"])
    old = _read(sources[0], layouts[0])
    if len(sources) == 1:
        time.sleep(2 * is_remote(where) if options.wait is None else options.wait)
    new = _read(source, layout)
    if not (old.rows and new.rows):
        cause = "".join(f" ({trouble})" for trouble in (old.troubles + new.troubles)[:1])
        raise PollFailed(f"{where}: there are no rows to learn from{cause}")
    if layout.format == "xml" and (lists := sorted(set(_list_paths(old.rows + new.rows)))):
        for each in layouts:
            each.settings["lists"] = lists
        old, new = _read(sources[0], layouts[0]), _read(source, layout)
    proposal = propose(old.rows, new.rows, options.key)
    if proposal is None:
        what = (
            "--key names a field that the rows lack" if options.key else "no field can be the key"
        )
        raise SettingsError(f"{where}: {what}; a row has {', '.join(list(new.rows[0])[:20])}")
    if layout.settings.get("parts") or (
        layout.has_several_files and samples.are_parts(source, layout, proposal.key)
    ):
        layout.settings["parts"] = True
        layout.notes.append("The files are read together, as the parts of one export.")
    elif layout.has_several_files:
        layout.notes.append("The newest file is read. If they make one export, set parts = true.")
    rows = f"{len(new.rows):,} rows" if new.whole else f"the first {len(new.rows):,} rows"
    notes = [
        *dict.fromkeys(layout.notes),
        *(f"A poll will report: {trouble}." for trouble in new.troubles),
    ]
    notes += _doubts(proposal)
    if "path" in source and not is_remote(where):
        source = source | {"path": _relative(source["path"], options.output)}
    table = source | layout.settings
    lines = _lines(options.name or _name(where), table, proposal, rows, vault.meanings, notes)
    text = "\n".join(lines) + "\n"
    used = {name: what for name, what in vault.meanings.items() if f"${{{name}}}" in text}
    return Draft(
        text=text,
        rows=rows,
        proposal=proposal,
        variables=used,
        notes=notes,
        needs_editing=bool(proposal.repeats) or layout.lacks_pages,
    )


def _source(address: str, request: dict[str, Any], vault: Vault) -> dict[str, Any]:
    if _DATABASES.match(address):
        raise SettingsError(
            'for a database, run `init` on an export of the query, and then set type = "sql", '
            "`url` and `query` under [source]"
        )
    if re.match(r"https?://", address, re.IGNORECASE):
        return {"type": "http", "url": without_secrets(address, vault)} | request
    if is_remote(address):
        return {"type": "file", "path": without_secrets(address, vault)}
    path = os.path.expanduser(address)
    if not (os.path.exists(path) or glob.glob(path, recursive=True)):
        raise SettingsError(
            f"{address.rpartition('@')[2].partition('?')[0]}: there is no such file. An address "
            "begins with https://"
        )
    try:
        path.encode()
    except UnicodeEncodeError:
        raise SettingsError("the file's name is not UTF-8: rename it") from None
    return {"type": "file", "path": _with_other_parts(Path(path)) or path}


def _with_other_parts(path: Path) -> str | None:
    """Give the pattern of a whole export, for its folder or for one of its parts."""
    folder = path if path.is_dir() else path.parent
    for part in sorted(folder.iterdir()) if path.is_dir() else [path] if path.exists() else []:
        if (pattern := parts_pattern(part.name)) and (
            path.is_dir() or len([*folder.glob(pattern)]) > 1
        ):
            return os.path.join(glob.escape(str(folder)), pattern)
    return None


def _read(source: dict[str, Any], layout: Layout) -> samples.SourceSample:
    """Read a sample, with the first way of paging that works.

    If none does, the user still gets a file to correct.
    """
    pagings, layout.pagings = layout.pagings, []
    if not pagings:
        return samples.read(source, layout)
    failures, worked = [], []
    for paging in pagings:
        layout.settings["paging"] = paging
        try:
            worked.append((paging, samples.read(source, layout)))
        except PollFailed as error:
            failures.append(f"{_inline(paging)} failed: {error}")
        if worked and not worked[-1][1].doubted:
            break
    if worked:
        paging, sample = min(worked, key=lambda tried: tried[1].doubted)
        layout.settings["paging"] = paging
        if "param" in paging and len(sample.rows) <= len(layout.items):
            layout.notes.append("The paging's `param` is a guess: check it in the API's manual.")
        return sample
    del layout.settings["paging"]
    # With the count, a poll of the first page alone says that it is not the whole.
    layout.settings |= {"total_at": pagings[0]["total_at"]} if "total_at" in pagings[0] else {}
    layout.lacks_pages = True
    layout.notes.append(f"Only the first page is read: add [source.paging]. {failures[0]}.")
    return samples.read(source, layout)


def _list_paths(nodes: list[Any], above: str = "") -> Iterator[str]:
    """Yield the paths of the XML children that are repeated in any row."""
    for node in nodes:
        for name, value in node.items() if isinstance(node, dict) else ():
            if isinstance(value, list):
                yield above + name
            yield from _list_paths(value if isinstance(value, list) else [value], f"{above}{name}.")


def _skip_trailer(layouts: list[Layout]) -> None:
    ends = [layout.ends for layout in layouts if layout.ends]
    if len(ends) == len(layouts) and (pattern := trailer_pattern(ends, layouts[-1].width)):
        for layout in layouts:
            layout.settings["skip_lines"] = pattern
        layouts[-1].notes.append("The file ends with a line that is no row: see `skip_lines`.")


def _relative(path: str, output: Path) -> str:
    if os.path.isabs(path):
        return path
    return Path(os.path.relpath(path, output.parent.resolve())).as_posix()


def _name(address: str) -> str:
    """Return the last step of the address that has a word in it."""
    for step in reversed(re.split(r"[/\\]", re.sub(r"\$\{[^}]*\}", "", address))):
        if re.fullmatch(r"part[-_]?\*.*", step):  # the folder names an export in parts
            continue
        letters = unicodedata.normalize("NFKD", step.partition(".")[0]).encode("ascii", "ignore")
        name = re.sub(r"[^a-z0-9_]+", "-", letters.decode().lower()).strip("-_")[:60]
        if re.search("[a-z]{2}", name) and name not in ("http", "https", "query", "export", "api"):
            return name
    return "feed"


def _doubts(proposal: Proposal) -> Iterator[str]:
    if proposal.repeats:
        yield (
            f"The key is not unique: {proposal.repeats:,} rows repeat one, and will be set aside. "
            "Add a field to `key` if they are rows of their own."
        )
    if not proposal.tested:
        yield (
            "Both reads were the same, so the key is chosen by its looks. To test it, give two "
            "exports: streams init OLD NEW"
        )
    elif proposal.kept < 0.5:
        yield f"Only {proposal.kept:.0%} of the keys were in both reads: is `key` stable?"


def _comment(text: str) -> list[str]:
    return textwrap.wrap(printable(text), 90, initial_indent="# ", subsequent_indent="# ")


def _inline(value: Any) -> str:
    if isinstance(value, dict):
        pairs = (f"{toml_name(name)} = {_inline(item)}" for name, item in value.items())
        return f"{{ {', '.join(pairs)} }}" if value else "{}"
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    return toml_text(value)


def _lines(
    name: str,
    source: dict[str, Any],
    proposal: Proposal,
    rows: str,
    variables: dict[str, str],
    notes: list[str],
) -> Iterator[str]:
    yield from _comment(f"Written by `streams init`, from {rows}.")
    for note in notes:
        yield from _comment(note)
    yield from ("", f"name = {toml_text(name)}", "")
    yield "# What makes a row the same row from poll to poll. Another key needs a new epoch."
    if proposal.unstable:
        yield from _comment(f"Unique, but not stable: {', '.join(proposal.unstable)}.")
    yield setting_line("key", proposal.key)
    yield from (f"# {printable(setting_line('key', other))}" for other in proposal.others)
    yield from ("", "# How often `streams run` polls. `--once` does not need it.")
    yield f'every = "{"5m" if source["type"] == "http" else "60s"}"'
    yield from ("", "[source]")
    for variable, meaning in variables.items():
        if f"${{{variable}}}" in str(source):
            yield from _comment(f"Set {variable} to {meaning}.")
    yield from (f"{setting} = {_inline(value)}" for setting, value in source.items())
    yield from ("", "[policy]")
    for setting, paths in proposal.policy.items():
        yield from (f"# {_WHY[setting]}", setting_line(setting, sorted(paths)))
    if proposal.suspects:
        why = "changed in nearly every row too" if proposal.tested else "look like noise"
        yield f"# These {why}. Ignore them only if their changes mean nothing."
        both = sorted(proposal.policy.get("ignore", []) + proposal.suspects)
        yield f"# {printable(setting_line('ignore', both))}"
    elif "ignore" not in proposal.policy:
        yield from ("# Fields whose changes mean nothing.", '# ignore = ["fetched_at"]')
    yield from ("", "[deletes]", "# A snapshot that lacks more than this deletes nothing.")
    yield from ("# max_fraction = 0.2", "# min_count = 10")
