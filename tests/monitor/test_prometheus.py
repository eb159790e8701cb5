"""The ports, the alert rules and the dashboard, against the real Prometheus."""

import json
import re
import subprocess
from contextlib import suppress
from typing import get_args

import httpx2
import pytest
import yaml
from harness import ROOT, eventually

from ops.servers import Program, Redis, find_or_install
from ops.servers.ports import remembered_port
from streams.core.health import Code
from streams.monitor.metrics import OF_MONITOR, OF_STAGES

MONITORING = ROOT / "ops/monitoring"
RULES = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((MONITORING / "grafana/dashboards/streams.json").read_text())


def promtool(*arguments, text=None):
    tool = find_or_install(Program("promtool", debian="prometheus"))
    done = subprocess.run(
        [tool, *arguments], cwd=MONITORING, input=text, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stdout + done.stderr


def address(service):
    [event] = eventually(lambda: service.events("metrics.listening"))
    assert event["host"] == "127.0.0.1"
    return f"127.0.0.1:{event['port']}"


def get(place, path, **params):
    return httpx2.get(f"http://{place}{path}", params=params, trust_env=False, timeout=30)


def test_the_rules_pass_their_unit_tests():
    promtool("check", "config", "prometheus.yml")
    promtool("test", "rules", "alerts.test.yml")


def test_each_finding_has_an_alert_and_each_alert_a_unit_test_and_a_runbook_entry():
    expressions = " ".join(rule["expr"] for rule in RULES)
    alerted = "|".join(re.findall(r'code=~?"(.*?)"', expressions)).split("|")
    assert set(alerted) == set(get_args(Code)) - {"scope_unlisted"}
    assert set(re.findall(r"streams_\w+", expressions)) <= {m.name for m in OF_MONITOR + OF_STAGES}
    names = {rule["alert"] for rule in RULES}
    cases = yaml.safe_load((MONITORING / "alerts.test.yml").read_text())["tests"]
    assert names == {t["alertname"] for c in cases for t in c["alert_rule_test"] if t["exp_alerts"]}
    entries = (ROOT / "docs/runbook.md").read_text().partition("\n## Alerts\n")[2]
    assert names == set(re.findall(r"^### (\w+)", entries, re.M))


def test_the_manual_lists_every_metric_and_finding():
    named = set(re.findall(r"`(\w+)`", (ROOT / "docs/operations.md").read_text()))
    assert {metric.name for metric in OF_MONITOR + OF_STAGES} | set(get_args(Code)) <= named


def test_every_query_of_the_dashboard_finds_the_running_pipeline(kafka):
    kafka.configure(top='every = "1s"')
    kafka.write([*({"id": number} for number in range(20)), {"no": "key"}])
    commands = [("poll",), ("diff",), ("ledger write",), ("monitor", "--interval", "0.5")]
    services = [kafka.start(*command, "--metrics-port", 0) for command in commands]
    targets = list(map(address, services))
    settings = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(MONITORING / "alerts.yml")],
        "scrape_configs": [{"job_name": "streams", "static_configs": [{"targets": targets}]}],
    }
    (kafka.folder / "prometheus.yml").write_text(yaml.safe_dump(settings))
    server = f"127.0.0.1:{remembered_port(kafka.folder, 'prometheus')}"
    program = find_or_install(Program("prometheus", debian="prometheus"))
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb"]
    kafka.spawn([program, *flags, f"--web.listen-address={server}"])

    def values(query):
        query = query.replace("$feed", kafka.name).replace("$__rate_interval", "1m")
        with suppress(httpx2.ConnectError):
            reply = get(server, "/api/v1/query", query=query)
            assert reply.status_code in (200, 503), reply.text
            found = reply.json()["data"]["result"] if reply.status_code == 200 else []
            return [float(series["value"][1]) for series in found if series["value"][1] != "NaN"]

    for panel in DASHBOARD["panels"]:
        for target in panel["targets"]:
            eventually(lambda: values(target["expr"]))  # noqa: B023
    eventually(lambda: values('sum(streams_deltas_total{op="new"})') == [20])
    eventually(lambda: values("streams_ledger_entries") == [20])
    eventually(lambda: values('ALERTS{alertname="StreamsRowsQuarantined"}'))
    for place in targets:
        eventually(lambda: get(place, "/ready").status_code == 200)  # noqa: B023
        promtool("check", "metrics", text=get(place, "/metrics").text)
    assert "rows_quarantined" in [event["code"] for event in services[-1].events("finding.raised")]
    assert [service.stop() for service in services] == [0, 0, 0, 0]


@pytest.fixture
def own_redis(kafka, tmp_path_factory):
    redis = Redis(tmp_path_factory.mktemp("redis"))
    kafka.settings["STREAMS_REDIS_URL"] = redis.url
    yield redis
    redis.kill()


def test_a_stage_is_alive_but_not_ready_while_a_server_is_away(kafka, own_redis):
    differ = kafka.start("diff", "--metrics-port", 0)
    place = address(differ)
    eventually(lambda: differ.events("stage.waiting"))
    assert [get(place, path).status_code for path in ("/live", "/ready", "/")] == [200, 503, 404]
    own_redis.start()
    eventually(lambda: get(place, "/ready").status_code == 200)
    taken = kafka.call("diff", "--metrics-port", place.partition(":")[2], status=2)
    assert "choose another --metrics-port" in taken.stderr
