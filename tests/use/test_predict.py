import csv
import io
import json
import os
import shutil
import sys

import pytest
import torch
from helpers import FIXTURES, Job
from PIL import Image

from paceline import load_model
from paceline.config.predict import from_command_line
from paceline.errors import InputError
from paceline.models.opening import open_model
from paceline.models.saved import save_model
from paceline.use.labels import writer
from paceline.use.predict import Unreadable, predict

RUN, IMAGES = FIXTURES / "format_1", FIXTURES / "rec_basic/images"
PHOTO = IMAGES / "red/00.jpg"


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def config_of(*argv):
    return from_command_line(list(map(str, argv)))


def printed(capsys, *argv):
    write = writer(config := config_of(*argv))
    for result in predict(config):
        write(result)
    return capsys.readouterr().out


def test_the_command_labels_what_it_can_and_names_the_rest(tmp_path):
    shutil.copy(PHOTO, tmp_path / "a, b.jpg")
    (tmp_path / "cut.jpg").write_bytes(PHOTO.read_bytes()[:50])
    script = (
        "import sys, atexit, paceline.cli\n"
        "atexit.register(lambda: print({'timm', 'llvmlite', 'rich', 'torch._dynamo'} & set(sys.modules)))\n"
        "paceline.cli.main()"
    )
    argv = ["predict", RUN, "a, b.jpg", "cut.jpg", "--json", "absent.jpg", IMAGES / "blue"]
    result = Job([sys.executable, "-c", script, *argv], cwd=tmp_path).finish()
    *lines, slow_imports = result.refused("cut.jpg", "absent.jpg", "labelled 9").out.splitlines()
    assert slow_imports == "set()"
    rows, model = list(map(json.loads, lines)), load_model(RUN)
    assert [row["path"] for row in rows] == ["a, b.jpg", *map(str, sorted(IMAGES.glob("blue/*")))]
    for row in rows:
        best = model(model.preprocess(tmp_path / row["path"])[None])[0].softmax(0).sort(descending=True)
        assert list(row) == ["path", "classes", "probabilities"]
        assert row["classes"] == [model.class_names[label] for label in best.indices]
        assert row["probabilities"] == pytest.approx(best.values.tolist(), abs=1e-5)


def test_results_keep_their_order_around_unreadable_files(tmp_path):
    (tmp_path / "deep/er").mkdir(parents=True)
    (tmp_path / "empty").mkdir()
    for name in ("deep/er/1.JPG", "deep/er/4.jpg", "no extension"):
        shutil.copy(PHOTO, tmp_path / name)
    for name in ("deep/er/2.png", "deep/er/3.png", "deep/notes.txt", "deep/._1.jpg"):
        (tmp_path / name).touch()
    os.mkfifo(tmp_path / "pipe")
    paths = [tmp_path / name for name in ("empty", "deep", "pipe", "no extension")]
    results = list(predict(config_of(RUN, *paths, "--batch-size", 1)))
    names = ["empty", "1.JPG", "2.png", "3.png", "4.jpg", "pipe", "no extension"]
    assert [os.path.basename(result.path) for result in results] == names
    assert [isinstance(result, Unreadable) for result in results] == [1, 0, 1, 1, 0, 1, 0]


def test_names_stay_text_in_a_spreadsheet_and_on_a_terminal(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    files = ['-1,"x"\r=2.jpg', "\x1b[2J\n.jpg"]
    for file in files:
        shutil.copy(PHOTO, file)
    (tmp_path / "names").write_text("=1+1\n@SUM(A1)\n[red]é\n")
    header, first, second = csv.reader(
        io.StringIO(printed(capsys, RUN, "--classes", "names", "--csv", "--", *files))
    )
    assert header[:3] == ["path", "class_1", "probability_1"] and len(header) == 7
    assert (first[0], second[0]) == ("'" + files[0], files[1])
    assert set(first[1::2]) == {"'=1+1", "'@SUM(A1)", "[red]é"}
    assert sum(map(float, first[2::2])) == pytest.approx(1, abs=1e-4)
    table = printed(capsys, RUN, files[1], "--top-k", 2).splitlines()
    assert table[0] == r"\x1b[2J\n.jpg" and len(table) == 3


def test_a_diverged_model_and_contrary_flags_are_refused(tmp_path):
    net, card = open_model(str(RUN))
    net.fc1.bias.data.fill_(float("nan"))
    save_model(tmp_path / "m", net, card)
    with pytest.raises(InputError, match="not finite"):
        list(predict(config_of(tmp_path / "m", PHOTO)))
    for argv in (
        [RUN],
        [RUN, PHOTO, "--json", "--csv"],
        [RUN, PHOTO, "--gpus", "0,1"],
        [RUN, PHOTO, "--jsn"],
    ):
        with pytest.raises(InputError):
            config_of(*argv)


def test_load_model_preprocesses_paths_bytes_and_pillow_images(tmp_path):
    model, path = load_model(RUN), tmp_path / "a.png"
    Image.open(PHOTO).save(path)
    tensors = [model.preprocess(image) for image in (path, str(path), path.read_bytes(), Image.open(path))]
    assert all(torch.equal(tensor, tensors[0]) for tensor in tensors)
    assert tensors[0].shape == model.preprocessing.image_shape and not model.training
    model(torch.stack(tensors)).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    with pytest.raises(InputError, match=r"absent\.png"):
        model.preprocess("absent.png")


def test_help_needs_no_torch():
    script = "import sys, paceline.cli.eval, paceline.cli.predict; print('torch' in sys.modules); paceline.cli.main()"
    for command in ("eval", "predict"):
        out = Job([sys.executable, "-c", script, command, "--help"]).finish().ok().out
        assert out.startswith("False") and "--rgb-mean" in out and "MODEL" in out
