"""Finding the same picture in two sets, although it was saved again or resized."""

import hashlib
from typing import NamedTuple

import cv2
import numpy as np

from paceline.data import jpeg
from paceline.data.decode import MAX_SHRINK, DamagedImage, Picture, halvings

THUMB, GRID = 16, 5
# How far the thumbnails of one picture may differ, in levels.
MEAN_DIFFERENCE, MAX_DIFFERENCE = 2.5, 16
# An outline's least certain bits are tried both ways.
UNCERTAIN_BITS = 3
# Plain pictures all have the same outline, and comparing each with each would take quadratic time.
MAX_ALIKE = 64
_BITS = 1 << np.arange(GRID * GRID)


class Look(NamedTuple):
    size: tuple[int, int]
    format: str
    digest: bytes
    thumbnail: np.ndarray
    # A bit for each cell of a grid that is brighter than the mean; then the same with uncertain bits flipped.
    outlines: list[int]


def look_at(data: bytes) -> Look:
    """Decodes the whole image. Raises DamagedImage."""
    picture = Picture(data)
    if picture.frame and (flaw := jpeg.flaw(data)):
        raise DamagedImage(f"part of it decodes wrongly ({flaw})")
    shrink = min(MAX_SHRINK, halvings(picture.height, picture.width, 16 * THUMB, 16 * THUMB))
    pixels = picture.decode(shrink if picture.scales else 1, False, picture.height)
    digest = hashlib.blake2b(np.ascontiguousarray(pixels).data, digest_size=16).digest()
    thumbnail = cv2.resize(pixels, (THUMB, THUMB), interpolation=cv2.INTER_AREA)
    cells = cv2.resize(thumbnail, (GRID, GRID), interpolation=cv2.INTER_AREA).sum(2).ravel()
    contrast = cells - cells.mean()
    outlines = [int(_BITS[contrast > 0].sum())]
    for bit in _BITS[np.abs(contrast).argsort()[:UNCERTAIN_BITS]].tolist():
        outlines += [outline ^ bit for outline in outlines]
    return Look((picture.width, picture.height), picture.format, digest, thumbnail, outlines)


class Twins:
    """Remembers one set's images. `found` holds (searched image, remembered image, whether identical)."""

    def __init__(self) -> None:
        self.found: list[tuple[int, int, bool]] = []
        self._same: dict[bytes, int] = {}
        self._alike: dict[int, list[tuple[int, np.ndarray]]] = {}

    def remember(self, index: int, look: Look) -> None:
        self._same.setdefault(look.digest, index)
        # A flat thumbnail says nothing about the picture.
        if np.ptp(look.thumbnail, axis=(0, 1)).max() > 3 * MAX_DIFFERENCE:
            self._alike.setdefault(look.outlines[0], []).append((index, look.thumbnail))

    def search(self, index: int, look: Look) -> None:
        if look.digest in self._same:
            self.found.append((index, self._same[look.digest], True))
            return
        for outline in look.outlines:
            for other, thumbnail in self._alike.get(outline, [])[:MAX_ALIKE]:
                if (
                    cv2.norm(thumbnail, look.thumbnail, cv2.NORM_INF) <= MAX_DIFFERENCE
                    and cv2.norm(thumbnail, look.thumbnail, cv2.NORM_L1) <= MEAN_DIFFERENCE * thumbnail.size
                ):
                    self.found.append((index, other, False))
                    return
