import pytest
from helpers import make_folders, make_rec

from paceline.data.classes import unify_classes
from paceline.data.formats import open_source
from paceline.errors import InputError


def unify(*paths, class_list="", num_classes=None):
    sources = [open_source(str(path)) for path in paths]
    names = unify_classes(sources, str(class_list), num_classes)
    return names, *(source.labels.tolist() for source in sources)


def test_validation_is_matched_by_name(tmp_path):
    train = make_folders(tmp_path / "train", 1)
    assert unify(train, make_folders(tmp_path / "val", 2, ["red"])) == (
        ["blue", "green", "red"],
        [0, 1, 2],
        [2, 2],
    )
    with pytest.raises(InputError, match=r"class 'Red'.*Did you mean red"):
        unify(train, make_folders(tmp_path / "other", 1, ["Red"]))


def test_clutter_is_no_class_and_an_empty_folder_shifts_nothing(tmp_path):
    root = make_folders(tmp_path, 1, ["blue", "red", ".ipynb_checkpoints", "__MACOSX"])
    (root / "green").mkdir()
    (root / "red/._0.png").write_text("")
    (root / "red/notes.txt").write_text("")
    (root / "red/loop").symlink_to(root)
    assert unify(root) == (["blue", "green", "red"], [0, 2])


def test_numbers_beside_names_need_a_list(tmp_path):
    rec, val = make_rec(tmp_path / "a.rec", [0, 1, 2]), make_folders(tmp_path / "val", 1)
    with pytest.raises(InputError, match="--classes"):
        unify(rec, val)
    names = tmp_path / "names.txt"
    names.write_bytes(b"\xef\xbb\xbfred\r\n\r\n blue \r\ngreen")
    assert unify(rec, val, class_list=names) == (["red", "blue", "green"], [0, 1, 2], [1, 2, 0])
    names.rename(tmp_path / "a.classes.txt")
    assert unify(rec, val)[2] == [1, 2, 0]


def test_a_title_line_cannot_shift_the_names(tmp_path):
    (tmp_path / "names.txt").write_text("class\nblue\ngreen\nred\n")
    with pytest.raises(InputError, match="starting with 'class'"):
        unify(make_rec(tmp_path / "a.rec", [0, 1, 2]), class_list=tmp_path / "names.txt")


def test_labels_out_of_range(tmp_path):
    train, val = make_rec(tmp_path / "a.rec", [0, 1, 2]), make_rec(tmp_path / "b.rec", [0, 4])
    with pytest.raises(InputError, match=r"b\.rec, image 1 .*label 4"):
        unify(train, val)
    with pytest.raises(InputError, match=r"label 2.*--num-classes gives 2"):
        unify(train, num_classes=2)
    assert unify(train, val, num_classes=5)[0] == ["0", "1", "2", "3", "4"]
