"""Muon: a step along the orthogonalised momentum of each weight matrix, and AdamW for all else."""

import itertools
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

# Keller Jordan's quintic, which pushes every singular value to about 1 in few steps.
QUINTIC, ITERATIONS = (3.4445, -4.7750, 2.0315), 3
# Rows are orthogonalised in blocks of at most so many, so the cost per weight doesn't grow with the width.
BLOCK_ROWS = 128
# A matrix that starts at or near zero may grow until its rows have this norm.
LEAST_ROW_NORM = 0.1


def orthogonalise(matrices: Tensor, scales: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Each of (count, rows, columns) in `dtype`, with its singular values brought near its entry in `scales`."""
    _, rows, columns = matrices.shape
    if rows > columns:
        return orthogonalise(matrices.mT, scales, dtype).mT
    cuts = next(n for n in itertools.count(-(-rows // BLOCK_ROWS)) if rows % n == 0)
    blocks = matrices.reshape(-1, rows // cuts, columns).to(dtype)
    # Newton-Schulz on the Gram matrix, so that the wide one takes part in only two products.
    gram = (blocks @ blocks.mT).float()
    # A Gram matrix's norm would underflow for small gradients, so its trace comes out first.
    trace = gram.diagonal(dim1=1, dim2=2).sum(1).clamp_(min=1e-30).view(-1, 1, 1)
    norm = torch.linalg.matrix_norm(gram.div_(trace), keepdim=True).clamp_(min=1e-3)
    gram.div_(norm)
    (a, b, c), product = QUINTIC, None
    for left in reversed(range(ITERATIONS)):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        product = factor if product is None else factor @ product
        if left:
            gram = factor @ gram @ factor
    assert product is not None
    product.mul_(scales.repeat_interleave(cuts).view(-1, 1, 1) * trace.rsqrt() * norm.rsqrt())
    return (product.to(dtype) @ blocks).view(matrices.shape)


class Muon(torch.optim.Optimizer):
    """Groups marked `orthogonal` take Muon's step, and the others AdamW's.

    Muon's rate is the length of a step relative to the weight's first norm, and the weight is kept within that
    norm. So one rate suits all layers and networks, and no decay is needed.
    """

    # Set by the Trainer on a GPU, as for torch's fused optimizers: 1 to skip the step.
    found_inf: Tensor | None = None

    def __init__(
        self, groups: list[dict[str, Any]], lr: float, momentum: float, fused: bool, dtype: torch.dtype
    ) -> None:
        """`dtype` is for the products with the wide matrices."""
        self._dtype = dtype
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": 0.0, "orthogonal": False, "fused": fused}
        super().__init__(groups, defaults)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if not group["orthogonal"]:
                self._adamw(group)
                continue
            alike = defaultdict(list)
            for weight in group["params"]:
                alike[weight.shape].append(weight)
            for weights in alike.values():
                self._muon(weights, group["lr"], group["momentum"])

    def _muon(self, weights: list[Tensor], lr: float, decay: float) -> None:
        # With channels last, these are views of the gradients.
        views = [(torch.zeros_like(w) if w.grad is None else w.grad).movedim(1, -1) for w in weights]
        gradients = torch.stack([view.flatten(1) for view in views])
        norms, state = torch.stack(torch._foreach_norm(weights)), self.state[weights[0]]
        if not state:
            state["momenta"] = torch.zeros_like(gradients)
            state["radii"] = norms.clamp(min=LEAST_ROW_NORM * len(weights[0]) ** 0.5)
        momenta, radii = state["momenta"], state["radii"]
        lengths, shrink = radii * (lr / min(gradients.shape[1:]) ** 0.5), (radii / norms).clamp_(max=1)
        if self.found_inf is not None:
            skip = self.found_inf.bool()
            gradients = torch.where(skip, momenta, gradients)
            lengths, shrink = lengths.masked_fill(skip, 0), shrink.masked_fill(skip, 1)
        momenta.lerp_(gradients, 1 - decay)
        steps = orthogonalise(gradients.lerp_(momenta, decay), lengths, self._dtype)
        torch._foreach_mul_(weights, shrink.unbind())
        torch._foreach_sub_(weights, [step.reshape(views[0].shape).movedim(-1, 1) for step in steps])

    def _adamw(self, group: dict[str, Any]) -> None:
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        for parameter in parameters:
            if not self.state[parameter]:
                self.state[parameter].update(
                    exp_avg=torch.zeros_like(parameter),
                    exp_avg_sq=torch.zeros_like(parameter),
                    step=torch.zeros((), device=parameter.device if group["fused"] else "cpu"),
                )
        means, squares, steps = (
            [self.state[parameter][key] for parameter in parameters]
            for key in ("exp_avg", "exp_avg_sq", "step")
        )
        adamw(
            parameters,
            [parameter.grad for parameter in parameters],
            means,
            squares,
            [],
            steps,
            fused=group["fused"],
            found_inf=self.found_inf,
            amsgrad=False,
            beta1=group["momentum"],
            beta2=0.99,
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
        )
