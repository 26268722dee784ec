"""`paceline export`."""

from paceline.config.export import from_command_line


def run(argv: list[str]) -> int:
    config = from_command_line(argv)
    from paceline.use.export import export

    print(export(config))
    return 0
