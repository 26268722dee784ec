import hashlib
import json
import random
import shutil
import struct
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import FIXTURES, make_rec

from paceline.data import recordio, shards
from paceline.data.decode import Box, Picture
from paceline.data.formats import open_source
from paceline.data.order import epoch_order
from paceline.data.recordio import MAGIC, encode_record
from paceline.data.source import fingerprint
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
            if "mean_rgb" in record:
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
    for size in range(1, len(whole) - 3):
        with pytest.raises(InputError, match="truncated"):
            open_source(str(tmp_path / f"{size}.rec"), str(FIXTURES / "rec_multipart/data.idx"))


def test_corruption_gives_a_message_or_a_source(tmp_path):
    rng, whole, refused = random.Random(0), (FIXTURES / "rec_multipart/data.rec").read_bytes(), 0
    for case in range(500):
        data = bytearray(whole)
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(400)] = rng.randrange(256)
        (tmp_path / f"{case}.rec").write_bytes(data)
    for case in range(500):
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


def test_several_files_by_list_and_by_pattern(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "KEPT_OPEN", 2)
    files = [make_rec(tmp_path / f"p{n:02}.rec", [n, 0], seed=n, index=True) for n in range(3)]
    payloads = [open_source(str(file)).read(row) for file in files for row in (0, 1)]
    for text in (",".join(map(str, files)), ";".join(map(str, files)), "p*.rec", "p{00..02}.rec"):
        source = open_source(str(tmp_path / text))
        assert source.labels.tolist() == [0, 0, 1, 0, 2, 0]
        assert [source.read(index) for index in range(6)] == payloads
        assert "p02.rec, image 1" in source.describe(5)
    for text, words in [
        ("p{00..03}.rec", "p03.rec doesn't exist"),
        (f"p*.rec,{files[0]}", "twice"),
        ("", "pattern"),
    ]:
        with pytest.raises(InputError, match=words):
            open_source(str(tmp_path / text))


def test_files_with_different_class_lists_are_matched_by_name(tmp_path):
    for name, classes in (("a", "cat\ndog"), ("b", "ant\ncat")):
        make_rec(tmp_path / f"{name}.rec", [0, 1])
        (tmp_path / f"{name}.classes.txt").write_text(classes)
    source = open_source(str(tmp_path / "*.rec"))
    assert [source.class_names[label] for label in source.labels] == ["cat", "dog", "ant", "cat"]
    make_rec(tmp_path / "c.rec", [0])
    with pytest.raises(InputError, match="only one of"):
        open_source(str(tmp_path / "*.rec"))


@pytest.mark.parametrize("home_is_writable", [True, False])
def test_the_index_is_built_once_and_again_after_a_change(tmp_path, monkeypatch, home_is_writable):
    path, walks, walk = str(make_rec(tmp_path / "a.rec", [0, 1, 2])), [], recordio._walk
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ("cache" if home_is_writable else "a.rec")))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(recordio, "_walk", lambda *span: walks.append(span) or walk(*span))
    with ThreadPoolExecutor(4) as pool:
        assert [len(source) for source in pool.map(open_source, [path] * 4)] == [3] * 4
    assert len(walks) == 1
    with open(path, "r+b") as file:
        file.seek(12)
        file.write(struct.pack("<f", 2))
    assert open_source(path).labels.tolist() == [2, 1, 2]
    [kept] = tmp_path.rglob("*.npy")
    kept.write_bytes(kept.read_bytes()[:-5])
    assert open_source(path).labels.tolist() == [2, 1, 2] and len(walks) == 3


def test_large_records_are_indexed_in_parallel_with_the_same_result(tmp_path):
    path = make_rec(tmp_path / "a.rec", [n % 3 for n in range(40)], size=(90, 90), index=True)
    assert path.stat().st_size > 40 * recordio.LARGE_RECORD
    assert fingerprint(open_source(str(path))) == fingerprint(
        open_source(shutil.copy(path, f"{tmp_path}/b.rec"))
    )
    lines = path.with_suffix(".idx").read_text().splitlines()
    path.with_suffix(".idx").write_text("\n".join(lines[:7] + lines[8:]))
    with pytest.raises(InputError, match="not the index"):
        open_source(str(path))


def test_memory_per_record_and_a_lying_length(tmp_path):
    count, path = 400_000, tmp_path / "a.rec"
    path.write_bytes(encode_record(0, 1, b"data") * count)
    open_source(str(path))
    (tmp_path / "lie.rec").write_bytes(MAGIC + struct.pack("<I", 2**29 - 1) + bytes(100))
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="truncated"):
            open_source(str(tmp_path / "lie.rec"))
        source = open_source(str(path))
        epoch_order(0, 0, len(source), len(source))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    # The index is mapped, and adds 20.
    assert peak < 18 * count


def test_a_corrupted_index_gives_a_message_or_the_right_source(tmp_path):
    rng, path = random.Random(0), make_rec(tmp_path / "a.rec", [0, 1, 2], index=True)
    whole, refused = path.with_suffix(".idx").read_bytes(), 0
    for case in range(200):
        at = rng.randrange(len(whole))
        junk = rng.choice([b"\xff", b"\0", b"-", b"9" * 30, b"\n", b" ", b"#", b"1e3", b".", b"7", b""])
        (tmp_path / f"{case}.idx").write_bytes(
            whole[:at] + junk + whole[at + rng.randrange(30) ** 3 // 2000 :]
        )
    for case in range(200):
        try:
            assert open_source(str(path), str(tmp_path / f"{case}.idx")).labels.tolist() == [0, 1, 2]
        except InputError:
            refused += 1
    assert 50 < refused < 200
