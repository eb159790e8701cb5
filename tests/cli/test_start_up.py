"""What `run --once` imports. Each name below costs every poll of every cron job 20 to 500 ms."""

import subprocess
import sys

HEAVY = {
    *("confluent_kafka", "cryptography", "fastapi", "fastavro", "fsspec", "httpx2"),
    *("jinja2", "jsonschema", "lxml", "multiprocessing", "prometheus_client", "psycopg", "pyarrow"),
    *("python_calamine", "redis", "sqlalchemy", "stamina", "uvicorn"),
}


def test_one_embedded_poll_of_a_file_imports_nothing_heavy(embedded):
    embedded.write([{"id": 1}])
    done = subprocess.run(
        [sys.executable, "-v", *embedded.command("run", "--once", "--json")[1:]],
        env=embedded.environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-2000:]
    lines = done.stderr.splitlines()
    imported = {line.split("'")[1] for line in lines if line.startswith("import '")}
    assert "msgspec" in imported
    assert imported & HEAVY == set(), "import these inside the function that needs them"
