import gzip
import json
from pathlib import Path
from typing import Any

import pytest
from sources.rig import Reply, Server, http_feed, read

from streams.core.errors import PollFailed
from streams.sources.formats.items import (
    CacheValidators,
    Contradiction,
    NotModified,
    PageEnd,
    Unreadable,
)

PAGED = 'rows_at = "rows"\n[source.paging]\n'
BY_CURSOR = PAGED + 'type = "cursor"\nnext_at = "meta.next"\n'
LONG_AGO = "Mon, 02 Mar 2020 10:00:00 GMT"


def page(*ids: int, **meta: Any) -> dict[str, Any]:
    return {"rows": [{"id": number} for number in ids], "meta": meta}


def test_cursor_pages(tmp_path: Path, server: Server) -> None:
    server.on("/rows?a=b,c&n=2", page(1, next="x&y=+"))
    server.on("/rows?a=b,c&n=2&cursor=x%26y%3D%2B", page(next=0))
    server.on("/rows?a=b,c&n=2&cursor=0", page(2, next=""))
    poll = read(http_feed(tmp_path, server, "params = {n = 2}\n" + BY_CURSOR, "/rows?a=b,c"))
    assert (poll.ids, poll.of(PageEnd)) == ([1, 2], [PageEnd()] * 3)


def test_link_pages(tmp_path: Path, server: Server) -> None:
    link = '</rows>; title="a, <b>"; rel=first, </rows?p=2;x,y>; REL="next last"'
    server.on("/rows", Reply(page(1), headers={"Link": link}))
    server.on("/rows?p=2;x,y", page(2))
    assert read(http_feed(tmp_path, server, PAGED + 'type = "link"')).ids == [1, 2]
    server.on("/rows", page(0, next="?p=2;x,y"))
    assert read(http_feed(tmp_path, server, BY_CURSOR.replace("cursor", "link"))).ids == [0, 2]


@pytest.mark.parametrize(("kind", "steps"), [("page", (1, 2, 3)), ("offset", (0, 2, 3))])
def test_counted_pages(tmp_path: Path, server: Server, kind: str, steps: tuple[int, ...]) -> None:
    for step, ids in zip(steps, [(1, 2), (3,), ()], strict=True):
        server.on(f"/rows?{kind}={step}", page(*ids, total="3"))
    for more, requests in (("", 3), ('total_at = "meta.total"', 2)):
        server.requests.clear()
        poll = read(http_feed(tmp_path, server, f'{PAGED}type = "{kind}"\n{more}'))
        assert (poll.ids, poll.of(Contradiction), len(server.requests)) == ([1, 2, 3], [], requests)


def test_a_post_with_the_cursor_and_scope_in_its_body(tmp_path: Path, server: Server) -> None:
    server.on("/a%2Fb%20%24%7BX%7D", page(1, next=5, more=True), page(2, next=6, more=False))
    settings = (
        f'method = "POST"\nbody = {{of = "{{scope}}"}}\n{BY_CURSOR}more_at = "meta.more"\n'
        'send_in = "body"\nparam = "paging.after"\n[scopes]\nlist = ["a"]'
    )
    assert read(http_feed(tmp_path, server, settings, "/{scope}"), scope="a/b ${X}").ids == [1, 2]
    assert json.loads(server.requests[1].body) == {"of": "a/b ${X}", "paging": {"after": 5}}


@pytest.mark.parametrize(
    ("first", "second", "says"),
    [(3, 3, "counts 3 rows, but gave 2"), (3, 2, "from 3 to 2"), (None, None, "no count")],
)
def test_a_count_that_is_off(
    tmp_path: Path, server: Server, first: int, second: int, says: str
) -> None:
    server.on("/rows", page(1, next="b", total=first))
    server.on("/rows?cursor=b", page(2, total=second))
    poll = read(http_feed(tmp_path, server, BY_CURSOR + 'total_at = "meta.total"'))
    assert says in poll.of(Contradiction)[0].reason


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        (BY_CURSOR, "loop"),
        (BY_CURSOR + "[limits]\npages = 1", "more than 1 pages"),
        (PAGED + 'type = "page"', "loop.*takes `page`"),
        (PAGED + 'type = "link"\nnext_at = "meta.same"', "loop"),
        (PAGED + 'type = "link"\nmore_at = "meta.more"', "promises more"),
        (PAGED + 'type = "cursor"\nnext_at = "meta"', "is no cursor"),
        ('rows_at = "items"', "`items`"),
    ],
)
def test_paging_that_fails(tmp_path: Path, server: Server, settings: str, says: str) -> None:
    for query in ("", "?cursor=b", "?page=1", "?page=2"):
        server.on(f"/rows{query}", page(1, next="b", same="/rows", more=True))
    with pytest.raises(PollFailed, match=says):
        read(http_feed(tmp_path, server, settings))


