"""`paceline pack`."""

import signal

from paceline.config.pack import from_command_line


def run(argv: list[str]) -> int:
    config = from_command_line(argv)
    from paceline.data.pack import pack

    # A batch system's signal should remove the partial files, as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    pack(config, lambda line: print(line.encode(errors="replace").decode(), flush=True))
    return 0
