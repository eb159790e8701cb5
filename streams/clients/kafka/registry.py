"""Deltas in the Schema Registry's wire format, under schemas/delta.avsc."""

import os
import re
from urllib.parse import urlsplit

import httpx2
from confluent_kafka.serialization import MessageField, SerializationContext

from streams.clients.kafka.wire import DELTA, delta_fields
from streams.core.errors import SettingsError, Unavailable, needing_extra
from streams.core.protocol.records import DeltaRecord
from streams.feed.connections import checked_url

SETTING = "STREAMS_REGISTRY_URL"
_TIMEOUT_SECONDS = 10


class ConfluentAvro:
    """The schema is registered under the subject `TOPIC-value`, with the first delta."""

    def __init__(self, topic: str) -> None:
        with needing_extra("registry", "confluent-avro"):
            from confluent_kafka.schema_registry import (
                SchemaRegistryClient,
                topic_subject_name_strategy,
            )
            from confluent_kafka.schema_registry.avro import AvroSerializer
        client = SchemaRegistryClient({"url": _address(), "timeout": _TIMEOUT_SECONDS})
        settings = {"subject.name.strategy": topic_subject_name_strategy}
        self._serialize = AvroSerializer(client, DELTA.text, conf=settings)
        self._context = SerializationContext(topic, MessageField.VALUE)

    def __call__(self, delta: DeltaRecord) -> list[tuple[bytes, bytes | None]]:
        from confluent_kafka.schema_registry.error import SchemaRegistryError

        try:
            return [(delta.key_bytes, self._serialize(delta_fields(delta), self._context))]
        except SchemaRegistryError as error:
            status = error.http_status_code
            kind = Unavailable if status >= 500 or status in (408, 429) else SettingsError
            message = str(error.error_message)[:300]
            raise kind(f"the registry ({SETTING}) answered {status}: {message}") from None
        except httpx2.HTTPError as error:  # its text may hold the address, and so the password
            raise Unavailable(f"the registry ({SETTING}): {type(error).__name__}") from None
        except (ValueError, KeyError):
            raise SettingsError(f"{SETTING} does not answer like a schema registry") from None


def _address() -> str:
    url = checked_url(os.environ.get(SETTING, "").strip() or "unset", SETTING)
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            # The client takes a comma for the start of another address.
            return re.sub(r"(?<=://)[^/]*@", lambda login: login[0].replace(",", "%2C"), url)
    except ValueError:
        pass
    raise SettingsError(f"set {SETTING}, as in https://user:password@host:8081")
