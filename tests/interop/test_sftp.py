"""A file and a document store on a real SFTP server, whose connections drop."""

import socket
import threading

import pytest
from delivery.sinks.driving import serving, sink
from harness import eventually
from paramiko import Transport

from ops.servers import Program, find_or_install
from ops.servers.ports import HOST
from ops.servers.proxy import Proxy
from ops.servers.server import Server
from streams.clients import filesystems
from streams.delivery.sinks import runner
from streams.stages.poller.documents import DocumentStore

LOGIN = (
    '{ username = "feed", password = "secret", look_for_keys = false, allow_agent = false, '
    'host_key_policy = "auto_add" }'
)


class Sftp(Server):
    name = "rclone's SFTP server"
    password = "secret"

    def answers(self):
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self.port)) == 0

    def _spawn(self):
        (self.folder / "files").mkdir()
        command = [
            *(find_or_install(Program("rclone", debian="rclone", conda="rclone")), "serve", "sftp"),
            *("files", "--addr", f"{HOST}:{self.port}", "--user", "feed", "--pass", self.password),
            *("--authorized-keys", "", "--cache-dir", ".", "--config", "", "--dir-cache-time", "0"),
        ]
        self._process.spawn(command, self.log, cwd=self.folder)


@pytest.mark.parametrize("fault", ["cut", "silence"])
def test_a_dropped_connection_costs_no_poll(embedded, tmp_path, monkeypatch, fault):
    monkeypatch.setattr(filesystems, "_SILENCE_SECONDS", 2)
    server = Sftp(tmp_path / "sftp")
    server.start()
    try:
        with Proxy(server.port) as proxy:
            place = f"sftp://{proxy.address}"
            embedded.configure(
                f'[documents]\nfield = "file"\nfolder = "."\nstore = "{place}/store"\n'
                f"options = {LOGIN}",
                source=f'[source]\ntype = "file"\npath = "{place}/rows.jsonl"\noptions = {LOGIN}',
            )
            store = DocumentStore(embedded.feed)
            for number in range(3):
                embedded.write([{"id": 1, "value": number}], "sftp/files/rows.jsonl")
                assert embedded.poll()["outcome"] == "finished"
                assert store.put([b"x" * (number + 1)], None).size == number + 1
                getattr(proxy, fault)(new_ones=False)
            assert len(embedded.ledger()) == 3
    finally:
        server.kill()


def test_a_files_sink_keeps_one_session_and_sends_its_password_as_it_is(
    embedded, tmp_path, monkeypatch
):
    server = Sftp(tmp_path / "sftp")
    server.password = "p%41$$ w+rd"
    monkeypatch.setenv("PASSWORD", server.password)
    monkeypatch.setattr(runner, "_LINGER_SECONDS", 0.001)
    server.start()
    try:
        path = f"sftp://feed:${{PASSWORD}}@{HOST}:{server.port}/out"
        options = {"look_for_keys": False, "allow_agent": False, "host_key_policy": "auto_add"}
        embedded.configure(sink(type="files", path=path, options=options))
        others = set(threading.enumerate())
        with serving(embedded):
            for count in (1, 2, 3):
                embedded.poll([{"id": 1, "value": count}])
                eventually(lambda n=count: len([*server.folder.glob("files/out/*/*.jsonl")]) == n)
            sessions = [t for t in {*threading.enumerate()} - others if isinstance(t, Transport)]
        assert len(sessions) == 1
    finally:
        server.kill()
