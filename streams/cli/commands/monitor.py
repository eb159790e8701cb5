"""Export lag and health to Prometheus. It logs each new finding too.

Example: streams monitor feeds/ --metrics-port 9464
"""

from streams.cli.exits import reload_on_signal, stop_on_signal
from streams.cli.options import LOOPBACK, FeedFiles, Interval, MetricsHost, MetricsPort
from streams.core.health import Code
from streams.feed.folder import FeedFolder
from streams.modes import choose_mode
from streams.monitor.metrics import MonitorMetrics, serving
from streams.monitor.watcher import require_a_feed, rounds
from streams.service.log import log

_MONITOR_PORT = 9464
_ROUND_SECONDS_MAX = 120
_NAMES = ("feed", "code", "group", "subject")


def command(
    feeds: FeedFiles,
    metrics_port: MetricsPort = _MONITOR_PORT,
    metrics_host: MetricsHost = LOOPBACK,
    interval: Interval = 10,
) -> None:
    folder, mode = FeedFolder(feeds), choose_mode()
    require_a_feed(folder, mode)
    looks = rounds(folder, mode, interval, stop_on_signal(), reload_on_signal())
    metrics = MonitorMetrics(interval + _ROUND_SECONDS_MAX)
    standing: set[tuple[str, Code, str | None, str]] = set()
    with serving(metrics_host, metrics_port or 0, metrics.registry, metrics.obstacles):
        for statuses in looks:
            metrics.statuses = statuses
            found = {(s.feed, f.code, f.group, f.subject): f for s in statuses for f in s.findings}
            for name in found.keys() - standing:
                new = found[name]
                about = {"reason": new.message, "cause": new.cause, "next": new.next}
                log.warning("finding.raised", **dict(zip(_NAMES, name, strict=True)), **about)
            for name in standing - found.keys():
                log.info("finding.cleared", **dict(zip(_NAMES, name, strict=True)))
            standing = set(found)
