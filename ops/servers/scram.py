"""A Kafka listener that demands SASL/SCRAM over TLS."""

import base64
import hashlib
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ops.servers.commands import run
from ops.servers.files import write_private
from ops.servers.programs import Program, find_or_install

_OPENSSL = Program("openssl", debian="openssl", conda="openssl")
_MECHANISMS = {"SCRAM-SHA-256": "sha256", "SCRAM-SHA-512": "sha512"}
_ITERATIONS = 4096
_LOGIN_MODULE = "org.apache.kafka.common.security.scram.ScramLoginModule required;"


@dataclass(frozen=True)
class ScramOverTls:
    """PEM files for 127.0.0.1, and each user's password. Users are created with the cluster."""

    certificate: Path
    key: Path
    users: Mapping[str, str] = field(repr=False)

    def write_keystore(self, path: Path) -> None:
        key = self.key.read_text()
        if "BEGIN PRIVATE KEY" not in key:  # Kafka reads PKCS #8 only.
            key = run([find_or_install(_OPENSSL), "pkcs8", "-topk8", "-nocrypt"], input=key)
        write_private(path, f"{key}\n{self.certificate.read_text()}")

    def broker_settings(self, listener: str, keystore: str) -> dict[str, str]:
        settings = {
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": keystore,
            "sasl.enabled.mechanisms": ",".join(_MECHANISMS),
            **{f"{name.lower()}.sasl.jaas.config": _LOGIN_MODULE for name in _MECHANISMS},
        }
        return {f"listener.name.{listener.lower()}.{key}": value for key, value in settings.items()}

    def format_arguments(self) -> list[str]:
        """Arguments that create the users. Salted here, so no password is on a command line."""
        arguments = []
        for user, password in self.users.items():
            for mechanism, digest in _MECHANISMS.items():
                salt = secrets.token_bytes(16)
                salted = hashlib.pbkdf2_hmac(digest, password.encode(), salt, _ITERATIONS)
                arguments.append(
                    f"--add-scram={mechanism}=[name={user},iterations={_ITERATIONS},"
                    f'salt="{base64.b64encode(salt).decode()}",'
                    f'saltedpassword="{base64.b64encode(salted).decode()}"]'
                )
        return arguments
