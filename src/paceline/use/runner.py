"""A model on a device, with what feeds it."""

import contextlib
import math

import torch
from torch import nn

from paceline import cpu
from paceline.config.options import as_text
from paceline.config.use import RunOptions
from paceline.data.loader import Loader
from paceline.data.preprocess import Preprocessing
from paceline.data.source import Source
from paceline.errors import InputError
from paceline.memory import keep_freed_memory
from paceline.models.probe import describe
from paceline.train.feed import Feed
from paceline.train.hardware import fastest_layout

PHOTO_PIXELS = 224 * 224
# Starting a GPU, or compiling the CPU's kernels, takes longer than so many photos do without.
FEW_PHOTOS = 48
MAX_AUTO_BATCH = 256


def is_little_work(count: float, rules: Preprocessing) -> bool:
    return count * math.prod(rules.image_shape[1:]) <= FEW_PHOTOS * PHOTO_PIXELS


def usual_batch_size(rules: Preprocessing, device: torch.device) -> int:
    photos = 32 if device.type == "cpu" else 128
    return max(1, min(MAX_AUTO_BATCH, photos * PHOTO_PIXELS // math.prod(rules.image_shape[1:])))


class Runner:
    """Call it as the network. It takes the paths of a run's validation, unless `count` images don't repay them.

    Batch norm isn't folded into the convolutions: with our kernels, which join it to the ReLU, that gains nothing.
    """

    def __init__(
        self,
        net: nn.Module,
        rules: Preprocessing,
        device: torch.device,
        options: RunOptions,
        count: float = math.inf,
    ) -> None:
        self._net, self._rules, self._options = net.to(device), rules, options
        self._paths: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        layout = torch.contiguous_format
        # Finding the layout costs a pass of its own.
        if count > 4:
            keep_freed_memory()
            layout = fastest_layout(net, rules.image_shape)
        if not is_little_work(count, rules):
            self._paths = cpu.fast_paths(device)
        self.feed = Feed(rules, device, layout)
        self.batch_size = options.batch_size or usual_batch_size(rules, device)

    def loader(self, source: Source, cores: int) -> Loader:
        return Loader(source, self._rules, self._options.data_nthreads or cores, self.feed.allocate)

    @torch.no_grad()
    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        dtype = getattr(torch, self._options.dtype)
        mixed = (
            contextlib.nullcontext() if dtype == torch.float32 else torch.autocast(images.device.type, dtype)
        )
        try:
            with mixed, self._paths:
                return self._net(images)
        except torch.OutOfMemoryError:
            raise InputError(
                f"{len(images)} images at once don't fit in memory. Lower --batch-size."
            ) from None
        except (RuntimeError, AssertionError) as error:
            if "image_shape" not in self._options.given:
                raise
            raise InputError(
                f"the model fails on --image-shape {as_text(self._rules.image_shape)} ({describe(error)}). "
                "Use the size that it was trained with."
            ) from None
