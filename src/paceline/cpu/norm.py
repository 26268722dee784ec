"""Batch norm with the ReLU after it: two passes over memory forward and two backward, where torch takes seven.

A channels-last batch is a matrix with a row per pixel. Where the channels don't fill whole vectors, several
pixels share a row, and the per-channel tables repeat to match.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from paceline.cpu.jit import F64, Code, Pointer, Value, Variable, kernel
from paceline.cpu.machine import lanes

# Rows that are added up in float32, before their sum joins the float64 total.
BLOCK = 8
# The rows of a layer's table. SLOPE and OFFSET are for the backward pass.
MEAN, INVERSE, SCALE, SHIFT, SLOPE, OFFSET = range(6)
# The greatest output of a ReLU; None stands for no ReLU.
Ceiling = float | None


def row_width(x: Tensor) -> int:
    """0 if the values don't fill a whole number of rows."""
    width = math.lcm(x.shape[1], lanes())
    while width < 128 and x.numel() % (2 * width) == 0:
        width *= 2
    return 0 if x.numel() % width else width


@dataclass(frozen=True)
class Rows:
    code: Code
    table: Pointer
    count: Value
    width: Value
    tensors: tuple[Pointer, ...]

    def blocks(self, backward: bool = False) -> Iterator[tuple[Value, Iterator[Value]]]:
        """This thread's part: for each vector of columns in each block, the offsets of its values."""
        code = self.code
        start, stop = code.share(self.count)
        ahead = self.width * (-2 * BLOCK if backward else 2 * BLOCK)

        def offsets(first: Value, end: Value) -> Iterator[Value]:
            for offset in code.range(first, end, self.width):
                # The processor doesn't foresee a walk down columns.
                for tensor in self.tensors:
                    (tensor + offset + ahead).prefetch()
                yield offset

        for done in code.range(0, stop - start, BLOCK):
            length = (stop - start - done).at_most(BLOCK)
            top = stop - done - length if backward else start + done
            for column in code.range(0, self.width, lanes()):
                yield column, offsets(top * self.width + column, (top + length) * self.width)

    def entries(self, column: Value, *names: int) -> list[Value]:
        return [(self.table + name * self.width + column).load() for name in names]

    def add_up(self, sums: Pointer, terms: Callable[[Value], Callable[[Value], tuple[Value, Value]]]) -> None:
        """Two sums per column and thread. From the end, because the layer before wrote that last."""
        own = sums + self.code.thread * 2 * self.width
        for column, offsets in self.blocks(backward=True):
            pair, term = [Variable(self.code.floats(0)) for _ in range(2)], terms(column)
            for offset in offsets:
                for total, value in zip(pair, term(offset), strict=True):
                    total.value += value
            for number, total in enumerate(pair):
                place = own + number * self.width + column
                place.store(place.load() + total.value.to(F64))
        self.code.wait_for_all()

    def totals(self, sums: Pointer, channel: Value, channels: Value) -> list[Value]:
        pair = [Variable(self.code.floats(0, 0).to(F64)) for _ in range(2)]
        for thread in self.code.range(0, self.code.threads):
            for column in self.code.range(channel, self.width, channels):
                for number, total in enumerate(pair):
                    total.value += (sums + (2 * thread + number) * self.width + column).load(0)
        return [total.value for total in pair]

    def enter(self, channel: Value, channels: Value, values: dict[int, Value]) -> None:
        for column in self.code.range(channel, self.width, channels):
            for name, value in values.items():
                (self.table + name * self.width + column).store(value)


