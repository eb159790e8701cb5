"""An address as the user typed it, with whatever may be a secret moved to the environment."""

import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, unquote_plus

import msgspec

from streams.core.errors import SettingsError
from streams.core.rows.canonical import NOT_JSON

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
