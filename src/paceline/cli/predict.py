"""`paceline predict`."""

import gc
import os
import signal
import sys

from paceline.config.predict import from_command_line
from paceline.errors import InputError


def run(argv: list[str]) -> int:
    config = from_command_line(argv)
    # Importing torch makes a million objects that last. Searching them for cycles takes longer than an image does.
    gc.disable()
    from paceline.use.labels import writer
    from paceline.use.predict import Unreadable, predict

    gc.freeze()
    gc.enable()
    write, labelled, skipped = writer(config), 0, 0
    try:
        for result in predict(config):
            if isinstance(result, Unreadable):
                print(f"paceline: {result}", file=sys.stderr)
                skipped += 1
            else:
                write(result)
                labelled += 1
    except BrokenPipeError:
        # As after `| head`. Python would try to flush once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + getattr(signal, "SIGPIPE", 13)
    if skipped:
        raise InputError(
            f"labelled {labelled:,}, and skipped the {skipped:,} named above. Repair or remove them."
        )
    return 0
