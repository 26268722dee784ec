"""MXNet's names against what MXNet builds for them."""

import json
import subprocess
import sys

import pytest
import torch
from models.record_mxnet import RECORD, draw

from paceline.errors import InputError
from paceline.models import build_network, resolve_depth
from paceline.models.mxnet_names import MXNET_NETWORKS
from paceline.models.spec import Spec

RECORDED = json.loads(RECORD.read_text())
# timm's forms of these two differ from MXNet's, as docs/networks.md says.
OWN_COUNTS = {"inception-v4": 42_648_232, "inception-resnet-v2": 55_813_192}


def label(entry):
    return f"{entry['network']}-{entry['depth']}-{entry['side']}px"


def build_recorded(entry):
    shape = (3, entry["side"], entry["side"])
    return build_network(
        entry["network"],
        num_layers=entry["depth"],
        num_classes=entry["classes"],
        image_shape=shape,
        initializer="zero",
    )


@pytest.mark.parametrize("entry", RECORDED, ids=label)
def test_parameter_count_is_mxnets(entry):
    with torch.device("meta"):
        net = build_recorded(entry)
    expected = OWN_COUNTS.get(entry["network"], entry["parameters"])
    assert sum(parameter.numel() for parameter in net.parameters()) == expected


@pytest.mark.parametrize("entry", [entry for entry in RECORDED if "logits" in entry], ids=label)
@torch.no_grad()
def test_same_weights_give_mxnets_logits(entry):
    net = build_recorded(entry).eval()
    image, values = draw([tuple(parameter.shape) for parameter in net.parameters()], entry["side"])
    for parameter, value in zip(net.parameters(), values, strict=True):
        parameter.copy_(torch.from_numpy(value))
    logits = net(torch.from_numpy(image).contiguous(memory_format=torch.channels_last))
    expected = torch.tensor([entry["logits"]])
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4 * expected.abs().max().item())


@pytest.mark.parametrize("name", MXNET_NETWORKS)
def test_every_parameter_trains_on_the_smallest_grey_images(name):
    side = MXNET_NETWORKS[name].min_side
    net = build_network(name, num_layers=None, num_classes=5, image_shape=(1, side, side + 1))
    logits = net(torch.randn(2, 1, side, side + 1).contiguous(memory_format=torch.channels_last))
    assert logits.shape == (2, 5)
    logits.square().sum().backward()
    assert all(parameter.grad.sum().isfinite() for parameter in net.parameters())


@pytest.mark.parametrize("name", [name for name, network in MXNET_NETWORKS.items() if network.min_side > 1])
def test_images_are_refused_only_when_too_small(name):
    network = MXNET_NETWORKS[name]
    shape = (3, 100, network.min_side - 1)
    with pytest.raises(InputError, match=f"too small.*at least {network.min_side}x{network.min_side}"):
        build_network(name, num_layers=None, num_classes=5, image_shape=shape)
    with pytest.raises(RuntimeError), torch.device("meta"):
        network.create(Spec(5, shape, network.depth(None, shape))).eval()(torch.empty(1, *shape))


@pytest.mark.parametrize(
    ("name", "given", "side", "used"),
    [
        ("resnet", None, 224, 50),
        ("resnet", None, 32, 20),
        ("resnext", None, 33, 50),
        ("resnet", 20, 32, 20),
        ("resnet-v1", 18, 28, 18),
        ("resnext", 101, 32, 101),
        ("vgg", None, 224, 11),
        ("lenet", None, 28, None),
    ],
)
def test_depth_used(name, given, side, used):
    assert resolve_depth(name, given, (3, side, side)) == used


@pytest.mark.parametrize(
    ("name", "depth", "side", "message"),
    [
        ("resnet", 51, 224, "18, 34, 50, 101, 152, 200, 269"),
        ("resnet", 20, 224, "up to 32 high also take 6n"),
        ("resnet", 21, 32, r"269, or 6n\+2"),
        ("resnet", 2, 32, "--num-layers 2"),
        ("resnet", -4, 32, "--num-layers -4"),
        ("resnext", 170, 32, r"9n\+2 from 164"),
        ("vgg", 50, 224, "11, 13, 16, 19"),
        ("mlp", 3, 28, "Leave out --num-layers"),
    ],
)
def test_bad_depth_is_refused(name, depth, side, message):
    with pytest.raises(InputError, match=message):
        build_network(name, num_layers=depth, num_classes=10, image_shape=(3, side, side))


def test_own_networks_import_neither_model_library_nor_the_compiler():
    code = """
import sys
from paceline.models import build_network
for name in "resnet", "resnext", "mlp", "lenet", "inception-bn":
    build_network(name, num_layers=None, num_classes=2, image_shape=(3, 32, 32))
print(sorted({"timm", "torchvision", "torch._dynamo"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
