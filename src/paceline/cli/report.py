"""`paceline report`."""

import sys
from pathlib import Path

from paceline.config.report import from_command_line
from paceline.errors import InputError
from paceline.report import page
from paceline.report.history import History
from paceline.report.markup import Markup
from paceline.report.private import without_paths
from paceline.report.sources import read_runs


def _pictures(runs: list[History]) -> dict[str, Markup]:
    """A run whose pictures can't be had says why, here and on the page."""
    from paceline.report.pictures import mistakes_card

    cards = {}
    for run in runs:
        try:
            cards[run.name] = mistakes_card(run)
        except InputError as error:
            print(f"paceline: no pictures for {run.name}: {error}", file=sys.stderr)
            run.notes.append(f"No pictures of mistakes: {without_paths(str(error))}")
    return cards


def run(argv: list[str]) -> int:
    options = from_command_line(argv)
    runs, out = read_runs(options.runs), Path(options.out)
    try:
        if out.is_dir():
            out /= page.FILE_NAME
        if not page.may_replace(out):
            raise InputError(f"{out} exists and is not a report. Choose another --out.")
        out.parent.mkdir(parents=True, exist_ok=True)
        page.write_page(out, runs, _pictures(runs) if options.images else {})
    except OSError as error:
        raise InputError(f"can't write {out}: {error.strerror}. Choose another --out.") from None
    print(f"Wrote {out}")
    return 0
