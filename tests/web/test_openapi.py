"""Schemathesis, against the API's own description."""

import subprocess
import sys

import pytest

from streams.store.tables import dead_letters

SETTINGS = """
seed = 1
[generation]
max-examples = 10
database = "none"
[parameters]
"path.feed" = "{feed}"
"query.follow" = false
"query.since" = "1d"
[checks]
# Times, cursors and keys are strings whose rules no schema can state.
positive_data_acceptance.enabled = false
"""


@pytest.mark.slow
def test_every_answer_is_as_described(embedded, console):
    embedded.poll([{"id": n, "rate": 1} for n in range(40)])
    embedded.poll([{"rate": 1}, *({"id": n, "rate": 2} for n in range(20))])
    with embedded.database() as database:
        dead_letters.add(database, "hook", embedded.epoch().partition_id(0), 1, "it answered 410")
    client = console(embedded)
    whole_key = '[[operations]]\ninclude-path-regex = "/row"\nparameters = { "query.key" = "1" }\n'
    settings = SETTINGS.format(feed=embedded.name) + whole_key
    (embedded.folder / "schemathesis.toml").write_text(settings)
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{client.address}/openapi.json"]
    done = subprocess.run(
        [*command, "--phases", "fuzzing", "-H", f"Authorization: Bearer {client.access.own_token}"],
        cwd=embedded.folder,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"Tested: {len(client.get('/openapi.json').json()['paths'])}\n" in done.stdout
