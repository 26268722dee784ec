"""Keeping a machine's paths and a user's secrets out of a page that is meant to be sent around."""

import re
from collections.abc import Mapping
from typing import Any

from paceline.config.options import PATH, as_text, options_of
from paceline.config.train import TrainConfig
from paceline.report.markup import MAX_TEXT

# How an absolute path or an address begins: /, ~ann/, \\server, C:\ or s3://.
_ROOT = r"(?:~[\w.-]*[/\\]|[/\\]|[A-Za-z]:[/\\]|[A-Za-z][\w+.-]*://)"
_QUOTED = re.compile(rf"(?<=['\"]){_ROOT}[^'\"\n]+(?=['\"])")
# Unquoted, a folder's name may still hold a space or two, provided that the path goes on after it.
_BARE = re.compile(rf"(?<![\w./\\-]){_ROOT}[^\s,;'\"]+(?:(?: [^\s,;:'\"/\\]+){{1,2}}[/\\][^\s,;'\"]+)*")
_SECRET = re.compile(r"secret|token|passw|credential|auth|(^|_|api)key", re.IGNORECASE)
_PATHS = {name for name, spec in options_of(TrainConfig).items() if spec.kind is PATH}


def _last_part(path: str) -> str:
    if "://" in path:
        # An address may carry a password before its host, and a signature after its path.
        path = re.split("[?#]", path.rpartition("@")[2])[0]
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1]


def without_paths(text: str) -> str:
    """The text with each absolute path cut down to its last name."""
    text = text[: 4 * MAX_TEXT]
    for pattern in (_QUOTED, _BARE):
        text = pattern.sub(lambda match: _last_part(match[0]), text)
    return text


def shareable(settings: Mapping[str, Any]) -> dict[str, str]:
    shown = {}
    for name, value in settings.items():
        text = as_text(value)
        if _SECRET.search(name):
            shown[name] = "(hidden)"
        elif name in _PATHS or re.match(_ROOT, text):
            # A comma parts a list of files only where another path follows, since a folder's name may hold one.
            shown[name] = ", ".join(map(_last_part, re.split(rf"[,;]\s*(?={_ROOT})", text)))
        else:
            shown[name] = without_paths(text)
    return shown
