import re
import subprocess
import sys
from pathlib import Path

import pytest

from ops.simulation.faults import FAULTS
from ops.simulation.run import run_seeds
from ops.simulation.safeguards import SAFEGUARDS

ROOT = Path(__file__).parents[2]
# Where the search begins, for safeguards that few seeds need. From 0 it only takes longer.
FIRST_SEEDS = {
    "blank-rows-from-topic": 25,
    "block-checksum": 130,
    "contradiction": 18,
    "cursor-before-now": 30,
    "cursor-keys-once": 86,
    "end-marker-again": 13,
    "erasure-on-topic": 470,
    "forecast": 184,
    "inherited-in-fence": 98,
    "kept-out": 427,
    "lookback": 76,
    "outdated-memory": 91,
    "overlapping-deltas": 212,
    "quarantine-before-deltas": 10,
    "reader-waits-at-gap": 11,
    "shifted-pages": 68,
    "source-identity": 79,
    "unsorted-pages": 207,
    "watch": 29,
    "writer-backlog": 255,
}


def simulate(*arguments):
    command = [sys.executable, "-m", "ops.simulation", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_the_promises_hold_under_faults():
    result = run_seeds(range(100))
    assert result.failures == {}
    assert result.totals["deltas"] > 400


@pytest.mark.long
def test_the_promises_hold_under_every_kind_of_fault():
    result = run_seeds(range(300))
    assert result.failures == {}
    assert result.faults.keys() > FAULTS.keys()
    assert result.totals["deltas"] > 1500


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(4613, id="a rebuild without snapshots meets deltas ahead of their turn"),
        pytest.param(425, id="a moved feed's state is rebuilt amid an erasure"),
        pytest.param(12450, id="a restored ledger hears of an erasure from another partition"),
        pytest.param(15838, id="a row is quarantined again after its begin marker was lost"),
        pytest.param(18223, id="one erasure brings to light another that a restore cut off"),
    ],
)
def test_rare_orders_of_events(seed):
    assert run_seeds(range(seed, seed + 1)).failures == {}


@pytest.mark.parametrize("safeguard", SAFEGUARDS)
def test_the_way_to_take_a_safeguard_out_fits_the_code(safeguard):
    assert "Traceback" not in run_seeds(range(1), safeguard).failures.get(0, "")


@pytest.mark.long
@pytest.mark.parametrize("safeguard", SAFEGUARDS)
def test_taking_out_a_safeguard_is_caught(safeguard):
    seeds = range(FIRST_SEEDS.get(safeguard, 0), 3000)
    ((seed, problem),) = run_seeds(seeds, safeguard, stop_early=True).failures.items()
    assert "Traceback" not in problem, "the way to take it out no longer fits the code"
    assert run_seeds(range(seed, seed + 1)).failures == {}


def test_a_failure_is_replayed_from_its_seed_in_another_process():
    found = simulate("--seeds", "30", "--without", "compare-and-set")
    assert found.returncode == 1
    seed = int(re.search(r"--seed (\d+) --without compare-and-set", found.stdout)[1])
    events = []
    run_seeds(range(seed, seed + 1), "compare-and-set", events.append)
    replay = simulate("--seed", str(seed), "--without", "compare-and-set")
    assert replay.returncode == 1
    assert without_poll_ids("\n".join(events)) in without_poll_ids(replay.stdout)


def without_poll_ids(text):
    return re.sub("[0-9a-f]{32}", "", text)


def test_the_page_lists_every_safeguard():
    page = (ROOT / "docs/contributing.md").read_text()
    assert set(re.findall(r"^\| `([a-z-]+)`", page, re.MULTILINE)) == set(SAFEGUARDS)
