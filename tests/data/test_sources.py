import functools
import gzip
import hashlib
import http.server
import io
import json
import pickle
import random
import struct
import sys
import tarfile
import threading

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from helpers import encode, make_folders, make_rec, noisy

from paceline.addresses import free_port
from paceline.config.load import from_command_line, to_toml
from paceline.data.dataset import describe, open_dataset
from paceline.data.formats import open_source
from paceline.errors import InputError

IMAGES = [encode(noisy((40 * n, 99, 99), n)) for n in range(5)]


def opened(*flags):
    return open_dataset(from_command_line(list(map(str, flags))))


def contents(source):
    return [source.read(index) for index in range(len(source))]


def write_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, data in members:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return str(path)


def test_webdataset(tmp_path):
    long = "d.1/" + "x" * 150
    first = [("./a.JPG", IMAGES[0]), ("./._a.JPG", b"x"), ("./a.cls", b"2\n"), ("README", b"")]
    write_tar(tmp_path / "s-0.tar", [*first, (f"{long}.cls", b"0"), (f"{long}.in.png", IMAGES[1])])
    write_tar(tmp_path / "s-1.tar", [("c.json", b'{"label": 1}'), ("c.webp", IMAGES[2])])
    source = open_source(str(tmp_path / "s-{0..1}.tar"))
    assert (contents(source), source.labels.tolist()) == (IMAGES[:3], [2, 0, 1])


def test_bad_tar_files(tmp_path):
    members = [(f"{n}.{end}", data) for n in range(2) for end, data in (("png", IMAGES[n]), ("cls", b"1"))]
    with pytest.raises(InputError, match="gunzip"):
        open_source(write_tar(tmp_path / "a.tar.gz", members, "w:gz"))
    with pytest.raises(InputError, match=r"sample '1' has \.png"):
        open_source(write_tar(tmp_path / "b.tar", members[:3]))
    write_tar(tmp_path / "c.tar", members)
    whole, rng = (tmp_path / "c.tar").read_bytes(), random.Random(0)
    cuts = [whole[:size] for size in range(0, len(whole.rstrip(b"\0")), 256)]
    cuts += [whole[:at] + b"\xfe" + whole[at + 1 :] for at in rng.sample(range(512), 20)]
    for case, data in enumerate(cuts):
        (tmp_path / f"{case}.tar").write_bytes(data)
    for case in range(len(cuts)):
        with pytest.raises(InputError, match="truncated"):
            open_source(str(tmp_path / f"{case}.tar"))


def write_parquet(path, images, labels, names=None):
    table = pyarrow.table({"img": [{"bytes": data, "path": "x.png"} for data in images], "label": labels})
    if names:
        features = {"img": {"_type": "Image"}, "label": {"names": names, "_type": "ClassLabel"}}
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    pyarrow.parquet.write_table(table, path, row_group_size=2)
    return str(path)


def test_parquet(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", IMAGES, [2, 0, 1, 1, 0], ["crane", "ant", "crane"])
    for source in (open_source(path), open_source(path)):
        assert (contents(source), source.labels.tolist()) == (IMAGES, [2, 0, 1, 1, 0])
        assert source.class_names == ["crane (0)", "ant", "crane (2)"]
    write_parquet(path, IMAGES[3:], ["dog", "cat"])
    write_parquet(tmp_path / "b.parquet", IMAGES[:1], ["dog"])
    source = open_source(str(tmp_path / "*.parquet"))
    assert (contents(source), source.labels.tolist()) == ([*IMAGES[3:], IMAGES[0]], [1, 0, 1])


def test_bad_parquet_files(tmp_path, monkeypatch):
    (tmp_path / "junk.parquet").write_bytes(b"PAR1 and no more")
    write_parquet(garbled := tmp_path / "garbled.parquet", IMAGES[:1], [0])
    garbled.write_bytes(garbled.read_bytes().replace(b"label", b"la\xffel"))
    for path, words in [
        (str(garbled), "as Parquet"),
        (write_parquet(tmp_path / "a.parquet", IMAGES[:1], [-1]), "label -1"),
        (write_parquet(tmp_path / "b.parquet", IMAGES[:2], [0, None]), "in every row"),
        (write_parquet(tmp_path / "c.parquet", [None], [0]), "not paths"),
        (str(tmp_path / "junk.parquet"), "as Parquet"),
    ]:
        with pytest.raises(InputError, match=words):
            open_source(path)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match=r"pip install pyarrow"):
        open_source(path)


def test_folders_count_what_they_ignore_and_parts_are_not_classes(tmp_path):
    root = make_folders(tmp_path / "train", 1)
    (root / "red/0.png").rename(root / "red/0.JPEG")
    for name in ("red/a.txt", "blue/b.TXT", "blue/.DS_Store", "loose.png"):
        (root / name).write_text("")
    data, config = opened("--data-train", root)
    assert len(data.train) == 3 and list(describe(config, data))[1].endswith(
        "2 .txt, 1 outside a class folder"
    )
    make_folders(tmp_path / "val", 1)
    with pytest.raises(InputError, match="parts of a data set"):
        open_source(str(tmp_path))


