"""Our kernels as autograd functions. A backward pass that is itself differentiated uses torch's own operations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from paceline.cpu import norm, pool, winograd


def _by_torch(
    context: Any, layer: Callable[..., Tensor], inputs: Sequence[Tensor], gradient: Tensor
) -> list[Any]:
    wanted = [tensor for tensor, needed in zip(inputs, context.needs_input_grad, strict=False) if needed]
    found = iter(torch.autograd.grad(layer(*inputs), wanted, gradient, create_graph=True))
    return [next(found) if needed else None for needed in context.needs_input_grad]


class Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(x, weight)
        return winograd.convolve(x, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        x, weight = context.saved_tensors
        if torch.is_grad_enabled():
            return tuple(
                _by_torch(context, lambda x, w: F.conv2d(x, w.to(x), padding=1), (x, weight), gradient)
            )
        for_input, for_weight = context.needs_input_grad
        weight_gradient = winograd.weight_gradient(x, gradient) if for_weight else None
        return winograd.convolve(gradient, weight, backward=True) if for_input else None, weight_gradient


@dataclass
class Normalised:
    """One call of batch norm. A ReLU in place that follows it at once changes `top`."""

    table: Tensor
    epsilon: float
    top: norm.Ceiling


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor, call: Normalised) -> Tensor:
        context.save_for_backward(x, weight, bias)
        context.call = call
        norm.apply(x, call.table, y := torch.empty_like(x), call.top)
        return y

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        call, inputs = context.call, context.saved_tensors
        if not torch.is_grad_enabled():
            return *norm.gradients(
                inputs[0], call.table, gradient, call.top, context.needs_input_grad[0]
            ), None

        def layer(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            y = F.batch_norm(x, None, None, weight, bias, training=True, eps=call.epsilon)
            return y if call.top is None else F.hardtanh(y, 0, call.top)

        return tuple(_by_torch(context, layer, inputs, gradient))


class Pool(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, window: pool.Window) -> Tensor:
        y, winners = pool.pool(x, window, notes=context.needs_input_grad[0])
        context.save_for_backward(x, winners)
        context.window = window
        return y

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        (x, winners), window = context.saved_tensors, context.window
        if torch.is_grad_enabled():
            return tuple(
                _by_torch(
                    context,
                    lambda x: F.max_pool2d(x, window.side, window.stride, window.padding),
                    [x],
                    gradient,
                )
            )
        return pool.unpool(gradient, winners, x.shape, window), None
