"""Writing a pack. Its files get their names only once all of them are whole, the .rec files last."""

import contextlib
import glob
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

import psutil

from paceline.config.pack import RECODING, PackConfig
from paceline.data import jpeg
from paceline.data.decode import LOSSLESS, MAX_PIXELS, MAX_SHRINK, Box, DamagedImage, Picture, encode_png
from paceline.data.folder import MAX_FILE_BYTES
from paceline.data.packplan import Part, plan
from paceline.data.paths import expand
from paceline.data.recordio import encode_record
from paceline.data.source import counts_text, tolerated
from paceline.data.sweep import sweep
from paceline.errors import InputError
from paceline.files import atomic

Say = Callable[[str], None]


def recode(data: bytes, config: PackConfig) -> bytes:
    """An image as its record holds it. Unless passed through, it is upright, opaque and 8-bit, with no EXIF turn."""
    picture = Picture(data)
    unchanged = not config.given & set(RECODING)
    if config.pass_through:
        return data
    if unchanged and picture.frame:
        picture.decode(MAX_SHRINK, True, picture.height)
        return data

    box = Box(0, 0, picture.height, picture.width)
    side = min(box.height, box.width)
    if config.center_crop:
        box = Box((box.height - side) // 2, (box.width - side) // 2, side, side)
    height, width = (length * (config.resize or side) // side for length in box[2:])
    as_png = config.encoding == ".png" or (unchanged and picture.format in LOSSLESS)
    if height * width > MAX_PIXELS or (max(height, width) > jpeg.MAX_SIDE and not as_png):
        raise DamagedImage(f"at {width} x {height} it would be too large")
    grey = config.color == 0 or (picture.is_grey and (config.color == -1 or unchanged))
    pixels = picture.resized(height, width, 1 if grey else 3, box)
    if as_png:
        encoded = encode_png(pixels) if unchanged else encode_png(pixels, config.quality)
    else:
        encoded = jpeg.encode(pixels, config.quality)
    if len(encoded) > MAX_FILE_BYTES:
        raise DamagedImage("it would be too large for a record")
    return encoded


def _endings(part: Part, config: PackConfig) -> list[str]:
    """The files to write. A list that is being packed, and the names beside it, stay as they are."""
    endings = [".lst", ".classes.txt"] if config.list else [".rec", ".idx", ".lst", ".classes.txt"]
    inputs = {os.path.realpath(path) for path in (part.listed_in, config.classes) if path}
    if part.listed_in.endswith(".lst") and not config.classes:
        inputs.add(os.path.realpath(part.listed_in.removesuffix(".lst") + ".classes.txt"))
    return [ending for ending in endings if os.path.realpath(part.stem + ending) not in inputs]


def _claim(paths: Iterable[str], config: PackConfig) -> None:
    sources = set(map(os.path.realpath, expand(config.source)))
    for path in map(Path, paths):
        if os.path.realpath(path) in sources:
            raise InputError(f"{path} is the source, so it can't be the pack too. Choose another PREFIX.")
        if path.exists() and not config.overwrite:
            raise InputError(f"{path} already exists. Choose another PREFIX, or replace it with --overwrite.")
        # What a killed pack left behind.
        for partial in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
            if (owner := partial.suffixes[-2][1:]).isdecimal() and not psutil.pid_exists(int(owner)):
                partial.unlink(missing_ok=True)


def _write_records(part: Part, config: PackConfig, rec: Path, idx: Path, say: Say) -> list[int]:
    """Returns the images that were written."""
    source, written, skipped = part.source, [], 0

    def record(index: int) -> bytes:
        key, labels = part.entry(index)
        image = recode(source.read(index), config)
        return encode_record(key, labels if config.pack_label and len(labels) > 1 else labels[0], image)

    with open(rec, "wb", buffering=2**20) as records, open(idx, "w", newline="\n") as offsets:
        for index, result in sweep(record, part.indexes, f"{part.stem}.rec", config.num_thread):
            if isinstance(result, bytes):
                offsets.write(f"{part.entry(index)[0]}\t{records.tell()}\n")
                records.write(result)
                written.append(index)
                continue
            say(f"Skipping the damaged image {source.describe(index)}: {result}")
            if (skipped := skipped + 1) > tolerated(len(source)):
                raise InputError(
                    f"at least {skipped} of the {len(source)} images in {source.path} are damaged, which is too "
                    "many to skip. Nothing was written. 'paceline check' lists them all."
                )
    if not written:
        raise InputError(f"none of the images for {part.stem}.rec can be decoded. Nothing was written.")
    return written


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    with open(path, "w", encoding="utf-8", errors="replace", newline="\n") as file:
        file.writelines(f"{line}\n" for line in lines)


def _one_cell(text: str) -> str:
    return re.sub("[\t\n\r\v\f\x1c-\x1e\x85\u2028\u2029]", "?", text)


def _list_line(part: Part, index: int) -> str:
    key, labels = part.entry(index)
    return "\t".join([str(key), *(f"{label:f}" for label in labels), _one_cell(part.source.name(index))])


def _write(parts: list[Part], config: PackConfig, say: Say) -> list[int]:
    """Returns the number of images in each part."""
    targets = [(part, ending) for part in parts for ending in _endings(part, config)]
    _claim((part.stem + ending for part, ending in targets), config)
    Path(parts[0].stem).parent.mkdir(parents=True, exist_ok=True)
    counts = []
    with contextlib.ExitStack() as renames:
        # They are renamed in the reverse of this order.
        partials = {
            part.stem + ending: renames.enter_context(atomic(Path(part.stem + ending)))
            for part, ending in sorted(targets, key=lambda target: target[1] != ".rec")
            if part.class_names or ending != ".classes.txt"
        }
        for part in parts:
            indexes = part.indexes
            if not config.list:
                indexes = _write_records(
                    part, config, partials[f"{part.stem}.rec"], partials[f"{part.stem}.idx"], say
                )
            if partial := partials.get(f"{part.stem}.lst"):
                _write_lines(partial, (_list_line(part, index) for index in indexes))
            if partial := partials.get(f"{part.stem}.classes.txt"):
                _write_lines(partial, map(_one_cell, part.class_names or ()))
            counts.append(len(indexes))
        # An earlier pack's records must never stand beside this one's names, nor its names beside these records.
        for part, ending in targets:
            Path(part.stem + ending).unlink(missing_ok=True)
    return counts


def pack(config: PackConfig, say: Say) -> None:
    try:
        parts = plan(config)
        if config.list and not os.path.isdir(config.source):
            raise InputError(
                f"--list names the files of a folder, and {config.source} isn't one. Leave it out."
            )
        if config.list and config.overwrite:
            for part in filter(lambda part: os.path.exists(f"{part.stem}.rec"), parts):
                raise InputError(
                    f"new lists would not fit {part.stem}.rec. Remove it, or choose another PREFIX."
                )
        counts = _write(parts, config, say)
    except OSError as error:
        raise InputError(f"can't pack: {error.filename or config.prefix}: {error.strerror}.") from None
    if parts[-1].source is parts[0].source and (ignored := parts[0].source.ignored):
        say(f"Ignored files in {config.source}: {counts_text(ignored)}")
    for part, count in zip(parts, counts, strict=True):
        classes = f" in {len(part.class_names):,} classes" if part.class_names else ""
        origin = f", as listed in {part.listed_in}" if part.listed_in else ""
        say(f"Wrote {part.stem}{'.lst' if config.list else '.rec'}: {count:,} images{classes}{origin}")
