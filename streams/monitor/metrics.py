"""Every metric, declared once, and the port that serves them. No label holds a key or a scope."""

import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from typing import Any, NamedTuple, get_args

import msgspec
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    MetricsHandler,
    ProcessCollector,
    disable_created_metrics,
)
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from streams.core.errors import SettingsError
from streams.core.health import Code, ServiceState, Status, poll_seconds
from streams.core.protocol.records import Outcome, Report
from streams.core.protocol.summary import Summary
from streams.service.log import log

_CLIENT_SECONDS = 10


class Metric(NamedTuple):
    name: str
    meaning: str
    labels: tuple[str, ...] = ("feed",)


_GROUP = ("feed", "group", "role")
_PARTITION = (*_GROUP, "topic", "partition")

READY = Metric("streams_stage_ready", "1 while the stage reaches its servers", ("feed", "stage"))
FAILED = Metric("streams_stage_failed", "1 while it has failed and is retried", ("feed", "stage"))
ROWS_READ = Metric("streams_source_rows_total", "Rows that the poller has read")
POLLS = Metric("streams_polls_total", "Polls that were reported", ("feed", "outcome"))
ROWS = Metric("streams_rows_total", "Rows of reported polls, by their fate", ("feed", "result"))
DELTAS = Metric("streams_deltas_total", "Deltas of reported polls", ("feed", "op"))
POLL_TIME = Metric("streams_poll_duration_seconds", "From a poll's begin to its end marker")

HEALTHY = Metric("streams_feed_healthy", "1 if `streams status` would exit 0")
FINDINGS = Metric("streams_findings", "Findings that stand now", ("feed", "code"))
PAUSED = Metric("streams_feed_paused", "1 while all of the feed is paused")
NEXT_POLL = Metric("streams_next_poll_timestamp_seconds", "When the next poll is due")
LOOKED = Metric("streams_monitor_last_look_timestamp_seconds", "When the monitor last looked")
LAST_POLL = Metric("streams_last_poll_timestamp_seconds", "When a poll last finished")
STALEST = Metric("streams_stalest_scope_timestamp_seconds", "The same, for the stalest scope")
WITHHELD = Metric("streams_withheld_deletes", "Known keys that were missing, and were not deleted")
QUARANTINED = Metric("streams_quarantined_rows", "Rows that the last polls set aside")
ENTRIES = Metric("streams_ledger_entries", "Ledger entries in the current epoch")
AUDITED = Metric(
    "streams_audit_timestamp_seconds", "When the auditor last finished a check", ("feed", "check")
)
MEMBERS = Metric("streams_group_members", "Running members of the group", _GROUP)
REPLAYING = Metric("streams_group_replaying", "1 during a deliberate replay", _GROUP)
CATCH_UP = Metric("streams_catch_up_seconds", "Time to catch up; absent if it will not", _GROUP)
LAG = Metric("streams_lag_messages", "Unread messages", _PARTITION)
LAG_ROWS = Metric("streams_lag_rows", "Unread rows of snapshots, or deltas", _PARTITION)
LAG_TIME = Metric("streams_lag_seconds", "The age of the oldest unread message", _PARTITION)
RETENTION = Metric(
    "streams_retention_left_seconds", "Until retention may remove that message", _PARTITION
)

OF_STAGES = (READY, FAILED, ROWS_READ, POLLS, ROWS, DELTAS, POLL_TIME)
OF_MONITOR = (
    *(HEALTHY, FINDINGS, LOOKED, LAST_POLL, STALEST, WITHHELD, QUARANTINED, ENTRIES, AUDITED),
    *(PAUSED, NEXT_POLL),
    *(MEMBERS, REPLAYING, CATCH_UP, LAG, LAG_ROWS, LAG_TIME, RETENTION),
)
_OPS = ("new", "changed", "deleted")
_RESULTS = ("new", "changed", "unchanged", "duplicates", "quarantined", "held")
_POLL_BUCKETS = (0.1, 0.5, 1, 5, 15, 60, 300, 900, 3600)


def _registry(collector: Collector) -> CollectorRegistry:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(collector)
    return registry


def _gauge(metric: Metric) -> GaugeMetricFamily:
    return GaugeMetricFamily(metric.name, metric.meaning, labels=metric.labels)


def _label(words: str) -> str:
    return words.replace(" ", "_")


