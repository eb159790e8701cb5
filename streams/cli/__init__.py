"""The command line: parse, call, print."""

import gc
import sys


def main() -> None:
    # Our batches are many small objects without cycles, which the default would scan too often.
    gc.set_threshold(100_000)
    from streams.cli.app import app
    from streams.cli.exits import complain
    from streams.core.errors import SettingsError, StreamsError
    from streams.service.log import log

    log.write_to_standard_error()
    try:
        for word in sys.argv[1:]:
            if any("\udc80" <= char <= "\udcff" for char in word):
                raise SettingsError(f"{word!a} is not UTF-8: set the terminal or script to UTF-8")
        app(prog_name="streams")
    except StreamsError as error:
        sys.exit(complain(error))
