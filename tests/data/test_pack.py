import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from helpers import FIXTURES, PACELINE, Job, encode, make_folders, noisy, paceline, wait_until

from paceline.config.pack import from_command_line
from paceline.data.decode import Picture
from paceline.data.formats import open_source
from paceline.data.pack import pack as pack_with
from paceline.errors import InputError

IMAGES = FIXTURES / "rec_basic/images"


def pack(*arguments):
    lines = []
    pack_with(from_command_line(list(map(str, arguments))), lines.append)
    return "\n".join(lines)


def pictures(path):
    source = open_source(str(path))
    return [source.picture(index) for index in range(len(source))]


def by_class(path):
    source = open_source(str(path))
    whole = (p.resized(p.height, p.width, 3).tobytes() for p in pictures(path))
    return sorted(zip((source.class_names[label] for label in source.labels), whole, strict=True))


def test_the_list_is_im2recs_and_torch_is_not_imported(tmp_path):
    code = "import sys; from paceline.cli import dispatch; dispatch(sys.argv[1:]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, "pack", "--recursive", IMAGES, tmp_path / "a"], check=True)
    assert (tmp_path / "a.lst").read_text() == (FIXTURES / "rec_basic/data.lst").read_text()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.classes.txt", "a.idx", "a.lst", "a.rec"]
    assert by_class(tmp_path / "a.rec") == by_class(IMAGES)


def test_by_default_no_pixel_changes_and_an_empty_class_keeps_its_place(tmp_path):
    root = make_folders(tmp_path / "data", 3, ["blue", "red"])
    (root / "green").mkdir()
    pack(root, tmp_path / "out/a")
    assert by_class(tmp_path / "out/a.rec") == by_class(root)
    assert set(open_source(str(tmp_path / "out/a.rec")).labels) == {0, 2}


def test_array_labels_resize_and_crop_agree_with_im2rec(tmp_path):
    theirs = FIXTURES / "rec_array_labels"
    pack(
        IMAGES,
        tmp_path / "a",
        "--labels",
        theirs / "data.lst",
        "--pack-label",
        "--resize",
        32,
        "--center-crop",
    )
    assert (tmp_path / "a.lst").read_text() == (theirs / "data.lst").read_text()
    assert (tmp_path / "a.rec").read_bytes()[8:44] == (theirs / "data.rec").read_bytes()[8:44]
    for ours, other in zip(pictures(tmp_path / "a.rec"), pictures(theirs / "data.rec"), strict=True):
        assert (ours.height, ours.width) == (32, 32)
        assert np.abs(ours.resized(32, 32, 3) - other.resized(32, 32, 3).astype(int)).mean() < 2


def test_encodings(tmp_path):
    root = make_folders(tmp_path / "data", 1, size=(30, 47))
    for name, flags in enumerate(["--resize 20 --color 0", "--encoding png", "--quality 5", "--quality 99"]):
        pack(root, tmp_path / str(name), *flags.split())
    grey, png, low, high = (tmp_path / f"{name}.rec" for name in range(4))
    assert [(p.format, p.height, p.width, p.is_grey) for p in pictures(grey)] == [("JPEG", 20, 31, True)] * 3
    assert by_class(png) == by_class(root) and low.stat().st_size < high.stat().st_size / 2
    pack(root, tmp_path / "same", "--pass-through", "--no-shuffle")
    assert open_source(str(tmp_path / "same.rec")).read(0) == (root / "blue/0.png").read_bytes()
    pack(high, tmp_path / "again", "--resize", 8)
    assert Picture(open_source(str(tmp_path / "again.rec")).read(0)).height == 8


def test_lists_first_then_an_edit_then_the_pack(tmp_path):
    pack(IMAGES, tmp_path / "a", "--list", "--chunks", 2, "--train-ratio", 0.5, "--test-ratio", 0.25)
    lists = {path.stem: path.read_text().splitlines() for path in tmp_path.glob("*.lst")}
    assert len({line for lines in lists.values() for line in lines}) == 24 and not list(
        tmp_path.glob("*.rec")
    )
    assert [len(lists[f"a_1_{part}"]) for part in ("train", "val", "test")] == [6, 3, 3]
    (tmp_path / "a_0_val.lst").write_text(edited := "\r\n".join(lists["a_0_val"][:2]).replace("\r", ""))
    with pytest.raises(InputError, match="--chunks would have no effect"):
        pack(IMAGES, tmp_path / "a", "--chunks", 3)
    pack(IMAGES, tmp_path / "a", "--resize", 16)
    assert (tmp_path / "a_0_val.lst").read_text() == edited
    source = open_source(str(tmp_path / "a_*.rec"))
    assert len(source) == 23 and source.class_names == ["blue", "green", "red"]


