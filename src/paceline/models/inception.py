"""MXNet's GoogLeNet and Inception-BN.

timm has neither, and torchvision's GoogLeNet is another network: it adds batch norm and has 3x3
convolutions in place of the 5x5 ones.
"""

import torch
from torch import Tensor, nn

from paceline.models.layers import GlobalMean
from paceline.models.spec import SMALL_IMAGE_HEIGHT, Spec

Conv = tuple[int, int] | tuple[int, int, int]
"""Output channels, kernel size and, if it isn't 1, stride."""

Path = list[Conv | nn.Module]
"""Convolutions and pooling layers, applied in order."""

Block = list[Path]
"""Paths that read the same input, and whose outputs are joined along the channels."""


class Branches(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self], dim=1)


def googlenet(spec: Spec) -> nn.Module:
    def mixed(single: int, to_3x3: int, of_3x3: int, to_5x5: int, of_5x5: int, pooled: int) -> Block:
        return [
            [(single, 1)],
            [(to_3x3, 1), (of_3x3, 3)],
            [(to_5x5, 1), (of_5x5, 5)],
            [nn.MaxPool2d(3, 1, 1), (pooled, 1)],
        ]

    blocks: list[Block] = [
        _stem(),
        mixed(64, 96, 128, 16, 32, 32),
        mixed(128, 128, 192, 32, 96, 64),
        [[nn.MaxPool2d(3, 2)]],
        mixed(192, 96, 208, 16, 48, 64),
        mixed(160, 112, 224, 24, 64, 64),
        mixed(128, 128, 256, 24, 64, 64),
        mixed(112, 144, 288, 32, 64, 64),
        mixed(256, 160, 320, 32, 128, 128),
        [[nn.MaxPool2d(3, 2)]],
        mixed(256, 160, 320, 32, 128, 128),
        mixed(384, 192, 384, 48, 128, 128),
    ]
    return _assemble(blocks, spec, batch_norm=False)


def inception_bn(spec: Spec) -> nn.Module:
    blocks = _small_bn_blocks() if spec.height <= SMALL_IMAGE_HEIGHT else _full_bn_blocks()
    return _assemble(blocks, spec, batch_norm=True)


def _full_bn_blocks() -> list[Block]:
    def mixed(
        single: int,
        to_3x3: int,
        of_3x3: int,
        to_pair: int,
        of_pair: int,
        pooled: int,
        pool: type[nn.AvgPool2d | nn.MaxPool2d] = nn.AvgPool2d,
    ) -> Block:
        return [
            [(single, 1)],
            [(to_3x3, 1), (of_3x3, 3)],
            [(to_pair, 1), (of_pair, 3), (of_pair, 3)],
            [pool(3, 1, 1), (pooled, 1)],
        ]

    def halving(to_3x3: int, of_3x3: int, to_pair: int, of_pair: int) -> Block:
        return [
            [(to_3x3, 1), (of_3x3, 3, 2)],
            [(to_pair, 1), (of_pair, 3), (of_pair, 3, 2)],
            [nn.MaxPool2d(3, 2, 1)],
        ]

    return [
        _stem(),
        mixed(64, 64, 64, 64, 96, 32),
        mixed(64, 64, 96, 64, 96, 64),
        halving(128, 160, 64, 96),
        mixed(224, 64, 96, 96, 128, 128),
        mixed(192, 96, 128, 96, 128, 128),
        mixed(160, 128, 160, 128, 160, 128),
        mixed(96, 128, 192, 160, 192, 128),
        halving(128, 192, 192, 256),
        mixed(352, 192, 320, 160, 224, 128),
        mixed(352, 192, 320, 192, 224, 128, nn.MaxPool2d),
    ]


def _small_bn_blocks() -> list[Block]:
    def mixed(*widths: tuple[int, int]) -> list[Block]:
        return [[[(of_1x1, 1)], [(of_3x3, 3)]] for of_1x1, of_3x3 in widths]

    def halving(width: int) -> Block:
        return [[(width, 3, 2)], [nn.MaxPool2d(3, 2, 1)]]

    return [
        [[(96, 3)]],
        *mixed((32, 32), (32, 48)),
        halving(80),
        *mixed((112, 48), (96, 64), (80, 80), (48, 96)),
        halving(96),
        *mixed((176, 160), (176, 160)),
    ]


def _stem() -> Block:
    return [[(64, 7, 2), nn.MaxPool2d(3, 2), (64, 1), (192, 3), nn.MaxPool2d(3, 2)]]


def _assemble(blocks: list[Block], spec: Spec, *, batch_norm: bool) -> nn.Module:
    net = nn.Sequential()
    channels = spec.channels
    for block in blocks:
        paths, widths = zip(*(_path(path, channels, batch_norm) for path in block), strict=True)
        net.append(Branches(paths) if len(paths) > 1 else paths[0])
        channels = sum(widths)
    return net.extend([GlobalMean(), nn.Linear(channels, spec.num_classes)])


def _path(steps: Path, channels: int, batch_norm: bool) -> tuple[nn.Sequential, int]:
    """The layers, and the number of channels that they put out."""
    layers = nn.Sequential()
    for step in steps:
        if isinstance(step, nn.Module):
            layers.append(step)
            continue
        width, kernel, stride = (*step, 1)[:3]
        # Batch norm subtracts a bias again, so the one that MXNet has there never gets a gradient.
        layers.append(nn.Conv2d(channels, width, kernel, stride, kernel // 2, bias=not batch_norm))
        if batch_norm:
            layers.append(nn.BatchNorm2d(width))
        layers.append(nn.ReLU(inplace=True))
        channels = width
    return layers, channels
