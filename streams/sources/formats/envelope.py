"""What a document says around its rows: that the request failed, or that there is more."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from streams.clients.http.errors import error_words
from streams.core.errors import PollFailed
from streams.core.rows.paths import EACH
from streams.service.disk import DiskQueue
from streams.sources.formats.blocks import RowBlock
from streams.sources.formats.items import Item, Items

ENVELOPE = ""
"""Want this path to get the members of the objects that lead to the rows, by their paths."""
PARENTS = "*"
"""Picked at this path: how many items the first `*` in `rows_at` stood for."""
ROOT = "<"
"""Picked at this path: the name of an XML document's root element."""
INDEX = re.compile(r"-?[0-9]{1,4}")
ERROR_REPLY_NAMES = {
    *("error", "errors", "ok", "success"),
    *("message", "code", "status", "detail", "error_description"),
}

_FLAGS = {"true": True, "1": True, "false": False, "0": False}
ERRORS, _SUCCESSES = ("error", "errors"), ("ok", "success")
_FAILED = ("error", "fail", "failed", "failure")
_FAILED_CODES = ("400", "401", "403", "404", "408", "429", "500", "502", "503", "504")
# Names as `plain_name` gives them.
MORE = re.compile(
    r"(has)?more(records|results|items|pages|data|available)?|hasnext(page)?"
    r"|exceededtransferlimit|(is)?truncated|moreitemsincollection"
)
TOTAL = re.compile(
    r"total(count|results|items|records|features|rows|entries|size|elements)?|count"
    r"|numbermatched|filteredtablerowscount|numfound|(total)?(record|result)s?count"
    r"|(records|results|items)total|(total|nb)hits|total(item|row)s?count"
)
_COUNT = re.compile(
    rf"{TOTAL.pattern}|(item|row|hit)s?count|(n|nb|num|number)(of)?(results|records|rows|items)"
)
"""These may count one page only, so they are believed once they have matched a snapshot."""
TOTAL_HEADERS = ("x-total-count", "x-total", "x-wp-total")
_STATUS = re.compile(r"(response)?(status(code)?|stat|result|code)")
_ABOUT_THE_REPLY = re.compile(r"(response)?(meta(data)?|header|status)?|result")
_LAST = re.compile(r"(is)?last(page)?|endofstream")
_NEXT = re.compile(
    r"next(page|records|continuation)?(url|link|uri|cursor|token|offset|marker)|nextpage"
    r"|continuationtoken|lastevaluatedkey"
)
_PARTIAL = re.compile(r"incompleteresults|timedout|(is)?partial(results?|response)?")
_PARTIAL_STATUS = re.compile(r"partial([ _-]?(success|content|results?))?|incomplete|truncated")
_ABOUT_PAGES = re.compile(
    r"(response)?meta(data)?|pag(e|es|ing|ination)|(page|paging|result)?info|properties|links"
    r"|cursors?|additionaldata"
)
_CONNECTION = re.compile(r"hasmore|hasnext(page)?|pageinfo")


def pick(node: Any, path: str) -> Any:
    """Return the value at a path, or None. A number indexes a list, and `*` maps over one."""
    if not path:
        return node
    step, _, rest = path.partition(".")
    if isinstance(node, list):
        if step == EACH:
            return [pick(item, rest) for item in node]
        if INDEX.fullmatch(step) and -len(node) <= int(step) < len(node):
            return pick(node[int(step)], rest)
    elif isinstance(node, dict):
        names = [name for name in node if f"{path}.".startswith(f"{name}.")]
        if names:
            name = max(names, key=len)
            return pick(node[name], path[len(name) + 1 :])
    return None


def plain_name(path: str) -> str:
    """Return a path's last name, in lower case and with only its letters."""
    return re.sub("[^a-z]", "", path.rpartition(".")[2].lower())


def is_error_reply(names: Sequence[str]) -> bool:
    """Say whether an object with these members is no row, even if one of them is the key."""
    return ERROR_REPLY_NAMES.issuperset(names) and not {*ERRORS}.isdisjoint(names)


def is_only_a_message(members: Mapping[str, Any]) -> bool:
    """Say whether an error's usual members, which are all that a document has, hold its words."""
    words = (members.get(name) for name in ("message", "detail", "error_description"))
    return (
        any(isinstance(word, str) for word in words)
        or str(members.get("status")).lower() in _FAILED
    )


def flag(value: Any) -> bool | None:
    return None if isinstance(value, dict | list) else _FLAGS.get(str(value).lower())


def reported_failure(
    picked: Mapping[str, Any], error_at: str | None, quote: bool = True
) -> str | None:
    """Return the source's words, if it says that it failed: at `error_at`, or by a usual name."""
    envelope = picked.get(ENVELOPE, {})
    if error_at:
        failures = {error_at: picked.get(error_at)}
    else:
        members = dict(envelope)
        for path, value in envelope.items():
            if isinstance(value, dict) and plain_name(path) == "meta":
                members |= {f"{path}.{name}": inner for name, inner in value.items()}
        usual = ERRORS + _SUCCESSES
        failures = {p: v for p, v in members.items() if p.rpartition(".")[2].lower() in usual}
    for path, value in sorted(failures.items(), key=lambda pair: plain_name(pair[0])):
        if flag(value) is False if plain_name(path) in _SUCCESSES else is_filled(value):
            words = (is_filled(value) and error_words(value)) or error_words(envelope)
            return _failure(path, words if quote else None, is_guess=not error_at)
    return None if error_at else failed_status(picked, quote)


