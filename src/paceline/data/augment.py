"""Training's view of an image: MXNet's stages (warp, pad, crop, colour), driven by explicit random numbers."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from paceline.config.data import AugmentOptions
from paceline.config.data_rules import asks_for_other_crop
from paceline.data import colour, randaugment
from paceline.data.decode import MAX_PIXELS, BasePicture, Box, DamagedImage, resize_into
from paceline.data.order import uniforms
from paceline.data.preprocess import Preprocessing, cover_scale

CROP_TRIES = 10
# Each stage has its own place in a sample's row of draws, so turning one on doesn't change the others.
MIRROR, TOP, LEFT, SIDE, SHEAR, ANGLE, SCALE, STRETCH, TRIES = range(9)
COLOUR = TRIES + 3 * CROP_TRIES
RANDAUGMENT = COLOUR + colour.DRAWS
DRAWS = RANDAUGMENT + randaugment.DRAWS


def _between(low: float, high: float, draw: float) -> float:
    return low + (high - low) * draw


class Augmentation:
    def __init__(self, options: AugmentOptions, preprocessing: Preprocessing) -> None:
        self._options = options
        self._preprocessing = preprocessing
        _, self._height, self._width = preprocessing.image_shape
        low, high = options.min_random_aspect_ratio, options.max_random_aspect_ratio
        self._ratios = (1 - high, 1 + high) if low is None else (low, high)
        self._warps = bool(
            options.max_random_rotate_angle
            or options.max_random_shear_ratio
            or (options.min_random_scale, options.max_random_scale) != (1, 1)
            or (not options.random_resized_crop and self._ratios != (1, 1))
        )
        self._crops = options.random_resized_crop or asks_for_other_crop(options)
        self._recolours = colour.changes_colour(options)

    def draws(self, seed: int, epoch: int, indexes: np.ndarray, count: int = DRAWS) -> np.ndarray:
        """Each sample's first `count` random numbers."""
        draws = uniforms(seed, epoch, indexes, count)
        if self._options.alternate_mirror:
            draws[:, MIRROR] = (uniforms(seed, 0, indexes, MIRROR + 1)[:, MIRROR] + epoch % 2 / 2) % 1
        return draws

    def render(self, picture: BasePicture, out: np.ndarray, draws: Sequence[float]) -> None:
        options = self._options
        if self._warps or options.pad_size or options.resize:
            canvas = self._canvas(picture, out.shape[2], draws)
            top, left, rows, columns = self._crop(canvas.shape[0], canvas.shape[1], draws)
            resize_into(canvas[top : top + rows, left : left + columns], out)
        elif self._crops:
            picture.render(self._crop(picture.height, picture.width, draws), out)
        else:
            self._preprocessing.render(picture, out)
        if options.random_mirror and draws[MIRROR] < 0.5:
            cv2.flip(out, 1, out)
        if options.randaugment:
            randaugment.apply(out, options, draws[RANDAUGMENT:])
        if self._recolours:
            colour.recolour(out, options, draws[COLOUR:])

    def only_shifts(self, height: int, width: int) -> bool:
        """Whether every view of an image of this size is a window on it once padded, mirrored or not."""
        options = self._options
        if self._warps or self._recolours or options.randaugment:
            return False
        if options.random_resized_crop or options.max_crop_size > 0:
            return False
        if short_side := options.resize or (0 if self._crops else self._preprocessing.resize):
            return (height, width, short_side) == (self._height, self._width, min(height, width))
        return min(height - self._height, width - self._width) + 2 * options.pad_size >= 0

    def shifts(self, height: int, width: int, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Where `only_shifts` holds: each window's top and left on the padded image, and whether it is mirrored."""
        slack = np.array([height - self._height, width - self._width]) + 2 * self._options.pad_size
        if self._options.random_crop:
            corners = (draws[:, [TOP, LEFT]] * (slack + 1)).astype(np.int64)
        else:
            corners = np.tile(slack // 2, (len(draws), 1))
        return corners[:, 0], corners[:, 1], (draws[:, MIRROR] < 0.5) & self._options.random_mirror

    def _canvas(self, picture: BasePicture, channels: int, draws: Sequence[float]) -> np.ndarray:
        """The whole image, resized, warped and padded."""
        options = self._options
        short_side = options.resize or (0 if self._crops else self._preprocessing.resize)
        scale = cover_scale(picture, self._height, self._width, short_side) if short_side else 1
        rows, columns = max(1, round(picture.height * scale)), max(1, round(picture.width * scale))
        if rows * columns * options.max_random_scale**2 > MAX_PIXELS:
            raise DamagedImage(f"once enlarged, it would have over {MAX_PIXELS:,} pixels")
        canvas: np.ndarray = np.empty((rows, columns, channels), np.uint8)
        picture.render(Box(0, 0, picture.height, picture.width), canvas)
        fill, pad = (options.fill_value,) * 3, options.pad_size
        if self._warps:
            matrix, size = self._warp(rows, columns, draws)
            canvas = cv2.warpAffine(canvas, matrix, size, borderValue=fill)
        if pad:
            canvas = cv2.copyMakeBorder(canvas, pad, pad, pad, pad, cv2.BORDER_CONSTANT, value=fill)
        return canvas

    def _warp(self, rows: int, columns: int, draws: Sequence[float]) -> tuple[np.ndarray, tuple[int, int]]:
        options = self._options
        shear = options.max_random_shear_ratio * _between(-1, 1, draws[SHEAR])
        angle = math.radians(options.max_random_rotate_angle * _between(-1, 1, draws[ANGLE]))
        scale = _between(options.min_random_scale, options.max_random_scale, draws[SCALE])
        ratio = 1 if options.random_resized_crop else _between(*self._ratios, draws[STRETCH])
        stretch = np.diag([1, ratio]) * 2 * scale / (1 + ratio)
        turn = np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
        linear = np.array([[1, shear], [0, 1]]) @ stretch @ turn
        size = (max(1, round(columns * scale)), max(1, round(rows * scale)))
        shift = (np.array(size) - 1 - linear @ (columns - 1, rows - 1)) / 2
        return np.column_stack([linear, shift]), size

    def _crop(self, height: int, width: int, draws: Sequence[float]) -> Box:
        options = self._options
        if options.random_resized_crop:
            if size := self._resized_crop_size(height, width, draws):
                return self._place(size, height, width, draws[TOP], draws[LEFT])
            # No try fitted, so take the most of the centre that has the input's shape.
            scale = min(height / self._height, width / self._width)
        else:
            # A window of the input's size, or the largest that a smaller image has room for.
            scale = min(1, height / self._height, width / self._width)
        size = (max(1, round(self._height * scale)), max(1, round(self._width * scale)))
        if options.max_crop_size > 0:
            side = min(
                int(_between(options.min_crop_size, options.max_crop_size + 1, draws[SIDE])), height, width
            )
            size = (side, side)
        if options.random_crop:
            return self._place(size, height, width, draws[TOP], draws[LEFT])
        return Box((height - size[0]) // 2, (width - size[1]) // 2, *size)

    def _resized_crop_size(self, height: int, width: int, draws: Sequence[float]) -> tuple[int, int] | None:
        least, most = self._options.min_random_area, self._options.max_random_area
        low, high = self._ratios
        for at in range(TRIES, COLOUR, 3):
            area = height * width * (least + (most - least) * draws[at])
            ratio = low + (high - low) * draws[at + 1]
            # The ratio is the stretch that the resize causes, so it is relative to the input's own shape.
            ratio = (1 / ratio if draws[at + 2] < 0.5 else ratio) * self._width / self._height
            rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < rows <= height and 0 < columns <= width:
                return rows, columns
        return None

    @staticmethod
    def _place(size: tuple[int, int], height: int, width: int, down: float, across: float) -> Box:
        return Box(int(down * (height - size[0] + 1)), int(across * (width - size[1] + 1)), *size)
