"""MXNet's networks that timm has too, with MXNet's settings."""

from typing import Any

from torch import nn

from paceline.models.layers import fix_gamma
from paceline.models.spec import Spec


def create_timm_model(name: str, spec: Spec, **options: Any) -> nn.Module:
    import timm

    return timm.create_model(name, num_classes=spec.num_classes, in_chans=spec.channels, **options)


def inception_v3(spec: Spec) -> nn.Module:
    return _with_default_batch_norm(create_timm_model("inception_v3", spec))


def inception_v4(spec: Spec) -> nn.Module:
    return _with_default_batch_norm(create_timm_model("inception_v4", spec, drop_rate=0.2))


def inception_resnet_v2(spec: Spec) -> nn.Module:
    return _with_default_batch_norm(create_timm_model("inception_resnet_v2", spec, drop_rate=0.2))


def mobilenet(spec: Spec) -> nn.Module:
    return _with_default_batch_norm(create_timm_model("mobilenetv1_100", spec, act_layer=nn.ReLU))


def mobilenet_v2(spec: Spec) -> nn.Module:
    from timm.models._efficientnet_blocks import InvertedResidual

    net = create_timm_model("mobilenetv2_100", spec)
    # MXNet keeps the first block's 1x1 expansion, although it expands by a factor of 1.
    net.set_submodule("blocks.0.0", InvertedResidual(32, 16, exp_ratio=1.0, act_layer=nn.ReLU6))
    return net


def _with_default_batch_norm(net: nn.Module) -> nn.Module:
    """MXNet's operator defaults: no learned scale, and a larger epsilon."""
    for module in net.modules():
        if isinstance(module, nn.BatchNorm2d):
            fix_gamma(module).eps = 1e-3
    return net
