"""Who gets in, and what is kept out."""

import socket

import pytest

from streams.core.errors import SettingsError
from streams.store.ledger import life
from streams.web.access import COOKIE, HOSTS, TOKENS, Access, Person

VIEWER, OPERATOR = "v" * 16, "o" * 16
ACCESS = Access(
    {VIEWER: Person("wall", False), OPERATOR: Person("on-call", True)}, frozenset({"streams.test"})
)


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
    assert Access.from_environment("0.0.0.0").tokens == ACCESS.tokens


def test_a_session_ends_with_its_time_or_its_token(monkeypatch):
    session = ACCESS.session_for(VIEWER)
    assert VIEWER not in session
    assert ACCESS.person(None, session) == ("wall", False)
    assert ACCESS.person(None, "9" + session) is None
    assert Access({OPERATOR: Person("on-call", True)}).person(None, session) is None
    monkeypatch.setattr("streams.web.access.SESSION_SECONDS", -1)
    assert ACCESS.person(None, ACCESS.session_for(VIEWER)) is None


def test_a_viewer_reads_and_only_an_operator_acts(embedded, console):
    embedded.poll([{"id": 1}])
    client = console(embedded, ACCESS)

    def statuses(token):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return [
            client.get(client.api + "/changes", headers=headers).status_code,
            client.get(client.pages + "/changes", headers=headers).status_code,
            client.post(client.api + "/actions/pause", json={}, headers=headers).status_code,
            client.post(client.pages + "/actions/pause", headers=headers).status_code,
        ]

    assert statuses(None) == statuses("x" * 16) == [401, 303, 401, 303]
    assert statuses(VIEWER) == [200, 200, 403, 403]
    assert not pauses(embedded)
    assert statuses(OPERATOR) == [200, 200, 200, 303]
    assert [pause.statement.by for pause in pauses(embedded)] == ["on-call"]

    assert client.post("/sign-in", data={"token": "wrong"}).status_code == 403
    signed_in = client.post("/sign-in", data={"token": VIEWER, "back": "//elsewhere.test"})
    assert signed_in.headers["location"] == "/"
    assert "HttpOnly" in signed_in.headers["set-cookie"]
    assert "Resume" not in client.get(client.pages).text
    assert client.get("/static/icon.svg", headers={"Host": "streams.test"}).status_code == 200
    client.post("/sign-out")
    assert COOKIE not in client.cookies


def test_other_hosts_other_sites_and_large_requests_are_refused(embedded, console):
    embedded.poll([{"id": 1}])
    client = console(embedded)
    for host, status in [("localhost:1", 200), ("[::1]", 200), ("127.0.0.1.other.test", 421)]:
        assert client.get("/", headers={"Host": host}).status_code == status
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
