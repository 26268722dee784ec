"""How an image reaches a trained network. This is stored with the model."""

from dataclasses import dataclass, replace

import numpy as np

from paceline.data.decode import RESIZE_RULE, BasePicture, Box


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

    def render(self, picture: BasePicture, out: np.ndarray) -> None:
        # Cropping first gives the same view and resizes only the pixels that are kept.
        _, height, width = self.image_shape
        scale = cover_scale(picture, height, width, self.resize)
        rows = min(picture.height, max(1, round(height / scale)))
        columns = min(picture.width, max(1, round(width / scale)))
        picture.render(Box((picture.height - rows) // 2, (picture.width - columns) // 2, rows, columns), out)

    def unchanged(self, height: int, width: int) -> "Preprocessing":
        """The rules that leave an image of this size as it is."""
        return replace(self, image_shape=(self.image_shape[0], height, width), resize=min(height, width))
