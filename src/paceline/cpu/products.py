"""The matrix product inside our kernels, where a library call would leave the cache between two stages."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from paceline.cpu.jit import Code, Pointer, Variable
from paceline.cpu.machine import lanes

# Every block height divides this, so a buffer with a multiple of it as its rows has no ragged end.
ROW_MULTIPLE = 12


@dataclass(frozen=True)
class Matrix:
    start: Pointer
    row_step: Any
    column_step: Any = 1

    def at(self, row: Any, column: Any) -> Pointer:
        return self.start + row * self.row_step + column * self.column_step


def panel_width(columns: int) -> int:
    """How many of a product's columns are made at once. `columns` is a multiple of the lanes."""
    vectors = (4, 3, 2, 1) if lanes() == 16 else (2, 1)
    return next(n * lanes() for n in vectors if columns % (n * lanes()) == 0)


def block_height(width: int) -> int:
    # The sums fill three quarters of the registers, which number twice the lanes.
    return ROW_MULTIPLE if ROW_MULTIPLE * width // lanes() <= 3 * lanes() // 2 else ROW_MULTIPLE // 2


def multiply_panel(
    code: Code,
    out: Matrix,
    a: Matrix,
    b: Matrix,
    rows: Any,
    depth: Any,
    width: int,
    adds: Any = None,
    between_blocks: Callable[[], None] = lambda: None,
) -> None:
    """out[rows, width] = a[rows, depth] @ b[depth, width], plus `out` where the truth `adds` holds.

    `rows` is a Python number, or else is rounded up to a multiple of ROW_MULTIPLE.
    """
    columns = range(0, width, lanes())
    height = block_height(width)

    def block(top: Any, count: int) -> None:
        corner, left = Matrix(out.at(top, 0), out.row_step), Matrix(a.at(top, 0), a.row_step, a.column_step)
        sums = {(r, c): Variable(code.floats(0)) for r in range(count) for c in columns}
        between_blocks()
        if adds is not None:
            with code.when(adds):
                for place, total in sums.items():
                    total.value = corner.at(*place).load()
        for k in code.range(0, depth):
            right = {c: b.at(k, c).load() for c in columns}
            for r in range(count):
                factor = (left.at(0, k) + r * a.row_step).load(0).spread(lanes())
                for c in columns:
                    sums[r, c].value += factor * right[c]
        for place, total in sums.items():
            corner.at(*place).store(total.value)

    rest = rows % height if isinstance(rows, int) else 0
    for top in code.range(0, rows - rest, height):
        block(top, height)
    if rest:
        block(rows - rest, rest)
