"""The page that training writes, and the pictures of its mistakes."""

import base64
import io
import re
import shutil

import numpy as np
import pytest
from helpers import COLOURS, make_folders, summary
from PIL import Image
from report.support import facts, report

from paceline.report import page as pages

QUICK = ["--network", "mlp", "--batch-size", 8, "--lr", 0.01, "--epochs", 3]


def test_a_run_writes_its_own_page_again_when_extended(train_here, folders, tmp_path):
    flags = ["--data-train", folders, "--data-val", folders, *QUICK]
    page = (train_here(*flags, "--max-steps", 2) / "report.html").read_text(encoding="utf-8")
    assert facts(page)["Epochs"] == "0.67"
    folder = train_here(*flags)
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert facts(page)["Epochs"] == "3"
    assert facts(page)["Validation top-1"] == f"{summary(folder)['val_top1']:.2%}"
    assert "Confusion matrix" in page and "<img" not in page and str(tmp_path.parent) not in page


def test_a_page_that_cannot_be_written_does_not_lose_the_run(train_here, folders, monkeypatch):
    def fail(*_):
        raise OSError("the disk is full")

    monkeypatch.setattr(pages, "write_page", fail)
    folder = train_here("--data-train", folders, *QUICK)
    assert summary(folder)["status"] == "finished" and (folder / "model.safetensors").exists()
    assert "No report was written (the disk is full)" in (folder / "logs/worker-0.log").read_text()


@pytest.mark.parametrize("held_out", [False, True])
def test_pictures_are_the_mistaken_images_or_are_left_out(train_here, tmp_path, held_out, capsys):
    train, val = make_folders(tmp_path / "train"), make_folders(tmp_path / "val", seed=1)
    data = train if held_out else val
    # A network of zeros calls everything the first class, blue.
    flags = ["--val-split", 0.5] if held_out else ["--data-val", val]
    folder = train_here(
        "--data-train", train, *flags, *QUICK[:4], "--initializer", "zero", "--lr", 0, "--epochs", 1
    )
    out = tmp_path / "out.html"

    page = report(out, folder, "--images")
    pictures = re.findall(r'base64,([^"]*)" alt="(\w+)"', page)
    assert len(pictures) == round(summary(folder)["val_count"] * (1 - summary(folder)["val_top1"])) > 0
    for encoded, name in pictures:
        colour = np.asarray(Image.open(io.BytesIO(base64.b64decode(encoded)))).mean((0, 1))
        assert name != "blue" and colour == pytest.approx(COLOURS[name], abs=15)
    assert str(tmp_path) not in page and "only the labels" not in page

    for path in data.glob("red/*"):
        shutil.copy(data / "blue/0.png", path)
    page = report(out, folder, "--images")
    assert "have changed since the run" in page and "<img" not in page
    assert "have changed since the run" in capsys.readouterr().err

    shutil.rmtree(folder / "checkpoints")
    assert "only the labels could be checked" in report(out, folder, "--images")
    for path in data.glob("red/[0-5].png"):
        path.unlink()
    assert "have changed since the run" in report(out, folder, "--images")

    data.rename(tmp_path / "elsewhere")
    page = report(out, folder, "--images")
    assert "has moved" in page and "<img" not in page and str(tmp_path) not in page
