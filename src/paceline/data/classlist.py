"""Files of class names: one per line, label 0 first."""

import os
import unicodedata
from collections import Counter

from paceline.errors import InputError
from paceline.files import read_text


def class_name(text: str) -> str:
    """macOS stores an accent apart from its letter; a name must match its twin from another system."""
    return unicodedata.normalize("NFC", text.strip())


def read_class_list(path: str) -> list[str]:
    names = [class_name(line) for line in read_text(path, "class list").splitlines() if line.strip()]
    if not names:
        raise InputError(f"the class list {path} is empty. Write one name per line, label 0 first.")
    [(name, times)] = Counter(names).most_common(1)
    if times > 1:
        raise InputError(f"the class list {path} has '{name}' {times} times. Give each class its own name.")
    return names


def list_beside(path: str) -> str:
    """Where the class names of a .rec, .tar or .lst file are kept."""
    return f"{os.path.splitext(path)[0]}.classes.txt"


def names_beside(path: str) -> list[str] | None:
    return read_class_list(list_beside(path)) if os.path.exists(list_beside(path)) else None


def number_by_name(names: list[str]) -> tuple[list[str], list[int]]:
    """The distinct names in sorted order, and each given name's place among them."""
    number = {name: label for label, name in enumerate(sorted(set(names)))}
    return list(number), [number[name] for name in names]
