"""Run the poller alone. In embedded mode this is the same as `run`.

Example: streams poll feeds/
"""

from threading import Event

from streams.cli.commands.run import command as run
from streams.cli.exits import DONE, FAILED, LOOK, complain
from streams.cli.options import LOOPBACK, FeedFiles, Json, MetricsHost, MetricsPort, Why
from streams.cli.output import print_json, say
from streams.cli.stages import AllowDeletes, Once, Rewind, each_once, refuse_port, serve_stages
from streams.core.errors import StreamsError
from streams.feed.file import Feed
from streams.modes import choose_mode
from streams.modes.mode import Mode
from streams.runtime.pipeline import open_poller
from streams.service.log import log
from streams.stages.poller.poll import PollOptions
from streams.stages.poller.schedule import poll_once, unpaused


def command(
    feeds: FeedFiles,
    once: Once = False,
    allow_deletes: AllowDeletes = False,
    rewind: Rewind = False,
    json: Json = False,
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = LOOPBACK,
    reason: Why = "",
) -> None:
    if "differ" not in choose_mode().stages:
        return run(
            feeds, once, allow_deletes, rewind, json, metrics_port, metrics_host, reason=reason
        )
    options = PollOptions(allow_deletes=allow_deletes, rewind=rewind, reason=reason)
    if once:
        refuse_port(metrics_port)
        each_once(feeds, options, lambda *given: _publish(*given, json=json))
    serve_stages(feeds, ["poller"], metrics_host, metrics_port, options)


def _publish(feed: Feed, mode: Mode, options: PollOptions, stop: Event, *, json: bool) -> int:
    with open_poller(feed, mode, stop) as poller:
        scopes, pauses = unpaused(poller, poller.scopes.to_poll(poller.epoch, stop))
        polls = poll_once(poller, scopes, options)
    for note in pauses:
        log.info("poll.paused", feed=feed.name, reason=note)
    status = DONE
    for polled in polls:
        name = f"{feed.name} {polled.scope}".strip()
        if json:
            print_json([{"feed": feed.name, **vars(polled)}])
        else:
            doubt = f"; deletes withheld: {polled.reason}" if polled.reason else ""
            doubt = doubt if polled.outcome == "finished" else f"; {polled.outcome}"
            doubt += f": {polled.reason}" if polled.outcome == "held_back" else ""
            say(f"{name}: {polled.rows:,} rows published, {polled.invalid:,} invalid{doubt}")
        if polled.outcome == "failed":
            status = complain(StreamsError(f"{name}: poll failed: {polled.reason}"))
        elif (polled.reason or polled.invalid) and status != FAILED:
            status = LOOK
    return status
