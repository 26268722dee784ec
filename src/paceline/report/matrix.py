"""The confusion matrix, at a size that doesn't grow with the number of classes."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from paceline.report.history import Validation
from paceline.report.markup import Markup, card, note, shorten, table, tag

# The most classes in a matrix of numbers, and the most cells along a side of the map that stands in for a larger one.
MAX_NAMED = 20
MAX_CELLS = 100
SHADES = 8
LISTED = 10
Pairs = Counter[tuple[int, int]]


def confusion_cards(validation: Validation) -> Iterator[Markup]:
    names, pairs = validation.class_names, validation.confusions.pairs
    totals: Counter[int] = Counter()
    for (label, _), count in pairs.items():
        totals[label] += count
    wrong = Counter({pair: count for pair, count in pairs.items() if pair[0] != pair[1]})
    caption = (
        f"Rows are the true class and columns the model's answer, for {totals.total():,} validation images "
        f"at step {validation.step:,}."
    )
    # A small matrix stands beside the two lists, which are then shorter.
    is_small = len(names) <= LISTED
    listed = LISTED // 2 if is_small else LISTED
    if len(names) <= MAX_NAMED:
        grid = _grid(range(len(names)), names, pairs, totals)
        yield card("Confusion matrix", grid, note(caption), wide=not is_small, tall=is_small)
    else:
        per_cell = math.ceil(len(names) / MAX_CELLS)
        cells = f", {per_cell:,} to a cell" if per_cell > 1 else ""
        order = f" The {len(names):,} classes run in order from the top left{cells}."
        yield card("Confusion matrix", _map(len(names), per_cell, pairs), note(caption + order))
        if chosen := sorted({label for pair, _ in wrong.most_common(5) for label in pair}):
            yield card("Among the most confused classes", _grid(chosen, names, pairs, totals))

    accuracy = {label: pairs[label, label] / total for label, total in totals.items()}
    weakest = [
        (shorten(names[label], 80), f"{totals[label]:,}", f"{accuracy[label]:.1%}")
        for label in heapq.nsmallest(listed, accuracy, key=accuracy.__getitem__)
    ]
    yield card("Weakest classes", table(["Class", "Images", "Top-1"], weakest))
    if wrong:
        rows = [
            (shorten(names[label], 80), shorten(names[answer], 80), f"{count:,} of {totals[label]:,}")
            for (label, answer), count in wrong.most_common(listed)
        ]
        yield card("Most confused pairs", table(["Class", "Taken for", "Images"], rows, "words"))


def _grid(labels: Sequence[int], names: Sequence[str], pairs: Pairs, totals: Counter[int]) -> Markup:
    def cell(label: int, answer: int) -> str:
        if not (count := pairs[label, answer]):
            return ""
        # The root keeps rare mistakes visible, and the cap keeps the number on top readable.
        shade = f"--shade:{0.6 * math.sqrt(count / totals[label]):.0%}"
        return tag("b", f"{count:,}", style=shade, class_="right" * (label == answer))

    heads = [tag("span", shorten(names[label], 16), title=names[label]) for label in labels]
    rows = ([head, *(cell(label, n) for n in labels)] for label, head in zip(labels, heads, strict=True))
    return table(["", *heads], rows, "matrix")


def _map(classes: int, per_cell: int, pairs: Pairs) -> Markup:
    cells: dict[bool, Pairs] = defaultdict(Counter)
    for (label, answer), count in pairs.items():
        cells[label == answer][label // per_cell, answer // per_cell] += count
    strokes = defaultdict(list)
    # Right answers and mistakes each have their own scale, since the former would outshine the latter.
    for is_right, counts in sorted(cells.items()):
        most = max(counts.values())
        for (row, column), count in counts.items():
            strokes[is_right, math.ceil(SHADES * count / most)].append(f"M{column} {row}h1")
    paths = (
        tag("path", d=Markup("".join(steps)), opacity=shade / SHADES, class_="c0" if is_right else "c1")
        for (is_right, shade), steps in strokes.items()
    )
    side = math.ceil(classes / per_cell)
    title = tag("title", "Right answers in blue, mistakes in orange")
    return tag("svg", title, paths, viewBox=f"0 -0.5 {side} {side}", class_="map", role="img")
