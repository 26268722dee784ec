import dataclasses
import importlib.util
import json
import runpy
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import FIXTURES, TESTS, Job, paceline
from PIL import ExifTags, Image
from torch import nn

from paceline.cli import dispatch
from paceline.data.decode import RESIZE_RULE, Picture
from paceline.data.preprocess import Preprocessing
from paceline.errors import InputError, PacelineError
from paceline.models.build import build_network
from paceline.models.mxnet import read_mxnet_model
from paceline.models.saved import ModelCard, save_model
from paceline.use import export

GRAPHS = FIXTURES / "mxnet_graphs"
EXAMPLE = TESTS.parent / "examples" / "predict_onnx.py"
RULES = Preprocessing((3, 12, 12), 14, (120.0, 110.0, 100.0), (60.0, 50.0, 40.0), mirrored=True)
CARD = ModelCard("mlp", None, ["blue", "grün", '"red"'], RULES)


@pytest.fixture
def net(tmp_path):
    """A network that `tmp_path` holds as a run folder does."""
    torch.manual_seed(0)
    net = build_network("mlp", num_layers=None, num_classes=3, image_shape=RULES.image_shape).eval()
    save_model(tmp_path / "model.safetensors", net, CARD)
    return net.requires_grad_(False)


def write_photo(path, size, **options):
    patches = np.random.default_rng(0).integers(0, 256, (9, 7, 3), np.uint8)
    Image.fromarray(patches).resize(size, Image.Resampling.BICUBIC).save(path, **options)
    return path


def our_input(path, rules):
    channels, height, width = rules.image_shape
    rules.render(Picture(path.read_bytes()), pixels := np.empty((height, width, channels), np.uint8))
    return ((pixels - rules.mean) / rules.std).transpose(2, 0, 1).astype(np.float32)


def test_the_example_labels_a_photo_without_torch(net, tmp_path, capsys):
    assert dispatch(["export", str(tmp_path)]) == 0
    assert f"Wrote {tmp_path / 'model.onnx'}" in capsys.readouterr().out
    assert str(TESTS.parent).encode() not in (tmp_path / "model.onnx").read_bytes()

    photo = write_photo(tmp_path / "photo.png", (90, 70))
    script = (
        "import runpy, sys; sys.modules['torch'] = sys.modules['paceline'] = None; sys.argv.pop(0);"
        "runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    command = [sys.executable, "-c", script, EXAMPLE, tmp_path / "model.onnx", photo]
    path, name, probability = Job(command, {"PYTHONUTF8": 1}).finish().ok().out.split("\t")
    images = torch.from_numpy(our_input(photo, RULES))[None]
    [expected] = ((net(images) + net(images.flip(3))) / 2).softmax(1)
    assert (path, name) == (str(photo), CARD.class_names[expected.argmax()])
    assert float(probability) == pytest.approx(float(expected.max()), abs=2e-4)


@pytest.mark.parametrize(
    "rule", [RESIZE_RULE, "pillow-bicubic", "pillow-bilinear-squash", "pillow-bicubic-border"]
)
@pytest.mark.parametrize("shape", [(3, 64, 64), (1, 48, 64)])
def test_the_example_sees_what_we_see(tmp_path, rule, shape):
    rules = Preprocessing(shape, 73, (120.0, 110.0, 100.0)[: shape[0]], (1.0,) * shape[0], rule)
    preprocess = runpy.run_path(str(EXAMPLE))["preprocess"]
    (turned := Image.Exif())[ExifTags.Base.Orientation] = 6
    for size in [(50, 40), (333, 500), (1000, 701)]:
        for name in ("a.png", "a.jpg"):
            photo = write_photo(tmp_path / name, size, exif=turned)
            difference = preprocess(photo, dataclasses.asdict(rules)) - our_input(photo, rules)
            # In levels of 0 to 255. For timm's rules we shrink a large JPEG as we decode it, unlike the example.
            assert np.abs(difference).mean() < (3 if rule != RESIZE_RULE and name == "a.jpg" else 0.5)


def test_a_torch_program_holds_the_mirroring_and_the_card(net, tmp_path):
    assert dispatch(["export", str(tmp_path / "model.safetensors"), "--format", "torch"]) == 0
    extra = {"class_names": "", "preprocessing": ""}
    program = torch.export.load(tmp_path / "model.pt2", extra_files=extra).module()
    assert json.loads(extra["class_names"]) == CARD.class_names
    assert json.loads(extra["preprocessing"])["mean"] == list(RULES.mean)
    assert str(TESTS.parent).encode() not in (tmp_path / "model.pt2").read_bytes()
    for count in (1, 70):
        images = torch.randn(count, *RULES.image_shape)
        torch.testing.assert_close(program(images), (net(images) + net(images.flip(3))) / 2)


@pytest.mark.parametrize("name", ["windows", "elementwise"])
def test_mxnets_operators_reach_onnx(name):
    net, card = read_mxnet_model(GRAPHS / f"{name}-0003.params")
    session = onnxruntime.InferenceSession(export.convert(net, card, "onnx")[0])
    shape = card.preprocessing.image_shape
    assert session.get_inputs()[0].shape == ["batch", *shape]
    images = np.random.RandomState(1).standard_normal((2, *shape)).astype("float32")
    np.testing.assert_allclose(
        session.run(None, {"images": images})[0], np.load(GRAPHS / f"{name}.npy"), atol=1e-4
    )


class Wayward(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.change = change

    def forward(self, x):
        return self.change(x.mean((2, 3)))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: x + torch.compiler.is_exporting(), "on a batch of 1, its logits are off by"),
        (lambda x: torch.stack(list(x)), "doesn't export as torch with a free batch size"),
        (lambda x: x if x.sum() > 0 else -x, "doesn't export as torch"),
        (lambda x: x / 0, "own outputs are not finite"),
        (lambda x: x @ torch.ones(5, 3), "can't take images of 3,12,12"),
    ],
)
def test_a_wrong_result_replaces_nothing(tmp_path, monkeypatch, capfd, change, words):
    monkeypatch.setattr(export, "open_model", lambda name: (Wayward(change), CARD))
    (out := tmp_path / "old.pt2").write_text("old")
    with pytest.raises(PacelineError, match=words):
        dispatch(["export", "any", "--out", str(out), "--overwrite"])
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
    assert capfd.readouterr() == ("", "")


def test_a_file_is_replaced_only_on_request(net, tmp_path):
    (out := tmp_path / "model.pt2").write_text("old")
    arguments = ["export", str(tmp_path), "--out", str(out)]
    with pytest.raises(InputError, match="--overwrite"):
        dispatch(arguments)
    assert dispatch([*arguments, "--overwrite", "--rgb-mean", "1,2,3"]) == 0
    torch.export.load(out, extra_files=(extra := {"preprocessing": ""}))
    assert json.loads(extra["preprocessing"])["mean"] == [1, 2, 3]
    with pytest.raises(InputError, match="missing is not a folder"):
        dispatch(["export", str(tmp_path), "--out", str(tmp_path / "missing" / "a.pt2")])


def test_the_missing_extra_is_named(net, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert importlib.util.find_spec("onnxscript") is None
    with pytest.raises(InputError, match=r"pip install 'paceline\[onnx\]'"):
        dispatch(["export", str(tmp_path)])


def test_bad_flags_are_refused():
    paceline("export", "run", "--out", "model.safetensors").refused("must end in .onnx")
    paceline("export", "run", "--format", "torch", "--out", "a.onnx").refused("must end in .pt2")
    paceline("export", "run", "--format", "onx").refused("Did you mean onnx?")
