"""One class map for training and validation, matched by name."""

import re
from collections.abc import Sequence

import numpy as np

from paceline.data.classlist import read_class_list
from paceline.data.source import Source
from paceline.errors import InputError, suggest

TITLES = ("class", "classes", "class name", "label", "labels", "name", "names", "category")


def unify_classes(sources: Sequence[Source], list_path: str, num_classes: int | None) -> list[str]:
    """Renumber the sources' labels by one list of names, and return it. The training set comes first."""
    train = sources[0]
    numbered = [source for source in sources if source.class_names is None]
    if list_path:
        names, origin = read_class_list(list_path), list_path
    elif numbered and len(numbered) < len(sources):
        named = next(source for source in sources if source.class_names is not None)
        raise InputError(
            f"{numbered[0].path} has numbered labels and {named.path} has named classes, so they need a class "
            "list. Pass --classes FILE, with one name per line, label 0 first."
        )
    elif train.class_names is not None:
        names, origin = list(train.class_names), train.path
    else:
        names = [str(label) for label in range(num_classes or int(train.labels.max()) + 1)]
        origin = "--num-classes" if num_classes else train.path

    for source in sources:
        if source.class_names is None:
            check_range(source, names, origin)
        elif list(source.class_names) != names:
            source.labels = renumber(source, source.class_names, names, origin)
    used = max(int(source.labels.max()) for source in sources) + 1
    has_title = names[0].lower() in TITLES and not any(names[0] in (s.class_names or ()) for s in sources)
    if list_path and (used < len(names) if numbered else has_title) and num_classes is None:
        # A title line would look like this, and would shift every name by one.
        raise InputError(
            f"{list_path} has {len(names)} names, starting with '{names[0]}', which is more than the data has. "
            f"Remove any line that isn't a class, or confirm the list with --num-classes {len(names)}."
        )
    if num_classes is not None and num_classes < len(names):
        raise InputError(
            f"--num-classes is {num_classes}, but {origin} has {len(names)} classes. Raise it or leave it out."
        )
    names += [str(label) for label in range(len(names), num_classes or 0)]
    if len(names) < 2:
        raise InputError(
            f"{train.path} has only the class '{names[0]}', and a classifier needs two or more. "
            "Give the folder that holds the class folders, or pack the images with their labels."
        )
    return names


def check_range(source: Source, names: Sequence[str], origin: str) -> None:
    if (label := int(source.labels.max())) >= len(names):
        index = int(source.labels.argmax())
        raise InputError(
            f"{source.describe(index)} has the label {label}, which is out of range: {origin} gives "
            f"{len(names)} classes, 0 to {len(names) - 1}. Correct the label, or allow for {label + 1} classes."
        )


def label_by_name(names: Sequence[str]) -> dict[str, int]:
    """ImageNet's lists have lines such as 'n01440764 tench', and its folders are named by the first word."""
    synsets = {name[:9]: label for label, name in enumerate(names) if re.match(r"n\d{8}\s", name)}
    return synsets | {name: label for label, name in enumerate(names)}


def renumber(source: Source, own: Sequence[str], names: Sequence[str], origin: str) -> np.ndarray:
    number = label_by_name(names)
    labels = np.array([number.get(name, -1) for name in own], np.int32)[source.labels]
    if labels.min() < 0:
        name = own[source.labels[labels.argmin()]]
        raise InputError(
            f"{source.path} has the class '{name}', which {origin} lacks.{suggest(name, names)} "
            "Rename it, remove it, or add it there."
        )
    return labels
