"""No password goes to an SFTP server whose host key is not known."""

import socket
import threading
from contextlib import suppress

import paramiko
import pytest
from sources.rig import make_feed, read

from streams.core.errors import PollFailed

KEY, OTHER = paramiko.ECDSAKey.generate(), paramiko.ECDSAKey.generate()


class Server(paramiko.ServerInterface):
    """Takes one connection, notes its password, and refuses it."""

    def __init__(self):
        self.passwords = []
        self.socket = socket.create_server(("127.0.0.1", 0))
        self.port = self.socket.getsockname()[1]
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self):
        with self.socket, suppress(paramiko.SSHException, EOFError, OSError):
            transport = paramiko.Transport(self.socket.accept()[0])
            transport.add_server_key(KEY)
            transport.start_server(server=self)

    def check_auth_password(self, username, password):
        self.passwords.append(password)
        return paramiko.AUTH_FAILED


def line(key, host="{host}"):
    return f"{host} {key.get_name()} {key.get_base64()}\n"


@pytest.mark.parametrize(
    ("known_hosts", "option", "refusal"),
    [
        (line(OTHER), "", "is not the one in ~/.ssh/known_hosts"),
        (line(KEY, "elsewhere"), "", 'is not in ~/.ssh/known_hosts.*host_key = "SHA256:'),
        (line(KEY) + line(KEY, "@revoked *"), "", "is not in"),
        ("", ', known_hosts = "~no-such-user/hosts"', "is not in .*no-such-user"),
        (line(KEY), f', host_key = "{OTHER.fingerprint}"', "is not the one in `host_key`"),
        ("# a note\n" + line(OTHER, "@cert-authority *") + line(KEY), "", None),
        (line(KEY, "{hashed}"), "", None),
        (line(OTHER), f', host_key = "{KEY.fingerprint}"', None),
        ("", ', known_hosts = "ours"', None),
    ],
    ids=range(9),
)
def test_the_key_is_checked_first(tmp_path, monkeypatch, known_hosts, option, refusal):
    server = Server()
    host = f"[127.0.0.1]:{server.port}"
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".ssh").mkdir()
    names = {"host": host, "hashed": paramiko.HostKeys.hash_host(host)}
    (tmp_path / ".ssh/known_hosts").write_text(known_hosts.format(**names))
    (tmp_path / "ours").write_text(line(KEY, host))
    path = f"sftp://feed:hunter2@127.0.0.1:{server.port}/a.csv"
    options = f"{{ look_for_keys = false, allow_agent = false{option} }}"
    feed = make_feed(tmp_path, f'[source]\ntype = "file"\npath = "{path}"\noptions = {options}')
    with pytest.raises(PollFailed, match=refusal or "Authentication failed"):
        read(feed)
    assert server.passwords == ([] if refusal else ["hunter2"])
