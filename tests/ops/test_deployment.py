"""The systemd unit, the Kubernetes manifests and the image's extras. No cluster is needed."""

import re
import shlex
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from harness import ROOT, eventually

from ops.servers import Program, find_or_install
from streams.monitor.metrics import LAG_ROWS

UNIT = (ROOT / "ops/systemd/snapshot-streams.service").read_text()
STREAMS = Path(sys.executable).with_name("streams")


def output_of(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_systemd_accepts_the_unit_and_its_command_reloads_and_stops(embedded):
    unit = embedded.folder / "snapshot-streams.service"
    unit.write_text(UNIT.replace("/opt/snapshot-streams/bin/streams", str(STREAMS)))
    analyze = find_or_install(Program("systemd-analyze", debian="systemd"))
    assert unit.name not in output_of(analyze, "verify", unit).stderr  # a typo is only a warning

    embedded.configure(top='every = "1h"')
    embedded.write([{"id": 1}])
    line = re.search(r"^ExecStart=(.*)", unit.read_text(), re.M)[1].replace("9464", "0")
    line = line.replace("/etc/snapshot-streams/feeds", str(embedded.folder))
    service = embedded.spawn(shlex.split(line))
    eventually(lambda: service.events("poll.changed"))
    service.process.send_signal(signal.SIGHUP)
    assert service.stop() == 0


@pytest.fixture(scope="module")
def manifests():
    kubectl = find_or_install(Program("kubectl", conda="kubernetes-client"))
    rendered = output_of(kubectl, "kustomize", ROOT / "ops/kubernetes").stdout
    return {(it["kind"], it["metadata"]["name"]): it for it in yaml.safe_load_all(rendered)}


def test_the_manifests_fit_the_schemas_of_kubernetes(manifests):
    for manifest in manifests.values():
        kubernetes_validate.validate(manifest, "1.30", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(manifest | {"sepc": {}}, "1.30", strict=True)


def test_each_pod_runs_a_real_command_on_the_port_that_is_probed(manifests):
    deployments = [it for (kind, _), it in manifests.items() if kind == "Deployment"]
    assert len(deployments) == 5
    for deployment in deployments:
        [container] = deployment["spec"]["template"]["spec"]["containers"]
        arguments = container["args"]
        output_of(STREAMS, *arguments, "--help")
        port = arguments[arguments.index("--metrics-port") + 1]
        assert container["ports"] == [{"name": "metrics", "containerPort": int(port)}]
        assert container["readinessProbe"]["httpGet"] == {"path": "/ready", "port": "metrics"}


def test_the_differs_are_scaled_on_a_metric_that_the_monitor_exports(manifests):
    scaler = manifests["HorizontalPodAutoscaler", "streams-differ"]["spec"]
    target = manifests[scaler["scaleTargetRef"]["kind"], scaler["scaleTargetRef"]["name"]]["spec"]
    assert target["template"]["spec"]["containers"][0]["args"][0] == "diff"
    assert "replicas" not in target
    metric = scaler["metrics"][0]["external"]["metric"]
    assert metric["name"] == LAG_ROWS.name
    assert metric["selector"]["matchLabels"].keys() <= set(LAG_ROWS.labels)


def test_the_image_has_every_extra():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    named = re.fullmatch(r"snapshot-streams\[(.*)\]", extras["all"][0])[1].split(",")
    assert set(named) == extras.keys() - {"all", "dev", "bench"}
    dockerfile = (ROOT / "ops/Dockerfile").read_text()
    assert "ARG EXTRAS=all\n" in dockerfile
    assert '".[$EXTRAS]"' in dockerfile


@pytest.mark.parametrize(("restore", "calls", "status"), [(0, "aws streams aws", 3), (1, "aws", 1)])
def test_the_ci_recipe_saves_nothing_after_a_failed_restore(tmp_path, restore, calls, status):
    page = (ROOT / "docs/deployment.md").read_text()
    recipe = re.search(r"### CI\n.*?```sh\n(.*?)```", page, re.DOTALL)[1]
    stand_ins = f"aws() {{ echo aws; return {restore}; }}; streams() {{ echo streams; return 3; }}"
    command = ["sh", "-c", f"{stand_ins}\n{recipe}"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout.split(), done.returncode) == (calls.split(), status)
