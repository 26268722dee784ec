import io
import random
import struct
import sys
import tracemalloc

import cv2
import numpy as np
import pytest
from helpers import encode
from PIL import Image

from paceline.data.decode import Box, DamagedImage, Picture
from paceline.errors import InputError


def smooth(height, width, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), np.uint8)
    return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)


def render(data, box=None, size=None):
    picture = Picture(data)
    box = box or Box(0, 0, picture.height, picture.width)
    out = np.empty((*(size or box[2:]), 3), np.uint8)
    picture.render(box, out)
    return out


@pytest.mark.parametrize(
    "options", [{"subsampling": 0}, {"subsampling": 2}, {"progressive": True}, {"restart_marker_rows": 1}]
)
def test_stopping_below_the_crop_changes_no_pixel(options):
    rng = random.Random(0)
    data = encode(np.random.default_rng(0).integers(0, 256, (97, 61, 3), np.uint8), "JPEG", **options)
    whole = np.asarray(Image.open(io.BytesIO(data)))
    for _ in range(60):
        top, left = rng.randrange(90), rng.randrange(50)
        box = Box(top, left, rng.randint(1, 97 - top), rng.randint(1, 61 - left))
        assert np.array_equal(render(data, box), whole[top : top + box.height, left : left + box.width])


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "CMYK"])
def test_shrunk_crops_show_the_right_place(kind):
    rng, pixels = random.Random(0), smooth(611, 503)
    data = encode(Image.fromarray(pixels).convert("CMYK"), "JPEG") if kind == "CMYK" else encode(pixels, kind)
    for _ in range(40):
        top, left = rng.randrange(300), rng.randrange(200)
        box = Box(top, left, rng.randint(20, 611 - top), rng.randint(20, 503 - left))
        expected = Image.fromarray(pixels).resize(
            (20, 20), Image.BILINEAR, (left, top, left + box.width, top + box.height)
        )
        assert np.abs(render(data, box, (20, 20)) - np.asarray(expected, int)).mean() < 6


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_shrinking_does_not_alias(format):
    stripes = np.zeros((510, 510, 3), np.uint8)
    stripes[:, ::2] = 255
    assert np.abs(render(encode(stripes, format), size=(31, 31)) - 127.5).max() < 20


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_exif_rotation_is_applied_once(format):
    upright, exif = smooth(64, 40), Image.Exif()
    exif[0x0112] = 6
    pixels = render(
        encode(np.rot90(upright), format, exif=exif, quality=95)
        if format != "TIFF"
        else encode(np.rot90(upright), format, exif=exif)
    )
    assert pixels.shape == upright.shape and np.abs(pixels - upright.astype(int)).mean() < 6


