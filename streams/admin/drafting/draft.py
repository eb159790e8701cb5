"""Reads a source twice, and puts what it learned into the text of a feed file.

Whatever may be a secret in the address, the headers or the body is moved to the environment first.
"""

import glob
import os
import re
import textwrap
import time
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote, unquote_plus

import msgspec

from streams.admin.drafting import samples
from streams.admin.drafting.layout import Layout, trailer_pattern
from streams.admin.drafting.profile import Proposal, propose
from streams.clients.filesystems import is_remote
from streams.core.errors import PollFailed, SettingsError
from streams.core.protocol.storm import setting_line, toml_name, toml_text
from streams.core.rows.canonical import NOT_JSON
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
_PARTS = re.compile(
    r"(?P<scheme>[\w+.-]+://)(?:(?P<user>[^/?#]*)@)?(?P<host>[^/?#]*)"
    r"(?P<path>[^?#]*)(?:\?(?P<query>[^#]*))?(?P<fragment>#.*)?",
    re.DOTALL,
)
_REFERENCE = re.compile(r"(?:\w+ )?\$\{[^}]+\}")
_SECRET_NAME = re.compile(
    r"key|tok|secret|pass|pwd|auth|sig|cred|sess|jwt|sas|code|ticket|access|hash|pin|otp|login"
    r"|user|(app|client)_?-?id|^(k|t|p|s|pw|sid)$",
    re.IGNORECASE,
)
_HARMLESS_NAMES = {
    *("f", "format", "output", "outputformat", "where", "outfields", "outsr", "fields", "select"),
    *("order", "orderby", "sort", "filter", "q", "query", "service", "request", "version"),
    *("typename", "typenames", "srsname", "accesstype", "api-version", "dataset", "bbox"),
}
_HARMLESS_VALUE = re.compile(r"[A-Z]?[a-z]{0,11}|[A-Z]{1,4}|\d{1,5}|\d{4}-\d\d-\d\d|\*")
_HARMLESS_HEADERS = ("accept", "accept-language", "user-agent")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_BEFORE_SECRET = re.compile(r"(api[-_]?)?key|token|secret|auth", re.IGNORECASE)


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


@dataclass
class Vault:
    """The values that were taken out, by the name of the variable that stands for each."""

    values: dict[str, str] = field(default_factory=dict, repr=False)
    meanings: dict[str, str] = field(default_factory=dict)

    def keep(self, name: str, value: str, meaning: str) -> str:
        if not value or _REFERENCE.fullmatch(value):
            return value
        stem = f"SOURCE_{re.sub('[^A-Z0-9]+', '_', name.upper()).strip('_')}"
        variable, number = stem, 1
        while self.values.get(variable, value) != value:
            number += 1
            variable = f"{stem}_{number}"
        self.values[variable], self.meanings[variable] = value, meaning
        return f"${{{variable}}}"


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


def without_secrets(address: str, vault: Vault) -> str:
    """Take out each part that is not plainly harmless: a wrong guess costs one variable."""
    parts = _PARTS.fullmatch(address.strip())
    if parts is None or not re.fullmatch(r"(\[[\w:.]+\]|[^:]*)(:\d+)?", parts["host"]):
        raise SettingsError(
            "write the address as https://host/path, and percent-encode each /, ? and # in a "
            "password"
        )
    credentials = ""
    if parts["user"]:
        user, colon, password = parts["user"].partition(":")
        user = vault.keep("user", user, "the user in the address, as it is spelled there")
        password = vault.keep("password", unquote(password), "the password in the address")
        credentials = f"{user}{colon}{password}@"
    steps = parts["path"].split("/")
    for index, step in enumerate(steps):
        stem = re.sub(r"(\.[a-z]{2,7}){1,2}$", "", step)
        if _is_token(stem) or "=" in stem or _BEFORE_SECRET.fullmatch(steps[index - 1]):
            extension = step[len(stem) :]
            steps[index] = vault.keep("path", stem, f"part {index} of the address's path")
            steps[index] += extension
    pairs = [_parameter(pair, vault) for pair in (parts["query"] or "").split("&") if pair]
    query = f"?{'&'.join(pairs)}" if pairs else ""
    return f"{parts['scheme']}{credentials}{parts['host']}{'/'.join(steps)}{query}"


def header_table(headers: list[str], vault: Vault) -> dict[str, str]:
    table = {}
    for header in headers:
        name, colon, value = map(str.strip, header.partition(":"))
        if not colon or not re.fullmatch(r"[\w-]+", name):
            raise SettingsError("write each --header as 'Name: value'")
        if name.lower() not in _HARMLESS_HEADERS:
            value = vault.keep(name, value, f"the whole value of the header {name}")
        table[name] = value
    return table


def body_table(text: str, vault: Vault) -> dict[str, Any]:
    """Parse a JSON object to post. Its nulls are left out, since TOML has none."""

    def cleaned(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: cleaned(key, item) for key, item in value.items() if item is not None}
        if isinstance(value, list):
            return [cleaned(name, item) for item in value if item is not None]
        if (
            isinstance(value, str)
            and name != "query"
            and (_SECRET_NAME.search(name) or _is_token(value))
        ):
            return vault.keep(name, value, f"the value of `{name}` in the body")
        return value

    try:
        table: dict[str, Any] = cleaned("", msgspec.json.decode(text, type=dict))
    except NOT_JSON:
        raise SettingsError("""write --body as a JSON object: '{"query": "..."}'""") from None
    return table


def _parameter(pair: str, vault: Vault) -> str:
    name, equals, spelled = pair.partition("=")
    if not equals or _is_token(name):
        return vault.keep("query", pair, "the parameter without a name in the address")
    plain_name, value = unquote_plus(name), unquote_plus(spelled)
    if plain_name.lower().lstrip("$") in _HARMLESS_NAMES:
        harmless = not _is_token(value) and "://" not in value and ";" not in value
    else:
        harmless = not _SECRET_NAME.search(plain_name) and bool(_HARMLESS_VALUE.fullmatch(value))
    if harmless:
        return pair
    return f"{name}={vault.keep(plain_name, value, f'the value of `{plain_name}`, unescaped')}"


def _is_token(text: str) -> bool:
    """Whether it holds a long run that reads like no words."""
    for run in re.findall(r"[A-Za-z0-9]{12,}", text):
        turns = len(re.findall(r"\d(?=[A-Za-z])|[A-Za-z](?=\d)|[a-z](?=[A-Z])", run))
        if turns >= 4 or len(run) >= 24 or (len(run) >= 16 and not run.isalpha()):
            return True
    return bool(_UUID.search(text))
