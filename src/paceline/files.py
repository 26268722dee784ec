"""Small text files that users write, and files that must never be seen half-written."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from paceline.errors import InputError

MAX_TEXT_BYTES = 2**30


def read_text(path: str, what: str) -> str:
    try:
        if os.path.getsize(path) > MAX_TEXT_BYTES:
            raise InputError(f"{path} is over 1 GiB, too large for a {what}. Is it the right file?")
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"can't read the {what} {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(f"the {what} {path} is not UTF-8 text. Save it as UTF-8.") from None


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write. It becomes `path`, whole and on disk, or is removed."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        with open(partial, "rb+") as file:
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
