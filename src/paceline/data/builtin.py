"""The sets that `--dataset` names, read from the files that their authors publish."""

import contextlib
import gzip
import http.client
import io
import math
import os
import pickletools
import socket
import struct
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from paceline.data.decode import BasePicture, Decoded, encode_png
from paceline.data.room import cache_folder
from paceline.data.source import Source
from paceline.errors import InputError

MAX_FILE_BYTES = 2**28
DOWNLOAD_TIMEOUT_S = 30
DOWNLOAD_ERRORS = (OSError, RuntimeError, http.client.HTTPException)
_IDX_FILES = tuple(
    f"{part}-{kind}-ubyte" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")
)
_CLOTHES = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"
_CIFAR_KEYS = frozenset(
    ("data", "labels", "fine_labels", "coarse_labels", "filenames", "batch_label", "num_vis")
) | {"label_names", "fine_label_names", "coarse_label_names", "num_cases_per_batch"}


@dataclass(frozen=True)
class Builtin:
    torchvision_name: str
    # Where torchvision puts the files, below its root.
    subfolder: str
    files: tuple[str, ...]
    # Options that suit the set.
    defaults: dict[str, Any]
    # Empty for the CIFAR sets, which hold their own.
    class_names: list[str] = field(default_factory=list)


BUILTINS = {
    "cifar10": Builtin(
        "CIFAR10",
        "cifar-10-batches-py",
        (*(f"data_batch_{n}" for n in range(1, 6)), "test_batch", "batches.meta"),
        {"rgb_mean": (125.3, 123.0, 113.9), "rgb_std": (63.0, 62.1, 66.7)},
    ),
    "cifar100": Builtin(
        "CIFAR100",
        "cifar-100-python",
        ("train", "test", "meta"),
        {"rgb_mean": (129.3, 124.1, 112.4), "rgb_std": (68.2, 65.4, 70.4)},
    ),
    "mnist": Builtin(
        "MNIST",
        "MNIST/raw",
        _IDX_FILES,
        {"rgb_mean": (33.3,), "rgb_std": (78.6,), "fill_value": 0, "random_mirror": False},
        list("0123456789"),
    ),
    "fashion-mnist": Builtin(
        "FashionMNIST",
        "FashionMNIST/raw",
        _IDX_FILES,
        {"rgb_mean": (72.9,), "rgb_std": (90.0,), "fill_value": 0},
        _CLOTHES.split(","),
    ),
}


class Arrays(Source):
    def __init__(self, path: str, pixels: np.ndarray, labels: Any, class_names: list[str]) -> None:
        self.path, self.class_names, self._pixels = path, class_names, np.ascontiguousarray(pixels)
        self.labels = np.array(labels, np.int32)
        if self.labels.shape != pixels.shape[:1] or not 0 <= self.labels.min() <= self.labels.max() < len(
            class_names
        ):
            raise ValueError("the labels don't fit the images")

    def read(self, index: int) -> bytes:
        # Stored without compression, the bytes are the same with any version of zlib.
        return encode_png(self._pixels[index], 0)

    def picture(self, index: int) -> BasePicture:
        return Decoded(self._pixels[index])

    def describe(self, index: int) -> str:
        return f"{self.path}, image {index}"

    def keys(self) -> np.ndarray:
        return np.arange(len(self), dtype=np.uint32)


def _content(path: Path) -> bytes:
    with gzip.open(path) if path.suffix == ".gz" else open(path, "rb") as file:
        return file.read(MAX_FILE_BYTES)


def _idx_array(path: Path) -> np.ndarray:
    data = _content(path)
    shape = struct.unpack_from(f">{data[3]}I", data, 4)
    return np.frombuffer(data, np.uint8, math.prod(shape), 4 + 4 * len(shape)).reshape(shape)


