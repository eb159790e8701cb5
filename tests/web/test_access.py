"""Who gets in, and what is kept out."""

import socket

import httpx2
import pytest

from streams.core.errors import SettingsError
from streams.store.ledger import life
from streams.web.access import HOSTS, TOKENS, Access, Person

VIEWER, OPERATOR = "v" * 16, "o" * 16
PEOPLE = {VIEWER: Person("wall", False), OPERATOR: Person("on-call", True)}


def pauses(project):
    with project.database() as database:
        return life.Pauses.read(database, project.name).standing


@pytest.mark.parametrize(
    ("address", "settings"),
    [
        ("0.0.0.0", {}),
        ("", {}),
        ("::", {}),
        ("127.0.0.1", {HOSTS: "streams.test"}),
        ("127.0.0.1", {TOKENS: "on-call:operator:short-secret"}),
        ("127.0.0.1", {TOKENS: f"on-call:admin:{OPERATOR}"}),
        ("127.0.0.1", {TOKENS: f"on-call:viewer:{OPERATOR},admin:operator:{OPERATOR}"}),
    ],
)
def test_settings_that_would_let_others_in_are_refused(monkeypatch, address, settings):
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SettingsError, match=TOKENS) as refusal:
        Access.from_environment(address)
    assert OPERATOR not in str(refusal.value)
    assert "short-secret" not in str(refusal.value)


def test_tokens_can_be_in_a_file(monkeypatch, tmp_path):
    (tmp_path / "tokens").write_text(f"wall:viewer:{VIEWER}\non-call:operator:{OPERATOR}\n")
    monkeypatch.setenv(TOKENS, f"${{file:{tmp_path}/tokens}}")
    assert Access.from_environment("0.0.0.0").tokens == PEOPLE


def test_a_session_ends_with_its_time_or_its_token(monkeypatch, tmp_path):
    (file := tmp_path / "tokens").write_text(f"wall:viewer:{VIEWER}\non-call:operator:{OPERATOR}")
    monkeypatch.setenv(TOKENS, f"${{file:{file}}}")
    access = Access.from_environment("127.0.0.1")
    cookies = [access.sign_in(token) for token in (VIEWER, OPERATOR)]

    def people():
        return [access.person(None, cookie) for cookie in cookies]

    assert people() == list(PEOPLE.values())
    file.write_text(f"# wall:viewer:{VIEWER}\nmistyped\non-call:viewer:{OPERATOR}")
    access.reload()
    assert people() == [None, ("on-call", False)]
    file.write_text("")
    access.reload()
    assert people() == [None, None]
    file.write_text(f"wall:viewer:{VIEWER}")
    access.reload()
    assert people() == [None, None]
    monkeypatch.setattr("streams.web.access.SESSION_SECONDS", -1)
    assert access.person(None, access.sign_in(VIEWER)) is None


def test_a_viewer_reads_and_only_an_operator_acts(embedded, console):
    embedded.poll([{"id": 1}])
    client = console(embedded, PEOPLE)

    def statuses(token):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return [
            client.get(client.api + "/changes", headers=headers).status_code,
            client.get(client.pages + "/changes", headers=headers).status_code,
            client.post(client.api + "/actions/pause", json={}, headers=headers).status_code,
            client.post(client.pages + "/actions/pause", headers=headers).status_code,
        ]

    assert statuses(None) == statuses("x" * 16) == [401, 303, 401, 403]
    assert statuses(VIEWER) == [200, 200, 403, 403]
    assert not pauses(embedded)
    assert statuses(OPERATOR) == [200, 200, 200, 303]
    assert [pause.statement.by for pause in pauses(embedded)] == ["on-call"]

    assert client.post("/sign-in", data={"token": "wrong"}).status_code == 403
    signed_in = client.post("/sign-in", data={"token": VIEWER, "back": "//elsewhere.test"})
    assert signed_in.headers["location"] == "./"
    assert "HttpOnly" in signed_in.headers["set-cookie"]
    assert "Resume" not in client.get(client.pages).text
    assert client.get("/static/icon.svg", headers={"Host": "streams.test"}).status_code == 200
    copied = {"Cookie": signed_in.headers["set-cookie"].partition(";")[0]}
    with client.stream("GET", client.api + "/events") as stream:
        client.post("/sign-out")
        assert b"the session has ended" in stream.read()
    assert not client.cookies
    assert client.get(client.api, headers=copied).status_code == 401


