import dataclasses
import json

import numpy as np
import pytest
import timm.data
import torch
from helpers import FIXTURES, encode
from PIL import Image
from standin_hub import RESNET, VIT, serving, timm_network

from paceline.data.decode import Picture
from paceline.data.preprocess import Preprocessing
from paceline.errors import InputError
from paceline.models import build_network, hub
from paceline.models.opening import open_model, read_card
from paceline.models.saved import ModelCard, read_tensors, save_model, write_tensors
from paceline.models.timm_weights import timm_card

RUN = FIXTURES / "format_1"
PARAMS = str(FIXTURES / "resnet20/resnet20-0001.params")
RULES = Preprocessing((3, 32, 32), 32, (1.0, 2.0, 3.0), (4.0, 5.0, 6.0))


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    with serving(tmp_path / "hub", monkeypatch) as running:
        yield running


def test_a_run_folder_its_model_and_its_checkpoint_all_open():
    for path in (RUN, RUN / "model.safetensors", RUN / "checkpoints/step-000000003.safetensors"):
        net, card = open_model(str(path))
        assert card == read_card(str(path)) and card.class_names == ["blue", "green", "red"]
        assert not net.training and "graph" not in card.to_metadata()
        saved, _ = read_tensors(path if path.is_file() else path / "model.safetensors")
        assert all(torch.equal(tensor, saved[key]) for key, tensor in net.state_dict().items())


@pytest.mark.parametrize(
    "name", ["resnet", "lenet", "mobilenetv2", "test_vit", "test_convnext", "test_nfnet"]
)
def test_skipping_the_random_weights_changes_no_output(tmp_path, name):
    source = build_network(name, num_layers=None, num_classes=2, image_shape=RULES.image_shape).eval()
    save_model(tmp_path / "m", source, ModelCard(name, None, ["a", "b"], RULES))
    before = torch.get_rng_state()
    net, _ = open_model(str(tmp_path / "m"))
    assert torch.equal(before, torch.get_rng_state())
    images = torch.randn(2, 3, 32, 32)
    assert torch.equal(net(images), source(images))


@pytest.mark.parametrize("name", [RESNET, VIT])
def test_a_timm_name_gives_timms_weights_and_imagenets_classes(name):
    net, card = open_model(name)
    images = torch.randn(1, *card.preprocessing.image_shape)
    assert torch.equal(net(images), timm_network(name)(images))
    assert len(card.class_names) == 1000 and card.class_names[1].startswith("n01443537 goldfish")


def timm_names_by_transform():
    kinds = {}
    for name in timm.list_pretrained():
        c = timm.models.get_pretrained_cfg(name)
        kinds.setdefault((c.interpolation, c.crop_mode, c.crop_pct > 1, len(set(c.input_size[1:]))), name)
    return kinds.values()


def test_every_kind_of_timms_transforms_gives_timms_pixels():
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (60, 60, 3), np.uint8))
    for name in timm_names_by_transform():
        rules = timm_card(name).preprocessing
        settings = timm.data.resolve_data_config(
            pretrained_cfg=timm.models.get_pretrained_cfg(name).to_dict()
        )
        transform = timm.data.create_transform(**settings, normalize=False)
        for size in ((500, 375), (333, 501), (40, 31)):
            image, ours = noise.resize(size), np.empty((*rules.image_shape[1:], 3), np.uint8)
            rules.render(Picture(encode(image, "BMP")), ours)
            theirs = transform(image).permute(1, 2, 0).numpy()
            assert np.abs(ours.astype(int) - theirs).max() <= 2, (name, size)


def test_a_large_jpeg_is_shrunk_early_and_looks_the_same():
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 24, 3), np.uint8))
    image, rules = noise.resize((1001, 803)), dataclasses.replace(RULES, resize_rule="pillow-bicubic")
    views = [np.empty((32, 32, 3), np.uint8) for _ in range(2)]
    rules.render(Picture(encode(image, "BMP")), views[0])
    rules.render(Picture(encode(image, "JPEG", quality=98, subsampling=0)), views[1])
    assert np.abs(views[0].astype(int) - views[1]).mean() < 2


