"""Failures that the command line reports as one message, without a traceback."""

import difflib
from collections.abc import Iterable


class PacelineError(Exception):
    """A failure whose message names the cause and what to do about it."""

    exit_status = 1

    def with_kind(self) -> str:
        return f"error: {self}"


class InputError(PacelineError, ValueError):
    """The user's flags, files or data can't be used as they are."""

    exit_status = 2


class LostContact(PacelineError):
    """Another process is gone or silent. Unlike other failures, this one needn't repeat on a restart."""

    exit_status = 69


class Paused(PacelineError):
    """The run was asked to stop, has saved, and can continue."""

    exit_status = 75

    def with_kind(self) -> str:
        return str(self)


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that names the closest known words, with a space in front; empty if none is close."""
    close = difflib.get_close_matches(word, list(known), n=3)
    return f" Did you mean {' or '.join(close)}?" if close else ""
