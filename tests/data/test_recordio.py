import hashlib
import json
import random
import shutil

import numpy as np
import pytest
from helpers import FIXTURES, make_rec

from paceline.data.decode import Box, Picture
from paceline.data.recordio import MAGIC, encode_record
from paceline.data.source import open_source
from paceline.errors import InputError


@pytest.mark.parametrize("with_index", [True, False])
@pytest.mark.parametrize("folder", sorted(FIXTURES.glob("rec_*")), ids=lambda folder: folder.name)
def test_files_written_by_mxnet(folder, with_index, tmp_path):
    expected = [
        r
        for r in json.loads((folder / "expected.json").read_text())["records"]
        if r["payload_bytes"] or not r["flag"]
    ]
    [path] = folder.glob("*.rec")
    source = open_source(shutil.copy(path, tmp_path), str(path.with_suffix(".idx")) if with_index else "")
    assert source.labels.tolist() == [np.ravel(record["label"])[0] for record in expected]
    for index, record in enumerate(expected):
        assert hashlib.sha256(source.read(index)).hexdigest() == record["payload_sha256"]
        if "shape_hwc" in record:
            picture, pixels = Picture(source.read(index)), np.empty(record["shape_hwc"], np.uint8)
            assert [picture.height, picture.width] == record["shape_hwc"][:2]
            picture.render(Box(0, 0, picture.height, picture.width), pixels)
            assert pixels.mean((0, 1)) == pytest.approx(record["mean_rgb"], abs=0.01)
            if "rgb_pixels_sha256" in record:
                assert hashlib.sha256(pixels).hexdigest() == record["rgb_pixels_sha256"]


def test_writer_gives_mxnets_bytes():
    path = FIXTURES / "rec_basic/data.rec"
    source, records = (
        open_source(str(path)),
        json.loads(path.with_name("expected.json").read_text())["records"],
    )
    packed = b"".join(encode_record(r["key"], r["label"], source.read(i)) for i, r in enumerate(records))
    assert packed == path.read_bytes()


def test_any_payload_comes_back(tmp_path):
    rng = random.Random(0)
    pieces = [MAGIC, MAGIC, b"abcd", b"x", b"yz", b""]
    payloads = [b"".join(rng.choices(pieces, k=rng.randrange(8))) for _ in range(300)]
    (tmp_path / "a.rec").write_bytes(b"".join(encode_record(n, n, data) for n, data in enumerate(payloads)))
    source = open_source(str(tmp_path / "a.rec"))
    assert [source.read(index) for index in range(len(source))] == payloads


def test_every_truncation_is_noticed(tmp_path):
    whole = (FIXTURES / "rec_multipart/data.rec").read_bytes()
    for size in range(1, len(whole) - 3):
        (tmp_path / f"{size}.rec").write_bytes(whole[:size])
        with pytest.raises(InputError, match="truncated"):
            open_source(str(tmp_path / f"{size}.rec"), str(FIXTURES / "rec_multipart/data.idx"))


def test_corruption_gives_a_message_or_a_source(tmp_path):
    rng, whole, refused = random.Random(0), (FIXTURES / "rec_multipart/data.rec").read_bytes(), 0
    for case in range(500):
        data = bytearray(whole)
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(400)] = rng.randrange(256)
        (tmp_path / f"{case}.rec").write_bytes(data)
        try:
            source = open_source(str(tmp_path / f"{case}.rec"))
            assert sum(len(source.read(index)) for index in range(len(source))) < len(whole)
        except InputError:
            refused += 1
    assert 100 < refused < 500


@pytest.mark.parametrize("label", [-1, 0.5, 1e9])
def test_labels_that_are_no_class(tmp_path, label):
    with pytest.raises(InputError, match=r"image 1 .* out of range"):
        open_source(str(make_rec(tmp_path / "a.rec", [0, label])))


def test_wrong_index(tmp_path):
    path = make_rec(tmp_path / "a.rec", [0, 1, 2], index=True)
    with pytest.raises(InputError, match="not the index of"):
        open_source(str(path), str(FIXTURES / "rec_basic/data.idx"))
    with pytest.raises(InputError, match="not an index"):
        open_source(str(path), str(FIXTURES / "rec_basic/data.lst"))
    lines = path.with_suffix(".idx").read_text().splitlines()
    path.with_suffix(".idx").write_text("\r\n\r\n".join(reversed(lines)))
    assert len(open_source(str(path))) == 3
