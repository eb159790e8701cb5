"""Break a running pipeline again and again, then judge what came out of it."""

import argparse
import math
import random
import shutil
import signal
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from ops.chaos.campaign import conduct
from ops.chaos.embedded_run import EmbeddedRun
from ops.chaos.kafka_run import KafkaRun
from ops.chaos.record import record
from ops.chaos.stages import Stuck

_MODES = ("at-least-once", "exactly-once", "embedded")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m ops.chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=200, help="in each mode (default: 200)")
    parser.add_argument(
        "--minutes", type=float, default=math.inf, help="strike no more in a mode after this long"
    )
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--delivery", choices=_MODES[:2], help="only Kafka mode, with this delivery")
    only.add_argument("--embedded", action="store_true", help="only embedded mode")
    parser.add_argument(
        "--seed", type=int, default=random.randrange(10**6), help="for the rows and the faults"
    )
    parser.add_argument("--only", default="", help="a regular expression for the faults' names")
    parser.add_argument("--record", action="store_true", help="keep the figures in figures/")
    options = parser.parse_args()
    if options.faults < 1:
        parser.error("--faults must be at least 1")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the servers are ended
    modes = ["embedded"] if options.embedded else [options.delivery] if options.delivery else _MODES
    passed = [_passes(mode, options) for mode in modes]
    return 0 if all(passed) else 1


def _passes(mode: str, options: argparse.Namespace) -> bool:
    seed = options.seed
    folder = Path(tempfile.mkdtemp(prefix="streams-chaos-"))
    print(f"\n{mode}, seed {seed}", flush=True)
    run = EmbeddedRun(folder, seed) if mode == "embedded" else KafkaRun(folder, seed, mode)
    try:
        with closing(run):
            outcome = conduct(run, options.faults, seed, options.only, options.minutes * 60)
        print(*outcome.lines(), sep="\n", flush=True)
    except Stuck as error:
        print(error)
    else:
        if options.record:
            record(mode, seed, outcome)
        if outcome.ok:
            shutil.rmtree(folder)
            return True
    print(f"FAILED; the logs are in {folder}", flush=True)
    return False


if __name__ == "__main__":
    sys.exit(main())
