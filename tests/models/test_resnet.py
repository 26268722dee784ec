import io
import math
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from paceline.models import build_network

FIXTURE = Path(__file__).parents[1] / "fixtures" / "resnet20"
SUFFIXES = {"gamma": "weight", "beta": "bias", "moving_mean": "running_mean", "moving_var": "running_var"}


def build(name, depth, side):
    torch.manual_seed(0)
    net = build_network(name, num_layers=depth, num_classes=10, image_shape=(3, side, side))
    images = torch.randn(4, 3, side, side).contiguous(memory_format=torch.channels_last)
    return net.to(memory_format=torch.channels_last), images


def read_params(path):
    """Dense float32 arrays by MXNet's names, with PyTorch's endings."""
    file = io.BytesIO(path.read_bytes())

    def take(layout):
        return struct.unpack("<" + layout, file.read(struct.calcsize("<" + layout)))

    arrays = []
    for _ in range(take("3Q")[2]):
        shape = take(f"{take('Iii')[2]}q")
        take("3i")
        arrays.append(torch.tensor(take(f"{math.prod(shape)}f")).view(shape))
    names = [file.read(take("Q")[0]).decode().partition(":")[2] for _ in range(take("Q")[0])]
    for theirs, ours in SUFFIXES.items():
        names = [name.replace(theirs, ours) for name in names]
    return dict(zip(names, arrays, strict=True))


def test_mxnet_checkpoint_loads_by_name_and_gives_mxnets_outputs():
    net, _ = build("resnet", 20, 28)
    stored = read_params(FIXTURE / "resnet20-0001.params")
    for name, tensor in net.state_dict().items():
        if not name.endswith("num_batches_tracked"):
            tensor.copy_(stored.pop(name.replace(".", "_")))
    assert list(stored) == ["bn_data_weight"]

    expected = {key: torch.from_numpy(array) for key, array in np.load(FIXTURE / "io.npz").items()}
    net.eval()
    torch.testing.assert_close(net.bn_data(expected["data"]), expected["bn_data"], rtol=0, atol=1e-5)
    torch.testing.assert_close(net(expected["data"]), expected["logits"], rtol=0, atol=1e-4)


@pytest.mark.parametrize(("depth", "side"), [(8, 12), (18, 41)])
def test_cheap_gradient_of_the_input_shift_is_exact(depth, side):
    net, images = build("resnet", depth, side)
    net.double()
    nn.init.normal_(net.bn_data.bias)
    seen = []
    net.conv0.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].requires_grad))

    def gradients(images):
        return torch.autograd.grad(net(images).square().sum(), list(net.parameters()))

    # Images that need a gradient themselves take the ordinary path.
    cheap, ordinary = gradients(images.double()), gradients(images.double().requires_grad_())
    assert seen == [False, True]
    assert cheap[0].shape == (3,) and cheap[0].abs().min() > 1e-6
    torch.testing.assert_close(cheap, ordinary, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("name", ["resnet", "resnet-v1"])
def test_gradients_stay_channels_last_under_autocast(name):
    net, images = build(name, 8, 16)
    gradients = []

    def watch(module, inputs, output):
        output.register_hook(gradients.append)

    convs = [module for module in net.modules() if isinstance(module, nn.Conv2d)]
    for conv in convs:
        conv.register_forward_hook(watch)
    with torch.autocast("cpu", torch.bfloat16):
        logits = net(images)
    logits.float().square().sum().backward()
    assert len(gradients) == len(convs)
    assert all(gradient.dtype == torch.bfloat16 for gradient in gradients)
    assert all(gradient.is_contiguous(memory_format=torch.channels_last) for gradient in gradients)


def test_compiles_as_one_graph():
    net, images = build("resnet", 8, 16)
    compiled = torch.compile(net, fullgraph=True, backend="eager")
    gradients = [
        torch.autograd.grad(model(images).square().sum(), net.bn_data.bias) for model in (net, compiled)
    ]
    torch.testing.assert_close(*gradients)
