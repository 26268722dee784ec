"""RandAugment (Cubuk and others, 2019), in place on uint8 images, driven by explicit random numbers.

Each operation takes a strength from -1 to 1. Those that have no direction ignore its sign.
"""

import math
from collections.abc import Callable, Sequence

import cv2
import numpy as np

from paceline.config.data import MAX_RANDAUGMENT_OPS, AugmentOptions
from paceline.data import colour

DRAWS = 2 * MAX_RANDAUGMENT_OPS
_LEVELS = np.arange(256, dtype=np.uint8)


def _by_channel(image: np.ndarray, change: Callable[[np.ndarray], np.ndarray]) -> None:
    cv2.merge([change(channel) for channel in cv2.split(image)], image)


def _stretch(channel: np.ndarray) -> np.ndarray:
    low, high, _, _ = cv2.minMaxLoc(channel)
    return cv2.normalize(channel, channel, 0, 255, cv2.NORM_MINMAX) if low < high else channel


def _sharpen(image: np.ndarray, strength: float) -> None:
    cv2.addWeighted(image, 1 + 0.9 * strength, cv2.blur(image, (3, 3)), -0.9 * strength, 0, image)


def _solarise(image: np.ndarray, strength: float) -> None:
    cv2.LUT(image, np.where(256 * (1 - abs(strength)) <= _LEVELS, ~_LEVELS, _LEVELS), image)


def _posterise(image: np.ndarray, strength: float) -> None:
    image &= np.uint8(256 - 2 ** round(4 * abs(strength)))


def _rotation(strength: float) -> list[list[float]]:
    cos, sin = math.cos(strength * math.pi / 6), math.sin(strength * math.pi / 6)
    return [[cos, sin, 0], [-sin, cos, 0]]


TONES: tuple[Callable[[np.ndarray, float], object], ...] = (
    lambda image, strength: None,
    lambda image, strength: _by_channel(image, _stretch),
    lambda image, strength: _by_channel(image, cv2.equalizeHist),
    lambda image, strength: colour.brighten(image, 1 + 0.9 * strength),
    lambda image, strength: colour.contrast(image, 1 + 0.9 * strength),
    lambda image, strength: colour.saturate(image, 1 + 0.9 * strength),
    _sharpen,
    _solarise,
    _posterise,
)
# Each gives an affine map about the centre, whose last column is a share of the width and the height.
WARPS: tuple[Callable[[float], list[list[float]]], ...] = (
    _rotation,
    lambda strength: [[1, 0.3 * strength, 0], [0, 1, 0]],
    lambda strength: [[1, 0, 0], [0.3 * strength, 1, 0]],
    lambda strength: [[1, 0, 0.45 * strength], [0, 1, 0]],
    lambda strength: [[1, 0, 0], [0, 1, 0.45 * strength]],
)


def apply(image: np.ndarray, options: AugmentOptions, draws: Sequence[float]) -> None:
    for at in range(0, 2 * options.randaugment_ops, 2):
        which = int(draws[at] * (len(TONES) + len(WARPS)))
        strength = math.copysign(options.randaugment / 10, draws[at + 1] - 0.5)
        if which < len(TONES):
            TONES[which](image, strength)
            continue
        matrix, size = np.array(WARPS[which - len(TONES)](strength), float), image.shape[1::-1]
        centre = (np.array(size) - 1) / 2
        matrix[:, 2] = matrix[:, 2] * size + centre - matrix[:, :2] @ centre
        cv2.warpAffine(image.copy(), matrix, size, image, borderValue=(options.fill_value,) * 3)
