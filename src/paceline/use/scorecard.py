"""What `paceline eval` prints."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

from paceline.report.confusions import Confusions
from paceline.report.records import Score
from paceline.use.text import printable

CLASSES_SHOWN, PAIRS_SHOWN = 20, 10


def figures(score: Score, confusions: Confusions, names: Sequence[str]) -> dict[str, Any]:
    """Classes come worst first, and only if they have images. Pairs come most confused first."""
    images = Counter[int]()
    for (label, _), count in confusions.pairs.items():
        images[label] += count
    accuracy = {label: confusions.pairs[label, label] / count for label, count in images.items()}
    classes = [
        {"name": names[label], "top1": accuracy[label], "count": images[label]}
        for label in sorted(images, key=lambda label: (accuracy[label], label))
    ]
    confused = [
        {"class": names[label], "predicted": names[predicted], "count": count}
        for (label, predicted), count in sorted(
            confusions.pairs.items(), key=lambda item: (-item[1], item[0])
        )
        if label != predicted
    ]
    return {
        "top1": score.top(1),
        "top5": score.top(5),
        "count": score.count,
        "classes": classes,
        "confused": confused,
    }


def as_json(found: dict[str, Any], details: bool) -> str:
    return json.dumps(found if details else {key: found[key] for key in ("top1", "top5", "count")})


def as_text(found: dict[str, Any], details: bool) -> str:
    def section(title: str, rows: list[str], shown: int) -> list[str]:
        if len(rows) > shown and not details:
            rows = [*rows[:shown], f"and {len(rows) - shown:,} more, which --details lists"]
        return ["", title, *map(printable, rows)] if rows else []

    classes = [f"{row['top1']:7.1%} {row['count']:7,}  {row['name']}" for row in found["classes"]]
    pairs = [f"{row['count']:7,}  {row['class']} -> {row['predicted']}" for row in found["confused"]]
    return "\n".join(
        [
            f"top-1 {found['top1']:.2%}  top-5 {found['top5']:.2%}  on {found['count']:,} images",
            *section("  top-1  images  class", classes, CLASSES_SHOWN),
            *section(" images  class -> taken for", pairs, PAIRS_SHOWN),
        ]
    )
