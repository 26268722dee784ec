import pytest
import timm
import torch

from paceline.errors import InputError
from paceline.models import build_network, resolve_depth


def build(name, shape=(3, 32, 32), num_layers=None):
    return build_network(name, num_layers=num_layers, num_classes=7, image_shape=shape)


@pytest.mark.parametrize(
    ("name", "shape"),
    [("resnet18.a1_in1k", (1, 28, 28)), ("test_vit", (3, 32, 32)), ("test_vit", (1, 32, 48))],
)
def test_model_fits_the_images(name, shape):
    net = build(name, shape)
    assert net.training
    assert net(torch.randn(2, *shape)).shape == (2, 7)
    assert resolve_depth(name, None, shape) is None


def test_default_is_timms_own_initialisation():
    torch.manual_seed(0)
    expected = timm.create_model("test_resnet", num_classes=7).state_dict(), torch.get_rng_state()
    torch.manual_seed(0)
    built = build("test_resnet").state_dict(), torch.get_rng_state()
    torch.testing.assert_close(built, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("resnett", {"num_layers": 50}, "Unknown --network 'resnett'. Did you mean resnet or"),
        ("convnext_tny", {}, "Did you mean convnext_tiny"),
        ("resnet18.nothing", {}, r"tag that timm doesn't know. Use --network resnet18\.$"),
        ("resnet18", {"num_layers": 18}, "Leave out --num-layers"),
        ("test_convnext", {"shape": (3, 8, 8)}, "--image-shape 3,8,8.*made for --image-shape 3,160,160"),
    ],
)
def test_bad_input(name, options, message):
    with pytest.raises(InputError, match=message):
        build(name, **options)
