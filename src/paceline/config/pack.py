"""The options of `paceline pack`. They keep im2rec.py's names."""

from collections.abc import Sequence
from dataclasses import dataclass

from paceline.config.data import MAX_SIDE, DataOptions
from paceline.config.options import (
    FLAG,
    PATH,
    Kind,
    Settings,
    choice,
    comma_list,
    flag,
    integer,
    number,
    option,
    parse_flags,
    same_as,
)
from paceline.errors import InputError

LISTING = ("labels", "exts", "recursive", "no_shuffle", "chunks", "train_ratio", "test_ratio")
RECODING = ("resize", "center_crop", "quality", "encoding", "color")


def _extension(text: str) -> str:
    return "." + text.lower().lstrip(".")


def _encoding(text: str) -> str:
    return choice(".jpg", ".png").parse(_extension(text).replace("jpeg", "jpg"))


@dataclass(frozen=True)
class ListOptions(Settings):
    """Which images, and in which files."""

    source: str = option(
        "",
        PATH,
        "A folder with a subfolder per class, or anything else that training reads.",
        positional=True,
    )
    prefix: str = option("", PATH, "Write PREFIX.rec, .idx, .lst and .classes.txt.", positional=True)
    labels: str = option("", PATH, "A .lst, CSV or TSV file with the class of each image in SOURCE.")
    classes: str = same_as(DataOptions, "classes")
    list: bool = option(False, FLAG, "Write only the lists. The same command without it then packs them.")
    exts: tuple[str, ...] = option(
        (), comma_list(Kind("", _extension), ".EXT"), "The extensions to take.", auto="all images", words=True
    )
    recursive: bool = option(False, FLAG, "Make a class of each folder that holds images, however deep.")
    no_shuffle: bool = option(False, FLAG, "Keep the images in their order.")
    chunks: int = option(1, integer(1, 10_000), "Divide the images among PREFIX_0, PREFIX_1 and so on.")
    train_ratio: float = option(
        1.0,
        number(0, 1),
        "The share for PREFIX_train. The rest goes to PREFIX_val.",
        auto="all but --test-ratio",
    )
    test_ratio: float = option(0.0, number(0, 1), "The share for PREFIX_test.")
    overwrite: bool = option(False, FLAG, "Replace an earlier pack and its lists.")


@dataclass(frozen=True)
class RecordOptions(Settings):
    """What the records hold."""

    pass_through: bool = option(False, FLAG, "Keep each file's bytes as they are.")
    resize: int = option(0, integer(0, MAX_SIDE), "Scale the short side to this; 0 doesn't.")
    center_crop: bool = option(False, FLAG, "Crop the central square.")
    quality: int = option(
        95, integer(0, 100), "JPEG quality, 1 to 100, or PNG compression, 0 to 9.", auto="95, or 3 for PNG"
    )
    encoding: str = option(
        ".jpg",
        Kind(".jpg|.png", _encoding),
        "The format of the records.",
        auto=".jpg; if no change is asked for, ordinary JPEG keeps its bytes and lossless formats become PNG",
    )
    color: int = option(1, integer(-1, 1), "1 for colour, 0 for grey, -1 for whichever the image is.")
    pack_label: bool = option(False, FLAG, "Keep all of a .lst line's labels, not only the first.")
    num_thread: int = option(0, integer(1, 1024), "Encoding threads.", auto="one per core")


@dataclass(frozen=True)
class PackConfig(ListOptions, RecordOptions):
    """Write images into RecordIO files, which Paceline and MXNet read."""

    def refuse(self, names: Sequence[str], reason: str) -> None:
        for name in names:
            if name in self.given:
                raise InputError(f"{flag(name)} would have no effect {reason}. Leave it out.")


def from_command_line(argv: Sequence[str]) -> PackConfig:
    flags = parse_flags(PackConfig, argv, "pack")
    config = PackConfig(given=frozenset(flags), **flags)
    config = config.fill(train_ratio=1 - config.test_ratio, quality=3 if config.encoding == ".png" else 95)
    if config.list:
        config.refuse(
            [*RECODING, "pass_through", "pack_label", "num_thread"], "with --list, which packs nothing"
        )
    if config.pass_through:
        config.refuse(RECODING, "with --pass-through")
    if config.labels:
        config.refuse(["exts", "recursive"], "with --labels, which names the images")
    if config.train_ratio + config.test_ratio > 1 + 1e-9:
        raise InputError("--train-ratio and --test-ratio add up to more than 1. Lower one.")
    if config.quality > 9 if config.encoding == ".png" else config.quality < 1:
        raise InputError("--quality is 1 to 100 for JPEG, and 0 to 9, the compression, for PNG.")
    return config
