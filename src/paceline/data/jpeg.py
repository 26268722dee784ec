"""The fast path: ordinary JPEG files, through libjpeg-turbo."""

import struct

import numpy as np
import simplejpeg

MAX_SIDE = 65500
_SIZE = struct.Struct(">HH")
# Where the file states its size; the height; the width; and whether it is grey.
Frame = tuple[int, int, int, bool]


def _is_upright(data: bytes, tiff: int) -> bool:
    """Whether EXIF data asks for no turn. Pillow's parser would hold the GIL twenty times as long."""
    order = "<" if data[tiff : tiff + 2] == b"II" else ">"
    try:
        table = tiff + struct.unpack_from(f"{order}I", data, tiff + 4)[0]
        [count] = struct.unpack_from(f"{order}H", data, table)
        entries = struct.iter_unpack(f"{order}H6xH2x", data[table + 2 : table + 2 + 12 * count])
        return all(value == 1 for tag, value in entries if tag == 0x0112)
    except struct.error:
        return False


def plain_frame(data: bytes) -> Frame | None:
    """The frame of a JPEG that is whole, upright, 8-bit, and colour or grey. None for anything else."""
    at, end = 2, len(data) - 10 if data[:2] == b"\xff\xd8" else 0
    while at < end and data[at] == 0xFF:
        marker = data[at + 1]
        if 0xC0 <= marker <= 0xC2:
            if data[at + 4] != 8 or data[at + 9] not in (1, 3) or data.rfind(b"\xff\xd9", at) < 0:
                return None
            height, width = _SIZE.unpack_from(data, at + 5)
            return at + 5, height, width, data[at + 9] == 1
        if marker == 0xE1 and data.startswith(b"Exif", at + 4) and not _is_upright(data, at + 10):
            return None
        at += 2 + (data[at + 2] << 8 | data[at + 3])
    return None


def decode(
    data: bytes, frame: Frame, shrink: int, grey: bool, bottom: int, rough: bool = False
) -> np.ndarray:
    """`rough` trades the last bit of precision for speed. Raises ValueError."""
    at, height, width, _ = frame
    stream: bytes | bytearray = data
    # Entropy decoding is most of the cost and runs from the top down, so a frame that claims to end just
    # below the crop saves the rest. The margin keeps the chroma of the crop's last row as it was.
    if bottom + 3 * shrink < height:
        height, stream = bottom + 3 * shrink, bytearray(data)
        _SIZE.pack_into(stream, at, height, width)
    rows, columns = (-(-height // shrink), -(-width // shrink)) if shrink > 1 else (0, 0)
    return simplejpeg.decode_jpeg(
        stream, "gray" if grey else "rgb", rough, rough, rows, columns, shrink, strict=False
    )


def flaw(data: bytes) -> str:
    """What is wrong inside a file that still decodes, if that spoils its pixels."""
    try:
        simplejpeg.decode_jpeg(data, "gray", min_height=1, min_width=1, min_factor=8)
    except ValueError as error:
        if any(words in str(error).lower() for words in ("premature end", "bad huffman", "instead of rst")):
            return str(error)
    return ""


def encode(pixels: np.ndarray, quality: int) -> bytes:
    if pixels.shape[2] == 1:
        return simplejpeg.encode_jpeg(pixels, quality, "gray", "Gray")
    return simplejpeg.encode_jpeg(pixels, quality, "rgb", "420")
