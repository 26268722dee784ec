"""MXNet's networks without branches or batch norm. Their first dense layer grows with the image."""

import math

import torch
from torch import nn

from paceline.models.spec import Spec


def mlp(spec: Spec) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(spec.image_shape), 128),
        nn.ReLU(inplace=True),
        nn.Linear(128, 64),
        nn.ReLU(inplace=True),
        nn.Linear(64, spec.num_classes),
    )


def lenet(spec: Spec) -> nn.Module:
    # tanh rises, so pooling before it gives MXNet's values for a quarter of the tanh work.
    features = nn.Sequential(
        nn.Conv2d(spec.channels, 20, 5),
        nn.MaxPool2d(2),
        nn.Tanh(),
        nn.Conv2d(20, 50, 5),
        nn.MaxPool2d(2),
        nn.Tanh(),
    )
    return nn.Sequential(
        *features,
        nn.Flatten(),
        nn.Linear(_flat_size(features, spec), 500),
        nn.Tanh(),
        nn.Linear(500, spec.num_classes),
    )


def alexnet(spec: Spec) -> nn.Module:
    """The 2012 widths with response normalisation. torchvision's AlexNet is a later, narrower network."""
    features = nn.Sequential()
    for conv in nn.Conv2d(spec.channels, 96, 11, stride=4), nn.Conv2d(96, 256, 5, padding=2):
        features.extend([conv, nn.ReLU(inplace=True), nn.LocalResponseNorm(5, k=2), nn.MaxPool2d(3, 2)])
    for inputs, outputs in (256, 384), (384, 384), (384, 256):
        features.extend([nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(inplace=True)])
    features.append(nn.MaxPool2d(3, 2))

    head = nn.Sequential(nn.Flatten())
    for inputs in _flat_size(features, spec), 4096:
        head.extend([nn.Linear(inputs, 4096), nn.ReLU(inplace=True), nn.Dropout(0.5)])
    return nn.Sequential(*features, *head, nn.Linear(4096, spec.num_classes))


def vgg(spec: Spec) -> nn.Module:
    from torchvision.models import get_model

    net = get_model(f"vgg{spec.depth}", num_classes=spec.num_classes, init_weights=False)
    net.features[0] = nn.Conv2d(spec.channels, 64, 3, padding=1)
    # torchvision stretches every feature map to 7x7; MXNet fits the dense layer to the map instead.
    net.avgpool = nn.Identity()
    net.classifier[0] = nn.Linear(_flat_size(net.features, spec), 4096)
    return net


def _flat_size(features: nn.Module, spec: Spec) -> int:
    # An empty batch yields the shape without any arithmetic.
    return math.prod(features(torch.empty(0, *spec.image_shape)).shape[1:])
