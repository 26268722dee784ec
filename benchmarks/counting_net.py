"""A network that counts how often it has trained on each image: `--network counting_net.py:Counting`.

Each image is one flat colour that spells its number. With SGD at rate 1, no momentum and no decay, each
visit lowers that image's entry of `visits` by exactly 1 / global batch.
"""

import time

import torch

IMAGES = 3840


class Count(torch.autograd.Function):
    @staticmethod
    def forward(context, visits, numbers):
        context.numbers = numbers
        return visits.new_zeros(len(numbers), 2)

    @staticmethod
    def backward(context, _):
        return torch.bincount(context.numbers, minlength=IMAGES) / len(context.numbers), None


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.visits = torch.nn.Parameter(torch.zeros(IMAGES))
        # So that a save lasts long enough to be interrupted.
        self.register_buffer("ballast", torch.zeros(2_000_000))

    def forward(self, images):
        time.sleep(0.02)
        return Count.apply(self.visits, (images[:, 0, 0, 0] * 256 + images[:, 1, 0, 0]).round().long())