def test_other_formats_and_a_count_in_a_header(tmp_path: Path, server: Server) -> None:
    headers = {"Content-Type": "text/csv; charset=utf-8", "Content-Encoding": "gzip", "X-N": "2"}
    server.on("/rows", Reply(gzip.compress(b"id\n1\n\xff\n"), headers=headers))
    poll = read(http_feed(tmp_path, server, 'total_at = "header:X-N"'))
    assert (poll.ids, len(poll.of(Unreadable)), poll.of(Contradiction)) == (["1"], 1, [])
    server.on("/rows.jsonl.gz", gzip.compress(b'{"id":1}\n{\n{"id":2}'))
    poll = read(http_feed(tmp_path, server, path="/rows.jsonl.gz"))
    assert (poll.ids, poll.of(Unreadable)[0].line) == ([1, 2], 2)


def test_a_cursor_feed_resumes_from_its_token(tmp_path: Path, server: Server) -> None:
    feed = http_feed(tmp_path, server, BY_CURSOR + '[cursor]\norder = "id"')
    server.on("/rows", page(1), page(1, next="b"))
    server.on("/rows?cursor=b", page(2), page(2, next="c"))
    server.on("/rows?cursor=c", page(next="c"))
    [first] = read(feed).of(PageEnd)
    assert first.cursor
    for cursor, tokens in ((first.cursor, ["b", "b"]), ("b", ["c", "c"])):
        assert [end.cursor for end in read(feed, cursor=cursor).of(PageEnd)] == tokens


def test_a_cursor_feed_sends_its_order_value(tmp_path: Path, server: Server) -> None:
    feed = http_feed(tmp_path, server, BY_CURSOR + '[cursor]\norder = "id"\nparam = "since"')
    server.on("/rows?since=1%2B2", page(1, next="b"))
    server.on("/rows?since=1%2B2&cursor=b", page(2))
    poll = read(feed, cursor="1+2")
    assert (poll.ids, poll.of(PageEnd)) == ([1, 2], [PageEnd()] * 2)


def test_not_modified(tmp_path: Path, server: Server) -> None:
    first = Reply([{"id": 1}], headers={"ETag": 'W/"1"', "Last-Modified": LONG_AGO})
    server.on("/rows", first, Reply(status=304))
    feed = http_feed(tmp_path, server)
    [known] = read(feed).of(CacheValidators)
    assert read(feed, validators=known.values).items == [NotModified()]
    sent = server.requests[1].headers
    assert (sent["If-None-Match"], sent["If-Modified-Since"]) == ('W/"1"', LONG_AGO)
    with pytest.raises(PollFailed, match="304"):
        read(http_feed(tmp_path, server, 'rows_at = "other"'), validators=known.values)
    assert "If-None-Match" not in server.requests[2].headers


def test_no_validators_where_they_would_prove_nothing(tmp_path: Path, server: Server) -> None:
    server.on("/rows", Reply(page(1, next="b"), headers={"ETag": '"1"'}))
    server.on("/rows?cursor=b", Reply(page(2), headers={"ETag": '"2"'}))
    for settings in (BY_CURSOR, PAGED + 'type = "link"'):
        assert read(http_feed(tmp_path, server, settings)).of(CacheValidators) == []
    server.on("/rows", Reply([], headers={"Last-Modified": LONG_AGO.replace("2020", "2999")}))
    assert read(http_feed(tmp_path, server)).of(CacheValidators) == []


def test_a_first_page_is_not_taken_for_the_whole(tmp_path: Path, server: Server) -> None:
    server.on("/rows", Reply([{"id": 1}], headers={"Link": '</rows?p=2>; rel="next"'}))
    with pytest.raises(PollFailed, match='type = "link"'):
        read(http_feed(tmp_path, server))


@pytest.mark.parametrize(("kind", "reply"), [("csv", "%s,b\n"), ("json", '{"%s": 1}')])
def test_an_echoed_secret_is_not_quoted_in_part(
    tmp_path: Path, server: Server, monkeypatch: pytest.MonkeyPatch, kind: str, reply: str
) -> None:
    monkeypatch.setenv("TOKEN", "s3cret" * 20)
    server.on("/rows", (reply % ("bad token " + "s3cret" * 20)).encode())
    with pytest.raises(PollFailed) as failure:
        read(http_feed(tmp_path, server, f'format = "{kind}"\nheaders = {{A = "${{TOKEN}}"}}'))
    assert "s3cret" not in str(failure.value)
