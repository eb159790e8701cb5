import gzip
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any
from unittest.mock import Mock

import pytest
import trustme
from sources.rig import Reply, Request, Server, drain, http_feed, read

from streams.clients.http.waits import Pace, retry_after
from streams.core.errors import PollFailed, SettingsError
from streams.service.deadline import Deadline
from streams.sources.registry import open_source

SECRET = "very/secret+1"
ROWS = [{"id": 1}]
CUT = Reply(b'[{"id":1}', headers={"Content-Length": "99"})


@pytest.fixture(autouse=True)
def _secret(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("KEY", SECRET)


def test_passing_faults_are_tried_again(
    tmp_path: Path, server: Server, caplog: pytest.LogCaptureFixture
) -> None:
    server.on(
        "/rows", Reply(status=503), CUT, Reply(status=429, headers={"Retry-After": "7"}), ROWS
    )
    stop = Mock(is_set=lambda: False)
    assert read(http_feed(tmp_path, server), stop=stop).ids == [1]
    assert 1 < max(call.args[0] for call in stop.wait.call_args_list) <= 7
    assert [record.event for record in caplog.records] == ["source.retry"] * 3


@pytest.mark.parametrize(
    ("reply", "says", "requests"),
    [
        (Reply(status=503), r"503 Service Unavailable \(tried 3 times\)", 3),
        (CUT, "cut short", 3),
        (Reply(status=403), "403", 1),
        (Reply(status=401), "401", 2),
        (Reply(status=204), "204", 1),
        (Reply(ROWS, status=206), "206", 1),
        (Reply(status=429, headers={"Retry-After": "9999"}), "rate limit.*9,999 s.*poll_time", 1),
        (Reply(status=302, headers={"Location": "/rows"}), "redirects", 11),
        (Reply(status=302, headers={"Location": "ftp://127.0.0.1/a"}), "no HTTP address", 1),
        (Reply({SECRET: 1}), r"has '\*\*\*'", 1),
        (Reply(gzip.compress(b" " * 9999), headers={"Content-Encoding": "gzip"}), "source_b", 1),
    ],
)
def test_failures(tmp_path: Path, server: Server, reply: Reply, says: str, requests: int) -> None:
    server.on("/rows?k=very%2Fsecret%2B1", reply)
    settings = 'retries = 2\nparams = {k = "${KEY}"}\n[limits]\nsource_bytes = 999'
    with pytest.raises(PollFailed, match=f"^{server.url}/rows: .*{says}") as failure:
        read(http_feed(tmp_path, server, settings))
    assert "secret" not in str(failure.value)
    assert len(server.requests) == requests


def test_a_server_that_does_not_answer(tmp_path: Path, server: Server) -> None:
    done = threading.Event()
    server.on("/rows", lambda _: Reply(done.wait(30)))
    with pytest.raises(PollFailed, match="`timeout`"):
        read(http_feed(tmp_path, server, 'timeout = "50ms"\nretries = 0'))
    done.set()


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("12", 12),
        (" 1.5", 1.5),
        ("3, 3", 3),
        ("Thu, 01 Jan 2026 00:01:00 GMT", 60),
        ("Thursday, 01-Jan-26 00:01:00 GMT", 60),
        ("Thu Jan  1 00:01:00 2026", 60),
        ("2026-01-01T01:01:00+01:00", 60),
        ("1767225660", 60),
        ("Wed, 31 Dec 2025 00:00:00 GMT", 0),
        ("-1", 0),
        ("soon", 0),
    ],
)
def test_retry_after(text: str, seconds: float) -> None:
    assert retry_after({"retry-after": text, "date": "Thu, 01 Jan 2026 00:00:00 GMT"}) == seconds


