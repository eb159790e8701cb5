"""The command line: parse, call, print."""

import io
import sys


def main() -> None:
    from streams.service.processes import tune

    tune()
    from streams.cli.app import app
    from streams.cli.exits import complain
    from streams.core.errors import SettingsError, StreamsError
    from streams.service.log import log

    log.write_to_standard_error()
    if isinstance(sys.stdout, io.TextIOWrapper):  # its charset may lack an arrow, or a row's letter
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        for word in sys.argv[1:]:
            if any("\udc80" <= char <= "\udcff" for char in word):
                raise SettingsError(f"{word!a} is not UTF-8: set the terminal or script to UTF-8")
        app(prog_name="streams")
    except StreamsError as error:
        sys.exit(complain(error))
