"""How an image reaches a trained network. This is stored with the model."""

import math
import statistics
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from paceline.config.data import MAX_SIDE
from paceline.data.decode import MAX_SHRINK, RESIZE_RULE, BasePicture, Box, halvings

# A large JPEG is first shrunk in the DCT, but stays this many times the size that Pillow's filter makes of it.
# From three on, Pillow's documentation calls the result indistinguishable.
REDUCING_GAP = 3


def pillow_rule(interpolation: str, crop_mode: str) -> str:
    """The resize rule that does as timm's transform does with these settings."""
    return f"pillow-{interpolation}" + ("" if crop_mode == "center" else f"-{crop_mode}")


PILLOW_RULES = {
    pillow_rule(method.name.lower(), mode): (method, mode)
    for method in (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS)
    for mode in ("center", "squash", "border")
}


def per_channel(values: tuple[float, ...], channels: int) -> tuple[float, ...]:
    return values if len(values) == channels else (statistics.fmean(values),) * channels


def cover_scale(picture: BasePicture, height: int, width: int, short_side: int) -> float:
    """The factor at which a picture covers the input, grown so that the input's short side is `short_side`."""
    return max(height / picture.height, width / picture.width) * short_side / min(height, width)


@dataclass(frozen=True)
class Preprocessing:
    """Scale the short side to `resize`, crop the centre, then take (pixel - mean) / std on 0 to 255."""

    image_shape: tuple[int, int, int]
    resize: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    resize_rule: str = RESIZE_RULE
    # Whether the logits are the mean over the image and its mirror image.
    mirrored: bool = False

    def check(self) -> None:
        """Raise ValueError or TypeError unless rules that were read from a file can be followed."""
        channels, height, width = self.image_shape
        if not all(
            isinstance(n, int) and 0 < n <= 2 * MAX_SIDE for n in (channels, height, width, self.resize)
        ):
            raise ValueError(f"its image sizes are not within 1 to {2 * MAX_SIDE:,}")
        if channels not in (1, 3) or not len(self.mean) == len(self.std) == channels:
            raise ValueError("it needs 1 or 3 channels, with a mean and a std for each")
        if not all(map(math.isfinite, self.mean + self.std)) or min(self.std) <= 0:
            raise ValueError("its mean and std must be finite, and std above 0")
        if self.resize_rule != RESIZE_RULE and self.resize_rule not in PILLOW_RULES:
            raise ValueError(f"this Paceline doesn't know the resize rule {self.resize_rule!r}")

    def render(self, picture: BasePicture, out: np.ndarray) -> None:
        """Write the network's view into `out`, a contiguous uint8 array (height, width, channels)."""
        if self.resize_rule in PILLOW_RULES:
            self._render_as_timm(picture, out)
            return
        # Cropping first gives the same view and resizes only the pixels that are kept.
        _, height, width = self.image_shape
        scale = cover_scale(picture, height, width, self.resize)
        rows = min(picture.height, max(1, round(height / scale)))
        columns = min(picture.width, max(1, round(width / scale)))
        picture.render(Box((picture.height - rows) // 2, (picture.width - columns) // 2, rows, columns), out)

    def _render_as_timm(self, picture: BasePicture, out: np.ndarray) -> None:
        method, mode = PILLOW_RULES[self.resize_rule]
        channels, height, width = self.image_shape
        rows, columns = self._scaled_size(picture, mode)
        (top, to_row, kept_rows), (left, to_column, kept_columns) = (
            _centred(rows, height),
            _centred(columns, width),
        )
        gap = halvings(picture.height, picture.width, REDUCING_GAP * rows, REDUCING_GAP * columns)
        shrink = min(MAX_SHRINK, gap) if picture.scales else 1
        pixels = picture.decode(shrink, channels == 1, picture.height)
        down, across = picture.height / shrink / rows, picture.width / shrink / columns
        # The filter reaches past the box, so this equals resizing the whole picture and cropping that.
        right = min((left + kept_columns) * across, pixels.shape[1])
        box = (left * across, top * down, right, min((top + kept_rows) * down, len(pixels)))
        image = Image.fromarray(pixels[..., 0] if channels == 1 else pixels)
        view = np.atleast_3d(np.asarray(image.resize((kept_columns, kept_rows), method, box)))
        if view.shape != out.shape:
            out[:] = np.round(self.mean).clip(0, 255) if mode == "border" else 0
        out[to_row : to_row + kept_rows, to_column : to_column + kept_columns] = view

    def _scaled_size(self, picture: BasePicture, mode: str) -> tuple[int, int]:
        _, height, width = self.image_shape
        rows, columns = (side * self.resize // min(height, width) for side in (height, width))
        if mode == "squash":
            return rows, columns
        if mode == "center" and height == width:
            # torchvision rounds the long side down.
            short = min(picture.height, picture.width)
            return picture.height * rows // short, picture.width * rows // short
        ratio = (max if mode == "border" else min)(picture.height / rows, picture.width / columns)
        return max(1, round(picture.height / ratio)), max(1, round(picture.width / ratio))

    def unchanged(self, height: int, width: int) -> "Preprocessing":
        """The rules that leave an image of this size as it is."""
        return replace(self, image_shape=(self.image_shape[0], height, width), resize=min(height, width))


def _centred(length: int, wanted: int) -> tuple[int, int, int]:
    """Along one axis of a centre crop that pads what is missing: where from, where to, and how many pixels."""
    if length < wanted:
        return 0, (wanted - length) // 2, length
    return round((length - wanted) / 2), 0, wanted
