"""Shallow, wide networks for small images, which learn in few epochs. The layout follows Keller Jordan's airbench."""

from torch import nn

from paceline.models.layers import GlobalMean
from paceline.models.spec import Spec


def _block(inputs: int, outputs: int, pools: bool = False) -> list[nn.Module]:
    # Pooling first leaves batch norm and ReLU a quarter of the values.
    pool = [nn.MaxPool2d(2)] if pools else []
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return [convolution, *pool, nn.BatchNorm2d(outputs, momentum=0.2), nn.ReLU(inplace=True)]


def compact(spec: Spec, widths: tuple[int, ...]) -> nn.Module:
    stages = [
        nn.Sequential(*_block(inputs, outputs, pools=True), *_block(outputs, outputs))
        for inputs, outputs in zip((spec.channels, *widths), widths, strict=False)
    ]
    return nn.Sequential(*stages, GlobalMean(), nn.Linear(widths[-1], spec.num_classes))
