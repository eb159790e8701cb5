"""One property: once `erase` returns, its marker is in no store, and in nothing that is sent anew.

A dropped field's marker is nowhere at all. `make privacy` runs many more seeds.
"""

import os
import random

import pytest
from faults.markers import Scene

from streams.store.ledger import gates

SEEDS = int(os.environ.get("MARKER_SEEDS", 0))
STEPS = [
    *("poll", "deliver", "erase", "let_in", "back_up", "restore", "replay"),
    *("erase_under_a_slow_webhook", "erase_under_a_slow_subscriber", "erase_under_a_stalled_poll"),
    *("poll_that_knows_of_no_erasure", "kill_a_poll", "kill_an_erasure"),
]
pytestmark = pytest.mark.slow


def play(scene, steps):
    for step in ["poll", *steps, "poll", "deliver"]:
        print(step)
        getattr(scene, step)()
        scene.check()
    scene.check_topics_and_chain()


def shuffled(chance, steps):
    return chance.sample(steps, len(steps))


@pytest.mark.parametrize("seed", range(SEEDS or 2))
def test_embedded(embedded, server, seed):
    chance = random.Random(seed)
    play(Scene(embedded, server, chance, cursor=seed % 2), shuffled(chance, STEPS))


@pytest.mark.parametrize("seed", range(SEEDS or 1))
def test_on_kafka(kafka, own_postgres, server, seed):
    """Every other pair of seeds begins embedded. The short run has the steps that differ here."""
    chance, moves = random.Random(seed), seed % 4 > 1
    scene = Scene(kafka, server, chance, own_postgres, cursor=seed % 2 == 0, starts_embedded=moves)
    first = [*chance.sample(STEPS, 3), "move"] if moves else []
    steps = STEPS if SEEDS else ["restore", "erase_under_a_slow_subscriber", "replay"]
    play(scene, first + shuffled(chance, [*steps, "move", "reprocess"]))


@pytest.mark.parametrize(
    ("gate", "step"),
    [
        ("inward", "poll_that_knows_of_no_erasure"),
        ("inward_records", "poll_that_knows_of_no_erasure"),
        ("outward", "erase_under_a_slow_webhook"),
        ("outward", "erase_under_a_slow_subscriber"),
    ],
)
def test_it_fails_without_a_gate(embedded, server, monkeypatch, gate, step):
    monkeypatch.setattr(gates, gate, lambda _, content: content)
    with pytest.raises(AssertionError, match="leak"):
        play(Scene(embedded, server, random.Random(0), cursor=False), [step] * 8)
