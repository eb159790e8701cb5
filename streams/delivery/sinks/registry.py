"""The types of sink. Each is imported only when a feed has one."""

from pkgutil import resolve_name

from streams.delivery.sinks.sink import Sink, SinkContext
from streams.feed.sink_settings import SinkSettings

# By the `type` under [[sink]]. Each class takes its table in feed/sink_settings.py, and a context.
_SINKS = {
    "sql": "sql.sink:SqlSink",
    "webhook": "webhook:WebhookSink",
    "files": "files:FilesSink",
    "kafka": "kafka:KafkaSink",
}


def make_sink(settings: SinkSettings, context: SinkContext) -> Sink:
    """Make a sink, and check its settings. It connects nowhere yet."""
    settings.filter()
    name = _SINKS[str(settings.__struct_config__.tag)]
    sink: Sink = resolve_name(f"streams.delivery.sinks.{name}")(settings, context)
    return sink
