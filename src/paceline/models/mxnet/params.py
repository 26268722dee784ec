"""MXNet's `.params` file: a list of arrays, then a list of their names. It has no checksum."""

import math
import os
import struct
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch

from paceline.errors import InputError
from paceline.models.saved import Damaged

LIST_MAGIC = 0x112
WITHOUT_STORAGE = 0xF993FAC8
WITH_STORAGE = (0xF993FAC9, 0xF993FACA)
DTYPES = dict(enumerate(("<f4", "<f8", "<f2", "u1", "<i4", "i1", "<i8")))
MAX_ARRAYS = 100_000
MAX_AXES = 8


class _Reader:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file = path, file
        self.left = os.fstat(file.fileno()).st_size

    def expect(self, condition: object, otherwise: str) -> None:
        if not condition:
            raise Damaged(self._path, otherwise)

    def take(self, size: int) -> bytearray:
        # Checked first, so that a wrong size allocates nothing.
        self.expect(size <= self.left, "it ends too soon")
        self.left -= size
        data = bytearray(size)
        self.expect(self._file.readinto(data) == size, "it ends too soon")  # type: ignore[attr-defined]
        return data

    def numbers(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(f"<{layout}", self.take(struct.calcsize(f"<{layout}")))

    def number(self, layout: str) -> int:
        return self.numbers(layout)[0]

    def array(self) -> torch.Tensor:
        mark = self.number("I")
        if mark in WITH_STORAGE:
            self.expect(self.number("i") == 0, "an array is sparse, or of no known kind")
        # The oldest form has no mark: it starts with the number of axes, and their sizes are narrower.
        axes, size = (self.number("i"), "q") if mark in (*WITH_STORAGE, WITHOUT_STORAGE) else (mark, "I")
        self.expect(0 < axes <= MAX_AXES, f"an array has {axes} axes")
        shape = self.numbers(size * axes)
        self.expect(min(shape) > 0, f"an array has the shape {shape}")
        _device_type, _device, code = self.numbers("iii")
        self.expect(code in DTYPES, f"an array has the unknown type {code}")
        dtype = np.dtype(DTYPES[code])
        values = np.frombuffer(self.take(math.prod(shape) * dtype.itemsize), dtype)
        return torch.from_numpy(values.reshape(shape))

    def name(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace").removeprefix("arg:").removeprefix("aux:")


def read_params(path: Path) -> dict[str, torch.Tensor]:
    """The arrays by name, without `arg:` or `aux:` in front."""
    try:
        with open(path, "rb") as file:
            reader = _Reader(path, file)
            reader.expect(reader.number("Q") == LIST_MAGIC, "it doesn't start as MXNet's .params files do")
            _reserved, count = reader.numbers("QQ")
            reader.expect(count <= MAX_ARRAYS, f"it claims {count:,} arrays, and the limit is {MAX_ARRAYS:,}")
            arrays = [reader.array() for _ in range(count)]
            reader.expect(reader.number("Q") == count, "its arrays don't each have a name")
            named = {reader.name(): array for array in arrays}
            reader.expect(len(named) == count, "two arrays have the same name")
            reader.expect(reader.left == 0, "it goes on after its last name")
            return named
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}. Check the path.") from None
