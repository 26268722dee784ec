"""Loss and accuracy, summed on the device and read only for a report."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from paceline.report.records import Score


class Meter:
    def __init__(self, top_ks: Sequence[int], device: torch.device) -> None:
        self._top_ks = sorted({1, 5, *top_ks})
        self._ks = torch.tensor(self._top_ks).to(device)
        self._count = 0
        # The loss, the samples whose loss isn't finite, and the hits for each k.
        dtype = torch.float32 if device.type == "mps" else torch.float64
        self._sums = torch.zeros(2 + len(self._top_ks), dtype=dtype, device=device)

    @torch.no_grad()
    def add(self, logits: torch.Tensor, labels: torch.Tensor) -> None:
        logits, column = logits.float(), labels[:, None]
        losses = F.cross_entropy(logits, labels, reduction="none")
        finite = losses.isfinite()
        # Ties go to the lower class, as with argmax, so constant outputs score no better than a guess.
        own, classes = logits.gather(1, column), torch.arange(logits.shape[1], device=logits.device)
        ahead = torch.where(classes < column, logits >= own, logits > own).sum(1, keepdim=True)
        hits = (ahead < self._ks) & finite[:, None]
        rows = torch.column_stack([torch.where(finite, losses, 0), ~finite, hits])
        self._sums += rows.sum(0, dtype=self._sums.dtype)
        self._count += len(labels)

    def take(self) -> Score:
        """The score since the last call. Waits for the device."""
        loss, non_finite, *hits = self._sums.tolist()
        score = Score(
            self._count,
            loss,
            int(non_finite),
            {str(k): int(n) for k, n in zip(self._top_ks, hits, strict=True)},
        )
        self._sums.zero_()
        self._count = 0
        return score