def test_alpha_goes_on_white_and_16_bits_are_scaled():
    assert (render(encode(np.zeros((4, 4, 4), np.uint8))) == 255).all()
    assert (render(encode(np.full((4, 4), 0x8000, np.uint16))) == 128).all()


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_truncated_files_are_damaged(format):
    data = encode(smooth(64, 64), format)
    for size in (0, 3, 100, len(data) * 3 // 4):
        with pytest.raises(DamagedImage):
            render(data[:size])


def heic(pixels, **options):
    import pillow_heif

    buffer = io.BytesIO()
    pillow_heif.from_pillow(Image.fromarray(pixels)).save(buffer, quality=95, **options)
    return buffer.getvalue()


def ycck(pixels):
    import simplejpeg

    # Adobe's files hold the inks inverted.
    inks = 255 - np.asarray(Image.fromarray(pixels).convert("CMYK"))
    data = simplejpeg.encode_jpeg(inks, 95, "CMYK")
    assert simplejpeg.decode_jpeg_header(data)[2] == "YCCK"
    return data


ODD_FILES = {
    "cmyk": lambda p: encode(Image.fromarray(p).convert("CMYK"), "JPEG", quality=95),
    "ycck": ycck,
    "palette": lambda p: encode(Image.fromarray(p).quantize(256)),
    "progressive": lambda p: encode(p, "JPEG", progressive=True, quality=95),
    "rgb jpeg": lambda p: encode(p, "JPEG", keep_rgb=True, quality=95),
    "16-bit png": lambda p: cv2.imencode(".png", p[..., ::-1].astype(np.uint16) * 257)[1].tobytes(),
    "16-bit tiff": lambda p: cv2.imencode(".tiff", p[..., ::-1].astype(np.uint16) * 257)[1].tobytes(),
    "mpo": lambda p: encode(p, "MPO", save_all=True, append_images=[Image.fromarray(255 - p)], quality=95),
    "heic": heic,
} | {name: lambda p, name=name: encode(p, name) for name in ("WEBP", "BMP", "TIFF", "AVIF", "GIF")}


@pytest.mark.parametrize("kind", ODD_FILES)
def test_odd_files_give_the_same_picture_from_a_folder_and_a_pack(kind):
    from paceline.config.pack import from_command_line
    from paceline.data.pack import recode

    pixels = smooth(96, 128)
    data = ODD_FILES[kind](pixels)
    if kind in ("palette", "GIF"):
        # What 256 colours lose depends on Pillow's version, and is not ours to answer for.
        pixels = np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))
    for stored in (data, recode(data, from_command_line(["in", "out"]))):
        assert np.abs(render(stored) - pixels.astype(int)).mean() < 7


@pytest.mark.parametrize("format", ["JPEG", "AVIF", "HEIC"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_survives_packing(format, orientation):
    from paceline.config.pack import from_command_line
    from paceline.data.pack import recode

    stored, exif = smooth(64, 96), Image.Exif()
    exif[0x0112] = orientation
    upright = stored.swapaxes(0, 1) if orientation > 4 else stored
    upright = upright[
        :: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1
    ]
    data = (
        heic(stored, exif=exif.tobytes())
        if format == "HEIC"
        else encode(stored, format, exif=exif, quality=95)
    )
    for flags in ([], ["--pass-through"], ["--resize", "64"]):
        packed = recode(data, from_command_line(["in", "out", *flags]))
        assert np.abs(render(packed) - upright.astype(int)).mean() < 6


def test_heic_names_its_extra(monkeypatch):
    data = heic(smooth(64, 64))
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(InputError, match=r"pip install pillow-heif"):
        Picture(data)


def test_grey_and_tiny_jpegs():
    assert (render(encode(np.full((9, 9), 77, np.uint8), "JPEG", quality=100)) == 77).all()
    for height in range(1, 10):
        for width in (1, 2, 5, 17):
            data = encode(np.full((height, width, 3), 200, np.uint8), "JPEG")
            assert (render(data) == 200).all() and (render(data, size=(1, 1)) == 200).all()


def test_a_200_megapixel_photo_is_decoded_small():
    data = encode(Image.new("L", (16320, 12240), 90), "JPEG")
    tracemalloc.start()
    try:
        assert (render(data, size=(224, 224)) == 90).all()
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("side", "words"), [(60000, "300,000,000 pixels"), (16000, "too few bytes")])
def test_a_lying_size_is_refused_from_the_header(side, words):
    data = bytearray(encode(smooth(16, 16), "JPEG"))
    struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, side, side)
    with pytest.raises(DamagedImage, match=words):
        Picture(bytes(data))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_corrupted_files_decode_or_are_damaged(format):
    rng, exif, damaged = random.Random(0), Image.Exif(), 0
    exif[0x0112] = 1
    whole = encode(smooth(24, 24), format, exif=exif)
    for _ in range(400):
        data = bytearray(whole)
        for _ in range(3):
            data[rng.randrange(min(250, len(data)))] = rng.randrange(256)
        try:
            if (picture := Picture(bytes(data))).height * picture.width < 10**6:
                render(bytes(data), size=(8, 8))
        except DamagedImage:
            damaged += 1
    assert damaged > 10
