"""`paceline.load_model`."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from paceline.data.decode import BasePicture, DamagedImage, Decoded, Picture, pixels_of, reason_for
from paceline.data.preprocess import Preprocessing
from paceline.errors import InputError
from paceline.models.opening import open_model
from paceline.models.saved import ModelCard
from paceline.train.scoring import logits_of

ImageLike = str | os.PathLike[str] | bytes | Image.Image


@dataclass(frozen=True)
class Preprocess:
    """From a file's path, its bytes or a Pillow image to the (C, H, W) tensor that the model takes."""

    rules: Preprocessing

    def __call__(self, image: ImageLike) -> torch.Tensor:
        channels, height, width = self.rules.image_shape
        pixels = np.empty((height, width, channels), np.uint8)
        try:
            self.rules.render(_picture(image, grey=channels == 1), pixels)
        except (DamagedImage, OSError) as error:
            name = image if isinstance(image, str | os.PathLike) else "the image"
            raise InputError(f"can't read {name}: {reason_for(error)}.") from None
        values = (torch.from_numpy(pixels) - torch.tensor(self.rules.mean)) / torch.tensor(self.rules.std)
        return values.permute(2, 0, 1).contiguous()


def _picture(image: ImageLike, grey: bool) -> BasePicture:
    if isinstance(image, Image.Image):
        # A copy, because turning it upright changes it.
        return Decoded(np.atleast_3d(pixels_of(image.copy(), 1, grey)))
    return Picture(image if isinstance(image, bytes) else Path(image).read_bytes())


class Classifier(nn.Module):
    """From preprocessed (N, C, H, W) batches to the logits that `eval` and `predict` use."""

    def __init__(self, net: nn.Module, card: ModelCard) -> None:
        super().__init__()
        self.net, self.class_names, self.preprocessing = net, card.class_names, card.preprocessing
        self.preprocess = Preprocess(card.preprocessing)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        is_mirrored = self.preprocessing.mirrored and not self.training
        return logits_of(self.net, images, mirrored=True) if is_mirrored else self.net(images)


def load_model(model: str | os.PathLike[str], **overrides: Any) -> Classifier:
    """A run folder, model file, timm name or MXNet .params file, on the CPU and in evaluation mode.

    The module has `class_names`, `preprocess` for one image, the rules of that as `preprocessing`, and the bare
    `net`. `overrides` are `network`, `classes`, `image_shape`, `val_resize`, `rgb_mean` and `rgb_std`, as for `eval`.
    """
    return Classifier(*open_model(os.path.expanduser(model), **overrides)).eval()
