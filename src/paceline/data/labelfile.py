"""A folder of images with a table of their labels: .lst, CSV or TSV.

The folder settles what the text leaves open: the separator and the column of ids are those under which the
most rows name one of its files.
"""

import csv
import io
import itertools
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator

import numpy as np

from paceline.data.classlist import class_name, names_beside, number_by_name
from paceline.data.folder import IMAGE_EXTENSIONS, Files, extension, kind_of, list_files
from paceline.data.shards import class_numbers
from paceline.errors import InputError
from paceline.files import read_text

SEPARATORS = "\t,;| "
ROWS_TO_JUDGE = 200
ID_TITLES = ("id", "image", "imageid", "imagename", "img", "file", "filename", "filepath", "path", "name")
LABEL_TITLES = ("label", "labels", "class", "classname", "classid", "category", "target", "predictionstring")
# How spreadsheets and pandas write a cell that has no value.
_MISSING = re.compile(r"|NaN|[Nn]/[Aa]|NULL|#N/A|#[A-Z/0]+[!?]")
_NUMBER = re.compile(r"[-+]?[0-9]+([.,][0-9]*)?([eE][-+]?[0-9]+)?")
# Kaggle's ImageNet gives a class and a box for each object. The first class is the image's.
_BOXES = re.compile(r"(n\d{8})( -?\d+){4}( .*)?")
# A line's number, and its cells.
Row = tuple[int, list[str]]


class FileFinder:
    """Finds the file that an id means: with or without its extension and folders, in any case."""

    def __init__(self, files: list[str]) -> None:
        self.exact = {class_name(file): file for file in files}
        self._loose: dict[str, list[str]] | None = None

    def _spellings(self) -> dict[str, list[str]]:
        spellings: dict[str, list[str]] = {}
        for name, file in self.exact.items():
            if extension(name) in IMAGE_EXTENSIONS:
                whole, base = name.casefold(), name.casefold().rpartition("/")[2]
                stem = os.path.splitext(base)[0]
                # Spreadsheets drop a number's leading zeros.
                short = f"\0{stem.lstrip('0')}" if stem.isdecimal() else stem
                for spelling in {whole, os.path.splitext(whole)[0], base, stem, short}:
                    spellings.setdefault(spelling, []).append(file)
        return spellings

    def find(self, cell: str) -> list[str]:
        if cell in self.exact:
            return [self.exact[cell]]
        if self._loose is None:
            self._loose = self._spellings()
        parts = cell.replace("\\", "/").casefold().removeprefix("./").split("/")[-32:]
        tails = ["/".join(parts[at:]) for at in range(len(parts))]
        for tail in [*tails, f"\0{cell.lstrip('0')}"] if cell.isdecimal() else tails:
            # 'dog/1.jpg' may mean '1.jpg', but never 'cat/1.jpg'.
            found = [
                f for f in self._loose.get(tail, ()) if len(parts) == 1 or f.count("/") == tail.count("/")
            ]
            if found:
                return found
        return []


class LabelledFolder(Files):
    # From a .lst file only: each image's key, and all of its labels.
    list_entries: list[tuple[int, list[float]]] | None = None


def _rows(text: str, separator: str, quoting: bool) -> Iterator[Row]:
    reader = csv.reader(
        io.StringIO(text), delimiter=separator, skipinitialspace=True, quotechar='"' if quoting else None
    )
    for cells in reader:
        if any(cells := [class_name(cell) for cell in cells]):
            yield reader.line_num, cells


def _title(cell: str) -> str:
    return re.sub("[^a-z]", "", cell.lower())