def test_without_tokens_only_the_printed_address_lets_anyone_in(embedded, console):
    embedded.poll([{"id": 1}])
    client = console(embedded)
    assert client.get(client.api).status_code == 200
    client.cookies.clear()
    assert client.get(client.api).status_code == 401
    assert client.post(client.pages + "/actions/pause").status_code == 403
    assert client.get("/?token=" + "x" * 48).status_code == 403
    assert client.get(client.printed).headers["location"] == "./"
    assert client.post(client.api + "/actions/pause").json()["changed"]


def test_a_download_breaks_off_when_its_reader_signs_out(embedded, console, monkeypatch):
    embedded.poll([{"id": 1}])
    client = console(embedded)

    def lines(*_, **__):
        yield b"first"
        client.access.sign_out(*client.cookies.values())
        yield b"second"

    monkeypatch.setattr("streams.web.answers.as_csv", lines)
    with pytest.raises(httpx2.RemoteProtocolError):
        client.get(client.api + "/changes.csv")


def test_other_hosts_other_sites_and_large_requests_are_refused(embedded, console):
    embedded.poll([{"id": 1}])
    client = console(embedded)
    for host, status in [("localhost:1", 200), ("[::1]", 200), ("127.0.0.1.other.test", 421)]:
        assert client.get("/sign-in", headers={"Host": host}).status_code == status
    pause = client.pages + "/actions/pause"
    for headers in (
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
    ):
        assert client.post(pause, headers=headers).status_code == 403
    assert client.get(pause).status_code == 405
    assert client.post(pause, data={"reason": "x" * 20_000}).status_code == 413
    assert client.post(pause, content=iter([b"reason=x"])).status_code == 411
    assert client.get("/?cursor=" + "x" * 17_000).status_code == 414
    assert not pauses(embedded)
    assert client.post(pause, headers={"Origin": client.address}).status_code == 303
    for path in ("/", "/nowhere", "/static/console.js", client.api):
        assert "default-src 'none'" in client.get(path).headers["content-security-policy"]


def test_a_body_that_never_comes_is_given_up(embedded, console, monkeypatch):
    monkeypatch.setattr("streams.web.gate.STALL_SECONDS", 0.1)
    client = console(embedded)
    with socket.create_connection(("127.0.0.1", client.base_url.port), timeout=60) as line:
        line.sendall(b"POST /sign-in HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n")
        assert line.recv(12) == b"HTTP/1.1 408"


def test_nothing_of_a_feed_file_is_served(embedded, console, server, monkeypatch):
    monkeypatch.setenv("KEY", "hunter2-from-env")
    url = server.url + "/rows?key=${KEY}&other=hunter2-in-file"
    embedded.configure(source=f'[source]\ntype = "http"\nurl = "{url}"\nretries = 0')
    assert embedded.poll()["outcome"] == "failed"
    broken = embedded.folder / "broken.toml"
    broken.write_text('name = "broken"\nkey = ["id"]\n[source]\ntype = "hunter2"\n')
    client = console(embedded, files=[broken])
    paths = ["/", "/api/v1/feeds", "/feeds/broken", client.pages, client.api + "/polls"]
    texts = [client.get(path).text for path in paths]
    assert "feed file cannot be used" in texts[0]
    assert "last poll failed" in texts[0]
    assert "hunter2" not in "".join(texts)
