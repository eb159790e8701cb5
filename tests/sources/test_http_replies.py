"""Replies that say they failed, that there is more, or that we must wait."""

import gzip
import socket
import ssl
import subprocess
import threading
import time
from contextlib import closing, suppress
from unittest.mock import Mock

import pytest
from sources.rig import Reply, Server, drain, http_feed, make_feed, read, read_file, reading

from streams.clients.http.waits import quota_reset
from streams.core.errors import PollFailed
from streams.service import disk
from streams.sources.formats.items import CacheValidators, Contradiction, NotModified
from streams.sources.registry import open_source

ROWS = [{"id": 1}, {"id": 2}]
AT = 'rows_at = "rows"\n'
XML = 'format = "xml"\nrows_at = "r.i"\n'


def page(*ids, **envelope):
    return {"rows": [{"id": number} for number in ids]} | envelope


@pytest.mark.parametrize(
    ("reply", "settings", "says"),
    [
        (page(1, errors=[{"message": "timed out"}]), AT, "`errors`: timed out"),
        (page(ok=False, error="too busy"), AT, "too busy"),
        (page(1, success="false", message="try later"), AT, "`success`: try later"),
        (page(1, errors=[{"message": "x" * 99}] * 999), AT, "`errors`"),
        ({"data": None, "errors": [{"message": "denied"}]}, 'rows_at = "data.rows"', "denied"),
        ({"data": page(1, Error="inner")}, 'rows_at = "data.rows"', "`data.Error`: inner"),
        ({"error": {"code": 498, "message": "Invalid token"}}, AT, "498: Invalid token"),
        ({"error": "not a list"}, "", "not a list"),
        ({"error": {"message": "not a row"}}, 'name_as = "id"', "not a row"),
        ({"a": {"n": 1}, "error": "cut off"}, 'name_as = "id"', "cut off"),
        ({"message": "Not found", "code": 7}, 'name_as = "id"', "a message, not rows"),
        ({"status": "ERROR"}, 'name_as = "id"', "failure at `status`"),
        (page(1, status="error", message="timed out"), AT, "`status`: .*timed out"),
        (page(1, meta={"code": 503}), AT, "`meta.code`"),
        (b'<r stat="fail"><i><id>1</id></i></r>', XML, "`r.stat`"),
        (b'<r><error code="5">busy</error></r>', XML, "`r.error`: busy"),
        (b'<r ok="false"><i><id>1</id></i></r>', XML, "`r.ok`"),
        (Reply(page(1), headers={"X-Fault": "busy"}), AT + 'error_at = "header:X-Fault"', "busy"),
        (page(1, meta={"fault": "own name"}), AT + 'error_at = "meta.fault"', "own name"),
        (page(1, meta={"errors": ["one shard"]}), AT, "`meta.errors`: one shard"),
        (page(1, meta={"ok": 0}), AT + 'error_at = "meta.ok"', "`meta.ok`"),
    ],
)
def test_a_failure_inside_a_200_gives_no_row(tmp_path, server, reply, settings, says):
    server.on("/rows", reply)
    source = open_source(http_feed(tmp_path, server, settings))
    with closing(source), pytest.raises(PollFailed, match=says):
        next(source.read(reading()))


@pytest.mark.parametrize(
    ("reply", "settings"),
    [
        (page(1, errors=[], error=None, ok=True, has_more=False, next_cursor="z"), AT),
        (page(1, error={"code": 0, "message": ""}, errors=0, next="2026-05-01"), AT),
        (page(1, errors=["by design"]), AT + "error_at = false"),
        (page(1, next_cursor=-1, isLast=True, last="x", job={"status": "failed"}), AT),
        (page(1, status="failed"), AT + "error_at = false"),
        ([{"rows": [{"id": 1}], "pageInfo": {"hasNextPage": False}}], 'rows_at = "*.rows"'),
        (page(1, labels={"pageInfo": {"hasNextPage": True}}), AT),
        ({"rows": [{"id": 1, "error": "disk full", "ok": False, "has_more": True}]}, AT),
        ({"errors": [{"id": 1}]}, 'rows_at = "errors"'),
        ({"id": 1, "success": False}, "single_row = true"),
        (page(1, meta={"errors": []}, stats={"errors": 4}, offset="UTC+01:00"), AT),
        ([page(1, error="own"), page(error=None)], 'rows_at = "*.rows"'),
        ([{"ok": False, "rows": [{"id": 1}]}], 'rows_at = "*.rows"'),
    ],
)
def test_sound_replies_raise_no_alarm(tmp_path, server, monkeypatch, reply, settings):
    monkeypatch.setattr(disk, "MEMORY_BYTES", 1)
    server.on("/rows", reply)
    poll = read(http_feed(tmp_path, server, settings))
    assert (poll.ids, poll.of(Contradiction)) == ([1], [])


