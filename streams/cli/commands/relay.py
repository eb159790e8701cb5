"""Republish the deltas in another tool's format, each once, in Kafka transactions.

confluent-avro needs STREAMS_REGISTRY_URL.

Example: streams relay feed.toml --format debezium --topic inventory-changes
"""

from enum import StrEnum
from typing import Annotated

import typer

from streams.cli.exits import stop_on_signal
from streams.cli.options import FeedFile, NoFollow
from streams.core.errors import SettingsError
from streams.delivery.sinks.relay import Relay
from streams.delivery.sinks.topic_formats import encoder
from streams.feed.file import load_feed
from streams.feed.sink_settings import TopicFormat
from streams.modes import choose_mode
from streams.modes.reader import Request
from streams.service.log import log


class RelayFormat(StrEnum):
    debezium = "debezium"
    confluent_avro = "confluent-avro"


def command(
    feed: FeedFile,
    format: Annotated[RelayFormat, typer.Option("--format", help="Of the messages.")],
    topic: Annotated[str, typer.Option("--topic", help="Where to; it is created if missing.")],
    with_schema: Annotated[
        bool,
        typer.Option("--with-schema", help="Add Connect's schema, from the feed's JSON Schema."),
    ] = False,
    group: Annotated[
        str | None, typer.Option("--group", help="Its group; by default, TOPIC.relay.")
    ] = None,
    epoch: Annotated[
        int | None, typer.Option("--epoch", min=1, help="Go on into this new epoch.")
    ] = None,
    no_follow: NoFollow = False,
) -> None:
    loaded = load_feed(feed)
    if with_schema and format is not RelayFormat.debezium:
        raise SettingsError("--with-schema is for --format debezium")
    form: TopicFormat = "debezium" if format is RelayFormat.debezium else "confluent-avro"
    encode = encoder(loaded, topic, form, with_schema=with_schema)
    request = Request(
        feed=loaded.name,
        group=f"{topic}.relay" if group is None else group,
        epoch=epoch,
        follow=not no_follow,
        stop=stop_on_signal(),
    )
    running = Relay(loaded, choose_mode(), request, topic, encode)
    running.run()
    log.info("relay.stopped", feed=loaded.name, topic=topic, deltas=running.count)
