"""Networks built from MXNet's files, against what MXNet itself computed."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import FIXTURES

from paceline import cpu
from paceline.errors import InputError
from paceline.models.mxnet import build_from_graph, read_mxnet_model
from paceline.models.mxnet.habits import likely_preprocessing, likely_shapes
from paceline.models.mxnet.operators import OPERATORS
from paceline.models.mxnet.params import read_params
from paceline.models.mxnet.symbol import parse_graph
from paceline.models.opening import open_model
from paceline.models.saved import save_model

RESNET = FIXTURES / "resnet20" / "resnet20-0001.params"
GRAPHS = FIXTURES / "mxnet_graphs"
SHAPES = {"windows": (3, 24, 20), "elementwise": (1, 28, 28), "half": (3, 28, 28), "gluon": (3, 224, 224)}
IMAGENET_MEAN = (123.68, 116.779, 103.939)


def recorded(name):
    images = np.random.RandomState(1).standard_normal((2, *SHAPES[name])).astype("float32")
    return *read_mxnet_model(GRAPHS / f"{name}-0003.params"), torch.from_numpy(images)


@pytest.fixture
def resnet(tmp_path):
    """A copy, whose folder may be changed."""
    return shutil.copytree(RESNET.parent, tmp_path / "copy", copy_function=shutil.copyfile) / RESNET.name


def check_resnet(net):
    io = np.load(RESNET.with_name("io.npz"))
    np.testing.assert_allclose(net(torch.from_numpy(io["data"])).detach(), io["logits"], atol=1e-4, rtol=0)


def test_resnet20_gives_mxnets_logits():
    net, card = read_mxnet_model(RESNET)
    check_resnet(net)
    assert (card.network, card.class_names) == ("mxnet-graph", list("0123456789"))
    rules = card.preprocessing
    assert (rules.image_shape, rules.resize, rules.mean, rules.std) == (
        (3, 28, 28),
        32,
        IMAGENET_MEAN,
        (1,) * 3,
    )


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("name", SHAPES)
def test_operators_give_mxnets_logits(name, layout):
    net, card, images = recorded(name)
    assert card.preprocessing.image_shape == SHAPES[name]
    logits = net.to(memory_format=layout)(images.contiguous(memory_format=layout)).detach()
    np.testing.assert_allclose(logits, np.load(GRAPHS / f"{name}.npy"), atol=1e-5)


def test_the_recordings_use_every_operator():
    graphs = [parse_graph(path.read_text()) for path in GRAPHS.glob("*.json")]
    used = {OPERATORS.get(node.op) for graph in graphs for node in graph.values()}
    assert [name for name, operator in OPERATORS.items() if operator not in used] == []


@pytest.mark.parametrize("name", SHAPES)
def test_a_new_head_trains(name):
    torch.manual_seed(0)
    old, card, images = recorded(name)
    net = build_from_graph(card.graph, SHAPES[name], 7)
    before, after = old.state_dict(), net.state_dict()
    assert list(before) == list(after)
    changed = [after[key].data_ptr() for key in after if after[key].shape != before[key].shape]
    assert changed == [weight.data_ptr() for weight in net.get_classifier().parameters()]

    with torch.autocast("cpu", torch.bfloat16), cpu.fast_paths(torch.device("cpu")):
        logits = net(images)
    assert logits.shape == (2, 7)
    logits.float().square().sum().backward()
    assert [key for key, weight in net.named_parameters() if not weight.grad.isfinite().all()] == []


def test_training_keeps_what_mxnet_holds_fixed():
    net, _, images = recorded("windows")
    moving, fixed = (layer for layer in net.modules() if isinstance(layer, torch.nn.BatchNorm2d))
    means = moving.running_mean.clone(), fixed.running_mean.clone()
    net.train()(images)
    torch.testing.assert_close(moving.running_mean, 0.9 * means[0] + 0.1 * images.mean((0, 2, 3)))
    assert torch.equal(fixed.running_mean, means[1])
    assert not moving.weight.requires_grad and fixed.weight.requires_grad
    assert len(list(net.named_parameters(remove_duplicate=False))) == len(list(net.parameters())) + 1


def test_an_imported_model_is_saved_and_opened_like_any_other(tmp_path):
    save_model(tmp_path / "model.safetensors", *read_mxnet_model(RESNET))
    check_resnet(open_model(str(tmp_path))[0])


def test_a_graph_from_before_version_0_9(resnet):
    """Attributes were under `param`, Python 2 wrote 3L, and batch norm listed no statistics."""
    symbol = resnet.with_name("resnet20-symbol.json")
    document = json.loads(symbol.read_text())
    for node in document["nodes"]:
        node["param"] = {key: text.replace("3, 3", "3L,3L") for key, text in node.pop("attrs", {}).items()}
        node["inputs"] = [entry[:2] for entry in node["inputs"][:3]]
        node["op"] = node["op"].replace("elemwise_add", "_Plus")
    symbol.write_text(json.dumps(document))
    check_resnet(read_mxnet_model(resnet)[0])


def test_class_names_come_from_synset_txt(resnet):
    names = [f"n0000000{n} café, <b>{n}" for n in range(10)]
    synset = resnet.with_name("synset.txt")
    synset.write_text("\r\n".join(names), encoding="utf-8-sig")
    assert read_mxnet_model(resnet)[1].class_names == names
    synset.write_text("cat\ndog\n")
    with pytest.raises(InputError, match=r"synset\.txt names 2 classes, and resnet20-0001\.params has 10"):
        read_mxnet_model(resnet)


@pytest.mark.parametrize(
    ("name", "resize", "mean", "std"),
    [("elementwise", 28, 0, 255), ("half", 32, 123.68, 1), ("gluon", 256, 123.675, 58.395)],
)
def test_preprocessing_follows_the_script_that_made_the_network(name, resize, mean, std):
    rules = recorded(name)[1].preprocessing
    rules.check()
    assert (rules.resize, rules.mean[0], rules.std[0]) == (resize, mean, std)


@pytest.mark.parametrize(("mean", "std"), [(0, 1), (0, 255), (123.68, 1), (123.675, 58.395)])
@pytest.mark.parametrize(("brightness", "contrast"), [(90, 45), (140, 80)])
def test_a_batch_norm_on_the_image_reveals_its_scaling(mean, std, brightness, contrast):
    seen = {
        "bn_data_moving_mean": torch.full([3], (brightness - mean) / std),
        "bn_data_moving_var": torch.full([3], (contrast / std) ** 2),
    }
    graph = parse_graph(RESNET.with_name("resnet20-symbol.json").read_text())
    rules = likely_preprocessing(graph, read_params(RESNET) | seen, (3, 28, 28))
    assert (rules.mean[0], rules.std[0]) == (mean, std)


@pytest.mark.parametrize(
    ("op", "attributes", "weight", "shape"),
    [
        ("FullyConnected", {}, (10, 784), (1, 28, 28)),
        ("FullyConnected", {}, (10, 4800), (3, 40, 40)),
        ("Convolution", {"stride": "(8, 8)"}, (64, 3, 3, 3), (3, 32, 32)),
        ("Convolution", {"stride": "(32, 32)"}, (32, 3, 3, 3), (3, 299, 299)),
        ("Convolution", {"stride": "(32, 32)", "pad": "(1, 1)"}, (32, 3, 3, 3), (3, 224, 224)),
    ],
)
def test_the_first_layer_and_the_stride_suggest_a_size(op, attributes, weight, shape):
    nodes = [{"op": "null", "name": name, "inputs": []} for name in ("data", "w")]
    nodes.append({"op": op, "name": "first", "attrs": attributes, "inputs": [[0, 0], [1, 0]]})
    graph = parse_graph(json.dumps({"nodes": nodes, "heads": [[2, 0]]}))
    assert likely_shapes(graph, {"w": torch.empty(weight)})[0] == shape


def test_a_size_that_the_weights_rule_out_is_passed_over(tmp_path):
    shutil.copyfile(GRAPHS / "windows-0003.params", params := tmp_path / "net.params")
    text = (GRAPHS / "windows-symbol.json").read_text().replace("(0, 3, 24, 20)", "(0, 0, 0, 0)")
    (tmp_path / "net-symbol.json").write_text(text)
    with pytest.raises(InputError, match=r"net-symbol\.json doesn't fit images of 3,28,28.*--image-shape"):
        read_mxnet_model(params)
    assert read_mxnet_model(params, (3, 24, 20))[1].preprocessing.image_shape == (3, 24, 20)

    shutil.copyfile(GRAPHS / "half-0003.params", params)
    text = (GRAPHS / "half-symbol.json").read_text().replace("(4, 4)", "(9, 9)")
    (tmp_path / "net-symbol.json").write_text(text)
    assert read_mxnet_model(params)[1].preprocessing.image_shape == (3, 64, 64)
