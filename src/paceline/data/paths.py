"""From what the user typed to the files it names. Quick to import and to run."""

import glob
import os
import re

from paceline.config.data import DataOptions
from paceline.errors import InputError

MAX_FILES = 100_000
_RANGE = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")


def _parts(text: str) -> list[str]:
    if os.path.exists(text):
        return [text]
    return [os.path.expanduser(part.strip()) for part in re.split("[,;]", text) if part.strip()] or [text]


def anchored(text: str) -> str:
    """A list of files as it can be read from any folder. A single path is left as it was typed."""
    parts = _parts(text)
    return ",".join(map(os.path.abspath, parts)) if len(parts) > 1 else text


def _matches(part: str) -> list[str]:
    if os.path.exists(part):
        return [part]
    if numbers := _RANGE.search(part):
        first, last = int(numbers[1]), int(numbers[2])
        if not 0 <= last - first < MAX_FILES:
            raise InputError(f"{numbers[0]} in {part} must count upwards, over at most {MAX_FILES:,} files.")
        width = len(numbers[1]) if numbers[1].startswith("0") else 0
        head, tail = part[: numbers.start()], part[numbers.end() :]
        return [path for n in range(first, last + 1) for path in _matches(f"{head}{n:0{width}}{tail}")]
    if found := sorted(glob.glob(part)):
        return found
    raise InputError(f"{part} doesn't exist. Give a .rec file, or a folder with a subfolder per class.")


def expand(text: str) -> list[str]:
    """The paths in a list such as `a.rec,b.rec`, `train-*.parquet` or `shard-{000..146}.tar`."""
    paths = [path for part in _parts(text) for path in _matches(part)]
    if len(paths) > MAX_FILES:
        raise InputError(f"{text} names over {MAX_FILES:,} files. Pack the images into fewer.")
    if len(set(map(os.path.abspath, paths))) < len(paths):
        raise InputError(f"{text} names a file twice. Give each one once.")
    return paths


def require_data(options: DataOptions) -> None:
    for text in filter(None, (options.data_train, options.data_val)):
        expand(text)
