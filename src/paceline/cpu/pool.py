"""Max pooling that notes each winner in one byte. torch's takes eight, and scatters the gradient value by value."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paceline.cpu.jit import F32, Code, kernel
from paceline.cpu.machine import lanes


@dataclass(frozen=True)
class Window:
    side: int
    stride: int
    padding: int

    def outputs(self, size: Any) -> Any:
        return (size + 2 * self.padding - self.side) // self.stride + 1


@kernel
def _pool(code: Code, *arguments: Any, window: Window, notes: bool) -> None:
    x, y, winners, count, channels, height, width = arguments
    down, across, span = window.outputs(height), window.outputs(width), range(window.side)
    for line in code.range(*code.share(count * down)):
        # Nothing is hoisted for us, and a division takes longer than a whole window.
        image, band = line // down * height, line % down
        for place in code.range(0, across):
            top, left = (n * window.stride - window.padding for n in (band, place))
            # A tap past the edge repeats the nearest one, which is also in the window.
            rows, columns = (
                [(first + n).at_least(0).at_most(size - 1) for n in span]
                for first, size in ((top, height), (left, width))
            )
            taps = [
                (
                    x + ((image + row) * width + column) * channels,
                    ((row - top) * window.side + column - left).to(F32).spread(lanes()),
                )
                for row, column in itertools.product(rows, columns)
            ]
            for channel in code.range(0, channels, lanes()):
                best, winner = (taps[0][0] + channel).load(), taps[0][1]
                for pixel, number in taps[1:]:
                    value = (pixel + channel).load()
                    wins = (value > best) | value.is_nan()
                    best, winner = wins.choose(value, best), wins.choose(number, winner)
                offset = (line * across + place) * channels + channel
                (y + offset).store(best)
                if notes:
                    (winners + offset).store(winner)


@kernel
def _unpool(code: Code, *arguments: Any, window: Window) -> None:
    x, y, winners, count, channels, height, width = arguments
    down, across = window.outputs(height), window.outputs(width)

    def covering(at: Any, outputs: Any) -> list[tuple[Any, Any]]:
        """The windows that may hold this row or column, and its place in each: past the end where one doesn't."""
        at, found = at + window.padding, []
        for back in range(-(-window.side // window.stride)):
            number = (at // window.stride - back).at_least(0).at_most(outputs - 1)
            place = at - number * window.stride
            holds = number.equals(at // window.stride - back) & (place < window.side)
            found.append((number, holds.choose(place, window.side**2)))
        return found

    for line in code.range(*code.share(count * height)):
        top, rows = line // height * down, covering(line % height, down)
        for place in code.range(0, width):
            taps = [
                (
                    ((top + row) * across + column) * channels,
                    (tap_row * window.side + tap).to(F32).spread(lanes()),
                )
                for (row, tap_row), (column, tap) in itertools.product(rows, covering(place, across))
            ]
            pixel = x + (line * width + place) * channels
            for channel in code.range(0, channels, lanes()):
                shares = [
                    (winners + offset + channel)
                    .load()
                    .equals(number)
                    .choose((y + offset + channel).load(), 0)
                    for offset, number in taps
                ]
                (pixel + channel).store(sum(shares[1:], shares[0]))


def _empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu", memory_format=torch.channels_last)


def pool(x: Tensor, window: Window, notes: bool) -> tuple[Tensor, Tensor]:
    """The maxima of a channels-last batch, and if it `notes` them, their places in their windows."""
    y = _empty((*x.shape[:2], *map(window.outputs, x.shape[2:])), x.dtype)
    winners = _empty(y.shape, torch.uint8) if notes else y
    _pool(x, y, winners, *x.shape, window=window, notes=notes)
    return y, winners


def unpool(gradient: Tensor, winners: Tensor, shape: tuple[int, ...], window: Window) -> Tensor:
    x = _empty(shape, gradient.dtype)
    _unpool(x, gradient.contiguous(memory_format=torch.channels_last), winners, *shape, window=window)
    return x
