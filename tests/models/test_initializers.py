import math

import pytest
import torch
from torch import nn

from paceline.errors import InputError
from paceline.models import build_network
from paceline.models.initializers import INITIALIZERS, SkipRandomInit, initialize

# Of LeNet's second convolution: 20 channels to 50, 5x5.
FAN_IN, FAN_AVERAGE = 20 * 25, 35 * 25


def build(name, initializer="default", side=28, seed=0):
    torch.manual_seed(seed)
    return build_network(
        name, num_layers=None, num_classes=10, image_shape=(3, side, side), initializer=initializer
    )


def second_convolution(net):
    return [module for module in net.modules() if isinstance(module, nn.Conv2d)][1].weight.detach()


@pytest.mark.parametrize(
    ("initializer", "std", "uniform"),
    [
        ("default", math.sqrt(2 / FAN_IN), False),
        ("xavier", math.sqrt(1 / FAN_AVERAGE), True),
        ("msra", math.sqrt(2 / (1.0625 * FAN_AVERAGE)), False),
        ("normal", 0.01, False),
        ("uniform", 0.07 / math.sqrt(3), True),
    ],
)
def test_distribution(initializer, std, uniform):
    weight = second_convolution(build("lenet", initializer))
    assert weight.std().item() == pytest.approx(std, rel=0.015)
    assert abs(weight.mean()) < 0.03 * std
    assert (weight.abs().max() <= 1.0001 * math.sqrt(3) * std) == uniform


def test_orthogonal_takes_channels_last_weights():
    conv = nn.Conv2d(4, 6, 3).to(memory_format=torch.channels_last)
    initialize(conv, INITIALIZERS["orthogonal"])
    rows = conv.weight.flatten(1)
    torch.testing.assert_close(rows @ rows.T, 1.414**2 * torch.eye(6))


@pytest.mark.parametrize(("initializer", "value"), [("one", 1), ("zero", 0)])
@pytest.mark.parametrize("name", ["resnet", "test_resnet"])
def test_only_weights_follow_the_rule(name, initializer, value):
    for key, parameter in build(name, initializer).named_parameters():
        expected = 0 if key.endswith("bias") else value if parameter.ndim > 1 else 1
        assert (parameter == expected).all(), key


@pytest.mark.parametrize(("name", "std"), [("alexnet", 0.01), ("vgg", math.sqrt(1 / (96 * 9)))])
def test_networks_with_their_own_default(name, std):
    assert second_convolution(build(name, side=67)).std().item() == pytest.approx(std, rel=0.015)


def test_seed_decides_the_weights():
    first, again, other = (build("resnet", seed=seed).state_dict() for seed in (1, 1, 2))
    torch.testing.assert_close(first, again, rtol=0, atol=0)
    assert not torch.equal(first["conv0.weight"], other["conv0.weight"])


def test_layers_draw_nothing_while_skipping():
    before = torch.get_rng_state()
    with SkipRandomInit():
        nn.Sequential(nn.Conv2d(3, 4, 3), nn.Linear(4, 4))
    assert torch.equal(torch.get_rng_state(), before)


def test_frozen_parameters_and_embeddings_are_kept():
    net = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.PReLU())
    net.position = nn.Parameter(torch.ones(1, 2, 2))
    before = {key: tensor.clone() for key, tensor in net.state_dict().items()}
    initialize(net, INITIALIZERS["zero"])
    torch.testing.assert_close(net.state_dict(), before)


def test_unknown_initializer():
    with pytest.raises(InputError, match=r"'xaver'. Did you mean xavier\? Use one of default, xavier, msra"):
        build("mlp", "xaver")
