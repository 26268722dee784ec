import io
import random

import cv2
import numpy as np
import pytest
from helpers import encode
from PIL import Image

from paceline.data.decode import Box, DamagedImage, Picture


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
