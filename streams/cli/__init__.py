"""The command line: parse, call, print.

Commands import what they need when they run, so that `--help` stays quick.
"""

import sys


def main() -> None:
    from streams.cli.app import app
    from streams.cli.exits import complain
    from streams.core.errors import StreamsError

    try:
        app(prog_name="streams")
    except StreamsError as error:
        sys.exit(complain(error))
