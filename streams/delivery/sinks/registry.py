"""The types of sink. Each is imported only when a feed has one."""

from importlib import import_module

from streams.delivery.sinks.sink import Sink, SinkContext
from streams.feed.sink_settings import (
    FilesSettings,
    KafkaSettings,
    SinkSettings,
    SqlSettings,
    WebhookSettings,
)

_SINKS: dict[type, tuple[str, str]] = {
    SqlSettings: ("sql.sink", "SqlSink"),
    WebhookSettings: ("webhook", "WebhookSink"),
    FilesSettings: ("files", "FilesSink"),
    KafkaSettings: ("kafka", "KafkaSink"),
}


def make_sink(settings: SinkSettings, context: SinkContext) -> Sink:
    settings.filter()
    module, name = _SINKS[type(settings)]
    sink: Sink = getattr(import_module(f"streams.delivery.sinks.{module}"), name)(settings, context)
    return sink
