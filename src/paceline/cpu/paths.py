"""Which of a network's calls take our kernels. The rule depends only on shapes and on the kind of processor.

Each handler has the signature of torch's function, and returns None to leave the call to torch.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from paceline.cpu import norm, pool, winograd
from paceline.cpu.functions import Convolution, Norm, Normalised, Pool
from paceline.cpu.machine import has_slow_blas, is_plain, lanes

# Below this many input values, torch's own call is as quick as ours, and nothing need be compiled.
LEAST_VALUES = 2**16
# With fewer tiles, transforming the filters costs more than the multiplications that it saves.
LEAST_TILES = 48
ACTIVATIONS = (torch.float32, torch.bfloat16)
RELUS = {F.relu: False, torch.relu: False, Tensor.relu: False, torch.relu_: True, Tensor.relu_: True}


def _is_large(x: Any) -> bool:
    return is_plain(x, *ACTIVATIONS) and x.dim() == 4 and x.numel() >= LEAST_VALUES


def _is_batch(x: Any) -> bool:
    return _is_large(x) and x.is_contiguous(memory_format=torch.channels_last)


def _single(value: Any) -> Any:
    """The number that an argument gives for both axes, or None."""
    values = set(value) if isinstance(value, list | tuple) else {value}
    return values.pop() if len(values) == 1 else None


def _precision(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype


def _conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    if not (_is_large(input) and is_plain(weight, torch.float32)):
        return None
    # The layers that follow keep their input's layout, so this copies only a network's first batch.
    x = input.contiguous(memory_format=torch.channels_last)
    is_dense = _single(stride) == _single(dilation) == groups == 1 and _single(padding) in (1, "same")
    if not (is_dense and _suits_winograd(x, weight)):
        return F.conv2d(x, weight, bias, stride, padding, dilation, groups)
    y = Convolution.apply(x.to(_precision(x)), weight)
    return y if bias is None else y.add_(bias.view(-1, 1, 1))


def _suits_winograd(x: Tensor, weight: Tensor) -> bool:
    # AMX multiplies bfloat16 directly in less time than our float32 products take.
    dtypes = ACTIVATIONS[:1] if torch.cpu._is_amx_tile_supported() else ACTIVATIONS
    channels, tiles = x.shape[1], winograd.count_tiles(x)
    return (
        _precision(x) in dtypes
        and weight.shape[1:] == (channels, 3, 3)
        and channels % lanes() == len(weight) % lanes() == 0
        and tiles >= LEAST_TILES
        # At least half of each tile lies on the image.
        and x.numel() >= 8 * tiles * channels
    )


def _view(x: Tensor, *arguments: Any, **named: Any) -> Tensor | None:
    """`x.view(n, -1)` is common, and fails on the channels-last layout that we chose."""
    if x.is_contiguous() or not x.is_cpu:
        return None
    try:
        return x.view(*arguments, **named)
    except RuntimeError:
        if x._is_view():
            return x.contiguous().view(*arguments, **named)
        # The tensor itself changes its layout, so that writing to the view still reaches it.
        x.data = x.data.contiguous()
        return None


def _linear(input: Tensor, weight: Tensor, bias: Any = None) -> Tensor | None:
    if not (has_slow_blas() and is_plain(input, torch.float32) and is_plain(weight, torch.float32)):
        return None
    if _precision(input) != torch.float32 or weight.dim() != 2 or input.shape[-1:] != weight.shape[1:]:
        return None
    if (
        input.dim() < 2
        or input.numel() < LEAST_VALUES
        or (bias is not None and bias.shape != weight.shape[:1])
    ):
        return None
    # As a 1x1 convolution, it goes to oneDNN.
    pixels = input.reshape(len(input), -1, 1, weight.shape[1]).permute(0, 3, 1, 2)
    y = F.conv2d(pixels, weight[:, None, None].permute(0, 3, 1, 2), bias)
    return y.permute(0, 2, 3, 1).reshape(*input.shape[:-1], -1)


def _max_pool2d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | None:
    window = pool.Window(_single(kernel_size), _single(stride or kernel_size), _single(padding))
    if (
        not _is_batch(input)
        or input.shape[1] % lanes()
        or ceil_mode
        or return_indices
        or _single(dilation) != 1
    ):
        return None
    if window.side not in (2, 3) or window.stride not in (1, 2) or window.padding not in (0, 1):
        return None
    return Pool.apply(input, window) if min(input.shape[2:]) >= window.side else None


def _ceiling(function: Callable[..., Any], arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """For a call of ReLU or ReLU6, its greatest output and whether it works in place."""
    if function in RELUS:
        return math.inf, named.get("inplace", RELUS[function])
    if function is F.relu6 or (
        function is F.hardtanh and (named.get("min_val"), named.get("max_val")) == (0, 6)
    ):
        return 6.0, named.get("inplace", False)
    return None, False


HANDLERS: dict[Any, Callable[..., Tensor | None]] = {
    F.conv2d: _conv2d,
    F.linear: _linear,
    F.max_pool2d: _max_pool2d,
    Tensor.view: _view,
}


@dataclass
class _LastNorm:
    inputs: tuple[Tensor, Tensor, Tensor]
    output: Tensor
    call: Normalised
    layer: int


class FastPaths(TorchFunctionMode):
    """Sees each of torch's functions that is called inside it, so the network needs no change.

    A batch norm that was last followed by a ReLU in place applies that at once. If the very next call turns out
    to be anything else, the output is first written again without it.
    """

    def __init__(self) -> None:
        super().__init__()
        self._last: _LastNorm | None = None
        # By the address of each layer's running mean.
        self._expected: dict[int, norm.Ceiling] = {}

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        self._settle(None)

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        named = named or {}
        if last := self._last:
            is_next = arguments and arguments[0] is last.output
            is_tracked = torch.is_grad_enabled() or not last.output.requires_grad
            top, in_place = _ceiling(function, arguments, named) if is_next and is_tracked else (None, False)
            self._settle(top if in_place else None)
            if top and in_place:
                return last.output
            if top:
                return Norm.apply(*last.inputs, replace(last.call, top=top))
        handler = self._batch_norm if function is F.batch_norm else HANDLERS.get(function)
        if (
            handler
            and (handler is _view or not _is_transformed())
            and (result := handler(*arguments, **named)) is not None
        ):
            return result
        return function(*arguments, **named)

    def _settle(self, top: norm.Ceiling) -> None:
        last, self._last = self._last, None
        if last and last.call.top != top:
            self._expected[last.layer] = last.call.top = top
            norm.apply(last.inputs[0], last.call.table, last.output, top)

    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Any,
        running_var: Any,
        weight: Any = None,
        bias: Any = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor | None:
        if not _is_batch(input) or not norm.row_width(input) or input.numel() == input.shape[1]:
            return None
        if not training and torch.is_grad_enabled():
            return None
        per_channel = (weight, bias, running_mean, running_var)
        if not all(
            is_plain(t, torch.float32) and t.shape == input.shape[1:2] and t.is_contiguous()
            for t in per_channel
        ):
            return None
        table = norm.measure(input, *per_channel, training=training, momentum=momentum, epsilon=eps)
        layer = running_mean.data_ptr()
        call = Normalised(table, eps, self._expected.get(layer))
        self._last = _LastNorm((input, weight, bias), Norm.apply(input, weight, bias, call), call, layer)
        return self._last.output


def _is_transformed() -> bool:
    """Activation checkpointing would repeat the call without us, and tracing or `vmap` can't see into a kernel."""
    return (
        torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
        or torch._C._are_functorch_transforms_active()
        or torch.jit.is_tracing()
    )
