"""`paceline check`: reads every image, and says what training would trip over or silently get wrong."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from paceline.config.train import TrainConfig
from paceline.data.classes import unify_classes
from paceline.data.dataset import open_sources
from paceline.data.decode import DamagedImage
from paceline.data.source import Source, counts_text
from paceline.data.sweep import sweep
from paceline.data.twins import Look, Twins, look_at
from paceline.errors import InputError, suggest

FORMAT_VERSION = 1
Findings = dict[str, Any]


def _read_all(source: Source, note: Callable[[int, Look], None]) -> Findings:
    sizes, formats, unreadable = Counter[tuple[int, int]](), Counter[str](), []
    for index, look in sweep(lambda index: look_at(source.read(index)), range(len(source)), source.path):
        if isinstance(look, DamagedImage):
            unreadable.append({"image": source.describe(index), "reason": str(look)})
        else:
            sizes[look.size] += 1
            formats[look.format] += 1
            note(index, look)
    by_area = sorted(sizes, key=lambda size: size[0] * size[1])
    return {
        "path": source.path,
        "images": len(source),
        "sizes": {"smallest": by_area[0], "commonest": sizes.most_common(1)[0][0], "largest": by_area[-1]}
        if sizes
        else {},
        "formats": formats,
        "ignored": source.ignored or {},
        "unreadable": unreadable,
    }


def _class_counts(source: Source, names: Sequence[str] | None) -> dict[str, int]:
    counts = np.bincount(source.labels, minlength=len(names or ())).tolist()
    if names is None:
        return {str(label): count for label, count in enumerate(counts) if count}
    return dict(zip(names, counts, strict=True))


def _compare_classes(sources: list[Source], class_list: str) -> tuple[list[dict[str, int]], list[str]]:
    """Each source's counts per class, and what doesn't match."""
    counts = [_class_counts(source, source.class_names) for source in sources]
    mismatches = []
    try:
        names = unify_classes(sources, class_list, None)
        counts = [_class_counts(source, names) for source in sources]
    except InputError as error:
        mismatches.append(str(error))
        if class_list or len({source.class_names is None for source in sources}) > 1:
            return counts, mismatches
    trained = [name for name, count in counts[0].items() if count]
    lacking = [
        name for other in counts[1:] for name, count in other.items() if count and not counts[0].get(name)
    ]
    return counts, [
        f"the class '{name}' has validation images but no training images.{suggest(name, trained) if at < 20 else ''}"
        for at, name in enumerate(lacking)
    ] or mismatches


def examine(config: TrainConfig) -> Findings:
    train, val = open_sources(config)
    counts, mismatches = _compare_classes([train] if val is None else [train, val], config.classes)
    twins = Twins()
    val_findings = None if val is None else _read_all(val, twins.remember) | {"classes": counts[1]}
    train_findings = _read_all(train, twins.search) | {"classes": counts[0]}
    duplicates = [
        {"train": train.describe(index), "val": val.describe(other), "identical": identical}
        for index, other, identical in twins.found
        if val
    ]
    return {
        "format_version": FORMAT_VERSION,
        "train": train_findings,
        "val": val_findings,
        "duplicates": duplicates,
        "class_mismatches": mismatches,
    }


def _sets(findings: Findings) -> list[Findings]:
    return [findings[role] for role in ("train", "val") if findings[role]]


def problems(findings: Findings) -> str:
    counts = {
        "unreadable": sum(len(part["unreadable"]) for part in _sets(findings)),
        "shared with the validation set": len(findings["duplicates"]),
        "wrong with the classes": len(findings["class_mismatches"]),
    }
    return counts_text(+Counter(counts))


def as_lines(findings: Findings) -> Iterator[str]:
    sets = _sets(findings)
    for title, part in zip(("Training", "Validation"), sets, strict=False):
        formats = counts_text(part["formats"]) or "none readable"
        yield f"{title}: {part['images']:,} images in {part['path']} ({formats})"
        if part["sizes"]:
            yield "  Sizes: " + ", ".join(f"{kind} {w} x {h}" for kind, (w, h) in part["sizes"].items())
        if part["ignored"]:
            yield f"  Ignored files: {counts_text(part['ignored'])}"
    yield "\n" + "".join(f"{title:>10}" for title in ("train", "val")[: len(sets)]) + "  class"
    for name in dict.fromkeys(name for part in sets for name in part["classes"]):
        yield "".join(f"{part['classes'].get(name, 0):>10,}" for part in sets) + f"  {name}"
    yield ""
    for part in sets:
        yield from (f"Unreadable: {entry['image']}: {entry['reason']}" for entry in part["unreadable"])
    for pair in findings["duplicates"]:
        yield f"Duplicate: {pair['train']} {'is the same as' if pair['identical'] else 'looks like'} {pair['val']}"
    yield from (f"Class mismatch: {mismatch}" for mismatch in findings["class_mismatches"])
    if not problems(findings):
        yield "No problems found."
