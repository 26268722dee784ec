"""Encoded bytes to upright pixels, decoding no more than a crop needs.

The resize rule: shrink a crop by the largest power of two that leaves it no smaller than the output (in the
DCT for JPEG, else by averaging), then resize bilinearly. That keeps aliasing low at bilinear's price.
"""

import contextlib
import io
import warnings
from abc import ABC, abstractmethod
from typing import NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps

from paceline.data import jpeg
from paceline.errors import InputError

RESIZE_RULE = "halve-then-bilinear"
MAX_PIXELS = 300_000_000
MAX_SHRINK = 8
# Pillow would also hand some formats, such as EPS, to outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM")
LOSSLESS = ("PNG", "BMP", "GIF", "TIFF", "PPM")
HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")

# The loader's threads are the parallelism; OpenCV's own pool would only compete with them.
cv2.setNumThreads(0)
# Pillow's own limit is below a phone's 200 megapixels. MAX_PIXELS is checked instead.
Image.MAX_IMAGE_PIXELS = None
# These are about broken metadata, and don't say in which file.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.")


class DamagedImage(Exception):
    """The bytes can't be decoded. The message says why."""


def reason_for(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int


def halvings(rows: int, columns: int, height: int, width: int) -> int:
    """The largest power of two by which rows x columns can shrink and still cover height x width."""
    return (
        1
        if rows < 2 * height or columns < 2 * width
        else 1 << min(rows // height, columns // width).bit_length() - 1
    )


def resize_into(pixels: np.ndarray, out: np.ndarray) -> None:
    height, width, _ = out.shape
    rows, columns = pixels.shape[:2]
    if rows == height and columns == width:
        out[:] = pixels.reshape(out.shape)
        return
    if (factor := halvings(rows, columns, height, width)) > 1:
        pixels = cv2.resize(pixels, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA)
    cv2.resize(pixels, (width, height), out)


class BasePicture(ABC):
    """An image whose upright size is known. Its methods raise DamagedImage."""

    height: int
    width: int
    # Whether `decode` heeds its `shrink`.
    scales = False

    @abstractmethod
    def decode(self, shrink: int, grey: bool, bottom: int) -> np.ndarray:
        """(rows, columns, channels) at 1/shrink of the size. Rows from `bottom` down may be left out."""

    def render(self, box: Box, out: np.ndarray) -> None:
        """Resize this part of the image into `out`, a contiguous uint8 array (height, width, 1 or 3)."""
        top, left, rows, columns = box
        height, width, channels = out.shape
        shrink = min(MAX_SHRINK, halvings(rows, columns, height, width)) if self.scales else 1
        pixels = self.decode(shrink, channels == 1, top + rows)
        if shrink > 1:
            top, left, rows, columns = (
                top // shrink,
                left // shrink,
                -(-rows // shrink),
                -(-columns // shrink),
            )
        resize_into(pixels[top : top + rows, left : left + columns], out)

    def resized(self, height: int, width: int, channels: int, box: Box | None = None) -> np.ndarray:
        out = np.empty((height, width, channels), np.uint8)
        self.render(box or Box(0, 0, self.height, self.width), out)
        return out


class Decoded(BasePicture):
    """Pixels that are in memory already, as (height, width, 1 or 3)."""

    def __init__(self, pixels: np.ndarray) -> None:
        self._pixels = pixels
        self.height, self.width, self._channels = pixels.shape

    def decode(self, shrink: int, grey: bool, bottom: int) -> np.ndarray:
        if grey == (self._channels == 1):
            return self._pixels
        return np.atleast_3d(cv2.cvtColor(self._pixels, cv2.COLOR_RGB2GRAY if grey else cv2.COLOR_GRAY2RGB))


class Picture(BasePicture):
    """An encoded image, recognised by its content. Constructing one reads the header."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._image: Image.Image | None = None
        # Set for the JPEG files that take the fast path.
        self.frame = jpeg.plain_frame(data)
        if self.frame:
            _, self.height, self.width, self.is_grey = self.frame
            self.format, self.scales = "JPEG", True
            self._check_size(self.width, self.height)
        else:
            self._image = self._open_with_pillow()

    def _check_size(self, width: int, height: int) -> None:
        if not 0 < width * height <= MAX_PIXELS:
            raise DamagedImage(f"its size, {width} x {height}, is not within 1 to {MAX_PIXELS:,} pixels")
        # Even a blank JPEG takes a bit for each block of 64 pixels.
        if self.scales and width * height > 512 * len(self._data):
            raise DamagedImage(f"it has too few bytes for its stated size, {width} x {height}")

    def _open_with_pillow(self) -> Image.Image:
        formats = heic_formats() if _is_heic(self._data) else FORMATS
        try:
            image = Image.open(io.BytesIO(self._data), formats=formats)
            self.format, self.scales = image.format or "", image.format in ("JPEG", "MPO")
            self._check_size(*image.size)
            # Pillow gives a TIFF's size already upright.
            turned = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation)
        except Image.UnidentifiedImageError:
            raise DamagedImage("it is not in a known image format" if self._data else "it is empty") from None
        except Exception as error:  # Pillow's plugins raise many kinds.
            raise DamagedImage(str(error)) from None
        self.width, self.height = image.size[:: -1 if turned in (5, 6, 7, 8) else 1]
        self.is_grey = image.mode[0] in "1LIF" and image.mode != "LAB"
        return image

    def decode(self, shrink: int, grey: bool, bottom: int) -> np.ndarray:
        if self.frame:
            # libjpeg-turbo's simple interface refuses some rare kinds of subsampling, which Pillow reads.
            try:
                return jpeg.decode(self._data, self.frame, shrink, grey, bottom)
            except ValueError:
                pass
        # Decoding changes Pillow's image, so each one serves once.
        image, self._image = self._image or self._open_with_pillow(), None
        try:
            return np.atleast_3d(pixels_of(image, shrink, grey))
        except Exception as error:
            raise DamagedImage(str(error)) from None


def _is_heic(data: bytes) -> bool:
    return data[4:8] == b"ftyp" and data[8:12] in HEIC_BRANDS and b"avif" not in data[12:40]


def heic_formats() -> tuple[str, ...]:
    try:
        import pillow_heif
    except ImportError:
        raise InputError("HEIC photos need an extra: pip install pillow-heif") from None
    if "HEIF" not in Image.OPEN:
        pillow_heif.register_heif_opener(decode_threads=1)
    return ("HEIF",)


def pixels_of(image: Image.Image, shrink: int, grey: bool) -> np.ndarray:
    if shrink > 1:
        image.draft(None, (image.width // shrink, image.height // shrink))
    image.load()
    # Pillow turns the image first, and may then fail to write odd EXIF data back.
    with contextlib.suppress(TypeError, ValueError, ZeroDivisionError):
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode[0] in "IF":
        # Converting would clip 16-bit values at 255, and make floats of 0 to 1 black.
        values = np.nan_to_num(np.asarray(image))
        scale = 1 / 256 if image.mode != "F" else 255.99 if values.max() <= 1 else 1
        image = Image.fromarray((values * np.float32(scale)).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    mode = "L" if grey else "RGB"
    return np.asarray(image if image.mode == mode else image.convert(mode))


def encode_png(pixels: np.ndarray, level: int = 3) -> bytes:
    ordered = pixels if pixels.shape[2] == 1 else cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
    return cv2.imencode(".png", ordered, [cv2.IMWRITE_PNG_COMPRESSION, level])[1].tobytes()