@pytest.mark.parametrize("kind", ["folder", "rec"])
def test_adding_images_moves_none_across_the_split(tmp_path, kind):
    def split(per_class, seed=0):
        path = tmp_path / f"{per_class}-{seed}"
        if kind == "rec":
            make_rec(path, [n % 3 for n in range(3 * per_class)])
        else:
            make_folders(path, per_class)
        data, config = opened("--data-train", path, "--val-split", 0.25, "--seed", seed)
        assert config.num_examples == len(data.train) == 3 * per_class - len(data.val)
        assert np.bincount(data.val.labels) / per_class == pytest.approx([0.25] * 3, abs=0.12)
        return set(contents(data.train)), set(contents(data.val))

    (train, val), (more_train, more_val) = split(100), split(130)
    assert train < more_train and val < more_val and not more_train & more_val
    assert split(100, seed=1)[1] != val


def test_a_list_of_files_is_saved_so_that_it_reads_from_anywhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, config = opened(
        "--data-train", f"{make_rec(tmp_path / 'a.rec', [0]).name},{make_rec(tmp_path / 'b.rec', [1]).name}"
    )
    (tmp_path / "run.toml").write_text(to_toml(config))
    monkeypatch.chdir("/")
    assert len(opened("--config", tmp_path / "run.toml")[0].train) == 2


def idx_files():
    pixels = np.random.default_rng(0).integers(0, 256, (6, 28, 28), np.uint8)
    images = gzip.compress(struct.pack(">4I", 0x803, 6, 28, 28) + pixels.tobytes())
    labels = gzip.compress(struct.pack(">2I", 0x801, 6) + bytes([9, 0, 1, 2, 3, 4]))
    kinds = {"images-idx3": images, "labels-idx1": labels}
    return pixels, {f"{part}-{kind}-ubyte.gz": kinds[kind] for part in ("train", "t10k") for kind in kinds}


@pytest.mark.parametrize(
    ("name", "mirrors", "last"), [("mnist", False, "9"), ("fashion-mnist", True, "Ankle boot")]
)
def test_the_grey_sets_and_their_defaults(tmp_path, name, mirrors, last):
    pixels, files = idx_files()
    for file, data in files.items():
        (tmp_path / file).write_bytes(data)
    data, config = opened("--dataset", name, "--data-dir", tmp_path)
    assert (config.image_shape, config.random_mirror, config.fill_value) == ((1, 28, 28), mirrors, 0)
    assert data.class_names[data.val.labels[0]] == last
    assert np.array_equal(data.train.picture(3).resized(28, 28, 3)[..., 1], pixels[3])
    (tmp_path / file).write_bytes(files[file][:-12])
    with pytest.raises(InputError, match="damaged"):
        opened("--dataset", name, "--data-dir", tmp_path)


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.fixture
def server(tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def test_sets_are_downloaded_once_and_never_unpickled(tmp_path, server, monkeypatch):
    from torchvision.datasets import CIFAR100, MNIST

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    planes = np.random.default_rng(0).integers(0, 256, (3, 3072), np.uint8)
    batch = {
        "filenames": [Trap(tmp_path / "ran")],
        "fine_labels": [299, 0, 7],
        "coarse_labels": [1] * 3,
        "data": planes,
    }
    meta = {"fine_label_names": [f"c{n}" for n in range(300)], "coarse_label_names": ["x", "y"]}
    members = {"train": batch, "test": batch, "meta": meta}
    write_tar(
        tmp_path / "c.tar.gz",
        [(f"cifar-100-python/{n}", pickle.dumps(v, 2)) for n, v in members.items()],
        "w:gz",
    )
    monkeypatch.setattr(CIFAR100, "tgz_md5", hashlib.md5((tmp_path / "c.tar.gz").read_bytes()).hexdigest())
    flags = ("--dataset", "cifar100", "--data-dir", tmp_path / "data")
    nowhere = f"http://127.0.0.1:{free_port()}/c.tar.gz"
    monkeypatch.setattr(CIFAR100, "url", nowhere)
    with pytest.raises(InputError, match=r"downloading it failed.*--data-dir"):
        opened(*flags)
    for url in (f"{server}c.tar.gz", nowhere):
        monkeypatch.setattr(CIFAR100, "url", url)
        data, config = opened(*flags)
        assert (data.val.labels.tolist(), config.num_classes, config.pad_size) == ([299, 0, 7], 300, 4)
        assert np.array_equal(data.train.picture(1).resized(32, 32, 3).transpose(2, 0, 1).ravel(), planes[1])
    assert not (tmp_path / "ran").exists()

    files = idx_files()[1]
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    monkeypatch.setattr(MNIST, "mirrors", [nowhere, server])
    monkeypatch.setattr(MNIST, "resources", [(name, hashlib.md5(v).hexdigest()) for name, v in files.items()])
    assert len(opened("--dataset", "mnist", "--data-dir", tmp_path / "data")[0].train) == 6