def test_a_file_runs_code_only_if_the_user_names_it(tmp_path):
    code, mark = tmp_path / "mine.py", tmp_path / "imported"
    code.write_text(
        f"from torch import nn\nopen({str(mark)!r}, 'w').close()\n"
        "def net(num_classes): return nn.Sequential(nn.Flatten(), nn.Linear(3072, num_classes))"
    )
    source = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3072, 2))
    save_model(path := tmp_path / "m", source, ModelCard(f"{code}:net", None, ["a", "b"], RULES))
    assert read_card(str(path)).network == f"{code}:net"
    for options in ({}, {"network": "resnet"}):
        with pytest.raises(InputError, match="--network module:function"):
            open_model(str(path), **options)
    assert not mark.exists()
    net, _ = open_model(str(path), network=f"{code}:net")
    assert mark.exists() and torch.equal(net[1].weight, source[1].weight)
    with pytest.raises(InputError, match="brings its own network"):
        open_model(str(RUN), network=f"{code}:net")


def test_overrides_give_an_mxnet_model_what_its_files_lack(tmp_path):
    names = [f"class {n}" for n in range(len(read_card(PARAMS).class_names))]
    (tmp_path / "names.txt").write_text("\r\n".join(names), encoding="utf-8-sig")
    net, card = open_model(
        PARAMS,
        classes=tmp_path / "names.txt",
        image_shape=(3, 40, 40),
        val_resize=44,
        rgb_mean=[7],
        rgb_std="1,2,3",
    )
    assert card.class_names == names
    assert card.preprocessing == Preprocessing((3, 40, 40), 44, (7, 7, 7), (1, 2, 3))
    save_model(tmp_path / "m", net, card)
    again, same = open_model(str(tmp_path / "m"))
    images = torch.randn(1, 3, 40, 40)
    assert same == card and torch.equal(again(images), net(images))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"image_shape": (1, 16, 16)}, "don't fit resnet with an input of 1,16,16"),
        ({"val_resize": 8}, "at least the input's short side"),
        ({"rgb_std": [0]}, "rgb_std can't be"),
        ({"rgb_sdt": [1]}, "Did you mean rgb_std"),
        ({"classes": FIXTURES / "rec_basic/data.idx"}, "has 24 names"),
    ],
)
def test_wrong_overrides_are_named(options, words):
    with pytest.raises(InputError, match=words):
        open_model(str(RUN), **options)


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("class_names", "3", "class names"),
        ("class_names", '["a", "b"]', "don't fit"),
        ("num_layers", "1000000000", "depth"),
        ("preprocessing", "{", "metadata"),
        ("preprocessing", {"image_shape": [3, 10**6, 10**6]}, "image sizes"),
        ("preprocessing", {"std": [0, 0, 0]}, "std"),
        ("preprocessing", {"resize_rule": "magic"}, "magic"),
    ],
)
def test_a_file_with_odd_metadata_is_refused(tmp_path, key, value, words):
    tensors, metadata = read_tensors(RUN / "model.safetensors")
    metadata[key] = value if isinstance(value, str) else json.dumps(json.loads(metadata[key]) | value)
    write_tensors(tmp_path / "m", tensors, metadata)
    with pytest.raises(InputError, match=words):
        open_model(str(tmp_path / "m"))


def test_what_is_not_a_model_is_named(tmp_path):
    (tmp_path / "cut.safetensors").write_bytes((RUN / "model.safetensors").read_bytes()[:-9])
    (tmp_path / "net.pth").write_bytes(b"a pickle")
    hub.weights_file(RESNET).write_bytes(b"half")
    cases = {
        tmp_path: "has no model.safetensors",
        tmp_path / "absent": "there is no file",
        tmp_path / "cut.safetensors": "is damaged",
        tmp_path / "net.pth": "not a kind of model",
        "vit_small_patch14_dinov2.lvd142m": "has no classifier",
        RESNET: "delete it",
    }
    for name, words in cases.items():
        with pytest.raises(InputError, match=words):
            open_model(str(name))