def test_damage_and_refusals_lose_nothing(tmp_path):
    root = make_folders(tmp_path / "data")
    (root / "red/1.png").write_bytes(b"junk")
    assert pack(root, tmp_path / "a").count("red/1.png") == 1
    assert (
        len(open_source(str(tmp_path / "a.rec"))) == len((tmp_path / "a.lst").read_text().splitlines()) == 23
    )
    (tmp_path / "empty/cat").mkdir(parents=True)
    before = {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()}
    for file in (root / "blue").iterdir():
        file.write_bytes(b"")
    for source, flags, words in [
        (root, "", "already exists"),
        (root, "--overwrite", "too many to skip"),
        (root, "--overwrite --list", "would not fit"),
        (root, "--overwrite --exts .gif .bmp", "no images"),
        (root, "--pass-through --resize 9", "no effect"),
        (root, "--train-ratio 0.01 --overwrite", "would get none"),
        (tmp_path / "a.rec", "--overwrite", "is the source"),
    ]:
        with pytest.raises(InputError, match=words):
            pack(source, tmp_path / "a", *flags.split())
    paceline("pack", tmp_path / "empty", tmp_path / "b").refused("no images")
    assert {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()} == before


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_pack_never_looks_finished(tmp_path, stop):
    root, out = make_folders(tmp_path / "data", 60), tmp_path / "out"
    job = Job([*PACELINE, "pack", root, out / "a", "--resize", 2000, "--num-thread", 1])
    wait_until(lambda: any(path.stat().st_size for path in out.glob(".a.rec.*")))
    job.process.send_signal(stop)
    assert job.finish().status != 0
    assert all(path.name.endswith(".partial") and stop == signal.SIGKILL for path in out.iterdir())
    pack(root, out / "a")
    assert len(list(out.iterdir())) == 4


def test_check_finds_each_kind_of_problem(tmp_path):
    train, val = make_folders(tmp_path / "train", 4), make_folders(tmp_path / "val", 2, seed=1)
    assert "No problems found" in paceline("check", train, "--data-val", val).ok().out
    rows, columns = np.mgrid[:200, :300]
    photo = np.dstack([rows, columns * 0.8, rows * columns / 300]).astype(np.uint8)
    (train / "red/photo.png").write_bytes(encode(photo))
    (val / "red/small.jpg").write_bytes(encode(photo[::2, ::2], "JPEG"))
    shutil.copy(train / "blue/0.png", val / "blue/copy.png")
    (train / "green/cut.jpg").write_bytes(encode(photo, "JPEG")[:2000])
    (train / "green/holed.jpg").write_bytes(encode(photo, "JPEG")[:2000] + b"\xff\xd9")
    (train / "green/notes.txt").write_text("")
    (val / "Green").mkdir(exist_ok=True)
    (val / "Green/x.png").write_bytes(encode(noisy((0, 99, 0), 5)))

    result = paceline("check", train, "--val", val, "--json").refused("2 unreadable")
    found = json.loads(result.out)
    assert found["train"]["classes"] == {"blue": 4, "green": 6, "red": 5}
    assert found["train"]["sizes"] == {"smallest": [12, 12], "commonest": [12, 12], "largest": [300, 200]}
    assert found["train"]["ignored"] == {".txt": 1}
    assert [(pair["val"], pair["identical"]) for pair in found["duplicates"]] == [
        (str(val / "blue/copy.png"), True),
        (str(val / "red/small.jpg"), False),
    ]
    [mismatch] = found["class_mismatches"]
    assert "'Green'" in mismatch and "Did you mean green" in mismatch


def test_the_contact_sheet_shows_augmented_samples_and_replaces_only_its_own_kind(tmp_path):
    from PIL import Image

    root, sheet = make_folders(tmp_path / "data", 1), tmp_path / "sheet.png"
    for fill in (255, 0):
        paceline("check", root, "--sheet", sheet, "--fill-value", fill).ok()
    first_row = np.asarray(Image.open(sheet))[25:180]
    assert first_row[:, :164].sum(2).min() > 0 == first_row[:, 164:].sum(2).min()
    paceline("check", root, "--sheet", root / "red/0.png").refused("is not a contact sheet")
