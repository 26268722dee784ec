"""What `--num-layers` means for each family."""

from collections.abc import Iterable
from dataclasses import dataclass

from paceline.errors import InputError
from paceline.models.spec import SMALL_IMAGE_HEIGHT

_VGG_DEPTHS = (11, 13, 16, 19)

_FOUR_STAGE_UNITS = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
    200: (3, 24, 36, 3),
    269: (3, 30, 48, 8),
}
_THREE_STAGE_DEPTHS = "6n+2 below 164 (8, 14, 20, 32, 56, 110, ...) or 9n+2 from 164 (164, 173, ...)"


@dataclass(frozen=True)
class Layout:
    """The sizes of a residual network."""

    units: tuple[int, ...]
    base_width: int
    bottleneck: bool

    @property
    def widths(self) -> list[int]:
        """The channels that each stage puts out."""
        first = self.base_width * (4 if self.bottleneck else 1)
        return [first << stage for stage in range(len(self.units))]


def resnet_layout(depth: int | None, height: int, three_stages_up_to: int) -> Layout:
    """Small images may use either table; the height decides only for depths that are in both."""
    assert depth is not None
    three, four = _three_stages(depth, height), _four_stages(depth)
    layout = (three or four) if height <= three_stages_up_to else (four or three)
    assert layout is not None, "resnet_depth admits only depths that have a layout"
    return layout


def resnet_depth(name: str, num_layers: int | None, height: int) -> int:
    small = height <= SMALL_IMAGE_HEIGHT
    if num_layers is None:
        return 20 if small else 50
    if _four_stages(num_layers) or _three_stages(num_layers, height):
        return num_layers
    valid = _listed(_FOUR_STAGE_UNITS)
    if small:
        raise _bad_depth(name, num_layers, f"{valid}, or {_THREE_STAGE_DEPTHS}")
    raise _bad_depth(
        name,
        num_layers,
        f"{valid} for images {height} high. Images up to {SMALL_IMAGE_HEIGHT} high "
        f"also take {_THREE_STAGE_DEPTHS}",
    )


def vgg_depth(name: str, num_layers: int | None, height: int) -> int:
    if num_layers is None:
        return _VGG_DEPTHS[0]
    if num_layers not in _VGG_DEPTHS:
        raise _bad_depth(name, num_layers, _listed(_VGG_DEPTHS))
    return num_layers


def no_depth(name: str, num_layers: int | None, height: int) -> int | None:
    if num_layers is not None:
        raise InputError(
            f"--network {name} has a fixed depth, so --num-layers {num_layers} would do nothing. "
            "Leave out --num-layers."
        )
    return None


def _four_stages(depth: int) -> Layout | None:
    if depth not in _FOUR_STAGE_UNITS:
        return None
    return Layout(_FOUR_STAGE_UNITS[depth], base_width=64, bottleneck=depth >= 50)


def _three_stages(depth: int, height: int) -> Layout | None:
    bottleneck = depth >= 164
    units, left_over = divmod(depth - 2, 9 if bottleneck else 6)
    if height > SMALL_IMAGE_HEIGHT or units < 1 or left_over:
        return None
    return Layout((units,) * 3, base_width=16, bottleneck=bottleneck)


def _listed(depths: Iterable[int]) -> str:
    return ", ".join(map(str, depths))


def _bad_depth(name: str, num_layers: int, valid: str) -> InputError:
    return InputError(f"--network {name} has no form with --num-layers {num_layers}. Use one of {valid}.")