def failed_status(picked: Mapping[str, Any], quote: bool) -> str | None:
    """Return the source's words, if the status of the document as a whole is a failure."""
    envelope = picked.get(ENVELOPE, {})
    for path, value in envelope.items():
        inner = value.items() if isinstance(value, dict) else ()
        for at, status in [(path, value), *((f"{path}.{name}", item) for name, item in inner)]:
            if not isinstance(status, str | int) or not _STATUS.fullmatch(plain_name(at)):
                continue
            parents = at.split(".")[ROOT in picked : -1]
            is_whole = all(_ABOUT_THE_REPLY.fullmatch(plain_name(name)) for name in parents)
            if is_whole and str(status).strip().lower() in _FAILED + _FAILED_CODES:
                return _failure(at, error_words(envelope) if quote else None, is_guess=True)
    return None


def _failure(path: str, words: str | None, *, is_guess: bool) -> str:
    said = f": {words}" if words else ""
    advice = " (if that is no failure, set error_at = false)" if is_guess else ""
    return f"the source reports a failure at `{path}`{said}{advice}"


def claimed_counts(envelope: Mapping[str, Any], headers: Mapping[str, str]) -> dict[str, int]:
    """Give the whole numbers that have a usual name for a count of rows, by their paths."""
    values = {path: v for path, v in _about_pages(envelope) if _COUNT.fullmatch(plain_name(path))}
    values |= {f"header:{name}": headers.get(name) for name in TOTAL_HEADERS}
    return {path: int(v) for path, v in values.items() if re.fullmatch("[0-9]{1,18}", str(v))}


def is_filled(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(is_filled, value.values()))
    return bool(value) and flag(value) is not False


def unless_failed(
    items: Items, picked: Mapping[str, Any], error_at: str | None, quote: bool
) -> Items:
    """Hold a document's rows back until all of it is read, and fail if it reports a failure."""
    with DiskQueue[Item]() as backlog:
        try:
            for item in items:
                if error_at or ENVELOPE in picked:
                    texts = (
                        item.records if isinstance(item, RowBlock) else [getattr(item, "raw", b"")]
                    )
                    backlog.add(item, 2 * sum(map(len, texts)))
                else:
                    yield item
        except PollFailed as error:
            raise PollFailed(reported_failure(picked, error_at, quote) or str(error)) from None
        if failure := reported_failure(picked, error_at, quote):
            raise PollFailed(failure)
        yield from backlog


def more_to_come(envelope: Mapping[str, Any]) -> str | None:
    """Return the path at which a reply says that more rows follow, if it does."""
    values = dict(_about_pages(envelope))
    flags = {
        path: flag(value) for path, value in values.items() if MORE.fullmatch(plain_name(path))
    }
    flags |= {
        path: not value
        for path, value in values.items()
        if isinstance(value, bool) and _LAST.fullmatch(plain_name(path))
    }
    for path, more in flags.items():
        if more:
            return path
    # Some sources give a cursor on their last page too. `truncated` does not speak of pages.
    if any(more is False and plain_name(path) != "truncated" for path, more in flags.items()):
        return None
    for path, value in values.items():
        if _names_a_page(path, value):
            return path
    return None


def _names_a_page(path: str, value: Any) -> bool:
    name = plain_name(path)
    if name in ("link", "links"):
        return bool(next_among(value))
    if name == "offset":  # Airtable's token; a number is where this page began
        return isinstance(value, str) and is_token(value)
    if name == "next" and not is_about_pages(path.rpartition(".")[0]):
        return bool(re.match(r"https?://|[/?]", str(value)))
    return bool(name == "next" or _NEXT.fullmatch(name)) and is_filled(value) and value != -1


def is_token(text: str) -> bool:
    """Say whether an `offset` is a cursor, and neither a number nor a time zone's."""
    return bool(re.match(r"(?!UTC|GMT)[A-Za-z].{7}", text))


def is_about_pages(path: str) -> bool:
    """Say whether an object of this name may tell of further pages."""
    return bool(_ABOUT_PAGES.fullmatch(plain_name(path)))


@lru_cache(maxsize=1024)
def is_connection_flag(name: str) -> bool:
    """Say whether this member of a row's parent tells if the parent has more rows than it lists."""
    return bool(_CONNECTION.fullmatch(plain_name(name)))


def partial_result(envelope: Mapping[str, Any], *, is_empty: bool = False) -> str | None:
    """Return the path at which a reply says that it left rows out, if it does.

    A failed `status` may be that of something else, so it counts only in a reply without rows.
    """
    for path, value in _about_pages(envelope):
        if _PARTIAL.fullmatch(plain_name(path)) and flag(value):
            return path
        if plain_name(path) == "status":
            status = str(value).lower()
            if _PARTIAL_STATUS.fullmatch(status) or (is_empty and status in _FAILED):
                return path
    return None


def doubt_of_saved_reply(picked: Mapping[str, Any], *, heeds_errors: bool) -> str | None:
    """Say why a file, or a program's output, is not all that its source had to give."""
    envelope = picked.get(ENVELOPE, {})
    if path := partial_result(envelope) or more_to_come(envelope):
        return f"the document says at `{path}` that it does not hold all the rows"
    return reported_failure(picked, None, quote=False) if heeds_errors else None


def next_among(links: Any) -> Any:
    """Return the next page's address from a list of links, as OGC and FHIR servers give it."""
    for link in links if isinstance(links, list) else ():
        if isinstance(link, dict) and "next" in (link.get("rel"), link.get("relation")):
            return link.get("href") or link.get("url")
    return None


def _about_pages(members: Mapping[str, Any], above: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in members.items():
        if isinstance(value, dict) and is_about_pages(name) and above.count(".") < 8:
            yield from _about_pages(value, f"{above}{name}.")
        else:
            yield above + name, value
