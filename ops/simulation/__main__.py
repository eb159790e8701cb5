"""Run the simulation's seeds on every core.

Example: python -m ops.simulation --seeds 1000 --without fenced-reads
"""

import argparse
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from ops.simulation.run import Result, run_seeds
from ops.simulation.safeguards import SAFEGUARDS

_SEEDS_PER_TASK = 100
_FAILURES_SHOWN = 3


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m ops.simulation", description=__doc__)
    parser.add_argument("--seeds", type=int, metavar="N", help="how many seeds to run")
    parser.add_argument(
        "--seed", type=int, metavar="S", help="the first seed; alone, replay it and show each event"
    )
    parser.add_argument(
        "--without",
        choices=SAFEGUARDS,
        metavar="SAFEGUARD",
        help=f"take one out, so that seeds should fail: {', '.join(SAFEGUARDS)}",
    )
    options = parser.parse_args()
    if options.seed is None if options.seeds is None else options.seeds < 1:
        parser.error("give --seeds N, with N at least 1, or --seed S")
    first, began = options.seed or 0, time.monotonic()
    if options.seeds is None:
        result = run_seeds(range(first, first + 1), options.without, print)
    else:
        result = _run_on_every_core(range(first, first + options.seeds), options.without)
    _show(result, time.monotonic() - began, options.without)
    return 1 if result.failures else 0


def _run_on_every_core(seeds: range, without: str | None) -> Result:
    result = Result()
    tasks = [seeds[at : at + _SEEDS_PER_TASK] for at in range(0, len(seeds), _SEEDS_PER_TASK)]
    with ProcessPoolExecutor() as pool:
        for number, part in enumerate(pool.map(partial(run_seeds, without=without), tasks), 1):
            result.add(part)
            for seed, problem in part.failures.items():
                print(f"seed {seed} failed: {problem.splitlines()[0]}", file=sys.stderr)
            if number % 50 == 0:
                done = f"{result.totals['seeds']:,} of {len(seeds):,} seeds"
                print(f"{done}, {len(result.failures):,} failed", file=sys.stderr)
    return result


def _show(result: Result, seconds: float, without: str | None) -> None:
    totals = result.totals
    for name, count in result.faults.most_common():
        print(f"{count:12,}  {name}")
    for seed, problem in list(result.failures.items())[:_FAILURES_SHOWN]:
        option = f" --without {without}" if without else ""
        print(f"\nseed {seed}: {problem}\nReplay: python -m ops.simulation --seed {seed}{option}")
    seeds = totals["seeds"]
    print(
        f"\n{seeds:,} seeds in {seconds:.0f} s ({seeds / seconds:.0f} a second): "
        f"{totals['polls']:,} polls, {totals['deltas']:,} deltas, "
        f"{result.faults.total():,} faults, {totals['refusals']:,} refused a hole, "
        f"{len(result.failures):,} failed"
    )


if __name__ == "__main__":
    sys.exit(main())
