"""`python -m ops.bench [PART...]` measures, and writes the figures into the docs.

A part is a module here with `race(settings, count, repeats)`, which returns a `Result` or a table.
It is given new servers, unless it sets `NO_SERVERS`.
Those with the main targets run by default, and the others with `--features`.
At any size but the full one, the pages are written to .bench/ instead.
"""

import argparse
import compileall
import pkgutil
import shutil
import sys
import time
import traceback
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from types import ModuleType

import streams
from ops.bench import environment, write_docs
from ops.bench.results import FIRST_PARTS, FULL_ROWS, Results, targets_table


def find_parts() -> dict[str, ModuleType]:
    found = {item.name for item in pkgutil.iter_modules([str(Path(__file__).parent)])}
    names = [*FIRST_PARTS, *sorted(found - {*FIRST_PARTS, "__main__"})]
    modules = {name: import_module(f"ops.bench.{name}") for name in names}
    return {name: module for name, module in modules.items() if hasattr(module, "race")}


def main() -> None:
    parts = find_parts()
    parser = argparse.ArgumentParser(prog="python -m ops.bench", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}")
    parser.add_argument("--features", action="store_true", help="the parts left out by default")
    parser.add_argument("--rows", type=int, default=FULL_ROWS, help="a multiple of 1,000")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - parts.keys():
        parser.error(f"no such part: {', '.join(unknown)}")
    if arguments.rows < 1000 or arguments.rows % 1000 or arguments.repeats < 1:
        parser.error("--rows is a multiple of 1,000, and --repeats at least 1")
    compileall.compile_dir(Path(streams.__file__).parent, quiet=1)  # as an install does
    results, failed = Results(arguments.rows), []
    usual = [name for name in parts if (name in FIRST_PARTS) != arguments.features]
    for name in arguments.parts or usual:
        began = time.monotonic()
        try:
            is_embedded = getattr(parts[name], "NO_SERVERS", False)
            with nullcontext({}) if is_embedded else environment.servers() as settings:
                found = parts[name].race(settings, arguments.rows, arguments.repeats)
        except (Exception, SystemExit):
            traceback.print_exc()
            failed.append(name)
            continue
        finally:
            shutil.rmtree(environment.SCRATCH, ignore_errors=True)
        title = (parts[name].__doc__ or name).splitlines()[0].rstrip(".")
        result = results.keep(name, title, found, time.monotonic() - began, arguments.repeats)
        print(f"\n## {name}, in {result.seconds:.0f} s\n\n{result.table}", flush=True)
        write_docs.write(results)
    print(f"\n## Targets\n\n{targets_table(results.targets)}")
    missed = sum(not target.is_met for target in results.targets)
    print(f"\n{len(results.targets) - missed} targets are met, and {missed} missed")
    if failed:
        sys.exit(f"failed: {' '.join(failed)}. Their figures in the docs are as they were")


main()
