"""3x3 convolution by Winograd's F(4x4, 3x3), which needs a quarter of the multiplications.

Images are cut into tiles of 4x4 outputs. Each tile is transformed to 6x6 points, each point takes one matrix
product over the channels, and the result is transformed back. Tiles go through all three stages in chunks that
stay in the cache. The method is Lavin and Gray's, "Fast Algorithms for Convolutional Neural Networks".
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paceline.cpu.jit import Code, Pointer, Value, Variable, kernel
from paceline.cpu.machine import lanes
from paceline.cpu.products import ROW_MULTIPLE, Matrix, block_height, multiply_panel, panel_width

# The polynomials are evaluated at 0, ±A, ±B and infinity. These round less than the usual 1 and 2.
A, B = 0.625, 1.5
SCALES = (1 / (A * B) ** 2, 1 / (2 * A**2 * (A**2 - B**2)), 1 / (2 * B**2 * (B**2 - A**2)))
POINTS = 36
Line = Sequence[Value]


def _pixels_to_points(d: Line) -> Line:
    points = [d[4] + (A * B) ** 2 * d[0] - (A**2 + B**2) * d[2]]
    for own, other in ((A, B), (B, A)):
        even, odd = d[4] - other**2 * d[2], d[3] - other**2 * d[1]
        points += [even + own * odd, even - own * odd]
    return [*points, d[5] + (A * B) ** 2 * d[1] - (A**2 + B**2) * d[3]]


def _evaluate(terms: Line) -> Line:
    """A polynomial of three or four terms, at the six points."""
    points = [terms[0]]
    for x in (A, B):
        even, odd = terms[0] + x**2 * terms[2], terms[1] + x**2 * terms[3] if len(terms) > 3 else terms[1]
        points += [even + x * odd, even - x * odd]
    return [*points, terms[-1]]


def _gather(m: Line, count: int) -> Line:
    """The transpose of `_evaluate`."""
    pairs = ((m[1] + m[2], m[3] + m[4]), (m[1] - m[2], m[3] - m[4]))
    terms = [m[0] + pairs[0][0] + pairs[0][1]]
    terms += [A**n * pairs[n % 2][0] + B**n * pairs[n % 2][1] for n in range(1, count)]
    return [*terms[:-1], terms[-1] + m[5]]


def _scaled(m: Line) -> Line:
    return [*(m[n] * SCALES[(n + 1) // 2] for n in range(5)), m[5]]


def _transform(rule: Callable[[Line], Line], places: Sequence[Pointer]) -> Iterator[Value]:
    """Applies `rule` down the columns of a square and then along its rows. Both squares are in row order."""
    side = math.isqrt(len(places))
    columns = [rule([place.load() for place in places[column::side]]) for column in range(side)]
    for row in zip(*columns, strict=True):
        yield from rule(row)


@dataclass(frozen=True)
class Images:
    """A channels-last batch. `spare` is one pixel that stands in for all those past the edge."""

    start: Pointer
    spare: Pointer
    height: Value
    width: Value
    channels: int

    def locate(self, tile: Value) -> tuple[Value, Value, Value]:
        """A tile's top and left in its image, and the number of its first pixel in the batch."""
        across, down = (self.width + 3) // 4, (self.height + 3) // 4
        top, left = tile // across % down * 4, tile % across * 4
        return top, left, (tile // across // down * self.height + top) * self.width + left

    def pixels(self, tile: Value, margin: int) -> list[Pointer]:
        (top, left, number), span = self.locate(tile), range(-margin, 4 + margin)
        corner = self.start + number * self.channels
        rows, columns = (
            {n: (first + n >= 0) & (first + n < size) for n in span}
            for first, size in ((top, self.height), (left, self.width))
        )
        return [
            (rows[y] & columns[x]).choose(
                corner + y * self.channels * self.width + x * self.channels, self.spare
            )
            for y in span
            for x in span
        ]


@dataclass(frozen=True)
class Plan:
    """How the tiles are shared out.

    With few channels the weights fit in a core's cache, and each thread takes its own tiles through all stages.
    With many, the threads work `together` on one chunk, so that each reads only its part of the weights.
    """

    together: bool
    chunk: int

    @classmethod
    def choose(cls, inputs: int, outputs: int) -> "Plan":
        if inputs * outputs <= 128 * 128:
            return cls(False, 4 * ROW_MULTIPLE)
        return cls(True, max(11, 11_264 // (inputs + outputs)) * ROW_MULTIPLE)

    @property
    def teams(self) -> int:
        return 1 if self.together else torch.get_num_threads()

    def steps(self, channels: int) -> tuple[int, int]:
        """In a buffer of points, from tile to tile and from point to point. Powers of two would share cache sets."""
        row = channels + 16 * (channels >= 128)
        return row, self.chunk * row // 32 * 32 + 48

    def buffer(self, channels: int) -> Tensor:
        return torch.empty(self.teams, POINTS, self.steps(channels)[1], dtype=torch.float32, device="cpu")

    def own(self, code: Code, buffer: Pointer, size: int) -> Pointer:
        return buffer if self.together else buffer + code.thread * size

    def chunks(self, code: Code, tiles: Value) -> Iterator[tuple[Value, Value, Value]]:
        """Each chunk's first tile, its length, and whether another came before it."""
        start, stop = (code.integer(0), tiles) if self.together else code.share(tiles)
        for first in code.range(start, stop, self.chunk):
            yield first, (stop - first).at_most(self.chunk), first > start

    def fetcher(self, first: Value, blocks: int, *batches: Images) -> Callable[[], None]:
        """Memory would idle during the products. Called so many times, this fetches the next chunk's pixels."""
        _, left, number = batches[0].locate(first + self.chunk)
        pixel, stride = Variable(number + 3 * left + 2 * batches[0].width), -(-16 * self.chunk // blocks)

        def fetch() -> None:
            for images in () if self.together else batches:
                for value in range(0, stride * images.channels, 64 // images.start.dtype.itemsize):
                    (images.start + pixel.value * images.channels + value).prefetch()
            pixel.value += stride

        return fetch

    def stage(self, code: Code, count: Any) -> Iterator[Value]:
        yield from code.range(*(code.share(count) if self.together else (0, count)))
        if self.together:
            code.wait_for_all()


class Points:
    """A chunk's transformed tiles: for each point, a matrix of tiles by channels."""

    def __init__(self, code: Code, plan: Plan, buffer: Pointer, channels: int) -> None:
        self._code, self._channels = code, channels
        self.row, self._plane = plan.steps(channels)
        self._start = plan.own(code, buffer, POINTS * self._plane)

    def at(self, point: Any, channel: Any = 0) -> Pointer:
        return self._start + point * self._plane + channel

    def fill(self, slot: Value, pixels: list[Pointer]) -> None:
        """From a tile's 6x6 inputs, or from the gradients of its 4x4 outputs."""
        rule = _pixels_to_points if len(pixels) == POINTS else _evaluate
        for channel in self._code.range(0, self._channels, lanes()):
            first = self.at(0, slot * self.row + channel)
            for point, value in enumerate(_transform(rule, [pixel + channel for pixel in pixels])):
                (first + point * self._plane).store(value)

    def drain(self, slot: Value, pixels: list[Pointer]) -> None:
        for channel in self._code.range(0, self._channels, lanes()):
            first = self.at(0, slot * self.row + channel)
            values = _transform(lambda m: _gather(m, 4), [first + n * self._plane for n in range(POINTS)])
            for pixel, value in zip(pixels, values, strict=True):
                (pixel + channel).store(value)


def _filter_plane(inputs: Any, outputs: Any) -> Any:
    return inputs * outputs + 16


@kernel
def _filters_to_points(code: Code, *arguments: Any) -> None:
    """Makes each point's panels, in the order in which the products read them."""
    points, filters, inputs, outputs, width, start, tap, step = arguments
    for row in code.range(*code.share(outputs // width * inputs)):
        for column in code.range(0, width, lanes()):
            first = filters + start + row % inputs * step + row // inputs * width + column
            values = _transform(lambda g: _scaled(_evaluate(g)), [first + n * tap for n in range(9)])
            for point, value in enumerate(values):
                (points + row * width + column + point * _filter_plane(inputs, outputs)).store(value)


@kernel
def _points_to_filters(
    code: Code, filters: Pointer, points: Pointer, inputs: Value, outputs: Value, teams: Value
) -> None:
    """Adds up the teams' gradients of (outputs, inputs) per point, as (outputs, 3, 3, inputs)."""
    plane = _filter_plane(inputs, outputs)
    for row in code.range(*code.share(outputs)):
        for column in code.range(0, inputs, lanes()):
            sums = [Variable(code.floats(0)) for _ in range(9)]
            for team in code.range(0, teams):
                first = points + team * POINTS * plane + row * inputs + column
                taps = _transform(
                    lambda m: _gather(_scaled(m), 3), [first + n * plane for n in range(POINTS)]
                )
                for total, tap in zip(sums, taps, strict=True):
                    total.value += tap
            for number, total in enumerate(sums):
                (filters + (row * 9 + number) * inputs + column).store(total.value)


@kernel
def _convolve(code: Code, *arguments: Any, inputs: int, outputs: int, plan: Plan) -> None:
    x, zeros, x_buffer, y, waste, y_buffer, tiles, height, width, filters = arguments
    source = Images(x, zeros, height, width, inputs)
    target = Images(y, waste + code.thread * outputs, height, width, outputs)
    before, after = Points(code, plan, x_buffer, inputs), Points(code, plan, y_buffer, outputs)
    panel = panel_width(outputs)
    for first, count, _ in plan.chunks(code, tiles):
        # The products round their rows up. Leftover memory there could hold denormals, which are slow.
        for slot in plan.stage(code, (count + ROW_MULTIPLE - 1) // ROW_MULTIPLE * ROW_MULTIPLE):
            before.fill(slot, source.pixels(first + slot.at_most(count - 1), margin=1))
        items = POINTS * outputs // panel
        fetch = plan.fetcher(first, items * plan.chunk // block_height(panel), source, target)
        for item in plan.stage(code, items):
            point, column = item // (outputs // panel), item % (outputs // panel) * panel
            weights = Matrix(filters + point * _filter_plane(inputs, outputs) + column * inputs, panel)
            product, values = Matrix(after.at(point, column), after.row), Matrix(before.at(point), before.row)
            multiply_panel(code, product, values, weights, count, inputs, panel, None, fetch)
        for slot in plan.stage(code, count):
            after.drain(slot, target.pixels(first + slot, margin=0))


@kernel
def _correlate(code: Code, *arguments: Any, inputs: int, outputs: int, plan: Plan) -> None:
    x, x_zeros, x_buffer, y, y_zeros, y_buffer, tiles, height, width, sums = arguments
    source, target = Images(x, x_zeros, height, width, inputs), Images(y, y_zeros, height, width, outputs)
    before, after = Points(code, plan, x_buffer, inputs), Points(code, plan, y_buffer, outputs)
    panel, plane = panel_width(inputs), _filter_plane(inputs, outputs)
    sums = plan.own(code, sums, POINTS * plane)
    for first, count, adds in plan.chunks(code, tiles):
        for slot in plan.stage(code, count):
            before.fill(slot, source.pixels(first + slot, margin=1))
            after.fill(slot, target.pixels(first + slot, margin=0))
        items = POINTS * inputs // panel
        fetch = plan.fetcher(first, items * -(-outputs // block_height(panel)), source, target)
        for item in plan.stage(code, items):
            point, column = item // (inputs // panel), item % (inputs // panel) * panel
            gradients, values = (
                Matrix(after.at(point), 1, after.row),
                Matrix(before.at(point, column), before.row),
            )
            total = Matrix(sums + point * plane + column, inputs)
            multiply_panel(code, total, gradients, values, outputs, count, panel, adds, fetch)


def count_tiles(images: Tensor) -> int:
    count, _, height, width = images.shape
    return count * -(-height // 4) * -(-width // 4)


def _run(stages: Callable[..., None], x: Tensor, y: Tensor, plan: Plan, points: Tensor) -> None:
    x_side, y_side = (
        (images, images.new_zeros(torch.get_num_threads(), images.shape[1]), plan.buffer(images.shape[1]))
        for images in (x, y)
    )
    sizes = (count_tiles(x), *x.shape[2:])
    stages(*x_side, *y_side, *sizes, points, inputs=x.shape[1], outputs=y.shape[1], plan=plan)


def convolve(x: Tensor, weight: Tensor, backward: bool = False) -> Tensor:
    """With stride 1 and padding 1. Given the output's gradient, `backward` gives the input's."""
    x = x.contiguous(memory_format=torch.channels_last)
    # The output channels must come last. torch has a quick path for transposing a matrix, and not a 4-D tensor.
    filters = weight.permute(0, 2, 3, 1).flatten(1)
    filters = (filters if backward else filters.T).contiguous()
    inputs, outputs = x.shape[1], weight.shape[int(backward)]
    # Where a filter starts, and the steps to the next tap and input. The backward pass turns each filter round.
    walk = (8 * outputs, -outputs, 9 * outputs) if backward else (0, inputs * outputs, outputs)
    points = weight.new_empty(POINTS, _filter_plane(inputs, outputs))
    _filters_to_points(points, filters, inputs, outputs, panel_width(outputs), *walk)
    shape = (len(x), outputs, *x.shape[2:])
    y = torch.empty(shape, dtype=x.dtype, device="cpu", memory_format=torch.channels_last)
    _run(_convolve, x, y, Plan.choose(inputs, outputs), points)
    return y


def weight_gradient(x: Tensor, gradient: Tensor) -> Tensor:
    x, gradient = (images.contiguous(memory_format=torch.channels_last) for images in (x, gradient))
    inputs, outputs = x.shape[1], gradient.shape[1]
    plan = Plan.choose(inputs, outputs)
    # A thread that gets no tiles leaves its sums untouched.
    allocate = x.new_empty if plan.together else x.new_zeros
    sums = allocate((plan.teams, POINTS, _filter_plane(inputs, outputs)), dtype=torch.float32)
    _run(_correlate, x, gradient, plan, sums)
    filters = sums.new_empty(outputs, 3, 3, inputs)
    _points_to_filters(filters, sums, inputs, outputs, plan.teams)
    return filters.permute(0, 3, 1, 2)