class StageMetrics(Collector):
    """What the stages in this process have done. Each is counted by the batch or by the poll."""

    def __init__(self) -> None:
        self._stages: list[ServiceState] = []
        self.registry = registry = _registry(self)
        self._rows_read, self._polls, self._rows, self._deltas = (
            Counter(*metric, registry=registry) for metric in (ROWS_READ, POLLS, ROWS, DELTAS)
        )
        self._poll_time = Histogram(*POLL_TIME, buckets=_POLL_BUCKETS, registry=registry)

    def add_stage(self, stage: ServiceState) -> None:
        self._stages = [*self._current(), stage]
        if stage.stage in ("poller", "differ"):
            # From zero, or Prometheus would miss each series' first increase.
            for counter, values in (
                (self._polls, get_args(Outcome)),
                (self._rows, _RESULTS),
                (self._deltas, _OPS),
            ):
                for value in values:
                    counter.labels(stage.feed, value)

    def _current(self) -> list[ServiceState]:
        return [stage for stage in self._stages if not stage.ended]

    def count_rows(self, feed: str, rows: int) -> None:
        self._rows_read.labels(feed).inc(rows)

    def count_poll(self, reports: Sequence[Report]) -> None:
        feed = reports[0].feed
        summary = Summary.of(feed, reports)
        counts = msgspec.structs.asdict(summary.counts)
        self._polls.labels(feed, summary.outcome).inc()
        for counter, names in ((self._rows, _RESULTS), (self._deltas, _OPS)):
            for name in names:
                counter.labels(feed, name).inc(max(counts[name], 0))
        if summary.complete:
            self._poll_time.labels(feed).observe(max(map(poll_seconds, reports)))

    def obstacles(self) -> list[str]:
        """Why this process is not ready. The causes are in the log, not on an open port.

        A stage that has failed is none: one broken feed must not take the others out of service.
        """
        waiting = [stage for stage in self._current() if not (stage.ready or stage.failed)]
        return [
            f"{s.feed} {s.stage}: {'waiting for a server' if s.cause else 'not running yet'}"
            for s in waiting
        ] or ([] if self._stages else ["starting"])

    def collect(self) -> Iterator[GaugeMetricFamily]:
        ready, failed = _gauge(READY), _gauge(FAILED)
        for stage in self._current():
            failed.add_metric([stage.feed, _label(stage.stage)], stage.failed)
            ready.add_metric([stage.feed, _label(stage.stage)], stage.ready)
        yield from (ready, failed)


class MonitorMetrics(Collector):
    """The last round of looks. A scrape never waits for a server."""

    def __init__(self, stale_seconds: float) -> None:
        self.statuses: list[Status] = []
        self._stale_seconds = stale_seconds
        self.registry = _registry(self)

    def obstacles(self) -> list[str]:
        fresh = any(time.time() - status.at < self._stale_seconds for status in self.statuses)
        return [] if fresh else ["no recent look at the feeds"]

    def collect(self) -> Iterator[GaugeMetricFamily]:
        families = {metric: _gauge(metric) for metric in OF_MONITOR}
        for status in self.statuses:
            for metric, labels, value in _samples(status):
                if value is not None:
                    families[metric].add_metric([status.feed, *labels], value)
        yield from families.values()


def _samples(status: Status) -> Iterator[tuple[Metric, list[str], float | None]]:
    yield HEALTHY, [], status.healthy
    yield LOOKED, [], status.at
    yield PAUSED, [], status.paused
    yield NEXT_POLL, [], status.next_poll_at
    for code in get_args(Code):
        yield FINDINGS, [code], sum(finding.code == code for finding in status.findings)
    for check, at in status.audited_at.items():
        yield AUDITED, [check], at
    if polls := status.polls:
        yield LAST_POLL, [], polls.finished_at
        yield STALEST, [], min((s.finished_at for s in polls.scopes if s.finished_at), default=None)
        yield ENTRIES, [], polls.entries
        if polls.last:
            yield WITHHELD, [], polls.last.counts.missing
            yield QUARANTINED, [], polls.last.counts.quarantined + polls.last.counts.conflicts
    for group in status.groups:
        names = [group.name, _label(group.role)]
        yield MEMBERS, names, group.members
        yield REPLAYING, names, group.replaying
        yield CATCH_UP, names, group.catch_up_seconds
        for lag in group.partitions:
            labels = [*names, lag.topic, str(lag.partition)]
            yield LAG, labels, lag.messages
            yield LAG_ROWS, labels, lag.rows
            yield LAG_TIME, labels, lag.seconds
            yield RETENTION, labels, lag.retention_left if lag.messages else lag.retention


@contextmanager
def serving(
    host: str, port: int, registry: CollectorRegistry, obstacles: Callable[[], list[str]]
) -> Iterator[None]:
    """`obstacles` says why the process is not ready. Port 0 is any free one; the log names it."""
    disable_created_metrics()  # type: ignore[no-untyped-call]

    class Handler(MetricsHandler):
        timeout = _CLIENT_SECONDS

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path == "/metrics":
                return super().do_GET()
            if path not in ("/live", "/ready"):
                return self._answer(404, "try /metrics, /live or /ready")
            problems = obstacles() if path == "/ready" else []
            self._answer(503 if problems else 200, "\n".join(problems) or "ok")

        def _answer(self, status: int, text: str) -> None:
            self.send_response(status)
            self.send_header("Content-Type", "text/plain; charset=utf-8")
            self.end_headers()
            self.wfile.write(f"{text}\n".encode())

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

        def handle_error(self, *_: Any) -> None:
            """A scraper that hangs up is no news, and a traceback would break the JSON log."""

    Handler.registry = registry
    try:
        server = Server((host, port), Handler)
    except (OSError, TypeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise SettingsError(
            f"cannot listen on {host}:{port}: {cause}; choose another --metrics-port or "
            "--metrics-host"
        ) from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        log.info("metrics.listening", host=host, port=server.server_address[1])
        try:
            yield
        finally:
            server.shutdown()
