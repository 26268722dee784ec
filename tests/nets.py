"""Networks for `--network nets.py:NAME`."""

import os

import torch
from torch import nn


def plain(num_classes):
    """No batch norm, so its gradient doesn't depend on how a batch is divided."""
    return nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16, num_classes)
    )


def normed(num_classes):
    """Has dropout, and batch norm on a single pixel."""
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.BatchNorm2d(4)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.2), nn.Linear(4, num_classes))


class Viewing(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.conv, self.fc = nn.Conv2d(3, 2, 3), nn.Linear(200, num_classes)

    def forward(self, x):
        return self.fc(self.conv(x).view(len(x), -1))


class Fault(nn.Module):
    """FAULT="kind device first last" strikes that device in those training passes, counted from 1."""

    def __init__(self):
        super().__init__()
        self.kind, device, first, last = os.environ["FAULT"].split()
        self.passes = (
            range(int(first), int(last) + 1) if os.environ.get("PACELINE_DEVICE", "0") == device else ()
        )
        self.seen = 0

    def forward(self, x):
        if self.training and torch.is_grad_enabled():
            self.seen += 1
            if self.seen in self.passes:
                if self.kind == "raise":
                    raise ZeroDivisionError("a fault in the user's network")
                return x * float("inf")
        return x


def faulty(num_classes):
    return nn.Sequential(Fault(), normed(num_classes))
