"""Networks for `--network nets.py:NAME`."""

import os
import signal
import sys
import time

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
    """FAULT="kind rank first last [validation]" strikes that rank in those passes of its process, from 1.

    Under the launcher, only the job's first attempt is struck.
    """

    def __init__(self, net):
        super().__init__()
        self.net = net
        self.kind, rank, first, last, *self.in_validation = os.environ["FAULT"].split()
        is_struck = rank in ("all", os.environ.get("PACELINE_DEVICE", os.environ.get("RANK", "0")))
        is_first_attempt = os.environ.get("PACELINE_RESTARTS", "0") == "0"
        self.passes = range(int(first), int(last) + 1) if is_struck and is_first_attempt else ()
        self.seen = 0
        self.has_trained = False

    def forward(self, x):
        is_training = self.training and torch.is_grad_enabled()
        self.has_trained |= is_training
        if self.has_trained and is_training != bool(self.in_validation):
            self.seen += 1
            if self.seen in self.passes:
                x = self.strike(x)
        return self.net(x)

    def strike(self, x):
        if self.kind == "raise":
            raise ZeroDivisionError("a fault in the user's network")
        if self.kind.startswith("SIG"):
            os.kill(os.getpid(), getattr(signal, self.kind))
        if self.kind == "hang":
            time.sleep(1000)
        if self.kind == "slow":
            print("slow pass", file=sys.stderr)
            time.sleep(0.5)
        if self.kind == "poison":
            self.net[0].bias.data.fill_(float("nan"))
        return x * float("inf") if self.kind == "inf" else x


def faulty(num_classes):
    """Its middle layer is large enough to be compressed."""
    net = normed(num_classes)
    net[-1] = nn.Sequential(nn.Linear(4, 128), nn.Tanh(), nn.Linear(128, 128), nn.Linear(128, num_classes))
    return Fault(net)
