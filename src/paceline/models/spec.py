"""What every network is built from."""

from dataclasses import dataclass

ImageShape = tuple[int, int, int]
"""Channels, height, width."""

SMALL_IMAGE_HEIGHT = 32
"""Up to this height, the networks that have a form for small images use it."""


@dataclass(frozen=True)
class Spec:
    num_classes: int
    image_shape: ImageShape
    depth: int | None

    @property
    def channels(self) -> int:
        return self.image_shape[0]

    @property
    def height(self) -> int:
        return self.image_shape[1]

    @property
    def shape_flag(self) -> str:
        """The image shape as the user would type it."""
        return f"--image-shape {','.join(map(str, self.image_shape))}"
