"""The demo, and the package as it is installed elsewhere."""

import os
import shutil
import site
import subprocess
import sys
import venv

import pytest
from harness import ROOT


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_demo():
    shown = output(sys.executable, ROOT / "examples/quickstart/demo.py")
    assert "4 rows: 0 new, 0 changed, 4 unchanged, 0 deleted" in shown
    assert 'status: "free" → "taken"' in shown
    assert "intact: 6 entries" in shown


def test_a_wheel_built_from_the_git_url_runs_outside_the_checkout(kafka, tmp_path):
    pip = (sys.executable, "-m", "pip")
    output(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, f"git+{ROOT.as_uri()}")
    home = tmp_path / "elsewhere"
    venv.create(home)
    python = home / "bin/python"
    output(*pip, "--python", python, "install", "--no-deps", *tmp_path.glob("*.whl"))
    # Our libraries, without the hook that makes the checkout importable.
    libraries = {"PYTHONPATH": os.pathsep.join(site.getsitepackages())}
    where = output(python, "-c", "import streams; print(streams.__file__)", cwd=home, env=libraries)
    assert where.startswith(str(home))
    kafka.write([{"id": 1}])
    command = (shutil.which("streams", path=home / "bin"), "run", kafka.file, "--once")
    for settings in ({}, kafka.settings):
        assert "1 new" in output(*command, cwd=home, env=libraries | settings)