@pytest.mark.parametrize(
    ("envelope", "paging", "says"),
    [
        ({"has_more": True}, "", "`has_more`"),
        ({"properties": {"exceededTransferLimit": True}}, "", "exceededTransferLimit"),
        ({"pageInfo": {"hasNextPage": True}}, "", "pageInfo.hasNextPage"),
        ({"@odata.nextLink": "/more"}, "", "nextLink"),
        ({"links": [{"rel": "next", "href": "/more"}]}, "", "`links`"),
        ({"next": "100", "next_url": "/more", "truncated": False}, "", "next_url"),
        ({"done": False, "nextRecordsUrl": "/more"}, "", "nextRecordsUrl"),
        ({"offset": "itrAbc123/recDef456"}, "", "`offset`"),
        ({"isLast": False}, "", "isLast"),
        ({"_links": {"next": {"href": "/more"}}}, "", "_links.next"),
        ({"paging": {"next": {"after": "1"}}}, "", "paging.next"),
        ({"LastEvaluatedKey": {"id": 1}}, "", "LastEvaluatedKey"),
        ({"status": "Partial"}, 'paging = {type = "link"}', "status"),
        ({"incomplete_results": True}, 'paging = {type = "link"}', "incomplete_results"),
        ({"next_cursor": "b"}, 'paging = {type = "cursor", next_at = "nxt"}', "next_cursor"),
    ],
)
def test_a_reply_that_says_there_is_more_is_doubted(tmp_path, server, envelope, paging, says):
    server.on("/rows", Reply(page(1, **envelope), headers={"ETag": '"1"'}))
    poll = read(http_feed(tmp_path, server, AT + paging))
    assert says in poll.of(Contradiction)[0].reason
    assert (poll.ids, poll.of(CacheValidators)) == ([1], [])


@pytest.mark.parametrize(
    ("reply", "settings", "says"),
    [
        (b"<r><IsTruncated>true</IsTruncated><i><id>1</id></i></r>", XML, "r.IsTruncated"),
        (b"<r><i><id>1</id></i><paging><hasMore>1</hasMore></paging></r>", XML, "hasMore"),
        ([page(1, pageInfo={"hasNextPage": True})], 'rows_at = "*.rows"', "hasNextPage"),
        (Reply(ROWS, headers={"Content-Range": "0-1/3"}), "", "Content-Range"),
        (Reply(ROWS, headers={"X-Next-Page": "2"}), "", "X-Next-Page"),
        ([page(1), page(error="timed out")], 'rows_at = "*.rows"', "'error'"),
        (page(1), AT + 'paging = {type = "cursor", next_at = "rows.-1.ref"}', "`rows.-1.ref`"),
        (page(status="error"), AT + "error_at = false", "`status`"),
    ],
)
def test_other_signs_of_missing_rows(tmp_path, server, reply, settings, says):
    server.on("/rows", reply)
    assert says in read(http_feed(tmp_path, server, settings)).of(Contradiction)[0].reason


def test_sound_xml_raises_no_alarm(tmp_path, server):
    beside = b"<errors/><IsTruncated>false</IsTruncated><ContinuationToken>a</ContinuationToken>"
    server.on("/rows", b"<r>%b<i><id>1</id><error>own</error></i></r>" % beside)
    poll = read(http_feed(tmp_path, server, XML))
    assert (poll.ids, poll.of(Contradiction)) == (["1"], [])


@pytest.mark.parametrize(
    ("envelope", "more", "doubts"),
    [('"has_more": true', "", 1), ('"errors": [1]', "", 1), ('"ok": 0', "error_at = false", 0)],
)
def test_a_reply_that_was_saved_to_a_file(tmp_path, envelope, more, doubts):
    poll = read_file(tmp_path, "a.json", f'{{"rows": [{{"id": 1}}], {envelope}}}', AT + more)
    assert (poll.ids, len(poll.of(Contradiction))) == ([1], doubts)


@pytest.mark.parametrize(
    ("pages", "ids"),
    [([page(1, n=3), page(n=3), page(2, n=3)], [1, 2]), ([page(1, n=0)], [1])],
)
def test_pages_that_do_not_fit_their_count(tmp_path, server, pages, ids):
    for number, reply in enumerate(pages, 1):
        server.on(f"/rows?page={number}", reply)
    poll = read(http_feed(tmp_path, server, AT + 'paging = {type = "page", pages_at = "n"}'))
    assert poll.ids == ids
    assert "count of pages" in poll.of(Contradiction)[0].reason


