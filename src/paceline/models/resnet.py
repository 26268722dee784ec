"""MXNet's residual networks.

In `resnet` and `resnext`, a module's path with `_` for `.` is MXNet's name for the layer:
`stage1.unit2.conv1` is `stage1_unit2_conv1`.
"""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from paceline.models.depths import Layout, resnet_layout
from paceline.models.layers import GlobalMean, fix_gamma
from paceline.models.spec import SMALL_IMAGE_HEIGHT, Spec

Branch = Callable[[int, int, int], list[nn.Conv2d]]
"""From input channels, output channels and stride to the convolutions of a unit's main path."""


def resnet_v2(spec: Spec) -> nn.Module:
    layout = resnet_layout(spec.depth, spec.height, three_stages_up_to=28)
    return ResNet(spec, layout, _bottleneck, pre_activation=True, input_norm=True)


def resnet_v1(spec: Spec) -> nn.Module:
    layout = resnet_layout(spec.depth, spec.height, three_stages_up_to=28)
    bottleneck = partial(_bottleneck, stride_first=True)
    return ResNet(spec, layout, bottleneck, pre_activation=False, input_norm=False)


def resnext(spec: Spec) -> nn.Module:
    layout = resnet_layout(spec.depth, spec.height, three_stages_up_to=32)
    bottleneck = partial(_bottleneck, narrowing=2, groups=32)
    return ResNet(spec, layout, bottleneck, pre_activation=False, input_norm=True)


class ResNet(nn.Module):
    def __init__(
        self, spec: Spec, layout: Layout, bottleneck: Branch, *, pre_activation: bool, input_norm: bool
    ) -> None:
        super().__init__()
        small = spec.height <= SMALL_IMAGE_HEIGHT
        channels = layout.base_width
        self.bn_data = fix_gamma(_norm(spec.channels)) if input_norm else None
        self.conv0 = _conv(spec.channels, channels, 3) if small else _conv(spec.channels, channels, 7, 2)

        layers: dict[str, nn.Module] = {}
        if not (small and input_norm):
            layers["bn0"] = _norm(channels)
        if not small:
            layers["relu0"] = nn.ReLU(inplace=True)
            layers["pool0"] = nn.MaxPool2d(3, stride=2, padding=1)

        unit = PreActivationUnit if pre_activation else PostActivationUnit
        branch = bottleneck if layout.bottleneck else _basic
        for stage, (count, width) in enumerate(zip(layout.units, layout.widths, strict=True), start=1):
            stride = 1 if stage == 1 else 2
            # MXNet projects the shortcut in every stage's first unit, even where the shapes agree.
            units = [unit(branch(channels, width, stride), _conv(channels, width, 1, stride))]
            units += [unit(branch(width, width, 1), None) for _ in range(count - 1)]
            named: OrderedDict[str, nn.Module] = OrderedDict((f"unit{i}", u) for i, u in enumerate(units, 1))
            layers[f"stage{stage}"] = nn.Sequential(named)
            channels = width

        if pre_activation:
            layers["bn1"] = _norm(channels)
            layers["relu1"] = nn.ReLU(inplace=True)
        layers["pool1"] = GlobalMean()
        layers["fc1"] = nn.Linear(channels, spec.num_classes)

        for name, layer in layers.items():
            self.add_module(name, layer)
        self._after_conv0 = tuple(layers)

    def forward(self, x: Tensor) -> Tensor:
        x = self._first_convolution(x)
        for name in self._after_conv0:
            x = getattr(self, name)(x)
        return x

    def _first_convolution(self, x: Tensor) -> Tensor:
        if self.bn_data is None:
            return self.conv0(x)
        normalised = self.bn_data(x)
        if x.requires_grad or not normalised.requires_grad:
            return self.conv0(normalised)
        # The shift's gradient is all that is wanted from conv0's gradient for its input, which is
        # slow for so few channels. Convolution is linear and the shift is the same for every image,
        # so one image of zeros that carries the shift's gradient can stand in for the batch.
        conv, shift = self.conv0, self.bn_data.bias
        zeros = (shift - shift.detach()).view(1, -1, 1, 1).expand(1, *x.shape[1:])
        zeros = zeros.contiguous(memory_format=torch.channels_last)
        carrier = F.conv2d(zeros, conv.weight.detach(), None, conv.stride, conv.padding)
        # With channels as the last axis, the gradient's sum over the batch runs along memory.
        output = conv(normalised.detach()).permute(0, 2, 3, 1) + carrier.permute(0, 2, 3, 1)
        return output.permute(0, 3, 1, 2)


class PreActivationUnit(nn.Module):
    """Batch norm and ReLU before each convolution; a projected shortcut starts after the first ReLU."""

    def __init__(self, convs: list[nn.Conv2d], projection: nn.Conv2d | None) -> None:
        super().__init__()
        self.bn1, self.conv1 = _norm(convs[0].in_channels), convs[0]
        self.bn2, self.conv2 = _norm(convs[1].in_channels), convs[1]
        self.bottleneck = len(convs) == 3
        if self.bottleneck:
            self.bn3, self.conv3 = _norm(convs[2].in_channels), convs[2]
        self.sc = projection

    def forward(self, x: Tensor) -> Tensor:
        y = F.relu_(self.bn1(x))
        shortcut = x if self.sc is None else self.sc(y)
        y = self.conv2(F.relu_(self.bn2(self.conv1(y))))
        if self.bottleneck:
            y = self.conv3(F.relu_(self.bn3(y)))
        return y.add_(shortcut)


class PostActivationUnit(nn.Module):
    """Batch norm after each convolution, and the last ReLU after the sum."""

    def __init__(self, convs: list[nn.Conv2d], projection: nn.Conv2d | None) -> None:
        super().__init__()
        self.conv1, self.bn1 = convs[0], _norm(convs[0].out_channels)
        self.conv2, self.bn2 = convs[1], _norm(convs[1].out_channels)
        self.bottleneck = len(convs) == 3
        if self.bottleneck:
            self.conv3, self.bn3 = convs[2], _norm(convs[2].out_channels)
        self.sc = projection
        if projection is not None:
            self.sc_bn = _norm(projection.out_channels)

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(F.relu_(self.bn1(self.conv1(x)))))
        if self.bottleneck:
            y = self.bn3(self.conv3(F.relu_(y)))
        return F.relu_(y.add_(x if self.sc is None else self.sc_bn(self.sc(x))))


def _basic(inputs: int, outputs: int, stride: int) -> list[nn.Conv2d]:
    return [_conv(inputs, outputs, 3, stride), _conv(outputs, outputs, 3)]


def _bottleneck(
    inputs: int, outputs: int, stride: int, *, narrowing: int = 4, groups: int = 1, stride_first: bool = False
) -> list[nn.Conv2d]:
    inner = outputs // narrowing
    first, second = (stride, 1) if stride_first else (1, stride)
    return [_conv(inputs, inner, 1, first), _conv(inner, inner, 3, second, groups), _conv(inner, outputs, 1)]


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, groups=groups, bias=False)


def _norm(channels: int) -> nn.BatchNorm2d:
    return nn.BatchNorm2d(channels, eps=2e-5)
