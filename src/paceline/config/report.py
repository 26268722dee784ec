"""The options of `paceline report`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from paceline.config.options import FLAG, Kind, option, parse_flags

# The parser joins a list's words with commas, so a comma within a path travels as the one character no path has.
_COMMA = "\0"


def _path(text: str) -> str:
    return os.path.expanduser(text.replace(_COMMA, ","))


@dataclass(frozen=True)
class ReportOptions:
    """Write one self-contained HTML page on a run, or one that compares several."""

    runs: tuple[str, ...] = option(
        (),
        Kind("", lambda text: tuple(map(_path, text.split(",")))),
        "Run folders, or the logs of MXNet scripts.",
        positional=True,
        words=True,
    )
    out: str = option("report.html", Kind("PATH", _path), "The page to write.", aliases=("-o",))
    images: bool = option(False, FLAG, "Show the worst mistakes as pictures, from the validation data.")


def from_command_line(argv: Sequence[str]) -> ReportOptions:
    return ReportOptions(**parse_flags(ReportOptions, [word.replace(",", _COMMA) for word in argv], "report"))
