"""What happens to a whole batch on its device: shrinking early in the run, mixup and CutMix, and its loss."""

import math
import random

import torch.nn.functional as F
from torch import Tensor

from paceline.config.train import TrainConfig

# A run is cut into so many equal stages, the last of which is at the full size.
STAGES = 4


def sizes(config: TrainConfig) -> list[tuple[int, int]]:
    """The height and width at each stage of the run."""
    _, height, width = config.image_shape
    side = min(height, width)
    start, unit = config.start_size or side, 16 if side >= 128 else 4
    between = (start + (side - start) * stage / (STAGES - 1) for stage in range(1, STAGES - 1))
    sides = [start, *(min(side, max(start, unit * round(value / unit))) for value in between), side]
    return [(round(height * own / side), round(width * own / side)) for own in sides]


def shrink(images: Tensor, size: tuple[int, int]) -> Tensor:
    if images.shape[2:] == size:
        return images
    # Down to half the size, plain interpolation still reads every pixel.
    return F.interpolate(images, size, mode="bilinear", antialias=2 * size[0] < images.shape[2])


def mix(images: Tensor, config: TrainConfig, seed: int) -> tuple[Tensor, float]:
    """Each image mixed with the one before it, and the share that is still its own: at least half."""
    if not (config.mixup or config.cutmix) or len(images) < 2:
        return images, 1.0
    draw = random.Random(seed)
    cuts = not config.mixup or (config.cutmix and draw.random() < 0.5)
    alpha = config.cutmix if cuts else config.mixup
    other = 0.5 - abs(draw.betavariate(alpha, alpha) - 0.5)
    if not cuts:
        return images.lerp(images.roll(1, 0), other), 1 - other
    height, width = images.shape[2:]
    rows, columns = int(height * math.sqrt(other)), int(width * math.sqrt(other))
    top, left = draw.randint(0, height - rows), draw.randint(0, width - columns)
    box = (..., slice(top, top + rows), slice(left, left + columns))
    mixed = images.clone()
    mixed[box] = images[box].roll(1, 0)
    return mixed, 1 - rows * columns / (height * width)


def mixed_loss(logits: Tensor, labels: Tensor, own_share: float, smoothing: float) -> Tensor:
    loss = F.cross_entropy(logits, labels, label_smoothing=smoothing)
    if own_share == 1:
        return loss
    return F.cross_entropy(logits, labels.roll(1), label_smoothing=smoothing).lerp(loss, own_share)