def _cifar_fields(path: Path) -> dict[str, list[Any]]:
    """The numbers and strings after each key of a pickled dictionary. Nothing in the file is built or run."""
    fields: dict[str, list[Any]] = {}
    values: list[Any] = []
    for opcode, value, _ in pickletools.genops(io.BytesIO(_content(path))):
        if any(word in opcode.name for word in ("INT", "STRING", "BYTES", "UNICODE")):
            value = value.decode("latin-1") if isinstance(value, bytes) else value
            if value in _CIFAR_KEYS:
                values = fields.setdefault(value, [])
            else:
                values.append(value)
    return fields


def _cifar(path: str, files: list[Path], names: list[str]) -> Arrays:
    pixels, labels = [], []
    for fields in map(_cifar_fields, files):
        planes = max((value for value in fields["data"] if isinstance(value, str)), key=len).encode("latin-1")
        pixels.append(np.frombuffer(planes, np.uint8).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
        labels += fields.get("fine_labels") or fields["labels"]
    return Arrays(path, np.concatenate(pixels), labels, names)


def _find(builtin: Builtin, root: Path) -> list[Path] | None:
    for folder in (root / builtin.subfolder, root):
        choices = [
            [p for p in (folder / name, folder / f"{name}.gz") if p.is_file()] for name in builtin.files
        ]
        if all(choices):
            return [paths[0] for paths in choices]
    return None


def _download(builtin: Builtin, root: Path) -> None:
    """Into a folder of its own and then into place, so that a broken download never looks whole."""
    from torchvision import datasets

    # Constructing torchvision's data set would unpickle its files, so only its addresses are used.
    published, partial = (
        getattr(datasets, builtin.torchvision_name),
        root / f".{builtin.torchvision_name}.partial",
    )
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(DOWNLOAD_TIMEOUT_S)
    try:
        if builtin.class_names:
            for mirror in published.mirrors:
                with contextlib.suppress(*([] if mirror == published.mirrors[-1] else DOWNLOAD_ERRORS)):
                    for name, md5 in published.resources:
                        datasets.utils.download_url(mirror + name, partial / builtin.subfolder, name, md5)
                    break
        else:
            datasets.utils.download_and_extract_archive(
                published.url, partial, md5=published.tgz_md5, remove_finished=True
            )
    finally:
        socket.setdefaulttimeout(timeout)
    (root / builtin.subfolder).mkdir(parents=True, exist_ok=True)
    for file in (partial / builtin.subfolder).iterdir():
        file.replace(root / builtin.subfolder / file.name)
    with contextlib.suppress(OSError):
        os.removedirs(partial / builtin.subfolder)


def open_builtin(name: str, folder: str) -> tuple[Source, Source]:
    """The training set and the test set."""
    builtin, root = BUILTINS[name], Path(folder) if folder else cache_folder("datasets")
    if not (files := _find(builtin, root)):
        try:
            root.mkdir(parents=True, exist_ok=True)
            with FileLock(root / ".download.lock"):
                if not _find(builtin, root):
                    _download(builtin, root)
        except DOWNLOAD_ERRORS as error:
            raise InputError(
                f"{name} is not in {root}, and downloading it failed: {error}. Run this once on a machine with a "
                f"network, or give --data-dir, a folder with {builtin.files[0]} and the other files."
            ) from None
        files = _find(builtin, root) or []
    train, test = f"{name}'s training set", f"{name}'s test set"
    try:
        if names := builtin.class_names:
            images, labels, test_images, test_labels = map(_idx_array, files)
            return (
                Arrays(train, images[:, :, :, None], labels, names),
                Arrays(test, test_images[:, :, :, None], test_labels, names),
            )
        meta = _cifar_fields(files[-1])
        names = list(map(str, meta.get("fine_label_names") or meta["label_names"]))
        return _cifar(train, files[:-2], names), _cifar(test, files[-2:-1], names)
    except (OSError, EOFError, ValueError, LookupError, OverflowError, struct.error, zlib.error) as error:
        raise InputError(
            f"the files of {name} in {root} are damaged ({error}). Remove them and try again."
        ) from None
