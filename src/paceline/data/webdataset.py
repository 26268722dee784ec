"""WebDataset shards: tar files in which neighbours with the same name up to the first dot are one sample."""

import itertools
import json
import tarfile
import zlib
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from paceline.config.data import MAX_CLASSES
from paceline.data import indexes
from paceline.data.classlist import names_beside
from paceline.data.folder import IMAGE_EXTENSIONS, MAX_FILE_BYTES, extension, is_clutter
from paceline.data.shards import Shard
from paceline.errors import InputError

LABEL_ENDINGS = (".cls", ".cls.txt", ".class", ".json")
MAX_NOTE_BYTES = 2**20


class _Member(tarfile.TarInfo):
    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> "_Member":
        member = super().frombuf(buf, encoding, errors)
        # tarfile reads a long name whole, however long its header claims it to be.
        if not 0 <= member.size <= (MAX_FILE_BYTES if member.isfile() else MAX_NOTE_BYTES):
            raise tarfile.ReadError(f"an entry claims {member.size:,} bytes")
        return member


def _members(file: BinaryIO) -> Iterator[tarfile.TarInfo]:
    with tarfile.open(fileobj=file, mode="r:", tarinfo=_Member) as archive:
        for member in archive:
            if member.isfile() and not any(map(is_clutter, member.name.removeprefix("./").split("/"))):
                yield member
        # tarfile takes a damaged or missing header for the end.
        file.seek(archive.offset)
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError(f"it breaks off at byte {archive.offset:,}")


def _sample_name(member: tarfile.TarInfo) -> str:
    folder, slash, name = member.name.rpartition("/")
    return folder + slash + name.partition(".")[0]


def _label(file: BinaryIO, parts: dict[str, tarfile.TarInfo]) -> int | None:
    for member in (parts[ending] for ending in LABEL_ENDINGS if ending in parts):
        file.seek(member.offset_data)
        text = file.read(min(member.size, MAX_NOTE_BYTES))
        try:
            value = json.loads(text) if extension(member.name) == ".json" else int(text)
        except (ValueError, RecursionError):
            return None
        if isinstance(value, dict):
            value = value.get("label", value.get("cls"))
        return value if isinstance(value, int) and 0 <= value < MAX_CLASSES else None
    return None


def _samples(file: BinaryIO, path: str) -> Iterator[tuple[int, int, int, int]]:
    for name, members in itertools.groupby(list(_members(file)), _sample_name):
        parts = {member.name[len(name) :].lower(): member for member in members}
        images = [member for ending, member in parts.items() if extension(f"x{ending}") in IMAGE_EXTENSIONS]
        label = _label(file, parts)
        if not images and label is None:
            continue
        if len(images) != 1 or label is None:
            raise InputError(
                f"{path}: the sample '{name}' has {', '.join(parts)}, but needs one image and, next to it, a .cls file "
                "with its class number. If the archive holds class folders, unpack it."
            )
        yield images[0].offset_data, images[0].size, label, zlib.crc32(name.encode(errors="replace"))


def tar_shard(path: str) -> Shard:
    def build() -> np.ndarray:
        if extension(path) != ".tar":
            raise InputError(
                f"{path} is compressed, so it can't be read in random order. Run gunzip on it first."
            )
        try:
            with open(path, "rb") as file:
                return np.fromiter(_samples(file, path), indexes.ROW)
        except InputError:
            raise
        except (tarfile.TarError, ValueError, OverflowError) as error:
            raise InputError(
                f"{path} is truncated or not a plain tar file: {error}. Copy it again."
            ) from None

    return Shard(path, indexes.cached([path], build), names_beside(path))
