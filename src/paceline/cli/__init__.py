"""The `paceline` command. Each subcommand is a module here with `run(argv) -> exit status`."""

import importlib
import io
import sys
from typing import NoReturn

from paceline import __version__
from paceline.errors import InputError, PacelineError, suggest

COMMANDS = {
    "demo": "train a small model on the images that ship with Paceline",
    "train": "train an image classifier",
    "launch": "run a command on several workers: locally, over ssh or on a cluster",
    "pack": "write images into a .rec file",
    "check": "look for problems in a data set",
    "eval": "score a model on labelled images",
    "predict": "label images with a model",
    "export": "write a model as ONNX or as a PyTorch program",
    "report": "write an HTML page on one run, or comparing several",
    "bandwidth": "time the exchange of a network's gradients",
    "doctor": "check that hosts are ready for a job",
}


def usage() -> str:
    lines = [f"  {name:<10} {purpose}" for name, purpose in COMMANDS.items()]
    return "\n".join(
        ["usage: paceline COMMAND [OPTIONS]", "", *lines, "", "'paceline COMMAND --help' lists the options."]
    )


def dispatch(argv: list[str]) -> int:
    if not argv or argv[0] in ("-h", "--help"):
        print(usage())
        return 0
    if argv[0] == "--version":
        print(f"paceline {__version__}")
        return 0
    if argv[0] not in COMMANDS:
        raise InputError(f"there is no command '{argv[0]}'.{suggest(argv[0], COMMANDS)}\n{usage()}")
    return importlib.import_module(f"paceline.cli.{argv[0]}").run(argv[1:])


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Class and file names may hold anything, and a batch job's locale is often plain ASCII.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = dispatch(sys.argv[1:])
    except PacelineError as error:
        print(f"paceline: {error.with_kind()}", file=sys.stderr)
        status = error.exit_status
    except KeyboardInterrupt:
        status = 130
    sys.exit(status)
