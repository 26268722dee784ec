"""PowerSGD's products of a large matrix and a thin one, on any device. The matrices are contiguous.

On the CPU, BLAS would first copy the large one into panels. The kernels here pass over it once.
"""

from typing import Any

import torch
from torch import Tensor

from paceline.cpu import has_kernels
from paceline.cpu.jit import Code, Pointer, Value, Variable, kernel
from paceline.cpu.machine import lanes
from paceline.cpu.products import Matrix

# Rows that are walked side by side, so that each value of a thin factor is loaded once for all of them.
ROWS = 4
MAX_RANK = 4


def _fits(matrix: Tensor, right: Tensor) -> bool:
    return (
        has_kernels(matrix.device)
        and matrix.dtype == torch.float32
        and len(right) <= MAX_RANK
        and matrix.shape[0] % ROWS == matrix.shape[1] % lanes() == 0
    )


def _factors(left: Pointer, rows: Value, top: Value, rank: int) -> list[list[Value]]:
    return [[(left + k * rows + top + r).load(0).spread(lanes()) for k in range(rank)] for r in range(ROWS)]


@kernel
def _add_and_project(code: Code, *arguments: Any, rank: int) -> None:
    total, addend, right, out, rows, columns = arguments
    for block in code.range(*code.share(rows // ROWS)):
        sums = {(r, k): Variable(code.floats(0)) for r in range(ROWS) for k in range(rank)}
        for column in code.range(0, columns, lanes()):
            factors = [Matrix(right, columns).at(k, column).load() for k in range(rank)]
            for r in range(ROWS):
                offset = (block * ROWS + r) * columns + column
                (total + offset + ROWS * columns).prefetch()
                (total + offset).store(value := (total + offset).load() + (addend + offset).load())
                for k, factor in enumerate(factors):
                    sums[r, k].value += value * factor
        for (r, k), vector in sums.items():
            (out + (block * ROWS + r) * rank + k).store(vector.value.sum())


@kernel
def _project(code: Code, *arguments: Any, rank: int) -> None:
    total, left, right, rows, columns = arguments
    start, stop = (bound * lanes() for bound in code.share(columns // lanes()))
    for top in code.range(0, rows, ROWS):
        factors = _factors(left, rows, top, rank)
        for column in code.range(start, stop, lanes()):
            places = [Matrix(total, columns).at(top + r, column) for r in range(ROWS)]
            for place in places:
                (place + ROWS * columns).prefetch()
            values = [place.load() for place in places]
            for k in range(rank):
                place = Matrix(right, columns).at(k, column)
                place.store(
                    sum((value * own[k] for value, own in zip(values, factors, strict=True)), place.load())
                )


@kernel
def _expand(code: Code, *arguments: Any, rank: int, subtracts: bool) -> None:
    out, left, right, rows, columns = arguments
    for block in code.range(*code.share(rows // ROWS)):
        factors = _factors(left, rows, block * ROWS, rank)
        for column in code.range(0, columns, lanes()):
            values = [Matrix(right, columns).at(k, column).load() for k in range(rank)]
            for r, own in enumerate(factors):
                place = Matrix(out, columns).at(block * ROWS + r, column)
                (place + ROWS * columns).prefetch()
                product = sum(
                    (value * factor for value, factor in zip(values, own, strict=True)), code.floats(0)
                )
                place.store(place.load() - product if subtracts else product)


def add_and_project(total: Tensor, addend: Tensor, right: Tensor) -> Tensor:
    """total += addend; returns total @ right.T"""
    if not _fits(total, right):
        # With the thin matrix first, the product takes half as long.
        return (right @ total.add_(addend).T).T
    out = total.new_empty(len(total), len(right))
    _add_and_project(total, addend, right, out, *total.shape, rank=len(right))
    return out


def take_out(total: Tensor, left: Tensor, right: Tensor) -> None:
    """right = left @ total; total -= left.T @ right"""
    if not _fits(total, right):
        total.addmm_(left.T, torch.mm(left, total, out=right), alpha=-1)
        return
    arguments = (total, left.contiguous(), right.zero_(), *total.shape)
    _project(*arguments, rank=len(right))
    _expand(*arguments, rank=len(right), subtracts=True)


def expand(out: Tensor, left: Tensor, right: Tensor) -> None:
    """out = left.T @ right"""
    if _fits(out, right):
        _expand(out, left.contiguous(), right, *out.shape, rank=len(right), subtracts=False)
    else:
        torch.mm(left.T, right, out=out)
