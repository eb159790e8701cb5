"""The manual's settings for Amazon MSK, on Amazon's own signer. It signs without any request."""

import base64
import re
import time

from harness import ROOT

from streams.clients.kafka.cluster import Cluster
from streams.feed.connections import Connections


def test_the_settings_in_the_manual_give_a_token(tmp_path, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "made-up")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    blocks = re.findall(r"```properties\n(.*?)```", (ROOT / "docs/security.md").read_text(), re.S)
    [settings] = [block for block in blocks if "aws_msk" in block]
    (tmp_path / "client.properties").write_text(settings)
    cluster = Cluster(Connections(kafka="127.0.0.1:1", kafka_config=tmp_path / "client.properties"))
    token, expiry = cluster.settings({}, {})["oauth_cb"]()
    assert b"kafka.eu-west-1.amazonaws.com" in base64.urlsafe_b64decode(token + "==")
    assert time.time() < expiry < time.time() + 3600