def _cell(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def _find_ids(text: str, finder: FileFinder, is_list: bool) -> tuple[str, bool, int] | None:
    """The separator, whether quotes are special, and the column of ids."""
    best, best_score = None, (0, False, False)
    # im2rec.py writes names as they are, quotes included.
    for separator, quoting in [*[("\t", False)] * is_list, *((separator, True) for separator in SEPARATORS)]:
        try:
            rows = [cells for _, cells in itertools.islice(_rows(text, separator, quoting), ROWS_TO_JUDGE)]
        except csv.Error:
            continue
        for column in range(min(64, max(map(len, rows), default=0))):
            cells = {_cell(row, column) for row in rows if len(row) > 1}
            named = [cell for cell in cells if finder.find(cell)]
            score = (
                len(named) * (1 + any(extension(cell) in IMAGE_EXTENSIONS for cell in named)),
                any(_title(cell) in ID_TITLES for cell in cells),
                not any(_title(cell) in LABEL_TITLES for cell in cells),
            )
            if named and score > best_score:
                best, best_score = (separator, quoting, column), score
    return best


def _find_labels(path: str, header: list[str], rows: list[Row], ids: int) -> int:
    filled = sorted({column for _, cells in rows for column, cell in enumerate(cells) if cell} - {ids})
    if not filled:
        raise InputError(f"{path} names images but no classes. Add a column of them.")
    titled = [column for column, cell in enumerate(header) if column != ids and _title(cell) in LABEL_TITLES]
    if len(filled) == 1 or len(titled) == 1:
        return (titled if len(titled) == 1 else filled)[0]
    if plain := [column for column in titled if _title(header[column]) == "label"]:
        return plain[0]
    # A .lst has a key, one or more labels, and the path.
    if filled == list(range(ids)) and (not header or extension(path) == ".lst"):
        return 1
    raise InputError(
        f"{path} has {len(filled)} columns beside the images' names, so it isn't clear which holds the class. "
        "Title that column 'label' in a first line."
    )


def _read_table(path: str, folder: str, finder: FileFinder) -> tuple[list[Row], int, int]:
    """The rows of data, the column of ids and the column of labels."""
    text = read_text(path, "label file")
    if not (layout := _find_ids(text, finder, extension(path) == ".lst")):
        raise InputError(
            f"no line at the top of {path} names an image in {folder}. Write a file's name and its class on "
            "each line, as in '1.jpg,cat'."
        )
    separator, quoting, ids = layout
    try:
        rows = list(_rows(text, separator, quoting))
    except csv.Error as error:
        raise InputError(f"{path} is not a table: {error}. Look for a stray quotation mark.") from None
    first = next(at for at, (_, cells) in enumerate(rows) if finder.find(_cell(cells, ids)))
    above = [row for row in rows[:first] if sum(map(bool, row[1])) > 1]
    header = above[-1][1] if above else []
    data = [
        (line, cells)
        for line, cells in rows[first:]
        if cells != header and (not cells[0].startswith("#") or finder.find(_cell(cells, ids)))
    ]
    for line, cells in data:
        if header and any(cells[len(header) :]):
            raise InputError(
                f"{path}, line {line} has more cells than the line of titles. Put a name that holds the separator "
                "in quotation marks."
            )
        # A cell may span lines, but not swallow other images' rows.
        if any(map(finder.find, re.findall(r"\n([^\t,;| ]+)", "".join(cells)))):
            raise InputError(
                f"{path}: a quotation mark before line {line} is not closed on its own line. Close it."
            )
    labels = _find_labels(path, header, data, ids)
    # A line above the first known image is a title, unless it looks like the others: then its image is missing.
    seen = {_cell(cells, labels) for _, cells in data}
    shapes = {re.sub(r"\d+", "0", _cell(cells, ids)) for _, cells in data[:ROWS_TO_JUDGE]}
    lost = [
        (line, cells)
        for line, cells in above
        if extension(name := _cell(cells, ids)) in IMAGE_EXTENSIONS
        or _cell(cells, labels) in seen
        or re.sub(r"\d+", "0", name) in shapes
    ]
    return lost + data, ids, labels


def _number(cell: str) -> float:
    return float(cell.replace(",", "."))


def _plain(name: str) -> str:
    return "".join(filter(str.isprintable, unicodedata.normalize("NFKC", name))).casefold().rstrip(".")


def _label_numbers(path: str, cells: list[str], lines: list[int]) -> tuple[np.ndarray, list[str] | None]:
    if all(map(_NUMBER.fullmatch, set(cells))):
        numbers = class_numbers(np.array(list(map(_number, cells))), lambda n: f"{path}, line {lines[n]},")
        names = names_beside(path)
        if names and numbers.max() >= len(names):
            raise InputError(
                f"{path} has the label {numbers.max()}, but the list beside it has {len(names)} names."
            )
        return numbers, names
    words = Counter(cell for cell in cells if not _NUMBER.fullmatch(cell))
    # One stray cell would turn all the numbers into names, which sort in another order.
    if max(words.values()) == 1 and 2 * len(words) < len(cells):
        stray = next(iter(words))
        raise InputError(
            f"{path}, line {lines[cells.index(stray)]}: '{stray}' is not a class number. Correct it."
        )
    names, labels = number_by_name(cells)
    spelled: dict[str, str] = {}
    for name in names:
        if (other := spelled.setdefault(_plain(name), name)) != name and len(name) > 1:
            raise InputError(
                f"{path} has the classes '{other}' (line {lines[cells.index(other)]}) and '{name}' (line "
                f"{lines[cells.index(name)]}). Spell them alike, or give them different names."
            )
    return np.array(labels), names


def open_labelled_folder(folder: str, path: str) -> LabelledFolder:
    everything = list_files(folder)[1]
    finder = FileFinder(everything)
    rows, ids, column = _read_table(path, folder, finder)
    chosen: dict[str, tuple[int, str, list[str]]] = {}
    for line, cells in rows:
        name, label = _cell(cells, ids), _cell(cells, column)
        found = finder.find(name)
        if len(found) != 1:
            problem = f"could be {found[0]} or {found[1]}" if found else f"is not an image in {folder}"
            raise InputError(f"{path}, line {line}: '{name}' {problem}. Correct the line or remove it.")
        if _MISSING.fullmatch(label):
            raise InputError(f"{path}, line {line}: '{name}' has no class. Add it, or remove the line.")
        label = boxes[1] if (boxes := _BOXES.fullmatch(label)) else label
        earlier, other, _ = chosen.setdefault(found[0], (line, label, cells))
        if other != label:
            raise InputError(
                f"{path} gives {found[0]} the class '{other}' on line {earlier} and '{label}' on line {line}. Keep one."
            )

    entries = list(chosen.values())
    labels, names = _label_numbers(path, [entry[1] for entry in entries], [entry[0] for entry in entries])
    ignored = Counter(
        f"not in {os.path.basename(path)}" if extension(file) in IMAGE_EXTENSIONS else kind_of(file)
        for file in everything
        if file not in chosen
    )
    source = LabelledFolder(folder, list(chosen), labels, names, ignored)
    fronts = [cells[:ids] for _, _, cells in entries]
    if column == 1 < ids and all(
        re.fullmatch("[0-9]{1,18}", f[0]) and all(map(_NUMBER.fullmatch, f)) for f in fronts
    ):
        source.list_entries = [(int(key), list(map(_number, rest))) for key, *rest in fronts]
    return source
