"""Colour augmentation, in place on uint8 images of shape (height, width, channels)."""

import itertools
from collections.abc import Sequence
from statistics import NormalDist

import cv2
import numpy as np

from paceline.config.data import AugmentOptions

DRAWS = 13
LUMA = np.array([0.299, 0.587, 0.114])
# The principal components of ImageNet's colours, one per column, times their eigenvalues (as in AlexNet).
LIGHTING = np.array(
    [[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]]
) * np.array([55.46, 4.794, 1.148])
_ORDERS = list(itertools.permutations(range(3)))
_LEVELS = np.arange(256)


def changes_colour(options: AugmentOptions) -> bool:
    jitter = options.brightness or options.contrast or options.saturation
    return bool(
        jitter or options.max_random_h or options.max_random_s or options.max_random_l or options.pca_noise
    )


def recolour(image: np.ndarray, options: AugmentOptions, draws: Sequence[float]) -> None:
    grey = image.shape[2] == 1
    for step in _ORDERS[int(draws[0] * len(_ORDERS))]:
        amount = (options.brightness, options.contrast, options.saturation)[step]
        if amount:
            (brighten, contrast, saturate)[step](image, 1 + amount * (2 * draws[1 + step] - 1))

    limits = (options.max_random_h, options.max_random_l, options.max_random_s)
    if any(limits):
        # As in MXNet, a weighted sum of two draws makes the extremes rare.
        hue, light, vivid = (
            round(limit * (0.4 * (draws[4 + 2 * i] + 4 * draws[5 + 2 * i]) - 1))
            for i, limit in enumerate(limits)
        )
        if grey:
            _add(image, [light])
        else:
            # Hue is an angle, so it wraps round.
            table = np.dstack([(_LEVELS + hue) % 180, _LEVELS + light, _LEVELS + vivid]).clip(0, 255)
            shifted = cv2.LUT(cv2.cvtColor(image, cv2.COLOR_RGB2HLS), table.astype(np.uint8))
            cv2.cvtColor(shifted, cv2.COLOR_HLS2RGB, image)

    if options.pca_noise:
        normal = NormalDist(0, options.pca_noise)
        shift = LIGHTING @ [normal.inv_cdf(max(draw, 1e-12)) for draw in draws[10:13]]
        _add(image, [LUMA @ shift] if grey else shift.tolist())


def _add(image: np.ndarray, shifts: Sequence[float]) -> None:
    rows = image.reshape(len(image), -1)
    # OpenCV is quick only on two uint8 arrays: adding a colour, or signed values, takes ten times as long.
    for sign, apply in ((1, cv2.add), (-1, cv2.subtract)):
        if any(colour := bytes(min(255, max(0, sign * round(shift))) for shift in shifts)):
            apply(
                rows, np.frombuffer(colour * (image.size // len(colour)), np.uint8).reshape(rows.shape), rows
            )


def brighten(image: np.ndarray, factor: float) -> None:
    cv2.convertScaleAbs(image, image, factor)


def contrast(image: np.ndarray, factor: float) -> None:
    means = cv2.mean(image)
    level = means[0] if image.shape[2] == 1 else LUMA @ means[:3]
    cv2.addWeighted(image, factor, image, 0, (1 - factor) * level, image)


def saturate(image: np.ndarray, factor: float) -> None:
    if image.shape[2] == 3:
        cv2.transform(image, factor * np.eye(3) + (1 - factor) * LUMA, image)
