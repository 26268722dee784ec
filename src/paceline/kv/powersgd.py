"""PowerSGD (Vogels, Karimireddy and Jaggi, 2019): each gradient matrix travels as two thin factors."""

from collections.abc import Sequence

import torch
from torch.nn.utils.rnn import pad_sequence

from paceline.cpu import thin
from paceline.kv.codecs import clear_if
from paceline.kv.link import Link
from paceline.kv.sums import LocalState

# Smaller matrices are little of a large network's traffic, and cost the most accuracy per byte saved.
LEAST_VALUES = 2**14


def orthonormalise(factors: torch.Tensor) -> torch.Tensor:
    """Gram-Schmidt on the last axis of (length, matrices, rank). Columns that add nothing become zero."""
    # In float64, so that hosts whose kernels add in another order still round to the same float32.
    columns = factors.permute(2, 1, 0).to(torch.float64, memory_format=torch.contiguous_format)
    floors = torch.linalg.vector_norm(columns, dim=2, keepdim=True) * 1e-6
    for number, (column, floor) in enumerate(zip(columns, floors, strict=True)):
        norm = torch.linalg.vector_norm(column, dim=1, keepdim=True)
        column *= (norm > floor) / norm.clamp_(min=1e-100)
        later = columns[number + 1 :]
        later -= (later * column).sum(2, keepdim=True) * column
    return columns.permute(1, 0, 2).to(factors.dtype, memory_format=torch.contiguous_format)


class LowRankSum(LocalState):
    """One step of power iteration per call, starting from the last call's factor, with error feedback.

    `shapes` are those of the tensors that the flat one holds. Each is a matrix of its first axis by the rest.
    """

    def __init__(self, link: Link, like: torch.Tensor, shapes: Sequence[torch.Size], rank: int) -> None:
        self._link, self._rank = link, rank
        self._residual = torch.zeros_like(like)
        self._matrices: list[tuple[slice, int, int]] = []
        self._exact: list[slice] = []
        at = 0
        for shape in shapes:
            place, rows = slice(at, at := at + shape.numel()), shape[0] if shape else 1
            columns = shape.numel() // max(1, rows)
            if max(LEAST_VALUES, 2 * rank * (rows + columns)) <= shape.numel():
                self._matrices.append((place, rows, columns))
            else:
                self._exact.append(place)
        self._right_sizes = [rank * columns for _, _, columns in self._matrices]
        # Any generic start will do, as long as it is the same on all ranks and versions.
        self._start = (
            torch.arange(sum(self._right_sizes), dtype=torch.float64).square().mul(0.7548776662).frac()
        )
        self._start = (self._start - 0.5).to(like)
        self._right = self._start.clone()

    def state(self) -> dict[str, torch.Tensor]:
        return {"residual": self._residual, "right": self._right}

    def _rights(self, flat: torch.Tensor) -> list[torch.Tensor]:
        return [part.view(self._rank, -1) for part in flat.split(self._right_sizes)]

    def sum_(self, flat: torch.Tensor) -> None:
        if not self._matrices:
            return self._link.sum_(flat)
        totals, values = (
            [tensor[place].view(rows, -1) for place, rows, _ in self._matrices]
            for tensor in (self._residual, flat)
        )
        parts = list(map(thin.add_and_project, totals, values, self._rights(self._right)))
        # The tensors that aren't worth compressing travel with the left factors.
        parts += [flat[place] for place in self._exact]
        first = torch.cat([part.flatten() for part in parts])
        self._link.sum_(first)
        summed = first.split([part.numel() for part in parts])
        for place, part in zip(self._exact, summed[len(totals) :], strict=True):
            flat[place] = part

        bases = orthonormalise(pad_sequence([part.view(-1, self._rank) for part in summed[: len(totals)]]))
        lefts = [basis[:, : len(total)] for basis, total in zip(bases, totals, strict=True)]
        second = torch.empty_like(self._right)
        rights = self._rights(second)
        for total, left, right in zip(totals, lefts, rights, strict=True):
            thin.take_out(total, left, right)
        self._link.sum_(second)
        for matrix, left, right in zip(values, lefts, rights, strict=True):
            thin.expand(matrix, left, right)

        # A factor that has fallen to zero would stay there, and an overflow must not be carried on.
        spoiled = ~second.sum().isfinite()
        torch.where(spoiled | (second == 0), self._start * 1e-12, second, out=self._right)
        clear_if(self._residual, spoiled)
        for right in self._rights(self._right):
            right /= right.abs().amax(1, keepdim=True)
