"""The options of `paceline report`."""

from collections.abc import Sequence
from dataclasses import dataclass

from paceline.config.options import FLAG, PATH, option, parse_flags


@dataclass(frozen=True)
class ReportOptions:
    """Write one self-contained HTML page on a run, or one that compares several."""

    runs: tuple[str, ...] = option(
        (), PATH, "Run folders, or the logs of MXNet scripts.", positional=True, words=True
    )
    out: str = option("report.html", PATH, "The page to write.", aliases=("-o",))
    images: bool = option(False, FLAG, "Show the worst mistakes as pictures, from the validation data.")


def from_command_line(argv: Sequence[str]) -> ReportOptions:
    return ReportOptions(**parse_flags(ReportOptions, argv, "report"))