def test_the_rate_limit_hands_out_turns(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr("streams.clients.http.waits.time", Mock(monotonic=lambda: 1.0))
    pace, stop = Pace(4), Mock(is_set=lambda: False)
    for _ in range(3):
        pace.wait("", Deadline(stop=stop))
    assert [call.args[0] for call in stop.wait.call_args_list] == [0, 0.25, 0.5]


@pytest.mark.parametrize(
    ("auth", "header", "value"),
    [
        ('auth = {type = "bearer", token = "${KEY}"}', "Authorization", f"Bearer {SECRET}"),
        ('auth = {type = "basic", username = "a", password = "b"}', "Authorization", "Basic YTpi"),
        ('auth = {type = "api-key", header = "X-Key", key = "${KEY}"}', "X-Key", SECRET),
        ('headers = {X-Key = "${KEY}"}', "X-Key", SECRET),
    ],
)
@pytest.mark.parametrize("how", ["redirect", "link"])
def test_credentials_stay_with_their_origin(
    tmp_path: Path, server: Server, elsewhere: Server, auth: str, header: str, value: str, how: str
) -> None:
    onward = {"Location": f"{elsewhere.url}/b", "Link": f"<{elsewhere.url}/b>; rel=next"}
    server.on("/rows", Reply(status=307, headers={"Location": "/a", "Set-Cookie": "a=b"}))
    server.on("/a", Reply([], 302 if how == "redirect" else 200, onward))
    elsewhere.on("/b", ROWS)
    assert read(http_feed(tmp_path, server, auth + '\npaging = {type = "link"}')).ids == [1]
    assert [request.headers[header] for request in server.requests] == [value, value]
    assert not {header, "Cookie"} & set(elsewhere.requests[0].headers)


def test_a_key_in_a_link_goes_nowhere_else(
    tmp_path: Path, server: Server, elsewhere: Server
) -> None:
    target = "/rows?k=very%2Fsecret%2B1"
    server.on(target, Reply(status=302, headers={"Location": elsewhere.url + target}))
    with pytest.raises(PollFailed, match="another origin"):
        read(http_feed(tmp_path, server, 'auth = {type = "api-key", param = "k", key = "${KEY}"}'))
    assert elsewhere.requests == []


def test_a_secret_file_is_read_again_on_a_401(tmp_path: Path, server: Server) -> None:
    def rotate(_: Request) -> Reply:
        (tmp_path / "token").write_text("second\n")
        return Reply(status=401)

    (tmp_path / "token").write_text("first\n")
    server.on("/rows", rotate, ROWS)
    feed = http_feed(tmp_path, server, 'auth = {type = "bearer", token = "${file:token}"}')
    assert read(feed).ids == [1]
    assert server.requests[1].headers["Authorization"] == "Bearer second"


def test_oauth2_renews_and_goes_on(tmp_path: Path, server: Server, elsewhere: Server) -> None:
    elsewhere.on("/token", {"access_token": "one", "expires_in": "900"}, {"access_token": "two"})
    server.on("/rows?page=1", ROWS)
    server.on("/rows?page=2", Reply(status=401), [])
    settings = (
        'paging = {type = "page"}\n[source.auth]\ntype = "oauth2"\nscope = "read all"\n'
        f'token_url = "{elsewhere.url}/token"\nclient_id = "a"\nclient_secret = "b"'
    )
    with closing(open_source(http_feed(tmp_path, server, settings))) as source:
        assert drain(source).ids == [1]
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(lambda _: drain(source).ids, range(4))) == [[1]] * 4
    tokens = [request.headers["Authorization"][7:] for request in server.requests]
    assert tokens == ["one", "one", *["two"] * 9]
    first, _ = elsewhere.requests
    assert first.body == b"grant_type=client_credentials&scope=read%20all"
    assert first.headers["Authorization"] == "Basic YTpi"


def test_tls(tmp_path: Path, server: Server) -> None:
    authority: Any = trustme.CA()
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("a.test").private_key_and_cert_chain_pem.write_to_path(tmp_path / "me.pem")
    with closing(Server(context)) as secure:
        secure.on("/rows", ROWS, Reply(status=302, headers={"Location": server.url}))
        with pytest.raises(PollFailed, match="not trusted"):
            read(http_feed(tmp_path, secure))
        with pytest.raises(PollFailed, match="connection failed"):
            read(http_feed(tmp_path, secure, 'retries = 0\ntls = {ca = "ca.pem"}'))
        feed = http_feed(tmp_path, secure, 'tls = {ca = "ca.pem", cert = "me.pem"}')
        assert read(feed).ids == [1]
        with pytest.raises(PollFailed, match="not encrypted"):
            read(feed)


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ('headers = {A = "${NOT_SET}"}', "NOT_SET"),
        ('auth = {type = "bearer", token = "${file:none}"}', "cannot read the secret"),
        ('headers = {A = "a\\r\\nB: c"}', "cannot be sent"),
        ('tls = {ca = "none.pem"}', "cannot load `ca`"),
        ("body = {a = 1}", "POST"),
        ('paging = {type = "cursor"}', "next_at"),
        ('params = {since = "{cursor}"}', "`start`"),
        ('encoding = "klingon"', "unknown `encoding`"),
    ],
)
def test_wrong_settings(tmp_path: Path, server: Server, settings: str, says: str) -> None:
    with pytest.raises(SettingsError, match=says):
        read(http_feed(tmp_path, server, settings))
    assert server.requests == []


def test_a_secret_in_the_address_is_escaped(tmp_path: Path, server: Server) -> None:
    server.on("/rows?k=very%2Fsecret%2B1", ROWS)
    server.url = server.url.replace("//", "//me:${KEY}@")
    assert read(http_feed(tmp_path, server, path="/rows?k=${KEY}")).ids == [1]
    assert server.requests[0].headers["Authorization"] == "Basic bWU6dmVyeS9zZWNyZXQrMQ=="