BY_ID = 'type = "cursor", next_at = "rows.-1.id", param = "after"'


@pytest.mark.parametrize(
    ("paging", "replies"),
    [
        (f'{BY_ID}, more_at = "m"', {"": page(1, 2, m=True), "?after=2": page(3, m=False)}),
        (f'{BY_ID}, more_at = "m"', {"": page(1, 2, m=True), "?after=2": page(3)}),
        (BY_ID, {"": page(1, 2), "?after=2": page(3), "?after=3": page()}),
        ('type = "page", pages_at = "n"', {"?page=1": page(1, 2, n=2), "?page=2": page(3, n=2)}),
        (
            'type = "page", start = 0, pages_at = "header:X-Pages"',
            {f"?page={n}": Reply(page(n + 1), headers={"X-Pages": "3"}) for n in range(3)},
        ),
        ('type = "page"', {"?page=1": page(1, 2, 3), "?page=2": Reply(status=204)}),
        ('type = "offset", more_at = "m"', {"?offset=0": page(1, 2, m=True), "?offset=2": page(3)}),
        ('type = "page", more_at = "m"', {"?page=1": page(1, 2, 3)}),
        ('type = "page", more_at = "typo"', {"?page=1": page(1, 2, m=True), "?page=2": page(3)}),
        (
            'type = "link", next_at = "links"',
            {"": page(1, 2, links=[{"rel": "next", "href": "?b"}]), "?b": page(3, links=[])},
        ),
    ],
)
def test_pages_are_read_to_their_end(tmp_path, server, paging, replies):
    for query, reply in replies.items():
        server.on(f"/rows{query}", reply)
    poll = read(http_feed(tmp_path, server, f"{AT}paging = {{{paging}}}"))
    assert (poll.ids, poll.of(Contradiction)) == ([1, 2, 3], [])


def test_pages_that_end_too_soon(tmp_path, server):
    server.on("/rows?page=1", page(1, n=3, m=True))
    server.on("/rows?page=2", Reply(status=204))
    poll = read(http_feed(tmp_path, server, AT + 'paging = {type = "page", pages_at = "n"}'))
    assert poll.of(Contradiction) == [Contradiction("the source counts 3 pages, but gave 1")]
    with pytest.raises(PollFailed, match="204"):
        read(http_feed(tmp_path, server, AT + 'paging = {type = "page", more_at = "m"}'))


def test_the_last_edges_cursor_and_offsets_that_count_parents(tmp_path, server):
    def edges(*ids):
        return {"edges": [{"node": {"id": n}, "cursor": f"c{n}"} for n in ids]}

    server.on("/rows", edges(1, 2))
    server.on("/rows?cursor=c2", edges())
    settings = 'rows_at = "edges.*.node"\npaging = {type = "cursor", next_at = "edges.-1.cursor"}'
    assert (read(http_feed(tmp_path, server, settings)).ids, len(server.requests)) == ([1, 2], 2)
    for offset, parents in enumerate([[page(1, 2, h=1)], [page(h=2)], [page(3, h=3)], []]):
        server.on(f"/rows?offset={offset}", parents)
    settings = 'rows_at = "*.rows"\ncarry = {h = "*.h"}\npaging = {type = "offset"}'
    assert read(http_feed(tmp_path, server, settings)).ids == [1, 2, 3]


def test_a_text_body_keeps_its_values_as_text(tmp_path, server, monkeypatch):
    monkeypatch.setenv("KEY", "p<w>")
    server.on("/rows", page(1), page())
    settings = (
        f"{AT}method = \"POST\"\nbody = \"<q key='${{KEY}}' page='{{page}}'>{{scope}}</q>\"\n"
        'paging = {type = "page", send_in = "body"}\n[scopes]\nlist = ["a"]'
    )
    assert read(http_feed(tmp_path, server, settings), scope="B&B {page}").ids == [1]
    last = server.requests[1]
    assert last.body == b"<q key='p&lt;w&gt;' page='2'>B&amp;B {page}</q>"
    assert last.headers["Content-Type"] == "text/xml; charset=utf-8"


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"x-ratelimit-remaining": "0", "x-ratelimit-reset": "1767225660"}, 60),
        ({"x-rate-limit-remaining": "0", "x-rate-limit-reset": "1767225660000"}, 60),
        ({"ratelimit-remaining": "0", "ratelimit-reset": "60"}, 60),
        ({"ratelimit": '"default";r=0;t=60'}, 60),
        ({"x-ratelimit-remaining": "0"}, 0),
        ({"x-ratelimit-remaining": "10", "x-ratelimit-reset": "60"}, None),
    ],
)
def test_quota_reset(headers, seconds):
    assert quota_reset(headers | {"date": "Thu, 01 Jan 2026 00:00:00 GMT"}) == seconds


