import random

import pytest
from helpers import encode, make_folders, noisy

from paceline.data.classes import unify_classes
from paceline.data.formats import open_source
from paceline.errors import InputError

CLEAN = {"001.jpg": "cat", "002.PNG": "dog", "003.jpg": "sea lion"}


def flat(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(encode(noisy((99, 99, 99), 0)))
    return root


@pytest.fixture
def read(tmp_path):
    def read(text, files=CLEAN, name="labels.csv"):
        (tmp_path / name).write_bytes(text.encode())
        source = open_source(str(flat(tmp_path / "images", files)), labels_path=str(tmp_path / name))
        names = source.class_names or range(100)
        return {source.name(index): names[label] for index, label in enumerate(source.labels)}

    return read


@pytest.mark.parametrize(
    "text",
    [
        "001.jpg,cat\n002.PNG,dog\n003.jpg,sea lion\n",
        "\ufeffid;label\r\n001;cat\r\n;\r\n002; dog \r\n003;sea lion;;\r\n\r\n",
        "My photos,,\n\nFile Name,Class,Notes\n001.JPG,cat,old\n002.png,dog,\n003.jpg,sea lion,\n",
        'sep=,\n"label","id"\n"cat","1"\n"dog","2"\n"sea lion","3"',
        "image\tbreed\rC:\\data\\images\\001.jpg\tcat\r./002.PNG\tdog\rimages/003.jpg\tsea lion\r",
        ",id,label\n0,001,cat\n1,002,dog\n2,003,sea lion\n,id,label\n2,003,sea lion\n",
        '# photos\n001.jpg cat\n002.PNG   dog\n003.jpg "sea lion"\n# end\n',
    ],
)
def test_files_as_people_save_them(read, text):
    assert read(text) == CLEAN


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("001,cat\n002,dog\n004,cat", "line 3: '004' is not an image"),
        ("000,ant\n001,cat\n002,dog", "line 1: '000' is not an image"),
        ("001,cat\n002,\n003,dog", "line 2: '002' has no class"),
        ("001,cat\n002,dog\n001.jpg,dog", "'cat' on line 1 and 'dog' on line 3"),
        ("001,cat\n002,Cat", "Spell them alike"),
        ("id,colour,kind\n001,red,cat\n002,red,dog", "Title that column 'label'"),
        ("id,label\n001,sea,lion\n002,dog", "line 2 has more cells"),
        ("001.jpg sea lion\n002.PNG dog", "Title that column"),
        ("001.jpg,0\n002.PNG,1.5", "line 2, has the label 1.5"),
        ("001.jpg,0\n002.PNG,1\n003.jpg,#N/A", "line 3: '003.jpg' has no class"),
        ('001,"cat\n002,dog\n003,cat\n', "quotation mark"),
        ("001.jpg,0\n002.PNG,1\n003.jpg,about 2", "line 3: 'about 2' is not a class number"),
        ("001,cat\n002,cat.", "Spell them alike"),
        ("", "no line"),
    ],
)
def test_what_is_ambiguous_is_named(read, text, words):
    with pytest.raises(InputError, match=words):
        read(text)


def test_numbers_for_both_ids_and_labels(read):
    files, expected = ["0.png", "1.png", "2.png"], {"0.png": 2, "1.png": 0, "2.png": 1}
    assert read("0,2\n1,0\n2,1", files) == read("label;id\n2,0;0\n0,0;1\n1,0;2", files) == expected
    assert read("1\t2.000000\t0.png\n2\t0.000000\t1.png\n0\t1.000000\t2.png\n", files, "a.lst") == expected


def test_an_id_that_fits_two_files(read):
    with pytest.raises(InputError, match=r"could be a/1\.jpg or b/1\.jpg"):
        read("1,cat", ["a/1.jpg", "b/1.jpg"])
    with pytest.raises(InputError, match=r"'c/2\.jpg' is not an image"):
        read("a/1.jpg,cat\nc/2.jpg,dog", ["a/2.jpg"])


def test_kaggles_imagenet(tmp_path):
    train = make_folders(tmp_path / "train", 1, ["n01440764", "n01443537"])
    val = flat(tmp_path / "val", [f"ILSVRC2012_val_0000000{n}.JPEG" for n in (1, 2, 3)])
    (tmp_path / "LOC_val_solution.csv").write_text(
        "ImageId,PredictionString\nILSVRC2012_val_00000002,n01443537 85 1 499 272 \n"
        "ILSVRC2012_val_00000001,n01440764 1 2 3 4 n01440764 5 6 7 8 \n"
    )
    (tmp_path / "names.txt").write_text("n01440764 tench, Tinca tinca\nn01443537 goldfish\n")
    sources = [open_source(str(train)), open_source(str(val), "", str(tmp_path / "LOC_val_solution.csv"))]
    assert unify_classes(sources, str(tmp_path / "names.txt"), None)[1] == "n01443537 goldfish"
    assert [source.labels.tolist() for source in sources] == [[0, 1], [1, 0]]
    assert sources[1].ignored == {"not in LOC_val_solution.csv": 1}


def test_any_text_gives_a_message_or_labels(tmp_path):
    rng, folder, accepted = random.Random(0), str(flat(tmp_path / "images", CLEAN)), 0
    pieces = [
        "001.jpg",
        "002",
        "3",
        "cat",
        "label",
        "1e999",
        "-1",
        "²",
        "\0",
        '"',
        "#",
        "..",
        *",,,\t\t; \n\n\n\r/",
    ]
    for case in range(1500):
        path = tmp_path / f"labels.{rng.choice(['csv', 'lst'])}"
        path.write_text("".join(rng.choices(pieces, k=rng.randrange(16))) + "\n0\t1\t003.jpg" * (case % 2))
        try:
            source = open_source(folder, labels_path=str(path))
        except InputError:
            continue
        accepted += 1
        assert 0 < len(source) <= 3 and source.labels.min() >= 0
        assert {source.name(index) for index in range(len(source))} <= set(CLEAN)
    assert accepted > 100
