"""Encoded bytes to upright pixels, decoding no more than a crop needs.

The resize rule: shrink a crop by the largest power of two that leaves it no smaller than the output (in the
DCT for JPEG, else by averaging), then resize bilinearly. That keeps aliasing low at bilinear's price.
"""

import io
import struct
from typing import NamedTuple

import cv2
import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageOps

RESIZE_RULE = "halve-then-bilinear"
MAX_PIXELS = 300_000_000
# Pillow would also hand some formats, such as EPS, to outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM")

# The loader's threads are the parallelism; OpenCV's own pool would only compete with them.
cv2.setNumThreads(0)
# Pillow's own limit is below a phone's 200 megapixels. MAX_PIXELS is checked instead.
Image.MAX_IMAGE_PIXELS = None


class DamagedImage(Exception):
    """The bytes can't be decoded. The message says why."""


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int


def _halvings(box: Box, height: int, width: int) -> int:
    """The largest power of two by which the box can shrink and still cover the output."""
    return 1 << max(0, min(box.height // height, box.width // width).bit_length() - 1)


def _cut_out(pixels: np.ndarray, box: Box, shrunk: int) -> np.ndarray:
    top, left = box.top // shrunk, box.left // shrunk
    return pixels[top : top - (-box.height // shrunk), left : left - (-box.width // shrunk)]


def resize_into(pixels: np.ndarray, out: np.ndarray) -> None:
    height, width = out.shape[:2]
    if pixels.shape[:2] == (height, width):
        out[:] = pixels.reshape(out.shape)
        return
    factor = _halvings(Box(0, 0, *pixels.shape[:2]), height, width)
    if factor > 1:
        pixels = cv2.resize(pixels, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA)
    cv2.resize(pixels, (width, height), out, interpolation=cv2.INTER_LINEAR)


def _plain_jpeg_frame(data: bytes) -> int | None:
    """Where a JPEG states its height and width, if it is whole, upright, 8-bit, and colour or grey."""
    at = 2
    while at + 10 < len(data) and data[at] == 0xFF:
        marker, length = data[at + 1], data[at + 2] << 8 | data[at + 3]
        if 0xC0 <= marker <= 0xC2:
            is_plain = data[at + 4] == 8 and data[at + 9] in (1, 3)
            return at + 5 if is_plain and data.rfind(b"\xff\xd9", at) > 0 else None
        if marker == 0xE1 and data.startswith(b"Exif", at + 4):
            exif = Image.Exif()
            exif.load(data[at + 4 : at + 2 + length])
            if exif.get(ExifTags.Base.Orientation, 1) != 1:
                return None
        at += 2 + length
    return None


class Picture:
    """An encoded image whose upright size is known. Raises DamagedImage, as does `render`."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._frame = None
        try:
            if data.startswith(b"\xff\xd8"):
                self._frame = _plain_jpeg_frame(data)
        except (SyntaxError, ValueError, struct.error):
            pass  # Broken EXIF data doesn't spoil the pixels, and Pillow copes with it.
        if self._frame:
            self.height, self.width = struct.unpack_from(">HH", data, self._frame)
            self._check_size(self.width, self.height)
        else:
            self._open_with_pillow()

    @staticmethod
    def _check_size(width: int, height: int) -> None:
        if not 0 < width * height <= MAX_PIXELS:
            raise DamagedImage(f"its size, {width} x {height}, is not within 1 to {MAX_PIXELS:,} pixels")

    def _open_with_pillow(self) -> None:
        try:
            self._image = Image.open(io.BytesIO(self._data), formats=FORMATS)
            self._check_size(*self._image.size)
            # Pillow gives a TIFF's size already upright.
            turned = self._image.format != "TIFF" and self._image.getexif().get(ExifTags.Base.Orientation)
        except Image.UnidentifiedImageError:
            raise DamagedImage("it is not in a known image format") from None
        except Exception as error:  # Pillow's plugins raise many kinds.
            raise DamagedImage(str(error)) from None
        self.width, self.height = self._image.size[:: -1 if turned in (5, 6, 7, 8) else 1]

    def render(self, box: Box, out: np.ndarray) -> None:
        """Resize this part of the image into `out`, a contiguous uint8 array (height, width, 1 or 3)."""
        shrink, grey = min(8, _halvings(box, *out.shape[:2])), out.shape[2] == 1
        try:
            if self._frame:
                pixels = self._decode_jpeg(self._frame, box.top + box.height, shrink, grey)
            else:
                pixels = self._decode_with_pillow(shrink, grey)
        except Exception as error:
            raise DamagedImage(str(error)) from None
        resize_into(_cut_out(pixels, box, 1 if pixels.shape[1] == self.width else shrink), out)

    def _decode_jpeg(self, frame: int, bottom: int, shrink: int, grey: bool) -> np.ndarray:
        # Entropy decoding is most of the cost and runs from the top down, so a frame that claims to end just
        # below the crop saves the rest. The margin keeps the chroma of the crop's last row as it was.
        height = min(self.height, bottom + 3 * shrink)
        data = bytearray(self._data)
        struct.pack_into(">H", data, frame, height)
        return simplejpeg.decode_jpeg(
            data,
            "gray" if grey else "rgb",
            min_height=-(-height // shrink),
            min_width=-(-self.width // shrink),
            min_factor=shrink,
            strict=False,
        )

    def _decode_with_pillow(self, shrink: int, grey: bool) -> np.ndarray:
        image: Image.Image = self._image
        if shrink > 1:
            image.draft(None, (image.width // shrink, image.height // shrink))
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):
            # Converting would clip 16-bit values at 255.
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return np.asarray(image.convert("L" if grey else "RGB"))