@pytest.mark.parametrize(
    "refusal",
    [
        Reply(status=403, headers={"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "3600"}),
        Reply(status=429, headers={"Retry-After": "3600"}),
    ],
)
def test_a_rate_limit_holds_across_polls(tmp_path, server, refusal):
    server.on("/rows", refusal, ROWS)
    with closing(open_source(http_feed(tmp_path, server))) as source:
        for _ in range(3):
            with pytest.raises(PollFailed, match="rate limit asks for a wait of 3,"):
                drain(source)
        assert len(server.requests) == 1
        stop = Mock(is_set=lambda: False)
        assert drain(source, seconds=7200, stop=stop).ids == [1, 2]
        assert stop.wait.call_args_list[0].args[0] > 3000


def test_validators_go_only_to_the_address_that_gave_them(tmp_path, server):
    def file(request):
        fresh = request.headers["If-None-Match"] == '"1"'
        return Reply(status=304) if fresh else Reply([{"id": request.target}], 200, {"ETag": '"1"'})

    days = ["/monday", "/monday", "/tuesday"]
    server.on("/rows", *(Reply(status=302, headers={"Location": day}) for day in days))
    for day in days:
        server.on(day, file)
    feed = http_feed(tmp_path, server)
    [known] = read(feed).of(CacheValidators)
    assert read(feed, validators=known.values).items == [NotModified()]
    assert read(feed, validators=known.values).ids == ["/tuesday"]


def test_a_cut_gzip_body_fails(tmp_path, server):
    packed = gzip.compress(b"id\n" + b"".join(b"%d\n" % n for n in range(100)))
    server.on("/rows.csv", Reply(packed[:-20], headers={"Content-Encoding": "gzip"}))
    with pytest.raises(PollFailed, match="cut short"):
        read(http_feed(tmp_path, server, "retries = 0", "/rows.csv"))


@pytest.mark.parametrize("start", [b"HTTP/1.1 200 OK\r\nX: ", b"HTTP/1.1 200 OK\r\n\r\n[]"])
def test_a_reply_that_trickles_ends_with_the_poll(tmp_path, start):
    def trickle():
        connection, _ = listener.accept()
        with connection, suppress(OSError):
            connection.sendall(start)
            for _ in range(1200):
                connection.sendall(b" ")
                time.sleep(0.05)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=trickle, daemon=True)
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with closing(
            open_source(make_feed(tmp_path, f'[source]\ntype = "http"\nurl = "{url}"'))
        ) as source:
            with pytest.raises(PollFailed, match="poll_time"):
                drain(source, seconds=1)
            thread.join(30)
    assert not thread.is_alive(), "the connection was left open"


def test_oauth2s_error_code_is_shown(tmp_path, server):
    refusal = {"error": "invalid_scope", "error_description": "no such scope for hunter2-secret"}
    server.on("/token", Reply(refusal, 400))
    settings = (
        f'[source.auth]\ntype = "oauth2"\ntoken_url = "{server.url}/token"\n'
        'client_id = "a"\nclient_secret = "hunter2-secret"'
    )
    with pytest.raises(PollFailed, match=r"no token .*invalid_scope: no such scope for \*\*\*"):
        read(http_feed(tmp_path, server, settings))


def test_an_authority_that_python_3_13_refuses(tmp_path, monkeypatch):
    key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    for command in (
        f"req -x509 {key} -subj /CN=ca -keyout ca.key -out ca.pem",
        f"req -x509 {key} -subj /CN=me -keyout me.key -out me.pem -CA ca.pem -CAkey ca.key "
        "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    ):
        subprocess.run(["openssl", *command.split()], cwd=tmp_path, check=True, capture_output=True)
    lenient = ssl.create_default_context

    def as_in_3_13(**options):
        context = lenient(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", as_in_3_13)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "me.pem", tmp_path / "me.key")
    with closing(Server(context)) as secure, pytest.raises(PollFailed) as failure:
        read(http_feed(tmp_path, secure, 'tls = {ca = "ca.pem"}'))
    assert "keyUsage" in str(failure.value)
    assert "set `ca`" not in str(failure.value)


@pytest.mark.parametrize("status", [200, 400])
def test_a_feed_that_hides_fields_quotes_no_error(tmp_path, server, status):
    server.on("/rows", Reply(page(error="bad ssn 123-45"), status))
    with pytest.raises(PollFailed, match=r"`error`|400") as failure:
        read(http_feed(tmp_path, server, AT + '[transform]\ndrop = ["ssn"]'))
    assert "123-45" not in str(failure.value)