@kernel
def _measure(code: Code, *arguments: Any, training: bool) -> None:
    x, table, count, width, channels, sums, weight, bias, means, variances, momentum, epsilon = arguments
    rows, samples = Rows(code, table, count, width, (x,)), (count * width // channels).to(F64)
    if training:
        # Distances from the first pixel keep the variance exact when the mean is far from zero.
        for channel in code.range(*code.share(channels)):
            rows.enter(channel, channels, {MEAN: (x + channel).load(0)})
        code.wait_for_all()

        def terms(column: Value) -> Callable[[Value], tuple[Value, Value]]:
            [origin] = rows.entries(column, MEAN)
            return lambda offset: (distance := (x + offset).load() - origin, distance * distance)

        rows.add_up(sums, terms)
    for channel in code.range(*code.share(channels)):
        mean, variance, gain, shift = (
            (p + channel).load(0).to(F64) for p in (means, variances, weight, bias)
        )
        if training:
            first, second = (total / samples for total in rows.totals(sums, channel, channels))
            kept_mean, kept_variance = mean * (1 - momentum), variance * (1 - momentum)
            mean, variance = (x + channel).load(0).to(F64) + first, (second - first * first).at_least(0)
            (means + channel).store(kept_mean + mean * momentum)
            (variances + channel).store(kept_variance + variance * samples / (samples - 1) * momentum)
        inverse = 1 / (variance + epsilon).sqrt()
        rows.enter(channel, channels, {MEAN: mean, INVERSE: inverse, SCALE: inverse * gain, SHIFT: shift})


@kernel
def _apply(
    code: Code, x: Pointer, table: Pointer, count: Value, width: Value, y: Pointer, *, top: Ceiling
) -> None:
    rows = Rows(code, table, count, width, (x, y))
    for column, offsets in rows.blocks():
        mean, scale, shift = rows.entries(column, MEAN, SCALE, SHIFT)
        for offset in offsets:
            value = ((x + offset).load() - mean) * scale + shift
            (y + offset).store(value if top is None else value.at_least(0).at_most(top))


@kernel
def _differentiate(code: Code, *arguments: Any, top: Ceiling, for_input: bool) -> None:
    x, table, count, width, channels, sums, gradient, x_gradient, weight_gradient, bias_gradient = arguments
    rows, samples = Rows(code, table, count, width, (x, gradient)), (count * width // channels).to(F64)

    def reader(column: Value) -> Callable[[Value], tuple[Value, Value]]:
        mean, scale, shift = rows.entries(column, MEAN, SCALE, SHIFT)

        def read(offset: Value) -> tuple[Value, Value]:
            centred, passed = (x + offset).load() - mean, (gradient + offset).load()
            if top is not None:
                value = centred * scale + shift
                passed = ((value <= 0) | (value >= top)).choose(0, passed)
            return passed, centred

        return read

    def terms(column: Value) -> Callable[[Value], tuple[Value, Value]]:
        read = reader(column)
        return lambda offset: ((pair := read(offset))[0], pair[0] * pair[1])

    rows.add_up(sums, terms)
    for channel in code.range(*code.share(channels)):
        total, moment = rows.totals(sums, channel, channels)
        inverse = (table + INVERSE * width + channel).load(0).to(F64)
        (bias_gradient + channel).store(total)
        (weight_gradient + channel).store(moment * inverse)
        rows.enter(channel, channels, {SLOPE: moment * inverse * inverse / samples, OFFSET: total / samples})
    code.wait_for_all()
    for column, offsets in replace(rows, tensors=(x, gradient, x_gradient)).blocks() if for_input else ():
        read, (scale, slope, level) = reader(column), rows.entries(column, SCALE, SLOPE, OFFSET)
        for offset in offsets:
            passed, centred = read(offset)
            (x_gradient + offset).store((passed - level - centred * slope) * scale)


def _matrix(x: Tensor, table: Tensor) -> tuple[Tensor, Tensor, int, int]:
    return x, table, x.numel() // table.shape[1], table.shape[1]


def _sums(table: Tensor) -> Tensor:
    return table.new_zeros(torch.get_num_threads(), 2, table.shape[1], dtype=torch.float64)


def measure(x: Tensor, *per_channel: Tensor, training: bool, momentum: float, epsilon: float) -> Tensor:
    """The layer's table, from weight, bias, running mean and running variance. Training updates the last two."""
    table = x.new_empty(OFFSET + 1, row_width(x), dtype=torch.float32)
    numbers = (float(momentum), float(epsilon))
    _measure(*_matrix(x, table), x.shape[1], _sums(table), *per_channel, *numbers, training=training)
    return table


def apply(x: Tensor, table: Tensor, y: Tensor, top: Ceiling) -> None:
    _apply(*_matrix(x, table), y, top=top)


def gradients(x: Tensor, table: Tensor, gradient: Tensor, top: Ceiling, for_input: bool) -> list[Any]:
    """For the input, if asked, the weight and the bias of a layer that was training."""
    x, gradient = (images.contiguous(memory_format=torch.channels_last) for images in (x, gradient))
    results = [torch.empty_like(x) if for_input else x, *(table.new_empty(x.shape[1]) for _ in range(2))]
    _differentiate(
        *_matrix(x, table), x.shape[1], _sums(table), gradient, *results, top=top, for_input=for_input
    )
    return results if for_input else [None, *results[1:]]
