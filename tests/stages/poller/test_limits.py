"""Input past a limit is refused clearly, in a process whose memory and CPU time are capped."""

import gzip
import json
import resource
import subprocess

import pytest
from harness import counts

MEMORY_BYTES = 512 << 20
CPU_SECONDS = 30


def capped_run(project):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))

    command = project.command("run", "--once", "--json")
    done = subprocess.run(
        command, env=project.environment, capture_output=True, text=True, preexec_fn=cap
    )
    assert "Traceback" not in done.stderr
    return done.returncode, json.loads(done.stdout)


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ('{"id": 2, "a": "%s"}' % ("x" * (3 << 20)), "row_bytes"),
        ('{"id": "%s"}' % ("x" * 9000), "key is longer"),
        ('{"id": 2, "a": %s}' % ("[" * 101 + "]" * 101), "nested"),
        ('{"id": 2, "a": %s}' % ("[" * 200_000 + "]" * 200_000), "nested"),
        ('{"id": 2, "a": %s}' % ("9" * 500_000), "digits"),
        ('{"id": 2, "a": 1e9999999999999}', "exponent"),
    ],
    ids=["row", "key", "nesting", "deep nesting", "digits", "exponent"],
)
def test_a_row_past_a_limit_is_quarantined(embedded, row, reason):
    embedded.write([{"id": 1}, row, {"id": 3}])
    status, report = capped_run(embedded)
    assert (status, counts(report)) == (3, {"new": 2, "quarantined": 1})
    assert reason in report["reasons"][0]


def test_a_huge_exponent_is_never_written_out(embedded):
    embedded.write(['{"id": 1, "a": 1e999999999}'])
    status, report = capped_run(embedded)
    assert (status, counts(report)) == (0, {"new": 1})


@pytest.mark.parametrize("name", ["rows.jsonl.gz", "rows.csv.gz", "rows.json.gz"])
@pytest.mark.slow
def test_a_gzip_bomb_fails_the_poll(embedded, name):
    start = {"rows.csv.gz": b"id\n", "rows.json.gz": b'[{"id": "'}.get(name, b"")
    bomb = gzip.compress(start) + gzip.compress(b"x" * (16 << 20)) * 128
    (embedded.folder / name).write_bytes(bomb)
    source = f'[source]\ntype = "file"\npath = "{name}"'
    embedded.configure("[limits]\nsource_bytes = 1_000_000_000", source=source)
    status, report = capped_run(embedded)
    assert (status, report["outcome"]) == (1, "failed")
    assert name in report["reasons"][0]


def test_an_endless_source_runs_out_of_time(embedded):
    (embedded.folder / "endless.py").write_text(
        "import itertools\ndef rows(**_):\n    return ({'id': n} for n in itertools.count())\n"
    )
    source = '[source]\ntype = "python"\nfunction = "endless:rows"'
    embedded.configure('[limits]\npoll_time = "500ms"', source=source)
    status, report = capped_run(embedded)
    assert (status, report["outcome"]) == (1, "failed")
    assert "poll_time" in report["reasons"][0]


def test_the_largest_row_fits_in_a_delta_beside_its_predecessor(project):
    def largest(letter):
        return '{"id":1,"a":"%s"}' % (letter * ((2 << 20) - 15))

    assert counts(project.poll([largest("x")])) == {"new": 1}
    assert counts(project.poll([largest("y")])) == {"changed": 1}
    assert counts(project.poll([largest("zz")])) == {"quarantined": 1}
