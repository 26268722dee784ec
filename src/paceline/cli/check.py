"""`paceline check`."""

import json
import os

from paceline.config.check import from_command_line
from paceline.errors import InputError


def run(argv: list[str]) -> int:
    options, config = from_command_line(argv)
    from paceline.data import check, sheet

    if options.sheet and os.path.exists(options.sheet) and not sheet.is_sheet(options.sheet):
        raise InputError(f"{options.sheet} exists and is not a contact sheet. Choose another name.")
    findings = check.examine(config)
    text = json.dumps(findings) if options.json else "\n".join(check.as_lines(findings))
    print(text.encode(errors="replace").decode(), flush=True)
    if options.sheet and not findings["class_mismatches"]:
        sheet.write_sheet(config, options.sheet)
    if problems := check.problems(findings):
        unwritten = (
            " The sheet needs the classes to match." if options.sheet and findings["class_mismatches"] else ""
        )
        raise InputError(f"found {problems}.{unwritten}")
    return 0
